//! What each optimizer does to one parameter, as tensor code, with PyTorch's formulas.

use std::sync::Arc;

use tare_core::trace::{Timing, number};
use tare_core::{Param, Result, Tensor, blend, ensure, flush, param};

use super::custom::{Formula, Update};
use super::{Optimizer, check_share, check_size};

/// Optimizer state below this becomes zero. A moment that only decays would otherwise end among the subnormal numbers,
/// on which arithmetic can be a hundred times slower; the margin keeps its products with the rates normal too.
const NEGLIGIBLE: f32 = 1e-32;

/// Each state is as large as the model, so more than this is a mistake.
const MOST_STATES: usize = 64;

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Sgd,
    RmsProp,
    Adam,
    /// Weight decay shrinks the weight rather than joining the gradient.
    AdamW,
    Custom(Formula),
}

/// A kind and its settings. Those that it has no use for stay at their defaults.
#[derive(Clone, Debug)]
pub(super) struct Rule {
    kind: Kind,
    pub momentum: f64,
    pub nesterov: bool,
    pub alpha: f64,
    pub centered: bool,
    pub betas: [f64; 2],
    pub eps: f64,
}

impl Rule {
    /// With PyTorch's defaults.
    pub fn new(kind: Kind) -> Self {
        Self { kind, momentum: 0.0, nesterov: false, alpha: 0.99, centered: false, betas: [0.9, 0.999], eps: 1e-8 }
    }

    /// The number of tensors that it keeps for each parameter. Any velocity is the first.
    pub fn states(&self) -> usize {
        let means = match &self.kind {
            Kind::Sgd => 0,
            Kind::RmsProp => 1 + usize::from(self.centered),
            Kind::Adam | Kind::AdamW => 2,
            Kind::Custom(formula) => formula.states,
        };
        usize::from(self.momentum != 0.0) + means
    }

    /// What its state and memory depend on.
    pub fn name(&self) -> String {
        let kind = match &self.kind {
            Kind::Custom(formula) => format!("custom with {} states", formula.states),
            Kind::RmsProp if self.centered => "centered rmsprop".into(),
            Kind::RmsProp => "rmsprop".into(),
            Kind::Sgd => "sgd".into(),
            Kind::Adam => "adam".into(),
            Kind::AdamW => "adamw".into(),
        };
        kind + if self.momentum == 0.0 { "" } else { " with momentum" }
    }

    pub fn check(&self) -> Result<()> {
        let states = self.states();
        ensure!(states <= MOST_STATES, Invalid, "an optimizer keeps at most {MOST_STATES} states, not {states}");
        ensure!(self.momentum != 0.0 || !self.nesterov, Invalid, "Nesterov's method needs a momentum above 0");
        check_size("eps", self.eps)?;
        self.betas.into_iter().try_for_each(|beta| check_share("each beta", beta))?;
        check_share("alpha", self.alpha)?;
        check_share("the momentum", self.momentum)
    }
}

/// The number of a step, counted from 1.
pub(super) type Count = Arc<dyn Fn(Timing) -> f64 + Send + Sync>;

/// One parameter's part in a step.
pub(super) struct Turn<'a> {
    pub optimizer: &'a Optimizer,
    pub group: Option<usize>,
    pub gradient: &'a Tensor,
    /// What clipping multiplies the gradient by.
    pub scale: Option<&'a Tensor>,
    /// The rate as the device sees it, which a whole group shares.
    pub rate: &'a Tensor,
}

