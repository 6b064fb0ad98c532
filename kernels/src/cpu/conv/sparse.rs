//! The gradients of a pooled convolution, without the zeros.
//!
//! Only each window's winner has a gradient, and not even that where ReLU blocked it. Which one won differs from
//! filter to filter, so the vectors here run along the *input* channels. Both gradients then come to the same loop:
//! a *bundle* of nine of the filter's taps has a vector of sums for each, which takes in a vector times one gradient
//! for each set bit of a word.

use std::ops::Range;

use fearless_simd::{f32x8, f32x16, prelude::*, u8x64, u32x16};

use super::patches::{Patches, Tile, Tiling, size_of_tile};
use crate::Conv;
use crate::cpu::simd::{LINE, Variant, each_line, opaque, padded, with_simd};
use crate::cpu::source::{Mask, Source};
use crate::cpu::team::{Limits, Shared, Team, block, unravel};
use crate::geometry::product;

/// The terms that one word chooses from.
const WORD: usize = u64::BITS as usize;
/// The taps in a bundle. Their sums fit in the registers, and are enough to hide the latency of one.
const BUNDLE: usize = 9;

pub(super) fn applies(limits: Limits, conv: &Conv) -> bool {
    let plain = conv.window.stride == [1; 2] && conv.window.dilation == [1; 2] && conv.groups == 1;
    let taps = product(conv.window.size);
    let fills_bundles = taps >= bundled(taps) / 3 * 2 && conv.window.size.iter().all(|&side| side <= BUNDLE);
    limits.fast && conv.pool && plain && fills_bundles && conv.in_channels >= LINE
}

/// So many taps, rounded up to whole bundles.
pub(super) fn bundled(taps: usize) -> usize {
    taps.div_ceil(BUNDLE).saturating_mul(BUNDLE)
}

/// Where a bundle's taps lie in rows of pixels, which have a line each. The filter's last tap fills up its bundle.
#[inline(always)]
fn offsets(bundle: usize, [rows, columns]: [usize; 2], row_step: usize) -> [usize; BUNDLE] {
    let taps: [_; BUNDLE] = std::array::from_fn(|tap| (bundle * BUNDLE + tap).min(rows * columns - 1));
    taps.map(|tap| tap / columns * row_step + tap % columns * LINE)
}

fn winners<'a>(dy: &Source<'a>) -> &'a [u8] {
    let Mask::Pool(winners) = dy.mask else { unreachable!("the layer pools") };
    winners
}

/// Calls `$function` with the widest vector type of which nine fit in the registers.
macro_rules! with_vectors {
    ($variant:expr, $function:ident($($argument:expr),*)) => {
        with_simd!($variant, |simd| match has_whole_lines(simd) {
            true => $function::<_, f32x16<_>>(simd, $($argument),*),
            false => $function::<_, f32x8<_>>(simd, $($argument),*),
        })
    };
}

#[inline(always)]
fn has_whole_lines<S: Simd>(_: S) -> bool {
    S::f32s::LEN == LINE
}

/// For each set bit, `term` gives an offset and a factor. Returns, for each of `taps`, the sum of the vectors at those
/// offsets from it times their factors.
///
/// # Safety
/// All those vectors are in bounds.
#[inline(always)]
unsafe fn sum_bundle<S: Simd, V: SimdFloat<S, Element = f32>>(
    simd: S,
    mut bits: u64,
    term: impl Fn(usize) -> (usize, f32),
    taps: [*const f32; BUNDLE],
) -> [V; BUNDLE] {
    let mut totals = [V::splat(simd, 0.0); BUNDLE];
    while bits != 0 {
        let (offset, factor) = term(bits.trailing_zeros() as usize);
        bits &= bits - 1;
        for (total, tap) in totals.iter_mut().zip(taps) {
            // SAFETY: the caller vouches for the vector.
            let values = unsafe { std::slice::from_raw_parts(tap.add(offset), V::LEN) };
            *total = V::from_slice(simd, values).mul_add(factor, *total);
        }
    }
    totals
}

#[inline(always)]
fn add_to<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, total: V, sums: &mut [f32]) {
    (total + V::from_slice(simd, &sums[..V::LEN])).store_slice(&mut sums[..V::LEN]);
}

/// Whether a word covers a tile's windows, and a line of its pixels stays in the L1 cache.
pub(super) fn suits(patches: &Patches, size: [usize; 3]) -> bool {
    product(size) <= 4 * WORD && patches.floats(size, LINE) <= 400 * LINE
}

/// The floats that [`add_weight_terms`] needs for each filter: a gradient and an offset for each window, and a word.
pub(super) const FLOATS_PER_FILTER: usize = 2 * WORD + 2;

