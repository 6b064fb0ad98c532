//! The scores of a strip of queries against a block of keys, the same in both passes.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::Operands;
use crate::cpu::ahead::Ahead;
use crate::cpu::simd::{LINE, Span, Variant, padded};
use crate::{Mask, Scoring};

/// Some queries and keys of a head. Its products and masks have a row for each key, padded to whole lines.
pub(super) struct Block {
    pub head: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// The scores of a line of queries against one key.
pub(super) struct Line<S: Simd> {
    pub scores: f32x16<S>,
    /// 1 where a gradient flows back, and 0 where the score was replaced.
    pub open: f32x16<S>,
}

impl Block {
    /// Multiplies the keys with the transposed queries, and brings the masks' operands into the same layout.
    pub fn prepare(
        &self,
        variant: Variant,
        operands: &Operands,
        q: &[f32],
        [products, masks]: [&mut [f32]; 2],
        ahead: &mut Ahead,
    ) {
        operands.k.rows(self.head, self.keys.clone()).multiply(variant, q, self.queries.len(), products, ahead);
        let present = operands.masks.iter().filter(|mask| !mask.values.is_empty());
        for (mask, to) in present.zip(masks.chunks_mut(self.floats())) {
            mask.rows(self.head, self.queries.clone()).columns(self.keys.clone()).store_transposed(variant, to);
        }
    }

    fn floats(&self) -> usize {
        self.keys.len() * padded(self.queries.len())
    }

    /// Where the line that starts at `lane` lies in a row. Rows and lanes count from the block's start.
    #[inline(always)]
    pub fn span(&self, row: usize, lane: usize) -> Span {
        Span { start: row * padded(self.queries.len()) + lane, len: LINE }
    }

    /// Scales and masks the line of products at `[row, lane]`.
    #[inline(always)]
    pub fn line<S: Simd>(&self, scoring: &Scoring, masks: &[f32], [row, lane]: [usize; 2], of: f32x16<S>) -> Line<S> {
        const LANES: [f32; LINE] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let simd = of.simd;
        let zero = f32x16::splat(simd, 0.0);
        let mut scores = of * scoring.scale.0;
        let mut open = f32x16::splat(simd, 1.0);
        let mut operand = self.span(row, lane);
        for mask in scoring.masks.iter().flatten() {
            match *mask {
                Mask::Add { factor } => scores += operand.load(simd, masks) * factor.0,
                Mask::Replace { where_zero, value } => {
                    let is_zero = operand.load(simd, masks).simd_eq(0.0);
                    let picked = if where_zero { is_zero } else { !is_zero };
                    scores = picked.select(f32x16::splat(simd, value.0), scores);
                    open = picked.select(zero, open);
                }
                Mask::Causal { replaces } => {
                    let Some(lead @ 1..) = (self.keys.start + row).checked_sub(self.queries.start + lane) else {
                        continue;
                    };
                    let hidden = f32x16::load_array(simd, LANES).simd_lt(lead as f32);
                    scores = hidden.select(if replaces { zero } else { scores } + f32::NEG_INFINITY, scores);
                    open = if replaces { hidden.select(zero, open) } else { open };
                    continue;
                }
            }
            operand = operand.after(self.floats());
        }
        Line { scores, open }
    }
}
