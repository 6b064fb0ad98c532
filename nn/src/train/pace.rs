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
    /// How the learning rate changes. It spans the epochs given to [`fit`](Self::fit), whatever the step limit.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.pace.schedule = schedule;
        self
    }

    /// Raises the rate evenly over the first `steps`, from `1 / steps` of what it would be to all of it.
    pub fn warmup(mut self, steps: usize) -> Self {
        self.pace.warmup = steps;
        self
    }

    /// Multiplies the rate by `factor` each time that `epochs` more have passed, as PyTorch's `StepLR`.
    pub fn step_decay(mut self, epochs: usize, factor: f64) -> Self {
        self.pace.decay = Some((epochs, factor));
        self
    }

    /// Multiplies the rate by `factor(step, steps)`, where `step` is counted from 0 in a run of `steps`. It is asked for
    /// all of an epoch's steps before that epoch begins.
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
        if let Some((stretch, decay)) = self.decay {
            let is_usable = stretch > 0 && (0.0..f64::INFINITY).contains(&decay);
            ensure!(
                is_usable,
                Invalid,
                "step decay needs 1 epoch or more and a factor from 0 on, not {stretch} and {decay}"
            );
            factor *= decay.powf((step / epoch_steps / stretch) as f64);
        }
        factor *= self.custom.as_ref().map_or(1.0, |custom| custom(step, steps));
        let is_usable = (0.0..f64::INFINITY).contains(&factor);
        ensure!(
            is_usable,
            Invalid,
            "the schedule's factor must be finite and at least 0, but is {factor} at step {step}"
        );
        Ok(factor)
    }
}
