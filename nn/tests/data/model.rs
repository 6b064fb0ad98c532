//! What a model keeps of its training, and how later data is brought to it.

use tare_core::{Device, Tensor};
use tare_nn::data::{Dataset, Values};
use tare_nn::files::Architecture;
use tare_nn::{Model, Predictor, Sgd, Trainer, TrainingState};
use tempfile::tempdir;

use super::*;

/// One linear layer that passes `width` numbers through.
pub fn identity(width: usize) -> Model {
    let text = format!("input = [{width}]\nlayers = [{{ type = 'linear', out_features = {width}, bias = false }}]");
    let model = text.parse::<Architecture>().unwrap().build().unwrap();
    model.parameters()[0].set((0..width * width).map(|at| f32::from(at % (width + 1) == 0)).collect()).unwrap();
    model
}

/// A trainer that changes no weight.
pub fn idle(model: &Model) -> Trainer<'static> {
    Trainer::new(model, Sgd::new(0.0)).device(Device::cpu())
}

pub fn predictor(model: &Model) -> Predictor {
    Predictor::new(model).device(Device::cpu())
}

/// One sample for each of `names`, which lights the output that `identity` has for it in `outputs`.
fn lit(names: [&str; 3], outputs: [usize; 3]) -> Dataset {
    let inputs: Vec<f32> = outputs.iter().flat_map(|&output| (0..3).map(move |at| f32::from(at == output))).collect();
    Dataset::new(Values::from(inputs).with_shape([3, 3]), vec![0u32, 1, 2]).unwrap().with_classes(names).unwrap()
}

#[test]
fn mean_and_std_come_back_with_the_weights() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model");
    identity(1).normalize(&[10.0], &[2.0]).unwrap().save(&path).unwrap();
    let sixteen = || Values::from(vec![16f32]).with_shape([1, 1]);

    let loaded = identity(1);
    let open_before = predictor(&loaded);
    assert_eq!(open_before.predict(sixteen()).unwrap().to_vec().unwrap(), [16.0]);
    loaded.load(&path).unwrap();
    assert_eq!(open_before.predict(sixteen()).unwrap().to_vec().unwrap(), [3.0]);

    let opened = Model::open(&path).unwrap();
    let output = opened.forward(&Tensor::new(&[16.0], &[1, 1], Device::cpu()).unwrap()).unwrap();
    assert_eq!(output.to_vec().unwrap(), [3.0]);
    let changed = opened.clone().normalize(&[0.0], &[4.0]).unwrap();
    assert_eq!(predictor(&changed).predict(sixteen()).unwrap().to_vec().unwrap(), [4.0]);
    assert_eq!(predictor(&opened).predict(sixteen()).unwrap().to_vec().unwrap(), [3.0]);
}

#[test]
fn evaluation_matches_classes_by_name() {
    let model = identity(3);
    idle(&model).fit(&lit(["0", "10", "2"], [0, 1, 2]), 1).unwrap();
    assert_eq!(model.classes(), ["0", "10", "2"]);
    assert_eq!(predictor(&model).evaluate(&lit(["2", "0", "10"], [2, 0, 1])).unwrap().accuracy, Some(1.0));
    refused(predictor(&model).evaluate(&lit(["2", "0", "7"], [2, 0, 1])), &["sample 2", "'7'", "0, 10, 2"]);
}

#[test]
fn further_training_keeps_each_class_on_its_output_and_says_that_they_differ() {
    let model = identity(3);
    idle(&model).fit(&lit(["bee", "cow", "dog"], [0, 1, 2]), 1).unwrap();
    let trained = idle(&model).fit(&lit(["ant", "bee", "cow"], [2, 0, 1]), 1).unwrap();
    assert_eq!(trained.classes(), ["bee", "cow", "ant"]);
    assert_eq!(trained.history()[0].train.accuracy, Some(1.0));
    assert!(trained.report.notes.concat().contains("the classes differ"));
}

