//! What both kinds of recomputation know of a program, and how they run a task again.

use tare_kernels::Kernel;

use super::lifetimes::{lives, profile};
use super::place::place;
use crate::graph::Phase;
use crate::lower::{Lowered, Task, Uses};

pub(super) struct Survey<'a> {
    pub tasks: &'a [Task],
    /// The bytes that are live during each task, and the last task with the most.
    pub live: Vec<usize>,
    pub peak: usize,
    /// By the buffer, or the cell that it lies in.
    pub uses: Uses,
}

impl<'a> Survey<'a> {
    pub fn new(lowered: &Lowered, tasks: &'a [Task]) -> Self {
        let live = profile(&lives(lowered, tasks, false).0, tasks.len());
        let peak = (0..tasks.len()).max_by_key(|&place| live[place]).unwrap_or(0);
        Self { tasks, live, peak, uses: lowered.uses(tasks, |buffer| lowered.home(buffer)) }
    }

    /// The first task from this place on that reads a buffer, unless that lies in a cell.
    pub fn first_read(&self, buffer: usize, from: usize) -> Option<usize> {
        let readers = &self.uses.readers[buffer];
        readers.get(readers.partition_point(|&place| place < from)).copied()
    }

    /// Whether running a task again on the same inputs gives all of the same buffers, and changes nothing else.
    pub fn is_repeatable(&self, lowered: &Lowered, place: usize) -> bool {
        let task = &self.tasks[place];
        let is_its_own = |buffer| !lowered.persists(buffer) && self.uses.writers[buffer].iter().all(|&it| it == place);
        matches!(task.phase, Phase::Forward | Phase::Recompute)
            && !matches!(task.kernel, Kernel::Gather(_))
            && task.writes().all(is_its_own)
    }
}

/// The space that the tasks' passing buffers take.
pub(super) fn placed(lowered: &Lowered, tasks: &[Task]) -> usize {
    place(&lives(lowered, tasks, false).0).1
}

/// The task as a recomputation, with new buffers for all that it writes.
pub(super) fn again(lowered: &mut Lowered, task: &Task) -> Task {
    let mut again = Task { phase: Phase::Recompute, ..task.clone() };
    for buffer in again.outputs.iter_mut().flatten().map(|slot| &mut slot.buffer).chain(&mut again.scratch) {
        lowered.buffers.push(lowered.buffers[*buffer].clone());
        *buffer = lowered.buffers.len() - 1;
    }
    again
}
