//! Convolution.

use super::linear::check_bias;
use super::window::check_steps;
use crate::graph::{Convolution, Op, Pass, Window};
use crate::{Padding, Result, Size2d, Tensor, ensure, error};

const TRANSPOSED: &str = "conv_transpose2d";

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

impl ConvOptions {
    setters! {
        stride(stride: impl Into<Size2d>) => stride.into().0;
        padding(padding: impl Into<Padding>) => padding.into();
        dilation(dilation: impl Into<Size2d>) => dilation.into().0;
        groups(groups: usize) => groups;
    }
}

impl Tensor {
    /// Convolves images `[N, C, H, W]` with a weight `[out_channels, C / groups, kh, kw]`.
    pub fn conv2d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions) -> Result<Self> {
        let &[out_channels, group_channels, height, width] = weight.shape() else {
            return Err(error!(Shape, "conv2d needs a weight [out, in, kh, kw], but got {:?}", weight.shape()));
        };
        let ConvOptions { stride, padding, dilation, groups } = options;
        let window = self.window("conv2d", [[height, width], stride, dilation], padding)?;
        let divides = out_channels.is_multiple_of(groups);
        ensure!(divides, Invalid, "conv2d: {out_channels} output channels do not divide into {groups} groups");
        self.check_channels("conv2d", weight, group_channels * groups)?;
        check_bias("conv2d", weight, bias)?;
        let conv = Convolution { window, groups, bias: bias.is_some(), relu: false, pool: false };
        let inputs: Vec<_> = [self, weight].into_iter().chain(bias).collect();
        Self::apply(Op::Conv(conv, Pass::Forward), &inputs, &[[self.shape()[0], out_channels], window.output].concat())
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
        weight.expect_float(TRANSPOSED)?;
        let &[in_channels, group_channels, height, width] = weight.shape() else {
            return Err(error!(Shape, "{TRANSPOSED} needs a weight [in, out, kh, kw], but got {:?}", weight.shape()));
        };
        let groups = options.groups;
        let window = self.transposed_window([height, width], options, output_padding.into().0)?;
        let divides = in_channels.is_multiple_of(groups);
        ensure!(divides, Invalid, "{TRANSPOSED}: {in_channels} input channels do not divide into {groups} groups");
        self.check_channels(TRANSPOSED, weight, in_channels)?;
        let channels = group_channels * groups;
        let op = Op::ConvTranspose(Convolution { window, groups, bias: false, relu: false, pool: false });
        let y = Self::apply(op, &[self, weight], &[self.shape()[0], channels, window.input[0], window.input[1]])?;
        let Some(bias) = bias else { return Ok(y) };
        let shape = bias.shape();
        ensure!(shape == [channels], Shape, "{TRANSPOSED}: the bias {shape:?} does not suit {channels} channels");
        y + bias.reshape(&[channels, 1, 1])?
    }

    fn check_channels(&self, operation: &str, weight: &Self, expected: usize) -> Result<()> {
        let wants = || format!("the weight {:?} expects {expected} input channels", weight.shape());
        ensure!(self.shape()[1] == expected, Shape, "{operation}: {}, but the input is {:?}", wants(), self.shape());
        Ok(())
    }

    /// The path of the convolution whose output these images would be.
    fn transposed_window(&self, size: [usize; 2], options: ConvOptions, extra: [usize; 2]) -> Result<Window> {
        let ConvOptions { stride, padding, dilation, .. } = options;
        let shape @ [_, _, height, width] = self.images(TRANSPOSED)?;
        let Padding::Each(padding) = padding else {
            return Err(error!(Invalid, "{TRANSPOSED} has no \"same\" padding; give a number"));
        };
        check_steps(TRANSPOSED, [size, stride, dilation])?;
        let fits = (0..2).all(|axis| extra[axis] < stride[axis].max(dilation[axis]));
        ensure!(fits, Invalid, "{TRANSPOSED}: the output padding {extra:?} must be below the stride or the dilation");
        let output = [height, width];
        let input = [0, 1].map(|axis| {
            let span = (size[axis] - 1) * dilation[axis] + 1;
            let reach = (output[axis] - 1).saturating_mul(stride[axis]).saturating_add(span + extra[axis]);
            reach.saturating_sub(padding[axis].saturating_mul(2))
        });
        ensure!(!input.contains(&0), Shape, "{TRANSPOSED}: the padding {padding:?} leaves nothing of {shape:?}");
        Ok(Window { input, output, size, stride, padding, dilation })
    }
}
