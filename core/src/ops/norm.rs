//! Batch normalisation.

use crate::graph::{Binary, Form, Normalization, Op, Pass};
use crate::{Param, Real, Result, Tensor, ensure};

/// Normalises each channel of `[N, C, ..]`, with the parameters `[weight, bias, running_mean, running_variance]`.
///
/// With a `momentum` it trains: it uses the batch's own statistics, and moves the running ones towards them. Without,
/// it uses the running ones.
pub fn batch_norm(x: &Tensor, parameters: [&Param; 4], momentum: Option<f32>, epsilon: f32) -> Result<Tensor> {
    x.expect_float("batch_norm")?;
    let shape = x.shape();
    let expected = parameters[0].shape();
    let suits = shape.get(1..2).is_some_and(|channels| parameters.iter().all(|vector| vector.shape() == channels));
    ensure!(suits, Shape, "batch_norm: the weight {expected:?} does not suit the channels of the input {shape:?}");
    let rows = x.count() / shape[1];
    let batch_statistics = momentum.is_some();
    ensure!(rows > 1 || !batch_statistics, Shape, "batch_norm cannot train on one value per channel, as in {shape:?}");

    let [weight, bias, mean, variance] = parameters.map(|parameter| parameter.on(x.device));
    let mut statistics = vec![mean?.detach(), variance?.detach()];
    if let Some(momentum) = momentum {
        let own = Tensor::apply_all(Op::Moments, &[x], vec![Form::floats(expected); 2])?;
        // The running variance is unbiased; the one that normalises is not.
        for (index, share) in [momentum, momentum * rows as f32 / (rows - 1) as f32].into_iter().enumerate() {
            let blend = Binary::Blend(Real(1.0 - momentum), Real(share));
            parameters[2 + index].assign(&statistics[index].binary("batch_norm", blend, &own[index])?)?;
        }
        statistics = own;
    }
    let norm = Normalization { epsilon: Real(epsilon), batch_statistics };
    Tensor::apply(Op::Normalize(norm, Pass::Forward), &[x, &statistics[0], &statistics[1], &weight?, &bias?], shape)
}
