//! A training split, a test split and the names of their classes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use tare_core::{DType, Result, ensure, error};

use super::column::{Column, Split};
use super::{Loader, Source, Values, resize, source, stable_hash, unlabelled};

/// A larger label is taken for a mistake: it would make a name, and an output of the model, for every number below it.
const MAX_CLASSES: u32 = 1 << 20;

/// Samples to train on and, optionally, samples to test on. Cheap to clone.
///
/// ```
/// # use tare_nn::data as tare;
/// use tare::{Dataset, Values};
///
/// let points = Values::from(vec![0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0]).with_shape([4, 2]);
/// let xor = Dataset::new(points, vec![0u32, 1, 1, 0])?.with_classes(["same", "different"])?;
/// assert_eq!((xor.train_len(), xor.input_shape()), (4, &[2][..]));
/// # Ok::<(), tare_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Dataset {
    train: Split,
    test: Option<Split>,
    classes: Arc<[String]>,
    /// Whether the labels came as bare numbers, so that the names of the classes are only those numbers.
    numbered: bool,
    pub(super) notes: Vec<String>,
}

impl Dataset {
    /// Reads a folder of IDX files, an image folder, a `.csv` or an `.npz` for a model whose input has `shape`.
    /// [`Loader`] has the options.
    pub fn open(path: impl AsRef<Path>, shape: impl AsRef<[usize]>) -> Result<Self> {
        Loader::new(shape).open(path)
    }

    /// Training data from memory. The first axis of both counts the samples. Targets of `u32` are class labels, and
    /// targets of `f32`, in any shape, are for regression or binary cross-entropy.
    pub fn new(inputs: impl Into<Values>, targets: impl Into<Values>) -> Result<Self> {
        let inputs = unlabelled(inputs.into()).map_err(|error| error.context("inputs"))?;
        let targets = targets.into().into_column().map_err(|error| error.context("targets"))?;
        Self::from_splits(inputs.with_targets(targets)?, None, None)
    }

    /// Training data that is read as it is needed.
    pub fn from_source(source: impl Source) -> Result<Self> {
        Self::from_splits(source::split(Arc::new(source))?, None, None)
    }

    /// Without `names`, the classes are the numbers up to the largest label.
    pub(super) fn from_splits(train: Split, test: Option<Split>, names: Option<Vec<String>>) -> Result<Self> {
        let describe = |split: &Split| {
            let sides = split.columns().map(|column| format!("{:?} {:?}", column.dtype, column.shape));
            sides.collect::<Vec<_>>().join(" with targets of ")
        };
        let mut count = 0;
        for split in std::iter::once(&train).chain(&test) {
            let (ours, theirs) = (describe(&train), describe(split));
            ensure!(ours == theirs, Shape, "the training samples are {ours}, but the test samples are {theirs}");
            let targets = split.targets().ok_or_else(|| error!(Data, "there are no labels to train with"))?;
            ensure!(targets.dtype != DType::U8, Shape, "targets must be u32 class labels or f32 values, not u8");
            if let Some((label, at)) = targets.largest()? {
                let at = split.name(at);
                ensure!(label < MAX_CLASSES, Data, "{at}: label {label} is out of range: the limit is {MAX_CLASSES}");
                count = count.max(label + 1);
            }
        }
        let numbered = names.is_none();
        let classes = names.unwrap_or_else(|| (0..count).map(|label| label.to_string()).collect()).into();
        Ok(Self { train, test, classes, numbered, notes: Vec::new() })
    }

    /// Puts `earlier` notes before its own. Those that both splits gave rise to are said once.
    pub(super) fn with_notes(mut self, earlier: Vec<String>) -> Self {
        let mut said = HashSet::new();
        self.notes.splice(..0, earlier);
        self.notes.retain(|note| said.insert(note.clone()));
        self
    }

