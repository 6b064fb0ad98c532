//! Image folders: a subfolder for each class, perhaps under `train` and `val`.

use std::fs;
use std::path::{Path, PathBuf};

use tare_core::{Error, Result, ensure, error};

use super::decode;
use crate::data::{Column, Dataset, Loader};

const TRAIN_NAMES: [&str; 2] = ["train", "training"];
/// In order of preference.
const TEST_NAMES: [&str; 5] = ["val", "valid", "validation", "test", "testing"];
/// The share of each class that is tested on when the folder sets none aside.
const HELD_OUT: f64 = 0.2;

/// What a folder holds, sorted by name, without what operating systems and editors leave behind.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.map_err(|cause| Error::io(folder, cause))?;
    paths.retain(|path| {
        let name = name(path);
        !name.starts_with('.') && !["__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini"].contains(&&*name)
    });
    paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

/// Bytes that are not UTF-8 are spelled out, so that different names stay different.
fn name(path: &Path) -> String {
    let chunks = path.file_name().unwrap_or_default().as_encoded_bytes().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

/// The images found so far, and what was passed over.
#[derive(Default)]
pub struct Walk {
    pub images: Vec<PathBuf>,
    passed_over: Vec<PathBuf>,
}

impl Walk {
    /// Adds the images at any depth below `folder`. `above` holds the real paths of the folders on the way to it.
    pub fn descend(&mut self, folder: &Path, above: &[PathBuf]) -> Result<()> {
        let real = folder.canonicalize().map_err(|cause| Error::io(folder, cause))?;
        if above.iter().any(|visited| visited.starts_with(&real)) {
            self.passed_over.push(folder.into());
            return Ok(());
        }
        let above = [above, &[real]].concat();
        for path in entries(folder)? {
            // A file that cannot be opened counts as an image, to be listed as damaged. A pipe would never answer.
            let kind = path.metadata().map(|file| file.file_type());
            let is_image = || decode::head(&path).map_or(true, |head| decode::is_image(&head));
            match kind {
                Ok(kind) if kind.is_dir() => self.descend(&path, &above)?,
                Ok(kind) if kind.is_file() && (decode::has_image_name(&path) || is_image()) => self.images.push(path),
                Err(_) if decode::has_image_name(&path) => self.images.push(path),
                _ => self.passed_over.push(path),
            }
        }
        Ok(())
    }

    /// Adds the images of each class in `folder`, and gives the name and size of those classes that have any.
    fn classes(&mut self, folder: &Path) -> Result<Vec<(String, usize)>> {
        let (above, mut classes) = ([folder.canonicalize().map_err(|cause| Error::io(folder, cause))?], Vec::new());
        for path in entries(folder)? {
            let before = self.images.len();
            if path.is_dir() {
                self.descend(&path, &above)?;
            }
            match self.images.len() - before {
                0 if self.passed_over.last() == Some(&path) => {}
                0 => self.passed_over.push(path),
                count => classes.push((name(&path), count)),
            }
        }
        Ok(classes)
    }

    pub fn note(&self) -> Option<String> {
        let examples: Vec<_> = self.passed_over.iter().take(3).map(|path| path.display().to_string()).collect();
        let more = Some(self.passed_over.len() - examples.len()).filter(|&more| more > 0);
        let more = more.map_or(String::new(), |more| format!(" and {more} more"));
        (!examples.is_empty()).then(|| format!("passed over {}{more}", examples.join(", ")))
    }
}

/// Reads the folder at `root`. If it is `alone`, with no other data to test on or for, it must have several classes,
/// and a test split is made when it has none.
pub fn open(root: &Path, loader: &Loader, alone: bool) -> Result<Dataset> {
    let (top, mut walk) = (entries(root)?, Walk::default());
    let has_folders = |path: &&PathBuf| entries(path).is_ok_and(|paths| paths.iter().any(|path| path.is_dir()));
    let folders: Vec<&PathBuf> = top.iter().filter(|path| path.is_dir()).collect();
    let is_called = |path: &&PathBuf, word: &&str| name(path).eq_ignore_ascii_case(word);
    let mentions = |path: &&PathBuf, word: &&str| {
        name(path).split(|c: char| !c.is_alphabetic()).any(|part| part.eq_ignore_ascii_case(word)) && has_folders(path)
    };
    // `seg_train` or `test_set` is a split only among its like: `train station` is a class next to `airport`.
    let words = TRAIN_NAMES.iter().chain(&TEST_NAMES);
    let only_splits =
        folders.iter().all(|path| words.clone().any(|word| is_called(path, word) || mentions(path, word)));
    let called = |words: &[&str]| -> Vec<&PathBuf> {
        let exact = words.iter().filter_map(|word| folders.iter().find(|path| is_called(path, word)));
        let loose = words.iter().filter_map(|word| folders.iter().find(|path| only_splits && mentions(path, word)));
        exact.chain(loose).copied().collect()
    };
    let (trains, tests) = (called(&TRAIN_NAMES), called(&TEST_NAMES));
    // A `train` with only images in it may be a class, next to `bus` and `car`.
    let train = trains.into_iter().find(|path| only_splits || has_folders(path));
    let test = tests.into_iter().find(has_folders).filter(|_| train.is_some());
    if train.is_some() {
        walk.passed_over.extend(folders.into_iter().filter(|&path| ![train, test].contains(&Some(path))).cloned());
    }

    let train = train.map_or(root, |path| path);
    let (classes, place) = (walk.classes(train)?, train.display());
    let layout = "an image folder has a subfolder for each class";
    let others = "for a .csv or an .npz, give the file itself";
    ensure!(!classes.is_empty(), Data, "{place}: no IDX files, and no images in subfolders; {layout}; {others}");
    ensure!(classes.len() > 1 || !alone, Data, "{place}: the only class is '{}'; {layout}", classes[0].0);
    let mut labels: Vec<u32> = (0..).zip(&classes).flat_map(|(label, (_, count))| vec![label; *count]).collect();
    let (train_files, names) = (labels.len(), classes.into_iter().map(|(name, _)| name).collect::<Vec<_>>());
    if let Some(test) = test {
        for (name, count) in walk.classes(test)? {
            let unknown = || error!(Data, "{}: the class '{name}' has no images in {place}", test.display());
            labels.extend(vec![names.iter().position(|known| *known == name).ok_or_else(unknown)? as u32; count]);
        }
    }

    let mut notes = Vec::from_iter(walk.note());
    // Splits under unknown names, or a second copy of the data, would otherwise pass for classes without a word.
    if let Some(deep) = walk.images[..train_files].iter().find(|path| path.ancestors().nth(2) != Some(train)) {
        notes.push(format!("the classes are the folders right under {place}, even for {}", deep.display()));
    }
    let (all, places) = super::split(walk.images, Some(root), loader, &mut notes)?;
    let all = all.with_targets(Column::labels(&places.iter().map(|&place| labels[place]).collect::<Vec<_>>())?)?;
    let (boundary, len) = (places.partition_point(|&place| place < train_files) as u32, all.len() as u32);
    ensure!(boundary > 0, Data, "{place}: none of the images can be read");
    let test = (boundary < len).then(|| all.subset((boundary..len).collect()));
    let data = Dataset::from_splits(all.subset((0..boundary).collect()), test, Some(names))?.with_notes(notes);
    if alone && boundary == len {
        Dataset { split_is_default: true, ..data }.hold_out(HELD_OUT, loader.seed)
    } else {
        Ok(data)
    }
}
