//! The register-tiled product behind every dense layer.
//!
//! The left factor is never packed: its elements are broadcast from wherever they lie, so its rows may be overlapping
//! patches of an image. The right factor comes in [`panels`].

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use fearless_simd::{f32x16, prelude::*};

use super::ahead::Ahead;
use super::simd::{LINE, Span, Variant, opaque, padded, prefetch, with_simd};
use super::source::Epilogue;
use super::team::block;

/// The floats of the right factor that stay in the L1 cache while the left one's rows go by.
const CACHED: usize = 6 << 10;
/// The rows that go by: enough that fetching those floats from further out is a small part of the time.
pub(super) const BAND: usize = 48;
/// The terms that go with one line of prefetching. That is about the rate at which one core can read memory.
const STRIDE: usize = 4;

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

/// Where a product's rows go.
#[derive(Clone, Copy)]
pub(super) struct Results<'a> {
    pub start: *mut f32,
    /// From one row to the next.
    pub step: usize,
    /// The columns that are stored.
    pub columns: usize,
    pub epilogue: Epilogue<'a>,
}

impl Product<'_> {
    /// Makes a row of `sums` for each row of the left factor. Those start at `i * steps[0] + j * steps[1] +
    /// k * steps[2]`, for every `[i, j, k]` below `counts`.
    /// Some of `ahead` is fetched meanwhile.
    pub fn run(self, variant: Variant, counts: [usize; 3], steps: [usize; 3], sums: &mut [f32], ahead: &mut Ahead) {
        let sums = &mut sums[..counts.iter().product::<usize>() * self.width];
        if self.walk.runs * self.walk.len == 0 {
            return if self.add {
            } else {
                sums.fill(0.0)
            };
        }
        let results =
            Results { start: sums.as_mut_ptr(), step: self.width, columns: self.width, epilogue: Epilogue::default() };
        // SAFETY: `sums` has all those rows.
        unsafe { self.write(variant, counts, steps, results, ahead) };
    }

    /// [`Product::run`] for rows that may be part of a larger matrix. There is at least one term.
    ///
    /// # Safety
    /// `results` has a row for each row of the left factor, which nothing else uses meanwhile.
    pub unsafe fn write(
        self,
        variant: Variant,
        counts: [usize; 3],
        steps: [usize; 3],
        mut results: Results,
        ahead: &mut Ahead,
    ) {
        let Walk { runs, run_step, len, step } = self.walk;
        let last_row: usize = (0..3).map(|axis| (counts[axis] - 1) * steps[axis]).sum();
        assert!(last_row + (runs - 1) * run_step + (len - 1) * step < self.left.len());
        assert!(runs * len * self.width <= self.right.len() && self.width == padded(results.columns));
        assert!(results.epilogue.bias.is_empty() || results.epilogue.bias.len() >= results.columns);

        let mut rows: usize = counts.iter().product();
        let mut starts = [0; BAND + 2];
        let mut place = [0; 3];
        with_simd!(variant, |simd| while rows > 0 {
            let starts = &mut starts[..if rows <= BAND + 2 { rows } else { BAND }];
            let mut listed = 0;
            while listed < starts.len() {
                let [i, j, k] = place;
                let count = (counts[2] - k).min(starts.len() - listed);
                let mut start = i * steps[0] + j * steps[1] + k * steps[2];
                for entry in &mut starts[listed..][..count] {
                    *entry = start;
                    start = opaque(start + steps[2]);
                }
                listed += count;
                place = match () {
                    () if k + count < counts[2] => [i, j, k + count],
                    () if j + 1 < counts[1] => [i, j + 1, 0],
                    () => [i + 1, 0, 0],
                };
            }
            // SAFETY: the factors' bounds were checked above, and the caller vouches for the results.
            unsafe {
                match self.lanewise {
                    true => self.lanes(simd, starts, from_raw_parts_mut(results.start, starts.len() * LINE)),
                    false => self.sweep(simd, variant.registers, starts, results, ahead),
                }
            }
            results.start = results.start.wrapping_add(starts.len() * results.step);
            rows -= starts.len();
        });
    }

    /// Passes some rows over each piece of the right factor in turn.
    ///
    /// # Safety
    /// The walk from each start stays in `left`, `right` is whole, and `results` has a row for each start.
    #[inline(always)]
    unsafe fn sweep<S: Simd>(
        self,
        simd: S,
        [height, panel]: [usize; 2],
        starts: &[usize],
        results: Results,
        ahead: &mut Ahead,
    ) {
        let Walk { runs, run_step, len, step } = self.walk;
        let mut column = 0;
        while column < self.width {
            let width = panel.min(self.width - column);
            let [piece_runs, piece_len] = match () {
                () if runs * len * width <= CACHED => [runs, len],
                () if len * width <= CACHED => [CACHED / (len * width), len],
                () => [1, len.div_ceil(len.div_ceil(CACHED / width))],
            };
            let [mut run, mut term] = [0, 0];
            while run < runs {
                let piece = Product {
                    left: &self.left[run * run_step + term * step..],
                    walk: Walk { runs: piece_runs.min(runs - run), len: piece_len.min(len - term), ..self.walk },
                    right: &self.right[column * runs * len + (run * len + term) * width..],
                    add: self.add || run + term > 0,
                    width,
                    ..self
                };
                [run, term] = if term + piece_len < len { [run, term + piece_len] } else { [run + piece_runs, 0] };
                let results = Results {
                    start: results.start.wrapping_add(column),
                    columns: width.min(results.columns - column),
                    epilogue: if run < runs { Epilogue::default() } else { results.epilogue.after(column) },
                    ..results
                };
                // SAFETY: the piece lies within the whole.
                unsafe { piece.panel(simd, height, starts, results, ahead) };
            }
            column += panel;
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
    unsafe fn panel<S: Simd>(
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

    /// The micro-kernel: up to `R` rows times a panel of `V` vectors.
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
        // SAFETY: only the columns of those rows are touched, any bias is as long, and a vector is laid out as an array.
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
            each!(|row, column| totals[row][column].store_slice(place(row, column)));
        }
    }
}
