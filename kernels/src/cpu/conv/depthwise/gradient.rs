//! The weight's gradient. The tiles are cut into a fixed number of parts, each summed in a slot of its own, and the
//! slots are added in order.

use fearless_simd::{f32x16, prelude::*};

use super::Plan;
use super::strip::line_at;
use super::terms::{MAX_TERMS, Term};
use crate::cpu::ahead::Ahead;
use crate::cpu::simd::{LINE, Span, with_simd};
use crate::cpu::source::Source;
use crate::cpu::team::{Shared, Team, block, part};

/// The terms that share a load of a gradient. Their sums fit AVX2's registers, and 9, 25 and 49 taps waste little.
const TOGETHER: usize = 5;

impl Plan {
    /// Runs the weight gradient, if that is what was planned.
    pub fn weight_gradient(&self, team: Team, dy: Source, x: Source, dweight: &mut [f32], scratch: &mut [f32]) {
        let mut list = [Term::default(); MAX_TERMS];
        let terms = self.list_terms(&mut list);
        let (slots, scratch) = scratch.split_at_mut(self.weight_floats());
        let tiles = self.tiling.count(self.whole());
        let parts = self.copies.min(tiles);
        for round in 0..self.strips().div_ceil(self.strips_at_once) {
            let strips = block(round, self.strips_at_once, self.strips());
            let slot_floats = strips.len() * self.strip_floats();
            let shared = Shared::new(slots);
            team.share(parts, scratch, self.floats_each(), &|task, scratch| {
                // SAFETY: each task has its own slot.
                let slot = unsafe { shared.part(task * slot_floats, slot_floats) };
                slot.fill(0.0);
                let (staged, gradients) = scratch.split_at_mut(self.source_floats(self.tiling.size));
                for index in part(task, parts, tiles) {
                    let tile = self.tiling.tile(index, self.whole());
                    let [sources, results] = [self.under(&tile), self.over(&tile)];
                    let ahead = &mut self.ahead(index, &x, dy.values);
                    for (strip, sums) in strips.clone().zip(slot.chunks_mut(self.strip_floats())) {
                        self.stage(team.simd, &x, &sources, strip, staged);
                        self.stage(team.simd, &dy, &results, strip, gradients);
                        with_simd!(team.simd, |simd| self.add_tile(
                            simd,
                            terms,
                            results.size,
                            [staged, gradients],
                            sums,
                            ahead
                        ));
                    }
                }
            });
            let (totals, others) = slots[..parts * slot_floats].split_at_mut(slot_floats);
            for other in others.chunks(slot_floats) {
                totals.iter_mut().zip(other).for_each(|(total, sum)| *total += sum);
            }
            for (strip, totals) in strips.zip(totals.chunks(self.strip_floats())) {
                self.unpack(strip, terms, totals, dweight);
            }
        }
    }

    /// Adds a tile's products to a strip's sums, which are ordered by result, term and lane.
    #[inline(always)]
    fn add_tile<S: Simd>(
        &self,
        simd: S,
        terms: &[Term],
        [rows, columns]: [usize; 2],
        [staged, gradients]: [&[f32]; 2],
        sums: &mut [f32],
        ahead: &mut Ahead,
    ) {
        let steps = self.steps();
        let last = (rows - 1) * steps[0] + (columns - 1) * steps[1];
        assert!(terms.iter().all(|term| last + term.offset + LINE <= staged.len()));
        assert!(rows * columns * self.width * LINE <= gradients.len());
        let lines = (columns * self.lines_each()).div_ceil(self.width * terms.len().div_ceil(TOGETHER));
        let line = Span { start: 0, len: LINE };
        for (result, sums) in sums.chunks_mut(terms.len() * LINE).enumerate() {
            for (terms, sums) in terms.chunks(TOGETHER).zip(sums.chunks_mut(TOGETHER * LINE)) {
                // The last term is repeated to fill the block.
                let sources: [_; TOGETHER] =
                    std::array::from_fn(|index| staged[terms[index.min(terms.len() - 1)].offset..].as_ptr());
                let mut totals = [f32x16::splat(simd, 0.0); TOGETHER];
                for y in 0..rows {
                    ahead.fetch(lines);
                    for x in 0..columns {
                        let at = ((y * columns + x) * self.width + result) * LINE;
                        // SAFETY: no position lies beyond the last, which was checked above in both operands.
                        unsafe {
                            let gradient = line_at(simd, gradients.as_ptr(), at);
                            for (total, &source) in totals.iter_mut().zip(&sources) {
                                *total = line_at(simd, source, y * steps[0] + x * steps[1]).mul_add(gradient, *total);
                            }
                        }
                    }
                }
                for (sums, total) in sums.chunks_exact_mut(LINE).zip(totals) {
                    line.store(line.load(simd, sums) + total, sums);
                }
            }
        }
    }

    fn unpack(&self, strip: usize, terms: &[Term], totals: &[f32], dweight: &mut [f32]) {
        for (result, totals) in totals.chunks(terms.len() * LINE).enumerate() {
            for (term, line) in terms.iter().zip(totals.chunks(LINE)) {
                for (group, &total) in self.groups(strip).zip(line) {
                    dweight[self.weight_index(group, result, term)] = total;
                }
            }
        }
    }
}
