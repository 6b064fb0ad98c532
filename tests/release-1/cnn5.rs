//! Trains a five-layer CNN on 150×150 images, and shows where its memory goes.
//!
//! `cargo run --release --example cnn5` trains briefly on the bundled digits, enlarged; add the path of an image folder
//! to train on that.

use std::ops::ControlFlow;

use tare::prelude::*;

const INPUT: [usize; 3] = [3, 150, 150];

fn main() -> tare::Result<()> {
    let (data, epochs, steps) = match std::env::args_os().nth(1) {
        Some(folder) => (Dataset::open(folder, INPUT)?, 15, usize::MAX),
        None => (Mnist::sample()?.resized(INPUT)?, 1, 100),
    };

    let mut model = Sequential::new();
    for channels in [3, 32, 64, 128, 256, 256].windows(2) {
        model = model.push(Conv2d::new(channels[0], channels[1], 3).padding(1)).push(Relu).push(MaxPool2d::new(2));
    }
    let model =
        model.push(Flatten).push(Linear::new(4096, 256)).push(Relu).push(Linear::new(256, data.classes().len()));

    let trained = Trainer::new(model, Adam::new(1e-3))
        .batch_size(20)
        .max_steps(steps)
        .on_progress(|now| eprint!("step {} of {}, loss {:.4}\r", now.step, now.steps, now.loss))
        .on_epoch(|epoch| {
            println!("{epoch}");
            ControlFlow::Continue(())
        })
        .fit(&data, epochs)?;
    println!("\n{}", trained.report);

    // Optional: give everything back, so that a leak checker finds nothing.
    drop(trained);
    Device::auto().shutdown()
}
