//! The GPU's fast paths: fused convolution and linear kernels, compiled for one shape each.
//!
//! Each path lists the tilings that could do its work, and takes the one with the least estimated time on a fixed model
//! of a card. So the choice, the scratch and the order of every sum depend on the kernel alone, never on a timing.

mod convolve;
mod correlate;
mod correlate_groups;
mod crew;
mod dense;
mod halo;
mod shares;

use super::call::{Call, Source};
use crate::DType;
pub(super) use convolve::Convolve;
pub(super) use correlate::Correlate;
pub(super) use correlate_groups::CorrelateGroups;
pub(super) use dense::Dense;

/// The multiprocessors of the model card, an H100.
pub(super) const MULTIPROCESSORS: usize = 132;
/// The shared memory that a block can have on every card from capability 8.0 on, and on those of 9.0.
pub(super) const SHARED_BYTES: usize = 99 << 10;
pub(super) const HOPPER_SHARED_BYTES: usize = 227 << 10;

/// The first of the candidates with the fewest estimated cycles.
fn cheapest<T>(candidates: impl IntoIterator<Item = T>, cycles: impl Fn(&T) -> f64) -> Option<T> {
    let costed = candidates.into_iter().map(|candidate| (cycles(&candidate), candidate));
    costed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// Every way to take one value from each list.
fn combinations<const N: usize>(lists: [&[usize]; N]) -> impl Iterator<Item = [usize; N]> {
    (0..lists.iter().map(|list| list.len()).product()).map(move |mut index: usize| {
        lists.map(|list| {
            let value = list[index % list.len()];
            index /= list.len();
            value
        })
    })
}

/// A multiprocessor's cycles for one step of one 16×8 tile.
fn tile_cycles(tensor_cores: bool) -> f64 {
    if tensor_cores { 1.6 } else { 10.0 }
}

fn call(source: Source, entry: &'static str, dtype: DType, tensor_cores: bool) -> Call {
    Call::new(source, entry, dtype, 4, 0).with_constant("TENSOR_CORES", tensor_cores.into())
}
