//! Normalisation over the batch, and within a sample.

use tare_core::{Init, Param, Result, Tensor, batch_norm, ensure, is_training};

const EPS: f32 = 1e-5;

/// Normalises each channel of `[N, C]` or `[N, C, ..]`: PyTorch's `BatchNorm1d` and `BatchNorm2d`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The scale, which starts at 1.
    pub weight: Param,
    /// The shift, which starts at 0.
    pub bias: Param,
    /// The mean that evaluation uses.
    pub running_mean: Param,
    /// The variance that evaluation uses.
    pub running_var: Param,
    num_batches_tracked: Param,
    eps: f32,
    momentum: f32,
}

impl BatchNorm {
    /// For this many channels.
    pub fn new(num_features: usize) -> Self {
        let (shape, [zero, one]) = ([num_features], [0.0, 1.0].map(Init::Constant));
        Self {
            weight: Param::new(&shape, one),
            bias: Param::new(&shape, zero),
            running_mean: Param::buffer(&shape, zero),
            running_var: Param::buffer(&shape, one),
            num_batches_tracked: Param::buffer(&[], zero),
            eps: EPS,
            momentum: 0.1,
        }
    }

    /// What is added to the variance; 1e-5 by default.
    #[must_use]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// The share of each batch in the running statistics; 0.1 by default.
    #[must_use]
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }
}

layer!(BatchNorm, "batch_norm", [weight, bias, running_mean, running_var, num_batches_tracked], |this, x| {
    let Self { weight, bias, running_mean, running_var, num_batches_tracked: count, eps, momentum } = this;
    check_eps(*eps)?;
    ensure!((0.0..=1.0).contains(momentum), Invalid, "the momentum must be from 0 to 1, not {momentum}");
    let y = batch_norm(x, [weight, bias, running_mean, running_var], is_training().then_some(*momentum), *eps)?;
    if is_training() {
        count.assign(&(count.on(x.device())? + 1.0)?)?;
    }
    Ok(y)
});

/// Normalises over the last axes of each sample, then scales and shifts each element.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The scale, which starts at 1.
    pub weight: Param,
    /// The shift, which starts at 0.
    pub bias: Param,
    eps: f32,
}

impl LayerNorm {
    /// For inputs whose last axes have this shape, such as `[64]`.
    pub fn new(normalized_shape: impl AsRef<[usize]>) -> Self {
        let [weight, bias] = [1.0, 0.0].map(|value| Param::new(normalized_shape.as_ref(), Init::Constant(value)));
        Self { weight, bias, eps: EPS }
    }

    /// What is added to the variance; 1e-5 by default.
    #[must_use]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }
}

layer!(LayerNorm, "layer_norm", [weight, bias], |Self { weight, bias, eps }, x| {
    let (last, shape) = (weight.shape(), x.shape());
    check_eps(*eps)?;
    ensure!(!last.is_empty() && shape.ends_with(last), Shape, "it normalises {last:?}, but the input is {shape:?}");
    let (axes, x) = ((-(last.len() as isize)..0).collect::<Vec<_>>(), x.to_f32()?);
    let centred = (&x - x.mean(&axes, true)?)?;
    let scale = (centred.square()?.mean(&axes, true)? + *eps)?.pow(-0.5)?;
    ((centred * scale)? * weight.on(x.device())?)? + bias.on(x.device())?
});

fn check_eps(eps: f32) -> Result<()> {
    ensure!((0.0..f32::INFINITY).contains(&eps), Invalid, "eps must be finite and at least 0, not {eps}");
    Ok(())
}
