//! How products read their operands and write their results: padding and masks on the way in, bias and ReLU on the
//! way out.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*, u32x16};

use super::reduce;
use super::simd::{LINE, Span, Variant, each_line, gated, prefetch, with_simd};
use super::tail::Tail;
use super::team::{Limits, Shared, Team};
use crate::Conv;

/// What turns stored values into a product's operand: the gradient of a fused layer's output, or an input.
#[derive(Clone, Copy)]
pub(super) enum Mask<'a> {
    None,
    /// The layer's output.
    Relu(&'a [f32]),
    /// Each window's winner.
    Pool(&'a [u8]),
    /// The end of the layer before, which has no addend.
    Tail(&'a Tail<'a>),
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
        let zero = f32x16::splat(simd, 0.0);
        for pixel in (0..inside.start).chain(inside.end..count) {
            each_line!(len, |span| span.after(pixel * step).store(zero, to));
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
        let (Self { values, channels: all, mask, .. }, to) = (*self, &mut to[inside.start * step..]);
        let (first, count) = (row * all + channels.start, inside.len());
        match mask {
            Mask::None if len == LINE => {
                for pixel in 0..count {
                    to[pixel * step..][..LINE].copy_from_slice(&values[first + (x + pixel) * all..][..LINE]);
                }
            }
            Mask::None => {
                for pixel in 0..count {
                    let (from, to) = (&values[first + (x + pixel) * all..][..len], &mut to[pixel * step..][..len]);
                    each_line!(len, |span| span.store(span.load(simd, from), to));
                }
            }
            Mask::Relu(output) => each_line!(len, |span| for pixel in 0..count {
                let from = span.after(first + (x + pixel) * all);
                span.after(pixel * step).store(gated(simd, from.load(simd, values), from.load(simd, output)), to);
            }),
            Mask::Tail(&tail) => each_line!(len, |span| for pixel in 0..count {
                let line = span.after(first + (x + pixel) * all).load(simd, values);
                span.after(pixel * step).store(tail.of_line(line, channels.start + span.start), to);
            }),
            Mask::Pool(winners) => each_line!(len, |span| for window in x / 2..(x + count).div_ceil(2) {
                let from = span.after(first + window * all);
                let (value, winners) = (from.load(simd, values), from.load_integers(simd, winners));
                for side in 0..2 {
                    let pixel = (2 * window + side).wrapping_sub(x);
                    let won = winners.simd_eq((y % 2 * 2 + side) as u32);
                    if pixel < count {
                        span.after(pixel * step).store(won.select(value, zero), to);
                    }
                }
            }),
        }
    }

    /// Each channel's sum: the gradient of a bias. Nothing is done if `sums` is empty.
    pub fn sum_channels(&self, team: Team, sums: &mut [f32], scratch: &mut [f32]) {
        if sums.is_empty() {
            return;
        }
        let shape = [self.values.len() / self.channels, self.channels];
        let sums = Shared::new(sums);
        // SAFETY: each channel is finished once.
        let finish = |channel, [total]: [f64; 1]| unsafe { sums.part(channel, 1)[0] = total as f32 };
        reduce::sum(team, shape, scratch, *self, &finish);
    }

    /// The scratch that [`Source::sum_channels`] needs, in floats.
    pub fn sum_floats(limits: Limits, channels: usize) -> usize {
        reduce::scratch_floats(limits, channels)
    }
}

impl reduce::Terms<1> for Source<'_> {
    #[inline(always)]
    fn terms<S: Simd>(self, simd: S, elements: Span, _: Span) -> [f32x16<S>; 1] {
        let value = elements.load(simd, self.values);
        [match self.mask {
            Mask::None => value,
            Mask::Tail(_) => unreachable!("only gradients are summed"),
            Mask::Relu(output) => gated(simd, value, elements.load(simd, output)),
            Mask::Pool(winners) => elements
                .load_integers(simd, winners)
                .simd_eq(u32::from(Conv::BLOCKED))
                .select(f32x16::splat(simd, 0.0), value),
        }]
    }

    #[inline(always)]
    fn prefetch(self, element: usize) {
        prefetch(self.values.as_ptr().wrapping_add(element));
        if let Mask::Relu(output) = self.mask {
            prefetch(output.as_ptr().wrapping_add(element));
        }
    }
}

/// What follows a product.
#[derive(Clone, Copy, Default)]
pub(super) struct Epilogue<'a> {
    /// Empty if there is none.
    pub bias: &'a [f32],
    pub relu: bool,
    /// It comes last, and never with pooling.
    pub tail: Option<&'a Tail<'a>>,
    /// The channel that `bias` starts at.
    pub first: usize,
}

impl Epilogue<'_> {
    #[inline(always)]
    fn bias<S: Simd>(self, simd: S, channels: Span) -> f32x16<S> {
        if self.bias.is_empty() { f32x16::splat(simd, 0.0) } else { channels.load(simd, self.bias) }
    }

    /// For the channels from `first` on.
    #[inline(always)]
    pub fn after(self, first: usize) -> Self {
        Self { bias: self.bias.get(first..).unwrap_or_default(), first: self.first + first, ..self }
    }

    /// Finishes one row, from sums that are padded to whole lines. With `add`, `y` holds more of their terms.
    #[inline(always)]
    pub fn finish<S: Simd>(self, simd: S, sums: &[f32], add: bool, y: &mut [f32]) {
        each_line!(once, y.len(), |span| {
            let mut value = Span { len: LINE, ..span }.load(simd, sums);
            if add {
                value += span.load(simd, y);
            }
            // Adding 0 would lose a zero's sign, which the micro-kernel's own stores keep.
            if !self.bias.is_empty() {
                value += span.load(simd, self.bias);
            }
            let mut line = [[if self.relu { gated(simd, value, value) } else { value }]];
            if let Some(tail) = self.tail {
                let place = |_| y[span.start..].as_ptr();
                tail.apply(
                    simd,
                    &mut line,
                    self.first + span.start,
                    place,
                    #[inline(always)]
                    |from| span.at_start().load(simd, from),
                );
            }
            span.store(line[0][0], y);
        });
    }

    /// Finishes and pools a span of the channels from `first` on, for a row of windows. `sums` has their upper and
    /// lower pixels, `width` apart, and `output(window)` gives the span's results and winners.
    #[inline(always)]
    pub fn pool<'a, S: Simd>(
        self,
        simd: S,
        ([upper, lower], width): ([&[f32]; 2], usize),
        (first, span): (usize, Span),
        output: impl Fn(usize) -> (&'a mut [f32], &'a mut [u8]),
    ) {
        let (bias, left) = (self.bias(simd, span.after(first)), Span { len: LINE, ..span });
        for (window, (upper, lower)) in upper.chunks_exact(2 * width).zip(lower.chunks_exact(2 * width)).enumerate() {
            let (mut best, mut winner) = (left.load(simd, upper) + bias, u32x16::splat(simd, 0));
            for place in 1..4 {
                let value =
                    left.after(place as usize % 2 * width).load(simd, if place < 2 { upper } else { lower }) + bias;
                let stays = value.simd_le(best) | best.is_nan();
                (best, winner) = (stays.select(best, value), stays.select(winner, u32x16::splat(simd, place)));
            }
            if self.relu {
                winner = best.simd_le(0.0).select(u32x16::splat(simd, Conv::BLOCKED.into()), winner);
                best = gated(simd, best, best);
            }
            let (y, winners) = output(window);
            span.at_start().store(best, y);
            winners.copy_from_slice(&winner.to_array().map(|place| place as u8)[..span.len]);
        }
    }
}
