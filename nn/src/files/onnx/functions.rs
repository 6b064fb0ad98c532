//! The ONNX form of each elementwise function.

use std::f32::consts::SQRT_2;

use tare_core::Real;
use tare_core::graph::{Binary, Function, Unary};

use super::batch::Length;
use super::proto::{Element, float};
use super::writer::{Value, Writer};

/// The tanh form of GELU is `x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x³)`. The first is `2 sqrt(2 / π)`.
const GELU_LINEAR: f32 = 1.595_769_2;
const GELU_CUBIC: f32 = 0.044715 * GELU_LINEAR;

/// Writes a function whose result has this shape, unless it has no ONNX form.
pub fn translate<'w>(w: &'w Writer, function: Function, inputs: &[Value<'w>], shape: &[Length]) -> Option<Value<'w>> {
    Some(match (function, inputs) {
        (Function::Fill(Real(value)), []) => w.number(value).with("Expand", w.lengths(shape)),
        (Function::Copy, &[x]) => x,
        (Function::FromIndex, &[x]) => x.cast(Element::Float),
        (Function::ToIndex, &[x]) => to_index(x),
        (Function::Unary(function), &[x]) => unary(function, x),
        (Function::Binary(function), &[a, b]) => binary(function, a, b),
        (Function::Select, &[test, yes, no]) => test.cast(Element::Float).with_number("Equal", 0.0).select(no, yes),
        _ => return None,
    })
}

fn unary(function: Unary, x: Value) -> Value {
    let w = x.writer;
    let gated = |argument| x.with("Mul", Value::apply(argument, "Sigmoid"));
    match function {
        Unary::Affine(Real(factor), Real(offset)) => affine(x, factor, offset),
        Unary::Abs => x.apply("Abs"),
        Unary::Exp => x.apply("Exp"),
        Unary::Ln => x.apply("Log"),
        Unary::Sqrt => x.apply("Sqrt"),
        Unary::Pow(Real(exponent)) => x.with_number("Pow", exponent),
        Unary::Sin => x.apply("Sin"),
        Unary::Cos => x.apply("Cos"),
        Unary::Tanh => x.apply("Tanh"),
        Unary::Sigmoid => x.apply("Sigmoid"),
        Unary::Softplus => x.apply("Softplus"),
        Unary::Relu => x.apply("Relu"),
        Unary::LeakyRelu(Real(slope)) => x.node("LeakyRelu", &[float("alpha", slope)]),
        Unary::Gelu => {
            // In the order that runtimes know, and fuse.
            let gate = x.with_number("Div", SQRT_2).apply("Erf").with_number("Add", 1.0);
            x.with_number("Mul", 0.5).with("Mul", gate)
        }
        Unary::GeluTanh => gated(x.with("Mul", affine(x.with("Mul", x), GELU_CUBIC, GELU_LINEAR))),
        Unary::Silu => gated(x),
        Unary::Clamp(Real(low), Real(high)) => w.apply("Clip", &[x, w.number(low), w.number(high)]),
        Unary::Flush(Real(least)) => x.apply("Abs").with_number("Less", least).select(w.number(0.0), x),
    }
}

fn binary<'w>(function: Binary, a: Value<'w>, b: Value<'w>) -> Value<'w> {
    match function {
        Binary::Add => a.with("Add", b),
        Binary::Sub => a.with("Sub", b),
        Binary::Mul => a.with("Mul", b),
        Binary::Div => a.with("Div", b),
        Binary::Maximum => a.with("Max", b),
        Binary::Minimum => a.with("Min", b),
        Binary::Equal => a.with("Equal", b).cast(Element::Float),
        Binary::Greater => a.with("Greater", b).cast(Element::Float),
        Binary::Blend(Real(share), Real(other_share)) => affine(a, share, 0.0).with("Add", affine(b, other_share, 0.0)),
    }
}

pub fn affine(x: Value, factor: f32, offset: f32) -> Value {
    let scaled = if factor == 1.0 { x } else { x.with_number("Mul", factor) };
    if offset == 0.0 { scaled } else { scaled.with_number("Add", offset) }
}

/// ONNX leaves the cast of NaN and of numbers out of range undefined, so neither reaches it.
fn to_index(x: Value) -> Value {
    const BEYOND: f32 = 4_294_967_296.0;
    let fits = x.with_number("Less", BEYOND);
    let index = fits.select(x, x.writer.number(0.0)).apply("Relu").cast(Element::Int64);
    fits.select(index, x.writer.integers(&[], [u32::MAX.into()]))
}
