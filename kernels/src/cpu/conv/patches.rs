//! Cutting a filter's positions into tiles, and laying out a tile's patches for a product.

use std::ops::Range;

use crate::Conv;
use crate::cpu::ahead::Cursor;
use crate::cpu::multiply::Walk;
use crate::cpu::simd::{LINE, Variant, padded, with_simd};
use crate::cpu::source::{Mask, Source};
use crate::cpu::team::{block, part, unravel};
use crate::geometry::product;

/// A filter's path along one axis. Tap `t` at position `p` reads pixel `origin + p * stride + t * dilation`.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub positions: usize,
    pub taps: usize,
    pub origin: isize,
    pub stride: usize,
    pub dilation: usize,
}

impl Axis {
    /// The axes of a convolution, without any positions that pooling drops.
    pub fn of(conv: &Conv) -> [Self; 2] {
        let window = &conv.window;
        [0, 1].map(|axis| Self {
            positions: window.output[axis] & !usize::from(conv.pool),
            taps: window.size[axis],
            origin: (window.padding[axis] as isize).wrapping_neg(),
            stride: window.stride[axis],
            dilation: window.dilation[axis],
        })
    }

    fn pixel(self, position: usize, tap: usize) -> isize {
        self.origin + (position * self.stride + tap * self.dilation) as isize
    }

    /// The pixels under some neighbouring positions, without dilation.
    fn extent(self, positions: usize) -> usize {
        product([positions.saturating_sub(1), self.stride]).saturating_add(self.taps)
    }
}

/// Some images, rows and columns.
pub(super) type Tile = [Range<usize>; 3];

/// The size of a tile, as `[images, rows, columns]`.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub size: [usize; 3],
    /// Rows and columns come in multiples of this, so that no tile splits a pooling window or a Winograd square.
    unit: usize,
}

impl Tiling {
    pub fn of(size: [usize; 3], unit: usize) -> Self {
        Self { size, unit }
    }

    /// Halves the tiles until they are small enough, or as small as can be.
    pub fn shrink(mut self, small_enough: impl Fn([usize; 3]) -> bool) -> Self {
        while !small_enough(self.size) {
            let [images, rows, columns] = self.size;
            let half = |len: usize| len.div_ceil(2 * self.unit) * self.unit;
            self.size = match () {
                () if images > 1 => [images.div_ceil(2), rows, columns],
                () if rows > self.unit && rows > columns / 4 => [1, half(rows), columns],
                () if columns > self.unit => [1, rows, half(columns)],
                () => break,
            };
        }
        self
    }

    /// Halves the tiles until `whole` has `wanted` of them, or they are too small to be efficient.
    pub fn at_least(self, wanted: usize, whole: [usize; 3]) -> Self {
        self.shrink(|size| product(size) < 96 || Self { size, ..self }.count(whole) >= wanted)
    }

    fn grid(self, whole: [usize; 3]) -> [usize; 3] {
        [0, 1, 2].map(|axis| whole[axis].div_ceil(self.size[axis]))
    }

    pub fn count(self, whole: [usize; 3]) -> usize {
        product(self.grid(whole))
    }

    pub fn tile(self, index: usize, whole: [usize; 3]) -> Tile {
        let place = unravel(index, self.grid(whole));
        let [rows, columns] = [1, 2].map(|axis| block(place[axis], self.size[axis], whole[axis]));
        [part(place[0], self.grid(whole)[0], whole[0]), rows, columns]
    }
}

pub(super) fn size_of_tile(tile: &Tile) -> [usize; 3] {
    tile.each_ref().map(Range::len)
}

/// For fetching some pixels of images of this size: some of their channels if they are whole rows, and otherwise all.
pub(super) fn cursor(
    images: *const [f32],
    size: [usize; 2],
    all: usize,
    pixels: &Tile,
    channels: Range<usize>,
) -> Cursor {
    let first = ((pixels[0].start * size[0] + pixels[1].start) * size[1] + pixels[2].start) * all;
    let rows = (pixels[0].len() - 1) * size[0] + pixels[1].len();
    if pixels[2].len() == size[1] {
        Cursor::new(images, first + channels.start, [rows * size[1], channels.len()], all)
    } else {
        Cursor::new(images, first, [rows, pixels[2].len() * all], size[1] * all)
    }
}

/// The patches under a filter. A patch is ordered by tap row, tap column and channel.
#[derive(Clone, Copy)]
pub(super) struct Patches {
    pub axes: [Axis; 2],
    /// Whether patches overlap in a padded copy of the pixels, rather than each being written out as im2col does.
    pub overlap: bool,
    /// Whether a patch has a line of channels in place of each element.
    pub lanewise: bool,
}

