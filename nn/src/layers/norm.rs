//! Normalisation over the batch, and within a sample.

use tare_core::{Init, Param, Result, Tensor, batch_norm, ensure, param};

use crate::places::is_value_in_training;

const EPS: f32 = 1e-5;

/// Normalises each channel of `[N, C]` or `[N, C, ..]`: PyTorch's `BatchNorm1d` and `BatchNorm2d`.
#[derive(Clone, Debug)]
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

    setters! {
        /// What is added to the variance; 1e-5 by default.
        eps: f32 => eps;
        /// The share of each batch in the running statistics; 0.1 by default.
        momentum: f32 => momentum;
    }
}

layer!(BatchNorm, "batch_norm", [weight, bias, running_mean, running_var, num_batches_tracked], |this, x| {
    let Self { weight, bias, running_mean, running_var, num_batches_tracked: count, eps, momentum } = this;
    check_eps(*eps)?;
    ensure!((0.0..=1.0).contains(momentum), Invalid, "the momentum must be from 0 to 1, not {momentum}");
    let is_training = is_value_in_training(param::id(running_mean));
    let y = batch_norm(x, [weight, bias, running_mean, running_var], is_training.then_some(*momentum), *eps)?;
    if is_training {
        count.assign(&(count.on(x.device())? + 1.0)?)?;
    }
    Ok(y)
});

/// Normalises over the last axes of each sample, then scales and shifts each element.
#[derive(Clone, Debug)]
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

    setters! {
        /// What is added to the variance; 1e-5 by default.
        eps: f32 => eps;
    }
}

layer!(LayerNorm, "layer_norm", [weight, bias], |Self { weight, bias, eps }, x| {
    let y = standardized(x, &last_axes(x, weight.shape())?, *eps)?;
    (y * weight.on(x.device())?)? + bias.on(x.device())?
});

/// Divides by the root mean square over the last axes of each sample, then scales each element.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// The scale, which starts at 1.
    pub weight: Param,
    eps: f32,
}

impl RmsNorm {
    /// For inputs whose last axes have this shape, such as `[64]`.
    pub fn new(normalized_shape: impl AsRef<[usize]>) -> Self {
        Self { weight: Param::new(normalized_shape.as_ref(), Init::Constant(1.0)), eps: f32::EPSILON }
    }

    setters! {
        /// What is added to the mean square; `f32::EPSILON` by default.
        eps: f32 => eps;
    }
}

layer!(RmsNorm, "rms_norm", [weight], |Self { weight, eps }, x| {
    over_root_mean_square(x.to_f32()?, &last_axes(x, weight.shape())?, *eps)? * weight.on(x.device())?
});

/// Normalises each group of channels within each sample of `[N, C, ..]`, then scales and shifts each channel. Unlike
/// [`BatchNorm`], it lets a budget split the batch.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    /// The scale, which starts at 1.
    pub weight: Param,
    /// The shift, which starts at 0.
    pub bias: Param,
    num_groups: usize,
    eps: f32,
}

impl GroupNorm {
    /// For channels that divide into this many groups.
    pub fn new(num_groups: usize, num_channels: usize) -> Self {
        let [weight, bias] = [1.0, 0.0].map(|value| Param::new(&[num_channels], Init::Constant(value)));
        Self { weight, bias, num_groups, eps: EPS }
    }

    setters! {
        /// What is added to the variance; 1e-5 by default.
        eps: f32 => eps;
    }
}

layer!(GroupNorm, "group_norm", [weight, bias], |&Self { ref weight, ref bias, num_groups: groups, eps }, x| {
    let channels = weight.shape()[0];
    let shape = x.shape();
    ensure!(shape.get(1) == Some(&channels), Shape, "it needs an input [N, {channels}, ..], but got {shape:?}");
    ensure!(channels.is_multiple_of(groups), Invalid, "{channels} channels do not divide into {groups} groups");
    // Channels and pixels keep axes of their own, so that this is a view of channels-last images too.
    let grouped = [shape[0], groups, channels / groups, shape[2..].iter().product()];
    let per_channel = |vector: &Param| vector.on(x.device())?.reshape(&[groups, channels / groups, 1]);
    let y = standardized(&x.reshape(&grouped)?, &[2, 3], eps)?;
    ((y * per_channel(weight)?)? + per_channel(bias)?)?.reshape(shape)
});

/// The last axes of `x`, which must have this shape.
fn last_axes(x: &Tensor, last: &[usize]) -> Result<Vec<isize>> {
    let shape = x.shape();
    ensure!(!last.is_empty() && shape.ends_with(last), Shape, "it normalises {last:?}, but the input is {shape:?}");
    Ok((-(last.len() as isize)..0).collect())
}

/// With mean 0 and variance 1 over `axes`.
fn standardized(x: &Tensor, axes: &[isize], eps: f32) -> Result<Tensor> {
    let x = x.to_f32()?;
    over_root_mean_square((&x - x.mean(axes, true)?)?, axes, eps)
}

fn over_root_mean_square(x: Tensor, axes: &[isize], eps: f32) -> Result<Tensor> {
    check_eps(eps)?;
    let scale = (x.square()?.mean(axes, true)? + eps)?.pow(-0.5)?;
    x * scale
}

fn check_eps(eps: f32) -> Result<()> {
    ensure!((0.0..f32::INFINITY).contains(&eps), Invalid, "eps must be finite and at least 0, not {eps}");
    Ok(())
}
