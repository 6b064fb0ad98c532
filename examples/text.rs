//! Trains a small transformer or LSTM to predict the next byte of a text, and has it write a sample.
//!
//! `cargo run --release --example text -- gpt|lstm FILE [STEPS [bf16]]`

use tare::prelude::*;
use tare::{Error, ErrorKind, InputShapes, Result};

const BATCH: usize = 64;
const LENGTH: usize = 128;
const WIDTH: usize = 128;
const RATE: f64 = 3e-3;
const SAMPLE_LENGTH: usize = 400;

struct Residual(Sequential);

impl Module for Residual {
    parts!(0);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + self.0.forward(x)?
    }
}

/// Adds a learned vector for each position.
struct Places(Param);

impl Module for Places {
    parts!(0);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + self.0.on(x.device())?
    }
}

fn gpt(symbols: usize) -> Sequential {
    let normed = || Sequential::new().push(LayerNorm::new([WIDTH]));
    let mut model = Sequential::new()
        .push_named("tokens", Embedding::new(symbols, WIDTH))
        .push_named("places", Places(Param::new(&[LENGTH, WIDTH], Init::Normal(0.02))));
    for block in 0..4 {
        let attention = normed().push(MultiheadAttention::new(WIDTH, 4).causal(true));
        let dense = normed().push(Linear::new(WIDTH, 4 * WIDTH)).push(Gelu).push(Linear::new(4 * WIDTH, WIDTH));
        model = model.push_named(format!("attention{block}"), Residual(attention));
        model = model.push_named(format!("dense{block}"), Residual(dense));
    }
    model.push_named("norm", LayerNorm::new([WIDTH])).push_named("head", Linear::new(WIDTH, symbols))
}

fn lstm(symbols: usize) -> Sequential {
    Sequential::new()
        .push_named("tokens", Embedding::new(symbols, WIDTH))
        .push_named("body", Lstm::new(WIDTH, 256).num_layers(2))
        .push_named("head", Linear::new(256, symbols))
}

/// The mean loss, in nats, of predicting each symbol of windows `[N, LENGTH + 1]` from those before it.
fn loss(model: &Model, windows: &Tensor) -> Result<Tensor> {
    let logits = model.forward(&windows.narrow(1, 0, LENGTH)?)?;
    Loss::cross_entropy().compute(&logits.transpose(1, 2)?, &windows.narrow(1, 1, LENGTH)?)
}

fn stacked(windows: &[&[u32]]) -> Result<Tensor> {
    Tensor::from_indices(&windows.concat(), &[windows.len(), LENGTH + 1], Device::cpu())
}

fn train(model: &Model, ids: &[u32], steps: usize, precision: Precision) -> Result<()> {
    let mut optimizer = AdamW::new(RATE);
    let mut step =
        Step::builder().precision(precision).build(InputShapes::new().indices([BATCH, LENGTH + 1]), |inputs| {
            let loss = loss(model, &inputs[0])?;
            optimizer.minimize(&loss, model)?;
            Ok([loss])
        })?;
    println!("{}\n", step.report());
    for done in 0..steps {
        let draws = Tensor::rand(&[BATCH], Device::cpu())?.to_vec()?;
        let window = |draw: f32| &ids[(f64::from(draw) * (ids.len() - LENGTH) as f64) as usize..][..=LENGTH];
        optimizer.set_learning_rate(RATE * Schedule::Cosine.factor(done, steps));
        step.run(&[stacked(&draws.into_iter().map(window).collect::<Vec<_>>())?])?;
        if (done + 1) % 100 == 0 || done + 1 == steps {
            println!("step {} of {steps}, loss {:.3}", done + 1, step.results()?[0].item()?);
        }
    }
    Ok(())
}

/// The loss over windows that do not overlap.
fn evaluate(model: &Model, ids: &[u32]) -> Result<f32> {
    let windows: Vec<_> = ids.windows(LENGTH + 1).step_by(LENGTH).collect();
    let mut total = 0.0;
    for batch in windows.chunks(BATCH) {
        let inputs = stacked(batch)?.to_device(Device::auto())?;
        total += no_grad(|| loss(model, &inputs))?.item()? * batch.len() as f32;
    }
    Ok(total / windows.len() as f32)
}

/// Continues `start`, drawing each symbol from the model's probabilities.
fn sample(model: &Model, start: &[u32]) -> Result<Vec<u32>> {
    let mut step = Step::new(InputShapes::new().indices([1, LENGTH]), |inputs| {
        let logits = model.forward(&inputs[0])?.narrow(1, LENGTH - 1, 1)?;
        Ok([logits.softmax(-1)?.multinomial(1, false)?])
    })?;
    let mut ids = start[..LENGTH].to_vec();
    for done in 0..SAMPLE_LENGTH {
        step.run(&[Tensor::from_indices(&ids[done..], &[1, LENGTH], Device::cpu())?])?;
        ids.extend(step.results()?[0].to_indices()?);
    }
    Ok(ids.split_off(LENGTH))
}

fn main() -> Result<()> {
    let usage = || Error::new(ErrorKind::Invalid, "usage: text gpt|lstm FILE [STEPS [bf16]]");
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (arguments, precision) = match &arguments[..] {
        [others @ .., last] if others.len() == 3 && last == "bf16" => (others, Precision::Bf16),
        all => (all, Precision::Tf32),
    };
    let (kind, path, steps) = match arguments {
        [kind, path] => (kind, path, 2000),
        [kind, path, steps] => (kind, path, steps.to_string_lossy().parse().map_err(|_| usage())?),
        _ => return Err(usage()),
    };
    let build = match kind.to_str() {
        Some("gpt") => gpt,
        Some("lstm") => lstm,
        _ => return Err(usage()),
    };

    let text = std::fs::read(path).map_err(|cause| Error::io(path, cause))?;
    let symbols: Vec<u8> = (0..=u8::MAX).filter(|byte| text.contains(byte)).collect();
    let ids: Vec<_> = text.iter().map(|byte| symbols.partition_point(|symbol| symbol < byte) as u32).collect();
    let (train_ids, test_ids) = ids.split_at(ids.len() * 9 / 10);
    if test_ids.len() <= LENGTH {
        return Err(Error::new(ErrorKind::Data, format!("the text must be longer than {} bytes", 10 * LENGTH)));
    }

    let model = Model::new(build(symbols.len()));
    train(&model, train_ids, steps, precision)?;
    model.eval();
    println!("\nloss on the last tenth of the text: {:.3} nats a byte\n", evaluate(&model, test_ids)?);
    let written: Vec<_> = sample(&model, test_ids)?.into_iter().map(|id| symbols[id as usize]).collect();
    println!("{}", String::from_utf8_lossy(&written));
    Ok(())
}
