//! NumPy's `.npy`, and the zip archive of them that is an `.npz`.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, FileReader, ZipArchive, ZipArchiveEntryWayfinder};
use rayon::prelude::*;
use tare_core::{Error, Result, ensure, error};

use super::array::{self, Array, Element, Header};
use super::{PICKLE, SPREADSHEET, damaged, stream};
use crate::data::{Dataset, Reader, listed, quoted};

pub const NPY: &[u8] = b"\x93NUMPY";

// An array's name is a word for what it holds and one for its part, as in `x_train` or `test_labels`.
const INPUTS: [&str; 7] = ["x", "images", "image", "imgs", "inputs", "features", "data"];
const LABELS: [&str; 5] = ["y", "labels", "label", "targets", "target"];
const TRAIN: [&str; 3] = ["train", "training", ""];
const TEST: [&str; 5] = ["test", "testing", "val", "valid", "validation"];

fn read_header(reader: &mut dyn Read) -> Result<Header> {
    const MAX_TEXT: usize = 1 << 16;
    let mut start = [0; 8];
    let mut length = [0; 4];
    reader.read_exact(&mut start).map_err(damaged)?;
    ensure!(start.starts_with(NPY) && (1..=3).contains(&start[6]), Data, "this is not a NumPy array of version 1 to 3");
    reader.read_exact(&mut length[..if start[6] == 1 { 2 } else { 4 }]).map_err(damaged)?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_TEXT, Data, "the header claims to be {length} bytes long");
    let mut text = vec![0; length];
    reader.read_exact(&mut text).map_err(damaged)?;

    // A Python dictionary: {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }
    let text = String::from_utf8_lossy(&text).replace('"', "'").replace(' ', "");
    let field = |key: &str, end: &[char]| text.split_once(key)?.1.split(end).next();
    let unreadable = || error!(Data, "the header cannot be read: {:.200}", text.trim().escape_debug().to_string());
    let descr = field("'descr':", &[',', '}']).ok_or_else(unreadable)?.trim_matches('\'');
    let (letter, count) = descr.trim_start_matches(['<', '>', '|', '=']).split_at_checked(1).unwrap_or_default();
    let advice = "convert it with .astype(str) or .astype(float) before saving";
    let (element, size) = match (letter, count.parse::<usize>()) {
        ("b", Ok(1)) => (Element::Bool, 1),
        ("u", Ok(size @ (1 | 2 | 4 | 8))) => (Element::Unsigned, size),
        ("i", Ok(size @ (1 | 2 | 4 | 8))) => (Element::Signed, size),
        ("f", Ok(size @ (2 | 4 | 8))) => (Element::Float, size),
        ("S", Ok(len)) => (Element::Text, len),
        ("U", Ok(len)) => (Element::WideText, len.saturating_mul(4)),
        ("O", _) => return Err(error!(Data, "it holds pickled objects; {advice}")),
        _ => {
            return Err(error!(
                Data,
                "the type {} is not a plain number; save integers, floats or words",
                quoted(descr)
            ));
        }
    };
    let sizes = field("'shape':(", &[')']).ok_or_else(unreadable)?.split_terminator(',');
    let shape =
        sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>().ok_or_else(unreadable)?;
    let order = field("'fortran_order':", &[',', '}']).filter(|order| ["True", "False"].contains(order));
    let is_fortran = order.ok_or_else(unreadable)? == "True";
    Ok(Header { shape, element, size, big_endian: descr.starts_with('>'), is_fortran })
}

pub fn read_npy(path: &Path) -> Result<Array> {
    Array::read(path.display().to_string(), read_header, || stream(path))
}

struct Archive<'a> {
    path: &'a Path,
    zip: ZipArchive<FileReader>,
    arrays: Vec<(String, CompressionMethod, ZipArchiveEntryWayfinder)>,
}

