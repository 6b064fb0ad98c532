//! Trading time for memory: an activation that waits through the peak is dropped, and computed again when it is needed.
//!
//! The moves are chosen greedily and do not depend on the limit, which only says when to stop.

use std::collections::HashMap;

use tare_kernels::Kernel;

use super::lifetimes::{lives, profile};
use super::stretches;
use super::survey::{Survey, again, placed};
use crate::graph::Role;
use crate::lower::{Lowered, Task};

/// The largest waiting activations that are weighed for each move.
const CANDIDATES: usize = 16;
/// Moves without a smaller plan, after which the search ends.
const PATIENCE: usize = 12;
/// The most tasks that one move may add.
const LONGEST_CHAIN: usize = 12;
/// Each move takes time that grows with the tasks. A program of more than this many drops whole [`stretches`] first,
/// and then gets only [`LAST_MOVES`].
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

struct Search<'a> {
    lowered: &'a mut Lowered,
    /// For each recomputed buffer, the one that the forward pass made.
    originals: HashMap<usize, usize>,
}

/// Tasks that run again, and by the buffers that the forward pass made, those that they make instead.
#[derive(Default)]
struct Chain {
    tasks: Vec<Task>,
    copies: HashMap<usize, usize>,
}

impl Search<'_> {
    fn best_move(&mut self, tasks: &[Task]) -> Option<Vec<Task>> {
        let survey = &Survey::new(self.lowered, tasks);
        let Survey { live, peak, .. } = survey;
        let height = *live.get(*peak)?;
        // A soft maximum, so that lowering one of two equal peaks counts as progress.
        let pressure = |live: &[usize]| live.iter().map(|&bytes| power_32(bytes as f64 / height as f64)).sum::<f64>();
        let (pressure_now, work_now) = (pressure(live), work(tasks));

        let mut waiting: Vec<_> = tasks[..*peak].iter().flat_map(Task::writes).collect();
        waiting.retain(|&buffer| {
            self.lowered.buffers[buffer].role == Role::Activation
                && survey.first_read(buffer, *peak).is_some()
                && !tasks[*peak].touches().any(|other| other == buffer)
                && self.maker(survey, buffer).is_some()
        });
        waiting.sort_by_key(|&buffer| std::cmp::Reverse(self.lowered.buffers[buffer].bytes));

        let mut best: Option<(f64, Vec<Task>)> = None;
        for buffer in waiting.into_iter().take(CANDIDATES) {
            let Some(moved) = self.drop_across(survey, buffer) else { continue };
            let relief = pressure_now - pressure(&profile(&lives(self.lowered, &moved, false).0, moved.len()));
            let worth = relief / (work(&moved) - work_now).max(1.0);
            if relief > 1e-3 && best.as_ref().is_none_or(|(most, _)| worth > *most) {
                best = Some((worth, moved));
            }
        }
        best.map(|(_, moved)| moved)
    }

    /// The one task that writes `buffer`, if it can be repeated.
    fn maker<'s>(&self, survey: &Survey<'s>, buffer: usize) -> Option<&'s Task> {
        let &place = survey.uses.writers[buffer].first()?;
        survey.is_repeatable(self.lowered, place).then(|| &survey.tasks[place])
    }

    /// The tasks with `buffer` made again just before its first use after the peak.
    fn drop_across(&mut self, survey: &Survey, buffer: usize) -> Option<Vec<Task>> {
        let needed_at = survey.first_read(buffer, survey.peak)?;
        let mut chain = Chain::default();
        self.remake(survey, buffer, &mut chain)?;
        // A cell that the chain reads, such as a weight, may have been updated by then.
        let cells = chain.tasks.iter().flat_map(Task::reads).filter(|&read| self.lowered.persists(read));
        if cells.flat_map(|cell| &survey.uses.writers[cell]).any(|&writer| writer < needed_at) {
            return None;
        }
        let mut moved = [&survey.tasks[..needed_at], &chain.tasks, &survey.tasks[needed_at..]].concat();
        for slot in moved[needed_at + chain.tasks.len()..].iter_mut().flat_map(|it| it.inputs.iter_mut().flatten()) {
            slot.buffer = chain.copies.get(&self.original(slot.buffer)).copied().unwrap_or(slot.buffer);
        }
        self.lowered.prune(&mut moved);
        Some(moved)
    }

    /// Adds to `chain` the task that makes `buffer`, after those that make its inputs which are dead at the peak.
    fn remake(&mut self, survey: &Survey, buffer: usize, chain: &mut Chain) -> Option<()> {
        let maker = self.maker(survey, buffer)?;
        let mut task = again(self.lowered, maker);
        for (old, copy) in maker.writes().zip(task.writes()) {
            self.originals.insert(copy, self.original(old));
            chain.copies.insert(self.original(old), copy);
        }
        for input in task.inputs.iter_mut().flatten() {
            let is_dead = survey.first_read(input.buffer, survey.peak).is_none();
            let is_made = chain.copies.contains_key(&self.original(input.buffer));
            // An input that cannot be made again, or only at the end of too long a chain, is kept for longer instead.
            if is_dead && !is_made && chain.copies.len() < LONGEST_CHAIN {
                self.remake(survey, input.buffer, chain);
            }
            input.buffer = chain.copies.get(&self.original(input.buffer)).copied().unwrap_or(input.buffer);
        }
        chain.tasks.push(task);
        Some(())
    }

    fn original(&self, buffer: usize) -> usize {
        self.originals.get(&buffer).copied().unwrap_or(buffer)
    }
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
