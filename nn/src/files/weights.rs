//! Saving and loading a model's weights.

use std::collections::HashMap;
use std::path::Path;

use tare_core::{Floats, Param, Result, ensure, error, param};

use super::archive::BATCH_COUNT;
use super::{Architecture, Archive, Array, describe, description, names, rebuild, state};
use crate::model::is_under;
use crate::{Model, TrainingState};

impl Model {
    /// Writes the weights as safetensors, under PyTorch's names and layouts, with its
    /// [`description`](Self::description) and any [`Architecture`]. The same model gives the same bytes. If the save
    /// fails, an older file stays whole.
    ///
    /// ```
    /// # mod tare { pub use tare_nn::{Model, files::Architecture}; }
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// let model = tare::Architecture::built_in("lenet")?.build()?;
    /// model.save(&path)?;
    /// let copy = tare::Model::open(&path)?;
    /// assert_eq!(copy.named_parameters()[0].1.to_vec()?, model.named_parameters()[0].1.to_vec()?);
    /// # Ok::<(), tare_core::Error>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        archive_with(self, param::values)?.write(path.as_ref())
    }

    /// Takes its weights, by name, from a safetensors file of tare's or a PyTorch state dict in f32, f16 or bf16. A
    /// file of tare's brings its description, mean and std included. On an error, which lists every missing, extra,
    /// misshapen or NaN tensor, the model is unchanged.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.load_except(path, &[])
    }

    /// As [`load`](Self::load), but the layers or parameters named in `kept` stay as they are, whatever the file has
    /// for them. That gives pretrained weights a new head: `model.load_except(path, &["fc"])`. The file's
    /// classes are left behind.
    pub fn load_except(&self, path: impl AsRef<Path>, kept: &[&str]) -> Result<()> {
        Archive::read_as(path.as_ref(), |archive| fill(self, archive, kept))
    }

    /// The model in a file that `tare train` wrote, or that was saved from a model with an [`Architecture`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Archive::read_as(path.as_ref(), |archive| {
            let undescribed = || error!(Data, "it holds weights, but does not describe their model");
            let model = rebuild(&archive)?.ok_or_else(undescribed)?.build()?;
            fill(&model, archive, &[]).map(|()| model)
        })
    }
}

fn archive_with(model: &Model, values: impl Fn(&Param) -> Result<Floats>) -> Result<Archive> {
    let mut archive = Archive::default();
    for (name, parameter) in model.state_dict() {
        archive.arrays.insert(name, Array { shape: parameter.shape().into(), values: values(&parameter)? });
    }
    model.architecture().map(|architecture| describe(architecture, &mut archive)).transpose()?;
    description::write(model.description(), &mut archive);
    Ok(archive)
}

/// What [`Model::save`] would write if the run ended at `state`: with the best epoch's weights, if it keeps those.
pub fn checkpoint_archive(model: &Model, state: &TrainingState) -> Result<Archive> {
    let weights = model.values().zip(state.earlier_best().unwrap_or(&state.weights));
    let weights: HashMap<_, _> = weights.map(|((_, value), (_, saved))| (param::id(value), saved)).collect();
    let saved = |value: &Param| weights.get(&param::id(value)).map(|&saved| saved.clone());
    archive_with(model, |value| saved(value).map_or_else(|| param::values(value), Ok))
}

fn fill(model: &Model, mut archive: Archive, kept: &[&str]) -> Result<()> {
    let is_state = archive.metadata.contains_key(state::KEY);
    ensure!(!is_state, Data, "this is a state of training, for resuming; a run's weights are in model.safetensors");
    let stored = description::read(&archive)?;
    let mut parameters = model.state_dict();
    names::unwrap(&mut archive, &parameters);
    // What the first layer was given says nothing about a new one.
    let has_new_inputs = parameters.first().is_some_and(|(name, _)| kept.iter().any(|part| is_under(name, part)));
    for part in kept {
        let mut names = parameters.iter().map(|(name, _)| name).chain(archive.arrays.keys());
        ensure!(names.any(|name| is_under(name, part)), Invalid, "neither it nor the model has weights in '{part}'");
        parameters.retain(|(name, _)| !is_under(name, part));
        archive.arrays.retain(|name, _| !is_under(name, part));
    }
    let mut faults = names::untie(&mut archive, &parameters);
    let mut matched = Vec::new();
    for (name, parameter) in parameters {
        let shape = parameter.shape();
        // A buffer may be a mask, where infinities are meant.
        let unusable = |value: &f32| value.is_nan() || value.is_infinite() && !param::is_buffer(&parameter);
        match archive.arrays.remove(&name) {
            Some(mut array) if array.shape == shape => {
                array.values.hold()?;
                faults.extend(array.values.held()?.iter().any(unusable).then(|| format!("not finite: {name}")));
                matched.push((parameter, array.values));
            }
            Some(array) => {
                faults.push(format!("misshapen: {name} is {:?} in the file, {shape:?} in the model", array.shape))
            }
            // Files from before PyTorch had this counter lack it, and PyTorch lets that pass too.
            None if name.ends_with(BATCH_COUNT) => {}
            None => faults.push(format!("missing: {name} {shape:?}")),
        }
    }
    faults.extend(archive.arrays.iter().map(|(name, array)| format!("extra: {name} {:?}", array.shape)));
    ensure!(faults.is_empty(), Shape, "the weights do not fit the model:\n  {}", faults.join("\n  "));
    matched.into_iter().try_for_each(|(parameter, values)| param::set_values(&parameter, &values))?;
    let built_for = model.architecture().map(Architecture::input_shape);
    let stored = if kept.is_empty() { stored } else { stored.without_classes() };
    if !has_new_inputs {
        model.about.set(stored.loaded_over(model.description(), built_for));
    }
    Ok(())
}
