//! The parts of a step around the model: picking a batch, dropout, the totals and the optimizer.

use tare::{Adam, AdamW, InputShapes, Optimizer, Sgd, Step};
use tare_core::graph::Picking;
use tare_core::plan::Settings;
use tare_core::trace::{self, Program, Timing};
use tare_core::{Augment, Control, DType, Device, Precision, Result, Row, Tensor};
use tare_kernels::random_bits;
use tare_nn::InspectStep;

use crate::harness::{activation, assert_close, floats, open, parameter, precisions, tensor};
use crate::random::Random;
use crate::reference::{Array, array};

on_both_devices!(gather, dropout, draws, tally, update);

fn row(program: Program, control: Control, samples: &[u32]) -> Row<'_> {
    Row { program, control, timing: Timing::NOW, samples }
}

fn general(precision: Precision) -> Settings {
    Settings { precision, fast: false, queue_rows: 2, ..Settings::default() }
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

/// Two runs of five images and their labels.
fn gather_images(
    device: Device,
    precision: Precision,
    random: &mut Random,
    sample @ [channels, height, width]: [usize; 3],
    dtype: DType,
    [augment, normalize]: [bool; 2],
) -> Result<()> {
    let count = 9;
    let size = 5;
    let pixels: Vec<u8> =
        random.indices(count * height * width * channels, 256).iter().map(|&byte| byte as u8).collect();
    let scaled: Vec<f32> = pixels.iter().map(|&byte| f32::from(byte) / 255.0).collect();
    let labels: Vec<u32> = (0..count as u32).map(|label| u32::MAX - label).collect();
    let statistics = floats(&(random.reals(&[2, channels]).abs() + 0.25));
    let mut pick = |_| {
        let shift = [(); 2].map(|()| random.size(0..=6) as i8 - 3);
        (random.size(0..=count - 1), Augment { flip: random.coin(), shift })
    };
    let picks: [Vec<_>; 2] = [(); 2].map(|()| (0..size).map(&mut pick).collect());

    let shape = [size, channels, height, width];
    let (mut session, (program, [data, classes, images, picked])) = open(device, general(precision), true, || {
        let data = trace::cell("data", &[count, channels, height, width], dtype)?;
        let classes = trace::cell("data", &[count], DType::U32)?;
        let images = trace::cell("out", &shape, DType::F32)?;
        let picked = trace::cell("out", &[size], DType::U32)?;
        let program = trace::program(|| {
            let statistics = normalize.then_some(&statistics[..]);
            trace::store(images, &trace::gather(Picking { data, augment, for_model: true }, size, statistics)?)?;
            trace::store(
                picked,
                &trace::gather(Picking { data: classes, augment: false, for_model: false }, size, None)?,
            )
        })?;
        Ok((program, [data, classes, images, picked]))
    })?;
    session.write(data, 0, if dtype == DType::U8 { &pixels } else { bytemuck::cast_slice(&scaled) })?;
    session.write(classes, 0, bytemuck::cast_slice(&labels))?;
    let numbers: Vec<_> = (0..2 * size as u32).collect();
    let rows: Vec<_> = numbers.chunks(size).map(|samples| row(program, Control::default(), samples)).collect();
    session.enqueue(&rows, |place, number| {
        let (index, augment) = picks[number as usize / size][place as usize];
        (index as u32, augment)
    })?;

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
        assert_close(&what, &session.read(images, expected.len())?, &expected, tolerance);
        let expected: Vec<_> = row[..size].iter().map(|&(index, _)| labels[index]).collect();
        assert_eq!(session.read::<u32>(picked, size)?, expected, "{what}");
    }
    Ok(())
}

