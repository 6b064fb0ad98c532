//! The options for reading files, and the choice of a reader.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tare_core::{Result, ensure, error};

use super::column::check_shape;
use super::{Dataset, idx};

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

/// Reads data files for a model, with options.
///
/// ```no_run
/// # use tare_nn::data as tare;
/// let flowers = tare::Loader::new([3, 150, 150]).seed(7).skip_damaged(true).open("flowers")?;
/// flowers.notes().iter().for_each(|note| eprintln!("{note}"));
/// # Ok::<(), tare_core::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
#[expect(dead_code, reason = "read by the readers that come next")]
pub struct Loader {
    pub(super) shape: Vec<usize>,
    pub(super) seed: u64,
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
        Self {
            shape: shape.as_ref().to_vec(),
            seed: 0,
            skip_damaged: false,
            lazy: false,
            label_column: None,
            channels_last: None,
            mirrors: Vec::new(),
            cache_dir: None,
            progress: None,
        }
    }

    /// The seed that picks the test images of a folder that has none set aside. The default is 0.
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

    /// Reads a folder of IDX files, an image folder, a `.csv` or an `.npz`.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Dataset> {
        let path = path.as_ref();
        check_shape(&self.shape)?;
        let files = idx::find(path)?;
        ensure!(!files.is_empty(), Data, "{}: there are no IDX files", path.display());
        idx::open(&files, self)
    }

    /// All of MNIST, fetched into the cache folder unless it is there already, and checked against its SHA-256 sums.
    pub fn download_mnist(&self) -> Result<Dataset> {
        Err(error!(Invalid, "tare was built without its `download` feature"))
    }
}
