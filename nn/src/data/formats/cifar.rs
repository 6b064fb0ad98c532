//! CIFAR-10's binary files: records of a label byte and 3,072 pixel bytes, one channel after another.

use std::io::Read;
use std::path::{Path, PathBuf};

use tare_core::{Result, ensure, error};

use super::images::folder::entries;
use super::{damaged, lower_name, paired, stream};
use crate::data::{Column, Dataset, Reader, Split, Values, resize};
use crate::limits;

const SHAPE: [usize; 3] = [3, 32, 32];
const RECORD: usize = 1 + 3 * 32 * 32;
const CLASS_NAMES: &str = "batches.meta.txt";

/// Whether a file is called as these are. Nothing in them says what they are.
pub fn has_name(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("bin"))
}

/// The files of a folder to train on and those to test on, each if there are any.
pub fn list(folder: &Path) -> Result<Vec<Vec<PathBuf>>> {
    let says = |path: &Path, word: &str| lower_name(path).contains(word);
    let is_batch = |path: &PathBuf| has_name(path) && ["batch", "train", "test"].iter().any(|word| says(path, word));
    let (test, train): (Vec<_>, _) = entries(folder)?.into_iter().filter(is_batch).partition(|path| says(path, "test"));
    Ok([train, test].into_iter().filter(|files| !files.is_empty()).collect())
}

/// Goes a record at a time, so that another kind of `.bin` file is refused at its start.
fn append(path: &Path, labels: &mut Vec<u32>, pixels: &mut Vec<u8>) -> Result<()> {
    let (mut file, size) = stream(path)?;
    let layout = "a label from 0 to 9 and 3,072 pixels each; save other data as an .npz";
    let refusal = format!("its {size} bytes are not whole CIFAR-10 records, of {layout}");
    ensure!(size > 0 && size.is_multiple_of(RECORD as u64), Data, "{refusal}");
    let no_room = |_| error!(OutOfMemory, "there is no memory for its {size} bytes");
    pixels.try_reserve_exact(size as usize).map_err(no_room)?;
    let mut record = [0; RECORD];
    for _ in 0..size / RECORD as u64 {
        file.read_exact(&mut record).map_err(damaged)?;
        ensure!(record[0] < 10, Data, "{refusal}");
        labels.push(record[0].into());
        pixels.extend_from_slice(&record[1..]);
    }
    Ok(())
}

/// The labelled images of some files, one after another.
pub fn read(files: &[PathBuf], reader: &mut Reader) -> Result<Split> {
    let size = |path: &PathBuf| path.metadata().map_or(0, |file| file.len());
    let mut labels = Vec::new();
    let mut pixels = Vec::new();
    let mut starts = Vec::new();
    limits::check_array(files.iter().map(size).sum()).map_err(|error| error.context(files[0].display()))?;
    for path in files {
        starts.push((labels.len(), path.display().to_string()));
        append(path, &mut labels, &mut pixels).map_err(|error| error.context(path.display()))?;
    }
    let images = Values::from(pixels).with_shape([&[labels.len()][..], &SHAPE].concat()).into_column()?;
    let shape = if reader.shape.is_empty() { &SHAPE[..] } else { &reader.loader.shape };
    reader.notes.extend(resize::note(&SHAPE, shape));
    let name = move |index: usize| {
        let (start, file) = &starts[starts.partition_point(|(start, _)| *start <= index) - 1];
        format!("{file}[{}]", index - start)
    };
    Split::written(resize::column(&images, shape)?, name).with_targets(Column::labels(labels)?)
}

/// Reads the files of [`list`], with the class names that lie beside them.
pub fn open(parts: Vec<Vec<PathBuf>>, reader: &mut Reader) -> Result<Dataset> {
    let path = parts[0][0].with_file_name(CLASS_NAMES);
    let parts = reader.wanted(parts).into_iter().map(|files| Dataset::from_split(read(&files, reader)?, None));
    let data = paired(parts.collect::<Result<_>>()?)?;
    if !path.exists() {
        return Ok(data);
    }
    let names = limits::read_text(&path)?;
    data.with_classes(names.lines().map(str::trim).filter(|name| !name.is_empty()))
        .map_err(|error| error.context(path.display()))
}
