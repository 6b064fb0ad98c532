//! Convolution, with the bias, ReLU and pooling that can fuse into it.

use tare_kernels::{Conv, Kernel, Pass};

use super::linear::{Weighted, check_bias};
use crate::dispatch::{activation_dtype, emit, target};
use crate::layout::{CHANNELS_LAST, Layout};
use crate::trace::{self, Samples, Tail};
use crate::{DType, Padding, Result, Size2d, Tensor, ensure, error};

/// How [`Tensor::conv2d`] slides. The default is PyTorch's: stride 1, no padding, no dilation, one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvOptions {
    /// The distance between positions.
    pub stride: [usize; 2],
    /// The zeros around the input.
    pub padding: Padding,
    /// The distance between taps.
    pub dilation: [usize; 2],
    /// The number of independent sets of channels.
    pub groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: [1; 2], padding: 0.into(), dilation: [1; 2], groups: 1 }
    }
}

#[allow(missing_docs, reason = "each sets the field of its name")]
impl ConvOptions {
    #[must_use]
    pub fn stride(self, stride: impl Into<Size2d>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    #[must_use]
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    #[must_use]
    pub fn dilation(self, dilation: impl Into<Size2d>) -> Self {
        Self { dilation: dilation.into().0, ..self }
    }

    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

impl Tensor {
    /// Convolves images `[N, C, H, W]` with a weight `[out_channels, C / groups, kh, kw]`.
    pub fn conv2d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions) -> Result<Self> {
        let &[out_channels, group_channels, height, width] = weight.shape() else {
            return Err(error!(Shape, "conv2d needs a weight [out, in, kh, kw], but got {:?}", weight.shape()));
        };
        let ConvOptions { stride, padding, dilation, groups } = options;
        let (batch, in_channels, window) = self.window("conv2d", [[height, width], stride, dilation], padding)?;
        let divides = out_channels.is_multiple_of(groups);
        ensure!(divides, Invalid, "conv2d: {out_channels} output channels do not divide into {groups} groups");
        let (expected, shape) = (group_channels * groups, self.shape());
        if in_channels != expected {
            let wants = format!("the weight {:?} expects {expected} input channels", weight.shape());
            return Err(error!(Shape, "conv2d: {wants}, but the input is {shape:?}"));
        }
        check_bias("conv2d", weight, bias)?;
        let (dtype, has_bias) = (activation_dtype(self.device), bias.is_some());
        let conv =
            Conv { batch, in_channels, out_channels, groups, window, bias: has_bias, relu: false, pool: false, dtype };
        let samples = Samples::through_layer("conv2d", self, 1..4, &[Some(weight), bias]);
        convolve(conv, Weighted::new(self, &CHANNELS_LAST, dtype, weight, bias)?, samples)
    }
}

fn convolve(conv: Conv, operands: Weighted, samples: Samples) -> Result<Tensor> {
    let Weighted { x, weight, bias, .. } = &operands;
    let [height, width] = conv.stored_output();
    let layout = Layout::dense(&[conv.batch, conv.out_channels, height, width], &CHANNELS_LAST)?;
    let y = x.empty(layout.clone(), conv.dtype)?;
    let winners = conv.pool.then(|| x.empty(layout, DType::U8)).transpose()?;
    let packed = pack(conv, Pass::Forward, weight)?;
    let inputs = [Some(x), Some(weight), bias.as_ref(), packed.as_ref()];
    emit(Kernel::Conv(conv, Pass::Forward), &inputs, &[Some(&y), winners.as_ref()])?;

    let mask = winners.or_else(|| conv.relu.then(|| y.plain()));
    let packed_for_backward = move |weight: &Tensor| Ok(vec![pack(conv, Pass::InputGradient, weight)?]);
    let y = operands.track(Tensor { samples, ..y }, mask, move |pass| Kernel::Conv(conv, pass), packed_for_backward);
    Ok(trace::offer(y, move |tail| match tail {
        Tail::Relu => Some(convolve(Conv { relu: true, ..conv }, operands.clone(), samples)),
        Tail::Pool => (!conv.pool).then(|| convolve(Conv { pool: true, ..conv }, operands.clone(), samples)),
    }))
}

fn pack(conv: Conv, pass: Pass, weight: &Tensor) -> Result<Option<Tensor>> {
    let bytes = conv.packed_bytes(pass, &target(weight.device));
    if bytes == 0 {
        return Ok(None);
    }
    let packed = weight.empty(Layout::contiguous(&[bytes])?, DType::U8)?;
    trace::note_scratch(&packed);
    emit(Kernel::PackWeight(conv, pass), &[Some(weight)], &[Some(&packed)]).map(|()| Some(packed))
}
