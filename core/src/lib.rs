//! Devices, tensors, gradients and the memory planner. Internal to `tare`, which exports the stable part.
//!
//! Tensor code runs at once, or under [`trace::record`] becomes a [`graph`], which [`plan::Plan`] takes through the
//! passes and a [`Session`] runs. Each group of modules below imports only from those above it; `docs/architecture.md`
//! describes them.

#![deny(unsafe_code)]

// What everything stands on.
pub mod ambient;
mod array;
mod bytes;
#[allow(unsafe_code)]
mod device;
mod error;
mod floats;
pub mod graph;
mod init;
mod layout;
mod modes;
mod variable;

// The passes, in their order.
mod record;

pub mod split;

mod differentiate;

mod rewrite;

mod lower;

pub mod plan;

// Running at once, and what users write.
mod eager;
mod identity;
mod ops;
pub mod param;
mod tensor;
pub mod trace;

mod session;

pub use ambient::lock;
pub use bytes::Bytes;
pub use device::ranks::{self, Ranks};
pub use device::{Device, LayerUse, MemoryUse, cache_dir, diagnosis};
pub use error::{Error, ErrorKind, Result};
pub use floats::Floats;
pub use identity::Identity;
pub use init::{Init, fnv1a};
pub use modes::{charge_to, in_update, is_training, no_grad, with_frozen_parameters, with_precision, with_training};
pub use ops::{
    AttentionOptions, ClassOptions, ConvOptions, PadMode, Padding, PoolOptions, Size2d, WeightedMean, backward_to,
    batch_norm, blend, flush, manual_seed, norm_of_all, recurrence, require_below,
};
pub use param::Param;
pub use session::{Row, Session};
pub use tare_kernels::{Augment, Control, DType, Precision, Real, random_bits};
pub use tensor::{Tensor, filled};
pub use trace::layer;