    /// A stray label in a file, such as 77 among digits, makes a class of every number below it.
    pub(super) fn noting_empty_classes(mut self) -> Result<Self> {
        let used = HashSet::<u32>::from_iter(self.train.targets().map(Column::ids).transpose()?.unwrap_or_default());
        let (empty, all) = (self.classes.len() - used.len(), self.classes.len());
        self.notes.extend((empty > 0).then(|| format!("{empty} of the {all} classes have no training samples")));
        Ok(self)
    }

    /// The same training split, with the training split of `test` to test on. Classes are matched by name.
    pub fn with_test(self, test: Dataset) -> Result<Self> {
        ensure!(test.test.is_none(), Invalid, "the test data has a test split of its own, which would be lost");
        let names = if self.numbered { (!test.numbered).then_some(&test.classes) } else { Some(&self.classes) };
        let names = names.map(|names| names.to_vec());
        let align = |data: Self| if let Some(names) = &names { data.with_classes(names) } else { Ok(data) };
        let (train, test) = (align(Self { test: None, ..self })?, align(test)?);
        let notes = [train.notes, test.notes].concat();
        Ok(Self::from_splits(train.train, Some(test.train), names)?.with_notes(notes))
    }

    /// Moves a `share` of each class, rounded down and chosen by `seed`, from the training split to a new test split.
    pub fn hold_out(mut self, share: f64, seed: u64) -> Result<Self> {
        ensure!((0.0..1.0).contains(&share), Invalid, "the share to hold out must be from 0 to below 1, not {share}");
        ensure!(self.test.is_none(), Invalid, "the data already has a test split");
        let labels = self.train.targets().filter(|targets| targets.shape.is_empty()).map(Column::ids).transpose()?;
        let mut groups = BTreeMap::<_, Vec<u32>>::new();
        for row in 0..self.train.len() {
            groups.entry(labels.as_ref().and_then(|labels| labels.get(row))).or_default().push(row as u32);
        }
        let (mut kept, mut held) = (Vec::new(), Vec::new());
        for mut rows in groups.into_values() {
            rows.sort_by_cached_key(|row| stable_hash(seed.to_le_bytes().into_iter().chain(row.to_le_bytes())));
            // The small term keeps 0.29 of 100 from coming to 28.
            let count = ((rows.len() as f64 * share + 1e-9) as usize).min(rows.len() - 1);
            held.extend(rows.drain(..count));
            kept.extend(rows);
        }
        if held.is_empty() {
            self.notes.push("there are too few samples to hold any out for testing".into());
            return Ok(self);
        }
        let (count, all) = (held.len(), self.train.len());
        self.notes.push(format!("split with seed {seed}: {count} of {all} samples are held out for testing"));
        kept.sort_unstable();
        held.sort_unstable();
        Ok(Self { train: self.train.subset(kept), test: Some(self.train.subset(held)), ..self })
    }

    /// Sets the classes and their order. Labels that are bare numbers index `names`. Classes that have names already,
    /// such as an image folder's, are renumbered to match, and must all be among them.
    pub fn with_classes(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        ensure!(!self.classes.is_empty(), Invalid, "the targets are not class labels, so there are no classes to name");
        let names: Arc<[String]> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        let numbers: HashMap<&String, u32> = names.iter().zip(0..).collect();
        ensure!(numbers.len() == names.len(), Invalid, "two classes have the same name");
        let renumber = |(old, name): (u32, &String)| match self.numbered {
            true => ((old as usize) < names.len()).then_some(old),
            false => numbers.get(name).copied(),
        };
        let new: Arc<[Option<u32>]> = (0..).zip(self.classes.iter()).map(renumber).collect();
        for split in std::iter::once(&mut self.train).chain(&mut self.test) {
            let Some(targets) = &split.targets else { continue };
            let labels = targets.ids()?;
            if let Some(at) = labels.iter().position(|&label| new.get(label as usize).is_none_or(Option::is_none)) {
                let (place, class) = (split.name(at), self.classes.get(labels[at] as usize).map_or("?", |name| name));
                return Err(error!(Data, "{place}: label '{class}' is not among the {} known classes", names.len()));
            }
            if (0..).zip(new.iter()).any(|(old, new)| new.is_some_and(|new| new != old)) {
                ensure!(targets.shape.is_empty(), Invalid, "classes can only be reordered with one label a sample");
                let labels: Vec<u32> = labels.iter().filter_map(|&label| new[label as usize]).collect();
                split.targets = Some(Column::labels(&labels)?);
            }
        }
        Ok(Self { classes: names, numbered: false, ..self })
    }

