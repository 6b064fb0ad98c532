//! Matrix products, dense layers and convolutions.

use tare_kernels::{Conv, DType, Kernel, Linear, Matmul, Pass, Window};

use crate::harness::Argument::{self, Absent};
use crate::harness::{Random, assert_close, expect, floats, indices, input, output, run, when};

#[test]
fn matmul() {
    let random = &mut Random::new(1);
    for index in 0..52 {
        let [m, n, k] = [0, 1, 2].map(|side| {
            // In the last cases one side is long enough to be cut up.
            let most = random.pick(if index < 40 { &[3, 40, 70, 230] } else { &[3, 40, 70] });
            if index >= 40 && index % 3 == side { random.size(600, 1500) } else { random.size(1, most) }
        });
        let (batch, transposed) = (random.size(1, 2), [random.flag(), random.flag()]);
        let (a, b, mut c) = (random.reals(batch * m * k), random.reals(batch * k * n), vec![0.0; batch * m * n]);
        for [index, i, j] in indices([batch, m, n]) {
            for t in 0..k {
                let a = a[index * m * k + if transposed[0] { t * m + i } else { i * k + t }];
                let b = b[index * k * n + if transposed[1] { j * k + t } else { t * n + j }];
                c[(index * m + i) * n + j] += f64::from(a) * f64::from(b);
            }
        }
        let kernel = Kernel::Matmul(Matmul { batch, m, n, k, transposed });
        expect(&kernel, &[input(&a), input(&b), output(c.len())], &[&c], 2e-5);
    }
}

/// A layer's operands, and what plain loops make of them.
struct Reference {
    x: Vec<f32>,
    weight: Vec<f32>,
    bias: Vec<f32>,
    dy: Vec<f32>,
    y: Vec<f64>,
    winners: Vec<u8>,
    dx: Vec<f64>,
    dweight: Vec<f64>,
    dbias: Vec<f64>,
}

/// Calls `visit(output, input, weight)` for every product in a convolution.
fn each_term(conv: &Conv, mut visit: impl FnMut(usize, usize, usize)) {
    let Window { input, output, size, stride, padding, dilation } = conv.window;
    let (inputs, outputs) = (conv.in_channels / conv.groups, conv.out_channels / conv.groups);
    for [image, y, x, u, v] in indices([conv.batch, output[0], output[1], size[0], size[1]]) {
        let row = (y * stride[0] + u * dilation[0]).wrapping_sub(padding[0]);
        let column = (x * stride[1] + v * dilation[1]).wrapping_sub(padding[1]);
        if row >= input[0] || column >= input[1] {
            continue;
        }
        for filter in 0..conv.out_channels {
            let to = ((image * output[0] + y) * output[1] + x) * conv.out_channels + filter;
            let from = ((image * input[0] + row) * input[1] + column) * conv.in_channels + filter / outputs * inputs;
            for channel in 0..inputs {
                visit(to, from + channel, ((filter * inputs + channel) * size[0] + u) * size[1] + v);
            }
        }
    }
}

impl Reference {
    fn new(conv: &Conv, mut values: impl FnMut(usize) -> Vec<f32>) -> Self {
        let (channels, [height, width], stored) = (conv.out_channels, conv.window.output, conv.stored_output());
        let x = values(conv.batch * conv.window.input[0] * conv.window.input[1] * conv.in_channels);
        let (weight, bias) = (values(channels * conv.patch_len()), values(channels));
        let dy = values(conv.batch * stored[0] * stored[1] * channels);
        let start = |at: usize| if conv.bias { f64::from(bias[at % channels]) } else { 0.0 };
        let mut sums: Vec<_> = (0..conv.batch * height * width * channels).map(start).collect();
        each_term(conv, |to, from, at| sums[to] += f64::from(x[from]) * f64::from(weight[at]));

        let (mut y, mut winners, mut dsums) = (Vec::new(), Vec::new(), vec![0.0; sums.len()]);
        let (mut dx, mut dweight, mut dbias) = (vec![0.0; x.len()], vec![0.0; weight.len()], vec![0.0; channels]);
        let side = if conv.pool { 2 } else { 1 };
        for ([image, row, column, channel], &dy) in indices([conv.batch, stored[0], stored[1], channels]).zip(&dy) {
            let at = |place| {
                ((image * height + row * side + place / 2) * width + column * side + place % 2) * channels + channel
            };
            let wins = |new: f64, old: f64| new > old || new.is_nan() && !old.is_nan();
            let best = (0..side * side)
                .fold(0, |best, place| if wins(sums[at(place)], sums[at(best)]) { place } else { best });
            let blocked = conv.relu && sums[at(best)] <= 0.0;
            y.push(if blocked { 0.0 } else { sums[at(best)] });
            winners.push(if blocked { Conv::BLOCKED } else { best as u8 });
            if !blocked {
                dsums[at(best)] = f64::from(dy);
                dbias[channel] += f64::from(dy);
            }
        }
        each_term(conv, |to, from, at| {
            dx[from] += dsums[to] * f64::from(weight[at]);
            dweight[at] += dsums[to] * f64::from(x[from]);
        });
        Self { x, weight, bias, dy, y, winners, dx, dweight, dbias }
    }

