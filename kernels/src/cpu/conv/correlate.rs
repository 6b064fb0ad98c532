//! The forward pass and the dense input gradient, which are both patches times packed filters.
//!
//! The input gradient is the output's gradient under the flipped filter. With a stride, only some taps reach a given
//! pixel, so each *phase* of the pixels (their place modulo the stride) is a correlation of its own. Every pixel is
//! then written once, by one task.

use std::ops::Range;

use super::patches::{Axis, Patches, Tile, Tiling, cursor, size_of_tile};
use super::winograd::{Transform, Winograd};
use super::{Groups, ROWS, gcd};
use crate::cpu::ahead::{Ahead, Cursor};
use crate::cpu::matmul::transpose;
use crate::cpu::multiply::{Product, Walk};
use crate::cpu::simd::{LINE, each_line, padded, prefetch, with_simd};
use crate::cpu::source::{Epilogue, Source};
use crate::cpu::team::{Limits, Shared, Team, block, carve, unravel};
use crate::geometry::product;
use crate::{Conv, Pass};

/// The channels that one task packs of a unit. It divides [`Winograd::DEPTH`].
const PACKED: usize = 16;

/// How a pass is cut up. A *unit* is a block of one group's filters; as many are packed at once as there is room for.
struct Plan {
    /// For the input gradient, those of a phase that is as large as any.
    patches: Patches,
    winograd: Option<Winograd>,
    groups: usize,
    /// The channels that one group reads and writes.
    channels: [usize; 2],
    /// The filters in a unit, in whole lines.
    width: usize,
    units_at_once: usize,
    tiling: Tiling,
}

impl Plan {
    fn new(limits: Limits, conv: &Conv, pass: Pass) -> Self {
        let direct = Self::by(None, limits, conv, pass);
        let attempt = |winograd: Winograd| {
            let plan = Self::by(Some(winograd), limits, conv, pass);
            let is_worthwhile = winograd.is_worthwhile(plan.tiling.size, plan.width, plan.channels[1]);
            (is_worthwhile && plan.floats(limits) <= winograd.room).then_some(plan)
        };
        Winograd::choices(limits, conv, pass, direct.floats(limits)).find_map(attempt).unwrap_or(direct)
    }

    fn by(winograd: Option<Winograd>, limits: Limits, conv: &Conv, pass: Pass) -> Self {
        let (mut axes, Groups { count: groups, mut channels, lanewise }) = (Axis::of(conv), Groups::of(limits, conv));
        if pass == Pass::InputGradient {
            channels.rotate_left(usize::from(!lanewise));
            axes = [0, 1].map(|axis| {
                let (Axis { taps, stride, dilation, .. }, pixels) = (axes[axis], conv.window.input[axis]);
                let (period, dilation) = (stride / gcd(stride, dilation), dilation / gcd(stride, dilation));
                Axis { positions: pixels.div_ceil(stride), taps: taps.div_ceil(period), origin: 0, stride: 1, dilation }
            });
        }
        let patches = Patches::new(axes, limits.fast, lanewise);
        let unit = winograd.map_or(1 + usize::from(conv.pool && pass == Pass::Forward), |winograd| winograd.side);
        let tiling = Tiling::of(patches.whole(ROWS), unit);
        let mut plan = Self { patches, winograd, groups, channels, width: LINE, units_at_once: 1, tiling };
        let room = winograd.map_or(limits.floats, |winograd| winograd.room) / 2;
        let most = (room / plan.unit_floats()).clamp(1, if lanewise { 1 } else { 8 });
        let strips = channels[1].div_ceil(LINE);
        plan.width = LINE * if winograd.is_some() { strips.div_ceil(strips.div_ceil(most)) } else { strips.min(most) };
        plan.units_at_once = (room / plan.unit_floats()).clamp(1, plan.units());
        plan.tiling = tiling.shrink(|size| {
            let floats = plan.floats_each(size);
            match winograd {
                Some(winograd) => winograd.suits(limits, size, floats, plan.packed_floats()),
                None => product(size) <= ROWS && floats <= limits.floats_each(),
            }
        });
        plan
    }

    /// The same scratch, cut into enough tasks for this batch. Winograd's tiles have few squares to spare, so its units
    /// get narrower first.
    fn shared_out(mut self, limits: Limits, batch: usize) -> Self {
        let whole = self.patches.whole(batch);
        let Some(winograd) = self.winograd else {
            return Self { tiling: self.tiling.at_least(limits.tasks().div_ceil(self.units_at_once), whole), ..self };
        };
        let room = self.packed_floats();
        while self.units_at_once * self.tiling.count(whole) < limits.tasks() / 2 && self.width > 3 * LINE {
            self.width = padded(self.width / 2);
            self.units_at_once = (room / self.unit_floats()).min(self.units());
        }
        let tiling = self.tiling.shrink(|size| {
            winograd.squares(size) < 12 || self.units_at_once * Tiling::of(size, 1).count(whole) >= limits.threads
        });
        Self { tiling, ..self }
    }

