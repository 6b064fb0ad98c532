//! Element-by-element kernels on any layouts, without gradients: what the other operations are built from.

use tare_kernels::{Function, Kernel, Operand, Real};

use crate::dispatch::emit;
use crate::layout::{Layout, coalesce, row_major};
use crate::{DType, Result, Tensor};

impl Tensor {
    /// Writes `function` of `inputs`, which broadcast to this tensor's shape, into its elements.
    pub(crate) fn write(&self, function: Function, inputs: &[&Self]) -> Result<()> {
        let broadcast: Vec<_> = inputs.iter().map(|input| input.layout.broadcast(self.shape())).collect();
        let strides: Vec<_> = broadcast.iter().chain([&self.layout]).map(|layout| &layout.strides[..]).collect();
        let (shape, strides) = coalesce(self.shape(), &strides, &self.layout.order());
        let dtypes = inputs.iter().map(|input| input.dtype).chain([self.dtype]);
        let operands = dtypes.zip(strides).map(|(dtype, strides)| Operand { dtype, strides }).collect();
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        emit(Kernel::Map { function, shape, operands }, &inputs, &[Some(self)])
    }

    pub(crate) fn fill(&self, value: f32) -> Result<()> {
        self.write(Function::Fill(Real(value)), &[])
    }

    /// `function` of `inputs`, broadcast to `shape`. It lies in memory as the first whole input does, so that
    /// channels-last images stay so.
    pub(crate) fn map(function: Function, inputs: &[&Self], shape: &[usize]) -> Result<Self> {
        let whole = inputs.iter().find(|input| input.shape() == shape && !input.layout.repeats());
        let order = whole.map_or_else(|| row_major(shape.len()), |input| input.layout.order());
        let dtype = if inputs.iter().all(|input| input.dtype == DType::Bf16) { DType::Bf16 } else { DType::F32 };
        let result = inputs[0].empty(Layout::dense(shape, &order)?, dtype)?;
        result.write(function, inputs).map(|()| result)
    }

    pub(crate) fn copy(&self, order: &[usize], dtype: DType) -> Result<Self> {
        let copy = self.empty(Layout::dense(self.shape(), order)?, dtype)?;
        copy.write(Function::Copy, &[self]).map(|()| copy)
    }

    /// The values as kernels take them: dense in `order`, of this type, and aligned. Copies only if it must.
    pub(crate) fn dense(&self, order: &[usize], dtype: DType) -> Result<Self> {
        let aligned = (self.layout.offset * dtype.size()).is_multiple_of(16);
        if self.dtype == dtype && aligned && self.layout.is_dense_in(order) {
            return Ok(self.view(Layout { offset: self.layout.offset, ..Layout::dense(self.shape(), order)? }));
        }
        self.copy(order, dtype)
    }

    pub(crate) fn dense_rows(&self, dtype: DType) -> Result<Self> {
        self.dense(&row_major(self.rank()), dtype)
    }
}
