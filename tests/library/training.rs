//! The trainer: what it learns, what it tells, and how it stops and goes on.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tare::prelude::*;
use tare::{ErrorKind, Result, Source, Trained};

use crate::support::*;

fn lenet_learns_the_digits(device: Device) -> Result<()> {
    let (data, model) = (Mnist::sample()?, Architecture::built_in("lenet")?.build()?);
    let trained = Trainer::new(model, Adam::new(2e-3)).device(device).fit(&data, 1)?;
    assert!(trained.test.unwrap().accuracy > Some(0.9), "{:?}", trained.history());
    assert_eq!((trained.test_outputs.as_ref().unwrap().shape(), trained.classes().len()), (&[2000, 10][..], 10));
    assert_kept_its_plan(&trained.report);
    Ok(())
}

/// Uses everything that is random or that carries state from step to step.
fn stateful<'a>(device: Device) -> Trainer<'a> {
    let model = small_cnn(|| Sequential::new().push(BatchNorm::new(8)).push(Dropout::new(0.2)));
    let trainer = Trainer::new(model, Adam::new(0.01)).device(device).batch_size(8).schedule(Schedule::OneCycle);
    trainer.random_flip(true).random_crop(1)
}

fn outcome(trained: &Trained) -> Result<impl PartialEq + use<>> {
    let epochs = trained.history().iter().map(|epoch| (epoch.steps, epoch.train, epoch.test, epoch.learning_rate));
    Ok((bits(trained)?, epochs.collect::<Vec<_>>(), trained.test))
}

fn one_seed_gives_identical_bits(device: Device) -> Result<()> {
    let data = images(22, 8, &SMALL)?;
    let [first, again, other] = [1, 1, 2].map(|seed| outcome(&stateful(device).seed(seed).fit(&data, 2)?));
    let first = first?;
    assert!(first == again? && first != other?);
    Ok(())
}

fn resuming_is_bit_for_bit(device: Device) -> Result<()> {
    let data = images(22, 8, &SMALL)?;
    let straight = stateful(device).fit(&data, 3)?;
    assert_eq!(straight.steps(), 9);
    for steps in [0, 3, 4, 9] {
        let stopped = stateful(device).max_steps(steps).fit(&data, 3)?;
        assert!(stopped.steps() == steps && stopped.test.is_some() && !stopped.interrupted);
        let resumed = stateful(device).resume(stopped.state).fit(&data, 3)?;
        assert!(outcome(&resumed)? == outcome(&straight)?, "after {steps} steps");
    }

    let (stop, mut saved) = (Arc::new(AtomicBool::new(false)), Vec::new());
    let trainer = stateful(device).stop_flag(stop.clone()).on_start(|_| stop.store(true, Ordering::Relaxed));
    let keep = |state: &tare::TrainingState| {
        saved.push(state.clone());
        Ok(())
    };
    let stopped = trainer.on_checkpoint(keep).fit(&data, 3)?;
    assert!(stopped.interrupted && stopped.steps() == 1 && stopped.test.is_none() && saved == [stopped.state]);
    assert!(outcome(&stateful(device).resume(saved[0].clone()).fit(&data, 3)?)? == outcome(&straight)?);

    let resumed = || stateful(device).resume(saved[0].clone());
    assert_refused(resumed().batch_size(4).fit(&data, 3), ErrorKind::Invalid, &["batch size was 8", "now 4"]);
    let other = Trainer::new(small_cnn(|| Relu), Adam::new(0.01)).device(device).batch_size(8).resume(saved[0].clone());
    assert_refused(other.fit(&data, 3), ErrorKind::Invalid, &["another model"]);
    Ok(())
}

