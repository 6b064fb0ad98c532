//! Matrix products, dense layers and 1×1 convolutions.
//!
//! A task packs a block of the right factor into its L2 cache, and passes bands of the left one's rows over it. The
//! sums go straight to the result, and meanwhile the next band and the next block are fetched.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::ahead::{Ahead, Cursor};
use super::expression::transfer::{self, View};
use super::multiply::{BAND, Product, Results, Walk};
use super::simd::{LINE, Variant, each_line, padded, with_simd};
use super::source::{Epilogue, Mask, Source};
use super::team::{Limits, Shared, Team, part, unravel};
use crate::Matmul;
use crate::geometry::product;

/// The most terms in a block.
const DEPTH: usize = 256;
/// The floats in a small page.
const PAGE: usize = 1024;
/// The multiplications that are worth waking a thread for.
const WORTHWHILE: usize = 1 << 18;

/// The sizes of a thread's scratch, which do not shrink as a layer gets more rows.
struct Room {
    depth: usize,
    /// The floats for a block of the right factor, and for a band of the left.
    right: usize,
    left: usize,
    /// The floats for results of a part of the terms.
    partial: usize,
}

impl Room {
    fn new(limits: Limits, &Matmul { m, n, k, transposed, .. }: &Matmul) -> Self {
        let depth = (limits.floats_each() / 4 / BAND).clamp(LINE, DEPTH).min(k);
        let right = product([depth, padded(n)]).min(limits.floats_each() / 2).max(depth * LINE);
        // Only a weight's gradient is cut, so that a sample's outputs do not depend on the size of its batch.
        let results = product([m, padded(n)]);
        let may_cut = transposed[0] && limits.threads > 1 && k >= 2 * DEPTH && results <= limits.floats_each();
        let partial = if may_cut { results.min(limits.floats_each() / 3) } else { 0 };
        Self { depth, right: padded(right), left: padded(depth * m.min(BAND)), partial: padded(partial) }
    }
}

pub(super) fn scratch_floats(limits: Limits, shape: &Matmul) -> usize {
    let Room { right, left, partial, .. } = Room::new(limits, shape);
    product([limits.threads, right + left + partial])
}

/// `c = epilogue(mask(a) × feed(b))`. The feed is a tail or nothing, and a factor that has one is not transposed.
pub(super) fn run(
    team: Team,
    shape: &Matmul,
    (a, mask): (&[f32], Mask),
    (b, feed): (&[f32], Mask),
    epilogue: Epilogue,
    c: &mut [f32],
    scratch: &mut [f32],
) {
    let &Matmul { batch, m, n, k, .. } = shape;
    let room = Room::new(team.limits, shape);
    let (partial, scratch) = scratch.split_at_mut(team.limits.threads * room.partial);
    let wanted = team.limits.tasks().min(product([batch, m, n, k]) / WORTHWHILE).max(1);
    // Cutting the terms repeats no packing, so it comes first.
    let parts = (1 + partial.len() / (batch * m * padded(n))).min(k / DEPTH).min(wanted).max(1);
    let parts = if parts > team.limits.threads { parts - parts % team.limits.threads } else { parts };
    let depth = k.div_ceil(parts).div_ceil(k.div_ceil(parts).div_ceil(room.depth));
    let depth = padded(depth).min(room.depth);
    let mut strips = n.div_ceil(room.right / depth / LINE * LINE);
    let mut bands = 1;
    let wanted = wanted.min(team.awake.tasks());
    while batch * parts * bands * strips < wanted {
        // A task of few rows or columns spends its time packing, which only a thread with no work at all should.
        let least = if batch * parts * bands * strips < team.awake.threads { 2 * LINE } else { 8 * LINE };
        match [m / bands, n / strips] {
            [rows, columns] if rows >= columns.max(2 * least) => bands *= 2,
            [_, columns] if columns >= 2 * least => strips += 1,
            _ => break,
        }
    }
    // The tasks are few and long, so the threads must get equal numbers of them, and equal shares of the columns.
    let lines = n.div_ceil(LINE);
    let is_even = |strips: &usize| (batch * parts * bands * strips).is_multiple_of(team.awake.threads);
    let strips = (strips..=lines.min(strips + strips / 2)).find(is_even).unwrap_or(strips);
    let edge = |strip: usize| n.min(strip * lines / strips * LINE);
    let grid = [batch, parts, bands, strips];
    let task = |task| {
        let [index, piece, band, strip] = unravel(task, grid);
        let [terms, rows] = [part(piece, parts, k), part(band, bands, m)];
        (piece, Block { index, rows, columns: edge(strip)..edge(strip + 1), terms })
    };
    let factors = Factors { simd: team.simd, shape, a, mask, b, feed, depth };
    let outputs = [Shared::new(c), Shared::new(partial)];
    team.share(product(grid), scratch, room.right + room.left, &|index, scratch| {
        let (piece, block) = task(index);
        let (output, step) = if piece == 0 { (outputs[0], n) } else { (outputs[1], padded(n)) };
        let first = (piece.saturating_sub(1) * batch + block.index) * m + block.rows.start;
        let results = Results {
            start: output.after(first * step + block.columns.start).all().cast(),
            step,
            columns: block.columns.len(),
            epilogue: if parts == 1 { epilogue.after(block.columns.start) } else { Epilogue::default() },
        };
        let next = (index + 1 < product(grid)).then(|| task(index + 1).1);
        // SAFETY: this task alone has these rows and columns of this part's results.
        unsafe { factors.multiply(block, next, results, scratch.split_at_mut(room.right)) };
    });
    if parts > 1 {
        team.rows(c, n, &|first, c| {
            with_simd!(team.simd, |simd| for piece in 1..parts {
                let epilogue = if piece + 1 == parts { epilogue } else { Epilogue::default() };
                let sums = partial[((piece - 1) * batch * m + first) * padded(n)..].chunks(padded(n));
                for (c, sums) in c.chunks_mut(n).zip(sums) {
                    epilogue.finish(simd, sums, true, c);
                }
            });
        });
    }
}

