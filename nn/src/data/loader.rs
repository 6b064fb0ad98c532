//! The options for reading files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tare_core::{Result, error};

use super::description::{Scaling, is_pictorial};
use super::{Dataset, Description, formats};
use crate::Model;

/// How far a long piece of loading has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LoadProgress<'a> {
    /// What is being done, such as `decoding images`.
    pub task: &'a str,
    /// The work done, which equals `total` when the task ends well.
    pub done: u64,
    /// All the work, or 0 while that is unknown.
    pub total: u64,
    /// Whether the work is counted in bytes rather than in images.
    pub in_bytes: bool,
}

type Callback = Arc<dyn Fn(LoadProgress<'_>) + Send + Sync>;

/// What samples are read for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Purpose {
    #[default]
    Training,
    /// Of data with a test split, only that is read.
    Testing,
    Prediction,
}

/// Reads data files for a model, with options. The default is [`for_table`](Self::for_table).
///
/// ```no_run
/// # use tare_nn::data as tare;
/// let flowers = tare::Loader::new([3, 150, 150]).seed(7).skip_damaged(true).open("flowers")?;
/// flowers.notes().iter().for_each(|note| eprintln!("{note}"));
/// # Ok::<(), tare_core::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Loader {
    /// Empty if only tables are read.
    pub(super) shape: Vec<usize>,
    /// Whether even a table must have that shape, rather than keeping its own width.
    pub(super) must_fit: bool,
    pub(super) purpose: Purpose,
    /// What the model was trained with, as far as that is known.
    pub(super) known: Description,
    pub(super) seed: u64,
    pub(super) hold_out: Option<f64>,
    pub(super) splits_by_row: bool,
    pub(super) ignored_columns: Vec<String>,
    pub(super) pixel_max: Option<f32>,
    pub(super) skip_damaged: bool,
    pub(super) lazy: bool,
    pub(super) label_column: Option<String>,
    pub(super) channels_last: Option<bool>,
    pub(super) mirrors: Vec<String>,
    cache_dir: Option<PathBuf>,
    progress: Option<Callback>,
}

impl Loader {
    /// For a model that takes samples of `shape`, to which images are converted as by [`Dataset::resized`].
    pub fn new(shape: impl AsRef<[usize]>) -> Self {
        Self { shape: shape.as_ref().to_vec(), must_fit: true, ..Self::default() }
    }

    /// For a table whose model is yet to be made. Its columns decide [`Dataset::input_shape`], its numbers stay as they
    /// are, and a fifth of it is held out unless it has a test split.
    pub fn for_table() -> Self {
        Self::default()
    }

    /// For samples that a trained `model` is to predict or to be tested on. They are read as its training data was, and
    /// nothing is held out unless [`hold_out`](Self::hold_out) says so.
    pub fn for_model(model: &Model) -> Result<Self> {
        let mut known = model.description().clone();
        let unknown = "the model has not been trained or loaded, so the shape of its input is unknown";
        let shape = known.input.clone().ok_or_else(|| error!(Invalid, "{unknown}"))?;
        if known.scaling.is_none() && !known.version_1 && !is_pictorial(&shape) {
            known.scaling = Some(Scaling::Plain);
        }
        Ok(Self { known, purpose: Purpose::Testing, ..Self::new(shape) })
    }

    /// For more training of the weights that `description` came with. Columns, scaling and the test split are theirs,
    /// and a class that they know keeps its output.
    pub fn continuing(self, description: &Description) -> Self {
        Self { known: description.clone(), ..self }
    }

    /// Whether rows that are not images are read as by [`for_table`](Self::for_table), rather than having to fit the
    /// shape. [`Dataset::is_table`] tells what was found.
    pub fn allow_table(self, allows_table: bool) -> Self {
        Self { must_fit: !allows_table, ..self }
    }

    /// The share of each class to test on, for data with no test split; 0 for none. By default it is what the model's
    /// training held out, or else a fifth of images in folders and of a table whose model is yet to be made.
    pub fn hold_out(self, share: f64) -> Self {
        Self { hold_out: Some(share), ..self }
    }

