//! Layers in a row.

use std::fmt;

use tare_core::{Result, Tensor};

use crate::{IntoModule, Module, Parts};

/// Modules that run one after another, named `0`, `1` and so on, as in PyTorch.
///
/// ```
/// # use tare_nn::*;
/// let model = Sequential::new()
///     .push(Conv2d::new(1, 32, 3).padding(1))
///     .push(Relu)
///     .push(MaxPool2d::new(2))
///     .push(Flatten)
///     .push(Linear::new(32 * 14 * 14, 10));
/// assert_eq!(Model::new(model).named_parameters()[2].0, "4.weight");
/// ```
#[derive(Default)]
pub struct Sequential(Vec<(String, Box<dyn Module>)>);

impl Sequential {
    /// With no modules yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a module or a [`Model`](crate::Model), named by its place.
    #[must_use]
    pub fn push(self, module: impl IntoModule) -> Self {
        let name = self.0.len().to_string();
        self.push_named(name, module)
    }

    /// Adds a module under a name of your own.
    #[must_use]
    pub fn push_named(mut self, name: impl Into<String>, module: impl IntoModule) -> Self {
        self.0.push((name.into(), module.into_module()));
        self
    }
}

impl Module for Sequential {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.iter().try_fold(x.clone(), |x, (_, module)| module.forward(&x))
    }

    fn parts(&self, parts: &mut Parts) {
        self.0.iter().for_each(|(name, module)| parts.add(name, module));
    }

    fn kind(&self) -> &'static str {
        "sequential"
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.iter().map(|(name, module)| (name, module.kind()))).finish()
    }
}
