//! IDX, the format of MNIST and its look-alikes: raw or gzipped, whatever the name says.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use rayon::prelude::*;
use tare_core::{Error, Result, ensure, error};

use super::array::{Array, Header, Number, check_claim, damaged};
use super::{Dataset, Loader, Split};

pub(super) const GZIP: [u8; 2] = [0x1f, 0x8b];

/// A file's contents, inflated if it is gzipped.
pub(super) fn contents(file: &[u8]) -> Box<dyn Read + '_> {
    if file.starts_with(&GZIP) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) }
}

pub(super) fn parse(file: &[u8]) -> Result<Array> {
    let mut reader = contents(file);
    let mut word = || {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| bytes).map_err(damaged)
    };
    let magic = word()?;
    let number = match magic {
        [0, 0, 0x08, _] => Number::Unsigned(1),
        [0, 0, 0x09, _] => Number::Signed(1),
        [0, 0, 0x0b, _] => Number::Signed(2),
        [0, 0, 0x0c, _] => Number::Signed(4),
        [0, 0, 0x0d, _] => Number::Float(4),
        [0, 0, 0x0e, _] => Number::Float(8),
        _ => return Err(error!(Data, "this is not an IDX file: it starts with \"{}\"", magic.escape_ascii())),
    };
    let shape = (0..magic[3]).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<_>>()?;
    let header = Header { shape, number, big_endian: true };
    check_claim(header.body_bytes()?, file.len() as u64, || Ok(contents(file)))?;
    header.read(reader)
}

/// An array with the name of its file.
pub(super) type Named = (String, Array);

pub(super) fn read(path: &Path) -> Result<Named> {
    let file = fs::read(path).map_err(|cause| Error::io(path, cause))?;
    Ok((path.display().to_string(), parse(&file).map_err(|error| error.context(path.display()))?))
}

pub(super) fn inputs((name, images): Named, loader: &Loader, notes: &mut Vec<String>) -> Result<Split> {
    let inputs = images.into_inputs(loader, notes).map_err(|error| error.context(&name))?;
    Ok(Split::new(inputs, move |index| format!("{name}[{index}]")))
}

/// Takes the training images and labels, and then those for testing if there are any.
pub(super) fn dataset(arrays: Vec<Named>, loader: &Loader) -> Result<Dataset> {
    let (mut arrays, mut splits, mut notes) = (arrays.into_iter(), Vec::new(), Vec::new());
    while let (Some(images), Some((name, labels))) = (arrays.next(), arrays.next()) {
        let both = format!("{} and {name}", images.0);
        let labels = labels.into_labels().map_err(|error| error.context(name))?;
        splits.push(inputs(images, loader, &mut notes)?.with_targets(labels).map_err(|error| error.context(both))?);
    }
    let mut data = Dataset::from_splits(splits.remove(0), splits.pop(), None)?;
    data.notes = notes;
    Ok(data)
}

/// The IDX files of a folder, in the order that [`dataset`] takes. Empty if it has none.
pub(super) fn find(folder: &Path) -> Result<Vec<PathBuf>> {
    const ROLES: [&str; 4] = ["training images", "training labels", "test images", "test labels"];
    let list = |folder: &Path| -> Result<Vec<PathBuf>> {
        let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        paths.map_err(|cause| Error::io(folder, cause))
    };
    let mut found: [Vec<(String, PathBuf)>; 4] = Default::default();
    for entry in list(folder)? {
        // Some archives unpack each file into a folder of the same name.
        for path in if role(&entry).is_some() && entry.is_dir() { list(&entry)? } else { vec![entry] } {
            if let Some((role, set)) = role(&path).filter(|_| !path.is_dir()) {
                found[role].push((set, path));
            }
        }
    }
    let wanted = found.iter().rposition(|files| !files.is_empty()).map_or(0, |last| last / 2 * 2 + 2);
    let place = folder.display();
    let pick = |(mut files, role): (Vec<(String, PathBuf)>, &str)| {
        // Of a file and its gzipped twin this prefers the first, which loads faster.
        files.sort();
        let (set, path) = files.first().ok_or_else(|| error!(Data, "{place}: there is no IDX file of {role}"))?;
        let other = files.iter().find(|(other, _)| other != set).map_or(path, |(_, path)| path);
        ensure!(
            other == path,
            Data,
            "both {} and {} hold {role}; keep one set a folder",
            path.display(),
            other.display()
        );
        Ok(path.clone())
    };
    found.into_iter().zip(ROLES).take(wanted).map(pick).collect()
}

/// For a name such as `emnist-digits-train-images.idx3-ubyte.gz`: which of the four files it is, and of which set.
fn role(path: &Path) -> Option<(usize, String)> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let words: Vec<&str> = name.split(['-', '.', '_', ' ']).collect();
    let endings = ["idx", "idx1", "idx2", "idx3", "idx4", "ubyte"];
    let ending = words.iter().rfind(|&&word| word != "gz" && word != "gzip")?;
    let split = words.iter().position(|word| ["train", "t10k", "test"].contains(word))?;
    let kind = ["images", "labels"].iter().position(|kind| words.contains(kind))?;
    let role = kind + if words[split] == "train" { 0 } else { 2 };
    (endings.contains(ending) && !name.starts_with('.')).then(|| (role, words[..split].join("-")))
}

pub(super) fn open(files: &[PathBuf], loader: &Loader) -> Result<Dataset> {
    let arrays: Vec<_> = files.par_iter().map(|path| read(path)).collect();
    dataset(arrays.into_iter().collect::<Result<_>>()?, loader)
}
