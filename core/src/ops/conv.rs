//! Convolution.

use super::linear::check_bias;
use super::window::check_steps;
use crate::graph::{Convolution, Op, Pass, Window};
use crate::{Padding, Result, Size2d, Tensor, ensure, error};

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
        let expected = group_channels * groups;
        if in_channels != expected {
            let wants = format!("the weight {:?} expects {expected} input channels", weight.shape());
            return Err(error!(Shape, "conv2d: {wants}, but the input is {:?}", self.shape()));
        }
        check_bias("conv2d", weight, bias)?;
        let conv = Convolution { window, groups, bias: bias.is_some(), relu: false, pool: false };
        let inputs: Vec<_> = [self, weight].into_iter().chain(bias).collect();
        Self::apply(Op::Conv(conv, Pass::Forward), &inputs, &[batch, out_channels, window.output[0], window.output[1]])
    }

    /// The transposed convolution of images `[N, C, H, W]` with a weight `[C, out_channels / groups, kh, kw]`. The
    /// padding is cut from each side of the result, and `output_padding` is added below and to the right.
    pub fn conv_transpose2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions,
        output_padding: impl Into<Size2d>,
    ) -> Result<Self> {
        const NAME: &str = "conv_transpose2d";
        weight.expect_float(NAME)?;
        let &[in_channels, group_channels, height, width] = weight.shape() else {
            return Err(error!(Shape, "{NAME} needs a weight [in, out, kh, kw], but got {:?}", weight.shape()));
        };
        let groups = options.groups;
        let window = self.transposed_window(NAME, [height, width], options, output_padding.into().0)?;
        let divides = in_channels.is_multiple_of(groups);
        ensure!(divides, Invalid, "{NAME}: {in_channels} input channels do not divide into {groups} groups");
        if self.shape()[1] != in_channels {
            let wants = format!("the weight {:?} expects {in_channels} input channels", weight.shape());
            return Err(error!(Shape, "{NAME}: {wants}, but the input is {:?}", self.shape()));
        }
        let channels = group_channels * groups;
        let op = Op::ConvTranspose(Convolution { window, groups, bias: false, relu: false, pool: false });
        let y = Self::apply(op, &[self, weight], &[self.shape()[0], channels, window.input[0], window.input[1]])?;
        let Some(bias) = bias else { return Ok(y) };
        ensure!(
            bias.shape() == [channels],
            Shape,
            "{NAME}: the bias {:?} does not suit {channels} channels",
            bias.shape()
        );
        y + bias.reshape(&[channels, 1, 1])?
    }

    /// The path of the convolution whose output these images would be.
    fn transposed_window(
        &self,
        operation: &str,
        size: [usize; 2],
        options: ConvOptions,
        extra: [usize; 2],
    ) -> Result<Window> {
        let ConvOptions { stride, padding, dilation, .. } = options;
        let [_, _, height, width] = self.images(operation)?;
        let Padding::Each(padding) = padding else {
            return Err(error!(Invalid, "{operation} has no \"same\" padding; give a number"));
        };
        check_steps(operation, [size, stride, dilation])?;
        let is_small = (0..2).all(|axis| extra[axis] < stride[axis].max(dilation[axis]));
        ensure!(
            is_small,
            Invalid,
            "{operation}: the output padding {extra:?} must be below the stride or the dilation"
        );
        let output = [height, width];
        let input = [0, 1].map(|axis| {
            let span = (size[axis] - 1) * dilation[axis] + 1;
            let reach = (output[axis] - 1).saturating_mul(stride[axis]).saturating_add(span + extra[axis]);
            reach.saturating_sub(padding[axis].saturating_mul(2))
        });
        ensure!(
            !input.contains(&0),
            Shape,
            "{operation}: the padding {padding:?} leaves nothing of {:?}",
            self.shape()
        );
        Ok(Window { input, output, size, stride, padding, dilation })
    }
}
