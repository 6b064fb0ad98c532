//! Optimizers and schedules, with PyTorch's formulas.

use std::collections::{HashMap, HashSet};
use std::f64::consts::PI;
use std::fmt;
use std::str::FromStr;

use tare_core::{Control, Error, Param, Real, Result, Rule, Tensor, Update, ensure, error, param, trace};

/// Any of [`Sgd`], [`Adam`] and [`AdamW`], which convert to it.
#[derive(Debug)]
pub struct Optimizer {
    pub(crate) rate: f64,
    /// With Adam's betas; SGD's momentum comes first.
    betas: [f64; 2],
    eps: f64,
    method: Method,
    weight_decay: f64,
    max_norm: Option<f64>,
    /// What `step` keeps for each parameter: its number of steps, and its moments.
    state: HashMap<u64, (usize, Vec<Tensor>)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    Sgd,
    Adam,
    AdamW,
}

/// Stochastic gradient descent.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{Device, Init, Param, Sgd};
///
/// let weights = [Param::new(&[1], Init::Constant(3.0))];
/// let mut optimizer = Sgd::new(0.25).momentum(0.9);
/// weights[0].on(Device::cpu())?.square()?.backward()?;
/// optimizer.step(&weights)?;
/// assert_eq!(weights[0].to_vec()?, [1.5]);
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Debug)]
pub struct Sgd(Optimizer);

/// Adam. Weight decay, which is 0 by default, joins the gradient.
#[derive(Debug)]
pub struct Adam(Optimizer);

/// Adam whose weight decay, 0.01 by default, shrinks the weights directly.
#[derive(Debug)]
pub struct AdamW(Optimizer);

macro_rules! optimizers {
    ($($name:ident: betas $betas:expr, weight_decay $decay:literal;)+) => {$(
        impl $name {
            /// With this learning rate, and PyTorch's defaults for the rest.
            pub fn new(learning_rate: f64) -> Self {
                let (method, state) = (Method::$name, HashMap::new());
                let (rate, betas, weight_decay) = (learning_rate, $betas, $decay);
                Self(Optimizer { rate, betas, eps: 1e-8, method, weight_decay, max_norm: None, state })
            }

            /// The weight decay, which applies to all parameters.
            #[must_use]
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self(Optimizer { weight_decay, ..self.0 })
            }

            /// Before each step, scales the gradients down so that the norm of them all is at most `max_norm`.
            #[must_use]
            pub fn clip_grad_norm(self, max_norm: f64) -> Self {
                Self(Optimizer { max_norm: Some(max_norm), ..self.0 })
            }

            /// See [`Optimizer::set_learning_rate`].
            pub fn set_learning_rate(&mut self, learning_rate: f64) {
                self.0.set_learning_rate(learning_rate);
            }

            /// See [`Optimizer::step`].
            pub fn step(&mut self, parameters: impl AsRef<[Param]>) -> Result<()> {
                self.0.step(parameters)
            }
        }

        impl From<$name> for Optimizer {
            fn from(optimizer: $name) -> Self {
                optimizer.0
            }
        }
    )+};
}

optimizers! {
    Sgd: betas [0.0; 2], weight_decay 0.0;
    Adam: betas [0.9, 0.999], weight_decay 0.0;
    AdamW: betas [0.9, 0.999], weight_decay 0.01;
}

impl Sgd {
    /// The share of its velocity that a step keeps; 0 by default.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self(Optimizer { betas: [momentum, 0.0], ..self.0 })
    }
}

macro_rules! adam_options {
    ($($name:ident),+) => {$(
        impl $name {
            /// The shares of the two moments that a step keeps; 0.9 and 0.999 by default.
            #[must_use]
            pub fn betas(self, beta1: f64, beta2: f64) -> Self {
                Self(Optimizer { betas: [beta1, beta2], ..self.0 })
            }

            /// What is added to the root of the second moment; 1e-8 by default.
            #[must_use]
            pub fn eps(self, eps: f64) -> Self {
                Self(Optimizer { eps, ..self.0 })
            }
        }
    )+};
}
adam_options!(Adam, AdamW);

impl Optimizer {
    /// Changes the rate between steps of a hand-written loop; see [`Schedule::factor`].
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.rate = learning_rate;
    }

    /// Updates, at once, those of a [`Model`](crate::Model)'s or a list's parameters that have gradients. As in
    /// PyTorch, the gradients stay until `zero_grad`.
    pub fn step(&mut self, parameters: impl AsRef<[Param]>) -> Result<()> {
        let (update, mut seen) = (self.update()?, HashSet::new());
        let trained = parameters.as_ref().iter().filter(|one| one.is_trainable() && seen.insert(param::id(one)));
        let trained: Vec<_> = trained.filter_map(|parameter| Some((parameter, parameter.grad()?))).collect();
        ensure!(!trained.is_empty(), Invalid, "no parameter has a gradient: call `backward` before `step`");
        let mut squared_norm: Option<Tensor> = None;
        for (_, gradient) in trained.iter().filter(|_| update.clip.is_some()) {
            let own = trace::squared_norm(gradient)?;
            squared_norm = Some(squared_norm.map_or(Ok(own.clone()), |sum| sum + own)?);
        }
        for (parameter, _) in trained {
            let control = self.control(1.0, self.state.get(&param::id(parameter)).map_or(0, |state| state.0));
            let (steps, moments) = self.state.entry(param::id(parameter)).or_default();
            param::update(parameter, moments, update, &control, squared_norm.as_ref())?;
            *steps += 1;
        }
        Ok(())
    }

    /// The kernel's description, if all the settings are in range.
    pub(crate) fn update(&self) -> Result<Update> {
        let Self { rate, betas, eps, method, weight_decay, max_norm, .. } = *self;
        let sizes = [("learning rate", rate), ("eps", eps), ("weight decay", weight_decay)];
        for (name, value) in sizes.into_iter().chain(max_norm.map(|norm| ("largest gradient norm", norm))) {
            let in_range = (0.0..=f32::MAX.into()).contains(&value);
            ensure!(in_range, Invalid, "the {name} must be finite and at least 0, not {value}");
        }
        let name = if method == Method::Sgd { "the momentum" } else { "each beta" };
        for beta in betas {
            ensure!((0.0..1.0).contains(&beta), Invalid, "{name} must be from 0 to below 1, not {beta}");
        }
        let real = |value: f64| Real(value as f32);
        let rule = match method {
            Method::Sgd => Rule::Sgd { momentum: real(betas[0]) },
            _ => Rule::Adam {
                rates: betas.map(|beta| real(1.0 - beta)),
                epsilon: real(eps),
                decoupled: method == Method::AdamW,
            },
        };
        Ok(Update { len: 0, rule, weight_decay: real(weight_decay), clip: max_norm.map(real) })
    }

    /// The numbers of the step that follows `steps` others, with the rate multiplied by `factor`.
    pub(crate) fn control(&self, factor: f64, steps: usize) -> Control {
        let [first, second] = self.betas.map(|beta| 1.0 - beta.powf(steps as f64 + 1.0));
        let (first_correction, second_correction) = (first as f32, second.sqrt() as f32);
        Control { rate: (self.rate * factor) as f32, first_correction, second_correction, ..Control::default() }
    }

    /// What its state and memory depend on.
    pub(crate) fn name(&self) -> &'static str {
        match self.method {
            Method::Sgd if self.betas[0] == 0.0 => "sgd",
            Method::Sgd => "sgd with momentum",
            Method::Adam => "adam",
            Method::AdamW => "adamw",
        }
    }
}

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
