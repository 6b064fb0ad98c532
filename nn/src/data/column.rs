//! The trainer's view of data: equal-sized samples, fetched by index as bytes.

use std::sync::Arc;

use rayon::prelude::*;
use tare_core::{DType, Result, ensure};

use super::{crc32, product, stable_hash};

/// Writes one sample as [`Column::fill`] describes. The index is in range and the buffer has the sample's size.
type Read = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

/// Where a column's samples come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// A read is no more than a copy, which few threads do faster than one.
    Memory,
    Computed,
    /// A user's source, which may answer differently each time.
    User,
}

/// The inputs or the targets of a [`Split`]. Cheap to clone.
#[derive(Clone)]
pub struct Column {
    pub(super) len: usize,
    pub(super) shape: Vec<usize>,
    pub(super) dtype: DType,
    pub(super) origin: Origin,
    pub(super) host_bytes: usize,
    /// Changes with the contents, where those are known beforehand.
    pub(super) checksum: u64,
    pub(super) read: Arc<Read>,
}

impl Column {
    /// Samples that `read` makes on demand.
    pub(super) fn computed(
        len: usize,
        shape: &[usize],
        dtype: DType,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        ensure!(len > 0, Data, "there are no samples");
        ensure!(u32::try_from(len).is_ok(), Data, "{len} samples are more than the limit of {}", u32::MAX);
        check_shape(shape)?;
        let (shape, read) = (shape.to_vec(), Arc::new(read));
        Ok(Self { len, shape, dtype, origin: Origin::Computed, host_bytes: 0, checksum: 0, read })
    }

    /// Samples that lie back to back in `bytes`, each as [`Column::fill`] gives it.
    pub(super) fn held(len: usize, shape: &[usize], dtype: DType, bytes: Vec<u8>) -> Result<Self> {
        let (host_bytes, checksum) = (bytes.len(), crc32(&bytes).into());
        let column = Self::computed(len, shape, dtype, move |index, out| {
            out.copy_from_slice(&bytes[index * out.len()..][..out.len()]);
            Ok(())
        })?;
        Ok(Self { origin: Origin::Memory, host_bytes, checksum, ..column })
    }

    pub(super) fn labels(labels: &[u32]) -> Result<Self> {
        Self::held(labels.len(), &[], DType::U32, bytemuck::cast_slice(labels).to_vec())
    }

    /// These samples, each passed through `f` as it is read.
    pub(super) fn map(&self, shape: &[usize], f: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static) -> Self {
        let (read, size) = (self.read.clone(), self.sample_bytes());
        let read = Arc::new(move |index, out: &mut [u8]| {
            let mut sample = vec![0; size];
            read(index, &mut sample).map(|()| f(&sample, out))
        });
        let origin = if self.may_vary() { Origin::User } else { Origin::Computed };
        Self { shape: shape.to_vec(), origin, read, ..*self }
    }

    /// It counts its share of the memory, so that the two sides of a split do not count it twice.
    fn subset(&self, rows: Arc<[u32]>) -> Self {
        let (read, len) = (self.read.clone(), rows.len());
        let checksum = self.checksum ^ stable_hash(rows.iter().flat_map(|row| row.to_le_bytes()));
        let read = Arc::new(move |index: usize, out: &mut [u8]| read(rows[index] as usize, out));
        Self { len, host_bytes: self.host_bytes / self.len * len, checksum, read, ..self.clone() }
    }

    /// One sample's shape as users see it: `[C, H, W]` for an image, `[]` for a class label.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// `U8` for pixels, which the device divides by 255; `U32` for labels and token ids; else `F32`.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether a sample may differ from one read to the next, as a user's source may, so that no copy can stand for it.
    pub fn may_vary(&self) -> bool {
        self.origin == Origin::User
    }

