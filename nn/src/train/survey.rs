//! A job's report.

use tare_core::plan::MemoryReport;
use tare_core::{Bytes, Param, Result};

use super::job::{Job, Ports};
use crate::step::budget::{Budgeted, SMALLEST_TILE};
use crate::step::describe;
use crate::step::work::{Choice, Planned, Work};

impl Job<'_> {
    pub fn report(&self, planned: &Planned<Ports>) -> MemoryReport {
        let mut report = describe::report(self, planned, &self.arguments());
        report.host.extend((self.host_bytes > 0).then(|| ("the data", self.host_bytes).into()));
        let one_batch = (self.batch < self.options.batch_size)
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
        let Some(Bytes(budget)) = self.options.plan.budget else { return Ok(report) };
        let is_coupled = self.splittable().is_err();
        let is_split = report.micro_batch_size < self.part();
        report.largest_batch_size = self.largest_whole_batch(budget, is_coupled);
        let two = self.with_batch(2);
        let splits =
            !is_coupled && (is_split || two.fits(Choice { micro_batch: 1, ..two.lean(SMALLEST_TILE) }, budget));
        report.notes.extend(report.largest_batch_size.map(|largest| {
            let larger = match splits {
                _ if largest == self.largest_useful_batch() => ", which is all of the data",
                true if self.is_benchmark() => "; larger ones fit as micro-batches, while their data does",
                true => "; any larger one fits as micro-batches",
                false => "",
            };
            format!("The largest batch that fits the budget whole is {largest}{larger}.")
        }));
        Ok(report)
    }

    fn arguments(&self) -> [(&'static str, String); 4] {
        let len = |parameter: &Param| parameter.shape().iter().copied().fold(1, usize::saturating_mul);
        let parameters = self.model.parameters().iter().map(len).fold(0, usize::saturating_add);
        let inputs = self.form.inputs();
        let shape = inputs.shape().iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let counts = [self.training.map_or(0, |training| training.len), self.test_len];
        let counts = counts.iter().filter(|&&len| len > 0).map(usize::to_string).collect::<Vec<_>>().join(" + ");
        [
            ("model", format!("of {parameters} parameters")),
            ("batch size", self.batch.to_string()),
            ("optimizer", self.training.map_or("none".into(), |training| training.optimizer.borrow().name())),
            ("data", format!("{counts} samples of {shape} {:?}", inputs.dtype()).to_lowercase()),
        ]
    }
}
