//! Launches `loss.cu`.

use super::call::{Call, addresses, source};
use super::{Launch, Operands, expression};
use crate::geometry::product;
use crate::{DType, Expression, Formula, Instruction, Operand, Real, Reduction};

const MOST_THREADS: usize = 1024;

/// Beyond about eight logits a thread, a second launch costs less than leaving them all to one block.
fn blocks(shape: [usize; 2]) -> usize {
    match product(shape).div_ceil(MOST_THREADS) {
        0..=8 => 1,
        full => full.min(shape[0].div_ceil(32)).min(256),
    }
}

pub(super) fn scratch_bytes(shape: [usize; 2]) -> usize {
    if blocks(shape) == 1 { 0 } else { blocks(shape) * size_of::<f32>() }
}

/// A call with its `Rows` filled in, and the threads in each of its blocks.
fn call(entry: &'static str, shape: [usize; 2], dtype: DType, logits_labels: [u64; 2]) -> (Call, usize) {
    let rows_per_block = shape[0].div_ceil(blocks(shape));
    let room = 1 << (MOST_THREADS / rows_per_block).max(1).ilog2();
    // Long rows are read in runs even if the block then needs several rounds.
    let lanes = shape[1].min(room.max(shape[1] / 8)).min(32).next_power_of_two();
    let call = Call::new(source!("loss.cu"), entry, dtype, 1, product(shape));
    let threads = (rows_per_block * lanes).next_multiple_of(32).min(MOST_THREADS);
    (call.pointers(&logits_labels).sizes(&shape).divisors(&[lanes]), threads)
}

pub(super) fn cross_entropy(shape: [usize; 2], smoothing: Real, dtype: DType, operands: &Operands) -> Vec<Launch> {
    let [logits, labels, loss, dlogits] = addresses(operands.arguments);
    let (blocks, (call, threads)) = (blocks(shape), call("cross_entropy", shape, dtype, [logits, labels]));
    let losses = if blocks == 1 { loss } else { operands.scratch };
    let mut launches = vec![call.pointers(&[losses, dlogits]).reals(&[smoothing.0]).blocks([blocks, 1], threads)];
    if blocks > 1 {
        // So few values are summed in one stage, with no scratch.
        launches.extend(expression::lower(&sum(blocks), None, &[losses, loss], 0));
    }
    launches
}

fn sum(len: usize) -> Expression {
    let instructions = vec![Instruction::Load(0), Instruction::Fold(Reduction::Sum(Real(1.0)), 0)];
    Expression {
        formula: Formula { inputs: 1, instructions, results: vec![1] }.into(),
        shape: vec![len],
        folded: vec![true],
        operands: [1, 0].map(|stride| Operand { dtype: DType::F32, strides: vec![stride] }).into(),
    }
}

pub(super) fn tally(shape: [usize; 2], dtype: DType, operands: &Operands) -> Vec<Launch> {
    let [loss, logits, labels, totals] = addresses(operands.arguments);
    let stage = |logits, totals, counted, blocks| {
        let (call, threads) = call("tally", shape, dtype, [logits, labels]);
        call.pointers(&[loss, totals, operands.scratch]).sizes(&[counted]).blocks([blocks, 1], threads)
    };
    match blocks(shape) {
        1 => vec![stage(logits, totals, 0, 1)],
        blocks => vec![stage(logits, 0, 0, blocks), stage(0, totals, blocks, 1)],
    }
}
