//! The GPU back end: each `.cu` file beside the code that launches it.

mod launch;

pub use launch::{Card, Gemm, Grid, Launch, Lowered, Matrix, Module};

use crate::{Conv, Kernel, Pass, Target};

/// The files that a [`Module`] may include, as names and contents.
pub const HEADERS: &[(&str, &str)] = &[];

/// The launches that carry out `kernel` on arguments at these device addresses. Which modules they use does not depend
/// on the addresses.
pub fn lower(kernel: &Kernel, _target: &Target, _card: &Card, _arguments: &[u64], _scratch: u64) -> Lowered {
    todo!("{kernel:?}")
}

pub(crate) fn scratch_bytes(_kernel: &Kernel, _target: &Target) -> usize {
    0
}

pub(crate) fn packed_bytes(_conv: &Conv, _pass: Pass, _target: &Target) -> usize {
    0
}
