//! How products read their operands and write their results: padding and masks on the way in, bias and ReLU on the
//! way out.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*, u32x16};

use super::reduce;
use super::simd::{Variant, each_line, gated, line_of, load, store, with_simd};
use super::team::{Limits, Shared, Team};
use crate::Conv;

/// What turns the gradient of a fused layer's output into that of its product.
#[derive(Clone, Copy)]
pub(super) enum Mask<'a> {
    None,
    /// The layer's output.
    Relu(&'a [f32]),
    /// Each window's winner.
    Pool(&'a [u8]),
}

/// Channels-last images with zeros all around them. A matrix is one row of pixels.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub values: &'a [f32],
    /// The size as stored. Under [`Mask::Pool`] the images read as twice as high and wide.
    pub size: [usize; 2],
    pub channels: usize,
    pub mask: Mask<'a>,
}

impl<'a> Source<'a> {
    pub fn matrix(values: &'a [f32], columns: usize, mask: Mask<'a>) -> Self {
        Self { values, size: [1, values.len() / columns], channels: columns, mask }
    }

    /// Copies some rows and columns of a matrix to rows of `to` that are `step` apart.
    pub fn copy_block(&self, simd: Variant, rows: Range<usize>, columns: Range<usize>, to: &mut [f32], step: usize) {
        with_simd!(simd, |simd| self.copy(simd, 0, [0, rows.start as isize], rows.len(), columns, to, step));
    }

    /// Copies some channels of `count` pixels, from `[y, x]` rightwards, to places in `to` that are `step` apart.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "the two ends of a strided copy")]
    pub fn copy<S: Simd>(
        &self,
        simd: S,
        image: usize,
        [y, x]: [isize; 2],
        count: usize,
        channels: Range<usize>,
        to: &mut [f32],
        step: usize,
    ) {
        let (shift, len) = (usize::from(matches!(self.mask, Mask::Pool(_))), channels.len());
        let [height, width] = [self.size[0] << shift, self.size[1] << shift];
        let clip = |edge: isize| (edge - x).clamp(0, count as isize) as usize;
        let inside = if (y as usize) < height { clip(0)..clip(width as isize) } else { 0..0 };
        for pixel in (0..inside.start).chain(inside.end..count) {
            let to = &mut to[pixel * step..][..len];
            each_line!(len, |span| to[span].fill(0.0));
        }
        if inside.is_empty() {
            return;
        }
        let (y, x) = (y as usize, (x + inside.start as isize) as usize);
        let row = (image * self.size[0] + (y >> shift)) * self.size[1];
        if matches!(self.mask, Mask::None) && len == step && len == self.channels {
            let (from, to) = (&self.values[(row + x) * len..], &mut to[inside.start * len..inside.end * len]);
            return to.copy_from_slice(&from[..to.len()]);
        }
        for (pixel, x) in inside.zip(x..) {
            let at = (row + (x >> shift)) * self.channels + channels.start;
            let (from, to) = (&self.values[at..][..len], &mut to[pixel * step..][..len]);
            match self.mask {
                Mask::None => each_line!(len, |span| to[span.clone()].copy_from_slice(&from[span])),
                Mask::Relu(output) => each_line!(len, |span| {
                    let gate = load(simd, &output[at..][..len][span.clone()]);
                    store(gated(simd, load(simd, &from[span.clone()]), gate), &mut to[span]);
                }),
                Mask::Pool(winners) => each_line!(len, |span| {
                    let winners = line_of(&winners[at..][..len][span.clone()]).map(u32::from);
                    let won = u32x16::load_array(simd, winners).simd_eq((y % 2 * 2 + x % 2) as u32);
                    store(won.select(load(simd, &from[span.clone()]), f32x16::splat(simd, 0.0)), &mut to[span]);
                }),
            }
        }
    }

    /// Each channel's sum: the gradient of a bias. Nothing is done if `sums` is empty.
    pub fn sum_channels(&self, team: Team, sums: &mut [f32], scratch: &mut [f32]) {
        if sums.is_empty() {
            return;
        }
        let (shape, sums) = ([1, self.values.len() / self.channels, self.channels], Shared::new(sums));
        let add = |totals: &mut [f64], at: usize, _| {
            let terms = totals.iter_mut().zip(&self.values[at..]);
            let add =
                |total: &mut f64, value: f32, blocked: bool| *total += f64::from(if blocked { 0.0 } else { value });
            match self.mask {
                Mask::None => terms.for_each(|(total, &value)| add(total, value, false)),
                Mask::Relu(y) => terms.zip(&y[at..]).for_each(|((total, &value), &y)| add(total, value, y <= 0.0)),
                Mask::Pool(winners) => terms
                    .zip(&winners[at..])
                    .for_each(|((total, &value), &winner)| add(total, value, winner == Conv::BLOCKED)),
            }
        };
        // SAFETY: each channel is finished once.
        let finish = |channel, total: f64| unsafe { sums.part(channel, 1)[0] = total as f32 };
        reduce::fold(team, shape, scratch, 0.0, add, |a, b| a + b, &finish);
    }

    /// The scratch that [`Source::sum_channels`] needs, in floats.
    pub fn sum_floats(limits: Limits, channels: usize) -> usize {
        reduce::fold_floats::<f64>(limits, 1, channels)
    }
}

/// What follows a product.
#[derive(Clone, Copy, Default)]
pub(super) struct Epilogue<'a> {
    /// Empty if there is none.
    pub bias: &'a [f32],
    pub relu: bool,
}

impl Epilogue<'_> {
    #[inline(always)]
    fn bias<S: Simd>(self, simd: S, first: usize, span: Range<usize>) -> f32x16<S> {
        if self.bias.is_empty() { f32x16::splat(simd, 0.0) } else { load(simd, &self.bias[first..][span]) }
    }

    /// Finishes the channels of one pixel from `first` on.
    #[inline(always)]
    pub fn finish<S: Simd>(self, simd: S, sums: &[f32], first: usize, y: &mut [f32]) {
        each_line!(y.len(), |span| {
            let value = load(simd, &sums[span.clone()]) + self.bias(simd, first, span.clone());
            store(if self.relu { gated(simd, value, value) } else { value }, &mut y[span]);
        });
    }

    /// Finishes and pools the four pixels of a window.
    #[inline(always)]
    pub fn pool<S: Simd>(self, simd: S, sums: [&[f32]; 4], first: usize, y: &mut [f32], winners: &mut [u8]) {
        each_line!(y.len(), |span| {
            let bias = self.bias(simd, first, span.clone());
            let (mut best, mut winner) = (load(simd, &sums[0][span.clone()]) + bias, u32x16::splat(simd, 0));
            for (place, sums) in sums.iter().enumerate().skip(1) {
                let value = load(simd, &sums[span.clone()]) + bias;
                let stays = value.simd_le(best) | best.is_nan();
                (best, winner) = (stays.select(best, value), stays.select(winner, u32x16::splat(simd, place as u32)));
            }
            if self.relu {
                winner = best.simd_le(0.0).select(u32x16::splat(simd, Conv::BLOCKED.into()), winner);
                best = gated(simd, best, best);
            }
            store(best, &mut y[span.clone()]);
            winners[span.clone()].copy_from_slice(&winner.to_array().map(|place| place as u8)[..span.len()]);
        });
    }
}
