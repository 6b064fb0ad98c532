//! Arithmetic on memory that the caller owns. Internal to `tare`.
//!
//! A [`Kernel`] describes one piece of work, shapes included. It says how much scratch it needs on a [`Target`], and
//! never allocates any. [`cpu::run`] carries it out; [`cuda::lower`] turns it into launches for the device layer.
//! Results repeat bit for bit on one device and thread count: no sum depends on the order in which threads finish.

mod attention;
mod columns;
pub mod cpu;
pub mod cuda;
mod expression;
mod function;
mod geometry;
mod joined;
mod kernel;
mod recurrence;
mod stages;
mod step;
mod tail;
mod target;

pub use attention::{Attention, Mask, Scoring};
pub use expression::{Distribution, Draw, Expression, Formula, Instruction, Reduction, Register, Sweep};
pub use function::{Binary, Function, Real, Unary};
pub use geometry::{Conv, Linear, Matmul, Norm, Operand, Pass, Pool, Take, Window};
pub use joined::Joined;
pub use kernel::Kernel;
pub use recurrence::{Gating, Recurrence};
pub use step::{Augment, Control, Gather, Table, random_bits};
pub use target::{ALIGNMENT, DType, MAX_RANK, Precision, Processor, Target};
