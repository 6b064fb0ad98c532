//! Devices, tensors, gradients and the memory planner. Internal to `tare`, which exports the stable part.
//!
//! Tensor code runs at once, or under [`trace::record`] becomes a graph, which [`plan::Plan`] places in one arena and
//! a [`Session`] runs.

#![deny(unsafe_code)]

mod autograd;
mod bytes;
mod context;
#[allow(unsafe_code)]
mod device;
mod dispatch;
mod error;
mod init;
mod layout;
mod ops;
pub mod param;
pub mod plan;
mod session;
mod tensor;
pub mod trace;

pub use bytes::Bytes;
pub use context::{charge_to, is_training, layer, lock, no_grad, scoped, with_precision, with_training};
pub use device::{Device, LayerUse, MemoryUse, cache_dir, diagnosis};
pub use error::{Error, ErrorKind, Result};
pub use init::{Init, fnv1a};
pub use ops::{ConvOptions, Padding, PoolOptions, Size2d, batch_norm, manual_seed};
pub use param::Param;
pub use session::Session;
pub use tare_kernels::{Augment, Control, DType, Precision, Real, Rule, Table, Update, random_bits};
pub use tensor::Tensor;
