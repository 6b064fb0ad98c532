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
    let size = |buffer: usize| graph.buffers[buffer].bytes;
    let mut last_use = HashMap::new();
    for (index, step) in steps.iter().enumerate() {
        for buffer in step.touches().filter(|&buffer| !graph.persists(buffer)) {
            // A linear layer uses scratch only with cuBLAS, whose one workspace puts its products in line anyway.
            let in_line = matches!(step.kernel, Kernel::Linear(..)) && step.scratch == Some(buffer);
            let aside = overlap && runs_aside(&step.kernel) && !in_line;
            let until = match size(buffer) {
                ..=KEPT_TO_THE_END if aside => steps.len(),
                ..=KEPT_A_WHILE if aside => index + LAG,
                _ => index,
            };
            let last = last_use.entry(buffer).or_insert(0);
            *last = until.min(steps.len() - 1).max(*last);
        }
    }

    let (mut lives, mut overwrites) = (Vec::<Life>::new(), Vec::new());
    let mut life_of: HashMap<usize, usize> = HashMap::new();
    for (index, step) in steps.iter().enumerate() {
        let whole = |slot: &Slot| slot.offset == 0 && slot.bytes == size(slot.buffer);
        let overwritable = step.kernel.overwritable_inputs();
        let dying = overwritable.iter().filter_map(|&input| step.inputs[input]).find(|slot| {
            let only_so = |(input, other): (usize, &Option<Slot>)| {
                other.is_none_or(|other| other.buffer != slot.buffer || other == *slot && overwritable.contains(&input))
            };
            let same_size = step.outputs[0].is_some_and(|output| whole(&output) && output.bytes == slot.bytes);
            let dies = last_use.get(&slot.buffer) == Some(&index);
            dies && same_size && whole(slot) && step.inputs.iter().enumerate().all(only_so)
        });
        for buffer in step.touches() {
            let (Some(&last), false) = (last_use.get(&buffer), life_of.contains_key(&buffer)) else { continue };
            let heir = dying.filter(|_| step.writes().next() == Some(buffer)).map(|input| life_of[&input.buffer]);
            life_of.insert(buffer, heir.unwrap_or(lives.len()));
            match heir {
                Some(life) => {
                    lives[life].last = last;
                    overwrites.push((buffer, lives[life].buffer));
                }
                None => {
                    lives.push(Life { buffer, bytes: size(buffer).next_multiple_of(ALIGNMENT), first: index, last })
                }
            }
        }
    }
    (lives, overwrites)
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
