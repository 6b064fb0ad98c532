//! How a trainer's learning rate changes. The factors of all its options are multiplied.

use tare_core::{Result, ensure};

use super::Trainer;
use crate::Schedule;

#[derive(Default)]
pub(super) struct Pace<'a> {
    schedule: Schedule,
    warmup: usize,
    /// Epochs, and the factor after each such stretch.
    decay: Option<(usize, f64)>,
    custom: Option<Box<dyn Fn(usize, usize) -> f64 + Send + Sync + 'a>>,
}

impl<'a> Trainer<'a> {
    setters! {
        /// How the learning rate changes. It spans the epochs given to [`fit`](Self::fit), whatever the step limit.
        schedule: Schedule => pace.schedule;
        /// Raises the rate evenly over this many steps at the start, from `1 / warmup` of what it would be to all of
        /// it.
        warmup: usize => pace.warmup;
    }

    /// Multiplies the rate by `factor` each time that `epochs` more have passed, as PyTorch's `StepLR`.
    pub fn step_decay(mut self, epochs: usize, factor: f64) -> Self {
        self.pace.decay = Some((epochs, factor));
        self
    }

    /// Multiplies the rate by `factor(step, steps)`, where `step` is counted from 0 in a run of `steps`. It is asked
    /// for all of an epoch's steps before that epoch begins.
    pub fn schedule_with(mut self, factor: impl Fn(usize, usize) -> f64 + Send + Sync + 'a) -> Self {
        self.pace.custom = Some(Box::new(factor));
        self
    }
}

impl Pace<'_> {
    /// What the rate is multiplied by at `step`.
    pub fn factor(&self, step: usize, epoch_steps: usize, epochs: usize) -> Result<f64> {
        let steps = epochs.saturating_mul(epoch_steps);
        let mut factor = self.schedule.factor(step, steps);
        if step < self.warmup {
            factor *= (step + 1) as f64 / self.warmup as f64;
        }
        let is_factor = |factor: f64| (0.0..f64::INFINITY).contains(&factor);
        if let Some((stretch, decay)) = self.decay {
            let needs = "step decay needs 1 epoch or more and a factor from 0 on";
            ensure!(stretch > 0 && is_factor(decay), Invalid, "{needs}, not {stretch} and {decay}");
            factor *= decay.powf((step / epoch_steps / stretch) as f64);
        }
        factor *= self.custom.as_ref().map_or(1.0, |custom| custom(step, steps));
        let needs = "the schedule's factor must be finite and at least 0";
        ensure!(is_factor(factor), Invalid, "{needs}, but is {factor} at step {step}");
        Ok(factor)
    }
}
