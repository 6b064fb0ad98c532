//! Sums of columns. A few terms at a time are summed in `f32` and the rest in `f64`, so that a sum's length costs
//! no accuracy.

use fearless_simd::{f32x16, prelude::*};

use super::simd::{Span, each_line, with_simd};
use super::team::{GRAIN, Limits, Shared, Team, block, part};
use crate::geometry::product;

/// The columns that one task folds.
const COLUMNS: usize = 1024;
/// The floats of each operand that are gone through out of order, while the next as many are fetched.
const BLOCK: usize = 2048;
/// The terms that are summed in `f32`.
pub(super) const FEW: usize = 8;

/// The parts that the rows may be cut into when there are too few columns to occupy the threads.
fn most_parts(limits: Limits, columns: usize) -> usize {
    (limits.tasks() / columns.div_ceil(COLUMNS)).max(1)
}

/// Room for each part's totals, of which a column has at most two.
pub(super) fn scratch_floats(limits: Limits, columns: usize) -> usize {
    match most_parts(limits, columns) {
        1 => 0,
        parts => product([parts, columns, size_of::<[f64; 2]>() / size_of::<f32>()]),
    }
}

/// The terms of `N` sums over the same array.
pub(super) trait Terms<const N: usize>: Copy + Sync {
    /// Those of up to a line of elements, which lie in `columns`.
    fn terms<S: Simd>(self, simd: S, elements: Span, columns: Span) -> [f32x16<S>; N];

    /// Asks for an element's operands early. It may be past the end.
    fn prefetch(self, element: usize);
}

fn plus<const N: usize>(a: [f64; N], b: [f64; N]) -> [f64; N] {
    std::array::from_fn(|index| a[index] + b[index])
}

/// Sums each column of a matrix, and gives `finish` its number and its totals.
pub(super) fn sum<const N: usize>(
    team: Team,
    [height, width]: [usize; 2],
    scratch: &mut [f32],
    terms: impl Terms<N>,
    finish: &(dyn Fn(usize, [f64; N]) + Sync),
) {
    let cost = height * width.min(COLUMNS);
    let parts = most_parts(team.limits, width).min(cost.div_ceil(2 * GRAIN)).min(height);
    // SAFETY: any bits are a valid `f64`.
    let partial = unsafe { scratch.align_to_mut::<[f64; N]>().1 };
    let shared = Shared::new(partial);
    team.split(width.div_ceil(COLUMNS) * parts, cost / parts, &|tasks| {
        let mut totals = [[0.0; N]; COLUMNS];
        for task in tasks {
            let rows = part(task % parts, parts, height);
            let columns = block(task / parts, COLUMNS, width);
            let totals = &mut totals[..columns.len()];
            totals.fill([0.0; N]);
            let size = [rows.len(), width];
            with_simd!(team.simd, |simd| add_rows(simd, terms, rows.start * width, size, columns.start, totals));
            if parts == 1 {
                columns.zip(totals).for_each(|(column, total)| finish(column, *total));
            } else {
                // SAFETY: each task has its own columns of its own part.
                unsafe { shared.part(task % parts * width + columns.start, totals.len()) }.copy_from_slice(totals);
            }
        }
    });
    for column in (0..width).take_while(|_| parts > 1) {
        finish(column, (0..parts).map(|piece| partial[piece * width + column]).fold([0.0; N], plus));
    }
}

/// Takes in the columns from `first` on of a matrix that starts at element `start`.
#[inline(always)]
fn add_rows<S: Simd, const N: usize>(
    simd: S,
    terms: impl Terms<N>,
    start: usize,
    [rows, width]: [usize; 2],
    first: usize,
    totals: &mut [[f64; N]],
) {
    let height = (BLOCK / width).max(1).next_multiple_of(FEW);
    for rows in (0..rows.div_ceil(height)).map(|index| block(index, height, rows)) {
        let mut next = start + rows.end * width + first;
        each_line!(once, totals.len(), |span| {
            let (columns, mut wide) = (span.after(first), [[0.0; LINE]; N]);
            for few in rows.clone().step_by(FEW) {
                let mut narrow = [f32x16::splat(simd, 0.0); N];
                for row in few..rows.end.min(few + FEW) {
                    terms.prefetch(if width <= COLUMNS {
                        next
                    } else {
                        start + (row + height) * width + columns.start
                    });
                    next += LINE;
                    let terms = terms.terms(simd, columns.after(start + row * width), columns);
                    for index in 0..N {
                        narrow[index] += terms[index];
                    }
                }
                for (wide, narrow) in wide.iter_mut().zip(narrow) {
                    wide.iter_mut().zip(*narrow).for_each(|(total, term)| *total += f64::from(term));
                }
            }
            for (lane, total) in totals[span.start..][..span.len].iter_mut().enumerate() {
                *total = plus(*total, std::array::from_fn(|index| wide[index][lane]));
            }
        });
    }
}

/// Whether `value` takes the lead from an earlier `best`.
#[inline(always)]
pub(super) fn beats(value: f32, best: f32) -> bool {
    (value > best) | (value.is_nan() & !best.is_nan())
}
