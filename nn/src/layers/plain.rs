//! Layers without parameters.

use tare_core::{Result, Tensor, ensure, is_training};

macro_rules! unit_layers {
    ($($layer:ident, $kind:literal, $doc:literal, |$x:ident| $forward:expr;)+) => {$(
        #[doc = $doc]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $layer;

        layer!($layer, $kind, [], |_, $x| $forward);
    )+};
}

unit_layers! {
    Relu, "relu", "Sets negative values to 0.", |x| x.relu();
    Gelu, "gelu", "The exact GELU.", |x| x.gelu();
    GeluTanh, "gelu_tanh", "The tanh form of GELU.", |x| x.gelu_tanh();
    Silu, "silu", "`x * sigmoid(x)`.", |x| x.silu();
    Tanh, "tanh", "The hyperbolic tangent.", |x| x.tanh();
    Sigmoid, "sigmoid", "`1 / (1 + exp(-x))`.", |x| x.sigmoid();
    Flatten, "flatten", "Joins all axes but the batch's.", |x| x.flatten(1);
    GlobalAvgPool2d, "global_avg_pool2d", "The mean of each channel, from `[N, C, H, W]` to `[N, C]`.", |x| {
        ensure!(x.shape().len() == 4, Shape, "it needs images [N, C, H, W], but got {:?}", x.shape());
        x.mean(&[2, 3], false)
    };
}

/// Multiplies negative values by a slope, which is 0.01 by default.
#[derive(Clone, Copy, Debug)]
pub struct LeakyRelu(f32);

impl LeakyRelu {
    /// With this slope.
    pub fn new(negative_slope: f32) -> Self {
        Self(negative_slope)
    }
}

impl Default for LeakyRelu {
    fn default() -> Self {
        Self(0.01)
    }
}

layer!(LeakyRelu, "leaky_relu", [], |this, x| x.leaky_relu(this.0));

/// In training, sets each value to 0 with some probability, and scales the rest up to keep the mean.
#[derive(Clone, Copy, Debug)]
pub struct Dropout(f32);

impl Dropout {
    /// With the probability `p` of dropping a value.
    pub fn new(p: f32) -> Self {
        Self(p)
    }
}

layer!(Dropout, "dropout", [], |&Self(p), x| x.dropout(dropout_now(p)?));

/// The probability of dropping a value in the present mode. A wrong one is an error in either.
pub(super) fn dropout_now(p: f32) -> Result<f32> {
    ensure!((0.0..=1.0).contains(&p), Invalid, "the probability must be from 0 to 1, not {p}");
    Ok(if is_training() { p } else { 0.0 })
}
