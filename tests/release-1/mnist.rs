//! Trains a small CNN on the bundled digits: `cargo run --release --example mnist`.

use std::ops::ControlFlow;

use tare::prelude::*;

fn main() -> tare::Result<()> {
    let data = Mnist::sample()?;
    let model = Sequential::new()
        .push(Conv2d::new(1, 32, 3).padding(1))
        .push(Relu)
        .push(MaxPool2d::new(2))
        .push(Conv2d::new(32, 64, 3).padding(1))
        .push(Relu)
        .push(MaxPool2d::new(2))
        .push(Flatten)
        .push(Linear::new(64 * 7 * 7, 128))
        .push(Relu)
        .push(Linear::new(128, 10));

    let trainer = Trainer::new(model, Adam::new(1e-3)).batch_size(100).on_epoch(|epoch| {
        println!("{epoch}");
        ControlFlow::Continue(())
    });
    println!("The run will take {}.", Bytes(trainer.plan(&data)?.peak_bytes));
    let trained = trainer.fit(&data, 3)?;
    println!("\n{}", trained.report);

    // Optional: give everything back, so that a leak checker finds nothing.
    drop(trained);
    Device::auto().shutdown()
}
