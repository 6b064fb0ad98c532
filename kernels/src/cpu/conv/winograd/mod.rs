//! Winograd's method for 3×3 filters with stride 1: F(2×2, 3×3) and F(4×4, 3×3).
//!
//! A *square* of results and the pixels under it are polynomials, which are multiplied by evaluating them at a few
//! points. Each pair of points has a *plane*, with a row of channels for each square, and the convolution comes to one
//! matrix product for each plane. That is 4 multiplications for a result with squares of 2, and 2¼ with squares of 4.
//!
//! The forward pass always has squares of 2. There a result depends on its own pixels alone, so zeros stay zeros and a
//! NaN spreads no further than it should, which matters to ReLU and pooling.

mod transform;

use std::ops::Range;

use super::patches::{Patches, Tile, size_of_tile};
use crate::cpu::simd::{LINE, Variant, padded};
use crate::cpu::source::Source;
use crate::cpu::team::Limits;
use crate::geometry::product;
use crate::{Conv, Pass};

/// With this many squares, a product reads about two bytes of filters a cycle, which the L3 cache can deliver.
const ENOUGH: usize = 36;

/// From a square to its points, or back.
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
    pub fn choices(limits: Limits, conv: &Conv, pass: Pass, direct: usize) -> impl Iterator<Item = Self> {
        let window = &conv.window;
        let is_plain = [window.size, window.stride, window.dilation] == [[3; 2], [1; 2], [1; 2]];
        // With fewer channels, the transforms cost more than they save.
        let applies = limits.fast && is_plain && conv.in_channels.min(conv.out_channels) / conv.groups >= LINE;
        let [large, small] = [4, 2].map(|side| Self { side, room: limits.room(direct) });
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

    /// The floats from one plane of this size to the next: an odd number of lines, to spread them over the cache's
    /// sets.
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
}
