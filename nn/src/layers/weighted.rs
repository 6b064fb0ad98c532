//! Layers that multiply by a weight, or look it up.

use tare_core::{ConvOptions, Init, Padding, Param, Result, Size2d, Tensor, ensure};

/// For a weight `[outputs, ..]` and its bias: uniform within the inverse root of the inputs behind one output.
pub(super) fn starting_values(shape: &[usize]) -> Init {
    let fan_in: f64 = shape[1..].iter().map(|&size| size as f64).product();
    Init::Uniform(fan_in.sqrt().recip() as f32)
}

pub(super) fn weight_and_bias(shape: &[usize], bias: bool) -> (Param, Option<Param>) {
    let init = starting_values(shape);
    (Param::new(shape, init), bias.then(|| Param::new(&shape[..1], init)))
}

pub(super) fn on_device_of(x: &Tensor, bias: &Option<Param>) -> Result<Option<Tensor>> {
    bias.as_ref().map(|bias| bias.on(x.device())).transpose()
}

pub(super) fn check_groups(channels: usize, side: &str, options: &ConvOptions) -> Result<()> {
    let groups = options.groups;
    ensure!(channels.is_multiple_of(groups), Invalid, "{channels} {side} channels do not divide into {groups} groups");
    Ok(())
}

/// The options that change a convolution's parameters, whatever its number of axes.
macro_rules! filter_options {
    () => {
        /// The number of independent sets of channels.
        #[must_use]
        pub fn groups(self, groups: usize) -> Self {
            let mut shape = self.weight.shape().to_vec();
            shape[1] = self.in_channels / groups.max(1);
            let (weight, bias) = weight_and_bias(&shape, self.bias.is_some());
            Self { weight, bias, options: self.options.groups(groups), ..self }
        }

        /// Whether it has a bias.
        #[must_use]
        pub fn bias(self, bias: bool) -> Self {
            Self { bias: weight_and_bias(self.weight.shape(), bias).1, ..self }
        }
    };
}
pub(super) use filter_options;

/// A dense layer over the last axis. Like every layer, it shares its parameters with its clones.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[out_features, in_features]`.
    pub weight: Param,
    /// `[out_features]`.
    pub bias: Option<Param>,
}

impl Linear {
    /// With a bias.
    pub fn new(in_features: usize, out_features: usize) -> Self {
        let (weight, bias) = weight_and_bias(&[out_features, in_features], true);
        Self { weight, bias }
    }

    /// Whether it has a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { bias: weight_and_bias(self.weight.shape(), bias).1, ..self }
    }
}

layer!(Linear, "linear", [weight, bias], |Self { weight, bias }, x| {
    x.linear(&weight.on(x.device())?, on_device_of(x, bias)?.as_ref())
});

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
#[non_exhaustive]
pub struct Conv2d {
    /// `[out_channels, in_channels / groups, height, width]`.
    pub weight: Param,
    /// `[out_channels]`.
    pub bias: Option<Param>,
    in_channels: usize,
    options: ConvOptions,
}

impl Conv2d {
    /// With stride 1, no padding, and a bias. A size is one number or `[height, width]`.
    pub fn new(in_channels: usize, out_channels: usize, kernel_size: impl Into<Size2d>) -> Self {
        let [height, width] = kernel_size.into().0;
        let (weight, bias) = weight_and_bias(&[out_channels, in_channels, height, width], true);
        Self { weight, bias, in_channels, options: ConvOptions::default() }
    }

    /// The distance between positions.
    #[must_use]
    pub fn stride(self, stride: impl Into<Size2d>) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// The zeros on each side, or [`Padding::Same`].
    #[must_use]
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// The distance between taps.
    #[must_use]
    pub fn dilation(self, dilation: impl Into<Size2d>) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    filter_options!();
}

layer!(Conv2d, "conv2d", [weight, bias], |Self { weight, bias, in_channels, options }, x| {
    check_groups(*in_channels, "input", options)?;
    x.conv2d(&weight.on(x.device())?, on_device_of(x, bias)?.as_ref(), *options)
});

/// A table of vectors: indices of any shape gain a last axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[num_embeddings, embedding_dim]`.
    pub weight: Param,
}

impl Embedding {
    /// With values from the standard normal distribution.
    pub fn new(num_embeddings: usize, embedding_dim: usize) -> Self {
        Self { weight: Param::new(&[num_embeddings, embedding_dim], Init::Normal(1.0)) }
    }
}

layer!(Embedding, "embedding", [weight], |this, x| this.weight.on(x.device())?.embedding(x));
