//! The gradients of a pooled 3×3 convolution, without the zeros.
//!
//! Only each window's winner has a gradient, and not even that where ReLU blocked it. Which one won differs from
//! filter to filter, so the vectors here run along the *input* channels. Both gradients then come to the same loop:
//! nine vectors of sums take in 3×3 patches, each times one gradient, for the set bits of a word.

use std::ops::Range;

use fearless_simd::{f32x8, f32x16, prelude::*, u8x64, u32x16};

use super::patches::{Patches, Tile, Tiling, size_of_tile};
use crate::Conv;
use crate::cpu::simd::{LINE, Variant, each_line, padded, with_simd};
use crate::cpu::source::{Mask, Source};
use crate::cpu::team::{Limits, Shared, Team, block, unravel};
use crate::geometry::product;

/// The terms that one word chooses from.
const WORD: usize = u64::BITS as usize;
/// The floats in a 3×3 patch of one line of channels.
pub(super) const PATCH: usize = 9 * LINE;

pub(super) fn applies(limits: Limits, conv: &Conv) -> bool {
    let plain = conv.window.size == [3; 2] && conv.window.stride == [1; 2] && conv.window.dilation == [1; 2];
    limits.fast && conv.pool && plain && conv.groups == 1 && conv.in_channels >= LINE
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

/// For each set bit, `term` gives a patch and a factor, and their product is added to the patch at `sums`. Patches are
/// given by their first vector; `steps` lead to the next row and column, in the terms and then in the sums.
///
/// # Safety
/// All those patches are in bounds.
#[inline(always)]
unsafe fn add_patches<S: Simd, V: SimdFloat<S, Element = f32>>(
    simd: S,
    mut bits: u64,
    term: impl Fn(usize) -> (*const f32, f32),
    sums: *mut f32,
    steps: [[usize; 2]; 2],
) {
    let offset = |side: usize, tap: usize| tap / 3 * steps[side][0] + tap % 3 * steps[side][1];
    let mut totals = [V::splat(simd, 0.0); 9];
    while bits != 0 {
        let (patch, factor) = term(bits.trailing_zeros() as usize);
        bits &= bits - 1;
        for (tap, total) in totals.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the patch.
            let values = unsafe { std::slice::from_raw_parts(patch.add(offset(0, tap)), V::LEN) };
            *total = V::from_slice(simd, values).mul_add(factor, *total);
        }
    }
    for (tap, total) in totals.into_iter().enumerate() {
        // SAFETY: and for the sums.
        let sums = unsafe { std::slice::from_raw_parts_mut(sums.add(offset(1, tap)), V::LEN) };
        (total + V::from_slice(simd, sums)).store_slice(sums);
    }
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
    for (line, sums) in sums.chunks_mut(job.outputs.len() * PATCH).take(job.inputs.len().div_ceil(LINE)).enumerate() {
        let first = job.inputs.start + line * LINE;
        let channels = first..job.inputs.end.min(first + LINE);
        if channels.len() < LINE {
            pixels.fill(0.0);
        }
        let steps = patches.stage_pixels(simd, &job.x, tile, channels, LINE, pixels);
        if line == 0 {
            with_simd!(simd, |simd| list_terms(simd, &job.dy, job.outputs.clone(), tile, steps, terms));
        }
        assert!(pixels.len() >= tile[0].len() * steps[0]);
        // SAFETY: the offsets are those of patches in this tile, whose pixels were just seen to fit.
        unsafe { with_vectors!(simd, add_listed(pixels, steps[1], terms, sums)) };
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
    row_step: usize,
    terms: &[f32],
    sums: &mut [f32],
) {
    for (filter, sums) in sums.chunks_exact_mut(PATCH).enumerate() {
        let terms = &terms[filter / LINE * LINE * FLOATS_PER_FILTER + filter % LINE..][..(2 * WORD + 1) * LINE + 1];
        let [low, high] = [0, 1].map(|half| u64::from(terms[(2 * WORD + half) * LINE].to_bits()));
        for lane in (0..LINE).step_by(V::LEN) {
            let term = |window: usize| {
                let offset = terms[(2 * window + 1) * LINE].to_bits() as usize;
                (pixels.as_ptr().wrapping_add(lane + offset), terms[2 * window * LINE])
            };
            let (sums, steps) = (sums[lane..].as_mut_ptr(), [[row_step, LINE], [3 * LINE, LINE]]);
            // SAFETY: the caller vouches for the offsets, and `sums` is a whole patch.
            unsafe { add_patches::<S, V>(simd, high << 32 | low, term, sums, steps) };
        }
    }
}

/// How the input gradient is cut up. A task owns one line of channels of a tile of pixels, and adds up the patches of
/// every window that reaches it in a padded plane.
struct InputPlan {
    tiling: Tiling,
    lines_at_once: usize,
}

impl InputPlan {
    fn new(limits: Limits, conv: &Conv) -> Self {
        let ([height, width], room) = (conv.window.input, limits.floats / 2 / product([conv.out_channels, PATCH]));
        let tiling = Tiling::of([16, height, width], 2).shrink(|size| plane_floats(size) <= limits.floats_each());
        Self { tiling, lines_at_once: room.clamp(1, conv.in_channels.div_ceil(LINE)) }
    }

    fn packed_floats(&self, conv: &Conv) -> usize {
        product([self.lines_at_once, conv.out_channels, PATCH])
    }
}

/// A window's patches span four pixels, of which one may be all that is in the tile.
const MARGIN: usize = 3;

fn plane_floats([images, rows, columns]: [usize; 3]) -> usize {
    product([images, rows.saturating_add(2 * MARGIN), columns.saturating_add(2 * MARGIN), LINE])
}

pub(super) fn input_scratch_floats(limits: Limits, conv: &Conv) -> usize {
    let plan = InputPlan::new(limits, conv);
    product([limits.threads, plane_floats(plan.tiling.size)]).saturating_add(plan.packed_floats(conv))
}

pub(super) fn input_gradient(team: Team, conv: &Conv, dy: Source, weight: &[f32], dx: &mut [f32], scratch: &mut [f32]) {
    let (plan, channels, dx) = (InputPlan::new(team.limits, conv), conv.in_channels, Shared::new(dx));
    let (packed, scratch) = scratch.split_at_mut(plan.packed_floats(conv));
    let (whole, all_lines) = ([conv.batch, conv.window.input[0], conv.window.input[1]], channels.div_ceil(LINE));
    for lines in (0..all_lines.div_ceil(plan.lines_at_once)).map(|round| block(round, plan.lines_at_once, all_lines)) {
        let line_floats = conv.out_channels * PATCH;
        team.rows(&mut packed[..lines.len() * line_floats], line_floats, &|first, packed| {
            for (line, packed) in (lines.start + first..).zip(packed.chunks_mut(line_floats)) {
                with_vectors!(team.simd, pack(weight, channels, line * LINE, packed));
            }
        });
        let tiling = plan.tiling.at_least(team.limits.tasks().div_ceil(lines.len()), whole);
        let grid = [tiling.count(whole), lines.len()];
        team.share(product(grid), scratch, plane_floats(plan.tiling.size), &|task, planes| {
            let [index, line] = unravel(task, grid);
            let (tile, own) = (tiling.tile(index, whole), block(lines.start + line, LINE, channels));
            let [images, rows, columns] = size_of_tile(&tile);
            let planes = &mut planes[..plane_floats([images, rows, columns])];
            planes.fill(0.0);
            let filters = &packed[line * line_floats..][..line_floats];
            with_vectors!(team.simd, add_input_terms(conv, &dy, filters, &tile, planes));
            with_simd!(team.simd, |simd| for index in 0..images * rows {
                let (image, row) = (index / rows, index % rows);
                let from = (image * (rows + 2 * MARGIN) + row + MARGIN) * (columns + 2 * MARGIN) + MARGIN;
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

/// Packs the line of input channels from `first` on, ordered by vector, filter, tap and lane.
#[inline(always)]
fn pack<S: Simd, V: SimdFloat<S>>(_: S, weight: &[f32], channels: usize, first: usize, packed: &mut [f32]) {
    for (first, packed) in (first..).step_by(V::LEN).zip(packed.chunks_mut(packed.len() / LINE * V::LEN)) {
        for (filter, packed) in weight.chunks(9 * channels).zip(packed.chunks_exact_mut(9 * V::LEN)) {
            for lane in 0..V::LEN {
                let taps = filter.as_chunks::<9>().0.get(first + lane).unwrap_or(&[0.0; 9]);
                (0..9).for_each(|tap| packed[tap * V::LEN + lane] = taps[tap]);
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
    tile: &Tile,
    planes: &mut [f32],
) {
    let ([images, rows, columns], winners, filters) = (size_of_tile(tile), winners(dy), dy.channels);
    // In padded pixels, window `w` reaches from `2 * w` to `2 * w + MARGIN`.
    let [top, left] = [0, 1].map(|axis| tile[axis + 1].start + conv.window.padding[axis]);
    let reaching = |start: usize, len: usize, all: usize| {
        start.saturating_sub(MARGIN).div_ceil(2)..all.min((start + len).div_ceil(2))
    };
    let row_step = (columns + 2 * MARGIN) * LINE;
    let steps = [[3 * V::LEN, V::LEN], [row_step, LINE]];
    // A word's worth of filters stays in the L1 cache while the tile goes by.
    let words = [LINE / V::LEN, filters.div_ceil(WORD)];
    for [vector, word] in (0..product(words)).map(|index| unravel(index, words)) {
        let chosen = block(word, WORD, filters);
        let packed = &packed[(vector * filters + chosen.start) * 9 * V::LEN..][..chosen.len() * 9 * V::LEN];
        for image in 0..images {
            for y in reaching(top, rows, dy.size[0]) {
                for x in reaching(left, columns, dy.size[1]) {
                    let at = (((tile[0].start + image) * dy.size[0] + y) * dy.size[1] + x) * filters + chosen.start;
                    let (values, mut places) = (&dy.values[at..][..chosen.len()], [Conv::BLOCKED; WORD]);
                    match values.len() {
                        WORD => places.copy_from_slice(&winners[at..][..WORD]),
                        len => places[..len].copy_from_slice(&winners[at..][..len]),
                    }
                    let places = u8x64::load_array(simd, places);
                    let row = image * (rows + 2 * MARGIN) + 2 * y + MARGIN - top;
                    let corner = row * row_step + (2 * x + MARGIN - left) * LINE + vector * V::LEN;
                    let sums = planes[corner..][..MARGIN * (row_step + LINE) + V::LEN].as_mut_ptr();
                    let term = |filter| (packed.as_ptr().wrapping_add(filter * 9 * V::LEN), values[filter]);
                    for place in 0..4 {
                        let bits = places.simd_eq(place as u8).to_bitmask();
                        let sums = sums.wrapping_add(place / 2 * row_step + place % 2 * LINE);
                        // SAFETY: only the chosen filters have bits, and each patch is among the window's pixels.
                        unsafe { add_patches::<S, V>(simd, bits, term, sums, steps) };
                    }
                }
            }
        }
    }
}
