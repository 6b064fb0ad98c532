//! The one place where running at once and tracing part ways: making an output, and issuing a kernel.

use std::sync::Arc;

use tare_kernels::{Kernel, Processor, Target};

use crate::context::Modes;
use crate::device::Call;
use crate::layout::Layout;
use crate::tensor::Storage;
use crate::trace::{self, Role};
use crate::{DType, Device, Precision, Result, Tensor, ensure};

/// What kernels on `device` run under just now.
pub(crate) fn target(device: Device) -> Target {
    trace::active(|tracer| tracer.graph.target).unwrap_or_else(|| {
        // The GPU's fast paths are compiled for each shape, which only a plan repays.
        target_for(device, Modes::current().precision, !device.is_cuda(), Target::TILE_BYTES)
    })
}

pub(crate) fn target_for(device: Device, precision: Precision, fast: bool, tile_bytes: usize) -> Target {
    let processor = device.processor();
    let precision = if processor == Processor::Cuda { precision } else { Precision::F32 };
    Target { processor, precision, fast, tile_bytes }
}

/// The type that convolutions and linear layers read and write.
pub(crate) fn activation_dtype(device: Device) -> DType {
    if target(device).precision == Precision::Bf16 { DType::Bf16 } else { DType::F32 }
}

impl Tensor {
    /// A tensor for a kernel to write, on this one's device.
    pub(crate) fn empty(&self, layout: Layout, dtype: DType) -> Result<Self> {
        Self::empty_on(layout, dtype, self.device, &self.layer)
    }

    /// A row-major `f32` tensor for a kernel to write.
    pub(crate) fn empty_f32(&self, shape: &[usize]) -> Result<Self> {
        self.empty(Layout::contiguous(shape)?, DType::F32)
    }

    pub(crate) fn empty_on(layout: Layout, dtype: DType, device: Device, outside_layers: &Arc<str>) -> Result<Self> {
        let layer = Modes::current().layer.unwrap_or_else(|| outside_layers.clone());
        let bytes = layout.len() * dtype.size();
        match trace::active(|tracer| tracer.graph.add_buffer(bytes, &layer, Role::Activation)) {
            Some(buffer) => trace::with(|tracer| Ok(tracer.tensor(buffer, layout, dtype))),
            None => {
                Ok(Self::over(Storage::Real(Arc::new(device.allocate(bytes, &layer)?)), layout, dtype, device, layer))
            }
        }
    }
}

/// Runs a kernel, or records it if a step is being traced.
pub(crate) fn emit(kernel: Kernel, inputs: &[Option<&Tensor>], outputs: &[Option<&Tensor>]) -> Result<()> {
    let Some(first) = outputs.iter().flatten().next() else { return Ok(()) };
    let arguments = inputs.iter().chain(outputs);
    if trace::is_active() {
        let slots = arguments.map(|tensor| tensor.map(trace::slot).transpose()).collect::<Result<_>>()?;
        return trace::with(|tracer| tracer.step(kernel, slots, inputs.len(), &first.layer));
    }
    let device = first.device;
    for other in inputs.iter().flatten().map(|tensor| tensor.device) {
        let together = device.same_memory(other);
        ensure!(together, Invalid, "one operand is on {device} and another on {other}; see `to_device`");
    }
    let arguments = arguments.map(|tensor| tensor.map_or(Ok(0), Tensor::address)).collect::<Result<_>>()?;
    let target = target(device);
    let scratch = match kernel.scratch_bytes(&target) {
        0 => None,
        bytes => Some(device.allocate(bytes, &trace::WORKSPACE.into())?),
    };
    let scratch_address = scratch.as_ref().map_or(0, |block| block.address());
    device.run(&Call { kernel, arguments, scratch: scratch_address, reads: Vec::new(), writes: Vec::new() }, &target)
}
