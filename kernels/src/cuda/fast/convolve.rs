//! Tiles and launches `convolve.cu`: a convolution's forward pass and input gradient.

use super::crew::{CACHE_RATE, Crew, GROUP, LATENCY, overlapped, product_cycles, with_product};
use super::halo::{Halo, Slide, UNIT, resident_blocks};
use super::{HOPPER_SHARED_BYTES, MULTIPROCESSORS, SHARED_BYTES, call, cheapest, combinations, tile_cycles};
use crate::cuda::Launch;
use crate::cuda::call::{FLOAT, source};
use crate::cuda::operands::{Layer, Operands};
use crate::cuda::pack::Packing;
use crate::cuda::path::{Path, Traits};
use crate::{Conv, Pass, Target};

/// For the barriers, and the origins of the moments.
const RESERVED_BYTES: usize = 2 << 10;
/// The steps in a chunk, which are unrolled.
const MOST_STEPS: usize = 64;

pub(crate) struct Convolve {
    halo: Halo,
    pass: Pass,
    tensor_cores: bool,
    bias: bool,
    relu: bool,
    crew: Crew,
    /// A warp's 16×8 tiles, and a block's workers, along positions and along filters.
    tiles: [usize; 2],
    warps: [usize; 2],
}

impl Convolve {
    pub fn choose(conv: &Conv, pass: Pass, target: &Target, has_warpgroups: bool) -> Option<Self> {
        let forward = pass == Pass::Forward;
        let slide = if forward { Slide::forward(conv, target) } else { Slide::backward(conv, target) }?;
        let (tensor_cores, bias, relu) = (target.uses_tensor_cores(), forward && conv.bias, forward && conv.relu);
        let places = slide.pool * slide.pool;
        let pixel_cost = 1.5 / (slide.window.taps() * places) as f64;
        let mut boxes = [None; 33];
        let units: &[usize] = &[16, 8, 6, 5, 4, 3, 2, 1];
        let by_warps = combinations([&[4, 2], &[8, 7, 6, 5, 4, 3, 2, 1], &[4, 2, 1, 8], &[1, 2, 4], units, &[0]])
            .filter(|[_, _, warps_m, warps_n, ..]| [4, 8].contains(&(warps_m * warps_n)));
        let by_groups = combinations([&[2, 4, 3, 1], &[32, 24, 16, 12, 8, 4, 2], &[8, 4], &[1, 2], units, &[4, 8]])
            .filter(|[_, _, warps_m, warps_n, ..]| has_warpgroups && warps_m * warps_n == 2 * GROUP);
        let candidate = |[tiles_m, tiles_n, warps_m, warps_n, units, loaders]: [usize; 6]| {
            let spare_filters = if loaders > 0 { warps_n * tiles_n * 4 } else { (warps_n * tiles_n - 1) * 8 };
            // Both units of a step must meet the same phases.
            let grain = if slide.phases() > 1 { 2 } else { 1 };
            let is_whole = tiles_m.is_multiple_of(slide.pool * slide.phases()) && units.is_multiple_of(grain);
            if !is_whole || spare_filters >= slide.filters.max(32) || units > slide.units().next_multiple_of(grain) {
                return None;
            }
            let capacity = 16 * tiles_m * warps_m / (places * slide.phases());
            let sites = *boxes[tiles_m * warps_m].get_or_insert_with(|| slide.best_box(capacity, pixel_cost));
            let mut crew = Crew { loaders, ..Crew::together(warps_m * warps_n) };
            if crew.has_groups() {
                crew = crew.with_registers((4 * tiles_n + 9) * tiles_m + tiles_n / 2 + 28, tiles_n)?;
            }
            let (halo, tiles, warps) = (slide.halo(sites, units, UNIT), [tiles_m, tiles_n], [warps_m, warps_n]);
            let mut it = Self { halo, pass, tensor_cores, bias, relu, crew, tiles, warps };
            let room = if loaders > 0 { HOPPER_SHARED_BYTES } else { SHARED_BYTES } - RESERVED_BYTES;
            it.crew.stages = (room / it.stage_bytes()).min(if loaders > 0 { 6 } else { 2 });
            (it.crew.stages >= 2 && it.resident() > 0 && it.steps() <= MOST_STEPS).then_some(it)
        };
        let cycles = |it: &Self| if it.crew.has_groups() { it.cycles_by_groups() } else { it.cycles_by_warps() };
        cheapest(by_warps.chain(by_groups).filter_map(candidate), cycles)
    }

