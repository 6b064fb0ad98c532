//! Each function as a CUDA expression, over those of `functions.cuh`.

use crate::{Binary, Function, Real, Unary};

/// The words that a kernel's `constants` hold.
#[derive(Default)]
pub(super) struct Constants(pub Vec<u64>);

impl Constants {
    /// Adds a word, and returns the text that reads it.
    pub fn word(&mut self, word: u64) -> String {
        self.0.push(word);
        format!("a.constants[{}]", self.0.len() - 1)
    }

    pub fn real(&mut self, value: f32) -> String {
        format!("real({})", self.word(value.to_bits().into()))
    }

    fn call(&mut self, name: &str, arguments: &[String], reals: &[Real]) -> String {
        let reals = reals.iter().map(|real| self.real(real.0));
        format!("{name}({})", arguments.iter().cloned().chain(reals).collect::<Vec<_>>().join(", "))
    }
}

pub(super) fn spell(function: Function, arguments: &[String], constants: &mut Constants) -> String {
    match function {
        Function::Fill(value) => constants.real(value.0),
        Function::Copy => arguments[0].clone(),
        Function::FromIndex => constants.call("from_index", arguments, &[]),
        Function::ToIndex => constants.call("to_index", arguments, &[]),
        Function::Slope(Unary::Pow(Real(0.0))) => "0.f".into(),
        Function::Slope(Unary::Pow(Real(exponent))) => {
            let lower = power(&arguments[1], exponent - 1.0, constants);
            format!("mul({}, mul({lower}, {}))", arguments[0], constants.real(exponent))
        }
        Function::Slope(Unary::Affine(factor, _)) => constants.call("mul", &arguments[..1], &[factor]),
        Function::Slope(Unary::Ln) => arguments.join(" / "),
        Function::Slope(Unary::Flush(_)) => arguments[0].clone(),
        Function::Unary(unary) => call_unary(unary, false, arguments, constants),
        Function::Slope(unary) => call_unary(unary, true, arguments, constants),
        Function::Binary(function) => binary(function, arguments, constants),
        Function::Select => format!("{} != 0 ? {} : {}", arguments[0], arguments[1], arguments[2]),
    }
}

fn binary(function: Binary, arguments: &[String], constants: &mut Constants) -> String {
    let mut call = |name, reals: &[Real]| constants.call(name, arguments, reals);
    match function {
        Binary::Add => call("add", &[]),
        Binary::Sub => call("sub", &[]),
        Binary::Mul => call("mul", &[]),
        Binary::Div => arguments.join(" / "),
        Binary::Maximum => call("maximum", &[]),
        Binary::Minimum => call("minimum", &[]),
        Binary::Equal => arguments.join(" == "),
        Binary::Greater => arguments.join(" > "),
        Binary::Blend(p, q) => call("blend", &[p, q]),
    }
}

/// A call of a function of one number, or of its slope. A slope that [`spell`] writes out has no name here.
fn call_unary(function: Unary, is_slope: bool, arguments: &[String], constants: &mut Constants) -> String {
    let mut call = |value, slope: &str, reals: &[Real]| {
        assert!(!is_slope || !slope.is_empty(), "the slope of {function:?} is not written out");
        constants.call(if is_slope { slope } else { value }, arguments, reals)
    };
    match function {
        Unary::Affine(factor, offset) => call("fmaf", "", &[factor, offset]),
        Unary::Abs => call("fabsf", "abs_slope", &[]),
        Unary::Exp => call("expf", "mul", &[]),
        Unary::Ln => call("logf", "", &[]),
        Unary::Sqrt => call("sqrtf", "sqrt_slope", &[]),
        Unary::Pow(exponent) => power(&arguments[0], exponent.0, constants),
        Unary::Sin => call("sine", "sine_slope", &[]),
        Unary::Cos => call("cosine", "cosine_slope", &[]),
        Unary::Tanh => call("tanhf", "tanh_slope", &[]),
        Unary::Sigmoid => call("sigmoid", "sigmoid_slope", &[]),
        Unary::Softplus => call("softplus", "softplus_slope", &[]),
        Unary::Relu => call("relu", "relu_slope", &[]),
        Unary::LeakyRelu(leak) => call("leaky_relu", "leaky_relu_slope", &[leak]),
        Unary::Gelu => call("gelu", "gelu_slope", &[]),
        Unary::Silu => call("silu", "silu_slope", &[]),
        Unary::Clamp(low, high) => call("clamp", "clamp_slope", &[low, high]),
        Unary::GeluTanh => call("gelu_tanh", "gelu_tanh_slope", &[]),
        Unary::Flush(least) => call("flush", "", &[least]),
    }
}

/// The common powers, and those of their slopes, take products and roots, as in PyTorch.
fn power(x: &str, exponent: f32, constants: &mut Constants) -> String {
    match exponent {
        1.0 => x.into(),
        2.0 => format!("mul({x}, {x})"),
        3.0 => format!("mul({x} * {x}, {x})"),
        0.5 => format!("sqrtf({x})"),
        -0.5 => format!("rsqrtf({x})"),
        -1.0 => format!("1 / {x}"),
        -1.5 => format!("rsqrtf({x}) / {x}"),
        -2.0 => format!("1 / ({x} * {x})"),
        _ => format!("power({x}, {})", constants.real(exponent)),
    }
}
