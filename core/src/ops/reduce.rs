//! Sums, means and maxima over axes, and the softmax built on them.

use tare_kernels::{Kernel, Real, Reduction};

use crate::dispatch::emit;
use crate::layout::{Layout, row_major};
use crate::{DType, Result, Tensor, ensure};

#[derive(Clone, Copy, PartialEq)]
enum Fold {
    Sum,
    Mean,
    Max,
}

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
        self.expect_float("argmax")?;
        let axes = [self.axis("argmax", axis)?];
        let samples = self.samples.apart_from("argmax", &axes);
        Ok(Self { samples, ..self.reduce(Reduction::ArgMax, &axes)? }.without(&axes))
    }

    /// Exponentials that add up to 1 along `axis`.
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.log_softmax(axis)?.exp()
    }

    /// The logarithm of [`softmax`](Self::softmax), without overflow.
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.axis("softmax", axis)?;
        let shifted = (self.to_f32()? - self.detach().max(&[axis], true)?)?;
        &shifted - shifted.exp()?.sum(&[axis], true)?.log()?
    }

    /// Undoes broadcasting from `shape`, for a gradient.
    pub(crate) fn sum_to(&self, shape: &[usize]) -> Result<Self> {
        let added = self.rank() - shape.len();
        let repeated = |&axis: &usize| self.shape()[axis] > 1 && (axis < added || shape[axis - added] == 1);
        let axes: Vec<_> = (0..self.rank()).filter(repeated).collect();
        let sum = if axes.is_empty() { self.plain() } else { self.reduce(Reduction::Sum(Real(1.0)), &axes)? };
        Ok(sum.without(&row_major(added)))
    }

    fn fold(&self, operation: &str, fold: Fold, axes: &[isize], keepdim: bool) -> Result<Self> {
        self.expect_float(operation)?;
        let named = axes.iter().map(|&axis| self.axis(operation, axis)).collect::<Result<Vec<_>>>()?;
        let folded: Vec<_> = (0..self.rank()).filter(|axis| named.contains(axis)).collect();
        ensure!(folded.len() == axes.len(), Shape, "{operation}: {axes:?} names an axis twice");
        let count: usize = folded.iter().map(|&axis| self.shape()[axis]).product();
        let factor = if fold == Fold::Mean { (1.0 / count as f64) as f32 } else { 1.0 };
        let kept =
            self.reduce(if fold == Fold::Max { Reduction::Max } else { Reduction::Sum(Real(factor)) }, &folded)?;
        let samples = self.samples.through_fold(operation, &folded, count, fold == Fold::Mean, fold != Fold::Max);
        let result = Self { samples, ..kept.plain() }.without(if keepdim { &[] } else { &folded });
        let (shape, kept_shape) = (self.shape().to_vec(), kept.shape().to_vec());
        let maxima = (fold == Fold::Max).then(|| (self.plain(), kept));
        Ok(result.track_one(self, move |dy| {
            let dy = dy.reshape(&kept_shape)?;
            match maxima {
                Some((x, maxima)) => {
                    let winners = x.equal(&maxima)?;
                    &winners * (dy / winners.sum_to(&kept_shape)?)?
                }
                None if factor == 1.0 => dy.expand(&shape),
                None => (dy * factor)?.expand(&shape),
            }
        }))
    }

    /// Runs the kernel. The folded axes stay, with length 1.
    pub(crate) fn reduce(&self, reduction: Reduction, axes: &[usize]) -> Result<Self> {
        let mut order = self.layout.order();
        order.retain(|&axis| self.shape()[axis] > 1);
        let is_folded = |axis: &usize| axes.contains(axis);
        // The kernel folds one run of neighbouring axes.
        if order.chunk_by(|a, b| is_folded(a) == is_folded(b)).filter(|run| is_folded(&run[0])).count() > 1 {
            order.sort_by_key(is_folded);
        }
        let size = |axes: &mut dyn Iterator<Item = &usize>| axes.map(|&axis| self.shape()[axis]).product::<usize>();
        let (outer, len) = (size(&mut order.iter().take_while(|axis| !is_folded(axis))), size(&mut axes.iter()));
        order.extend((0..self.rank()).filter(|&axis| self.shape()[axis] == 1));
        let x = self.dense(&order, self.dtype)?;
        let kept: Vec<_> = (0..self.rank()).map(|axis| if is_folded(&axis) { 1 } else { self.shape()[axis] }).collect();
        let dtype = if reduction == Reduction::ArgMax { DType::U32 } else { DType::F32 };
        let y = self.empty(Layout::dense(&kept, &order)?, dtype)?;
        let shape = [outer, len, self.layout.len() / outer / len];
        emit(Kernel::Reduce { reduction, shape, dtype: x.dtype }, &[Some(&x)], &[Some(&y)]).map(|()| y)
    }

    /// Drops axes of length 1, none of which holds the samples.
    fn without(&self, axes: &[usize]) -> Self {
        let kept: Vec<_> = (0..self.rank()).filter(|axis| !axes.contains(axis)).collect();
        let samples = self.samples.moved(|axis| kept.iter().filter(|&&other| other < axis).count());
        Self { samples, ..self.view(self.layout.select(&kept)) }
    }
}
