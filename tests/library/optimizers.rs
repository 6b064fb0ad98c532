//! Optimizers, averages and schedules against PyTorch in float64. `tests/fixtures/make_training.py` has the same runs.

use std::ops::ControlFlow;

use tare::prelude::*;
use tare::{
    CustomOptimizer, ErrorKind, InputShapes, Optimizer, Result, RmsProp, StepBuilder, Trained, TrainingState, Update,
};

use crate::losses::fixture;
use crate::rewrites::kernels;
use crate::support::*;

const TOLERANCE: f32 = 5e-6;
const SAMPLES: usize = 14;
const BATCH: usize = 4;
const EPOCHS: usize = 3;
const DECAY: f64 = 0.8;

fn adagrad(update: &Update) -> Result<Vec<Tensor>> {
    let squares = (&update.state[0] + update.gradient.square()?)?;
    let direction = (update.gradient / (squares.sqrt()? + 1e-10)?)?;
    Ok(vec![(update.weight - (update.learning_rate * direction)?)?, squares])
}

fn adam(update: &Update) -> Result<Vec<Tensor>> {
    let mean = ((&update.state[0] * 0.9)? + (update.gradient * 0.1)?)?;
    let square = ((&update.state[1] * 0.999)? + (update.gradient.square()? * 0.001)?)?;
    let [first, second] = [0.9f64, 0.999].map(|beta| update.by_step(move |step| 1.0 - beta.powf(step as f64)));
    let direction = ((&mean / first?)? / ((&square / second?)?.sqrt()? + 1e-8)?)?;
    Ok(vec![(update.weight - (update.learning_rate * direction)?)?, mean, square])
}

/// Momentum from the last two weights: its states are old values that are overwritten in the same step.
fn heavy_ball(update: &Update) -> Result<Vec<Tensor>> {
    let keep = update.by_step(|step| if step == 1 { 0.0 } else { 0.5 })?;
    let coasted = (update.weight + (keep * (update.weight - &update.state[0])?)?)?;
    Ok(vec![(coasted - (update.learning_rate * update.gradient)?)?, update.weight.clone(), update.state[0].clone()])
}

/// Each optimizer under its name in the fixture.
fn optimizers(averaged: bool) -> Vec<(&'static str, Optimizer)> {
    macro_rules! named {
        ($($name:literal: $it:expr,)+) => {
            vec![$(($name, if averaged { $it.average_weights(DECAY) } else { $it }.into())),+]
        };
    }
    let centered = || RmsProp::new(0.01).alpha(0.9).eps(1e-3).centered(true);
    let descend = |update: &Update| Ok(vec![(update.weight - (update.learning_rate * update.gradient)?)?]);
    named![
        "sgd": Sgd::new(0.1),
        "sgd": CustomOptimizer::new(0.1, 0, descend),
        "nesterov": Sgd::new(0.05).momentum(0.9).nesterov(true).weight_decay(0.1),
        "rmsprop": RmsProp::new(0.01),
        "rmsprop_momentum": RmsProp::new(0.003).momentum(0.8).weight_decay(0.1),
        "rmsprop_centered": centered(),
        "rmsprop_all": centered().momentum(0.5).weight_decay(0.1),
        "adagrad": CustomOptimizer::new(0.05, 1, adagrad).weight_decay(0.1),
        "adam": Adam::new(0.02),
        "adam": CustomOptimizer::new(0.02, 2, adam),
        "momentum": CustomOptimizer::new(0.05, 2, heavy_ball),
    ]
}

fn model() -> Result<Model> {
    let model = Model::new(Sequential::new().push(Linear::new(5, 7)).push(Tanh).push(Linear::new(7, 3)));
    fixture().load("start.", &model).map(|()| model)
}

fn data() -> Result<Dataset> {
    let samples = || Dataset::new(fixture().values("inputs", false), fixture().values("targets", false));
    samples()?.with_test(samples()?)
}

fn in_order<'a>(model: &Model, optimizer: impl Into<Optimizer>, device: Device) -> Trainer<'a> {
    trainer(model, optimizer, device).batch_size(BATCH).shuffle(false)
}

#[track_caller]
fn assert_matches(model: &Model, name: &str) -> Result<()> {
    assert_close(name, &weights(model)?, &fixture().floats(name), TOLERANCE);
    Ok(())
}

/// The fixture's steps, at once or planned by `builder`.
fn own_loop(model: &Model, optimizer: &mut Optimizer, builder: Option<StepBuilder>, device: Device) -> Result<()> {
    let mut body = |batch: &[Tensor]| {
        optimizer.minimize(&Loss::mse().compute(&model.forward(&batch[0])?, &batch[1])?, model).map(|()| [])
    };
    let shapes = InputShapes::new().floats([BATCH, 5]).floats([BATCH, 3]).or_batch_size(SAMPLES % BATCH);
    let plan = |builder: StepBuilder| builder.device(device).precision(Precision::F32).build(shapes, &mut body);
    let mut planned = builder.map(plan).transpose()?;
    for start in (0..EPOCHS).flat_map(|_| (0..SAMPLES).step_by(BATCH)) {
        let part = |name| fixture().tensor(name, false, device)?.narrow(0, start, BATCH.min(SAMPLES - start));
        let batch = [part("inputs")?, part("targets")?];
        planned.as_mut().map_or_else(|| body(&batch).map(drop), |step| step.run(&batch))?;
    }
    Ok(())
}

