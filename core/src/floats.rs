//! Numbers that are read a piece at a time from wherever they lie, so that saving or loading them needs no copy.

use std::fmt;
use std::sync::Arc;

use crate::Result;
use crate::array::{Stored, host_vec};

/// The values that are on their way at once: 1 MiB.
const PIECE: usize = 1 << 18;

/// Fills a buffer with the values from a place on.
type Read = dyn Fn(usize, &mut [f32]) -> Result<()> + Send + Sync;

/// A list of floats on the host, in a file or in a plan's memory.
pub struct Floats(Place);

#[derive(Clone)]
enum Place {
    Host(Arc<Vec<f32>>),
    Elsewhere(usize, Arc<Read>),
    /// In a plan's memory, where they stay as they are only until it runs again.
    Lent(usize, Arc<Read>),
}

impl Floats {
    /// `len` values that `read` fetches: it fills its buffer with those from a place on.
    pub fn fetched(len: usize, read: impl Fn(usize, &mut [f32]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self(Place::Elsewhere(len, Arc::new(read)))
    }

    pub(crate) fn lent(array: Stored) -> Self {
        let len = array.layout.len();
        let read = move |start: usize, piece: &mut [f32]| {
            let address = array.address() + (start * size_of::<f32>()) as u64;
            array.device().download(address, bytemuck::cast_slice_mut(piece))
        };
        Self(Place::Lent(len, Arc::new(read)))
    }

    /// Their number.
    pub fn count(&self) -> usize {
        match &self.0 {
            Place::Host(values) => values.len(),
            Place::Elsewhere(len, _) | Place::Lent(len, _) => *len,
        }
    }

    /// The memory that they hold on the host.
    pub fn host_bytes(&self) -> usize {
        if let Place::Host(values) = &self.0 { size_of_val(&values[..]) } else { 0 }
    }

    /// The same values in the same place. Unlike a clone, it must not outlive a plan's next run.
    pub fn alias(&self) -> Self {
        Self(self.0.clone())
    }

    /// Hands them to `take` in order, in pieces whose size does not depend on where they lie.
    pub fn each_piece(&self, mut take: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let (len, read) = match &self.0 {
            Place::Host(values) => return values.chunks(PIECE).try_for_each(take),
            Place::Elsewhere(len, read) | Place::Lent(len, read) => (*len, read),
        };
        let mut buffer = vec![0.0; len.min(PIECE)];
        (0..len).step_by(PIECE).try_for_each(|start| {
            let piece = &mut buffer[..PIECE.min(len - start)];
            read(start, piece).and_then(|()| take(piece))
        })
    }

    /// All of them on the host, with no copy if they are there already.
    pub fn held(&self) -> Result<Arc<Vec<f32>>> {
        let read = match &self.0 {
            Place::Host(values) => return Ok(values.clone()),
            Place::Elsewhere(_, read) | Place::Lent(_, read) => read,
        };
        let mut values = host_vec(self.count(), 0.0)?;
        (0..).step_by(PIECE).zip(values.chunks_mut(PIECE)).try_for_each(|(start, piece)| read(start, piece))?;
        Ok(Arc::new(values))
    }

    /// Brings them to the host to stay.
    pub fn hold(&mut self) -> Result<()> {
        self.held().map(|values| self.0 = Place::Host(values))
    }
}

/// What is lent is copied, so that a clone never changes. If that fails, the clone gives the error when it is read.
impl Clone for Floats {
    fn clone(&self) -> Self {
        let Place::Lent(..) = self.0 else { return self.alias() };
        self.held().map_or_else(|error| Self::fetched(self.count(), move |_, _| Err(error.clone())), Self::from)
    }
}

/// Values that cannot be read equal no others.
impl PartialEq for Floats {
    fn eq(&self, other: &Self) -> bool {
        matches!((self.held(), other.held()), (Ok(ours), Ok(theirs)) if ours == theirs)
    }
}

impl fmt::Debug for Floats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Floats({})", self.count())
    }
}

impl From<Arc<Vec<f32>>> for Floats {
    fn from(values: Arc<Vec<f32>>) -> Self {
        Self(Place::Host(values))
    }
}

impl From<Vec<f32>> for Floats {
    fn from(values: Vec<f32>) -> Self {
        Arc::new(values).into()
    }
}
