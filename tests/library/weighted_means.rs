//! Weighted and masked means: split into micro-batches they are the whole batch's, and a trainer reports them rightly.

use std::sync::atomic::{AtomicUsize, Ordering};

use tare::prelude::*;
use tare::{CrossEntropy, ErrorKind, InputShapes, Metrics, Result, Source, Trained, with_precision};

use crate::budgets::{least, needed};
use crate::support::*;

const SAMPLES: usize = 19;
const BATCH: usize = 8;
const IMAGE: [usize; 3] = [2, 9, 13];
const PIXELS: usize = 9 * 13;
const IGNORED: u32 = 7;
const TOLERANCE: f32 = 5e-6;

fn segmenter() -> Model {
    Model::new(Sequential::new().push(Conv2d::new(2, 24, 1)).push(Tanh).push(Conv2d::new(24, 3, 1)))
}

fn pixels() -> Result<Vec<f32>> {
    noise(1, &[SAMPLES, 2 * PIXELS])
}

/// The first half of the first batch is all ignored, and the other samples have different shares that are.
fn labels(ignored: u32) -> Vec<u32> {
    let label = |at: usize| match at / PIXELS {
        sample if sample < BATCH / 2 || at % 5 < sample % 4 => ignored,
        sample => ((at % 7 + sample) / 3 % 3) as u32,
    };
    (0..SAMPLES * PIXELS).map(label).collect()
}

fn tensors(ignored: u32, device: Device) -> Result<[Tensor; 2]> {
    let images = Tensor::new(&pixels()?, &[SAMPLES, 2, 9, 13], device)?;
    Ok([images, Tensor::from_indices(&labels(ignored), &[SAMPLES, 9, 13], device)?])
}

fn data(ignored: u32) -> Result<Dataset> {
    let images = Values::from(pixels()?).with_shape([SAMPLES, 2, 9, 13]);
    let samples = || Dataset::new(images.clone(), Values::from(labels(ignored)).with_shape([SAMPLES, 9, 13]));
    samples()?.with_test(samples()?)
}

fn built_in() -> Loss {
    CrossEntropy::new().class_weights([0.2, 1.0, 4.0]).ignore_index(IGNORED).label_smoothing(0.1).into()
}

/// Squared errors where the label is not ignored, and the mask of those places.
fn masked_errors(output: &Tensor, labels: &Tensor) -> Result<[Tensor; 2]> {
    let mask = (1.0 - labels.equal(&Tensor::full(IGNORED as f32, &[], output.device())?)?)?;
    Ok([((output.mean(&[1], false)? - labels.to_f32()?)?.square()? * &mask)?, mask])
}

fn losses() -> [Loss; 4] {
    let masked = |finish: fn(Tensor, Tensor) -> Result<Tensor>| {
        Loss::custom(move |output, labels| masked_errors(output, labels).and_then(|[terms, mask]| finish(terms, mask)))
    };
    [
        built_in(),
        masked(|terms, mask| terms.sum_all()? / mask.sum_all()?),
        masked(|terms, mask| (terms.mean_all()? * (1.0 / (mask.mean_all()? + 0.01)?)?)? + terms.mean_all()?),
        Loss::custom(|output, labels| {
            let [terms, mask] = masked_errors(output, labels)?;
            let by_column = (terms.sum(&[0, 1], false)? / mask.sum(&[0, 1], false)?.clamp(1.0, 1e9)?)?;
            by_column.mean_all()? + built_in().compute(output, labels)?
        }),
    ]
}

fn a_split_step_gives_the_whole_batchs_loss_and_gradients(device: Device) -> Result<()> {
    let all = tensors(IGNORED, device)?;
    for loss in losses() {
        let model = segmenter();
        let body = |batch: &[Tensor]| {
            let value = loss.compute(&model.forward(&batch[0])?, &batch[1])?;
            model.zero_grad();
            value.backward()?;
            Ok([value].into_iter().chain(model.parameters().iter().map(|it| it.grad().unwrap())).collect::<Vec<_>>())
        };
        let shapes = || InputShapes::new().floats([BATCH, 2, 9, 13]).indices([BATCH, 9, 13]).or_batch_size(3);
        let plan = |budget| {
            let builder = Step::builder().device(device).precision(Precision::F32);
            builder.memory_budget(Bytes(budget)).build(shapes(), body)
        };
        let least = needed(&assert_refused(plan(1), ErrorKind::Budget, &[]));
        for budget in [least, least + 90_000] {
            let mut step = plan(budget)?;
            assert!(step.report().micro_batch_size <= BATCH / 2, "{}", step.report());
            for (start, len) in [(0, BATCH), (16, 3), (8, BATCH)] {
                let batch = [all[0].narrow(0, start, len)?, all[1].narrow(0, start, len)?];
                step.run(&batch)?;
                for (found, expected) in step.results()?.iter().zip(with_precision(Precision::F32, || body(&batch))?) {
                    assert_close("a result", &found.to_vec()?, &expected.to_vec()?, TOLERANCE);
                }
            }
            assert_kept_its_plan(&step.report());
        }
    }
    Ok(())
}

