//! What cannot be recorded faithfully is an error; and modes and parameters hold up among threads.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rayon::prelude::*;
use tare::prelude::*;
use tare::{ErrorKind, InputShapes, Result, Scalar};

use crate::budgets::least;
use crate::support::*;

static CALLS: AtomicU64 = AtomicU64::new(0);

fn next_call() -> u64 {
    CALLS.fetch_add(1, Ordering::Relaxed)
}

#[test]
fn what_changes_between_calls_is_refused() -> Result<()> {
    let plan = |middle: fn(&Tensor) -> Result<Tensor>| {
        trainer(Sequential::new().push(Linear::new(6, 3)).push(Lambda(middle)), sgd(), Device::cpu()).plan(&images(
            8,
            0,
            &[6],
        )?)
    };
    let place = format!("recording.rs:{}", line!() + 1);
    let new_noise = plan(|x| x + Tensor::random(Init::Normal(1.0), next_call(), &[3], x.device())?);
    assert_refused(new_noise, ErrorKind::Invalid, &[&place, "Tensor::randn"]);
    assert_refused(plan(|x| x * next_call() as f32), ErrorKind::Invalid, &["arithmetic, in 1", "Scalar"]);
    let new_parameter = plan(|x| x * Param::new(&[3], Init::Uniform(1.0)).on(x.device())?);
    assert_refused(new_parameter, ErrorKind::Invalid, &["a parameter", "outside the step"]);
    assert_eq!(row(&plan(|x| x + Tensor::random(Init::Normal(1.0), 1, &[3], x.device())?)?, "constants"), 12);
    Ok(())
}

#[test]
fn a_call_that_would_act_once_or_not_at_all_is_refused() -> Result<()> {
    let device = Device::cpu();
    let weights = [Param::new(&[2], Init::Constant(1.0))];
    let outside = weights[0].on(device)?;
    let loss = || weights[0].on(device)?.square()?.sum_all();
    let scalar = Scalar::new(1.0);
    type Body<'a> = &'a dyn Fn(&mut Sgd) -> Result<()>;
    let bodies: [(Body, &str); 9] = [
        (&|_| weights[0].set(vec![0.0; 2]), "`assign`"),
        (&|optimizer| loss()?.backward().and_then(|()| optimizer.step(&weights)), "zero_grad"),
        (&|_| loss()?.backward(), "nothing uses the gradients"),
        (&|optimizer| optimizer.minimize(&(loss()? * outside.sum_all()?)?, &weights), "made outside"),
        (&|_| Ok(()), "does nothing"),
        (&|_| loss()?.item().map(drop), "no values"),
        (&|optimizer| loss().map(|_| optimizer.set_learning_rate(0.5)), "set_learning_rate"),
        (&|_| loss().map(|_| scalar.set(0.5)), "Scalar::set"),
        (&|_| loss().map(|_| tare::manual_seed(1)), "manual_seed"),
    ];
    for (body, word) in bodies {
        let mut optimizer = sgd();
        assert_refused(
            Step::new(InputShapes::new(), |_| body(&mut optimizer).map(|()| [])),
            ErrorKind::Invalid,
            &[word],
        );
    }
    Ok(())
}

/// Trains weights that start at 0, and whose gradients are all 1, for three epochs of one step.
fn descend<'a>(model: &Model, optimizer: impl Into<tare::Optimizer>, device: Device) -> Result<Trainer<'a>> {
    model.parameters().iter().try_for_each(|parameter| parameter.set(vec![0.0]))?;
    Ok(trainer(model, optimizer, device).loss(Loss::custom(|output, _| output.mean_all())))
}

