//! Batch normalisation.

use super::reduce::{fold, fold_floats};
use super::simd::{padded, with_simd};
use super::team::{Limits, Shared, Team, product};
use crate::Norm;

pub(super) fn scratch_floats(limits: Limits, norm: &Norm) -> usize {
    fold_floats::<[f64; 2]>(limits, 1, norm.channels).saturating_add(product([4, padded(norm.channels)]))
}

fn merge(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
    [a[0] + b[0], a[1] + b[1]]
}

pub(super) fn moments(team: Team, norm: &Norm, x: &[f32], outputs: [&mut [f32]; 2], scratch: &mut [f32]) {
    // Measuring from the first row keeps a large mean out of the squares.
    let (origins, scratch) = scratch.split_at_mut(padded(norm.channels));
    origins.iter_mut().zip(x).for_each(|(origin, &x)| *origin = if x.is_finite() { x } else { 0.0 });
    let add = |totals: &mut [[f64; 2]], at: usize, first: usize| {
        for ((total, &x), &origin) in totals.iter_mut().zip(&x[at..]).zip(&origins[first..]) {
            let offset = f64::from(x) - f64::from(origin);
            *total = merge(*total, [offset, offset * offset]);
        }
    };
    let [mean, variance] = outputs.map(Shared::new);
    fold(team, [1, norm.rows, norm.channels], scratch, [0.0; 2], add, merge, &|channel, totals| {
        let [offset, square] = totals.map(|total| total / norm.rows as f64);
        // SAFETY: each channel is finished once.
        unsafe {
            mean.part(channel, 1)[0] = (f64::from(origins[channel]) + offset) as f32;
            variance.part(channel, 1)[0] = (square - offset * offset).clamp(0.0, f64::INFINITY) as f32;
        }
    });
}

/// A layer with its statistics: `y = (x - mean) * scale + bias`. Every kernel works `y` out in just this way, so that
/// they agree on ReLU's mask.
pub(super) struct Layer<'a> {
    team: Team,
    norm: &'a Norm,
    mean: &'a [f32],
    variance: &'a [f32],
    scale: &'a [f32],
    bias: &'a [f32],
}

fn inverse_deviation(norm: &Norm, variance: f32) -> f32 {
    1.0 / (variance + norm.epsilon.0).sqrt()
}

impl<'a> Layer<'a> {
    /// Also returns the rest of the scratch.
    pub fn new(team: Team, norm: &'a Norm, vectors: [&'a [f32]; 4], scratch: &'a mut [f32]) -> (Self, &'a mut [f32]) {
        let ([mean, variance, weight, bias], (scale, rest)) = (vectors, scratch.split_at_mut(padded(norm.channels)));
        for ((scale, &variance), weight) in scale.iter_mut().zip(variance).zip(weight) {
            *scale = weight * inverse_deviation(norm, variance);
        }
        (Self { team, norm, mean, variance, scale, bias }, rest)
    }

    /// `x - mean` and `y` before ReLU, for the channels from `first` on.
    #[inline(always)]
    fn apply(&self, x: &[f32], first: usize) -> impl Iterator<Item = (f32, f32)> {
        let vectors = self.mean[first..].iter().zip(&self.scale[first..]).zip(&self.bias[first..]);
        x.iter().zip(vectors).map(|(x, ((mean, scale), bias))| (x - mean, (x - mean) * scale + bias))
    }

    #[inline(always)]
    fn gate(&self, value: f32, y: f32) -> f32 {
        if self.norm.relu & (y <= 0.0) { 0.0 } else { value }
    }

    /// `x` is absent if it is in `y` already.
    pub fn normalize(&self, x: Option<&[f32]>, y: &mut [f32]) {
        let channels = self.norm.channels;
        self.team.rows_from(x, y, channels, &|_, rows| {
            with_simd!(self.team.simd, |_| for row in rows.chunks_exact_mut(channels) {
                for (((x, mean), scale), bias) in row.iter_mut().zip(self.mean).zip(self.scale).zip(self.bias) {
                    let y = (*x - mean) * scale + bias;
                    *x = self.gate(y, y);
                }
            });
        });
    }

    pub fn weight_gradient(&self, [dy, x]: [&[f32]; 2], outputs: [&mut [f32]; 2], scratch: &mut [f32]) {
        let add = |totals: &mut [[f64; 2]], at: usize, first: usize| {
            for ((total, &dy), (centred, y)) in totals.iter_mut().zip(&dy[at..]).zip(self.apply(&x[at..], first)) {
                let dy = f64::from(self.gate(dy, y));
                *total = merge(*total, [dy * f64::from(centred), dy]);
            }
        };
        let ([dweight, dbias], shape) = (outputs.map(Shared::new), [1, self.norm.rows, self.norm.channels]);
        // SAFETY: each channel is finished once.
        fold(self.team, shape, scratch, [0.0; 2], add, merge, &|channel, [weighted, plain]| unsafe {
            dweight.part(channel, 1)[0] = weighted as f32 * inverse_deviation(self.norm, self.variance[channel]);
            dbias.part(channel, 1)[0] = plain as f32;
        });
    }

    /// `dy` is absent if it is in `dx` already.
    pub fn input_gradient(
        &self,
        dy: Option<&[f32]>,
        [x, dweight, dbias]: [&[f32]; 3],
        dx: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (&Norm { rows, channels, batch_statistics, .. }, (slopes, offsets)) =
            (self.norm, scratch.split_at_mut(padded(self.norm.channels)));
        for channel in (0..channels).take_while(|_| batch_statistics) {
            slopes[channel] = dweight[channel] * inverse_deviation(self.norm, self.variance[channel]) / rows as f32;
            offsets[channel] = dbias[channel] / rows as f32;
        }
        self.team.rows_from(dy, dx, channels, &|first, dx| {
            with_simd!(self.team.simd, |_| for (dx, x) in
                dx.chunks_mut(channels).zip(x[first * channels..].chunks(channels))
            {
                let vectors = self.scale.iter().zip(&*slopes).zip(&*offsets);
                for ((dx, (centred, y)), ((scale, slope), offset)) in dx.iter_mut().zip(self.apply(x, 0)).zip(vectors) {
                    let through_statistics = if batch_statistics { centred * slope + offset } else { 0.0 };
                    *dx = (self.gate(*dx, y) - through_statistics) * scale;
                }
            });
        });
    }
}
