//! The register-tiled product behind every dense layer.
//!
//! The left factor is never packed: its elements are broadcast from wherever they lie, so its rows may be overlapping
//! patches of an image. The right factor comes in [`panels`].

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::simd::{LINE, Span, Variant, padded, with_simd};
use super::team::block;

/// The floats of the right factor that stay in the L1 cache while the left one's rows go by.
const CACHED: usize = 6 << 10;
/// The rows that go by.
pub(super) const ROWS: usize = 384;

/// Where the terms of a row of the left factor lie, from the row's start: in `runs` runs of `len` terms.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    pub runs: usize,
    pub run_step: usize,
    pub len: usize,
    pub step: usize,
}

impl Walk {
    pub fn straight(len: usize, step: usize) -> Self {
        Self { runs: 1, run_step: 0, len, step }
    }
}

/// Cuts a right factor, `[depth, columns]`, into the panels that it is stored as: their columns, and their values,
/// which are row-major with rows padded to whole lines. The padding is set to zero.
pub(super) fn panels(
    simd: Variant,
    right: &mut [f32],
    [depth, columns]: [usize; 2],
) -> impl Iterator<Item = (Range<usize>, &mut [f32])> {
    let width = simd.registers[1];
    right[..depth * padded(columns)].chunks_mut(depth * width).enumerate().map(move |(index, panel)| {
        let columns = block(index, width, columns);
        if columns.len() != padded(columns.len()) {
            panel.fill(0.0);
        }
        (columns, panel)
    })
}

/// One product: `left`, read along `walk`, times `right`.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub left: &'a [f32],
    pub walk: Walk,
    pub right: &'a [f32],
    /// The columns of `right` and of the sums, in whole lines.
    pub width: usize,
    /// Whether to add to the sums rather than set them.
    pub add: bool,
    /// Whether each term of `left` is a line, with a value for each column. `width` is then one line.
    pub lanewise: bool,
}

