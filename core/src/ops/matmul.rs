//! Matrix products, single and batched.

use crate::graph::Op;
use crate::layout::broadcast_shapes;
use crate::{Result, Tensor, error};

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
        Self::apply(Op::Matmul, &[self, other], &[&batch[..], &[m, n]].concat())
    }
}
