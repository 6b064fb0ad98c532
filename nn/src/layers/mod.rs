//! The layers, with PyTorch's names, defaults and starting values.
//!
//! A constructor records shapes only, and arguments are checked at the first use, where the error can name the layer.

/// Implements [`Module`](crate::Module) for a layer of this kind and these parts.
macro_rules! layer {
    ($layer:ty, $kind:literal, [$($part:ident),*], |$this:pat_param, $x:ident| $forward:expr) => {
        impl $crate::Module for $layer {
            $crate::parts!($($part),*);

            fn forward(&self, $x: &Tensor) -> Result<Tensor> {
                let $this = self;
                $crate::module::named(self, || $forward)
            }

            fn kind(&self) -> &'static str {
                $kind
            }
        }
    };
}

mod attention;
mod conv;
mod norm;
mod plain;
mod recurrent;
mod sequential;
mod upsample;
mod weighted;

pub use attention::MultiheadAttention;
pub use conv::{AvgPool1d, Conv1d, ConvTranspose2d, MaxPool1d};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use plain::{
    AvgPool2d, Dropout, Flatten, Gelu, GeluTanh, GlobalAvgPool2d, LeakyRelu, MaxPool2d, Relu, Sigmoid, Silu, Tanh,
};
pub use recurrent::{Gru, Lstm};
pub use sequential::Sequential;
pub use upsample::Upsample;
pub use weighted::{Conv2d, Embedding, Linear};
