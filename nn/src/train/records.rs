//! What a run tells of itself, and what it leaves behind.

use std::fmt;
use std::ops::Deref;

use tare_core::plan::MemoryReport;
use tare_core::{Bytes, Floats, Result, Tensor, error};

use super::Predictor;
use super::job::Options;
use crate::Model;
use crate::evaluation::Answers;

/// How a model did on some samples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The mean loss; for one with class weights or ignored labels, the weighted mean over all the samples.
    pub loss: f64,
    /// The share of right answers, from 0 to 1, if the output is `[N, classes, ..]` and the targets are labels
    /// `[N, ..]`. Each position or pixel counts, but not one whose label the loss ignores.
    pub accuracy: Option<f64>,
    /// The number of samples.
    pub samples: usize,
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loss {:.4}", self.loss)?;
        self.accuracy.map_or(Ok(()), |accuracy| write!(f, ", accuracy {:.2}%", 100.0 * accuracy))
    }
}

/// One pass over the training data. It prints as one line.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// Counted from 1.
    pub number: usize,
    /// The steps of the whole run so far.
    pub steps: usize,
    /// False if the step limit or the stop flag cut it short.
    pub complete: bool,
    /// Over its batches, each as it was before its own step.
    pub train: Metrics,
    /// On the test data after it, unless there is none or the stop flag was raised.
    pub test: Option<Metrics>,
    /// The rate of its last step.
    pub learning_rate: f64,
    /// The time that it took, evaluation included.
    pub seconds: f64,
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let test = self.test.map(|test| format!("; test {test}")).unwrap_or_default();
        write!(f, "epoch {}: train {}{test}; {:.2} s", self.number, self.train, self.seconds)
    }
}

/// How far a run has come, as the device last told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The epoch under way, counted from 1.
    pub epoch: usize,
    /// The epochs that were asked for.
    pub epochs: usize,
    /// The steps done, those before a resume included.
    pub step: usize,
    /// The step at which the run will end.
    pub steps: usize,
    /// The samples that this call to `fit` has trained on.
    pub samples: usize,
    /// `samples` over the time since its first step.
    pub samples_per_second: f64,
    /// The mean loss of this epoch so far.
    pub loss: f64,
    /// The accuracy of this epoch so far, if the model classifies.
    pub accuracy: Option<f64>,
    /// The measured peak on the device.
    pub memory: Bytes,
}

/// All that a run needs to go on bit for bit: weights, optimizer state, and its place, even within an epoch. The
/// shuffle, the augmentation and dropout's masks follow from the seed and that place.
///
/// The state that `on_checkpoint` is lent reads the optimizer's state from the run's own memory, so saving it takes
/// none. A clone of it is a copy on the host.
#[derive(Clone, Default, PartialEq)]
pub struct TrainingState {
    pub(crate) steps: usize,
    /// Of the epoch under way.
    pub(crate) totals: [f64; 3],
    pub(crate) history: Vec<Epoch>,
    /// The place there of the best complete epoch.
    pub(crate) leader: Option<usize>,
    /// What must be the same for the place to mean the same.
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) weights: Vec<(String, Floats)>,
    pub(crate) moments: Vec<(String, Vec<Floats>)>,
    /// The weights of the best complete epoch, if they are kept.
    pub(crate) best: Vec<(String, Floats)>,
}

impl TrainingState {
    /// The steps done.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The epochs so far. An incomplete last one is replaced when the run goes on.
    pub fn history(&self) -> &[Epoch] {
        &self.history
    }

    /// With all its values on the host.
    pub(crate) fn held(mut self) -> Result<Self> {
        let weights = self.weights.iter_mut().chain(&mut self.best).map(|(_, values)| values);
        weights.chain(self.moments.iter_mut().flat_map(|(_, moments)| moments)).try_for_each(Floats::hold)?;
        Ok(self)
    }

    pub(crate) fn host_bytes(&self) -> usize {
        let weights = self.weights.iter().chain(&self.best).map(|(_, values)| values);
        weights.chain(self.moments.iter().flat_map(|(_, moments)| moments)).map(Floats::host_bytes).sum()
    }

    pub(crate) fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Notes the steps that each piece of an optimizer's state has seen, which is fewer if its weight was frozen a
    /// while.
    pub(crate) fn set_ages(&mut self, ages: Vec<u64>) {
        self.set_numbers(AGES, &ages);
    }

    /// Those `count` numbers. A state that has none has seen every step.
    pub(crate) fn ages(&self, count: usize) -> Result<Vec<u64>> {
        Ok(self.numbers(AGES, count)?.unwrap_or(vec![self.steps as u64; count]))
    }

    /// Keeps whole numbers among the settings, which older files lack.
    pub(super) fn set_numbers(&mut self, name: &str, numbers: &[u64]) {
        let text = numbers.iter().map(u64::to_string).collect::<Vec<_>>().join(" ");
        match self.settings.iter_mut().find(|(known, _)| known == name) {
            Some((_, value)) => *value = text,
            None => self.settings.push((name.into(), text)),
        }
    }

    pub(super) fn numbers(&self, name: &str, count: usize) -> Result<Option<Vec<u64>>> {
        let parse = |text: &str| {
            let numbers: Option<Vec<u64>> = text.split_whitespace().map(|number| number.parse().ok()).collect();
            numbers.filter(|numbers| numbers.len() == count).ok_or_else(|| error!(Data, "the saved {name} are damaged"))
        };
        self.setting(name).map(parse).transpose()
    }
}

const AGES: &str = "optimizer steps";

impl fmt::Debug for TrainingState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TrainingState(after {} steps, {:?})", self.steps, self.settings)
    }
}

/// The result of [`Trainer::fit`](super::Trainer::fit). It dereferences to its model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trained {
    /// The model, which now has the [`Description`](crate::data::Description) of its data.
    pub model: Model,
    /// The plan, with what was measured.
    pub report: MemoryReport,
    /// What [`Trainer::resume`](super::Trainer::resume) takes.
    pub state: TrainingState,
    /// How the final weights do on the test data, unless there is none or the run was interrupted.
    pub test: Option<Metrics>,
    /// With `test`, a classifier's logits `[test samples, classes]`, on the CPU, unless they are not
    /// [kept](super::Trainer::keep_test_outputs).
    pub test_outputs: Option<Tensor>,
    /// Whether the stop flag ended the run early.
    pub interrupted: bool,
    /// With `test`, a classifier's answers.
    pub(crate) answers: Option<Answers>,
    pub(super) options: Options,
}

impl Trained {
    /// The epochs of the whole run, those before a resume included.
    pub fn history(&self) -> &[Epoch] {
        self.state.history()
    }

    /// The steps of the whole run.
    pub fn steps(&self) -> usize {
        self.state.steps()
    }

    /// A predictor with the trainer's device, precision, batch size, budget and loss.
    pub fn predictor(&self) -> Predictor {
        Predictor::with_options(self.model.clone(), self.options.clone())
    }
}

impl Deref for Trained {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}
