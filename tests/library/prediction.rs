//! Evaluation and prediction, under plans of their own.

use tare::prelude::*;
use tare::{ErrorKind, Result};

use crate::support::*;

const SHAPE: [usize; 4] = [13, 3, 16, 16];

fn predictor(model: &Model, device: Device) -> Predictor {
    Predictor::new(model).device(device).precision(Precision::F32).batch_size(8)
}

fn at_once(model: &Model, inputs: &[f32], device: Device) -> Result<Vec<f32>> {
    model.eval();
    no_grad(|| model.forward(&Tensor::new(inputs, &SHAPE, device)?))?.to_vec()
}

fn evaluation_agrees_with_the_trainer_and_holds_no_gradients(device: Device) -> Result<()> {
    let data = images(24, 13, &SMALL)?;
    let trained = trainer(small_cnn(|| BatchNorm::new(8)), Adam::new(0.01), device).batch_size(8).fit(&data, 2)?;
    let (test, plan) = (trained.test.unwrap(), trained.predictor().plan(&data)?);
    assert_eq!(trained.predictor().evaluate(&data)?, test);
    let answers = trained.test_outputs.as_ref().unwrap().argmax(1)?.to_indices()?;
    let right = answers.iter().zip(0..).filter(|&(&answer, index)| answer == index % 3).count();
    assert_eq!(test.accuracy, Some(right as f64 / 13.0));
    assert!(
        plan.layers.iter().all(|layer| layer.gradient_bytes + layer.optimizer_bytes + layer.saved_for_backward == 0)
    );

    let budget = Bytes(plan.peak_bytes - 20_000);
    let frugal = trained.predictor().memory_budget(budget);
    let small = frugal.plan(&data)?;
    assert!(small.peak_bytes <= budget.0 && small.micro_batch_size < 8, "{small}");
    assert_close("loss", &[frugal.evaluate(&data)?.loss as f32], &[test.loss as f32], 1e-5);
    assert_refused(frugal.memory_budget(Bytes(1000)).evaluate(&data), ErrorKind::Budget, &["No batch size fits"]);
    Ok(())
}

fn a_predictor_follows_the_weights(device: Device) -> Result<()> {
    let (model, inputs) = (small_cnn(|| Dropout::new(0.5)).normalize(&[0.5], &[0.25])?, noise(1, &SHAPE)?);
    let predictor = predictor(&model, device);
    let predict = || predictor.predict(Values::from(inputs.clone()).with_shape(SHAPE))?.to_vec();
    let before = predict()?;
    assert_close("before", &before, &at_once(&model, &inputs, device)?, 1e-5);
    trainer(&model, sgd(), device).fit(&images(8, 0, &SMALL)?, 1)?;
    assert_ne!(predict()?, before);
    assert_close("after", &predict()?, &at_once(&model, &inputs, device)?, 1e-5);
    assert_refused(predictor.predict(vec![0f32; 4]), ErrorKind::Shape, &["0 (conv2d)", "[4]"]);
    Ok(())
}

fn a_kept_plan_still_checks_its_indices(device: Device) -> Result<()> {
    let predictor = predictor(&Embedding::new(5, 2).into(), device);
    assert_eq!(predictor.predict(vec![0u32, 4])?.shape(), [2, 2]);
    assert_refused(predictor.predict(vec![0u32, 5]), ErrorKind::Data, &["sample 1", "id 5"]);
    Ok(())
}

fn threads_share_a_model_and_a_predictor(device: Device) -> Result<()> {
    let model = small_cnn(|| BatchNorm::new(8));
    let shared = predictor(&model, device);
    let work = |seed| -> Result<()> {
        let inputs = noise(seed, &SHAPE)?;
        let expected = at_once(&model, &inputs, device)?;
        for predictor in [&shared, &predictor(&model, device)] {
            let outputs = predictor.predict(Values::from(inputs.clone()).with_shape(SHAPE))?;
            assert_close("outputs", &outputs.to_vec()?, &expected, 1e-5);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|seed| scope.spawn(move || work(seed)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

on_each_device!(
    evaluation_agrees_with_the_trainer_and_holds_no_gradients,
    a_predictor_follows_the_weights,
    a_kept_plan_still_checks_its_indices,
    threads_share_a_model_and_a_predictor,
);
