//! The options of a planned step.

use std::cell::RefCell;

use tare_core::{Device, Result, Tensor};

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

    /// As [`Step::new`].
    pub fn build<Results: IntoIterator<Item = Tensor>>(
        self,
        inputs: impl Into<InputShapes>,
        mut step: impl FnMut(&[Tensor]) -> Result<Results>,
    ) -> Result<Step> {
        let shapes = inputs.into();
        shapes.check()?;
        let device = self.options.device.or(shapes.device).unwrap_or_else(Device::auto);
        let body = RefCell::new(|inputs: &[Tensor]| Ok(step(inputs)?.into_iter().collect()));
        let work = Closure { options: &self.options, device, shapes, body: &body, splitting: Splitting::new() };
        let planned = work.plan()?;
        let report = describe::report(&work, &planned, &[("a step on", list(&work.shapes.forms))]);
        Ok(Step {
            planned,
            shapes: work.shapes,
            device,
            report,
            seed: self.seed,
            checking: self.options.checking,
            steps: 0,
            open: None,
            last: None,
        })
    }

    pub(crate) fn plan_options(&mut self) -> &mut PlanOptions {
        &mut self.options
    }
}
