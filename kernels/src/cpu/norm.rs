//! Batch norm's statistics.

use fearless_simd::{f32x16, prelude::*};

use super::reduce::{self, Terms};
use super::simd::{Span, padded, prefetch};
use super::team::{Limits, Shared, Team};
use crate::Norm;

pub(super) fn scratch_floats(limits: Limits, norm: &Norm) -> usize {
    reduce::scratch_floats(limits, norm.channels).saturating_add(padded(norm.channels))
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
    reduce::sum(team, [norm.rows, norm.channels], scratch, Offsets { x, origins }, &|channel, totals| {
        let [offset, square] = totals.map(|total| total / norm.rows as f64);
        // SAFETY: each channel is finished once.
        unsafe {
            mean.part(channel, 1)[0] = (f64::from(origins[channel]) + offset) as f32;
            variance.part(channel, 1)[0] = (square - offset * offset).clamp(0.0, f64::INFINITY) as f32;
        }
    });
}
