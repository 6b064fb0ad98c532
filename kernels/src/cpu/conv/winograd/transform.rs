//! The transforms between squares and planes, a vector of channels at a time.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use fearless_simd::prelude::*;

use super::{Steps, Transform, Winograd};
use crate::cpu::simd::{Variant, opaque, padded, with_simd};
use crate::cpu::team::Shared;

/// The matrices for `N` points, of which the last is infinity, and squares of `SIDE`.
struct Tables<const N: usize, const SIDE: usize> {
    pixels: [[f32; N]; N],
    taps: [[f32; 3]; N],
    results: [[f32; SIDE]; N],
    /// What `taps` has been scaled by. No coefficient then needs rounding, and sums of small integers come out exact.
    scale: f32,
}

/// At 0, −1 and 1.
const SMALL: Tables<4, 2> = Tables {
    pixels: [[-1., 0., 1., 0.], [0., -1., 1., 0.], [0., 1., 1., 0.], [0., -1., 0., 1.]],
    taps: [[-1., 0., 0.], [0.5, -0.5, 0.5], [0.5, 0.5, 0.5], [0., 0., 1.]],
    results: [[1., 0.], [1., -1.], [1., 1.], [0., 1.]],
    scale: 1.0,
};

/// At 0, ½, −2, −1 and 1, which halves the largest error of the usual 0, ±1 and ±2.
const LARGE: Tables<6, 4> = Tables {
    pixels: [
        [1., -1.5, -2., 1.5, 1., 0.],
        [0., -2., -1., 2., 1., 0.],
        [0., 0.5, -1., -0.5, 1., 0.],
        [0., 1., -2.5, 0.5, 1., 0.],
        [0., -1., 0.5, 2.5, 1., 0.],
        [0., 1., -1.5, -2., 1.5, 1.],
    ],
    taps: [[15., 0., 0.], [-16., -8., -4.], [1., -2., 4.], [-5., 5., -5.], [5., 5., 5.], [0., 0., 15.]],
    results: [
        [1., 0., 0., 0.],
        [1., 0.5, 0.25, 0.125],
        [1., -2., 4., -8.],
        [1., -1., 1., -1.],
        [1., 1., 1., 1.],
        [0., 0., 0., 1.],
    ],
    scale: 15.0,
};

/// A loop of up to six turns, written out. The compiler would leave it a loop, and the tables in memory.
macro_rules! unrolled {
    ($index:ident in $len:expr, $body:block) => {
        unrolled!(@ $index, $len, $body, 0 1 2 3 4 5)
    };
    (@ $index:ident, $len:expr, $body:block, $($turn:literal)*) => {
        $(if const { $turn < $len } {
            let $index: usize = $turn % $len;
            $body
        })*
    };
}

impl Winograd {
    /// Transforms `channels`, which are whole lines, of each square of a grid.
    pub fn transform(
        self,
        variant: Variant,
        transform: Transform,
        (grid, channels): ([usize; 3], usize),
        from: (&[f32], Steps),
        (to, steps): (&mut [f32], Steps),
    ) {
        // SAFETY: nothing else has `to`.
        unsafe { self.transform_shared(variant, transform, (grid, channels), from, (Shared::new(to), steps)) };
    }

    /// # Safety
    /// Nothing else uses the vectors that are written meanwhile.
    pub unsafe fn transform_shared(
        self,
        variant: Variant,
        transform: Transform,
        (grid, channels): ([usize; 3], usize),
        from: (&[f32], Steps),
        to: (Shared<f32>, Steps),
    ) {
        macro_rules! by {
            ($matrix:expr, $divisor:expr) => {
                // SAFETY: passed on from the caller.
                with_simd!(variant, |simd| unsafe {
                    each_square(simd, const { &$matrix }, $divisor, grid, channels, from, to)
                })
            };
        }
        macro_rules! with {
            ($tables:ident) => {
                match transform {
                    Transform::FromPixels => by!($tables.pixels, 1.0),
                    Transform::FromTaps => by!($tables.taps, 1.0),
                    Transform::FromResults => by!($tables.results, 1.0),
                    Transform::ToTaps => by!(transposed($tables.taps), $tables.scale * $tables.scale),
                    Transform::ToResults => by!(transposed($tables.results), $tables.scale * $tables.scale),
                }
            };
        }
        if self.side == 2 { with!(SMALL) } else { with!(LARGE) }
    }
}

