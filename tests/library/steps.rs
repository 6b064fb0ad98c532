//! The public planned step, and the models, data and predictors that go with it.

use tare::prelude::*;
use tare::{ErrorKind, Frozen, InputShapes, ParamGroup, Result, Scalar, StepBuilder, TrainingState};

use crate::budgets::needed;
use crate::support::*;

/// A noisy autoencoder that returns its loss, its root, and a value for each sample.
fn denoiser(builder: StepBuilder, data: &Dataset) -> Result<(Model, Step)> {
    let layers = Sequential::new().push(Linear::new(6, 700)).push(Gelu).push(Dropout::new(0.2));
    let model = Model::new(layers.push(Linear::new(700, 6)));
    let mut optimizer = AdamW::new(0.01).eps(1e-3).clip_grad_norm(0.5);
    let step = builder.precision(Precision::F32).build(data.batch_shapes(16), |batch| {
        let noisy = (&batch[0] + Tensor::randn(batch[0].shape(), batch[0].device())?)?;
        let errors = (model.forward(&noisy)? - &batch[0])?.square()?.mean(&[1], false)?;
        let loss = errors.mean_all()?;
        optimizer.minimize(&loss, &model)?;
        Ok([loss.clone(), loss.sqrt()?, errors])
    })?;
    Ok((model, step))
}

/// The results of an epoch's steps, end to end.
fn epoch(step: &mut Step, data: &Dataset) -> Result<Vec<f32>> {
    let mut results = Vec::new();
    for batch in data.batches(16).shuffle(step.steps() as u64) {
        step.run(&batch?)?;
        step.results()?.iter().try_for_each(|result| result.to_vec().map(|values| results.extend(values)))?;
    }
    Ok(results)
}

fn a_step_keeps_its_plan_and_its_budget(device: Device) -> Result<()> {
    let data = images(37, 0, &[6])?;
    let builder = || Step::builder().device(device);
    let (free_model, mut free) = denoiser(builder(), &data)?;
    let planned = free.report();
    assert!(planned.measured.is_none() && planned.layers[0].optimizer_bytes == 2 * planned.layers[0].parameter_bytes);
    assert_refused(free.results(), ErrorKind::Invalid, &["until it has run"]);
    let expected = epoch(&mut free, &data)?;
    assert_eq!((expected.len(), free.report().peak_bytes), (37 + 3 * 2, planned.peak_bytes));
    assert_kept_its_plan(&free.report());

    let least = needed(&assert_refused(denoiser(builder().memory_budget(Bytes(1)), &data), ErrorKind::Budget, &[]));
    for budget in [least, least + 40_000] {
        let (model, mut split) = denoiser(builder().memory_budget(Bytes(budget)), &data)?;
        assert_close("results", &epoch(&mut split, &data)?, &expected, 2e-5);
        assert_close("weights", &weights(&model)?, &weights(&free_model)?, 2e-5);
        assert!(split.report().peak_bytes <= budget && split.report().micro_batch_size < 16, "{}", split.report());
        assert_kept_its_plan(&split.report());
    }
    Ok(())
}

fn a_step_resumes_bit_for_bit(device: Device) -> Result<()> {
    let data = images(37, 0, &[6])?;
    let build = |seed| denoiser(Step::builder().device(device).seed(seed), &data);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let (straight_model, mut straight) = build(1)?;
    let first = epoch(&mut straight, &data)?;
    straight.state()?.save(&path)?;
    let second = epoch(&mut straight, &data)?;

    let state = TrainingState::load(&path)?;
    let (model, mut resumed) = build(1)?;
    resumed.resume(&state)?;
    assert!(epoch(&mut resumed, &data)? == second && resumed.steps() == 6);
    drop(resumed);
    assert_eq!(bits(&model)?, bits(&straight_model)?);
    assert!(epoch(&mut build(1)?.1, &data)? == first && epoch(&mut build(2)?.1, &data)? != first);

    assert_refused(build(2)?.1.resume(&state), ErrorKind::Invalid, &["seed was 1"]);
    let mut other = Step::new(InputShapes::new(), |_| Ok([Tensor::rand(&[2], device)?]))?;
    assert_refused(other.resume(&state), ErrorKind::Invalid, &["another step", "0.weight"]);
    Ok(())
}

