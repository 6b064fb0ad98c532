//! The forward pass and the dense input gradient, which are both patches times packed filters.
//!
//! The input gradient is the output's gradient under the flipped filter. With a stride, only some taps reach a given
//! pixel, so each *phase* of the pixels (their place modulo the stride) is a correlation of its own. Every pixel is
//! then written once, by one task.

mod filters;
mod plan;

use std::ops::Range;

use super::gcd;
use super::patches::{Patches, Tile, cursor, size_of_tile};
use super::winograd::{Transform, Winograd};
use crate::cpu::ahead::{Ahead, Cursor};
use crate::cpu::multiply::{Product, Walk};
use crate::cpu::simd::{each_line, padded, with_simd};
use crate::cpu::source::{Epilogue, Source};
use crate::cpu::team::{Limits, Shared, Team, block, carve, unravel};
use crate::geometry::product;
use crate::{Conv, Pass};
use filters::{Filters, PACKED, Unit};
use plan::Plan;

pub(super) fn scratch_floats(limits: Limits, conv: &Conv, pass: Pass) -> usize {
    Plan::new(limits, conv, pass).floats(limits)
}

/// Where the results go: position `p` of an axis is pixel `first + p * spacing`, or half of it with pooling.
struct Sink<'a> {
    values: Shared<'a, f32>,
    winners: Option<Shared<'a, u8>>,
    size: [usize; 2],
    first: [usize; 2],
    spacing: [usize; 2],
    epilogue: Epilogue<'a>,
}

impl Sink<'_> {
    /// For fetching where a tile goes, if its pixels are neighbours.
    fn cursor(&self, [images, rows, columns]: &Tile, all: usize, channels: Range<usize>) -> Cursor {
        let shift = usize::from(self.winners.is_some());
        let pixels =
            [images.clone(), rows.start >> shift..rows.end >> shift, columns.start >> shift..columns.end >> shift];
        if self.spacing == [1; 2] {
            cursor(self.values.all(), self.size, all, &pixels, channels)
        } else {
            Cursor::default()
        }
    }
}

pub fn forward(
    team: Team,
    conv: &Conv,
    x: Source,
    weight: &[f32],
    epilogue: Epilogue,
    (y, winners): (&mut [f32], &mut [u8]),
    scratch: &mut [f32],
) {
    let plan = Plan::new(team.limits, conv, Pass::Forward).shared_out(team.limits, conv.batch);
    let (tap_steps, channel_steps) = ([conv.window.size[1] as isize, 1], [conv.window.taps(), conv.patch_len()]);
    let filters = Filters { weight, start: 0, tap_steps, channel_steps };
    let (values, winners) = (Shared::new(y), conv.pool.then(|| Shared::new(winners)));
    let sink = Sink { values, winners, size: conv.stored_output(), first: [0; 2], spacing: [1; 2], epilogue };
    Correlation { team, conv, plan: &plan, patches: plan.patches, source: x, filters, sink }.run(scratch);
}

pub(super) fn input_gradient(team: Team, conv: &Conv, dy: Source, weight: &[f32], dx: &mut [f32], scratch: &mut [f32]) {
    let plan = Plan::new(team.limits, conv, Pass::InputGradient).shared_out(team.limits, conv.batch);
    let (window, values) = (&conv.window, Shared::new(dx));
    let phases = [0, 1].map(|axis| window.stride[axis].min(window.input[axis]));
    for first in (0..product(phases)).map(|phase| unravel(phase, phases)) {
        let mut patches = plan.patches;
        let channel_steps = [conv.patch_len(), window.taps()];
        let mut filters = Filters { weight, start: 0, tap_steps: [0; 2], channel_steps };
        for (index, axis) in patches.axes.iter_mut().enumerate() {
            let (stride, dilation) = (window.stride[index], window.dilation[index]);
            let reach = |tap: usize| (first[index] + window.padding[index]) as isize - (tap * dilation) as isize;
            let last = (0..window.size[index]).rfind(|&tap| reach(tap) % stride as isize == 0);
            let (period, tap_step) = (stride / gcd(stride, dilation), [window.size[1], 1][index]);
            axis.positions = (window.input[index] - first[index]).div_ceil(stride);
            axis.taps = last.map_or(0, |last| last / period + 1);
            axis.origin = last.map_or(0, reach) / stride as isize;
            filters.start += last.unwrap_or(0) * tap_step;
            filters.tap_steps[index] = -((period * tap_step) as isize);
        }
        let (size, spacing, epilogue) = (window.input, window.stride, Epilogue::default());
        let sink = Sink { values, winners: None, size, first, spacing, epilogue };
        Correlation { team, conv, plan: &plan, patches, source: dy, filters, sink }.run(scratch);
    }
}

