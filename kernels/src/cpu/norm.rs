//! Batch normalisation.

use fearless_simd::{f32x16, prelude::*};

use super::reduce::{self, Terms};
use super::simd::{Span, each_line, padded, prefetch, with_simd};
use super::team::{Limits, Shared, Team};
use crate::Norm;
use crate::geometry::product;

pub(super) fn scratch_floats(limits: Limits, norm: &Norm) -> usize {
    reduce::scratch_floats(limits, 1, norm.channels).saturating_add(product([3, padded(norm.channels)]))
}

/// Each value's offset from its channel's origin, and the square of that.
#[derive(Clone, Copy)]
struct Offsets<'a> {
    x: &'a [f32],
    origins: &'a [f32],
}

impl Terms<2> for Offsets<'_> {
    #[inline(always)]
    fn terms<S: Simd>(self, simd: S, elements: Span, channels: Span) -> [f32x16<S>; 2] {
        let offset = elements.load(simd, self.x) - channels.load(simd, self.origins);
        [offset, offset * offset]
    }

    #[inline(always)]
    fn prefetch(self, element: usize) {
        prefetch(self.x.as_ptr().wrapping_add(element));
    }
}

pub(super) fn moments(team: Team, norm: &Norm, x: &[f32], outputs: [&mut [f32]; 2], scratch: &mut [f32]) {
    // Measuring from the mean of a sample of the rows keeps a large mean out of the squares.
    let (origins, scratch) = scratch.split_at_mut(padded(norm.channels));
    let (origins, sample) = (&mut origins[..norm.channels], x.chunks(norm.channels).step_by(norm.rows.div_ceil(16)));
    for (channel, origin) in origins.iter_mut().enumerate() {
        let mean = sample.clone().map(|row| f64::from(row[channel])).sum::<f64>() / sample.len() as f64;
        *origin = if mean.is_finite() { mean as f32 } else { 0.0 };
    }
    let [mean, variance] = outputs.map(Shared::new);
    reduce::sum(team, [1, norm.rows, norm.channels], scratch, Offsets { x, origins }, &|channel, totals| {
        let [offset, square] = totals.map(|total| total / norm.rows as f64);
        // SAFETY: each channel is finished once.
        unsafe {
            mean.part(channel, 1)[0] = (f64::from(origins[channel]) + offset) as f32;
            variance.part(channel, 1)[0] = (square - offset * offset).clamp(0.0, f64::INFINITY) as f32;
        }
    });
}

/// A layer with its statistics.
#[derive(Clone, Copy)]
pub(super) struct Layer<'a> {
    team: Team,
    norm: Norm,
    mean: &'a [f32],
    variance: &'a [f32],
    /// The weight over the deviation.
    scale: &'a [f32],
    bias: &'a [f32],
}

/// A layer, the gradient of its output, and its input.
impl Terms<2> for (Layer<'_>, &[f32], &[f32]) {
    #[inline(always)]
    fn terms<S: Simd>(self, simd: S, elements: Span, channels: Span) -> [f32x16<S>; 2] {
        let (layer, dy, x) = self;
        let dy = elements.load(simd, dy);
        [dy * layer.centred(simd, elements.load(simd, x), channels), dy]
    }

    #[inline(always)]
    fn prefetch(self, element: usize) {
        prefetch(self.1.as_ptr().wrapping_add(element));
        prefetch(self.2.as_ptr().wrapping_add(element));
    }
}

fn inverse_deviation(norm: &Norm, variance: f32) -> f32 {
    1.0 / (variance + norm.epsilon.0).sqrt()
}

impl<'a> Layer<'a> {
    /// Also returns the rest of the scratch.
    pub fn new(team: Team, norm: &Norm, vectors: [&'a [f32]; 4], scratch: &'a mut [f32]) -> (Self, &'a mut [f32]) {
        let ([mean, variance, weight, bias], (scale, rest)) = (vectors, scratch.split_at_mut(padded(norm.channels)));
        for ((scale, &variance), weight) in scale.iter_mut().zip(variance).zip(weight) {
            *scale = weight * inverse_deviation(norm, variance);
        }
        (Self { team, norm: *norm, mean, variance, scale, bias }, rest)
    }

    #[inline(always)]
    fn centred<S: Simd>(self, simd: S, x: f32x16<S>, channels: Span) -> f32x16<S> {
        x - channels.load(simd, self.mean)
    }

    /// `x` is absent if it is in `y` already.
    pub fn normalize(self, x: Option<&[f32]>, y: &mut [f32]) {
        self.team.rows_from(x, y, self.norm.channels, &|_, rows| {
            with_simd!(self.team.simd, |simd| {
                let layer = self;
                for row in rows.chunks_exact_mut(layer.norm.channels) {
                    each_line!(once, row.len(), |span| {
                        let centred = layer.centred(simd, span.load(simd, row), span);
                        span.store(centred.mul_add(span.load(simd, layer.scale), span.load(simd, layer.bias)), row);
                    });
                }
            });
        });
    }

    pub fn weight_gradient(self, [dy, x]: [&[f32]; 2], outputs: [&mut [f32]; 2], scratch: &mut [f32]) {
        let ([dweight, dbias], shape) = (outputs.map(Shared::new), [1, self.norm.rows, self.norm.channels]);
        // SAFETY: each channel is finished once.
        reduce::sum(self.team, shape, scratch, (self, dy, x), &|channel, [weighted, plain]| unsafe {
            dweight.part(channel, 1)[0] = weighted as f32 * inverse_deviation(&self.norm, self.variance[channel]);
            dbias.part(channel, 1)[0] = plain as f32;
        });
    }

    /// `dy` is absent if it is in `dx` already.
    pub fn input_gradient(
        self,
        dy: Option<&[f32]>,
        [x, dweight, dbias]: [&[f32]; 3],
        dx: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Norm { rows, channels, batch_statistics, .. } = self.norm;
        let (slopes, offsets) = scratch.split_at_mut(padded(channels));
        for channel in (0..channels).take_while(|_| batch_statistics) {
            slopes[channel] = dweight[channel] * inverse_deviation(&self.norm, self.variance[channel]) / rows as f32;
            offsets[channel] = dbias[channel] / rows as f32;
        }
        self.team.rows_from(dy, dx, channels, &|first, dx| {
            with_simd!(self.team.simd, |simd| {
                let (layer, slopes, offsets) = (self, &*slopes, &*offsets);
                for (dx, x) in dx.chunks_exact_mut(channels).zip(x[first * channels..].chunks_exact(channels)) {
                    each_line!(once, dx.len(), |span| {
                        let centred = layer.centred(simd, span.load(simd, x), span);
                        let mut slope = span.load(simd, dx);
                        if layer.norm.batch_statistics {
                            slope -= centred * span.load(simd, slopes) + span.load(simd, offsets);
                        }
                        span.store(slope * span.load(simd, layer.scale), dx);
                    });
                }
            });
        });
    }
}
