//! Convolution, a tile of positions at a time.

mod correlate;
mod patches;
mod weight_gradient;

use super::source::{Epilogue, Mask, Source};
use super::team::{Limits, Team};
use crate::{Conv, Pass};

pub(super) fn scratch_floats(limits: Limits, conv: &Conv, pass: Pass) -> usize {
    match pass {
        Pass::WeightGradient => {
            weight_gradient::scratch_floats(limits, conv).max(Source::sum_floats(limits, conv.out_channels))
        }
        _ => correlate::scratch_floats(limits, conv, pass),
    }
}

pub(super) fn input<'a>(conv: &Conv, values: &'a [f32]) -> Source<'a> {
    Source { values, size: conv.window.input, channels: conv.in_channels, mask: Mask::None }
}

pub(super) fn gradient<'a>(conv: &Conv, values: &'a [f32], mask: Mask<'a>) -> Source<'a> {
    Source { values, size: conv.stored_output(), channels: conv.out_channels, mask }
}

pub(super) fn forward(
    team: Team,
    conv: &Conv,
    x: Source,
    [weight, bias]: [&[f32]; 2],
    (y, winners): (&mut [f32], &mut [u8]),
    scratch: &mut [f32],
) {
    correlate::forward(team, conv, x, weight, Epilogue { bias, relu: conv.relu }, (y, winners), scratch);
}

pub(super) fn input_gradient(team: Team, conv: &Conv, dy: Source, weight: &[f32], dx: &mut [f32], scratch: &mut [f32]) {
    correlate::input_gradient(team, conv, dy, weight, dx, scratch);
}

pub(super) fn weight_gradient(team: Team, conv: &Conv, [dy, x]: [Source; 2], dweight: &mut [f32], scratch: &mut [f32]) {
    weight_gradient::run(team, conv, dy, x, dweight, scratch);
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
