//! A training split, a test split and their description.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use tare_core::{DType, Result, ensure};

use super::description::{Classes, Scaling};
use super::{Column, Description, Loader, Numbers, Source, Split, Values, resize, source, stable_hash};

/// A larger label is taken for a mistake: it would make a name, and an output of the model, for every number below it.
pub(super) const MAX_CLASSES: u32 = 1 << 20;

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
    pub(super) train: Split,
    pub(super) test: Option<Split>,
    pub(super) description: Description,
    /// Whether the labels came as bare numbers, so that the names of the classes are only those numbers.
    pub(super) numbered: bool,
    /// Whether the samples are a table's rows rather than images.
    pub(super) is_table: bool,
    /// Whether data of its kind gets a test split unasked, which a model's own split may therefore replace.
    pub(super) split_is_default: bool,
    pub(super) notes: Vec<String>,
}

impl Dataset {
    /// Reads an image folder, a `.csv`, an `.npz`, or a folder of IDX or CIFAR-10 files, for a model whose input has
    /// `shape`. [`Loader`] has the options.
    pub fn open(path: impl AsRef<Path>, shape: impl AsRef<[usize]>) -> Result<Self> {
        Loader::new(shape).open(path)
    }

    /// Training data from memory. The first axis of both counts the samples. Targets of `u32` are class labels, and
    /// targets of `f32`, in any shape, are for regression or binary cross-entropy.
    pub fn new(inputs: impl Into<Values>, targets: impl Into<Values>) -> Result<Self> {
        let data = Self::from_columns([inputs.into()], [targets.into()])?;
        data.check_target_type().map(|()| data)
    }

    /// Data from memory with any number of inputs and targets, each of its own shape and type, for a loop over
    /// [`batches`](Self::batches). The first axis of each counts the samples. The classes are those of the first
    /// target.
    pub fn from_columns(
        inputs: impl IntoIterator<Item = Values>,
        targets: impl IntoIterator<Item = Values>,
    ) -> Result<Self> {
        let inputs: Result<Vec<_>> = inputs.into_iter().map(Values::into_column).collect();
        let inputs = inputs.map_err(|error| error.context("inputs"))?;
        ensure!(!inputs.is_empty(), Invalid, "a dataset needs at least one input");
        let lens: Vec<usize> = inputs.iter().map(|column| column.len).collect();
        ensure!(lens.iter().all(|&len| len == lens[0]), Data, "the inputs differ in their counts of samples: {lens:?}");
        let mut split = Split::new(inputs[0].clone(), |index| format!("sample {index}"));
        for values in targets {
            split = split.with_targets(values.into_column().map_err(|error| error.context("targets"))?)?;
        }
        Self::from_split(Split { inputs, ..split }, None)
    }

    /// Training data that is read as it is needed.
    pub fn from_source(source: impl Source) -> Result<Self> {
        let data = Self::from_split(source::split(Arc::new(source))?, None)?;
        data.check_target_type().map(|()| data)
    }

    /// Without `names`, the classes are the numbers up to the largest label.
    pub(super) fn from_split(train: Split, names: Option<Vec<String>>) -> Result<Self> {
        let mut count = 0;
        if let Some((label, at)) = train.targets().map(Column::largest).transpose()?.flatten() {
            let at = train.name(at);
            ensure!(label < MAX_CLASSES, Data, "{at}: label {label} is out of range: the limit is {MAX_CLASSES}");
            count = label as usize + 1;
        }
        let numbered = names.is_none();
        let classes = names.map_or_else(|| Classes::numbered(count), Classes::named);
        let input = Some(train.inputs().shape.clone());
        let description = Description { input, scaling: Scaling::of(&train), classes, ..Description::default() };
        Ok(Self::described(train, description, numbered))
    }

    fn described(train: Split, description: Description, numbered: bool) -> Self {
        Self { train, test: None, description, numbered, is_table: false, split_is_default: false, notes: Vec::new() }
    }

    /// Tests on `test`, whose labels are this data's already, and which is scaled as the training samples are.
    pub(super) fn with_test_split(mut self, mut test: Split) -> Result<Self> {
        if test.numbers != Numbers::Given || self.train.numbers != Numbers::Given {
            self.description.scale(&mut test, &mut self.notes)?;
            self.train.share_type_with(&mut test);
        }
        let ours = self.train.form();
        let theirs = test.form();
        ensure!(ours == theirs, Shape, "the training samples are {ours}, but the test samples are {theirs}");
        Ok(Self { test: Some(test), ..self })
    }

