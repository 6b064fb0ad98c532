//! What an expression means, in plain `f64` loops. An index is held as its value.

use std::f64::consts::{FRAC_1_SQRT_2, PI, TAU};

use tare_kernels::{
    Binary, Control, Distribution, Draw, Expression, Function, Instruction, Operand, Real, Reduction, Unary,
    random_bits,
};

/// What every draw is told.
pub const CONTROL: Control = Control { key: [8, 9], first_sample: 4, share: 1.0 };

fn wide(real: Real) -> f64 {
    real.0.into()
}

fn pick(condition: bool, yes: f64, no: f64) -> f64 {
    if condition { yes } else { no }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn normal_below(x: f64) -> f64 {
    0.5 * libm::erfc(-x * FRAC_1_SQRT_2)
}

fn gelu_gate(x: f64) -> f64 {
    sigmoid((8.0 / PI).sqrt() * (x + 0.044715 * x.powi(3)))
}

fn pow(x: f64, power: f64) -> f64 {
    // Roots differ from powers at negative zero and negative infinity.
    match power {
        0.5 | -0.5 => x.sqrt().powf(2.0 * power),
        -1.5 => pow(x, -0.5) / x,
        _ => x.powf(power),
    }
}

fn unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Affine(factor, offset) => x * wide(factor) + wide(offset),
        Unary::Abs => x.abs(),
        Unary::Exp => x.exp(),
        Unary::Ln => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Pow(power) => pow(x, wide(power)),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => sigmoid(x),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Relu => pick(x <= 0.0, 0.0, x),
        Unary::LeakyRelu(leak) => pick(x > 0.0, x, x * wide(leak)),
        Unary::Gelu => x * normal_below(x),
        Unary::Silu => x * sigmoid(x),
        Unary::Clamp(low, high) => x.clamp(wide(low), wide(high)),
        Unary::GeluTanh => x * gelu_gate(x),
        Unary::Flush(least) => pick(x.abs() < wide(least), 0.0, x),
    }
}

/// `x` is the function's result where its slope takes that.
fn slope(function: Unary, dy: f64, x: f64) -> f64 {
    match function {
        Unary::Affine(factor, _) => dy * wide(factor),
        Unary::Abs => pick(x > 0.0, dy, pick(x < 0.0, -dy, 0.0)),
        Unary::Exp => dy * x,
        Unary::Ln => dy / x,
        Unary::Sqrt => dy / (2.0 * x),
        Unary::Pow(power) => pick(power.0 == 0.0, 0.0, dy * wide(power) * pow(x, wide(power) - 1.0)),
        Unary::Sin => dy * x.cos(),
        Unary::Cos => -dy * x.sin(),
        Unary::Tanh => dy * (1.0 - x * x),
        Unary::Sigmoid => dy * (1.0 - x) * x,
        Unary::Softplus => dy * sigmoid(x),
        Unary::Relu => pick(x <= 0.0, 0.0, dy),
        Unary::LeakyRelu(leak) => pick(x > 0.0, dy, dy * wide(leak)),
        Unary::Gelu => dy * (normal_below(x) + x * (-0.5 * x * x).exp() / TAU.sqrt()),
        Unary::Silu => dy * sigmoid(x) * (1.0 + x * sigmoid(-x)),
        Unary::Clamp(low, high) => pick(wide(low) <= x && x <= wide(high), dy, 0.0),
        Unary::GeluTanh => dy * gelu_gate(x) * (1.0 + x * gelu_gate(-x) * (8.0 / PI).sqrt() * (1.0 + 0.134145 * x * x)),
        Unary::Flush(_) => dy,
    }
}

fn binary(function: Binary, a: f64, b: f64) -> f64 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Maximum => pick(a > b || a.is_nan(), a, b),
        Binary::Minimum => pick(a < b || a.is_nan(), a, b),
        Binary::Equal => f64::from(a == b),
        Binary::Greater => f64::from(a > b),
        Binary::Blend(p, q) => a * wide(p) + b * wide(q),
    }
}