fn each_run_draws_anew_and_reads_its_numbers_anew(device: Device) -> Result<()> {
    let parameters = [(); 2].map(|()| Param::new(&[1], Init::Constant(0.0)));
    let slope = Scalar::new(1.0);
    let mut optimizer = Sgd::new(1.0).group(ParamGroup::new(&parameters[1..]).learning_rate(10.0));
    let mut step = Step::builder().device(device).build(InputShapes::new(), |_| {
        let sum = (parameters[0].on(device)? + parameters[1].on(device)?)?;
        optimizer.minimize(&(sum * slope.on(device)?)?, &parameters)?;
        Ok([Tensor::rand(&[3], device)?, Tensor::rand(&[3], device)?])
    })?;
    let mut draws = Vec::new();
    let mut run = |expected: [f32; 2]| {
        step.run(&[])?;
        draws.extend(step.results()?.iter().flat_map(|draw| draw.to_vec().unwrap()).map(f32::to_bits));
        assert_eq!([parameters[0].to_vec()?[0], parameters[1].to_vec()?[0]], expected);
        Result::<_>::Ok(())
    };
    run([-1.0, -10.0])?;
    slope.set(2.0);
    run([-3.0, -30.0])?;
    optimizer.set_learning_rate(0.5);
    run([-4.0, -40.0])?;
    optimizer.set_group_learning_rate(0, 1.0)?;
    parameters[0].set(vec![100.0])?;
    run([99.0, -42.0])?;
    optimizer.set_learning_rate(f64::NAN);
    assert_refused(run([0.0; 2]), ErrorKind::Invalid, &["learning rate"]);
    optimizer.set_learning_rate(1.0);
    parameters[0].set_frozen(true);
    assert_refused(run([0.0; 2]), ErrorKind::Invalid, &["frozen", "has changed"]);
    assert_eq!(draws.iter().collect::<std::collections::HashSet<_>>().len(), 24);
    Ok(())
}

fn assignments_happen_all_at_once(device: Device) -> Result<()> {
    let [a, b, c] = [1.0, 2.0, 0.0].map(|value| Param::buffer(&[2, 2], Init::Constant(value)));
    c.set(vec![1.0, 2.0, 3.0, 4.0])?;
    let mut step = Step::builder().device(device).build(InputShapes::new(), |_| {
        let old = a.on(device)?;
        a.assign(&(b.on(device)? * 10.0)?)?;
        b.assign(&old)?;
        c.assign(&(c.on(device)?.transpose(0, 1)? + c.on(device)?)?)?;
        Ok([(old + 0.5)?, a.on(device)?])
    })?;
    (0..2).try_for_each(|_| step.run(&[]))?;
    let results = step.results()?;
    assert_eq!(
        [results[0].to_vec()?[0], results[1].to_vec()?[0], a.to_vec()?[0], b.to_vec()?[0]],
        [20.5, 10.0, 10.0, 20.0]
    );
    assert_eq!(c.to_vec()?, [4.0, 10.0, 10.0, 16.0]);
    Ok(())
}

fn inputs_that_do_not_suit_are_refused_and_change_nothing(device: Device) -> Result<()> {
    let model = Model::new(Embedding::new(5, 3));
    let mut optimizer = sgd();
    let shapes = InputShapes::new().indices([2]).indices([2]);
    let mut step = Step::builder().device(device).build(shapes, |inputs| {
        optimizer.minimize(&model.forward(&inputs[0])?.cross_entropy(&inputs[1], 0.0)?, &model).map(|()| [])
    })?;
    let before = bits(&model)?;
    let ids = |ids: &[u32]| Tensor::from_indices(ids, &[ids.len()], device);
    assert_refused(step.run(&[ids(&[0])?, ids(&[0])?]), ErrorKind::Shape, &["(2 u32, 2 u32)", "(1 u32, 1 u32)"]);
    assert_refused(step.run(&[ids(&[0, 1])?, Tensor::ones(&[2], device)?]), ErrorKind::Shape, &["2 f32"]);
    assert_refused(step.run(&[ids(&[0, 5])?, ids(&[0, 1])?]), ErrorKind::Data, &["input 0", "5 rows"]);
    assert_refused(step.run(&[ids(&[0, 4])?, ids(&[3, 1])?]), ErrorKind::Data, &["input 1", "3 classes"]);
    assert!(bits(&model)? == before && step.steps() == 0);
    step.run(&[ids(&[0, 4])?, ids(&[2, 1])?])?;
    assert_ne!(bits(&model)?, before);
    Ok(())
}

fn an_index_into_the_batch_is_held_to_that_batch(device: Device) -> Result<()> {
    let shapes = InputShapes::new().floats([4]).indices([4]).or_batch_size(2);
    let mut step =
        Step::builder().device(device).build(shapes, |inputs| Ok([inputs[0].index_select(0, &inputs[1])?]))?;
    let mut shuffled = |order: &[u32]| {
        let shape = [order.len()];
        let values = Tensor::new(&[10.0, 11.0, 12.0, 13.0][..order.len()], &shape, device)?;
        step.run(&[values, Tensor::from_indices(order, &shape, device)?])?;
        step.results()?[0].to_vec()
    };
    assert_eq!(shuffled(&[3, 2, 0, 1])?, [13.0, 12.0, 10.0, 11.0]);
    assert_eq!(shuffled(&[1, 0])?, [11.0, 10.0]);
    assert_refused(shuffled(&[2, 0]), ErrorKind::Data, &["input 1", "2 places"]);
    assert_refused(shuffled(&[0, 1, 2, 4]), ErrorKind::Data, &["input 1", "4 places"]);
    Ok(())
}

