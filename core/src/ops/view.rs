//! Operations that rearrange elements. Most share the tensor's memory.

use tare_kernels::Function;

use crate::layout::{Layout, broadcast_shapes, checked_len, row_major};
use crate::trace::Samples;
use crate::{DType, Result, Tensor, ensure, error};

impl Tensor {
    /// The same elements, in row-major order, under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let old = self.shape().to_vec();
        ensure!(checked_len(shape)? == self.layout.len(), Shape, "cannot reshape {old:?} to {shape:?}");
        let reshaped = match self.layout.reshape(shape) {
            Some(layout) => self.view(layout),
            None => self.copy(&row_major(self.rank()), self.dtype)?.view(Layout::contiguous(shape)?),
        };
        let samples = self.samples.through_reshape(&old, shape);
        Ok(Self { samples, ..reshaped }.track_one(self, move |dy| dy.reshape(&old)))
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
        let place = |axis| order.iter().position(|&other| other == axis).map(|place| place as isize);
        let inverse = (0..self.rank()).map(place).collect::<Option<Vec<_>>>().filter(|_| axes.len() == self.rank());
        let inverse = inverse
            .ok_or_else(|| error!(Shape, "permute: {axes:?} does not name each axis of {:?} once", self.shape()))?;
        let samples = self.samples.moved(|axis| inverse[axis] as usize);
        Ok(Self { samples, ..self.view(self.layout.select(&order)) }.track_one(self, move |dy| dy.permute(&inverse)))
    }

    /// Two axes swapped.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let mut axes: Vec<_> = (0..self.rank() as isize).collect();
        axes.swap(self.axis("transpose", first)?, self.axis("transpose", second)?);
        self.permute(&axes)
    }

    /// `len` slices along `axis`, from `start` on.
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Result<Self> {
        let (axis, shape) = (self.axis("narrow", axis)?, self.shape());
        let fits = len > 0 && start.saturating_add(len) <= shape[axis];
        ensure!(fits, Shape, "narrow: cannot take {len} from {start} on along axis {axis} of {shape:?}");
        let whole = Layout::dense(shape, &self.layout.order())?;
        Samples::note([start, len]);
        let samples = self.samples.apart_from("narrow", &[axis]);
        Ok(Self { samples, ..self.view(self.layout.narrow(axis, start, len)) }.track_one(self, move |dy| {
            let dx = dy.empty(whole, dy.dtype)?;
            dx.fill(0.0)?;
            dx.view(dx.layout.narrow(axis, start, len)).write(Function::Copy, &[dy]).map(|()| dx)
        }))
    }

    /// The elements repeated to fill `shape`, as broadcasting does.
    pub fn expand(&self, shape: &[usize]) -> Result<Self> {
        let old = self.shape().to_vec();
        checked_len(shape)?;
        ensure!(broadcast_shapes(&old, shape).as_deref() == Some(shape), Shape, "cannot expand {old:?} to {shape:?}");
        let samples = self.samples.through_broadcast(&old, shape).shaped(shape);
        Ok(Self { samples, ..self.view(self.layout.broadcast(shape)) }.track_one(self, move |dy| dy.sum_to(&old)))
    }

    /// Tensors joined along `axis`. Their other axes must match.
    pub fn cat(parts: &[&Self], axis: isize) -> Result<Self> {
        let first = parts.first().ok_or_else(|| error!(Invalid, "cat needs at least one tensor"))?;
        let axis = first.axis("cat", axis)?;
        let mut shape = first.shape().to_vec();
        let mut ranges = Vec::new();
        shape[axis] = 0;
        for part in parts {
            let matches = |other: usize| other == axis || part.shape()[other] == shape[other];
            let fits = part.rank() == shape.len() && (0..shape.len()).all(matches);
            ensure!(fits, Shape, "cat: {:?} and {:?} differ off axis {axis}", first.shape(), part.shape());
            let same_kind = (part.dtype == DType::U32) == (first.dtype == DType::U32);
            ensure!(same_kind, Shape, "cat: cannot join {:?} and {:?}", first.dtype, part.dtype);
            ranges.push((shape[axis], part.shape()[axis]));
            shape[axis] += part.shape()[axis];
        }
        let dtype = if parts.iter().all(|part| part.dtype == first.dtype) { first.dtype } else { DType::F32 };
        let joined = first.empty(Layout::dense(&shape, &first.layout.order())?, dtype)?;
        for (part, &(start, len)) in parts.iter().zip(&ranges) {
            joined.view(joined.layout.narrow(axis, start, len)).write(Function::Copy, &[part])?;
        }
        let inputs: Vec<_> = parts.iter().copied().map(Some).collect();
        let samples = Samples::through_cat(parts, axis);
        Ok(Self { samples, ..joined }.track(&inputs, move |dy, _| {
            Ok(ranges.iter().map(|&(start, len)| Some(dy.view(dy.layout.narrow(axis, start, len)))).collect())
        }))
    }
}
