//! The residual block of model files and of ResNet.

use tare_core::{Result, Tensor, ensure};

use crate::{Module, Parts, Sequential};

/// The sum of two chains, whose layers are named as if they were one.
pub(super) struct Residual {
    pub body: Sequential,
    pub shortcut: Sequential,
    /// Whether the sum goes through a ReLU.
    pub relu: bool,
}

impl Module for Residual {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let body = self.body.forward(x)?;
        let shortcut = self.shortcut.forward(x)?;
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
        self.body.parts(parts);
        self.shortcut.parts(parts);
    }

    fn kind(&self) -> &'static str {
        "residual"
    }
}
