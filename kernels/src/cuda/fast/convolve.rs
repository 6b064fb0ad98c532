//! Tiles and launches `convolve.cu`: a convolution's forward pass and input gradient.

use super::halo::{Halo, Slide, UNIT, resident_blocks};
use super::{Definitions, MULTIPROCESSORS, SHARED_BYTES, Shape, cheapest, combinations, tile_cycles};
use crate::cuda::call::{Source, THREADS, addresses, source};
use crate::cuda::{Card, Launch};
use crate::{Conv, Pass, Target};

const SOURCE: Source = source!("convolve.cu");

pub(super) struct Convolve {
    halo: Halo,
    pass: Pass,
    tensor_cores: bool,
    bias: bool,
    relu: bool,
    /// A warp's 16×8 tiles, and a block's warps, along positions and along filters.
    tiles: [usize; 2],
    warps: [usize; 2],
}

impl Convolve {
    pub fn choose(conv: &Conv, pass: Pass, target: &Target) -> Option<Self> {
        let forward = pass == Pass::Forward;
        let slide = if forward { Slide::forward(conv, target) } else { Slide::backward(conv, target) }?;
        let (tensor_cores, bias, relu) = (target.uses_tensor_cores(), forward && conv.bias, forward && conv.relu);
        let places = slide.pool * slide.pool;
        let pixel_cost = 1.5 / (slide.window.taps() * places) as f64;
        let boxes = [32, 64, 128, 256, 512].map(|positions| slide.best_box(positions / places, pixel_cost));
        let shapes =
            combinations([&[4, 2], &[8, 7, 6, 5, 4, 3, 2, 1], &[4, 2, 1, 8], &[1, 2, 4], &[16, 8, 6, 5, 4, 3, 2, 1]]);
        let candidates = shapes.filter_map(|[tiles_m, tiles_n, warps_m, warps_n, units]| {
            let useful = [4, 8].contains(&(warps_m * warps_n)) && (warps_n * tiles_n - 1) * 8 < slide.filters.max(32);
            let sites = boxes[(tiles_m * warps_m).ilog2() as usize - 1];
            let halo = (useful && units <= slide.units()).then(|| slide.halo(sites, units, UNIT))?;
            let it =
                Self { halo, pass, tensor_cores, bias, relu, tiles: [tiles_m, tiles_n], warps: [warps_m, warps_n] };
            (2 * it.stage_bytes() <= SHARED_BYTES && it.resident() > 0 && it.steps() <= 64).then_some(it)
        });
        cheapest(candidates, Self::cycles)
    }

    fn block_warps(&self) -> usize {
        self.warps[0] * self.warps[1]
    }

    fn block_filters(&self) -> usize {
        self.warps[1] * self.tiles[1] * 8
    }

    fn filter_blocks(&self) -> usize {
        self.halo.slide.filters.div_ceil(self.block_filters())
    }

    fn items(&self) -> usize {
        self.halo.boxes() * self.filter_blocks()
    }

    fn chunks(&self) -> usize {
        self.halo.slide.units().div_ceil(self.halo.units)
    }

    fn steps(&self) -> usize {
        (self.halo.slide.window.taps() * self.halo.units).div_ceil(2)
    }

    /// Of one chunk, for one block of filters.
    fn weight_bytes(&self) -> usize {
        self.steps() * self.block_filters() * 2 * UNIT
    }

    /// An odd last tile of weights is loaded with the 256 bytes after it.
    fn stage_bytes(&self) -> usize {
        (self.weight_bytes() + self.halo.bytes().max(256)).next_multiple_of(128)
    }

    fn resident(&self) -> usize {
        let [m, n] = self.tiles;
        let operands = if self.tensor_cores { 6 * m + 3 * n } else { 12 * (m + n) };
        let registers = 4 * m * n + operands + self.halo.registers(self.block_warps()) + 40;
        resident_blocks(self.block_warps(), registers, 2 * self.stage_bytes())
    }

    fn cycles(&self) -> f64 {
        let ([m, n], warps) = (self.tiles.map(|tiles| tiles as f64), self.block_warps() as f64);
        let (steps, weights) = (self.steps() as f64 * warps, (self.weight_bytes() / UNIT) as f64);
        let arithmetic = steps * m * n * tile_cycles(self.tensor_cores);
        let reads = if self.tensor_cores { 5.0 * m + 2.0 * n } else { 8.0 * (m + n) };
        let shared = steps * reads + weights / 8.0 + self.halo.stores() as f64 / 2.0;
        let global = weights / 2.0 + self.halo.loads() as f64 * (0.5 + 1.0 / self.halo.units as f64);
        let chunk = 0.7 * arithmetic.max(shared).max(global) + 0.3 * (arithmetic + shared + global);
        let item = self.chunks() as f64 * chunk + warps * m * n * 8.0;
        // Blocks that share a multiprocessor hide each other's barriers and waits.
        let turns = self.items().div_ceil(MULTIPROCESSORS);
        let alone = if turns.min(self.resident()) == 1 { 1.12 } else { 1.0 };
        alone * turns as f64 * item + (turns.div_ceil(self.resident()) * (self.chunks() + 1)) as f64 * 400.0
    }

    pub fn packed_bytes(&self) -> usize {
        self.filter_blocks() * self.chunks() * self.weight_bytes()
    }

    fn definitions(&self) -> Definitions {
        (self.halo.define(Definitions::new(self.tensor_cores, self.block_warps())))
            .with("BIAS RELU FLIPPED", [self.bias, self.relu, self.pass != Pass::Forward].map(usize::from))
            .with("TILES_M TILES_N", self.tiles)
            .with(
                "WARPS_N CHUNKS STAGE_BYTES RESIDENT",
                [self.warps[1], self.chunks(), self.stage_bytes(), self.resident()],
            )
    }

    pub fn pack(&self, arguments: &[u64]) -> Launch {
        let blocks = [self.packed_bytes().div_ceil(UNIT * THREADS), 1];
        self.definitions().launch(SOURCE, "pack", Shape { blocks, threads: THREADS, shared_bytes: 0 }, arguments)
    }

    pub fn lower(&self, card: &Card, arguments: &[u64]) -> Launch {
        let pointers = if self.pass == Pass::Forward {
            let [x, _, bias, packed, y, winners] = addresses(arguments);
            [x, 0, packed, bias, y, winners]
        } else {
            let [dy, mask, _, packed, dx] = addresses(arguments);
            [dy, mask, packed, 0, dx, 0]
        };
        let blocks = self.items().min(card.multiprocessors * self.resident());
        let stages = if blocks == self.items() && self.chunks() == 1 { 1 } else { 2 };
        let shape =
            Shape { blocks: [blocks, 1], threads: 32 * self.block_warps(), shared_bytes: stages * self.stage_bytes() };
        let sizes = [self.halo.slide.batch as u64, self.items() as u64];
        self.definitions().launch(SOURCE, "convolve", shape, &[&pointers[..], &sizes].concat())
    }
}
