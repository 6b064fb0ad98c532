//! Images that lie together, with a CSV file of their names and labels.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tare_core::{Result, ensure, error};

use super::cell::number;
use super::row::Row;
use super::text::Table;
use super::{given_label, ignored, label, labels};
use crate::data::description::{Layout, is_pictorial};
use crate::data::formats::images::{self, decode::has_image_name, folder::entries};
use crate::data::formats::lower_name;
use crate::data::{Dataset, Loader, Reader, composed, listed};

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
    /// Under each file's [`composed`] name, with and without its ending.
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
pub fn open_folder(folder: &Path, reader: &mut Reader) -> Result<Option<Dataset>> {
    let mut files = entries(folder)?;
    files.retain(|path| [".csv", ".tsv", ".csv.gz"].iter().any(|ending| lower_name(path).ends_with(ending)));
    let lists = |path: &Path| find(&Table::open(path, &mut reader.reader()).ok()?, path, reader).ok()?;
    files.retain(|path| !lower_name(path).contains("submission") && lists(path).is_some());
    let all = listed(files.iter().map(|path| path.display()), 8);
    let are_several = files.len() > 1;
    files.retain(|path| !are_several || lower_name(path).contains("train"));
    let is_clear = !are_several || files.len() == 1;
    ensure!(is_clear, Data, "several files list images: {all}; give one of them rather than the folder");
    let Some(file) = files.first() else { return Ok(None) };
    let advice = if are_several { "; give any other as test data (--test-data)" } else { "" };
    reader.notes.push(format!("the labels are those of {}{advice}", file.display()));
    super::open(file, reader).map(Some)
}

impl Listing {
    /// A folder that cannot be read holds no images that could be used.
    fn gather(&mut self, folder: &Path, depth: usize) {
        let place = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        for entry in entries(place).unwrap_or_default() {
            let path = folder.join(entry.file_name().unwrap_or_default());
            if has_image_name(&path) {
                for name in [path.file_name(), path.file_stem()].into_iter().flatten() {
                    self.images.entry(composed(&name.to_string_lossy()).into()).or_default().push(path.clone());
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
        let compose = |path: &Path| PathBuf::from(&*composed(&path.to_string_lossy()));
        let written = compose(&written);
        let found = written.file_name().and_then(|name| self.images.get(&*name.to_string_lossy()));
        let is_there = |path: &&PathBuf| {
            let path = compose(path);
            path.ends_with(&written) || path.with_extension("").ends_with(&written)
        };
        found.into_iter().flatten().filter(is_there).cloned().collect()
    }

    /// The one file that a cell means. `train.csv` means the one in `train_images` rather than its namesake elsewhere.
    fn path(&self, cell: &str, table: &Table) -> Result<PathBuf, String> {
        let mut paths = self.candidates(cell);
        let all = listed(paths.iter().map(|path| path.display()), 3);
        let file = lower_name(Path::new(&table.name));
        let role = ["train", "test", "val"].into_iter().find(|role| file.contains(role)).unwrap_or("train");
        if paths.is_empty() {
            return Err("names no image beside this file or in a folder there".into());
        }
        let below = |path: &Path| path.strip_prefix(&self.folder).unwrap_or(path).to_string_lossy().to_lowercase();
        let is_alone = paths.len() == 1;
        paths.retain(|path| is_alone || below(path).contains(role));
        paths.pop().filter(|_| paths.is_empty()).ok_or_else(|| format!("could be any of {all}; write the folder too"))
    }

    pub fn open(self, mut table: Table, reader: &mut Reader) -> Result<Dataset> {
        let mut others = table.data_columns(&ignored(&table, reader)?);
        others.retain(|&column| column != self.column);
        let given = given_label(&table, &others, reader)?;
        let named = if given.is_some() { given } else { label::by_name(&table, &others, true)? };
        let label = match (named, &others[..]) {
            (Some(label), _) | (None, &[label]) => label,
            (None, []) => return Err(error!(Data, "it names images, but has no column of labels")),
            (None, _) => label::by_contents(&table, &others, &mut reader.notes)?,
        };
        let mut labels = labels(&mut table, label, true, reader)?;
        let column = self.column;
        let path = |row: &Row| self.path(row.cell(column), &table).map_err(|problem| table.fault(row, column, problem));
        let paths = table.rows.iter().map(path).collect::<Result<Vec<_>>>()?;
        reader.notes.push(format!("{} names the images", table.title(column)));

        let (split, sound) = images::split(paths, Some(Path::new(&table.name)), reader)?;
        labels.column = labels.column.subset(sound.into());
        let mut data = labels.dataset(split)?;
        let label = Some(table.place(label));
        data.description.table = Some(Layout { features: Vec::new(), label, unused: Vec::new(), width: table.width });
        Ok(Dataset { split_is_default: true, ..data })
    }
}
