//! Convolutions. A sequence is an image of height 1.

use tare_core::{ConvOptions, Padding, Param, Result, Size2d, Tensor, ensure};

use super::weighted::{bias_anew, bias_for, on_device_of, weight_of};

/// What a convolution is besides its parameters.
#[derive(Clone, Copy, Debug)]
struct Filter {
    /// The channels that the weight's second axis has one group of.
    grouped_channels: usize,
    out_channels: usize,
    options: ConvOptions,
}

impl Filter {
    fn new(grouped_channels: usize, out_channels: usize) -> Self {
        Self { grouped_channels, out_channels, options: ConvOptions::default() }
    }

    /// `side` names the channels that are grouped.
    fn checked_options(&self, side: &str) -> Result<ConvOptions> {
        let Self { grouped_channels: count, options: ConvOptions { groups, .. }, .. } = *self;
        ensure!(count.is_multiple_of(groups), Invalid, "{count} {side} channels do not divide into {groups} groups");
        Ok(self.options)
    }
}

/// The options of every convolution, given what it takes as a size and as a padding.
macro_rules! filter_options {
    ($size:ty, $padding:ty) => {
        /// The distance between positions.
        #[must_use]
        pub fn stride(mut self, stride: $size) -> Self {
            self.filter.options = self.filter.options.stride(stride);
            self
        }

        /// The zeros on each side, or [`Padding::Same`]. A transposed convolution takes only sizes, which are cut
        /// from each side of its output.
        #[must_use]
        pub fn padding(mut self, padding: $padding) -> Self {
            self.filter.options = self.filter.options.padding(padding.into());
            self
        }

        /// The distance between taps.
        #[must_use]
        pub fn dilation(mut self, dilation: $size) -> Self {
            self.filter.options = self.filter.options.dilation(dilation);
            self
        }

        /// The number of independent sets of channels.
        #[must_use]
        pub fn groups(mut self, groups: usize) -> Self {
            let mut shape = self.weight.shape().to_vec();
            shape[1] = self.filter.grouped_channels / groups.max(1);
            self.filter.options.groups = groups;
            let weight = weight_of(&shape);
            Self { bias: self.bias.map(|_| bias_for(&weight, self.filter.out_channels)), weight, ..self }
        }

        /// Whether it has a bias.
        #[must_use]
        pub fn bias(self, bias: bool) -> Self {
            Self { bias: bias_anew(&self.weight, self.filter.out_channels, bias), ..self }
        }
    };
}

/// A convolution over images `[N, C, H, W]`.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{Conv2d, Padding};
///
/// let halving = Conv2d::new(3, 16, [3, 5]).stride(2).padding([1, 2]);
/// let depthwise = Conv2d::new(16, 16, 3).groups(16).padding(Padding::Same).bias(false);
/// assert_eq!(depthwise.weight.shape(), [16, 1, 3, 3]);
/// ```
#[derive(Clone, Debug)]
pub struct Conv2d {
    /// `[out_channels, in_channels / groups, height, width]`.
    pub weight: Param,
    /// `[out_channels]`.
    pub bias: Option<Param>,
    filter: Filter,
}

impl Conv2d {
    /// With stride 1, no padding, and a bias. A size is one number or `[height, width]`.
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: impl Into<Size2d>) -> Self {
        let [height, width] = kernel_size.into().0;
        let weight = weight_of(&[out_channels, in_channels, height, width]);
        Self { bias: Some(bias_for(&weight, out_channels)), weight, filter: Filter::new(in_channels, out_channels) }
    }

    filter_options!(impl Into<Size2d>, impl Into<Padding>);
}

layer!(Conv2d, "conv2d", [weight, bias], |Self { weight, bias, filter }, x| {
    let options = filter.checked_options("input")?;
    x.conv2d(&weight.on(x.device())?, on_device_of(x, bias)?.as_ref(), options)
});

/// A convolution over sequences `[N, C, L]`.
#[derive(Clone, Debug)]
pub struct Conv1d {
    /// `[out_channels, in_channels / groups, kernel_size]`.
    pub weight: Param,
    /// `[out_channels]`.
    pub bias: Option<Param>,
    filter: Filter,
}

impl Conv1d {
    /// With stride 1, no padding, and a bias.
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: usize) -> Self {
        let weight = weight_of(&[out_channels, in_channels, kernel_size]);
        Self { bias: Some(bias_for(&weight, out_channels)), weight, filter: Filter::new(in_channels, out_channels) }
    }

    filter_options!(usize, impl Into<Padding>);
}

layer!(Conv1d, "conv1d", [weight, bias], |Self { weight, bias, filter }, x| {
    let square = filter.checked_options("input")?;
    let mut options = square.stride([1, square.stride[1]]).dilation([1, square.dilation[1]]);
    if let Padding::Each(pair) = square.padding {
        ensure!(pair[0] == pair[1], Invalid, "its padding is one number, not {pair:?}; `Tensor::pad` takes two");
        options = options.padding([0, pair[1]]);
    }
    let weight = weight.on(x.device())?.unsqueeze(2)?;
    as_images(x, |images| images.conv2d(&weight, on_device_of(x, bias)?.as_ref(), options))
});

/// What `work` makes of sequences `[N, C, L]`, given them as images.
pub(super) fn as_images(x: &Tensor, work: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    ensure!(x.shape().len() == 3, Shape, "it needs sequences [N, C, L], but got {:?}", x.shape());
    let y = work(x.unsqueeze(2)?).map_err(|error| error.context(format!("on {:?}, as images of height 1", x.shape())));
    y?.squeeze(2)
}

/// A transposed convolution over images `[N, C, H, W]`. Its stride is the distance in the output between neighbouring
/// pixels of the input, and so makes the image larger.
#[derive(Clone, Debug)]
pub struct ConvTranspose2d {
    /// `[in_channels, out_channels / groups, height, width]`.
    pub weight: Param,
    /// `[out_channels]`.
    pub bias: Option<Param>,
    filter: Filter,
    output_padding: Size2d,
}

impl ConvTranspose2d {
    /// With stride 1, no padding, and a bias. A size is one number or `[height, width]`.
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: impl Into<Size2d>) -> Self {
        let [height, width] = kernel_size.into().0;
        let weight = weight_of(&[in_channels, out_channels, height, width]);
        let filter = Filter::new(out_channels, out_channels);
        Self { bias: Some(bias_for(&weight, out_channels)), weight, filter, output_padding: 0.into() }
    }

    filter_options!(impl Into<Size2d>, impl Into<Size2d>);

    setters! {
        /// What is added to the output below and to the right: less than the stride or the dilation.
        output_padding: impl Into<Size2d> => output_padding;
    }
}

layer!(ConvTranspose2d, "conv_transpose2d", [weight, bias], |Self { weight, bias, filter, output_padding }, x| {
    let options = filter.checked_options("output")?;
    x.conv_transpose2d(&weight.on(x.device())?, on_device_of(x, bias)?.as_ref(), options, *output_padding)
});
