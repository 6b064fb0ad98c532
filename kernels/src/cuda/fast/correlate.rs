//! Tiles and launches `correlate.cu`: a convolution's weight and bias gradients, by single warps.

use super::crew::Crew;
use super::halo::{Mask, Slide, UNIT, resident_blocks};
use super::shares::Shares;
use super::{MULTIPROCESSORS, SHARED_BYTES, call, cheapest, combinations, tile_cycles};
use crate::cuda::call::source;
use crate::cuda::path::{Path, Traits};
use crate::cuda::{Launch, Operands};
use crate::{Conv, DType, Target, Window};

pub(crate) struct Correlate {
    shares: Shares,
    tensor_cores: bool,
    /// A warp's 16×8 tiles along filters and along channels.
    tiles: [usize; 2],
    /// A block's warps along filters, along channels and along sites.
    warps: [usize; 3],
}

impl Correlate {
    pub fn choose(conv: &Conv, target: &Target) -> Option<Self> {
        let whole = Slide::forward(conv, target).filter(|slide| slide.filters.is_multiple_of(8))?;
        let tensor_cores = target.uses_tensor_cores();
        let [height, width] = whole.window.size;
        let mut candidates = Vec::new();
        let grain = if tensor_cores && conv.dtype == DType::F32 { 2 * UNIT } else { UNIT };
        for [capacity, bands] in combinations([&[16, 32, 48, 64, 96, 128, 256], &[1, height]]) {
            let slide = Slide { window: Window { size: [height / bands, width], ..whole.window }, ..whole };
            let sites = slide.best_box(capacity, 0.8 / (slide.window.taps() * slide.pool * slide.pool) as f64);
            let shapes = combinations([&[2, 1, 4], &[2, 1, 3, 4], &[2, 1, 4], &[2, 1, 4]]);
            for [tiles_m, tiles_n, warps_m, warps_n] in shapes {
                let block = [warps_m * tiles_m * 16, warps_n * tiles_n * 8];
                let oversized = block[0] / 2 >= slide.filters.max(9) || block[1] / 2 >= slide.channels.max(5);
                if oversized || warps_m * warps_n > 8 || 4 * tiles_m * tiles_n * slide.window.taps() > 160 {
                    continue;
                }
                let halo = slide.halo(sites, (block[1] * conv.dtype.size() / UNIT).min(slide.units()), grain);
                let shares = Shares::new(conv, halo, bands, block);
                let warps = [warps_m, warps_n, 8 / (warps_m * warps_n)];
                let mut it = Self { shares, tensor_cores, tiles: [tiles_m, tiles_n], warps };
                if it.shared_bytes() <= SHARED_BYTES && it.resident() > 0 {
                    it.shares.fill(MULTIPROCESSORS * it.resident(), target);
                    candidates.push(it);
                }
            }
        }
        cheapest(candidates, Self::cycles)
    }

    fn taps(&self) -> usize {
        self.shares.halo.slide.window.taps()
    }

    /// The sites that a warp sums in one step.
    fn depth(&self) -> usize {
        if self.tensor_cores { 2 * UNIT / self.shares.halo.slide.dtype.size() } else { 1 }
    }

    fn steps(&self) -> usize {
        self.shares.halo.sites.iter().product::<usize>().div_ceil(self.depth())
    }

    /// The gradient's and the mask's, in one stage.
    fn gradient_bytes(&self) -> usize {
        let Shares { halo, block, mask, .. } = &self.shares;
        let pitch = |dtype: DType| block[0] * dtype.size() + 32;
        let masks = if *mask == Mask::None { 0 } else { pitch(mask.dtype(halo.slide.dtype)) };
        self.steps() * self.depth() * (pitch(halo.slide.dtype) + masks)
    }

    /// Tiles of channels that the input lacks read up to 256 bytes past the halo.
    fn stage_bytes(&self) -> usize {
        (self.shares.halo.bytes().next_multiple_of(128) + self.gradient_bytes().max(256)).next_multiple_of(128)
    }

    /// The block's sums reuse the stages at the end: the bytes of one copy, and how many copies there are room for.
    fn sums(&self) -> (usize, usize) {
        let bytes = self.shares.sums_bytes();
        (bytes, 1 << (SHARED_BYTES / bytes).clamp(1, self.warps[2]).ilog2())
    }

    fn shared_bytes(&self) -> usize {
        (2 * self.stage_bytes()).max(self.sums().0 * self.sums().1)
    }

    fn resident(&self) -> usize {
        let ([m, n], places) = (self.tiles, self.shares.halo.slide.pool.pow(2));
        let registers = 4 * m * n * self.taps() + (4 * places + 2) * m + 4 * n + self.shares.halo.registers(8) + 40;
        resident_blocks(8, registers, self.shared_bytes())
    }

    pub fn cycles(&self) -> f64 {
        let ([m, n], slide) = (self.tiles.map(|tiles| tiles as f64), &self.shares.halo.slide);
        let (places, taps) = (slide.pool.pow(2) as f64, self.taps() as f64);
        let shifts = slide.window.size.iter().map(|size| (size + slide.pool - 1) as f64).product::<f64>();
        // In steps of eight 4-byte sites, as the costs are.
        let steps = (8 * self.steps().div_ceil(self.warps[2])) as f64 / if self.tensor_cores { 1.0 } else { 8.0 };
        let arithmetic = steps * places * taps * m * n * tile_cycles(self.tensor_cores);
        let (reads, selects) = if self.tensor_cores { (2.0, self.depth() as f64 / 4.0) } else { (8.0, 8.0) };
        let moved = (self.shares.halo.loads() + self.gradient_bytes() / UNIT) as f64;
        let shared = steps * (reads * (shifts * n + 3.0 * m) + selects * places * m + 10.0) + moved / 8.0;
        let one_box = 0.7 * arithmetic.max(shared).max(moved) + 0.3 * (arithmetic + shared + moved);
        let boxes = self.shares.boxes_each() as f64;
        let ending = (self.sums().0 * self.warps[2]) as f64 / 48.0;
        let turns = self.shares.blocks().div_ceil(MULTIPROCESSORS);
        turns as f64 * (boxes * one_box + ending)
            + turns.div_ceil(self.resident()) as f64 * (boxes + 1.0) * 400.0
            + self.shares.adding_cycles()
    }
}

impl Path for Correlate {
    fn traits(&self) -> Traits {
        self.shares.traits()
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch> {
        let call = call(source!("correlate.cu"), "correlate", self.shares.halo.slide.dtype, self.tensor_cores)
            .with("TILES_M TILES_N", self.tiles)
            .with("WARPS_M WARPS_N WARPS_K", self.warps)
            .with("COPIES RESIDENT", [self.sums().1, self.resident()])
            .with_shared_bytes(self.shared_bytes());
        let crew = Crew::together(8);
        self.shares.launches(crew.define(call, self.stage_bytes()), crew.threads(), operands)
    }
}
