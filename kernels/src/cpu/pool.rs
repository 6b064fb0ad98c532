//! Max and average pooling. A task writes whole rows of pixels; the gradients gather, so no two tasks meet.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*, u32x16};

use super::simd::{Span, each_line, kept, prefetch, with_simd};
use super::team::{Shared, Team};
use crate::{Pool, Window};

/// A type that holds a winner's place.
pub(super) trait Place: Copy + Send + Sync + Default + Into<u32> {
    fn of(place: u32) -> Self;

    #[inline(always)]
    fn store<S: Simd>(places: u32x16<S>, span: Span, to: &mut [Self]) {
        span.copy(&places.to_array().map(Self::of), &mut to[span.start..]);
    }
}

impl Place for u8 {
    fn of(place: u32) -> Self {
        place as u8
    }
}

impl Place for u32 {
    fn of(place: u32) -> Self {
        place
    }
}

/// The taps of a position that fall inside the image.
fn taps_inside(window: &Window, axis: usize, position: usize) -> Range<usize> {
    let (start, padding) = (position * window.stride[axis], window.padding[axis]);
    padding.saturating_sub(start)..window.size[axis].min((window.input[axis] + padding).saturating_sub(start))
}

/// Calls `visit(output, input, place)` for each tap of each position in one row of the output, in the window's order.
/// The first two are where the pixels start: within the row, and within the whole input.
#[inline(always)]
fn taps_of_output(pool: &Pool, row: usize, mut visit: impl FnMut(usize, usize, usize)) {
    let Window { input, output, size, stride, padding, .. } = pool.window;
    let (image, y) = (row / output[0], row % output[0]);
    for x in 0..output[1] {
        for down in taps_inside(&pool.window, 0, y) {
            let line = (image * input[0] + y * stride[0] + down - padding[0]) * input[1];
            for across in taps_inside(&pool.window, 1, x) {
                let pixel = line + x * stride[1] + across - padding[1];
                visit(x * pool.channels, pixel * pool.channels, down * size[1] + across);
            }
        }
    }
}

/// Calls `visit(input, output, place)` for each tap that lands in one row of the input.
#[inline(always)]
fn taps_on_input(pool: &Pool, row: usize, mut visit: impl FnMut(usize, usize, usize)) {
    let Window { input, output, size, stride, padding, .. } = pool.window;
    let (image, reach) = (row / input[0], row % input[0] + padding[0]);
    for y in (reach + 1).saturating_sub(size[0]).div_ceil(stride[0])..output[0].min(reach / stride[0] + 1) {
        for x in 0..output[1] {
            for across in taps_inside(&pool.window, 1, x) {
                let (pixel, position) = (x * stride[1] + across - padding[1], (image * output[0] + y) * output[1] + x);
                visit(pixel * pool.channels, position * pool.channels, (reach - y * stride[0]) * size[1] + across);
            }
        }
    }
}

/// Runs `work` on each row of pixels of `output`, which is `width` pixels wide and starts as zeros.
fn each_row(team: Team, width: usize, output: &mut [f32], work: impl Fn(usize, &mut [f32]) + Sync) {
    team.rows(output, width, &|first, rows| {
        for (row, values) in (first..).zip(rows.chunks_mut(width)) {
            values.fill(0.0);
            work(row, values);
        }
    });
}

pub(super) fn max<P: Place>(team: Team, pool: &Pool, x: &[f32], y: &mut [f32], places: &mut [P]) {
    let (&Pool { window, channels, .. }, places) = (pool, Shared::new(places));
    let Window { input, output, size, stride, padding, .. } = window;
    let width = output[1] * channels;
    team.rows(y, width, &|first, rows| {
        with_simd!(team.simd, |simd| for (row, y) in (first..).zip(rows.chunks_mut(width)) {
            // SAFETY: this task alone has this row.
            let places = unsafe { places.part(row * width, width) };
            let downs = taps_inside(&window, 0, row % output[0]);
            let top = row / output[0] * input[0] + row % output[0] * stride[0];
            for position in 0..output[1] {
                let acrosses = taps_inside(&window, 1, position);
                each_line!(channels, |span| {
                    let mut best = f32x16::splat(simd, f32::NEG_INFINITY);
                    let mut winner = u32x16::splat(simd, (downs.start * size[1] + acrosses.start) as u32);
                    for down in downs.clone() {
                        for across in acrosses.clone() {
                            let pixel =
                                (top + down - padding[0]) * input[1] + position * stride[1] + across - padding[1];
                            prefetch(x.as_ptr().wrapping_add((pixel + stride[0] * input[1]) * channels + span.start));
                            let value = span.after(pixel * channels).load(simd, x);
                            let stays = value.simd_le(best) | best.is_nan();
                            best = stays.select(best, value);
                            winner = stays.select(winner, u32x16::splat(simd, (down * size[1] + across) as u32));
                        }
                    }
                    let span = span.after(position * channels);
                    span.store(best, y);
                    P::store(winner, span, places);
                });
            }
        });
    });
}

pub(super) fn max_gradient<P: Place>(team: Team, pool: &Pool, dy: &[f32], places: &[P], dx: &mut [f32]) {
    each_row(team, pool.window.input[1] * pool.channels, dx, |row, dx| {
        with_simd!(team.simd, |simd| taps_on_input(
            pool,
            row,
            #[inline(always)]
            |to, from, place| each_line!(once, pool.channels, |span| {
                let [to, from] = [span.after(to), span.after(from)];
                prefetch(dx.as_ptr().wrapping_add(to.start + dx.len()));
                let won = from.load_integers(simd, places).simd_eq(place as u32);
                to.store(to.load(simd, dx) + kept(from.load(simd, dy), won), dx);
            })
        ));
    });
}

fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

pub(super) fn average(team: Team, pool: &Pool, x: &[f32], y: &mut [f32]) {
    each_row(team, pool.window.output[1] * pool.channels, y, |row, y| {
        taps_of_output(pool, row, |to, from, _| add(&mut y[to..][..pool.channels], &x[from..]));
        y.iter_mut().for_each(|sum| *sum /= pool.window.taps() as f32);
    });
}

pub(super) fn average_gradient(team: Team, pool: &Pool, dy: &[f32], dx: &mut [f32]) {
    each_row(team, pool.window.input[1] * pool.channels, dx, |row, dx| {
        taps_on_input(pool, row, |to, from, _| add(&mut dx[to..][..pool.channels], &dy[from..]));
        dx.iter_mut().for_each(|sum| *sum /= pool.window.taps() as f32);
    });
}
