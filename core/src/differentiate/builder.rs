//! What gradient rules are written with.

use crate::graph::{Binary, Fold, Form, Function, Op, Unary};
use crate::layout::{broadcast_shapes, folded_shape, transposed};
use crate::{Real, Result};

/// Something that carries out operations, or notes them, on values of the type `V`. The shapes are known to fit.
pub(crate) trait Builder<V: Clone> {
    fn shape(&self, value: &V) -> Vec<usize>;

    fn apply(&mut self, op: Op, inputs: &[&V], forms: Vec<Form>) -> Result<Vec<V>>;

    /// An operation with one result, of this shape.
    fn one(&mut self, op: Op, inputs: &[&V], shape: &[usize]) -> Result<V> {
        Ok(self.apply(op, inputs, vec![Form::floats(shape)])?.swap_remove(0))
    }

    fn map(&mut self, function: Function, inputs: &[&V], shape: &[usize]) -> Result<V> {
        self.one(Op::Map(function), inputs, shape)
    }

    fn zeros(&mut self, shape: &[usize]) -> Result<V> {
        self.map(Function::Fill(Real(0.0)), &[], shape)
    }

    fn unary(&mut self, function: Unary, x: &V) -> Result<V> {
        self.map(Function::Unary(function), &[x], &self.shape(x))
    }

    fn scale(&mut self, x: &V, factor: f32) -> Result<V> {
        if factor == 1.0 { Ok(x.clone()) } else { self.unary(Unary::Affine(Real(factor), Real(0.0)), x) }
    }

    fn binary(&mut self, function: Binary, a: &V, b: &V) -> Result<V> {
        let shape = broadcast_shapes(&self.shape(a), &self.shape(b)).unwrap_or_default();
        self.map(Function::Binary(function), &[a, b], &shape)
    }

    /// `x` where the condition is `passing`, and elsewhere 0, even if `x` is not finite there.
    fn gate(&mut self, condition: &V, passing: bool, x: &V) -> Result<V> {
        let shape = broadcast_shapes(&self.shape(condition), &self.shape(x)).unwrap_or_default();
        let zero = self.zeros(&[])?;
        let inputs = if passing { [condition, x, &zero] } else { [condition, &zero, x] };
        self.map(Function::Select, &inputs, &shape)
    }

    /// The folded axes stay, with length 1.
    fn sum(&mut self, x: &V, axes: &[usize]) -> Result<V> {
        self.one(Op::Fold(Fold::Sum, axes.to_vec()), &[x], &folded_shape(&self.shape(x), axes))
    }

    /// Undoes broadcasting from `shape`.
    fn sum_to(&mut self, x: &V, shape: &[usize]) -> Result<V> {
        let whole = self.shape(x);
        let added = whole.len() - shape.len();
        let is_repeated = |&axis: &usize| whole[axis] > 1 && (axis < added || shape[axis - added] == 1);
        let axes: Vec<_> = (0..whole.len()).filter(is_repeated).collect();
        let sum = if axes.is_empty() { x.clone() } else { self.sum(x, &axes)? };
        if added == 0 { Ok(sum) } else { self.one(Op::Reshape, &[&sum], shape) }
    }

    /// With the last two axes swapped.
    fn transposed(&mut self, x: &V) -> Result<V> {
        let (order, shape) = transposed(&self.shape(x));
        self.one(Op::Permute(order), &[x], &shape)
    }

    fn matmul(&mut self, a: &V, b: &V) -> Result<V> {
        let left = self.shape(a);
        let right = self.shape(b);
        let mut shape = broadcast_shapes(&left[..left.len() - 2], &right[..right.len() - 2]).unwrap_or_default();
        shape.extend([left[left.len() - 2], right[right.len() - 1]]);
        self.one(Op::Matmul, &[a, b], &shape)
    }
}
