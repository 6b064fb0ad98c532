//! The tensor itself: making one, and reading it back.

use std::fmt;
use std::sync::Arc;

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::autograd::Node;
use crate::device::Block;
use crate::layout::{Layout, checked_len};
use crate::trace::{self, Fusable, Samples};
use crate::{DType, Device, Init, Result, ensure, error};

/// An array of numbers on a device, with a shape that is known at run time.
///
/// Tensors never change, so cloning one is cheap and views share memory. Operations follow PyTorch's names and rules,
/// and an axis may be counted from the end with a negative number. They run at once, with memory from the device's
/// pool, except while a step is being planned: then they are only recorded, and values cannot be read.
///
/// ```
/// # use tare_core::{Device, Tensor};
/// let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0], &[2, 2], Device::cpu())?.requires_grad()?;
/// let y = (x.matmul(&x)? + 1.0)?.sum_all()?;
/// y.backward()?;
/// assert_eq!(y.item()?, 58.0);
/// assert_eq!(x.grad().unwrap().to_vec()?, [7.0, 11.0, 9.0, 13.0]);
/// # Ok::<(), tare_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) storage: Storage,
    /// The layer that made it, which also pays for what is made from it outside any layer.
    pub(crate) layer: Arc<str>,
    pub(crate) node: Option<Arc<Node>>,
    pub(crate) samples: Samples,
    pub(crate) fusable: Option<Fusable>,
}

#[derive(Clone)]
pub(crate) enum Storage {
    Real(Arc<Block>),
    Traced { trace: u64, buffer: usize },
}

