//! When each buffer of a program must be kept.

use std::collections::HashMap;

use tare_kernels::{ALIGNMENT, Kernel, Pass};

use crate::trace::{Graph, Slot, Step};

/// A side branch's buffers up to this size are never reused: the kernels around them are too short to wait for.
const KEPT_TO_THE_END: usize = 1 << 20;
/// Those up to this size are kept for [`LAG`] more steps. Kernels on larger ones fill the card by themselves.
const KEPT_A_WHILE: usize = 16 << 20;
/// From a weight gradient to the end of the layer before it.
const LAG: usize = 3;

/// A buffer's space is its own from step `first` to step `last`, inclusive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Life {
    pub buffer: usize,
    /// Rounded up to the alignment.
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

impl Life {
    pub fn spans(&self, step: usize) -> bool {
        (self.first..=self.last).contains(&step)
    }
}

/// The lives of the buffers that need space of their own, and each `(output, input)` where an output needs none because
/// it overwrites an input that dies there.
pub(super) fn lives(graph: &Graph, steps: &[Step], overlap: bool) -> (Vec<Life>, Vec<(usize, usize)>) {
    let last_use = last_uses(graph, steps, overlap);
    let (mut lives, mut overwrites) = (Vec::<Life>::new(), Vec::new());
    let mut life_of: HashMap<usize, usize> = HashMap::new();
    for (index, step) in steps.iter().enumerate() {
        let dying = overwritable(graph, step).find(|input| last_use.get(input) == Some(&index));
        for buffer in step.touches() {
            let Some(&last) = last_use.get(&buffer).filter(|_| !life_of.contains_key(&buffer)) else { continue };
            if let Some(input) = dying.filter(|_| step.writes().next() == Some(buffer)) {
                let life = life_of[&input];
                life_of.insert(buffer, life);
                lives[life].last = last;
                overwrites.push((buffer, lives[life].buffer));
            } else {
                let bytes = graph.buffers[buffer].bytes.next_multiple_of(ALIGNMENT);
                life_of.insert(buffer, lives.len());
                lives.push(Life { buffer, bytes, first: index, last });
            }
        }
    }
    (lives, overwrites)
}

/// For each buffer that does not persist, the last step that it is kept for.
fn last_uses(graph: &Graph, steps: &[Step], overlap: bool) -> HashMap<usize, usize> {
    let mut last_use = HashMap::new();
    for (index, step) in steps.iter().enumerate() {
        for buffer in step.touches().filter(|&buffer| !graph.persists(buffer)) {
            // A linear layer uses scratch only with cuBLAS, whose one workspace puts its products in line anyway.
            let in_line = matches!(step.kernel, Kernel::Linear(..)) && step.scratch == Some(buffer);
            let aside = overlap && runs_aside(&step.kernel) && !in_line;
            let until = match graph.buffers[buffer].bytes {
                ..=KEPT_TO_THE_END if aside => steps.len(),
                ..=KEPT_A_WHILE if aside => index + LAG,
                _ => index,
            };
            let last = last_use.entry(buffer).or_insert(0);
            *last = until.min(steps.len() - 1).max(*last);
        }
    }
    last_use
}

/// The buffers that a step's output could take the place of: whole ones of its size, read only in the output's order.
fn overwritable(graph: &Graph, step: &Step) -> impl Iterator<Item = usize> {
    let whole = |slot: Slot| slot.offset == 0 && slot.bytes == graph.buffers[slot.buffer].bytes;
    let in_order = step.kernel.overwritable_inputs();
    in_order.clone().into_iter().filter_map(move |input| {
        let (slot, output) = step.inputs[input].zip(step.outputs[0])?;
        let harmless = |(input, other): (usize, &Option<Slot>)| {
            other.is_none_or(|other| other.buffer != slot.buffer || other == slot && in_order.contains(&input))
        };
        let same_size = whole(slot) && whole(output) && output.bytes == slot.bytes;
        (same_size && step.inputs.iter().enumerate().all(harmless)).then_some(slot.buffer)
    })
}

/// Whether the next steps do not need this one's result.
fn runs_aside(kernel: &Kernel) -> bool {
    matches!(
        kernel,
        Kernel::Conv(_, Pass::WeightGradient) | Kernel::Linear(_, Pass::WeightGradient) | Kernel::Tally { .. }
    )
}

/// The bytes that are live during each step.
pub(super) fn profile(lives: &[Life], steps: usize) -> Vec<usize> {
    let mut live = vec![0; steps];
    for life in lives {
        live[life.first..=life.last].iter_mut().for_each(|bytes| *bytes += life.bytes);
    }
    live
}
