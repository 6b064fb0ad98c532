//! Functions of strided operands, element by element.
//!
//! Blocks of two axes are read into small dense buffers, worked on there, and written out. So each function is one
//! plain loop, a transposition stays in cache, and the result may take an input's memory.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::team::{Team, block};
use crate::{Binary, DType, Function, Operand, Real, Unary};

/// The elements in a block.
const BLOCK: usize = 1024;

struct Address(*mut f32);

// SAFETY: tasks read and write separate elements of the result, and only read the rest.
unsafe impl Sync for Address {}

/// # Safety
/// As for [`super::run`].
pub(super) unsafe fn run(team: Team, function: Function, shape: &[usize], operands: &[Operand], addresses: &[*mut u8]) {
    let (last, inputs) = (shape.len() - 1, operands.len() - 1);
    let addresses = [0, 1, 2].map(|operand| Address(addresses[operand.min(inputs)].cast()));
    // A block's rows follow the axis along which a transposed input is dense, if there is one.
    let dense = |axis: &usize| operands.iter().any(|operand| operand.strides[*axis] == 1 && operand.strides[last] > 1);
    let transposed = (0..last).find(dense);
    let down = transposed.or(last.checked_sub(1));
    let height = down.map_or(1, |axis| shape[axis]);
    let columns = shape[last].min(if transposed.is_some() { BLOCK / height.min(32) } else { BLOCK });
    let rows = height.min(BLOCK / columns);
    let extent = |axis| {
        if axis == last {
            columns
        } else if Some(axis) == down {
            rows
        } else {
            1
        }
    };
    let blocks = (0..=last).map(|axis| shape[axis].div_ceil(extent(axis))).product();
    team.split(blocks, rows * columns, &|blocks| {
        let mut buffers = [[0.0; BLOCK]; 2];
        for mut index in blocks {
            let (mut starts, mut size) = ([0; 3], [1; 2]);
            for axis in (0..=last).rev() {
                let count = shape[axis].div_ceil(extent(axis));
                let span = block(index % count, extent(axis), shape[axis]);
                index /= count;
                starts
                    .iter_mut()
                    .zip(operands)
                    .for_each(|(start, operand)| *start += span.start * operand.strides[axis]);
                size[usize::from(axis == last)] *= span.len();
            }
            let view = |operand: usize| {
                let strides = &operands[operand].strides;
                let start = addresses[operand].0.wrapping_add(starts[operand]);
                View { start, size, steps: [down.map_or(0, |axis| strides[axis]), strides[last]] }
            };
            let [a, b] = buffers.each_mut().map(|buffer| &mut buffer[..size[0] * size[1]]);
            // SAFETY: the block is within each operand, and no other task has its part of the result.
            unsafe {
                (0..inputs).zip([&mut *a, &mut *b]).for_each(|(input, buffer)| view(input).transfer::<false>(buffer));
                if operands[0].dtype == DType::U32 && operands[inputs].dtype != DType::U32 {
                    each(a, |bits| bits.to_bits() as f32);
                }
                apply(function, a, b);
                view(inputs).transfer::<true>(a);
            }
        }
    });
}

/// A block of one operand.
struct View {
    start: *mut f32,
    size: [usize; 2],
    steps: [usize; 2],
}

impl View {
    /// Reads the block into `buffer`, or writes it from there.
    ///
    /// # Safety
    /// Every element of the block may be read, or written.
    unsafe fn transfer<const WRITE: bool>(&self, buffer: &mut [f32]) {
        let ([rows, columns], [down, across], buffer) = (self.size, self.steps, buffer.as_mut_ptr());
        // SAFETY: the caller vouches for the operand, and the buffer has an element for each of the block's.
        unsafe {
            let copy = |there: usize, here: usize, len: usize| match WRITE {
                true => self.start.add(there).copy_from_nonoverlapping(buffer.add(here), len),
                false => self.start.add(there).copy_to_nonoverlapping(buffer.add(here), len),
            };
            if across == 1 && (down == columns || rows == 1) {
                copy(0, 0, rows * columns);
            } else if columns < 8 {
                (0..columns).for_each(|x| (0..rows).for_each(|y| copy(y * down + x * across, y * columns + x, 1)));
            } else if across == 1 {
                (0..rows).for_each(|y| copy(y * down, y * columns, columns));
            } else if across == 0 {
                (0..rows).for_each(|y| (0..columns).for_each(|x| copy(y * down, y * columns + x, 1)));
            } else {
                (0..rows).for_each(|y| (0..columns).for_each(|x| copy(y * down + x * across, y * columns + x, 1)));
            }
        }
    }
}

fn each(a: &mut [f32], function: impl Fn(f32) -> f32) {
    a.iter_mut().for_each(|a| *a = function(*a));
}