    /// Marks the samples as a table's rows, whose numbers are no pixels however many there are.
    pub(super) fn into_table(mut self) -> Self {
        let are_bytes = self.train.inputs().dtype == DType::U8;
        self.description.scaling = Some(if are_bytes { Scaling::Bytes } else { Scaling::Plain });
        Self { is_table: true, ..self }
    }

    /// Bytes are read as pixels, so a label or a mask of 1 would become 1/255.
    fn check_target_type(&self) -> Result<()> {
        let are_bytes = self.train.targets().is_some_and(|targets| targets.dtype == DType::U8);
        ensure!(!are_bytes, Shape, "targets must be u32 class labels or f32 values, not u8");
        Ok(())
    }

    /// Refuses what only a step of the user's own can take.
    pub(crate) fn check_columns(&self, needs_target: bool) -> Result<()> {
        let inputs = self.train.inputs.len();
        let targets = self.train.targets.len();
        let wanted = if needs_target {
            "a Trainer takes one input and one target"
        } else {
            "evaluation takes one input and at most one target"
        };
        let fits = inputs == 1 && (targets == 1 || targets == 0 && !needs_target);
        let advice = "run a `Step` of your own on its `batches`";
        ensure!(fits, Invalid, "{wanted}, but the data has {inputs} and {targets}; {advice}");
        self.check_target_type()
    }

    /// Puts `earlier` notes before its own. Those that both splits gave rise to are said once.
    pub(super) fn with_notes(mut self, earlier: Vec<String>) -> Self {
        let mut said = HashSet::new();
        self.notes.splice(..0, earlier);
        self.notes.retain(|note| said.insert(note.clone()));
        self
    }

    /// The same training split, with the training split of `test` to test on. Classes and columns are matched by name.
    pub fn with_test(self, test: Dataset) -> Result<Self> {
        ensure!(test.test.is_none(), Invalid, "the test data has a test split of its own, which would be lost");
        let mut data = Self { test: None, split_is_default: false, ..self };
        data.description.split = None;
        let test = data.share_classes_with(test)?.with_columns_of(&data.description)?;
        let notes = [std::mem::take(&mut data.notes), test.notes].concat();
        Ok(data.with_test_split(test.train)?.with_notes(notes))
    }

    /// The same images for a model whose input is `[channels, height, width]`: converted to that many channels, scaled
    /// to cover the height and width, and cropped at the centre. A shape of other than three axes only regroups the
    /// values, as `[784]` does for a digit. The work is done as samples are read, so it takes no memory.
    pub fn resized(mut self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let from = self.input_shape().to_vec();
        let to = shape.as_ref();
        for split in self.splits_mut() {
            split.inputs[0] = resize::column(split.inputs(), to)?;
        }
        self.description.input = Some(to.to_vec());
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

    /// One sample's shape, without a batch axis: that of the first input, if there are several.
    pub fn input_shape(&self) -> &[usize] {
        &self.train.inputs().shape
    }

    /// The names of the classes, in the order of their labels. Empty when the targets are not labels.
    pub fn classes(&self) -> &[String] {
        self.description.classes()
    }

    /// Whether the samples were read as a table's rows, of measurements and words, rather than as images.
    pub fn is_table(&self) -> bool {
        self.is_table
    }

    /// What was decided while reading and is worth showing: a split made, files left out, conversions, the cache.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    pub(super) fn splits_mut(&mut self) -> impl Iterator<Item = &mut Split> {
        std::iter::once(&mut self.train).chain(&mut self.test)
    }

    /// The test split, or the training split of data that has no other.
    pub(crate) fn evaluated(&self) -> &Split {
        self.test.as_ref().unwrap_or(&self.train)
    }

    fn columns(&self) -> impl Iterator<Item = &Column> {
        std::iter::once(&self.train).chain(&self.test).flat_map(Split::columns)
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let train = self.train_len();
        let test = self.test_len();
        let shape = self.input_shape();
        let classes = self.classes().len();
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
    let description = Description { classes: Classes::numbered(classes), ..Description::default() };
    Ok(Dataset::described(train, description, true))
}
