//! The weight's gradient: a sum over all positions.
//!
//! The weight is cut into blocks, and the positions into a fixed number of parts. A task sums one part for one block
//! in a slot of its own, and the slots are then added in order, so the result does not depend on who ran what.

use std::ops::Range;

use super::patches::{Axis, Patches, Tile, Tiling, size_of_tile};
use super::winograd::{Transform, Winograd};
use super::{Groups, ROWS, gcd, sparse};
use crate::cpu::ahead::Ahead;
use crate::cpu::matmul::transpose;
use crate::cpu::multiply::{Product, Walk, panels};
use crate::cpu::simd::{LINE, Variant, padded, with_simd};
use crate::cpu::source::Source;
use crate::cpu::team::{Limits, Shared, Team, block, carve, part, unravel};
use crate::geometry::product;
use crate::{Conv, Pass};

struct Plan {
    patches: Patches,
    sparse: bool,
    winograd: Option<Winograd>,
    /// The input and output channels of a block.
    block: [usize; 2],
    slots: usize,
    tiling: Tiling,
}

impl Plan {
    fn new(limits: Limits, conv: &Conv) -> Self {
        let direct = Self::by(None, limits, conv);
        let attempt = |winograd: Winograd| {
            let plan = Self::by(Some(winograd), limits, conv);
            let sides =
                [0, 1].map(|side| [plan.block[side], [conv.in_channels, conv.out_channels][side] / conv.groups]);
            // Both operands are transformed for each block, so one of its sides may be short.
            let is_worthwhile = sides.iter().any(|&[block, all]| winograd.is_worthwhile(plan.tiling.size, block, all));
            (is_worthwhile && plan.floats(limits) <= winograd.room).then_some(plan)
        };
        let choices = Winograd::choices(limits, conv, Pass::WeightGradient, direct.floats(limits));
        choices.filter(|_| !direct.sparse).find_map(attempt).unwrap_or(direct)
    }

    fn by(winograd: Option<Winograd>, limits: Limits, conv: &Conv) -> Self {
        let (axes, sparse) = (Axis::of(conv), sparse::applies(limits, conv));
        let Groups { channels: [inputs, outputs], lanewise, .. } = Groups::of(limits, conv);
        // Dense sums over overlapping patches go an image at a time, which needs images of some size.
        let overlap = sparse || winograd.is_some() || limits.fast && product(axes.map(|axis| axis.positions)) >= 48;
        let patches = Patches::new(axes, overlap, lanewise);
        let inputs = if sparse { padded(inputs) } else { inputs };
        let (most, floats) = winograd.map_or((128, limits.floats), |winograd| (Winograd::DEPTH, winograd.room));
        let mut block = [inputs.min(64), padded(outputs).min(if lanewise { LINE } else { most })];
        let room = |block| floats / 2 / slot_floats(&patches, winograd, block);
        let crowded = |block: [usize; 2]| sparse && block[1] * sparse::FLOATS_PER_FILTER > limits.floats_each() / 2;
        while crowded(block) && block[1] > LINE {
            block[1] = padded(block[1] / 2);
        }
        let least = limits.threads.saturating_mul(if winograd.is_some() { 1 } else { 2 });
        while room(block) < least && block[0].max(block[1]) > LINE {
            let longer = usize::from(block[1] > block[0]);
            block[longer] = padded(block[longer] / 2);
        }
        let slots = room(block).clamp(1, if winograd.is_some() { least } else { limits.tasks() });
        let slots = if slots > limits.threads { slots - slots % limits.threads } else { slots };
        let images = if patches.overlap && !sparse && winograd.is_none() { 1 } else { ROWS };
        let tiling =
            Tiling::of(patches.whole(images), winograd.map_or(1 + usize::from(sparse), |winograd| winograd.side));
        let plan = Self { patches, sparse, winograd, block, slots, tiling };
        let tiling = tiling.shrink(|size| match (winograd, plan.floats_each(size)) {
            (Some(winograd), floats) => winograd.suits(limits, size, floats, product([slots, plan.slot_floats()])),
            (None, floats) if sparse => sparse::suits(&patches, size) && floats <= limits.floats_each(),
            (None, floats) => product(size) <= ROWS && floats <= limits.floats_each(),
        });
        Self { tiling, ..plan }
    }

    fn floats(&self, limits: Limits) -> usize {
        let slots = product([self.slots, self.slot_floats()]);
        product([limits.threads, self.floats_each(self.tiling.size)]).saturating_add(slots)
    }

    /// Patches of the output's gradient.
    fn positions(&self) -> Patches {
        Patches { axes: self.patches.axes.map(|axis| Axis { taps: 1, origin: 0, stride: 1, ..axis }), ..self.patches }
    }

    fn slot_floats(&self) -> usize {
        slot_floats(&self.patches, self.winograd, self.block)
    }

