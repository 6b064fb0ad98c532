//! Evaluation and prediction.

use std::sync::Mutex;

use tare_core::plan::MemoryReport;
use tare_core::{DType, Result, Tensor, error, lock};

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
    model: Model,
    options: Options,
    open: Mutex<Option<(Purpose, Runner)>>,
}

/// What an open plan was made for: the number of samples, and the form of each column.
type Purpose = (usize, Vec<(Vec<usize>, DType)>);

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
        predict_split(self, &data::unlabelled(inputs.into())?)
    }

    /// The loss and accuracy on the test split, or on the training split of data that has no other.
    pub fn evaluate(&self, data: &Dataset) -> Result<Metrics> {
        Ok(self.run(evaluated(data))?.0)
    }

    /// The memory that [`evaluate`](Self::evaluate) will take.
    pub fn plan(&self, data: &Dataset) -> Result<MemoryReport> {
        self.job(evaluated(data))?.survey()
    }

    fn job<'j>(&'j self, split: &'j Split) -> Result<Job<'j>> {
        Job::new(&self.model, &self.options, split, None, split.len())
    }

    fn run(&self, split: &Split) -> Result<(Metrics, Option<Tensor>)> {
        let forms = split.columns().map(|column| (column.shape().to_vec(), column.dtype())).collect();
        let purpose = (split.len(), forms);
        let mut open = lock(&self.open);
        // A plan for other data is dropped before the new one takes its memory.
        let mut runner = match open.take().filter(|(known, _)| *known == purpose) {
            Some((_, runner)) => runner.check(split).map(|()| runner)?,
            None => self.job(split).and_then(|job| Runner::open(&job, job.plan()?, [None, Some(split)]))?,
        };
        runner.refresh(&self.model)?;
        let result = runner.evaluate(split, true)?;
        *open = Some((purpose, runner));
        Ok(result)
    }

    fn options(&mut self) -> &mut Options {
        self.open = Mutex::default();
        &mut self.options
    }
}

fn evaluated(data: &Dataset) -> &Split {
    data::test_split(data).unwrap_or(data::train_split(data))
}

/// [`Predictor::predict`], for a split. Any targets are ignored.
pub fn predict_split(predictor: &Predictor, split: &Split) -> Result<Tensor> {
    predictor.run(&data::without_targets(split))?.1.ok_or_else(|| error!(Invalid, "the plan keeps no outputs"))
}