#[test]
fn classes_that_were_named_by_their_numbers_can_gain_one_and_be_saved() {
    let data = |labels: Vec<u32>| Dataset::new(Values::from(vec![0f32; 6]).with_shape([2, 3]), labels).unwrap();
    let model = identity(3);
    idle(&model).fit(&data(vec![0, 1]).with_classes(["0", "1"]).unwrap(), 1).unwrap();
    idle(&model).fit(&data(vec![0, 2]), 1).unwrap();
    let folder = tempdir().unwrap();
    model.save(folder.path().join("model")).unwrap();
    assert_eq!(Model::open(folder.path().join("model")).unwrap().classes(), ["0", "1", "2"]);
}

#[test]
fn architectures_are_equal_when_their_layers_are() {
    let parse = |layers: &str| format!("input = [4]\nlayers = [{layers}]").parse::<Architecture>().unwrap();
    let head = parse("{ type = 'linear', out_features = 2 }");
    assert_eq!(head, parse("\n  { bias = true, out_features = 0x2, type = \"linear\" }, # the same\n"));
    assert_eq!(head, parse("{ type = 'linear', out_features = 7 }").with_outputs(2).unwrap());
    assert_ne!(head, parse("{ type = 'linear', out_features = 2, bias = false }"));
    assert_ne!(parse("{ type = 'dropout' }"), parse("{ type = 'dropout', p = 0.1 }"));
    let blocks = ["[R, R] }", "[R] }, R", "[R], shortcut = [R] }"]
        .map(|rest| parse(&format!("{{ type = 'residual', layers = {}", rest.replace('R', "{ type = 'relu' }"))));
    assert!(blocks[0] != blocks[1] && blocks[1] != blocks[2] && blocks[0] != blocks[2]);
    refused(parse("{ type = 'relu' }").with_outputs(2), &["not linear"]);
}

#[test]
fn bytes_reach_a_model_on_the_scale_of_its_training() {
    let images = |values: Values| values.with_shape([1, 16]);
    for (brightest, wanted) in [(200.0, 51.0), (0.9, 0.2)] {
        let model = identity(16);
        idle(&model).fit(&Dataset::new(images(vec![brightest; 16].into()), vec![0u32]).unwrap(), 1).unwrap();
        let output = predictor(&model).predict(images(vec![51u8; 16].into())).unwrap().to_vec().unwrap();
        assert!((output[0] - wanted).abs() < 1e-5, "{output:?}");
    }
}

/// The test samples contradict the training samples, so every epoch is worse than the one before.
fn contrary() -> Dataset {
    let data = |labels: Vec<u32>| Dataset::new(Values::from(vec![1f32, 0.0, 0.0, 1.0]).with_shape([2, 2]), labels);
    data(vec![1, 0]).unwrap().with_test(data(vec![0, 1]).unwrap()).unwrap()
}

#[test]
fn the_best_epoch_is_kept_and_patience_runs_out_also_across_a_resume() {
    let trainer = |model: &Model| Trainer::new(model, Sgd::new(0.5)).device(Device::cpu());
    let weights = |model: &Model| model.parameters()[0].to_vec().unwrap();
    let first = trainer(&identity(2)).fit(&contrary(), 1).unwrap();

    let choosy = |model: &Model| trainer(model).keep_best(true).patience(3);
    let whole = choosy(&identity(2)).fit(&contrary(), 50).unwrap();
    assert_eq!((whole.history().len(), whole.state.best_epoch().unwrap().number), (4, 1));
    assert_eq!((weights(&whole), whole.test), (weights(&first), first.test));

    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    choosy(&identity(2)).max_steps(2).fit(&contrary(), 50).unwrap().state.save(&path).unwrap();
    for _finished_or_not in 0..2 {
        let resumed = choosy(&identity(2)).resume(TrainingState::load(&path).unwrap()).fit(&contrary(), 50).unwrap();
        assert_eq!((weights(&resumed), resumed.steps()), (weights(&first), 4));
        assert_eq!(resumed.history()[3].test, whole.history()[3].test);
        resumed.state.save(&path).unwrap();
    }
    refused(choosy(&identity(3)).fit(&lit(["a", "b", "c"], [0, 1, 2]), 1), &["samples to test on"]);
}
