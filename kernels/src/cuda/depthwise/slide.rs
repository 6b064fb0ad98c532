//! Tiles and launches `slide.cu`: the forward pass and the input gradient.

use super::WEIGHT_REGISTERS;
use super::tile::Tile;
use crate::cuda::Launch;
use crate::cuda::call::{addresses, source};
use crate::cuda::pack::Packing;
use crate::cuda::path::{Operands, Path};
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

    fn weights(&self) -> usize {
        self.0.conv.out_channels * self.0.conv.patch_len()
    }
}

impl Path for Slide {
    fn packed_bytes(&self) -> usize {
        self.weights() * size_of::<f32>()
    }

    fn packing(&self) -> Option<Packing> {
        let Self(tile) = self;
        let sizes = [tile.depth(), tile.results(), tile.taps(), 0, 0, tile.results() / tile.conv.groups, 0, 0];
        Some(Packing { threads: self.weights(), sizes })
    }

    fn takes_feed(&self) -> bool {
        self.0.takes_feed()
    }

    fn lower(&self, &Operands { arguments, feed, .. }: &Operands) -> Vec<Launch> {
        let tile = &self.0;
        let pointers = if tile.transposed {
            let [dy, mask, _, packed, dx] = addresses(arguments);
            [dy, mask, packed, 0, dx]
        } else {
            let [x, _, bias, packed, y, _] = addresses(arguments);
            [x, 0, packed, bias, y]
        };
        let call = tile.call(source!("slide.cu"), "depthwise").with_constant("LANES", self.lanes()).fed(feed);
        vec![call.pointers(&pointers).each(tile.conv.batch * tile.sites() * tile.bundles())]
    }
}
