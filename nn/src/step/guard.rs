//! Checking a step's labels and indices before it runs on them.

use tare_core::plan::IndexLimits;
use tare_core::{DType, Identity, Result, Tensor, error};

/// What one input must keep to.
pub(super) struct Guard {
    limits: IndexLimits,
    /// The last tensor that passed. Reading it again would wait for its device.
    passed: Option<Identity>,
}

impl Guard {
    pub fn new(limits: IndexLimits) -> Self {
        Self { limits, passed: None }
    }

    /// The limits are those of one run, which takes `rows` of the tensor's rows, or else all of it.
    pub fn check(&mut self, tensor: &Tensor, rows: Option<usize>) -> Result<()> {
        if self.limits.is_empty() || tensor.dtype() != DType::U32 {
            return Ok(());
        }
        let identity = Some(Identity::of(tensor)?);
        if identity == self.passed {
            return Ok(());
        }
        let indices = tensor.to_indices()?;
        let run_len = rows.map_or(indices.len(), |rows| indices.len() / tensor.shape()[0] * rows);
        let breach = indices.chunks(run_len).find_map(|run| self.limits.breach(bytemuck::cast_slice(run)));
        if let Some((index, reason)) = breach {
            return Err(error!(Data, "the label or index {index} is out of range: {reason}"));
        }
        self.passed = identity;
        Ok(())
    }
}
