//! Evaluation and prediction.

use std::ops::{Range, RangeInclusive};
use std::sync::Mutex;

use tare_core::plan::MemoryReport;
use tare_core::{DType, Result, Tensor, ensure, error, lock};

use super::Metrics;
use super::job::{Job, Options};
use super::runner::Runner;
use super::survey::Keeping;
use crate::Model;
use crate::data::{self, Dataset, Split, Values};

/// A plan for any number of samples has batches up to this large, until a call brings more.
const FIRST_CAPACITY: usize = 128;

/// Runs a model in evaluation mode, a batch at a time, under a plan of its own that holds no gradients.
///
/// It keeps its plan's memory for the next call, and notices when the weights change. The first plan is for just the
/// samples of the first call; once their number varies, one more plan serves every number. Threads may share one,
/// and then take turns within its budget; to run side by side, each makes its own from the same model.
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
    open: Mutex<Option<Open>>,
    on_plan: Option<fn(&MemoryReport)>,
}

/// The form of each column, and the input's statistics.
type Purpose = (Vec<(Vec<usize>, DType)>, Option<[Vec<f32>; 2]>);

/// A plan that has its memory, and what it was made for.
struct Open {
    runner: Runner,
    purpose: Purpose,
    /// The numbers of samples that it serves.
    lens: RangeInclusive<usize>,
    /// Whether no plan can serve any number, because the samples of a batch meet.
    is_exact_only: bool,
}

impl Predictor {
    /// Takes a [`Module`](crate::Module), or a [`Model`] or a reference to one.
    pub fn new(model: impl Into<Model>) -> Self {
        Self::with_options(model.into(), Options::default())
    }

    pub(super) fn with_options(model: Model, options: Options) -> Self {
        Self { model, options, open: Mutex::default(), on_plan: None }
    }

    job_options!();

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
        let data = data.for_evaluation(&self.model)?;
        self.job(data.evaluated(), data::host_bytes(&data)).into_work()?.survey()
    }

    fn job<'j>(&'j self, split: &'j Split, data_bytes: usize) -> Job<'j> {
        Job { keeping: Keeping { data_bytes, ..Keeping::default() }, ..Job::new(&self.model, &self.options, split) }
    }

    pub(crate) fn run<T>(&self, split: &Split, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        let forms = split.columns().map(|column| (column.shape().to_vec(), column.dtype())).collect();
        let purpose = (forms, self.model.statistics_for(split.inputs().shape())?);
        let mut slot = lock(&self.open);
        let is_current =
            |open: &Open| open.purpose == purpose && open.runner.session.plan().broken_assumption().is_none();
        let mut open = match slot.take().filter(is_current) {
            Some(open) if open.lens.contains(&split.len()) => open,
            earlier => {
                // The earlier plan is dropped before the new one takes its memory.
                let is_exact_only = earlier.map(|open| open.is_exact_only);
                let is_worth_trying = is_exact_only == Some(false) && split.targets().is_none();
                let general = is_worth_trying.then(|| self.open(split, true).ok()).flatten();
                let is_exact_only = is_exact_only == Some(true) || is_worth_trying && general.is_none();
                let (runner, lens) = general.map_or_else(|| self.open(split, false), Ok)?;
                Open { runner, purpose, lens, is_exact_only }
            }
        };
        let outcome = open.runner.check(split).and_then(|()| {
            open.runner.session.load_parameters()?;
            work(&mut open.runner)
        });
        // A split step that failed halfway has left sums behind.
        *slot = (outcome.is_ok() || !open.runner.ports.test.programs.is_split()).then_some(open);
        outcome
    }

    /// A plan for the samples of `split` or for `any_len`, and the numbers of samples that it serves.
    fn open(&self, split: &Split, any_len: bool) -> Result<(Runner, RangeInclusive<usize>)> {
        let test_len = if any_len { split.len().next_power_of_two().max(FIRST_CAPACITY) } else { split.len() };
        let work = Job { test_len, any_len, ..self.job(split, data::bytes_of(split)) }.into_work()?;
        let planned = work.plan()?;
        self.on_plan.iter().for_each(|tell| tell(&work.report(&planned)));
        let most = if work.batch < self.options.batch_size { test_len } else { usize::MAX };
        Ok((Runner::open(&work, planned)?, if any_len { 1..=most } else { test_len..=test_len }))
    }

    fn options(&mut self) -> &mut Options {
        self.open = Mutex::default();
        &mut self.options
    }
}

/// Has `tell` called with each plan before it takes its memory.
pub fn on_plan(predictor: Predictor, tell: fn(&MemoryReport)) -> Predictor {
    Predictor { on_plan: Some(tell), ..predictor }
}

/// [`Predictor::predict`], for a split. Any targets are ignored.
pub fn predict_split(predictor: &Predictor, split: &Split) -> Result<Tensor> {
    let split = &data::without_targets(split);
    let tested = predictor.run(split, |runner| runner.evaluate(split, None, true))?;
    tested.outputs.ok_or_else(|| error!(Invalid, "the plan keeps no outputs"))
}

/// As [`predict_split`], but nothing is gathered: `each` gets every batch's outputs, in order, with its count of
/// samples, and tells whether to go on.
pub fn predict_batches(
    predictor: &Predictor,
    split: &Split,
    mut each: impl FnMut(&[f32], usize) -> Result<bool>,
) -> Result<()> {
    let split = &data::without_targets(split);
    let mut each = |outputs: &[f32], samples: Range<usize>| each(outputs, samples.len());
    predictor.run(split, |runner| runner.stream(split, Some(&mut each))).map(drop)
}
