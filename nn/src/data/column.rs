//! The trainer's view of data: equal-sized samples, fetched by index as bytes.

use std::sync::{Arc, LazyLock};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tare_core::{DType, Result, ensure};

use super::{Values, crc32, product, stable_hash};
use crate::limits::AXES;

/// Writes one sample as [`Column::fill`] describes. The index is in range and the buffer has the sample's size.
type Read = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

/// A number that follows from what a sample holds, whatever its place and however it is converted afterwards.
type Key = dyn Fn(usize) -> Result<u32> + Send + Sync;

/// Where a column's samples come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// A read is no more than a copy, which few threads do faster than one.
    Memory,
    Computed,
    /// A user's source, which may answer differently each time.
    User,
}

/// One input or one target of every sample in a [`Split`](super::Split). Cheap to clone.
#[derive(Clone)]
pub struct Column {
    pub(super) len: usize,
    pub(super) shape: Vec<usize>,
    pub(super) dtype: DType,
    pub(super) origin: Origin,
    pub(super) host_bytes: usize,
    /// Changes with the contents, where those are known beforehand.
    pub(super) checksum: u64,
    /// The least and the greatest of floats that are held in memory.
    pub(super) range: Option<[f32; 2]>,
    /// Absent where the contents are not known beforehand.
    pub(super) key: Option<Arc<Key>>,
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
        let shape = shape.to_vec();
        let read = Arc::new(read);
        let origin = Origin::Computed;
        Ok(Self { len, shape, dtype, origin, host_bytes: 0, checksum: 0, range: None, key: None, read })
    }

    /// Samples that lie back to back along the first axis of `values`, each as [`Column::fill`] gives it.
    pub(super) fn held(values: Values) -> Result<Self> {
        let checksum = crc32(&values.bytes).into();
        let widen = |[low, high]: [f32; 2], value: f32| [low.min(value), high.max(value)];
        let range = (values.dtype == DType::F32).then(|| floats(&values.bytes).fold([f32::MAX, f32::MIN], widen));
        Ok(Self { checksum, range, ..Self::unexamined(values)? })
    }

    /// The same with no checksum and no range, each of which takes a pass over the samples. Prediction needs neither.
    pub(super) fn unexamined(Values { shape, dtype, bytes }: Values) -> Result<Self> {
        let host_bytes = bytes.len();
        let bytes = Arc::new(bytes);
        let contents = bytes.clone();
        let column = Self::computed(shape[0], &shape[1..], dtype, move |index, out| {
            out.copy_from_slice(&bytes[index * out.len()..][..out.len()]);
            Ok(())
        })?;
        let size = column.sample_bytes();
        let column = column.keyed(move |index| Ok(crc32(&contents[index * size..][..size])));
        Ok(Self { origin: Origin::Memory, host_bytes, ..column })
    }

    pub(super) fn labels(labels: Vec<u32>) -> Result<Self> {
        Self::held(labels.into())
    }

    pub(super) fn keyed(self, key: impl Fn(usize) -> Result<u32> + Send + Sync + 'static) -> Self {
        Self { key: Some(Arc::new(key)), ..self }
    }

    /// Each sample's key, if they have any.
    pub(super) fn keys(&self) -> Result<Option<Vec<u32>>> {
        self.key.as_ref().map(|key| numbered(self.len, &**key)).transpose()
    }

    /// These samples, each passed through `f` as it is read.
    pub(super) fn map(&self, shape: &[usize], f: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static) -> Self {
        self.try_map(shape, move |sample, out| {
            f(sample, out);
            Ok(())
        })
    }

    /// [`map`](Self::map), where `f` may refuse a sample.
    pub(super) fn try_map(
        &self,
        shape: &[usize],
        f: impl Fn(&[u8], &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let source = self.read.clone();
        let size = self.sample_bytes();
        let read = Arc::new(move |index, out: &mut [u8]| {
            let mut sample = vec![0; size];
            source(index, &mut sample)?;
            f(&sample, out).map_err(|error| error.context(format!("sample {index}")))
        });
        let origin = if self.may_vary() { Origin::User } else { Origin::Computed };
        Self { shape: shape.to_vec(), origin, read, ..self.clone() }
    }

    /// Bytes or floats as floats, with each sample divided by what `divisor` says of its numbers.
    pub(super) fn divided(&self, divisor: impl Fn(&[f32]) -> f32 + Send + Sync + 'static) -> Self {
        let dtype = self.dtype;
        let column = self.map(&self.shape, move |sample, out| {
            let numbers = numbers(sample, dtype);
            let divisor = divisor(&numbers);
            for (out, number) in out.as_chunks_mut().0.iter_mut().zip(numbers) {
                *out = (number / divisor).to_ne_bytes();
            }
        });
        Self { dtype: DType::F32, range: None, ..column }
    }

    /// One sample of bytes or floats, undivided, in the order of [`fill`](Self::fill).
    pub(super) fn numbers(&self, index: usize) -> Result<Vec<f32>> {
        let mut sample = vec![0; self.sample_bytes()];
        (self.read)(index, &mut sample)?;
        Ok(numbers(&sample, self.dtype))
    }

    /// It counts its share of the memory, so that the two sides of a split do not count it twice.
    pub(super) fn subset(&self, rows: Arc<[u32]>) -> Self {
        let len = rows.len();
        let checksum = self.checksum ^ stable_hash(rows.iter().flat_map(|row| row.to_le_bytes()));
        let mut column = Self { len, host_bytes: self.host_bytes / self.len * len, checksum, ..self.clone() };
        if let Some(key) = self.key.clone() {
            let rows = rows.clone();
            column = column.keyed(move |index| key(rows[index] as usize));
        }
        let source = self.read.clone();
        Self { read: Arc::new(move |index, out| source(rows[index] as usize, out)), ..column }
    }

    /// These samples and then those of `other`, which has the same shape and type.
    pub(super) fn joined(&self, other: &Self) -> Self {
        let boundary = self.len;
        let locate = move |index: usize| if index < boundary { (0, index) } else { (1, index - boundary) };
        let sources = [self.read.clone(), other.read.clone()];
        let read = Arc::new(move |index, out: &mut [u8]| {
            let (part, index) = locate(index);
            sources[part](index, out)
        });
        let mut column = Self { len: self.len + other.len, key: None, read, ..self.clone() };
        column.host_bytes += other.host_bytes;
        column.checksum = stable_hash([self.checksum, other.checksum].into_iter().flat_map(u64::to_le_bytes));
        let Some(keys) = self.key.clone().zip(other.key.clone()).map(<[_; 2]>::from) else { return column };
        column.keyed(move |index| {
            let (part, index) = locate(index);
            keys[part](index)
        })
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
    /// axes is written channels-last, any other row-major. Long work is spread over threads.
    pub fn fill(&self, indices: &[u32], out: &mut [u8]) -> Result<()> {
        const WORTH_THREADS: usize = 1 << 20;
        let size = self.sample_bytes();
        let count = indices.len();
        ensure!(out.len() / size >= count, Invalid, "{} bytes cannot hold {count} samples", out.len());
        let read = |(&index, out): (&u32, &mut [u8])| {
            ensure!((index as usize) < self.len, Invalid, "there is no sample {index} among {}", self.len);
            (self.read)(index as usize, out)
        };
        let is_long = self.origin != Origin::Memory || count * size >= WORTH_THREADS;
        match is_long.then(readers).flatten() {
            Some(pool) => pool.install(|| indices.par_iter().zip(out.par_chunks_exact_mut(size)).try_for_each(read)),
            None => indices.iter().zip(out.chunks_exact_mut(size)).try_for_each(read),
        }
    }

    /// The largest label or token id in each sample; empty unless the type is `U32`.
    pub fn ids(&self) -> Result<Vec<u32>> {
        let mut sample = vec![0; self.sample_bytes()];
        let largest = |index| {
            (self.read)(index, &mut sample)?;
            Ok(sample.as_chunks().0.iter().map(|&id| u32::from_ne_bytes(id)).max().unwrap_or(0))
        };
        numbered(if self.dtype == DType::U32 { self.len } else { 0 }, largest)
    }

    /// The largest label or token id, and the first sample that holds it; `None` unless the type is `U32`.
    pub fn largest(&self) -> Result<Option<(u32, usize)>> {
        Ok(self.ids()?.into_iter().zip(0..self.len).rev().max_by_key(|&(id, _)| id))
    }
}

/// A number for each sample. Collecting results would grow the list by doubling, and leave as much again in the heap.
fn numbered(len: usize, mut number: impl FnMut(usize) -> Result<u32>) -> Result<Vec<u32>> {
    let mut numbers = Vec::with_capacity(len);
    (0..len).try_for_each(|index| number(index).map(|number| numbers.push(number)))?;
    Ok(numbers)
}

pub(super) fn floats(bytes: &[u8]) -> impl ExactSizeIterator<Item = f32> + Clone {
    bytes.as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value))
}