/// Some terms of some results of one of the products.
#[derive(Clone)]
struct Block {
    index: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    terms: Range<usize>,
}

struct Factors<'a> {
    simd: Variant,
    shape: &'a Matmul,
    a: &'a [f32],
    mask: Mask<'a>,
    b: &'a [f32],
    feed: Mask<'a>,
    /// The terms that are packed at once.
    depth: usize,
}

/// A factor's part in a block, as it is stored.
struct Stored {
    rows: Range<usize>,
    columns: Range<usize>,
    width: usize,
}

impl Stored {
    fn new(index: usize, mut sides: [(Range<usize>, usize); 2], transposed: bool) -> Self {
        sides.rotate_left(usize::from(transposed));
        let [(rows, height), (columns, width)] = sides;
        Self { rows: index * height + rows.start..index * height + rows.end, columns, width }
    }

    fn cursor(&self, values: &[f32]) -> Cursor {
        let start = self.rows.start * self.width + self.columns.start;
        Cursor::new(values, start, [self.rows.len(), self.columns.len()], self.width)
    }
}

impl Factors<'_> {
    /// The first of a block's bands, and its first terms.
    fn first(&self, Block { index, rows, columns, terms }: Block) -> Block {
        let rows = rows.start..rows.end.min(rows.start + BAND);
        Block { index, rows, columns, terms: terms.start..terms.end.min(terms.start + self.depth) }
    }

    fn stored(&self, block: Block) -> [Stored; 2] {
        let &Matmul { m, n, k, transposed, .. } = self.shape;
        [
            Stored::new(block.index, [(block.rows, m), (block.terms.clone(), k)], transposed[0]),
            Stored::new(block.index, [(block.terms, k), (block.columns, n)], transposed[1]),
        ]
    }

    /// `next` is the task that this thread will probably do next.
    ///
    /// # Safety
    /// `results` has the block's rows, which nothing else uses meanwhile.
    unsafe fn multiply(&self, whole: Block, next: Option<Block>, results: Results, areas: (&mut [f32], &mut [f32])) {
        let (right, staged) = areas;
        let gate = if let Mask::Relu(output) = self.mask { output } else { &[] };
        for first in whole.terms.clone().step_by(self.depth) {
            let rest = Block { terms: first..whole.terms.end, ..whole.clone() };
            let is_last = rest.terms.len() <= self.depth;
            let later = Block { terms: first + self.depth..whole.terms.end, ..whole.clone() };
            let later = if is_last { next.clone() } else { Some(later) }.map(|block| self.first(block));
            self.pack(self.first(rest.clone()), right);
            let mut ahead = Ahead::default();
            if let Some(block) = later.clone() {
                ahead.set(&[Cursor::default(), Cursor::default(), self.stored(block)[1].cursor(self.b)]);
            }
            for top in whole.rows.clone().step_by(BAND) {
                let [band, below] = [top, top + BAND].map(|top| Block { rows: top..whole.rows.end, ..rest.clone() });
                if let Some(below) = if below.rows.is_empty() { later.clone() } else { Some(self.first(below)) } {
                    let [left, _] = self.stored(below);
                    ahead.set(&[left.cursor(self.a), left.cursor(gate)]);
                }
                let band = self.first(band);
                let (left, [row_step, step]) = self.stage(band.clone(), staged);
                let walk = Walk::straight(band.terms.len(), step);
                let add = first > whole.terms.start;
                let product = Product { left, walk, right, width: padded(results.columns), add, lanewise: false };
                let results = Results {
                    start: results.start.wrapping_add((top - whole.rows.start) * results.step),
                    epilogue: if is_last { results.epilogue } else { Epilogue::default() },
                    ..results
                };
                // SAFETY: passed on from the caller.
                unsafe { product.write(self.simd, [1, 1, band.rows.len()], [0, 0, row_step], results, &mut ahead) };
            }
        }
    }

    /// A band of the left factor, and the steps between its rows and its terms. A transposed one is copied if its
    /// terms are whole pages apart, since they then fall in too few sets of the L2 cache.
    fn stage<'s>(&'s self, band: Block, staged: &'s mut [f32]) -> (&'s [f32], [usize; 2]) {
        let [Stored { rows, columns, width }, _] = self.stored(band);
        let (values, step) =
            if matches!(self.mask, Mask::None) && (!self.shape.transposed[0] || !width.is_multiple_of(PAGE)) {
                (&self.a[rows.start * width + columns.start..], width)
            } else {
                Source::matrix(self.a, width, self.mask).copy_block(
                    self.simd,
                    rows,
                    columns.clone(),
                    staged,
                    columns.len(),
                );
                (&*staged, columns.len())
            };
        (values, if self.shape.transposed[0] { [1, step] } else { [step, 1] })
    }

    /// Writes a block of the right factor as [`panels`](super::multiply::panels).
    fn pack(&self, block: Block, right: &mut [f32]) {
        let [depth, len] = [block.terms.len(), block.columns.len()];
        let [_, Stored { rows, columns, width }] = self.stored(block);
        let panel = self.simd.registers[1];
        let right = &mut right[..depth * padded(len)];
        if len != padded(len) {
            right[len / panel * panel * depth..].fill(0.0);
        }
        if self.shape.transposed[1] {
            return with_simd!(self.simd, |simd| for (top, to) in
                rows.clone().step_by(panel).zip(right.chunks_mut(depth * panel))
            {
                transpose(simd, self.b, width, top..rows.end.min(top + panel), columns.clone(), to);
            });
        }
        if let Mask::Tail(_) = self.feed {
            let source = Source::matrix(self.b, width, self.feed);
            for (left, to) in columns.clone().step_by(panel).zip(right.chunks_mut(depth * panel)) {
                source.copy_block(self.simd, rows.clone(), left..columns.end.min(left + panel), to, to.len() / depth);
            }
            return;
        }
        // A few rows at a time, so that both sides are gone through in order.
        with_simd!(self.simd, |simd| for top in (0..depth).step_by(8) {
            each_line!(once, len, |span| {
                let left = span.start & !(panel - 1);
                let step = panel.min(padded(len) - left);
                for row in top..depth.min(top + 8) {
                    let line = span.after((rows.start + row) * width + columns.start).load(simd, self.b);
                    Span { start: left * depth + row * step + span.start - left, len: LINE }.store(line, right);
                }
            });
        });
    }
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
    let size = [columns.len(), rows.len()];
    let from = &from[rows.start * width + columns.start..(rows.end - 1) * width + columns.end];
    let to = &mut to[..columns.len() * padded(rows.len())];
    let from = View { start: from.as_ptr().cast_mut(), size, strides: [1, width] };
    // SAFETY: both views were just cut from their slices.
    unsafe { transfer::transpose(simd, from, View { start: to.as_mut_ptr(), size, strides: [padded(size[1]), 1] }) };
}