/// Adds a tile's part of the weight gradient to `sums`, which are ordered by line of inputs, filter, tap and input.
pub(super) fn add_weight_terms(
    simd: Variant,
    patches: &Patches,
    job: &super::weight_gradient::Job,
    tile: &Tile,
    sums: &mut [f32],
    [pixels, terms]: [&mut [f32]; 2],
) {
    let terms = &mut terms[..padded(job.outputs.len()) * FLOATS_PER_FILTER];
    let size = patches.axes.map(|axis| axis.taps);
    let lines = sums.chunks_mut(job.outputs.len() * bundled(patches.taps()) * LINE);
    for (line, sums) in lines.take(job.inputs.len().div_ceil(LINE)).enumerate() {
        let first = job.inputs.start + line * LINE;
        let channels = first..job.inputs.end.min(first + LINE);
        if channels.len() < LINE {
            pixels.fill(0.0);
        }
        let steps = patches.stage_pixels(simd, &job.x, tile, channels.clone(), LINE, pixels);
        if line == 0 {
            with_simd!(simd, |simd| list_terms(simd, &job.dy, job.outputs.clone(), tile, steps, terms));
        }
        assert!(pixels.len() >= tile[0].len() * steps[0]);
        // SAFETY: the offsets are those of patches in this tile, whose pixels were just seen to fit.
        unsafe { with_vectors!(simd, add_listed(pixels, channels.len(), size, steps[1], terms, sums)) };
    }
}

/// For each line of filters, writes a line of gradients and a line of the winners' offsets for each window, and then
/// two lines with the halves of the words that say which gradients passed ReLU. Integers are kept as bits.
#[inline(always)]
fn list_terms<S: Simd>(simd: S, dy: &Source, filters: Range<usize>, tile: &Tile, steps: [usize; 3], to: &mut [f32]) {
    let ([images, rows, columns], winners) = (size_of_tile(tile), winners(dy));
    each_line!(once, filters.len(), |span| {
        let to = to[span.start * FLOATS_PER_FILTER..][..LINE * FLOATS_PER_FILTER].as_chunks_mut::<LINE>().0;
        let (zero, values, mut window) = (u32x16::splat(simd, 0), dy.values, 0);
        let (mut low, mut high) = (zero, zero);
        for (image, row) in (0..images).flat_map(|image| (0..rows / 2).map(move |row| (image, row))) {
            let start =
                ((tile[0].start + image) * dy.size[0] + tile[1].start / 2 + row) * dy.size[1] + tile[2].start / 2;
            for column in 0..columns / 2 {
                let from = span.after((start + column) * dy.channels + filters.start);
                let places = from.load_integers(simd, winners);
                let corner = image * steps[0] + 2 * (row * steps[1] + column * LINE);
                let offsets = ((places >> 1) & 1) * steps[1] as u32 + (places & 1) * LINE as u32 + corner as u32;
                (to[2 * window], to[2 * window + 1]) = (*from.load(simd, values), *f32x16::from_bits(offsets));
                let (passed, bit) = (places.simd_lt(u32::from(Conv::BLOCKED)), 1u64 << window);
                (low, high) = (passed.select(low | bit as u32, low), passed.select(high | (bit >> 32) as u32, high));
                window += 1;
            }
        }
        (to[2 * WORD], to[2 * WORD + 1]) = (*f32x16::from_bits(low), *f32x16::from_bits(high));
    });
}

/// # Safety
/// `terms` is from [`list_terms`], for the tile that is in `pixels`.
#[inline(always)]
unsafe fn add_listed<S: Simd, V: SimdFloat<S, Element = f32>>(
    simd: S,
    pixels: &[f32],
    lanes: usize,
    size: [usize; 2],
    row_step: usize,
    terms: &[f32],
    sums: &mut [f32],
) {
    let bundles = product(size).div_ceil(BUNDLE);
    for bundle in 0..bundles {
        let taps = offsets(bundle, size, row_step).map(|offset| pixels.as_ptr().wrapping_add(offset));
        for (filter, sums) in sums.chunks_exact_mut(bundles * BUNDLE * LINE).enumerate() {
            let terms = &terms[filter / LINE * LINE * FLOATS_PER_FILTER + filter % LINE..][..(2 * WORD + 1) * LINE + 1];
            let [low, high] = [0, 1].map(|half| u64::from(terms[(2 * WORD + half) * LINE].to_bits()));
            for lane in (0..lanes.div_ceil(V::LEN)).map(|vector| vector * V::LEN) {
                let offset = |window: usize| terms[(2 * window + 1) * LINE].to_bits() as usize;
                let term = |window| (lane + offset(window), terms[2 * window * LINE]);
                // SAFETY: the caller vouches for the offsets.
                let totals = unsafe { sum_bundle::<S, V>(simd, high << 32 | low, term, taps) };
                let sums = &mut sums[bundle * BUNDLE * LINE + lane..][..(BUNDLE - 1) * LINE + V::LEN];
                for (tap, total) in totals.into_iter().enumerate() {
                    add_to(simd, total, &mut sums[tap * LINE..]);
                }
            }
        }
    }
}