fn a_change_between_epochs_takes_effect(device: Device) -> Result<()> {
    let data = Dataset::new(Values::from(1f32).with_shape([1, 1]), vec![0f32])?;
    for (part, expected) in [("weight", [-1.0, -3.0]), ("", [-1.0; 2])] {
        let model = Model::new(Linear::new(1, 1));
        let freeze = |_: &_| model.freeze(part).map(ControlFlow::Continue).unwrap();
        let trained = descend(&model, Sgd::new(1.0), device)?.on_epoch(freeze).fit(&data, 3)?;
        assert_eq!(weights(&trained)?, expected);
        assert!(has_note(&trained.report, "a new plan"));
        assert_kept_its_plan(&trained.report);
    }

    // Adam's first step on a weight is as long as the rate, whenever it comes, and also after a resume.
    let late = |steps| {
        let model = Model::new(Linear::new(1, 1));
        model.freeze("weight")?;
        let thaw = |_: &_| model.unfreeze("").map(ControlFlow::Continue).unwrap();
        descend(&model, Adam::new(1.0), device)?.on_epoch(thaw).max_steps(steps).fit(&data, 3)
    };
    assert_close("weights", &weights(&late(3)?.model)?, &[-2.0, -3.0], 1e-5);
    let resumed =
        descend(&Model::new(Linear::new(1, 1)), Adam::new(1.0), device)?.resume(late(2)?.state).fit(&data, 3)?;
    assert_eq!(bits(&resumed)?, bits(&late(3)?.model)?);

    let model = Model::new(Linear::new(1, 1));
    let overwrite = |_: &_| model.parameters()[0].set(vec![5.0]).unwrap();
    let lost = descend(&model, sgd(), device)?.on_progress(overwrite).fit(&data, 1);
    assert_refused(lost, ErrorKind::Invalid, &["weight was set", "on_epoch"]);
    Ok(())
}

struct Coder {
    dropout: Dropout,
    norm: BatchNorm,
    inner: Sequential,
}

impl Coder {
    fn new() -> Self {
        Self {
            dropout: Dropout::new(0.5),
            norm: BatchNorm::new(64).eps(0.0),
            inner: Sequential::new().push(Dropout::new(0.5)),
        }
    }

    fn encode(&self, x: &Tensor) -> Result<Tensor> {
        self.inner.forward(&self.dropout.forward(x)?)? * if self.in_training_mode() { 2.0 } else { 1.0 }
    }
}

impl Module for Coder {
    parts!(dropout, norm, inner);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.encode(x)
    }
}

#[test]
fn a_part_has_its_models_mode_however_it_is_reached() -> Result<()> {
    let x = Tensor::ones(&[2, 64], Device::cpu())?;
    let is_unchanged = |y: Result<Tensor>| Result::<_>::Ok(y?.to_vec()? == x.to_vec()?);
    let shared = Arc::new(Coder::new());
    let norm = shared.norm.clone();
    let owner = Model::new(Coder::new());
    let sharer = Model::new(shared.clone());
    let outer = Model::new(Sequential::new().push(&owner).push(&sharer));
    for training in [false, true, false] {
        if training {
            outer.train()
        } else {
            outer.eval()
        }
        let ways = [shared.encode(&x), owner.module::<Coder>()?.encode(&x), owner.forward(&x), outer.forward(&x)];
        for (way, y) in ways.into_iter().enumerate() {
            assert_eq!(is_unchanged(y)?, !training, "way {way}");
        }
        assert_eq!(owner.is_training(), training);
    }
    assert!(is_unchanged(norm.forward(&x))?, "a clone of a layer uses the running statistics");
    assert_refused(owner.module::<Linear>(), ErrorKind::Invalid, &["Coder", "Linear"]);

    let mut step = Step::new(&[&x], |inputs| Ok([shared.encode(&inputs[0])?]))?;
    step.run(std::slice::from_ref(&x))?;
    assert!(is_unchanged(Ok(step.results()?.remove(0)))?);
    sharer.train();
    assert_refused(step.run(std::slice::from_ref(&x)), ErrorKind::Invalid, &["mode", "has changed"]);
    Ok(())
}

fn foreign_pool() -> rayon::ThreadPool {
    rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap()
}

