//! Models as PyTorch's users write them give the same weights by hand, planned, and within a budget.

use tare::prelude::*;
use tare::{ConvOptions, ErrorKind, Result};
use tare_kernels::random_bits;

use crate::budgets::least;
use crate::support::*;

const BATCH: usize = 5;
/// Two full batches and a short one.
const SAMPLES: usize = 13;
/// Rounding can put a value on the other side of a ReLU's kink.
const TOLERANCE: f32 = 5e-4;

/// A model that is one expression of its input and its weights.
struct Formula {
    weights: Vec<Param>,
    expression: fn(&Tensor, &[Tensor]) -> Result<Tensor>,
}

impl Module for Formula {
    parts!(weights);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weights = self.weights.iter().map(|weight| weight.on(x.device())).collect::<Result<Vec<_>>>()?;
        (self.expression)(x, &weights)
    }
}

fn formula(shapes: &[&[usize]], expression: fn(&Tensor, &[Tensor]) -> Result<Tensor>) -> Model {
    Model::new(Formula {
        weights: shapes.iter().map(|shape| Param::new(shape, Init::Uniform(0.3))).collect(),
        expression,
    })
}

fn reals(seed: u64, sample: &[usize]) -> Result<Tensor> {
    Tensor::random(Init::Uniform(1.0), seed, &[&[SAMPLES], sample].concat(), Device::cpu())
}

/// Samples whose ids stay below these bounds, place by place.
fn ids(seed: usize, bounds: &[usize]) -> Result<Tensor> {
    let id = |(place, bound): (usize, &usize)| ((place * place + seed * place + seed) % bound) as u32;
    let values: Vec<_> = bounds.repeat(SAMPLES).iter().enumerate().map(id).collect();
    Tensor::from_indices(&values, &[SAMPLES, bounds.len()], Device::cpu())
}

fn values(tensor: &Tensor) -> Result<Values> {
    let values = tensor.to_indices().map(Values::from).or_else(|_| tensor.to_vec().map(Values::from))?;
    Ok(values.with_shape(tensor.shape()))
}

/// Trains without a budget and with two, checks that all agree, and gives the weights and the smallest micro-batch.
fn planned(build: impl Fn() -> Model, data: &Dataset, loss: &Loss, device: Device) -> Result<(Vec<f32>, usize)> {
    let build = || trainer(build(), Sgd::new(0.1).momentum(0.9), device).batch_size(BATCH).shuffle(false);
    let build = || build().loss(loss.clone());
    let (free, least) = (build().fit(data, 2)?, least(build(), data));
    let mut micro_batch = BATCH;
    for budget in [least.midpoint(free.report.peak_bytes), least] {
        let trained = build().memory_budget(Bytes(budget)).fit(data, 2)?;
        assert_kept_its_plan(&trained.report);
        assert_close("weights within a budget", &weights(&trained)?, &weights(&free)?, TOLERANCE);
        micro_batch = trained.report.micro_batch_size;
    }
    Ok((weights(&free)?, micro_batch))
}

/// Checks a hand-written loop against [`planned`], and gives the smallest micro-batch.
fn agree(build: impl Fn() -> Model, [inputs, targets]: [Tensor; 2], loss: Loss, device: Device) -> Result<usize> {
    let (model, mut optimizer) = (build(), Sgd::new(0.1).momentum(0.9));
    for start in (0..SAMPLES).step_by(BATCH).cycle().take(2 * SAMPLES.div_ceil(BATCH)) {
        let batch = |all: &Tensor| all.narrow(0, start, BATCH.min(SAMPLES - start))?.to_device(device);
        model.zero_grad();
        loss.compute(&model.forward(&batch(&inputs)?)?, &batch(&targets)?)?.backward()?;
        optimizer.step(&model)?;
    }
    assert_ne!(weights(&model)?, weights(&build())?);
    let (found, micro_batch) = planned(build, &Dataset::new(values(&inputs)?, values(&targets)?)?, &loss, device)?;
    assert_close("planned weights", &found, &weights(&model)?, TOLERANCE);
    Ok(micro_batch)
}

