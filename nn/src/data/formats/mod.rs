//! One reader for each kind of file, and the choice among them. A reader tells what the file holds and no more:
//! scaling, matching classes and holding out are the same for all, and happen afterwards.

mod arrange;
pub mod array;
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
use super::{Dataset, Loader};

const PICKLE: &str = "this is a pickle; save arrays with numpy.savez, or weights with safetensors.torch.save_file";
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
        let advice = match &head[..] {
            _ if head.get(257..262) == Some(b"ustar") => {
                "this is a tar archive; unpack it (tar -xf), and give what it held"
            }
            _ if start.starts_with(b"PK\x03") || start.starts_with(b"PK\x05") => return Ok(Self::Npz),
            _ if start.starts_with(npz::NPY) => return Ok(Self::Npy),
            _ if decode::is_image(&start) || decode::has_image_name(path) => return Ok(Self::Image),
            _ if cifar::has_name(path)
                && (kind.len() % 3073 == 0 || !idx::starts_so(&head))
                && head.first() < Some(&0x80) =>
            {
                return Ok(Self::Cifar);
            }
            [0, 0, ..] => return Ok(Self::Idx),
            [0x80, 2..=5, ..] => PICKLE,
            [0xd0, 0xcf, 0x11, 0xe0, ..] => "this is a spreadsheet; save it as CSV",
            [b'P', b'A', b'R', b'1', 0..0x20, ..] => {
                "this is a Parquet file; save it as CSV, as with pandas.read_parquet(...).to_csv(...)"
            }
            [0x89, b'H', b'D', b'F', ..] => "this is an HDF5 file; save its arrays with numpy.savez",
            [b'B', b'Z', b'h', b'1'..=b'9', ..]
            | [0xfd, b'7', b'z', ..]
            | [b'7', b'z', 0xbc, ..]
            | [b'R', b'a', b'r', b'!', ..]
            | [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [b'P', b'K', 3, 4, ..] => "this is a compressed archive; unpack it, and give what it held",
            _ => return Ok(Self::Text),
        };
        Err(error!(Data, "{}: {advice}", path.display()))
    }
}

/// Reads labelled data. If it is `alone`, with no other data to test on or for, an image folder must have several
/// classes.
pub fn open(path: &Path, loader: &Loader, alone: bool) -> Result<Dataset> {
    let advice = match Format::of(path)? {
        Format::Folder => return open_folder(path, loader, alone),
        Format::Npz => return npz::open(path, loader),
        Format::Text => return table::open(path, loader),
        Format::Cifar => return cifar::open([vec![path.into()], Vec::new()], loader),
        Format::Image => "one image is not enough to train on; give a folder with a subfolder for each class",
        Format::Idx => "for IDX data, give the folder that holds the images and the labels",
        Format::Npy => "one array has no labels; save x_train and y_train together with numpy.savez",
    };
    Err(error!(Data, "{}: {advice}", path.display()))
}

fn open_folder(path: &Path, loader: &Loader, alone: bool) -> Result<Dataset> {
    if let Some(data) = idx::open(path, loader)? {
        return Ok(data);
    }
    let batches = cifar::list(path)?;
    if batches.iter().any(|files| !files.is_empty()) {
        return cifar::open(batches, loader);
    }
    let layout = folder::Layout::of(path, loader)?;
    if !layout.has_classes()
        && let Some(data) = table::listing::open_folder(path, loader)?
    {
        return Ok(data);
    }
    match wrapped(path, loader)? {
        Some(inner) => {
            Ok(open_folder(&inner, loader, alone)?.with_notes(vec![format!("the data is in {}", inner.display())]))
        }
        None => layout.open(loader, alone),
    }
}

/// The only folder in `folder`, if that holds data rather than the images of one class.
fn wrapped(folder: &Path, loader: &Loader) -> Result<Option<PathBuf>> {
    let [inner] = &folder::subfolders(folder)?[..] else { return Ok(None) };
    let is_class = loader.known.classes().contains(&folder::name(inner));
    let leads_back = inner
        .canonicalize()
        .ok()
        .zip(folder.canonicalize().ok())
        .is_none_or(|(inner, folder)| folder.starts_with(inner));
    let contents = folder::entries(inner)?;
    let has_list = contents.iter().any(|path| path.extension().is_some_and(|ending| ending == "csv"));
    let has_images = contents.iter().any(|path| decode::has_image_name(path));
    let has_classes = contents.iter().filter(|path| path.is_dir()).count() > 1;
    Ok((!is_class && !leads_back && (has_classes || has_list || !has_images)).then(|| inner.clone()))
}
