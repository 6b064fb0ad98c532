//! A variational autoencoder on the bundled digits, as one planned step: `cargo run --release --example vae`.

mod common;

use tare::prelude::*;
use tare::{Result, Scalar};

const CODE: usize = 16;
const BATCH: usize = 128;
const EPOCHS: usize = 30;

struct Vae {
    encoder: Sequential,
    decoder: Sequential,
}

impl Vae {
    /// The mean of each image's code, and the logarithm of its variance.
    fn encode(&self, images: &Tensor) -> Result<[Tensor; 2]> {
        let both = self.encoder.forward(images)?;
        Ok([both.narrow(1, 0, CODE)?, both.narrow(1, CODE, CODE)?])
    }
}

impl Module for Vae {
    parts!(encoder, decoder);

    /// From codes to the logits of images.
    fn forward(&self, codes: &Tensor) -> Result<Tensor> {
        self.decoder.forward(codes)?.reshape(&[codes.shape()[0], 1, 28, 28])
    }
}

fn main() -> Result<()> {
    let device = Device::auto();
    let data = Mnist::sample()?;
    let model = Model::new(Vae {
        encoder: Sequential::new()
            .push(Flatten)
            .push(Linear::new(784, 400))
            .push(Relu)
            .push(Linear::new(400, 2 * CODE)),
        decoder: Sequential::new().push(Linear::new(CODE, 400)).push(Relu).push(Linear::new(400, 784)),
    });
    let mut optimizer = Adam::new(1e-3);
    let prior_weight = Scalar::new(0.0);

    let mut step = Step::new(data.batch_shapes(BATCH), |batch| {
        let images = &batch[0];
        let [mean, log_variance] = model.module::<Vae>()?.encode(images)?;
        let noise = Tensor::randn(mean.shape(), device)?;
        let codes = (&mean + (noise * (&log_variance * 0.5)?.exp()?)?)?;
        let error = (Loss::bce_with_logits().compute(&model.forward(&codes)?, images)? * 784.0)?;
        let excess = ((mean.square()? + log_variance.exp()?)? - (log_variance + 1.0)?)?;
        let divergence = (excess.sum(&[1], false)?.mean_all()? * 0.5)?;
        optimizer.minimize(&(&error + (&divergence * prior_weight.on(device)?)?)?, &model)?;
        Ok([error, divergence])
    })?;
    println!("{}\n", step.report());

    for epoch in 1..=EPOCHS {
        // The prior comes in over the first epochs, so that the codes learn to carry something first.
        prior_weight.set((epoch as f32 / 5.0).min(1.0));
        for batch in data.batches(BATCH).shuffle(epoch as u64) {
            step.run(&batch?)?;
        }
        let results = step.results()?;
        println!("epoch {epoch}: error {:.1}, divergence {:.1}", results[0].item()?, results[1].item()?);
    }

    let samples = no_grad(|| model.forward(&Tensor::randn(&[64, CODE], device)?)?.sigmoid())?;
    common::save_grid(&samples, 8, "vae.png")
}
