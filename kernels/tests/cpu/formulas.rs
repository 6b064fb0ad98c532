//! Random expressions on small integers, whose results are exact in any order of evaluation.

use tare_kernels::{
    Binary, DType, Distribution, Draw, Expression, Formula, Function, Instruction, Operand, Real, Reduction, Register,
    Unary,
};

use crate::harness::Random;

/// Arguments and terms stay within these, so that products, and the longest sums, stay within 24 bits.
const LARGEST_ARGUMENT: f32 = 2000.0;
const LARGEST_TERM: f32 = 20.0;
const MOST_ELEMENTS: usize = 150_000;

#[derive(Clone, Copy)]
struct Value {
    register: Register,
    is_narrow: bool,
    /// No element is larger.
    bound: f32,
}

struct Builder<'a> {
    random: &'a mut Random,
    shape: Vec<usize>,
    folded: Vec<bool>,
    instructions: Vec<Instruction>,
    operands: Vec<Operand>,
    values: Vec<Value>,
    /// Whether it is for a sweep: no folds, draws or indices.
    is_plain: bool,
}

impl Builder<'_> {
    /// Mostly dense and in order, but also transposed or with gaps. They are 0 where `repeats`.
    fn strides(&mut self, repeats: &[bool]) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.shape.len()).rev().filter(|&axis| !repeats[axis]).collect();
        let style = if self.is_plain { 2 } else { self.random.size(0, 7) };
        if style == 0 && !order.is_empty() {
            let other = self.random.size(0, order.len() - 1);
            order.swap(0, other);
        }
        let mut strides = vec![0; self.shape.len()];
        let mut stride = 1;
        for axis in order {
            stride += usize::from(style == 1 && self.random.flag());
            strides[axis] = stride;
            stride *= self.shape[axis];
        }
        strides
    }

    fn push(&mut self, instruction: Instruction, is_narrow: bool) -> Value {
        self.instructions.push(instruction);
        Value { register: self.instructions.len() - 1, is_narrow, bound: 3.0 }
    }

    fn apply(&mut self, function: Function, arguments: &[Value]) -> Value {
        let registers = arguments.iter().map(|value| value.register).collect();
        let value = self.push(Instruction::Apply(function, registers), arguments.iter().all(|value| value.is_narrow));
        let largest = arguments.iter().map(|value| value.bound).fold(value.bound, f32::max);
        let bound = match function {
            Function::Binary(Binary::Mul) | Function::Unary(Unary::Pow(_)) | Function::Slope(Unary::Pow(_)) => {
                2.0 * largest * largest
            }
            _ => 3.0 * largest,
        };
        Value { bound, ..value }
    }

    /// Clamps only where it must, since a clamp ends a chain of cheap functions.
    fn within(&mut self, most: f32, value: Value) -> Value {
        if value.bound <= most {
            return value;
        }
        let clamp = Function::Unary(Unary::Clamp(Real(-LARGEST_TERM), Real(LARGEST_TERM)));
        Value { bound: LARGEST_TERM, ..self.apply(clamp, &[value]) }
    }

    fn input(&mut self) -> Value {
        let broadcasts = self.random.size(0, 2) == 0;
        let repeats: Vec<_> = self.shape.iter().map(|_| broadcasts && self.random.flag()).collect();
        let is_narrow = self.folded.iter().zip(&repeats).all(|(folded, repeats)| !folded || *repeats);
        let kind = if self.is_plain { 2 } else { self.random.size(0, 7) };
        let input = self.operands.len();
        let strides = self.strides(&repeats);
        self.operands.push(Operand { dtype: if kind == 0 { DType::U32 } else { DType::F32 }, strides });
        if kind == 1 {
            let distribution = Distribution::AtLeast { threshold: 1 << 30 };
            let draw = Draw { distribution, stream: input as u32, sample_len: 1001 };
            return self.push(Instruction::Draw(input, draw), is_narrow);
        }
        let value = self.push(Instruction::Load(input), is_narrow);
        if kind == 0 { self.apply(Function::FromIndex, &[value]) } else { value }
    }

    /// Usually the latest, so that chains form.
    fn earlier(&mut self) -> Value {
        if self.random.flag() { self.values[self.values.len() - 1] } else { self.random.pick(&self.values) }
    }

    fn operation(&mut self) -> Value {
        let mut arguments = [self.earlier(), self.random.pick(&self.values), self.earlier()];
        arguments.swap(0, self.random.size(0, 1));
        if !self.is_plain && self.random.size(0, 4) == 0 {
            let reduction = self.random.pick(&[Reduction::Sum(Real(1.0)), Reduction::Sum(Real(-2.0)), Reduction::Max]);
            let terms = self.within(LARGEST_TERM, arguments[0]);
            return Value { bound: f32::MAX, ..self.push(Instruction::Fold(reduction, terms.register), true) };
        }
        let kinked = self.random.pick(&[Unary::Abs, Unary::Relu, Unary::Flush(Real(2.0)), Unary::Pow(Real(2.0))]);
        let rare = self.random.pick(&[Binary::Maximum, Binary::Minimum, Binary::Equal, Binary::Greater]);
        let blend = Binary::Blend(Real(2.0), Real(self.random.pick(&[-1.0, 1.0])));
        let common = self.random.pick(&[Binary::Add, Binary::Sub, Binary::Mul, blend]);
        let plain = self.random.pick(&[Function::Copy, Function::Fill(Real(3.0)), Function::Select]);
        let function = self.random.pick(&[
            plain,
            Function::Unary(Unary::Affine(Real(-1.0), Real(2.0))),
            Function::Unary(kinked),
            Function::Slope(kinked),
            Function::Binary(rare),
            Function::Binary(common),
            Function::Binary(common),
            Function::Binary(common),
        ]);
        self.apply(function, &arguments[..function.arity()])
    }

    /// Drops what leads to no result.
    fn finish(self, mut results: Vec<Register>, outputs: Vec<Operand>) -> Expression {
        let mut needed: Vec<_> = (0..self.instructions.len()).map(|register| results.contains(&register)).collect();
        let mut instructions = self.instructions;
        for register in (0..instructions.len()).rev() {
            if needed[register] {
                arguments(&mut instructions[register]).iter().for_each(|&argument| needed[argument] = true);
            }
        }
        let renumber = |register: &mut Register| *register = needed[..*register].iter().filter(|&&is| is).count();
        instructions.iter_mut().flat_map(arguments).chain(&mut results).for_each(renumber);
        let instructions = instructions.into_iter().zip(&needed).filter_map(|(it, is)| is.then_some(it)).collect();
        let formula = Formula { inputs: self.operands.len(), instructions, results }.into();
        Expression { formula, shape: self.shape, folded: self.folded, operands: [self.operands, outputs].concat() }
    }

    fn build(mut self) -> Expression {
        let most = self.random.pick(&[4, 12, 30, Formula::MAX_INSTRUCTIONS - 12]);
        let mut unbounded = Vec::new();
        while self.instructions.len() < most {
            let has_room = self.operands.len() < Formula::MAX_OPERANDS - 4;
            if self.values.is_empty() || has_room && self.random.size(0, 3) == 0 {
                let value = self.input();
                self.values.push(value);
            } else {
                let value = self.operation();
                let bounded = self.within(LARGEST_ARGUMENT, value);
                unbounded.push(value);
                self.values.push(bounded);
            }
        }
        self.values.extend(unbounded);
        let mut results = Vec::new();
        let mut outputs = Vec::new();
        for _ in 0..self.random.size(1, 4) {
            let mut value = self.earlier();
            let mut dtype = DType::U32;
            match self.random.size(0, 9) {
                0 if !self.is_plain => value = self.apply(Function::ToIndex, &[value]),
                1 | 2 if self.folded.iter().filter(|&&is| is).count() <= 1 && !self.is_plain => {
                    value = self.push(Instruction::Fold(Reduction::ArgMax, value.register), true);
                }
                _ => dtype = DType::F32,
            }
            let is_narrow = value.is_narrow && self.random.size(0, 5) > 0;
            let repeats: Vec<_> = self.folded.iter().map(|&folded| folded && is_narrow).collect();
            results.push(value.register);
            outputs.push(Operand { dtype, strides: self.strides(&repeats) });
        }
        self.finish(results, outputs)
    }
}

