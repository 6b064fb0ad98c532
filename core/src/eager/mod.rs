//! Operations that run at once: the same lowering as a plan's, with memory from the device's pool.

mod tape;

use std::sync::Arc;

use tare_kernels::{Kernel, Target};

pub(crate) use tape::{Origin, Tape};

use crate::array::Stored;
use crate::device::{Block, Call};
use crate::differentiate::Builder;
use crate::graph::{Form, Graph, Op};
use crate::lower::{self, Machine, WORKSPACE};
use crate::modes::{Modes, UNOWNED};
use crate::{DType, Device, Precision, Result, ensure};

/// A device, and the layer that pays for what is allocated on it.
#[derive(Clone)]
pub(crate) struct Eager {
    pub device: Device,
    pub precision: Precision,
    pub layer: Arc<str>,
}

impl Machine for Eager {
    type Memory = Arc<Block>;

    fn target(&self) -> Target {
        // The GPU's fast paths are compiled for each shape, which only a plan repays.
        let target = self.device.target(self.precision, !self.device.is_cuda(), Target::TILE_BYTES);
        Target { spare_bytes: Target::TILE_BYTES, ..target }
    }

    fn allocate(&mut self, bytes: usize, _: bool) -> Result<Arc<Block>> {
        self.device.allocate(bytes, &self.layer).map(Arc::new)
    }

    fn launch(&mut self, kernel: Kernel, inputs: &[Option<&Stored>], outputs: &[Option<&Stored>]) -> Result<()> {
        let target = self.target();
        let bytes = kernel.scratch_bytes(&target);
        let scratch = (bytes > 0).then(|| self.device.allocate(bytes, &WORKSPACE.into())).transpose()?;
        let arguments = inputs.iter().chain(outputs).map(|array| array.map_or(0, Stored::address)).collect();
        let address = scratch.as_ref().map_or(0, Block::address);
        let call = Call { kernel, arguments, scratch: address, reads: Vec::new(), writes: Vec::new() };
        self.device.run(&call, &target)
    }
}

impl Builder<Stored> for Eager {
    fn shape(&self, value: &Stored) -> Vec<usize> {
        value.shape().to_vec()
    }

    fn apply(&mut self, op: Op, inputs: &[&Stored], forms: Vec<Form>) -> Result<Vec<Stored>> {
        let device = self.device;
        for other in inputs.iter().map(|input| input.device()) {
            let is_here = device.same_memory(other);
            ensure!(is_here, Invalid, "one operand is on {device} and another on {other}; see `to_device`");
        }
        lower::operation(self, &op, inputs, &forms)
    }
}

impl Eager {
    /// Under this thread's modes. Outside any layer, `outside_layers` pays.
    pub fn new(device: Device, outside_layers: &Arc<str>) -> Self {
        let Modes { layer, precision, .. } = Modes::current();
        Self { device, precision, layer: layer.unwrap_or_else(|| outside_layers.clone()) }
    }

    /// For a tensor that is made from no other.
    pub fn unowned(device: Device) -> Self {
        Self::new(device, &UNOWNED.into())
    }

    /// The values in row-major order with no gaps, as `F32` or `U32`.
    pub fn plain(&mut self, x: &Stored) -> Result<Stored> {
        lower::dense_rows(self, x, if x.dtype == DType::U32 { DType::U32 } else { DType::F32 })
    }

    /// A copy on this device of an array from another.
    pub fn fetch(&self, x: &Stored) -> Result<Stored> {
        let plain = Self { device: x.device(), ..self.clone() }.plain(x)?;
        let words = plain.download::<u32>()?;
        Stored::upload(bytemuck::cast_slice(&words), &plain.form(), self.device, &self.layer)
    }

    /// The values that a graph writes. Its [`Op::Input`]s number the arrays in `held`.
    pub fn run(&mut self, graph: &Graph, held: &[Stored]) -> Result<Vec<Stored>> {
        let mut arrays: Vec<Option<Stored>> = vec![None; graph.values.len()];
        for node in &graph.nodes {
            let inputs: Vec<_> = node.inputs.iter().filter_map(|&input| arrays[input].as_ref()).collect();
            let forms = node.outputs.iter().map(|&output| graph.form(output).clone()).collect();
            let outputs = match node.op {
                Op::Input(place) => vec![held[place].clone()],
                ref op => self.apply(op.clone(), &inputs, forms)?,
            };
            node.outputs.iter().zip(outputs).for_each(|(&output, array)| arrays[output] = Some(array));
        }
        Ok(graph.writes.iter().filter_map(|&(_, value)| arrays[value].clone()).collect())
    }
}
