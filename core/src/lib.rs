//! Devices, tensors, gradients and the memory planner. Internal to `tare`, which exports the stable part.

#![deny(unsafe_code)]

mod bytes;
#[allow(unsafe_code, dead_code, unused_imports)]
mod device;
mod error;

pub use bytes::Bytes;
pub use device::{Device, LayerUse, MemoryUse, cache_dir, diagnosis};
pub use error::{Error, ErrorKind, Result};
pub use tare_kernels::{DType, Precision};
