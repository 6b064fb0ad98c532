//! Depthwise convolutions, and others with small groups. They are bound by memory, so they use no tensor cores, and
//! every card runs them. A module is compiled for one layer, at any batch size.

mod gradient;
mod slide;
mod tile;

pub(super) use gradient::Gradient;
pub(super) use slide::Slide;

/// The blocks that share a multiprocessor's 65,536 registers, which leaves a thread 128.
const RESIDENT_BLOCKS: usize = 2;
/// The registers that a thread can give to weights or to their sums. The rest hold its tile, and loads in flight.
const WEIGHT_REGISTERS: usize = 64;
