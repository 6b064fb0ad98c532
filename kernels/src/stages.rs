//! What both back ends need to know of an [`Expression`]: where each register varies, and when it can be known.

use crate::{Expression, Formula, Instruction, Operand, Reduction, Register};

/// A set of axes, with a bit for each.
pub(crate) type Axes = u16;

/// The axes along which an operand moves.
fn axes_of(operand: &Operand) -> Axes {
    operand.strides.iter().enumerate().map(|(axis, &stride)| Axes::from(stride != 0) << axis).sum()
}

/// One trip through the formula.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trip {
    /// Goes through a run of folded elements, and feeds the folds that need only earlier passes. The last pass also
    /// stores the whole outputs, because by then no input is needed again.
    Pass(usize),
    /// Stores the narrow outputs, once for each run.
    Closing,
}

/// The order in which an expression's registers become known.
pub(crate) struct Stages<'a> {
    pub expression: &'a Expression,
    /// The axes that folds run along. If there is none, a fold is a function of one element like any other.
    pub folded: Axes,
    /// The other axes.
    pub kept: Axes,
    /// How often each run of folded elements is gone through. With one pass, a run can be cut into parts.
    pub passes: usize,
    axes: [Axes; Formula::MAX_INSTRUCTIONS],
    waits: [u8; Formula::MAX_INSTRUCTIONS],
}

impl<'a> Stages<'a> {
    pub fn new(expression: &'a Expression) -> Self {
        let formula = &expression.formula;
        let folded: Axes = expression.folded.iter().enumerate().map(|(axis, &is)| Axes::from(is) << axis).sum();
        let kept = ((1 << expression.shape.len()) - 1) & !folded;
        let mut axes = [0; Formula::MAX_INSTRUCTIONS];
        let mut waits = [0; Formula::MAX_INSTRUCTIONS];
        for (register, instruction) in formula.instructions.iter().enumerate() {
            match *instruction {
                Instruction::Load(input) | Instruction::Draw(input, _) => {
                    axes[register] = axes_of(&expression.operands[input]);
                }
                Instruction::Apply(_, ref arguments) => {
                    for &argument in arguments {
                        axes[register] |= axes[argument];
                        waits[register] = waits[register].max(waits[argument]);
                    }
                }
                Instruction::Fold(_, argument) if folded == 0 => axes[register] = axes[argument],
                Instruction::Fold(_, argument) => {
                    axes[register] = kept;
                    waits[register] = waits[argument] + 1;
                }
            }
        }
        let mut stages = Self { expression, folded, kept, passes: 1, axes, waits };
        for (output, &register) in formula.results.iter().enumerate() {
            stages.passes = stages.passes.max(usize::from(waits[register]) + usize::from(stages.is_whole(output)));
        }
        stages
    }

    /// The axes along which a register may vary.
    pub fn axes(&self, register: Register) -> Axes {
        self.axes[register]
    }

    /// Whether a register is the same all along the folded axes.
    pub fn is_narrow(&self, register: Register) -> bool {
        self.axes[register] & self.folded == 0
    }

    /// The passes that must be over before a register is known.
    pub fn waits(&self, register: Register) -> usize {
        self.waits[register].into()
    }

    /// Whether an output has an element for each of the expression's, rather than for each run.
    pub fn is_whole(&self, output: usize) -> bool {
        let operand = &self.expression.operands[self.expression.formula.inputs + output];
        axes_of(operand) & self.folded == self.folded
    }

    /// The registers that fold along some axis.
    pub fn folds(&self) -> impl Iterator<Item = Register> {
        let instructions = &self.expression.formula.instructions;
        (0..instructions.len()).filter(|&at| self.folded != 0 && matches!(instructions[at], Instruction::Fold(..)))
    }

    /// How one of those folds, and what.
    pub fn fold(&self, fold: Register) -> (Reduction, Register) {
        match self.expression.formula.instructions[fold] {
            Instruction::Fold(reduction, argument) => (reduction, argument),
            _ => unreachable!("the register is a fold"),
        }
    }

    /// The trip in which a fold takes in its values.
    pub fn feeding(&self, fold: Register) -> Trip {
        Trip::Pass(self.waits(fold) - 1)
    }

    /// The trip in which an output is stored.
    pub fn storing(&self, output: usize) -> Trip {
        if self.is_whole(output) { Trip::Pass(self.passes - 1) } else { Trip::Closing }
    }

    /// The number of elements that these axes span. It saturates.
    pub fn len(&self, axes: Axes) -> usize {
        let sizes = self.expression.shape.iter().enumerate().filter(|(axis, _)| axes >> axis & 1 != 0);
        sizes.fold(1, |len, (_, &size)| len.saturating_mul(size))
    }
}
