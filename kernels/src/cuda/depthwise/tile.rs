//! What one thread works on, in any pass. The other half is `depthwise.cuh`.
//!
//! A pass goes from *sources* to *results*: from the input to the output, or back in the input gradient. A tile is a
//! small box of result pixels, in a *bundle* of neighbouring channels.

use std::collections::{BTreeMap, BTreeSet};

use crate::cuda::call::{Call, Source, window_extent};
use crate::{Conv, Pass, Target, Window};

/// The most channels of a source pixel that a thread holds, and so the largest group.
const MAX_SOURCE_CHANNELS: usize = 8;
/// The channels in a bundle: up to 16 bytes of weights. Eight `bf16` would halve the tile, and so add loads.
const BUNDLES: [usize; 3] = [4, 2, 1];
/// The registers that hold a tile's results.
const TILE_REGISTERS: usize = 32;
/// The most pixels along one side of a tile.
const MAX_SIDE: usize = 8;
/// A tile's code is unrolled. This many multiplications are 32 KiB of it, which stays in the instruction cache.
const MAX_PRODUCTS: usize = 2048;
/// Offsets are `int`s, with room for threads past the end.
const MAX_ELEMENTS: usize = 1 << 30;

/// Along one axis, a result that a source touches, and the tap between them.
struct Meeting {
    result: isize,
    tap: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub conv: Conv,
    /// Whether the results are the input's gradient.
    pub transposed: bool,
    /// The channels in a bundle: whole groups, or a part of one.
    pub own: usize,
    /// In pixels. Multiples of the stride if transposed, so that all tiles meet the same taps.
    pub sides: [usize; 2],
    /// The rows of the filter that are visited.
    pub band: usize,
}

impl Tile {
    /// Those that suit the convolution, with the whole filter as their band.
    pub fn candidates(conv: &Conv, pass: Pass, target: &Target) -> Vec<Self> {
        let window = conv.window;
        let [input, output] = [window.input, window.output].map(|size| size.map(|len| len.saturating_add(MAX_SIDE)));
        let overhanging = Window { input, output, ..window };
        let channels = conv.in_channels.max(conv.out_channels);
        let is_small = window_extent(&overhanging, conv.batch, channels) < MAX_ELEMENTS;
        if !target.fast || conv.groups == 1 || conv.pool || !is_small {
            return Vec::new();
        }
        let transposed = pass == Pass::InputGradient;
        let boxes = (1..=MAX_SIDE).flat_map(|columns| (1..=MAX_SIDE).map(move |rows| [rows, columns]));
        let tiles = boxes
            .flat_map(|sides| BUNDLES.map(|own| Self { conv: *conv, transposed, own, sides, band: window.size[0] }));
        tiles.filter(Self::is_regular).collect()
    }

    fn is_regular(&self) -> bool {
        let group = self.results() / self.conv.groups;
        let keeps_to_groups = self.own.is_multiple_of(group) || group.is_multiple_of(self.own);
        keeps_to_groups
            && self.results().is_multiple_of(self.own)
            && self.read() <= MAX_SOURCE_CHANNELS
            && self.pixels() * self.own <= TILE_REGISTERS
            && (0..2).all(|axis| self.sides[axis].is_multiple_of(self.period(axis)))
    }

    /// Whether the unrolled code is short enough.
    pub fn is_compact(&self) -> bool {
        let products = self.pixels() * self.own * self.depth() * self.taps() / (self.period(0) * self.period(1));
        products <= MAX_PRODUCTS
    }

    /// Whether a thread's source channels are its own, so that it can feed them.
    pub fn takes_feed(&self) -> bool {
        self.depth() == 1 && self.read() == self.own
    }

    /// The distance between results that meet the same taps.
    pub fn period(&self, axis: usize) -> usize {
        if self.transposed { self.conv.window.stride[axis] } else { 1 }
    }

    /// The channels of a result pixel.
    pub fn results(&self) -> usize {
        if self.transposed { self.conv.in_channels } else { self.conv.out_channels }
    }

    /// The source channels behind one result.
    pub fn depth(&self) -> usize {
        (if self.transposed { self.conv.out_channels } else { self.conv.in_channels }) / self.conv.groups
    }

    /// The source channels behind a bundle.
    fn read(&self) -> usize {
        self.own.div_ceil(self.results() / self.conv.groups) * self.depth()
    }

