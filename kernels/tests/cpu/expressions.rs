//! Expressions and sweeps against the interpreter.

use tare_kernels::{
    Binary, DType, Expression, Formula, Function, Instruction, Kernel, Operand, Real, Reduction, Sweep, Unary,
};

use crate::formulas::{random_expression, random_plain_expression};
use crate::harness::{Argument, Random, expect, floats, input, output, run};
use crate::interpreter::{CONTROL, interpret, offsets, span};

/// Random inputs for an expression, and what it should make of them.
pub struct Case {
    pub expression: Expression,
    pub arguments: Vec<Argument>,
    expected: Vec<Vec<f64>>,
}

impl Case {
    /// `values` makes the inputs. An output takes the memory of the input that `overwrite` names for it.
    pub fn new(
        expression: Expression,
        mut values: impl FnMut(usize, DType) -> Vec<f32>,
        mut overwrite: impl FnMut(Vec<usize>) -> Option<usize>,
    ) -> Self {
        let Expression { formula, shape, operands, .. } = &expression;
        let is_drawn = |at| formula.instructions.iter().any(|it| matches!(it, Instruction::Draw(it, _) if *it == at));
        let mut inputs = Vec::new();
        let mut arguments = Vec::new();
        for (at, operand) in operands[..formula.inputs].iter().enumerate() {
            let values = values(span(shape, operand), operand.dtype);
            inputs.push(values.iter().copied().map(f64::from).collect());
            arguments.push(match operand.dtype {
                _ if is_drawn(at) => input(&CONTROL.words().map(f32::from_bits)),
                DType::U32 => Argument::Input(values.iter().flat_map(|&value| (value as u32).to_ne_bytes()).collect()),
                _ => input(&values),
            });
        }
        let mut taken = Vec::new();
        for (at, operand) in operands[formula.inputs..].iter().enumerate() {
            let mut free = Kernel::Expression(expression.clone()).overwritable_inputs(at);
            free.retain(|input| !is_drawn(*input) && !taken.contains(input));
            let choice = overwrite(free);
            taken.extend(choice);
            arguments.push(choice.map_or(output(span(shape, operand)), Argument::InPlace));
        }
        Self { expected: interpret(&expression, &inputs), expression, arguments }
    }

    pub fn random(expression: Expression, random: &mut Random) -> Self {
        let choices = &mut Random::new(random.size(0, 1 << 20) as u64);
        let values = |len, dtype| {
            let mut values = random.integers(len);
            match dtype {
                DType::U32 => values.iter_mut().for_each(|value| *value = value.abs()),
                _ if len > 50 && random.size(0, 9) == 0 => values[random.size(0, len - 1)] = f32::NAN,
                _ => {}
            }
            values
        };
        Self::new(expression, values, |free| (!free.is_empty() && choices.size(0, 3) > 0).then(|| choices.pick(&free)))
    }

    /// `allowance` gives the error that a right value may have.
    pub fn check(&self, outputs: &[Vec<u8>], allowance: impl Fn(f64) -> f64, context: &str) {
        let Expression { formula, shape, operands, .. } = &self.expression;
        assert_eq!(outputs.len(), self.expected.len());
        for (which, operand) in operands[formula.inputs..].iter().enumerate() {
            let stored = floats(&outputs[which]);
            for (at, &expected) in offsets(shape, &operand.strides).into_iter().zip(&self.expected[which]) {
                let actual: f64 =
                    if operand.dtype == DType::U32 { stored[at].to_bits().into() } else { stored[at].into() };
                let is_close = expected.is_finite() && f64::abs(actual - expected) <= allowance(expected);
                let is_same = actual == f64::from(expected as f32) || actual.is_nan() && expected.is_nan();
                assert!(is_close || is_same, "output {which} at {at} is {actual:e}, not {expected:e}: {context}");
            }
        }
    }

    pub fn run(&self, allowance: impl Fn(f64) -> f64) {
        let kernel = Kernel::Expression(self.expression.clone());
        run(&kernel, &self.arguments, |outputs, context| self.check(outputs, &allowance, context));
    }
}

/// A sweep, its arguments, and a case for each of its expressions.
pub fn random_sweep(random: &mut Random, count: usize) -> (Kernel, Vec<Argument>, Vec<Case>) {
    let expression = random_plain_expression(random);
    let inputs = expression.formula.inputs;
    let lens: Vec<_> = (0..count).map(|_| random.pick(&[1, 1, 7, 7, 16, 100, 1024, 4099, 20_000])).collect();
    let case = |&len: &usize| Case::random(Expression { shape: vec![len], ..expression.clone() }, random);
    let cases: Vec<_> = lens.iter().map(case).collect();
    let mut arguments: Vec<_> = cases.iter().flat_map(|case| &case.arguments[..inputs]).cloned().collect();
    for (index, case) in cases.iter().enumerate() {
        arguments.extend(case.arguments[inputs..].iter().map(|argument| match argument {
            Argument::InPlace(input) => Argument::InPlace(index * inputs + input),
            other => other.clone(),
        }));
    }
    let single = expression.operands[..inputs].iter().map(|operand| operand.strides == [0]).collect();
    (Kernel::Sweep(Sweep { formula: expression.formula, single, lens }), arguments, cases)
}