/// How the input gradient is cut up. A task owns one line of channels of a tile of pixels, and adds up the patches of
/// every window that reaches it in a padded plane.
pub(super) struct InputPlan {
    tiling: Tiling,
    lines_at_once: usize,
}

impl InputPlan {
    /// If it can keep to `room` floats of scratch.
    pub fn new(limits: Limits, conv: &Conv, room: usize) -> Option<Self> {
        let [height, width] = conv.window.input;
        let each = limits.floats_each().min(room.saturating_sub(line_floats(conv)) / limits.threads);
        let tiling = Tiling::of([16, height, width], 2).shrink(|size| plane_floats(conv, size) <= each);
        let left = room.saturating_sub(product([limits.threads, plane_floats(conv, tiling.size)]));
        let lines_at_once = (left / line_floats(conv)).min(conv.in_channels.div_ceil(LINE));
        (lines_at_once > 0).then_some(Self { tiling, lines_at_once })
    }

    fn packed_floats(&self, conv: &Conv) -> usize {
        product([self.lines_at_once, line_floats(conv)])
    }

    pub fn scratch_floats(&self, limits: Limits, conv: &Conv) -> usize {
        product([limits.threads, plane_floats(conv, self.tiling.size)]).saturating_add(self.packed_floats(conv))
    }
}

/// The packed weights of one line of input channels.
fn line_floats(conv: &Conv) -> usize {
    product([conv.out_channels, bundled(conv.window.taps()), LINE])
}

/// A window's patches span one pixel more than the filter, and one of them may be all that is in the tile. So a plane's
/// margins are the filter's size.
fn plane_floats(conv: &Conv, [images, rows, columns]: [usize; 3]) -> usize {
    let [above, beside] = conv.window.size;
    product([images, rows.saturating_add(2 * above), columns.saturating_add(2 * beside), LINE])
}

pub(super) fn input_gradient(
    team: Team,
    plan: &InputPlan,
    conv: &Conv,
    dy: Source,
    weight: &[f32],
    dx: &mut [f32],
    scratch: &mut [f32],
) {
    let (channels, dx) = (conv.in_channels, Shared::new(dx));
    let (packed, scratch) = scratch.split_at_mut(plan.packed_floats(conv));
    let (whole, all_lines) = ([conv.batch, conv.window.input[0], conv.window.input[1]], channels.div_ceil(LINE));
    for lines in (0..all_lines.div_ceil(plan.lines_at_once)).map(|round| block(round, plan.lines_at_once, all_lines)) {
        let line_floats = line_floats(conv);
        let [above, beside] = conv.window.size;
        team.rows(&mut packed[..lines.len() * line_floats], line_floats, &|first, packed| {
            for (line, packed) in (lines.start + first..).zip(packed.chunks_mut(line_floats)) {
                with_vectors!(team.simd, pack(conv, weight, line * LINE, packed));
            }
        });
        let tiling = plan.tiling.at_least(team.limits.tasks().div_ceil(lines.len()), whole);
        let grid = [tiling.count(whole), lines.len()];
        team.share(product(grid), scratch, plane_floats(conv, plan.tiling.size), &|task, planes| {
            let [index, line] = unravel(task, grid);
            let (tile, own) = (tiling.tile(index, whole), block(lines.start + line, LINE, channels));
            let [images, rows, columns] = size_of_tile(&tile);
            let planes = &mut planes[..plane_floats(conv, [images, rows, columns])];
            planes.fill(0.0);
            let filters = &packed[line * line_floats..][..line_floats];
            with_vectors!(team.simd, add_input_terms(conv, &dy, filters, own.len(), &tile, planes));
            with_simd!(team.simd, |simd| for index in 0..images * rows {
                let (image, row) = (index / rows, index % rows);
                let from = (image * (rows + 2 * above) + row + above) * (columns + 2 * beside) + beside;
                let to = ((tile[0].start + image) * whole[1] + tile[1].start + row) * whole[2] + tile[2].start;
                for (pixel, sums) in (to..to + columns).zip(planes[from * LINE..].as_chunks::<LINE>().0) {
                    // SAFETY: this task alone has these channels of this tile.
                    let dx = unsafe { dx.part(pixel * channels + own.start, own.len()) };
                    each_line!(dx.len(), |span| span.store(span.load(simd, sums), dx));
                }
            });
        });
    }
}

