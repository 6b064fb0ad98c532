//! Samples with their names: one side of a dataset, or what is to be predicted.

use std::sync::Arc;

use tare_core::{DType, Result, ensure};

use super::Column;
use super::formats::table::Rows;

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

    /// Samples whose numbers are as a file holds them.
    pub(super) fn written(inputs: Column, names: impl Fn(usize) -> String + Send + Sync + 'static) -> Self {
        Self { numbers: Numbers::Written, ..Self::new(inputs, names) }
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
        let places = |all: &Rows| rows.iter().map(|&row| all.places[row as usize]).collect();
        let names = self.names.clone();
        Self {
            inputs: pick(&self.inputs),
            targets: pick(&self.targets),
            numbers: self.numbers,
            rows: self.rows.as_ref().map(|all| Rows { places: places(all), ..all.clone() }),
            names: Arc::new(move |index| names(rows[index] as usize)),
        }
    }

    /// Puts together again the two sides of what was one split.
    pub(super) fn joined(mut self, other: Self) -> Self {
        let boundary = self.len();
        for (ours, theirs) in self.inputs.iter_mut().chain(&mut self.targets).zip(other.columns()) {
            *ours = ours.joined(theirs);
        }
        self.rows.iter_mut().zip(other.rows).for_each(|(rows, more)| rows.places.extend(more.places));
        let name = move |index| if index < boundary { (self.names)(index) } else { (other.names)(index - boundary) };
        Self { names: Arc::new(name), ..self }
    }

    /// Where one split has bytes and the other floats, turns the bytes into the floats that a model sees for them.
    pub(super) fn share_type_with(&mut self, other: &mut Self) {
        match [self.inputs().dtype, other.inputs().dtype] {
            [DType::U8, DType::F32] => self.divide(255.0),
            [DType::F32, DType::U8] => other.divide(255.0),
            _ => {}
        }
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
