//! Moves a tile between a strided operand and a dense value. Bits are kept, so indices pass too.

use std::ops::Range;

use fearless_simd::{f32x4, f32x16, prelude::*};

use crate::cpu::simd::{LINE, padded};

/// A tile of one operand.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct View {
    pub start: *mut f32,
    /// Rows and columns.
    pub size: [usize; 2],
    /// Down and across.
    pub strides: [usize; 2],
}

impl View {
    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.strides[0] + column * self.strides[1])
    }

    #[inline(always)]
    fn transposed(mut self) -> Self {
        self.size.reverse();
        self.strides.reverse();
        self
    }

    /// A value of the same size.
    #[inline(always)]
    fn dense(&self, start: *mut f32) -> Self {
        Self { start, size: self.size, strides: [self.size[1], 1] }
    }

    #[inline(always)]
    fn is_dense(&self) -> bool {
        let [rows, columns] = self.size;
        (columns == 1 || self.strides[1] == 1) && (rows == 1 || self.strides[0] == columns)
    }

    /// Whether it can stand for a value as it lies.
    #[inline(always)]
    pub fn is_whole_lines(&self) -> bool {
        self.is_dense() && (self.size[0] * self.size[1]).is_multiple_of(LINE)
    }

    /// Copies the tile to `value`, and fills the last line with its first element.
    ///
    /// # Safety
    /// Every element may be read, and `value` is other memory, with room for whole lines.
    #[inline(always)]
    pub unsafe fn read<S: Simd>(&self, simd: S, value: *mut f32) {
        let [rows, columns] = self.size;
        let [down, across] = self.strides;
        let len = rows * columns;
        // SAFETY: the caller vouches for both sides, and no line is stored past the padded end.
        unsafe {
            let splat = |here: usize, there: usize| {
                value.add(here).cast::<[f32; LINE]>().write(*f32x16::splat(simd, *self.start.add(there)));
            };
            splat(padded(len) - LINE, 0);
            if across == 0 && columns > 1 {
                // A row's last line spills into the next row, which is written after it.
                let spilling = ((padded(len) + columns).saturating_sub(padded(columns)) / columns).min(rows);
                for y in 0..spilling {
                    (0..columns).step_by(LINE).for_each(|x| splat(y * columns + x, y * down));
                }
                for y in spilling..rows {
                    (0..columns).for_each(|x| *value.add(y * columns + x) = *self.start.add(y * down));
                }
            } else if across == 1 && down == 0 {
                value.copy_from_nonoverlapping(self.start, columns);
                let mut done = columns;
                while done < len {
                    value.add(done).copy_from_nonoverlapping(value, done.min(len - done));
                    done *= 2;
                }
            } else {
                copy(simd, *self, self.dense(value));
            }
        }
    }

    /// Copies `value` to the tile.
    ///
    /// # Safety
    /// Every element may be written, and `value` is other memory, with as many.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, simd: S, value: *const f32) {
        // SAFETY: the caller vouches for both sides.
        unsafe { copy(simd, self.dense(value.cast_mut()), *self) };
    }
}

/// # Safety
/// The views have one size and are apart. The first may be read, and the second written.
#[inline(always)]
unsafe fn copy<S: Simd>(simd: S, from: View, to: View) {
    let [rows, columns] = from.size;
    // SAFETY: every place is within both views.
    unsafe {
        if from.is_dense() && to.is_dense() {
            to.start.copy_from_nonoverlapping(from.start, rows * columns);
        } else if from.strides[1] == 1 && to.strides[1] == 1 && columns >= LINE / 2 {
            (0..rows).for_each(|y| to.at(y, 0).copy_from_nonoverlapping(from.at(y, 0), columns));
        } else if from.strides[0] == 1 && to.strides[1] == 1 {
            transpose(simd, from, to);
        } else if from.strides[1] == 1 && to.strides[0] == 1 {
            transpose(simd, from.transposed(), to.transposed());
        } else {
            copy_elements(from, to, 0..columns);
        }
    }
}

/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn copy_elements(from: View, to: View, columns: Range<usize>) {
    let rows = 0..from.size[0];
    // SAFETY: every place is within both views.
    let copy = |y, x| unsafe { *to.at(y, x) = *from.at(y, x) };
    // The inner loop is the long one.
    if columns.len() < LINE / 2 {
        columns.for_each(|x| rows.clone().for_each(|y| copy(y, x)));
    } else {
        rows.for_each(|y| columns.clone().for_each(|x| copy(y, x)));
    }
}

/// From dense columns to dense rows, in squares of the vectors that every instruction set has.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub(in crate::cpu) unsafe fn transpose<S: Simd>(simd: S, from: View, to: View) {
    const SIDE: usize = 4;
    let [rows, columns] = from.size;
    let [whole_rows, whole_columns] = from.size.map(|size| size - size % SIDE);
    // SAFETY: every place is within both views.
    unsafe {
        for x in (0..whole_columns).step_by(SIDE) {
            for y in (0..whole_rows).step_by(SIDE) {
                let mut square = [f32x4::splat(simd, 0.0); SIDE];
                for (at, column) in square.iter_mut().enumerate() {
                    *column = f32x4::load_array_ref(simd, &*from.at(y, x + at).cast());
                }
                for _ in 0..SIDE.ilog2() {
                    let [a, b, c, d] = square;
                    square = [a.zip_low(c), a.zip_high(c), b.zip_low(d), b.zip_high(d)];
                }
                for (at, row) in square.iter().enumerate() {
                    row.store_array(&mut *to.at(y + at, x).cast());
                }
            }
        }
        for y in whole_rows..rows {
            for x in (0..whole_columns).step_by(SIDE) {
                f32x4::from_fn(simd, |at| *from.at(y, x + at)).store_array(&mut *to.at(y, x).cast());
            }
        }
        copy_elements(from, to, whole_columns..columns);
    }
}