    /// For a tile of this size: the pixels that go through a transform, the left factor, and the right one.
    fn areas(&self, size: [usize; 3]) -> [usize; 3] {
        let [inputs, outputs] = self.block;
        match self.winograd {
            Some(winograd) => {
                let (squares, size) = (winograd.squares(size), winograd.rounded(size));
                let pixels = self.patches.floats(size, padded(inputs)).max(product([product(size), outputs]));
                [pixels, winograd.floats(squares, inputs), winograd.floats(squares, outputs)]
            }
            None if self.sparse => [0, self.patches.floats(size, LINE), sparse::FLOATS_PER_FILTER * outputs],
            None => [0, self.patches.floats(size, inputs), product([product(size), outputs])],
        }
    }

    fn floats_each(&self, size: [usize; 3]) -> usize {
        self.areas(size).into_iter().fold(0, usize::saturating_add)
    }

    /// Adds a tile's terms to a slot, which is ordered by plane, input channel and filter.
    fn add_planes(
        &self,
        simd: Variant,
        winograd: Winograd,
        job: &Job,
        tile: &Tile,
        add: bool,
        sums: &mut [f32],
        scratch: &mut [f32],
        ahead: &mut Ahead,
    ) {
        let [pixels, left, right] = carve(scratch, self.areas(self.tiling.size));
        let grid = winograd.grid(size_of_tile(tile));
        let squares = product(grid);
        let [depth, width] = [job.inputs.len(), job.outputs.len()].map(padded);
        let pitches = [
            Winograd::pitch(squares, depth),
            Winograd::pitch(squares, width),
            Winograd::pitch(self.block[0], self.block[1]),
        ];
        let steps = winograd.stage(simd, &self.patches, &job.x, tile, job.inputs.clone(), pixels);
        let to = (&mut *left, winograd.in_planes(grid, depth, pitches[0]));
        winograd.transform(simd, Transform::FromPixels, (grid, depth), (pixels, steps), to);

        let steps = winograd.stage(simd, &self.positions(), &job.dy, tile, job.outputs.clone(), pixels);
        for column in (0..width).step_by(simd.registers[1]) {
            let panel = simd.registers[1].min(width - column);
            let to = (&mut right[column * squares..], winograd.in_planes(grid, panel, pitches[1]));
            winograd.transform(simd, Transform::FromResults, (grid, panel), (&pixels[column..], steps), to);
        }
        for plane in 0..winograd.plane_count() {
            let (left, right) = (&left[plane * pitches[0]..], &right[plane * pitches[1]..]);
            let product = Product { left, walk: Walk::straight(squares, depth), right, width, add, lanewise: false };
            product.run(simd, [1, 1, job.inputs.len()], [0, 0, 1], &mut sums[plane * pitches[2]..], ahead);
        }
    }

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
        if let Some(winograd) = self.winograd {
            const FEW: usize = 16;
            let [width, pitch] = [padded(outputs), Winograd::pitch(self.block[0], self.block[1])];
            for top in (0..job.inputs.len()).step_by(FEW) {
                let grid = [1, 1, FEW.min(job.inputs.len() - top)];
                let mut totals = [[0.0; FEW * 9 * LINE]; 2];
                for (index, slot) in slots.chunks(slot_floats).enumerate() {
                    let from = (&slot[top * width + first..], winograd.in_planes(grid, width, pitch));
                    let to = (&mut totals[index.min(1)][..], [0, 0, 9 * LINE, 3 * LINE, LINE]);
                    winograd.transform(simd, Transform::ToTaps, (grid, LINE), from, to);
                    let [totals, terms] = &mut totals;
                    if index > 0 {
                        totals.iter_mut().zip(terms).for_each(|(total, term)| *total += *term);
                    }
                }
                let [totals, transposed] = &mut totals;
                let len = grid[2] * 9;
                with_simd!(simd, |simd| transpose(simd, totals, LINE, 0..len, 0..LINE, transposed));
                for (filter, totals) in filters.iter_mut().zip(transposed.chunks(padded(len))) {
                    filter[top * 9..][..len].copy_from_slice(&totals[..len]);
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

fn slot_floats(patches: &Patches, winograd: Option<Winograd>, [inputs, outputs]: [usize; 2]) -> usize {
    winograd.map_or(product([patches.taps(), inputs, outputs]), |winograd| winograd.floats(inputs, outputs))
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
                    Some(winograd) => plan.add_planes(team.simd, winograd, &job, &tile, turn > 0, sums, scratch, ahead),
                    None => plan.add_tile(team.simd, &job, &tile, sums, scratch, ahead),
                }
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
                    plan.collect(team.simd, slots, &job, strip * LINE, &mut filters[..indices.len()]);
                }
            }
        });
    }
}
