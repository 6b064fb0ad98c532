//! The options of a planned step.

use std::cell::RefCell;

use tare_core::{Device, Ranks, Result, Tensor, ensure, param};

use super::closure::Closure;
use super::shapes::list;
use super::work::{PlanOptions, Work};
use super::{InputShapes, Step, describe};

const OWN_VALUES: &str = "the weights and any optimizer's state, once they are read or the step ends";

/// Plans a [`Step`] with options.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StepBuilder {
    pub(super) options: PlanOptions,
    pub(super) seed: u64,
}

impl StepBuilder {
    plan_options!();

    setters! {
        /// The seed of the random tensors and of dropout; 0 by default. Each run draws from this and its own number.
        seed: u64 => seed;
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
        let code = RefCell::new(|inputs: &[Tensor]| Ok(step(inputs)?.into_iter().collect()));
        let work = Work::new(Closure { shapes: &shapes, code: &code }, &self.options, device, shapes.batch());
        let planned = work.plan()?;
        let mut report = describe::report(&work, &planned, &[("a step on", list(&shapes.forms))]);
        let values = param::bytes(planned.ports.used.iter().map(|used| &used.parameter));
        report.host.extend(describe::rows([(OWN_VALUES, values)]));
        Ok(Step { settings: self, planned, shapes, device, report, steps: 0, open: None, last: None })
    }

    pub(crate) fn plan_options(&mut self) -> &mut PlanOptions {
        &mut self.options
    }
}