fn one_jobs_modes_do_not_reach_another(device: Device) -> Result<()> {
    let matrix = Tensor::ones(&[256, 256], device)?;
    let job = |index: usize| {
        if index.is_multiple_of(2) {
            return no_grad(|| matrix.matmul(&matrix)).map(|_| true);
        }
        let x = Tensor::ones(&[4], device)?.requires_grad()?;
        x.square()?.sum_all()?.backward()?;
        Ok(x.grad().unwrap().to_vec()? == [2.0; 4])
    };
    assert_eq!(foreign_pool().install(|| (0..400).into_par_iter().map(job).collect::<Result<Vec<_>>>())?, [true; 400]);
    Ok(())
}

fn jobs_of_a_thread_pool_can_share_a_predictor(device: Device) -> Result<()> {
    // Batches of over 1 MiB, which are worth copying on several threads.
    let model = Model::new(Linear::new(1 << 17, 1));
    model.parameters().iter().try_for_each(|it| it.set(vec![1.0 / 1024.0; it.shape().iter().product()]))?;
    let predictor = Predictor::new(model).device(device).precision(Precision::F32);
    let job = |index: usize| {
        let answers = predictor.predict(Values::from(vec![index as f32; 3 << 17]).with_shape([3, 1 << 17]))?;
        Ok(answers.to_vec()?[2].round() as usize)
    };
    let answers = foreign_pool().install(|| (0..200).into_par_iter().map(job).collect::<Result<Vec<_>>>())?;
    assert_eq!(answers, (0..200).map(|index| 128 * index).collect::<Vec<_>>());
    Ok(())
}

fn a_held_tensor_never_changes_and_no_update_is_lost(device: Device) -> Result<()> {
    let weights = [Param::new(&[1 << 14], Init::Constant(0.0))];
    let is_done = AtomicBool::new(false);
    weights[0].on(device)?.sum_all()?.backward()?;
    let mut planned_optimizer = Sgd::new(1.0);
    let step = Step::builder().device(device).build(InputShapes::new(), |_| {
        planned_optimizer.minimize(&weights[0].on(device)?.sum_all()?, &weights).map(|()| [])
    })?;
    let step = Mutex::new(step);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                let held = no_grad(|| weights[0].on(device))?;
                let first = held.to_vec()?;
                assert!(first.iter().all(|&value| value == first[0]) && held.to_vec()? == first);
            }
            Ok(())
        });
        let at_once = || (0..100).try_for_each(|_| Sgd::new(1.0).step(&weights));
        let planned = scope.spawn(|| (0..100).try_for_each(|_| step.lock().unwrap().run(&[])));
        let outcomes = [scope.spawn(at_once), scope.spawn(at_once), planned].map(|writer| writer.join());
        is_done.store(true, Ordering::Relaxed);
        outcomes.into_iter().chain([reader.join()]).try_for_each(|outcome| outcome.unwrap())
    })?;
    assert_eq!(weights[0].to_vec()?, vec![-300.0; 1 << 14]);
    Ok(())
}

struct Scaled(Tensor);

impl Module for Scaled {
    parts!();

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x * self.0.to_device(x.device())?
    }
}

fn a_constant_may_come_from_another_device(device: Device) -> Result<()> {
    let scale = Tensor::new(&[9.0, 2.0, 9.0, 3.0], &[2, 2], Device::cpu())?.narrow(1, 1, 1)?.squeeze(1)?;
    let model = Model::new(Scaled(scale));
    let inputs = Values::from(vec![1f32, 10.0]).with_shape([1, 2]);
    let for_a_gpu = Predictor::new(&model).device(Device::cuda(0)).plan(&Dataset::new(inputs.clone(), vec![0u32])?)?;
    assert_eq!(row(&for_a_gpu, "constants"), 8);
    assert_eq!(Predictor::new(&model).device(device).predict(inputs)?.to_vec()?, [2.0, 30.0]);
    Ok(())
}

