//! The gradients, from scores that are computed again. Every sum belongs to one task, which adds its terms in order.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::matrix::{Input, Matrix, Output};
use super::scores::Block;
use super::{BLOCK, Operands, Sizes, WIDEST_STRIP, carve};
use crate::cpu::ahead::Ahead;
use crate::cpu::expression::math::exp;
use crate::cpu::simd::{LINE, Variant, each_line, gated, padded, with_simd};
use crate::cpu::team::{Team, block, unravel};
use crate::{Attention, Scoring};

pub(super) struct Gradient<'a> {
    pub operands: Operands<'a>,
    pub y: Input<'a>,
    pub statistics: Input<'a>,
    pub dy: Input<'a>,
    pub dq: Output<'a>,
    pub dk: Output<'a>,
    pub dv: Output<'a>,
}

/// One thread's scratch.
struct Areas<'a> {
    /// Room for a strip's rows, twice.
    rows: [&'a mut [f32]; 2],
    weights: &'a mut [f32],
    gradients: &'a mut [f32],
    masks: &'a mut [f32],
    dk: &'a mut [f32],
    dv: &'a mut [f32],
    ahead: Ahead,
}

pub(super) fn areas(sizes: Sizes) -> [usize; 7] {
    [sizes.rows, sizes.rows, sizes.scores, sizes.scores, sizes.masks, sizes.sums, sizes.sums]
}

/// The gradients that a task makes.
#[derive(Clone, Copy, PartialEq)]
enum Owned {
    All,
    Queries,
    /// And the values'.
    Keys,
}

/// What the gradients need to know of each query of a strip.
struct Summary {
    largest: [f32; WIDEST_STRIP],
    inverse: [f32; WIDEST_STRIP],
    /// Of its weights' gradients, under those weights.
    mean: [f32; WIDEST_STRIP],
}

