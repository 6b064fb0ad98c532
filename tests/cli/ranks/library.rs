//! `Step` and `Trainer` among ranks. The test starts its own program as the ranks, and each compares what they find
//! together with what it finds alone.

use std::ops::ControlFlow;

use tare::prelude::*;
use tare::{CrossEntropy, ErrorKind, InputShapes, Result, StepBuilder};
use tare_nn::InspectStep;

use super::{LAUNCHERS, assert_close, launch};
use crate::assert_mentions;

/// Batches that do not divide, and that leave ranks with nothing.
const SIZES: [usize; 5] = [7, 2, 7, 1, 7];
const WIDTH: usize = 6;

type Body = fn(&[Model; 2], &mut [Sgd; 2], &[Tensor]) -> Result<Vec<Tensor>>;

fn batch(size: usize, seed: usize) -> Result<[Tensor; 2]> {
    let values: Vec<_> = (0..size * WIDTH).map(|at| ((at * 7 + seed * 13) as f32).sin()).collect();
    let labels: Vec<_> = (0..size).map(|at| ((at + seed) % 3) as u32).collect();
    Ok([Tensor::new(&values, &[size, WIDTH], Device::cpu())?, Tensor::from_indices(&labels, &[size], Device::cpu())?])
}

fn shapes(sizes: &[usize]) -> InputShapes {
    let full = InputShapes::new().floats([sizes[0], WIDTH]).indices([sizes[0]]);
    sizes.iter().fold(full, |shapes, &size| shapes.or_batch_size(size))
}

fn dense(hidden: usize, outputs: usize) -> Model {
    let layers = Sequential::new().push(Linear::new(WIDTH, hidden)).push(Tanh).push(Dropout::new(0.25));
    Model::new(layers.push(Linear::new(hidden, outputs)))
}

fn weights(models: &[Model]) -> Result<Vec<f32>> {
    Ok(models.iter().flat_map(Model::parameters).map(Param::to_vec).collect::<Result<Vec<_>>>()?.concat())
}

/// Every run's results, and then the weights.
fn run(builder: StepBuilder, models: &[Model; 2], sizes: &[usize], body: Body) -> Result<Vec<f32>> {
    let mut optimizers = [Sgd::new(0.1).momentum(0.5).clip_grad_norm(0.5), Sgd::new(0.05)];
    let mut step = builder.build(shapes(sizes), |batch| body(models, &mut optimizers, batch))?;
    let mut numbers = Vec::new();
    for (seed, &size) in sizes.iter().enumerate() {
        step.run(&batch(size, seed)?)?;
        for result in step.results()? {
            numbers.extend(result.to_vec()?);
        }
    }
    Ok([numbers, weights(models)?].concat())
}

fn classify([model, _]: &[Model; 2], [optimizer, _]: &mut [Sgd; 2], batch: &[Tensor]) -> Result<Vec<Tensor>> {
    let logits = model.forward(&batch[0])?;
    let loss = Loss::from(CrossEntropy::new().class_weights([1.0, 4.0, 0.5])).compute(&logits, &batch[1])?;
    optimizer.minimize(&loss, model)?;
    Ok(vec![loss, logits])
}

/// Two optimizers, of which the second sees the first one's step.
fn adversaries([critic, maker]: &[Model; 2], [first, second]: &mut [Sgd; 2], batch: &[Tensor]) -> Result<Vec<Tensor>> {
    let fake = maker.forward(&Tensor::randn(batch[0].shape(), batch[0].device())?)?;
    let doubt = |x: &Tensor| critic.forward(x)?.softplus()?.mean_all();
    let critic_loss = (doubt(&batch[0])? - doubt(&fake.detach())?)?;
    first.minimize(&critic_loss, critic)?;
    let maker_loss = doubt(&fake)?;
    second.minimize(&maker_loss, maker)?;
    Ok(vec![critic_loss, maker_loss])
}

/// Nothing here is a mean of the samples' own losses.
fn not_a_mean([_, model]: &[Model; 2], [_, optimizer]: &mut [Sgd; 2], batch: &[Tensor]) -> Result<Vec<Tensor>> {
    let y = model.forward(&batch[0])?;
    let root = (&y - &batch[0])?.square()?.mean_all()?.sqrt()?;
    let overlap = ((&y * &batch[0])?.sum_all()? / (y.square()?.sum_all()? + 1.0)?)?;
    let spread = (&y - y.mean(&[0], true)?)?.square()?.sum_all()?;
    let by_size = (y.abs()?.sum_all()? / y.shape()[0] as f32)?;
    let loss = (((root - overlap)? + (spread * 0.1)?)? + &by_size)?;
    optimizer.minimize(&loss, model)?;
    Ok(vec![loss, by_size])
}

/// The gradient of the input, and two backward passes into one step.
fn perturbed([model, _]: &[Model; 2], [optimizer, _]: &mut [Sgd; 2], batch: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = batch[0].requires_grad()?;
    model.parameters().iter().for_each(Param::zero_grad);
    model.forward(&x)?.cross_entropy(&batch[1], 0.0)?.backward()?;
    let slope = x.grad().unwrap();
    model.forward(&(&batch[0] + &slope)?)?.cross_entropy(&batch[1], 0.0)?.backward()?;
    optimizer.step(model)?;
    Ok(vec![slope])
}

