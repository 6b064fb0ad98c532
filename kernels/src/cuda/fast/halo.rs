//! The geometry that the two convolution kernels share. The other half is `halo.cuh`.
//!
//! A *site* is one stored output pixel: with pooling, a window of four positions. In the input gradient of a strided
//! convolution it is a stride of pixels, its *phases*, which each meet other taps. A *box* is the sites that a block
//! works on at once, `[images, height, width]`, and its *halo* is the input that they read. Memory moves in *units* of
//! 16 bytes.

use super::crew::MEMORY_RATE;
use super::{MULTIPROCESSORS, cheapest};
use crate::cuda::call::Call;
use crate::geometry::product;
use crate::{Conv, DType, Target, Window};

pub(super) const UNIT: usize = 16;

/// What undoes the fused ReLU and pooling in a gradient, numbered as in `halo.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mask {
    None,
    Output,
    Winners,
}

impl Mask {
    pub fn of(conv: &Conv) -> Self {
        match (conv.pool, conv.relu) {
            (true, _) => Self::Winners,
            (false, true) => Self::Output,
            (false, false) => Self::None,
        }
    }

    /// The registers that hold a unit of a pixel with these channels, and its mask.
    pub fn registers(self, channels: usize, dtype: DType) -> usize {
        match self {
            Self::Output => 8,
            Self::Winners => 6,
            Self::None if (channels * dtype.size()).is_multiple_of(UNIT) => 4,
            Self::None => channels.min(UNIT / dtype.size()) + 1,
        }
    }

    /// The type of a mask for activations of `dtype`.
    pub fn dtype(self, dtype: DType) -> DType {
        if self == Self::Winners { DType::U8 } else { dtype }
    }
}

/// A filter's path over an image.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub batch: usize,
    pub dtype: DType,
    pub channels: usize,
    pub filters: usize,
    /// `input` and `output` are the sizes that are stored. The padding wraps below zero where it crops.
    pub window: Window,
    /// The positions along each side of a site.
    pub pool: usize,
    /// For a gradient: its mask, and a site's phases along each side.
    pub mask: Mask,
    pub spread: [usize; 2],
}

impl Slide {
    /// The forward pass, if the fast paths take this convolution. Their offsets are 32 bits wide, their masks come in
    /// eights, and they unroll the taps.
    pub fn forward(conv: &Conv, target: &Target) -> Option<Self> {
        let Conv { batch, in_channels: channels, out_channels: filters, window, dtype, .. } = *conv;
        let sizes = [
            product([batch, window.input[0], window.input[1], channels]),
            product([batch, window.output[0], window.output[1], filters]),
            product([filters, channels.next_multiple_of(8), window.taps() + 1]),
        ];
        let compact = |axis: usize| window.size[axis] * window.dilation[axis] <= 16 && window.stride[axis] <= 4;
        let whole_masks = filters.is_multiple_of(8) || Mask::of(conv) == Mask::None;
        let suits = conv.groups == 1 && whole_masks && compact(0) && compact(1);
        let is_served = target.fast && suits && sizes.iter().all(|&size| size < 1 << 30);
        let window = Window { output: conv.stored_output(), ..window };
        let pool = 1 + usize::from(conv.pool);
        is_served.then_some(Self { batch, dtype, channels, filters, window, pool, mask: Mask::None, spread: [1; 2] })
    }

    /// The input gradient, as a convolution of the expanded output gradient.
    pub fn backward(conv: &Conv, target: &Target) -> Option<Self> {
        let forward = Self::forward(conv, target)?;
        let Window { input, size, stride, padding, dilation, .. } = conv.window;
        let padding = [0, 1].map(|axis| ((size[axis] - 1) * dilation[axis]).wrapping_sub(padding[axis]));
        let window = Window { input: conv.stored_output(), output: input, size, stride: [1; 2], padding, dilation };
        let (channels, filters) = (forward.filters, forward.channels);
        let backward = Self { channels, filters, window, pool: 1, mask: Mask::of(conv), spread: stride, ..forward };
        [1, 2, 4].contains(&backward.phases()).then_some(backward)
    }