fn apply(function: Function, argument: impl Fn(usize) -> f64) -> f64 {
    match function {
        Function::Fill(value) => wide(value),
        Function::Copy | Function::FromIndex => argument(0),
        Function::ToIndex => pick(argument(0).is_nan(), u32::MAX.into(), (argument(0) as u32).into()),
        Function::Unary(function) => unary(function, argument(0)),
        Function::Slope(function) => slope(function, argument(0), argument(1)),
        Function::Binary(function) => binary(function, argument(0), argument(1)),
        Function::Select => pick(argument(0) != 0.0, argument(1), argument(2)),
    }
}

fn draw(draw: Draw, offset: usize) -> f64 {
    let counter = (CONTROL.first_sample as usize * draw.sample_len + offset) as u64;
    let bits = |counter| random_bits(u64::from(CONTROL.key[1]) << 32 | u64::from(CONTROL.key[0]), draw.stream, counter);
    let uniform = |counter| f64::from(bits(counter) >> 8) / f64::from(1 << 24);
    match draw.distribution {
        Distribution::AtLeast { threshold } => f64::from(bits(counter) >= threshold),
        Distribution::Uniform => uniform(counter),
        Distribution::Normal => {
            (-2.0 * (1.0 - uniform(2 * counter)).ln()).sqrt() * (TAU * uniform(2 * counter + 1)).cos()
        }
    }
}

fn fold(reduction: Reduction, terms: &[f64]) -> f64 {
    let takes_lead = |best: usize, at: usize| !terms[best].is_nan() && (terms[at] > terms[best] || terms[at].is_nan());
    let best = (0..terms.len()).fold(0, |best, at| if takes_lead(best, at) { at } else { best });
    match reduction {
        Reduction::Sum(factor) => terms.iter().sum::<f64>() * wide(factor),
        Reduction::Max => terms[best],
        Reduction::ArgMax => best as f64,
    }
}

/// The offset of each element, in row-major order.
pub fn offsets(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![0], |outer, (&size, &stride)| {
        outer.iter().flat_map(|start| (0..size).map(move |at| start + at * stride)).collect()
    })
}

/// The elements from an operand's first to its last.
pub fn span(shape: &[usize], operand: &Operand) -> usize {
    1 + shape.iter().zip(&operand.strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
}

/// Each output's value at every element, in row-major order.
pub fn interpret(expression: &Expression, inputs: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let Expression { formula, shape, folded, operands } = expression;
    let mut run_strides = vec![0; shape.len()];
    let mut run_count = 1;
    for axis in (0..shape.len()).filter(|&axis| !folded[axis]) {
        run_strides[axis] = run_count;
        run_count *= shape[axis];
    }
    let runs = offsets(shape, &run_strides);
    let places = |input: usize| offsets(shape, &operands[input].strides).into_iter();
    let mut registers: Vec<Vec<f64>> = Vec::new();
    for instruction in &formula.instructions {
        registers.push(match *instruction {
            Instruction::Load(input) => places(input).map(|at| inputs[input][at]).collect(),
            Instruction::Draw(input, what) => places(input).map(|at| draw(what, at)).collect(),
            Instruction::Apply(function, ref arguments) => {
                (0..runs.len()).map(|at| apply(function, |which| registers[arguments[which]][at])).collect()
            }
            Instruction::Fold(reduction, argument) => {
                let mut terms = vec![Vec::new(); run_count];
                runs.iter().zip(&registers[argument]).for_each(|(&run, &term)| terms[run].push(term));
                let totals: Vec<_> = terms.iter().map(|terms| fold(reduction, terms)).collect();
                runs.iter().map(|&run| totals[run]).collect()
            }
        });
    }
    formula.results.iter().map(|&register| registers[register].clone()).collect()
}
