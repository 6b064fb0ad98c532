//! The shapes of the kernels' operands. Images are channels-last, `[N, H, W, C]`; pairs are `[height, width]`.

use crate::{DType, Real};

/// The product of sizes. It saturates, so that an absurd shape asks for absurd scratch rather than overflowing.
pub(crate) fn product(sizes: impl AsRef<[usize]>) -> usize {
    sizes.as_ref().iter().copied().fold(1, usize::saturating_mul)
}

/// How a strided operand's elements lie.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The element type.
    pub dtype: DType,
    /// In elements, one for each axis; 0 repeats a value.
    pub strides: Vec<usize>,
}

/// A window that slides over an image. Positions outside the image are padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The image's size.
    pub input: [usize; 2],
    /// The number of positions. This also settles the padding below and to the right.
    pub output: [usize; 2],
    /// The number of taps.
    pub size: [usize; 2],
    /// The distance between positions.
    pub stride: [usize; 2],
    /// The padding above and to the left.
    pub padding: [usize; 2],
    /// The distance between taps; 1 in pooling.
    pub dilation: [usize; 2],
}

impl Window {
    /// One tap on an image of one pixel.
    pub(crate) const POINT: Self =
        Self { input: [1; 2], output: [1; 2], size: [1; 2], stride: [1; 2], padding: [0; 2], dilation: [1; 2] };

    /// Whether a pixel may lie under several positions of a pooling window.
    pub(crate) fn overlaps(&self) -> bool {
        (0..2).any(|axis| self.size[axis] > self.stride[axis])
    }

    /// The number of taps.
    pub fn taps(&self) -> usize {
        self.size[0] * self.size[1]
    }
}

/// One of the three products that train a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// The layer's output.
    Forward,
    /// The gradient of its input.
    InputGradient,
    /// The gradients of its weight and bias.
    WeightGradient,
}

/// A convolution, then optionally bias, ReLU and 2×2 max pooling with stride 2.
///
/// The weight is `f32` in PyTorch's layout, `[out_channels, in_channels / groups, kh, kw]`, as is its gradient.
///
/// The backward passes take the gradient of the final output, with a *mask* that undoes the fused steps. With `pool`
/// the mask is a `U8` for each output: the winner's place in its window, `2 * row + column`, or [`Conv::BLOCKED`].
/// The first of equal values wins, and a NaN beats every number. With `relu` alone the mask is the output itself, and
/// the gradient passes unless it is `<= 0`. Otherwise there is no mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// The number of images.
    pub batch: usize,
    /// Channels of the input, all groups together.
    pub in_channels: usize,
    /// Channels of the output, all groups together.
    pub out_channels: usize,
    /// The number of groups.
    pub groups: usize,
    /// The filter's path; `window.output` is the size before pooling.
    pub window: Window,
    /// Whether a bias is added.
    pub bias: bool,
    /// Whether ReLU follows.
    pub relu: bool,
    /// Whether pooling follows. An odd last row or column is dropped.
    pub pool: bool,
    /// The type of the input, the output and their gradients.
    pub dtype: DType,
}

impl Conv {
    /// The mask of a window whose largest value ReLU set to zero.
    pub const BLOCKED: u8 = 4;

    /// The size of the output as it is stored, after any pooling.
    pub fn stored_output(&self) -> [usize; 2] {
        self.window.output.map(|size| if self.pool { size / 2 } else { size })
    }

    /// The same work on one-pixel images, if each output pixel depends on the input pixel at its place alone.
    pub(crate) fn flattened(self) -> Self {
        let Window { input, output, size, stride, padding, .. } = self.window;
        let is_pointwise = (size, stride, padding, output) == ([1; 2], [1; 2], [0; 2], input) && !self.pool;
        if is_pointwise {
            Self { batch: product([self.batch, input[0], input[1]]), window: Window::POINT, ..self }
        } else {
            self
        }
    }

    /// The number of weights behind one output value.
    pub fn patch_len(&self) -> usize {
        self.in_channels / self.groups * self.window.taps()
    }
}