    pub fn phases(&self) -> usize {
        self.spread[0] * self.spread[1]
    }

    /// The sites along each side of an image.
    fn sides(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.window.output[axis].div_ceil(self.spread[axis]))
    }

    /// The padding in stored pixels, and what is left of it in a stride's gaps.
    fn padding(&self, axis: usize) -> [usize; 2] {
        let [padding, spread] = [self.window.padding[axis], self.spread[axis]].map(|size| size as isize);
        [padding.div_euclid(spread), padding.rem_euclid(spread)].map(|size| size as usize)
    }

    /// Whether its pixels are copied to shared memory without passing through registers.
    pub fn is_direct(&self) -> bool {
        self.mask == Mask::None && (self.channels * self.dtype.size()).is_multiple_of(UNIT)
    }

    /// The units that hold all of a pixel's channels.
    pub fn units(&self) -> usize {
        (self.channels * self.dtype.size()).div_ceil(UNIT)
    }

    /// The cycles of a launch that is bound by device memory, which hides most of the time of a `block`.
    pub fn memory_bound(&self, block: f64) -> f64 {
        let pixels = |size: [usize; 2]| self.batch * size[0] * size[1] * self.dtype.size();
        let bytes = pixels(self.window.input) * self.channels + pixels(self.window.output) * self.filters;
        0.9 * bytes as f64 / MEMORY_RATE / MULTIPROCESSORS as f64 + 0.1 * block
    }

    pub fn boxes(&self, sites: [usize; 3]) -> usize {
        let [height, width] = self.sides();
        self.batch.div_ceil(sites[0]) * height.div_ceil(sites[1]) * width.div_ceil(sites[2])
    }

    /// The box of at most `capacity` sites that wastes least: on places left empty, and on pixels that several halos
    /// load. `pixel_cost` is the cost of loading a pixel, where working on a site costs 1.
    pub fn best_box(&self, capacity: usize, pixel_cost: f64) -> [usize; 3] {
        let evenly = |whole: usize, most: usize| whole.div_ceil(whole.div_ceil(most));
        let sides = |whole: usize, most: usize| (1..=whole.min(most)).filter(move |&side| evenly(whole, side) == side);
        let [height, width] = self.sides();
        let boxes = sides(height, capacity).flat_map(|rows| {
            sides(width, capacity / rows)
                .map(move |across| [evenly(self.batch, capacity / rows / across), rows, across])
        });
        let cost = |&sites: &[usize; 3]| {
            let [rows, across] = self.halo_size(sites);
            // Each row of a halo starts a new cache line, which costs about as much as a pixel more.
            self.boxes(sites) as f64 * (capacity as f64 + pixel_cost * (sites[0] * rows * (across + 1)) as f64)
        };
        cheapest(boxes, cost).unwrap_or([1; 3])
    }

    fn halo_size(&self, sites: [usize; 3]) -> [usize; 2] {
        let Window { size, stride, dilation, .. } = self.window;
        [0, 1].map(|axis| {
            let reach = (size[axis] - 1) * dilation[axis] + self.spread[axis] - 1 - self.padding(axis)[1];
            (sites[axis + 1] * self.pool - 1) * stride[axis] + reach / self.spread[axis] + 1
        })
    }

    /// Lays out a box's halo for lanes that read `grain` bytes of each of several neighbouring sites.
    pub fn halo(self, sites: [usize; 3], units: usize, grain: usize) -> Halo {
        let [rows, across] = self.halo_size(sites);
        let step = self.window.stride.map(|stride| stride * self.pool);
        // Pixels are an odd number of grains apart, and rows and images are padded to carry that pattern on, where
        // they can be. Then neighbouring sites never share a bank.
        let pixel = if units == 1 { UNIT } else { ((units * UNIT).div_ceil(grain) | 1) * grain };
        let padded = |bytes: usize, times: usize, sites: usize| {
            let carries_on = |padded: &usize| padded * times % 128 == sites * pixel % 128;
            (bytes..bytes + 128).step_by(UNIT).find(carries_on).unwrap_or(bytes)
        };
        let plane = across.div_ceil(step[1]) * pixel;
        let row = padded(plane * step[1], step[0], sites[2]);
        Halo { slide: self, sites, units, pitches: [pixel, plane, row, padded(rows * row, 1, sites[1] * sites[2])] }
    }
}

