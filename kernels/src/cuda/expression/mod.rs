//! Launches `expression.cu`, with statements that are written for each formula.

mod functions;
mod mapping;
mod statements;
pub(super) mod sweep;
mod transpose;

use super::Launch;
use super::call::{Call, THREADS, source};
use crate::stages::Stages;
use crate::{DType, Expression, Operand};
use mapping::Mapping;
use statements::Source;

/// The widest access, in bytes.
const ACCESS: usize = 16;

pub(super) fn scratch_bytes(expression: &Expression) -> usize {
    let stages = Stages::new(expression);
    Mapping::new(&stages).scratch_bytes(&stages)
}

pub(super) fn lower(expression: &Expression, arguments: &[u64], scratch: u64) -> Vec<Launch> {
    if let Some(launch) = transpose::lower(expression, arguments) {
        return vec![launch];
    }
    let stages = Stages::new(expression);
    let mapping = Mapping::new(&stages);
    let call = call(&stages, &mapping, arguments);
    let launch = |call: Call, mapping: Mapping, earlier: u64, later: u64| {
        let parts_at_once = if later == 0 { 1 } else { mapping.parts };
        call.pointers(&[earlier, later])
            .sizes(&[mapping.runs, mapping.terms, mapping.parts, mapping.terms.div_ceil(mapping.parts)])
            .divisors(&[mapping.lanes, mapping.depth])
            .blocks([mapping.blocks(), parts_at_once], THREADS)
    };
    if mapping.parts == 1 {
        return vec![launch(call, mapping, 0, 0)];
    }
    vec![launch(call.clone(), mapping, 0, scratch), launch(call, mapping.joining(), scratch, 0)]
}

/// A call with the fields that both launches share.
fn call(stages: &Stages, mapping: &Mapping, arguments: &[u64]) -> Call {
    let Expression { shape, folded, operands, .. } = stages.expression;
    let mut axes: Vec<_> = (0..shape.len()).rev().collect();
    axes.sort_by_key(|&axis| folded[axis]);
    let pack = |axis: usize| if axis == shape.len() - 1 { mapping.width } else { 1 };
    let source = statements::write(stages, mapping.width, mapping.holds_runs(stages));

    let mut call =
        Call::new(source!("expression.cu"), "expression", DType::F32, mapping.width, extent(stages.expression))
            .with_constant("RANK", shape.len())
            .with_constant("KEPT", stages.kept.count_ones() as usize)
            .with_constant("OPERANDS", operands.len())
            .with_constant("FOLDS_ROWS", mapping.folds_rows.into())
            .with_constant("PACKS", mapping.packs);
    for (operand, &address) in operands.iter().zip(arguments) {
        let strides: Vec<_> = axes.iter().map(|&axis| operand.strides[axis] * pack(axis)).collect();
        call = call.pointers(&[address]).sizes(&strides);
    }
    let sizes: Vec<_> = axes.iter().map(|&axis| shape[axis] / pack(axis)).collect();
    let aligned = operands.iter().zip(arguments).all(|(operand, &address)| is_aligned(operand, address, mapping.width));
    with_formula(call, &source).divisors(&sizes).sizes(&[aligned.into()])
}

/// Whether each pack of `width` can move in accesses of its own size, or of the widest.
fn is_aligned(operand: &Operand, address: u64, width: usize) -> bool {
    let [outer @ .., 1] = &operand.strides[..] else { return true };
    let access = ACCESS.min(width * operand.dtype.size());
    address.is_multiple_of(access as u64)
        && outer.iter().all(|stride| (stride * operand.dtype.size()).is_multiple_of(access))
}

/// Defines `FORMULA`, and fills in the field `constants`, which C++ does not let be empty.
fn with_formula(call: Call, source: &Source) -> Call {
    let constants = if source.constants.0.is_empty() { &[0][..] } else { &source.constants.0 };
    call.with_constant("CONSTANTS", constants.len()).with_macro("FORMULA", &source.statements).pointers(constants)
}

/// No offset or count exceeds this.
fn extent(expression: &Expression) -> usize {
    let shape = &expression.shape;
    let span = |operand: &Operand| shape.iter().zip(&operand.strides).map(|(size, stride)| size * stride).sum();
    expression.operands.iter().map(span).fold(shape.iter().product(), usize::max)
}
