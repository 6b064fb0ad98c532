//! Training, evaluation and prediction, as planned steps.
//!
//! A `Job` is the work to plan, and a `Runner` feeds the resulting plan with data.

/// The options that a trainer and a predictor share, as methods on a type with an `options` method.
macro_rules! job_options {
    () => {
        crate::step::plan_options!();

        fn plan_options(&mut self) -> &mut crate::step::work::PlanOptions {
            &mut self.options().plan
        }

        /// The samples in a batch; 100 by default.
        pub fn batch_size(mut self, batch_size: usize) -> Self {
            self.options().batch_size = batch_size;
            self
        }

        /// The loss. By default it is cross-entropy for class labels, and the mean squared error for other targets.
        pub fn loss(mut self, loss: impl Into<crate::Loss>) -> Self {
            self.options().loss = Some(loss.into());
            self
        }
    };
}

mod benchmark;
mod best;
mod draws;
mod fit;
mod job;
mod pace;
mod predictor;
mod records;
mod runner;
mod snapshot;
mod survey;
mod together;
mod totals;
mod trainer;

pub use benchmark::{Benchmark, Inspect, InspectStep};
pub use predictor::{Predictor, on_plan, predict_batches, predict_split};
pub use records::{Epoch, Metrics, Progress, Trained, TrainingState};
pub use trainer::Trainer;
