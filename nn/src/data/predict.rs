//! Inputs for prediction, converted exactly as they are for training.

use std::mem::take;
use std::path::{Path, PathBuf};

use tare_core::{Result, ensure};

use super::column::check_shape;
use super::formats::images::folder::Walk;
use super::formats::{array, idx, images, npz, table};
use super::loader::Format;
use super::{Loader, Split};

/// Samples without labels.
pub struct Inputs {
    /// In the order given: one for each data file, and one for each run of images. Their types may differ.
    pub splits: Vec<Split>,
    /// As [`Dataset::notes`](super::Dataset::notes).
    pub notes: Vec<String>,
}

/// Reads image files, folders of them at any depth, and data files with or without labels. Of data that has both, it
/// takes the test images.
pub fn inputs(loader: &Loader, paths: &[impl AsRef<Path>]) -> Result<Inputs> {
    check_shape(&loader.shape)?;
    let (mut splits, mut notes, mut walk) = (Vec::new(), Vec::new(), Walk::default());
    let flush = |paths: Vec<PathBuf>, notes: &mut Vec<String>| {
        (!paths.is_empty()).then(|| images::split(paths, None, loader, notes).map(|(split, _)| split)).transpose()
    };
    for path in paths.iter().map(AsRef::as_ref) {
        let array = match Format::of(path)? {
            Format::Image => {
                walk.images.push(path.into());
                continue;
            }
            Format::Folder => match idx::find_images(path)? {
                Some(file) => Some(idx::read(&file)?),
                None => {
                    let before = walk.images.len();
                    walk.descend(path, &[])?;
                    ensure!(walk.images.len() > before, Data, "{}: there are no images in this folder", path.display());
                    continue;
                }
            },
            Format::Idx => Some(idx::read(path)?),
            Format::Npy => Some(npz::read_npy(path)?),
            Format::Npz => Some(npz::read_inputs(path)?),
            Format::Text => None,
        };
        splits.extend(flush(take(&mut walk.images), &mut notes)?);
        splits.push(match array {
            Some(array) => array::inputs(array, loader, &mut notes)?,
            None => table::read(path, loader, false, &mut notes)?.0,
        });
    }
    splits.extend(flush(take(&mut walk.images), &mut notes)?);
    notes.extend(walk.note());
    Ok(Inputs { splits, notes })
}
