//! Matrix products, single and batched.

use tare_kernels::{Kernel, Matmul};

use crate::dispatch::emit;
use crate::layout::{broadcast_shapes, checked_len, row_major};
use crate::trace::Samples;
use crate::{DType, Result, Tensor, error};

impl Tensor {
    /// The matrix product over the last two axes; earlier axes broadcast. A vector counts as a row on the left and as
    /// a column on the right.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.expect_float("matmul").and(other.expect_float("matmul"))?;
        let mismatch = || error!(Shape, "matmul: cannot multiply {:?} by {:?}", self.shape(), other.shape());
        let (a_batch, b_batch, m, n) = match (self.shape(), other.shape()) {
            ([.., k], [rows]) if k == rows => return self.matmul(&other.unsqueeze(1)?)?.squeeze(-1),
            ([k], [.., rows, _]) if k == rows => return self.unsqueeze(0)?.matmul(other)?.squeeze(-2),
            ([a_batch @ .., m, k], [b_batch @ .., rows, n]) if k == rows => (a_batch, b_batch, *m, *n),
            _ => return Err(mismatch()),
        };
        let batch = broadcast_shapes(a_batch, b_batch).ok_or_else(mismatch)?;
        let product = self.empty_f32(&[&batch[..], &[m, n]].concat())?;
        let k = self.shape()[self.rank() - 1];
        // A stack of matrices times one matrix is one tall product.
        let ((a, a_transposed), (b, b_transposed), batch, m) = if b_batch.is_empty() && !batch.is_empty() {
            ((self.dense_rows(DType::F32)?, false), other.factor(&[])?, 1, self.layout.len() / k)
        } else {
            (self.factor(&batch)?, other.factor(&batch)?, batch.iter().product(), m)
        };
        let matmul = Matmul { batch, m, n, k, transposed: [a_transposed, b_transposed] };
        emit(Kernel::Matmul(matmul), &[Some(&a), Some(&b)], &[Some(&product)])?;

        let samples = Samples::through_matmul([self, other], product.shape());
        let (a, b) = (self.plain(), other.plain());
        Ok(Self { samples, ..product }.track(&[Some(self), Some(other)], move |dy, wanted| {
            let da = || dy.matmul(&b.transpose(-1, -2)?)?.sum_to(a.shape());
            let db = || match b.rank() {
                2 => a.reshape(&[m, k])?.transpose(0, 1)?.matmul(&dy.reshape(&[m, n])?),
                _ => a.transpose(-1, -2)?.matmul(dy)?.sum_to(b.shape()),
            };
            Ok(vec![wanted[0].then(da).transpose()?, wanted[1].then(db).transpose()?])
        }))
    }

    /// A dense stack of these matrices, one for each place in `batch`, and whether they are stored transposed.
    fn factor(&self, batch: &[usize]) -> Result<(Self, bool)> {
        let shape = [batch, &self.shape()[self.rank() - 2..]].concat();
        checked_len(&shape)?;
        let layout = self.layout.broadcast(&shape);
        let mut order = row_major(shape.len());
        let transposed = !layout.is_dense_in(&order) && layout.strides[batch.len()] == 1;
        if transposed {
            order.swap(batch.len(), batch.len() + 1);
        }
        Ok((self.view(layout).dense(&order, DType::F32)?, transposed))
    }
}