const TOKENS: usize = 6;
const WIDTH: usize = 16;
const WORDS: usize = 11;

/// One block of causal attention with two heads, whose output layer is its embedding.
struct Transformer {
    words: Embedding,
    places: Param,
    norm: LayerNorm,
    qkv: Linear,
    mlp: Sequential,
    head: Linear,
}

impl Module for Transformer {
    parts!(words, places, norm, qkv, mlp, head);

    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let (batch, device) = (tokens.shape()[0], tokens.device());
        let x = (self.words.forward(tokens)? + self.places.on(device)?)?;
        let qkv = self.qkv.forward(&self.norm.forward(&x)?)?.reshape(&[batch, TOKENS, 3, 2, WIDTH / 2])?;
        let part = |index| qkv.narrow(2, index, 1)?.squeeze(2)?.transpose(1, 2);
        let hidden = |place: usize| if place % TOKENS > place / TOKENS { f32::NEG_INFINITY } else { 0.0 };
        let mask = Tensor::new(&(0..TOKENS * TOKENS).map(hidden).collect::<Vec<_>>(), &[TOKENS, TOKENS], device)?;
        let scores = ((part(0)?.matmul(&part(1)?.transpose(-1, -2)?)? * 0.35)? + mask)?;
        let x = (scores.softmax(-1)?.matmul(&part(2)?)?.transpose(1, 2)?.flatten(2)? + x)?;
        let x = (self.mlp.forward(&self.norm.forward(&x)?)? + x)?;
        (self.head.forward(&x)? * 0.1)?.transpose(1, 2)
    }
}

fn a_transformer_with_tied_weights(device: Device) -> Result<()> {
    let build = || {
        let (words, mut head) = (Embedding::new(WORDS, WIDTH), Linear::new(WIDTH, WORDS));
        head.weight = words.weight.clone();
        let places = Param::new(&[1, TOKENS, WIDTH], Init::Normal(0.1));
        let mlp = Sequential::new().push(Linear::new(WIDTH, 64)).push(Gelu).push(Linear::new(64, WIDTH));
        let (norm, qkv) = (LayerNorm::new([WIDTH]), Linear::new(WIDTH, 3 * WIDTH));
        Model::new(Transformer { words, places, norm, qkv, mlp, head })
    };
    let data = [ids(1, &[WORDS; TOKENS])?, ids(2, &[WORDS; TOKENS])?];
    assert!(agree(build, data, Loss::cross_entropy(), device)? < BATCH);
    Ok(())
}

fn a_skip_around_a_pooling(device: Device) -> Result<()> {
    let build = || {
        formula(&[&[4, 2, 3, 3], &[4, 4, 3, 3], &[1, 8, 3, 3]], |x, w| {
            let (batch, same) = (x.shape()[0], ConvOptions::default().padding(1));
            let skip = x.conv2d(&w[0], None, same)?.relu()?;
            let low = skip.max_pool2d(2)?.conv2d(&w[1], None, same)?.relu()?;
            let up = low.unsqueeze(3)?.unsqueeze(5)?.expand(&[batch, 4, 6, 2, 6, 2])?.reshape(&[batch, 4, 12, 12])?;
            Tensor::cat(&[&skip, &up], 1)?.conv2d(&w[2], None, same)
        })
    };
    assert!(agree(build, [reals(1, &[2, 12, 12])?, reals(2, &[1, 12, 12])?], Loss::mse(), device)? < BATCH);
    Ok(())
}

fn an_autoencoder_that_decodes_with_its_transpose(device: Device) -> Result<()> {
    let build = || {
        formula(&[&[7, 300], &[7], &[300]], |x, w| {
            x.linear(&w[0], Some(&w[1]))?.relu()?.linear(&w[0].transpose(0, 1)?, Some(&w[2]))?.tanh()
        })
    };
    agree(build, [reals(1, &[300])?, reals(1, &[300])?], Loss::mse(), device).map(drop)
}

