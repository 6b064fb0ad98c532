//! The inputs that a step is planned for.

use std::borrow::Borrow;

use tare_core::graph::Form;
use tare_core::{DType, Device, Result, Tensor, ensure};

use crate::data::{self, Batch, Dataset};

/// The shapes and types of a [`Step`](super::Step)'s inputs. A [`Batch`] or a list of tensors converts to it, and
/// [`Dataset::batch_shapes`] gives those of a dataset.
///
/// The batch size is the length of the first input's first axis. Every input whose first axis has that length holds a
/// row for each sample.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct InputShapes {
    pub(super) forms: Vec<Form>,
    /// Besides that of `forms`.
    pub(super) other_sizes: Vec<usize>,
    /// That of the tensors which it was made from.
    pub(super) device: Option<Device>,
}

impl InputShapes {
    /// With no inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input of numbers.
    pub fn floats(self, shape: impl AsRef<[usize]>) -> Self {
        self.with(shape.as_ref(), DType::F32)
    }

    /// Adds an input of labels or token ids.
    pub fn indices(self, shape: impl AsRef<[usize]>) -> Self {
        self.with(shape.as_ref(), DType::U32)
    }

    /// Also plans for a shorter batch of this size. A remainder of 0 adds nothing.
    pub fn or_batch_size(mut self, size: usize) -> Self {
        self.other_sizes.extend((size > 0).then_some(size));
        self
    }

    /// Without the shorter batches, to go with [`Batches::full_only`](crate::data::Batches::full_only).
    pub fn full_only(self) -> Self {
        Self { other_sizes: Vec::new(), ..self }
    }

    fn with(mut self, shape: &[usize], dtype: DType) -> Self {
        self.forms.push(form(shape, dtype));
        self
    }

    fn of<T: Borrow<Tensor>>(tensors: &[T]) -> Self {
        let tensors = tensors.iter().map(Borrow::borrow);
        let device = tensors.clone().map(Tensor::device).rev().max_by_key(|device| device.is_cuda());
        tensors.fold(Self { device, ..Self::new() }, |shapes, tensor| shapes.with(tensor.shape(), tensor.dtype()))
    }

    /// 1 where no input has an axis to count samples by.
    pub(crate) fn batch(&self) -> usize {
        self.leading().unwrap_or(1)
    }

    fn leading(&self) -> Option<usize> {
        self.forms.first()?.shape.first().copied()
    }

    pub(super) fn has_rows(&self, input: usize) -> bool {
        self.leading().is_some_and(|batch| self.forms[input].shape.first() == Some(&batch))
    }

    /// The forms for a batch of this size.
    pub(crate) fn at(&self, size: usize) -> Vec<Form> {
        let mut forms = self.forms.clone();
        (0..forms.len()).filter(|&input| self.has_rows(input)).for_each(|input| forms[input].shape[0] = size);
        forms
    }

    pub(super) fn sizes(&self) -> Vec<usize> {
        [&[self.batch()], &self.other_sizes[..]].concat()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let batch = self.batch();
        ensure!(
            (1..=u32::MAX as usize).contains(&batch),
            Invalid,
            "the batch size must be from 1 to 2^32 - 1, not {batch}"
        );
        for size in &self.other_sizes {
            ensure!(*size <= batch, Invalid, "a further batch size must be below the first, {batch}, not {size}");
        }
        Ok(())
    }

    /// The batch size of these inputs, if they are among the planned ones.
    pub(super) fn size_of(&self, inputs: &[Tensor]) -> Result<usize> {
        let given = Self::of(inputs);
        let size = given.batch();
        let is_planned = self.sizes().contains(&size) && given.forms == self.at(size);
        let planned = self.sizes().into_iter().map(|size| list(&self.at(size)));
        ensure!(
            is_planned,
            Shape,
            "the step is planned for {}, but was given {}; `InputShapes::or_batch_size` plans for a shorter batch",
            planned.collect::<Vec<_>>().join(" or "),
            list(&given.forms)
        );
        Ok(size)
    }
}

/// Pixels and rounded numbers reach a step as `F32`.
pub(super) fn form(shape: &[usize], dtype: DType) -> Form {
    Form { shape: shape.to_vec(), dtype: if dtype == DType::U32 { DType::U32 } else { DType::F32 } }
}

/// Such as `(100x1x28x28 f32, 100 u32)`.
pub(super) fn list(forms: &[Form]) -> String {
    let one = |Form { shape, dtype }: &Form| {
        let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
        format!("{} {dtype:?}", if shape.is_empty() { "one".into() } else { shape.join("x") }).to_lowercase()
    };
    format!("({})", forms.iter().map(one).collect::<Vec<_>>().join(", "))
}

impl<T: Borrow<Tensor>> From<&[T]> for InputShapes {
    fn from(tensors: &[T]) -> Self {
        Self::of(tensors)
    }
}

impl<T: Borrow<Tensor>, const N: usize> From<&[T; N]> for InputShapes {
    fn from(tensors: &[T; N]) -> Self {
        Self::of(tensors)
    }
}

impl From<&Batch> for InputShapes {
    fn from(batch: &Batch) -> Self {
        Self::of(batch)
    }
}

impl Dataset {
    /// The shapes of what [`batches`](Self::batches) gives, a short last batch included. It reads no sample.
    pub fn batch_shapes(&self, size: usize) -> InputShapes {
        let size = size.min(self.train_len());
        let add = |shapes: InputShapes, column: &data::Column| {
            shapes.with(&[&[size], column.shape()].concat(), column.dtype())
        };
        let shapes = data::train_split(self).columns().fold(InputShapes::new(), add);
        shapes.or_batch_size(self.train_len().checked_rem(size).unwrap_or(0))
    }
}