fn each_optimizer_and_its_average_match_pytorch_in_a_loop(device: Device) -> Result<()> {
    for (averaged, checking) in [(false, None), (true, None), (false, Some(false)), (true, Some(true))] {
        for (name, mut optimizer) in optimizers(averaged) {
            let [model, average] = [model()?, model()?];
            own_loop(&model, &mut optimizer, checking.map(|checking| Step::builder().checking(checking)), device)?;
            assert_matches(&model, name)?;
            if averaged {
                optimizer.copy_average(&model, &average)?;
                assert_matches(&average, &format!("{name}.average"))?;
            }
        }
    }
    Ok(())
}

fn a_step_resumes_with_its_rules_counts_and_its_average(device: Device) -> Result<()> {
    let batch = [fixture().tensor("inputs", false, device)?, fixture().tensor("targets", false, device)?];
    for place in 0..optimizers(true).len() {
        let run = |from: Option<&TrainingState>, steps| {
            let (model, (_, mut optimizer)) = (model()?, optimizers(true).swap_remove(place));
            let mut step = Step::new(&batch, |batch| {
                optimizer.minimize(&Loss::l1().compute(&model.forward(&batch[0])?, &batch[1])?, &model).map(|()| [])
            })?;
            from.map_or(Ok(()), |state| step.resume(state))?;
            (0..steps).try_for_each(|_| step.run(&batch))?;
            let state = through_a_file(&step.state()?)?;
            optimizer.copy_average(&model, &model)?;
            Result::<_>::Ok((state, bits(&model)?))
        };
        assert!(run(Some(&run(None, 2)?.0), 3)? == run(None, 5)?, "optimizer {place}");
    }
    Ok(())
}

#[track_caller]
fn assert_tested_as_it_is_left(trained: &Trained) -> Result<()> {
    let afresh = trained.predictor().evaluate(&data()?)?.loss as f32;
    assert_close("the test loss", &[trained.test.unwrap().loss as f32], &[afresh], 1e-6);
    Ok(())
}

fn a_trainer_evaluates_and_leaves_the_average_and_resumes_bit_for_bit(device: Device) -> Result<()> {
    let data = data()?;
    for place in 0..optimizers(true).len() {
        let build = || Result::<_>::Ok(in_order(&model()?, optimizers(true).swap_remove(place).1, device));
        let name = optimizers(true)[place].0;
        let straight = build()?.fit(&data, EPOCHS)?;
        assert_matches(&straight, &format!("{name}.average"))?;
        assert_tested_as_it_is_left(&straight)?;
        assert_kept_its_plan(&straight.report);
        let steps = [0, 1, 4, 7, 12][place % 5];
        let stopped = build()?.max_steps(steps).fit(&data, EPOCHS)?;
        let resumed = build()?.resume(through_a_file(&stopped.state)?).fit(&data, EPOCHS)?;
        assert!(bits(&resumed)? == bits(&straight)? && resumed.test == straight.test, "{name} after {steps} steps");
    }
    Ok(())
}

fn the_average_is_what_is_kept_as_best_or_frozen(device: Device) -> Result<()> {
    let build = |model: &Model, rate| in_order(model, Sgd::new(rate).average_weights(DECAY), device);
    let best = build(&model()?, 0.1).keep_best(true).fit(&data()?, EPOCHS)?;
    assert_matches(&best, "sgd.average")?;
    assert_tested_as_it_is_left(&best)?;

    let model = model()?;
    let freeze = |_: &_| {
        model.parameters()[0].set_frozen(true);
        ControlFlow::Continue(())
    };
    assert_tested_as_it_is_left(&build(&model, 0.1).on_epoch(freeze).fit(&data()?, EPOCHS)?)
}

fn schedules_match_pytorch(device: Device) -> Result<()> {
    type Pace = fn(Trainer) -> Trainer;
    let paces: [(&str, Pace); 4] = [
        ("warmup", |it| it.warmup(5)),
        ("step_decay", |it| it.step_decay(2, 0.3)),
        ("falling", |it| it.schedule_with(|step, steps| 1.0 - step as f64 / steps as f64)),
        ("chained", |it| it.schedule(Schedule::Cosine).warmup(5).step_decay(2, 0.3)),
    ];
    for (name, pace) in paces {
        let build = || Result::<_>::Ok(pace(in_order(&model()?, Sgd::new(0.1), device)));
        let stopped = build()?.max_steps(3).fit(&data()?, EPOCHS)?;
        assert_matches(&build()?.resume(stopped.state).fit(&data()?, EPOCHS)?.model, name)?;
    }
    Ok(())
}