    fn mask(&self, conv: &Conv) -> Argument {
        let y: Vec<_> = self.y.iter().map(|&y| y as f32).collect();
        if conv.pool { Argument::Input(self.winners.clone()) } else { when(conv.relu, input(&y)) }
    }

    /// Winners are compared only where the arithmetic is exact.
    fn check_forward(&self, conv: &Conv, tolerance: f64) {
        let (bias, winners) = (when(conv.bias, input(&self.bias)), when(conv.pool, Argument::Output(self.y.len())));
        let arguments = [input(&self.x), input(&self.weight), bias, Absent, output(self.y.len()), winners];
        run(&Kernel::Conv(*conv, Pass::Forward), &arguments, |outputs, context| {
            assert_close(&outputs[0], &self.y, tolerance, context);
            assert!(!conv.pool || tolerance > 0.0 || outputs[1] == self.winners, "wrong winners: {context}");
        });
    }

    fn check_weight_gradient(&self, kernel: &Kernel, conv: &Conv, tolerance: f64) {
        let (dweight, dbias) = (output(self.dweight.len()), when(conv.bias, output(self.dbias.len())));
        let arguments = [input(&self.dy), self.mask(conv), input(&self.x), dweight, dbias];
        expect(kernel, &arguments, &[&self.dweight, &self.dbias], tolerance);
    }

    fn check(&self, conv: &Conv, tolerance: f64) {
        self.check_forward(conv, tolerance);
        let arguments = [input(&self.dy), self.mask(conv), input(&self.weight), Absent, output(self.dx.len())];
        expect(&Kernel::Conv(*conv, Pass::InputGradient), &arguments, &[&self.dx], tolerance);
        self.check_weight_gradient(&Kernel::Conv(*conv, Pass::WeightGradient), conv, tolerance);
    }
}

/// A square filter with stride 1 that keeps the image's size, with bias, ReLU and pooling.
pub fn block(batch: usize, [in_channels, out_channels]: [usize; 2], input: [usize; 2], size: usize) -> Conv {
    let window =
        Window { input, output: input, size: [size; 2], stride: [1; 2], padding: [size / 2; 2], dilation: [1; 2] };
    Conv { batch, in_channels, out_channels, groups: 1, window, bias: true, relu: true, pool: true, dtype: DType::F32 }
}

#[test]
fn linear() {
    let random = &mut Random::new(2);
    for index in 0..32 {
        let [rows, inputs, outputs] = [0, 1, 2].map(|side| {
            let most = random.pick(if index < 20 { &[3, 40, 300] } else { &[40, 100] });
            if index >= 20 && index % 3 == side { random.size(600, 1500) } else { random.size(1, most) }
        });
        let (bias, relu) = (random.flag(), random.flag());
        let conv = Conv { bias, relu, pool: false, ..block(rows, [inputs, outputs], [1, 1], 1) };
        let case = Reference::new(&conv, |len| random.integers(len));
        let kernel = |pass| Kernel::Linear(Linear { rows, inputs, outputs, bias, relu, dtype: DType::F32 }, pass);
        let arguments = [input(&case.x), input(&case.weight), when(bias, input(&case.bias)), output(case.y.len())];
        expect(&kernel(Pass::Forward), &arguments, &[&case.y], 0.0);
        let arguments = [input(&case.dy), case.mask(&conv), input(&case.weight), output(case.dx.len())];
        expect(&kernel(Pass::InputGradient), &arguments, &[&case.dx], 0.0);
        case.check_weight_gradient(&kernel(Pass::WeightGradient), &conv, 0.0);
    }
}