struct Correlation<'a> {
    team: Team,
    conv: &'a Conv,
    plan: &'a Plan,
    patches: Patches,
    source: Source<'a>,
    filters: Filters<'a>,
    sink: Sink<'a>,
}

impl Correlation<'_> {
    fn run(&self, scratch: &mut [f32]) {
        let (Self { team, plan, patches, .. }, [inputs, outputs]) = (self, self.plan.channels);
        let (packed, scratch) = scratch.split_at_mut(plan.packed_floats());
        let (blocks, whole) = (outputs.div_ceil(plan.width), patches.whole(self.conv.batch));
        let [tiles, unit_floats] = [plan.tiling.count(whole), plan.unit_floats()];
        for units in
            (0..plan.units().div_ceil(plan.units_at_once)).map(|at| block(at, plan.units_at_once, plan.units()))
        {
            let unit = |index| Unit {
                group: (units.start + index) / blocks,
                filters: block((units.start + index) % blocks, plan.width, outputs),
            };
            let grid = [if plan.packs_apart { 0 } else { units.len() }, inputs.div_ceil(PACKED)];
            let shared = Shared::new(packed);
            team.split(product(grid), unit_floats / grid[1], &|tasks| {
                for [index, piece] in tasks.map(|task| unravel(task, grid)) {
                    let channels = block(piece, PACKED, inputs);
                    let before = plan.winograd.map_or(0, |_| channels.start - channels.start % Winograd::DEPTH);
                    // SAFETY: this task alone has these channels of this unit.
                    unsafe {
                        self.pack(
                            &unit(index),
                            channels,
                            shared.after(index * unit_floats + plan.filter_floats(before)),
                        )
                    };
                }
            });
            team.share(units.len() * tiles, scratch, plan.floats_each(plan.tiling.size), &|task, scratch| {
                let [tile, next] = [task, task + 1].map(|task| plan.tiling.tile(task % tiles, whole));
                let filters = packed.get(task / tiles * unit_floats..).unwrap_or_default();
                self.task(&unit(task / tiles), [&tile, &next], filters, scratch);
            });
        }
    }

    /// `next` is the tile that this thread will probably take next.
    fn task(&self, unit: &Unit, [tile, next]: [&Tile; 2], right: &[f32], scratch: &mut [f32]) {
        let (Self { team, plan, patches, .. }, [inputs, outputs]) = (self, self.plan.channels);
        let Unit { group, filters } = unit;
        let read = if patches.lanewise { filters.clone() } else { group * inputs..(group + 1) * inputs };
        let written = group * outputs + filters.start..group * outputs + filters.end;
        let [source, gate] = patches.cursors(&self.source, next, read.clone());
        let results = self.sink.cursor(tile, plan.groups * outputs, written.clone());
        let ahead = &mut Ahead::of(&[Cursor::default(), source, gate, results]);
        if let Some(winograd) = plan.winograd {
            let sums = self.multiply_planes(winograd, unit, tile, right, scratch, ahead);
            return self.finish(tile, winograd.rounded(size_of_tile(tile)), written, sums);
        }
        let [left, _, sums] = carve(scratch, plan.areas(plan.tiling.size));
        let (steps, walk) = patches.stage(team.simd, &self.source, tile, read, left);
        let product =
            Product { left, walk, right, width: padded(filters.len()), add: false, lanewise: patches.lanewise };
        product.run(team.simd, size_of_tile(tile), steps, sums, ahead);
        self.finish(tile, size_of_tile(tile), written, sums);
    }

    /// Returns the sums of a tile's whole squares.
    fn multiply_planes<'s>(
        &self,
        winograd: Winograd,
        unit: &Unit,
        tile: &Tile,
        packed: &[f32],
        scratch: &'s mut [f32],
        ahead: &mut Ahead,
    ) -> &'s [f32] {
        let Self { team: Team { simd, limits, .. }, plan, .. } = *self;
        let (own, scratch) = scratch.split_at_mut(plan.own_floats());
        let [pixels, planes, sums] = carve(scratch, plan.areas(plan.tiling.size));
        let grid = winograd.grid(size_of_tile(tile));
        let [squares, inputs, width] = [product(grid), plan.channels[0], padded(unit.filters.len())];
        let sums_pitch = Winograd::pitch(squares, width);
        for channels in (0..inputs.div_ceil(Winograd::DEPTH)).map(|index| block(index, Winograd::DEPTH, inputs)) {
            let [len, first] = [channels.len(), unit.group * inputs + channels.start];
            let [pitch, filters_pitch] = [Winograd::pitch(squares, len), Winograd::pitch(len, width)];
            let steps = winograd.stage(simd, &self.patches, &self.source, tile, first..first + len, pixels);
            let to = (&mut *planes, winograd.in_planes(grid, padded(len), pitch));
            winograd.transform(simd, Transform::FromPixels, (grid, padded(len)), (pixels, steps), to);
            let filters = if plan.packs_apart {
                for top in channels.clone().step_by(PACKED) {
                    // SAFETY: nothing else has `own`.
                    unsafe { self.pack(unit, top..channels.end.min(top + PACKED), Shared::new(own)) };
                }
                ahead.set(&[self.weight_cursor(unit, channels.end..inputs.min(channels.end + len))]);
                &*own
            } else {
                &packed[plan.filter_floats(channels.start)..]
            };
            for plane in 0..winograd.plane_count() {
                let (left, right) = (&planes[plane * pitch..], &filters[plane * filters_pitch..]);
                if plan.packed_floats() > limits.floats_each() / 2 {
                    ahead.set(&[Cursor::new(right, filters_pitch, [1, len * width], 0)]);
                }
                let add = channels.start > 0;
                let product = Product { left, walk: Walk::straight(len, 1), right, width, add, lanewise: false };
                product.run(simd, [1, 1, squares], [0, 0, padded(len)], &mut sums[plane * sums_pitch..], ahead);
            }
        }
        let [_, rows, columns] = winograd.rounded(size_of_tile(tile));
        let from = (&*sums, winograd.in_planes(grid, width, sums_pitch));
        let to = (&mut *pixels, winograd.in_pixels([rows * columns * width, columns * width, width]));
        winograd.transform(simd, Transform::ToResults, (grid, width), from, to);
        pixels
    }

    /// Writes some channels of a tile, from the sums of a tile of size `stored`.
    fn finish(&self, tile: &Tile, stored: [usize; 3], written: Range<usize>, sums: &[f32]) {
        let [first, len] = [written.start, written.len()];
        let ([images, rows, columns], width) = (size_of_tile(tile), padded(len));
        let (channels, shift) = (self.plan.groups * self.plan.channels[1], usize::from(self.sink.winners.is_some()));
        with_simd!(self.team.simd, |simd| for index in (0..images * rows).step_by(1 << shift) {
            let Sink { values, winners, size, first: corner, spacing, epilogue } = self.sink;
            let (image, [y, x]) = (tile[0].start + index / rows, [tile[1].start + index % rows, tile[2].start]);
            let row = (image * size[0] + corner[0] + (y >> shift) * spacing[0]) * size[1];
            let start = (row + corner[1] + (x >> shift) * spacing[1]) * channels + first;
            let step = spacing[1] * channels;
            let (upper, lower) =
                sums[(index / rows * stored[1] + index % rows) * stored[2] * width..].split_at(stored[2] * width);
            let upper = &upper[..columns * width];
            // SAFETY: this task alone has these channels of this tile.
            unsafe {
                match winners {
                    Some(winners) => each_line!(len, |span| {
                        let (start, len) = (start + span.start, span.len);
                        let output = |x| (values.part(start + x * step, len), winners.part(start + x * step, len));
                        epilogue.pool(simd, ([upper, lower], width), (first, span), output);
                    }),
                    None => {
                        for (x, sums) in upper.chunks_exact(width).enumerate() {
                            epilogue.after(first).finish(simd, sums, false, values.part(start + x * step, len));
                        }
                    }
                }
            }
        });
    }
}