/// Masks follow `random_bits` on every device, and each run has the masks of its key.
fn dropout(device: Device) {
    const KEY: u64 = 0x1234_5678_9abc_def0;
    let mask = |shape: [usize; 2], key, stream| {
        let kept = |place: usize| random_bits(key, stream, place as u64) >= 3 << 30;
        array(&shape, (0..shape[0] * shape[1]).map(|place| if kept(place) { 4.0 } else { 0.0 }))
    };
    for shape in [[3, 7], [6, 300]] {
        let values = Random::new().distinct(&shape);
        let x = parameter(&values);
        let at_once = || {
            tare_core::manual_seed(KEY);
            let y = x.on(device)?.dropout(0.75)?;
            y.sum_all()?.backward()?;
            assert_close("at once", &y.to_vec()?, &(&values * mask(shape, KEY, 0)), 0.0);
            x.grad().unwrap().to_vec()
        };
        assert_close("the gradient at once", &at_once().unwrap(), &mask(shape, KEY, 0), 0.0);

        for &precision in precisions(device) {
            let keys = [KEY, 7];
            let scales = parameter(&Array::ones(&shape[1..]));
            let (mut session, (program, [result, gradient])) = open(device, general(precision), true, || {
                let result = trace::cell("out", &shape, DType::F32)?;
                let gradient = trace::cell("out", &shape[1..], DType::F32)?;
                let program = trace::program(|| {
                    let x = activation(&(tensor(&values, device)? * scales.on(device)?)?)?;
                    let y = (x.dropout(0.75)?.to_f32()? + x.dropout(0.75)?)?;
                    scales.zero_grad();
                    y.sum_all()?.backward()?;
                    trace::store(result, &y).and_then(|()| trace::store(gradient, &scales.grad().unwrap()))
                })?;
                Ok((program, [result, gradient]))
            })
            .unwrap();
            let rows = keys
                .map(|key| row(program, Control { key: [key as u32, (key >> 32) as u32], ..Control::default() }, &[]));
            session.enqueue(&rows, |_, _| unreachable!()).unwrap();
            for key in keys {
                session.run(program).unwrap();
                let y = &values * (mask(shape, key, 0) + mask(shape, key, 1));
                assert_close("planned", &session.read(result, y.len()).unwrap(), &y, 0.0);
                let found = session.read(gradient, shape[1]).unwrap();
                assert_close("the planned gradient", &found, &y.sum_axis(ndarray::Axis(0)), 0.0);
            }
        }
    }
}

/// Uniform and normal numbers follow `random_bits` on every device.
fn draws(device: Device) {
    let uniform = |stream, counter: usize| f64::from(random_bits(5, stream, counter as u64) >> 8) / 2f64.powi(24);
    let normal = |place: usize| {
        (-2.0 * (1.0 - uniform(1, 2 * place)).ln()).sqrt() * (std::f64::consts::TAU * uniform(1, 2 * place + 1)).cos()
    };
    for shape in [&[3, 7][..], &[2, 3, 40, 50]] {
        let places = 0..shape.iter().product();
        tare_core::manual_seed(5);
        let found = Tensor::rand(shape, device).unwrap().to_vec().unwrap();
        assert_close("uniform", &found, &array(shape, places.clone().map(|place| uniform(0, place))), 0.0);
        let found = Tensor::randn(shape, device).unwrap().to_vec().unwrap();
        assert_close("normal", &found, &array(shape, places.map(normal)), 2e-6);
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
                let totals = trace::totals(1)?;
                let program = trace::program(|| {
                    let scored =
                        [activation(&tensor(&logits, device)?)?, Tensor::from_indices(&labels, &[rows], device)?];
                    trace::tally(totals, 0, &Tensor::full(0.75, &[], device)?, rows, Some(scored.each_ref()))?;
                    trace::tally(totals, 0, &Tensor::full(2.0, &[], device)?, 3, None)
                })?;
                Ok((program, totals))
            })
            .unwrap();
            (0..2).for_each(|_| session.run(program).unwrap());
            let expected = [0.75 * rows as f64 + 6.0, right, rows as f64 + 3.0].map(|once| 2.0 * once);
            assert_eq!(session.read::<f64>(totals, 3).unwrap(), expected, "{shape:?} at {precision}");
        }
    }
}

const RATE: f64 = 0.1;
const BETAS: [f64; 2] = [0.9, 0.999];

#[derive(Clone, Copy, Debug)]
enum Rule {
    Sgd { momentum: f64 },
    Adam { epsilon: f64, decoupled: bool },
}

#[derive(Clone, Copy, Debug)]
struct Update {
    rule: Rule,
    decay: f64,
    clip: Option<f64>,
}

impl Update {
    fn optimizer(self) -> Optimizer {
        macro_rules! finished {
            ($optimizer:expr) => {
                self.clip
                    .into_iter()
                    .fold($optimizer.weight_decay(self.decay), |it, clip| it.clip_grad_norm(clip))
                    .into()
            };
        }
        match self.rule {
            Rule::Sgd { momentum } => finished!(Sgd::new(RATE).momentum(momentum)),
            Rule::Adam { epsilon, decoupled: false } => finished!(Adam::new(RATE).eps(epsilon)),
            Rule::Adam { epsilon, .. } => finished!(AdamW::new(RATE).eps(epsilon)),
        }
    }
}

