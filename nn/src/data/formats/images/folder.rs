//! Image folders: a subfolder for each class, perhaps under `train` and `val`.

use std::fs;
use std::path::{Path, PathBuf};

use tare_core::{Error, Result, ensure, error};

use super::decode;
use crate::data::{Column, Dataset, Loader, Reader, composed, distinct_names, finder, listed};

const TRAIN_WORDS: [&str; 2] = ["train", "training"];
/// In order of preference.
const TEST_WORDS: [&str; 6] = ["val", "valid", "validation", "test", "testing", "eval"];
/// What the name of a split may have besides, as in `trainset` or `test_images`.
const FILLERS: [&str; 8] = ["", "set", "data", "dataset", "images", "imgs", "split", "dir"];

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

pub fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(folder)?.into_iter().filter(|path| path.is_dir()).collect())
}

/// Bytes that are not UTF-8 are spelled out, so that different names stay different.
pub fn name(path: &Path) -> String {
    let chunks = path.file_name().unwrap_or_default().as_encoded_bytes().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

pub fn is_known_class(folder: &Path, loader: &Loader) -> bool {
    let name = name(folder);
    let name = composed(&name);
    loader.known.classes().iter().any(|class| composed(class) == name)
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
        let above = [folder.canonicalize().map_err(|cause| Error::io(folder, cause))?];
        let mut classes = Vec::new();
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
        let examples = listed(self.passed_over.iter().map(|path| path.display()), 3);
        (!examples.is_empty()).then(|| format!("passed over {examples}"))
    }
}

/// The runs of letters in a folder's name, in lower case.
fn words(path: &Path) -> Vec<String> {
    let name = name(path).to_lowercase();
    name.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(Into::into).collect()
}

/// Whether a folder's name says `role` and nothing else, as `trainset` and `Training Set 2` do.
fn is_called(path: &Path, role: &str) -> bool {
    words(path).concat().strip_prefix(role).is_some_and(|rest| FILLERS.contains(&rest))
}

/// Whether a folder's name says `role` among other things, as `seg_train` and `train station` do.
fn mentions(path: &Path, role: &str) -> bool {
    is_called(path, role) || words(path).iter().any(|word| is_called(Path::new(word), role))
}

fn has_folders(path: &Path) -> bool {
    subfolders(path).is_ok_and(|folders| !folders.is_empty())
}

/// The folder that holds a split's classes: `train/train` rather than `train`, but never a class.
fn unwrapped(split: &Path) -> Result<PathBuf> {
    let [inner] = &subfolders(split)?[..] else { return Ok(split.into()) };
    let says_nothing =
        |word: &String| FILLERS.contains(&&**word) || ["unknown", "unlabeled", "unlabelled", "all"].contains(&&**word);
    let is_split = TRAIN_WORDS.iter().chain(&TEST_WORDS).any(|role| mentions(inner, role) && mentions(split, role));
    let is_filler = matches!(&words(inner)[..], [word] if says_nothing(word));
    Ok(if is_split || is_filler { inner.clone() } else { split.into() })
}

/// Which folders hold the classes to train on and to test on.
pub struct Layout {
    root: PathBuf,
    /// For training, and then any for testing.
    splits: Vec<PathBuf>,
    unused: Vec<PathBuf>,
}

impl Layout {
    pub fn of(root: &Path, loader: &Loader) -> Result<Self> {
        let folders = subfolders(root)?;
        let find = |roles: &[&str], says: fn(&Path, &str) -> bool| -> Vec<&PathBuf> {
            roles.iter().flat_map(|role| folders.iter().filter(move |path| says(path, role))).collect()
        };
        let tests = [find(&TEST_WORDS, is_called), find(&TEST_WORDS, mentions)].concat();
        let only_splits = find(&TRAIN_WORDS, is_called).len() + find(&TEST_WORDS, is_called).len() == folders.len();
        // A `train` with only images in it may be a class, next to `bus` and `car`.
        let exact = find(&TRAIN_WORDS, is_called).into_iter().filter(|path| only_splits || has_folders(path));
        // `seg_train` is a split only beside its like: `train station` is a class next to `airport`.
        let loose = find(&TRAIN_WORDS, mentions).into_iter().filter(|path| !tests.is_empty() && has_folders(path));
        let Some(train) = exact.chain(loose).find(|path| !is_known_class(path, loader)) else {
            return Ok(Self { root: root.into(), splits: vec![root.into()], unused: Vec::new() });
        };
        let test =
            tests.into_iter().find(|&path| path != train && unwrapped(path).is_ok_and(|path| has_folders(&path)));
        let splits = [train].into_iter().chain(test).map(|split| unwrapped(split)).collect::<Result<_>>()?;
        let unused = folders.iter().filter(|&path| path != train && Some(path) != test).cloned().collect();
        Ok(Self { root: root.into(), splits, unused })
    }

    /// Whether there are folders enough to be classes.
    pub fn has_classes(&self) -> bool {
        subfolders(&self.splits[0]).is_ok_and(|folders| folders.len() > 1)
    }

    /// If the data is `alone`, with no other to test on or for, it must have several classes.
    pub fn open(self, reader: &mut Reader, alone: bool) -> Result<Dataset> {
        let splits = reader.wanted(self.splits);
        let train = &splits[0];
        let place = train.display();
        let mut walk = Walk { images: Vec::new(), passed_over: self.unused };
        let mut classes = walk.classes(train)?;
        let layout = "an image folder has a subfolder for each class, or a CSV file of the images' names and labels";
        let others = "for a table or an .npz, give the file itself";
        ensure!(!classes.is_empty(), Data, "{place}: no IDX files, and no images in subfolders; {layout}; {others}");
        let names = distinct_names(classes.iter().map(|(name, _)| name.as_str()));
        ensure!(names.len() > 1 || !alone, Data, "{place}: the only class is '{}'; {layout}", names[0]);
        let train_files = walk.images.len();
        if let Some(test) = splits.get(1) {
            classes.extend(walk.classes(test)?);
        }
        let mut labels = Vec::new();
        let label_of = finder(&[&names]);
        for (name, count) in classes {
            let unknown = || error!(Data, "{}: the class '{name}' has no images in {place}", splits[1].display());
            labels.extend(vec![label_of(&name).ok_or_else(unknown)? as u32; count]);
        }
        drop(label_of);

        reader.notes.extend(walk.note());
        // Splits under unknown names, or a second copy of the data, would otherwise pass for classes without a word.
        if let Some(deep) = walk.images[..train_files].iter().find(|path| path.ancestors().nth(2) != Some(train)) {
            reader.notes.push(format!("the classes are the folders right under {place}, even for {}", deep.display()));
        }
        // A part of the folder has a cache of its own, since the whole's would be taken for stale.
        let cached = if reader.is_training() { &self.root } else { train };
        let (all, places) = super::split(walk.images, Some(cached), reader)?;
        let all = all.with_targets(Column::labels(places.iter().map(|&place| labels[place as usize]).collect())?)?;
        let boundary = places.partition_point(|&place| (place as usize) < train_files) as u32;
        let len = all.len() as u32;
        ensure!(boundary > 0, Data, "{place}: none of the images can be read");
        let data = Dataset::from_split(all.subset((0..boundary).collect()), Some(names))?;
        let data = Dataset { split_is_default: boundary == len, ..data };
        if boundary < len { data.with_test_split(all.subset((boundary..len).collect())) } else { Ok(data) }
    }
}