    /// Those of the whole layer.
    pub fn weights(&self) -> usize {
        self.conv.out_channels * self.conv.patch_len()
    }

    pub fn bundles(&self) -> usize {
        self.results() / self.own
    }

    pub fn pixels(&self) -> usize {
        self.sides[0] * self.sides[1]
    }

    /// Those of the band.
    pub fn taps(&self) -> usize {
        self.band * self.conv.window.size[1]
    }

    /// The tiles that cover one bundle of one image.
    pub fn sites(&self) -> usize {
        let Window { input, output, .. } = self.conv.window;
        let [height, width] = if self.transposed { input } else { output };
        height.div_ceil(self.sides[0]) * width.div_ceil(self.sides[1])
    }

    /// The sources that a tile reads along an axis, counted from its corner, and what each of them touches.
    fn meetings(&self, axis: usize) -> BTreeMap<isize, Vec<Meeting>> {
        let Window { size, stride, padding, dilation, .. } = self.conv.window;
        let stride = stride[axis] as isize;
        let mut meetings = BTreeMap::<_, Vec<_>>::new();
        for tap in 0..[self.band, size[1]][axis] {
            let shift = (tap * dilation[axis]) as isize - padding[axis] as isize;
            for result in 0..self.sides[axis] as isize {
                if !self.transposed {
                    meetings.entry(result * stride + shift).or_default().push(Meeting { result, tap });
                } else if (result - shift) % stride == 0 {
                    meetings.entry((result - shift) / stride).or_default().push(Meeting { result, tap });
                }
            }
        }
        meetings
    }

    /// The statements of `VISITS`. As loops, which the compiler would unroll and prune, they compile more slowly.
    fn visits(&self) -> String {
        let across = self.meetings(1);
        let mut visits = String::new();
        let mut seen = BTreeSet::new();
        for (y, rows) in self.meetings(0) {
            for (x, columns) in &across {
                visits += &format!("pixel = sources.fetch({y}, {x}, feed); ");
                for (row, column) in rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column))) {
                    let tap = row.tap * self.conv.window.size[1] + column.tap;
                    if seen.insert(tap) {
                        visits += &format!("prepare({tap}); ");
                    }
                    visits += &format!("join({}, {}, {tap}); ", row.result, column.result);
                }
            }
        }
        visits
    }

    /// The instructions that move an image's sources and results, with `extra` more for each tile.
    pub fn accesses(&self, extra: usize) -> usize {
        let pieces = self.read() / self.piece();
        let source_pixels = self.meetings(0).len() * self.meetings(1).len();
        self.bundles() * self.sites() * (source_pixels * pieces + self.pixels() + extra)
    }

    /// The source channels that move in one instruction.
    fn piece(&self) -> usize {
        (1 << self.read().trailing_zeros()).min(BUNDLES[0])
    }

    /// A launch of a module that includes `depthwise.cuh`.
    pub fn call(&self, source: Source, entry: &'static str) -> Call {
        let Window { input, output, size, stride, dilation, .. } = self.conv.window;
        let mut call = Call::new(source, entry, self.conv.dtype, self.own, 0)
            .with_constant("RESIDENT_BLOCKS", super::RESIDENT_BLOCKS)
            .with_constant("TRANSPOSED", self.transposed.into())
            .with_constant("BIAS", (self.conv.bias && !self.transposed).into())
            .with_constant("RELU", self.conv.relu.into())
            .with_constant("GROUPS", self.conv.groups)
            .with_constant("RESULTS", self.results())
            .with_constant("DEPTH", self.depth())
            .with_constant("READ", self.read())
            .with_constant("PIECE", self.piece())
            .with_constant("ROW_DILATION", dilation[0])
            .with_macro("VISITS", &self.visits());
        let (sources, results) = if self.transposed { (output, input) } else { (input, output) };
        let step = |axis: usize| match self.transposed {
            true => self.sides[axis] / stride[axis],
            false => self.sides[axis] * stride[axis],
        };
        for (axis, name) in ["DOWN", "ACROSS"].into_iter().enumerate() {
            call = call
                .with_constant(&format!("SOURCES_{name}"), sources[axis])
                .with_constant(&format!("RESULTS_{name}"), results[axis])
                .with_constant(&format!("TAPS_{name}"), size[axis])
                .with_constant(&format!("TILE_{name}"), self.sides[axis])
                .with_constant(&format!("STEP_{name}"), step(axis));
        }
        call
    }
}
