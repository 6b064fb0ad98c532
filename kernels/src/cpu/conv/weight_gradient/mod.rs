//! The weight's gradient: a sum over all positions.
//!
//! The weight is cut into blocks, and the positions into a fixed number of parts. A task sums one part for one block
//! in a slot of its own, and the slots are then added in order, so the result does not depend on who ran what.

mod plan;
mod planes;

use std::ops::Range;

use super::patches::{Tile, size_of_tile};
use super::{Groups, gcd, sparse};
use crate::Conv;
use crate::cpu::ahead::Ahead;
use crate::cpu::multiply::{Product, Walk, panels};
use crate::cpu::simd::{LINE, Variant, padded, with_simd};
use crate::cpu::source::Source;
use crate::cpu::team::{Limits, Shared, Team, block, carve, part, unravel};
use crate::geometry::product;
use plan::Plan;

impl Plan {
    /// Adds a tile's terms to a slot, which on the dense path is ordered by tap, input channel and filter.
    fn add_tile(
        &self,
        simd: Variant,
        job: &Job,
        tile: &Tile,
        sums: &mut [f32],
        scratch: &mut [f32],
        ahead: &mut Ahead,
    ) {
        let [_, left, right] = carve(scratch, self.areas(self.tiling.size));
        if self.sparse {
            return sparse::add_weight_terms(simd, &self.patches, job, tile, sums, [left, right]);
        }
        let lanewise = self.patches.lanewise;
        let read = if lanewise { &job.outputs } else { &job.inputs };
        let (steps, patch) = self.patches.stage(simd, &job.x, tile, read.clone(), left);
        let [images, rows, columns] = size_of_tile(tile);
        for (within, panel) in panels(simd, right, [images * rows * columns, job.outputs.len()]) {
            let (first, step) = (job.outputs.start, padded(within.len()));
            with_simd!(simd, |simd| for (index, to) in panel.chunks_mut(columns * step).enumerate() {
                let (image, y) = (tile[0].start + index / rows, tile[1].start + index % rows);
                let place = [y as isize, tile[2].start as isize];
                let channels = first + within.start..first + within.end;
                job.dy.copy(simd, image, place, columns, channels, to, step);
            });
        }
        // The left factor is the patches transposed: its rows are a patch's elements, and its terms are the positions.
        let walk = match self.patches.overlap {
            true => Walk { runs: rows, run_step: steps[1], len: columns, step: steps[2] },
            false => Walk::straight(images * rows * columns, steps[2]),
        };
        let product = Product { left, walk, right, width: padded(job.outputs.len()), add: true, lanewise };
        product.run(simd, [1, patch.runs, patch.len], [0, patch.run_step, patch.step], sums, ahead);
    }

    /// Adds up a block's slots for up to a line of its filters, from `first` on. Each is ordered by channel and tap.
    fn collect(&self, simd: Variant, slots: &[f32], job: &Job, first: usize, filters: &mut [&mut [f32]]) {
        let (taps, slot_floats, outputs) = (self.patches.taps(), self.slot_floats(), job.outputs.len());
        if self.sparse {
            for (index, filter) in (first..).zip(filters) {
                for (line, filter) in filter.chunks_mut(taps * LINE).enumerate() {
                    let start = (line * outputs + index) * sparse::bundled(taps);
                    for tap in 0..taps {
                        let totals = add_slots(slots, slot_floats, (start + tap) * LINE);
                        filter.chunks_exact_mut(taps).zip(totals).for_each(|(channel, total)| channel[tap] = total);
                    }
                }
            }
            return;
        }
        if let Some(winograd) = self.winograd {
            return self.collect_planes((simd, winograd), slots, job, first, filters);
        }
        for (channel, tap) in (0..job.inputs.len()).flat_map(|channel| (0..taps).map(move |tap| (channel, tap))) {
            let totals = add_slots(slots, slot_floats, (tap * job.inputs.len() + channel) * padded(outputs) + first);
            filters.iter_mut().zip(totals).for_each(|(filter, total)| filter[channel * taps + tap] = total);
        }
    }
}

/// The sum of the line at `start` in each slot.
fn add_slots(slots: &[f32], slot_floats: usize, start: usize) -> [f32; LINE] {
    let (mut totals, mut at) = ([0.0; LINE], start);
    while at < slots.len() {
        totals.iter_mut().zip(&slots[at..][..LINE]).for_each(|(total, sum)| *total += sum);
        at += slot_floats;
    }
    totals
}

