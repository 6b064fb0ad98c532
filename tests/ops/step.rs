//! The parts of a step around the model: picking a batch, dropout, the totals and the optimizer.

use tare_core::trace::{self, Batch, Settings};
use tare_core::{Augment, Control, DType, Device, Precision, Real, Result, Rule, Table, Tensor, Update, param};
use tare_kernels::random_bits;

use crate::harness::{activation, assert_close, floats, open, parameter, precisions, tensor};
use crate::random::Random;
use crate::reference::{Array, array};

on_both_devices!(gather, dropout, tally, update);

/// The queue of runs: the number of the first row, then the rows.
fn table_words(rows: impl IntoIterator<Item = (Control, Vec<u32>)>) -> Vec<u32> {
    let rows = rows.into_iter().flat_map(|(control, samples)| control.words().into_iter().chain(samples));
    [0].into_iter().chain(rows).collect()
}

fn general(precision: Precision) -> Settings {
    Settings { precision, fast: false, ..Settings::default() }
}

fn gather(device: Device) {
    let mut random = Random::new();
    for &precision in precisions(device) {
        for sample in [[1, 28, 28], [3, 6, 10], [3, 5, 7]] {
            for options in 0..8 {
                let dtype = if options & 4 == 0 { DType::U8 } else { DType::F32 };
                gather_images(device, precision, &mut random, sample, dtype, [options & 1 != 0, options & 2 != 0])
                    .unwrap();
            }
        }
    }
}

/// Two runs of five images and their labels, from a table with room for more.
fn gather_images(
    device: Device,
    precision: Precision,
    random: &mut Random,
    sample @ [channels, height, width]: [usize; 3],
    dtype: DType,
    [augment, normalize]: [bool; 2],
) -> Result<()> {
    let (count, size, table) = (9, 5, Table { samples: 6 });
    let pixels: Vec<u8> =
        random.indices(count * height * width * channels, 256).iter().map(|&byte| byte as u8).collect();
    let scaled: Vec<f32> = pixels.iter().map(|&byte| f32::from(byte) / 255.0).collect();
    let labels: Vec<u32> = (0..count as u32).map(|label| u32::MAX - label).collect();
    let statistics = floats(&(random.reals(&[2, channels]).abs() + 0.25));
    let mut pick = |_| {
        let shift = [(); 2].map(|()| random.size(0..=6) as i8 - 3);
        (random.size(0..=count - 1), Augment { flip: random.coin(), shift })
    };
    let picks: [Vec<_>; 2] = [(); 2].map(|()| (0..table.samples).map(&mut pick).collect());
    let words = table_words(picks.iter().map(|row| {
        (Control::default(), row.iter().flat_map(|(index, augment)| [*index as u32, augment.word()]).collect())
    }));

    let shape = [size, channels, height, width];
    let (mut session, (program, [data, classes, rows, images, picked])) =
        open(device, general(precision), true, || {
            let data = trace::input("data", &[count, channels, height, width], dtype)?;
            let (classes, rows) =
                (trace::input("data", &[count], DType::U32)?, trace::input("table", &[words.len()], DType::U32)?);
            let (images, picked) =
                (trace::input("out", &shape, DType::F32)?, trace::input("out", &[size], DType::U32)?);
            let plain = Batch { table: (&rows, table), size, augment: false, statistics: None, for_model: false };
            let program = trace::program(|| {
                let statistics = normalize.then_some(&statistics[..]);
                trace::store(&images, &trace::gather(&data, Batch { augment, statistics, for_model: true, ..plain })?)?;
                trace::store(&picked, &trace::gather(&classes, plain)?)?;
                trace::next_row(&rows, table)
            })?;
            Ok((program, [data, classes, rows, images, picked]))
        })?;
    session.write(&data, 0, if dtype == DType::U8 { &pixels } else { bytemuck::cast_slice(&scaled) })?;
    session.write(&classes, 0, bytemuck::cast_slice(&labels))?;
    session.write(&rows, 0, bytemuck::cast_slice(&words))?;

    for row in &picks {
        session.run(program)?;
        let expected = Array::from_shape_fn(&shape[..], |place| {
            let (index, change) = row[place[0]];
            let Augment { flip, shift } = if augment { change } else { Augment::default() };
            let y = place[2].wrapping_add_signed(shift[0].into());
            let x = if flip { width - 1 - place[3] } else { place[3] }.wrapping_add_signed(shift[1].into());
            let inside = y < height && x < width;
            let value = if inside { scaled[((index * height + y) * width + x) * channels + place[1]] } else { 0.0 };
            f64::from(if normalize { (value - statistics[place[1]]) / statistics[channels + place[1]] } else { value })
        });
        let what = format!("{dtype:?} {sample:?} at {precision}, augment {augment}, normalize {normalize}");
        let tolerance = if precision == Precision::Bf16 { 4e-3 } else { 1e-6 };
        assert_close(&what, &session.read(&images, expected.len())?, &expected, tolerance);
        let expected: Vec<_> = row[..size].iter().map(|&(index, _)| labels[index]).collect();
        assert_eq!(session.read::<u32>(&picked, size)?, expected, "{what}");
    }
    Ok(())
}

