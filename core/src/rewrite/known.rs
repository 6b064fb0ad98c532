//! The elements of values that depend on constants alone, worked out while planning.

use crate::graph::{Binary, Function, Graph, Op, Unary, ValueId};
use crate::{DType, Real};

/// The longest chain of operations that is followed.
const DEEPEST: usize = 16;

/// The number that all of a value's elements are, if that is known.
pub(super) fn number(graph: &Graph, value: ValueId) -> Option<f32> {
    let base = graph.base(value);
    match graph.maker(base).op {
        Op::Map(Function::Fill(Real(number))) => Some(number),
        _ if graph.form(base).count() == 1 => Some(Run { first: 0, step: 0, len: 1 }.of(graph, base, DEEPEST)?[0]),
        _ => None,
    }
}

/// One row of a value, along its last axis, if that is known. A whole mask could be too large to hold.
pub(super) fn row(graph: &Graph, value: ValueId, row: usize) -> Option<Vec<f32>> {
    let len = *graph.shape(value).last()?;
    Run { first: row * len, step: 1, len }.of(graph, value, DEEPEST)
}

/// Evenly spaced elements, counted in row-major order.
#[derive(Clone, Copy)]
struct Run {
    first: usize,
    step: usize,
    len: usize,
}

impl Run {
    fn of(self, graph: &Graph, value: ValueId, depth: usize) -> Option<Vec<f32>> {
        let depth = depth.checked_sub(1)?;
        let node = graph.maker(value);
        let shape = graph.shape(value);
        let broadcast = |input: ValueId| {
            let own = graph.shape(input);
            let mut steps = vec![0; shape.len() - own.len()];
            steps.extend(own.iter().zip(strides(own)).map(|(&len, stride)| if len == 1 { 0 } else { stride }));
            self.under(shape, &steps, 0)?.of(graph, input, depth)
        };
        let input_strides = || strides(graph.shape(node.inputs[0]));
        match node.op {
            Op::Constant(ref bytes) => {
                let words = bytes.as_chunks().0;
                let read = |place: usize| match graph.form(value).dtype {
                    DType::F32 => Some(f32::from_ne_bytes(words[place])),
                    DType::U32 => Some(u32::from_ne_bytes(words[place]) as f32),
                    _ => None,
                };
                (0..self.len).map(|place| read(self.first + place * self.step)).collect()
            }
            Op::Reshape | Op::Detach => self.of(graph, node.inputs[0], depth),
            Op::Expand => broadcast(node.inputs[0]),
            Op::Permute(ref order) => {
                let strides = input_strides();
                let steps: Vec<_> = order.iter().map(|&axis| strides[axis]).collect();
                self.under(shape, &steps, 0)?.of(graph, node.inputs[0], depth)
            }
            Op::Narrow { axis, start } => {
                let strides = input_strides();
                self.under(shape, &strides, start * strides[axis])?.of(graph, node.inputs[0], depth)
            }
            Op::Map(Function::Fill(Real(number))) if graph.form(value).dtype == DType::F32 => {
                Some(vec![number; self.len])
            }
            Op::Map(function) => apply(function, node.inputs.iter().map(|&it| broadcast(it)).collect::<Option<_>>()?),
            _ => None,
        }
    }

    /// The same run in what an array of `shape` is a view of, if it stays on one axis.
    fn under(self, shape: &[usize], steps: &[usize], offset: usize) -> Option<Self> {
        let mut first = offset;
        let mut step = (self.step == 0 || self.len == 1).then_some(0);
        for ((&len, stride), &own_step) in shape.iter().zip(strides(shape)).zip(steps) {
            let place = self.first / stride % len;
            first += place * own_step;
            if stride == self.step && place + self.len <= len {
                step = Some(own_step);
            }
        }
        Some(Self { first, step: step?, len: self.len })
    }
}

fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The functions that masks and scales are made with.
fn apply(function: Function, arguments: Vec<Vec<f32>>) -> Option<Vec<f32>> {
    fn pairs(a: &[f32], b: &[f32], function: impl Fn(f32, f32) -> f32) -> Vec<f32> {
        a.iter().zip(b).map(|(&a, &b)| function(a, b)).collect()
    }
    Some(match (function, &arguments[..]) {
        (Function::Copy | Function::FromIndex, [x]) => x.clone(),
        (Function::Unary(Unary::Affine(factor, shift)), [x]) => x.iter().map(|x| x * factor.0 + shift.0).collect(),
        (Function::Unary(Unary::Sqrt), [x]) => x.iter().map(|x| x.sqrt()).collect(),
        (Function::Binary(Binary::Add), [a, b]) => pairs(a, b, |a, b| a + b),
        (Function::Binary(Binary::Sub), [a, b]) => pairs(a, b, |a, b| a - b),
        (Function::Binary(Binary::Mul), [a, b]) => pairs(a, b, |a, b| a * b),
        (Function::Binary(Binary::Equal), [a, b]) => pairs(a, b, |a, b| f32::from(a == b)),
        (Function::Binary(Binary::Greater), [a, b]) => pairs(a, b, |a, b| f32::from(a > b)),
        (Function::Select, [condition, chosen, other]) => {
            let choices = condition.iter().zip(chosen).zip(other);
            choices.map(|((&condition, &chosen), &other)| if condition != 0.0 { chosen } else { other }).collect()
        }
        _ => return None,
    })
}
