//! Trading time for memory: an activation that waits through the peak is dropped, and computed again when it is needed.
//!
//! The moves are chosen greedily and do not depend on the limit, which only says when to stop.

use std::collections::HashMap;

use tare_kernels::Kernel;

use super::lifetimes::{lives, profile};
use super::place::place;
use crate::context::Phase;
use crate::trace::{Graph, Role, Step};

/// The largest waiting activations that are weighed for each move.
const CANDIDATES: usize = 16;
/// Moves without a smaller plan, after which the search ends.
const PATIENCE: usize = 12;
/// The most steps that one move may add.
const LONGEST_CHAIN: usize = 12;

/// The steps, with as few recomputations as bring their buffers within `limit`, or else the smallest found.
pub(super) fn within(graph: &mut Graph, steps: &[Step], limit: usize) -> Vec<Step> {
    let placed = |graph: &Graph, steps: &[Step]| place(&lives(graph, steps, false).0).1;
    let mut search = Search { graph, originals: HashMap::new() };
    let mut current = steps.to_vec();
    let (mut best, mut least, mut idle) = (current.clone(), placed(search.graph, steps), 0);
    while least > limit && idle < PATIENCE {
        let Some(next) = search.best_move(&current) else { break };
        let bytes = placed(search.graph, &next);
        (current, idle) = (next, idle + 1);
        if bytes < least {
            (best, least, idle) = (current.clone(), bytes, 0);
        }
    }
    best
}

struct Search<'a> {
    graph: &'a mut Graph,
    /// For each recomputed buffer, the one that the forward pass made.
    originals: HashMap<usize, usize>,
}

