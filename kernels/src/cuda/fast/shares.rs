//! How the blocks of a weight gradient divide the weights and the boxes. The other half is `shares.cuh`.

use super::halo::{Halo, Mask};
use crate::cuda::call::{Call, FLOAT};
use crate::cuda::operands::{Layer, Operands};
use crate::cuda::path::Traits;
use crate::cuda::{Launch, add};
use crate::{Conv, Pass, Target};

pub(super) struct Shares {
    /// Its filter is one band.
    pub halo: Halo,
    /// The filter's rows are cut into this many bands, for different blocks, when a block cannot hold all its taps.
    bands: usize,
    /// A block's filters and channels.
    pub block: [usize; 2],
    pub mask: Mask,
    pub bias: bool,
    /// The number of blocks that sum for the same weights.
    pub count: usize,
}

impl Shares {
    pub fn new(conv: &Conv, halo: Halo, bands: usize, block: [usize; 2]) -> Self {
        Self { halo, bands, block, mask: Mask::of(conv), bias: conv.bias, count: 1 }
    }

    /// Takes as many shares as keep that many blocks busy, if their sums fit in the scratch.
    pub fn fill(&mut self, blocks: usize, target: &Target) {
        let most = (blocks / self.weight_blocks()).clamp(1, 1 + target.tile_bytes / (self.share_len() * FLOAT));
        self.count = self.halo.boxes().div_ceil(self.halo.boxes().div_ceil(most));
    }

    fn weight_blocks(&self) -> usize {
        let slide = &self.halo.slide;
        slide.filters.div_ceil(self.block[0]) * slide.channels.div_ceil(self.block[1]) * self.bands
    }

    pub fn blocks(&self) -> usize {
        self.weight_blocks() * self.count
    }

    pub fn boxes_each(&self) -> usize {
        self.halo.boxes().div_ceil(self.count)
    }

    /// All weights, then all biases.
    fn share_len(&self) -> usize {
        let slide = &self.halo.slide;
        slide.filters * (slide.channels * slide.window.taps() * self.bands + 1)
    }

    /// A block's sums, as it gathers them in shared memory.
    pub fn sums_bytes(&self) -> usize {
        self.block[0] * (self.block[1] * self.halo.slide.window.taps() + 1) * FLOAT
    }

    pub fn traits(&self) -> Traits {
        let scratch_bytes = (self.count - 1) * self.share_len() * FLOAT;
        Traits { scratch_bytes, packing: None, takes_feed: self.halo.slide.is_direct() }
    }

    pub fn adding_cycles(&self) -> f64 {
        if self.count > 1 { 3000.0 + (self.count * self.share_len() * FLOAT) as f64 / 1200.0 } else { 0.0 }
    }

    pub fn launches(&self, call: Call, threads: usize, operands: &Operands) -> Vec<Launch> {
        let Layer { x, weight, bias, y, mask, .. } = operands.layer(Pass::WeightGradient);
        let slide = &self.halo.slide;
        let call = (self.halo.define(call).fed(operands.feed))
            .with_type("Mask", self.mask.dtype(slide.dtype))
            .with("BIAS GRADIENT_MASK BANDS", [self.bias.into(), self.mask as usize, self.bands])
            .with("BLOCK_M BLOCK_N", self.block)
            .pointers(&[x, 0, slide.batch as u64, y, mask, weight, bias, operands.scratch])
            .sizes(&[self.halo.boxes()]);
        let pitch = self.share_len();
        let adding = add::lower([operands.scratch, weight, bias], self.count - 1, pitch, pitch - slide.filters);
        [call.blocks([self.weight_blocks(), self.count], threads)].into_iter().chain(adding).collect()
    }
}
