//! The operations that take labels or indices. One that is out of range is an error: at once when the values are at
//! hand, and otherwise through a graph's [`IndexLimits`](trace::IndexLimits). One that a traced `argmax` gave is known
//! to neither, and gives NaN.

use tare_kernels::{Kernel, Real};

use crate::dispatch::emit;
use crate::layout::Layout;
use crate::trace::{self, Samples};
use crate::{DType, Result, Tensor, ensure, error};

impl Tensor {
    /// The mean cross-entropy of logits `[N, classes]` against labels `[N]`. `smoothing` is the share of each label's
    /// weight that is spread over all classes; it is usually 0.
    pub fn cross_entropy(&self, labels: &Self, smoothing: f32) -> Result<Self> {
        self.expect_float("cross_entropy").and(labels.expect_indices("cross_entropy"))?;
        ensure!((0.0..=1.0).contains(&smoothing), Invalid, "label smoothing must be from 0 to 1, not {smoothing}");
        let shape = match (self.shape(), labels.shape()) {
            (&[rows, classes], &[count]) if rows == count => [rows, classes],
            (logits, labels) => {
                let needs = "cross_entropy needs logits [N, classes] and labels [N]";
                return Err(error!(Shape, "{needs}, but got {logits:?} and {labels:?}"));
            }
        };
        let kernel = Kernel::CrossEntropy { shape, smoothing: Real(smoothing), dtype: self.dtype };
        trace::check_indices(&kernel, labels, "label")?;
        let (logits, dense_labels) = (self.dense_rows(self.dtype)?, labels.dense_rows(DType::U32)?);
        let (loss, slope) = (self.empty_f32(&[])?, self.empty(Layout::contiguous(&shape)?, self.dtype)?);
        emit(kernel, &[Some(&logits), Some(&dense_labels)], &[Some(&loss), Some(&slope)])?;
        Samples::note(smoothing);
        let samples = Samples::through_cross_entropy(self, labels);
        Ok(Self { samples, ..loss }.track_one(self, move |dy| if trace::is_one(dy) { Ok(slope) } else { slope * dy }))
    }

    /// The rows of this table `[entries, width]` that `indices` name, shaped as `indices` with `width` added.
    pub fn embedding(&self, indices: &Self) -> Result<Self> {
        self.expect_float("embedding").and(indices.expect_indices("embedding"))?;
        let &[entries, width] = self.shape() else {
            return Err(error!(Shape, "embedding needs a table [entries, width], but got {:?}", self.shape()));
        };
        let shape = [entries, indices.layout.len(), width];
        trace::check_indices(&Kernel::Lookup { shape }, indices, "index")?;
        let samples = Samples::through_layer("embedding", indices, 0..0, &[Some(self)]);
        let (table, indices) = (self.dense_rows(DType::F32)?, indices.dense_rows(DType::U32)?);
        let rows = self.empty_f32(&[indices.shape(), &[width]].concat())?;
        emit(Kernel::Lookup { shape }, &[Some(&table), Some(&indices)], &[Some(&rows)])?;
        Ok(Self { samples, ..rows }.track_one(self, move |dy| {
            let (dy, dtable) = (dy.dense_rows(DType::F32)?, dy.empty_f32(&[entries, width])?);
            emit(Kernel::LookupGradient { shape }, &[Some(&dy), Some(&indices)], &[Some(&dtable)]).map(|()| dtable)
        }))
    }
}
