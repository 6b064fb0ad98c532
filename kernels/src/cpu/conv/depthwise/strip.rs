//! Copies a strip's pixels to scratch, padded and masked, as one line for each channel of a group.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::{MAX_GROUP, Plan};
use crate::cpu::ahead::{Ahead, Cursor};
use crate::cpu::conv::patches::{Tile, cursor};
use crate::cpu::simd::{LINE, Variant, prefetch, with_simd};
use crate::cpu::source::Source;

/// A box of one image's pixels, which may reach into the padding.
pub(super) struct Area {
    pub image: usize,
    pub corner: [isize; 2],
    pub size: [usize; 2],
    /// The floats from one row of the copy to the next.
    pub pitch: usize,
}

impl Area {
    /// For fetching all channels of its pixels, in images of this size.
    pub fn cursor(&self, images: *const [f32], size: [usize; 2], channels: usize) -> Cursor {
        let [rows, columns] = [0, 1].map(|axis| {
            let clip = |pixel: isize| (pixel.max(0) as usize).min(size[axis]);
            clip(self.corner[axis])..clip(self.corner[axis] + self.size[axis] as isize)
        });
        cursor(images, size, channels, &[self.image..self.image + 1, rows, columns], 0..channels)
    }
}

impl Plan {
    /// The results of a tile.
    pub(super) fn over(&self, [images, rows, columns]: &Tile) -> Area {
        let [down, across] = self.paths.map(|path| path.phases);
        Area {
            image: images.start,
            corner: [rows.start * down, columns.start * across].map(|pixel| pixel as isize),
            size: [rows.len() * down, columns.len() * across],
            pitch: columns.len() * self.width * LINE,
        }
    }

    /// For fetching the sources and the results of the tile after this one. Strips would go through them out of order.
    pub(super) fn ahead(&self, tile: usize, source: &Source, results: *const [f32]) -> Ahead {
        let next = self.tiling.tile((tile + 1) % self.tiling.count(self.whole()), self.whole());
        Ahead::of(&[
            self.under(&next).cursor(source.values, source.size, source.channels),
            self.over(&next).cursor(results, self.paths.map(|path| path.results), self.conv.groups * self.width),
        ])
    }

    /// The lines of sources and results for each position of a strip, with some to spare for a tile's edges.
    pub(super) fn lines_each(&self) -> usize {
        let [down, across] = &self.paths;
        down.step * across.step * self.depth + down.phases * across.phases * self.width + 1
    }

    /// A strip's groups. The last overlaps the one before it if that makes it whole.
    pub(super) fn groups(&self, strip: usize) -> Range<usize> {
        let end = self.conv.groups.min((strip + 1) * LINE);
        end.saturating_sub(LINE)..end
    }

    /// The sources under a tile.
    pub(super) fn under(&self, [images, rows, columns]: &Tile) -> Area {
        let [down, across] = &self.paths;
        Area {
            image: images.start,
            corner: [down.first_source(rows.start), across.first_source(columns.start)],
            size: [down.extent(rows.len()), across.extent(columns.len())],
            pitch: self.pitch(),
        }
    }

    /// Copies a strip of an area. Lanes without a group get zeros.
    pub(super) fn stage(&self, variant: Variant, source: &Source, area: &Area, strip: usize, to: &mut [f32]) {
        let groups = self.groups(strip);
        let depth = source.channels / self.conv.groups;
        if groups.len() < LINE {
            to[..area.size[0] * area.pitch].fill(0.0);
        }
        // With constant sizes the copies are whole vectors, and the sorting is shuffles.
        with_simd!(variant, |simd| match (groups.len(), depth) {
            (LINE, 1) => copy(simd, source, area, groups.start..groups.start + LINE, 1, to),
            (_, 2) => copy(simd, source, area, groups, 2, to),
            (_, 4) => copy(simd, source, area, groups, 4, to),
            _ => copy(simd, source, area, groups, depth, to),
        });
    }
}

#[inline(always)]
fn copy<S: Simd>(simd: S, source: &Source, area: &Area, groups: Range<usize>, depth: usize, to: &mut [f32]) {
    let [rows, columns] = area.size;
    let [top, left] = area.corner;
    let channels = groups.start * depth..groups.end * depth;
    let step = depth * LINE;
    for (y, to) in (top..).zip(to.chunks_mut(area.pitch).take(rows)) {
        source.copy(simd, area.image, [y, left], columns, channels.clone(), to, step);
        // The processor does not foresee the next strip, a line further on in every pixel.
        let pixel = ((area.image * source.size[0]) as isize + y) * source.size[1] as isize + left;
        let next = source.values.as_ptr().wrapping_offset(pixel * source.channels as isize).wrapping_add(channels.end);
        for column in 0..columns {
            prefetch(next.wrapping_add(column * source.channels));
        }
        if depth > 1 {
            for pixel in to.chunks_exact_mut(step).take(columns) {
                sort_into_lines(pixel, depth);
            }
        }
    }
}

/// Turns `[group, channel]` into `[channel, group]`.
#[inline(always)]
fn sort_into_lines(pixel: &mut [f32], depth: usize) {
    let mut lines = [[0.0; LINE]; MAX_GROUP];
    for (channel, line) in lines[..depth].iter_mut().enumerate() {
        for (group, value) in line.iter_mut().enumerate() {
            *value = pixel[group * depth + channel];
        }
    }
    pixel.copy_from_slice(lines[..depth].as_flattened());
}

/// The line at `offset`.
///
/// # Safety
/// It lies within the allocation that `values` points into.
#[inline(always)]
pub(super) unsafe fn line_at<S: Simd>(simd: S, values: *const f32, offset: usize) -> f32x16<S> {
    // SAFETY: as the caller promises.
    f32x16::load_array(simd, unsafe { values.add(offset).cast::<[f32; LINE]>().read() })
}
