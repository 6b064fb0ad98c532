//! Launches `transpose.cu`.

use super::extent;
use super::statements::carrier;
use crate::cuda::Launch;
use crate::cuda::call::{Call, THREADS, source};
use crate::geometry::product;
use crate::{Expression, Function, Instruction};

/// A tile's side.
const TILE: usize = 32;
/// With a shorter side than this, most of a tile's threads would be idle.
const LEAST_SIDE: usize = 8;

/// Declines all but a plain copy that swaps the last two of at most three axes.
pub(super) fn lower(expression: &Expression, arguments: &[u64]) -> Option<Launch> {
    let Expression { formula, shape, folded, operands } = expression;
    let moves = |it: &Instruction| matches!(it, Instruction::Load(_) | Instruction::Apply(Function::Copy, _));
    let [x, y] = &operands[..] else { return None };
    if !formula.instructions.iter().all(moves) || folded.contains(&true) || !(2..=3).contains(&shape.len()) {
        return None;
    }
    let last = shape.len() - 1;
    let is_dense = |&[down, across]: &[usize; 2]| x.strides[down] == 1 && y.strides[across] == 1;
    let [down, across] = [[last - 1, last], [last, last - 1]].into_iter().find(is_dense)?;
    if shape[down].min(shape[across]) < LEAST_SIDE {
        return None;
    }
    let tiles = [down, across].map(|axis| shape[axis].div_ceil(TILE));
    let batch: usize = shape[..last - 1].iter().product();
    let launch = Call::new(source!("transpose.cu"), "transpose", carrier(x.dtype), 1, extent(expression))
        .with_type("Result", carrier(y.dtype))
        .pointers(arguments)
        .sizes(&[shape[down], shape[across], x.strides[0], x.strides[across], y.strides[0], y.strides[down]])
        .divisors(&tiles)
        .blocks([batch * product(tiles), 1], THREADS);
    Some(launch)
}
