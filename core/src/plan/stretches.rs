//! Recomputation for long programs, in time that grows only with their length.
//!
//! The tasks before the peak are cut into stretches that leave about equal amounts waiting. A stretch that is dropped keeps
//! only what crosses into later ones, and runs again just before the rest is first needed.

use std::collections::HashMap;
use std::ops::Range;

use super::lifetimes::{lives, profile};
use super::recompute::{duplicate, is_repeatable, placed};
use crate::graph::Phase;
use crate::lower::{Lowered, Task};

/// The tasks with the fewest stretches dropped that bring them within `limit`, or else with all.
pub(super) fn within(lowered: &mut Lowered, tasks: &[Task], limit: usize) -> Vec<Task> {
    let uses = Uses::new(lowered, tasks);
    let mut bytes_with = |stretches: &[Range<usize>]| {
        let buffers = lowered.buffers.len();
        let repeated = uses.repeat(lowered, stretches);
        let bytes = placed(lowered, &repeated);
        lowered.buffers.truncate(buffers);
        bytes
    };
    // The best count is near the root of the layers, and there are several tasks to a layer.
    let counts = (0..).map(|power| 1 << power).take_while(|count| count * count <= 2 * tasks.len());
    let stretches = counts.map(|count| uses.cut(count)).min_by_key(|cut| bytes_with(cut)).unwrap_or_default();
    let mut enough = stretches.len();
    let mut too_few = if bytes_with(&stretches) <= limit { 0 } else { enough };
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        *if bytes_with(&stretches[..middle]) <= limit { &mut enough } else { &mut too_few } = middle;
    }
    uses.repeat(lowered, &stretches[..enough])
}

struct Uses<'a> {
    tasks: &'a [Task],
    /// For each task before the peak, the bytes that it leaves waiting.
    waiting: Vec<usize>,
    /// By the buffer, or the cell that it lies in: the first task to write it and the last.
    writes: HashMap<usize, [usize; 2]>,
    /// By the buffer: the last task up to the peak that reads it, and the first after that.
    read_before: HashMap<usize, usize>,
    read_after: HashMap<usize, usize>,
}

impl<'a> Uses<'a> {
    fn new(lowered: &Lowered, tasks: &'a [Task]) -> Self {
        let live = profile(&lives(lowered, tasks, false).0, tasks.len());
        let peak = (0..tasks.len()).max_by_key(|&place| live[place]).unwrap_or(0);
        let mut writes = HashMap::new();
        let mut read_before = HashMap::new();
        let mut read_after = HashMap::new();
        for (place, task) in tasks.iter().enumerate() {
            task.writes().for_each(|buffer| writes.entry(lowered.home(buffer)).or_insert([place; 2])[1] = place);
            for buffer in task.reads() {
                if place <= peak {
                    read_before.insert(buffer, place);
                } else {
                    read_after.entry(buffer).or_insert(place);
                }
            }
        }
        let waits = |buffer: &usize| read_after.contains_key(buffer) && !lowered.persists(*buffer);
        let leaves = |task: &Task| task.writes().filter(waits).map(|buffer| lowered.buffers[buffer].bytes).sum();
        Self { tasks, waiting: tasks[..peak].iter().map(leaves).collect(), writes, read_before, read_after }
    }

    /// All but the last of about `count` stretches. That one would be needed again at once.
    fn cut(&self, count: usize) -> Vec<Range<usize>> {
        let share = self.waiting.iter().sum::<usize>() / count;
        let mut stretches = Vec::new();
        let mut start = 0;
        let mut bytes = 0;
        for (place, leaves) in self.waiting.iter().enumerate() {
            bytes += leaves;
            if bytes > share {
                stretches.push(start..place + 1);
                start = place + 1;
                bytes = 0;
            }
        }
        stretches
    }

    fn repeat(&self, lowered: &mut Lowered, stretches: &[Range<usize>]) -> Vec<Task> {
        let mut chains = vec![Vec::new(); self.tasks.len()];
        let mut replacements = HashMap::new();
        for stretch in stretches {
            let crosses = |buffer: &usize| self.read_before.get(buffer).is_some_and(|&read| read >= stretch.end);
            let tasks = &self.tasks[stretch.clone()];
            let dropped = tasks.iter().flat_map(Task::writes).filter(|it| !crosses(it) && !lowered.persists(*it));
            let Some(&needed_at) = dropped.filter_map(|buffer| self.read_after.get(&buffer)).min() else { continue };
            let mut copies = HashMap::new();
            for (place, task) in stretch.clone().zip(tasks) {
                // A cell that it reads, such as a weight, may have been updated by then.
                let is_unchanged = |buffer| match self.writes.get(&lowered.home(buffer)) {
                    Some(&[first, _]) if lowered.persists(buffer) => first >= needed_at,
                    written => written.is_none_or(|&[_, last]| last < place),
                };
                let is_sole_writer = || task.writes().all(|buffer| self.writes.get(&buffer) == Some(&[place; 2]));
                if !(is_repeatable(lowered, task) && is_sole_writer() && task.reads().all(is_unchanged)) {
                    continue;
                }
                let mut again = Task { phase: Phase::Recompute, ..task.clone() };
                redirect(&mut again, &copies);
                again.scratch = again.scratch.map(|scratch| duplicate(lowered, scratch));
                for output in again.outputs.iter_mut().flatten() {
                    let original = output.buffer;
                    output.buffer = duplicate(lowered, original);
                    if !(crosses(&original) && self.read_after.contains_key(&original)) {
                        copies.insert(original, output.buffer);
                    }
                }
                chains[needed_at].push(again);
            }
            replacements.extend(copies);
        }
        let mut repeated = Vec::new();
        for (place, (chain, mut task)) in chains.into_iter().zip(self.tasks.iter().cloned()).enumerate() {
            if place > self.waiting.len() {
                redirect(&mut task, &replacements);
            }
            repeated.extend(chain.into_iter().chain([task]));
        }
        lowered.prune(&mut repeated);
        repeated
    }
}

fn redirect(task: &mut Task, copies: &HashMap<usize, usize>) {
    for input in task.inputs.iter_mut().flatten() {
        input.buffer = copies.get(&input.buffer).copied().unwrap_or(input.buffer);
    }
}