#[test]
fn random_expressions_are_exact() {
    for seed in 0..300 {
        let random = &mut Random::new(seed);
        Case::random(random_expression(random), random).run(|_| 0.0);
    }
}

#[test]
fn random_sweeps_are_exact() {
    for seed in 0..60 {
        let (kernel, arguments, cases) = random_sweep(&mut Random::new(seed), 1 + seed as usize % 9);
        run(&kernel, &arguments, |outputs, context| {
            for (case, outputs) in cases.iter().zip(outputs.chunks(outputs.len() / cases.len())) {
                case.check(outputs, |_| 0.0, context);
            }
        });
    }
}

#[test]
fn an_optimizer_steps_in_place() {
    let binary = |function, a, b| Instruction::Apply(Function::Binary(function), vec![a, b]);
    let unary = |function, x| Instruction::Apply(Function::Unary(function), vec![x]);
    // The weight, the two moments, the gradient and the rate.
    let mut instructions: Vec<_> = (0..5).map(Instruction::Load).collect();
    instructions.extend([
        binary(Binary::Blend(Real(0.75), Real(0.25)), 1, 3),
        unary(Unary::Flush(Real(1e-32)), 5),
        unary(Unary::Pow(Real(2.0)), 3),
        binary(Binary::Blend(Real(0.875), Real(0.125)), 2, 7),
        unary(Unary::Sqrt, 8),
        unary(Unary::Affine(Real(2.0), Real(0.5)), 9),
        binary(Binary::Div, 6, 10),
        binary(Binary::Mul, 4, 11),
        binary(Binary::Sub, 0, 12),
    ]);
    let expression = Expression {
        formula: Formula { inputs: 5, instructions, results: vec![13, 6, 8] }.into(),
        shape: vec![200_011],
        folded: vec![false],
        operands: [1, 1, 1, 1, 0, 1, 1, 1].map(|stride| Operand { dtype: DType::F32, strides: vec![stride] }).into(),
    };
    let random = &mut Random::new(1);
    let values = |len, _| random.reals(len).into_iter().map(f32::abs).collect();
    Case::new(expression, values, |free| free.first().copied()).run(|_| 5e-7);
}

#[test]
fn a_norm_and_its_slope_read_each_channels_own_numbers() {
    let binary = |function, a, b| Instruction::Apply(Function::Binary(function), vec![a, b]);
    let clamp = Unary::Clamp(Real(0.0), Real(6.0));
    // The input, the gradient, the mean, the scale and the bias.
    let mut instructions: Vec<_> = (0..5).map(Instruction::Load).collect();
    instructions.extend([
        binary(Binary::Sub, 0, 2),
        binary(Binary::Mul, 5, 3),
        binary(Binary::Add, 6, 4),
        Instruction::Apply(Function::Slope(clamp), vec![1, 7]),
        Instruction::Apply(Function::Unary(clamp), vec![7]),
    ]);
    let random = &mut Random::new(2);
    for channels in [3, 16, 24, 96, 100, 144, 1040, 1600] {
        let rows = 150_000 / channels;
        // With numbers for all rows, and for each of many small samples.
        for (shape, whole, vector) in [
            (vec![rows, channels], vec![channels, 1], vec![0, 1]),
            (vec![rows / 8, 8, channels], vec![8 * channels, channels, 1], vec![channels, 0, 1]),
        ] {
            let strides = [&whole, &whole, &vector, &vector, &vector, &whole, &whole];
            let expression = Expression {
                formula: Formula { inputs: 5, instructions: instructions.clone(), results: vec![8, 9] }.into(),
                folded: vec![false; shape.len()],
                shape,
                operands: strides.map(|strides| Operand { dtype: DType::F32, strides: strides.clone() }).into(),
            };
            Case::random(expression, random).run(|_| 0.0);
        }
    }
}

#[test]
fn long_sums_lose_nothing() {
    let len = 1 << 20;
    for inner in [1, 2] {
        let instructions = vec![Instruction::Load(0), Instruction::Fold(Reduction::Sum(Real(1.0)), 0)];
        let formula = Formula { inputs: 1, instructions, results: vec![1] }.into();
        let operands =
            [[inner, 1], [0, 1]].map(|strides| Operand { dtype: DType::F32, strides: strides[..inner].into() });
        let expression = Expression {
            formula,
            shape: [len, inner][..inner].into(),
            folded: [true, false][..inner].into(),
            operands: operands.into(),
        };
        let arguments = [input(&vec![0.1; inner * len]), output(inner)];
        expect(&Kernel::Expression(expression), &arguments, &[&vec![0.1 * len as f64; inner]], 1e-7);
    }
}
