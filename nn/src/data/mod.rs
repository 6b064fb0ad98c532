//! Samples from files, from memory or from a user's own source, in the form that the trainer feeds to a device.
//!
//! Each reader in `formats` gives a [`Dataset`]. What it decided on the way is a [`Description`], which training hands
//! to the model, and to which `conform` brings any data that the model meets later.

mod batches;
mod column;
mod conform;
mod dataset;
mod description;
mod formats;
mod loader;
mod opening;
mod predict;
mod resize;
mod source;
mod split;
mod standardize;
mod summary;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

pub(crate) use batches::tensor;
pub use batches::{Batch, Batches};
pub use column::Column;
pub(crate) use column::check_shape;
pub(crate) use conform::unlabelled;
pub use dataset::{Dataset, fingerprint, host_bytes, random, test_split, train_split};
pub use description::Description;
pub use formats::mnist::Mnist;
pub use loader::{LoadProgress, Loader, splitting_by_row};
use opening::Reader;
pub use predict::{Inputs, input_splits};
pub use source::{Source, Values};
use split::Numbers;
pub use split::Split;

/// The memory that a split holds on the host.
pub(crate) fn bytes_of(split: &Split) -> usize {
    split.columns().map(|column| column.host_bytes).sum()
}

pub(crate) fn without_targets(split: &Split) -> Split {
    Split { targets: Vec::new(), ..split.clone() }
}

/// The first few of `items`, for a message. A file may have made one of any length, so they are cut short.
fn listed(items: impl IntoIterator<Item = impl std::fmt::Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(most).map(|item| format!("{:.200}", item.to_string())).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The start of some text from a file, in quotes. A precision in a format does not shorten what `{:?}` writes.
fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.40}"))
}

/// Text with each accent joined to its letter. macOS often writes them apart, and the two forms look the same.
fn composed(text: &str) -> Cow<'_, str> {
    if text.is_ascii() { text.into() } else { text.nfc().collect() }
}

/// One spelling for text in any case and either form.
fn folded(text: &str) -> String {
    composed(text).to_lowercase()
}

/// The names in their order, without those that only write an earlier one's accents in another way.
fn distinct_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut seen = HashSet::new();
    names.into_iter().filter(|name| seen.insert(composed(name))).map(String::from).collect()
}

/// Finds the place of a name in any of `lists`: as it is spelled, or else with its accents in the other form.
fn finder<'a>(lists: &[&'a [String]]) -> impl Fn(&str) -> Option<usize> + use<'a> {
    let names = || lists.iter().flat_map(|names| names.iter().enumerate());
    let spelled = names().map(|(place, name)| (Cow::from(name), place));
    let mut places = HashMap::new();
    for (name, place) in spelled.chain(names().map(|(place, name)| (composed(name), place))) {
        places.entry(name).or_insert(place);
    }
    move |name| places.get(name).or_else(|| places.get(&*composed(name))).copied()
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