    /// The same images for a model whose input is `[channels, height, width]`: converted to that many channels, scaled
    /// to cover the height and width, and cropped at the centre. A shape of other than three axes only regroups the
    /// values, as `[784]` does for a digit. The work is done as samples are read, so it takes no memory.
    pub fn resized(mut self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let (from, to) = (self.input_shape().to_vec(), shape.as_ref());
        for split in std::iter::once(&mut self.train).chain(&mut self.test) {
            split.inputs = resize::column(&split.inputs, to)?;
        }
        self.notes.extend(resize::note(&from, to));
        Ok(self)
    }

    /// The number of training samples.
    pub fn train_len(&self) -> usize {
        self.train.len()
    }

    /// The number of test samples: 0 when there is no test split.
    pub fn test_len(&self) -> usize {
        self.test.as_ref().map_or(0, Split::len)
    }

    /// One input's shape, without a batch axis.
    pub fn input_shape(&self) -> &[usize] {
        &self.train.inputs.shape
    }

    /// The names of the classes, in the order of their labels. Empty when the targets are not labels.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// What was decided while reading and is worth showing: a split made, files left out, conversions, the cache.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    fn columns(&self) -> impl Iterator<Item = &Column> {
        std::iter::once(&self.train).chain(&self.test).flat_map(Split::columns)
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (train, test, shape, classes) = (self.train_len(), self.test_len(), self.input_shape(), self.classes.len());
        write!(f, "Dataset({train} training and {test} test samples of {shape:?}, {classes} classes)")
    }
}

/// The samples to train on.
pub fn train_split(data: &Dataset) -> &Split {
    &data.train
}

/// The samples to test on, which have the shapes and types of those to train on.
pub fn test_split(data: &Dataset) -> Option<&Split> {
    data.test.as_ref()
}

/// The memory that the data holds on the host.
pub fn host_bytes(data: &Dataset) -> usize {
    data.columns().map(|column| column.host_bytes).sum()
}

/// A number that changes with the samples, their order, shape and labels, but not with where they are kept. Of a
/// [`Source`] it knows only the length and the shapes.
pub fn fingerprint(data: &Dataset) -> u64 {
    let words = data.columns().flat_map(|column| {
        let sizes = [column.len, column.dtype.size()].into_iter().chain(column.shape.clone());
        sizes.map(|size| size as u64).chain([column.checksum])
    });
    stable_hash(words.flat_map(u64::to_le_bytes))
}

/// `len` samples of seeded random pixels and labels, for timing. Nothing is held on the host, whatever the size.
pub fn random(len: usize, shape: &[usize], classes: usize, seed: u64) -> Result<Dataset> {
    ensure!((1..=MAX_CLASSES as usize).contains(&classes), Invalid, "there must be from 1 to {MAX_CLASSES} classes");
    let bits = move |index, place| stable_hash([seed, index as u64, place].into_iter().flat_map(u64::to_le_bytes));
    let inputs = Column::computed(len, shape, DType::U8, move |index, out| {
        for (place, bytes) in (1..).zip(out.chunks_mut(8)) {
            bytes.copy_from_slice(&bits(index, place).to_le_bytes()[..bytes.len()]);
        }
        Ok(())
    })?;
    let targets = Column::computed(len, &[], DType::U32, move |index, out| {
        out.copy_from_slice(&(bits(index, 0) as u32 % classes as u32).to_ne_bytes());
        Ok(())
    })?;
    let train = Split::new(inputs, |index| format!("sample {index}")).with_targets(targets)?;
    let classes = (0..classes).map(|label| label.to_string()).collect();
    Ok(Dataset { train, test: None, classes, numbered: true, notes: Vec::new() })
}
