//! Arithmetic on memory that the caller owns. Internal to `tare`.
//!
//! A [`Kernel`] describes one piece of work, shapes included. It says how much scratch it needs on a [`Target`], and
//! never allocates any. [`cpu::run`] carries it out; [`cuda::lower`] turns it into launches for the device layer.
//! Results repeat bit for bit on one device and thread count: no sum depends on the order in which threads finish.

pub mod cpu;
pub mod cuda;
mod function;
mod geometry;
mod kernel;
mod step;
mod target;

pub use function::{Binary, Function, Real, Unary};
pub use geometry::{Conv, Linear, Matmul, Norm, Operand, Pass, Pool, Window};
pub use kernel::{Kernel, Reduction};
pub use step::{Augment, Control, Gather, Rule, Table, Update, random_bits};
pub use target::{ALIGNMENT, DType, MAX_RANK, Precision, Processor, Target};