impl Product<'_> {
    /// Makes a row of `sums` for each row of the left factor. Those start at `i * steps[0] + j * steps[1] +
    /// k * steps[2]`, for every `[i, j, k]` below `counts`.
    pub fn run(self, variant: Variant, counts: [usize; 3], steps: [usize; 3], sums: &mut [f32]) {
        let (Walk { runs, run_step, len, step }, rows) = (self.walk, counts.iter().product::<usize>());
        if runs * len == 0 {
            return if self.add {
            } else {
                sums[..rows * self.width].fill(0.0)
            };
        }
        let last_row: usize = (0..3).map(|axis| (counts[axis] - 1) * steps[axis]).sum();
        assert!(last_row + (runs - 1) * run_step + (len - 1) * step < self.left.len());
        assert!(runs * len * self.width <= self.right.len() && self.width == padded(self.width));

        let (mut starts, mut listed, mut done) = ([0; ROWS], 0, 0);
        for first in (0..counts[0]).flat_map(|i| (0..counts[1]).map(move |j| i * steps[0] + j * steps[1])) {
            for k in 0..counts[2] {
                starts[listed] = first + k * steps[2];
                listed += 1;
                if listed == ROWS || done + listed == rows {
                    self.sweep(variant, &starts[..listed], &mut sums[done * self.width..][..listed * self.width]);
                    (done, listed) = (done + listed, 0);
                }
            }
        }
    }

    /// Passes the rows over each piece of the right factor in turn. `run` has checked the bounds.
    fn sweep(self, variant: Variant, starts: &[usize], sums: &mut [f32]) {
        let ([height, panel], Walk { runs, run_step, len, step }) = (variant.registers, self.walk);
        if self.lanewise {
            return with_simd!(variant, |simd| self.lanes(simd, starts, sums));
        }
        for column in (0..self.width).step_by(panel) {
            let width = panel.min(self.width - column);
            let piece_len = len.div_ceil(len.div_ceil(CACHED / width));
            let piece_runs = if piece_len < len { 1 } else { CACHED / width / len };
            for run in (0..runs).step_by(piece_runs) {
                for term in (0..len).step_by(piece_len) {
                    let piece = Product {
                        left: &self.left[run * run_step + term * step..],
                        walk: Walk { runs: piece_runs.min(runs - run), len: piece_len.min(len - term), ..self.walk },
                        right: &self.right[column * runs * len + (run * len + term) * width..],
                        add: self.add || run + term > 0,
                        ..self
                    };
                    // SAFETY: the piece lies within the whole, and `sums` has a row for each start.
                    with_simd!(variant, |simd| unsafe {
                        piece.panel(simd, [height, width], starts, &mut sums[column..])
                    });
                }
            }
        }
    }

    #[inline(always)]
    fn lanes<S: Simd>(self, simd: S, starts: &[usize], sums: &mut [f32]) {
        let (Walk { runs, run_step, len, step }, line) = (self.walk, Span { start: 0, len: LINE });
        for (start, sums) in starts.iter().zip(sums.chunks_exact_mut(LINE)) {
            let mut total = f32x16::splat(simd, 0.0);
            for run in 0..runs {
                for term in 0..len {
                    let left = line.after(start + run * run_step + term * step).load(simd, self.left);
                    total = left.mul_add(line.after((run * len + term) * LINE).load(simd, self.right), total);
                }
            }
            line.store(if self.add { total + line.load(simd, sums) } else { total }, sums);
        }
    }

    /// # Safety
    /// As for [`Product::block`], for each of `starts`.
    #[inline(always)]
    unsafe fn panel<S: Simd>(self, simd: S, [height, width]: [usize; 2], mut starts: &[usize], sums: &mut [f32]) {
        let mut sums = sums.as_mut_ptr();
        while !starts.is_empty() {
            // Eight rows are better done as four and four than as six and two.
            let rows = height.min(if starts.len() <= 8 && starts.len() > 6 { 4 } else { starts.len() });
            let (now, later) = starts.split_at(rows);
            macro_rules! of_height {
                ($vectors:literal) => {
                    match rows {
                        5.. => self.block::<S, 6, $vectors>(simd, now, sums),
                        3.. => self.block::<S, 4, $vectors>(simd, now, sums),
                        _ => self.block::<S, 2, $vectors>(simd, now, sums),
                    }
                };
            }
            // SAFETY: passed on from the caller.
            unsafe {
                match (S::f32s::LEN, width / S::f32s::LEN) {
                    (16, 1) => of_height!(1),
                    (16, 2) | (8, _) => of_height!(2),
                    (16, 3) => of_height!(3),
                    _ => of_height!(4),
                }
            }
            (starts, sums) = (later, sums.wrapping_add(rows * self.width));
        }
    }

    /// The micro-kernel: up to `R` rows times a panel of `V` vectors.
    ///
    /// # Safety
    /// The walk from each start stays in `left`, `right` has `V` vectors for each term, and `sums` has as many in each
    /// row, `width` apart.
    #[inline(always)]
    unsafe fn block<S: Simd, const R: usize, const V: usize>(self, simd: S, starts: &[usize], sums: *mut f32) {
        let lanes = S::f32s::LEN;
        // SAFETY: the caller's promises cover each address. A missing row repeats the last, and is not stored.
        unsafe {
            let mut rows = [self.left.as_ptr(); R];
            for (index, row) in rows.iter_mut().enumerate() {
                *row = row.add(*starts.get_unchecked(index.min(starts.len() - 1)));
            }
            let mut right = self.right.as_ptr();
            let mut totals = [[S::f32s::splat(simd, 0.0); V]; R];
            for run in 0..self.walk.runs {
                let mut at = run * self.walk.run_step;
                for _ in 0..self.walk.len {
                    let columns = std::slice::from_raw_parts(right, V * lanes);
                    for row in 0..R {
                        let factor = S::f32s::splat(simd, *rows[row].add(at));
                        for column in 0..V {
                            let values = S::f32s::from_slice(simd, &columns[column * lanes..][..lanes]);
                            totals[row][column] = values.mul_add(factor, totals[row][column]);
                        }
                    }
                    (at, right) = (at + self.walk.step, right.add(V * lanes));
                }
            }
            for (row, totals) in totals.into_iter().enumerate() {
                if row + 1 < R || row < starts.len() {
                    for (column, total) in totals.into_iter().enumerate() {
                        let sums = std::slice::from_raw_parts_mut(sums.add(row * self.width + column * lanes), lanes);
                        if self.add { total + S::f32s::from_slice(simd, sums) } else { total }.store_slice(sums);
                    }
                }
            }
        }
    }
}
