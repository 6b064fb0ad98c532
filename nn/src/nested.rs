//! A model as a part of another.

use tare_core::{Result, Tensor, with_frozen_parameters};

use crate::{Model, Module, Part, Parts};

/// What [`Sequential::push`](crate::Sequential::push) takes: a [`Module`], or a [`Model`] or a reference to one.
pub trait IntoModule {
    /// The module that stands for it.
    fn into_module(self) -> Box<dyn Module>;
}

impl<M: Module> IntoModule for M {
    fn into_module(self) -> Box<dyn Module> {
        Box::new(self)
    }
}

impl IntoModule for Model {
    fn into_module(self) -> Box<dyn Module> {
        Box::new(Nested(self))
    }
}

impl IntoModule for &Model {
    fn into_module(self) -> Box<dyn Module> {
        self.clone().into_module()
    }
}

/// Its weights are named, trained and saved with those of the model that holds it, whose mode it takes.
impl Part for Model {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        parts.add_whole(self.key(), name, |parts| self.list_parts(parts));
    }
}

struct Nested(Model);

impl Module for Nested {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }

    fn parts(&self, parts: &mut Parts) {
        parts.add_alias(self.0.key());
        self.0.list_parts(parts);
    }

    fn kind(&self) -> &'static str {
        "model"
    }
}

/// A model that is only consulted, such as a teacher. It runs in evaluation mode, and its weights are neither trained
/// nor saved with a model that holds it. Gradients still flow through it to its input.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{Frozen, Linear, Model, Sequential};
///
/// let features = Model::new(Linear::new(8, 4));
/// let model = Model::new(Sequential::new().push(Frozen::new(&features)).push(Linear::new(4, 2)));
/// assert_eq!(model.state_dict().len(), 2);
/// ```
#[derive(Clone, Debug)]
pub struct Frozen(Model);

impl Frozen {
    /// Takes a [`Module`], or a [`Model`] or a reference to one, which stays as it is for its other users.
    pub fn new(model: impl Into<Model>) -> Self {
        Self(model.into())
    }
}

impl Module for Frozen {
    crate::parts!();

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        with_frozen_parameters(|| self.0.forward_in_mode(x, false))
    }

    fn kind(&self) -> &'static str {
        "frozen"
    }
}
