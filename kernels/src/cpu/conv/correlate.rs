//! The forward pass and the dense input gradient, which are both patches times packed filters.
//!
//! The input gradient is the output's gradient under the flipped filter. With a stride, only some taps reach a given
//! pixel, so each *phase* of the pixels (their place modulo the stride) is a correlation of its own. Every pixel is
//! then written once, by one task.

use super::patches::{Axis, Patches, Tile, Tiling, size_of_tile};
use super::{Groups, gcd};
use crate::cpu::multiply::{Product, ROWS};
use crate::cpu::simd::{LINE, each_line, padded, with_simd};
use crate::cpu::source::{Epilogue, Source};
use crate::cpu::team::{Limits, Shared, Team, block, unravel};
use crate::geometry::product;
use crate::{Conv, Pass};

/// How a pass is cut up. A *unit* is a block of one group's filters; as many are packed at once as there is room for.
struct Plan {
    /// For the input gradient, those of a phase that is as large as any.
    patches: Patches,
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
        let room = limits.floats / 2 / product([patches.taps(), channels[0]]);
        let width = padded(channels[1]).min((room / LINE * LINE).clamp(LINE, if lanewise { LINE } else { 8 * LINE }));
        let units_at_once = (room / width).clamp(1, product([groups, channels[1].div_ceil(width)]));
        let unit = if conv.pool && pass == Pass::Forward { 2 } else { 1 };
        let tiling = Tiling::of(patches.whole(ROWS), unit).shrink(|size| {
            product(size) <= ROWS
                && patches.floats(size, channels[0]).saturating_add(product(size) * width) <= limits.floats_each()
        });
        Self { patches, groups, channels, width, units_at_once, tiling }
    }

    fn packed_floats(&self) -> usize {
        product([self.units_at_once, self.patches.taps(), self.channels[0], self.width])
    }

    fn staged_floats(&self) -> usize {
        self.patches.floats(self.tiling.size, self.channels[0])
    }

    fn floats_each(&self) -> usize {
        self.staged_floats().saturating_add(product(self.tiling.size) * self.width)
    }
}

