//! The micro-kernel: a block of sums in registers.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use fearless_simd::prelude::*;

use super::{Product, Results};
use crate::cpu::ahead::Ahead;
use crate::cpu::simd::{LINE, opaque, prefetch};

/// The terms that go with one line of prefetching. That is about the rate at which one core can read memory.
const STRIDE: usize = 4;

impl Product<'_> {
    /// # Safety
    /// As for [`Product::block`], for each of `starts`.
    #[inline(always)]
    pub(super) unsafe fn panel<S: Simd>(
        self,
        simd: S,
        height: usize,
        mut starts: &[usize],
        mut results: Results,
        ahead: &mut Ahead,
    ) {
        while !starts.is_empty() {
            // Eight rows are better done as four and four than as six and two.
            let rows = height.min(if starts.len() <= 8 && starts.len() > 6 { 4 } else { starts.len() });
            let (now, later) = starts.split_at(rows);
            macro_rules! of_height {
                ($vectors:literal) => {
                    match rows {
                        5.. => self.block::<S, 6, $vectors>(simd, now, results, ahead),
                        3.. => self.block::<S, 4, $vectors>(simd, now, results, ahead),
                        _ => self.block::<S, 2, $vectors>(simd, now, results, ahead),
                    }
                };
            }
            // SAFETY: passed on from the caller.
            unsafe {
                match (S::f32s::LEN, self.width / S::f32s::LEN) {
                    (16, 1) => of_height!(1),
                    (16, 2) | (8, _) => of_height!(2),
                    (16, 3) => of_height!(3),
                    _ => of_height!(4),
                }
            }
            starts = later;
            results.start = results.start.wrapping_add(rows * results.step);
        }
    }

    /// Up to `R` rows times a panel of `V` vectors.
    ///
    /// # Safety
    /// The walk from each start stays in `left`, `right` has `V` vectors for each term, and `results` has a row for
    /// each start, with no more columns than that.
    #[inline(always)]
    unsafe fn block<S: Simd, const R: usize, const V: usize>(
        self,
        simd: S,
        starts: &[usize],
        results: Results,
        ahead: &mut Ahead,
    ) {
        let lanes = S::f32s::LEN;
        // SAFETY: the caller's promises cover each address. A missing row repeats the last, and is not stored.
        unsafe {
            let mut rows = [self.left.as_ptr(); R];
            for (index, row) in rows.iter_mut().enumerate() {
                *row = row.add(*starts.get_unchecked(index.min(starts.len() - 1)));
                for line in 0..V * lanes / LINE {
                    prefetch(results.start.wrapping_add((R + index) * results.step + line * LINE));
                }
            }
            let mut right = self.right.as_ptr();
            let mut totals = [[S::f32s::splat(simd, 0.0); V]; R];
            let current = ahead.current();
            let mut cursor = *current;
            for run in 0..self.walk.runs {
                let mut at = run * self.walk.run_step;
                macro_rules! add_terms {
                    ($count:expr) => {
                        for _ in 0..$count {
                            let columns = from_raw_parts(right, V * lanes);
                            for row in 0..R {
                                let factor = S::f32s::splat(simd, *rows[row].add(at));
                                for column in 0..V {
                                    let values = S::f32s::from_slice(simd, &columns[column * lanes..][..lanes]);
                                    totals[row][column] = values.mul_add(factor, totals[row][column]);
                                }
                            }
                            at = opaque(at + self.walk.step);
                            right = right.add(V * lanes);
                        }
                    };
                }
                for _ in 0..self.walk.len / STRIDE {
                    cursor.fetch();
                    add_terms!(STRIDE);
                }
                add_terms!(self.walk.len % STRIDE);
            }
            *current = cursor;
            results.store(simd, totals, starts.len(), self.add);
        }
    }
}

impl Results<'_> {
    /// # Safety
    /// There are `rows` rows, which is `R` or one fewer.
    #[inline(always)]
    unsafe fn store<S: Simd, const R: usize, const V: usize>(
        self,
        simd: S,
        mut totals: [[S::f32s; V]; R],
        rows: usize,
        add: bool,
    ) {
        let lanes = S::f32s::LEN;
        let zero = S::f32s::splat(simd, 0.0);
        let mut spilled = [[zero; V]; R];
        macro_rules! each {
            (|$row:ident, $column:ident| $body:expr) => {
                for $row in 0..R {
                    for $column in 0..V {
                        if $row + 1 < R || $row < rows {
                            $body
                        }
                    }
                }
            };
        }
        // SAFETY: only the columns of those rows are touched, any bias is as long, and a vector is laid out as an
        // array.
        unsafe {
            if self.columns < V * lanes {
                each!(|row, column| spilled[row][column] = totals[row][column]);
                for (row, sums) in spilled[..rows].iter().enumerate() {
                    let y = from_raw_parts_mut(self.start.add(row * self.step), self.columns);
                    self.epilogue.finish(simd, from_raw_parts(sums.as_ptr().cast(), V * lanes), add, y);
                }
                return;
            }
            std::hint::assert_unchecked(!self.start.is_null());
            let place = |row, column| from_raw_parts_mut(self.start.add(row * self.step).add(column * lanes), lanes);
            if add {
                each!(|row, column| totals[row][column] += S::f32s::from_slice(simd, place(row, column)));
            }
            if !self.epilogue.bias.is_empty() {
                let bias = |column| from_raw_parts(self.epilogue.bias.as_ptr().add(column * lanes), lanes);
                each!(|row, column| totals[row][column] += S::f32s::from_slice(simd, bias(column)));
            }
            if self.epilogue.relu {
                each!(|row, column| {
                    totals[row][column] = totals[row][column].simd_le(zero).select(zero, totals[row][column]);
                });
            }
            if let Some(tail) = self.epilogue.tail {
                let place = |row: usize| self.start.add(row.min(rows - 1) * self.step).cast_const();
                tail.apply(
                    simd,
                    &mut totals,
                    self.epilogue.first,
                    place,
                    #[inline(always)]
                    |from| S::f32s::from_slice(simd, &from[..lanes]),
                );
            }
            each!(|row, column| totals[row][column].store_slice(place(row, column)));
        }
    }
}
