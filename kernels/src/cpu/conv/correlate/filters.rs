//! Packs filters as the right factors of products.

use std::ops::Range;

use super::Correlation;
use crate::cpu::ahead::Cursor;
use crate::cpu::conv::winograd::{Transform, Winograd};
use crate::cpu::matmul::transpose;
use crate::cpu::simd::{LINE, padded, prefetch, with_simd};
use crate::cpu::team::Shared;

/// The channels that are packed in one go. It divides [`Winograd::DEPTH`].
pub(super) const PACKED: usize = 16;

/// Where a correlation's filters lie in the weight.
#[derive(Clone, Copy)]
pub(super) struct Filters<'a> {
    pub weight: &'a [f32],
    /// The first tap.
    pub start: usize,
    /// The steps between tap rows and tap columns.
    pub tap_steps: [isize; 2],
    /// The steps between the channels that are read, and between those that are written.
    pub channel_steps: [usize; 2],
}

/// A block of one group's filters.
pub(super) struct Unit {
    pub group: usize,
    pub filters: Range<usize>,
}

impl Correlation<'_> {
    /// Where a unit's weights for a channel start.
    fn first_weight(&self, unit: &Unit, channel: usize) -> usize {
        let Filters { weight, channel_steps, .. } = self.filters;
        unit.group * (weight.len() / self.plan.groups)
            + channel * channel_steps[0]
            + unit.filters.start * channel_steps[1]
    }

    /// For fetching a unit's weights for some channels.
    pub(super) fn weight_cursor(&self, unit: &Unit, channels: Range<usize>) -> Cursor {
        let Filters { weight, channel_steps: [read, written], .. } = self.filters;
        let mut sides = [(channels.len(), read), (unit.filters.len(), written)];
        sides.sort_by_key(|&(_, step)| step);
        let [(len, inner), (runs, step)] = sides;
        Cursor::new(weight, self.first_weight(unit, channels.start), [runs, len * inner], step)
    }

    /// Packs up to [`PACKED`] of the channels that a unit reads. For Winograd's method, `packed` starts at their block.
    ///
    /// # Safety
    /// Nothing else uses these channels of `packed` meanwhile.
    pub(super) unsafe fn pack(&self, unit: &Unit, channels: Range<usize>, packed: Shared<f32>) {
        let Filters { weight, channel_steps: [read, written], .. } = self.filters;
        let [inputs, panel, width] = [self.plan.channels[0], self.team.simd.registers[1], padded(unit.filters.len())];
        let mut taps = [[[0.0; LINE]; 9]; PACKED];
        for column in (0..width).step_by(LINE) {
            let [left, count] = [column / panel * panel, LINE.min(unit.filters.len() - column)];
            let step = panel.min(width - left);
            let first = self.first_weight(unit, 0) + column * written;
            // The weights of the next go, which are in many places too.
            let fetch = |channel: usize| {
                let later = weight.as_ptr().wrapping_add(first + (channel + PACKED) * read);
                (0..LINE).for_each(|lane| prefetch(later.wrapping_add(lane * written)));
            };
            let Some(winograd) = self.plan.winograd else {
                // A phase of the input gradient may have no taps.
                for channel in channels.clone().filter(|_| self.patches.taps() > 0) {
                    fetch(channel);
                    let lines = packed.after(left * self.patches.taps() * inputs + channel * step + column - left);
                    // SAFETY: passed on from the caller.
                    unsafe { self.gather(&weight[first + channel * read..], count, lines, inputs * step) };
                }
                continue;
            };
            if count < LINE {
                taps.fill([[0.0; LINE]; 9]);
            }
            // The input gradient flips the filter. Otherwise the channels' taps follow each other.
            let is_flipped = self.filters.tap_steps[1] < 0;
            let together = if is_flipped { 1 } else { channels.len() };
            for (channel, taps) in channels.clone().step_by(together).zip(taps.chunks_mut(together)) {
                (channel..channel + together).for_each(fetch);
                let (from, to) = (&weight[first + channel * read..], taps.as_flattened_mut().as_flattened_mut());
                with_simd!(self.team.simd, |simd| transpose(simd, from, written, 0..count, 0..9 * together, to));
                if is_flipped {
                    taps[0].reverse();
                }
            }
            let row = channels.start % Winograd::DEPTH;
            let depth = Winograd::DEPTH.min(inputs - (channels.start - row));
            let grid = [1, 1, channels.len()];
            let from = (taps.as_flattened().as_flattened(), [0, 0, 9 * LINE, 3 * LINE, LINE]);
            let steps = winograd.in_planes(grid, step, Winograd::pitch(depth, width));
            let to = (packed.after(left * depth + row * step + column - left), steps);
            // SAFETY: passed on from the caller.
            unsafe { winograd.transform_shared(self.team.simd, Transform::FromTaps, (grid, LINE), from, to) };
        }
    }

    /// Writes a line for each tap, `step` apart, with the weights of `count` filters for one channel.
    ///
    /// # Safety
    /// Nothing else uses those lines meanwhile.
    unsafe fn gather(&self, weights: &[f32], count: usize, lines: Shared<f32>, step: usize) {
        let Filters { start, tap_steps, channel_steps: [_, written], .. } = self.filters;
        let [down, across] = self.patches.axes;
        for (row, tap) in (0..down.taps).flat_map(|row| (0..across.taps).map(move |tap| (row, tap))) {
            let at = start.wrapping_add_signed(row as isize * tap_steps[0] + tap as isize * tap_steps[1]);
            let from = &weights[at..][..(count - 1) * written + 1];
            // SAFETY: passed on from the caller.
            let line = unsafe { lines.part((row * across.taps + tap) * step, LINE) };
            for (lane, to) in line[..LINE].iter_mut().enumerate() {
                *to = from.get(lane * written).copied().unwrap_or(0.0);
            }
        }
    }
}
