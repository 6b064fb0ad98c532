//! Batch normalisation.

use tare_kernels::{Binary, Function, Kernel, Norm, Real};

use super::linear::Weighted;
use crate::dispatch::emit;
use crate::layout::Layout;
use crate::trace::{self, Samples, Tail};
use crate::{Param, Result, Tensor, ensure};

/// Normalises each channel of `[N, C, ..]`, with the parameters `[weight, bias, running_mean, running_variance]`.
///
/// With a `momentum` it trains: it uses the batch's own statistics, and moves the running ones towards them. Without,
/// it uses the running ones.
pub fn batch_norm(x: &Tensor, parameters: [&Param; 4], momentum: Option<f32>, epsilon: f32) -> Result<Tensor> {
    x.expect_float("batch_norm")?;
    let (shape, expected) = (x.shape(), parameters[0].shape());
    let suits = shape.get(1..2).is_some_and(|channels| parameters.iter().all(|vector| vector.shape() == channels));
    ensure!(suits, Shape, "batch_norm: the weight {expected:?} does not suit the channels of the input {shape:?}");
    let (channels, rows) = (shape[1], x.layout.len() / shape[1]);
    let batch_statistics = momentum.is_some();
    ensure!(rows > 1 || !batch_statistics, Shape, "batch_norm cannot train on one value per channel, as in {shape:?}");
    let norm = Norm { rows, channels, epsilon: Real(epsilon), relu: false, batch_statistics, dtype: x.dtype };

    let [weight, bias, mean, variance] = parameters.map(|parameter| parameter.on(x.device));
    let order: Vec<_> = (0..x.rank()).filter(|&axis| axis != 1).chain([1]).collect();
    let operands = Weighted::new(x, &order, x.dtype, &weight?, Some(&bias?))?;
    let mut statistics = [mean?.plain(), variance?.plain()];
    let mixed = if batch_statistics { 0..x.rank() } else { 1..2 };
    Samples::note(epsilon);
    let samples = Samples::through_layer("batch_norm", x, mixed, &[]);
    if let Some(momentum) = momentum {
        let own = [x.empty_f32(&[channels])?, x.empty_f32(&[channels])?];
        emit(Kernel::Moments(norm), &[Some(&operands.x)], &[Some(&own[0]), Some(&own[1])])?;
        // The running variance is unbiased; the one that normalises is not.
        for (index, share) in [momentum, momentum * rows as f32 / (rows - 1) as f32].into_iter().enumerate() {
            let blend = Function::Binary(Binary::Blend(Real(1.0 - momentum), Real(share)));
            parameters[2 + index].assign(&Tensor::map(blend, &[&statistics[index], &own[index]], &[channels])?)?;
        }
        statistics = own;
    }
    normalize(norm, operands, statistics, order, samples)
}

fn normalize(
    norm: Norm,
    operands: Weighted,
    statistics: [Tensor; 2],
    order: Vec<usize>,
    samples: Samples,
) -> Result<Tensor> {
    let Weighted { x, weight, bias, .. } = &operands;
    let kept: Vec<_> = [x, &statistics[0], &statistics[1], weight].into_iter().chain(bias).map(Tensor::plain).collect();
    let layout = Layout::dense(x.shape(), &order)?;
    let y = x.empty(layout.clone(), norm.dtype)?;
    emit(Kernel::Normalize(norm), &kept.iter().map(Some).collect::<Vec<_>>(), &[Some(&y)])?;

    let gradient_order = order.clone();
    let y = Tensor { samples, ..y }.track(&[Some(x), Some(weight), bias.as_ref()], move |dy, wanted| {
        let dy = dy.dense(&gradient_order, norm.dtype)?;
        let mut inputs: Vec<_> = [&dy].into_iter().chain(&kept).map(Some).collect();
        let sums = [dy.empty_f32(&[norm.channels])?, dy.empty_f32(&[norm.channels])?];
        emit(Kernel::NormWeightGradient(norm), &inputs, &sums.each_ref().map(Some))?;
        let dx = wanted[0].then(|| dy.empty(layout, norm.dtype)).transpose()?;
        inputs.extend(sums.iter().map(|sum| norm.batch_statistics.then_some(sum)));
        emit(Kernel::NormInputGradient(norm), &inputs, &[dx.as_ref()])?;
        Ok([dx].into_iter().chain(sums.map(Some)).collect())
    });
    Ok(trace::offer(y, move |tail| {
        let fused = Norm { relu: true, ..norm };
        (tail == Tail::Relu).then(|| normalize(fused, operands.clone(), statistics.clone(), order.clone(), samples))
    }))
}
