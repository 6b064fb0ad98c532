//! The forward pass. A strip keeps each query's largest score so far, and scales its sums down when that grows.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::matrix::{Matrix, Output};
use super::scores::Block;
use super::{BLOCK, Operands, Sizes, WIDEST_STRIP, carve};
use crate::Attention;
use crate::cpu::ahead::Ahead;
use crate::cpu::expression::math::exp;
use crate::cpu::simd::{LINE, Variant, padded, with_simd};
use crate::cpu::team::{Team, block, unravel};

pub(super) struct Forward<'a> {
    pub operands: Operands<'a>,
    pub y: Output<'a>,
    pub statistics: Output<'a>,
}

/// The queries transposed, the outputs transposed, the weights, and the masks.
pub(super) fn areas(sizes: Sizes) -> [usize; 4] {
    [sizes.rows, sizes.rows, sizes.scores, sizes.masks]
}

/// What each query of a strip has seen so far.
struct Running {
    largest: [f32; WIDEST_STRIP],
    total: [f32; WIDEST_STRIP],
}

impl Forward<'_> {
    pub fn run(&self, team: Team, scratch: &mut [f32]) {
        let Operands { attention, q, k, v, .. } = self.operands;
        let sizes = Sizes::new(team.limits, attention);
        let strip = team.simd.registers[1];
        let band = if attention.all_heads() < team.limits.tasks() { WIDEST_STRIP } else { BLOCK };
        let grid = [attention.all_heads(), attention.queries.div_ceil(band)];
        team.share(grid[0] * grid[1], scratch, areas(sizes).iter().sum(), &|task, scratch| {
            let [head, index] = unravel(task, grid);
            let band = block(index, band, attention.queries);
            let mut ahead = Ahead::default();
            if grid[1] == 1 {
                let [q, k, v] = [(q, attention.queries), (k, sizes.keys), (v, sizes.keys)]
                    .map(|(input, rows)| input.layout.cursor(input.values, head + 1, 0..rows));
                ahead.set(&[k, v, q, self.y.layout.cursor(self.y.values.all(), head + 1, band.clone())]);
            }
            let later = band.start + 1..attention.keys;
            let skips = attention.scoring.is_causal()
                && (later.is_empty() || [k, v].iter().all(|side| side.rows(head, later.clone()).is_finite()));
            for first in band.clone().step_by(strip) {
                let queries = first..band.end.min(first + strip);
                let seen = if skips { attention.keys.min(queries.end) } else { attention.keys };
                self.strip(team.simd, sizes, Block { head, queries, keys: 0..seen }, scratch, &mut ahead);
            }
        });
    }

    fn strip(&self, variant: Variant, sizes: Sizes, whole: Block, scratch: &mut [f32], ahead: &mut Ahead) {
        let Block { head, queries, keys } = whole;
        let value_width = self.operands.attention.value_width;
        let [q, sums, weights, masks] = carve(scratch, areas(sizes));
        let sums = &mut sums[..value_width * padded(queries.len())];
        let mut running = Running { largest: [f32::NEG_INFINITY; WIDEST_STRIP], total: [0.0; WIDEST_STRIP] };
        self.operands.q.rows(head, queries.clone()).store_transposed(variant, q);
        sums.fill(0.0);
        for index in 0..keys.len().div_ceil(sizes.keys) {
            let block = Block { head, queries: queries.clone(), keys: block(index, sizes.keys, keys.end) };
            block.prepare(variant, &self.operands, q, [weights, masks], ahead);
            with_simd!(variant, |simd| running.weigh(simd, self.operands.attention, &block, masks, weights, sums));
            self.operands.v.rows(head, block.keys).transposed().multiply_add(
                variant,
                weights,
                queries.len(),
                sums,
                ahead,
            );
        }
        // The queries are done with, so their area takes the outputs.
        Matrix::padded(sums, [value_width, queries.len()]).store_transposed(variant, q);
        self.store(head, queries.clone(), Matrix::padded(q, [queries.len(), value_width]), &running);
    }

    fn store(&self, head: usize, queries: Range<usize>, sums: Matrix, running: &Running) {
        // SAFETY: this task alone has these queries.
        let rows = unsafe { self.y.rows(head, queries.clone()).zip(self.statistics.rows(head, queries)) };
        for (lane, (y, statistics)) in rows.enumerate() {
            let inverse = running.total[lane].recip();
            statistics.copy_from_slice(&[running.largest[lane], inverse]);
            y.iter_mut().zip(sums.row(lane)).for_each(|(y, sum)| *y = sum * inverse);
        }
    }
}

impl Running {
    /// Turns a block's products into weights, and brings the earlier sums to the same scale.
    #[inline(always)]
    fn weigh<S: Simd>(
        &mut self,
        simd: S,
        attention: &Attention,
        block: &Block,
        masks: &[f32],
        weights: &mut [f32],
        sums: &mut [f32],
    ) {
        let zero = f32x16::splat(simd, 0.0);
        for lane in (0..block.queries.len()).step_by(LINE) {
            let own = block.span(0, lane);
            let before = own.load(simd, &self.largest);
            let mut largest = before;
            for row in 0..block.keys.len() {
                let span = block.span(row, lane);
                let scores = block.line(&attention.scoring, masks, [row, lane], span.load(simd, weights)).scores;
                largest = scores.simd_gt(largest).select(scores, largest);
                span.store(scores, weights);
            }
            // A query that has seen nothing yet may still see something.
            let shift = largest.simd_eq(f32::NEG_INFINITY).select(zero, largest);
            let mut total = zero;
            for row in 0..block.keys.len() {
                let span = block.span(row, lane);
                let weight = exp(span.load(simd, weights) - shift);
                total += weight;
                span.store(weight, weights);
            }
            let decay = exp(before - shift);
            own.store(largest, &mut self.largest);
            own.store(own.load(simd, &self.total) * decay + total, &mut self.total);
            if block.keys.start > 0 {
                for row in 0..attention.value_width {
                    let span = block.span(row, lane);
                    span.store(span.load(simd, sums) * decay, sums);
                }
            }
        }
    }
}