/// LARS scales each step by a ratio of norms, which no single pass over the elements can give.
fn a_rule_with_reductions_is_the_same_at_once_and_planned(device: Device) -> Result<()> {
    let lars = |update: &Update| {
        let norm = |x: &Tensor| x.square()?.sum_all()?.sqrt();
        let rate = (update.learning_rate * (norm(update.weight)? / norm(update.gradient)?)?)?;
        Ok(vec![(update.weight - (rate * update.gradient)?)?])
    };
    let [at_once, planned] = [model()?, model()?];
    own_loop(&at_once, &mut CustomOptimizer::new(0.02, 0, lars).into(), None, device)?;
    own_loop(&planned, &mut CustomOptimizer::new(0.02, 0, lars).into(), Some(Step::builder()), device)?;
    assert_close("weights", &weights(&planned)?, &weights(&at_once)?, TOLERANCE);
    assert!(weights(&planned)? != weights(&model()?)?);
    Ok(())
}

#[test]
fn rules_of_arithmetic_take_as_few_kernels_as_adam() -> Result<()> {
    for device in [Device::cpu(), Device::cuda(0)] {
        let count =
            |optimizer| Result::<_>::Ok(kernels(&in_order(&model()?, optimizer, device).plan(&data()?)?, "update"));
        let most = count(Adam::new(0.1).into())?;
        // `heavy_ball` also has to copy its old values aside.
        let all = optimizers(false).into_iter().chain(optimizers(true));
        for (name, optimizer) in all.filter(|(name, _)| *name != "momentum") {
            let found = count(optimizer)?;
            assert!((1..=most).contains(&found), "{name} takes {found} kernels, not {most}");
        }
    }
    Ok(())
}

#[test]
fn bad_settings_and_rules_are_errors() -> Result<()> {
    let device = Device::cpu();
    let custom = |states, rule: fn(&Update) -> Result<Vec<Tensor>>| CustomOptimizer::new(0.1, states, rule).into();
    let cases = || -> [(Optimizer, ErrorKind, &[&str]); 9] {
        [
            (Sgd::new(0.1).nesterov(true).into(), ErrorKind::Invalid, &["Nesterov", "momentum"]),
            (RmsProp::new(0.1).alpha(1.0).into(), ErrorKind::Invalid, &["alpha"]),
            (RmsProp::new(0.1).eps(-1.0).into(), ErrorKind::Invalid, &["eps"]),
            (sgd().average_weights(1.0).into(), ErrorKind::Invalid, &["average's decay"]),
            (custom(2, adagrad), ErrorKind::Shape, &["3 tensors"]),
            (custom(0, |it| Ok(vec![it.weight.sum_all()?])), ErrorKind::Shape, &["rule must return"]),
            (custom(0, |it| Ok(vec![(it.weight * it.by_step(|_| 1.0)?)?])), ErrorKind::Invalid, &["count its steps"]),
            (custom(0, |it| Ok(vec![(it.weight * it.gradient.to_vec()?[0])?])), ErrorKind::Invalid, &["rule"]),
            (custom(usize::MAX, adagrad), ErrorKind::Invalid, &["states"]),
        ]
    };
    for planned in [false, true] {
        for (mut optimizer, kind, words) in cases() {
            assert_refused(own_loop(&model()?, &mut optimizer, planned.then(Step::builder), device), kind, words);
        }
    }

    let model = model()?;
    let mut averaging = sgd().average_weights(DECAY).into();
    assert_refused(Optimizer::copy_average(&averaging, &model, &model), ErrorKind::Invalid, &["take a step"]);
    own_loop(&model, &mut averaging, None, device)?;
    assert_refused(averaging.copy_average(&model, &Model::new(Linear::new(5, 7))), ErrorKind::Shape, &["suit"]);

    let build = || in_order(&model, sgd(), device);
    assert_refused(build().step_decay(0, 0.5).fit(&data()?, 1), ErrorKind::Invalid, &["step decay"]);
    assert_refused(build().step_decay(1, -0.5).fit(&data()?, 1), ErrorKind::Invalid, &["-0.5"]);
    let turns_negative = build().schedule_with(|step, _| 1.0 - step as f64);
    assert_refused(turns_negative.fit(&data()?, 1), ErrorKind::Invalid, &["-1 at step 2"]);
    let plain = build().fit(&data()?, 1)?.state;
    assert_refused(
        in_order(&model, averaging, device).resume(plain).fit(&data()?, 2),
        ErrorKind::Invalid,
        &["averaged"],
    );
    Ok(())
}

on_each_device!(
    each_optimizer_and_its_average_match_pytorch_in_a_loop,
    a_trainer_evaluates_and_leaves_the_average_and_resumes_bit_for_bit,
    the_average_is_what_is_kept_as_best_or_frozen,
    a_step_resumes_with_its_rules_counts_and_its_average,
    schedules_match_pytorch,
    a_rule_with_reductions_is_the_same_at_once_and_planned,
);
