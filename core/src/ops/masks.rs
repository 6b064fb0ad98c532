//! Choosing between elements. There is no type for truth: a condition holds where it is not 0.

use super::arithmetic::broadcast;
use crate::graph::{Function, Op};
use crate::{DType, Result, Tensor, ensure, error};

/// An `f32` holds every whole number up to this.
const EXACT: usize = 1 << 24;

impl Tensor {
    /// PyTorch's `where`: `chosen` where this condition is not 0, and elsewhere `other`. The three broadcast. What is
    /// not chosen does not reach the result, even if it is NaN.
    pub fn where_cond(&self, chosen: &Self, other: &Self) -> Result<Self> {
        let is_alike = (chosen.dtype() == DType::U32) == (other.dtype() == DType::U32);
        ensure!(is_alike, Shape, "where: cannot choose between {:?} and {:?}", chosen.dtype(), other.dtype());
        let shape = broadcast("where", self.shape(), &broadcast("where", chosen.shape(), other.shape())?)?;
        let condition = self.detach().to_floats()?;
        Self::apply_as(Op::Map(Function::Select), &[&condition, chosen, other], &shape, chosen.dtype())
    }

    /// The matrices in the last two axes, with zeros above a diagonal: 0 is the main one, and 1 the next above it.
    pub fn tril(&self, diagonal: isize) -> Result<Self> {
        let Some(&[rows, columns]) = self.shape().last_chunk() else {
            return Err(error!(Shape, "tril needs matrices [.., rows, columns], but got {:?}", self.shape()));
        };
        self.above("tril", [rows, columns], diagonal)?.where_cond(&self.element("tril", 0.0)?, self)
    }

    /// A matrix that is 1 above the diagonal. Only its two edges are constants.
    pub(super) fn above(&self, operation: &str, [rows, columns]: [usize; 2], diagonal: isize) -> Result<Self> {
        let row = self.places(operation, rows)?.unsqueeze(1)?;
        (self.places(operation, columns)? - row)?.greater(&self.scalar(diagonal as f32)?)
    }

    /// The numbers from 0 to below `len`, on this tensor's device.
    pub(super) fn places(&self, operation: &str, len: usize) -> Result<Self> {
        ensure!(len <= EXACT, Shape, "{operation}: an axis of {len} is longer than 2^24");
        Self::new(&(0..len).map(|place| place as f32).collect::<Vec<_>>(), &[len], self.device)
    }

    /// One element of this tensor's type.
    pub(super) fn element(&self, operation: &str, value: f32) -> Result<Self> {
        if self.dtype() != DType::U32 {
            return self.scalar(value);
        }
        ensure!(value as u32 as f32 == value, Invalid, "{operation}: {value} is not a label or an index");
        Self::from_indices(&[value as u32], &[], self.device)
    }
}
