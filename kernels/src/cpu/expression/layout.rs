//! Cuts an expression into tiles of at most two axes.

use std::ops::Range;

use crate::MAX_RANK;
use crate::cpu::simd::LINE;
use crate::stages::{Axes, Stages};

/// The rows that a tile has at least when they are folded, so that not every term is added in `f64`.
pub(super) const FOLDED_ROWS: usize = 4;
/// The rows of a tile that is read across the grain: two cache lines of each column.
const TRANSPOSED_ROWS: usize = 2 * LINE;

/// A tile's place and size along each axis.
#[derive(Default)]
pub(super) struct Tile {
    pub start: [usize; MAX_RANK],
    pub size: [usize; MAX_RANK],
}

pub(super) struct Layout {
    rank: usize,
    /// The axis from one row of a tile to the next, if there is one.
    pub down: Option<usize>,
    /// The axis along a row.
    pub across: usize,
    /// The axes along which a tile has more than one element.
    pub spanned: Axes,
    /// The axes along which there is more than one tile.
    pub cut: Axes,
    /// A whole tile's size.
    extent: [usize; MAX_RANK],
    /// The number of tiles along each axis.
    counts: [usize; MAX_RANK],
}

impl Layout {
    /// With at most `most` elements in a tile.
    pub fn new(stages: &Stages, most: usize) -> Self {
        let shape = &stages.expression.shape;
        let across = shape.len() - 1;
        // A tile's rows follow the axis along which a transposed operand is dense, if there is one.
        let mut operands = stages.expression.operands.iter().filter(|operand| operand.strides[across] > 1);
        let transposed = operands.find_map(|operand| operand.strides.iter().position(|&stride| stride == 1));
        let down = transposed.or(across.checked_sub(1));
        let height = down.map_or(1, |axis| shape[axis]);
        let folds_rows = down.is_some_and(|axis| stages.expression.folded[axis]) && !stages.expression.folded[across];
        let least_rows = match transposed {
            Some(_) => TRANSPOSED_ROWS,
            // Runs that fit in a tile need only one pass.
            None if folds_rows && stages.passes > 1 => TRANSPOSED_ROWS,
            None if folds_rows => FOLDED_ROWS,
            None => 1,
        };
        let columns = shape[across].min((most / height.min(least_rows) / LINE).max(1) * LINE);
        let mut rows = height.min(most / columns).max(1);
        // Only a tile of whole lines is read and written in place.
        let rows_for_lines = LINE >> columns.trailing_zeros().min(LINE.ilog2());
        if rows < height && rows > rows_for_lines {
            rows -= rows % rows_for_lines;
        }

        let mut extent = [1; MAX_RANK];
        extent[across] = columns;
        down.inspect(|&axis| extent[axis] = rows);
        let mut layout = Self { rank: shape.len(), down, across, spanned: 0, cut: 0, extent, counts: [1; MAX_RANK] };
        for (axis, size) in shape.iter().enumerate() {
            layout.counts[axis] = size.div_ceil(extent[axis]);
            layout.spanned |= Axes::from(extent[axis] > 1) << axis;
            layout.cut |= Axes::from(layout.counts[axis] > 1) << axis;
        }
        layout
    }

    fn each(&self, axes: Axes) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.rank).filter(move |axis| axes >> axis & 1 != 0)
    }

    /// The number of tiles along these axes.
    pub fn tiles(&self, axes: Axes) -> usize {
        self.each(axes).map(|axis| self.counts[axis]).product()
    }

    /// The elements of a whole tile along these axes.
    pub fn len(&self, axes: Axes) -> usize {
        self.each(axes).map(|axis| self.extent[axis]).product()
    }

    /// How many of the first tiles along `axes` are whole, and follow each other in any operand that they are dense in.
    pub fn alike(&self, shape: &[usize], axes: Axes) -> usize {
        match shape {
            [len] => len / self.extent[0],
            [len, _] if [self.cut, axes & self.spanned] == [0b01, 0b11] => len / self.extent[0],
            _ => 0,
        }
    }

    pub fn first_tile(&self) -> Tile {
        Tile { start: [0; MAX_RANK], size: self.extent }
    }

    /// Makes `tile` number `index` of those along `axes`. Returns the axes along which it moved, and whether its size
    /// changed.
    #[inline(always)]
    pub fn seek(&self, tile: &mut Tile, shape: &[usize], axes: Axes, mut index: usize) -> (Axes, bool) {
        let mut moved = 0;
        let mut resized = false;
        for axis in self.each(axes).rev() {
            let count = self.counts[axis];
            let outer = if index < count { 0 } else { index / count };
            let start = (index - outer * count) * self.extent[axis];
            let size = self.extent[axis].min(shape[axis] - start);
            moved |= Axes::from(start != tile.start[axis]) << axis;
            resized |= size != tile.size[axis];
            tile.start[axis] = start;
            tile.size[axis] = size;
            index = outer;
        }
        (moved, resized)
    }

    /// Where a tile starts in an operand.
    #[inline(always)]
    pub fn offset(&self, tile: &Tile, strides: &[usize]) -> usize {
        // Over the set bits, since the compiler would turn a loop over the axes into slow vector code.
        let mut axes = self.cut;
        let mut offset = 0;
        while axes != 0 {
            let axis = axes.trailing_zeros() as usize;
            offset += tile.start[axis] * strides[axis];
            axes &= axes - 1;
        }
        offset
    }

    /// The rows and columns of a register that varies along `axes`.
    #[inline(always)]
    pub fn size(&self, tile: &Tile, axes: Axes) -> [usize; 2] {
        let along = |axis: usize| if axes >> axis & 1 != 0 { tile.size[axis] } else { 1 };
        [self.down.map_or(1, along), along(self.across)]
    }

    /// Numbers the runs so that those of one tile are neighbours.
    pub fn runs(&self, tile: &Tile, shape: &[usize], kept: Axes) -> Range<usize> {
        let mut start = 0;
        let mut len = 1;
        for axis in self.each(kept) {
            start = start * shape[axis] + tile.start[axis] * len;
            len *= tile.size[axis];
        }
        start..start + len
    }
}
