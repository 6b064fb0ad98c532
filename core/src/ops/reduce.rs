//! Sums, means and maxima over axes, and the softmax built on them.

use crate::graph::{Fold, Op};
use crate::layout::folded_shape;
use crate::{DType, Result, Tensor, ensure};

impl Tensor {
    /// The sum over `axes`, which stay with length 1 if `keepdim`.
    pub fn sum(&self, axes: &[isize], keepdim: bool) -> Result<Self> {
        self.fold("sum", Fold::Sum, axes, keepdim)
    }

    /// The mean over `axes`, which stay with length 1 if `keepdim`.
    pub fn mean(&self, axes: &[isize], keepdim: bool) -> Result<Self> {
        self.fold("mean", Fold::Mean, axes, keepdim)
    }

    /// The largest value over `axes`, which stay with length 1 if `keepdim`. Ties share the gradient, as in PyTorch's
    /// `amax`.
    pub fn max(&self, axes: &[isize], keepdim: bool) -> Result<Self> {
        self.fold("max", Fold::Max, axes, keepdim)
    }

    /// The variance over `axes`: the summed squares, divided by their number less `correction`. PyTorch's default
    /// correction is 1.
    pub fn var(&self, axes: &[isize], correction: usize, keepdim: bool) -> Result<Self> {
        let mean = self.fold("var", Fold::Mean, axes, true)?;
        let count = self.count() / mean.count();
        let values = || format!("{count} values along {axes:?} of {:?}", self.shape());
        ensure!(count > correction, Shape, "var: {} are too few for a correction of {correction}", values());
        (self - mean)?.square()?.mean(axes, keepdim)? * (count as f64 / (count - correction) as f64) as f32
    }

    /// The sum of all elements, with no axes.
    pub fn sum_all(&self) -> Result<Self> {
        self.sum(&(0..self.rank() as isize).collect::<Vec<_>>(), false)
    }

    /// The mean of all elements, with no axes.
    pub fn mean_all(&self) -> Result<Self> {
        self.mean(&(0..self.rank() as isize).collect::<Vec<_>>(), false)
    }

    /// The place of the first largest value along `axis`, which is dropped.
    pub fn argmax(&self, axis: isize) -> Result<Self> {
        self.fold("argmax", Fold::ArgMax, &[axis], false)
    }

    /// Exponentials that add up to 1 along `axis`.
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.normalized_exponentials(axis, false)
    }

    /// The logarithm of [`softmax`](Self::softmax), without overflow.
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.normalized_exponentials(axis, true)
    }

    fn normalized_exponentials(&self, axis: isize, log: bool) -> Result<Self> {
        let axis = self.axis("softmax", axis)?;
        self.expect_float("softmax")?;
        Self::apply(Op::Softmax { axis, log }, &[self], self.shape())
    }

    fn fold(&self, operation: &str, fold: Fold, axes: &[isize], keepdim: bool) -> Result<Self> {
        self.expect_float(operation)?;
        let named = self.axes(operation, axes)?;
        let (folded, kept): (Vec<_>, Vec<_>) = (0..self.rank()).partition(|axis| named.contains(axis));
        let shape = folded_shape(self.shape(), &folded);
        let dtype = if fold == Fold::ArgMax { DType::U32 } else { DType::F32 };
        let result = Self::apply_as(Op::Fold(fold, folded), &[self], &shape, dtype)?;
        let kept: Vec<_> = kept.iter().map(|&axis| shape[axis]).collect();
        if keepdim { Ok(result) } else { result.reshape(&kept) }
    }
}