    fn block_filters(&self) -> usize {
        self.warps[1] * self.tiles[1] * 8
    }

    fn filter_blocks(&self) -> usize {
        self.halo.slide.filters.div_ceil(self.block_filters())
    }

    /// The blocks that take turns at the boxes, for each block of filters.
    fn teams(&self, multiprocessors: usize) -> usize {
        (multiprocessors * self.resident() / self.filter_blocks()).clamp(1, self.halo.boxes())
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

    /// The blocks on a multiprocessor; 0 if a thread would need too many registers.
    fn resident(&self) -> usize {
        let [m, n] = self.tiles;
        let held = self.halo.registers(self.crew.workers);
        if self.crew.has_groups() {
            let needed = self.halo.loader_registers(self.crew.loaders, self.pass == Pass::Forward);
            return usize::from(needed <= self.crew.loader_registers());
        }
        let operands = if self.tensor_cores { 6 * m + 3 * n } else { 12 * (m + n) };
        let registers = 4 * m * n + operands + held + 40;
        resident_blocks(self.crew.workers, registers, 2 * self.stage_bytes() + RESERVED_BYTES / 2)
    }

    /// A warp's tiles along positions that take part in a step.
    fn busy_tiles(&self) -> f64 {
        (self.tiles[0] / self.halo.slide.phases()) as f64
    }

    /// For one tile. A store that fills half of a 32-byte sector is slow.
    fn storing_cycles(&self) -> f64 {
        let is_halved = 8 * self.joined_tiles() * self.halo.slide.dtype.size() < 32 && self.halo.slide.filters > 8;
        if is_halved { 60.0 / self.halo.slide.pool.pow(2) as f64 } else { 8.0 }
    }

    fn cycles_by_warps(&self) -> f64 {
        let (m, n, warps) = (self.busy_tiles(), self.tiles[1] as f64, self.crew.workers as f64);
        let (steps, weights) = (self.steps() as f64 * warps, (self.weight_bytes() / UNIT) as f64);
        let arithmetic = steps * m * n * tile_cycles(self.tensor_cores);
        let reads = if self.tensor_cores { 5.0 * m + 2.0 * n } else { 8.0 * (m + n) };
        let shared = steps * reads + weights / 8.0 + self.halo.stores() as f64 / 2.0;
        let global = weights / 2.0 + self.halo.loads() as f64 * (0.5 + 1.0 / self.halo.units as f64);
        let chunk = 0.7 * arithmetic.max(shared).max(global) + 0.3 * (arithmetic + shared + global);
        let item = self.chunks() as f64 * chunk + warps * self.tiles[0] as f64 * n * self.storing_cycles();
        // Blocks that share a multiprocessor hide each other's barriers and waits.
        let turns = (self.halo.boxes() * self.filter_blocks()).div_ceil(MULTIPROCESSORS);
        let alone = if turns.min(self.resident()) == 1 { 1.12 } else { 1.0 };
        alone * turns as f64 * item + (turns.div_ceil(self.resident()) * (self.chunks() + 1)) as f64 * 400.0
    }

    fn cycles_by_groups(&self) -> f64 {
        let (halo, slide) = (&self.halo, &self.halo.slide);
        let products = (self.steps() * self.crew.workers / GROUP) as f64 * self.busy_tiles();
        let [arithmetic, reads] = product_cycles(products, self.tiles[1]);
        // A forward pass may be fed, which takes a loader as long as a mask does.
        let is_plain = slide.is_direct() && self.pass != Pass::Forward;
        let stores = (self.weight_bytes() / 128 + halo.stores() / if is_plain { 4 } else { 2 }) as f64;
        let cache = (self.weight_bytes() + halo.loads() * UNIT) as f64 / CACHE_RATE;
        let lag = if slide.is_direct() { self.crew.stages.div_ceil(2) } else { 1 };
        let instructions =
            10 * halo.rounds(self.crew.loaders) + if is_plain { 0 } else { halo.stores() / self.crew.loaders };
        let loading = (LATENCY + 1.5 * instructions as f64 * lag as f64) / lag as f64;
        let chunk = overlapped([arithmetic, reads + stores, cache, loading]) + 100.0;
        let item = self.chunks() as f64 * chunk + (self.tiles[0] * self.tiles[1]) as f64 * 50.0 + 200.0;
        let teams = self.teams(MULTIPROCESSORS);
        let turns = halo.boxes().div_ceil(teams) * (teams * self.filter_blocks()).div_ceil(MULTIPROCESSORS);
        let block = 2.0 * LATENCY + cache + turns as f64 * item;
        block.max(slide.memory_bound(block))
    }

    /// The tiles whose filters are shuffled so that each lane's are neighbours, and are stored together.
    fn joined_tiles(&self) -> usize {
        let fits =
            |&tiles: &usize| self.tiles[1].is_multiple_of(tiles) && 2 * tiles * self.halo.slide.dtype.size() <= UNIT;
        [4, 2].into_iter().find(fits).unwrap_or(1)
    }
}

impl Path for Convolve {
    fn traits(&self) -> Traits {
        let Slide { channels, filters, window, .. } = self.halo.slide;
        let (tiles, joined) = (self.block_filters() / 8, self.joined_tiles());
        let sizes = [channels, filters, window.taps(), self.halo.units, 2 * self.steps(), self.chunks(), tiles, joined];
        let bytes = self.filter_blocks() * self.chunks() * self.weight_bytes();
        let packing = Packing { bytes, threads: bytes / UNIT, sizes };
        Traits { scratch_bytes: 0, packing: Some(packing), takes_feed: self.halo.slide.is_direct() }
    }