pub(super) fn scratch_floats(limits: Limits, conv: &Conv, pass: Pass) -> usize {
    let plan = Plan::new(limits, conv, pass);
    product([limits.threads, plan.floats_each()]).saturating_add(plan.packed_floats())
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

pub fn forward(
    team: Team,
    conv: &Conv,
    x: Source,
    weight: &[f32],
    epilogue: Epilogue,
    (y, winners): (&mut [f32], &mut [u8]),
    scratch: &mut [f32],
) {
    let plan = Plan::new(team.limits, conv, Pass::Forward);
    let (tap_steps, channel_steps) = ([conv.window.size[1] as isize, 1], [conv.window.taps(), conv.patch_len()]);
    let filters = Filters { weight, start: 0, tap_steps, channel_steps };
    let (values, winners) = (Shared::new(y), conv.pool.then(|| Shared::new(winners)));
    let sink = Sink { values, winners, size: conv.stored_output(), first: [0; 2], spacing: [1; 2], epilogue };
    Correlation { team, conv, plan: &plan, patches: plan.patches, source: x, filters, sink }.run(scratch);
}

pub(super) fn input_gradient(team: Team, conv: &Conv, dy: Source, weight: &[f32], dx: &mut [f32], scratch: &mut [f32]) {
    let (plan, window, values) = (Plan::new(team.limits, conv, Pass::InputGradient), &conv.window, Shared::new(dx));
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
        let (all_units, unit_floats) = (plan.groups * blocks, patches.taps() * inputs * plan.width);
        for units in (0..all_units.div_ceil(plan.units_at_once)).map(|at| block(at, plan.units_at_once, all_units)) {
            let unit =
                |index| ((units.start + index) / blocks, block((units.start + index) % blocks, plan.width, outputs));
            let (shared, strips) = (Shared::new(packed), plan.width / LINE);
            team.split(units.len() * strips, unit_floats / strips, &|tasks| {
                for task in tasks {
                    let (group, filters) = unit(task / strips);
                    self.pack(group, filters, task % strips * LINE, shared, task / strips * unit_floats);
                }
            });
            let tiling = plan.tiling.at_least(team.limits.tasks().div_ceil(units.len()), whole);
            let tiles = tiling.count(whole);
            team.share(units.len() * tiles, scratch, plan.floats_each(), &|task, scratch| {
                let ((group, filters), tile) = (unit(task / tiles), tiling.tile(task % tiles, whole));
                let (left, sums) = scratch.split_at_mut(plan.staged_floats());
                let read = if patches.lanewise { filters.clone() } else { group * inputs..(group + 1) * inputs };
                let (steps, walk) = patches.stage(team.simd, &self.source, &tile, read, left);
                let (right, width) = (&packed[task / tiles * unit_floats..], padded(filters.len()));
                let product = Product { left, walk, right, width, add: false, lanewise: patches.lanewise };
                product.run(team.simd, size_of_tile(&tile), steps, sums);
                self.finish(&tile, group * outputs + filters.start, filters.len(), sums);
            });
        }
    }

    /// Packs the line of a unit's filters from `column` on into its panel. The unit starts at `start` in `packed`.
    fn pack(&self, group: usize, filters: std::ops::Range<usize>, column: usize, packed: Shared<f32>, start: usize) {
        if column >= filters.len() {
            return;
        }
        let (Filters { weight, tap_steps, channel_steps, .. }, [down, across]) = (self.filters, self.patches.axes);
        let ([inputs, _], panel) = (self.plan.channels, self.team.simd.registers[1]);
        let (left, count) = (column / panel * panel, LINE.min(filters.len() - column));
        let step = panel.min(padded(filters.len()) - left);
        let start = start + left * self.patches.taps() * inputs + column - left;
        let first = group * (weight.len() / self.plan.groups) + (filters.start + column) * channel_steps[1];
        for channel in 0..inputs {
            for (row, tap) in (0..down.taps).flat_map(|row| (0..across.taps).map(move |tap| (row, tap))) {
                let offset = row as isize * tap_steps[0] + tap as isize * tap_steps[1];
                let from =
                    &weight[(first + self.filters.start + channel * channel_steps[0]).wrapping_add_signed(offset)..];
                // SAFETY: this task alone has these columns of this unit.
                let line = unsafe { packed.part(start + ((row * across.taps + tap) * inputs + channel) * step, LINE) };
                for (lane, value) in line.iter_mut().enumerate() {
                    *value = if lane < count { from[lane * channel_steps[1]] } else { 0.0 };
                }
            }
        }
    }

    /// Writes `len` channels of a tile, from channel `first` on.
    fn finish(&self, tile: &Tile, first: usize, len: usize, sums: &[f32]) {
        let ([images, rows, columns], width) = (size_of_tile(tile), padded(len));
        let (channels, shift) = (self.plan.groups * self.plan.channels[1], usize::from(self.sink.winners.is_some()));
        with_simd!(self.team.simd, |simd| for index in (0..images * rows).step_by(1 << shift) {
            let Sink { values, winners, size, first: corner, spacing, epilogue } = self.sink;
            let (image, [y, x]) = (tile[0].start + index / rows, [tile[1].start + index % rows, tile[2].start]);
            let row = (image * size[0] + corner[0] + (y >> shift) * spacing[0]) * size[1];
            let start = (row + corner[1] + (x >> shift) * spacing[1]) * channels + first;
            let step = spacing[1] * channels;
            let (upper, lower) = sums[index * columns * width..].split_at(columns * width);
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
                            epilogue.finish(simd, sums, first, values.part(start + x * step, len));
                        }
                    }
                }
            }
        });
    }
}