/// A step on all the samples that is as split as it can be, and the same step whole.
fn split_and_whole<const N: usize>(
    inputs: &[Tensor],
    body: impl Fn(&[Tensor]) -> Result<[Tensor; N]> + Copy,
) -> Result<[Step; 2]> {
    let plan = |budget| Step::builder().precision(Precision::F32).memory_budget(Bytes(budget)).build(inputs, body);
    let split = plan(needed(&assert_refused(plan(1), ErrorKind::Budget, &[])))?;
    assert!(split.report().micro_batch_size < SAMPLES);
    Ok([split, plan(100 * MIB)?])
}

fn a_random_mask_and_sums_among_the_results_are_the_whole_batchs(device: Device) -> Result<()> {
    let [images, _] = tensors(0, device)?;
    let inputs = [images];
    let model = segmenter();
    let mut steps = split_and_whole(&inputs, |inputs| {
        let mask =
            Tensor::rand(&[inputs[0].shape()[0], 1, 9, 13], device)?.greater(&Tensor::full(0.7, &[], device)?)?;
        let errors = (model.forward(&(&inputs[0] * (1.0 - &mask)?)?)?.square()? * &mask)?;
        let (total, count) = (errors.sum_all()?, mask.sum_all()?);
        let loss = (&total / &count)?;
        model.zero_grad();
        loss.backward()?;
        Ok([loss, total.sqrt()?, total, count, errors.mean(&[1, 2, 3], false)?, model.parameters()[0].grad().unwrap()])
    })?;
    for _ in 0..2 {
        steps.iter_mut().try_for_each(|step| step.run(&inputs))?;
        for (found, expected) in steps[0].results()?.iter().zip(steps[1].results()?) {
            assert_close("a result", &found.to_vec()?, &expected.to_vec()?, TOLERANCE);
        }
    }
    Ok(())
}

fn labels_that_have_passed_do_not_vouch_for_others(device: Device) -> Result<()> {
    let [images, good] = tensors(IGNORED, device)?;
    let model = segmenter();
    let body = |inputs: &[Tensor]| Ok([built_in().compute(&model.forward(&inputs[0])?, &inputs[1])?]);
    let mut one_more = [labels(IGNORED), vec![0; PIXELS]].concat();
    one_more[(SAMPLES + 1) * PIXELS - 1] = 3;
    for mut step in split_and_whole(&[images.clone(), good], body)? {
        let mut run = |labels: Tensor| step.run(&[images.clone(), labels]);
        let stored = Tensor::from_indices(&one_more, &[SAMPLES + 1, 9, 13], device)?;
        for _ in 0..2 {
            run(stored.narrow(0, 0, SAMPLES)?)?;
        }
        for _ in 0..2 {
            assert_refused(run(stored.narrow(0, 1, SAMPLES)?), ErrorKind::Data, &["input 1", "index 3"]);
        }
        // The second takes the memory that the first has left.
        let fresh =
            |start: usize| Tensor::from_indices(&one_more[start..][..SAMPLES * PIXELS], &[SAMPLES, 9, 13], device);
        run(fresh(0)?)?;
        assert_refused(run(fresh(PIXELS)?), ErrorKind::Data, &["input 1", "index 3"]);
    }
    Ok(())
}

fn scores(trained: &Trained) -> Vec<f32> {
    let metrics = trained.history().iter().flat_map(|epoch| [epoch.train, epoch.test.unwrap()]);
    metrics.flat_map(|it| [it.loss as f32, it.accuracy.unwrap() as f32]).collect()
}

