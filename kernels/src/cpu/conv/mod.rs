//! Convolution, a tile of positions at a time.

mod correlate;
mod depthwise;
mod patches;
mod sparse;
mod weight_gradient;
mod winograd;

use super::simd::LINE;
use super::source::{Epilogue, Mask, Source};
use super::team::{Limits, Team};
use crate::{Conv, Linear, Pass, Window};

/// The most positions in a tile.
const ROWS: usize = 384;

/// A 1×1 convolution that visits every pixel is a dense layer with a row for each.
pub(super) fn as_linear(limits: Limits, conv: &Conv) -> Option<Linear> {
    let Conv { batch: rows, in_channels: inputs, out_channels: outputs, window, bias, relu, dtype, .. } =
        conv.flattened();
    let suits = limits.fast && window == Window::POINT && conv.groups == 1;
    suits.then_some(Linear { rows, inputs, outputs, bias, relu, dtype })
}

/// Whether the forward pass holds neighbouring channels of its results in a vector.
pub(crate) fn takes_tail(conv: &Conv) -> bool {
    let is_depthwise = [conv.in_channels, conv.out_channels] == [conv.groups; 2] && conv.groups >= LINE;
    !conv.pool && (is_depthwise || conv.out_channels / conv.groups > depthwise::MAX_GROUP)
}

pub(super) fn scratch_floats(limits: Limits, conv: &Conv, pass: Pass) -> usize {
    let Some(plan) = depthwise_plan(limits, conv, pass) else { return dense_floats(limits, conv, pass) };
    let bias_floats = if pass == Pass::WeightGradient { Source::sum_floats(limits, conv.out_channels) } else { 0 };
    plan.scratch_floats(limits).max(bias_floats)
}

/// It keeps to the scratch that the dense products would take, so that this path never makes a plan larger.
fn depthwise_plan(limits: Limits, conv: &Conv, pass: Pass) -> Option<depthwise::Plan> {
    depthwise::Plan::new(limits, conv, pass, dense_floats(limits, conv, pass))
}

fn dense_floats(limits: Limits, conv: &Conv, pass: Pass) -> usize {
    match pass {
        Pass::WeightGradient => {
            weight_gradient::scratch_floats(limits, conv).max(Source::sum_floats(limits, conv.out_channels))
        }
        _ => match sparse_plan(limits, conv, pass) {
            Some(plan) => plan.scratch_floats(limits, conv),
            None => correlate::scratch_floats(limits, conv, pass),
        },
    }
}

fn sparse_plan(limits: Limits, conv: &Conv, pass: Pass) -> Option<sparse::InputPlan> {
    if pass != Pass::InputGradient || !sparse::applies(limits, conv) {
        return None;
    }
    let usual = correlate::scratch_floats(Limits { spare: 0, ..limits }, conv, pass);
    sparse::InputPlan::new(limits, conv, limits.room(usual))
}

pub(super) fn input<'a>(conv: &Conv, values: &'a [f32], mask: Mask<'a>) -> Source<'a> {
    Source { values, size: conv.window.input, channels: conv.in_channels, mask }
}

pub(super) fn gradient<'a>(conv: &Conv, values: &'a [f32], mask: Mask<'a>) -> Source<'a> {
    Source { values, size: conv.stored_output(), channels: conv.out_channels, mask }
}

pub(super) fn forward(
    team: Team,
    conv: &Conv,
    x: Source,
    weight: &[f32],
    epilogue: Epilogue,
    (y, winners): (&mut [f32], &mut [u8]),
    scratch: &mut [f32],
) {
    match depthwise_plan(team.limits, conv, Pass::Forward) {
        Some(plan) => plan.slide(team, x, weight, epilogue, y, scratch),
        None => correlate::forward(team, conv, x, weight, epilogue, (y, winners), scratch),
    }
}

pub(super) fn weight_gradient(
    team: Team,
    conv: &Conv,
    dy: Source,
    x: Source,
    dweight: &mut [f32],
    scratch: &mut [f32],
) {
    match depthwise_plan(team.limits, conv, Pass::WeightGradient) {
        Some(plan) => plan.weight_gradient(team, dy, x, dweight, scratch),
        None => weight_gradient::run(team, conv, dy, x, dweight, scratch),
    }
}

pub(super) fn input_gradient(team: Team, conv: &Conv, dy: Source, weight: &[f32], dx: &mut [f32], scratch: &mut [f32]) {
    if let Some(plan) = depthwise_plan(team.limits, conv, Pass::InputGradient) {
        return plan.slide(team, dy, weight, Epilogue::default(), dx, scratch);
    }
    match sparse_plan(team.limits, conv, Pass::InputGradient) {
        Some(plan) => sparse::input_gradient(team, &plan, conv, dy, weight, dx, scratch),
        None => correlate::input_gradient(team, conv, dy, weight, dx, scratch),
    }
}

/// A convolution's groups, as the dense products see them.
#[derive(Clone, Copy)]
struct Groups {
    count: usize,
    /// The input and output channels of each.
    channels: [usize; 2],
    /// A depthwise layer counts as one group with one input, of which each vector lane reads its own channel.
    lanewise: bool,
}

impl Groups {
    fn of(limits: Limits, conv: &Conv) -> Self {
        match [conv.in_channels / conv.groups, conv.out_channels / conv.groups] {
            [1, 1] if limits.fast => Self { count: 1, channels: [1, conv.groups], lanewise: true },
            channels => Self { count: conv.groups, channels, lanewise: false },
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
