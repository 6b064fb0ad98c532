//! Matching a file's tensors to a model's where PyTorch's tools have changed or dropped their names.

use std::collections::HashMap;
use std::mem::take;

use tare_core::{Param, param};

use super::Archive;

/// What `DataParallel` and `torch.compile` put before every name.
const WRAPPERS: [&str; 2] = ["module.", "_orig_mod."];

/// Takes off the prefixes that all of the file's names have, and that not all of the model's have.
pub(super) fn unwrap(archive: &mut Archive, model: &[(String, Param)]) {
    let is_extra = |archive: &Archive, prefix: &str| {
        let all_have_it = !archive.arrays.is_empty() && archive.arrays.keys().all(|name| name.starts_with(prefix));
        all_have_it && !model.iter().any(|(name, _)| archive.arrays.contains_key(name))
    };
    while let Some(prefix) = WRAPPERS.into_iter().find(|prefix| is_extra(archive, prefix)) {
        let bare = |name: String| name.strip_prefix(prefix).map_or_else(|| name.clone(), String::from);
        archive.arrays = take(&mut archive.arrays).into_iter().map(|(name, array)| (bare(name), array)).collect();
        archive.metadata = take(&mut archive.metadata).into_iter().map(|(key, text)| (bare(key), bare(text))).collect();
    }
}

/// Gives a tied weight that is stored once each of its names, and lists those that are stored twice and differ.
///
/// The model tells which are tied, and so does the metadata of `safetensors.torch.save_model`, where each name that was
/// dropped leads to the one that was kept.
pub(super) fn untie(archive: &mut Archive, model: &[(String, Param)]) -> Vec<String> {
    let mut faults = Vec::new();
    let mut names = HashMap::<_, Vec<&String>>::new();
    model.iter().for_each(|(name, value)| names.entry(param::id(value)).or_default().push(name));
    for (name, value) in model {
        let twins = names[&param::id(value)].iter().copied();
        let stored = |name: &String| archive.arrays.get(name);
        if let Some(array) = stored(name) {
            for twin in twins.filter(|&twin| twin > name && stored(twin).is_some_and(|other| other != array)) {
                faults.push(format!("tied in the model, but different in the file: {name} and {twin}"));
            }
        } else if let Some(array) = twins.chain(archive.metadata.get(name)).find_map(stored) {
            archive.arrays.insert(name.clone(), array.clone());
        }
    }
    faults
}
