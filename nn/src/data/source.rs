//! A user's own data: arrays in memory, and sources that are read a sample at a time.

use std::sync::Arc;

use tare_core::{DType, Result, ensure};

use super::column::{Column, Origin, transpose, transpose_each};
use super::{Split, crc32, product};

/// Numbers on the host with their shape, in PyTorch's order: the last axis changes fastest.
///
/// They come from a `Vec` or a single number. The type says what they are: `u8` for pixels, which are divided by 255;
/// `f32` for anything that is taken as it is; `u32` for class labels and token ids.
///
/// ```
/// # use tare_nn::data as tare;
/// let two_images = tare::Values::from(vec![0u8; 2 * 3 * 8 * 8]).with_shape([2, 3, 8, 8]);
/// ```
#[derive(Clone)]
pub struct Values {
    pub(super) shape: Vec<usize>,
    pub(super) dtype: DType,
    pub(super) bytes: Vec<u8>,
}

macro_rules! values_from {
    ($($number:ty: $dtype:ident),*) => {$(
        impl From<Vec<$number>> for Values {
            fn from(numbers: Vec<$number>) -> Self {
                let shape = vec![numbers.len()];
                let bytes: Vec<_> = numbers.into_iter().map(<$number>::to_ne_bytes).collect();
                Self { shape, dtype: DType::$dtype, bytes: bytes.into_flattened() }
            }
        }

        impl From<$number> for Values {
            fn from(number: $number) -> Self {
                Self::from(vec![number]).with_shape([])
            }
        }
    )*};
}
values_from!(u8: U8, u32: U32, f32: F32);

impl std::fmt::Debug for Values {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} values of shape {:?}", self.dtype, self.shape)
    }
}

impl Values {
    /// The same numbers under another shape, which is checked against their count when they are used.
    #[must_use]
    pub fn with_shape(self, shape: impl AsRef<[usize]>) -> Self {
        Self { shape: shape.as_ref().to_vec(), ..self }
    }

    /// Takes the first axis to count samples.
    pub(super) fn into_column(self) -> Result<Column> {
        Column::held(self.channels_last()?)
    }

    /// A list of samples, each in the order of [`Column::fill`].
    pub(super) fn channels_last(mut self) -> Result<Self> {
        let count = self.bytes.len() / self.dtype.size();
        let shape = &self.shape;
        ensure!(product(shape) == Some(count), Shape, "{count} values do not make the shape {shape:?}");
        ensure!(!shape.is_empty(), Shape, "a single number is not a list of samples");
        if let [(1..), channels @ (2..), (1..), (1..)] = shape[..] {
            let sample = self.bytes.len() / shape[0];
            transpose_each(&mut self.bytes, sample, channels, self.dtype.size());
        }
        Ok(self)
    }
}

/// Data that is produced a sample at a time, from several threads at once. Every sample must have the shapes and
/// types of the first.
///
/// ```
/// # mod tare { pub use tare_core::Result; pub use tare_nn::data::*; }
/// use tare::{Dataset, Result, Source, Values};
///
/// struct Squares;
///
/// impl Source for Squares {
///     fn samples(&self) -> usize {
///         1000
///     }
///     fn input(&self, index: usize) -> Result<Values> {
///         Ok(vec![index as f32 / 1000.0].into())
///     }
///     fn target(&self, index: usize) -> Result<Values> {
///         Ok(vec![(index as f32 / 1000.0).powi(2)].into())
///     }
/// }
///
/// assert_eq!(Dataset::from_source(Squares)?.input_shape(), [1]);
/// # Ok::<(), tare_core::Error>(())
/// ```
pub trait Source: Send + Sync + 'static {
    /// The number of samples.
    fn samples(&self) -> usize;

    /// One sample, without a batch axis: an image is `[C, H, W]`.
    fn input(&self, index: usize) -> Result<Values>;

    /// Its class as a `u32`, or its `f32` target. Classes are all read once before training, to count them.
    fn target(&self, index: usize) -> Result<Values>;

    /// What messages and reports call it. [`Dataset::hold_out`](super::Dataset::hold_out) knows it by this too.
    fn name(&self, index: usize) -> String {
        format!("sample {index}")
    }
}

/// The inputs or the targets of a source, whichever `get` asks it for.
fn side<S: Source>(source: Arc<S>, get: fn(&S, usize) -> Result<Values>) -> Result<Column> {
    let Values { shape, dtype, .. } = get(&source, 0).map_err(|error| error.context(source.name(0)))?;
    let column = Column::computed(source.samples(), &shape.clone(), dtype, move |index, out| {
        let copy = |values: Values| {
            let alike = values.shape == shape && values.dtype == dtype;
            let count = values.bytes.len() / dtype.size();
            ensure!(alike, Shape, "it has {values:?}, but the first sample has {dtype:?} values of shape {shape:?}");
            ensure!(values.bytes.len() == out.len(), Shape, "{count} values do not make the shape {shape:?}");
            match shape[..] {
                [channels @ (2..), _, _] => transpose(&values.bytes, channels, dtype.size(), out),
                _ => out.copy_from_slice(&values.bytes),
            }
            Ok(())
        };
        get(&source, index).and_then(copy).map_err(|error| error.context(source.name(index)))
    })?;
    Ok(Column { origin: Origin::User, ..column })
}

pub(super) fn split<S: Source>(source: Arc<S>) -> Result<Split> {
    ensure!(source.samples() > 0, Data, "the source has no samples");
    let named = source.clone();
    let inputs = side(source.clone(), S::input)?.keyed(move |index| Ok(crc32(named.name(index).as_bytes())));
    let targets = side(source.clone(), S::target)?;
    Split::new(inputs, move |index| source.name(index)).with_targets(targets)
}
