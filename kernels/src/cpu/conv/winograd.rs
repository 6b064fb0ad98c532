//! Winograd's method for 3×3 filters with stride 1: F(2×2, 3×3) and F(4×4, 3×3).
//!
//! A *square* of results and the pixels under it are polynomials, which are multiplied by evaluating them at a few
//! points. Each pair of points has a *plane*, with a row of channels for each square, and the convolution comes to one
//! matrix product for each plane. That is 4 multiplications for a result with squares of 2, and 2¼ with squares of 4.
//!
//! The forward pass always has squares of 2. There a result depends on its own pixels alone, so zeros stay zeros and a
//! NaN spreads no further than it should, which matters to ReLU and pooling.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use fearless_simd::prelude::*;

use super::patches::{Patches, Tile, size_of_tile};
use crate::cpu::simd::{LINE, Variant, opaque, padded, with_simd};
use crate::cpu::source::Source;
use crate::cpu::team::{Limits, Shared};
use crate::geometry::product;
use crate::{Conv, Pass};

/// With this many squares, a product reads about two bytes of filters a cycle, which the L3 cache can deliver.
const ENOUGH: usize = 36;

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

#[derive(Clone, Copy)]
pub(super) enum Transform {
    FromPixels,
    FromTaps,
    FromResults,
    ToTaps,
    ToResults,
}

/// Where the vectors of some squares lie: the steps between images, rows and columns of squares, and then those between
/// the rows and columns within one.
pub(super) type Steps = [usize; 5];

#[derive(Clone, Copy)]
pub(super) struct Winograd {
    /// Of a square.
    pub side: usize,
    /// The floats of scratch that the pass keeps to.
    pub room: usize,
}

impl Winograd {
    /// The channels that go through a transform and the products at once.
    pub const DEPTH: usize = 64;

    /// The sizes that save work, the best first. `direct` is the scratch that the pass would take otherwise.
    ///
    /// Planes take more scratch than that. Before a norm or an activation, whose result is computed again rather than
    /// saved, a plan has the memory to spare. A layer with those steps fused has none, and keeps to `direct`.
    pub fn choices(limits: Limits, conv: &Conv, pass: Pass, direct: usize) -> impl Iterator<Item = Self> {
        let window = &conv.window;
        let is_plain = [window.size, window.stride, window.dilation] == [[3; 2], [1; 2], [1; 2]];
        // With fewer channels, the transforms cost more than they save.
        let applies = limits.fast && is_plain && conv.in_channels.min(conv.out_channels) / conv.groups >= LINE;
        let room = if conv.relu || conv.pool { direct.min(limits.floats) } else { limits.floats };
        let [large, small] = [4, 2].map(|side| Self { side, room });
        let [height, width] = if pass == Pass::InputGradient { window.input } else { window.output };
        // Transforms and short products make a multiplication dearer, by about a half and a quarter.
        let cost = |it: Self, quarters| product([it.plane_count(), it.squares([1, height, width]), quarters]);
        let large_pays = pass != Pass::Forward && cost(large, 6) <= cost(small, 5);
        let small_pays = cost(small, 5) <= product([9, height, width, 4]);
        [large_pays.then_some(large), small_pays.then_some(small)].into_iter().flatten().filter(move |_| applies)
    }

    /// Whether a tile that takes `floats` for each thread is small enough, beside the `shared` floats of filters or
    /// sums. The transforms want it in the L2 cache, but the products need enough squares.
    pub fn suits(self, limits: Limits, size: [usize; 3], floats: usize, shared: usize) -> bool {
        let fits = product([floats, limits.threads]).saturating_add(shared) <= self.room;
        fits && (self.squares(size) <= ENOUGH || floats <= limits.floats_each() / 2)
    }

    /// Whether the room has left tiles of a useful size, and blocks of enough of all `channels`.
    pub fn is_worthwhile(self, size: [usize; 3], block: usize, channels: usize) -> bool {
        self.squares(size) >= 3 * self.side && block >= channels.min(self.side * LINE * 3 / 4)
    }

    pub fn plane_count(self) -> usize {
        (self.side + 2).pow(2)
    }

    /// The floats from one plane of this size to the next: an odd number of lines, to spread them over the cache's sets.
    pub fn pitch(rows: usize, columns: usize) -> usize {
        product([rows, padded(columns)]) | LINE
    }

    /// The floats of all planes.
    pub fn floats(self, rows: usize, columns: usize) -> usize {
        product([self.plane_count(), Self::pitch(rows, columns)])
    }

    /// A tile's size in squares.
    pub fn grid(self, [images, rows, columns]: [usize; 3]) -> [usize; 3] {
        [images, rows.div_ceil(self.side), columns.div_ceil(self.side)]
    }

    pub fn squares(self, size: [usize; 3]) -> usize {
        product(self.grid(size))
    }

    /// A tile's size in positions, with whole squares.
    pub fn rounded(self, size: [usize; 3]) -> [usize; 3] {
        let [images, rows, columns] = self.grid(size);
        [images, product([rows, self.side]), product([columns, self.side])]
    }

    /// For pixels with these steps between images, rows and columns.
    pub fn in_pixels(self, [image, row, pixel]: [usize; 3]) -> Steps {
        [image, self.side * row, self.side * pixel, row, pixel]
    }

    /// For planes that are `pitch` apart, whose rows are `width` apart.
    pub fn in_planes(self, [_, rows, columns]: [usize; 3], width: usize, pitch: usize) -> Steps {
        [rows * columns * width, columns * width, width, (self.side + 2) * pitch, pitch]
    }

    /// Copies some channels of the pixels under a tile's whole squares, padded to whole lines.
    pub fn stage(
        self,
        simd: Variant,
        patches: &Patches,
        source: &Source,
        tile: &Tile,
        channels: Range<usize>,
        to: &mut [f32],
    ) -> Steps {
        let size = self.rounded(size_of_tile(tile));
        let tile = [0, 1, 2].map(|axis| tile[axis].start..tile[axis].start + size[axis]);
        let depth = padded(channels.len());
        if channels.len() < depth {
            to.fill(0.0);
        }
        self.in_pixels(patches.stage_pixels(simd, source, &tile, channels, depth, to))
    }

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
