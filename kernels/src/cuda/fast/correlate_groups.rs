//! Tiles and launches `correlate_groups.cu`: a convolution's weight and bias gradients, by warpgroups.

use super::crew::{CACHE_RATE, Crew, GROUP, LATENCY, overlapped, product_cycles, with_product};
use super::halo::{Mask, Slide, UNIT};
use super::shares::Shares;
use super::{HOPPER_SHARED_BYTES, MULTIPROCESSORS, call, cheapest, combinations};
use crate::cuda::call::source;
use crate::cuda::path::{Path, Traits};
use crate::cuda::{Launch, Operands};
use crate::{Conv, DType, Target};

/// What is left beside the barriers and the table of biases.
const STAGES_BYTES: usize = HOPPER_SHARED_BYTES - (9 << 10);
/// The steps in a job, which are unrolled.
const MOST_STEPS: usize = 32;

pub(crate) struct CorrelateGroups {
    shares: Shares,
    crew: Crew,
    /// A warp's tiles along the channels of all taps.
    tiles: usize,
}

impl CorrelateGroups {
    pub fn choose(conv: &Conv, target: &Target) -> Option<Self> {
        let slide = Slide::forward(conv, target)?;
        let grain = if conv.dtype == DType::F32 { 2 * UNIT } else { UNIT };
        let pixel_cost = 0.8 / (slide.window.taps() * slide.pool * slide.pool) as f64;
        let boxes = [16, 32, 48, 56, 64, 96, 112, 128, 192, 208, 256].map(|sites| slide.best_box(sites, pixel_cost));
        let shapes =
            [&[2, 3][..], &[1, 2], &[256, 192, 128, 96, 64, 48, 32, 16], &[64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1]];
        let candidate = |([groups, loaders, filters, units], sites): ([usize; 4], _)| {
            let channels = units * UNIT / conv.dtype.size();
            let tiles = (channels * slide.window.taps()).div_ceil(16 * GROUP * groups);
            let is_useful = filters / 2 < slide.filters.max(9) && units / 2 < slide.units() && groups + loaders <= 4;
            let halo = is_useful.then(|| slide.halo(sites, units, grain))?;
            let crew = Crew { loaders: GROUP * loaders, ..Crew::together(GROUP * groups) };
            let mut it = Self { shares: Shares::new(conv, halo, 1, [filters, channels]), crew, tiles };
            it.crew = it.crew.with_registers(it.worker_registers(), filters / 8)?;
            it.crew.stages = (STAGES_BYTES / it.stage_bytes()).min(6);
            it.shares.fill(MULTIPROCESSORS, target);
            it.fits().then_some(it)
        };
        let shapes = combinations(shapes).flat_map(|shape| boxes.map(|sites| (shape, sites)));
        cheapest(shapes.filter_map(candidate), Self::cycles)
    }

    fn slide(&self) -> &Slide {
        &self.shares.halo.slide
    }

    /// For each place of the pooling window.
    fn steps(&self) -> usize {
        (self.shares.halo.sites.iter().product::<usize>() * self.slide().dtype.size()).div_ceil(2 * UNIT)
    }

    fn places(&self) -> usize {
        self.slide().pool.pow(2)
    }

    /// The units of the gradient that a job reads.
    fn gradient_units(&self) -> usize {
        2 * self.steps() * self.shares.block[0]
    }

    /// Those that each loader holds. In tf32 it takes four sites together.
    fn held_units(&self) -> usize {
        let together = if self.slide().dtype == DType::F32 { 4 } else { 1 };
        let across = self.shares.block[0] * self.slide().dtype.size() / UNIT;
        self.gradient_units().div_ceil(32 * self.crew.loaders / across * across * together) * together
    }

    fn stage_bytes(&self) -> usize {
        let Slide { dtype, .. } = *self.slide();
        // bf16 lies in whole panels.
        let filters = self.shares.block[0].next_multiple_of(if dtype == DType::Bf16 { 64 } else { 1 });
        let gradient = self.places() * self.steps() * filters * 2 * UNIT;
        self.shares.halo.bytes().next_multiple_of(1024) + gradient.next_multiple_of(1024)
    }

    /// Whether the gradient is copied to shared memory without passing through registers.
    fn is_direct(&self) -> bool {
        self.shares.mask == Mask::None && self.slide().filters.is_multiple_of(8)
    }

    fn worker_registers(&self) -> usize {
        let sites = self.steps() * self.slide().dtype.size() / 2;
        self.tiles * (self.shares.block[0] / 2 + 8 + self.places()) + sites + 24
    }

    fn fits(&self) -> bool {
        let Slide { filters, dtype, .. } = *self.slide();
        let each = 2 + if self.is_direct() { 0 } else { self.shares.mask.registers(filters, dtype) };
        let held = self.held_units() * each + 8 * usize::from(self.shares.bias);
        let has_registers =
            held + self.shares.halo.loader_registers(self.crew.loaders, true) <= self.crew.loader_registers();
        let has_room = self.crew.stages >= 2 && self.shares.sums_bytes() <= STAGES_BYTES;
        has_registers && has_room && self.steps() * self.places() <= MOST_STEPS
    }

    pub fn cycles(&self) -> f64 {
        let (halo, slide) = (&self.shares.halo, self.slide());
        let products = self.steps() * self.places() * self.tiles * self.crew.workers / GROUP;
        let [arithmetic, reads] = product_cycles(products as f64, self.shares.block[0] / 8);
        let stores = (3 * halo.stores() + self.places() * self.gradient_units()) as f64 / 8.0;
        let cache = ((halo.loads() + self.gradient_units()) * UNIT) as f64 / CACHE_RATE;
        let instructions = 60 * halo.rounds(self.crew.loaders) + (5 + 10 * self.places()) * self.held_units();
        let lag = if self.is_direct() && slide.is_direct() { self.crew.stages.div_ceil(2) } else { 1 };
        let job =
            overlapped([arithmetic, reads + stores, cache, LATENCY / lag as f64 + 1.5 * instructions as f64]) + 100.0;
        let ending = self.shares.sums_bytes() as f64 / 20.0;
        let block = LATENCY + (self.shares.boxes_each() as f64 + 0.5) * job + ending;
        let all = self.shares.blocks().div_ceil(MULTIPROCESSORS) as f64 * block;
        all.max(slide.memory_bound(block)) + self.shares.adding_cycles()
    }
}

impl Path for CorrelateGroups {
    fn traits(&self) -> Traits {
        self.shares.traits()
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch> {
        let dtype = self.slide().dtype;
        let call = call(source!("correlate_groups.cu"), "correlate_groups", dtype, true)
            .with("TILES_M DIRECT_GRADIENT", [self.tiles, self.is_direct().into()])
            .with_shared_bytes((self.crew.stages * self.stage_bytes()).max(self.shares.sums_bytes()));
        let call = with_product(self.crew.define(call, self.stage_bytes()), dtype, self.shares.block[0] / 8, true);
        self.shares.launches(call, self.crew.threads(), operands)
    }
}
