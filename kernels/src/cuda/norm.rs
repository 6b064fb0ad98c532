//! The launches of batch norm's kernels.

use super::Launch;
use super::call::{Call, source};
use super::expression;
use crate::DType;
pub(super) use crate::columns::Columns;

/// The size of a `Spread`.
pub(super) const SPREAD_BYTES: usize = 12;

impl Columns {
    pub(super) fn scratch_bytes(&self) -> usize {
        expression::scratch_bytes(&self.expression())
    }

    pub(super) fn lower(&self, arguments: &[u64], scratch: u64) -> Vec<Launch> {
        expression::lower(&self.expression(), None, &self.addresses(arguments), scratch)
    }
}

/// From the spreads that a convolution has left for `parts` of the rows, to `moments`: the mean and the variance.
pub(super) fn join_spreads(channels: usize, parts: usize, moments: &[u64], scratch: u64) -> Launch {
    let call = Call::new(source!("spread.cu"), "join_spreads", DType::F32, 1, 32 * channels * parts);
    call.pointers(&[scratch]).pointers(moments).sizes(&[parts]).each(32 * channels)
}
