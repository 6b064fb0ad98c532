//! The forward pass and the input gradient. Each result is summed in registers and written once, where it belongs.

use fearless_simd::{f32x16, prelude::*};

use super::Plan;
use super::places::{Place, Places, TOGETHER};
use super::strip::line_at;
use super::terms::{MAX_TERMS, Term};
use crate::Pass;
use crate::cpu::ahead::Ahead;
use crate::cpu::conv::patches::Tile;
use crate::cpu::simd::{LINE, Span, gated, prefetch, with_simd};
use crate::cpu::source::{Epilogue, Source};
use crate::cpu::team::{Shared, Team, block, part};

/// The floats that the layer before has probably left in a core's L2 cache, and that need no prefetching.
const NEAR: usize = 96 << 10;

/// One phase of one tile, for one result of each group in a strip.
struct Sweep<'a> {
    staged: &'a [f32],
    terms: &'a [Term],
    /// A line for each term.
    weights: &'a [f32],
    bias: &'a [f32],
    /// Its bias is among the packed weights instead. Only whole lines of neighbours have a tail.
    epilogue: Epilogue<'a>,
    results: Shared<'a, f32>,
    first_result: usize,
    /// The lanes that have a group, and the distance between their results.
    lanes: usize,
    spacing: usize,
}

impl Plan {
    /// Runs the forward pass or the input gradient, whichever was planned.
    pub fn slide(
        &self,
        team: Team,
        source: Source,
        weight: &[f32],
        epilogue: Epilogue,
        results: &mut [f32],
        scratch: &mut [f32],
    ) {
        let mut list = [Term::default(); MAX_TERMS];
        let terms = self.list_terms(&mut list);
        let results = Shared::new(results);
        let (packed, scratch) = scratch.split_at_mut(self.weight_floats());
        let tiles = self.tiling.count(self.whole());
        let is_large = source.values.len() > NEAR * team.awake.threads;
        for round in 0..self.strips().div_ceil(self.strips_at_once) {
            let strips = block(round, self.strips_at_once, self.strips());
            let packed = &mut packed[..strips.len() * self.strip_floats()];
            team.rows(packed, self.strip_floats(), &|first, packed| {
                for (strip, packed) in (strips.start + first..).zip(packed.chunks_mut(self.strip_floats())) {
                    self.pack(strip, terms, weight, epilogue.bias, packed);
                }
            });
            // Too few tiles are shared out by strips too. The last two strips may overlap, and so stay together.
            let divisible = (strips.len() - 1).max(1);
            let parts = team.awake.tasks().div_ceil(tiles).min(divisible);
            team.share(tiles * parts, scratch, self.floats_each(), &|task, staged| {
                let tile = self.tiling.tile(task / parts, self.whole());
                let area = self.under(&tile);
                let mut places = Places::new();
                let ahead = &mut if parts == 1 && is_large {
                    self.ahead(task, &source, results.all())
                } else {
                    Ahead::default()
                };
                let mine = part(task % parts, parts, divisible);
                for index in mine.start..if mine.end == divisible { strips.len() } else { mine.end } {
                    let strip = strips.start + index;
                    self.stage(team.simd, &source, &area, strip, staged);
                    let packed = &packed[index * self.strip_floats()..][..self.strip_floats()];
                    let whole = self.sweep(&tile, strip, staged, terms, results, epilogue);
                    // SAFETY: this task alone has these strips of this tile.
                    with_simd!(team.simd, |simd| unsafe {
                        self.each_phase(simd, &tile, whole, packed, &mut places, ahead)
                    });
                }
            });
        }
    }

    fn pack(&self, strip: usize, terms: &[Term], weight: &[f32], bias: &[f32], packed: &mut [f32]) {
        packed.fill(0.0);
        for (result, packed) in packed.chunks_mut(self.strip_floats() / self.width).enumerate() {
            for (lane, group) in self.groups(strip).enumerate() {
                for (line, term) in terms.iter().enumerate() {
                    packed[line * LINE + lane] = weight[self.weight_index(group, result, term)];
                }
                if !bias.is_empty() {
                    packed[terms.len() * LINE + lane] = bias[group * self.width + result];
                }
            }
        }
    }

