//! From options to a run's data and model. Each may depend on the other, and both on the weights that it starts from.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tare::{Architecture, Dataset, Description, Loader, Model, Result};

use super::folder::weights_at;
use super::options::{Course, Data, Learning};
use super::output::note;
use super::recipe::Recipe;
use super::{Failure, Outcome};

/// The name of the model that is made to fit a table.
pub const DENSE: &str = "dense";
pub const USUAL_MODEL: &str = "lenet";
const USUAL_EPOCHS: usize = 5;
/// A table's run takes about this many steps, within these epochs, at this rate.
const TABLE_STEPS: usize = 2000;
const TABLE_EPOCHS: [usize; 2] = [10, 100];
const TABLE_RATE: f64 = 0.003;
/// The fewer rows a table has, the sooner a model learns them by heart, so its weight decay is this over their number.
const TABLE_DECAY: f64 = 3.0;
const MAX_TABLE_DECAY: f64 = 0.02;

/// What the data was read with besides the options. A run stores it, so that resuming reads the very same samples.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Origin {
    /// That of the starting weights.
    pub description: Description,
    /// Whether the data is a table that the model was made to fit.
    pub is_fitted: bool,
    /// Whether the run is of version 1, which held out by row number.
    pub splits_by_row: bool,
}

impl Origin {
    /// The loader for a model of this shape.
    pub fn loader(&self, shape: &[usize]) -> Loader {
        let loader =
            if self.is_fitted { Loader::for_table() } else { Loader::new(shape) }.continuing(&self.description);
        if self.splits_by_row { super::folder::splitting_by_row(loader) } else { loader }
    }
}

/// A built-in model by its name, or a model file by its path.
pub fn architecture(model: &str) -> Outcome<Architecture> {
    if Path::new(model).is_file() && !is_built_in(model) || model.contains(['.', '/', '\\']) {
        return Ok(Architecture::open(model)?);
    }
    if model == DENSE {
        return Err(Failure::WrongCall("--model dense takes its size from a table, so it needs --data".into()));
    }
    Architecture::built_in(model)
        .map_err(|error| Failure::WrongCall(format!("{error}; or give dense, or a model file's path")))
}

pub fn is_built_in(model: &str) -> bool {
    Architecture::BUILT_IN.contains(&model)
}

/// The model, as far as it is known before the data is read.
pub struct Choice {
    name: String,
    /// Absent if it is to fit a table.
    architecture: Option<Architecture>,
    /// Whether it gives way to a dense model if the data is a table.
    is_open: bool,
    /// Whether it is that of the starting weights.
    is_inherited: bool,
    /// Whether it gets an output for each class.
    is_widened: bool,
    origin: Origin,
}

impl Choice {
    pub fn new(learning: &Learning, course: &Course) -> Outcome<Self> {
        let weights = course.init.as_deref().map(weights_at);
        let description = weights.as_ref().map(Description::open).transpose()?.unwrap_or_default();
        let description = if course.new_head { description.without_classes() } else { description };
        let stored = weights.filter(|_| learning.model.is_none()).map(Architecture::stored_in).transpose()?.flatten();
        let name = learning.model.as_deref().unwrap_or(USUAL_MODEL);
        let is_fitted = name == DENSE && !Path::new(name).is_file();
        let origin = Origin { description, is_fitted, splits_by_row: false };
        if let Some(stored) = stored {
            let is_widened = course.new_head || stored.name().is_some();
            let name = stored.name().unwrap_or("model").into();
            return Ok(Self {
                name,
                architecture: Some(stored),
                is_open: false,
                is_inherited: true,
                is_widened,
                origin,
            });
        }
        Ok(Self {
            name: name.into(),
            architecture: (!is_fitted).then(|| architecture(name)).transpose()?,
            is_open: learning.model.is_none() || name == "mlp",
            is_inherited: false,
            is_widened: is_built_in(name),
            origin,
        })
    }

    pub fn loader(&self) -> Loader {
        let shape = self.architecture.as_ref().map_or(&[][..], Architecture::input_shape);
        self.origin.loader(shape).allow_table(self.is_open || self.origin.is_fitted)
    }

