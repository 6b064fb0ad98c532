//! The operations that take labels or indices. One that is out of range is an error: at once when the values are at
//! hand, and otherwise through a plan's index limits. One that a planned step computes is known to neither, and gives
//! NaN.

use crate::array::host_vec;
use crate::graph::Op;
use crate::layout::resized;
use crate::{Device, Result, Tensor, ensure, error, record};

/// For each place, the one that it is taken from.
pub(super) type Source<'a> = &'a dyn Fn(usize) -> usize;

impl Tensor {
    /// The rows of this table `[entries, width]` that `indices` name, shaped as `indices` with `width` added.
    pub fn embedding(&self, indices: &Self) -> Result<Self> {
        self.expect_float("embedding").and(indices.expect_indices("embedding"))?;
        let &[_, width] = self.shape() else {
            return Err(error!(Shape, "embedding needs a table [entries, width], but got {:?}", self.shape()));
        };
        self.check_indices(&Op::Lookup, indices, "index")?;
        Self::apply(Op::Lookup, &[self, indices], &[indices.shape(), &[width]].concat())
    }

    /// The indices from 0 to below `len`. [`to_f32`](Self::to_f32) makes numbers of them.
    #[track_caller]
    pub fn arange(len: usize, device: Device) -> Result<Self> {
        Self::from_indices(&listed("arange", len, |place| place)?, &[len], device)
    }

    /// The elements that `indices` name along `axis`: for axis 1, `y[i][j] = x[i][indices[i][j]]`. The result has the
    /// shape of the indices, which have this tensor's number of axes and are no longer on the others.
    pub fn gather(&self, axis: isize, indices: &Self) -> Result<Self> {
        let axis = self.axis("gather", axis)?;
        indices.expect_indices("gather")?;
        let picked = indices.shape();
        let others = || (0..self.rank()).filter(|&other| other != axis);
        let fits = picked.len() == self.rank() && others().all(|other| picked[other] <= self.shape()[other]);
        ensure!(fits, Shape, "gather: the indices {picked:?} do not fit {:?} off axis {axis}", self.shape());
        self.check_indices(&Op::Take(axis), indices, "index").map_err(|error| error.context("gather"))?;
        let mut longer = others().filter(|&other| picked[other] < self.shape()[other]);
        longer.try_fold(self.clone(), |x, other| x.narrow(other as isize, 0, picked[other]))?.take(axis, indices)
    }

    /// The slices along `axis` that a list of indices names.
    pub fn index_select(&self, axis: isize, indices: &Self) -> Result<Self> {
        let axis = self.axis("index_select", axis)?;
        indices.expect_indices("index_select")?;
        ensure!(indices.rank() == 1, Shape, "index_select needs indices with one axis, but got {:?}", indices.shape());
        self.check_indices(&Op::Take(axis), indices, "index").map_err(|error| error.context("index_select"))?;
        self.take(axis, &indices.reshape(&self.along(axis, indices.count()))?)
    }

    /// The elements in reverse order along each of `axes`.
    pub fn flip(&self, axes: &[isize]) -> Result<Self> {
        self.axes("flip", axes)?.into_iter().try_fold(self.clone(), |x, axis| {
            let len = x.shape()[axis];
            x.rearranged("flip", axis, len, &|place| len - 1 - place)
        })
    }

    /// `len` slices along `axis`, each from the place that `source` gives for it.
    pub(super) fn rearranged(&self, operation: &str, axis: usize, len: usize, source: Source) -> Result<Self> {
        let indices = listed(operation, len, source)?;
        self.take(axis, &Self::from_indices(&indices, &self.along(axis, len), self.device)?)
    }

    /// [`Op::Take`], of indices that need no check.
    pub(super) fn take(&self, axis: usize, indices: &Self) -> Result<Self> {
        let shape = resized(self.shape(), axis, indices.shape()[axis]);
        Self::apply_as(Op::Take(axis), &[self, indices], &shape, self.dtype())
    }

    /// The shape of a list that lies along one of this tensor's axes.
    pub(super) fn along(&self, axis: usize, len: usize) -> Vec<usize> {
        (0..self.rank()).map(|other| if other == axis { len } else { 1 }).collect()
    }

    /// Checks the indices that `op` of this tensor will take, if they are stored or a constant of the recording.
    pub(super) fn check_indices(&self, op: &Op, indices: &Self, noun: &str) -> Result<()> {
        let constant = record::active(|recorder| {
            let value = indices.value(recorder)?;
            Ok(match &recorder.open()?.graph.maker(value).op {
                Op::Constant(bytes) => bytemuck::pod_collect_to_vec(bytes),
                _ => Vec::new(),
            })
        });
        let values = constant.unwrap_or_else(|| indices.to_indices())?;
        op.index_range(self.shape()).map_or(Ok(()), |range| range.check(&values, noun))
    }
}

/// The index that `index` gives for each of `len` places.
fn listed(operation: &str, len: usize, index: impl Fn(usize) -> usize) -> Result<Vec<u32>> {
    ensure!((1..1 << 32).contains(&len), Shape, "{operation}: the length {len} is not from 1 to below 2^32");
    let mut indices = host_vec(len, 0)?;
    indices.iter_mut().enumerate().for_each(|(place, slot)| *slot = index(place) as u32);
    Ok(indices)
}
