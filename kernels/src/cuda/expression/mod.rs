//! Launches `expression.cu`, with statements that are written for each formula.

mod feed;
mod functions;
mod mapping;
mod statements;
pub(super) mod sweep;
mod transpose;

use super::Launch;
use super::call::{Call, THREADS, source};
use crate::geometry::product;
use crate::stages::Stages;
use crate::{DType, Expression, Instruction, Operand, Pool};
pub(super) use feed::Feed;
use mapping::{MOST_PARTS, Mapping};
use statements::Source;

/// The widest access, in bytes.
const ACCESS: usize = 16;

/// An input that is the gradient of max pooling. Its argument is the gradient of the pooled output.
#[derive(Clone, Copy)]
pub(super) struct Unpooled {
    pub input: usize,
    pub pool: Pool,
    /// The address of the winners' places.
    pub winners: u64,
}

impl Unpooled {
    /// Whether the expression reads that input whole and in order, with no pack across two pixels. Windows that
    /// overlap take so many instructions to gather that a kernel of their own is faster.
    pub fn suits(&self, expression: &Expression) -> bool {
        let Pool { batch, channels, window, .. } = self.pool;
        let len = product([batch, window.input[0], window.input[1], channels]);
        let is_whole =
            is_dense(&expression.operands[self.input], &expression.shape) && product(&expression.shape) == len;
        let is_small = len < 1 << 30 && self.pool.index_dtype() == DType::U8;
        is_whole && is_small && !window.overlaps() && channels.is_multiple_of(8)
    }
}

fn is_dense(operand: &Operand, shape: &[usize]) -> bool {
    (0..shape.len()).all(|axis| operand.strides[axis] == product(&shape[axis + 1..]))
}

fn has_fold(expression: &Expression) -> bool {
    expression.formula.instructions.iter().any(|instruction| matches!(instruction, Instruction::Fold(..)))
}

/// Has a thread keep to its columns, as it does in a fold, where rows share a vector or elements move one by one. It
/// then works on the vector and on its offsets only once, and has several loads under way.
fn by_columns(expression: &Expression) -> Expression {
    let shares_a_vector = expression.operands.iter().any(|operand| operand.strides == [0, 1]);
    let is_scattered = expression.shape.len() > 1 && mapping::width(&Stages::new(expression)) == 1;
    let mut expression = expression.clone();
    expression.folded[0] |= (shares_a_vector || is_scattered) && !has_fold(&expression);
    expression
}

pub(super) fn scratch_bytes(expression: &Expression) -> usize {
    let stages = Stages::new(expression);
    Mapping::new(&stages).scratch_bytes(&stages)
}

pub(super) fn lower(
    expression: &Expression,
    unpooled: Option<Unpooled>,
    arguments: &[u64],
    scratch: u64,
) -> Vec<Launch> {
    if let Some(launch) = transpose::lower(expression, arguments).filter(|_| unpooled.is_none()) {
        return vec![launch];
    }
    let expression = by_columns(expression);
    let stages = Stages::new(&expression);
    let mapping = Mapping::new(&stages);
    let is_cut = mapping.parts > 1 && has_fold(&expression);
    let launch = |mapping: Mapping, joins: bool| {
        call(&stages, &mapping, arguments, unpooled)
            .with("SAVES JOINS MOST_PARTS", [(is_cut && !joins).into(), joins.into(), MOST_PARTS])
            .pointers(&[scratch])
            .sizes(&[mapping.runs, mapping.terms, mapping.parts, mapping.terms.div_ceil(mapping.parts)])
            .divisors(&[mapping.lanes, mapping.depth])
            .blocks([mapping.blocks(), if joins { 1 } else { mapping.parts }], THREADS)
    };
    [launch(mapping, false)].into_iter().chain(is_cut.then(|| launch(mapping.joining(), true))).collect()
}

fn call(stages: &Stages, mapping: &Mapping, arguments: &[u64], unpooled: Option<Unpooled>) -> Call {
    let Expression { shape, folded, operands, .. } = stages.expression;
    let mut axes: Vec<_> = (0..shape.len()).rev().collect();
    axes.sort_by_key(|&axis| folded[axis]);
    let pack = |axis: usize| if axis == shape.len() - 1 { mapping.width } else { 1 };
    let source = statements::write(stages, mapping.width, mapping.holds_runs(stages), unpooled);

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
