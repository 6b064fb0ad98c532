//! The accuracy of each function, from the tails to the infinities.

use tare_kernels::{
    Binary, DType, Distribution, Draw, Expression, Formula, Function, Instruction, Kernel, Operand, Real, Unary,
};

use crate::expressions::Case;
use crate::harness::{Random, floats, input, output, run};

/// A function, and the error that it may have.
pub struct Accuracy {
    pub case: Case,
    /// As a multiple of `f32::EPSILON` times the right value,
    relative: f64,
    /// or times this, where terms cancel.
    floor: f64,
}

impl Accuracy {
    pub fn allowance(&self, expected: f64) -> f64 {
        self.relative * f64::from(f32::EPSILON) * expected.abs().max(self.floor)
    }
}

fn dense(formula: Formula, len: usize) -> Expression {
    let operands = vec![Operand { dtype: DType::F32, strides: vec![1] }; formula.inputs + 1];
    Expression { formula: formula.into(), shape: vec![len], folded: vec![false], operands }
}

fn points() -> Vec<f32> {
    let random = &mut Random::new(1);
    let mut points = vec![0.0, 1.0, 1e-40, 88.7, 88.8, 103.0, 1e5, f32::INFINITY, f32::NAN];
    for scale in [1e-10, 1e-3, 0.5, 2.0, 6.0, 15.0, 110.0, 1e10] {
        points.extend(random.reals(400).iter().map(|point| point * scale));
    }
    points.iter().flat_map(|&point| [point, -point]).collect()
}

fn unaries() -> impl Iterator<Item = Unary> {
    use Unary::*;
    let plain = [Abs, Exp, Ln, Sqrt, Sin, Cos, Tanh, Sigmoid, Softplus, Relu, Gelu, Silu, GeluTanh];
    let set = [Affine(Real(0.5), Real(3.0)), LeakyRelu(Real(0.1)), Clamp(Real(-1.0), Real(2.0)), Flush(Real(1e-32))];
    let powers = [0.0, 1.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 1.25].map(|power| Pow(Real(power)));
    plain.into_iter().chain(set).chain(powers)
}

pub fn accuracies() -> Vec<Accuracy> {
    use Binary::*;
    let binaries = [Add, Sub, Mul, Div, Maximum, Minimum, Equal, Greater, Blend(Real(0.5), Real(-2.0))];
    let functions = unaries().flat_map(|unary| [Function::Unary(unary), Function::Slope(unary)]);
    let points = points();
    let mut accuracies = Vec::new();
    for function in functions.chain(binaries.map(Function::Binary)) {
        let mut first = points.clone();
        first.rotate_left(3);
        if let Function::Slope(_) = function {
            first.fill(-0.5);
        }
        let mut inputs = [first, points.clone()].into_iter().skip(2 - function.arity());
        let case = Case::new(dense(Formula::of(function), points.len()), |_, _| inputs.next().unwrap(), |_| None);
        let (relative, floor) = match function {
            Function::Slope(Unary::GeluTanh | Unary::Silu) => (16.0, 1.0),
            Function::Unary(Unary::GeluTanh) | Function::Slope(Unary::Gelu | Unary::Tanh) => (4.0, 1.0),
            // A subnormal factor has few bits.
            Function::Unary(Unary::Gelu | Unary::Silu) => (4.0, 100.0 * f64::from(f32::MIN_POSITIVE)),
            _ => (2.0, f32::MIN_POSITIVE.into()),
        };
        accuracies.push(Accuracy { case, relative, floor });
    }
    for (distribution, relative) in [(Distribution::Uniform, 0.0), (Distribution::Normal, 20.0)] {
        let instructions = vec![Instruction::Draw(0, Draw { distribution, stream: 3, sample_len: 77 })];
        let expression = dense(Formula { inputs: 1, instructions, results: vec![0] }, 5000);
        accuracies.push(Accuracy {
            case: Case::new(expression, |len, _| vec![0.0; len], |_| None),
            relative,
            floor: 1.0,
        });
    }
    accuracies
}

#[test]
fn functions_are_within_a_few_units_in_the_last_place() {
    for accuracy in accuracies() {
        accuracy.case.run(|expected| accuracy.allowance(expected));
    }
}

#[test]
fn a_value_rounds_alike_wherever_it_lies() {
    // The period shares no factor with a line or a tile, and the last line is short.
    let period = Random::new(2).reals(7);
    let x = period.repeat(601);
    for unary in unaries() {
        let kernel = Kernel::Expression(dense(Formula::of(Function::Unary(unary)), x.len()));
        run(&kernel, &[input(&x), output(x.len())], |outputs, context| {
            let y = floats(&outputs[0]);
            assert!(y.iter().zip(&y[period.len()..]).all(|(a, b)| a.to_bits() == b.to_bits()), "{context}");
        });
    }
}
