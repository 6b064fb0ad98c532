//! The optimizers that users name, and their options.

use tare_core::{Param, Result, Tensor};

use super::rules::Kind;
use super::{CustomOptimizer, Optimizer, ParamGroup};
use crate::Model;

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

/// RMSprop: each step is divided by the root of a running mean of the gradient's squares.
#[derive(Debug)]
pub struct RmsProp(Optimizer);

/// The options and methods that all optimizers have.
macro_rules! optimizers {
    ($($name:ident),+) => {$(
        impl $name {
            setters! {
                /// The weight decay of all parameters but those whose group has its own.
                weight_decay: f64 => 0.weight_decay;
                /// Before each step, scales the gradients down so that the norm of them all is at most this.
                clip_grad_norm: f64 => 0.max_norm;
                /// Also keeps a running average of the weights, of which each step keeps this share, such as 0.999. A
                /// trainer evaluates that, and leaves it in the model; your own loop gets it from `copy_average`.
                average_weights: f64 => 0.average;
            }

            /// Gives some parameters a rate or a weight decay of their own. Groups are numbered from 0.
            #[must_use]
            pub fn group(mut self, group: ParamGroup) -> Self {
                self.0.rates.add_group(group.learning_rate);
                self.0.groups.push(group);
                self
            }

            /// See [`Optimizer::copy_average`].
            pub fn copy_average(&self, from: &Model, to: &Model) -> Result<()> {
                self.0.copy_average(from, to)
            }

            /// See [`Optimizer::set_learning_rate`].
            pub fn set_learning_rate(&mut self, learning_rate: f64) {
                self.0.set_learning_rate(learning_rate);
            }

            /// See [`Optimizer::set_group_learning_rate`].
            pub fn set_group_learning_rate(&mut self, group: usize, learning_rate: f64) -> Result<()> {
                self.0.set_group_learning_rate(group, learning_rate)
            }

            /// See [`Optimizer::step`].
            pub fn step(&mut self, parameters: impl AsRef<[Param]>) -> Result<()> {
                self.0.step(parameters)
            }

            /// See [`Optimizer::minimize`].
            pub fn minimize(&mut self, loss: &Tensor, parameters: impl AsRef<[Param]>) -> Result<()> {
                self.0.minimize(loss, parameters)
            }
        }

        impl From<$name> for Optimizer {
            fn from(optimizer: $name) -> Self {
                optimizer.0
            }
        }
    )+};
}

optimizers!(Sgd, Adam, AdamW, RmsProp, CustomOptimizer);

impl Sgd {
    /// With this learning rate, and PyTorch's defaults for the rest.
    pub fn new(learning_rate: f64) -> Self {
        Self(Optimizer::new(Kind::Sgd, learning_rate))
    }

    setters! {
        /// The share of its velocity that a step keeps; 0 by default.
        momentum: f64 => 0.rule.momentum;
        /// Whether each step looks ahead along the velocity, which takes a momentum.
        nesterov: bool => 0.rule.nesterov;
    }
}

impl RmsProp {
    /// With this learning rate, and PyTorch's defaults for the rest.
    pub fn new(learning_rate: f64) -> Self {
        Self(Optimizer::new(Kind::RmsProp, learning_rate))
    }

    setters! {
        /// The share of the running means that a step keeps; 0.99 by default.
        alpha: f64 => 0.rule.alpha;
        /// What is added to the root; 1e-8 by default.
        eps: f64 => 0.rule.eps;
        /// The share of its velocity that a step keeps; 0 by default.
        momentum: f64 => 0.rule.momentum;
        /// Whether to divide by the gradient's deviation instead.
        centered: bool => 0.rule.centered;
    }
}

macro_rules! adam {
    ($name:ident, weight_decay = $decay:literal) => {
        impl $name {
            /// With this learning rate, and PyTorch's defaults for the rest.
            pub fn new(learning_rate: f64) -> Self {
                Self(Optimizer::new(Kind::$name, learning_rate)).weight_decay($decay)
            }

            /// The shares of the two moments that a step keeps; 0.9 and 0.999 by default.
            #[must_use]
            pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
                self.0.rule.betas = [beta1, beta2];
                self
            }

            setters! {
                /// What is added to the root of the second moment; 1e-8 by default.
                eps: f64 => 0.rule.eps;
            }
        }
    };
}

adam!(Adam, weight_decay = 0.0);
adam!(AdamW, weight_decay = 0.01);
