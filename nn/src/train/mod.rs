//! Planned steps: training, evaluation and prediction.
//!
//! A `Job` says what is to be run, `budget` chooses how, and a `Runner` feeds the resulting plan with data.

/// The options that a trainer and a predictor share, as methods on a type with an `options` method.
macro_rules! plan_options {
    () => {
        /// Where to run; [`Device::auto`](tare_core::Device::auto) by default. Planning does not open it.
        pub fn device(mut self, device: tare_core::Device) -> Self {
            self.options().device = Some(device);
            self
        }

        /// The GPU's arithmetic; `Tf32` by default.
        pub fn precision(mut self, precision: tare_core::Precision) -> Self {
            self.options().precision = precision;
            self
        }

        /// The samples in a batch; 100 by default.
        pub fn batch_size(mut self, batch_size: usize) -> Self {
            self.options().batch_size = batch_size;
            self
        }

        /// A hard limit on the plan. The planner meets it and notes how in the report, or refuses before anything is
        /// allocated.
        pub fn memory_budget(mut self, budget: tare_core::Bytes) -> Self {
            self.options().budget = Some(budget);
            self
        }

        /// Whether every convolution takes the general path, im2col and a matrix product, rather than a fast one.
        pub fn im2col(mut self, im2col: bool) -> Self {
            self.options().im2col = im2col;
            self
        }

        /// The loss. By default it is cross-entropy for class labels, and the mean squared error for other targets.
        pub fn loss(mut self, loss: crate::Loss) -> Self {
            self.options().loss = Some(loss);
            self
        }
    };
}

mod benchmark;
mod best;
mod budget;
mod fit;
mod job;
mod predictor;
mod records;
mod runner;
mod trainer;

pub use benchmark::{Benchmark, Inspect};
pub use predictor::{Predictor, predict_batches, predict_split};
pub use records::{Epoch, Metrics, Progress, Trained, TrainingState};
pub use trainer::Trainer;