    /// What all the sweeps of a strip and a tile have in common.
    fn sweep<'a>(
        &self,
        [images, rows, columns]: &Tile,
        strip: usize,
        staged: &'a [f32],
        terms: &'a [Term],
        results: Shared<'a, f32>,
        epilogue: Epilogue<'a>,
    ) -> Sweep<'a> {
        let [down, across] = &self.paths;
        let groups = self.groups(strip);
        let channels = self.conv.groups * self.width;
        let row = images.start * down.results + rows.start * down.phases;
        Sweep {
            staged,
            terms,
            weights: &[],
            bias: &[0.0; LINE],
            epilogue: epilogue.after(groups.start),
            results,
            first_result: (row * across.results + columns.start * across.phases) * channels + groups.start * self.width,
            lanes: groups.len(),
            spacing: self.width,
        }
    }

    /// # Safety
    /// As for [`Sweep::run`], for all of the strip's results in the tile.
    #[inline(always)]
    unsafe fn each_phase<S: Simd>(
        &self,
        simd: S,
        [_, rows, columns]: &Tile,
        whole: Sweep,
        packed: &[f32],
        places: &mut Places,
        ahead: &mut Ahead,
    ) {
        let [down, across] = &self.paths;
        let channels = self.conv.groups * self.width;
        let lines = (TOGETHER * self.lines_each()).div_ceil(down.phases * across.phases * self.width);
        let mut first = 0;
        for y in 0..down.phases {
            for x in 0..across.phases {
                let count = whole.terms[first..].iter().take_while(|term| term.phase == [y, x]).count();
                let blocks = places.blocks(self, [down.count(rows, y), across.count(columns, x)]);
                for (result, packed) in packed.chunks(self.strip_floats() / self.width).enumerate() {
                    let sweep = Sweep {
                        terms: &whole.terms[first..][..count],
                        weights: &packed[first * LINE..][..count * LINE],
                        bias: if self.pass == Pass::Forward { &packed[count * LINE..] } else { whole.bias },
                        first_result: whole.first_result + (y * across.results + x) * channels + result,
                        ..whole
                    };
                    // SAFETY: passed on from the caller.
                    unsafe { sweep.run(simd, blocks, ahead, lines) };
                }
                first += count;
            }
        }
    }
}

impl Sweep<'_> {
    /// # Safety
    /// Nothing else uses the results' pixels in the channels of this strip.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S, blocks: &[[Place; TOGETHER]], ahead: &mut Ahead, lines: usize) {
        let Some([.., last]) = blocks.last() else { return };
        assert!(self.terms.iter().all(|term| last.source + term.offset + LINE <= self.staged.len()));
        let line = Span { start: 0, len: LINE };
        for places in blocks {
            ahead.fetch(lines);
            let sources = places.map(|place| self.staged.as_ptr().wrapping_add(place.source));
            let mut sums = [[line.load(simd, self.bias)]; TOGETHER];
            for (term, weights) in self.terms.iter().zip(self.weights.as_chunks::<LINE>().0) {
                let weights = f32x16::load_array(simd, *weights);
                for ([sum], &source) in sums.iter_mut().zip(&sources) {
                    // SAFETY: no position lies beyond the last, whose terms were checked above.
                    *sum = unsafe { line_at(simd, source, term.offset) }.mul_add(weights, *sum);
                }
            }
            if self.epilogue.relu {
                for [sum] in &mut sums {
                    *sum = gated(simd, *sum, *sum);
                }
            }
            if let Some(tail) = self.epilogue.tail {
                let place = |at: usize| {
                    self.results.all().cast::<f32>().wrapping_add(self.first_result + places[at].result).cast_const()
                };
                tail.apply(
                    simd,
                    &mut sums,
                    self.epilogue.first,
                    place,
                    #[inline(always)]
                    |from| line.load(simd, from),
                );
            }
            // SAFETY: passed on from the caller.
            unsafe { self.store(sums, places) };
        }
    }

    /// # Safety
    /// As for [`Sweep::run`].
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, sums: [[f32x16<S>; 1]; TOGETHER], places: &[Place; TOGETHER]) {
        if self.lanes == LINE && self.spacing == 1 {
            let first = self.results.after(self.first_result).all();
            assert!(places[TOGETHER - 1].result + LINE <= first.len());
            for index in 0..TOGETHER {
                let line = first.cast::<f32>().wrapping_add(places[index].result);
                // SAFETY: these are the strip's channels, and no place lies beyond the last.
                sums[index][0].store_array(unsafe { &mut *line.cast() });
                // The next strip's line.
                prefetch(line.wrapping_add(LINE));
            }
            return;
        }
        // A copy, so that the sums stay in registers on the other path.
        let mut lines = [[0.0; LINE]; TOGETHER];
        for index in 0..TOGETHER {
            sums[index][0].store_array(&mut lines[index]);
        }
        for (sum, place) in lines.iter().zip(places) {
            // SAFETY: these are among the strip's channels.
            let results =
                unsafe { self.results.part(self.first_result + place.result, (self.lanes - 1) * self.spacing + 1) };
            for lane in 0..self.lanes {
                results[lane * self.spacing] = sum[lane];
            }
        }
    }
}