fn pairs(a: &mut [f32], b: &[f32], function: impl Fn(f32, f32) -> f32) {
    a.iter_mut().zip(b).for_each(|(a, &b)| *a = function(*a, b));
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// The standard normal distribution's share below `x`.
fn normal_below(x: f32) -> f32 {
    0.5 * libm::erfcf(-x * FRAC_1_SQRT_2)
}

/// Leaves the result in `a`.
fn apply(function: Function, a: &mut [f32], b: &[f32]) {
    match function {
        Function::Fill(Real(value)) => a.fill(value),
        Function::Copy => {}
        Function::Unary(function) => unary(function, a),
        Function::Slope(function) => slope(function, a, b),
        Function::Binary(function) => match function {
            Binary::Add => pairs(a, b, |a, b| a + b),
            Binary::Sub => pairs(a, b, |a, b| a - b),
            Binary::Mul => pairs(a, b, |a, b| a * b),
            Binary::Div => pairs(a, b, |a, b| a / b),
            Binary::Maximum => pairs(a, b, |a, b| if a > b || a.is_nan() { a } else { b }),
            Binary::Minimum => pairs(a, b, |a, b| if a < b || a.is_nan() { a } else { b }),
            Binary::Equal => pairs(a, b, |a, b| f32::from(a == b)),
            Binary::Greater => pairs(a, b, |a, b| f32::from(a > b)),
            Binary::Blend(Real(p), Real(q)) => pairs(a, b, |a, b| a * p + b * q),
        },
    }
}

fn unary(function: Unary, a: &mut [f32]) {
    match function {
        Unary::Affine(Real(factor), Real(offset)) => each(a, |x| x * factor + offset),
        Unary::Abs => each(a, f32::abs),
        Unary::Exp => each(a, f32::exp),
        Unary::Ln => each(a, f32::ln),
        Unary::Sqrt => each(a, f32::sqrt),
        Unary::Pow(Real(2.0)) => each(a, |x| x * x),
        Unary::Pow(Real(power)) => each(a, |x| x.powf(power)),
        Unary::Sin => each(a, f32::sin),
        Unary::Cos => each(a, f32::cos),
        Unary::Tanh => each(a, f32::tanh),
        Unary::Sigmoid => each(a, sigmoid),
        Unary::Softplus => each(a, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
        Unary::Relu => each(a, |x| if x <= 0.0 { 0.0 } else { x }),
        Unary::LeakyRelu(Real(leak)) => each(a, |x| if x > 0.0 { x } else { x * leak }),
        Unary::Gelu => each(a, |x| x * normal_below(x)),
        Unary::Silu => each(a, |x| x * sigmoid(x)),
        Unary::Clamp(Real(low), Real(high)) => each(a, |x| if x.is_nan() { x } else { x.max(low).min(high) }),
    }
}

/// `a` is the upstream gradient, and `b` the function's argument `x` or its result `y`.
fn slope(function: Unary, a: &mut [f32], b: &[f32]) {
    match function {
        Unary::Affine(Real(factor), _) => each(a, |dy| dy * factor),
        Unary::Abs => pairs(a, b, |dy, x| dy * (f32::from(x > 0.0) - f32::from(x < 0.0))),
        Unary::Exp => pairs(a, b, |dy, y| dy * y),
        Unary::Ln => pairs(a, b, |dy, x| dy / x),
        Unary::Sqrt => pairs(a, b, |dy, y| dy / (2.0 * y)),
        Unary::Pow(Real(0.0)) => a.fill(0.0),
        Unary::Pow(Real(2.0)) => pairs(a, b, |dy, x| dy * (2.0 * x)),
        Unary::Pow(Real(power)) => pairs(a, b, |dy, x| dy * (power * x.powf(power - 1.0))),
        Unary::Sin => pairs(a, b, |dy, x| dy * x.cos()),
        Unary::Cos => pairs(a, b, |dy, x| dy * -x.sin()),
        Unary::Tanh => pairs(a, b, |dy, y| dy * (1.0 - y * y)),
        Unary::Sigmoid => pairs(a, b, |dy, y| dy * (1.0 - y) * y),
        Unary::Softplus => pairs(a, b, |dy, x| dy * sigmoid(x)),
        Unary::Relu => pairs(a, b, |dy, y| if y <= 0.0 { 0.0 } else { dy }),
        Unary::LeakyRelu(Real(leak)) => pairs(a, b, |dy, x| if x > 0.0 { dy } else { dy * leak }),
        Unary::Gelu => pairs(a, b, |dy, x| {
            let density = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (-0.5 * x * x).exp();
            dy * (normal_below(x) + x * density)
        }),
        Unary::Silu => pairs(a, b, |dy, x| {
            let gate = sigmoid(x);
            dy * gate * (1.0 + x * (1.0 - gate))
        }),
        Unary::Clamp(Real(low), Real(high)) => pairs(a, b, |dy, x| if low <= x && x <= high { dy } else { 0.0 }),
    }
}
