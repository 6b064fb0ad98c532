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

mod norm;
mod plain;
mod sequential;
mod weighted;

pub use norm::{BatchNorm, LayerNorm};
pub use plain::{AvgPool2d, Dropout, Flatten, Gelu, GlobalAvgPool2d, LeakyRelu, MaxPool2d, Relu, Sigmoid, Silu, Tanh};
pub use sequential::Sequential;
pub use weighted::{Conv2d, Embedding, Linear};