fn a_budget_changes_neither_a_trainers_weights_nor_its_scores(device: Device) -> Result<()> {
    let data = data(IGNORED)?;
    for loss in losses() {
        let build = || trainer(segmenter(), sgd(), device).batch_size(BATCH).shuffle(false).loss(loss.clone());
        let free = build().random_flip(true).fit(&data, 2)?;
        let least = least(build().random_flip(true), &data);
        for (budget, checking) in [(least, false), (least + 90_000, true)] {
            let split = build().random_flip(true).memory_budget(Bytes(budget)).checking(checking).fit(&data, 2)?;
            assert!(split.report.micro_batch_size <= BATCH / 2, "{}", split.report);
            assert_close("weights", &weights(&split)?, &weights(&free)?, TOLERANCE);
            assert_close("scores", &scores(&split), &scores(&free), TOLERANCE);
            if !checking {
                assert_kept_its_plan(&split.report);
                let tested = split.predictor().evaluate(&data)?.loss as f32;
                assert_close("the predictor's loss", &[tested], &[free.test.unwrap().loss as f32], TOLERANCE);
            }
        }
    }
    Ok(())
}

fn a_split_evaluation_hands_over_each_samples_outputs(device: Device) -> Result<()> {
    let data = images(BATCH, SAMPLES, &SMALL)?;
    let by_label = Loss::custom(|output, labels| {
        let weights = labels.to_f32()?;
        (output.square()?.mean(&[1], false)? * &weights)?.sum_all()? / weights.sum_all()?
    });
    let build = || trainer(small_cnn(|| Relu), sgd(), device).batch_size(BATCH).loss(by_label.clone());
    let free = build().fit(&data, 1)?;
    let split = build().memory_budget(Bytes(least(build(), &data))).fit(&data, 1)?;
    assert!(split.report.micro_batch_size < BATCH, "{}", split.report);
    assert_close("scores", &scores(&split), &scores(&free), TOLERANCE);
    assert_close("outputs", &split.test_outputs.unwrap().to_vec()?, &free.test_outputs.unwrap().to_vec()?, TOLERANCE);
    Ok(())
}

fn scores_are_those_of_all_the_counted_places_together(device: Device) -> Result<()> {
    let as_rows = || Lambda(|x| x.permute(&[0, 2, 3, 1])?.reshape(&[x.shape()[0] * PIXELS, 3]));
    for (loss, ignored) in [(built_in(), IGNORED), (Loss::cross_entropy(), 0)] {
        let model = segmenter();
        let [images, labels] = tensors(ignored, device)?;
        let logits = with_precision(Precision::F32, || model.forward(&images))?;
        let answers = logits.argmax(1)?.to_indices()?;
        let counted: Vec<_> = labels.to_indices()?.into_iter().zip(answers).filter(|it| it.0 != IGNORED).collect();
        let accuracy = counted.iter().filter(|(label, answer)| label == answer).count() as f32 / counted.len() as f32;
        let expected = [loss.compute(&logits, &labels)?.item()?, accuracy].repeat(2);
        for model in [model.clone(), Model::new(Sequential::new().push(&model).push(as_rows()))] {
            let resting = trainer(model, Sgd::new(0.0), device).batch_size(BATCH).loss(loss.clone());
            assert_close("scores", &scores(&resting.fit(&data(ignored)?, 1)?), &expected, TOLERANCE);
        }
    }
    Ok(())
}

fn an_ignored_class_is_left_out_of_a_classifiers_scores(device: Device) -> Result<()> {
    let model = Model::new(Lambda(|x| Ok(x.clone())));
    let logits = Values::from(vec![0.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0f32]).with_shape([4, 2]);
    let evaluate = |loss: CrossEntropy, labels: [u32; 4]| -> Result<Metrics> {
        let predictor = Predictor::new(&model).device(device).batch_size(3).loss(loss);
        predictor.evaluate(&Dataset::new(logits.clone(), labels.to_vec())?)
    };
    let found = evaluate(CrossEntropy::new().ignore_index(0), [1, 0, 1, 1])?;
    let loss = (1.0 + (-1f32).exp()).ln() + 1.0 / 3.0;
    assert_close("scores", &[found.loss as f32, found.accuracy.unwrap() as f32], &[loss, 2.0 / 3.0], TOLERANCE);
    assert_eq!(evaluate(CrossEntropy::new().class_weights([0.0, 1.0]).label_smoothing(0.5), [0; 4])?.loss, 0.0);
    assert_refused(
        evaluate(CrossEntropy::new().ignore_index(5), [5, 0, 2, 1]),
        ErrorKind::Data,
        &["sample 2", "2 classes"],
    );
    Ok(())
}

