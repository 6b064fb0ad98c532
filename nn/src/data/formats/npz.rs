//! NumPy's `.npy`, and the zip archive of them that is an `.npz`.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, FileReader, ZipArchive, ZipArchiveEntryWayfinder};
use rayon::prelude::*;
use tare_core::{Error, Result, ensure, error};

use super::array::{self, Array, Header, Named, Number, check_claim, damaged};
use crate::data::column::transpose;
use crate::data::loader::Purpose;
use crate::data::{Dataset, Loader, listed};

pub const NPY: &[u8] = b"\x93NUMPY";

// An array's name is a word for what it holds and one for its part, as in `x_train` or `test_labels`.
const INPUTS: [&str; 7] = ["x", "images", "image", "imgs", "inputs", "features", "data"];
const LABELS: [&str; 5] = ["y", "labels", "label", "targets", "target"];
const TRAIN: [&str; 3] = ["train", "training", ""];
const TEST: [&str; 5] = ["test", "testing", "val", "valid", "validation"];

/// The header, and whether the first axis changes fastest.
fn read_header(reader: &mut dyn Read) -> Result<(Header, bool)> {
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
    let number = match descr.trim_start_matches(['<', '>', '|', '=']).as_bytes() {
        b"b1" => Number::Bool,
        &[b'u', size @ (b'1' | b'2' | b'4' | b'8')] => Number::Unsigned((size - b'0').into()),
        &[b'i', size @ (b'1' | b'2' | b'4' | b'8')] => Number::Signed((size - b'0').into()),
        &[b'f', size @ (b'2' | b'4' | b'8')] => Number::Float((size - b'0').into()),
        &[kind @ (b'U' | b'S'), ..] => {
            let len = descr.rsplit(['U', 'S']).next().and_then(|len| len.parse().ok()).ok_or_else(unreadable)?;
            Number::Text { len, is_wide: kind == b'U' }
        }
        b"O" => {
            return Err(error!(
                Data,
                "it holds pickled objects; convert it with .astype(str) or .astype(float) before saving"
            ));
        }
        _ => return Err(error!(Data, "the type {descr:.40?} is not a plain number; save integers, floats or words")),
    };
    let sizes = field("'shape':(", &[')']).ok_or_else(unreadable)?.split_terminator(',');
    let shape =
        sizes.map(|size| size.trim_end_matches('L').parse().map_err(|_| unreadable())).collect::<Result<_>>()?;
    let fortran = field("'fortran_order':", &[',', '}']).filter(|order| ["True", "False"].contains(order));
    Ok((Header { shape, number, big_endian: descr.starts_with('>') }, fortran.ok_or_else(unreadable)? == "True"))
}

/// Reads the array that `open` gives, each time from its start, and that takes `stored` bytes on disk.
fn read_array<R: Read>(stored: u64, open: impl Fn() -> Result<R>) -> Result<Array> {
    let mut reader = open()?;
    let (header, fortran) = read_header(&mut reader)?;
    check_claim(header.body_bytes()?, stored, || {
        let mut again = open()?;
        read_header(&mut again).map(|_| again)
    })?;
    let mut array = header.read(reader)?;
    let shape = &array.header.shape;
    let size = array.header.number.size();
    // Each pass brings one more axis from the fastest place to its own.
    for axis in 0..if fortran { shape.len() - 1 } else { 0 } {
        let rest: usize = shape[axis + 1..].iter().product();
        for block in array.bytes.chunks_exact_mut(shape[axis] * rest * size) {
            let columns = block.to_vec();
            transpose(&columns, rest, size, block);
        }
    }
    Ok(array)
}

pub fn read_npy(path: &Path) -> Result<Named> {
    let stored = path.metadata().map_err(|cause| Error::io(path, cause))?.len();
    let array = read_array(stored, || File::open(path).map_err(damaged));
    Ok((path.display().to_string(), array.map_err(|error| error.context(path.display()))?))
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
                    b"xl/workbook.xml" | b"content.xml" => advice = "this is a spreadsheet; save it as CSV",
                    name if name.ends_with(b"data.pkl") => advice = super::PICKLE,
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
        let names = parts
            .iter()
            .flat_map(|part| kinds.iter().flat_map(move |kind| [[*kind, part].concat(), [part, *kind].concat()]));
        names.into_iter().find_map(|wanted| self.arrays.iter().position(|(name, ..)| bare(name) == wanted))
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

    fn read(&self, index: usize) -> Result<Named> {
        let (name, method, place) = &self.arrays[index];
        let name = format!("{}:{name}", self.path.display());
        let array = read_array(place.compressed_size_hint().min(self.zip.end_offset()), || {
            let entry = self.zip.get_entry(*place).map_err(damaged)?;
            let contents: Box<dyn Read> = match *method {
                CompressionMethod::STORE => Box::new(entry.reader()),
                CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(BufReader::new(entry.reader()))),
                _ => return Err(error!(Data, "it is compressed in a way that NumPy does not use")),
            };
            Ok(entry.verifying_reader(contents))
        });
        array.map_err(|error| error.context(&name)).map(|array| (name, array))
    }
}

pub fn open(path: &Path, loader: &Loader) -> Result<Dataset> {
    let archive = Archive::open(path)?;
    let train = archive.pair(&TRAIN);
    let test = archive.pair(&TEST);
    if train.is_none() && (test.is_none() || loader.purpose == Purpose::Training) {
        return Err(archive.missing("inputs with their labels to train on"));
    }
    let mut notes = Vec::new();
    let places: Vec<usize> = loader.wanted([train, test], &mut notes).flatten().collect();
    let arrays: Vec<_> = places.par_iter().map(|&index| archive.read(index)).collect();
    let mut data = array::dataset(arrays.into_iter().collect::<Result<_>>()?, loader)?;
    let name = |index: usize| &archive.arrays[index].0;
    let unused = listed((0..archive.arrays.len()).filter(|index| !places.contains(index)).map(name), 20);
    if !unused.is_empty() {
        let used = listed(places.into_iter().map(name), 4);
        data.notes.push(format!("{}: the arrays {used} are read, and {unused} not used", path.display()));
    }
    Ok(data)
}

/// The array that is most likely meant for prediction.
pub fn read_inputs(path: &Path) -> Result<Named> {
    let archive = Archive::open(path)?;
    let named = [&TEST[..], &[""], &TRAIN].into_iter().find_map(|parts| archive.find(&INPUTS, parts));
    archive.read(named.or((archive.arrays.len() == 1).then_some(0)).ok_or_else(|| archive.missing("inputs"))?)
}