fn steps_are_those_of_one_process(ranks: &Ranks, builder: &StepBuilder) -> Result<()> {
    let bodies: [(&str, Body); 4] =
        [("classify", classify), ("adversaries", adversaries), ("not a mean", not_a_mean), ("perturbed", perturbed)];
    for (name, body) in bodies {
        let models = || [dense(5, 3), dense(4, WIDTH).seed(1)];
        let alone = run(builder.clone(), &models(), &SIZES, body)?;
        let shared = builder.clone().distributed(ranks);
        for builder in [shared.clone(), shared.clone().checking(true), shared.rewrites(false)] {
            assert_close(&run(builder, &models(), &SIZES, body)?, &alone, name);
        }
    }
    Ok(())
}

/// Each sample's numbers as a sequence of three.
struct Sequence {
    attention: MultiheadAttention,
    memory: Lstm,
}

impl Module for Sequence {
    parts!(attention, memory);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.attention.forward(&x.reshape(&[x.shape()[0], 3, WIDTH / 3])?)?;
        self.memory.forward(&x)?.mean(&[1], false)
    }
}

fn sequences_keep_their_dropout(ranks: &Ranks, builder: &StepBuilder) -> Result<()> {
    let models = || {
        let attention = MultiheadAttention::new(2, 2).causal(true).dropout(0.25);
        [Model::new(Sequence { attention, memory: Lstm::new(2, 3).num_layers(2).dropout(0.25) }), dense(1, 1)]
    };
    let shared = run(builder.clone().distributed(ranks), &models(), &SIZES, classify)?;
    assert_close(&shared, &run(builder.clone(), &models(), &SIZES, classify)?, "sequences");
    Ok(())
}

/// The gradients also fill several buckets.
fn a_budget_splits_each_ranks_part(ranks: &Ranks, builder: &StepBuilder) -> Result<()> {
    let models = || [dense(150_000, 3), dense(1, 1)];
    let sizes = [25, 1, 25];
    let plan = |builder: StepBuilder| {
        let models = models();
        let mut optimizers = [Sgd::new(0.1).momentum(0.5).clip_grad_norm(0.5), Sgd::new(0.05)];
        builder.build(shapes(&sizes), |batch| classify(&models, &mut optimizers, batch)).map(|step| step.report())
    };
    let shared = builder.clone().distributed(ranks);
    let whole = plan(shared.clone())?;
    let budgets = (1..20).map(|twentieths| Bytes(whole.peak_bytes / 20 * (20 - twentieths)));
    let splits = |builder: &StepBuilder| plan(builder.clone()).unwrap().micro_batch_size < whole.micro_batch_size;
    let split = budgets.map(|budget| shared.clone().memory_budget(budget)).find(splits).unwrap();
    let alone = run(builder.clone(), &models(), &sizes, classify)?;
    assert_close(&run(shared, &models(), &sizes, classify)?, &alone, "a wide model");
    assert_close(&run(split, &models(), &sizes, classify)?, &alone, "micro-batches");
    Ok(())
}

fn batch_norm_keeps_to_each_ranks_samples(ranks: &Ranks, builder: &StepBuilder) -> Result<()> {
    // It cannot take one sample, so a batch of 5 goes to two ranks at most.
    let stretches = [0..3, 3..5];
    let inputs = batch(5, 0)?;
    let new = || {
        let norm = BatchNorm::new(WIDTH);
        (norm.running_mean.clone(), Model::new(Sequential::new().push(norm).push(Linear::new(WIDTH, 3))))
    };
    let (_, alone) = new();
    let mut loss = Tensor::zeros(&[], Device::cpu())?;
    for own in stretches {
        let [x, labels] = inputs.each_ref().map(|input| input.narrow(0, own.start, own.len()).unwrap());
        loss = (loss + (alone.forward(&x)?.cross_entropy(&labels, 0.0)? * (own.len() as f32 / 5.0))?)?;
    }
    Sgd::new(0.5).minimize(&loss, &alone)?;

    let (running_mean, shared) = new();
    let mut optimizer = Sgd::new(0.5);
    let mut step = builder.clone().distributed(ranks).build(&inputs, |batch| {
        optimizer.minimize(&shared.forward(&batch[0])?.cross_entropy(&batch[1], 0.0)?, &shared).map(|()| [])
    })?;
    step.run(&inputs)?;
    assert_close(&weights(&[shared])?, &weights(&[alone])?, "batch norm");
    assert_close(&running_mean.to_vec()?, &(inputs[0].mean(&[0], false)? * 0.1)?.to_vec()?, "the running mean");
    Ok(())
}

