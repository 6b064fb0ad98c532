//! Images that lie together, with a CSV file of their names and labels.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tare_core::{Result, ensure, error};

use super::cell::number;
use super::features::{is_index, is_padding, place};
use super::text::Table;
use super::{given_label, ignored, label, labels, with_table};
use crate::data::description::{Layout, is_pictorial};
use crate::data::formats::images::{self, decode::has_image_name, folder::entries};
use crate::data::{Dataset, Loader, listed};

/// How many folders below the CSV file's its images are looked for.
const DEPTH: usize = 3;
/// A table with more columns than this has features of its own, whatever files it names.
const MAX_COLUMNS: usize = 8;
/// What a column is called whose file names have no endings.
const NAME_WORDS: [&str; 6] = ["id", "image", "img", "file", "name", "path"];

/// A table's column of file names, and the images that they may mean.
pub struct Listing {
    folder: PathBuf,
    column: usize,
    /// Under each file's name, with and without its ending.
    images: HashMap<String, Vec<PathBuf>>,
}

/// The listing in the table from `path`, if it is one.
pub fn find(table: &Table, path: &Path, loader: &Loader) -> Result<Option<Listing>> {
    let ignored = ignored(table, loader)?;
    let first = &table.rows[..table.rows.len().min(10)];
    let columns: Vec<usize> = (0..table.width).filter(|column| !ignored.contains(column)).collect();
    let is_fraction = |cell| number(cell).is_some_and(|number| number.fract() != 0.0);
    let has_measurements = first.iter().any(|row| columns.iter().any(|&column| is_fraction(row.cell(column))));
    if !is_pictorial(&loader.shape) || has_measurements || columns.len() > MAX_COLUMNS {
        return Ok(None);
    }
    let has_endings = |&column: &usize| first.iter().any(|row| has_image_name(Path::new(row.cell(column))));
    let is_called_so = |&column: &usize| {
        let name = table.column_name(column).unwrap_or_default().to_lowercase();
        columns.len() <= 3 && NAME_WORDS.iter().any(|word| name.contains(word))
    };
    let with_endings = columns.iter().copied().find(has_endings);
    let Some(column) = with_endings.or_else(|| columns.iter().copied().find(is_called_so)) else { return Ok(None) };

    let folder = path.parent().unwrap_or(Path::new(""));
    let mut listing = Listing { folder: folder.into(), column, images: HashMap::new() };
    listing.gather(folder, DEPTH);
    let found = first.iter().filter(|row| !listing.candidates(row.cell(column)).is_empty()).count();
    let is_meant = with_endings.is_some() && columns.len() <= 3;
    Ok((2 * found > first.len() || is_meant).then_some(listing))
}

/// Reads the images that a CSV file in `folder` lists, if one does. Of several, it takes the one for training.
pub fn open_folder(folder: &Path, loader: &Loader) -> Result<Option<Dataset>> {
    let name = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut files = entries(folder)?;
    files.retain(|path| [".csv", ".tsv", ".csv.gz"].iter().any(|ending| name(path).ends_with(ending)));
    let lists = |path: &PathBuf| with_table(path, loader, &mut Vec::new(), |table, _| find(&table, path, loader));
    files.retain(|path| !name(path).contains("submission") && matches!(lists(path), Ok(Some(_))));
    let all = listed(files.iter().map(|path| path.display()), 8);
    let count = files.len();
    files.retain(|path| count == 1 || name(path).contains("train"));
    ensure!(
        count == 0 || files.len() == 1,
        Data,
        "several files list images: {all}; give one of them rather than the folder"
    );
    let Some(file) = files.first() else { return Ok(None) };
    let note = format!(
        "the labels are those of {}{}",
        file.display(),
        if count > 1 { "; give any other as test data (--test-data)" } else { "" }
    );
    Ok(Some(super::open(file, loader)?.with_notes(vec![note])))
}

impl Listing {
    /// A folder that cannot be read holds no images that could be used.
    fn gather(&mut self, folder: &Path, depth: usize) {
        let place = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        for entry in entries(place).unwrap_or_default() {
            let path = folder.join(entry.file_name().unwrap_or_default());
            if has_image_name(&path) {
                for name in [path.file_name(), path.file_stem()].into_iter().flatten() {
                    self.images.entry(name.to_string_lossy().into()).or_default().push(path.clone());
                }
            } else if depth > 0 && path.is_dir() {
                self.gather(&path, depth - 1);
            }
        }
    }

    /// The files that a cell may mean.
    fn candidates(&self, cell: &str) -> Vec<PathBuf> {
        let written = PathBuf::from(cell.replace('\\', "/"));
        let direct = self.folder.join(&written);
        if has_image_name(&direct) && direct.is_file() {
            return vec![direct];
        }
        let found = written.file_name().and_then(|name| self.images.get(&*name.to_string_lossy()));
        let is_there = |path: &&PathBuf| path.ends_with(&written) || path.with_extension("").ends_with(&written);
        found.into_iter().flatten().filter(is_there).cloned().collect()
    }

    /// The one file that a cell means. `train.csv` means the one in `train_images` rather than its namesake elsewhere.
    fn path(&self, cell: &str, table: &Table) -> Result<PathBuf, String> {
        let mut paths = self.candidates(cell);
        let all = listed(paths.iter().map(|path| path.display()), 3);
        let file = Path::new(&table.name).file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let role = ["train", "test", "val"].into_iter().find(|role| file.contains(role)).unwrap_or("train");
        match paths.len() {
            0 => return Err("names no image beside this file or in a folder there".into()),
            1 => {}
            _ => paths.retain(|path| {
                path.strip_prefix(&self.folder).unwrap_or(path).to_string_lossy().to_lowercase().contains(role)
            }),
        }
        paths.pop().filter(|_| paths.is_empty()).ok_or_else(|| format!("could be any of {all}; write the folder too"))
    }

    pub fn open(self, mut table: Table, loader: &Loader, notes: &mut Vec<String>) -> Result<Dataset> {
        let ignored = ignored(&table, loader)?;
        let is_other = |&column: &usize| {
            column != self.column
                && !ignored.contains(&column)
                && !is_index(&table, column)
                && !is_padding(&table, column)
        };
        let others: Vec<usize> = (0..table.width).filter(is_other).collect();
        let given = given_label(&table, &others, loader)?;
        let label = match (
            given.map_or_else(|| label::by_name(&table, &others, true), |label| Ok(Some(label)))?,
            &others[..],
        ) {
            (Some(label), _) | (None, &[label]) => label,
            (None, []) => return Err(error!(Data, "it names images, but has no column of labels")),
            (None, _) => label::by_contents(&table, &others, notes)?,
        };
        let labels = labels(&mut table, label, true, loader, notes)?;
        let path = |row: &super::row::Row| {
            self.path(row.cell(self.column), &table).map_err(|problem| table.fault(row, self.column, problem))
        };
        let paths = table.rows.iter().map(path).collect::<Result<Vec<_>>>()?;
        notes.push(format!("{} names the images", table.title(self.column)));

        let (split, sound) = images::split(paths, Some(Path::new(&table.name)), loader, notes)?;
        let targets = labels.column.subset(sound.into_iter().map(|place| place as u32).collect());
        let mut data = Dataset::from_splits(split.with_targets(targets)?, None, labels.names)?;
        let label = Some(place(&table, label));
        data.description.table = Some(Layout { features: Vec::new(), label, unused: Vec::new(), width: table.width });
        Ok(Dataset { split_is_default: true, ..data })
    }
}
