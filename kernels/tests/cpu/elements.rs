//! Maps, folds, pooling, normalisation and the optimizer.

use tare_kernels::{
    Binary, Control, DType, Function, Kernel, Norm, Operand, Pool, Real, Reduction, Rule, Update, Window, random_bits,
};

use crate::harness::{Argument, Random, assert_close, bytes, expect, floats, indices, input, output, run, when};

const F32: DType = DType::F32;

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn control(control: Control) -> Argument {
    input(&control.words().map(f32::from_bits))
}

#[test]
fn map_follows_any_strides_and_works_in_place() {
    let random = &mut Random::new(1);
    for _ in 0..60 {
        let shape = [random.size(1, 3), random.pick(&[1, 3, 33, 70]), random.pick(&[1, 3, 9, 50, 1100])];
        let [i, j, k] = shape;
        let layouts =
            [[j * k, k, 1], [0, 0, 1], [j, 1, 0], [j * k, 1, j], [1, i, i * j], [2 * j * k, 2 * k, 2], [0; 3]];
        let strides = [random.pick(&[layouts[0], layouts[3]]), random.pick(&layouts), layouts[0]];
        let (a, b) = (random.integers(i * j * k), random.integers(2 * i * j * k));
        let at =
            |operand: usize, place: [usize; 3]| (0..3).map(|axis| place[axis] * strides[operand][axis]).sum::<usize>();
        let expected: Vec<_> = indices(shape).map(|place| f64::from(a[at(0, place)] - b[at(1, place)])).collect();
        let operands = strides.iter().map(|strides| Operand { dtype: F32, strides: strides.to_vec() }).collect();
        let kernel = Kernel::Map { function: Function::Binary(Binary::Sub), shape: shape.to_vec(), operands };
        let result = if kernel.overwritable_inputs().contains(&0) { Argument::InPlace } else { output(a.len()) };
        expect(&kernel, &[input(&a), input(&b), result], &[&expected], 0.0);
    }
}

#[test]
fn folds() {
    let random = &mut Random::new(2);
    for shape @ [outer, len, inner] in [[1, 70_001, 1], [3, 5, 1], [2, 3000, 17], [1, 200, 300], [40, 9, 5], [1, 1, 2]]
    {
        let mut x = random.integers(outer * len * inner);
        x[(len - 1) * inner] = if inner > 2 { f32::NAN } else { 9.0 };
        let column =
            |[i, j]: [usize; 2]| (0..len).map(|row| f64::from(x[(i * len + row) * inner + j])).collect::<Vec<_>>();
        let best =
            |x: &[f64]| (0..len).fold(0, |best, row| if x[row] > x[best] || x[row].is_nan() { row } else { best });
        for reduction in [Reduction::Sum(Real(0.5)), Reduction::SumOfSquares, Reduction::Max, Reduction::ArgMax] {
            let fold = |x: Vec<f64>| match reduction {
                Reduction::Sum(_) => 0.5 * x.iter().sum::<f64>(),
                Reduction::SumOfSquares => x.iter().map(|x| x * x).sum(),
                Reduction::Max => x[best(&x)],
                Reduction::ArgMax => f32::from_bits(best(&x) as u32).into(),
            };
            let expected: Vec<_> = indices([outer, inner]).map(column).map(fold).collect();
            expect(
                &Kernel::Reduce { reduction, shape, dtype: F32 },
                &[input(&x), output(outer * inner)],
                &[&expected],
                0.0,
            );
        }
    }
}

#[test]
fn long_sums_lose_nothing() {
    for inner in [1, 2] {
        let (len, x) = (1 << 20, vec![0.1; inner << 20]);
        let kernel = Kernel::Reduce { reduction: Reduction::Sum(Real(1.0)), shape: [1, len, inner], dtype: F32 };
        expect(&kernel, &[input(&x), output(inner)], &[&vec![0.1 * len as f64; inner]], 1e-7);
    }
}