fn each_column_of_ids_has_its_own_table(device: Device) -> Result<()> {
    let build = || {
        formula(&[&[50, 4], &[3, 4]], |x, w| {
            (w[0].embedding(&x.narrow(1, 0, 1)?)? * w[1].embedding(&x.narrow(1, 1, 1)?)?)?.sum(&[-1], false)
        })
    };
    agree(build, [ids(1, &[50, 3])?, reals(2, &[1])?], Loss::mse(), device).map(drop)
}

/// Its statistics move several times a step, each time from the value before.
fn one_batch_norm_used_many_times(device: Device) -> Result<()> {
    let build = || {
        let norm = BatchNorm::new(200);
        let block = |layers: Sequential, _| layers.push(norm.clone()).push(Tanh);
        let layers = (0..4).fold(Sequential::new().push(Linear::new(3, 200)), block);
        Model::new(layers.push(Linear::new(200, 1)).push(Lambda(|x| x * 0.05)))
    };
    assert_eq!(agree(build, [reals(1, &[3])?, reals(2, &[1])?], Loss::mse(), device)?, BATCH);
    Ok(())
}

/// A sum lies in memory as its first whole operand does, and a parameter `[1, ..]` is whole only for one sample.
fn dropout_masks_do_not_follow_the_order_in_memory(device: Device) -> Result<()> {
    let build = || formula(&[&[1, 3, 12, 12]], |x, w| (&w[0] + x)?.dropout(0.5));
    let data = Dataset::new(values(&reals(1, &[3, 12, 12])?)?, values(&reals(2, &[3, 12, 12])?)?)?;
    assert!(planned(build, &data, &Loss::mse(), device)?.1 < BATCH);
    Ok(())
}

fn a_short_batch_may_skip_a_weight(device: Device) -> Result<()> {
    let data = Dataset::new(values(&reals(1, &[3])?)?, values(&reals(2, &[3])?)?)?;
    let skipping =
        || formula(&[&[3], &[3]], |x, w| if x.shape()[0] == BATCH { (x * &w[0])? + &w[1] } else { x + &w[1] });
    let fit =
        |model: Model, steps| trainer(model, Sgd::new(0.1), device).batch_size(BATCH).max_steps(steps).fit(&data, 1);
    let (before, after) = (weights(&fit(skipping(), 2)?.model)?, weights(&fit(skipping(), 3)?.model)?);
    assert!(before[..3] == after[..3] && before[3..] != after[3..]);
    let only_short = formula(&[&[3], &[3]], |x, w| x + &w[usize::from(x.shape()[0] < BATCH)]);
    let start = weights(&only_short)?;
    let after_full_batches = weights(&fit(only_short.clone(), 2)?.model)?;
    assert!(after_full_batches[3..] == start[3..] && weights(&fit(only_short, 3)?.model)?[3..] != start[3..]);
    Ok(())
}

/// A seeded tangle of operations on images `[N, 4, 6, 6]`, in which tensors, weights and a batch norm serve many times.
struct Tangle {
    seed: u64,
    weights: Vec<Param>,
    norm: BatchNorm,
}

