//! From options to a run's data and model. Each may depend on the other, and both on the weights that it starts from.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tare::{Architecture, Dataset, Description, Device, Loader, Ranks, Result};
use tare_nn::data::splitting_by_row;

use super::folder::weights_at;
use super::options::Data;
use super::output::note;
use super::recipe::Recipe;
use super::run::Run;
use super::{Failure, Outcome};

/// The name of the model that is made to fit a table.
pub const DENSE: &str = "dense";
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
        let loader = if self.is_fitted { Loader::for_table() } else { Loader::new(shape) };
        let loader = loader.continuing(&self.description);
        if self.splits_by_row { splitting_by_row(loader) } else { loader }
    }
}

/// A built-in model by its name, or a model file by its path.
pub fn architecture(model: &str) -> Outcome<Architecture> {
    if Path::new(model).is_file() && !is_built_in(model) || model.contains(['.', '/', '\\']) {
        return Ok(Architecture::open(model)?);
    }
    require!(
        model != DENSE,
        WrongCall,
        "--model dense takes its size from a table, so it needs --data, in train or plan"
    );
    let unknown = |error| Failure::WrongCall(format!("{error}; or give dense, or a model file's path"));
    Architecture::built_in(model).map_err(unknown)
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
    pub fn new(Recipe { learning, course, .. }: &Recipe) -> Outcome<Self> {
        // A wrong call is told before any data is read, though the defaults wait for the data.
        learning.clone().settle(false)?;
        let weights = course.init.as_deref().map(weights_at);
        let description = weights.as_ref().map(Description::open).transpose()?.unwrap_or_default();
        let description = if course.new_head { description.without_classes() } else { description };
        let stored = weights.filter(|_| learning.model.is_none()).map(Architecture::stored_in).transpose()?.flatten();
        let name = stored.as_ref().map_or(learning.name(), |stored| stored.name().unwrap_or("model")).to_owned();
        let is_inherited = stored.is_some();
        let is_fitted = !is_inherited && name == DENSE && !Path::new(&name).is_file();
        let is_open = !is_inherited && (learning.model.is_none() || name == "mlp");
        let is_widened = stored.as_ref().map_or(is_built_in(&name), |it| course.new_head || it.name().is_some());
        let architecture = if is_inherited || is_fitted { stored } else { Some(architecture(&name)?) };
        let origin = Origin { description, is_fitted, splits_by_row: false };
        Ok(Self { name, architecture, is_open, is_inherited, is_widened, origin })
    }

    pub fn loader(&self) -> Loader {
        let shape = self.architecture.as_ref().map_or(&[][..], Architecture::input_shape);
        self.origin.loader(shape).allow_table(self.is_open || self.origin.is_fitted)
    }

    /// The run on `data`. It also settles the options whose defaults depend on what the data is.
    pub fn fit(mut self, mut recipe: Recipe, data: Dataset, device: Device, ranks: &Ranks) -> Outcome<Run> {
        let Recipe { learning, course, data: options, batch_size, .. } = &mut recipe;
        let classes = data.classes().len();
        self.origin.is_fitted |= self.is_open && data.is_table();
        let architecture = match self.architecture.filter(|_| !self.origin.is_fitted) {
            Some(architecture) if self.is_widened => architecture.with_outputs(classes)?,
            Some(architecture) => architecture,
            None => {
                require!(classes > 1, Failed, "every row has the same label, so there is nothing to learn");
                require!(data.input_shape().len() == 1, WrongCall, "--model dense is for tables, and these are images");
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
        Ok(Run { recipe, architecture, origin: self.origin, device, data, ranks: ranks.clone() })
    }
}

impl Data {
    /// With `lazy`, images are listed but not decoded.
    pub fn open(&self, loader: Loader, seed: u64, lazy: bool) -> Result<Dataset> {
        let mut loader = self.mirror.iter().fold(self.reading.apply(loader).seed(seed).lazy(lazy), Loader::mirror);
        if let Some(share) = self.hold_out {
            loader = loader.hold_out(share);
        }
        if !self.mirror.is_empty() && !self.download {
            note("Nothing is downloaded: --mirror applies only to --download");
        }
        let data = match (&self.data, &self.test_data) {
            (Some(train), Some(test)) => loader.open_with_test(train, test),
            (Some(path), None) => loader.open(path),
            _ if self.download => loader.download_mnist(),
            _ => loader.sample_mnist(),
        }?;
        let are_named = !self.classes.is_empty();
        if are_named { data.with_classes(&self.classes).map_err(|error| error.context("--classes")) } else { Ok(data) }
    }
}

impl Recipe {
    /// Opens the device and reads the data at the same time: on a GPU, each can take as long as the training.
    pub fn open(&mut self, loader: Loader, ranks: &Ranks) -> Result<(Device, Dataset)> {
        let source = self.data.clone();
        let seed = self.learning.seed;
        let reader = std::thread::spawn(move || source.open(loader, seed, false));
        let device = self.hardware.choose_among(ranks)?;
        // The same bits come only from the same device and thread count, so what was chosen is stored.
        self.hardware.device = device.to_string();
        self.hardware.threads.get_or_insert(tare_core::ranks::threads(ranks) as u16);
        device.open()?;
        let data = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        data.notes().iter().for_each(note);
        Ok((device, data))
    }
}
