//! Trading time for memory: an activation that waits through the peak is dropped, and computed again when it is needed.
//!
//! The moves are chosen greedily and do not depend on the limit, which only says when to stop.

use std::collections::{HashMap, HashSet};

use tare_kernels::Kernel;

use super::lifetimes::{lives, profile};
use super::place::place;
use super::stretches;
use crate::graph::{Phase, Role};
use crate::lower::{Lowered, Task};

/// The largest waiting activations that are weighed for each move.
const CANDIDATES: usize = 16;
/// Moves without a smaller plan, after which the search ends.
const PATIENCE: usize = 12;
/// The most tasks that one move may add.
const LONGEST_CHAIN: usize = 12;
/// Each move takes time that grows with the tasks. A program of more than this many drops whole [`stretches`] first, and
/// then gets only [`LAST_MOVES`].
const LONG: usize = 320;
const LAST_MOVES: usize = 12;

/// The tasks, with as few recomputations as bring their buffers within `limit`, or else the smallest found.
pub(super) fn within(lowered: &mut Lowered, tasks: &[Task], limit: usize) -> Vec<Task> {
    let mut best = tasks.to_vec();
    let mut least = placed(lowered, tasks);
    let is_long = tasks.len() > LONG;
    if is_long && least > limit {
        best = stretches::within(lowered, tasks, limit);
        least = placed(lowered, &best);
    }
    let mut search = Search { lowered, originals: HashMap::new() };
    let mut current = best.clone();
    let mut idle = 0;
    for _ in 0..if is_long { LAST_MOVES } else { usize::MAX } {
        if least <= limit || idle == PATIENCE {
            break;
        }
        let Some(next) = search.best_move(&current) else { break };
        let bytes = placed(search.lowered, &next);
        (current, idle) = (next, idle + 1);
        if bytes < least {
            (best, least, idle) = (current.clone(), bytes, 0);
        }
    }
    best
}

/// The space that the tasks' passing buffers take.
pub(super) fn placed(lowered: &Lowered, tasks: &[Task]) -> usize {
    place(&lives(lowered, tasks, false).0).1
}

/// Whether running it again on the same inputs gives the same values and changes nothing else.
pub(super) fn is_repeatable(lowered: &Lowered, task: &Task) -> bool {
    matches!(task.phase, Phase::Forward | Phase::Recompute)
        && !matches!(task.kernel, Kernel::Gather(_))
        && !task.writes().any(|written| lowered.persists(written))
}

pub(super) fn duplicate(lowered: &mut Lowered, buffer: usize) -> usize {
    lowered.buffers.push(lowered.buffers[buffer].clone());
    lowered.buffers.len() - 1
}

struct Search<'a> {
    lowered: &'a mut Lowered,
    /// For each recomputed buffer, the one that the forward pass made.
    originals: HashMap<usize, usize>,
}

