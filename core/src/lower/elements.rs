//! Work on elements, on any layouts: chains, and the copies that give other kernels their operands.

use std::sync::Arc;

use tare_kernels::{Control, Expression, Formula, Function, Instruction, Kernel, Operand};

use super::{Held, Machine};
use crate::graph::{Chain, Form};
use crate::layout::{Layout, coalesce, folded_shape, row_major};
use crate::{DType, Result};

/// Results lie in memory as the first whole input does, so that channels-last images stay so.
pub(super) fn chain<M: Machine>(m: &mut M, chain: &Chain, inputs: &[&Held<M>], forms: &[Form]) -> Result<Vec<Held<M>>> {
    let is_whole = |input: &&&Held<M>| input.shape() == chain.shape && !input.layout.repeats();
    let order = inputs.iter().find(is_whole).map_or_else(|| row_major(chain.shape.len()), |it| it.layout.order());
    let rounded = rounded_registers(chain, &inputs.iter().map(|input| input.dtype).collect::<Vec<_>>());
    let mut outputs = Vec::new();
    for (form, &register) in forms.iter().zip(&chain.formula.results) {
        let dtype = if rounded[register] == Some(true) { DType::Bf16 } else { form.dtype };
        outputs.push(m.empty(&form.shape, &order, dtype)?);
    }
    run(m, chain, &order, inputs, &outputs.iter().collect::<Vec<_>>())?;
    Ok(outputs)
}

/// For each register, whether it comes from `Bf16` alone, and so may be stored as that; `None` for a constant.
fn rounded_registers(chain: &Chain, inputs: &[DType]) -> Vec<Option<bool>> {
    let mut rounded: Vec<Option<bool>> = Vec::new();
    for instruction in &chain.formula.instructions {
        rounded.push(match instruction {
            Instruction::Load(input) if chain.coefficients.contains(input) => None,
            Instruction::Load(input) => Some(inputs[*input] == DType::Bf16),
            Instruction::Draw(..) => None,
            Instruction::Fold(..) | Instruction::Apply(Function::Copy | Function::ToIndex, _) => Some(false),
            Instruction::Apply(function, registers) => {
                let values = &registers[usize::from(*function == Function::Select)..];
                values.iter().filter_map(|&register| rounded[register]).reduce(|all, one| all && one)
            }
        });
    }
    rounded
}

/// Launches a chain, which walks its axes in `order`.
fn run<M: Machine>(m: &mut M, chain: &Chain, order: &[usize], inputs: &[&Held<M>], outputs: &[&Held<M>]) -> Result<()> {
    // Its strides are 0 on just the folded axes, so it keeps those apart from the others.
    let marker = Layout::dense(&folded_shape(&chain.shape, &chain.folded), order)?;
    let layouts = inputs.iter().chain(outputs).map(|array| &array.layout).chain([&marker]);
    let spread: Vec<_> = layouts.map(|layout| layout.broadcast(&chain.shape).strides).collect();
    let (shape, mut strides) = coalesce(&chain.shape, &spread.iter().map(Vec::as_slice).collect::<Vec<_>>(), order);
    let folded = strides.pop().into_iter().flatten().map(|stride| stride == 0).collect();
    let operand = |(array, strides): (&&Held<M>, _)| Operand { dtype: array.dtype, strides };
    let operands = inputs.iter().chain(outputs).zip(strides).map(operand).collect();

    // A counter's strides number elements; all that is read of it is the key.
    let mut inputs: Vec<_> = inputs.iter().map(|&input| input.clone()).collect();
    for instruction in &chain.formula.instructions {
        if let Instruction::Draw(counter, _) = *instruction {
            inputs[counter].layout = Layout::contiguous(&[Control::WORDS])?;
        }
    }
    let kernel = Kernel::Expression(Expression { formula: chain.formula.clone(), shape, folded, operands });
    let outputs: Vec<_> = outputs.iter().copied().map(Some).collect();
    m.launch(kernel, &inputs.iter().map(Some).collect::<Vec<_>>(), &outputs)
}

