//! Tiles and launches `correlate.cu`: a convolution's weight and bias gradients.

use super::halo::{Halo, Mask, Slide, UNIT, resident_blocks};
use super::{Definitions, MULTIPROCESSORS, SHARED_BYTES, Shape, cheapest, combinations, tile_cycles};
use crate::cuda::Lowered;
use crate::cuda::call::{Source, THREADS, addresses, source};
use crate::{Conv, DType, Target, Window};

const SOURCE: Source = source!("correlate.cu");
const FLOAT: usize = size_of::<f32>();

pub(super) struct Correlate {
    /// Its filter is one band.
    halo: Halo,
    /// The filter's rows are cut into this many bands, for different blocks, when a warp cannot hold all its taps.
    bands: usize,
    tensor_cores: bool,
    bias: bool,
    mask: Mask,
    /// A warp's 16×8 tiles along filters and along channels.
    tiles: [usize; 2],
    /// A block's warps along filters, along channels and along sites.
    warps: [usize; 3],
    /// The number of blocks that sum for the same weights.
    shares: usize,
}

impl Correlate {
    pub fn choose(conv: &Conv, target: &Target) -> Option<Self> {
        let (whole, tensor_cores) = (Slide::forward(conv, target)?, target.uses_tensor_cores());
        let ([height, width], mut candidates) = (whole.window.size, Vec::new());
        let grain = if tensor_cores && conv.dtype == DType::F32 { 2 * UNIT } else { UNIT };
        for (bands, capacity) in
            [1, height].into_iter().flat_map(|bands| [16, 32, 48, 64, 96, 128, 256].map(|sites| (bands, sites)))
        {
            let slide = Slide { window: Window { size: [height / bands, width], ..whole.window }, ..whole };
            let sites = slide.best_box(capacity, 0.8 / (slide.window.taps() * slide.pool * slide.pool) as f64);
            for [tiles_m, tiles_n, warps_m, warps_n] in
                combinations([&[2, 1, 4], &[2, 1, 3, 4], &[2, 1, 4], &[2, 1, 4]])
            {
                let oversized =
                    warps_m * tiles_m * 8 >= slide.filters.max(9) || warps_n * tiles_n * 4 >= slide.channels.max(5);
                if oversized || warps_m * warps_n > 8 || 4 * tiles_m * tiles_n * slide.window.taps() > 160 {
                    continue;
                }
                let units = (warps_n * tiles_n * 8 * conv.dtype.size() / UNIT).min(slide.units());
                let (halo, warps) = (slide.halo(sites, units, grain), [warps_m, warps_n, 8 / (warps_m * warps_n)]);
                let (bias, mask, tiles) = (conv.bias, Mask::of(conv), [tiles_m, tiles_n]);
                let mut it = Self { halo, bands, tensor_cores, bias, mask, tiles, warps, shares: 1 };
                if it.shared_bytes() <= SHARED_BYTES && it.resident() > 0 {
                    let wanted = MULTIPROCESSORS * it.resident() / it.weight_blocks();
                    let most = wanted.min(target.tile_bytes / (it.share_len() * FLOAT)).max(1);
                    it.shares = halo.boxes().div_ceil(halo.boxes().div_ceil(most));
                    candidates.push(it);
                }
            }
        }
        cheapest(candidates, Self::cycles)
    }

    /// A block's filters and channels.
    fn block(&self) -> [usize; 2] {
        [self.warps[0] * self.tiles[0] * 16, self.warps[1] * self.tiles[1] * 8]
    }

    fn weight_blocks(&self) -> usize {
        let ([filters, channels], slide) = (self.block(), &self.halo.slide);
        slide.filters.div_ceil(filters) * slide.channels.div_ceil(channels) * self.bands
    }

    fn taps(&self) -> usize {
        self.halo.slide.window.taps()
    }

    /// All weights, then all biases.
    fn share_len(&self) -> usize {
        self.halo.slide.filters * (self.halo.slide.channels * self.taps() * self.bands + 1)
    }

    /// The sites that a warp sums in one step.
    fn depth(&self) -> usize {
        if self.tensor_cores { 2 * UNIT / self.halo.slide.dtype.size() } else { 1 }
    }

    fn steps(&self) -> usize {
        self.halo.sites.iter().product::<usize>().div_ceil(self.depth())
    }

    fn mask_dtype(&self) -> DType {
        if self.mask == Mask::Winners { DType::U8 } else { self.halo.slide.dtype }
    }

    /// The gradient's and the mask's, in one stage.
    fn gradient_bytes(&self) -> usize {
        let pitch = |dtype: DType| self.block()[0] * dtype.size() + 32;
        let masks = if self.mask == Mask::None { 0 } else { pitch(self.mask_dtype()) };
        self.steps() * self.depth() * (pitch(self.halo.slide.dtype) + masks)
    }