fn differences_are_refused(ranks: &Ranks, builder: &StepBuilder) -> Result<()> {
    let own = usize::from(ranks.rank() == 1);
    for ([weights, rate, inputs], cause) in
        [([own, 0, 0], "the weights"), ([0, own, 0], "a learning rate"), ([0, 0, own], "the inputs")]
    {
        let models = [dense(5, 3).seed(weights as u64), dense(1, 1)];
        let mut optimizers = [Sgd::new(0.1 + rate as f64), Sgd::new(0.1)];
        let shared = builder.clone().distributed(ranks);
        let mut step = shared.build(shapes(&[7]), |batch| classify(&models, &mut optimizers, batch))?;
        assert_mentions(&step.run(&batch(7, inputs)?).unwrap_err().to_string(), &[cause, "on rank 1"]);
    }
    Ok(())
}

fn a_trainer_stops_and_diverges_on_all(ranks: &Ranks, device: Device) -> Result<()> {
    let [x, labels] = batch(22, 0)?;
    let data = Dataset::new(Values::from(x.to_vec()?).with_shape([22, WIDTH]), labels.to_indices()?)?;
    let trainer =
        |rate| Trainer::new(dense(5, 3), Sgd::new(rate)).device(device).precision(Precision::F32).batch_size(7);
    let stop_on_one = |_: &_| if ranks.rank() == 1 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let shared = trainer(0.1).distributed(ranks).on_epoch(stop_on_one).fit(&data, 5)?;
    let alone = trainer(0.1).fit(&data, 1)?;
    assert_eq!((shared.steps(), shared.history()[0].train.samples), (4, 22));
    assert_close(&weights(&[shared.model])?, &weights(&[alone.model])?, "a trainer");
    assert_mentions(&alone.report.notes.concat(), &["trains alone"]);
    assert_eq!(trainer(3e38).distributed(ranks).fit(&data, 5).unwrap_err().kind(), ErrorKind::Diverged);
    Ok(())
}

fn as_a_rank(kind: Device) -> Result<()> {
    let ranks = Ranks::join()?;
    let device = ranks.own(kind)?;
    let builder = Step::builder().device(device).precision(Precision::F32);
    steps_are_those_of_one_process(&ranks, &builder)?;
    sequences_keep_their_dropout(&ranks, &builder)?;
    a_budget_splits_each_ranks_part(&ranks, &builder)?;
    batch_norm_keeps_to_each_ranks_samples(&ranks, &builder)?;
    differences_are_refused(&ranks, &builder)?;
    a_trainer_stops_and_diverges_on_all(&ranks, device)?;
    if ranks.rank() != 1 {
        assert_mentions(&ranks.any(false).unwrap_err().to_string(), &["rank 1 has left"]);
    }
    Ok(())
}

/// Runs the test of this name as `count` ranks.
fn start_ranks(launcher: &str, count: usize, test: &str) {
    let program = std::env::current_exe().unwrap().display().to_string();
    // Under different hosts' names, NCCL lets ranks share a card.
    let rank = |rank| {
        let words = format!("NCCL_HOSTID=host{rank} NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1");
        let arguments = [&program, "--ignored", "--nocapture", "--exact", &format!("ranks::library::{test}")];
        words.split(' ').chain(arguments).map(String::from).collect()
    };
    let output = launch(launcher, &(0..count).map(rank).collect::<Vec<_>>()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{launcher}, {count} ranks:\n{text}");
    assert_eq!(text.matches(" 1 passed").count(), count, "{text}");
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mpi_ranks_find_what_one_process_does() {
    if tare_core::ranks::launched() > 1 {
        return as_a_rank(Device::cpu()).unwrap();
    }
    for launcher in LAUNCHERS {
        [2, 3].into_iter().for_each(|count| start_ranks(launcher, count, "mpi_ranks_find_what_one_process_does"));
    }
}

#[test]
#[ignore = "needs a card, NCCL and MPI"]
fn nccl_ranks_find_what_one_process_does() {
    if tare_core::ranks::launched() > 1 {
        return as_a_rank(Device::cuda(0)).unwrap();
    }
    start_ranks("mpirun", 2, "nccl_ranks_find_what_one_process_does");
}

#[test]
fn a_step_whose_samples_meet_is_refused_and_planning_ranks_do_not_run() -> Result<()> {
    let builder = Step::builder().device(Device::cpu()).distributed(&Ranks::for_planning(2)?);
    let similarities = builder.clone().build(shapes(&[8]), |batch| Ok([batch[0].matmul(&batch[0].transpose(0, 1)?)?]));
    assert_mentions(&similarities.unwrap_err().to_string(), &["ranks cannot share", "matmul", "couples"]);
    let squared_size = |batch: &[Tensor]| Ok([(batch[0].sum_all()? / batch[0].shape()[0].pow(2) as f32)?]);
    assert_mentions(&builder.clone().build(shapes(&[8]), squared_size).unwrap_err().to_string(), &["batch size"]);
    let mut step = builder.build(shapes(&[8]), |batch| Ok([batch[0].mean_all()?]))?;
    assert_mentions(&step.run(&batch(8, 0)?).unwrap_err().to_string(), &["only for planning", "Ranks::join"]);
    Ok(())
}
