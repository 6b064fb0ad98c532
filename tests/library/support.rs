//! Small models, seeded data and comparisons.

use tare::prelude::*;
use tare::{Error, ErrorKind, MemoryReport, Optimizer, Result, TrainingState};
pub use tare_nn::{Inspect, InspectStep};

pub const MIB: usize = 1 << 20;

/// Uniform between -1 and 1.
pub fn noise(seed: u64, shape: &[usize]) -> Result<Vec<f32>> {
    Tensor::random(Init::Uniform(1.0), seed, shape, Device::cpu())?.to_vec()
}

/// Random pixels, labelled 0, 1, 2, 0 and so on.
fn labelled(len: usize, sample: &[usize], seed: u64) -> Result<Dataset> {
    let pattern: Vec<_> = noise(seed, &[4099])?.iter().map(|value| (128.0 + 127.0 * value) as u8).collect();
    let count = len * sample.iter().product::<usize>();
    let mut pixels = pattern.repeat(count.div_ceil(pattern.len()));
    pixels.truncate(count);
    let labels: Vec<_> = (0..len as u32).map(|index| index % 3).collect();
    Dataset::new(Values::from(pixels).with_shape([&[len], sample].concat()), labels)
}

pub fn images(train: usize, test: usize, sample: &[usize]) -> Result<Dataset> {
    let data = labelled(train, sample, 1)?;
    if test == 0 { Ok(data) } else { data.with_test(labelled(test, sample, 2)?) }
}

pub const SMALL: [usize; 3] = [3, 16, 16];

/// For [`SMALL`] images, with `middle` after each convolution.
pub fn small_cnn<M: Module>(middle: impl Fn() -> M) -> Model {
    let block =
        |layers: Sequential, inputs| layers.push(Conv2d::new(inputs, 8, 3).padding(1)).push(middle()).push(Tanh);
    let layers = [3, 8, 8, 8].into_iter().fold(Sequential::new(), block);
    Model::new(layers.push(MaxPool2d::new(2)).push(Flatten).push(Linear::new(8 * 8 * 8, 3)))
}

/// A layer that is one expression.
pub struct Lambda(pub fn(&Tensor) -> Result<Tensor>);

impl Module for Lambda {
    parts!();

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0(x)
    }
}

/// In single precision, so that results can be compared closely.
pub fn trainer<'a>(model: impl Into<Model>, optimizer: impl Into<Optimizer>, device: Device) -> Trainer<'a> {
    Trainer::new(model, optimizer).device(device).precision(Precision::F32)
}

pub fn sgd() -> Sgd {
    Sgd::new(0.01).momentum(0.9)
}

/// All parameters and buffers, end to end.
pub fn weights(model: &Model) -> Result<Vec<f32>> {
    Ok(model.state_dict().iter().map(|(_, value)| value.to_vec()).collect::<Result<Vec<_>>>()?.concat())
}

pub fn bits(model: &Model) -> Result<Vec<u32>> {
    Ok(weights(model)?.into_iter().map(f32::to_bits).collect())
}

/// The state after it has been saved and loaded.
pub fn through_a_file(state: &TrainingState) -> Result<TrainingState> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    state.save(&path).and_then(|()| TrainingState::load(&path))
}

#[track_caller]
pub fn assert_close(what: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let close = (found - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(close, "{what}[{index}] is {found}, not {expected}");
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("it was not refused with {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
    error
}

pub fn has_note(report: &MemoryReport, words: &str) -> bool {
    report.notes.iter().any(|note| note.contains(words))
}

pub fn row(report: &MemoryReport, name: &str) -> usize {
    report.other.iter().filter(|row| row.name == name).map(|row| row.bytes).sum()
}

/// The rows add up, the run took exactly that, and it took nothing after its first step.
#[track_caller]
pub fn assert_kept_its_plan(report: &MemoryReport) {
    let layers: usize = report.layers.iter().map(|layer| layer.total_bytes()).sum();
    assert_eq!(layers + report.other.iter().map(|row| row.bytes).sum::<usize>(), report.peak_bytes, "{report}");
    let measured = report.measured.as_ref().expect("a run is measured");
    assert_eq!((measured.peak_bytes, measured.allocations_after_first_step), (report.peak_bytes, 0), "{report}");
}
