//! Sums over the ranks. Gradients are added up where they lie, in the flat buffer.

use tare_kernels::{ALIGNMENT, Kernel};

use super::Machine;
use super::elements::copy;
use super::program::{Planned, Planner};
use crate::array::Array;
use crate::graph::Role;
use crate::layout::{Layout, row_major};
use crate::{DType, Result};

/// Neighbouring gradients are summed together until they reach this size. On a GPU each such bucket waits only for its
/// own gradients, and so runs beside the rest of the backward pass; smaller ones would be bound by latency.
const BUCKET_BYTES: usize = 4 << 20;

impl Planner<'_> {
    pub fn all_reduce(&mut self, parts: &[&Planned]) -> Result<Vec<Planned>> {
        let mut sums = Vec::new();
        // Each one's outermost buffer, and its bytes there.
        let mut stretches = Vec::new();
        for part in parts {
            let home = self.lowered.home(part.memory);
            let buffer = &self.lowered.buffers[home];
            if buffer.role == Role::Gradient {
                let (flat, start) = self.lowered.root(home);
                stretches.push((flat, start..start + buffer.bytes.next_multiple_of(ALIGNMENT)));
                sums.push(Array { memory: home, ..(*part).clone() });
            } else {
                let own = copy(self, part, &row_major(part.shape().len()), DType::F32)?;
                stretches.push((own.memory, 0..self.lowered.buffers[own.memory].bytes));
                sums.push(own);
            }
        }
        // The last layers' gradients are made first.
        stretches.sort_by_key(|(buffer, bytes)| std::cmp::Reverse((*buffer, bytes.start)));
        stretches.dedup_by(|(buffer, next), (same, bucket)| {
            let joins = buffer == same && next.end == bucket.start && bucket.len() < BUCKET_BYTES;
            bucket.start = if joins { next.start } else { bucket.start };
            joins
        });
        for (memory, bytes) in stretches {
            let size = DType::F32.size();
            let len = bytes.len() / size;
            let layout = Layout { offset: bytes.start / size, ..Layout::contiguous(&[len])? };
            let bucket = Array { memory, layout, dtype: DType::F32 };
            self.launch(Kernel::AllReduce(len), &[Some(&bucket)], &[Some(&bucket)])?;
        }
        Ok(sums)
    }
}
