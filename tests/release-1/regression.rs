//! Fits a curve, and stops once it is close enough: `cargo run --release --example regression`.

use std::ops::ControlFlow;

use tare::prelude::*;

fn curve(x: f32) -> f32 {
    (3.0 * x).sin() + 0.5 * x
}

fn column(values: Vec<f32>) -> Values {
    let shape = [values.len(), 1];
    Values::from(values).with_shape(shape)
}

fn main() -> tare::Result<()> {
    let xs: Vec<f32> = (-1000..1000).map(|step| step as f32 / 500.0).collect();
    let ys = xs.iter().copied().map(curve).collect();
    let data = Dataset::new(column(xs), column(ys))?.hold_out(0.2, 0)?;

    let hidden = Sequential::new().push(Linear::new(1, 32)).push(Tanh).push(Linear::new(32, 32)).push(Tanh);
    let trained = Trainer::new(hidden.push(Linear::new(32, 1)), Adam::new(0.01))
        .loss(Loss::mse())
        .batch_size(32)
        .schedule(Schedule::Cosine)
        .on_epoch(|epoch| match epoch.test {
            Some(test) if test.loss < 1e-4 => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        })
        .fit(&data, 100)?;
    trained.history().last().iter().for_each(|epoch| println!("{epoch}"));

    let probes = vec![-1.5, 0.25, 1.0];
    let predicted = trained.predictor().predict(column(probes.clone()))?.to_vec()?;
    for (x, y) in probes.into_iter().zip(predicted) {
        println!("f({x}) = {:.3}, predicted {y:.3}", curve(x));
    }
    Ok(())
}
