//! What a run tells of itself, and what it leaves behind.

use std::fmt;
use std::ops::Deref;

use tare_core::plan::MemoryReport;
use tare_core::{Bytes, Result, Tensor, error};

use super::Predictor;
use super::job::Options;
use super::runner::Totals;
use crate::Model;

/// How a model did on some samples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The mean loss.
    pub loss: f64,
    /// The share of right answers, from 0 to 1, if the output is `[N, classes]` and the targets are labels.
    pub accuracy: Option<f64>,
    /// The number of samples.
    pub samples: usize,
}

impl Metrics {
    pub(super) fn of([loss, right, samples]: Totals, scored: bool) -> Self {
        let count = samples.max(1.0);
        Self { loss: loss / count, accuracy: scored.then_some(right / count), samples: samples as usize }
    }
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
#[derive(Clone, Default, PartialEq)]
pub struct TrainingState {
    pub(crate) steps: usize,
    /// Of the epoch under way.
    pub(crate) totals: Totals,
    pub(crate) history: Vec<Epoch>,
    /// What must be the same for the place to mean the same.
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) weights: Vec<(String, Vec<f32>)>,
    pub(crate) moments: Vec<(String, Vec<Vec<f32>>)>,
    /// The weights of the best complete epoch, if they are kept.
    pub(crate) best: Vec<(String, Vec<f32>)>,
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

    pub(crate) fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Notes the steps that each piece of an optimizer's state has seen, which is fewer if its weight was frozen a while.
    pub(crate) fn set_ages(&mut self, ages: Vec<u64>) {
        self.settings.retain(|(name, _)| name != AGES);
        self.settings.push((AGES.into(), ages.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")));
    }

    /// Those `count` numbers. A state that has none has seen every step.
    pub(crate) fn ages(&self, count: usize) -> Result<Vec<u64>> {
        let Some(ages) = self.setting(AGES) else { return Ok(vec![self.steps as u64; count]) };
        let ages: Option<Vec<u64>> = ages.split_whitespace().map(|age| age.parse().ok()).collect();
        ages.filter(|ages| ages.len() == count).ok_or_else(|| error!(Data, "the saved counts of {AGES} are damaged"))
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
    /// With `test`, a classifier's logits `[test samples, classes]`, on the CPU.
    pub test_outputs: Option<Tensor>,
    /// Whether the stop flag ended the run early.
    pub interrupted: bool,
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