    /// The size of one sample. Never zero.
    pub fn sample_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// Writes the samples at `indices` back to back, in native byte order, to the start of `out`. A sample of three
    /// axes is written channels-last, any other row-major. Long work is spread over the current rayon pool.
    pub fn fill(&self, indices: &[u32], out: &mut [u8]) -> Result<()> {
        const WORTH_THREADS: usize = 1 << 20;
        let (size, count) = (self.sample_bytes(), indices.len());
        ensure!(out.len() / size >= count, Invalid, "{} bytes cannot hold {count} samples", out.len());
        let read = |(&index, out): (&u32, &mut [u8])| {
            ensure!((index as usize) < self.len, Invalid, "there is no sample {index} among {}", self.len);
            (self.read)(index as usize, out)
        };
        if self.origin == Origin::Memory && count * size < WORTH_THREADS {
            indices.iter().zip(out.chunks_exact_mut(size)).try_for_each(read)
        } else {
            indices.par_iter().zip(out.par_chunks_exact_mut(size)).try_for_each(read)
        }
    }

    /// The largest label or token id in each sample; empty unless the type is `U32`.
    pub fn ids(&self) -> Result<Vec<u32>> {
        let mut sample = vec![0; self.sample_bytes()];
        let largest = |index| {
            (self.read)(index, &mut sample)?;
            Ok(sample.as_chunks().0.iter().map(|&id| u32::from_ne_bytes(id)).max().unwrap_or(0))
        };
        (0..if self.dtype == DType::U32 { self.len } else { 0 }).map(largest).collect()
    }

    /// The largest label or token id, and the first sample that holds it; `None` unless the type is `U32`.
    pub fn largest(&self) -> Result<Option<(u32, usize)>> {
        Ok(self.ids()?.into_iter().zip(0..self.len).rev().max_by_key(|&(id, _)| id))
    }
}

/// Refuses a sample shape that is empty or absurd, before anything is sized by it.
pub(super) fn check_shape(shape: &[usize]) -> Result<()> {
    const MAX_VALUES: usize = 1 << 28;
    let fits = product(shape).is_some_and(|values| (1..=MAX_VALUES).contains(&values));
    ensure!(fits, Shape, "a sample must hold from 1 to {MAX_VALUES} values, which the shape {shape:?} does not");
    Ok(())
}

/// Writes `from`, a row-major matrix of `rows` rows and of elements `size` bytes wide, column by column.
pub(super) fn transpose(from: &[u8], rows: usize, size: usize, out: &mut [u8]) {
    for (row, values) in from.chunks_exact(from.len() / rows).enumerate() {
        for (value, column) in values.chunks_exact(size).zip(out.chunks_exact_mut(rows * size)) {
            column[row * size..][..size].copy_from_slice(value);
        }
    }
}

/// Samples with their names, and their targets unless they are only to be predicted. Never empty; cheap to clone.
#[derive(Clone)]
pub struct Split {
    pub(super) inputs: Column,
    pub(super) targets: Option<Column>,
    pub(super) names: Arc<dyn Fn(usize) -> String + Send + Sync>,
}

#[expect(clippy::len_without_is_empty, reason = "a split is never empty")]
impl Split {
    pub(super) fn new(inputs: Column, names: impl Fn(usize) -> String + Send + Sync + 'static) -> Self {
        Self { inputs, targets: None, names: Arc::new(names) }
    }

    pub(super) fn with_targets(self, targets: Column) -> Result<Self> {
        ensure!(self.len() == targets.len, Data, "there are {} samples but {} labels", self.len(), targets.len);
        Ok(Self { targets: Some(targets), ..self })
    }

    pub(super) fn subset(&self, rows: Vec<u32>) -> Self {
        let (rows, names) = (Arc::<[u32]>::from(rows), self.names.clone());
        let pick = |all: &Column| all.subset(rows.clone());
        let (inputs, targets) = (pick(&self.inputs), self.targets.as_ref().map(pick));
        Self { inputs, targets, names: Arc::new(move |index| names(rows[index] as usize)) }
    }

    /// The inputs, then any targets.
    pub(crate) fn columns(&self) -> impl Iterator<Item = &Column> {
        std::iter::once(&self.inputs).chain(&self.targets)
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.inputs.len
    }

    /// What the model is given.
    pub fn inputs(&self) -> &Column {
        &self.inputs
    }

    /// What the loss compares with. Both splits of a [`Dataset`](super::Dataset) have them.
    pub fn targets(&self) -> Option<&Column> {
        self.targets.as_ref()
    }

    /// Where a user finds a sample: an image's path, `file.csv:LINE`, `file.npz:x_test[INDEX]` or the like.
    pub fn name(&self, index: usize) -> String {
        (self.names)(index)
    }
}