/// `[rows, inputs]` times the transpose of an `f32` weight `[outputs, inputs]`, then optionally bias and ReLU. With
/// `relu` the backward passes take the output as their mask, as [`Conv`]'s do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Linear {
    /// The number of samples.
    pub rows: usize,
    /// The input's width.
    pub inputs: usize,
    /// The output's width.
    pub outputs: usize,
    /// Whether a bias is added.
    pub bias: bool,
    /// Whether ReLU follows.
    pub relu: bool,
    /// The type of the input, the output and their gradients.
    pub dtype: DType,
}

impl Linear {
    /// A linear layer is a convolution of one-pixel images.
    pub(crate) fn as_conv(self) -> Conv {
        let Self { rows: batch, inputs: in_channels, outputs: out_channels, bias, relu, dtype } = self;
        Conv { batch, in_channels, out_channels, groups: 1, window: Window::POINT, bias, relu, pool: false, dtype }
    }

    /// The product that a pass comes to.
    pub(crate) fn as_matmul(self, pass: Pass) -> Matmul {
        let Self { rows, inputs, outputs, .. } = self;
        let ([m, n, k], transposed) = match pass {
            Pass::Forward => ([rows, outputs, inputs], [false, true]),
            Pass::InputGradient => ([rows, inputs, outputs], [false, false]),
            Pass::WeightGradient => ([outputs, inputs, rows], [true, false]),
        };
        Matmul { batch: 1, m, n, k, transposed }
    }
}

/// `[batch, m, k]` times `[batch, k, n]`, in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// The number of products.
    pub batch: usize,
    /// Rows of the result.
    pub m: usize,
    /// Columns of the result.
    pub n: usize,
    /// The length of each sum.
    pub k: usize,
    /// For each factor, whether its last two axes are stored swapped.
    pub transposed: [bool; 2],
}

/// Max or average pooling. Padding never wins a maximum, and counts as zeros in an average.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    /// The number of images.
    pub batch: usize,
    /// The number of channels.
    pub channels: usize,
    /// Every position covers at least one pixel.
    pub window: Window,
    /// The type of the input, the output and their gradients.
    pub dtype: DType,
}

impl Pool {
    /// The type that holds a winner's place in its window, `row * width + column`.
    pub fn index_dtype(&self) -> DType {
        if self.window.taps() <= 256 { DType::U8 } else { DType::U32 }
    }
}

/// Batch normalisation of `[rows, channels]`: `(x - mean) / sqrt(variance + epsilon) * weight + bias`. The four
/// vectors are `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    /// Samples times pixels.
    pub rows: usize,
    /// The number of channels.
    pub channels: usize,
    /// Added to the variance.
    pub epsilon: Real,
    /// Whether the mean and variance are those of `x` itself, so that the gradient flows through them too.
    pub batch_statistics: bool,
    /// The type of the input, the output and their gradients.
    pub dtype: DType,
}

/// Picking along an axis: from `[outer, entries, inner]` to `[outer, picks, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Take {
    /// The product of the axes before it.
    pub outer: usize,
    /// The axis's length in the input.
    pub entries: usize,
    /// Its length in the output.
    pub picks: usize,
    /// The product of the axes after it.
    pub inner: usize,
    /// Whether the indices are one list `[picks]`, rather than one for each element of the output.
    pub shared: bool,
    /// The type of the input and the output: `F32` or `U32`.
    pub dtype: DType,
}

impl Take {
    pub(crate) fn input_len(&self) -> usize {
        product([self.outer, self.entries, self.inner])
    }

    pub(crate) fn output_len(&self) -> usize {
        product([self.outer, self.picks, self.inner])
    }

    pub(crate) fn indices_len(&self) -> usize {
        if self.shared { self.picks } else { self.output_len() }
    }

    /// The bits that an index out of range gives.
    pub(crate) fn missing(&self) -> u32 {
        if self.dtype == DType::U32 { u32::MAX } else { f32::NAN.to_bits() }
    }
}
