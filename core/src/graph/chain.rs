//! What the operations on elements compute, as instructions of a formula.

use std::collections::HashMap;
use std::sync::Arc;

use tare_kernels::{Binary, Formula, Function, Instruction, Real, Reduction, Register, Unary};

use super::{Chain, Fold, Op};

/// An input of an operation that is being added to a formula.
#[derive(Clone, Copy)]
pub(crate) enum Argument {
    /// One of the formula's own.
    Input(usize),
    Register(Register),
}

/// A formula in the making. An instruction that it already has is not added again.
#[derive(Default)]
pub(crate) struct Composer {
    instructions: Vec<Instruction>,
    known: HashMap<Instruction, Register>,
    coefficients: Vec<usize>,
}

impl Composer {
    /// The most instructions that [`add`](Self::add) makes of an operation, apart from loading its inputs.
    pub fn most_instructions(op: &Op) -> usize {
        match op {
            Op::Softmax { .. } => 7,
            Op::Dropout(..) => 4,
            Op::Standardize(_) => 6,
            _ => 1,
        }
    }

    /// Adds an operation that [`Op::joins_chains`], whose first input has `shape`, and gives its result.
    pub fn add(&mut self, op: &Op, arguments: &[Argument], shape: &[usize]) -> Register {
        match (op, arguments) {
            (Op::Map(function), _) => {
                let registers = arguments.iter().map(|&argument| self.value(argument)).collect();
                self.push(Instruction::Apply(*function, registers))
            }
            (Op::Draw(draw), &[Argument::Input(counter)]) => self.push(Instruction::Draw(counter, *draw)),
            (Op::Dropout(draw, factor), &[x, Argument::Input(counter)]) => {
                let kept = self.push(Instruction::Draw(counter, *draw));
                let x = self.value(x);
                let scaled = self.unary(Unary::Affine(*factor, Real(0.0)), x);
                let zero = self.push(Instruction::Apply(Function::Fill(Real(0.0)), Vec::new()));
                self.push(Instruction::Apply(Function::Select, vec![kept, scaled, zero]))
            }
            (Op::Standardize(epsilon), &[x, mean, variance, weight, bias]) => {
                self.standardize(x, [mean, variance, weight, bias], *epsilon)
            }
            (Op::Fold(fold, axes), &[x]) => {
                let count: usize = axes.iter().map(|&axis| shape[axis]).product();
                let reduction = match fold {
                    Fold::Sum => Reduction::Sum(Real(1.0)),
                    Fold::Mean => Reduction::Sum(Real((1.0 / count as f64) as f32)),
                    Fold::Max => Reduction::Max,
                    Fold::ArgMax => Reduction::ArgMax,
                };
                let x = self.value(x);
                self.push(Instruction::Fold(reduction, x))
            }
            (Op::Softmax { log, .. }, &[x]) => self.softmax(x, *log),
            _ => unreachable!("{op:?} is no work on elements"),
        }
    }

    /// Adds a whole formula, whose inputs are at these places among its own, and gives that one's results.
    pub fn include(&mut self, formula: &Formula, places: &[usize]) -> Vec<Register> {
        let mut registers: Vec<Register> = Vec::new();
        for mut instruction in formula.instructions.iter().cloned() {
            match &mut instruction {
                Instruction::Load(input) | Instruction::Draw(input, _) => *input = places[*input],
                Instruction::Apply(_, arguments) => arguments.iter_mut().for_each(|it| *it = registers[*it]),
                Instruction::Fold(_, argument) => *argument = registers[*argument],
            }
            registers.push(self.push(instruction));
        }
        formula.results.iter().map(|&result| registers[result]).collect()
    }

    pub fn finish(self, inputs: usize, results: Vec<Register>, shape: &[usize], folded: &[usize]) -> Chain {
        let formula = Arc::new(Formula { inputs, instructions: self.instructions, results });
        Chain { formula, shape: shape.to_vec(), folded: folded.to_vec(), coefficients: self.coefficients }
    }

    fn standardize(&mut self, x: Argument, vectors: [Argument; 4], epsilon: Real) -> Register {
        let input = |vector| if let Argument::Input(place) = vector { Some(place) } else { None };
        self.coefficients.extend(vectors.into_iter().filter_map(input));
        let x = self.value(x);
        let [mean, variance, weight, bias] = vectors.map(|vector| self.value(vector));
        let padded = self.unary(Unary::Affine(Real(1.0), epsilon), variance);
        let inverse_deviation = self.unary(Unary::Pow(Real(-0.5)), padded);
        let scale = self.binary(Binary::Mul, inverse_deviation, weight);
        let centred = self.binary(Binary::Sub, x, mean);
        let scaled = self.binary(Binary::Mul, centred, scale);
        self.binary(Binary::Add, scaled, bias)
    }

    fn softmax(&mut self, x: Argument, log: bool) -> Register {
        let x = self.value(x);
        let largest = self.push(Instruction::Fold(Reduction::Max, x));
        let shifted = self.binary(Binary::Sub, x, largest);
        let weights = self.unary(Unary::Exp, shifted);
        let total = self.push(Instruction::Fold(Reduction::Sum(Real(1.0)), weights));
        if log {
            let offset = self.unary(Unary::Ln, total);
            return self.binary(Binary::Sub, shifted, offset);
        }
        let inverse = self.unary(Unary::Pow(Real(-1.0)), total);
        self.binary(Binary::Mul, weights, inverse)
    }

    fn unary(&mut self, function: Unary, x: Register) -> Register {
        self.push(Instruction::Apply(Function::Unary(function), vec![x]))
    }

    fn binary(&mut self, function: Binary, a: Register, b: Register) -> Register {
        self.push(Instruction::Apply(Function::Binary(function), vec![a, b]))
    }

    fn value(&mut self, argument: Argument) -> Register {
        match argument {
            Argument::Input(input) => self.push(Instruction::Load(input)),
            Argument::Register(register) => register,
        }
    }

    fn push(&mut self, instruction: Instruction) -> Register {
        *self.known.entry(instruction).or_insert_with_key(|instruction| {
            self.instructions.push(instruction.clone());
            self.instructions.len() - 1
        })
    }
}

impl Op {
    /// Whether it can be a part of a [`Chain`].
    pub(crate) fn joins_chains(&self) -> bool {
        self.is_elementwise() || matches!(self, Self::Fold(..) | Self::Softmax { .. })
    }

    /// The axes that it folds, if it is of a kind that does.
    pub(crate) fn folded_axes(&self) -> Option<&[usize]> {
        match self {
            Self::Fold(_, axes) => Some(axes),
            Self::Softmax { axis, .. } => Some(std::slice::from_ref(axis)),
            _ => None,
        }
    }
}

impl Chain {
    /// The chain of one operation that [`Op::joins_chains`], which runs over `shape`.
    pub(crate) fn of(op: &Op, inputs: usize, shape: &[usize]) -> Self {
        let mut composer = Composer::default();
        let arguments: Vec<_> = (0..inputs).map(Argument::Input).collect();
        let result = composer.add(op, &arguments, shape);
        composer.finish(inputs, vec![result], shape, op.folded_axes().unwrap_or_default())
    }
}