    fn moment_parts(&self, multiprocessors: usize) -> Option<usize> {
        Some(self.teams(multiprocessors))
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch> {
        let &Operands { card, scratch, feed, moments, .. } = operands;
        let batch = self.halo.slide.batch as u64;
        let Layer { x, bias, y, mask, packed, .. } = operands.layer(self.pass);
        let fields = match self.pass {
            Pass::Forward => [x, 0, batch, packed, bias, y, mask, scratch],
            _ => [y, mask, batch, packed, 0, x, 0, 0],
        };
        let teams = self.teams(card.multiprocessors);
        let jobs = self.halo.boxes().div_ceil(teams) * self.chunks();
        let moments_bytes = self.warps[0] * 2 * self.block_filters() * FLOAT;
        let call = call(source!("convolve.cu"), "convolve", self.halo.slide.dtype, self.tensor_cores).fed(feed);
        let mut call = (self.crew.define(self.halo.define(call), self.stage_bytes()))
            .with("BIAS RELU MOMENTS", [self.bias, self.relu, moments].map(usize::from))
            .with("TILES_M TILES_N", self.tiles)
            .with("WARPS_M WARPS_N", self.warps)
            .with("CHUNKS RESIDENT JOINED", [self.chunks(), self.resident(), self.joined_tiles()])
            .with_shared_bytes((self.crew.stages.min(jobs) * self.stage_bytes()).max(moments_bytes));
        if self.crew.has_groups() {
            call = with_product(call, self.halo.slide.dtype, self.tiles[1], false);
        }
        let call = call.pointers(&fields).sizes(&[self.halo.boxes()]);
        vec![call.blocks([teams * self.filter_blocks(), 1], self.crew.threads())]
    }
}