    /// The model for `data`. It also settles the options whose defaults depend on what the data is.
    pub fn fit(mut self, data: &Dataset, recipe: &mut Recipe) -> Outcome<(Architecture, Origin)> {
        let Recipe { learning, course, data: options, batch_size, .. } = recipe;
        let classes = data.classes().len();
        self.origin.is_fitted |= self.is_open && data.is_table();
        let architecture = match self.architecture.filter(|_| !self.origin.is_fitted) {
            Some(architecture) if self.is_widened => architecture.with_outputs(classes)?,
            Some(architecture) => architecture,
            None if classes < 2 => {
                return Err(Failure::Failed("every row has the same label, so there is nothing to learn".into()));
            }
            None if data.input_shape().len() != 1 => {
                return Err(Failure::WrongCall("--model dense is for tables, and these are images".into()));
            }
            None => {
                self.name = DENSE.into();
                // Weights that were trained on raw numbers must go on seeing them.
                options.standardize |= course.init.is_none();
                Architecture::dense(data.input_shape()[0], classes)?
            }
        };
        if self.origin.is_fitted || self.is_inherited && data.input_shape().len() == 1 {
            let [least, most] = TABLE_EPOCHS;
            course.epochs.get_or_insert((TABLE_STEPS / data.train_len().div_ceil(*batch_size)).clamp(least, most));
            learning.lr.get_or_insert(TABLE_RATE);
            learning.weight_decay.get_or_insert((TABLE_DECAY / data.train_len() as f64).min(MAX_TABLE_DECAY));
        }
        course.epochs.get_or_insert(USUAL_EPOCHS);
        learning.model = Some(self.name);
        learning.settle(false)?;
        Ok((architecture, self.origin))
    }
}

impl Data {
    /// With `lazy`, images are listed but not decoded.
    pub fn open(&self, loader: Loader, seed: u64, lazy: bool) -> Result<Dataset> {
        let mut loader = self.mirror.iter().fold(self.reading.apply(loader).seed(seed).lazy(lazy), Loader::mirror);
        if let Some(share) = self.hold_out {
            loader = loader.hold_out(share);
        }
        let data = match (&self.data, &self.test_data) {
            (Some(train), Some(test)) => loader.open_with_test(train, test),
            (Some(path), None) => loader.open(path),
            _ if self.download => loader.download_mnist(),
            _ => loader.sample_mnist(),
        }?;
        if self.classes.is_empty() {
            Ok(data)
        } else {
            data.with_classes(&self.classes).map_err(|error| error.context("--classes"))
        }
    }

    /// `model` with the mean and std of `data`, if that is asked for.
    pub fn standardized(&self, model: Model, data: &Dataset, origin: &Origin) -> Result<Model> {
        let has_statistics = model.description().statistics().is_some();
        if !self.standardize {
            if data.is_table() && !has_statistics {
                note("The columns are not standardised. Most models learn a table better with --standardize");
            }
            return Ok(model);
        }
        if origin.description.statistics().is_some() {
            note("The starting weights keep their own mean and std");
            return Ok(model);
        }
        if has_statistics {
            note("--standardize replaces the model's own mean and std");
        }
        model.standardize(data)
    }
}

impl Course {
    pub fn initialize(&self, model: &Model) -> Outcome {
        let Some(path) = &self.init.as_deref().map(weights_at) else { return Ok(()) };
        let own = model.description().statistics();
        let head = model.layer_names().pop().unwrap_or_default();
        model.load_except(path, self.new_head.then_some(head.as_str()).as_slice()).map_err(|error| {
            let only_the_head = !self.new_head && model.load_except(path, &[&head]).is_ok();
            let advice = if only_the_head { "\nAdd --new-head to load all but the last layer" } else { "" };
            Failure::Failed(format!("{error}{advice}"))
        })?;
        if own.is_some() && own != model.description().statistics() {
            note("The mean and std that the starting weights were trained with replace the model's own");
        }
        Ok(())
    }
}