impl Gradient<'_> {
    pub fn run(&self, team: Team, scratch: &mut [f32]) {
        let attention @ &Attention { queries, keys, .. } = self.operands.attention;
        let sizes = Sizes::new(team.limits, attention);
        let each = areas(sizes).iter().sum();
        let heads = attention.all_heads();
        // Apart, the two sides each compute the scores, which pays only if threads would be idle.
        if 2 * heads > team.limits.threads {
            return team.share(heads, scratch, each, &|head, scratch| {
                self.task(team.simd, sizes, Owned::All, Block { head, queries: 0..queries, keys: 0..keys }, scratch);
            });
        }
        let bands = queries.div_ceil(BLOCK);
        let grid = [heads, bands + keys.div_ceil(sizes.keys)];
        team.share(grid[0] * grid[1], scratch, each, &|task, scratch| {
            let [head, index] = unravel(task, grid);
            let (owned, queries, keys) = match index.checked_sub(bands) {
                None => (Owned::Queries, block(index, BLOCK, queries), 0..keys),
                Some(index) => (Owned::Keys, 0..queries, block(index, sizes.keys, keys)),
            };
            self.task(team.simd, sizes, owned, Block { head, queries, keys }, scratch);
        });
    }

    fn task(&self, variant: Variant, sizes: Sizes, owned: Owned, whole: Block, scratch: &mut [f32]) {
        let attention = self.operands.attention;
        let [first, second, weights, gradients, masks, dk, dv] = carve(scratch, areas(sizes));
        let head = whole.head;
        let ahead = if owned == Owned::All { self.ahead(head + 1, sizes) } else { Ahead::default() };
        let mut areas = Areas { rows: [first, second], weights, gradients, masks, dk, dv, ahead };
        for keys in pieces(whole.keys, sizes.keys) {
            areas.dk.fill(0.0);
            areas.dv.fill(0.0);
            let may_skip = attention.scoring.is_causal() && self.operands.k.rows(head, keys.clone()).is_finite();
            for queries in pieces(whole.queries.clone(), variant.registers[1]) {
                let summary = with_simd!(variant, |simd| self.summary(simd, head, queries.clone()));
                // A query's mean is not finite if its weights, its output's gradient or any value is not.
                let skips = may_skip && summary.mean.iter().all(|mean| mean.is_finite());
                let seen = keys.start..if skips { keys.end.min(queries.end) } else { keys.end };
                if !seen.is_empty() {
                    self.block(variant, owned, &Block { head, queries, keys: seen }, &summary, &mut areas);
                }
            }
            if owned != Owned::Queries {
                for (output, sums) in [(self.dk, &*areas.dk), (self.dv, &*areas.dv)] {
                    // SAFETY: this task alone has these keys.
                    for (index, row) in unsafe { output.rows(head, keys.clone()) }.enumerate() {
                        row.copy_from_slice(&sums[index * padded(row.len())..][..row.len()]);
                    }
                }
            }
        }
    }

    /// For fetching the first rows of a head.
    fn ahead(&self, head: usize, sizes: Sizes) -> Ahead {
        let Operands { attention, q, k, v, .. } = self.operands;
        let [queries, keys] = [attention.queries.min(BLOCK), sizes.keys];
        let read = |input: Input, rows| input.layout.cursor(input.values, head, 0..rows);
        let written = |output: Output, rows| output.layout.cursor(output.values.all(), head, 0..rows);
        let [q, y, dy] = [q, self.y, self.dy].map(|input| read(input, queries));
        let [dk, dv] = [self.dk, self.dv].map(|output| written(output, keys));
        Ahead::of(&[read(k, keys), read(v, keys), q, y, dy, written(self.dq, queries), dk, dv])
    }

    #[inline(always)]
    fn summary<S: Simd>(&self, simd: S, head: usize, queries: Range<usize>) -> Summary {
        let zeros = [0.0; WIDEST_STRIP];
        let mut summary = Summary { largest: zeros, inverse: zeros, mean: zeros };
        let [y, statistics, dy] = [self.y, self.statistics, self.dy].map(|input| input.rows(head, queries.clone()));
        for lane in 0..queries.len() {
            let mut terms = f32x16::splat(simd, 0.0);
            each_line!(once, y.row(lane).len(), |span| {
                terms = span.load(simd, y.row(lane)).mul_add(span.load(simd, dy.row(lane)), terms);
            });
            summary.largest[lane] = statistics.row(lane)[0];
            summary.inverse[lane] = statistics.row(lane)[1];
            summary.mean[lane] = terms.reduce_sum();
        }
        summary
    }

    /// Adds a block's terms to the gradients.
    fn block(&self, variant: Variant, owned: Owned, block: &Block, summary: &Summary, areas: &mut Areas) {
        let Attention { width, value_width, ref scoring, .. } = *self.operands.attention;
        let [q, dy] = [self.operands.q, self.dy].map(|input| input.rows(block.head, block.queries.clone()));
        let [k, v] = [self.operands.k, self.operands.v].map(|input| input.rows(block.head, block.keys.clone()));
        let size @ [_, strip] = [block.keys.len(), block.queries.len()];
        q.store_transposed(variant, areas.rows[0]);
        block.prepare(variant, &self.operands, areas.rows[0], [areas.weights, areas.masks], &mut areas.ahead);
        dy.store_transposed(variant, areas.rows[0]);
        v.multiply(variant, areas.rows[0], strip, areas.gradients, &mut areas.ahead);
        with_simd!(variant, |simd| summary.pass_back(simd, scoring, block, areas));

        let [first, second] = &mut areas.rows;
        if owned != Owned::Queries {
            dy.pack(variant, first);
            Matrix::padded(areas.weights, size).multiply_add(variant, first, value_width, areas.dv, &mut areas.ahead);
            q.pack(variant, first);
            Matrix::padded(areas.gradients, size).multiply_add(variant, first, width, areas.dk, &mut areas.ahead);
        }
        if owned != Owned::Keys {
            k.transposed().multiply(variant, areas.gradients, strip, first, &mut areas.ahead);
            Matrix::padded(first, [width, strip]).store_transposed(variant, second);
            // SAFETY: this task alone has these queries.
            let rows = unsafe { self.dq.rows(block.head, block.queries.clone()) };
            for (dq, terms) in rows.zip(second.chunks(padded(width))) {
                // Every query sees the first key, so that block is never skipped.
                if block.keys.start == 0 {
                    dq.copy_from_slice(&terms[..width]);
                } else {
                    dq.iter_mut().zip(terms).for_each(|(dq, term)| *dq += term);
                }
            }
        }
    }
}

impl Summary {
    /// Turns a block's products into weights, and the weights' gradients into those of the products.
    #[inline(always)]
    fn pass_back<S: Simd>(&self, simd: S, scoring: &Scoring, block: &Block, areas: &mut Areas) {
        for lane in (0..block.queries.len()).step_by(LINE) {
            let own = block.span(0, lane);
            let largest = own.load(simd, &self.largest);
            let inverse = own.load(simd, &self.inverse);
            let mean = own.load(simd, &self.mean);
            for row in 0..block.keys.len() {
                let span = block.span(row, lane);
                let line = block.line(scoring, areas.masks, [row, lane], span.load(simd, areas.weights));
                let weights = exp(line.scores - largest) * inverse;
                let gradients = weights * (span.load(simd, areas.gradients) - mean) * scoring.scale.0;
                span.store(weights, areas.weights);
                span.store(gated(simd, gradients, line.open), areas.gradients);
            }
        }
    }
}

fn pieces(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}
