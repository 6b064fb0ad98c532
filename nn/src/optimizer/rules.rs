//! What each optimizer does to one parameter, as tensor code, with PyTorch's formulas.

use tare_core::trace::{Timing, number};
use tare_core::{Param, Result, Tensor, blend, ensure, flush, param};

use super::rates::Rate;

/// Optimizer state below this becomes zero. A moment that only decays would otherwise end among the subnormal numbers,
/// on which arithmetic can be a hundred times slower; the margin keeps its products with the rates normal too.
const NEGLIGIBLE: f32 = 1e-32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rule {
    Sgd {
        momentum: f64,
    },
    Adam {
        betas: [f64; 2],
        eps: f64,
        /// Whether weight decay shrinks the weight (AdamW) rather than joining the gradient.
        decoupled: bool,
    },
}

/// One parameter's part in a step.
pub(super) struct Turn<'a> {
    /// The weight, then its state.
    pub parameters: &'a [Param],
    pub gradient: &'a Tensor,
    /// What clipping multiplies the gradient by.
    pub scale: Option<&'a Tensor>,
    pub rate: &'a Rate,
    /// The rate as the device sees it, which a whole group shares.
    pub rate_now: &'a Tensor,
    pub weight_decay: f64,
}

impl Rule {
    /// The names of what it keeps for each parameter.
    pub fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Sgd { momentum: 0.0 } => &[],
            Self::Sgd { .. } => &["velocity"],
            Self::Adam { .. } => &["first moment", "second moment"],
        }
    }

    /// What its state and memory depend on.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sgd { momentum: 0.0 } => "sgd",
            Self::Sgd { .. } => "sgd with momentum",
            Self::Adam { decoupled: false, .. } => "adam",
            Self::Adam { .. } => "adamw",
        }
    }

    pub fn check(self) -> Result<()> {
        let share = |name: &str, share: f64| {
            ensure!((0.0..1.0).contains(&share), Invalid, "{name} must be from 0 to below 1, not {share}");
            Ok(())
        };
        match self {
            Self::Sgd { momentum } => share("the momentum", momentum),
            Self::Adam { betas, eps, .. } => {
                super::check_size("eps", eps)?;
                betas.into_iter().try_for_each(|beta| share("each beta", beta))
            }
        }
    }

    pub fn apply(self, turn: &Turn) -> Result<()> {
        match self {
            Self::Sgd { momentum } => turn.sgd(momentum as f32),
            Self::Adam { betas, eps, decoupled } => turn.adam(betas, eps as f32, decoupled),
        }
    }
}

impl Turn<'_> {
    /// The gradient, clipped, with this much of the weight added.
    fn gradient(&self, weight: &Tensor, decay: f64) -> Result<Tensor> {
        let clipped = self.scale.map_or(Ok(self.gradient.clone()), |scale| self.gradient * scale)?;
        if decay == 0.0 { Ok(clipped) } else { blend(&clipped, weight, [1.0, decay as f32]) }
    }

    fn sgd(&self, momentum: f32) -> Result<()> {
        param::update(self.parameters, self.gradient.device(), |values| {
            let weight = &values[0];
            let gradient = self.gradient(weight, self.weight_decay)?;
            let Some(velocity) = values.get(1) else { return Ok(vec![(weight - (self.rate_now * gradient)?)?]) };
            let velocity = flush(&blend(velocity, &gradient, [momentum, 1.0])?, NEGLIGIBLE)?;
            Ok(vec![(weight - (self.rate_now * &velocity)?)?, velocity])
        })
    }

    fn adam(&self, betas: [f64; 2], eps: f32, decoupled: bool) -> Result<()> {
        let device = self.gradient.device();
        let step = param::take_step(&self.parameters[1])?;
        let correction = move |beta: f64, timing: Timing| 1.0 - beta.powf(step(timing) as f64);
        // Without an epsilon to hide behind, even the least second moment matters.
        let floor = NEGLIGIBLE.min(eps * eps);
        param::update(self.parameters, device, |values| {
            let rate = self.rate.clone();
            let first = correction.clone();
            let second = correction.clone();
            let step_size = number(device, move |timing| (rate.at(timing) / first(betas[0], timing)) as f32)?;
            let stretch = number(device, move |timing| second(betas[1], timing).sqrt().recip() as f32)?;

            let gradient = self.gradient(&values[0], if decoupled { 0.0 } else { self.weight_decay })?;
            // `1 - beta` loses less to rounding than `beta` does.
            let towards = |old: &Tensor, new: &Tensor, beta: f64| blend(old, &(new - old)?, [1.0, (1.0 - beta) as f32]);
            let mean = flush(&towards(&values[1], &gradient, betas[0])?, NEGLIGIBLE)?;
            let square = flush(&towards(&values[2], &gradient.square()?, betas[1])?, floor)?;
            let direction = (&mean / ((square.sqrt()? * stretch)? + eps)?)?;
            let weight = match decoupled && self.weight_decay != 0.0 {
                true => (&values[0] * (1.0 - (self.rate_now * self.weight_decay as f32)?)?)?,
                false => values[0].clone(),
            };
            Ok(vec![(weight - (step_size * direction)?)?, mean, square])
        })
    }
}
