//! Where a tile's positions lie. Worked out once for all its strips, since that costs as much as a 3×3 filter.

use super::{CACHED, Plan};
use crate::cpu::simd::LINE;

/// The positions that share a load of a weight. Their sums and the weight take 14 of AVX2's 16 registers.
pub(super) const TOGETHER: usize = 6;
/// Each position of a tile has at least one line of sources in the cache, unless there are few.
const MAX_BLOCKS: usize = (CACHED / LINE).div_ceil(TOGETHER);

/// Offsets from those of the tile's first position.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub source: usize,
    pub result: usize,
}

pub(super) struct Places {
    /// The rows and columns that are listed.
    size: [usize; 2],
    list: [[Place; TOGETHER]; MAX_BLOCKS],
}

impl Places {
    pub fn new() -> Self {
        Self { size: [0; 2], list: [[Place::default(); TOGETHER]; MAX_BLOCKS] }
    }

    /// The places of so many rows and columns. The last has the largest source, and is repeated to fill its block.
    pub fn blocks(&mut self, plan: &Plan, size: [usize; 2]) -> &[[Place; TOGETHER]] {
        let [rows, columns] = size;
        let blocks = &mut self.list[..(rows * columns).div_ceil(TOGETHER)];
        if self.size == size || blocks.is_empty() {
            return blocks;
        }
        self.size = size;
        let [down, across] = &plan.paths;
        let channels = plan.conv.groups * plan.width;
        let steps = plan.steps();
        let place = |y: usize, x: usize| Place {
            source: y * steps[0] + x * steps[1],
            result: (y * down.phases * across.results + x * across.phases) * channels,
        };
        let (listed, spare) = blocks.as_flattened_mut().split_at_mut(rows * columns);
        for (y, row) in listed.chunks_mut(columns).enumerate() {
            for (x, entry) in row.iter_mut().enumerate() {
                *entry = place(y, x);
            }
        }
        spare.fill(place(rows - 1, columns - 1));
        blocks
    }
}