#[test]
fn pooling() {
    let random = &mut Random::new(3);
    for _ in 0..30 {
        let size = [random.pick(&[1, 2, 3, 17]), random.pick(&[2, 3, 16])];
        let (stride, padding) = (size.map(|_| random.size(1, 3)), size.map(|size| random.size(0, size / 2)));
        let image = size.map(|size| size + random.size(0, 6));
        let positions = [0, 1].map(|axis| (image[axis] + 2 * padding[axis] - size[axis]) / stride[axis] + 1);
        let window = Window { input: image, output: positions, size, stride, padding, dilation: [1; 2] };
        let pool @ Pool { batch, channels, .. } =
            Pool { batch: 2, channels: random.pick(&[1, 5, 70]), window, dtype: F32 };
        let mut x = random.integers(batch * image[0] * image[1] * channels);
        x.iter_mut().filter(|x| **x < 0.0).for_each(|x| *x = f32::NEG_INFINITY);
        let dy = random.integers(batch * positions[0] * positions[1] * channels);
        let (mut largest, mut means, mut winners) = (Vec::new(), Vec::new(), Vec::new());
        let [mut dlargest, mut dmeans] = [(); 2].map(|()| vec![0.0; x.len()]);
        for ([n, i, j, channel], dy) in indices([batch, positions[0], positions[1], channels]).zip(wide(&dy)) {
            let inside = |[u, v]: [usize; 2]| {
                let [row, column] =
                    [(i * stride[0] + u).checked_sub(padding[0])?, (j * stride[1] + v).checked_sub(padding[1])?];
                let at = ((n * image[0] + row) * image[1] + column) * channels + channel;
                (row < image[0] && column < image[1]).then_some((at, u * size[1] + v))
            };
            let taps: Vec<_> = indices(size).filter_map(inside).collect();
            let (at, place) = taps.iter().fold(taps[0], |best, &tap| if x[tap.0] > x[best.0] { tap } else { best });
            largest.push(f64::from(x[at]));
            winners.extend(if window.taps() <= 256 {
                vec![place as u8]
            } else {
                (place as u32).to_ne_bytes().to_vec()
            });
            means.push(taps.iter().map(|tap| f64::from(x[tap.0])).sum::<f64>() / window.taps() as f64);
            dlargest[at] += dy;
            taps.iter().for_each(|tap| dmeans[tap.0] += dy / window.taps() as f64);
        }
        run(
            &Kernel::MaxPool(pool),
            &[input(&x), output(dy.len()), Argument::Output(winners.len())],
            |outputs, context| {
                assert_close(&outputs[0], &largest, 0.0, context);
                assert_eq!(outputs[1], winners, "{context}");
            },
        );
        expect(
            &Kernel::MaxPoolGradient(pool),
            &[input(&dy), Argument::Input(winners), output(x.len())],
            &[&dlargest],
            0.0,
        );
        expect(&Kernel::AvgPool(pool), &[input(&x), output(dy.len())], &[&means], 1e-6);
        expect(&Kernel::AvgPoolGradient(pool), &[input(&dy), output(x.len())], &[&dmeans], 1e-6);
    }
}

#[test]
fn normalisation_with_a_large_mean() {
    let random = &mut Random::new(4);
    for [rows, channels] in [[2, 1], [7, 300], [3000, 19], [50, 64], [9, 5], [64, 3]] {
        let (relu, batch_statistics) = (random.flag(), rows != 50);
        let norm = Norm { rows, channels, epsilon: Real(1e-5), relu, batch_statistics, dtype: F32 };
        let x: Vec<_> = random.reals(rows * channels).iter().map(|x| x + 1000.0).collect();
        let (dy, weight, bias) = (random.reals(x.len()), random.reals(channels), random.reals(channels));
        let sums = |term: &dyn Fn(usize) -> f64, divisor: usize| -> Vec<f64> {
            (0..channels)
                .map(|channel| (channel..x.len()).step_by(channels).map(term).sum::<f64>() / divisor as f64)
                .collect()
        };
        let mean = sums(&|at| x[at].into(), rows);
        let variance = sums(&|at| (f64::from(x[at]) - mean[at % channels]).powi(2), rows);
        expect(&Kernel::Moments(norm), &[input(&x), output(channels), output(channels)], &[&mean, &variance], 3e-7);

        let (mean, variance) = (narrow(&mean), narrow(&variance));
        let deviation = |at: usize| (f64::from(variance[at % channels]) + 1e-5).sqrt();
        let standard = |at: usize| f64::from(x[at] - mean[at % channels]) / deviation(at);
        let linear = |at: usize| standard(at) * f64::from(weight[at % channels]) + f64::from(bias[at % channels]);
        let gated = |at: usize, value: f64| if relu && linear(at) <= 0.0 { 0.0 } else { value };
        let y: Vec<_> = (0..x.len()).map(|at| gated(at, linear(at))).collect();
        let dweight = sums(&|at| gated(at, dy[at].into()) * standard(at), 1);
        let dbias = sums(&|at| gated(at, dy[at].into()), 1);
        let slope = |at: usize| {
            let shared =
                if batch_statistics { dbias[at % channels] + standard(at) * dweight[at % channels] } else { 0.0 };
            (gated(at, dy[at].into()) - shared / rows as f64) * f64::from(weight[at % channels]) / deviation(at)
        };
        let dx: Vec<_> = (0..x.len()).map(slope).collect();
        let forward = [&x, &mean, &variance, &weight, &bias].map(|values| input(values));
        let backward = [&[input(&dy)], &forward[..]].concat();
        let arguments = [&backward[..], &[output(channels), output(channels)]].concat();
        expect(&Kernel::NormWeightGradient(norm), &arguments, &[&dweight, &dbias], 1e-5);
        for result in [output(x.len()), Argument::InPlace] {
            expect(&Kernel::Normalize(norm), &[&forward[..], std::slice::from_ref(&result)].concat(), &[&y], 1e-5);
            let [dweight, dbias] = [&dweight, &dbias].map(|values| when(batch_statistics, input(&narrow(values))));
            expect(
                &Kernel::NormInputGradient(norm),
                &[&backward[..], &[dweight, dbias, result]].concat(),
                &[&dx],
                1e-5,
            );
        }
    }
}

