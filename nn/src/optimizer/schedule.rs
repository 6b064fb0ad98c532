//! How the learning rate changes through a run.

use std::f64::consts::PI;
use std::fmt;
use std::str::FromStr;

use tare_core::{Error, Result, error};

/// How the learning rate changes from step to step. It parses from `constant`, `cosine` and `one-cycle`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// The optimizer's rate throughout.
    #[default]
    Constant,
    /// From the optimizer's rate to 0, as PyTorch's `CosineAnnealingLR`.
    Cosine,
    /// From 1/25 of the optimizer's rate up to all of it over 30% of the steps, then down to 1/250,000 of it: PyTorch's
    /// `OneCycleLR` with `cycle_momentum=False`. Momentum is not cycled.
    OneCycle,
}

impl Schedule {
    /// What the rate is multiplied by at `step`, counted from 0, in a run of `steps`.
    pub fn factor(self, step: usize, steps: usize) -> f64 {
        let (step, steps) = (step as f64, steps.max(1) as f64);
        let ease = |from: f64, to: f64, done: f64| to + (from - to) * (1.0 + (PI * done.min(1.0)).cos()) / 2.0;
        let (start, top) = (1.0 / 25.0, 0.3 * steps - 1.0);
        match self {
            Self::Constant => 1.0,
            Self::Cosine => ease(1.0, 0.0, step / steps),
            Self::OneCycle if step < top => ease(start, 1.0, step / top),
            Self::OneCycle => ease(1.0, start / 1e4, (step - top) / (steps - 1.0 - top)),
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Constant => "constant",
            Self::Cosine => "cosine",
            Self::OneCycle => "one-cycle",
        })
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Constant, Self::Cosine, Self::OneCycle].into_iter().find(|known| known.to_string() == text);
        known.ok_or_else(|| error!(Invalid, "'{text}' is not a schedule; write constant, cosine or one-cycle"))
    }
}