fn callbacks_see_each_epoch_and_can_stop_the_run(device: Device) -> Result<()> {
    let (data, events) = (images(22, 8, &SMALL)?, Mutex::new(Vec::new()));
    let tell = |event: String| events.lock().unwrap().push(event);
    let trained = stateful(device)
        .on_start(|plan| tell(format!("start {}", plan.batch_size)))
        .on_progress(|now| {
            assert!(now.loss > 0.0 && now.accuracy.is_some() && now.memory > Bytes(0) && now.samples_per_second > 0.0);
            if now.step == 3 * now.epoch && events.lock().unwrap().last().is_some_and(|last| !last.starts_with("step"))
            {
                tell(format!("step {} of {}, {} samples", now.step, now.steps, now.samples));
            }
        })
        .on_checkpoint(|state| {
            tell(format!("checkpoint {}", state.steps()));
            Ok(())
        })
        .on_epoch(|epoch| {
            tell(format!("epoch {}", epoch.number));
            if epoch.number == 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
        .fit(&data, 5)?;
    let expected =
        "start 8; step 3 of 15, 22 samples; checkpoint 3; epoch 1; step 6 of 15, 44 samples; checkpoint 6; epoch 2";
    assert_eq!(events.into_inner().unwrap().join("; "), expected);
    assert!(!trained.interrupted && trained.test == trained.history()[1].test && trained.test_outputs.is_some());

    let full_disk = stateful(device).on_checkpoint(|_| Err(tare::Error::io("run", "no space"))).fit(&data, 5);
    assert_refused(full_disk, ErrorKind::Io, &["no space"]);
    Ok(())
}

/// `y = 3x + 1`, until the inputs turn to NaN after some number of reads.
struct Line {
    reads_left: AtomicUsize,
}

impl Source for Line {
    fn samples(&self) -> usize {
        40
    }

    fn input(&self, index: usize) -> Result<Values> {
        let is_good = self.reads_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
        Ok(vec![if is_good.is_ok() { index as f32 / 40.0 } else { f32::NAN }].into())
    }

    fn target(&self, index: usize) -> Result<Values> {
        Ok((3.0 * index as f32 / 40.0 + 1.0).into())
    }
}

fn a_regression_learns_from_a_source(device: Device) -> Result<()> {
    let data = Dataset::from_source(Line { reads_left: usize::MAX.into() })?;
    let trained = trainer(Linear::new(1, 1), Sgd::new(0.2).momentum(0.8), device).batch_size(10).fit(&data, 30)?;
    assert_close("the line", &weights(&trained)?, &[3.0, 1.0], 1e-3);
    assert!(trained.history()[29].train.accuracy.is_none() && trained.test.is_none());
    Ok(())
}

fn divergence_is_an_error_that_keeps_the_last_good_state(device: Device) -> Result<()> {
    let (model, mut saved) = (Model::new(Linear::new(1, 1)), Vec::new());
    let spoiling = Dataset::from_source(Line { reads_left: 100.into() })?;
    let keep = |state: &tare::TrainingState| weights(&model).map(|weights| saved.push((state.steps(), weights)));
    let run = trainer(&model, sgd(), device).batch_size(10).on_checkpoint(keep).fit(&spoiling, 5);
    assert_refused(run, ErrorKind::Diverged, &["NaN", "epoch 3", "step 8 are kept", "learning rate"]);
    assert_eq!(saved.last(), Some(&(8, weights(&model)?)));

    // The one step's loss is finite, but its update is not.
    let steep = Dataset::new(Values::from(1e9f32).with_shape([1, 1]), vec![0f32])?;
    assert_refused(
        trainer(&model, Sgd::new(1e30), device).fit(&steep, 1),
        ErrorKind::Diverged,
        &["weight", "not finite"],
    );
    assert_eq!(weights(&model)?, saved[1].1);
    Ok(())
}

fn the_answers_are_the_same_without_the_outputs(device: Device) -> Result<()> {
    let data = images(22, 19, &SMALL)?;
    let [with, without] = [true, false].map(|keeps| stateful(device).keep_test_outputs(keeps).fit(&data, 1));
    let [with, without] = [with?, without?];
    assert!(with.test_outputs.is_some() && without.test_outputs.is_none() && with.test == without.test);
    assert_eq!(with.evaluation(&data)?.unwrap().answers(), without.evaluation(&data)?.unwrap().answers());
    // On a GPU, the pinned buffers are predicted before the run and measured in it.
    assert_eq!(stateful(device).plan(&data)?.host, with.report.host);
    assert_refused(without.evaluation(&images(22, 18, &SMALL)?), ErrorKind::Invalid, &["not the data"]);
    Ok(())
}

fn a_last_batch_of_one_is_told_of_and_handled(device: Device) -> Result<()> {
    let data = images(65, 65, &[6])?;
    let build = |layers: Sequential| trainer(layers, sgd(), device).batch_size(64);
    let with_norm = build(Sequential::new().push(Linear::new(6, 3)).push(BatchNorm::new(3)));
    assert!(has_note(&with_norm.plan(&data)?, "skipped, because of layer 1 (batch_norm)"));
    let trained = with_norm.fit(&data, 2)?;
    assert_eq!((trained.steps(), trained.history()[0].train.samples, trained.test.unwrap().samples), (2, 64, 65));
    assert!(weights(&trained)?.iter().all(|value| value.is_finite()));

    let trained = build(Sequential::new().push(Linear::new(6, 3))).fit(&data, 2)?;
    assert_eq!((trained.steps(), trained.history()[0].train.samples, trained.report.notes.len()), (4, 65, 0));
    Ok(())
}

fn a_set_smaller_than_the_batch_is_one_batch(device: Device) -> Result<()> {
    let data = images(5, 12, &[6])?;
    let [huge, exact] =
        [usize::MAX, 5].map(|batch| trainer(Linear::new(6, 3), sgd(), device).batch_size(batch).fit(&data, 3));
    let huge = huge?;
    assert!(outcome(&huge)? == outcome(&exact?)? && has_note(&huge.report, "only 5 samples"));
    Ok(())
}

fn an_index_out_of_range_is_refused_before_any_work(device: Device) -> Result<()> {
    let ids =
        |ids: [u32; 4], labels: [u32; 2]| Dataset::new(Values::from(ids.to_vec()).with_shape([2, 2]), labels.to_vec());
    let model = |classes| Sequential::new().push(Embedding::new(5, 2)).push(Flatten).push(Linear::new(4, classes));
    let fit =
        |data, classes, loss| trainer(model(classes), sgd(), device).loss(loss).on_start(|_| panic!()).fit(&data, 1);
    let in_the_test_set = ids([0; 4], [0, 1])?.with_test(ids([0; 4], [0, 3])?)?;
    assert_refused(
        fit(in_the_test_set, 3, Loss::cross_entropy()),
        ErrorKind::Data,
        &["sample 1", "label 3", "3 classes"],
    );
    assert_refused(
        fit(ids([0, 5, 0, 0], [0, 1])?, 3, Loss::cross_entropy()),
        ErrorKind::Data,
        &["sample 0", "id 5", "5 rows"],
    );
    assert_refused(fit(ids([0; 4], [2, 0])?, 1, Loss::bce_with_logits()), ErrorKind::Data, &["label 2", "0 and 1"]);
    Ok(())
}

/// Each of a sample's four ids is raised in turn, and only those that reach the table of five rows are refused.
#[test]
fn ids_are_followed_through_views_and_copies() -> Result<()> {
    type Pick = fn(&Tensor) -> Result<Tensor>;
    let picks: [(Pick, &[usize]); 5] = [
        (|x| x.narrow(1, 1, 2), &[1, 2]),
        (|x| x.reshape(&[3, 2, 2])?.transpose(1, 2)?.flatten(1)?.narrow(1, 0, 2), &[0, 2]),
        (|x| Tensor::cat(&[x, x], 1)?.narrow(1, 3, 2), &[0, 3]),
        (|x| Tensor::cat(&[&x.narrow(1, 2, 1)?, &Tensor::from_indices(&[4; 3], &[3, 1], x.device())?], 1), &[2]),
        (|x| x.narrow(0, 2, 1)?.narrow(1, 3, 1)?.expand(&[3, 2]), &[3]),
    ];
    let fit = |pick: Pick, ids: Vec<u32>| {
        let data = Dataset::new(Values::from(ids).with_shape([3, 4]), vec![0u32, 1, 0])?;
        let model = Sequential::new().push(Lambda(pick)).push(Embedding::new(5, 2)).push(Flatten);
        trainer(model, sgd(), Device::cpu()).fit(&data, 1)
    };
    for (pick, used) in picks {
        for place in 0..4 {
            let outcome = fit(pick, (0..12).map(|at| if at == 4 + place { 5 } else { 4 }).collect());
            if used.contains(&place) {
                assert_refused(outcome, ErrorKind::Data, &["sample 1", "id 5", "5 rows"]);
            } else {
                assert!(outcome?.history()[0].train.loss.is_finite());
            }
        }
    }
    let with_a_constant: Pick = |x| Tensor::cat(&[x, &Tensor::from_indices(&[0, 0, 7], &[3, 1], x.device())?], 1);
    assert_refused(fit(with_a_constant, vec![0; 12]), ErrorKind::Data, &["index 7", "5 rows"]);
    Ok(())
}

/// With one-hot inputs and a loss that sums the outputs, each weight falls by 1 for each time its pixel was lit.
fn lit_pixels(configure: fn(Trainer) -> Trainer, pixels: Values, epochs: usize, device: Device) -> Result<Vec<f32>> {
    let (data, counter) = (Dataset::new(pixels, vec![0f32; 25])?, Linear::new(25, 1).bias(false));
    counter.weight.set(vec![0.0; 25])?;
    let counting = trainer(Sequential::new().push(Flatten).push(counter.clone()), Sgd::new(1.0), device).batch_size(10);
    configure(counting.loss(Loss::custom(|output, _| 0.0 - output.sum_all()?))).fit(&data, epochs)?;
    counter.weight.to_vec()
}

fn each_epoch_takes_each_sample_once_in_a_new_order(device: Device) -> Result<()> {
    let one_each =
        Values::from((0..625).map(|index| f32::from(index % 26 == 0)).collect::<Vec<_>>()).with_shape([25, 25]);
    let count = |configure| lit_pixels(configure, one_each.clone(), 2, device);
    assert_eq!(count(|trainer| trainer)?, [2.0; 25]);
    let in_order = count(|trainer| trainer.shuffle(false).max_steps(1))?;
    assert_eq!(in_order, [&[1.0; 10][..], &[0.0; 15]].concat());
    let first = count(|trainer| trainer.max_steps(1))?;
    let second: Vec<_> = count(|trainer| trainer.max_steps(4))?.iter().map(|count| count - 1.0).collect();
    assert!(first != in_order && first != second && second.iter().sum::<f32>() == 10.0);
    Ok(())
}

fn augmentation_flips_and_shifts_within_its_range(device: Device) -> Result<()> {
    let left_of_centre = (0..625).map(|index| f32::from(index % 25 == 11)).collect::<Vec<_>>();
    let reached = |configure| -> Result<Vec<usize>> {
        let counts = lit_pixels(configure, Values::from(left_of_centre.clone()).with_shape([25, 1, 5, 5]), 8, device)?;
        assert_eq!(counts.iter().sum::<f32>(), 200.0);
        Ok((0..25).filter(|&pixel| counts[pixel] > 0.0).collect())
    };
    assert_eq!(reached(|trainer| trainer.random_flip(true))?, [11, 13]);
    assert_eq!(reached(|trainer| trainer.random_crop(1))?, [5, 6, 7, 10, 11, 12, 15, 16, 17]);
    Ok(())
}

#[test]
fn bad_options_are_errors() -> Result<()> {
    let data = images(8, 0, &[6])?;
    let build = |optimizer: tare::Optimizer| trainer(Linear::new(6, 3), optimizer, Device::cpu());
    assert_refused(build(Sgd::new(-0.1).into()).plan(&data), ErrorKind::Invalid, &["learning rate", "-0.1"]);
    assert_refused(build(Adam::new(f64::NAN).into()).plan(&data), ErrorKind::Invalid, &["learning rate"]);
    assert_refused(build(Adam::new(0.1).betas(0.9, 1.0).into()).plan(&data), ErrorKind::Invalid, &["beta"]);
    assert_refused(build(sgd().into()).random_flip(true).plan(&data), ErrorKind::Invalid, &["images", "[6]"]);
    let per_sample = build(sgd().into()).loss(Loss::custom(|output, _| output.sum(&[1], false)));
    assert_refused(per_sample.plan(&data), ErrorKind::Shape, &["single number", "[8]"]);
    assert_refused(sgd().step(Model::new(Linear::new(6, 3))), ErrorKind::Invalid, &["backward"]);
    assert_refused("linear".parse::<Schedule>(), ErrorKind::Invalid, &["one-cycle"]);
    assert_refused(build(sgd().into()).device(Device::cuda(usize::MAX)).fit(&data, 1), ErrorKind::Device, &[]);
    Ok(())
}

on_each_device!(
    lenet_learns_the_digits,
    one_seed_gives_identical_bits,
    resuming_is_bit_for_bit,
    callbacks_see_each_epoch_and_can_stop_the_run,
    a_regression_learns_from_a_source,
    divergence_is_an_error_that_keeps_the_last_good_state,
    the_answers_are_the_same_without_the_outputs,
    a_last_batch_of_one_is_told_of_and_handled,
    a_set_smaller_than_the_batch_is_one_batch,
    an_index_out_of_range_is_refused_before_any_work,
    each_epoch_takes_each_sample_once_in_a_new_order,
    augmentation_flips_and_shifts_within_its_range,
);