/// Packs the line of input channels from `first` on, ordered by vector, bundle, filter, tap and lane.
#[inline(always)]
fn pack<S: Simd, V: SimdFloat<S>>(_: S, conv: &Conv, weight: &[f32], first: usize, packed: &mut [f32]) {
    let taps = conv.window.taps();
    let grid = [LINE / V::LEN, taps.div_ceil(BUNDLE)];
    packed.fill(0.0);
    for (index, packed) in packed.chunks_mut(conv.out_channels * BUNDLE * V::LEN).enumerate() {
        let [vector, bundle] = unravel(index, grid);
        let own = block(bundle, BUNDLE, taps);
        for (filter, packed) in weight.chunks(conv.patch_len()).zip(packed.chunks_exact_mut(BUNDLE * V::LEN)) {
            for (lane, channel) in filter.chunks(taps).skip(first + vector * V::LEN).take(V::LEN).enumerate() {
                channel[own.clone()].iter().zip(packed.chunks_exact_mut(V::LEN)).for_each(|(&tap, to)| to[lane] = tap);
            }
        }
    }
}

#[inline(always)]
fn add_input_terms<S: Simd, V: SimdFloat<S, Element = f32>>(
    simd: S,
    conv: &Conv,
    dy: &Source,
    packed: &[f32],
    lanes: usize,
    tile: &Tile,
    planes: &mut [f32],
) {
    let ([images, rows, columns], winners, filters) = (size_of_tile(tile), winners(dy), dy.channels);
    let size @ [above, beside] = conv.window.size;
    // In padded pixels, window `w` reaches from `2 * w` to that plus the filter's size.
    let [top, left] = [0, 1].map(|axis| tile[axis + 1].start + conv.window.padding[axis]);
    let reaching = |axis: usize, start: usize| {
        start.saturating_sub(size[axis]).div_ceil(2)..dy.size[axis].min((start + tile[axis + 1].len()).div_ceil(2))
    };
    let row_step = (columns + 2 * beside) * LINE;
    // A word's worth of filters stays in the L1 cache while the tile goes by.
    let grid = [lanes.div_ceil(V::LEN), conv.window.taps().div_ceil(BUNDLE), filters.div_ceil(WORD)];
    for [vector, bundle, word] in (0..product(grid)).map(|index| unravel(index, grid)) {
        let chosen = block(word, WORD, filters);
        let first = (vector * grid[1] + bundle) * filters + chosen.start;
        let packed = &packed[first * BUNDLE * V::LEN..][..chosen.len() * BUNDLE * V::LEN];
        let taps = std::array::from_fn(|tap| packed.as_ptr().wrapping_add(tap * V::LEN));
        let plane = planes.as_mut_ptr();
        let sums = offsets(bundle, size, row_step).map(|offset| plane.wrapping_add(offset));
        for image in 0..images {
            for y in reaching(0, top) {
                for x in reaching(1, left) {
                    let at = (((tile[0].start + image) * dy.size[0] + y) * dy.size[1] + x) * filters + chosen.start;
                    let values = &dy.values[at..][..chosen.len()];
                    // Whatever follows a short word is loaded too, and masked off.
                    let places = winners[at..].first_chunk().copied().unwrap_or_else(|| {
                        std::array::from_fn(|index| winners.get(at + index).copied().unwrap_or_default())
                    });
                    let places = u8x64::load_array(simd, places);
                    let row = image * (rows + 2 * above) + 2 * y + above - top;
                    let corner = row * row_step + (2 * x + beside - left) * LINE + vector * V::LEN;
                    assert!(corner + above * row_step + beside * LINE + V::LEN <= planes.len());
                    for place in 0..4 {
                        let bits = places.simd_eq(place as u8).to_bitmask() & u64::MAX >> (WORD - values.len());
                        let pixel = opaque(corner + place / 2 * row_step + place % 2 * LINE);
                        // SAFETY: only the chosen filters have bits, and each tap is among the window's pixels.
                        unsafe {
                            let term = |filter| (filter * BUNDLE * V::LEN, *values.get_unchecked(filter));
                            for (total, sums) in sum_bundle::<S, V>(simd, bits, term, taps).into_iter().zip(sums) {
                                add_to(simd, total, std::slice::from_raw_parts_mut(sums.add(pixel), V::LEN));
                            }
                        }
                    }
                }
            }
        }
    }
}