const fn transposed<const R: usize, const C: usize>(matrix: [[f32; C]; R]) -> [[f32; R]; C] {
    let mut transposed = [[0.0; R]; C];
    let mut at = 0;
    while at < R * C {
        transposed[at % C][at / C] = matrix[at / C][at % C];
        at += 1;
    }
    transposed
}

/// `matrix × square × matrixᵀ / divisor`.
///
/// # Safety
/// As for [`Winograd::transform_shared`].
#[inline(always)]
unsafe fn each_square<S: Simd, const I: usize, const O: usize>(
    simd: S,
    matrix: &[[f32; I]; O],
    divisor: f32,
    grid: [usize; 3],
    channels: usize,
    (from, read): (&[f32], Steps),
    (to, written): (Shared<f32>, Steps),
) {
    let lanes = S::f32s::LEN;
    let corner = |steps: Steps, [i, j, k]: [usize; 3]| i * steps[0] + j * steps[1] + k * steps[2];
    let end = |steps: Steps, side: usize| {
        corner(steps, grid.map(|len| len - 1)) + (side - 1) * (steps[3] + steps[4]) + channels
    };
    assert!(end(read, I) <= from.len() && end(written, O) <= to.all().len() && channels == padded(channels));
    for image in 0..grid[0] {
        for y in 0..grid[1] {
            for x in 0..grid[2] {
                for lane in 0..channels / lanes {
                    let mut halfway = [[S::f32s::splat(simd, 0.0); I]; O];
                    let start = corner(read, [image, y, x]) + lane * lanes;
                    unrolled!(column in I, {
                        let mut values = [S::f32s::splat(simd, 0.0); I];
                        // SAFETY: the last vector of all was checked above.
                        let first = unsafe { from.as_ptr().add(opaque(start + column * read[4])) };
                        unrolled!(row in I, {
                            // SAFETY: likewise.
                            values[row] = S::f32s::from_slice(simd, unsafe { from_raw_parts(first.add(row * read[3]), lanes) });
                        });
                        unrolled!(row in O, { halfway[row][column] = combine::<S, I>(&matrix[row], &values) });
                    });
                    let start = corner(written, [image, y, x]) + lane * lanes;
                    unrolled!(row in O, {
                        // SAFETY: likewise.
                        let first = unsafe { to.all().cast::<f32>().add(opaque(start + row * written[3])) };
                        unrolled!(column in O, {
                            let value = combine::<S, I>(&matrix[column], &halfway[row]) / divisor;
                            // SAFETY: likewise.
                            value.store_slice(unsafe { from_raw_parts_mut(first.add(column * written[4]), lanes) });
                        });
                    });
                }
            }
        }
    }
}

/// Inlined with constant coefficients, this leaves no work for zeros and no product for ones.
#[inline(always)]
fn combine<S: Simd, const N: usize>(coefficients: &[f32; N], values: &[S::f32s; N]) -> S::f32s {
    let mut sum: Option<S::f32s> = None;
    unrolled!(back in N, {
        let value = values[N - 1 - back];
        sum = match (coefficients[N - 1 - back], sum) {
            (0.0, _) => sum,
            (factor, None) => Some(value * factor),
            (1.0, Some(sum)) => Some(sum + value),
            (-1.0, Some(sum)) => Some(sum - value),
            (factor, Some(sum)) => Some(value.mul_add(factor, sum)),
        };
    });
    sum.unwrap_or(values[0])
}
