//! Recomputation for long programs, in time that grows only with their length.
//!
//! The tasks before the peak are cut into stretches that leave about equal amounts waiting. A stretch that is dropped
//! keeps only what crosses into later ones, and runs again just before the rest is first needed.

use std::collections::HashMap;
use std::ops::Range;

use super::survey::{Survey, again, placed};
use crate::lower::{Lowered, Task};

/// The tasks with the fewest stretches dropped that bring them within `limit`, or else with all.
pub(super) fn within(lowered: &mut Lowered, tasks: &[Task], limit: usize) -> Vec<Task> {
    let survey = Survey::new(lowered, tasks);
    let waits = |&buffer: &usize| survey.next_needed(buffer).is_some() && !lowered.persists(buffer);
    let leaves = |task: &Task| task.writes().filter(waits).map(|buffer| lowered.buffers[buffer].bytes).sum();
    let waiting: Vec<_> = tasks[..survey.peak].iter().map(leaves).collect();
    let mut bytes_with = |stretches: &[Range<usize>]| {
        let buffers = lowered.buffers.len();
        let repeated = survey.repeat(lowered, stretches);
        let bytes = placed(lowered, &repeated);
        lowered.buffers.truncate(buffers);
        bytes
    };
    // The best count is near the root of the layers, and there are several tasks to a layer.
    let counts = (0..).map(|power| 1 << power).take_while(|count| count * count <= 2 * tasks.len());
    let stretches = counts.map(|count| cut(&waiting, count)).min_by_key(|cut| bytes_with(cut)).unwrap_or_default();
    let mut enough = stretches.len();
    let mut too_few = if bytes_with(&stretches) <= limit { 0 } else { enough };
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        *if bytes_with(&stretches[..middle]) <= limit { &mut enough } else { &mut too_few } = middle;
    }
    survey.repeat(lowered, &stretches[..enough])
}

/// All but the last of about `count` stretches, given the bytes that each task leaves waiting. The last would be needed
/// again at once.
fn cut(waiting: &[usize], count: usize) -> Vec<Range<usize>> {
    let share = waiting.iter().sum::<usize>() / count;
    let mut stretches = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for (place, leaves) in waiting.iter().enumerate() {
        bytes += leaves;
        if bytes > share {
            stretches.push(start..place + 1);
            start = place + 1;
            bytes = 0;
        }
    }
    stretches
}

impl Survey<'_> {
    /// The first task after the peak that reads a buffer.
    fn next_needed(&self, buffer: usize) -> Option<usize> {
        self.first_read(buffer, self.peak + 1)
    }

    fn repeat(&self, lowered: &mut Lowered, stretches: &[Range<usize>]) -> Vec<Task> {
        let mut chains = vec![Vec::new(); self.tasks.len()];
        let mut replacements = HashMap::new();
        for stretch in stretches {
            let crosses = |buffer: usize| self.first_read(buffer, stretch.end).is_some_and(|read| read <= self.peak);
            let tasks = &self.tasks[stretch.clone()];
            let dropped = tasks.iter().flat_map(Task::writes).filter(|&it| !crosses(it) && !lowered.persists(it));
            let Some(needed_at) = dropped.filter_map(|buffer| self.next_needed(buffer)).min() else { continue };
            let mut copies = HashMap::new();
            for (place, task) in stretch.clone().zip(tasks) {
                // A cell that it reads, such as a weight, may have been updated by then.
                let is_unchanged = |buffer| match self.uses.writers[lowered.home(buffer)][..] {
                    [first, ..] if lowered.persists(buffer) => first >= needed_at,
                    ref writers => writers.last().is_none_or(|&last| last < place),
                };
                if !(self.is_repeatable(lowered, place) && task.reads().all(is_unchanged)) {
                    continue;
                }
                let mut again = again(lowered, task);
                redirect(&mut again, &copies);
                let is_kept = |original| crosses(original) && self.next_needed(original).is_some();
                copies.extend(task.writes().zip(again.writes()).filter(|&(original, _)| !is_kept(original)));
                chains[needed_at].push(again);
            }
            replacements.extend(copies);
        }
        let mut repeated = Vec::new();
        for (place, (chain, mut task)) in chains.into_iter().zip(self.tasks.iter().cloned()).enumerate() {
            if place > self.peak {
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
