//! Optimizers that users write.

use std::fmt;
use std::sync::Arc;

use tare_core::trace::number;
use tare_core::{DType, Result, Tensor, ensure};

use super::Optimizer;
use super::rules::{Count, Kind};

/// An optimizer whose rule is your own tensor code. It is planned and fused like the others, and has their options:
/// groups, clipping, an average, and a weight decay that joins the gradient.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{CustomOptimizer, Device, Init, Param};
///
/// let mut adagrad = CustomOptimizer::new(0.5, 1, |update| {
///     let squares = (&update.state[0] + update.gradient.square()?)?;
///     let direction = (update.gradient / (squares.sqrt()? + 1e-10)?)?;
///     Ok(vec![(update.weight - (update.learning_rate * direction)?)?, squares])
/// });
/// let weights = [Param::new(&[1], Init::Constant(3.0))];
/// adagrad.minimize(&weights[0].on(Device::cpu())?.square()?, &weights)?;
/// assert_eq!(weights[0].to_vec()?, [2.5]);
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Debug)]
pub struct CustomOptimizer(pub(super) Optimizer);

impl CustomOptimizer {
    /// For each parameter it keeps `states` tensors of that parameter's shape, which start as zeros. `rule` returns the
    /// new weight, and then the new states. It is recorded, so it cannot read values.
    pub fn new(
        learning_rate: f64,
        states: usize,
        rule: impl Fn(&Update) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        Self(Optimizer::new(Kind::Custom(Formula { states, rule: Arc::new(rule) }), learning_rate))
    }
}

/// What a [`CustomOptimizer`]'s rule is given for one parameter.
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter's value.
    pub weight: &'a Tensor,
    /// Its gradient, after any clipping and weight decay.
    pub gradient: &'a Tensor,
    /// What the rule returned for it the last time.
    pub state: &'a [Tensor],
    /// One number, which follows the schedule and the parameter's group.
    pub learning_rate: &'a Tensor,
    pub(super) step: &'a Count,
}

impl Update<'_> {
    /// One number that the host works out before each step from that step's number, counted from 1, as a bias
    /// correction needs. Steps are counted with the state, so there must be some.
    pub fn by_step(&self, work_out: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Result<Tensor> {
        ensure!(!self.state.is_empty(), Invalid, "an optimizer that keeps no state does not count its steps");
        let step = self.step.clone();
        number(self.weight.device(), move |timing| work_out(step(timing) as u64) as f32)
    }
}

type Code = dyn Fn(&Update) -> Result<Vec<Tensor>> + Send + Sync;

#[derive(Clone)]
pub(super) struct Formula {
    pub states: usize,
    rule: Arc<Code>,
}

impl Formula {
    pub fn apply(&self, update: &Update) -> Result<Vec<Tensor>> {
        let new = (self.rule)(update).map_err(|error| error.context("the optimizer's rule"))?;
        let shape = update.weight.shape();
        let shapes: Vec<_> = new.iter().map(Tensor::shape).collect();
        let count = 1 + self.states;
        let suits = shapes.len() == count && shapes.iter().all(|new| *new == shape);
        ensure!(
            suits,
            Shape,
            "the optimizer's rule must return {count} tensors of shape {shape:?}, but gave {shapes:?}"
        );
        new.into_iter().map(|new| if new.dtype() == DType::U32 { new.to_f32() } else { Ok(new) }).collect()
    }
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Formula").field("states", &self.states).finish_non_exhaustive()
    }
}
