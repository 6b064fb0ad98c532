//! Devices, tensors, gradients and the memory planner. Internal to `tare`, which exports the stable part.

#![deny(unsafe_code)]

mod bytes;
mod error;

pub use bytes::Bytes;
pub use error::{Error, ErrorKind, Result};
pub use tare_kernels::{DType, Precision};
