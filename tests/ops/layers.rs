//! Convolution, linear layers, pooling, batch norm, cross-entropy and embedding, alone and in the chains that fuse.

use ndarray::{Axis, s};
use tare_core::{ConvOptions, Device, PoolOptions, Result, Tensor, batch_norm};

use crate::case::{Case, Inputs, Rounding};
use crate::harness::{check, parameter};
use crate::random::Random;
use crate::reference::{self, Array, Pullback, Window, then};

on_both_devices!(
    conv_of_any_geometry,
    conv_of_few_input_channels,
    conv_of_many_channels,
    conv_of_many_pixels,
    conv_unfused,
    conv_transposed,
    linear,
    pooling,
    normalization,
    cross_entropy,
    embedding,
);

/// What follows a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Relu,
    Pool,
    /// A view, which nothing fuses across.
    Apart,
}
use Step::{Apart, Pool, Relu};

fn run_steps(y: Tensor, steps: &[Step]) -> Result<Tensor> {
    steps.iter().try_fold(y, |y, step| match step {
        Relu => y.relu(),
        Pool => y.max_pool2d(2),
        Apart => y.reshape(y.shape()),
    })
}

fn reference_steps(y: (Array, Pullback), steps: &[Step]) -> (Array, Pullback) {
    steps.iter().fold(y, |y, step| match step {
        Relu => then(y, reference::relu),
        Pool => then(y, |y| reference::pool(y, Window::square(2, 2, 0), true)),
        Apart => y,
    })
}

/// Integers where rounding could decide something, and otherwise values that show how much is rounded.
fn rounding_for(steps: &[Step]) -> Rounding {
    if steps.is_empty() { Rounding::Small } else { Rounding::None }
}

/// `x`, a weight and perhaps a bias.
fn operands(random: &mut Random, x: &[usize], weight: &[usize], bias: bool, rounding: Rounding) -> Vec<Array> {
    let draw = |shape| if rounding == Rounding::None { random.integers(shape) } else { random.reals(shape) };
    [x, weight, &weight[..1]].into_iter().take(2 + usize::from(bias)).map(draw).collect()
}

#[derive(Clone, Copy)]
struct Conv {
    input: [usize; 4],
    filters: usize,
    window: Window,
    groups: usize,
    bias: bool,
    steps: &'static [Step],
    rounding: Rounding,
}

fn conv(input: [usize; 4], filters: usize, [size, stride, padding]: [usize; 3], steps: &'static [Step]) -> Conv {
    let window = Window::square(size, stride, padding);
    Conv { input, filters, window, groups: 1, bias: true, steps, rounding: rounding_for(steps) }
}

impl Conv {
    fn unbiased(self) -> Self {
        Self { bias: false, ..self }
    }

    fn case(self, random: &mut Random) -> Case {
        let Self { input, filters, window, groups, bias, steps, rounding } = self;
        let Window { size, stride, padding, dilation } = window;
        let weight = [filters, input[1] / groups, size[0], size[1]];
        let options = ConvOptions::default().stride(stride).padding(padding).dilation(dilation).groups(groups);
        Case::layer(
            format!("conv {input:?} by {weight:?} s{stride:?} p{padding:?} d{dilation:?} bias {bias} {steps:?}"),
            operands(random, &input, &weight, bias, rounding),
            rounding,
            move |x: &Inputs| run_steps(x[0].conv2d(&x[1], x.get(2), options)?, steps),
            |x| reference_steps(reference::conv(x, window, groups), steps),
        )
    }
}

/// The transposed convolution of `x, weight`, to images of `shape`: the input gradient of the plain one. A large output
/// padding gives that one more positions than `x` has, and they get zeros.
fn transposed_reference(inputs: &[Array], shape: [usize; 4], window: Window, groups: usize) -> (Array, Pullback) {
    let weight = inputs[1].clone();
    let present = s![.., .., ..inputs[0].shape()[2], ..inputs[0].shape()[3]];
    let (mut x, pullback) = reference::conv(&[Array::zeros(&shape[..]), weight.clone()], window, groups);
    x.slice_mut(present).assign(&inputs[0]);
    let y = pullback(&x).remove(0);
    let gradients = move |dy: &Array| {
        let (dx, pullback) = reference::conv(&[dy.clone(), weight.clone()], window, groups);
        vec![dx.slice(present).to_owned().into_dyn(), pullback(&x).remove(1)]
    };
    (y, Box::new(gradients))
}