/// Bytes or floats as floats, undivided.
pub(super) fn numbers(bytes: &[u8], dtype: DType) -> Vec<f32> {
    if dtype == DType::U8 { bytes.iter().map(|&level| level.into()).collect() } else { floats(bytes).collect() }
}

/// Refuses a sample shape that is empty or absurd, before anything is sized by it.
pub(crate) fn check_shape(shape: &[usize]) -> Result<()> {
    const MAX_VALUES: usize = 1 << 28;
    ensure!(shape.len() < AXES, Shape, "a sample may have {} axes, not {}", AXES - 1, shape.len());
    let fits = product(shape).is_some_and(|values| (1..=MAX_VALUES).contains(&values));
    ensure!(fits, Shape, "a sample must hold from 1 to {MAX_VALUES} values, which the shape {shape:?} does not");
    Ok(())
}

/// Writes `from`, a row-major matrix of `rows` rows and of elements `size` bytes wide, column by column.
pub(super) fn transpose(from: &[u8], rows: usize, size: usize, out: &mut [u8]) {
    #[inline(always)]
    fn of_size(from: &[u8], rows: usize, size: usize, out: &mut [u8]) {
        for (row, values) in from.chunks_exact(from.len() / rows).enumerate() {
            for (value, column) in values.chunks_exact(size).zip(out.chunks_exact_mut(rows * size)) {
                column[row * size..][..size].copy_from_slice(value);
            }
        }
    }
    // With a constant size, an element's copy is a move rather than a call.
    match size {
        1 => of_size(from, rows, 1, out),
        4 => of_size(from, rows, 4, out),
        _ => of_size(from, rows, size, out),
    }
}

/// [`transpose`]s in place each of the matrices of `len` bytes that `bytes` holds.
pub(super) fn transpose_each(bytes: &mut [u8], len: usize, rows: usize, size: usize) {
    bytes.par_chunks_exact_mut(len).for_each_init(Vec::new, |copy, matrix| {
        matrix.clone_into(copy);
        transpose(copy, rows, size, matrix);
    });
}

/// The threads that read samples, if the caller can wait for them. The caller may hold a lock that the jobs of a user's
/// pool want: that pool may have no thread free, and one of its threads would take up such a job as it waits.
fn readers() -> Option<&'static ThreadPool> {
    static POOL: LazyLock<Option<ThreadPool>> =
        LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|index| format!("tare-reader-{index}")).build().ok());
    if rayon::current_thread_index().is_some() { None } else { POOL.as_ref() }
}
