//! Lays out every kernel that is built on `reduce.cuh`.

use super::Launch;
use super::call::{Call, THREADS, vector_width};
use crate::geometry::product;

/// About four blocks for each multiprocessor of a large card. It is fixed because it sets the order of sums.
const BLOCKS: usize = 512;
/// An axis is not cut into chunks that give a thread fewer rows than this.
const ROWS_PER_THREAD: usize = 16;
/// The size of the largest `State`.
const STATE_BYTES: usize = 12;

/// How `[outer, len, inner]` is shared among threads.
#[derive(Clone, Copy)]
pub(super) struct Folding {
    len: usize,
    columns: usize,
    inner_columns: usize,
    width: usize,
    lanes: usize,
    chunks: usize,
}

impl Folding {
    pub fn new([outer, len, inner]: [usize; 3]) -> Self {
        let width = vector_width(inner);
        let inner_columns = inner / width;
        let lanes = inner_columns.min(if width == 1 { 32 } else { 16 }).next_power_of_two();
        let whole = Self { len, columns: product([outer, inner_columns]), inner_columns, width, lanes, chunks: 1 };
        Self { chunks: (BLOCKS / whole.blocks()).min(len / (whole.depth() * ROWS_PER_THREAD)).max(1), ..whole }
    }

    fn depth(&self) -> usize {
        self.len.div_ceil(4).min(THREADS / self.lanes).next_power_of_two()
    }

    fn blocks(&self) -> usize {
        self.columns.div_ceil(THREADS / self.depth())
    }

    pub fn scratch_bytes(&self) -> usize {
        if self.chunks == 1 { 0 } else { self.chunks * self.columns * self.width * STATE_BYTES }
    }

    /// Finishes a call whose last field is the `Folding`.
    pub fn launches(&self, call: Call, scratch: u64) -> Vec<Launch> {
        let stage = |stage: &Self, states: [u64; 2]| {
            call.clone()
                .pointers(&states)
                .sizes(&[stage.len, stage.len.div_ceil(stage.chunks), stage.columns])
                .divisors(&[stage.inner_columns, stage.lanes, stage.depth()])
                .blocks([stage.blocks(), stage.chunks], THREADS)
        };
        if self.chunks == 1 {
            return vec![stage(self, [0, 0])];
        }
        // The states are few and in the cache, so latency matters more than reading them in runs.
        let last = Self { len: self.chunks, lanes: self.lanes.min(2), chunks: 1, ..*self };
        vec![stage(self, [0, scratch]), stage(&last, [scratch, 0])]
    }
}
