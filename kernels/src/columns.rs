//! Batch norm's kernels, and a bias's gradient, as expressions over `[rows, channels]`.

use crate::{
    Binary, DType, Expression, Formula, Function, Instruction, Kernel, Norm, Operand, Real, Reduction, Register, Unary,
};

/// An expression in the making, whose operands are some of a kernel's arguments.
pub(crate) struct Columns {
    shape: [usize; 2],
    formula: Formula,
    /// Each with its place among the arguments.
    inputs: Vec<(Operand, usize)>,
    outputs: Vec<(Operand, usize)>,
}

impl Columns {
    fn new(shape: [usize; 2]) -> Self {
        Self { shape, formula: Formula::default(), inputs: Vec::new(), outputs: Vec::new() }
    }

    /// That of one of the four kernels of a [`Norm`].
    pub fn of_norm(kernel: &Kernel, norm: &Norm) -> Self {
        let mut it = Self::new([norm.rows, norm.channels]);
        match kernel {
            Kernel::Moments(_) => it.moments(norm),
            Kernel::Normalize(_) => {
                let [_, _, y] = it.normalized(norm, 0);
                it.store(y, norm.dtype, true, 5);
            }
            _ => it.gradient(norm, matches!(kernel, Kernel::NormWeightGradient(_))),
        }
        it
    }

    /// `dy, mask? -> dbias`, where a ReLU's output is the mask, or else pooling's.
    pub fn of_bias(shape: [usize; 2], dtype: DType, mask: Option<DType>) -> Self {
        let mut it = Self::new(shape);
        let mut dy = it.load(0, dtype, true);
        if let Some(dtype) = mask {
            let mut passes = it.load(1, dtype, true);
            if dtype == DType::U8 {
                passes = it.unary(Unary::Affine(Real(-1.0), Real(crate::Conv::BLOCKED.into())), passes);
            }
            dy = it.apply(Function::Slope(Unary::Relu), &[dy, passes]);
        }
        let sum = it.sum(dy, 1.0);
        it.store(sum, DType::F32, false, 2);
        it
    }

    /// Values are measured from the first row, so that a large mean costs no digits.
    fn moments(&mut self, norm: &Norm) {
        let [x, origin] = [true, false].map(|is_whole| self.load(0, norm.dtype, is_whole));
        let gap = self.binary(Binary::Sub, x, origin);
        let square = self.binary(Binary::Mul, gap, gap);
        let [shift, mean_square] = [gap, square].map(|value| self.sum(value, 1.0 / norm.rows as f32));
        let mean = self.binary(Binary::Add, origin, shift);
        let excess = self.binary(Binary::Mul, shift, shift);
        let difference = self.binary(Binary::Sub, mean_square, excess);
        let variance = self.unary(Unary::Relu, difference);
        self.store(mean, DType::F32, false, 1);
        self.store(variance, DType::F32, false, 2);
    }

    /// From `x` at this place and the four vectors after it: the standardised value, the slope, and the output.
    fn normalized(&mut self, norm: &Norm, place: usize) -> [Register; 3] {
        let x = self.load(place, norm.dtype, true);
        let [mean, variance, weight, bias] = [1, 2, 3, 4].map(|later| self.load(place + later, DType::F32, false));
        let padded = self.unary(Unary::Affine(Real(1.0), norm.epsilon), variance);
        let inverse_deviation = self.unary(Unary::Pow(Real(-0.5)), padded);
        let centred = self.binary(Binary::Sub, x, mean);
        let [standard, slope] = [centred, weight].map(|value| self.binary(Binary::Mul, value, inverse_deviation));
        let scaled = self.binary(Binary::Mul, centred, slope);
        [standard, slope, self.binary(Binary::Add, scaled, bias)]
    }

    fn gradient(&mut self, norm: &Norm, of_weights: bool) {
        let mut dy = self.load(0, norm.dtype, true);
        let [standard, slope, _] = self.normalized(norm, 1);
        if of_weights {
            for (value, place) in [(self.binary(Binary::Mul, dy, standard), 6), (dy, 7)] {
                let sum = self.sum(value, 1.0);
                self.store(sum, DType::F32, false, place);
            }
            return;
        }
        if norm.batch_statistics {
            let [dweight, dbias] = [6, 7].map(|place| self.load(place, DType::F32, false));
            let along = self.binary(Binary::Mul, standard, dweight);
            let explained = self.binary(Binary::Add, along, dbias);
            dy = self.binary(Binary::Blend(Real(1.0), Real(-1.0 / norm.rows as f32)), dy, explained);
        }
        let dx = self.binary(Binary::Mul, dy, slope);
        self.store(dx, norm.dtype, true, 8);
    }

    fn operand(&self, dtype: DType, is_whole: bool) -> Operand {
        Operand { dtype, strides: vec![if is_whole { self.shape[1] } else { 0 }, 1] }
    }

    fn push(&mut self, instruction: Instruction) -> Register {
        self.formula.instructions.push(instruction);
        self.formula.instructions.len() - 1
    }

    fn load(&mut self, place: usize, dtype: DType, is_whole: bool) -> Register {
        self.inputs.push((self.operand(dtype, is_whole), place));
        self.formula.inputs += 1;
        self.push(Instruction::Load(self.inputs.len() - 1))
    }

    fn store(&mut self, value: Register, dtype: DType, is_whole: bool, place: usize) {
        self.outputs.push((self.operand(dtype, is_whole), place));
        self.formula.results.push(value);
    }

    fn apply(&mut self, function: Function, arguments: &[Register]) -> Register {
        self.push(Instruction::Apply(function, arguments.to_vec()))
    }

    fn unary(&mut self, function: Unary, x: Register) -> Register {
        self.apply(Function::Unary(function), &[x])
    }

    fn binary(&mut self, function: Binary, a: Register, b: Register) -> Register {
        self.apply(Function::Binary(function), &[a, b])
    }

    fn sum(&mut self, value: Register, factor: f32) -> Register {
        self.push(Instruction::Fold(Reduction::Sum(Real(factor)), value))
    }

    pub fn expression(&self) -> Expression {
        let operands = self.inputs.iter().chain(&self.outputs).map(|(operand, _)| operand.clone()).collect();
        let folds = self.formula.instructions.iter().any(|it| matches!(it, Instruction::Fold(..)));
        let formula = self.formula.clone().into();
        Expression { formula, shape: self.shape.into(), folded: vec![folds, false], operands }
    }

    /// The expression's arguments, from the kernel's.
    pub fn addresses<T: Copy>(&self, arguments: &[T]) -> Vec<T> {
        self.inputs.iter().chain(&self.outputs).map(|&(_, place)| arguments[place]).collect()
    }
}
