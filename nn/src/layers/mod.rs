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
mod pool;
mod recurrent;
mod sequential;
mod upsample;
mod weighted;

pub use attention::MultiheadAttention;
pub use conv::{Conv1d, Conv2d, ConvTranspose2d};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use plain::{Dropout, Flatten, Gelu, GeluTanh, GlobalAvgPool2d, LeakyRelu, Relu, Sigmoid, Silu, Tanh};
pub use pool::{AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d};
pub use recurrent::{Gru, Lstm};
pub use sequential::Sequential;
pub use upsample::Upsample;
pub use weighted::{Embedding, Linear};