impl Module for Tangle {
    parts!(weights, norm);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let w = self.weights.iter().map(|weight| weight.on(x.device())).collect::<Result<Vec<_>>>()?;
        let (mut counter, batch, same) = (0.., x.shape()[0], ConvOptions::default().padding(1));
        let mut draw = |bound: usize| random_bits(self.seed, 0, counter.next().unwrap()) as usize % bound;
        let mut made = vec![x.clone(), (&w[3] + x)?];
        for _ in 0..10 {
            let (a, b) = (&made[made.len() - 1 - draw(2)], &made[draw(made.len())]);
            let axis = if draw(12) == 0 { 0 } else { 1 + draw(3) as isize };
            let next = match draw(18) {
                0 => a.conv2d(&w[0], Some(&w[1]), same),
                1 => a.conv2d(&w[0].transpose(0, 1)?, None, same)?.relu(),
                2 => a.linear(&w[2], None),
                3 => a.relu(),
                4 => a + b,
                5 => a.tanh()? * b,
                6 => a - a.transpose(2, 3)?,
                7 => a.softmax(axis),
                8 => a - b.mean(&[axis], true)?,
                9 => Tensor::cat(&[&a.narrow(3, 1, 5)?, &b.narrow(3, 0, 1)?], 3),
                10 => a.tanh()?.matmul(&b.tanh()?),
                11 => w[2].matmul(a),
                12 => (a + &w[3])? + w[1].reshape(&[4, 1, 1])?,
                13 => a.detach() * b.sigmoid()?,
                14 => a.max_pool2d(2)?.unsqueeze(3)?.unsqueeze(5)?.expand(&[batch, 4, 3, 2, 3, 2])?.reshape(x.shape()),
                15 => a.permute(&[0, 2, 3, 1])?.reshape(x.shape()),
                16 => a.sum(&[axis], true)?.sin()?.expand(x.shape()),
                _ => self.norm.forward(&(a + x)?),
            };
            made.push(next?);
        }
        (&made[made.len() - 1] + &made[made.len() - 2])?.tanh()? + &w[3]
    }
}

#[test]
fn tangles_of_operations() -> Result<()> {
    let mut smallest = Vec::new();
    for seed in 0..12 {
        let build = || {
            let shapes: [&[usize]; 4] = [&[4, 4, 3, 3], &[4], &[6, 6], &[1, 4, 6, 6]];
            let weights = shapes.map(|shape| Param::new(shape, Init::Uniform(0.3))).into();
            Model::new(Tangle { seed, weights, norm: BatchNorm::new(4) })
        };
        println!("seed {seed}");
        smallest.push(agree(build, [reals(1, &[4, 6, 6])?, reals(2, &[4, 6, 6])?], Loss::mse(), Device::cpu())?);
    }
    assert!(smallest.contains(&1) && smallest.contains(&BATCH), "some are split, and some cannot be");
    Ok(())
}

#[test]
fn a_budget_does_not_split_predictions_that_couple_samples() -> Result<()> {
    let data = Dataset::new(values(&reals(1, &[4000])?)?, values(&reals(2, &[4000])?)?)?;
    let predictor = |expression| Predictor::new(Lambda(expression)).device(Device::cpu());
    let budget = Bytes(predictor(Tensor::tanh).plan(&data)?.peak_bytes / 2);
    assert!(predictor(Tensor::tanh).memory_budget(budget).plan(&data)?.micro_batch_size < SAMPLES);
    let centred = predictor(|x| x - x.mean(&[0], true)?).memory_budget(budget);
    assert_refused(centred.evaluate(&data), ErrorKind::Budget, &["cannot be split: sub in model"]);
    Ok(())
}

#[test]
fn two_values_under_one_name_are_refused() -> Result<()> {
    let model = Model::new(Sequential::new().push_named("1", Linear::new(2, 2)).push(Linear::new(2, 2)));
    assert_refused(model.forward(&Tensor::ones(&[1, 2], Device::cpu())?), ErrorKind::Invalid, &["two", "'1.weight'"]);
    Ok(())
}

#[test]
fn no_samples_to_predict_is_an_error() {
    let nothing = Values::from(Vec::<f32>::new()).with_shape([0, 2]);
    assert!(Predictor::new(Linear::new(2, 2)).device(Device::cpu()).predict(nothing).is_err());
}

on_each_device!(
    a_transformer_with_tied_weights,
    a_skip_around_a_pooling,
    an_autoencoder_that_decodes_with_its_transpose,
    each_column_of_ids_has_its_own_table,
    one_batch_norm_used_many_times,
    dropout_masks_do_not_follow_the_order_in_memory,
    a_short_batch_may_skip_a_weight,
);
