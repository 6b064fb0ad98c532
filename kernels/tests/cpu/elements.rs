//! Pooling and normalisation.

use tare_kernels::{DType, Kernel, Norm, Pool, Real, Window};

use crate::harness::{Argument, Random, assert_close, expect, indices, input, output, run, when};

const F32: DType = DType::F32;

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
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
    for [rows, channels] in [[2, 1], [7, 300], [3000, 19], [50, 64], [9, 5], [64, 3], [1, 20], [1, 1]] {
        let batch_statistics = rows != 50 && rows != 1;
        let norm = Norm { rows, channels, epsilon: Real(1e-5), batch_statistics, dtype: F32 };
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
        let y: Vec<_> = (0..x.len()).map(linear).collect();
        let dweight = sums(&|at| f64::from(dy[at]) * standard(at), 1);
        let dbias = sums(&|at| f64::from(dy[at]), 1);
        let slope = |at: usize| {
            let shared =
                if batch_statistics { dbias[at % channels] + standard(at) * dweight[at % channels] } else { 0.0 };
            (f64::from(dy[at]) - shared / rows as f64) * f64::from(weight[at % channels]) / deviation(at)
        };
        let dx: Vec<_> = (0..x.len()).map(slope).collect();
        let forward = [&x, &mean, &variance, &weight, &bias].map(|values| input(values));
        let backward = [&[input(&dy)], &forward[..]].concat();
        let arguments = [&backward[..], &[output(channels), output(channels)]].concat();
        expect(&Kernel::NormWeightGradient(norm), &arguments, &[&dweight, &dbias], 1e-5);
        for result in [output(x.len()), Argument::InPlace(0)] {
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
