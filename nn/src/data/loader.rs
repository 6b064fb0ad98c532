//! The options for reading files, and the choice of a reader.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tare_core::{Error, Result, ensure, error};

use super::Dataset;
use super::column::check_shape;
use super::formats::images::{decode, folder};
use super::formats::{idx, npz, table};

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
        self.read(path.as_ref(), true)?.noting_empty_classes()
    }

    /// Reads data to train on and data to test on from two places, such as a pair of CSV files.
    pub fn open_with_test(&self, train: impl AsRef<Path>, test: impl AsRef<Path>) -> Result<Dataset> {
        self.read(train.as_ref(), false)?.with_test(self.read(test.as_ref(), false)?)?.noting_empty_classes()
    }

    /// All of MNIST, fetched into the cache folder unless it is there already, and checked against its SHA-256 sums.
    pub fn download_mnist(&self) -> Result<Dataset> {
        #[cfg(feature = "download")]
        return super::formats::download::mnist(self);
        #[cfg(not(feature = "download"))]
        Err(error!(Invalid, "downloading needs tare's `download` feature"))
    }

    fn read(&self, path: &Path, alone: bool) -> Result<Dataset> {
        check_shape(&self.shape)?;
        let advice = match Format::of(path)? {
            Format::Folder => return idx::open(path, self)?.map_or_else(|| folder::open(path, self, alone), Ok),
            Format::Npz => return npz::open(path, self),
            Format::Text => return table::open(path, self),
            Format::Image => "one image is not enough to train on; give a folder with a subfolder for each class",
            Format::Idx => "for IDX data, give the folder that holds the images and the labels; unpack any other file",
            Format::Npy => "one array has no labels; save x_train and y_train together with numpy.savez",
        };
        Err(error!(Data, "{}: {advice}", path.display()))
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

/// What a path leads to. Contents count before names.
pub(super) enum Format {
    Folder,
    Image,
    Idx,
    Npy,
    Npz,
    Text,
}

impl Format {
    pub(super) fn of(path: &Path) -> Result<Self> {
        let kind = path.metadata().map_err(|cause| Error::io(path, cause))?;
        if kind.is_dir() {
            return Ok(Self::Folder);
        }
        ensure!(kind.is_file(), Data, "{}: this is neither a file nor a folder", path.display());
        Ok(match &decode::head(path).map_err(|cause| Error::io(path, cause))?[..] {
            [b'P', b'K', 3 | 5, ..] => Self::Npz,
            head if head.starts_with(npz::NPY) => Self::Npy,
            head if decode::is_image(head) || decode::has_image_name(path) => Self::Image,
            head if head.starts_with(&idx::GZIP) || head.starts_with(&[0, 0]) => Self::Idx,
            _ => Self::Text,
        })
    }
}
