//! The convolutions beside [`Conv2d`](super::Conv2d), and pooling along one axis. A sequence is an image of height 1.

use tare_core::{ConvOptions, Padding, Param, PoolOptions, Result, Size2d, Tensor, ensure};

use super::weighted::{check_groups, filter_options, on_device_of, starting_values, weight_and_bias};

/// What `work` makes of sequences `[N, C, L]`, given them as images.
fn as_images(x: &Tensor, work: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    ensure!(x.shape().len() == 3, Shape, "it needs sequences [N, C, L], but got {:?}", x.shape());
    let y = work(x.unsqueeze(2)?).map_err(|error| error.context(format!("on {:?}, as images of height 1", x.shape())));
    y?.squeeze(2)
}

/// A convolution over sequences `[N, C, L]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conv1d {
    /// `[out_channels, in_channels / groups, kernel_size]`.
    pub weight: Param,
    /// `[out_channels]`.
    pub bias: Option<Param>,
    in_channels: usize,
    options: ConvOptions,
}

impl Conv1d {
    /// With stride 1, no padding, and a bias.
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: usize) -> Self {
        let (weight, bias) = weight_and_bias(&[out_channels, in_channels, kernel_size], true);
        Self { weight, bias, in_channels, options: ConvOptions::default() }
    }

    /// The distance between positions.
    #[must_use]
    pub fn stride(self, stride: usize) -> Self {
        Self { options: self.options.stride([1, stride]), ..self }
    }

    /// The number of zeros at each end, or [`Padding::Same`].
    #[must_use]
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// The distance between taps.
    #[must_use]
    pub fn dilation(self, dilation: usize) -> Self {
        Self { options: self.options.dilation([1, dilation]), ..self }
    }

    filter_options!();
}

layer!(Conv1d, "conv1d", [weight, bias], |Self { weight, bias, in_channels, options }, x| {
    check_groups(*in_channels, "input", options)?;
    let mut options = *options;
    if let Padding::Each(pair) = options.padding {
        ensure!(pair[0] == pair[1], Invalid, "its padding is one number, not {pair:?}; `Tensor::pad` takes two");
        options = options.padding([0, pair[1]]);
    }
    let weight = weight.on(x.device())?.unsqueeze(2)?;
    as_images(x, |images| images.conv2d(&weight, on_device_of(x, bias)?.as_ref(), options))
});

macro_rules! pooling_layers {
    ($($layer:ident, $kind:literal, $method:ident, $doc:literal;)+) => {$(
        #[doc = $doc]
        #[derive(Clone, Copy, Debug)]
        pub struct $layer(PoolOptions);

        impl $layer {
            /// With a stride of the same size, and no padding.
            pub fn new(kernel_size: usize) -> Self {
                Self(PoolOptions::new([1, kernel_size]))
            }

            /// The distance between positions.
            #[must_use]
            pub fn stride(self, stride: usize) -> Self {
                Self(self.0.stride([1, stride]))
            }

            /// The padding at each end: at most half the window.
            #[must_use]
            pub fn padding(self, padding: usize) -> Self {
                Self(self.0.padding([0, padding]))
            }
        }

        layer!($layer, $kind, [], |this, x| as_images(x, |images| images.$method(this.0)));
    )+};
}

pooling_layers! {
    MaxPool1d, "max_pool1d", max_pool2d, "The largest value of each window over sequences `[N, C, L]`.";
    AvgPool1d, "avg_pool1d", avg_pool2d, "The mean of each window over sequences `[N, C, L]`. Padding counts as zeros.";
}

/// A transposed convolution over images `[N, C, H, W]`, which a stride makes larger.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvTranspose2d {
    /// `[in_channels, out_channels / groups, height, width]`.
    pub weight: Param,
    /// `[out_channels]`.
    pub bias: Option<Param>,
    out_channels: usize,
    options: ConvOptions,
    output_padding: Size2d,
}

impl ConvTranspose2d {
    /// With stride 1, no padding, and a bias. A size is one number or `[height, width]`.
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: impl Into<Size2d>) -> Self {
        let [height, width] = kernel_size.into().0;
        let (weight, _) = weight_and_bias(&[in_channels, out_channels, height, width], false);
        Self { weight, bias: None, out_channels, options: ConvOptions::default(), output_padding: 0.into() }.bias(true)
    }

    /// The distance in the output between neighbouring pixels of the input.
    #[must_use]
    pub fn stride(self, stride: impl Into<Size2d>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// What is cut from each side of the output.
    #[must_use]
    pub fn padding(self, padding: impl Into<Size2d>) -> Self {
        Self { options: self.options.padding(padding.into()), ..self }
    }

    /// What is added to the output below and to the right: less than the stride or the dilation.
    #[must_use]
    pub fn output_padding(self, output_padding: impl Into<Size2d>) -> Self {
        Self { output_padding: output_padding.into(), ..self }
    }

    /// The distance between taps.
    #[must_use]
    pub fn dilation(self, dilation: impl Into<Size2d>) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    /// The number of independent sets of channels.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        let mut shape = self.weight.shape().to_vec();
        shape[1] = self.out_channels / groups.max(1);
        let has_bias = self.bias.is_some();
        Self { weight: weight_and_bias(&shape, false).0, options: self.options.groups(groups), ..self }.bias(has_bias)
    }

    /// Whether it has a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { bias: bias.then(|| Param::new(&[self.out_channels], starting_values(self.weight.shape()))), ..self }
    }
}

layer!(ConvTranspose2d, "conv_transpose2d", [weight, bias], |this, x| {
    let Self { weight, bias, out_channels, options, output_padding } = this;
    check_groups(*out_channels, "output", options)?;
    x.conv_transpose2d(&weight.on(x.device())?, on_device_of(x, bias)?.as_ref(), *options, *output_padding)
});
