//! A job's report.

use std::cell::Ref;

use tare_core::plan::{MemoryReport, MemoryRow};
use tare_core::{Bytes, Param, Result, param};

use super::job::{Job, Ports};
use crate::step::budget::SMALLEST_TILE;
use crate::step::describe;
use crate::step::work::{Body, Choice, Planned, Work};
use crate::{Answer, Optimizer};

/// What a job has on the host besides the model.
#[derive(Clone, Copy, Default)]
pub(super) struct Keeping {
    pub data_bytes: usize,
    pub resumed_bytes: usize,
    /// The best epoch's weights.
    pub best: bool,
    /// For its result: the test outputs, and the optimizer's state.
    pub outputs: bool,
    pub state: bool,
}

impl Work<'_, Job<'_>> {
    fn optimizer(&self) -> Option<Ref<'_, Optimizer>> {
        self.body.training.map(|training| training.optimizer.borrow())
    }

    /// The optimizer's state, once the step has been recorded.
    pub fn state_bytes(&self) -> usize {
        let Some(optimizer) = self.optimizer() else { return 0 };
        param::bytes(self.body.model.parameters().iter().flat_map(|weight| optimizer.state_of(weight)))
    }

    /// All that a run holds on the host and that grows with the model or the data.
    fn host_rows(&self, Planned { plan, ports, choice, .. }: &Planned<Ports>) -> Vec<MemoryRow> {
        let Job { model, test_len, keeping, .. } = self.body;
        let Keeping { data_bytes, resumed_bytes, best, outputs, state } = keeping;
        let only = |is_held: bool, bytes: usize| if is_held { bytes } else { 0 };
        let weights = param::bytes(model.values().map(|(_, value)| value));
        let averages = self.optimizer().is_some_and(|optimizer| optimizer.averages());
        let sample = ports.outputs.as_ref().map_or(0, |(_, shape)| shape.iter().product::<usize>() * size_of::<f32>());
        // A sample's place in the order and in its split, label and checksum; a step's rate; a test sample's answer.
        let lists = (self.epoch_len() + test_len) * size_of::<[u32; 4]>()
            + self.epoch_steps() * size_of::<f64>()
            + test_len * size_of::<Answer>();
        let kept = only(outputs, sample.saturating_mul(test_len));
        describe::rows([
            ("the data", data_bytes),
            ("the order of the samples, and the answers", only(!self.body.is_benchmark, lists)),
            ("the model's own weights", weights),
            ("the best epoch's weights", only(best, weights)),
            ("the average of the weights", only(averages, weights)),
            ("the state to resume from", resumed_bytes),
            ("the optimizer's state in the result", only(state, self.state_bytes())),
            ("the outputs", kept.saturating_add(sample.saturating_mul(choice.micro_batch.min(test_len)))),
            (describe::PINNED, plan.pinned_bytes(if choice.resident { &[] } else { &ports.test.columns })),
        ])
    }

    pub fn report(&self, planned: &Planned<Ports>) -> MemoryReport {
        let mut report = describe::report(self, planned, &self.arguments());
        report.host.extend(self.host_rows(planned));
        let one_batch = (self.batch < self.body.options.batch_size)
            .then(|| format!("There are only {} samples, so they make one batch.", self.batch));
        let leftover = self.unusable_leftover().map(|cause| {
            format!("The one sample that is left after each epoch's full batches is skipped, because of {cause}.")
        });
        report.notes.splice(..0, one_batch.into_iter().chain(leftover));
        report
    }

    /// The report of a plan that is not to be run, with the largest batch that fits the budget. Finding that takes many
    /// plans, so a run does not wait for it.
    pub fn survey(&self) -> Result<MemoryReport> {
        let mut report = self.report(&self.plan()?);
        let Some(Bytes(budget)) = self.options.budget else { return Ok(report) };
        let is_split = report.micro_batch_size < self.part();
        report.largest_batch_size = self.largest_whole_batch(budget);
        let two = self.with_batch(2);
        let fits_singly = || two.fits(Choice { micro_batch: 1, ..two.lean(SMALLEST_TILE) }, budget);
        let splits = self.splittable().is_ok() && (is_split || fits_singly());
        report.notes.extend(report.largest_batch_size.map(|largest| {
            let larger = match splits {
                _ if largest == self.body.largest_useful_batch() => ", which is all of the data",
                true if self.body.is_benchmark => "; larger ones fit as micro-batches, while their data does",
                true => "; any larger one fits as micro-batches",
                false => "",
            };
            format!("The largest batch that fits the budget whole is {largest}{larger}.")
        }));
        Ok(report)
    }

    fn arguments(&self) -> [(&'static str, String); 4] {
        let len = |parameter: &Param| parameter.shape().iter().copied().fold(1, usize::saturating_mul);
        let parameters = self.body.model.parameters().iter().map(len).fold(0, usize::saturating_add);
        let inputs = self.body.data.inputs();
        let shape = inputs.shape().iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let counts = [self.train_len(), self.body.test_len];
        let counts = counts.iter().filter(|&&len| len > 0).map(usize::to_string).collect::<Vec<_>>().join(" + ");
        [
            ("model", format!("of {parameters} parameters")),
            ("batch size", self.batch.to_string()),
            ("optimizer", self.optimizer().map_or("none".into(), |optimizer| optimizer.name())),
            ("data", format!("{counts} samples of {shape} {:?}", inputs.dtype()).to_lowercase()),
        ]
    }
}