fn arguments(instruction: &mut Instruction) -> &mut [Register] {
    match instruction {
        Instruction::Apply(_, arguments) => arguments,
        Instruction::Fold(_, argument) => std::slice::from_mut(argument),
        _ => &mut [],
    }
}

fn build(random: &mut Random, shape: Vec<usize>, folded: Vec<bool>, is_plain: bool) -> Expression {
    Builder { random, shape, folded, instructions: vec![], operands: vec![], values: vec![], is_plain }.build()
}

pub fn random_expression(random: &mut Random) -> Expression {
    let rank = random.pick(&[1, 2, 2, 2, 3, 3, 4, 5]);
    let sizes = [2, 3, 4, 8, 10, 16, 33, 64, 128, 300, 1000, 2052, 5001, 70_000];
    let mut shape = vec![MOST_ELEMENTS + 1];
    while shape.iter().fold(1, |len: usize, &size| len.saturating_mul(size)) > MOST_ELEMENTS {
        shape = (0..rank).map(|_| if rank == 1 && random.size(0, 9) == 0 { 1 } else { random.pick(&sizes) }).collect();
    }
    let folded = (0..rank).map(|_| random.size(0, 4) < 2).collect();
    build(random, shape, folded, false)
}

/// An expression of one axis that a sweep could hold.
pub fn random_plain_expression(random: &mut Random) -> Expression {
    build(random, vec![2], vec![false], true)
}