fn conv_transposed(device: Device) {
    let mut random = Random::new();
    let dilated = |stride| Window { dilation: [3, 2], ..Window::square(3, stride, 1) };
    let cases = [
        ([16, 8], 1, Window::square(2, 2, 0), [0, 0]),
        ([32, 16], 1, Window::square(4, 2, 1), [1, 0]),
        ([16, 16], 1, dilated(1), [2, 1]),
        ([8, 3], 1, dilated(2), [2, 0]),
        ([6, 6], 6, Window::square(3, 1, 3), [0, 0]),
        ([4, 10], 2, Window::square(1, 3, 0), [2, 1]),
    ];
    let case = |([inputs, outputs], groups, window, extra): ([usize; 2], usize, Window, [usize; 2])| {
        let Window { size, stride, padding, dilation } = window;
        let input = [2, inputs, 7, 10];
        let [height, width] = [0, 1].map(|axis| {
            (input[2 + axis] - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1 + extra[axis]
                - 2 * padding[axis]
        });
        let weight = [inputs, outputs / groups, size[0], size[1]];
        let options = ConvOptions::default().stride(stride).padding(padding).dilation(dilation).groups(groups);
        Case::layer(
            format!("conv_transpose by {weight:?} {window:?} and {extra:?}"),
            operands(&mut random, &input, &weight, false, Rounding::Small),
            Rounding::Small,
            move |x: &Inputs| x[0].conv_transpose2d(&x[1], None, options, extra),
            |x| transposed_reference(x, [2, outputs, height, width], window, groups),
        )
    };
    check(device, cases.map(case));
}

fn check_convs(device: Device, convs: impl IntoIterator<Item = Conv>) {
    let mut random = Random::new();
    check(device, convs.into_iter().map(|conv| conv.case(&mut random)));
}

fn conv_of_any_geometry(device: Device) {
    let mut random = Random::new();
    let draw = |index: usize| {
        let mut pair = |most| [(); 2].map(|()| random.size(1..=most));
        let window = Window { size: pair(4), stride: pair(3), padding: pair(4).map(|p| p - 1), dilation: pair(2) };
        // At least two positions, for pooling.
        let least = |axis: usize| (window.size[axis] - 1) * window.dilation[axis] + 1 + window.stride[axis];
        let [height, width] = [0, 1].map(|axis| least(axis) + random.size(0..=9));
        let groups = random.pick(&[1, 2, 3]);
        let [channels, filters] = [(); 2].map(|()| groups * random.pick(&[1, 2, 3, 4, 5, 8, 12]));
        let steps = [&[][..], &[Relu], &[Pool], &[Relu, Pool], &[Pool, Relu]][index % 5];
        let rounding = if (1..5).contains(&index) { Rounding::Decisive } else { rounding_for(steps) };
        let (input, bias) = ([random.size(1..=4), channels, height, width], random.coin());
        Conv { input, filters, window, groups, bias, steps, rounding }
    };
    let pointwise = [
        Conv { groups: 3, ..conv([2, 9, 5, 7], 6, [1, 1, 0], &[]) },
        Conv { groups: 2, ..conv([2, 6, 5, 7], 10, [1, 1, 0], &[Relu, Pool]) },
        // Some lines of the input meet no window, and some windows meet only padding.
        conv([2, 5, 9, 8], 3, [1, 3, 2], &[Relu]),
        Conv { groups: 12, ..conv([3, 12, 9, 11], 12, [3, 1, 1], &[Relu]) },
    ];
    check_convs(device, (0..20).map(draw).chain(pointwise));
}

fn conv_of_few_input_channels(device: Device) {
    let convs = [
        conv([5, 1, 28, 28], 32, [3, 1, 1], &[Relu, Pool]),
        conv([3, 3, 23, 37], 32, [3, 1, 1], &[Relu, Pool]),
        conv([3, 3, 21, 18], 24, [5, 1, 2], &[Relu]),
        conv([2, 3, 33, 29], 64, [7, 2, 3], &[]).unbiased(),
        conv([7, 4, 11, 13], 40, [3, 2, 0], &[Pool]),
        conv([3, 2, 9, 10], 8, [1, 1, 0], &[]),
    ];
    check_convs(device, convs);
}

fn conv_of_many_channels(device: Device) {
    let oblong = Window { size: [2, 5], stride: [1, 2], padding: [1, 0], dilation: [1, 1] };
    let dilated = Window { dilation: [2, 3], ..Window::square(3, 1, 2) };
    let convs = [
        conv([3, 32, 14, 14], 64, [3, 1, 1], &[Relu, Pool]),
        conv([3, 64, 9, 11], 136, [3, 1, 1], &[Relu, Pool]),
        conv([2, 136, 7, 5], 24, [3, 1, 1], &[Relu]),
        conv([5, 24, 13, 15], 40, [5, 2, 2], &[Relu, Pool]),
        conv([2, 40, 12, 9], 24, [5, 1, 0], &[]),
        conv([3, 64, 15, 13], 128, [3, 2, 1], &[]).unbiased(),
        conv([3, 64, 9, 7], 136, [1, 2, 0], &[]).unbiased(),
        conv([3, 21, 9, 7], 65, [3, 2, 1], &[]),
        conv([7, 136, 5, 5], 64, [1, 1, 0], &[Relu]),
        conv([1, 8, 17, 19], 8, [7, 1, 3], &[Pool]).unbiased(),
        conv([2, 128, 5, 4], 256, [3, 1, 1], &[Relu, Pool]),
        Conv { window: oblong, ..conv([3, 16, 8, 21], 24, [1, 1, 0], &[Relu, Pool]) },
        Conv { window: dilated, ..conv([2, 24, 11, 12], 16, [1, 1, 0], &[Relu]) },
    ];
    check_convs(device, convs);
}

/// More tiles than a card runs at a time.
fn conv_of_many_pixels(device: Device) {
    let convs =
        [conv([9, 3, 75, 62], 8, [3, 1, 1], &[Relu, Pool]), conv([13, 8, 51, 55], 16, [3, 1, 1], &[Relu, Pool])];
    check_convs(device, convs);
}

fn conv_unfused(device: Device) {
    let chains =
        [&[Apart, Relu, Apart, Pool][..], &[Apart, Pool, Relu], &[Relu, Apart, Pool], &[Relu, Pool, Pool], &[]];
    check_convs(device, chains.map(|steps| conv([3, 32, 11, 14], 64, [3, 1, 1], steps)));
}

fn linear(device: Device) {
    let mut random = Random::new();
    let mut layers: Vec<([usize; 3], bool, &[Step])> = vec![
        ([20, 784, 200], true, &[Relu]),
        ([100, 264, 136], true, &[Relu]),
        ([100, 264, 136], true, &[Apart, Relu]),
        ([100, 264, 136], true, &[]),
        ([100, 1000, 10], true, &[]),
        ([20, 3136, 24], true, &[Relu]),
        ([1, 67, 129], false, &[]),
        ([131, 5, 1], true, &[]),
        ([37, 33, 19], false, &[Relu]),
        ([2100, 12, 40], true, &[Relu]),
        ([2051, 136, 65], true, &[]),
        // In each, one pass has a sum that is too long for the small layers' kernel.
        ([16391, 8, 24], true, &[]),
        ([5, 16392, 16], true, &[]),
        ([3, 16392, 8], false, &[]),
        ([7, 8, 16392], false, &[]),
    ];
    layers.push(([(); 3].map(|()| random.size(1..=90)), true, &[Relu]));
    let case = |([rows, inputs, outputs], bias, steps): ([usize; 3], bool, &'static [Step])| {
        Case::layer(
            format!("linear [{rows}, {inputs}] to {outputs} bias {bias} {steps:?}"),
            operands(&mut random, &[rows, inputs], &[outputs, inputs], bias, rounding_for(steps)),
            rounding_for(steps),
            move |x: &Inputs| run_steps(x[0].linear(&x[1], x.get(2))?, steps),
            |x| reference_steps(reference::linear(x), steps),
        )
    };
    check(device, layers.into_iter().map(case));
}

fn pooling(device: Device) {
    let mut random = Random::new();
    let mut pools = vec![
        ([2, 8, 15, 14], Window::square(3, 2, 1)),
        ([3, 20, 7, 7], Window::square(7, 7, 0)),
        // More taps than a byte can number.
        ([1, 4, 19, 21], Window::square(17, 2, 0)),
        ([1, 3, 18, 17], Window::square(16, 1, 1)),
    ];
    for _ in 0..8 {
        let [size, stride] = [(); 2].map(|()| [(); 2].map(|()| random.size(1..=4)));
        let (padding, [height, width]) = (size.map(|s| random.size(0..=s / 2)), size.map(|s| s + random.size(0..=6)));
        let input = [random.size(1..=3), random.pick(&[1, 3, 4, 8]), height, width];
        pools.push((input, Window { size, stride, padding, dilation: [1; 2] }));
    }
    let mut cases = Vec::new();
    for (input, window) in pools {
        let options = PoolOptions::new(window.size).stride(window.stride).padding(window.padding);
        let mut case = |kind, x, rounding, maximum| {
            let code = move |x: &Inputs| if maximum { x[0].max_pool2d(options) } else { x[0].avg_pool2d(options) };
            let name = format!("{kind} of {input:?} by {window:?}");
            cases.push(Case::layer(name, vec![x], rounding, code, |x| reference::pool(&x[0], window, maximum)));
        };
        case("average", random.reals(&input), Rounding::Small, false);
        case("maximum", random.reals(&input), Rounding::Decisive, true);
        case("tied maximum", random.integers(&input), Rounding::None, true);
    }
    check(device, cases);
}

fn normalization(device: Device) {
    let mut random = Random::new();
    let mut cases = Vec::new();
    let drawn = [random.size(2..=5), random.size(1..=9), random.size(2..=7), random.size(2..=7)];
    // The larger two are summed in two stages.
    for shape in [&[9, 5][..], &[6, 72, 3], &drawn, &[5, 3, 23, 21], &[3, 40, 15, 13]] {
        for (training, steps) in [(true, &[][..]), (true, &[Relu]), (true, &[Apart, Relu]), (false, &[Relu])] {
            let channels = &shape[1..2];
            let running = [random.distinct(channels) / 4.0, random.distinct(channels).abs() + 0.5];
            let buffers = running.each_ref().map(parameter);
            buffers.iter().for_each(|buffer| buffer.set_frozen(true));
            let momentum = training.then_some(0.1);
            let code = move |x: &Inputs| {
                let parameters = [&x.parameters[1], &x.parameters[2], &buffers[0], &buffers[1]];
                run_steps(batch_norm(&x[0], parameters, momentum, 1e-3)?, steps)
            };
            let inputs = vec![random.distinct(shape), random.reals(channels), random.reals(channels)];
            cases.push(Case::layer(
                format!("{shape:?} training {training} {steps:?}"),
                inputs,
                Rounding::Small,
                code,
                |x| reference_steps(reference::batch_norm(x, (!training).then_some(&running), 1e-3), steps),
            ));
        }
    }
    check(device, cases);
}

fn cross_entropy(device: Device) {
    let mut random = Random::new();
    let drawn = [random.size(1..=70), random.size(2..=40)];
    let shapes = [[1, 1], [20, 10], [100, 10], [3, 1000], [1500, 3], [70, 333], [5000, 7], drawn];
    let case = |(index, [rows, classes]): (usize, [usize; 2])| {
        let (labels, smoothing) = (random.indices(rows, classes), (index % 2) as f32 / 8.0);
        let own = labels.clone();
        let code = move |x: &Inputs| {
            x[0].cross_entropy(&Tensor::from_indices(&own, &[rows], x[0].device())?, smoothing)? * rows as f32
        };
        let (name, logits) =
            (format!("[{rows}, {classes}] smoothed {smoothing}"), random.distinct(&[rows, classes]) * 2.0);
        Case::layer(name, vec![logits], Rounding::Small, code, |x| {
            reference::cross_entropy(&x[0], &labels, smoothing.into())
        })
    };
    check(device, shapes.into_iter().enumerate().map(case));
}

fn embedding(device: Device) {
    let mut random = Random::new();
    let case = |[entries, count, width]: [usize; 3]| {
        let indices = random.indices(2 * count, entries);
        let rows: Vec<_> = indices.iter().map(|&index| index as usize).collect();
        let code = move |x: &Inputs| x[0].embedding(&Tensor::from_indices(&indices, &[2, count], x[0].device())?);
        Case::layer(
            format!("{count} of [{entries}, {width}]"),
            vec![random.reals(&[entries, width])],
            Rounding::Small,
            code,
            |x| {
                let (picked, rows) =
                    (reference::reshaped(&x[0].select(Axis(0), &rows), &[2, count, width]), rows.clone());
                let pullback = move |dy: &Array| {
                    let mut table = Array::zeros(&[entries, width][..]);
                    rows.iter()
                        .zip(dy.rows())
                        .for_each(|(&row, dy)| table.index_axis_mut(Axis(0), row).scaled_add(1.0, &dy));
                    vec![table]
                };
                (picked, Box::new(pullback))
            },
        )
    };
    check(device, [[1, 1, 1], [5, 41, 3], [50, 7, 8], [9, 20, 140], [7, 19, 37]].map(case));
}
