//! A run whose data and model are settled, which `tare train` carries out and `tare plan` describes.

use std::path::Path;

use tare::{Architecture, Dataset, Device, Model, Ranks, Result, Trainer};
use tare_nn::Inspect;

use super::folder::weights_at;
use super::options::{Augment, ClassWeights};
use super::output::note;
use super::recipe::Recipe;
use super::start::Origin;
use super::{Failure, Outcome};

pub struct Run {
    pub recipe: Recipe,
    pub architecture: Architecture,
    pub origin: Origin,
    pub device: Device,
    pub data: Dataset,
    pub ranks: Ranks,
}

impl Run {
    /// The model, with the weights of `--init` if it `is_starting`, and otherwise with only their description.
    pub fn model(&self, is_starting: bool) -> Outcome<Model> {
        let mut model = self.recipe.learning.build(&self.architecture)?;
        if !is_starting {
            model = model.with_description(&self.origin.description);
        } else if let Some(init) = &self.recipe.course.init {
            load(&model, &weights_at(init), self.recipe.course.new_head)?;
        }
        let has_statistics = model.description().statistics().is_some();
        if !self.recipe.data.standardize {
            if self.data.is_table() && !has_statistics {
                note("The columns are not standardised. Most models learn a table better with --standardize");
            }
        } else if self.origin.description.statistics().is_some() {
            note("The starting weights keep their own mean and std");
        } else {
            if has_statistics {
                note("--standardize replaces the model's own mean and std");
            }
            model = model.standardize(&self.data)?;
        }
        Ok(model)
    }

    pub fn trainer<'a>(&self, model: &Model) -> Result<Trainer<'a>> {
        let Recipe { learning, course, hardware, batch_size, .. } = &self.recipe;
        let mut trainer = learning.trainer(model, hardware, self.device, &self.ranks).batch_size(*batch_size);
        if course.class_weights == Some(ClassWeights::Balanced) {
            let mut weights = self.data.balanced_weights(model)?;
            // A model file may have more outputs than there are classes.
            weights.resize(self.architecture.outputs()?, 1.0);
            trainer = trainer.loss(learning.loss().class_weights(weights));
        }
        // An eighth of the shorter side, as in the usual recipe of 4 pixels in 32.
        let shift = (self.data.input_shape().iter().skip(1).min().unwrap_or(&0) / 8).clamp(1, 127);
        let trainer = if let Some(epochs) = course.patience { trainer.patience(epochs) } else { trainer };
        Ok(trainer
            .keep_best(course.keep_best)
            .max_steps(course.steps.unwrap_or(usize::MAX))
            .schedule(course.schedule.parse()?)
            .warmup(course.warmup.unwrap_or(0))
            .shuffle(!course.no_shuffle)
            .random_flip(course.augment.contains(&Augment::Flip))
            .random_crop(if course.augment.contains(&Augment::Crop) { shift } else { 0 })
            .lean())
    }
}

fn load(model: &Model, path: &Path, new_head: bool) -> Outcome {
    let own = model.description().statistics();
    let head = model.layer_names().pop().unwrap_or_default();
    model.load_except(path, new_head.then_some(head.as_str()).as_slice()).map_err(|error| {
        let only_the_head = !new_head && model.load_except(path, &[&head]).is_ok();
        let advice = if only_the_head { "\nAdd --new-head to load all but the last layer" } else { "" };
        Failure::Failed(format!("{error}{advice}"))
    })?;
    if own.is_some() && own != model.description().statistics() {
        note("The mean and std that the starting weights were trained with replace the model's own");
    }
    Ok(())
}