#[test]
fn the_models_of_a_step_have_rows_of_their_own() -> Result<()> {
    let [first, second, third] = [(); 3].map(|()| Model::new(Sequential::new().push(Linear::new(2, 2))));
    let third = third.labelled("critic");
    let body = |inputs: &[Tensor]| Ok([third.forward(&second.forward(&first.forward(&inputs[0])?)?)?]);
    let report = Step::new(InputShapes::new().floats([4, 2]), body)?.report();
    assert_eq!(report.layers.iter().map(|layer| &layer.name).collect::<Vec<_>>(), ["0", "model2.0", "critic.0"]);
    Ok(())
}

struct Student {
    body: Model,
    teacher: Frozen,
}

impl Module for Student {
    parts!(body, teacher);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.teacher.forward(&self.body.forward(x)?)
    }
}

fn a_model_is_trained_as_a_part_and_left_alone_as_a_teacher(device: Device) -> Result<()> {
    let body = Model::new(Sequential::new().push(Linear::new(6, 3)).push(BatchNorm::new(3)));
    let teacher = Model::new(Sequential::new().push(BatchNorm::new(3)).push(Linear::new(3, 3)));
    let model = Model::new(Student { body: body.clone(), teacher: Frozen::new(&teacher) });
    let before = [bits(&body)?, bits(&teacher)?];
    body.eval();
    let in_the_loss = Frozen::new(&teacher);
    let loss = Loss::custom(move |output, labels| in_the_loss.forward(output)?.cross_entropy(labels, 0.0));
    let data = images(8, 0, &[6])?;
    trainer(&model, sgd(), device).loss(loss).fit(&data, 2)?;
    assert!(bits(&body)? != before[0] && bits(&teacher)? == before[1] && teacher.parameters()[0].is_trainable());
    assert_eq!(body.named_buffers()[2].1.to_vec()?, [2.0], "the trainer's mode reaches the part");
    assert!(model.state_dict().iter().all(|(name, _)| name.starts_with("body.")));

    let unfrozen = Loss::custom(move |output, labels| teacher.forward(output)?.cross_entropy(labels, 0.0));
    assert_refused(trainer(&model, sgd(), device).loss(unfrozen).plan(&data), ErrorKind::Invalid, &["Frozen"]);
    let stranger = sgd().group(ParamGroup::new([Param::new(&[1], Init::Constant(0.0))]));
    assert_refused(trainer(&model, stranger, device).plan(&data), ErrorKind::Invalid, &["not in the model"]);
    let twice = sgd().group(ParamGroup::new(&body)).group(ParamGroup::new(model.parameters_of("body.1")?));
    assert_refused(trainer(&model, twice, device).plan(&data), ErrorKind::Invalid, &["group 0 and in group 1"]);
    Ok(())
}

fn a_predictor_serves_any_number_of_samples(device: Device) -> Result<()> {
    use std::sync::atomic::{AtomicUsize, Ordering};
    struct Counting(std::sync::Arc<AtomicUsize>, fn(&Tensor) -> Result<Tensor>);
    impl Module for Counting {
        parts!();
        fn forward(&self, x: &Tensor) -> Result<Tensor> {
            self.0.fetch_add(1, Ordering::Relaxed);
            self.1(x)
        }
    }
    type Expression = fn(&Tensor) -> Result<Tensor>;
    let cases: [(Expression, bool); 2] = [(Tensor::tanh, true), (|x| x - x.mean(&[0], true)?, false)];
    for (expression, plans_once) in cases {
        let calls = std::sync::Arc::new(AtomicUsize::new(0));
        let predictor = Predictor::new(Counting(calls.clone(), expression)).device(device).batch_size(12);
        let mut recordings = Vec::new();
        for len in [3, 1, 7, 2, 12, 5, if plans_once { 29 } else { 6 }] {
            let values = noise(len as u64, &[len, 4])?;
            let expected = expression(&Tensor::new(&values, &[len, 4], Device::cpu())?)?.to_vec()?;
            assert_close(
                "outputs",
                &predictor.predict(Values::from(values).with_shape([len, 4]))?.to_vec()?,
                &expected,
                1e-6,
            );
            recordings.push(calls.load(Ordering::Relaxed));
        }
        assert_eq!(recordings[1] == recordings[6], plans_once);
    }
    Ok(())
}

on_each_device!(
    a_step_keeps_its_plan_and_its_budget,
    a_step_resumes_bit_for_bit,
    each_run_draws_anew_and_reads_its_numbers_anew,
    assignments_happen_all_at_once,
    inputs_that_do_not_suit_are_refused_and_change_nothing,
    an_index_into_the_batch_is_held_to_that_batch,
    a_model_is_trained_as_a_part_and_left_alone_as_a_teacher,
    a_predictor_serves_any_number_of_samples,
);
