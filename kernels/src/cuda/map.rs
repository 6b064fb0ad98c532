//! Launches `map.cu` and `transpose.cu`.

use super::Launch;
use super::call::{Call, THREADS, source, vector_width};
use crate::geometry::product;
use crate::{Binary, DType, Function, MAX_RANK, Operand, Unary};

pub(super) fn lower(function: Function, shape: &[usize], operands: &[Operand], arguments: &[u64]) -> Launch {
    let span = |operand: &Operand| shape.iter().zip(&operand.strides).map(|(size, stride)| size * stride).sum();
    let extent = operands.iter().map(span).fold(product(shape), usize::max);
    // Integers that are only moved travel as floats, which keeps every bit.
    let moved = function == Function::Copy && operands.iter().all(|operand| operand.dtype == DType::U32);
    let dtype = |operand: &Operand| if moved { DType::F32 } else { operand.dtype };

    if let (Function::Copy, [x, y], [batch @ .., rows, columns]) = (function, operands, shape)
        && let ([.., 1, x_column_stride], [.., y_row_stride, 1]) = (&x.strides[..], &y.strides[..])
        && batch.len() <= 1
        && *rows.min(columns) >= 8
    {
        let tiles = [rows.div_ceil(32), columns.div_ceil(32)];
        return Call::new(source!("transpose.cu"), "transpose", dtype(x), 1, extent)
            .with_type("Result", dtype(y))
            .pointers(arguments)
            .sizes(&[*rows, *columns, x.strides[0], *x_column_stride, y.strides[0], *y_row_stride])
            .divisors(&tiles)
            .blocks([product(batch) * product(tiles), 1], THREADS);
    }

    let inner = shape.len() - 1;
    let in_runs = operands.iter().all(|operand| operand.strides[inner] <= 1);
    let width = if in_runs { vector_width(shape[inner]) } else { 1 };
    let mut call = Call::new(source!("map.cu"), "map", DType::F32, width, extent);
    let inputs = operands.len() - 1;
    for place in [(inputs > 0).then_some(0), (inputs > 1).then_some(1), Some(inputs)] {
        let Some(place) = place else {
            call = call.sizes(&[0; 3 + MAX_RANK]);
            continue;
        };
        let (operand, address) = (&operands[place], arguments[place]);
        let packed = operand.strides[inner] == 1
            && operand.strides[..inner].iter().all(|stride| stride.is_multiple_of(width))
            && address.is_multiple_of((width * operand.dtype.size()) as u64);
        call = call.pointers(&[address]).sizes(&[1 + dtype(operand) as usize, packed.into()]);
        call = call.sizes(&inside_out(&operand.strides));
    }
    let (code, constants) = encode(function);
    call.divisors(&inside_out(shape)).reals(&constants).sizes(&[code, shape.len()]).each(product(shape) / width)
}

fn inside_out(axes: &[usize]) -> [usize; MAX_RANK] {
    std::array::from_fn(|axis| axes.iter().rev().nth(axis).copied().unwrap_or(0))
}

/// The function's `Code`, and its constants.
fn encode(function: Function) -> (usize, [f32; 2]) {
    const SLOPE: usize = 16;
    let plain = |code| (code, [0.0; 2]);
    match function {
        Function::Unary(unary) => match unary {
            Unary::Affine(scale, offset) => (0, [scale.0, offset.0]),
            Unary::Abs => plain(1),
            Unary::Exp => plain(2),
            Unary::Ln => plain(3),
            Unary::Sqrt => plain(4),
            Unary::Pow(exponent) => (5, [exponent.0, 0.0]),
            Unary::Sin => plain(6),
            Unary::Cos => plain(7),
            Unary::Tanh => plain(8),
            Unary::Sigmoid => plain(9),
            Unary::Softplus => plain(10),
            Unary::Relu => plain(11),
            Unary::LeakyRelu(slope) => (12, [slope.0, 0.0]),
            Unary::Gelu => plain(13),
            Unary::Silu => plain(14),
            Unary::Clamp(low, high) => (15, [low.0, high.0]),
        },
        Function::Slope(unary) => {
            let (code, constants) = encode(Function::Unary(unary));
            (SLOPE + code, constants)
        }
        Function::Binary(binary) => match binary {
            Binary::Add => plain(2 * SLOPE),
            Binary::Sub => plain(2 * SLOPE + 1),
            Binary::Mul => plain(2 * SLOPE + 2),
            Binary::Div => plain(2 * SLOPE + 3),
            Binary::Maximum => plain(2 * SLOPE + 4),
            Binary::Minimum => plain(2 * SLOPE + 5),
            Binary::Equal => plain(2 * SLOPE + 6),
            Binary::Greater => plain(2 * SLOPE + 7),
            Binary::Blend(first, second) => (2 * SLOPE + 8, [first.0, second.0]),
        },
        Function::Fill(value) => (2 * SLOPE + 9, [value.0, 0.0]),
        Function::Copy => plain(2 * SLOPE + 10),
    }
}