/// A window with some padding and slack at both ends.
fn random_window(
    random: &mut Random,
    size: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    most: usize,
) -> Window {
    let output = [random.size(2, most), random.size(2, most)];
    let padding = [random.size(0, 3), random.size(0, 3)];
    let input = [0, 1].map(|axis| {
        let span = (output[axis] - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + random.size(1, stride[axis]);
        span.saturating_sub(padding[axis] + random.size(0, 3)).max(1)
    });
    Window { input, output, size, stride, padding, dilation }
}

#[test]
fn convolution_of_any_shape() {
    let random = &mut Random::new(3);
    for _ in 0..80 {
        let mut pair = |choices: &[usize]| [random.pick(choices), random.pick(choices)];
        let (size, stride, dilation) = (pair(&[1, 2, 3, 3, 5]), pair(&[1, 1, 2, 3, 4]), pair(&[1, 1, 1, 1, 2, 3]));
        let (channels, groups) = (pair(&[1, 3, 8, 16, 24, 70]), random.pick(&[1, 1, 1, 2, 3]));
        let window =
            random_window(random, size, stride, dilation, if channels[0] * channels[1] < 200 { 26 } else { 8 });
        let conv = block(random.size(1, 3), channels.map(|channels| channels * groups), [1, 1], 1);
        let conv = Conv { groups, window, bias: random.flag(), relu: random.flag(), pool: random.flag(), ..conv };
        Reference::new(&conv, |len| random.integers(len)).check(&conv, 0.0);
    }
}

#[test]
fn pooled_convolution_with_many_channels() {
    let random = &mut Random::new(4);
    for size in [[3, 3]; 12].into_iter().chain([[5, 5], [5, 5], [4, 4], [7, 7], [2, 3], [1, 7], [9, 1], [3, 5]]) {
        let channels = [random.pick(&[16, 21, 32, 72, 150]), random.pick(&[5, 32, 50, 64, 140])];
        let side = if channels[0] * channels[1] * size[0] * size[1] < 15_000 { 36 } else { 10 };
        let window = random_window(random, size, [1, 1], [1, 1], side);
        let conv = Conv { window, relu: random.flag(), ..block(random.size(1, 3), channels, [1, 1], 3) };
        Reference::new(&conv, |len| random.integers(len)).check(&conv, 0.0);
    }
}

#[test]
fn wide_3x3_convolution_is_exact_on_small_integers() {
    let random = &mut Random::new(9);
    for _ in 0..24 {
        let (channels, groups) = ([(); 2].map(|()| random.pick(&[16, 24, 33, 70, 150])), random.pick(&[1, 1, 2]));
        let window =
            random_window(random, [3, 3], [1, 1], [1, 1], if channels[0] * channels[1] < 1700 { 30 } else { 9 });
        let conv = block(random.size(1, 5), channels.map(|channels| channels * groups), [1, 1], 3);
        let pool = groups > 1 && random.flag();
        let conv = Conv { groups, window, bias: random.flag(), relu: random.flag(), pool, ..conv };
        Reference::new(&conv, |len| random.integers(len)).check(&conv, 0.0);
    }
}

#[test]
fn pointwise_convolution() {
    let random = &mut Random::new(10);
    for _ in 0..12 {
        let channels = [(); 2].map(|()| random.pick(&[3, 16, 24, 100, 300]));
        let conv = block(random.size(1, 3), channels, [random.size(1, 20), random.size(1, 20)], 1);
        let conv = Conv { bias: random.flag(), relu: random.flag(), pool: false, ..conv };
        Reference::new(&conv, |len| random.integers(len)).check(&conv, 0.0);
    }
}

#[test]
fn depthwise_convolution() {
    let random = &mut Random::new(7);
    for _ in 0..24 {
        let mut pair = |choices: &[usize]| [random.pick(choices), random.pick(choices)];
        let (size, stride, dilation) = (pair(&[1, 3, 3, 5]), pair(&[1, 1, 2]), pair(&[1, 1, 1, 2]));
        let (groups, window) = (random.pick(&[1, 3, 16, 40]), random_window(random, size, stride, dilation, 22));
        let conv = block(random.size(1, 3), [groups; 2], [1, 1], 1);
        let conv = Conv { groups, window, relu: random.flag(), pool: random.flag(), ..conv };
        Reference::new(&conv, |len| random.integers(len)).check(&conv, 0.0);
    }
}

#[test]
fn convolution_with_small_groups() {
    let random = &mut Random::new(8);
    for index in 0..120 {
        let mut pair = |choices: &[usize]| [random.pick(choices), random.pick(choices)];
        let size = pair(&[1, 2, 3, 3, 5, 7]);
        let stride = pair(&[1, 1, 2, 2, 3]);
        let dilation = pair(&[1, 1, 1, 2, 3]);
        let group = if index % 2 == 0 { [1, 1] } else { pair(&[1, 2, 3, 4, 8]) };
        let groups = random.pick(if group == [1, 1] { &[2, 15, 32, 50, 100] } else { &[5, 9, 16, 35] });
        let window = random_window(random, size, stride, dilation, if group == [1, 1] { 26 } else { 9 });
        let conv = block(random.size(1, 3), group.map(|channels| channels * groups), [1, 1], 1);
        let conv = Conv { groups, window, bias: random.flag(), relu: random.flag(), pool: false, ..conv };
        Reference::new(&conv, |len| random.integers(len)).check(&conv, 0.0);
    }
}

#[test]
fn convolution_rounds_little() {
    let (random, conv) = (&mut Random::new(5), block(5, [48, 40], [18, 14], 3));
    Reference::new(&conv, |len| random.reals(len)).check(&conv, 3e-5);
}

/// The errors that `docs/cpu-kernels.md` states, as shares of the results' root mean square.
#[test]
fn winograd_rounds_as_stated() {
    let (random, conv) = (&mut Random::new(5), Conv { relu: false, pool: false, ..block(3, [128, 96], [16, 16], 3) });
    let case = Reference::new(&conv, |len| random.reals(len));
    let check = |pass, arguments: &[Argument], expected: &[f64], [usual, worst]: [f64; 2]| {
        run(&Kernel::Conv(conv, pass), arguments, |outputs, context| {
            let size = |values: &[f64]| (values.iter().map(|x| x * x).sum::<f64>() / values.len() as f64).sqrt();
            let pairs = floats(&outputs[0]).into_iter().zip(expected);
            let errors: Vec<_> = pairs.map(|(actual, expected)| f64::from(actual) - expected).collect();
            let largest = errors.iter().fold(0.0, |largest, error| error.abs().max(largest));
            let [actual, largest] = [size(&errors), largest].map(|error| error / size(expected));
            assert!(actual < usual && largest < worst, "errors of {actual:e} and {largest:e}: {context}");
        });
    };
    let [x, weight, bias, dy] = [&case.x, &case.weight, &case.bias, &case.dy].map(|values| input(values));
    let [y, dx, dweight, dbias] = [&case.y, &case.dx, &case.dweight, &case.dbias].map(|values| output(values.len()));
    check(Pass::Forward, &[x.clone(), weight.clone(), bias, Absent, y, Absent], &case.y, [4e-7, 4e-6]);
    check(Pass::InputGradient, &[dy.clone(), Absent, weight, Absent, dx], &case.dx, [1.5e-6, 2e-5]);
    check(Pass::WeightGradient, &[dy, Absent, x, dweight, dbias], &case.dweight, [1.5e-6, 2e-5]);
}

#[test]
fn nan_passes_relu_and_wins_its_window() {
    for pool in [false, true] {
        let (random, conv) = (&mut Random::new(6), Conv { pool, ..block(1, [16, 20], [6, 7], 3) });
        let case = Reference::new(&conv, |len| {
            let mut values = random.integers(len);
            if len == 6 * 7 * 16 {
                values[(2 * 7 + 2) * 16] = f32::NAN;
            }
            values
        });
        assert!(case.y.iter().any(|y| y.is_nan()));
        case.check_forward(&conv, 0.0);
    }
}
