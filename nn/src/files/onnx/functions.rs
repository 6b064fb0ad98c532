//! The ONNX form of each elementwise function.

use std::f32::consts::SQRT_2;

use tare_core::Real;
use tare_core::graph::{Binary, Function, Unary};

use super::batch::Length;
use super::proto::{Element, float};
use super::writer::Writer;

/// The tanh form of GELU is `x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x³)`. The first is `2 sqrt(2 / π)`.
const GELU_LINEAR: f32 = 1.595_769_2;
const GELU_CUBIC: f32 = 0.044715 * GELU_LINEAR;

/// Writes a function whose result has this shape, unless it has no ONNX form.
pub fn translate(w: &mut Writer, function: Function, inputs: &[&str], shape: &[Length]) -> Option<String> {
    Some(match (function, inputs) {
        (Function::Fill(Real(value)), []) => {
            let value = w.number(value);
            w.expand(&value, shape)
        }
        (Function::Copy, &[x]) => x.into(),
        (Function::FromIndex, &[x]) => w.cast(x, Element::Float),
        (Function::ToIndex, &[x]) => to_index(w, x),
        (Function::Unary(function), &[x]) => unary(w, function, x),
        (Function::Binary(function), &[a, b]) => binary(w, function, a, b),
        (Function::Select, &[test, yes, no]) => {
            let test = w.cast(test, Element::Float);
            let is_zero = w.with_number("Equal", &test, 0.0);
            w.apply("Where", &[&is_zero, no, yes])
        }
        _ => return None,
    })
}

fn unary(w: &mut Writer, function: Unary, x: &str) -> String {
    match function {
        Unary::Affine(Real(factor), Real(offset)) => affine(w, x, factor, offset),
        Unary::Abs => w.apply("Abs", &[x]),
        Unary::Exp => w.apply("Exp", &[x]),
        Unary::Ln => w.apply("Log", &[x]),
        Unary::Sqrt => w.apply("Sqrt", &[x]),
        Unary::Pow(Real(exponent)) => w.with_number("Pow", x, exponent),
        Unary::Sin => w.apply("Sin", &[x]),
        Unary::Cos => w.apply("Cos", &[x]),
        Unary::Tanh => w.apply("Tanh", &[x]),
        Unary::Sigmoid => w.apply("Sigmoid", &[x]),
        Unary::Softplus => w.apply("Softplus", &[x]),
        Unary::Relu => w.apply("Relu", &[x]),
        Unary::LeakyRelu(Real(slope)) => w.node("LeakyRelu", &[x], &[float("alpha", slope)]),
        Unary::Gelu => {
            // In the order that runtimes know, and fuse.
            let scaled = w.with_number("Div", x, SQRT_2);
            let erf = w.apply("Erf", &[&scaled]);
            let gate = w.with_number("Add", &erf, 1.0);
            let half = w.with_number("Mul", x, 0.5);
            w.apply("Mul", &[&half, &gate])
        }
        Unary::GeluTanh => {
            let square = w.apply("Mul", &[x, x]);
            let factor = affine(w, &square, GELU_CUBIC, GELU_LINEAR);
            let argument = w.apply("Mul", &[x, &factor]);
            gated(w, x, &argument)
        }
        Unary::Silu => gated(w, x, x),
        Unary::Clamp(Real(low), Real(high)) => clamp(w, x, low, high),
        Unary::Flush(Real(least)) => {
            let size = w.apply("Abs", &[x]);
            let is_small = w.with_number("Less", &size, least);
            let zero = w.number(0.0);
            w.apply("Where", &[&is_small, &zero, x])
        }
    }
}

fn binary(w: &mut Writer, function: Binary, a: &str, b: &str) -> String {
    match function {
        Binary::Add => w.apply("Add", &[a, b]),
        Binary::Sub => w.apply("Sub", &[a, b]),
        Binary::Mul => w.apply("Mul", &[a, b]),
        Binary::Div => w.apply("Div", &[a, b]),
        Binary::Maximum => w.apply("Max", &[a, b]),
        Binary::Minimum => w.apply("Min", &[a, b]),
        Binary::Equal => comparison(w, "Equal", a, b),
        Binary::Greater => comparison(w, "Greater", a, b),
        Binary::Blend(Real(share), Real(other_share)) => blend(w, [a, b], [share, other_share]),
    }
}

pub fn affine(w: &mut Writer, x: &str, factor: f32, offset: f32) -> String {
    let scaled = if factor == 1.0 { x.into() } else { w.with_number("Mul", x, factor) };
    if offset == 0.0 { scaled } else { w.with_number("Add", &scaled, offset) }
}

pub fn blend(w: &mut Writer, terms: [&str; 2], shares: [f32; 2]) -> String {
    let first = affine(w, terms[0], shares[0], 0.0);
    let second = affine(w, terms[1], shares[1], 0.0);
    w.apply("Add", &[&first, &second])
}

/// `x * sigmoid(argument)`.
fn gated(w: &mut Writer, x: &str, argument: &str) -> String {
    let gate = w.apply("Sigmoid", &[argument]);
    w.apply("Mul", &[x, &gate])
}

fn clamp(w: &mut Writer, x: &str, low: f32, high: f32) -> String {
    let low = w.number(low);
    let high = w.number(high);
    w.apply("Clip", &[x, &low, &high])
}

fn comparison(w: &mut Writer, operator: &str, a: &str, b: &str) -> String {
    let holds = w.apply(operator, &[a, b]);
    w.cast(&holds, Element::Float)
}

/// ONNX leaves the cast of NaN and of numbers out of range undefined, so neither reaches it.
fn to_index(w: &mut Writer, x: &str) -> String {
    const BEYOND: f32 = 4_294_967_296.0;
    let fits = w.with_number("Less", x, BEYOND);
    let zero = w.number(0.0);
    let number = w.apply("Where", &[&fits, x, &zero]);
    let positive = w.apply("Relu", &[&number]);
    let index = w.cast(&positive, Element::Int64);
    let largest = w.integers(&[], [u32::MAX.into()]);
    w.apply("Where", &[&fits, &index, &largest])
}