/// PyTorch's formulas, on the loss `sum(slopes * (w + w²))`.
fn reference_steps(update: Update, mut weights: Array, slopes: &Array, steps: i32) -> Array {
    let mut first = Array::zeros(weights.shape());
    let mut second = first.clone();
    for step in 1..=steps {
        let mut gradient = slopes * (1.0 + 2.0 * &weights);
        let norm = gradient.pow2().sum().sqrt();
        gradient *= update.clip.map_or(1.0, |clip| (clip / (norm + 1e-6)).min(1.0));
        match update.rule {
            Rule::Adam { decoupled: true, .. } => weights *= 1.0 - RATE * update.decay,
            _ => gradient += &(update.decay * &weights),
        }
        weights -= &match update.rule {
            Rule::Sgd { momentum } => {
                first = momentum * first + gradient;
                RATE * &first
            }
            Rule::Adam { epsilon, .. } => {
                first = BETAS[0] * first + (1.0 - BETAS[0]) * &gradient;
                second = BETAS[1] * second + (1.0 - BETAS[1]) * gradient.pow2();
                let root = (&second / (1.0 - BETAS[1].powi(step))).sqrt() + epsilon;
                RATE * &first / (1.0 - BETAS[0].powi(step)) / root
            }
        };
    }
    weights
}

/// The weights after some steps taken at once, and after the same steps planned. They are held in up to 300 parameters.
fn take_steps(device: Device, update: Update, start: &Array, slopes: &Array, steps: i32) -> Result<[Vec<f32>; 2]> {
    let piece = start.len().div_ceil(300).max(5);
    let trained = |is_planned: bool| -> Result<Vec<f32>> {
        let pieces = floats(start).chunks(piece).map(|it| array(&[it.len()], it.iter().copied())).collect::<Vec<_>>();
        let parameters: Vec<_> = pieces.iter().map(parameter).collect();
        let mut optimizer = update.optimizer();
        let mut step = |_: &[Tensor]| {
            let pieces = parameters.iter().map(|parameter| parameter.on(device)).collect::<Result<Vec<_>>>()?;
            let weights = Tensor::cat(&pieces.iter().collect::<Vec<_>>(), 0)?;
            let loss = (tensor(slopes, device)? * (weights.square()? + weights)?)?.sum_all()?;
            optimizer.minimize(&loss, &parameters).map(|()| [loss])
        };
        if is_planned {
            let mut step = Step::builder().device(device).checking(true).build(InputShapes::new(), step)?;
            (0..steps).try_for_each(|_| step.run(&[]))?;
        } else {
            (0..steps).try_for_each(|_| step(&[]).map(drop))?;
        }
        Ok(parameters.iter().map(|parameter| parameter.to_vec()).collect::<Result<Vec<_>>>()?.concat())
    };
    Ok([trained(false)?, trained(true)?])
}

fn update(device: Device) {
    let adam = |epsilon, decoupled| Rule::Adam { epsilon, decoupled };
    let mut random = Random::new();
    for rule in [Rule::Sgd { momentum: 0.0 }, Rule::Sgd { momentum: 0.9 }, adam(1e-3, false), adam(1e-3, true)] {
        for (len, decay, clip) in [(1, 0.0, None), (7, 0.3, Some(100.0)), (1030, 0.3, None), (9001, 0.0, Some(2.0))] {
            let update = Update { rule, decay, clip };
            let start = random.reals(&[len]);
            let slopes = random.reals(&[len]);
            let expected = reference_steps(update, start.clone(), &slopes, 3);
            for found in take_steps(device, update, &start, &slopes, 3).unwrap() {
                assert_close(&format!("{update:?}"), &found, &expected, 2e-5);
            }
        }
    }
    // Epsilon is added after the correction, and outside the root.
    let update = Update { rule: adam(1e-8, false), decay: 0.0, clip: None };
    for found in take_steps(device, update, &array(&[1], [0.0]), &array(&[1], [1e-8]), 1).unwrap() {
        assert_close("a gradient the size of epsilon", &found, &array(&[1], [-0.05]), 1e-7);
    }
    // The squares of these gradients are too large for an `f32`.
    let update = Update { rule: Rule::Sgd { momentum: 0.0 }, decay: 0.0, clip: Some(10.0) };
    for found in take_steps(device, update, &array(&[2], [0.0; 2]), &array(&[2], [3e20, 4e20]), 1).unwrap() {
        assert_close("a norm that overflows", &found, &array(&[2], [-0.6, -0.8]), 1e-6);
    }
}
