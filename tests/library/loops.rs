//! Ten planned steps of loops that no trainer could run, against PyTorch in float64. `tests/fixtures/make_loops.py` has
//! the same loops.

use tare::prelude::*;
use tare::{ErrorKind, Frozen, ParamGroup, Result, Scalar, StepBuilder};

use crate::budgets::needed;
use crate::fixture::Fixture;
use crate::support::*;

const STEPS: usize = 10;
const TOLERANCE: f32 = 5e-5;

type Body<'a> = &'a mut dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>>;

/// Runs a loop body at once, or planned by `builder`. `before_step` is given the number of the coming step.
fn follow(
    file: &Fixture,
    models: &[(&str, &Model)],
    inputs: &[&str],
    (device, builder): (Device, Option<StepBuilder>),
    body: Body,
    before_step: &dyn Fn(usize),
) -> Result<()> {
    models.iter().try_for_each(|(name, model)| file.load(&format!("start.{name}."), model))?;
    let batch = |step| {
        inputs
            .iter()
            .map(|name| file.tensor(name, ["ids", "labels"].contains(name), device)?.narrow(0, step, 1)?.squeeze(0))
            .collect::<Result<Vec<_>>>()
    };
    let first = batch(0)?;
    let mut planned = builder.map(|it| it.precision(Precision::F32).build(&first[..], &mut *body)).transpose()?;
    let mut losses = Vec::new();
    for step in 0..STEPS {
        before_step(step);
        let results = match &mut planned {
            Some(planned) => planned.run(&batch(step)?).and_then(|()| planned.results())?,
            None => body(&batch(step)?)?,
        };
        losses.extend(results.iter().map(Tensor::item).collect::<Result<Vec<_>>>()?);
    }
    assert_close("losses", &losses, &file.floats("losses"), TOLERANCE);
    for (prefix, model) in models {
        for (name, value) in model.state_dict() {
            assert_close(&name, &value.to_vec()?, &file.floats(&format!("end.{prefix}.{name}")), TOLERANCE);
        }
    }
    Ok(())
}

/// At once, planned, in the checking mode, and in the least memory.
fn in_every_way(device: Device, run: fn((Device, Option<StepBuilder>)) -> Result<()>) -> Result<()> {
    let least =
        needed(&assert_refused(run((device, Some(Step::builder().memory_budget(Bytes(1))))), ErrorKind::Budget, &[]));
    let builders = [Step::builder(), Step::builder().checking(true), Step::builder().memory_budget(Bytes(least))];
    builders.map(Some).into_iter().chain([None]).try_for_each(|builder| run((device, builder)))
}

/// Two optimizers and two inputs; the critic is used again after its update, and an average follows the generator.
fn an_adversarial_pair_matches_pytorch(device: Device) -> Result<()> {
    in_every_way(device, |way| {
        let device = way.0;
        let generator = || {
            let hidden = Sequential::new().push(Linear::new(3, 16)).push(BatchNorm::new(16)).push(Relu);
            Model::new(hidden.push(Linear::new(16, 25)).push(Tanh))
        };
        let [generator, average] = [generator(), generator()];
        let to_images = Lambda(|x| x.reshape(&[x.shape()[0], 1, 5, 5]));
        let features = Sequential::new().push(to_images).push(Conv2d::new(1, 4, 3)).push(LeakyRelu::new(0.2));
        let critic = Model::new(features.push(Flatten).push(Linear::new(36, 1)));
        let mut generator_optimizer = Adam::new(0.01).betas(0.5, 0.999).eps(1e-4);
        let mut critic_optimizer = Sgd::new(0.05).momentum(0.9);
        let mut body = |inputs: &[Tensor]| {
            let fake = generator.forward(&inputs[1])?;
            let on_real = (-critic.forward(&inputs[0])?)?.softplus()?.mean_all()?;
            let critic_loss = (on_real + critic.forward(&fake.detach())?.softplus()?.mean_all()?)?;
            critic.zero_grad();
            critic_loss.backward()?;
            critic_optimizer.step(&critic)?;
            let generator_loss = (-critic.forward(&fake)?)?.softplus()?.mean_all()?;
            generator_optimizer.minimize(&generator_loss, &generator)?;
            for (mean, weight) in average.parameters().iter().zip(generator.parameters()) {
                mean.assign(&((mean.on(device)? * 0.9)? + (weight.on(device)? * 0.1)?)?)?;
            }
            Ok(vec![critic_loss, generator_loss])
        };
        let models = [("generator", &generator), ("critic", &critic), ("average", &average)];
        let file = Fixture::new(include_bytes!("../fixtures/adversarial.safetensors"));
        follow(&file, &models, &["real", "noise"], way, &mut body, &|_| {})
    })
}

/// Inputs of two types, a frozen teacher, groups, clipping, and a weight of the loss that changes.
fn a_distilled_student_matches_pytorch(device: Device) -> Result<()> {
    in_every_way(device, |way| {
        let device = way.0;
        let teacher = Model::new(
            Sequential::new().push(Linear::new(7, 9)).push(BatchNorm::new(9)).push(Tanh).push(Linear::new(9, 4)),
        );
        let frozen = Frozen::new(&teacher);
        let words = Model::new(Sequential::new().push(Embedding::new(11, 5)).push(Flatten));
        let head = Model::new(
            Sequential::new()
                .push(Linear::new(22, 300))
                .push(LayerNorm::new([300]))
                .push(Gelu)
                .push(Linear::new(300, 4)),
        );
        let parameters = [words.parameters(), head.parameters()].concat();
        let mut optimizer = AdamW::new(0.01)
            .eps(1e-4)
            .weight_decay(0.1)
            .clip_grad_norm(1.0)
            .group(ParamGroup::new(&words).learning_rate(0.05))
            .group(ParamGroup::new(head.parameters_of("1")?).learning_rate(0.002).weight_decay(0.0));
        let share = Scalar::new(0.0);
        let mut body = |inputs: &[Tensor]| {
            let logits = head.forward(&Tensor::cat(&[&inputs[0], &words.forward(&inputs[1])?], 1)?)?;
            let taught = (frozen.forward(&inputs[0])? / 2.0)?.softmax(1)?;
            let soft = (taught * (&logits / 2.0)?.log_softmax(1)?)?.sum(&[1], false)?.mean_all()?;
            let loss = (logits.cross_entropy(&inputs[2], 0.0)? - (soft * share.on(device)?)?)?;
            optimizer.minimize(&loss, &parameters).map(|()| vec![loss])
        };
        let models = [("teacher", &teacher), ("words", &words), ("head", &head)];
        let file = Fixture::new(include_bytes!("../fixtures/distilled.safetensors"));
        follow(&file, &models, &["features", "ids", "labels"], way, &mut body, &|step| {
            share.set(1.0 - step as f32 / 16.0)
        })
    })
}

on_each_device!(an_adversarial_pair_matches_pytorch, a_distilled_student_matches_pytorch);
