//! Samples from files, from memory or from a user's own source, in the form that the trainer feeds to a device.
//!
//! `tare` exports [`Dataset`], [`Loader`], [`LoadProgress`], [`Mnist`], [`Source`] and [`Values`]. The rest serves the
//! trainer and the command line.

mod array;
mod cache;
mod column;
mod csv;
mod dataset;
mod decode;
#[cfg(feature = "download")]
mod download;
mod folder;
mod idx;
mod images;
mod loader;
mod mnist;
mod npz;
mod predict;
mod resize;
mod source;
mod table;

pub use column::{Column, Split};
pub use dataset::{Dataset, fingerprint, host_bytes, random, test_split, train_split};
pub use loader::{LoadProgress, Loader};
pub use mnist::Mnist;
pub use predict::{Inputs, inputs};
pub use source::{Source, Values};

/// Samples from memory that are only to be predicted. The first axis counts them.
pub(crate) fn unlabelled(inputs: Values) -> tare_core::Result<Split> {
    Ok(Split::new(inputs.into_column()?, |index| format!("sample {index}")))
}

pub(crate) fn without_targets(split: &Split) -> Split {
    Split { targets: None, ..split.clone() }
}

/// FNV-1a with a final mix. It is stored in caches and checkpoints, so it must never change.
fn stable_hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let hash = tare_core::fnv1a(bytes);
    let hash = (hash ^ (hash >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash ^ (hash >> 29)
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

/// The product of `factors`, or `None` if it overflows.
fn product(factors: &[usize]) -> Option<usize> {
    factors.iter().try_fold(1usize, |product, &factor| product.checked_mul(factor))
}