fn a_tensor_that_is_made_to_fit_the_batch_does_not_couple_it(device: Device) -> Result<()> {
    let data = images(12, 0, &[6])?;
    let middles: [fn(&Tensor) -> Result<Tensor>; 3] = [
        |x| x + Tensor::zeros(x.shape(), x.device())?,
        |x| {
            x + Tensor::new(&vec![0.5; x.shape()[0] * 4], &[x.shape()[0], 4], x.device())?
                .matmul(&Tensor::ones(&[4, 900], x.device())?)?
        },
        |x| x + Tensor::randn(x.shape(), x.device())?,
    ];
    for middle in middles {
        let layers =
            || Sequential::new().push(Linear::new(6, 900)).push(Lambda(middle)).push(Tanh).push(Linear::new(900, 3));
        let build = || trainer(layers(), sgd(), device).batch_size(12);
        let split = build().memory_budget(Bytes(least(build(), &data))).fit(&data, 2)?;
        assert!(split.report.micro_batch_size < 12, "{}", split.report);
        assert_close("weights", &weights(&split)?, &weights(&build().fit(&data, 2)?.model)?, 1e-5);
    }
    Ok(())
}

fn targets_for_each_pixel_move_with_their_image(device: Device) -> Result<()> {
    let pixels: Vec<_> = noise(1, &[8 * 2 * 5 * 7])?.iter().map(|value| f32::from(*value > 0.0)).collect();
    let images = Values::from(pixels.clone()).with_shape([8, 2, 5, 7]);
    let masks = pixels.chunks(70).flat_map(|image| image[..35].iter().map(|&value| value as u32)).collect::<Vec<_>>();
    let fit = |targets: Values, loss| {
        let identity = Conv2d::new(2, 2, 1).bias(false);
        identity.weight.set(vec![1.0, 0.0, 0.0, 1.0])?;
        let trainer = trainer(identity, Sgd::new(0.0), device).loss(loss).random_flip(true).random_crop(2);
        Ok(trainer.fit(&Dataset::new(images.clone(), targets)?, 1)?.history()[0].train.loss)
    };
    assert_eq!(fit(images.clone(), Loss::mse())?, 0.0);
    let against_the_first_channel =
        Loss::custom(|y, mask| (y.narrow(1, 0, 1)?.squeeze(1)? - mask.to_f32()?)?.square()?.mean_all());
    assert_eq!(fit(Values::from(masks).with_shape([8, 5, 7]), against_the_first_channel)?, 0.0);
    assert_refused(
        fit(images.clone().with_shape([8, 70]), Loss::mse()),
        ErrorKind::Invalid,
        &["[70]", "look like pictures"],
    );
    Ok(())
}

fn a_mask_selects_rather_than_multiplies(device: Device) -> Result<()> {
    type Expression = fn(&Tensor) -> Result<Tensor>;
    let cases: [(Expression, [f32; 2]); 4] = [
        (|x| x.maximum(&Tensor::zeros(&[], x.device())?)?.sqrt(), [0.0, 0.25]),
        (|x| (-(-x)?.minimum(&Tensor::zeros(&[], x.device())?)?)?.sqrt(), [0.0, 0.25]),
        (|x| x.clamp(0.0, 9.0)?.sqrt(), [0.0, 0.25]),
        (|x| (x.max(&[0], false)? - 4.0)?.sqrt(), [0.0, f32::INFINITY]),
    ];
    let x = Tensor::new(&[-1.0, 4.0], &[2], device)?;
    for (expression, expected) in cases {
        let gradient = |inputs: &[Tensor]| {
            let x = inputs[0].requires_grad()?;
            expression(&x)?.sum_all()?.backward().map(|()| x.grad())
        };
        let mut step = Step::new(&[&x], gradient)?;
        step.run(std::slice::from_ref(&x))?;
        assert_eq!(step.results()?[0].to_vec()?, expected);
        assert_eq!(gradient(std::slice::from_ref(&x))?.unwrap().to_vec()?, expected);
    }
    Ok(())
}

on_each_device!(
    a_change_between_epochs_takes_effect,
    one_jobs_modes_do_not_reach_another,
    jobs_of_a_thread_pool_can_share_a_predictor,
    a_held_tensor_never_changes_and_no_update_is_lost,
    a_constant_may_come_from_another_device,
    a_tensor_that_is_made_to_fit_the_batch_does_not_couple_it,
    targets_for_each_pixel_move_with_their_image,
    a_mask_selects_rather_than_multiplies,
);