/// Masks follow `random_bits` on every device, and a micro-batch gets its part of the whole batch's.
fn dropout(device: Device) {
    const KEY: u64 = 0x1234_5678_9abc_def0;
    let mask = |shape: [usize; 2], stream, first_sample: usize| {
        let kept = |place: usize| random_bits(KEY, stream, (first_sample * shape[1] + place) as u64) >= 3 << 30;
        array(&shape, (0..shape[0] * shape[1]).map(|place| if kept(place) { 4.0 } else { 0.0 }))
    };
    for shape in [[3, 7], [6, 300]] {
        let values = Random::new().distinct(&shape);
        let x = parameter(&values);
        let at_once = || {
            tare_core::manual_seed(KEY);
            let y = x.on(device)?.dropout(0.75)?;
            y.sum_all()?.backward()?;
            assert_close("at once", &y.to_vec()?, &(&values * mask(shape, 0, 0)), 0.0);
            x.grad().unwrap().to_vec()
        };
        assert_close("the gradient at once", &at_once().unwrap(), &mask(shape, 0, 0), 0.0);

        for &precision in precisions(device) {
            let (table, key, starts) = (Table { samples: shape[0] }, [KEY as u32, (KEY >> 32) as u32], [0, 40_000_000]);
            let in_order: Vec<_> = (0..shape[0] as u32).flat_map(|index| [index, 0]).collect();
            let words = table_words(
                starts.map(|first_sample| (Control { key, first_sample, ..Control::default() }, in_order.clone())),
            );
            let scales = parameter(&Array::ones(&shape[1..]));
            let (mut session, (program, [data, rows, result])) = open(device, general(precision), true, || {
                let (data, result) =
                    (trace::input("data", &shape, DType::F32)?, trace::input("out", &shape, DType::F32)?);
                let rows = trace::input("table", &[words.len()], DType::U32)?;
                let batch =
                    Batch { table: (&rows, table), size: shape[0], augment: false, statistics: None, for_model: true };
                let program = trace::program(|| {
                    let x = activation(&(trace::gather(&data, batch)? * scales.on(device)?)?)?;
                    trace::next_row(&rows, table)?;
                    let y = (x.dropout(0.75)?.to_f32()? + x.dropout(0.75)?)?;
                    trace::store(&result, &y).and_then(|()| trace::backward(&y.sum_all()?))
                })?;
                Ok((program, [data, rows, result]))
            })
            .unwrap();
            session.write(&data, 0, bytemuck::cast_slice(&floats(&values))).unwrap();
            session.write(&rows, 0, bytemuck::cast_slice(&words)).unwrap();
            for first in starts {
                session.run(program).unwrap();
                let y = &values * (mask(shape, 0, first as usize) + mask(shape, 1, first as usize));
                assert_close("planned", &session.read(&result, y.len()).unwrap(), &y, 0.0);
                let gradient = session.gradient(&scales).unwrap().unwrap();
                assert_close("the planned gradient", &gradient, &y.sum_axis(ndarray::Axis(0)), 0.0);
            }
        }
    }
}

fn tally(device: Device) {
    let mut random = Random::new();
    for shape @ [rows, classes] in [[1, 1], [20, 10], [100, 10], [1500, 3], [70, 333], [5000, 7]] {
        // Full of ties, where only the first counts.
        let (logits, labels) = (random.integers(&shape), random.indices(rows, classes.min(3)));
        let is_right = |(row, &label): (ndarray::ArrayView1<f64>, &u32)| {
            row.iter().position(|value| row.iter().all(|other| other <= value)) == Some(label as usize)
        };
        let right = logits.rows().into_iter().zip(&labels).map(is_right).filter(|&right| right).count() as f64;
        for &precision in precisions(device) {
            let (mut session, (program, totals)) = open(device, general(precision), true, || {
                let totals = trace::input("totals", &[6], DType::U32)?;
                let program = trace::program(|| {
                    let scored =
                        [activation(&tensor(&logits, device)?)?, Tensor::from_indices(&labels, &[rows], device)?];
                    trace::tally(&totals, &Tensor::full(0.75, &[], device)?, rows, Some(scored.each_ref()))?;
                    trace::tally(&totals, &Tensor::full(2.0, &[], device)?, 3, None)
                })?;
                Ok((program, totals))
            })
            .unwrap();
            (0..2).for_each(|_| session.run(program).unwrap());
            let expected = [0.75 * rows as f64 + 6.0, right, rows as f64 + 3.0].map(|once| 2.0 * once);
            assert_eq!(session.read::<f64>(&totals, 3).unwrap(), expected, "{shape:?} at {precision}");
        }
    }
}

