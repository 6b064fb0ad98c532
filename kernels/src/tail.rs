//! The end of a layer, such as a norm with fixed statistics, a shortcut and an activation, as the CPU applies it in
//! registers: while that layer stores its results, or while the next one copies them in. It rounds as the
//! expression that it stands for does.

use crate::geometry::product;
use crate::stages::Stages;
use crate::{Binary, DType, Expression, Formula, Function, Instruction, Operand, Real, Register, Unary};

/// `activation((y - centre) * scale + shift + addend)`, where any part may be missing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tail {
    /// Gives each channel's centre, scale and shift. It has the inputs of the whole expression.
    pub channels: Expression,
    /// The input that is `y`.
    pub source: usize,
    /// The input that has a term for each result.
    pub addend: Option<usize>,
    /// The number of results.
    pub len: usize,
    /// ReLU or clamping.
    pub activation: Option<Unary>,
}

impl Tail {
    /// If `expression` has that form, where `y` is its input at this place, with so many channels to a pixel.
    pub fn of(expression: &Expression, y: usize, channels: usize) -> Option<Self> {
        let Expression { formula, shape, operands, folded } = expression;
        let dense = match shape[..] {
            [_] => vec![1],
            [_, columns] if columns == channels => vec![channels, 1],
            _ => return None,
        };
        let is_dense = |operand: usize| operands[operand].strides == dense && operands[operand].dtype == DType::F32;
        let &[mut at] = &formula.results[..] else { return None };
        let has_room =
            formula.inputs + 3 <= Formula::MAX_OPERANDS && formula.instructions.len() + 3 <= Formula::MAX_INSTRUCTIONS;
        if folded.contains(&true) || !is_dense(y) || !is_dense(formula.inputs) || !has_room {
            return None;
        }
        let mut instructions = formula.instructions.clone();
        let mut activation = None;
        if let Instruction::Apply(Function::Unary(last @ (Unary::Relu | Unary::Clamp(..))), x) = &instructions[at] {
            activation = Some(*last);
            at = x[0];
        }
        let loaded = |register: Register| match formula.instructions[register] {
            Instruction::Load(input) => Some(input),
            _ => None,
        };
        let is_addend = |register| loaded(register).is_some_and(|input| input != y && is_dense(input));
        let addend = peel(formula, &mut at, Binary::Add, is_addend).and_then(loaded);

        let stages = Stages::new(expression);
        // A missing step gets the operand that changes nothing, not even the sign of a zero.
        let mut results = [(Binary::Add, -0.0), (Binary::Mul, 1.0), (Binary::Sub, 0.0)].map(|(step, neutral)| {
            peel(formula, &mut at, step, |register| stages.axes(register) & 1 == 0).unwrap_or_else(|| {
                instructions.push(Instruction::Apply(Function::Fill(Real(neutral)), Vec::new()));
                instructions.len() - 1
            })
        });
        results.reverse();
        let in_a_row = |it: &Operand| Operand { dtype: it.dtype, strides: vec![*it.strides.get(1).unwrap_or(&0)] };
        let rows = results.map(|_| Operand { dtype: DType::F32, strides: vec![1] });
        let channels = Expression {
            formula: Formula { inputs: formula.inputs, instructions, results: results.into() }.into(),
            shape: vec![channels],
            folded: vec![false],
            operands: operands[..formula.inputs].iter().map(in_a_row).chain(rows).collect(),
        };
        (loaded(at) == Some(y)).then_some(Self { channels, source: y, addend, len: product(shape), activation })
    }
}

/// If register `at` is `step` of some value and an operand that `suits`, gives that operand and moves on to the value.
fn peel(formula: &Formula, at: &mut Register, step: Binary, suits: impl Fn(Register) -> bool) -> Option<Register> {
    let Instruction::Apply(function, arguments) = &formula.instructions[*at] else { return None };
    let sides: &[usize] = if step == Binary::Sub { &[1] } else { &[1, 0] };
    let side = *sides.iter().find(|&&side| *function == Function::Binary(step) && suits(arguments[side]))?;
    *at = arguments[1 - side];
    Some(arguments[side])
}