/// A box's input in shared memory.
#[derive(Clone, Copy)]
pub(super) struct Halo {
    pub slide: Slide,
    pub sites: [usize; 3],
    /// Of each pixel, at a time.
    pub units: usize,
    /// The bytes of a pixel, a plane, a row and an image.
    pitches: [usize; 4],
}

impl Halo {
    pub fn bytes(&self) -> usize {
        self.sites[0] * self.pitches[3]
    }

    pub fn boxes(&self) -> usize {
        self.slide.boxes(self.sites)
    }

    /// The units that are written to shared memory.
    pub fn stores(&self) -> usize {
        self.sites[0] * self.slide.halo_size(self.sites).iter().product::<usize>() * self.units
    }

    /// The units that are read from global memory.
    pub fn loads(&self) -> usize {
        let cell = if self.slide.mask == Mask::Winners { 2 } else { 1 };
        let cells = self.slide.halo_size(self.sites).into_iter().map(|size| (size + 2 * cell - 2) / cell);
        self.sites[0] * cells.product::<usize>() * self.units
    }

    /// The units that each of these warps' threads loads.
    pub fn rounds(&self, warps: usize) -> usize {
        self.loads().div_ceil(32 * warps / self.units * self.units)
    }

    /// The registers in which each of those threads holds its loads.
    pub fn registers(&self, warps: usize) -> usize {
        let Slide { channels, dtype, mask, .. } = self.slide;
        self.rounds(warps) * if self.slide.is_direct() { 1 } else { mask.registers(channels, dtype) }
    }

    /// Those of a warp that only loads, which also keeps each pixel's place, and what a feed needs.
    pub fn loader_registers(&self, warps: usize, may_be_fed: bool) -> usize {
        let feed = if may_be_fed && self.slide.is_direct() { 4 * UNIT / self.slide.dtype.size() + 8 } else { 0 };
        let places = if self.slide.is_direct() { 2 } else { 4 };
        self.registers(warps) + places * self.rounds(warps) + feed + 24
    }

    pub fn define(&self, call: Call) -> Call {
        let Slide { channels, filters, window, pool, mask, spread, .. } = self.slide;
        let [down, across] = [0, 1].map(|axis| self.slide.padding(axis));
        call.with("CHANNELS FILTERS POOL MASK UNITS", [channels, filters, pool, mask as usize, self.units])
            .with("SOURCE_H SOURCE_W", window.input)
            .with("OUT_H OUT_W", window.output)
            .with("FILTER_H FILTER_W", window.size)
            .with("STRIDE_H STRIDE_W", window.stride)
            .with("PAD_H SKEW_H", down)
            .with("PAD_W SKEW_W", across)
            .with("DILATION_H DILATION_W", window.dilation)
            .with("SPREAD_H SPREAD_W", spread)
            .with("BOX_N BOX_H BOX_W", self.sites)
            .with("HALO_H HALO_W", self.slide.halo_size(self.sites))
            .with("PIXEL_BYTES PLANE_BYTES ROW_BYTES IMAGE_BYTES", self.pitches)
    }
}

/// How many blocks fit on a multiprocessor of the model card; 0 if a thread would need too many registers.
pub(super) fn resident_blocks(warps: usize, registers: usize, shared_bytes: usize) -> usize {
    let by_registers = if registers > 255 { 0 } else { (64 << 10) / (32 * warps * registers.next_multiple_of(8)) };
    by_registers.min((227 << 10) / (shared_bytes + 1024)).min(16 / warps)
}
