//! The options of a planned step.

use std::cell::{OnceCell, RefCell};

use tare_core::{Device, Ranks, Result, Tensor, ensure};

use super::budget::Budgeted;
use super::closure::Closure;
use super::shapes::list;
use super::work::{PlanOptions, Splitting};
use super::{InputShapes, Step, describe};

/// Plans a [`Step`] with options.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StepBuilder {
    options: PlanOptions,
    seed: u64,
}

impl StepBuilder {
    plan_options!();

    /// The seed of the random tensors and of dropout; 0 by default. Each run draws from this and its own number.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Shares each batch among these ranks. Each gives [`Step::run`] the same, whole batch, works on its own part, and
    /// has the results of the whole. Unless it is given a device, each takes [its own](Ranks::own).
    pub fn distributed(mut self, ranks: &Ranks) -> Self {
        self.options.ranks = ranks.clone();
        self
    }

    /// As [`Step::new`].
    pub fn build<Results: IntoIterator<Item = Tensor>>(
        self,
        inputs: impl Into<InputShapes>,
        mut step: impl FnMut(&[Tensor]) -> Result<Results>,
    ) -> Result<Step> {
        let shapes = inputs.into();
        shapes.check()?;
        let can_deal = self.options.ranks.count() == 1 || shapes.has_rows(0);
        ensure!(can_deal, Invalid, "ranks cannot share this step: its first input must have a row for each sample");
        let device = self.options.device_or(|| shapes.device.unwrap_or_else(Device::auto))?;
        let body = RefCell::new(|inputs: &[Tensor]| Ok(step(inputs)?.into_iter().collect()));
        let work = Closure {
            options: &self.options,
            device,
            shapes,
            body: &body,
            splitting: Splitting::new(),
            sharing: OnceCell::new(),
        };
        let planned = work.plan()?;
        let mut report = describe::report(&work, &planned, &[("a step on", list(&work.shapes.forms))]);
        let values = tare_core::param::bytes(planned.ports.used.iter().map(|used| &used.parameter));
        report.host.extend(describe::rows([(
            "the weights and any optimizer's state, once they are read or the step ends",
            values,
        )]));
        Ok(Step {
            planned,
            shapes: work.shapes,
            device,
            report,
            seed: self.seed,
            steps: 0,
            open: None,
            last: None,
            options: self.options.clone(),
        })
    }

    pub(crate) fn plan_options(&mut self) -> &mut PlanOptions {
        &mut self.options
    }
}