impl<'a> Archive<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        let mut advice = "this zip archive holds no NumPy arrays; unpack it, and give what it held";
        let list = || -> Result<_, rawzip::Error> {
            let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
            let mut arrays = Vec::new();
            let zip = ZipArchive::from_file(file, &mut buffer)?;
            let mut entries = zip.entries(&mut buffer);
            while let Some(entry) = entries.next_entry()? {
                match entry.file_path().as_ref() {
                    b"xl/workbook.xml" | b"content.xml" => advice = SPREADSHEET,
                    name if name.ends_with(b"data.pkl") => advice = PICKLE,
                    _ => {}
                }
                if let Some(name) = entry.file_path().as_ref().strip_suffix(b".npy") {
                    arrays.push((String::from_utf8_lossy(name).into(), entry.compression_method(), entry.wayfinder()));
                }
            }
            Ok(Self { path, zip, arrays })
        };
        let archive = list().map_err(|cause| damaged(cause).context(path.display()))?;
        ensure!(!archive.arrays.is_empty(), Data, "{}: {advice}", path.display());
        Ok(archive)
    }

    /// The array whose name is one of `kinds` joined to one of `parts`, in either order. Earlier ones are preferred.
    fn find(&self, kinds: &[&str], parts: &[&str]) -> Option<usize> {
        let bare = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
        let named = |first: &str, second: &str| {
            self.arrays.iter().position(|(name, ..)| bare(name) == [first, second].concat())
        };
        parts.iter().find_map(|part| kinds.iter().find_map(|kind| named(kind, part).or_else(|| named(part, kind))))
    }

    /// The inputs and the labels of the first of `parts` that has both.
    fn pair(&self, parts: &[&str]) -> Option<[usize; 2]> {
        parts.iter().find_map(|part| Some([self.find(&INPUTS, &[part])?, self.find(&LABELS, &[part])?]))
    }

    fn missing(&self, what: &str) -> Error {
        let names = listed(self.arrays.iter().map(|(name, ..)| name), 20);
        let advice = "name the arrays x and y, or x_train, y_train, x_test and y_test";
        error!(Data, "{}: none of the arrays {names} is known as {what}; {advice}", self.path.display())
    }

    fn read(&self, index: usize) -> Result<Array> {
        let (name, method, place) = &self.arrays[index];
        Array::read(format!("{}:{name}", self.path.display()), read_header, || {
            let entry = self.zip.get_entry(*place).map_err(damaged)?;
            let contents: Box<dyn Read> = match *method {
                CompressionMethod::STORE => Box::new(entry.reader()),
                CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(BufReader::new(entry.reader()))),
                _ => return Err(error!(Data, "it is compressed in a way that NumPy does not use")),
            };
            Ok((entry.verifying_reader(contents), place.compressed_size_hint().min(self.zip.end_offset())))
        })
    }
}

pub fn open(path: &Path, reader: &mut Reader) -> Result<Dataset> {
    let archive = Archive::open(path)?;
    let train = archive.pair(&TRAIN);
    let test = archive.pair(&TEST);
    if train.is_none() && (test.is_none() || reader.is_training()) {
        return Err(archive.missing("inputs with their labels to train on"));
    }
    let places = reader.wanted(train.into_iter().chain(test).collect()).concat();
    let mut data = array::dataset(places.par_iter().map(|&index| archive.read(index)).collect(), reader)?;
    let name = |index: usize| &archive.arrays[index].0;
    let unused = listed((0..archive.arrays.len()).filter(|index| !places.contains(index)).map(name), 20);
    if !unused.is_empty() {
        let used = listed(places.into_iter().map(name), 4);
        data.notes.push(format!("{}: the arrays {used} are read, and {unused} not used", path.display()));
    }
    Ok(data)
}

/// The array that is most likely meant for prediction.
pub fn read_inputs(path: &Path) -> Result<Array> {
    let archive = Archive::open(path)?;
    let named = [&TEST[..], &[""], &TRAIN].into_iter().find_map(|parts| archive.find(&INPUTS, parts));
    archive.read(named.or((archive.arrays.len() == 1).then_some(0)).ok_or_else(|| archive.missing("inputs"))?)
}