    /// Tiles of channels that the input lacks read up to 256 bytes past the halo.
    fn stage_bytes(&self) -> usize {
        (self.halo.bytes().next_multiple_of(32) + self.gradient_bytes().max(256)).next_multiple_of(128)
    }

    /// The block's sums reuse the stages at the end: the bytes of one copy, and how many copies there are room for.
    fn sums(&self) -> (usize, usize) {
        let bytes = self.block()[0] * (self.block()[1] * self.taps() + 1) * FLOAT;
        (bytes, 1 << (SHARED_BYTES / bytes).clamp(1, self.warps[2]).ilog2())
    }

    fn shared_bytes(&self) -> usize {
        (2 * self.stage_bytes()).max(self.sums().0 * self.sums().1)
    }

    fn resident(&self) -> usize {
        let ([m, n], places) = (self.tiles, self.halo.slide.pool.pow(2));
        let registers = 4 * m * n * self.taps() + (4 * places + 2) * m + 4 * n + self.halo.registers(8) + 40;
        resident_blocks(8, registers, self.shared_bytes())
    }

    fn cycles(&self) -> f64 {
        let ([m, n], slide) = (self.tiles.map(|tiles| tiles as f64), &self.halo.slide);
        let (places, taps) = (slide.pool.pow(2) as f64, self.taps() as f64);
        let shifts = slide.window.size.iter().map(|size| (size + slide.pool - 1) as f64).product::<f64>();
        // In steps of eight 4-byte sites, as the costs are.
        let steps = (8 * self.steps().div_ceil(self.warps[2])) as f64 / if self.tensor_cores { 1.0 } else { 8.0 };
        let arithmetic = steps * places * taps * m * n * tile_cycles(self.tensor_cores);
        let (reads, selects) = if self.tensor_cores { (2.0, self.depth() as f64 / 4.0) } else { (8.0, 8.0) };
        let moved = (self.halo.loads() + self.gradient_bytes() / UNIT) as f64;
        let shared = steps * (reads * (shifts * n + 3.0 * m) + selects * places * m + 10.0) + moved / 8.0;
        let one_box = 0.7 * arithmetic.max(shared).max(moved) + 0.3 * (arithmetic + shared + moved);
        let boxes = self.halo.boxes().div_ceil(self.shares) as f64;
        let ending = (self.sums().0 * self.warps[2]) as f64 / 48.0;
        let turns = (self.weight_blocks() * self.shares).div_ceil(MULTIPROCESSORS);
        let adding = if self.shares > 1 { 3000.0 + self.scratch_bytes() as f64 / 1200.0 } else { 0.0 };
        turns as f64 * (boxes * one_box + ending)
            + turns.div_ceil(self.resident()) as f64 * (boxes + 1.0) * 400.0
            + adding
    }

    pub fn scratch_bytes(&self) -> usize {
        if self.shares > 1 { self.shares * self.share_len() * FLOAT } else { 0 }
    }

    pub fn lower(&self, arguments: &[u64], scratch: u64) -> Lowered {
        let ([dy, mask, x, weights, biases], slide) = (addresses(arguments), &self.halo.slide);
        let adders = (self.shares / 8).next_power_of_two().min(32);
        let definitions = (self.halo.define(Definitions::new(self.tensor_cores, 8)))
            .with_type("Mask", self.mask_dtype())
            .with("BIAS GRADIENT_MASK BANDS ADDERS", [self.bias.into(), self.mask as usize, self.bands, adders])
            .with("TILES_M TILES_N", self.tiles)
            .with("WARPS_M WARPS_N WARPS_K", self.warps)
            .with("COPIES STAGE_BYTES RESIDENT", [self.sums().1, self.stage_bytes(), self.resident()]);
        let shared_biases = scratch + ((self.share_len() - slide.filters) * FLOAT) as u64;
        let sums = if self.shares > 1 { [scratch, shared_biases] } else { [weights, biases] };
        let shape =
            Shape { blocks: [self.weight_blocks(), self.shares], threads: 256, shared_bytes: self.shared_bytes() };
        let fields = [x, dy, mask, sums[0], sums[1], slide.batch as u64, self.halo.boxes() as u64];
        let mut launches = vec![definitions.launch(SOURCE, "correlate", shape, &fields)];
        if self.shares > 1 {
            let blocks = [(self.share_len() / 4).div_ceil(THREADS / adders), 1];
            let shape = Shape { blocks, threads: THREADS, shared_bytes: 0 };
            launches.push(definitions.launch(
                SOURCE,
                "add_shares",
                shape,
                &[scratch, weights, biases, self.shares as u64],
            ));
        }
        Lowered { launches, scratch_used: self.scratch_bytes() }
    }
}
