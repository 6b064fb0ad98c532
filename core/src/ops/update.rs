//! What optimizers need besides the public operations.

use crate::graph::{Binary, Function, Op, Unary};
use crate::{Real, Result, Tensor};

/// `a * shares[0] + b * shares[1]`.
pub fn blend(a: &Tensor, b: &Tensor, shares: [f32; 2]) -> Result<Tensor> {
    a.binary("blend", Binary::Blend(Real(shares[0]), Real(shares[1])), b)
}

/// `x`, with 0 wherever it is smaller in size than `least`.
pub fn flush(x: &Tensor, least: f32) -> Result<Tensor> {
    x.unary("flush", Unary::Flush(Real(least)))
}

/// The Euclidean norm of the elements of one or more tensors together. Their squares may be too large for an `f32`.
pub fn norm_of_all(parts: &[Tensor]) -> Result<Tensor> {
    // 2⁶⁴, which takes the square of any `f32` into range.
    const SHRINKING: f32 = 18_446_744_073_709_551_616.0;
    // When the plain sum overflows, elements below this add nothing to it; shrunk, they would be slow subnormals.
    const NEGLIGIBLE: f32 = 1e10;
    let count = parts.iter().map(|part| part.form.padded_count()).sum();
    let all = Tensor::apply(Op::Bundle, &parts.iter().collect::<Vec<_>>(), &[count])?;
    let plain = all.square()?.sum(&[0], true)?.sqrt()?;
    let shrunk = (flush(&all, NEGLIGIBLE)? / SHRINKING)?.square()?.sum(&[0], true)?.sqrt()?;
    let overflows = plain.greater(&all.scalar(f32::MAX)?)?;
    Tensor::apply(Op::Map(Function::Select), &[&overflows, &(shrunk * SHRINKING)?, &plain], &[1])?.reshape(&[])
}
