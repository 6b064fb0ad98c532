//! One reader for each kind of file, and the choice among them. A reader tells what the file holds and no more:
//! scaling, matching classes and holding out are the same for all, and happen afterwards.

mod arrange;
mod array;
pub mod cifar;
#[cfg(feature = "download")]
pub mod download;
pub mod idx;
pub mod images;
mod labels;
pub mod mnist;
pub mod npz;
pub mod table;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use tare_core::{Error, Result, ensure, error};

use self::images::{decode, folder};
use super::{Dataset, Loader, Reader};

const PICKLE: &str = "this is a pickle; save arrays with numpy.savez, or weights with safetensors.torch.save_file";
const SPREADSHEET: &str = "this is a spreadsheet; save it as CSV";
const PARQUET: &str = "this is a Parquet file; save it as CSV, as with pandas.read_parquet(...).to_csv(...)";
const TAR: &str = "this is a tar archive; unpack it (tar -xf), and give what it held";
const ARCHIVE: &str = "this is a compressed archive; unpack it, and give what it held";
/// How xz, 7-Zip, RAR, Zstandard and zip files start.
const ARCHIVE_MARKS: [&[u8]; 5] = [b"\xfd7z", b"7z\xbc", b"Rar!", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"];
const GZIP: [u8; 2] = [0x1f, 0x8b];

/// A file's contents, inflated if it is gzipped.
fn inflated<'a>(mut file: impl BufRead + 'a) -> Box<dyn Read + 'a> {
    let is_gzipped = file.fill_buf().is_ok_and(|start| start.starts_with(&GZIP));
    if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) }
}

/// A file to be read a piece at a time, and its size. The caller adds its name to any error.
fn stream(path: &Path) -> Result<(BufReader<File>, u64)> {
    let open = || File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
    open().map(|(size, file)| (BufReader::with_capacity(1 << 16, file), size)).map_err(|cause| error!(Io, "{cause}"))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Data, "the file is damaged or cut short: {cause}")
}

/// The first of `parts` to train on, and any second to test on.
fn paired(mut parts: Vec<Dataset>) -> Result<Dataset> {
    let train = parts.remove(0);
    parts.into_iter().try_fold(train, Dataset::with_test)
}

/// A file's name in lower case.
fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// What a path leads to. Contents count before names.
pub enum Format {
    Folder,
    Image,
    Idx,
    Cifar,
    Npy,
    Npz,
    Text,
}

impl Format {
    /// Files of kinds that people may try, but that tare does not read, are an error that says what to do.
    pub fn of(path: &Path) -> Result<Self> {
        let fail = |cause| Error::io(path, cause);
        let kind = path.metadata().map_err(fail)?;
        if kind.is_dir() {
            return Ok(Self::Folder);
        }
        ensure!(kind.is_file(), Data, "{}: this is neither a file nor a folder", path.display());
        let mut start = Vec::new();
        File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut start)).map_err(fail)?;
        // The end is missing here, so whether the file is whole is for its reader to say.
        let mut head = Vec::new();
        let _ = inflated(&start[..]).take(512).read_to_end(&mut head);
        let may_be_cifar = (kind.len() % 3073 == 0 || !idx::starts_so(&head)) && head.first() < Some(&0x80);
        let advice = match &head[..] {
            _ if head.get(257..262) == Some(b"ustar") => TAR,
            _ if start.starts_with(b"PK\x03") || start.starts_with(b"PK\x05") => return Ok(Self::Npz),
            _ if start.starts_with(npz::NPY) => return Ok(Self::Npy),
            _ if decode::is_image(&start) || decode::has_image_name(path) => return Ok(Self::Image),
            _ if cifar::has_name(path) && may_be_cifar => return Ok(Self::Cifar),
            [0, 0, ..] => return Ok(Self::Idx),
            [0x80, 2..=5, ..] => PICKLE,
            [0xd0, 0xcf, 0x11, 0xe0, ..] => SPREADSHEET,
            [b'P', b'A', b'R', b'1', 0..0x20, ..] => PARQUET,
            [0x89, b'H', b'D', b'F', ..] => "this is an HDF5 file; save its arrays with numpy.savez",
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => ARCHIVE,
            _ if ARCHIVE_MARKS.iter().any(|mark| head.starts_with(mark)) => ARCHIVE,
            _ => return Ok(Self::Text),
        };
        Err(error!(Data, "{}: {advice}", path.display()))
    }
}

/// Reads labelled data. If it is `alone`, with no other data to test on or for, an image folder must have several
/// classes.
pub fn open(path: &Path, reader: &mut Reader, alone: bool) -> Result<Dataset> {
    let advice = match Format::of(path)? {
        Format::Folder => return open_folder(path, reader, alone),
        Format::Npz => return npz::open(path, reader),
        Format::Text => return table::open(path, reader),
        Format::Cifar => return cifar::open(vec![vec![path.into()]], reader),
        Format::Image => "one image is not enough to train on; give a folder with a subfolder for each class",
        Format::Idx => "for IDX data, give the folder that holds the images and the labels",
        Format::Npy => "one array has no labels; save x_train and y_train together with numpy.savez",
    };
    Err(error!(Data, "{}: {advice}", path.display()))
}

fn open_folder(path: &Path, reader: &mut Reader, alone: bool) -> Result<Dataset> {
    if let Some(data) = idx::open(path, reader)? {
        return Ok(data);
    }
    let batches = cifar::list(path)?;
    if !batches.is_empty() {
        return cifar::open(batches, reader);
    }
    let layout = folder::Layout::of(path, reader)?;
    if !layout.has_classes()
        && let Some(data) = table::listing::open_folder(path, reader)?
    {
        return Ok(data);
    }
    let Some(inner) = wrapped(path, reader)? else { return layout.open(reader, alone) };
    reader.notes.push(format!("the data is in {}", inner.display()));
    open_folder(&inner, reader, alone)
}

/// The only folder in `folder`, if that holds data rather than the images of one class.
fn wrapped(folder: &Path, loader: &Loader) -> Result<Option<PathBuf>> {
    let [inner] = &folder::subfolders(folder)?[..] else { return Ok(None) };
    let is_class = folder::is_known_class(inner, loader);
    let real = |path: &Path| path.canonicalize().ok();
    let leads_back = real(inner).zip(real(folder)).is_none_or(|(inner, folder)| folder.starts_with(inner));
    let contents = folder::entries(inner)?;
    let has_list = contents.iter().any(|path| path.extension().is_some_and(|ending| ending == "csv"));
    let has_images = contents.iter().any(|path| decode::has_image_name(path));
    let has_classes = contents.iter().filter(|path| path.is_dir()).count() > 1;
    Ok((!is_class && !leads_back && (has_classes || has_list || !has_images)).then(|| inner.clone()))
}
