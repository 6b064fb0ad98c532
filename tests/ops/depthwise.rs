//! Depthwise convolutions, and others with small groups.

use tare_core::{ConvOptions, Device};

use crate::case::{Case, Inputs, Rounding};
use crate::harness::check;
use crate::random::Random;
use crate::reference::{self, Window, then};

on_both_devices!(one_channel_a_group, small_groups);

#[derive(Clone, Copy)]
struct Layer {
    input: [usize; 4],
    /// The input and output channels of a group.
    group: [usize; 2],
    window: Window,
    bias: bool,
    relu: bool,
}

/// A square filter that is padded by half its size.
fn depthwise(input: [usize; 4], size: usize, stride: usize) -> Layer {
    Layer { input, group: [1, 1], window: Window::square(size, stride, size / 2), bias: false, relu: false }
}

impl Layer {
    fn fused(self) -> Self {
        Self { bias: true, relu: true, ..self }
    }

    fn case(self, random: &mut Random) -> Case {
        let Self { input, group, window, bias, relu } = self;
        let Window { size, stride, padding, dilation } = window;
        let groups = input[1] / group[0];
        let weight = [groups * group[1], group[0], size[0], size[1]];
        let options = ConvOptions::default().stride(stride).padding(padding).dilation(dilation).groups(groups);
        // Integers where rounding could flip a ReLU.
        let draw = |shape| if relu { random.integers(shape) } else { random.reals(shape) };
        let operands = [&input[..], &weight, &weight[..1]].into_iter().take(2 + usize::from(bias)).map(draw).collect();
        Case::layer(
            format!("conv {input:?} by {weight:?} s{stride:?} p{padding:?} d{dilation:?} bias {bias} relu {relu}"),
            operands,
            if relu { Rounding::None } else { Rounding::Small },
            move |x: &Inputs| {
                let y = x[0].conv2d(&x[1], x.get(2), options)?;
                if relu { y.relu() } else { Ok(y) }
            },
            |x| {
                let y = reference::conv(x, window, groups);
                if relu { then(y, reference::relu) } else { y }
            },
        )
    }
}

fn check_layers(device: Device, layers: &[Layer]) {
    let mut random = Random::new();
    check(device, layers.iter().map(|layer| layer.case(&mut random)));
}

fn one_channel_a_group(device: Device) {
    let oblong = Window { size: [2, 5], stride: [3, 1], padding: [2, 0], dilation: [1, 2] };
    let layers = [
        depthwise([5, 144, 12, 12], 3, 1),
        depthwise([4, 40, 23, 26], 3, 2).fused(),
        Layer { bias: true, ..depthwise([3, 18, 9, 14], 5, 2) },
        // The weight gradient's rows do not divide into equal bands.
        depthwise([2, 24, 10, 11], 7, 1).fused(),
        Layer { window: oblong, ..depthwise([3, 7, 13, 17], 1, 1).fused() },
    ];
    check_layers(device, &layers);
}

fn small_groups(device: Device) {
    let layers = [
        Layer { group: [1, 2], ..depthwise([3, 20, 11, 9], 3, 1).fused() },
        Layer { group: [4, 4], ..depthwise([2, 72, 9, 10], 3, 2) },
        Layer { group: [8, 8], ..depthwise([2, 80, 7, 6], 3, 1).fused() },
        Layer { group: [3, 2], bias: true, ..depthwise([3, 15, 8, 13], 2, 1) },
    ];
    check_layers(device, &layers);
}