/// The operands, and the channels of each that meet in one block.
pub(super) struct Job<'a> {
    pub x: Source<'a>,
    pub inputs: Range<usize>,
    pub dy: Source<'a>,
    pub outputs: Range<usize>,
}

pub(super) fn scratch_floats(limits: Limits, conv: &Conv) -> usize {
    Plan::new(limits, conv).floats(limits)
}

pub fn run(team: Team, conv: &Conv, dy: Source, x: Source, dweight: &mut [f32], scratch: &mut [f32]) {
    let (plan, taps, dweight) = (Plan::new(team.limits, conv), conv.window.taps(), Shared::new(dweight));
    let Groups { count, channels, .. } = Groups::of(team.limits, conv);
    let grid = [count, channels[0].div_ceil(plan.block[0]), channels[1].div_ceil(plan.block[1])];
    let job = |index| {
        let [group, places @ ..] = unravel(index, grid);
        let [inputs, outputs] = [0, 1].map(|side| {
            let (first, within) = (group * channels[side], block(places[side], plan.block[side], channels[side]));
            first + within.start..first + within.end
        });
        Job { x, inputs, dy, outputs }
    };
    let (blocks, whole, slot_floats) = (product(grid), plan.patches.whole(conv.batch), plan.slot_floats());
    // Clearing and adding up a slot has to be paid for by the positions summed in it.
    let busy = product([blocks, product(whole)]) / plan.slots >= 1024;
    let used = if busy { plan.slots } else { plan.slots.min(team.limits.threads) };
    let parts = used / gcd(blocks, used);
    let tiling = plan.tiling.at_least(parts, whole);
    let tiles = tiling.count(whole);
    let parts = parts.min(tiles);
    let (slots, scratch) = scratch.split_at_mut(plan.slots * slot_floats);
    let at_once = plan.slots / parts;
    let strips = plan.block[1] / LINE;
    let collect = |job: &Job, strip: usize, slots: &[f32]| {
        let mut filters: [&mut [f32]; LINE] = Default::default();
        let indices = job.outputs.clone().skip(strip * LINE).take(LINE);
        for (filter, index) in filters.iter_mut().zip(indices.clone()) {
            let start = index * channels[0] + job.inputs.start % channels[0];
            // SAFETY: each strip of each block is collected once.
            *filter = unsafe { dweight.part(start * taps, job.inputs.len() * taps) };
        }
        if indices.len() > 0 {
            plan.collect(team.simd, slots, job, strip * LINE, &mut filters[..indices.len()]);
        }
    };
    for blocks in (0..blocks.div_ceil(at_once)).map(|round| block(round, at_once, blocks)) {
        let shared = Shared::new(slots);
        team.share(blocks.len() * parts, scratch, plan.floats_each(plan.tiling.size), &|task, scratch| {
            let job = job(blocks.start + task / parts);
            // SAFETY: each task has its own slot.
            let sums = unsafe { shared.part(task * slot_floats, slot_floats) };
            if plan.winograd.is_none() {
                sums.fill(0.0);
            }
            for (turn, index) in part(task % parts, parts, tiles).enumerate() {
                let [tile, next] = [index, (index + 1) % tiles].map(|index| tiling.tile(index, whole));
                let [inputs, _] = plan.patches.cursors(&x, &next, job.inputs.clone());
                let [outputs, gate] = plan.positions().cursors(&dy, &next, job.outputs.clone());
                let ahead = &mut Ahead::of(&[inputs, outputs, gate]);
                match plan.winograd {
                    Some(winograd) => {
                        plan.add_planes((team.simd, winograd), &job, &tile, turn > 0, [sums, scratch], ahead)
                    }
                    None => plan.add_tile(team.simd, &job, &tile, sums, scratch, ahead),
                }
            }
            // A lone slot is collected while it is in this thread's cache.
            if parts == 1 {
                (0..strips).for_each(|strip| collect(&job, strip, sums));
            }
        });
        let grid = [if parts == 1 { 0 } else { blocks.len() }, strips];
        team.split(product(grid), slot_floats / strips * parts, &|tasks| {
            for [index, strip] in tasks.map(|task| unravel(task, grid)) {
                collect(
                    &job(blocks.start + index),
                    strip,
                    &slots[index * parts * slot_floats..][..parts * slot_floats],
                );
            }
        });
    }
}