const RATE: f64 = 0.1;
const BETAS: [f64; 2] = [0.9, 0.999];

fn control(step: i32) -> Control {
    let [first, second] = BETAS.map(|beta| 1.0 - beta.powi(step));
    Control {
        rate: RATE as f32,
        first_correction: first as f32,
        second_correction: second.sqrt() as f32,
        ..Control::default()
    }
}

/// PyTorch's formulas, on the loss `sum(slopes * (w + w²))`.
fn reference_steps(update: Update, mut weights: Array, slopes: &Array, steps: i32) -> Array {
    let (mut first, mut second) = (Array::zeros(weights.shape()), Array::zeros(weights.shape()));
    let decay = f64::from(update.weight_decay.0);
    for step in 1..=steps {
        let mut gradient = slopes * (1.0 + 2.0 * &weights);
        let norm = gradient.pow2().sum().sqrt();
        gradient *= update.clip.map_or(1.0, |clip| (f64::from(clip.0) / (norm + 1e-6)).min(1.0));
        match update.rule {
            Rule::Adam { decoupled: true, .. } => weights *= 1.0 - RATE * decay,
            _ => gradient += &(decay * &weights),
        }
        weights -= &match update.rule {
            Rule::Sgd { momentum } => {
                first = f64::from(momentum.0) * first + gradient;
                RATE * &first
            }
            Rule::Adam { epsilon, .. } => {
                first = BETAS[0] * first + (1.0 - BETAS[0]) * &gradient;
                second = BETAS[1] * second + (1.0 - BETAS[1]) * gradient.pow2();
                let root = (&second / (1.0 - BETAS[1].powi(step))).sqrt() + f64::from(epsilon.0);
                RATE * &first / (1.0 - BETAS[0].powi(step)) / root
            }
        };
    }
    weights
}

/// The weights after some steps taken at once, and after the same steps planned.
fn take_steps(device: Device, update: Update, start: &Array, slopes: &Array, steps: i32) -> Result<[Vec<f32>; 2]> {
    let loss = |weights: Tensor| (tensor(slopes, device)? * (weights.square()? + weights)?)?.sum_all();
    let (at_once, planned, mut moments) = (parameter(start), parameter(start), Vec::new());
    for step in 1..=steps {
        at_once.zero_grad();
        loss(at_once.on(device)?)?.backward()?;
        let norm = update.clip.map(|_| trace::squared_norm(&at_once.grad().unwrap())).transpose()?;
        param::update(&at_once, &mut moments, update, &control(step), norm.as_ref())?;
    }
    let words = table_words((1..=steps).map(|step| (control(step), Vec::new())));
    let (mut session, (program, rows)) = open(device, Settings::default(), true, || {
        let rows = trace::input("table", &[words.len()], DType::U32)?;
        let program = trace::program(|| {
            trace::next_row(&rows, Table { samples: 0 })?;
            trace::backward(&loss(planned.on(device)?)?)?;
            trace::update(update, false)
        })?;
        Ok((program, rows))
    })?;
    session.write(&rows, 0, bytemuck::cast_slice(&words))?;
    (0..steps).try_for_each(|_| session.run(program))?;
    session.store_parameters()?;
    Ok([at_once.to_vec()?, planned.to_vec()?])
}

fn update(device: Device) {
    let adam = |epsilon, decoupled| Rule::Adam {
        rates: BETAS.map(|beta| Real((1.0 - beta) as f32)),
        epsilon: Real(epsilon),
        decoupled,
    };
    let sgd = |momentum| Rule::Sgd { momentum: Real(momentum) };
    let mut random = Random::new();
    for rule in [sgd(0.0), sgd(0.9), adam(1e-3, false), adam(1e-3, true)] {
        for (len, decay, clip) in [(1, 0.0, None), (7, 0.3, Some(100.0)), (1030, 0.3, None), (9001, 0.0, Some(2.0))] {
            let update = Update { len, rule, weight_decay: Real(decay), clip: clip.map(Real) };
            let (start, slopes) = (random.reals(&[len]), random.reals(&[len]));
            let expected = reference_steps(update, start.clone(), &slopes, 3);
            for found in take_steps(device, update, &start, &slopes, 3).unwrap() {
                assert_close(&format!("{update:?}"), &found, &expected, 2e-5);
            }
        }
    }
    // Epsilon is added after the correction, and outside the root.
    let update = Update { len: 1, rule: adam(1e-8, false), weight_decay: Real(0.0), clip: None };
    for found in take_steps(device, update, &array(&[1], [0.0]), &array(&[1], [1e-8]), 1).unwrap() {
        assert_close("a gradient the size of epsilon", &found, &array(&[1], [-0.05]), 1e-7);
    }
}