impl Search<'_> {
    fn best_move(&mut self, tasks: &[Task]) -> Option<Vec<Task>> {
        let live = profile(&lives(self.lowered, tasks, false).0, tasks.len());
        let (peak, &height) = live.iter().enumerate().max_by_key(|(_, bytes)| **bytes)?;
        // A soft maximum, so that lowering one of two equal peaks counts as progress.
        let pressure = |live: &[usize]| live.iter().map(|&bytes| power_32(bytes as f64 / height as f64)).sum::<f64>();
        let (pressure_now, work_now) = (pressure(&live), work(tasks));

        let mut waiting: Vec<_> = tasks[..peak].iter().flat_map(Task::writes).collect();
        let read_later: HashSet<_> = tasks[peak..].iter().flat_map(Task::reads).collect();
        waiting.retain(|&buffer| {
            self.lowered.buffers[buffer].role == Role::Activation
                && read_later.contains(&buffer)
                && !tasks[peak].touches().any(|other| other == buffer)
        });
        waiting.sort_by_key(|&buffer| std::cmp::Reverse(self.lowered.buffers[buffer].bytes));
        let repeatable = waiting.into_iter().filter(|&buffer| self.maker(tasks, buffer).is_some());
        let candidates: Vec<_> = repeatable.take(CANDIDATES).collect();

        let mut best: Option<(f64, Vec<Task>)> = None;
        for buffer in candidates {
            let Some(moved) = self.drop_across(tasks, buffer, peak) else { continue };
            let relief = pressure_now - pressure(&profile(&lives(self.lowered, &moved, false).0, moved.len()));
            let worth = relief / (work(&moved) - work_now).max(1.0);
            if relief > 1e-3 && best.as_ref().is_none_or(|(most, _)| worth > *most) {
                best = Some((worth, moved));
            }
        }
        best.map(|(_, moved)| moved)
    }

    /// The one task that writes `buffer`, if it can be repeated.
    fn maker<'s>(&self, tasks: &'s [Task], buffer: usize) -> Option<&'s Task> {
        let writers = |buffer| tasks.iter().filter(move |task| task.writes().any(|written| written == buffer));
        let writes_alone = |task: &Task| task.writes().all(|written| writers(written).count() == 1);
        writers(buffer).next().filter(|task| is_repeatable(self.lowered, task) && writes_alone(task))
    }

    /// The tasks with `buffer` made again just before its first use after `peak`.
    fn drop_across(&mut self, tasks: &[Task], buffer: usize, peak: usize) -> Option<Vec<Task>> {
        let needed_at = peak + first_read(&tasks[peak..], buffer)?;
        let mut chain = Vec::new();
        let mut copies = HashMap::new();
        self.remake(tasks, buffer, peak, &mut chain, &mut copies)?;
        // A cell that the chain reads, such as a weight, may have been updated by then.
        let home = |buffer| self.lowered.home(buffer);
        let read: HashSet<_> = chain.iter().flat_map(Task::reads).filter(|&it| self.lowered.persists(it)).collect();
        let changes_a_cell = |written| read.contains(&home(written));
        if tasks[..needed_at].iter().flat_map(Task::writes).any(changes_a_cell) {
            return None;
        }
        let mut moved = [&tasks[..needed_at], &chain, &tasks[needed_at..]].concat();
        for slot in moved[needed_at + chain.len()..].iter_mut().flat_map(|task| task.inputs.iter_mut().flatten()) {
            slot.buffer = copies.get(&self.original(slot.buffer)).copied().unwrap_or(slot.buffer);
        }
        self.lowered.prune(&mut moved);
        Some(moved)
    }

    /// Adds to `chain` the task that makes `buffer`, after those that make its inputs which are dead at `peak`.
    fn remake(
        &mut self,
        tasks: &[Task],
        buffer: usize,
        peak: usize,
        chain: &mut Vec<Task>,
        copies: &mut HashMap<usize, usize>,
    ) -> Option<()> {
        let mut task = Task { phase: Phase::Recompute, ..self.maker(tasks, buffer)?.clone() };
        for output in task.outputs.iter_mut().flatten() {
            let (original, copy) = (self.original(output.buffer), duplicate(self.lowered, output.buffer));
            self.originals.insert(copy, original);
            copies.insert(original, copy);
            output.buffer = copy;
        }
        task.scratch = task.scratch.map(|scratch| duplicate(self.lowered, scratch));
        for input in task.inputs.iter_mut().flatten() {
            let is_dead = first_read(&tasks[peak..], input.buffer).is_none();
            let is_made = copies.contains_key(&self.original(input.buffer));
            // An input that cannot be made again, or only at the end of too long a chain, is kept for longer instead.
            if is_dead && !is_made && copies.len() < LONGEST_CHAIN {
                self.remake(tasks, input.buffer, peak, chain, copies);
            }
            input.buffer = copies.get(&self.original(input.buffer)).copied().unwrap_or(input.buffer);
        }
        chain.push(task);
        Some(())
    }

    fn original(&self, buffer: usize) -> usize {
        self.originals.get(&buffer).copied().unwrap_or(buffer)
    }
}

fn first_read(tasks: &[Task], buffer: usize) -> Option<usize> {
    tasks.iter().position(|task| task.reads().any(|read| read == buffer))
}

/// By squaring, which unlike `powi` rounds the same on every machine.
fn power_32(x: f64) -> f64 {
    (0..5).fold(x, |x, _| x * x)
}

/// A rough time for the tasks, in bytes moved; about thirty multiplications take as long as a byte.
fn work(tasks: &[Task]) -> f64 {
    let product = |factors: &[usize]| factors.iter().map(|&factor| factor as f64).product::<f64>();
    let one = |task: &Task| {
        let multiplications = match task.kernel.main() {
            Kernel::Conv(conv, _) => {
                product(&[conv.batch, conv.out_channels, conv.patch_len()]) * product(&conv.window.output)
            }
            Kernel::Linear(linear, _) => product(&[linear.rows, linear.inputs, linear.outputs]),
            Kernel::Matmul(matmul) => product(&[matmul.batch, matmul.m, matmul.n, matmul.k]),
            Kernel::Attention(it) => product(&[it.all_heads(), it.queries, it.keys, it.width + it.value_width]),
            Kernel::Recurrence(it) => product(&[it.samples, it.len, it.gating.gates(), it.width, it.width]),
            _ => 0.0,
        };
        multiplications / 30.0
            + task.inputs.iter().chain(&task.outputs).flatten().map(|slot| slot.bytes as f64).sum::<f64>()
    };
    tasks.iter().map(one).sum()
}
