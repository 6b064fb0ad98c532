//! The register-tiled product behind every dense layer.
//!
//! The left factor is never packed: its elements are broadcast from wherever they lie, so its rows may be overlapping
//! patches of an image. The right factor comes in [`panels`].

mod block;

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use fearless_simd::{f32x16, prelude::*};

use super::ahead::Ahead;
use super::simd::{LINE, Span, Variant, opaque, padded, with_simd};
use super::source::Epilogue;
use super::team::block;

/// The floats of the right factor that stay in the L1 cache while the left one's rows go by.
const CACHED: usize = 6 << 10;
/// The terms of a matrix product that are summed in one go even if their panel overflows that. Reading it in order from
/// the L2 cache costs less than storing and loading the sums again.
const LONG: usize = 256;
/// The rows that go by: enough that fetching those floats from further out is a small part of the time.
pub(super) const BAND: usize = 48;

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
            if !self.add {
                sums.fill(0.0);
            }
            return;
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
            // A matrix product's pieces, and so its rounding, must not depend on how its columns were shared out.
            let most = if runs == 1 { LONG.max(CACHED / panel) } else { CACHED / width };
            let [piece_runs, piece_len] =
                if len <= most { [runs.min(most / len), len] } else { [1, len.div_ceil(len.div_ceil(most))] };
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
}
