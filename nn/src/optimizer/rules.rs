//! What each optimizer does to one parameter, as tensor code, with PyTorch's formulas.

use std::sync::Arc;

use tare_core::trace::{Timing, number};
use tare_core::{Param, Result, Tensor, blend, ensure, flush, param};

use super::custom::{Formula, Update};
use super::rates::Rate;
use super::{check_share, check_size};

/// Optimizer state below this becomes zero. A moment that only decays would otherwise end among the subnormal numbers,
/// on which arithmetic can be a hundred times slower; the margin keeps its products with the rates normal too.
const NEGLIGIBLE: f32 = 1e-32;

#[derive(Clone, Debug)]
pub(super) enum Rule {
    Sgd {
        momentum: f64,
        nesterov: bool,
    },
    RmsProp {
        alpha: f64,
        eps: f64,
        momentum: f64,
        centered: bool,
    },
    Custom(Formula),
    Adam {
        betas: [f64; 2],
        eps: f64,
        /// Whether weight decay shrinks the weight (AdamW) rather than joining the gradient.
        decoupled: bool,
    },
}

/// One parameter's part in a step.
pub(super) struct Turn<'a> {
    /// The weight, its rule's state, and last its running average if there is one.
    pub parameters: &'a [Param],
    /// The share of that average which a step keeps.
    pub average: Option<f64>,
    pub gradient: &'a Tensor,
    /// What clipping multiplies the gradient by.
    pub scale: Option<&'a Tensor>,
    pub rate: &'a Rate,
    /// The rate as the device sees it, which a whole group shares.
    pub rate_now: &'a Tensor,
    pub weight_decay: f64,
}

impl Rule {
    /// The number of tensors that it keeps for each parameter.
    pub fn states(&self) -> usize {
        match self {
            Self::Sgd { momentum, .. } => usize::from(*momentum != 0.0),
            Self::Adam { .. } => 2,
            Self::RmsProp { momentum, centered, .. } => 1 + usize::from(*momentum != 0.0) + usize::from(*centered),
            Self::Custom(formula) => formula.states,
        }
    }

    /// What its state and memory depend on.
    pub fn name(&self) -> String {
        let with_momentum =
            |name: &str, momentum: f64| name.to_owned() + if momentum == 0.0 { "" } else { " with momentum" };
        match *self {
            Self::Sgd { momentum, .. } => with_momentum("sgd", momentum),
            Self::Adam { decoupled, .. } => if decoupled { "adamw" } else { "adam" }.into(),
            Self::RmsProp { momentum, centered, .. } => {
                with_momentum(if centered { "centered rmsprop" } else { "rmsprop" }, momentum)
            }
            Self::Custom(ref formula) => format!("custom with {} states", formula.states),
        }
    }

    pub fn check(&self) -> Result<()> {
        match *self {
            Self::Sgd { momentum, nesterov } => {
                ensure!(momentum != 0.0 || !nesterov, Invalid, "Nesterov's method needs a momentum above 0");
                check_share("the momentum", momentum)
            }
            Self::Adam { betas, eps, .. } => {
                check_size("eps", eps)?;
                betas.into_iter().try_for_each(|beta| check_share("each beta", beta))
            }
            Self::RmsProp { alpha, eps, momentum, .. } => {
                check_size("eps", eps).and(check_share("alpha", alpha)).and(check_share("the momentum", momentum))
            }
            Self::Custom(ref formula) => formula.check(),
        }
    }

    pub fn apply(&self, turn: &Turn) -> Result<()> {
        let device = turn.gradient.device();
        let counts_steps = matches!(self, Self::Adam { .. } | Self::Custom(_)) || turn.average.is_some();
        let step = turn.parameters.get(1).filter(|_| counts_steps).map(param::take_step).transpose()?;
        let step: Count = Arc::new(move |timing| step.as_ref().map_or(0, |step| step(timing)) as f64);
        param::update(turn.parameters, device, |values| {
            let weight = &values[0];
            let state = &values[1..][..self.states()];
            let mut new = match *self {
                Self::Sgd { momentum, nesterov } => turn.sgd(weight, state, momentum as f32, nesterov)?,
                Self::Adam { betas, eps, decoupled } => turn.adam(values, &step, betas, eps as f32, decoupled)?,
                Self::RmsProp { alpha, eps, momentum, centered } => {
                    turn.rms_prop(values, alpha, eps as f32, momentum as f32, centered)?
                }
                Self::Custom(ref formula) => {
                    let gradient = &turn.gradient(weight, turn.weight_decay)?;
                    formula.apply(&Update { weight, gradient, state, learning_rate: turn.rate_now, step: &step })?
                }
            };
            if let Some(decay) = turn.average {
                // The first step's weights are the whole average.
                let step = step.clone();
                let share = number(device, move |timing| if step(timing) == 1.0 { 1.0 } else { (1.0 - decay) as f32 })?;
                let average = &values[values.len() - 1];
                new.push((average + (share * (&new[0] - average)?)?)?);
            }
            Ok(new)
        })
    }
}

