//! Tiles and launches `slide.cu`: the forward pass and the input gradient.

use super::WEIGHT_REGISTERS;
use super::tile::Tile;
use crate::cuda::Launch;
use crate::cuda::call::{FLOAT, source};
use crate::cuda::operands::{Layer, Operands};
use crate::cuda::pack::Packing;
use crate::cuda::path::{Path, Traits};
use crate::{Conv, Pass, Target};

/// A line of the L1 cache.
const LINE_BYTES: usize = 128;
/// The least that device memory delivers.
const BURST_BYTES: usize = 64;

pub(crate) struct Slide(Tile);

impl Slide {
    pub fn choose(conv: &Conv, pass: Pass, target: &Target) -> Option<Self> {
        let candidates = Tile::candidates(conv, pass, target).into_iter().map(Self);
        let fitting = candidates.filter(|it| it.held_weights() <= WEIGHT_REGISTERS && it.0.is_compact());
        fitting.min_by_key(|Self(tile)| tile.accesses(tile.taps() * tile.depth()))
    }

    /// Sources are visited row by row, and a weight is held from its first use to its last.
    fn held_weights(&self) -> usize {
        let tile = &self.0;
        let size = tile.conv.window.size;
        let [rows, columns] = [0, 1].map(|axis| tile.sides[axis].min(size[axis]));
        let spans_rows = tile.sides[0] > tile.period(0);
        rows * if spans_rows { size[1] } else { columns } * tile.depth() * tile.own
    }

    /// The bundles that neighbouring threads take. Few, so that a block covers many pixels, and finds the sources that
    /// its tiles share in its own cache.
    fn lanes(&self) -> usize {
        let bundles = self.0.bundles();
        let fills_lines = |lanes: usize| {
            let bytes = lanes * self.0.own * self.0.conv.dtype.size();
            bytes >= LINE_BYTES && bytes.is_multiple_of(BURST_BYTES)
        };
        (1..bundles).find(|&lanes| bundles.is_multiple_of(lanes) && fills_lines(lanes)).unwrap_or(bundles)
    }
}

impl Path for Slide {
    fn traits(&self) -> Traits {
        let Self(tile) = self;
        let sizes = [tile.depth(), tile.results(), tile.taps(), 0, 0, tile.results() / tile.conv.groups, 0, 0];
        let packing = Packing { bytes: tile.weights() * FLOAT, threads: tile.weights(), sizes };
        Traits { scratch_bytes: 0, packing: Some(packing), takes_feed: tile.takes_feed() }
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch> {
        let Self(tile) = self;
        let pass = if tile.transposed { Pass::InputGradient } else { Pass::Forward };
        let Layer { x, bias, y, mask, packed, .. } = operands.layer(pass);
        let pointers = if tile.transposed { [y, mask, packed, 0, x] } else { [x, 0, packed, bias, y] };
        let call = tile.call(source!("slide.cu"), "depthwise").with_constant("LANES", self.lanes()).fed(operands.feed);
        vec![call.pointers(&pointers).each(tile.conv.batch * tile.sites() * tile.bundles())]
    }
}
