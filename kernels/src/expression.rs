//! Work on elements as a small program, so that a chain of operations, and the folds among them, is one kernel.

use std::sync::Arc;

use crate::{DType, Function, Operand, Real};

/// The result of the instruction at this place in a [`Formula`].
pub type Register = usize;

/// How [`Instruction::Fold`] joins values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum, times a factor.
    Sum(Real),
    /// The largest value; NaN if there is one.
    Max,
    /// The place of the first largest value, or of the first NaN, as an index. There is at most one folded axis, and
    /// the result is only stored.
    ArgMax,
}

/// What a [`Draw`] makes of `bits = random_bits(key, stream, counter)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Distribution {
    /// 1 if `bits >= threshold`, else 0.
    AtLeast {
        /// The probability of a 0, times 2³².
        threshold: u32,
    },
    /// `(bits >> 8) / 2²⁴`, from 0 to below 1.
    Uniform,
    /// The standard normal distribution, by Box and Muller: `sqrt(-2 ln(1 - u)) * cos(2π v)`, where `u` and `v` are
    /// what `Uniform` gives for the counters `2 * counter` and `2 * counter + 1`.
    Normal,
}

/// A random number for each element. It is a function of a key and the element's place, so it can be drawn again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Draw {
    /// What is drawn.
    pub distribution: Distribution,
    /// Tells the draws of one step apart.
    pub stream: u32,
    /// The counter is the element's offset plus `first_sample` times this, so that a micro-batch gets its part of the
    /// whole batch's numbers.
    pub sample_len: usize,
}

/// One value for each element. A register holds an `f32`, or the bits of an index.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// An input's element: `F32` as it is, `Bf16` widened, `U32` as an index.
    Load(usize),
    /// The input's address is that of a [`Control`](crate::Control), of which the key and `first_sample` are read. Its
    /// strides give each element's offset for the counter. Nothing else uses that input.
    Draw(usize, Draw),
    /// A function of earlier registers.
    Apply(Function, Vec<Register>),
    /// A register folded over all the folded axes.
    Fold(Reduction, Register),
}

/// What to compute, whatever the shapes. Every instruction leads to a result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Formula {
    /// The number of inputs.
    pub inputs: usize,
    /// Each uses only those before it.
    pub instructions: Vec<Instruction>,
    /// What is stored in each output. A register may come twice.
    pub results: Vec<Register>,
}

impl Formula {
    /// The most inputs and results, together, that a formula has.
    pub const MAX_OPERANDS: usize = 20;
    /// The most instructions that a formula has.
    pub const MAX_INSTRUCTIONS: usize = 96;

    /// One function of all its inputs.
    pub fn of(function: Function) -> Self {
        let inputs = function.arity();
        let mut instructions: Vec<_> = (0..inputs).map(Instruction::Load).collect();
        instructions.push(Instruction::Apply(function, (0..inputs).collect()));
        Self { inputs, instructions, results: vec![inputs] }
    }
}

/// A formula over strided operands, which are only aligned to their element.
///
/// A register is *narrow* if it is the same all along the folded axes: a fold, a constant, a load or draw whose strides
/// there are 0, or a function of narrow registers. An output's strides are either all above 0, or 0 on just the folded
/// axes, and then its register is narrow.
///
/// A fold may be used by later instructions of any kind, as in softmax. If something that is not narrow uses one, each
/// run of folded elements is gone through several times by one team of threads, which suits short runs. Otherwise long
/// runs are shared out.
///
/// An output with no stride of 0 may be the very memory of an input with the same strides and type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expression {
    /// What to compute.
    pub formula: Arc<Formula>,
    /// From 1 to [`MAX_RANK`](crate::MAX_RANK) axes, the slowest in memory first, as the leading operand has them.
    /// Neighbours that could be one axis already are, so only a lone axis has length 1.
    pub shape: Vec<usize>,
    /// For each axis, whether folds run along it. With none, a fold is of one element.
    pub folded: Vec<bool>,
    /// The inputs, then the outputs.
    pub operands: Vec<Operand>,
}

/// Independent expressions of one axis with the same formula, as one kernel: an optimizer's step on many parameters.
/// The formula has no fold and no draw, every operand is `F32`, and every stride is 1, or for an input 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    /// What to compute.
    pub formula: Arc<Formula>,
    /// For each input, whether it is one number rather than one for each element.
    pub single: Vec<bool>,
    /// The length of each expression. There may be thousands.
    pub lens: Vec<usize>,
}

impl Sweep {
    /// The longest of its expressions. The others differ only in their length.
    pub(crate) fn longest(&self) -> Expression {
        let inputs = self.single.iter().map(|&single| usize::from(!single));
        let strides = inputs.chain(self.formula.results.iter().map(|_| 1));
        Expression {
            formula: self.formula.clone(),
            shape: vec![self.lens.iter().copied().max().unwrap_or(1)],
            folded: vec![false],
            operands: strides.map(|stride| Operand { dtype: DType::F32, strides: vec![stride] }).collect(),
        }
    }

    /// The inputs and the outputs of one expression, among all the kernel's arguments.
    pub(crate) fn arguments_of<'a, T>(&self, index: usize, arguments: &'a [T]) -> [&'a [T]; 2] {
        let inputs = self.formula.inputs;
        let outputs = self.formula.results.len();
        let (read, written) = arguments.split_at(inputs * self.lens.len());
        [&read[index * inputs..][..inputs], &written[index * outputs..][..outputs]]
    }
}
