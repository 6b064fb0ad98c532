//! An expression that another kernel applies to an image as it loads it. The other half is `feed.cuh`.

use super::{is_dense, statements};
use crate::stages::Stages;
use crate::{Binary, DType, Expression, Function, Instruction, Operand, Unary};

pub(crate) struct Feed {
    /// The address of the image.
    pub source: u64,
    /// Lines for the module, and the start of the kernel's argument.
    pub definitions: String,
    pub words: Vec<u64>,
}

impl Feed {
    /// Whether it makes one image from another of the same type, and from numbers that depend on the channel alone.
    pub fn suits(expression: &Expression, channels: usize, dtype: DType) -> bool {
        let Expression { formula, shape, operands, .. } = expression;
        let (inputs, [output]) = operands.split_at(formula.inputs) else { return false };
        let is_vector = |input: &Operand| {
            let by_channel = input.strides == [0, 1] && shape[1] == channels;
            input.dtype == DType::F32 && (by_channel || input.strides.iter().all(|&stride| stride == 0))
        };
        let is_plain =
            formula.instructions.iter().all(|it| matches!(it, Instruction::Load(_) | Instruction::Apply(..)));
        let is_image = output.dtype == dtype && shape.len() <= 2 && is_dense(output, shape);
        is_plain && is_image && inputs.iter().filter(|input| !is_vector(input)).eq([output])
    }

    /// Whether its work on each element is a few instructions.
    pub fn is_cheap(expression: &Expression) -> bool {
        const MOST: usize = 8;
        let expression = by_pixels(expression);
        let stages = Stages::new(&expression);
        let cost = |(register, instruction): (usize, &Instruction)| match instruction {
            _ if stages.is_narrow(register) => 0,
            Instruction::Apply(Function::Unary(Unary::Affine(..) | Unary::Abs | Unary::Relu), _) => 1,
            Instruction::Apply(Function::Unary(Unary::LeakyRelu(_) | Unary::Clamp(..)), _) => 2,
            Instruction::Apply(Function::Unary(_) | Function::Slope(_) | Function::Binary(Binary::Div), _) => MOST + 1,
            Instruction::Apply(..) => 1,
            _ => 0,
        };
        expression.formula.instructions.iter().enumerate().map(cost).sum::<usize>() <= MOST
    }

    pub fn new(expression: &Expression, inputs: &[u64]) -> Self {
        let image = expression.operands.iter().position(|operand| operand.strides[0] != 0);
        let (channels, mut elements) = statements::write_feed(&Stages::new(&by_pixels(expression)));
        // C++ has no empty array.
        elements.constants.word(0);
        let definitions = format!(
            "constexpr int FEED_INPUTS = {}, FEED_CONSTANTS = {};\n#define FEED_CHANNELS {channels}\n#define FEED_ELEMENTS {}",
            inputs.len(),
            elements.constants.0.len(),
            elements.statements
        );
        let source = inputs[image.expect("a feed reads an image")];
        Self { source, definitions, words: [inputs, &elements.constants.0].concat() }
    }
}

/// With the pixels as its folded axis, so that what depends on the channel alone is narrow.
fn by_pixels(expression: &Expression) -> Expression {
    Expression { folded: (0..expression.shape.len()).map(|axis| axis == 0).collect(), ..expression.clone() }
}