impl Patches {
    pub fn new(axes: [Axis; 2], fast: bool, lanewise: bool) -> Self {
        let overlap = fast && axes.iter().all(|axis| axis.dilation == 1 && axis.stride <= axis.taps);
        Self { axes, overlap, lanewise }
    }

    pub fn whole(&self, batch: usize) -> [usize; 3] {
        [batch, self.axes[0].positions, self.axes[1].positions]
    }

    pub fn taps(&self) -> usize {
        product(self.axes.map(|axis| axis.taps))
    }

    /// The floats that a tile of this size is staged in.
    pub fn floats(&self, [images, rows, columns]: [usize; 3], channels: usize) -> usize {
        let channels = if self.lanewise { LINE } else { channels };
        padded(match self.overlap {
            true => product([images, self.axes[0].extent(rows), self.axes[1].extent(columns), channels]),
            false => product([images, rows, columns, self.taps(), channels]),
        })
    }

    /// For fetching some channels of the pixels under a tile, and of their mask if that is as large.
    pub fn cursors(&self, source: &Source, tile: &Tile, channels: Range<usize>) -> [Cursor; 2] {
        let shift = usize::from(matches!(source.mask, Mask::Pool(_)));
        let [rows, columns] = [0, 1].map(|index| {
            let (axis, positions) = (self.axes[index], &tile[index + 1]);
            let [first, end] =
                [axis.pixel(positions.start, 0), axis.pixel(positions.end - 1, axis.taps.max(1) - 1) + 1];
            let clip = |pixel: isize| (pixel.max(0) as usize >> shift).min(source.size[index]);
            clip(first)..clip(end)
        });
        let gate = if let Mask::Relu(output) = source.mask { output } else { &[] };
        [source.values, gate].map(|values| {
            cursor(
                values,
                source.size,
                source.channels,
                &[tile[0].clone(), rows.clone(), columns.clone()],
                channels.clone(),
            )
        })
    }

    /// Copies out the pixels under a tile, `depth` floats apart. Returns the steps between images, rows and pixels.
    pub fn stage_pixels(
        &self,
        simd: Variant,
        source: &Source,
        tile: &Tile,
        channels: Range<usize>,
        depth: usize,
        to: &mut [f32],
    ) -> [usize; 3] {
        let [down, across] = self.axes;
        let (height, width) = (down.extent(tile[1].len()), across.extent(tile[2].len()));
        let (line, x) = (width * depth, across.pixel(tile[2].start, 0));
        with_simd!(simd, |simd| for (image, to) in tile[0].clone().zip(to.chunks_mut(height * line)) {
            for (row, to) in to.chunks_mut(line).enumerate() {
                source.copy(simd, image, [down.pixel(tile[1].start, row), x], width, channels.clone(), to, depth);
            }
        });
        [height * line, line, depth]
    }

    /// Copies out a tile. Returns the steps between the patches of its images, rows and columns, and a patch's walk.
    pub fn stage(
        &self,
        simd: Variant,
        source: &Source,
        tile: &Tile,
        channels: Range<usize>,
        to: &mut [f32],
    ) -> ([usize; 3], Walk) {
        let ([down, across], [_, rows, columns]) = (self.axes, size_of_tile(tile));
        let (depth, step) = if self.lanewise { (LINE, LINE) } else { (channels.len(), 1) };
        let patch = self.taps() * depth;
        if patch == 0 {
            return ([0; 3], Walk::straight(0, 0));
        }
        if self.overlap {
            let steps = self.stage_pixels(simd, source, tile, channels, depth, to);
            let walk = Walk { runs: down.taps, run_step: steps[1], len: across.taps * depth / step, step };
            return ([steps[0], down.stride * steps[1], across.stride * steps[2]], walk);
        }
        let (together, mut at) = (if across.dilation == 1 { across.taps } else { 1 }, 0);
        with_simd!(simd, |simd| for index in 0..tile[0].len() * rows {
            let (image, row) = (tile[0].start + index / rows, tile[1].start + index % rows);
            for column in tile[2].clone() {
                for tap_row in 0..down.taps {
                    for tap in (0..across.taps).step_by(together) {
                        let place = [down.pixel(row, tap_row), across.pixel(column, tap)];
                        source.copy(simd, image, place, together, channels.clone(), &mut to[at..], depth);
                        at += together * depth;
                    }
                }
            }
        });
        ([rows * columns * patch, columns * patch, patch], Walk::straight(patch / step, step))
    }
}
