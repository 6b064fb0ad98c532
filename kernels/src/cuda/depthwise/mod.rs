//! Depthwise convolutions, and others with small groups. They are bound by memory, so they use no tensor cores, and
//! every card runs them. A module is compiled for one layer, at any batch size.

mod gradient;
mod slide;
mod tile;

use super::Lowered;
use crate::{Conv, Kernel, Pass, Target};
use gradient::Gradient;
use slide::Slide;

/// The blocks that share a multiprocessor's 65,536 registers, which leaves a thread 128.
const RESIDENT_BLOCKS: usize = 2;
/// The registers that a thread can give to weights or to their sums. The rest hold its tile, and loads in flight.
const WEIGHT_REGISTERS: usize = 64;

/// The launches, if this path serves the kernel.
pub(super) fn lower(kernel: &Kernel, target: &Target, arguments: &[u64], scratch: u64) -> Option<Lowered> {
    let launch = match *kernel {
        Kernel::Conv(conv, Pass::WeightGradient) => {
            return Some(Gradient::choose(&conv, target)?.lower(arguments, scratch));
        }
        Kernel::Conv(conv, pass) => Slide::choose(&conv, pass, target)?.lower(arguments),
        Kernel::PackWeight(conv, pass) => Slide::choose(&conv, pass, target)?.pack(arguments),
        _ => return None,
    };
    Some(Lowered { launches: vec![launch], scratch_used: 0 })
}

/// The scratch, if this path serves the kernel.
pub(super) fn scratch_bytes(kernel: &Kernel, target: &Target) -> Option<usize> {
    match *kernel {
        Kernel::Conv(conv, Pass::WeightGradient) => Gradient::choose(&conv, target).map(|it| it.scratch_bytes()),
        Kernel::Conv(conv, pass) => Slide::choose(&conv, pass, target).map(|_| 0),
        _ => None,
    }
}

/// The size of the packed weight, if this path serves the pass and reads one.
pub(super) fn packed_bytes(conv: &Conv, pass: Pass, target: &Target) -> Option<usize> {
    if pass == Pass::WeightGradient {
        return None;
    }
    Slide::choose(conv, pass, target).map(|slide| slide.weights() * size_of::<f32>())
}