    fn units(&self) -> usize {
        product([self.groups, self.channels[1].div_ceil(self.width)])
    }

    fn unit_floats(&self) -> usize {
        match self.winograd {
            // With a row to spare for the pitch, so that narrower units fit in the same room.
            Some(winograd) => product([winograd.plane_count(), self.channels[0].saturating_add(1), self.width]),
            None => product([self.patches.taps(), self.channels[0], self.width]),
        }
    }

    fn packed_floats(&self) -> usize {
        product([self.units_at_once, self.unit_floats()])
    }

    /// For a tile of this size: its pixels, their planes, and its sums or their planes.
    fn areas(&self, size: [usize; 3]) -> [usize; 3] {
        let Some(winograd) = self.winograd else {
            return [self.patches.floats(size, self.channels[0]), 0, product([product(size), self.width])];
        };
        let depth = padded(self.channels[0].min(Winograd::DEPTH));
        let [squares, positions] = [winograd.squares(size), product(winograd.rounded(size))];
        // The sums take the pixels' place in the end.
        let pixels = self.patches.floats(winograd.rounded(size), depth).max(product([positions, self.width]));
        [pixels, winograd.floats(squares, depth), winograd.floats(squares, self.width)]
    }

    fn floats_each(&self, size: [usize; 3]) -> usize {
        self.areas(size).into_iter().fold(0, usize::saturating_add)
    }

    fn floats(&self, limits: Limits) -> usize {
        product([limits.threads, self.floats_each(self.tiling.size)]).saturating_add(self.packed_floats())
    }
}

pub(super) fn scratch_floats(limits: Limits, conv: &Conv, pass: Pass) -> usize {
    Plan::new(limits, conv, pass).floats(limits)
}