fn weighted_totals_resume_bit_for_bit(device: Device) -> Result<()> {
    let data = data(IGNORED)?;
    let build = || trainer(segmenter(), sgd(), device).batch_size(BATCH).loss(built_in());
    let budget = Bytes(least(build(), &data));
    let build = || build().memory_budget(budget);
    let straight = build().fit(&data, 2)?;
    for steps in [2, 3] {
        let stopped = build().max_steps(steps).fit(&data, 2)?;
        let resumed = build().resume(through_a_file(&stopped.state)?).fit(&data, 2)?;
        let totals = |run: &Trained| run.history().iter().map(|epoch| (epoch.train, epoch.test)).collect::<Vec<_>>();
        assert!(bits(&resumed)? == bits(&straight)? && totals(&resumed) == totals(&straight), "after {steps} steps");
    }
    Ok(())
}

/// Masks a different number of pixels each time that it is asked, and fails once if it has a read to fail at.
struct Restless {
    reads: AtomicUsize,
    failing_read: Option<usize>,
}

impl Source for Restless {
    fn samples(&self) -> usize {
        SAMPLES
    }

    fn input(&self, _: usize) -> Result<Values> {
        Ok(Values::from(vec![1f32; 2 * PIXELS]).with_shape(IMAGE))
    }

    fn target(&self, _: usize) -> Result<Values> {
        let read = self.reads.fetch_add(1, Ordering::Relaxed);
        if Some(read) == self.failing_read {
            return Err(tare::Error::io("masks", "unreadable"));
        }
        let lit = 1 + read % PIXELS;
        Ok(Values::from((0..PIXELS).map(|at| f32::from(at < lit)).collect::<Vec<_>>()).with_shape([1, 9, 13]))
    }
}

fn the_divisor_is_of_the_very_targets_that_are_trained_on(device: Device) -> Result<()> {
    let data = Dataset::from_source(Restless { reads: 0.into(), failing_read: None })?;
    let always_one = Loss::custom(|output, mask| {
        (((output.mean(&[1], true)? * 0.0)? + 1.0)? * mask)?.sum_all()? / mask.sum_all()?
    });
    let build = || trainer(segmenter(), sgd(), device).batch_size(BATCH).loss(always_one.clone());
    let trained = build().memory_budget(Bytes(least(build(), &data))).fit(&data, 1)?;
    assert!(trained.report.micro_batch_size < BATCH);
    assert_close("the loss", &[trained.history()[0].train.loss as f32], &[1.0], TOLERANCE);

    let data = Dataset::from_source(Restless { reads: 0.into(), failing_read: Some(BATCH / 2) })?;
    let predictor = |budget| trained.predictor().memory_budget(Bytes(budget));
    let predictor = predictor(needed(&assert_refused(predictor(1).plan(&data), ErrorKind::Budget, &[])));
    assert_refused(predictor.evaluate(&data), ErrorKind::Io, &["unreadable"]);
    assert_close("the loss after a failure", &[predictor.evaluate(&data)?.loss as f32], &[1.0], TOLERANCE);
    Ok(())
}

#[test]
fn a_divisor_that_the_model_gives_is_not_split() -> Result<()> {
    let dice = Loss::custom(|output, _| output.square()?.sum_all()? / output.exp()?.sum_all()?);
    let trainer = trainer(segmenter(), sgd(), Device::cpu()).batch_size(BATCH).loss(dice).memory_budget(Bytes(1));
    assert_refused(trainer.plan(&data(0)?), ErrorKind::Budget, &["cannot be split", "couples"]);
    Ok(())
}

on_each_device!(
    a_split_step_gives_the_whole_batchs_loss_and_gradients,
    a_budget_changes_neither_a_trainers_weights_nor_its_scores,
    a_split_evaluation_hands_over_each_samples_outputs,
    scores_are_those_of_all_the_counted_places_together,
    an_ignored_class_is_left_out_of_a_classifiers_scores,
    a_random_mask_and_sums_among_the_results_are_the_whole_batchs,
    labels_that_have_passed_do_not_vouch_for_others,
    weighted_totals_resume_bit_for_bit,
    the_divisor_is_of_the_very_targets_that_are_trained_on,
);
