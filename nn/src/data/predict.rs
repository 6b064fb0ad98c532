//! Inputs for prediction, converted exactly as they are for training.

use std::mem::take;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tare_core::{Result, ensure};

use super::formats::images::folder::Walk;
use super::formats::{Format, cifar, idx, images, npz, table};
use super::opening::scale_note;
use super::{Loader, Reader, Split};
use crate::{Predictor, predict_batches};

/// Samples from files that are to be predicted. [`Loader::inputs`] reads them.
#[derive(Clone)]
pub struct Inputs {
    /// In the order given: one for each data file, and one for each run of images. Their types may differ.
    splits: Vec<Split>,
    notes: Vec<String>,
}

impl Inputs {
    /// Where a user finds each sample, in order: an image's path, `file.csv:LINE`, `file.npz:x_test[INDEX]` or the
    /// like.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.splits.iter().flat_map(|split| (0..split.len()).map(|index| split.name(index)))
    }

    /// As [`Dataset::notes`](super::Dataset::notes).
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

impl std::fmt::Debug for Inputs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Inputs({} samples)", self.splits.iter().map(Split::len).sum::<usize>())
    }
}

/// The samples of each file, and of each run of images.
pub fn input_splits(inputs: &Inputs) -> &[Split] {
    &inputs.splits
}

impl Loader {
    /// Reads image files, folders of them at any depth, and data files with or without labels, for
    /// [`Predictor::predict_each`]. Of data that has both splits, it takes the test samples. The loader is usually
    /// [`for_model`](Self::for_model).
    pub fn inputs(&self, paths: &[impl AsRef<Path>]) -> Result<Inputs> {
        self.check()?;
        let loader = self.predicting();
        let mut reader = loader.reader();
        let mut splits = Vec::new();
        let mut walk = Walk::default();
        for path in paths {
            if let Some(split) = read(path.as_ref(), &mut reader, &mut walk)? {
                splits.extend(read_images(take(&mut walk.images), &mut reader)?);
                splits.push(scaled(split, &mut reader)?);
            }
        }
        splits.extend(read_images(take(&mut walk.images), &mut reader)?);
        reader.notes.extend(walk.note());
        Ok(Inputs { splits, notes: reader.notes })
    }
}

/// The samples of a data file or of a folder of them. Images join `walk` instead.
fn read(path: &Path, reader: &mut Reader, walk: &mut Walk) -> Result<Option<Split>> {
    let array = match Format::of(path)? {
        Format::Text => return table::inputs(path, reader).map(Some),
        Format::Cifar => return cifar::read(&[path.into()], reader).map(Some),
        Format::Idx => idx::read(path)?,
        Format::Npy => npz::read_npy(path)?,
        Format::Npz => npz::read_inputs(path)?,
        Format::Image => {
            walk.images.push(path.into());
            return Ok(None);
        }
        Format::Folder => {
            if let Some(files) = cifar::list(path)?.pop() {
                return cifar::read(&files, reader).map(Some);
            }
            let Some(file) = idx::find_images(path)? else {
                let before = walk.images.len();
                walk.descend(path, &[])?;
                ensure!(walk.images.len() > before, Data, "{}: there are no images in this folder", path.display());
                return Ok(None);
            };
            idx::read(&file)?
        }
    };
    array.into_split(false, reader).map(Some)
}

fn read_images(paths: Vec<PathBuf>, reader: &mut Reader) -> Result<Option<Split>> {
    let Some(first) = paths.first() else { return Ok(None) };
    let is_for_table = reader.known.features().is_some_and(|layout| !layout.are_bare());
    ensure!(!is_for_table, Data, "{}: this is an image, and the model was trained on a table", first.display());
    scaled(images::split(paths, None, reader)?.0, reader).map(Some)
}

/// The inputs of `split` as the model must see them.
fn scaled(mut split: Split, reader: &mut Reader) -> Result<Split> {
    reader.divide(&mut split);
    if reader.known.scaling.is_none() {
        reader.notes.extend(scale_note(&split));
    }
    split.targets.clear();
    reader.loader.known.scale(&mut split, &mut reader.notes).map(|()| split)
}

impl Predictor {
    /// Calls `each` with the name and the outputs of every sample, in order, until it breaks. Only a batch's outputs
    /// are held at a time.
    ///
    /// ```no_run
    /// # mod tare { pub use tare_nn::{*, data::*}; }
    /// let model = tare::Model::open("run/model.safetensors")?;
    /// let inputs = tare::Loader::for_model(&model)?.inputs(&["new.csv"])?;
    /// tare::Predictor::new(&model).predict_each(&inputs, |name, logits| {
    ///     println!("{name}: {logits:?}");
    ///     Ok(std::ops::ControlFlow::Continue(()))
    /// })?;
    /// # Ok::<(), tare_core::Error>(())
    /// ```
    pub fn predict_each(
        &self,
        inputs: &Inputs,
        mut each: impl FnMut(&str, &[f32]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut goes_on = true;
        for mut split in inputs.splits.iter().cloned() {
            // A loader that did not know the model has left the scaling to do.
            self.model.description().scale(&mut split, &mut Vec::new())?;
            let mut done = 0;
            predict_batches(self, &split, |outputs, samples| {
                for row in outputs.chunks((outputs.len() / samples).max(1)) {
                    goes_on = goes_on && each(&split.name(done), row)?.is_continue();
                    done += 1;
                }
                Ok(goes_on)
            })?;
            if !goes_on {
                break;
            }
        }
        Ok(())
    }
}