/// Where a correlation's filters lie in the weight.
#[derive(Clone, Copy)]
struct Filters<'a> {
    weight: &'a [f32],
    /// The first tap.
    start: usize,
    /// The steps between tap rows and tap columns.
    tap_steps: [isize; 2],
    /// The steps between the channels that are read, and between those that are written.
    channel_steps: [usize; 2],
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
        let (all_units, unit_floats) = (plan.units(), plan.unit_floats());
        for units in (0..all_units.div_ceil(plan.units_at_once)).map(|at| block(at, plan.units_at_once, all_units)) {
            let unit =
                |index| ((units.start + index) / blocks, block((units.start + index) % blocks, plan.width, outputs));
            // Each task packs a few of the channels that a unit reads.
            let (shared, pieces) = (Shared::new(packed), inputs.div_ceil(PACKED));
            team.split(units.len() * pieces, unit_floats / pieces, &|tasks| {
                for [index, piece] in tasks.map(|task| unravel(task, [units.len(), pieces])) {
                    let (group, filters) = unit(index);
                    self.pack(group, filters, block(piece, PACKED, inputs), shared, index * unit_floats);
                }
            });
            let tiling = plan.tiling;
            let tiles = tiling.count(whole);
            team.share(units.len() * tiles, scratch, plan.floats_each(plan.tiling.size), &|task, scratch| {
                let ((group, filters), tile) = (unit(task / tiles), tiling.tile(task % tiles, whole));
                let [left, planes, sums] = carve(scratch, plan.areas(plan.tiling.size));
                let read = if patches.lanewise { filters.clone() } else { group * inputs..(group + 1) * inputs };
                let (right, width) = (&packed[task / tiles * unit_floats..], padded(filters.len()));
                let written = group * outputs + filters.start..group * outputs + filters.end;
                let next = tiling.tile((task + 1) % tiles, whole);
                let [source, gate] = patches.cursors(&self.source, &next, read.clone());
                let mut ahead = Ahead::of(&[
                    Cursor::default(),
                    source,
                    gate,
                    self.sink.cursor(&tile, plan.groups * outputs, written.clone()),
                ]);
                if let Some(winograd) = plan.winograd {
                    self.multiply_planes(winograd, &tile, read, (right, width), [left, planes, sums], &mut ahead);
                    return self.finish(&tile, winograd.rounded(size_of_tile(&tile)), written, left);
                }
                let (steps, walk) = patches.stage(team.simd, &self.source, &tile, read, left);
                let product = Product { left, walk, right, width, add: false, lanewise: patches.lanewise };
                product.run(team.simd, size_of_tile(&tile), steps, sums, &mut ahead);
                self.finish(&tile, size_of_tile(&tile), written, sums);
            });
        }
    }

    /// Leaves the sums of a tile's whole squares in `pixels`.
    fn multiply_planes(
        &self,
        winograd: Winograd,
        tile: &Tile,
        channels: Range<usize>,
        (filters, width): (&[f32], usize),
        [pixels, planes, sums]: [&mut [f32]; 3],
        ahead: &mut Ahead,
    ) {
        let simd = self.team.simd;
        let grid = winograd.grid(size_of_tile(tile));
        let squares = product(grid);
        let [filters_pitch, sums_pitch] =
            [Winograd::pitch(channels.len(), self.plan.width), Winograd::pitch(squares, width)];
        for first in (0..channels.len()).step_by(Winograd::DEPTH) {
            let len = Winograd::DEPTH.min(channels.len() - first);
            let read = channels.start + first..channels.start + first + len;
            let steps = winograd.stage(simd, &self.patches, &self.source, tile, read, pixels);
            let pitch = Winograd::pitch(squares, len);
            let to = (&mut *planes, winograd.in_planes(grid, padded(len), pitch));
            winograd.transform(simd, Transform::FromPixels, (grid, padded(len)), (pixels, steps), to);
            for plane in 0..winograd.plane_count() {
                let start = plane * filters_pitch + first * width;
                if winograd.floats(channels.len(), width) > self.team.limits.floats_each() / 2 {
                    ahead.set(&[Cursor::new(filters, start + filters_pitch, [1, len * width], 0)]);
                }
                let (left, right) = (&planes[plane * pitch..], &filters[start..]);
                let product =
                    Product { left, walk: Walk::straight(len, 1), right, width, add: first > 0, lanewise: false };
                product.run(simd, [1, 1, squares], [0, 0, padded(len)], &mut sums[plane * sums_pitch..], ahead);
            }
        }
        let [_, rows, columns] = winograd.rounded(size_of_tile(tile));
        let to = (pixels, winograd.in_pixels([rows * columns * width, columns * width, width]));
        winograd.transform(
            simd,
            Transform::ToResults,
            (grid, width),
            (sums, winograd.in_planes(grid, width, sums_pitch)),
            to,
        );
    }

    /// Packs some of the channels that a unit's filters read. The unit starts at `start` in `packed`.
    fn pack(&self, group: usize, filters: Range<usize>, channels: Range<usize>, packed: Shared<f32>, start: usize) {
        let Filters { weight, tap_steps, channel_steps, .. } = self.filters;
        let [down, across] = self.patches.axes;
        let [inputs, panel, width] = [self.plan.channels[0], self.team.simd.registers[1], padded(filters.len())];
        for column in (0..width).step_by(LINE) {
            let [left, count] = [column / panel * panel, LINE.min(filters.len() - column)];
            let step = panel.min(width - left);
            let first = group * (weight.len() / self.plan.groups) + (filters.start + column) * channel_steps[1];
            // Those of the next task, which are in many places too.
            let fetch = |channel: usize| {
                let later = weight.as_ptr().wrapping_add(first + (channel + PACKED) * channel_steps[0]);
                (0..LINE).for_each(|lane| prefetch(later.wrapping_add(lane * channel_steps[1])));
            };
            let Some(winograd) = self.plan.winograd else {
                let start = start + left * self.patches.taps() * inputs + column - left;
                for channel in channels.clone() {
                    fetch(channel);
                    for (row, tap) in (0..down.taps).flat_map(|row| (0..across.taps).map(move |tap| (row, tap))) {
                        let offset = row as isize * tap_steps[0] + tap as isize * tap_steps[1];
                        let at = (first + self.filters.start + channel * channel_steps[0]).wrapping_add_signed(offset);
                        // SAFETY: this task alone has these channels of this unit.
                        let line =
                            unsafe { packed.part(start + ((row * across.taps + tap) * inputs + channel) * step, LINE) };
                        let from = &weight[at..][..(count - 1) * channel_steps[1] + 1];
                        for (lane, to) in line[..LINE].iter_mut().enumerate() {
                            *to = from.get(lane * channel_steps[1]).copied().unwrap_or(0.0);
                        }
                    }
                }
                continue;
            };
            let mut taps = [[[0.0; LINE]; 9]; PACKED];
            with_simd!(self.team.simd, |simd| for (channel, taps) in channels.clone().zip(&mut taps) {
                fetch(channel);
                let from = &weight[first + channel * channel_steps[0]..];
                transpose(simd, from, channel_steps[1], 0..count, 0..9, taps.as_flattened_mut());
                if self.filters.start > 0 {
                    taps.reverse();
                }
            });
            // Each block of channels is a right factor of its own.
            let top = channels.start - channels.start % Winograd::DEPTH;
            let within = left * Winograd::DEPTH.min(inputs - top) + (channels.start - top) * step + column - left;
            let grid = [1, 1, channels.len()];
            let from = (taps.as_flattened().as_flattened(), [0, 0, 9 * LINE, 3 * LINE, LINE]);
            let steps = winograd.in_planes(grid, step, Winograd::pitch(inputs, self.plan.width));
            // SAFETY: this task alone has these channels of this unit.
            unsafe {
                winograd.transform_shared(
                    self.team.simd,
                    Transform::FromTaps,
                    (grid, LINE),
                    from,
                    (packed.after(start + top * width + within), steps),
                )
            };
        }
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
