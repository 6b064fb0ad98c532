//! From operations to kernels. This is where layouts and storage types are chosen.
//!
//! Each operation is lowered once, over a [`Machine`]: a plan's machine notes buffers and tasks, and the one for
//! operations that run at once allocates and launches.

mod attention;
mod copies;
mod elements;
mod indices;
mod joins;
mod layers;
mod program;
mod recurrence;
mod sums;
mod sweeps;
mod tasks;
mod writes;

use tare_kernels::{Kernel, Precision, Target};

pub(crate) use elements::{copy_into, dense_rows};
pub use indices::IndexLimits;
pub(crate) use program::lower;
pub(crate) use tasks::{Buffer, Lowered, QUEUE, Slot, Task, Uses, WORKSPACE};

use crate::array::Array;
use crate::graph::{Chain, Form, Op, Pass};
use crate::layout::Layout;
use crate::{DType, Result, error};

/// An array in a machine's memory.
pub(crate) type Held<M> = Array<<M as Machine>::Memory>;

/// What lowering asks of whoever is to run the kernels.
pub(crate) trait Machine: Sized {
    type Memory: Clone;

    fn target(&self) -> Target;

    /// `is_scratch` sets a layer's own scratch apart from its activations in the report.
    fn allocate(&mut self, bytes: usize, is_scratch: bool) -> Result<Self::Memory>;

    fn launch(&mut self, kernel: Kernel, inputs: &[Option<&Held<Self>>], outputs: &[Option<&Held<Self>>])
    -> Result<()>;

    /// A copy of `x` whose axes lie in `order`, or the same copy from earlier.
    fn copy_once(&mut self, x: &Held<Self>, order: &[usize], dtype: DType) -> Result<Held<Self>> {
        elements::copy(self, x, order, dtype)
    }

    /// An array for a kernel to write, whose axes lie in `order`.
    fn empty(&mut self, shape: &[usize], order: &[usize], dtype: DType) -> Result<Held<Self>> {
        let layout = Layout::dense(shape, order)?;
        Ok(Array { memory: self.allocate(layout.len() * dtype.size(), false)?, layout, dtype })
    }

    fn empty_rows(&mut self, shape: &[usize], dtype: DType) -> Result<Held<Self>> {
        self.empty(shape, &crate::layout::row_major(shape.len()), dtype)
    }

    /// The type that convolutions and linear layers read and write.
    fn activation_dtype(&self) -> DType {
        if self.target().precision == Precision::Bf16 { DType::Bf16 } else { DType::F32 }
    }
}

/// The outputs of an operation that needs no cell and no queue. Their types are as `forms` says, or `Bf16` for `F32`.
pub(crate) fn operation<M: Machine>(m: &mut M, op: &Op, inputs: &[&Held<M>], forms: &[Form]) -> Result<Vec<Held<M>>> {
    let shape = &forms[0].shape;
    let one = match *op {
        Op::Watch | Op::Detach => inputs[0].clone(),
        Op::Reshape => elements::reshape(m, inputs[0], shape)?,
        Op::Permute(ref order) => inputs[0].view(inputs[0].layout.select(order)),
        Op::Narrow { axis, start } => inputs[0].view(inputs[0].layout.narrow(axis, start, shape[axis])),
        Op::Expand => inputs[0].view(inputs[0].layout.broadcast(shape)),
        Op::Counter(ref order) => inputs[0].view(Layout::dense(shape, order)?),
        Op::Cat(axis) => elements::cat(m, axis, inputs, &forms[0])?,
        Op::Bundle => elements::bundle(m, inputs)?,
        Op::Chain(ref chain) => return elements::chain(m, chain, inputs, forms),
        Op::Map(_) | Op::Draw(_) | Op::Dropout(..) | Op::Standardize(_) | Op::Fold(..) | Op::Softmax { .. } => {
            let span = if op.folded_axes().is_some() { inputs[0].shape() } else { shape };
            return elements::chain(m, &Chain::of(op, inputs.len(), span), inputs, forms);
        }
        Op::Matmul => layers::matmul(m, inputs[0], inputs[1], shape)?,
        Op::Linear(dense, pass) => return layers::linear(m, dense, pass, inputs, forms),
        Op::Conv(conv, pass) => return layers::conv(m, conv, pass, inputs, forms),
        Op::ConvTranspose(conv) => return layers::conv(m, conv, Pass::InputGradient, inputs, forms),
        Op::Attention(scoring) => return attention::forward(m, scoring, inputs),
        Op::AttentionGradient(scoring) => return attention::gradient(m, scoring, inputs),
        Op::Recurrence(scan) => return recurrence::forward(m, scan, inputs, forms),
        Op::RecurrenceGradient(scan) => return recurrence::gradient(m, scan, inputs, forms),
        Op::MaxPool(_) | Op::MaxPoolGradient(_) | Op::AvgPool(_) | Op::AvgPoolGradient(_) => {
            return layers::pool(m, op, inputs, shape);
        }
        Op::Moments => return layers::moments(m, inputs[0]),
        Op::Normalize(norm, pass) => return layers::normalize(m, norm, pass, inputs),
        Op::CrossEntropy(smoothing) => return layers::cross_entropy(m, smoothing, inputs[0], inputs[1]),
        Op::Lookup => layers::lookup(m, inputs[0], inputs[1], shape)?,
        Op::LookupGradient => layers::lookup_gradient(m, inputs[0], inputs[1], shape)?,
        Op::Take(axis) => layers::take(m, axis, false, inputs, &forms[0])?,
        Op::TakeGradient(axis) => layers::take(m, axis, true, inputs, &forms[0])?,
        _ => return Err(error!(Invalid, "{} belongs in a planned step", op.name())),
    };
    Ok(vec![one])
}