/// Writes `formula` of `inputs`, which broadcast to the shape of `to`, into its elements.
pub(super) fn write<M: Machine>(m: &mut M, formula: Formula, inputs: &[&Held<M>], to: &Held<M>) -> Result<()> {
    let shape = to.shape().to_vec();
    let chain = Chain { formula: Arc::new(formula), shape, folded: Vec::new(), coefficients: Vec::new() };
    run(m, &chain, &to.layout.order(), inputs, &[to])
}

pub(crate) fn copy_into<M: Machine>(m: &mut M, x: &Held<M>, to: &Held<M>) -> Result<()> {
    write(m, Formula::of(Function::Copy), &[x], to)
}

pub(super) fn copy<M: Machine>(m: &mut M, x: &Held<M>, order: &[usize], dtype: DType) -> Result<Held<M>> {
    let copy = m.empty(x.shape(), order, dtype)?;
    copy_into(m, x, &copy).map(|()| copy)
}

/// The values as kernels take them: dense in `order`, of this type, and aligned. It copies only if it must.
pub(super) fn dense<M: Machine>(m: &mut M, x: &Held<M>, order: &[usize], dtype: DType) -> Result<Held<M>> {
    if x.dtype == dtype && x.start_bytes().is_multiple_of(16) && x.layout.is_dense_in(order) {
        return Ok(x.view(Layout { offset: x.layout.offset, ..Layout::dense(x.shape(), order)? }));
    }
    m.copy_once(x, order, dtype)
}

pub(crate) fn dense_rows<M: Machine>(m: &mut M, x: &Held<M>, dtype: DType) -> Result<Held<M>> {
    dense(m, x, &row_major(x.shape().len()), dtype)
}

pub(super) fn reshape<M: Machine>(m: &mut M, x: &Held<M>, shape: &[usize]) -> Result<Held<M>> {
    match x.layout.reshape(shape) {
        Some(layout) => Ok(x.view(layout)),
        None => Ok(copy(m, x, &row_major(x.shape().len()), x.dtype)?.view(Layout::contiguous(shape)?)),
    }
}

pub(super) fn cat<M: Machine>(m: &mut M, axis: usize, parts: &[&Held<M>], form: &Form) -> Result<Held<M>> {
    let shape = &form.shape;
    let dtype = if parts.iter().all(|part| part.dtype == DType::Bf16) { DType::Bf16 } else { form.dtype };
    // A part's strides say nothing of where an axis of length 1 lies.
    let longest = parts.iter().rev().max_by_key(|part| part.shape()[axis]).unwrap_or(&parts[0]);
    let is_plain = longest.layout.is_dense_in(&row_major(shape.len()));
    let order = if is_plain { row_major(shape.len()) } else { longest.layout.order() };
    let whole = m.empty(shape, &order, dtype)?;
    let mut start = 0;
    for part in parts {
        let len = part.shape()[axis];
        copy_into(m, part, &whole.view(whole.layout.narrow(axis, start, len)))?;
        start += len;
    }
    Ok(whole)
}

pub(super) fn bundle<M: Machine>(m: &mut M, parts: &[&Held<M>]) -> Result<Held<M>> {
    let whole = m.empty_rows(&[parts.iter().map(|part| part.form().padded_count()).sum()], DType::F32)?;
    write(m, Formula::of(Function::Fill(crate::Real(0.0))), &[], &whole)?;
    let mut offset = 0;
    for part in parts {
        copy_into(m, part, &whole.view(Layout { offset, ..Layout::contiguous(part.shape())? }))?;
        offset += part.form().padded_count();
    }
    Ok(whole)
}

/// The formula `sum + x * share`.
pub(super) fn add_share() -> Formula {
    use tare_kernels::Binary::{Add, Mul};
    let mut instructions: Vec<_> = (0..3).map(Instruction::Load).collect();
    instructions.push(Instruction::Apply(Function::Binary(Mul), vec![1, 2]));
    instructions.push(Instruction::Apply(Function::Binary(Add), vec![0, 3]));
    Formula { inputs: 3, instructions, results: vec![4] }
}