#[test]
fn dropout_draws_by_place_in_the_batch() {
    let (x, threshold) = (Random::new(5).integers(3 * 7001), 1 << 31);
    let kept = |at: usize| random_bits(9 << 32 | 8, 2, (4 * 7001 + at) as u64) >= threshold;
    let expected: Vec<_> = (0..x.len()).map(|at| if kept(at) { 2.0 * f64::from(x[at]) } else { 0.0 }).collect();
    let kernel = Kernel::Dropout { shape: [3, 7001], stream: 2, threshold, scale: Real(2.0), dtype: F32 };
    let control = control(Control { key: [8, 9], first_sample: 4, ..Control::default() });
    expect(&kernel, &[input(&x), control, Argument::InPlace], &[&expected], 0.0);
}

fn adam(decoupled: bool) -> Rule {
    Rule::Adam { rates: [Real(0.25), Real(0.125)], epsilon: Real(1e-3), decoupled }
}

fn update_arguments(rule: Rule, gradients: &[f32], state: [&[f32]; 3]) -> Vec<Argument> {
    let control = control(Control { rate: 0.5, first_correction: 0.75, second_correction: 0.25, ..Control::default() });
    let state = (0..3).map(|index| when(index <= rule.moments(), Argument::Updated(bytes(state[index]))));
    [input(gradients), control, input(&[16.0])].into_iter().chain(state).collect()
}

#[test]
fn optimizers() {
    let (random, len) = (&mut Random::new(6), 20_011);
    let [gradients, weights, first] = [(); 3].map(|()| random.reals(len));
    let second: Vec<_> = random.reals(len).iter().map(|value| value + 1.5).collect();
    for rule in [Rule::Sgd { momentum: Real(0.0) }, Rule::Sgd { momentum: Real(0.5) }, adam(false), adam(true)] {
        let [mut w, mut m, mut v] = [&weights, &first, &second].map(|values| wide(values));
        for (at, clipped) in wide(&gradients).iter().map(|gradient| gradient * 2.0 / (4.0 + 1e-6)).enumerate() {
            let (g, w) = if rule == adam(true) { (clipped, &mut w[at]) } else { (clipped + 0.125 * w[at], &mut w[at]) };
            if let Rule::Sgd { momentum } = rule {
                m[at] = f64::from(momentum.0) * m[at] + g;
                *w -= 0.5 * m[at];
            } else {
                (m[at], v[at]) = (0.75 * m[at] + 0.25 * g, 0.875 * v[at] + 0.125 * g * g);
                *w *= if rule == adam(true) { 1.0 - 0.5 * 0.125 } else { 1.0 };
                *w -= 0.5 / 0.75 * m[at] / (v[at].sqrt() / 0.25 + 1e-3);
            }
        }
        let kernel = Kernel::Update(Update { len, rule, weight_decay: Real(0.125), clip: Some(Real(2.0)) });
        expect(&kernel, &update_arguments(rule, &gradients, [&weights, &first, &second]), &[&w, &m, &v], 1e-6);
    }
}

#[test]
fn decaying_moments_never_become_subnormal() {
    for rule in [Rule::Sgd { momentum: Real(0.5) }, adam(false)] {
        let kernel = Kernel::Update(Update { len: 40, rule, weight_decay: Real(0.0), clip: None });
        let arguments = update_arguments(rule, &[0.0; 40], [&[f32::MIN_POSITIVE; 40]; 3]);
        run(&kernel, &arguments, |outputs, context| {
            assert!(outputs[1..].iter().all(|moment| floats(moment) == [0.0; 40]), "{context}");
        });
    }
}
