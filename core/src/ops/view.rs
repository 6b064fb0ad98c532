//! Operations that rearrange elements. Most share the tensor's memory.

use crate::graph::Op;
use crate::layout::{broadcast_shapes, checked_len, resized};
use crate::{DType, Result, Tensor, ensure, error};

impl Tensor {
    /// The same elements, in row-major order, under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        ensure!(checked_len(shape)? == self.count(), Shape, "cannot reshape {:?} to {shape:?}", self.shape());
        self.unary_op(Op::Reshape, shape)
    }

    /// All axes from `start` on, joined into one.
    pub fn flatten(&self, start: isize) -> Result<Self> {
        let (kept, joined) = self.shape().split_at(self.axis("flatten", start)?);
        self.reshape(&[kept, &[joined.iter().product()]].concat())
    }

    /// A new axis of length 1, which is axis `axis` of the result.
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let place = match axis {
            _ if axis == -1 || axis == self.rank() as isize => self.rank(),
            _ => self.axis("unsqueeze", axis + isize::from(axis < 0))?,
        };
        let (before, after) = self.shape().split_at(place);
        self.reshape(&[before, &[1], after].concat())
    }

    /// Without `axis`, whose length must be 1.
    pub fn squeeze(&self, axis: isize) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        let size = shape.remove(self.axis("squeeze", axis)?);
        ensure!(size == 1, Shape, "squeeze: axis {axis} of {:?} is longer than 1", self.shape());
        self.reshape(&shape)
    }

    /// The axes in a new order: axis `i` of the result is axis `axes[i]` of this tensor.
    pub fn permute(&self, axes: &[isize]) -> Result<Self> {
        let order = axes.iter().map(|&axis| self.axis("permute", axis)).collect::<Result<Vec<_>>>()?;
        let is_whole = order.len() == self.rank() && (0..self.rank()).all(|axis| order.contains(&axis));
        ensure!(is_whole, Shape, "permute: {axes:?} does not name each axis of {:?} once", self.shape());
        let shape: Vec<_> = order.iter().map(|&axis| self.shape()[axis]).collect();
        self.unary_op(Op::Permute(order), &shape)
    }

    /// Two axes swapped.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let mut axes: Vec<_> = (0..self.rank() as isize).collect();
        axes.swap(self.axis("transpose", first)?, self.axis("transpose", second)?);
        self.permute(&axes)
    }

    /// `len` slices along `axis`, from `start` on.
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Result<Self> {
        let axis = self.axis("narrow", axis)?;
        let shape = self.shape();
        let fits = len > 0 && start.saturating_add(len) <= shape[axis];
        ensure!(fits, Shape, "narrow: cannot take {len} from {start} on along axis {axis} of {shape:?}");
        self.unary_op(Op::Narrow { axis, start }, &resized(shape, axis, len))
    }

    /// The elements repeated to fill `shape`, as broadcasting does.
    pub fn expand(&self, shape: &[usize]) -> Result<Self> {
        let old = self.shape().to_vec();
        checked_len(shape)?;
        ensure!(broadcast_shapes(&old, shape).as_deref() == Some(shape), Shape, "cannot expand {old:?} to {shape:?}");
        self.unary_op(Op::Expand, shape)
    }

    /// At most `chunks` pieces along `axis`, of equal length but for a shorter last one.
    pub fn chunk(&self, chunks: usize, axis: isize) -> Result<Vec<Self>> {
        ensure!(chunks > 0, Invalid, "chunk: cannot cut {:?} into 0 chunks", self.shape());
        let whole = self.shape()[self.axis("chunk", axis)?];
        let len = whole.div_ceil(chunks);
        (0..whole).step_by(len).map(|start| self.narrow(axis, start, len.min(whole - start))).collect()
    }

    /// Tensors of one shape, joined along a new axis, which is axis `axis` of the result.
    pub fn stack(parts: &[&Self], axis: isize) -> Result<Self> {
        let first = parts.first().ok_or_else(|| error!(Invalid, "stack needs at least one tensor"))?.shape();
        for part in parts {
            ensure!(part.shape() == first, Shape, "stack: the shapes {first:?} and {:?} differ", part.shape());
        }
        let slices = parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>();
        let joined = slices.and_then(|slices| Self::cat(&slices.iter().collect::<Vec<_>>(), axis));
        joined.map_err(|error| error.context("stack"))
    }

    /// Tensors joined along `axis`. Their other axes must match.
    pub fn cat(parts: &[&Self], axis: isize) -> Result<Self> {
        let first = parts.first().ok_or_else(|| error!(Invalid, "cat needs at least one tensor"))?;
        let axis = first.axis("cat", axis)?;
        let mut shape = resized(first.shape(), axis, 0);
        for part in parts {
            let matches = |other: usize| other == axis || part.shape()[other] == shape[other];
            let fits = part.rank() == shape.len() && (0..shape.len()).all(matches);
            ensure!(fits, Shape, "cat: {:?} and {:?} differ off axis {axis}", first.shape(), part.shape());
            let same_kind = (part.dtype() == DType::U32) == (first.dtype() == DType::U32);
            ensure!(same_kind, Shape, "cat: cannot join {:?} and {:?}", first.dtype(), part.dtype());
            shape[axis] += part.shape()[axis];
        }
        Self::apply_as(Op::Cat(axis), parts, &shape, first.dtype())
    }
}
