//! Sums over the ranks, and over all gradients. Those are added up where they lie, in the flat buffer.

use std::ops::Range;

use tare_kernels::{ALIGNMENT, Kernel};

use super::elements::copy;
use super::program::{Planned, Planner};
use super::{Buffer, Machine};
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
            if let Some(stretch) = self.stretch(part) {
                stretches.push(stretch);
                sums.push(Array { memory: self.lowered.home(part.memory), ..(*part).clone() });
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
            let bucket = floats(memory, bytes)?;
            self.launch(Kernel::AllReduce(bucket.layout.len()), &[Some(&bucket)], &[Some(&bucket)])?;
        }
        Ok(sums)
    }

    /// The stretch of the flat buffer that holds these gradients and no other, if there is one. Its gaps are zeros.
    pub fn side_by_side(&self, parts: &[&Planned]) -> Option<Planned> {
        let is_whole = |part: &Planned| part.layout.len() * part.dtype.size() == self.home_of(part).bytes;
        let stretches = parts.iter().map(|part| self.stretch(part).filter(|_| is_whole(part)));
        let mut stretches = stretches.collect::<Option<Vec<_>>>()?;
        stretches.sort_unstable_by_key(|(_, bytes)| bytes.start);
        let (flat, first) = stretches[0].clone();
        let follow = |end, (_, bytes): &(_, Range<usize>)| (bytes.start == end).then_some(bytes.end);
        floats(flat, first.start..stretches.iter().try_fold(first.start, follow)?).ok()
    }

    fn home_of(&self, x: &Planned) -> &Buffer {
        &self.lowered.buffers[self.lowered.home(x.memory)]
    }

    /// For what lies in a cell for gradients, the flat buffer and that cell's bytes there, with the gap after them.
    fn stretch(&self, x: &Planned) -> Option<(usize, Range<usize>)> {
        let home = self.home_of(x);
        let (flat, start) = home.parent.filter(|_| home.role == Role::Gradient)?;
        Some((flat, start..start + home.bytes.next_multiple_of(ALIGNMENT)))
    }
}

/// These bytes of a buffer.
fn floats(memory: usize, bytes: Range<usize>) -> Result<Planned> {
    let size = DType::F32.size();
    let layout = Layout { offset: bytes.start / size, ..Layout::contiguous(&[bytes.len() / size])? };
    Ok(Array { memory, layout, dtype: DType::F32 })
}
