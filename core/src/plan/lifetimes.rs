//! When each buffer of a program must be kept.

use tare_kernels::{ALIGNMENT, Kernel, Pass};

use crate::lower::{Lowered, Slot, Task};

/// A side branch's buffers up to this size are kept while [`SIDE_BRANCHES`] more start: the kernels around them are too
/// short to wait for.
const KEPT_LONG: usize = 1 << 20;
const SIDE_BRANCHES: usize = 8;
/// Those up to this size are kept for [`LAG`] more tasks. Kernels on larger ones fill the card by themselves.
const KEPT_A_WHILE: usize = 16 << 20;
/// From a weight gradient to the end of the layer before it.
const LAG: usize = 3;

/// A buffer's space is its own from task `first` to task `last`, inclusive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Life {
    pub buffer: usize,
    /// Rounded up to the alignment.
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

impl Life {
    pub fn spans(&self, task: usize) -> bool {
        (self.first..=self.last).contains(&task)
    }
}

/// The lives of the buffers that need space of their own, and each `(output, input)` where an output needs none because
/// it overwrites an input that dies there.
pub(super) fn lives(lowered: &Lowered, tasks: &[Task], overlap: bool) -> (Vec<Life>, Vec<(usize, usize)>) {
    let last_use = last_uses(lowered, tasks, overlap);
    let mut lives = Vec::<Life>::new();
    let mut overwrites = Vec::new();
    let mut life_of: Vec<Option<usize>> = vec![None; lowered.buffers.len()];
    for (index, task) in tasks.iter().enumerate() {
        let mut dying: Vec<_> = task.inputs.iter().flatten().copied().collect();
        dying.retain(|slot| last_use[slot.buffer] == Some(index) && is_whole(lowered, *slot));
        for (output, slot) in task.outputs.iter().enumerate() {
            let Some(slot) = slot.filter(|slot| life_of[slot.buffer].is_none()) else { continue };
            let Some(last) = last_use[slot.buffer] else { continue };
            let suits = |input: &&Slot| input.bytes == slot.bytes && task.may_overwrite(output, input.buffer);
            let taken = dying.iter().filter(|_| is_whole(lowered, slot)).find(suits).map(|input| input.buffer);
            if let Some(life) = taken.and_then(|input| life_of[input]) {
                dying.retain(|input| Some(input.buffer) != taken);
                life_of[slot.buffer] = Some(life);
                lives[life].last = last;
                overwrites.push((slot.buffer, lives[life].buffer));
            }
        }
        for buffer in task.touches() {
            if let Some(last) = last_use[buffer].filter(|_| life_of[buffer].is_none()) {
                let bytes = lowered.buffers[buffer].bytes.next_multiple_of(ALIGNMENT);
                life_of[buffer] = Some(lives.len());
                lives.push(Life { buffer, bytes, first: index, last });
            }
        }
    }
    (lives, overwrites)
}

/// For each buffer that does not persist, the last task that it is kept for.
fn last_uses(lowered: &Lowered, tasks: &[Task], overlap: bool) -> Vec<Option<usize>> {
    let mut last_use = vec![None; lowered.buffers.len()];
    let sides: Vec<_> = (0..tasks.len()).filter(|&index| runs_aside(&tasks[index].kernel)).collect();
    for (index, task) in tasks.iter().enumerate() {
        for buffer in task.touches().filter(|&buffer| !lowered.persists(buffer)) {
            // A linear layer uses scratch only with cuBLAS, whose one workspace puts its products in line anyway.
            let in_line = matches!(task.kernel, Kernel::Linear(..)) && task.scratch == Some(buffer);
            let aside = overlap && runs_aside(&task.kernel) && !in_line;
            let far = || sides.get(sides.partition_point(|&side| side < index) + SIDE_BRANCHES).copied();
            let until = match lowered.buffers[buffer].bytes {
                ..=KEPT_LONG if aside => far().unwrap_or(tasks.len()),
                // Its shares are added up while the input's gradient runs.
                ..=KEPT_A_WHILE if aside && task.scratch == Some(buffer) => index + 1,
                ..=KEPT_A_WHILE if aside => index + LAG,
                _ => index,
            };
            last_use[buffer] = last_use[buffer].max(Some(until.min(tasks.len() - 1)));
        }
    }
    last_use
}

fn is_whole(lowered: &Lowered, slot: Slot) -> bool {
    slot.offset == 0 && slot.bytes == lowered.buffers[slot.buffer].bytes
}

/// Whether the next tasks do not need this one's result.
fn runs_aside(kernel: &Kernel) -> bool {
    match kernel.main() {
        Kernel::Conv(_, pass) | Kernel::Linear(_, pass) => *pass == Pass::WeightGradient,
        other => matches!(other, Kernel::Tally { .. }),
    }
}

/// The bytes that are live during each task.
pub(super) fn profile(lives: &[Life], tasks: usize) -> Vec<usize> {
    let mut changes = vec![0; tasks + 1];
    for life in lives {
        changes[life.first] += life.bytes as isize;
        changes[life.last + 1] -= life.bytes as isize;
    }
    (1..tasks).for_each(|task| changes[task] += changes[task - 1]);
    changes[..tasks].iter().map(|&live| live as usize).collect()
}
