//! Optimizers. A step is tensor code, so the same one runs at once and in a plan.

mod custom;
mod kinds;
mod rates;
mod rules;
mod schedule;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use tare_core::{Param, Result, Tensor, backward_to, ensure, in_update, norm_of_all, param, trace};

pub use custom::{CustomOptimizer, Update};
pub use kinds::{Adam, AdamW, RmsProp, Sgd};
use rates::Rates;
use rules::{Kind, Rule, Turn};
pub use schedule::Schedule;

use crate::Model;

/// Any of [`Sgd`], [`Adam`], [`AdamW`], [`RmsProp`] and [`CustomOptimizer`], which convert to it.
#[derive(Debug)]
pub struct Optimizer {
    rule: Rule,
    rates: Rates,
    weight_decay: f64,
    max_norm: Option<f64>,
    /// The share of the weights' running average that a step keeps, if there is one.
    average: Option<f64>,
    groups: Vec<ParamGroup>,
    /// What it keeps for each parameter, by the parameter's id.
    state: HashMap<u64, Vec<Param>>,
}

/// Parameters that an optimizer treats apart from the rest.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{AdamW, Linear, Model, ParamGroup, Sequential};
///
/// let model = Model::new(Sequential::new().push_named("body", Linear::new(8, 8)).push_named("head", Linear::new(8, 2)));
/// let gently = ParamGroup::new(model.parameters_of("body")?).learning_rate(1e-5).weight_decay(0.0);
/// let optimizer = AdamW::new(1e-3).group(gently);
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParamGroup {
    parameters: Vec<Param>,
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParamGroup {
    /// Takes a [`Model`](crate::Model) or a list. So far the group has the optimizer's rate and decay.
    pub fn new(parameters: impl AsRef<[Param]>) -> Self {
        Self { parameters: parameters.as_ref().to_vec(), learning_rate: None, weight_decay: None }
    }

    setters! {
        /// Its rate. When a schedule or `set_learning_rate` changes the optimizer's, this changes in proportion.
        learning_rate: f64 => learning_rate;
        /// Its weight decay.
        weight_decay: f64 => weight_decay;
    }
}

impl Optimizer {
    fn new(kind: Kind, rate: f64) -> Self {
        let rule = Rule::new(kind);
        let rates = Rates::new(rate);
        Self { rule, rates, weight_decay: 0.0, max_norm: None, average: None, groups: vec![], state: HashMap::new() }
    }

    /// Changes the rate between steps, also between the runs of a planned [`Step`](crate::Step); see
    /// [`Schedule::factor`]. The rates of groups change in proportion.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        trace::refuse("`set_learning_rate`");
        self.rates.set_base(learning_rate);
    }

    /// Changes the rate of one group alone.
    pub fn set_group_learning_rate(&mut self, group: usize, learning_rate: f64) -> Result<()> {
        ensure!(group < self.groups.len(), Invalid, "there is no group {group} among {}", self.groups.len());
        check_size("learning rate", learning_rate)?;
        trace::refuse("`set_group_learning_rate`");
        self.rates.set_group(group, learning_rate);
        Ok(())
    }

    /// Updates those of a [`Model`](crate::Model)'s or a list's parameters that have gradients. As in PyTorch, the
    /// gradients stay until `zero_grad`.
    pub fn step(&mut self, parameters: impl AsRef<[Param]>) -> Result<()> {
        let group_of = self.checked_groups()?;
        let mut seen = HashSet::new();
        let trained = parameters.as_ref().iter().filter(|one| one.is_trainable() && seen.insert(param::id(one)));
        let (trained, gradients): (Vec<_>, Vec<_>) = trained.filter_map(|one| Some((one, one.grad()?))).unzip();
        ensure!(!trained.is_empty(), Invalid, "no parameter has a gradient: call `backward` before `step`");
        let rates = self.rates.clone();
        let are_usable = move || rates.all().into_iter().all(|rate| check_size("", rate).is_ok());
        trace::assume(self.rates.address(), || "whether the learning rate is finite and at least 0".into(), are_usable);
        in_update(|| {
            let scale = self.max_norm.map(|max_norm| clipping(&gradients, max_norm as f32)).transpose()?;
            let mut rates_now = HashMap::new();
            for (weight, gradient) in trained.into_iter().zip(&gradients) {
                let group = group_of.get(&param::id(weight)).copied();
                let rate_at = self.rates.by_step(group);
                let rate = match rates_now.entry((group, gradient.device())) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(trace::number(gradient.device(), move |at| rate_at(at) as f32)?),
                };
                let parameters = [std::slice::from_ref(weight), self.state_for(weight)].concat();
                Turn { optimizer: self, group, gradient, scale: scale.as_ref(), rate }.apply(&parameters)?;
            }
            Ok(())
        })
    }

    /// One whole step down `loss`: it clears these parameters' gradients, finds the new ones, and updates. The
    /// gradients of all other parameters stay as they are.
    pub fn minimize(&mut self, loss: &Tensor, parameters: impl AsRef<[Param]>) -> Result<()> {
        let parameters = parameters.as_ref();
        parameters.iter().for_each(Param::zero_grad);
        backward_to(loss, parameters)?;
        let is_reached = parameters.iter().any(|parameter| parameter.grad().is_some());
        ensure!(is_reached, Invalid, "there is nothing to train: the loss depends on none of these parameters");
        self.step(parameters)
    }

    /// Gives `to` the running average of the weights of `from`, and copies of its buffers and of the weights that have
    /// taken no step. The two must be built alike, and may be the same model.
    pub fn copy_average(&self, from: &Model, to: &Model) -> Result<()> {
        let is_kept = from.parameters().iter().any(|weight| self.average_of(weight).is_some());
        ensure!(is_kept, Invalid, "there is no average of this model: use `average_weights`, and take a step first");
        let shapes = |model: &Model| model.values().map(|(_, value)| value.shape().to_vec()).collect::<Vec<_>>();
        ensure!(shapes(from) == shapes(to), Shape, "the average of {from:?} does not suit {to:?}");
        let mut pairs = from.values().zip(to.values());
        pairs.try_for_each(|((_, weight), (_, copy))| copy.set(self.average_of(weight).unwrap_or(weight).to_vec()?))
    }

    /// Each grouped parameter's group, if all the settings are in range.
    fn checked_groups(&self) -> Result<HashMap<u64, usize>> {
        self.rates.all().into_iter().try_for_each(|rate| check_size("learning rate", rate))?;
        let decays = self.groups.iter().filter_map(|group| group.weight_decay).chain([self.weight_decay]);
        decays.into_iter().try_for_each(|decay| check_size("weight decay", decay))?;
        self.max_norm.map_or(Ok(()), |norm| check_size("largest gradient norm", norm))?;
        self.average.map_or(Ok(()), |decay| check_share("the average's decay", decay))?;
        self.rule.check()?;
        let mut group_of = HashMap::new();
        for (place, group) in self.groups.iter().enumerate() {
            ensure!(!group.parameters.is_empty(), Invalid, "group {place} has no parameters");
            for parameter in &group.parameters {
                let first = *group_of.entry(param::id(parameter)).or_insert(place);
                ensure!(first == place, Invalid, "{parameter:?} is in group {first} and in group {place}");
            }
        }
        Ok(group_of)
    }

    /// The same settings with no state, if they are in range and its groups are all among `parameters`.
    pub(crate) fn fresh(&self, parameters: &[Param]) -> Result<Self> {
        self.checked_groups()?;
        let known: HashSet<_> = parameters.iter().map(param::id).collect();
        for parameter in self.groups.iter().flat_map(|group| &group.parameters) {
            let is_known = known.contains(&param::id(parameter));
            ensure!(is_known, Invalid, "{parameter:?} is in a group of the optimizer, but not in the model");
        }
        let rates = self.rates.fork();
        Ok(Self { rule: self.rule.clone(), rates, groups: self.groups.clone(), state: HashMap::new(), ..*self })
    }

    /// What it keeps for a parameter, which starts as zeros.
    pub(crate) fn state_for(&mut self, weight: &Param) -> &[Param] {
        let count = self.rule.states() + usize::from(self.averages());
        let new = || (0..count).map(|place| param::state_for(weight, &format!("state {place}"))).collect();
        self.state.entry(param::id(weight)).or_insert_with(new)
    }

    /// Nothing, for a parameter that it has not met.
    pub(crate) fn state_of(&self, weight: &Param) -> &[Param] {
        self.state.get(&param::id(weight)).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn averages(&self) -> bool {
        self.average.is_some()
    }

    /// A weight's running average, once it has taken a step.
    pub(crate) fn average_of(&self, weight: &Param) -> Option<&Param> {
        let state = self.state_of(weight);
        state.last().filter(|_| self.averages() && param::age(&state[0]) > 0)
    }

    pub(crate) fn learning_rate(&self) -> f64 {
        self.rates.of(None)
    }

    /// What its state and memory depend on.
    pub(crate) fn name(&self) -> String {
        self.rule.name() + if self.averages() { ", averaged" } else { "" }
    }
}

/// What gradients are multiplied by to bring their norm within `max_norm`.
fn clipping(gradients: &[Tensor], max_norm: f32) -> Result<Tensor> {
    let most = Tensor::full(max_norm, &[], gradients[0].device())?;
    (most / (norm_of_all(gradients)? + 1e-6)?)?.clamp(0.0, 1.0)
}

fn check_share(name: &str, share: f64) -> Result<()> {
    ensure!((0.0..1.0).contains(&share), Invalid, "{name} must be from 0 to below 1, not {share}");
    Ok(())
}

fn check_size(name: &str, value: f64) -> Result<()> {
    ensure!((0.0..=f32::MAX.into()).contains(&value), Invalid, "the {name} must be finite and at least 0, not {value}");
    Ok(())
}