    /// Adds a column of a CSV file to leave out: its name, or its number counted from 1.
    pub fn ignore_column(mut self, column: impl Into<String>) -> Self {
        self.ignored_columns.push(column.into());
        self
    }

    /// The number that stands for white in an array or a CSV file, such as 1, 255 or 65535, where tare cannot tell.
    pub fn pixel_max(self, white: f32) -> Self {
        Self { pixel_max: Some(white), ..self }
    }

    /// The seed that picks the samples to hold out. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether images that cannot be decoded are left out, with a note, rather than being an error.
    pub fn skip_damaged(self, skip_damaged: bool) -> Self {
        Self { skip_damaged, ..self }
    }

    /// Whether images are only listed now, and decoded each time they are read. That opens a folder at once and writes
    /// no cache, which suits planning; but training is slower, and stops when it meets a damaged file.
    pub fn lazy(self, lazy: bool) -> Self {
        Self { lazy, ..self }
    }

    /// The column of a CSV file that holds the labels: its name, its number counted from 1, `first` or `last`.
    pub fn label_column(self, column: impl Into<String>) -> Self {
        Self { label_column: Some(column.into()), ..self }
    }

    /// Whether an array or a CSV row holds images as `[H, W, C]` rather than `[C, H, W]`, where its shape cannot tell.
    pub fn channels_last(self, last: bool) -> Self {
        Self { channels_last: Some(last), ..self }
    }

    /// Adds the address of a folder to download from, in place of `TARE_MNIST_MIRROR` and the public mirrors.
    pub fn mirror(mut self, url: impl Into<String>) -> Self {
        self.mirrors.push(url.into());
        self
    }

    /// The folder for downloads and decoded images, in place of `TARE_CACHE_DIR` and the user's cache folder.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// A function to call, from any thread, as images are decoded and files are downloaded.
    pub fn on_progress(self, callback: impl Fn(LoadProgress<'_>) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(callback)), ..self }
    }

    /// Reads an image folder, a `.csv`, an `.npz`, or a folder of IDX or CIFAR-10 files.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Dataset> {
        self.finish(self.read(path.as_ref(), self.is_training())?)
    }

    /// Reads data to train on and data to test on from two places, such as a pair of CSV files.
    pub fn open_with_test(&self, train: impl AsRef<Path>, test: impl AsRef<Path>) -> Result<Dataset> {
        let data = self.read(train.as_ref(), false)?;
        let tester = self.testing(&data);
        self.finish(data.with_test(tester.read(test.as_ref(), false)?)?.noting_twins()?)
    }

    /// All of MNIST, fetched into the cache folder unless it is there already, and checked against its SHA-256 sums.
    pub fn download_mnist(&self) -> Result<Dataset> {
        #[cfg(feature = "download")]
        return self.finish(self.noting(formats::download::mnist)?);
        #[cfg(not(feature = "download"))]
        Err(error!(Invalid, "downloading needs tare's `download` feature"))
    }

    /// [`Mnist::sample`](super::Mnist::sample), with these options.
    pub fn sample_mnist(&self) -> Result<Dataset> {
        self.finish(self.noting(formats::mnist::sample)?)
    }

    /// For the test samples that go with `train`.
    pub(super) fn testing(&self, train: &Dataset) -> Self {
        let shape = train.input_shape().to_vec();
        Self { shape, must_fit: true, purpose: Purpose::Testing, known: train.description.clone(), ..self.clone() }
    }

    /// For samples that need no labels.
    pub(super) fn predicting(&self) -> Self {
        Self { must_fit: true, purpose: Purpose::Prediction, ..self.clone() }
    }

    pub(super) fn is_training(&self) -> bool {
        self.purpose == Purpose::Training
    }

    pub(super) fn cache(&self) -> PathBuf {
        self.cache_dir.clone().or_else(tare_core::cache_dir).unwrap_or(".tare-cache".into())
    }

    pub(super) fn report(&self, task: &str, done: u64, total: u64, in_bytes: bool) {
        if let Some(callback) = &self.progress {
            callback(LoadProgress { task, done, total, in_bytes });
        }
    }
}

/// Has `loader` hold out by row number, for resuming a run of version 1.
pub fn splitting_by_row(loader: Loader) -> Loader {
    Loader { splits_by_row: true, ..loader }
}
