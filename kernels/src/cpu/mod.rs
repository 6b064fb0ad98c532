//! The CPU back end.

use crate::{Kernel, Target};

/// Carries out `kernel` on the current rayon pool, which has the target's number of threads.
///
/// # Safety
/// The arguments are as [`Kernel`] describes, the scratch holds [`Kernel::scratch_bytes`], and nothing else writes any
/// of them, or reads the outputs, until this returns.
pub unsafe fn run(kernel: &Kernel, _target: &Target, _arguments: &[*mut u8], _scratch: *mut u8) {
    todo!("{kernel:?}")
}

pub(crate) fn scratch_bytes(_kernel: &Kernel, _target: &Target, _threads: usize) -> usize {
    0
}
