//! The weight's gradient: a sum over all positions.
//!
//! The weight is cut into blocks, and the positions into a fixed number of parts. A task sums one part for one block
//! in a slot of its own, and the slots are then added in order, so the result does not depend on who ran what.

use std::ops::Range;

use super::gcd;
use super::patches::{Axis, Patches, Tile, Tiling, size_of_tile};
use crate::Conv;
use crate::cpu::multiply::{Product, ROWS, Walk, panels};
use crate::cpu::simd::{LINE, Variant, padded, with_simd};
use crate::cpu::source::Source;
use crate::cpu::team::{Limits, Shared, Team, block, part, product, unravel};

struct Plan {
    patches: Patches,
    /// The input and output channels of a block.
    block: [usize; 2],
    slots: usize,
    tiling: Tiling,
}

impl Plan {
    fn new(limits: Limits, conv: &Conv) -> Self {
        let axes = Axis::of(conv);
        // Overlapping patches are summed an image at a time, which needs images of some size.
        let patches = Patches::new(axes, limits.fast && product(axes.map(|axis| axis.positions)) >= 48);
        let mut block = [(conv.in_channels / conv.groups).min(64), padded((conv.out_channels / conv.groups).min(128))];
        let room = |block: [usize; 2]| limits.floats / 2 / product([patches.taps(), block[0], block[1]]);
        while room(block) < limits.threads.saturating_mul(2) && block[0].max(block[1]) > LINE {
            let longer = usize::from(block[1] > block[0]);
            block[longer] = padded(block[longer] / 2);
        }
        let slots = room(block).clamp(1, limits.tasks());
        let slots = if slots > limits.threads { slots - slots % limits.threads } else { slots };
        let tiling = Tiling::new(patches.whole(if patches.overlap { 1 } else { ROWS }), 1, |size| {
            patches.floats(size, block[0]).saturating_add(product(size) * block[1]) <= limits.floats_each()
        });
        Self { patches, block, slots, tiling }
    }

    fn slot_floats(&self) -> usize {
        product([self.patches.taps(), self.block[0], self.block[1]])
    }

    fn staged_floats(&self) -> usize {
        self.patches.floats(self.tiling.size, self.block[0])
    }

    fn floats_each(&self) -> usize {
        self.staged_floats().saturating_add(product(self.tiling.size) * self.block[1])
    }

    /// Adds a tile's terms to `sums`, which are ordered by tap, input channel and output channel.
    fn add_tile(&self, simd: Variant, job: &Job, tile: &Tile, add: bool, sums: &mut [f32], scratch: &mut [f32]) {
        let (left, right) = scratch.split_at_mut(self.staged_floats());
        let (steps, patch) = self.patches.stage(simd, &job.x, tile, job.inputs.clone(), left);
        let [images, rows, columns] = size_of_tile(tile);
        for (within, panel) in panels(simd, right, [images * rows * columns, job.outputs.len()]) {
            let (first, step) = (job.outputs.start, padded(within.len()));
            with_simd!(simd, |simd| for (index, to) in panel.chunks_mut(columns * step).enumerate() {
                let (image, y) = (tile[0].start + index / rows, tile[1].start + index % rows);
                let (place, channels) =
                    ([y as isize, tile[2].start as isize], first + within.start..first + within.end);
                job.dy.copy(simd, image, place, columns, channels, to, step);
            });
        }
        // The left factor is the patches transposed: its rows are a patch's elements, and its terms are the positions.
        let walk = match self.patches.overlap {
            true => Walk { runs: rows, run_step: steps[1], len: columns, step: steps[2] },
            false => Walk::straight(images * rows * columns, steps[2]),
        };
        let product = Product { left, walk, right, width: padded(job.outputs.len()), add };
        product.run(simd, [1, patch.runs, patch.len], [0, patch.run_step, 1], sums);
    }
}

/// The operands, and the channels of each that meet in one block.
struct Job<'a> {
    x: Source<'a>,
    inputs: Range<usize>,
    dy: Source<'a>,
    outputs: Range<usize>,
}

pub(super) fn scratch_floats(limits: Limits, conv: &Conv) -> usize {
    let plan = Plan::new(limits, conv);
    product([limits.threads, plan.floats_each()]).saturating_add(product([plan.slots, plan.slot_floats()]))
}

pub(super) fn run(team: Team, conv: &Conv, dy: Source, x: Source, dweight: &mut [f32], scratch: &mut [f32]) {
    let (plan, taps, dweight) = (Plan::new(team.limits, conv), conv.window.taps(), Shared::new(dweight));
    let channels = [conv.in_channels, conv.out_channels].map(|channels| channels / conv.groups);
    let grid = [conv.groups, channels[0].div_ceil(plan.block[0]), channels[1].div_ceil(plan.block[1])];
    let job = |index| {
        let [group, places @ ..] = unravel(index, grid);
        let [inputs, outputs] = [0, 1].map(|side| {
            let (first, within) = (group * channels[side], block(places[side], plan.block[side], channels[side]));
            first + within.start..first + within.end
        });
        Job { x, inputs, dy, outputs }
    };
    let (blocks, whole, slot_floats) = (product(grid), plan.patches.whole(conv.batch), plan.slot_floats());
    let parts = plan.slots / gcd(blocks, plan.slots);
    let tiling = plan.tiling.at_least(parts, whole);
    let tiles = tiling.count(whole);
    let parts = parts.min(tiles);
    let (slots, scratch) = scratch.split_at_mut(plan.slots * slot_floats);
    let at_once = plan.slots / parts;
    for blocks in (0..blocks.div_ceil(at_once)).map(|round| block(round, at_once, blocks)) {
        let shared = Shared::new(slots);
        team.share(blocks.len() * parts, scratch, plan.floats_each(), &|task, scratch| {
            // SAFETY: each task has its own slot.
            let (job, sums) =
                (job(blocks.start + task / parts), unsafe { shared.part(task * slot_floats, slot_floats) });
            for (done, index) in part(task % parts, parts, tiles).enumerate() {
                plan.add_tile(team.simd, &job, &tiling.tile(index, whole), done > 0, sums, scratch);
            }
        });
        let strips = plan.block[1] / LINE;
        team.split(blocks.len() * strips, slot_floats / strips * parts, &|tasks| {
            for [index, strip] in tasks.map(|task| unravel(task, [blocks.len(), strips])) {
                let Job { inputs, outputs, .. } = job(blocks.start + index);
                let (slots, width) = (&slots[index * parts * slot_floats..], padded(outputs.len()));
                let filters = block(strip, LINE, outputs.len());
                for [channel, tap] in (0..inputs.len() * taps).map(|row| unravel(row, [inputs.len(), taps])) {
                    let mut totals = [0.0; LINE];
                    for part in (0..parts).filter(|_| !filters.is_empty()) {
                        let sums =
                            &slots[part * slot_floats + (tap * inputs.len() + channel) * width + filters.start..];
                        totals.iter_mut().zip(&sums[..LINE]).for_each(|(total, sum)| *total += sum);
                    }
                    let within = (inputs.start % channels[0] + channel) * taps + tap;
                    for (filter, total) in filters.clone().zip(totals) {
                        // SAFETY: this task alone has these filters of this block.
                        unsafe { dweight.part((outputs.start + filter) * channels[0] * taps + within, 1)[0] = total };
                    }
                }
            }
        });
    }
}