impl Tensor {
    /// A tensor of `values`, in row-major order.
    pub fn new(values: &[f32], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), shape, DType::F32, device)
    }

    /// A tensor of labels or indices, in row-major order.
    pub fn from_indices(values: &[u32], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), shape, DType::U32, device)
    }

    /// A copy of an array or view of ndarray 0.17.
    pub fn from_ndarray<S: Data<Elem = f32>, D: Dimension>(array: &ArrayBase<S, D>, device: Device) -> Result<Self> {
        Self::new(&array.iter().copied().collect::<Vec<_>>(), array.shape(), device)
    }

    /// A tensor whose elements are all `value`.
    pub fn full(value: f32, shape: &[usize], device: Device) -> Result<Self> {
        let full = Self::empty_on(Layout::contiguous(shape)?, DType::F32, device, &UNOWNED.into())?;
        full.fill(value).map(|()| full)
    }

    /// A tensor of zeros.
    pub fn zeros(shape: &[usize], device: Device) -> Result<Self> {
        Self::full(0.0, shape, device)
    }

    /// A tensor of ones.
    pub fn ones(shape: &[usize], device: Device) -> Result<Self> {
        Self::full(1.0, shape, device)
    }

    /// A tensor drawn from a distribution. One seed gives the same values every time, on every device.
    pub fn random(init: Init, seed: u64, shape: &[usize], device: Device) -> Result<Self> {
        Self::new(&init.draw(checked_len(shape)?, seed)?, shape, device)
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The same values on another device. Gradients flow back across the copy.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if self.device.same_memory(device) || trace::is_active() {
            return Ok(Self { device, ..self.clone() });
        }
        let home = self.device;
        let words = if self.dtype == DType::U32 { DType::U32 } else { DType::F32 };
        let copy = Self::from_bytes(bytemuck::cast_slice(&self.read::<u32>(words)?), self.shape(), words, device)?;
        Ok(copy.track_one(self, move |gradient| gradient.to_device(home)))
    }

    /// The values, in row-major order.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.read(DType::F32)
    }

    /// The values of a tensor of labels or indices, in row-major order.
    pub fn to_indices(&self) -> Result<Vec<u32>> {
        self.expect_indices("to_indices")?;
        self.read(DType::U32)
    }

    /// The values as an array of ndarray 0.17.
    pub fn to_ndarray(&self) -> Result<ArrayD<f32>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?).map_err(|cause| error!(Shape, "{cause}"))
    }

    /// The value of a tensor that has just one.
    pub fn item(&self) -> Result<f32> {
        ensure!(self.layout.len() == 1, Shape, "item needs a single element, but the shape is {:?}", self.shape());
        Ok(self.to_vec()?[0])
    }

    pub(crate) fn from_bytes(bytes: &[u8], shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let (layout, given) = (Layout::contiguous(shape)?, bytes.len() / dtype.size());
        ensure!(given == layout.len(), Shape, "the shape {shape:?} holds {} values, not {given}", layout.len());
        if let Some(buffer) = trace::active(|tracer| tracer.constant(bytes)) {
            return trace::with(|tracer| Ok(Self { layer: UNOWNED.into(), ..tracer.tensor(buffer, layout, dtype) }));
        }
        let tensor = Self::empty_on(layout, dtype, device, &UNOWNED.into())?;
        device.upload(tensor.address()?, bytes).map(|()| tensor)
    }

    pub(crate) fn over(storage: Storage, layout: Layout, dtype: DType, device: Device, layer: Arc<str>) -> Self {
        Self { layout, dtype, device, storage, layer, node: None, samples: Samples::None, fusable: None }
    }

    /// The same storage under another layout, with no history.
    pub(crate) fn view(&self, layout: Layout) -> Self {
        Self::over(self.storage.clone(), layout, self.dtype, self.device, self.layer.clone())
    }

    /// The values alone: what gradient rules keep, and what the insides of operations work on.
    pub(crate) fn plain(&self) -> Self {
        self.view(self.layout.clone())
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape().len()
    }

    pub(crate) fn axis(&self, operation: &str, axis: isize) -> Result<usize> {
        let index = if axis < 0 { self.rank().checked_add_signed(axis) } else { Some(axis as usize) };
        let index = index.filter(|&index| index < self.rank());
        index.ok_or_else(|| error!(Shape, "{operation}: the shape {:?} has no axis {axis}", self.shape()))
    }

    pub(crate) fn expect_float(&self, operation: &str) -> Result<()> {
        let float = matches!(self.dtype, DType::F32 | DType::Bf16);
        ensure!(float, Shape, "{operation} needs floating-point values, not {:?}; see `to_f32`", self.dtype);
        Ok(())
    }

    pub(crate) fn expect_indices(&self, operation: &str) -> Result<()> {
        ensure!(self.dtype == DType::U32, Shape, "{operation} needs labels or indices (U32), not {:?}", self.dtype);
        Ok(())
    }

    fn read<T: bytemuck::Pod>(&self, dtype: DType) -> Result<Vec<T>> {
        ensure!(!trace::is_active(), Invalid, "{NO_VALUES}");
        let dense = self.dense_rows(dtype)?;
        let mut values = host_vec(self.layout.len(), T::zeroed())?;
        self.device.download(dense.address()?, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    pub(crate) fn address(&self) -> Result<u64> {
        match &self.storage {
            Storage::Real(block) => Ok(block.address() + (self.layout.offset * self.dtype.size()) as u64),
            Storage::Traced { .. } => Err(error!(Invalid, "{NO_VALUES}")),
        }
    }
}

/// The row that pays for tensors made outside any layer.
pub(crate) const UNOWNED: &str = "other tensors";

pub(crate) const NO_VALUES: &str = "a tensor has no values while a step is being traced into a plan, and a traced \
    tensor has none afterwards; keep reads such as `item` and `to_vec` out of `forward` and the loss";

/// `vec![value; len]`, but an error when the host has no room.
pub(crate) fn host_vec<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let refusal = |_| error!(OutOfMemory, "the host has no room for {}", crate::Bytes(len * size_of::<T>()));
    values.try_reserve_exact(len).map_err(refusal)?;
    values.resize(len, value);
    Ok(values)
}

/// The shape, type and device; and the values, when there are few.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {:?}, {}", self.shape(), self.dtype, self.device)?;
        if let Some(Ok(values)) = (self.layout.len() <= 32).then(|| self.to_vec()) {
            write!(f, ", {values:?}")?;
        }
        f.write_str(")")
    }
}
