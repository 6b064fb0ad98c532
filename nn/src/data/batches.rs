//! A dataset's samples as tensors, a batch at a time, for loops of the user's own.

use std::ops::Deref;

use tare_core::{DType, Device, Result, Tensor, ensure, error};

use super::column::{numbers, transpose};
use super::{Column, Dataset, Split, stable_hash};

impl Dataset {
    /// The training samples in batches of `size`, in their own order and on the CPU unless [`Batches`] is told
    /// otherwise.
    ///
    /// ```
    /// # use tare_nn::data as tare;
    /// let digits = tare::Mnist::sample()?;
    /// for batch in digits.batches(4096).shuffle(7).full_only() {
    ///     let batch = batch?;
    ///     assert_eq!(batch.inputs()[0].shape(), [4096, 1, 28, 28]);
    ///     assert_eq!(batch.targets()[0].shape(), [4096]);
    /// }
    /// # Ok::<(), tare_core::Error>(())
    /// ```
    pub fn batches(&self, size: usize) -> Batches {
        Batches::new(Some(&self.train), size)
    }

    /// [`batches`](Self::batches) of the test samples. Without a test split, the only item is an error.
    pub fn test_batches(&self, size: usize) -> Batches {
        Batches::new(self.test.as_ref(), size)
    }
}

/// One pass over a dataset's samples. After an error it gives nothing more.
#[derive(Clone)]
#[must_use]
pub struct Batches {
    split: Option<Split>,
    order: Vec<u32>,
    /// How many samples of `order` have been handed out.
    done: usize,
    size: usize,
    full_only: bool,
    device: Device,
    has_failed: bool,
}

impl Batches {
    fn new(split: Option<&Split>, size: usize) -> Self {
        let order = (0..split.map_or(0, Split::len) as u32).collect();
        Self { split: split.cloned(), order, done: 0, size, full_only: false, device: Device::cpu(), has_failed: false }
    }

    /// Takes the samples in an order that follows from `seed`. Give each epoch a seed of its own.
    pub fn shuffle(mut self, seed: u64) -> Self {
        let rank = |sample: &u32| stable_hash(seed.to_le_bytes().into_iter().chain(sample.to_le_bytes()));
        self.order[self.done..].sort_by_cached_key(rank);
        self
    }

    /// Leaves out a last batch that would be short. Too few samples for even one batch are an error.
    pub fn full_only(self) -> Self {
        Self { full_only: true, ..self }
    }

    /// Where the tensors are made; the CPU by default.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    fn next_batch(&mut self) -> Result<Option<Batch>> {
        let split = self.split.as_ref().ok_or_else(|| error!(Invalid, "the data has no test split"))?;
        let size = self.size;
        let all = self.order.len();
        ensure!(size > 0, Invalid, "the batch size must be at least 1");
        ensure!(size <= all || !self.full_only, Invalid, "{all} samples do not fill one batch of {size}");
        let count = size.min(all - self.done);
        if count == 0 || self.full_only && count < size {
            return Ok(None);
        }
        let samples = &self.order[self.done..][..count];
        self.done += count;
        let tensors = split.columns().map(|column| tensor(column, samples, self.device)).collect::<Result<_>>()?;
        Ok(Some(Batch { tensors, inputs: split.inputs.len() }))
    }
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        self.next_batch().inspect_err(|_| self.has_failed = true).transpose()
    }
}

impl std::fmt::Debug for Batches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Batches(of {}, with {} samples to come)", self.size, self.order.len() - self.done)
    }
}

/// Some samples of a column in PyTorch's order, with pixels divided by 255.
pub(crate) fn tensor(column: &Column, samples: &[u32], device: Device) -> Result<Tensor> {
    let mut bytes = vec![0; samples.len() * column.sample_bytes()];
    column.fill(samples, &mut bytes)?;
    if let [(2..), height, width] = column.shape[..] {
        for image in bytes.chunks_exact_mut(column.sample_bytes()) {
            let channels_last = image.to_vec();
            transpose(&channels_last, height * width, column.dtype.size(), image);
        }
    }
    let shape = [&[samples.len()], column.shape()].concat();
    if column.dtype == DType::U32 {
        return Tensor::from_indices(&bytemuck::pod_collect_to_vec(&bytes), &shape, device);
    }
    let mut values = numbers(&bytes, column.dtype);
    if column.dtype == DType::U8 {
        values.iter_mut().for_each(|level| *level /= 255.0);
    }
    Tensor::new(&values, &shape, device)
}

/// A tensor for each input and then for each target, whose first axis counts the samples. Pixels are divided by 255,
/// and labels and token ids are `U32`. It dereferences to all the tensors.
#[derive(Clone, Debug)]
pub struct Batch {
    tensors: Vec<Tensor>,
    inputs: usize,
}

impl Batch {
    /// What the model is given.
    pub fn inputs(&self) -> &[Tensor] {
        &self.tensors[..self.inputs]
    }

    /// What its results are compared with. There may be none.
    pub fn targets(&self) -> &[Tensor] {
        &self.tensors[self.inputs..]
    }
}

impl Deref for Batch {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.tensors
    }
}
