//! The part of a recurrent layer that goes position by position.

use crate::graph::{Form, Op, Scan};
use crate::{Result, Tensor, ensure};

/// The outputs `[N, L, width]` of a cell, from the gates' shares of the input, `[N, L, gates * width]`. The state is
/// the output before the first and the carry, each `[N, 1, width]`; the weight and the bias apply to the last output.
pub fn recurrence(
    scan: Scan,
    inputs: &Tensor,
    state: [&Tensor; 2],
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let operands: Vec<_> = [inputs, state[0], state[1], weight].into_iter().chain(bias).collect();
    operands.iter().try_for_each(|operand| operand.expect_float("a recurrent layer"))?;
    let [samples, len, rows] = inputs.shape().try_into().unwrap_or([0; 3]);
    let width = rows / scan.gating.gates();
    let gates = [samples, len, scan.gating.gates() * width];
    let one_position = [samples, 1, width];
    let expected: [&[usize]; 5] = [&gates, &one_position, &one_position, &[rows, width], &[rows]];
    let shapes: Vec<_> = operands.iter().map(|operand| operand.shape()).collect();
    let suit = expected.starts_with(&shapes);
    ensure!(suit, Shape, "a recurrent layer's inputs, state and weights {shapes:?} do not go together");
    let outputs = [[len + usize::from(scan.with_last), width], [len, rows], [len, scan.gating.kept() * width]];
    let forms = outputs.map(|[len, columns]| Form::floats(&[samples, len, columns]));
    Ok(Tensor::apply_all(Op::Recurrence(scan), &operands, forms.into())?.swap_remove(0))
}
