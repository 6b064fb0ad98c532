//! Max and average pooling. A task writes whole rows of pixels; the gradients gather, so no two tasks meet.

use std::ops::Range;

use super::reduce::beats;
use super::simd::with_simd;
use super::team::{Shared, Team};
use crate::{Pool, Window};

/// A type that holds a winner's place.
pub(super) trait Place: Copy + PartialEq + Send + Sync + TryFrom<usize> + Default {
    fn of(place: usize) -> Self {
        Self::try_from(place).unwrap_or_default()
    }
}
impl Place for u8 {}
impl Place for u32 {}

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

/// Runs `work` on each row of pixels of `output`, which is `width` pixels wide and starts as `initial`.
fn each_row(team: Team, width: usize, output: &mut [f32], initial: f32, work: impl Fn(usize, &mut [f32]) + Sync) {
    team.rows(output, width, &|first, rows| {
        for (row, values) in (first..).zip(rows.chunks_mut(width)) {
            values.fill(initial);
            work(row, values);
        }
    });
}

pub(super) fn max<P: Place>(team: Team, pool: &Pool, x: &[f32], y: &mut [f32], places: &mut [P]) {
    let (window, channels, places) = (&pool.window, pool.channels, Shared::new(places));
    each_row(team, window.output[1] * channels, y, f32::NEG_INFINITY, |row, y| {
        // SAFETY: this task alone has this row.
        let places = unsafe { places.part(row * y.len(), y.len()) };
        let top = taps_inside(window, 0, row % window.output[0]).start * window.size[1];
        for (position, places) in places.chunks_mut(channels).enumerate() {
            places.fill(P::of(top + taps_inside(window, 1, position).start));
        }
        with_simd!(team.simd, |_| taps_of_output(
            pool,
            row,
            #[inline(always)]
            |to, from, place| {
                take_larger(&mut y[to..][..channels], &mut places[to..], &x[from..], P::of(place));
            }
        ));
    });
}

#[inline(always)]
fn take_larger<P: Place>(best: &mut [f32], winners: &mut [P], values: &[f32], place: P) {
    for ((best, winner), &value) in best.iter_mut().zip(winners).zip(values) {
        (*best, *winner) = std::hint::select_unpredictable(beats(value, *best), (value, place), (*best, *winner));
    }
}

pub(super) fn max_gradient<P: Place>(team: Team, pool: &Pool, dy: &[f32], places: &[P], dx: &mut [f32]) {
    each_row(team, pool.window.input[1] * pool.channels, dx, 0.0, |row, dx| {
        with_simd!(team.simd, |_| taps_on_input(
            pool,
            row,
            #[inline(always)]
            |to, from, place| {
                let place = P::of(place);
                for ((dx, &dy), &winner) in dx[to..][..pool.channels].iter_mut().zip(&dy[from..]).zip(&places[from..]) {
                    *dx += if winner == place { dy } else { 0.0 };
                }
            }
        ));
    });
}

fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

pub(super) fn average(team: Team, pool: &Pool, x: &[f32], y: &mut [f32]) {
    each_row(team, pool.window.output[1] * pool.channels, y, 0.0, |row, y| {
        taps_of_output(pool, row, |to, from, _| add(&mut y[to..][..pool.channels], &x[from..]));
        y.iter_mut().for_each(|sum| *sum /= pool.window.taps() as f32);
    });
}

pub(super) fn average_gradient(team: Team, pool: &Pool, dy: &[f32], dx: &mut [f32]) {
    each_row(team, pool.window.input[1] * pool.channels, dx, 0.0, |row, dx| {
        taps_on_input(pool, row, |to, from, _| add(&mut dx[to..][..pool.channels], &dy[from..]));
        dx.iter_mut().for_each(|sum| *sum /= pool.window.taps() as f32);
    });
}
