//! The optimizers that users name, and their options.

use tare_core::{Param, Result, Tensor};

use super::rules::Rule;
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

macro_rules! defaults {
    ($($name:ident: $rule:expr, weight_decay $decay:literal;)+) => {$(
        impl $name {
            /// With this learning rate, and PyTorch's defaults for the rest.
            pub fn new(learning_rate: f64) -> Self {
                Self(Optimizer::new($rule, learning_rate, $decay))
            }
        }
    )+};
}

/// The options and methods that all optimizers have.
macro_rules! optimizers {
    ($($name:ident),+) => {$(
        impl $name {
            /// The weight decay of all parameters but those whose group has its own.
            #[must_use]
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self(Optimizer { weight_decay, ..self.0 })
            }

            /// Before each step, scales the gradients down so that the norm of them all is at most `max_norm`.
            #[must_use]
            pub fn clip_grad_norm(self, max_norm: f64) -> Self {
                Self(Optimizer { max_norm: Some(max_norm), ..self.0 })
            }

            /// Gives some parameters a rate or a weight decay of their own. Groups are numbered from 0.
            #[must_use]
            pub fn group(self, group: ParamGroup) -> Self {
                Self(self.0.with_group(group))
            }

            /// Also keeps a running average of the weights, of which each step keeps the share `decay`, such as 0.999. A
            /// trainer evaluates that, and leaves it in the model; your own loop gets it from `copy_average`.
            #[must_use]
            pub fn average_weights(self, decay: f64) -> Self {
                Self(Optimizer { average: Some(decay), ..self.0 })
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

defaults! {
    RmsProp: Rule::RmsProp { alpha: 0.99, eps: 1e-8, momentum: 0.0, centered: false }, weight_decay 0.0;
    Sgd: Rule::Sgd { momentum: 0.0, nesterov: false }, weight_decay 0.0;
    Adam: Rule::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: false }, weight_decay 0.0;
    AdamW: Rule::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: true }, weight_decay 0.01;
}

/// A method that sets the field of its own name in an optimizer's rule.
macro_rules! option {
    ($rule:ident, $field:ident: $type:ty, $doc:literal) => {
        #[doc = $doc]
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            if let Rule::$rule { $field: own, .. } = &mut self.0.rule {
                *own = $field;
            }
            self
        }
    };
}

impl Sgd {
    option!(Sgd, momentum: f64, "The share of its velocity that a step keeps; 0 by default.");
    option!(Sgd, nesterov: bool, "Whether each step looks ahead along the velocity, which takes a momentum.");
}

impl RmsProp {
    option!(RmsProp, alpha: f64, "The share of the running means that a step keeps; 0.99 by default.");
    option!(RmsProp, eps: f64, "What is added to the root; 1e-8 by default.");
    option!(RmsProp, momentum: f64, "The share of its velocity that a step keeps; 0 by default.");
    option!(RmsProp, centered: bool, "Whether to divide by the gradient's deviation instead.");
}

macro_rules! adam_options {
    ($($name:ident),+) => {$(
        impl $name {
            /// The shares of the two moments that a step keeps; 0.9 and 0.999 by default.
            #[must_use]
            pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
                if let Rule::Adam { betas, .. } = &mut self.0.rule {
                    *betas = [beta1, beta2];
                }
                self
            }

            option!(Adam, eps: f64, "What is added to the root of the second moment; 1e-8 by default.");
        }
    )+};
}
adam_options!(Adam, AdamW);
