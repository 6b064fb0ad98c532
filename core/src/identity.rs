//! Knowing a tensor again without reading it.

use std::sync::{Arc, Weak};

use crate::device::Block;
use crate::layout::Layout;
use crate::{Result, Tensor};

/// Tensors of indices never change, so two with equal identities have equal values. It keeps no device memory alive.
pub struct Identity {
    /// While this lasts, no other block can have its address.
    memory: Weak<Block>,
    layout: Layout,
}

impl Identity {
    /// Of a tensor that has values.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let array = tensor.array()?;
        Ok(Self { memory: Arc::downgrade(&array.memory), layout: array.layout.clone() })
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.memory.ptr_eq(&other.memory) && self.layout == other.layout
    }
}
