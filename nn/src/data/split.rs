//! Samples with their names: one side of a dataset, or what is to be predicted.

use std::sync::Arc;

use tare_core::{DType, Result, ensure};

use super::formats::table::Rows;
use super::{Column, Values};

/// What is known of the numbers in a split's first input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Numbers {
    /// Their type says what they are: bytes are pixels, and floats are what the model is to see.
    Given,
    /// They are floats that have been divided, so that a pixel goes from 0 to 1.
    Divided,
    /// A file holds them so, and only a description tells what they mean. They are bytes wherever they can be.
    Written,
}

/// Samples with their names, and their targets unless they are only to be predicted. Never empty; cheap to clone.
#[derive(Clone)]
pub struct Split {
    /// At least one.
    pub(super) inputs: Vec<Column>,
    pub(super) targets: Vec<Column>,
    pub(super) numbers: Numbers,
    /// The rows that the first input was encoded from, if they are a table's.
    pub(super) rows: Option<Rows>,
    pub(super) names: Arc<dyn Fn(usize) -> String + Send + Sync>,
}

#[expect(clippy::len_without_is_empty, reason = "a split is never empty")]
impl Split {
    pub(super) fn new(inputs: Column, names: impl Fn(usize) -> String + Send + Sync + 'static) -> Self {
        Self { inputs: vec![inputs], targets: Vec::new(), numbers: Numbers::Given, rows: None, names: Arc::new(names) }
    }

    pub(super) fn from_values(
        inputs: impl IntoIterator<Item = Values>,
        targets: impl IntoIterator<Item = Values>,
    ) -> Result<Self> {
        let inputs: Result<Vec<_>> = inputs.into_iter().map(Values::into_column).collect();
        let inputs = inputs.map_err(|error| error.context("inputs"))?;
        ensure!(!inputs.is_empty(), Invalid, "a dataset needs at least one input");
        let lens: Vec<usize> = inputs.iter().map(|column| column.len).collect();
        ensure!(lens.iter().all(|&len| len == lens[0]), Data, "the inputs differ in their counts of samples: {lens:?}");
        let split = Self::new(inputs[0].clone(), |index| format!("sample {index}"));
        targets.into_iter().try_fold(Self { inputs, ..split }, |split, values| {
            split.with_targets(values.into_column().map_err(|error| error.context("targets"))?)
        })
    }

    pub(super) fn holding(self, numbers: Numbers) -> Self {
        Self { numbers, ..self }
    }

    /// Adds a column of targets.
    pub(super) fn with_targets(mut self, targets: Column) -> Result<Self> {
        ensure!(self.len() == targets.len, Data, "there are {} samples but {} labels", self.len(), targets.len);
        self.targets.push(targets);
        Ok(self)
    }

    pub(super) fn subset(&self, rows: Vec<u32>) -> Self {
        let rows = Arc::<[u32]>::from(rows);
        let pick = |columns: &[Column]| columns.iter().map(|column| column.subset(rows.clone())).collect();
        let names = self.names.clone();
        Self {
            inputs: pick(&self.inputs),
            targets: pick(&self.targets),
            numbers: self.numbers,
            rows: self
                .rows
                .as_ref()
                .map(|all| Rows { places: rows.iter().map(|&row| all.places[row as usize]).collect(), ..all.clone() }),
            names: Arc::new(move |index| names(rows[index] as usize)),
        }
    }

    /// Puts together again the two sides of what was one split.
    pub(super) fn joined(&self, other: &Self) -> Self {
        let join = |ours: &[Column], theirs: &[Column]| ours.iter().zip(theirs).map(|(a, b)| a.joined(b)).collect();
        let boundary = self.len();
        let first = self.names.clone();
        let second = other.names.clone();
        Self {
            inputs: join(&self.inputs, &other.inputs),
            targets: join(&self.targets, &other.targets),
            numbers: self.numbers,
            rows: self
                .rows
                .clone()
                .zip(other.rows.as_ref())
                .map(|(rows, more)| Rows { places: [&rows.places[..], &more.places].concat(), ..rows }),
            names: Arc::new(move |index| if index < boundary { first(index) } else { second(index - boundary) }),
        }
    }

    /// Where one split has bytes and the other floats, turns the bytes into the floats that a model sees for them.
    pub(super) fn share_type_with(&mut self, other: &mut Self) {
        let types = [self.inputs().dtype, other.inputs().dtype];
        let bytes = match types {
            [DType::U8, DType::F32] => self,
            [DType::F32, DType::U8] => other,
            _ => return,
        };
        bytes.divide(255.0);
    }

    pub(super) fn divide(&mut self, white: f32) {
        self.inputs[0] = self.inputs().divided(move |_| white);
        self.numbers = Numbers::Divided;
    }

    /// The types and shapes of a sample, in words.
    pub(super) fn form(&self) -> String {
        let forms = |columns: &[Column]| {
            let forms: Vec<_> = columns.iter().map(|column| format!("{:?} {:?}", column.dtype, column.shape)).collect();
            if forms.is_empty() { "nothing".into() } else { forms.join(" and ") }
        };
        format!("{} with targets of {}", forms(&self.inputs), forms(&self.targets))
    }

    /// Each sample's class, if the first target is one label for each.
    pub(crate) fn labels(&self) -> Result<Option<Vec<u32>>> {
        let are_labels = |targets: &&Column| targets.dtype == DType::U32 && targets.shape.is_empty();
        self.targets().filter(are_labels).map(Column::ids).transpose()
    }

    /// The inputs, then any targets.
    pub(crate) fn columns(&self) -> impl Iterator<Item = &Column> {
        self.inputs.iter().chain(&self.targets)
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.inputs().len
    }

    /// What the model is given: the first input.
    pub fn inputs(&self) -> &Column {
        &self.inputs[0]
    }

    /// What the loss compares with: the first target.
    pub fn targets(&self) -> Option<&Column> {
        self.targets.first()
    }

    /// Where a user finds a sample: an image's path, `file.csv:LINE`, `file.npz:x_test[INDEX]` or the like.
    pub fn name(&self, index: usize) -> String {
        (self.names)(index)
    }
}
