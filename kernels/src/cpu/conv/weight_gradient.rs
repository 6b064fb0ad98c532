//! The weight's gradient: a sum over all positions.
//!
//! The weight is cut into blocks, and the positions into a fixed number of parts. A task sums one part for one block
//! in a slot of its own, and the slots are then added in order, so the result does not depend on who ran what.

use std::ops::Range;

use super::patches::{Axis, Patches, Tile, Tiling, size_of_tile};
use super::{Groups, gcd, sparse};
use crate::Conv;
use crate::cpu::multiply::{Product, ROWS, Walk, panels};
use crate::cpu::simd::{LINE, Variant, padded, with_simd};
use crate::cpu::source::Source;
use crate::cpu::team::{Limits, Shared, Team, block, part, unravel};
use crate::geometry::product;

struct Plan {
    patches: Patches,
    sparse: bool,
    /// The input and output channels of a block.
    block: [usize; 2],
    slots: usize,
    tiling: Tiling,
}

impl Plan {
    fn new(limits: Limits, conv: &Conv) -> Self {
        let (axes, sparse) = (Axis::of(conv), sparse::applies(limits, conv));
        let Groups { channels: [inputs, outputs], lanewise, .. } = Groups::of(limits, conv);
        // Dense sums over overlapping patches go an image at a time, which needs images of some size.
        let overlap = sparse || limits.fast && product(axes.map(|axis| axis.positions)) >= 48;
        let patches = Patches::new(axes, overlap, lanewise);
        let inputs = if sparse { padded(inputs) } else { inputs };
        let mut block = [inputs.min(64), padded(outputs).min(if lanewise { LINE } else { 128 })];
        let room = |block: [usize; 2]| limits.floats / 2 / product([patches.taps(), block[0], block[1]]);
        let crowded = |block: [usize; 2]| sparse && block[1] * sparse::FLOATS_PER_FILTER > limits.floats_each() / 2;
        while crowded(block) && block[1] > LINE {
            block[1] = padded(block[1] / 2);
        }
        while room(block) < limits.threads.saturating_mul(2) && block[0].max(block[1]) > LINE {
            let longer = usize::from(block[1] > block[0]);
            block[longer] = padded(block[longer] / 2);
        }
        let slots = room(block).clamp(1, limits.tasks());
        let slots = if slots > limits.threads { slots - slots % limits.threads } else { slots };
        let images = if patches.overlap && !sparse { 1 } else { ROWS };
        let plan =
            Self { patches, sparse, block, slots, tiling: Tiling::of(patches.whole(images), 1 + usize::from(sparse)) };
        let suits = |size| if sparse { sparse::suits(&patches, size) } else { product(size) <= ROWS };
        Self {
            tiling: plan.tiling.shrink(|size| suits(size) && plan.floats_each(size) <= limits.floats_each()),
            ..plan
        }
    }

    fn slot_floats(&self) -> usize {
        product([self.patches.taps(), self.block[0], self.block[1]])
    }

    /// The floats for the input under a tile.
    fn staged_floats(&self, size: [usize; 3]) -> usize {
        self.patches.floats(size, if self.sparse { LINE } else { self.block[0] })
    }

    /// Those, and the floats for the tile's gradient.
    fn floats_each(&self, size: [usize; 3]) -> usize {
        let per_filter = if self.sparse { sparse::FLOATS_PER_FILTER } else { product(size) };
        self.staged_floats(size).saturating_add(per_filter * self.block[1])
    }

    /// Adds a tile's terms to a slot, which on the dense path is ordered by tap, input channel and filter.
    fn add_tile(&self, simd: Variant, job: &Job, tile: &Tile, sums: &mut [f32], scratch: &mut [f32]) {
        let (left, right) = scratch.split_at_mut(self.staged_floats(self.tiling.size));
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
        product.run(simd, [1, patch.runs, patch.len], [0, patch.run_step, patch.step], sums);
    }

    /// Adds up a block's slots for up to a line of its filters, from `first` on. Each is ordered by channel and tap.
    fn collect(&self, slots: &[f32], job: &Job, first: usize, filters: &mut [&mut [f32]]) {
        let (taps, slot_floats, outputs) = (self.patches.taps(), self.slot_floats(), job.outputs.len());
        if self.sparse {
            for (index, filter) in (first..).zip(filters) {
                for (line, filter) in filter.chunks_mut(sparse::PATCH).enumerate() {
                    let totals =
                        add_slots::<{ sparse::PATCH }>(slots, slot_floats, (line * outputs + index) * sparse::PATCH);
                    for (lane, taps) in filter.as_chunks_mut::<9>().0.iter_mut().enumerate() {
                        *taps = std::array::from_fn(|tap| totals[tap * LINE + lane]);
                    }
                }
            }
            return;
        }
        for (channel, tap) in (0..job.inputs.len()).flat_map(|channel| (0..taps).map(move |tap| (channel, tap))) {
            let totals =
                add_slots::<LINE>(slots, slot_floats, (tap * job.inputs.len() + channel) * padded(outputs) + first);
            filters.iter_mut().zip(totals).for_each(|(filter, total)| filter[channel * taps + tap] = total);
        }
    }
}

/// The sum of the `N` floats from `start` on in each slot.
fn add_slots<const N: usize>(slots: &[f32], slot_floats: usize, start: usize) -> [f32; N] {
    let (mut totals, mut at) = ([0.0; N], start);
    while at < slots.len() {
        totals.iter_mut().zip(&slots[at..][..N]).for_each(|(total, sum)| *total += sum);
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
    let plan = Plan::new(limits, conv);
    product([limits.threads, plan.floats_each(plan.tiling.size)])
        .saturating_add(product([plan.slots, plan.slot_floats()]))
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
    for blocks in (0..blocks.div_ceil(at_once)).map(|round| block(round, at_once, blocks)) {
        let shared = Shared::new(slots);
        team.share(blocks.len() * parts, scratch, plan.floats_each(plan.tiling.size), &|task, scratch| {
            let job = job(blocks.start + task / parts);
            // SAFETY: each task has its own slot.
            let sums = unsafe { shared.part(task * slot_floats, slot_floats) };
            sums.fill(0.0);
            for index in part(task % parts, parts, tiles) {
                plan.add_tile(team.simd, &job, &tiling.tile(index, whole), sums, scratch);
            }
        });
        let strips = [blocks.len(), plan.block[1] / LINE];
        team.split(product(strips), slot_floats / strips[1] * parts, &|tasks| {
            for [index, strip] in tasks.map(|task| unravel(task, strips)) {
                let job = job(blocks.start + index);
                let slots = &slots[index * parts * slot_floats..][..parts * slot_floats];
                let mut filters: [&mut [f32]; LINE] = Default::default();
                let indices = job.outputs.clone().skip(strip * LINE).take(LINE);
                for (filter, index) in filters.iter_mut().zip(indices.clone()) {
                    let start = index * channels[0] + job.inputs.start % channels[0];
                    // SAFETY: this task alone has these filters of this block.
                    *filter = unsafe { dweight.part(start * taps, job.inputs.len() * taps) };
                }
                if indices.len() > 0 {
                    plan.collect(slots, &job, strip * LINE, &mut filters[..indices.len()]);
                }
            }
        });
    }
}
