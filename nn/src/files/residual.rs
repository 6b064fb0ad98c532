//! The residual block of model files and of ResNet.

use tare_core::{Result, Tensor, ensure};

use super::architecture::Modules;
use crate::{Module, Parts};

pub(super) struct Residual {
    pub body: Modules,
    pub shortcut: Modules,
    /// Whether the sum goes through a ReLU.
    pub relu: bool,
}

impl Module for Residual {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let through = |modules: &Modules| modules.iter().try_fold(x.clone(), |x, (_, module)| module.call(&x));
        let body = through(&self.body)?;
        let shortcut = through(&self.shortcut)?;
        // The sum would broadcast, which nobody means here.
        ensure!(
            body.shape() == shortcut.shape(),
            Shape,
            "its layers give {:?}, but its shortcut gives {:?}: give it a `shortcut` that makes the same shape",
            body.shape(),
            shortcut.shape()
        );
        let sum = (body + shortcut)?;
        if self.relu { sum.relu() } else { Ok(sum) }
    }

    fn parts(&self, parts: &mut Parts) {
        self.body.iter().chain(&self.shortcut).for_each(|(name, module)| parts.add(name, module));
    }

    fn kind(&self) -> &'static str {
        "residual"
    }
}
