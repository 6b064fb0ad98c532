//! Matrix products and dense layers. A task makes one block of the result, and packs what it needs as it goes.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::multiply::{Product, Walk, panels};
use super::simd::{LINE, padded, with_simd};
use super::source::{Epilogue, Mask, Source};
use super::team::{Limits, Shared, Team, block, part, unravel};
use crate::Matmul;
use crate::geometry::product;

/// The longest side of a block, for which three squares fit in a thread's scratch.
fn side(limits: Limits) -> usize {
    ((limits.floats_each() * 2 / 3).isqrt() / 64 * 64).clamp(2 * LINE, 192)
}

/// One thread's floats for a block of each factor and of the result, where `[m, n, k]` bounds the product.
fn areas(limits: Limits, sizes: [usize; 3]) -> [usize; 3] {
    let [m, n, k] = sizes.map(|size| padded(size.min(side(limits))));
    [m * k, k * n, m * n]
}

pub(super) fn scratch_floats(limits: Limits, &Matmul { m, n, k, .. }: &Matmul) -> usize {
    product([limits.threads, areas(limits, [m, n, k]).iter().sum()])
}

/// `c = epilogue(mask(a) × b)`.
pub(super) fn run(
    team: Team,
    shape: &Matmul,
    (a, mask): (&[f32], Mask),
    b: &[f32],
    epilogue: Epilogue,
    c: &mut [f32],
    scratch: &mut [f32],
) {
    let &Matmul { batch, m, n, k, transposed } = shape;
    let (side, areas) = (side(team.limits), areas(team.limits, [m, n, k]));
    let depth = padded(k.div_ceil(k.div_ceil(side))).min(side);
    // Smaller blocks make more tasks, as long as each is still worth waking a thread for.
    let wanted = team.limits.tasks().min(product([batch, m, n, k]) >> 18);
    let (mut bands, mut width) = (m.div_ceil(side), side);
    while batch * bands * n.div_ceil(width) < wanted {
        match width {
            65.. => width -= 64,
            _ if m / bands >= 96 => bands *= 2,
            33.. => width = 32,
            _ => break,
        }
    }
    let (grid, c) = ([batch, bands, n.div_ceil(width)], Shared::new(c));
    team.share(product(grid), scratch, areas.iter().sum(), &|task, scratch| {
        let [index, band, strip] = unravel(task, grid);
        let (rows, columns) = (part(band, bands, m), block(strip, width, n));
        let (a, b, width) = (&a[index * m * k..][..m * k], &b[index * k * n..][..k * n], padded(columns.len()));
        let (staged, scratch) = scratch.split_at_mut(areas[0]);
        let (right, sums) = scratch.split_at_mut(areas[1]);
        for terms in (0..k.div_ceil(depth)).map(|index| block(index, depth, k)) {
            for (within, panel) in panels(team.simd, right, [terms.len(), columns.len()]) {
                let (columns, step) = (columns.start + within.start..columns.start + within.end, padded(within.len()));
                if transposed[1] {
                    with_simd!(team.simd, |simd| transpose(simd, b, k, columns, terms.clone(), panel));
                } else {
                    Source::matrix(b, n, Mask::None).copy_block(team.simd, terms.clone(), columns, panel, step);
                }
            }
            let (left, row_step, step): (&[f32], _, _) = if transposed[0] {
                Source::matrix(a, m, mask).copy_block(team.simd, terms.clone(), rows.clone(), staged, rows.len());
                (staged, 1, rows.len())
            } else if let Mask::None = mask {
                (&a[rows.start * k + terms.start..], k, 1)
            } else {
                Source::matrix(a, k, mask).copy_block(team.simd, rows.clone(), terms.clone(), staged, terms.len());
                (staged, terms.len(), 1)
            };
            let walk = Walk::straight(terms.len(), step);
            let product = Product { left, walk, right, width, add: terms.start > 0, lanewise: false };
            product.run(team.simd, [1, 1, rows.len()], [0, 0, row_step], sums);
        }
        with_simd!(team.simd, |simd| for (row, sums) in rows.zip(sums.chunks(width)) {
            // SAFETY: this task alone has these rows and columns.
            let c = unsafe { c.part((index * m + row) * n + columns.start, columns.len()) };
            epilogue.finish(simd, sums, columns.start, c);
        });
    });
}

/// Writes some rows and columns of a matrix of `width` columns, transposed, to rows that are padded to whole lines.
#[inline(always)]
pub(super) fn transpose<S: Simd>(
    simd: S,
    from: &[f32],
    width: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    to: &mut [f32],
) {
    let (lanes, step) = (S::f32s::LEN, padded(rows.len()));
    let from = &from[rows.start * width + columns.start..];
    if columns.len() < lanes {
        for (row, column) in (0..rows.len()).flat_map(|row| (0..columns.len()).map(move |column| (row, column))) {
            to[column * step + row] = from[row * width + column];
        }
        return;
    }
    for top in (0..rows.len()).step_by(lanes) {
        for left in (0..columns.len()).step_by(lanes).map(|left| left.min(columns.len() - lanes)) {
            let mut square = [S::f32s::splat(simd, 0.0); LINE];
            for (row, vector) in square.iter_mut().enumerate().take(lanes) {
                let row = (top + row).min(rows.len() - 1);
                *vector = S::f32s::from_slice(simd, &from[row * width + left..][..lanes]);
            }
            // Each perfect shuffle rotates the bits of an element's place by one.
            for _ in 0..lanes.ilog2() {
                let before = square;
                for pair in 0..lanes / 2 {
                    (square[2 * pair], square[2 * pair + 1]) = before[pair].interleave(before[pair + lanes / 2]);
                }
            }
            for (column, vector) in square.iter().enumerate().take(lanes) {
                vector.store_slice(&mut to[(left + column) * step + top..][..lanes]);
            }
        }
    }
}
