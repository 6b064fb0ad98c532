//! Evaluation and prediction.

use std::sync::Mutex;

use tare_core::plan::MemoryReport;
use tare_core::{DType, Result, Tensor, ensure, error, lock};

use super::Metrics;
use super::job::{Job, Options};
use super::runner::Runner;
use crate::Model;
use crate::data::{self, Dataset, Split, Values};

/// Runs a model in evaluation mode, a batch at a time, under a plan of its own that holds no gradients.
///
/// It keeps its plan's memory for the next call of the same size, and notices when the weights change. Threads may
/// share one, and then take turns within its budget; to run side by side, each makes its own from the same model.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::{*, data::*}; }
/// use tare::{Device, Linear, Predictor, Values};
///
/// let predictor = Predictor::new(Linear::new(3, 2)).device(Device::cpu());
/// let logits = predictor.predict(Values::from(vec![0.5f32; 12]).with_shape([4, 3]))?;
/// assert_eq!(logits.argmax(1)?.to_indices()?.len(), 4);
/// # Ok::<(), tare::Error>(())
/// ```
#[must_use]
pub struct Predictor {
    pub(crate) model: Model,
    options: Options,
    open: Mutex<Option<(Purpose, Runner)>>,
}

/// What an open plan was made for: the number of samples, the form of each column, and the input's statistics.
type Purpose = (usize, Vec<(Vec<usize>, DType)>, Option<[Vec<f32>; 2]>);

impl Predictor {
    /// Takes a [`Module`](crate::Module), or a [`Model`] or a reference to one.
    pub fn new(model: impl Into<Model>) -> Self {
        Self::with_options(model.into(), Options::default())
    }

    pub(super) fn with_options(model: Model, options: Options) -> Self {
        Self { model, options, open: Mutex::default() }
    }

    plan_options!();

    /// The outputs for inputs whose first axis counts the samples, on the CPU.
    pub fn predict(&self, inputs: impl Into<Values>) -> Result<Tensor> {
        predict_split(self, &data::unlabelled(inputs.into(), &self.model)?)
    }

    /// The loss and accuracy on the test split, or on the training split of data that has no other. Columns,
    /// scaling and classes are matched to those that the model was trained with.
    pub fn evaluate(&self, data: &Dataset) -> Result<Metrics> {
        let data = data.for_evaluation(&self.model)?;
        let split = data.evaluated();
        ensure!(split.targets().is_some(), Invalid, "the data has no targets to evaluate against");
        self.run(split, |runner| runner.stream(split, None))
    }

    /// The memory that [`evaluate`](Self::evaluate) will take.
    pub fn plan(&self, data: &Dataset) -> Result<MemoryReport> {
        self.job(data.for_evaluation(&self.model)?.evaluated())?.survey()
    }

    fn job<'j>(&'j self, split: &'j Split) -> Result<Job<'j>> {
        Job::new(&self.model, &self.options, split, None, split.len())
    }

    fn run<T>(&self, split: &Split, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        let forms = split.columns().map(|column| (column.shape().to_vec(), column.dtype())).collect();
        let purpose = (split.len(), forms, self.model.statistics_for(split.inputs().shape())?);
        let mut open = lock(&self.open);
        // A plan for other data is dropped before the new one takes its memory.
        let mut runner = match open.take().filter(|(known, _)| *known == purpose) {
            Some((_, runner)) => runner.check(split).map(|()| runner)?,
            None => self.job(split).and_then(|job| Runner::open(&job, job.plan()?, [None, Some(split)]))?,
        };
        runner.refresh(&self.model)?;
        let result = work(&mut runner)?;
        *open = Some((purpose, runner));
        Ok(result)
    }

    fn options(&mut self) -> &mut Options {
        self.open = Mutex::default();
        &mut self.options
    }
}

/// [`Predictor::predict`], for a split. Any targets are ignored.
pub fn predict_split(predictor: &Predictor, split: &Split) -> Result<Tensor> {
    let split = &data::without_targets(split);
    let (_, outputs) = predictor.run(split, |runner| runner.evaluate(split, true))?;
    outputs.ok_or_else(|| error!(Invalid, "the plan keeps no outputs"))
}

/// As [`predict_split`], but nothing is gathered: `each` gets every batch's outputs, in order, with its count of samples,
/// and tells whether to go on.
pub fn predict_batches(
    predictor: &Predictor,
    split: &Split,
    mut each: impl FnMut(&[f32], usize) -> Result<bool>,
) -> Result<()> {
    let split = &data::without_targets(split);
    predictor.run(split, |runner| runner.stream(split, Some(&mut each))).map(drop)
}
