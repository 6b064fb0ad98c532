//! Elements in some memory: a device's, or a plan's.

use std::sync::Arc;

use crate::device::Block;
use crate::graph::Form;
use crate::layout::Layout;
use crate::{Bytes, DType, Device, Result, error};

#[derive(Clone, Debug)]
pub(crate) struct Array<Memory> {
    pub memory: Memory,
    pub layout: Layout,
    pub dtype: DType,
}

impl<Memory: Clone> Array<Memory> {
    /// The start of `memory`, in row-major order.
    pub fn rows(memory: Memory, shape: &[usize], dtype: DType) -> Result<Self> {
        Ok(Self { memory, layout: Layout::contiguous(shape)?, dtype })
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn form(&self) -> Form {
        Form { shape: self.layout.shape.clone(), dtype: self.dtype }
    }

    /// The same memory under another layout.
    pub fn view(&self, layout: Layout) -> Self {
        Self { memory: self.memory.clone(), layout, dtype: self.dtype }
    }

    /// Where the first element is.
    pub fn start_bytes(&self) -> usize {
        self.layout.offset * self.dtype.size()
    }
}

/// Elements on a device. Once written, they never change.
pub(crate) type Stored = Array<Arc<Block>>;

impl Stored {
    /// A row-major array of `bytes`, charged to `owner`.
    pub fn upload(bytes: &[u8], form: &Form, device: Device, owner: &Arc<str>) -> Result<Self> {
        let block = device.allocate(bytes.len(), owner)?;
        device.upload(block.address(), bytes)?;
        Self::rows(Arc::new(block), &form.shape, form.dtype)
    }

    /// The elements of an array that has no gaps, as they lie.
    pub fn download<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        let mut values = host_vec(self.layout.len() * self.dtype.size() / size_of::<T>(), T::zeroed())?;
        self.device().download(self.address(), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn device(&self) -> Device {
        self.memory.device
    }

    pub fn address(&self) -> u64 {
        self.memory.address() + self.start_bytes() as u64
    }
}

/// `vec![value; len]`, but an error when the host has no room.
pub(crate) fn host_vec<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let refusal = |_| error!(OutOfMemory, "the host has no room for {}", Bytes(len * size_of::<T>()));
    values.try_reserve_exact(len).map_err(refusal)?;
    values.resize(len, value);
    Ok(values)
}