/// The number of a step, counted from 1.
pub(super) type Count = Arc<dyn Fn(Timing) -> f64 + Send + Sync>;

/// A running mean, moved by `1 - keep` of the way to `new`. That loses less to rounding than `keep` itself would.
fn towards(old: &Tensor, new: &Tensor, keep: f64, least: f32) -> Result<Tensor> {
    flush(&blend(old, &(new - old)?, [1.0, (1.0 - keep) as f32])?, least)
}

/// Without an epsilon to hide behind, even the least mean square matters.
fn least_square(eps: f32) -> f32 {
    NEGLIGIBLE.min(eps * eps)
}

/// Each gives the new weight, then the new state.
impl Turn<'_> {
    /// The gradient, clipped, with this much of the weight added.
    fn gradient(&self, weight: &Tensor, decay: f64) -> Result<Tensor> {
        let clipped = self.scale.map_or(Ok(self.gradient.clone()), |scale| self.gradient * scale)?;
        if decay == 0.0 { Ok(clipped) } else { blend(&clipped, weight, [1.0, decay as f32]) }
    }

    fn sgd(&self, weight: &Tensor, state: &[Tensor], momentum: f32, nesterov: bool) -> Result<Vec<Tensor>> {
        self.descend(weight, &self.gradient(weight, self.weight_decay)?, state.first(), momentum, nesterov)
    }

    fn descend(
        &self,
        weight: &Tensor,
        slope: &Tensor,
        velocity: Option<&Tensor>,
        momentum: f32,
        nesterov: bool,
    ) -> Result<Vec<Tensor>> {
        let Some(velocity) = velocity else { return Ok(vec![(weight - (self.rate_now * slope)?)?]) };
        let velocity = flush(&blend(velocity, slope, [momentum, 1.0])?, NEGLIGIBLE)?;
        let direction = if nesterov { blend(&velocity, slope, [momentum, 1.0])? } else { velocity.clone() };
        Ok(vec![(weight - (self.rate_now * direction)?)?, velocity])
    }

    fn adam(&self, values: &[Tensor], step: &Count, betas: [f64; 2], eps: f32, decoupled: bool) -> Result<Vec<Tensor>> {
        let device = self.gradient.device();
        let rate = self.rate.clone();
        let [first, second] = betas.map(|beta| {
            let step = step.clone();
            move |timing| 1.0 - beta.powf(step(timing))
        });
        let step_size = number(device, move |timing| (rate.at(timing) / first(timing)) as f32)?;
        let stretch = number(device, move |timing| second(timing).sqrt().recip() as f32)?;

        let gradient = self.gradient(&values[0], if decoupled { 0.0 } else { self.weight_decay })?;
        let mean = towards(&values[1], &gradient, betas[0], NEGLIGIBLE)?;
        let square = towards(&values[2], &gradient.square()?, betas[1], least_square(eps))?;
        let direction = (&mean / ((square.sqrt()? * stretch)? + eps)?)?;
        let weight = match decoupled && self.weight_decay != 0.0 {
            true => (&values[0] * (1.0 - (self.rate_now * self.weight_decay as f32)?)?)?,
            false => values[0].clone(),
        };
        Ok(vec![(weight - (step_size * direction)?)?, mean, square])
    }

    /// Its state is any velocity, the mean square, and any mean.
    fn rms_prop(&self, values: &[Tensor], alpha: f64, eps: f32, momentum: f32, centered: bool) -> Result<Vec<Tensor>> {
        let (velocity, means) = values[1..].split_at(usize::from(momentum != 0.0));
        let gradient = self.gradient(&values[0], self.weight_decay)?;
        let square = towards(&means[0], &gradient.square()?, alpha, least_square(eps))?;
        let mean = centered.then(|| towards(&means[1], &gradient, alpha, NEGLIGIBLE)).transpose()?;
        // Rounding can take a variance below 0.
        let variance = mean.as_ref().map_or(Ok(square.clone()), |mean| (&square - mean.square()?)?.relu())?;
        let slope = (gradient / (variance.sqrt()? + eps)?)?;
        let mut new = self.descend(&values[0], &slope, velocity.first(), momentum, false)?;
        new.extend([square].into_iter().chain(mean));
        Ok(new)
    }
}
