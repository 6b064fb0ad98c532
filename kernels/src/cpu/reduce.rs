//! Folds along an axis. Sums are kept in `f64`, so that their length costs no accuracy.

use super::simd::with_simd;
use super::team::{GRAIN, Limits, Shared, Team, block, part, product, unravel};
use crate::Reduction;

/// The columns that one task folds.
const COLUMNS: usize = 256;

/// The parts that the folded axis may be cut into when there are too few columns to occupy the threads.
fn most_parts(limits: Limits, outer: usize, inner: usize) -> usize {
    (limits.tasks() / product([outer, inner.div_ceil(COLUMNS)])).max(1)
}

/// The scratch that [`fold`] needs, in floats.
pub(super) fn fold_floats<T>(limits: Limits, outer: usize, inner: usize) -> usize {
    match most_parts(limits, outer, inner) {
        1 => 0,
        parts => product([parts, outer, inner, size_of::<T>() / size_of::<f32>()]),
    }
}

/// A running result, made of numbers alone, so that any bits are a valid one.
pub(super) trait Total: Copy + Send + Sync {}
impl Total for f64 {}
impl Total for [f64; 2] {}

/// Folds the middle axis of `[outer, len, inner]`. `add(totals, at, column)` takes in one row's elements from flat
/// index `at`, which is in `column`. `merge` joins an earlier total and a later one, and `finish` gets each result with
/// its flat index.
pub(super) fn fold<T: Total>(
    team: Team,
    [outer, len, inner]: [usize; 3],
    scratch: &mut [f32],
    zero: T,
    add: impl Fn(&mut [T], usize, usize) + Sync,
    merge: impl Fn(T, T) -> T + Sync,
    finish: &(dyn Fn(usize, T) + Sync),
) {
    let rows = |index: usize, rows: std::ops::Range<usize>, first: usize, totals: &mut [T]| {
        with_simd!(team.simd, |_| for row in rows {
            add(totals, (index * len + row) * inner + first, first);
        });
    };
    fold_rows(team, [outer, len, inner], scratch, zero, &rows, &merge, finish);
}

/// Takes some rows of one outer index into the totals of the columns from a given one on.
type AddRows<'a, T> = &'a (dyn Fn(usize, std::ops::Range<usize>, usize, &mut [T]) + Sync);

fn fold_rows<T: Total>(
    team: Team,
    [outer, len, inner]: [usize; 3],
    scratch: &mut [f32],
    zero: T,
    add: AddRows<T>,
    merge: &dyn Fn(T, T) -> T,
    finish: &(dyn Fn(usize, T) + Sync),
) {
    let cost = len * inner.min(COLUMNS);
    let parts = most_parts(team.limits, outer, inner).min(cost.div_ceil(2 * GRAIN)).min(len);
    // SAFETY: any bits are a valid `Total`.
    let partial = unsafe { scratch.align_to_mut::<T>().1 };
    let (grid, shared) = ([outer, inner.div_ceil(COLUMNS), parts], Shared::new(partial));
    team.split(product(grid), cost / parts, &|tasks| {
        let mut totals = [zero; COLUMNS];
        for [index, strip, piece] in tasks.map(|task| unravel(task, grid)) {
            let columns = block(strip, COLUMNS, inner);
            let (totals, first) = (&mut totals[..columns.len()], index * inner + columns.start);
            totals.fill(zero);
            add(index, part(piece, parts, len), columns.start, totals);
            if parts == 1 {
                totals.iter().zip(first..).for_each(|(&total, at)| finish(at, total));
            } else {
                // SAFETY: each task has its own columns of its own part.
                unsafe { shared.part(piece * outer * inner + first, totals.len()) }.copy_from_slice(totals);
            }
        }
    });
    for at in (0..outer * inner).take_while(|_| parts > 1) {
        finish(at, (0..parts).map(|piece| partial[piece * outer * inner + at]).fold(zero, merge));
    }
}

pub(super) fn scratch_floats(limits: Limits, [outer, _, inner]: [usize; 3]) -> usize {
    fold_floats::<[f64; 2]>(limits, outer, inner)
}

/// Whether `value` takes the lead from an earlier `best`.
#[inline(always)]
pub(super) fn beats<T: PartialOrd + Copy>(value: T, best: T) -> bool {
    #[expect(clippy::eq_op, clippy::neg_cmp_op_on_partial_ord, reason = "a NaN beats every number, and stays")]
    return !(value <= best) & (best == best);
}

/// An `ArgMax` is written as the bits of a `u32`.
pub(super) fn run(team: Team, reduction: Reduction, shape: [usize; 3], x: &[f32], y: &mut [f32], scratch: &mut [f32]) {
    let ([_, len, inner], y) = (shape, Shared::new(y));
    // SAFETY: each result is finished once.
    let write = |at, value: f32| unsafe { y.part(at, 1)[0] = value };
    match reduction {
        Reduction::Sum(factor) => {
            sum(team, shape, x, scratch, |x| x, &|at, sum| write(at, (sum * f64::from(factor.0)) as f32))
        }
        Reduction::SumOfSquares => sum(team, shape, x, scratch, |x| x * x, &|at, sum| write(at, sum as f32)),
        Reduction::Max | Reduction::ArgMax => {
            let lead = |best: [f64; 2], next: [f64; 2]| if beats(next[0], best[0]) { next } else { best };
            let add = |index: usize, rows: std::ops::Range<usize>, first: usize, totals: &mut [[f64; 2]]| {
                for row in rows {
                    for (best, &x) in totals.iter_mut().zip(&x[(index * len + row) * inner + first..]) {
                        *best = lead(*best, [x.into(), row as f64]);
                    }
                }
            };
            fold_rows(team, shape, scratch, [f64::NEG_INFINITY, 0.0], &add, &lead, &|at, [value, row]| {
                write(at, if reduction == Reduction::Max { value as f32 } else { f32::from_bits(row as u32) });
            });
        }
    }
}

fn sum(
    team: Team,
    shape: [usize; 3],
    x: &[f32],
    scratch: &mut [f32],
    term: impl Fn(f64) -> f64 + Sync,
    finish: &(dyn Fn(usize, f64) + Sync),
) {
    let add = |totals: &mut [f64], x: &[f32]| totals.iter_mut().zip(x).for_each(|(total, &x)| *total += term(x.into()));
    let [_, len, 1] = shape else {
        return fold(team, shape, scratch, 0.0, |totals, at, _| add(totals, &x[at..]), |a, b| a + b, finish);
    };
    // A single column is summed in lanes, so that the additions do not wait for each other.
    let add_rows = |index: usize, rows: std::ops::Range<usize>, _, totals: &mut [f64]| {
        let ((lines, rest), mut lanes) = (x[index * len..][rows].as_chunks::<16>(), [0.0; 16]);
        with_simd!(team.simd, |_| lines.iter().for_each(|line| add(&mut lanes, line)));
        add(&mut lanes, rest);
        totals[0] = lanes.iter().sum();
    };
    fold_rows(team, shape, scratch, 0.0, &add_rows, &|a, b| a + b, finish);
}
