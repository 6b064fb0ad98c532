//! Tiles and launches `gradient.cu`: the weight and bias gradients.

use super::tile::Tile;
use super::{RESIDENT_BLOCKS, WEIGHT_REGISTERS};
use crate::cuda::call::{FLOAT, THREADS, WARP, source};
use crate::cuda::fast::MULTIPROCESSORS;
use crate::cuda::operands::{Layer, Operands};
use crate::cuda::path::{Path, Traits};
use crate::cuda::{Launch, add};
use crate::{Conv, Pass, Target};

/// The shared memory that a block has on every card without asking.
const SHARED_BYTES: usize = 48 << 10;
/// A block's filters, at most: a cache line of `f32`.
const BLOCK_FILTERS: usize = 32;
/// The registers for a tile's gradients and the weights' sums together.
const HELD_REGISTERS: usize = 80;

pub(crate) struct Gradient {
    tile: Tile,
    /// The number of blocks that sum for the same weights.
    shares: usize,
}

impl Gradient {
    pub fn choose(conv: &Conv, target: &Target) -> Option<Self> {
        let banded = |tile: Tile| {
            let most = WEIGHT_REGISTERS / (tile.own * tile.depth() * conv.window.size[1]);
            let band = (most > 0).then(|| tile.band.div_ceil(tile.band.div_ceil(most)))?;
            Some(Self { tile: Tile { band, ..tile }, shares: 1 })
        };
        let fits = |Self { tile, .. }: &Self| {
            tile.own * (tile.pixels() + tile.depth() * tile.taps()) <= HELD_REGISTERS && tile.is_compact()
        };
        let candidates = Tile::candidates(conv, Pass::WeightGradient, target).into_iter().filter_map(banded);
        let best = candidates.filter(fits).min_by_key(|it| it.bands() * it.tile.accesses(0))?;

        // One wave of blocks on the model card, whatever card is at hand.
        let wave = MULTIPROCESSORS * RESIDENT_BLOCKS / best.weight_blocks();
        let most = wave.min(target.tile_bytes / (best.share_len() * FLOAT)).max(1);
        let turns = best.sites().div_ceil(THREADS / best.lanes());
        Some(Self { shares: turns.min(most), ..best })
    }

    /// A filter whose sums would not fit in a thread is cut into bands of rows, for different blocks.
    fn bands(&self) -> usize {
        self.tile.conv.window.size[0].div_ceil(self.tile.band)
    }

    /// A block's bundles: a power of two, so that shuffles can add the threads of a warp that have the same one.
    fn lanes(&self) -> usize {
        let tile = &self.tile;
        let bundle_bytes = THREADS / WARP * tile.own * (tile.depth() * tile.taps() + 1) * FLOAT;
        let fitting = 1 << (SHARED_BYTES / bundle_bytes).ilog2();
        (BLOCK_FILTERS / tile.own).min(tile.bundles().next_power_of_two()).min(fitting)
    }

    fn weight_blocks(&self) -> usize {
        self.tile.bundles().div_ceil(self.lanes()) * self.bands()
    }

    fn sites(&self) -> usize {
        self.tile.conv.batch * self.tile.sites()
    }

    /// All weights, then any biases.
    fn share_len(&self) -> usize {
        self.tile.weights() + if self.tile.conv.bias { self.tile.results() } else { 0 }
    }
}

impl Path for Gradient {
    fn traits(&self) -> Traits {
        let scratch_bytes = (self.shares - 1) * self.share_len() * FLOAT;
        Traits { scratch_bytes, packing: None, takes_feed: self.tile.takes_feed() }
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch> {
        let Layer { x, weight, bias, y, mask, .. } = operands.layer(Pass::WeightGradient);
        let call = (self.tile.call(source!("gradient.cu"), "depthwise_gradient").fed(operands.feed))
            .with("LANES BAND_ROWS", [self.lanes(), self.tile.band])
            .pointers(&[x, y, mask, weight, bias, operands.scratch])
            .sizes(&[self.shares, self.sites()]);
        let sums = [operands.scratch, weight, bias];
        let adding = add::lower(sums, self.shares - 1, self.share_len(), self.tile.weights());
        [call.blocks([self.weight_blocks(), self.shares], THREADS)].into_iter().chain(adding).collect()
    }
}
