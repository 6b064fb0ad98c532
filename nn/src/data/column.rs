//! The trainer's view of data: equal-sized samples, fetched by index as bytes.

use std::sync::Arc;

use rayon::prelude::*;
use tare_core::{DType, Result, ensure};

use super::{crc32, product, stable_hash};

/// Where a column's samples come from.
pub(super) trait Store: Send + Sync {
    /// Writes one sample as [`Column::fill`] describes. The index is in range and `out` has the sample's size.
    fn read(&self, index: usize, out: &mut [u8]) -> Result<()>;
    fn host_bytes(&self) -> usize;
    /// Changes with the contents, as far as that can be told without reading from a disk.
    fn checksum(&self) -> u64;
    /// Whether a read is no more than a copy, which few threads do faster than one.
    fn is_memory(&self) -> bool {
        false
    }
    fn may_vary(&self) -> bool {
        false
    }
}

impl Store for Vec<u8> {
    fn read(&self, index: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self[index * out.len()..][..out.len()]);
        Ok(())
    }

    fn host_bytes(&self) -> usize {
        self.len()
    }

    fn checksum(&self) -> u64 {
        crc32(self).into()
    }

    fn is_memory(&self) -> bool {
        true
    }
}

/// Some of another column's samples.
struct Subset(Column, Arc<[u32]>);

impl Store for Subset {
    fn read(&self, index: usize, out: &mut [u8]) -> Result<()> {
        self.0.store.read(self.1[index] as usize, out)
    }

    /// Its share of the whole, so that the two sides of a split do not count it twice.
    fn host_bytes(&self) -> usize {
        self.0.store.host_bytes() / self.0.len * self.1.len()
    }

    fn checksum(&self) -> u64 {
        self.0.store.checksum() ^ stable_hash(self.1.iter().flat_map(|row| row.to_le_bytes()))
    }

    fn is_memory(&self) -> bool {
        self.0.store.is_memory()
    }

    fn may_vary(&self) -> bool {
        self.0.may_vary()
    }
}

/// Another column's samples, each passed through a function as it is read.
struct Mapped<F>(Column, F);

impl<F: Fn(&[u8], &mut [u8]) + Send + Sync> Store for Mapped<F> {
    fn read(&self, index: usize, out: &mut [u8]) -> Result<()> {
        let mut sample = vec![0; self.0.sample_bytes()];
        self.0.store.read(index, &mut sample)?;
        self.1(&sample, out);
        Ok(())
    }

    fn host_bytes(&self) -> usize {
        self.0.store.host_bytes()
    }

    fn checksum(&self) -> u64 {
        self.0.store.checksum()
    }

    fn may_vary(&self) -> bool {
        self.0.may_vary()
    }
}

/// The inputs or the targets of a [`Split`]. Cheap to clone.
#[derive(Clone)]
pub struct Column {
    pub(super) len: usize,
    pub(super) shape: Vec<usize>,
    pub(super) dtype: DType,
    pub(super) store: Arc<dyn Store>,
}

impl Column {
    pub(super) fn new(len: usize, shape: &[usize], dtype: DType, store: impl Store + 'static) -> Result<Self> {
        ensure!(len > 0, Data, "there are no samples");
        ensure!(u32::try_from(len).is_ok(), Data, "{len} samples are more than the limit of {}", u32::MAX);
        check_shape(shape)?;
        Ok(Self { len, shape: shape.to_vec(), dtype, store: Arc::new(store) })
    }

    pub(super) fn labels(labels: &[u32]) -> Result<Self> {
        Self::new(labels.len(), &[], DType::U32, labels.iter().flat_map(|n| n.to_ne_bytes()).collect::<Vec<u8>>())
    }

    pub(super) fn map(&self, shape: &[usize], f: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static) -> Result<Self> {
        Self::new(self.len, shape, self.dtype, Mapped(self.clone(), f))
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
        self.store.may_vary()
    }

    /// The size of one sample. Never zero.
    pub fn sample_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// Writes the samples at `indices` back to back, in native byte order, to the start of `out`. A sample of three
    /// axes is written channels-last, any other row-major. Long work is spread over the current rayon pool.
    pub fn fill(&self, indices: &[u32], out: &mut [u8]) -> Result<()> {
        const WORTH_THREADS: usize = 1 << 20;
        let size = self.sample_bytes();
        ensure!(
            out.len() / size >= indices.len(),
            Invalid,
            "{} bytes cannot hold {} samples",
            out.len(),
            indices.len()
        );
        let read = |(&index, out): (&u32, &mut [u8])| {
            ensure!((index as usize) < self.len, Invalid, "there is no sample {index} among {}", self.len);
            self.store.read(index as usize, out)
        };
        if self.store.is_memory() && indices.len() * size < WORTH_THREADS {
            indices.iter().zip(out.chunks_exact_mut(size)).try_for_each(read)
        } else {
            indices.par_iter().zip(out.par_chunks_exact_mut(size)).try_for_each(read)
        }
    }

    /// The largest label or token id in each sample; empty unless the type is `U32`.
    pub fn ids(&self) -> Result<Vec<u32>> {
        let mut sample = vec![0; self.sample_bytes()];
        let largest = |index| {
            self.store.read(index, &mut sample)?;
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
    names: Arc<dyn Fn(usize) -> String + Send + Sync>,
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
        let pick = |all: &Column| {
            let store = Arc::new(Subset(all.clone(), rows.clone()));
            Column { len: rows.len(), store, ..all.clone() }
        };
        let (inputs, targets) = (pick(&self.inputs), self.targets.as_ref().map(pick));
        Self { inputs, targets, names: Arc::new(move |index| names(rows[index] as usize)) }
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &Column> {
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
