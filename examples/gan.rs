//! A generator and its critic on the bundled digits, as one planned step: `cargo run --release --example gan`.

mod common;

use tare::Result;
use tare::prelude::*;

const NOISE: usize = 32;
const BATCH: usize = 100;
const EPOCHS: u64 = 40;

/// From noise to the 784 pixels of an image.
fn generator() -> Model {
    let hidden = |layers: Sequential, [inputs, outputs]: [usize; 2]| {
        layers.push(Linear::new(inputs, outputs).bias(false)).push(BatchNorm::new(outputs)).push(Relu)
    };
    let layers = [[NOISE, 256], [256, 512]].into_iter().fold(Sequential::new(), hidden);
    Model::new(layers.push(Linear::new(512, 784)).push(Sigmoid)).labelled("generator")
}

/// From an image to the logit of its being real.
fn critic() -> Model {
    let halving = |layers: Sequential, [inputs, outputs]: [usize; 2]| {
        layers.push(Conv2d::new(inputs, outputs, 4).stride(2).padding(1)).push(LeakyRelu::new(0.2))
    };
    let layers = [[1, 16], [16, 32]].into_iter().fold(Sequential::new(), halving);
    Model::new(layers.push(Flatten).push(Dropout::new(0.3)).push(Linear::new(32 * 7 * 7, 1))).labelled("critic")
}

fn main() -> Result<()> {
    let device = Device::auto();
    let data = Mnist::sample()?;
    let generator = generator();
    let critic = critic();
    let mut generator_optimizer = Adam::new(1e-3).betas(0.5, 0.999);
    let mut critic_optimizer = Adam::new(1e-3).betas(0.5, 0.999);
    let generate = |count| generator.forward(&Tensor::randn(&[count, NOISE], device)?)?.reshape(&[count, 1, 28, 28]);
    // Noise on all that the critic sees keeps the generator from settling on one or two digits.
    let judge = |images: &Tensor| critic.forward(&(images + (Tensor::randn(images.shape(), device)? * 0.3)?)?);

    let mut step = Step::new(data.batch_shapes(BATCH), |batch| {
        let real = &batch[0];
        let fake = generate(real.shape()[0])?;
        let doubt = (-judge(real)?)?.softplus()?.mean_all()?;
        let belief = judge(&fake.detach())?.softplus()?.mean_all()?;
        let critic_loss = (doubt + belief)?;
        critic_optimizer.minimize(&critic_loss, &critic)?;

        // This is the critic that has just learned.
        let generator_loss = (-judge(&fake)?)?.softplus()?.mean_all()?;
        generator_optimizer.minimize(&generator_loss, &generator)?;
        Ok([critic_loss, generator_loss])
    })?;
    println!("{}\n", step.report());

    for epoch in 1..=EPOCHS {
        for batch in data.batches(BATCH).shuffle(epoch) {
            step.run(&batch?)?;
        }
        let losses = step.results()?;
        println!("epoch {epoch}: critic {:.3}, generator {:.3}", losses[0].item()?, losses[1].item()?);
    }

    generator.eval();
    common::save_grid(&no_grad(|| generate(64))?, 8, "gan.png")
}