impl Search<'_> {
    fn best_move(&mut self, steps: &[Step]) -> Option<Vec<Step>> {
        let live = profile(&lives(self.graph, steps, false).0, steps.len());
        let (peak, &height) = live.iter().enumerate().max_by_key(|(_, bytes)| **bytes)?;
        // A soft maximum, so that lowering one of two equal peaks counts as progress.
        let pressure = |live: &[usize]| live.iter().map(|&bytes| power_32(bytes as f64 / height as f64)).sum::<f64>();
        let (pressure_now, work_now) = (pressure(&live), work(steps));

        let mut waiting: Vec<_> = steps[..peak].iter().flat_map(Step::writes).collect();
        waiting.retain(|&buffer| {
            self.graph.buffers[buffer].role == Role::Activation
                && first_read(&steps[peak..], buffer).is_some()
                && !steps[peak].touches().any(|other| other == buffer)
                && self.maker(steps, buffer).is_some()
        });
        waiting.sort_by_key(|&buffer| std::cmp::Reverse(self.graph.buffers[buffer].bytes));

        let mut best: Option<(f64, Vec<Step>)> = None;
        for &buffer in waiting.iter().take(CANDIDATES) {
            let Some(moved) = self.drop_across(steps, buffer, peak) else { continue };
            let relief = pressure_now - pressure(&profile(&lives(self.graph, &moved, false).0, moved.len()));
            let worth = relief / (work(&moved) - work_now).max(1.0);
            if relief > 1e-3 && best.as_ref().is_none_or(|(most, _)| worth > *most) {
                best = Some((worth, moved));
            }
        }
        best.map(|(_, moved)| moved)
    }

    /// The one step that writes `buffer`, if running it again gives the same values and changes nothing else.
    fn maker<'s>(&self, steps: &'s [Step], buffer: usize) -> Option<&'s Step> {
        let mut writers = steps.iter().filter(|step| step.writes().any(|written| written == buffer));
        writers.next().filter(|step| {
            let repeatable = matches!(step.phase, Phase::Forward | Phase::Recompute)
                && !matches!(step.kernel, Kernel::Gather(_))
                && !step.writes().any(|written| self.graph.persists(written));
            repeatable && writers.next().is_none()
        })
    }

    /// The steps with `buffer` made again just before its first use after `peak`.
    fn drop_across(&mut self, steps: &[Step], buffer: usize, peak: usize) -> Option<Vec<Step>> {
        let needed_at = peak + first_read(&steps[peak..], buffer)?;
        // By the update, a parameter that the chain reads may have changed.
        if steps[needed_at].phase == Phase::Update {
            return None;
        }
        let (mut chain, mut copies) = (Vec::new(), HashMap::new());
        self.remake(steps, buffer, peak, &mut chain, &mut copies)?;
        let mut moved = [&steps[..needed_at], &chain, &steps[needed_at..]].concat();
        for slot in moved[needed_at + chain.len()..].iter_mut().flat_map(|step| step.inputs.iter_mut().flatten()) {
            slot.buffer = copies.get(&self.original(slot.buffer)).copied().unwrap_or(slot.buffer);
        }
        self.graph.prune(&mut moved);
        Some(moved)
    }

    /// Adds to `chain` the step that makes `buffer`, after those that make its inputs which are dead at `peak`.
    fn remake(
        &mut self,
        steps: &[Step],
        buffer: usize,
        peak: usize,
        chain: &mut Vec<Step>,
        copies: &mut HashMap<usize, usize>,
    ) -> Option<()> {
        let mut step = Step { phase: Phase::Recompute, ..self.maker(steps, buffer)?.clone() };
        for output in step.outputs.iter_mut().flatten() {
            let (original, copy) = (self.original(output.buffer), self.duplicate(output.buffer));
            self.originals.insert(copy, original);
            copies.insert(original, copy);
            output.buffer = copy;
        }
        step.scratch = step.scratch.map(|scratch| self.duplicate(scratch));
        for input in step.inputs.iter_mut().flatten() {
            let is_dead = first_read(&steps[peak..], input.buffer).is_none();
            let is_made = copies.contains_key(&self.original(input.buffer));
            // An input that cannot be made again, or only at the end of too long a chain, is kept for longer instead.
            if is_dead && !is_made && copies.len() < LONGEST_CHAIN {
                self.remake(steps, input.buffer, peak, chain, copies);
            }
            input.buffer = copies.get(&self.original(input.buffer)).copied().unwrap_or(input.buffer);
        }
        chain.push(step);
        Some(())
    }

    fn original(&self, buffer: usize) -> usize {
        self.originals.get(&buffer).copied().unwrap_or(buffer)
    }

    fn duplicate(&mut self, buffer: usize) -> usize {
        self.graph.buffers.push(self.graph.buffers[buffer].clone());
        self.graph.buffers.len() - 1
    }
}

fn first_read(steps: &[Step], buffer: usize) -> Option<usize> {
    steps.iter().position(|step| step.reads().any(|read| read == buffer))
}

/// By squaring, which unlike `powi` rounds the same on every machine.
fn power_32(x: f64) -> f64 {
    (0..5).fold(x, |x, _| x * x)
}

/// A rough time for the steps, in bytes moved; about thirty multiplications take as long as a byte.
fn work(steps: &[Step]) -> f64 {
    let product = |factors: &[usize]| factors.iter().map(|&factor| factor as f64).product::<f64>();
    let one = |step: &Step| {
        let multiplications = match &step.kernel {
            Kernel::Conv(conv, _) => {
                product(&[conv.batch, conv.out_channels, conv.patch_len()]) * product(&conv.window.output)
            }
            Kernel::Linear(linear, _) => product(&[linear.rows, linear.inputs, linear.outputs]),
            Kernel::Matmul(matmul) => product(&[matmul.batch, matmul.m, matmul.n, matmul.k]),
            _ => 0.0,
        };
        multiplications / 30.0
            + step.inputs.iter().chain(&step.outputs).flatten().map(|slot| slot.bytes as f64).sum::<f64>()
    };
    steps.iter().map(one).sum()
}
