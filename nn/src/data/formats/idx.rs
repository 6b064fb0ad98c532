//! IDX, the format of MNIST and its look-alikes: raw or gzipped, whatever the name says.

use std::io::Read;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use tare_core::{Result, ensure, error};

use super::array::{self, Array, Element, Header};
use super::images::folder::entries;
use super::{damaged, inflated, lower_name, stream};
use crate::data::{Dataset, Reader};

const ROLES: [&str; 4] = ["training images", "training labels", "test images", "test labels"];

/// Whether `head` could be the start of an IDX file.
pub fn starts_so(head: &[u8]) -> bool {
    matches!(head, [0, 0, 0x08..=0x0e, 1..=4, ..])
}

fn read_header(file: &mut dyn Read) -> Result<Header> {
    let mut word = || {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| bytes).map_err(damaged)
    };
    let magic = word()?;
    let (element, size) = match magic {
        [0, 0, 0x08, _] => (Element::Unsigned, 1),
        [0, 0, 0x09, _] => (Element::Signed, 1),
        [0, 0, 0x0b, _] => (Element::Signed, 2),
        [0, 0, 0x0c, _] => (Element::Signed, 4),
        [0, 0, 0x0d, _] => (Element::Float, 4),
        [0, 0, 0x0e, _] => (Element::Float, 8),
        _ => return Err(error!(Data, "this is not an IDX file: it starts with \"{}\"", magic.escape_ascii())),
    };
    let shape = (0..magic[3]).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<_>>()?;
    Ok(Header { shape, element, size, big_endian: true, is_fortran: false })
}

pub fn parse(name: String, file: &[u8]) -> Result<Array> {
    Array::read(name, read_header, || Ok((inflated(file), file.len() as u64)))
}

pub fn read(path: &Path) -> Result<Array> {
    Array::read(path.display().to_string(), read_header, || stream(path).map(|(file, size)| (inflated(file), size)))
}

/// The IDX files of a folder for each of [`ROLES`], with the name of the set that each belongs to.
fn list(folder: &Path) -> Result<[Vec<(String, PathBuf)>; 4]> {
    let mut found: [Vec<_>; 4] = Default::default();
    for entry in entries(folder)? {
        // Some archives unpack each file into a folder of the same name, and torchvision keeps them all in `raw`.
        let is_wrapper = (role(&entry).is_some() || entry.ends_with("raw")) && entry.is_dir();
        for path in if is_wrapper { entries(&entry)? } else { vec![entry] } {
            if let Some((role, set)) = role(&path).filter(|_| !path.is_dir()) {
                found[role].push((set, path));
            }
        }
    }
    Ok(found)
}

/// Of a file and its gzipped twin this takes the first, which loads faster.
fn pick(files: &[(String, PathBuf)], role: &str) -> Result<Option<PathBuf>> {
    let Some((set, path)) = files.first() else { return Ok(None) };
    let other = files.iter().find(|(other, _)| other != set).map_or(path, |(_, path)| path);
    ensure!(other == path, Data, "both {} and {} hold {role}; keep one set a folder", path.display(), other.display());
    Ok(Some(path.clone()))
}

/// The test images of a folder, or else its training images.
pub fn find_images(folder: &Path) -> Result<Option<PathBuf>> {
    let [train, _, test, _] = list(folder)?;
    pick(if test.is_empty() { &train } else { &test }, "images")
}

/// For a name such as `emnist-digits-train-images.idx3-ubyte.gz`: which of the four files it is, and of which set.
fn role(path: &Path) -> Option<(usize, String)> {
    let name = lower_name(path);
    let words: Vec<&str> = name.split(['-', '.', '_', ' ']).collect();
    let endings = ["idx", "idx1", "idx2", "idx3", "idx4", "ubyte"];
    let ending = words.iter().rfind(|&&word| word != "gz" && word != "gzip")?;
    let split = words.iter().position(|word| ["train", "t10k", "test"].contains(word))?;
    let kind = ["images", "labels"].iter().position(|kind| words.contains(kind))?;
    let role = kind + if words[split] == "train" { 0 } else { 2 };
    endings.contains(ending).then(|| (role, words[..split].join("-")))
}

/// Reads a folder's IDX files, if it has any.
pub fn open(folder: &Path, reader: &mut Reader) -> Result<Option<Dataset>> {
    let found = list(folder)?;
    let Some(last) = found.iter().rposition(|files| !files.is_empty()) else { return Ok(None) };
    let files = found.iter().zip(ROLES).take(if last < 2 { 2 } else { 4 }).map(|(files, role)| {
        pick(files, role)?.ok_or_else(|| error!(Data, "{}: there is no IDX file of {role}", folder.display()))
    });
    let files = files.collect::<Result<Vec<_>>>()?;
    let files = reader.wanted(files.chunks(2).collect()).concat();
    array::dataset(files.par_iter().map(|path| read(path)).collect(), reader).map(Some)
}