impl Turn<'_> {
    /// Updates the weight, its rule's state, and last its running average if there is one.
    pub fn apply(&self, parameters: &[Param]) -> Result<()> {
        let Optimizer { rule, average, .. } = self.optimizer;
        let device = self.gradient.device();
        let counts_steps = !matches!(rule.kind, Kind::Sgd | Kind::RmsProp) || average.is_some();
        let step = parameters.get(1).filter(|_| counts_steps).map(param::take_step).transpose()?;
        let step: Count = Arc::new(move |timing| step.as_ref().map_or(0, |step| step(timing)) as f64);
        param::update(parameters, device, |values| {
            let weight = &values[0];
            let state = &values[1..][..rule.states()];
            let mut new = match &rule.kind {
                Kind::Sgd => self.descend(weight, &self.slope(weight)?, state.first())?,
                Kind::RmsProp => self.rms_prop(weight, state)?,
                Kind::Adam | Kind::AdamW => self.adam(weight, state, &step)?,
                Kind::Custom(formula) => {
                    let gradient = &self.slope(weight)?;
                    formula.apply(&Update { weight, gradient, state, learning_rate: self.rate, step: &step })?
                }
            };
            if let Some(decay) = *average {
                // The first step's weights are the whole average.
                let step = step.clone();
                let share = number(device, move |timing| if step(timing) == 1.0 { 1.0 } else { (1.0 - decay) as f32 })?;
                let average = &values[values.len() - 1];
                new.push((average + (share * (&new[0] - average)?)?)?);
            }
            Ok(new)
        })
    }

    /// The weight decay unless it is 0, if it is of the sort that is asked for.
    fn decay(&self, is_decoupled: bool) -> Option<f32> {
        let Optimizer { rule, groups, weight_decay, .. } = self.optimizer;
        let decay = self.group.and_then(|group| groups[group].weight_decay).unwrap_or(*weight_decay);
        (decay != 0.0 && is_decoupled == matches!(rule.kind, Kind::AdamW)).then_some(decay as f32)
    }

    /// The gradient, clipped, and with any weight decay that joins it.
    fn slope(&self, weight: &Tensor) -> Result<Tensor> {
        let clipped = self.scale.map_or(Ok(self.gradient.clone()), |scale| self.gradient * scale)?;
        if let Some(decay) = self.decay(false) { blend(&clipped, weight, [1.0, decay]) } else { Ok(clipped) }
    }

    /// This and the rules below give the new weight, then the new state.
    fn descend(&self, weight: &Tensor, slope: &Tensor, velocity: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let Rule { momentum, nesterov, .. } = self.optimizer.rule;
        let Some(velocity) = velocity else { return Ok(vec![(weight - (self.rate * slope)?)?]) };
        let velocity = flush(&blend(velocity, slope, [momentum as f32, 1.0])?, NEGLIGIBLE)?;
        let direction = if nesterov { blend(&velocity, slope, [momentum as f32, 1.0])? } else { velocity.clone() };
        Ok(vec![(weight - (self.rate * direction)?)?, velocity])
    }

    fn adam(&self, weight: &Tensor, state: &[Tensor], step: &Count) -> Result<Vec<Tensor>> {
        let Rule { betas, eps, .. } = self.optimizer.rule;
        let rate_at = self.optimizer.rates.by_step(self.group);
        let [first, second] = betas.map(|beta| {
            let step = step.clone();
            move |timing| 1.0 - beta.powf(step(timing))
        });
        let step_size = number(self.gradient.device(), move |timing| (rate_at(timing) / first(timing)) as f32)?;
        let stretch = number(self.gradient.device(), move |timing| second(timing).sqrt().recip() as f32)?;

        let gradient = self.slope(weight)?;
        let mean = towards(&state[0], &gradient, betas[0], NEGLIGIBLE)?;
        let square = towards(&state[1], &gradient.square()?, betas[1], least_square(eps as f32))?;
        let direction = (&mean / ((square.sqrt()? * stretch)? + eps as f32)?)?;
        let weight = self.decay(true).map_or(Ok(weight.clone()), |decay| weight * (1.0 - (self.rate * decay)?)?)?;
        Ok(vec![(weight - (step_size * direction)?)?, mean, square])
    }

    /// Its state is any velocity, the mean square, and any mean.
    fn rms_prop(&self, weight: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
        let Rule { alpha, eps, momentum, centered, .. } = self.optimizer.rule;
        let (velocity, means) = state.split_at(usize::from(momentum != 0.0));
        let gradient = self.slope(weight)?;
        let square = towards(&means[0], &gradient.square()?, alpha, least_square(eps as f32))?;
        let mean = centered.then(|| towards(&means[1], &gradient, alpha, NEGLIGIBLE)).transpose()?;
        // Rounding can take a variance below 0.
        let variance = mean.as_ref().map_or(Ok(square.clone()), |mean| (&square - mean.square()?)?.relu())?;
        let slope = (gradient / (variance.sqrt()? + eps as f32)?)?;
        let mut new = self.descend(weight, &slope, velocity.first())?;
        new.extend([square].into_iter().chain(mean));
        Ok(new)
    }
}

/// A running mean, moved by `1 - keep` of the way to `new`. That loses less to rounding than `keep` itself would.
fn towards(old: &Tensor, new: &Tensor, keep: f64, least: f32) -> Result<Tensor> {
    flush(&blend(old, &(new - old)?, [1.0, (1.0 - keep) as f32])?, least)
}

/// Without an epsilon to hide behind, even the least mean square matters.
fn least_square(eps: f32) -> f32 {
    NEGLIGIBLE.min(eps * eps)
}
