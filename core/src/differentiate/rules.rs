//! Each operation's gradient, and what it needs kept for that.

use super::{Builder, Gradient};
use crate::graph::{Binary, Dense, Fold, Form, Function, Normalization, Op, Pass, Scan, Unary};
use crate::{Real, Result, error};

/// What a rule knows of its operation. Operands that [`keeps`] does not name may be missing.
pub(crate) struct Saved<V> {
    pub inputs: Vec<Option<V>>,
    pub outputs: Vec<Option<V>>,
    /// Of all the inputs.
    pub shapes: Vec<Vec<usize>>,
}

impl<V> Saved<V> {
    fn input(&self, place: usize) -> &V {
        self.inputs[place].as_ref().expect("`keeps` names the inputs that a rule uses")
    }

    fn output(&self, place: usize) -> &V {
        self.outputs[place].as_ref().expect("`keeps` names the outputs that a rule uses")
    }
}

/// The places of the inputs, and of the outputs, that the rule uses for the gradients that are `wanted`.
pub(crate) fn keeps(op: &Op, wanted: &[bool]) -> [Vec<usize>; 2] {
    let other_factors = || [1, 0].into_iter().filter(|&factor| wanted[1 - factor]).collect();
    let weighted = |mask: Option<usize>| {
        let x = wanted[1..].contains(&true).then_some(0);
        [x.into_iter().chain([1]).collect(), mask.into_iter().collect()]
    };
    match op {
        Op::Map(Function::Unary(Unary::Affine(..) | Unary::Flush(_))) => [vec![], vec![]],
        Op::Map(Function::Unary(function)) if function.slope_uses_output() => [vec![], vec![0]],
        Op::Map(Function::Unary(_) | Function::Select) => [vec![0], vec![]],
        Op::Map(Function::Binary(Binary::Mul)) | Op::Matmul | Op::ConvTranspose(_) => [other_factors(), vec![]],
        Op::Map(Function::Binary(Binary::Div | Binary::Maximum | Binary::Minimum)) => [vec![0, 1], vec![]],
        Op::Dropout(..) | Op::Lookup | Op::Take(_) => [vec![1], vec![]],
        Op::Fold(Fold::Max, _) => [vec![0], vec![0]],
        Op::Softmax { .. } => [vec![], vec![0]],
        Op::Linear(dense, _) => weighted(dense.relu.then_some(0)),
        Op::Conv(conv, _) => weighted(if conv.pool { Some(1) } else { conv.relu.then_some(0) }),
        Op::Attention(_) => [(0..wanted.len()).collect(), vec![0, 1]],
        Op::Recurrence(_) => [vec![1, 3], vec![0, 1, 2]],
        Op::MaxPool(_) | Op::CrossEntropy(_) => [vec![], vec![1]],
        Op::Normalize(..) => [(0..5).collect(), vec![]],
        _ => [vec![], vec![]],
    }
}

/// The gradient of each input that is `wanted`, given `dy`, that of the first output.
pub(crate) fn pass_back<B: Builder>(
    builder: &mut B,
    op: &Op,
    saved: Saved<B::Value>,
    dy: B::Value,
    wanted: &[bool],
) -> Result<Vec<Option<Gradient<B::Value>>>> {
    let gradients = match *op {
        Op::Narrow { axis, start } => return Ok(vec![Some(Gradient::Slice { axis, start, part: dy })]),
        Op::Cat(axis) => cat(builder, axis, &saved, &dy, wanted)?,
        Op::Linear(dense, _) => weighted(builder, |pass| Op::Linear(dense, pass), saved, &dy, wanted)?,
        Op::Conv(conv, _) => weighted(builder, |pass| Op::Conv(conv, pass), saved, &dy, wanted)?,
        Op::Attention(scoring) => attention(builder, Op::AttentionGradient(scoring), &saved, &dy)?,
        Op::Recurrence(scan) => recurrence(builder, scan, &saved, &dy, wanted)?,
        Op::Normalize(norm, _) => normalize(builder, norm, &saved, &dy, wanted)?,
        _ => {
            let each = |(input, wanted): (usize, &bool)| wanted.then(|| of_input(builder, op, &saved, &dy, input));
            wanted.iter().enumerate().map(each).map(Option::transpose).collect::<Result<_>>()?
        }
    };
    let if_wanted = |(gradient, &wanted): (Option<_>, _)| gradient.filter(|_| wanted).map(Gradient::Whole);
    Ok(gradients.into_iter().zip(wanted).map(if_wanted).collect())
}

/// The rules that give each input's gradient apart from the others.
fn of_input<B: Builder>(b: &mut B, op: &Op, saved: &Saved<B::Value>, dy: &B::Value, input: usize) -> Result<B::Value> {
    let shape = &saved.shapes[input];
    match op {
        Op::Reshape => b.one(Op::Reshape, &[dy], shape),
        Op::Permute(order) => {
            let mut inverse = vec![0; order.len()];
            order.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
            b.one(Op::Permute(inverse), &[dy], shape)
        }
        Op::Expand => b.sum_to(dy, shape),
        Op::AllReduce => b.one(Op::AllReduce, &[dy], shape),
        Op::Map(function) => {
            let spread = of_argument(b, *function, saved, dy, input)?;
            b.sum_to(&spread, shape)
        }
        Op::Dropout(..) => b.one(op.clone(), &[dy, saved.input(1)], shape),
        Op::Fold(Fold::Sum, _) => b.one(Op::Expand, &[dy], shape),
        Op::Fold(Fold::Mean, axes) => {
            let count: usize = axes.iter().map(|&axis| shape[axis]).product();
            let share = b.scale(dy, (1.0 / count as f64) as f32)?;
            b.one(Op::Expand, &[&share], shape)
        }
        Op::Fold(Fold::Max, axes) => {
            let winners = b.binary(Binary::Equal, saved.input(0), saved.output(0))?;
            let count = b.sum(&winners, axes)?;
            let share = b.binary(Binary::Div, dy, &count)?;
            b.gate(&winners, true, &share)
        }
        Op::Softmax { axis, log: false } => {
            let weighted = b.binary(Binary::Mul, dy, saved.output(0))?;
            let mean = b.sum(&weighted, &[*axis])?;
            let excess = b.binary(Binary::Sub, dy, &mean)?;
            b.binary(Binary::Mul, &excess, saved.output(0))
        }
        Op::Softmax { axis, log: true } => {
            let total = b.sum(dy, &[*axis])?;
            let probabilities = b.unary(Unary::Exp, saved.output(0))?;
            let shares = b.binary(Binary::Mul, &probabilities, &total)?;
            b.binary(Binary::Sub, dy, &shares)
        }
        Op::Matmul => of_factor(b, saved, dy, input),
        // It is a convolution's input gradient, so its own gradients are that convolution's other two passes.
        Op::ConvTranspose(conv) if input == 0 => b.one(Op::Conv(*conv, Pass::Forward), &[dy, saved.input(1)], shape),
        Op::ConvTranspose(conv) => b.one(Op::Conv(*conv, Pass::WeightGradient), &[saved.input(0), dy], shape),
        Op::MaxPool(window) => b.one(Op::MaxPoolGradient(*window), &[dy, saved.output(1)], shape),
        Op::AvgPool(window) => b.one(Op::AvgPoolGradient(*window), &[dy], shape),
        Op::CrossEntropy(_) => b.binary(Binary::Mul, saved.output(1), dy),
        Op::Lookup => b.one(Op::LookupGradient, &[dy, saved.input(1)], shape),
        Op::Take(axis) => b.one(Op::TakeGradient(*axis), &[dy, saved.input(1)], shape),
        _ => Err(error!(Invalid, "backward: {} has no gradient", op.name())),
    }
}

/// The gradient of a function's argument, before it is summed over what was broadcast.
fn of_argument<B: Builder>(
    b: &mut B,
    function: Function,
    saved: &Saved<B::Value>,
    dy: &B::Value,
    input: usize,
) -> Result<B::Value> {
    match (function, input) {
        (Function::Copy | Function::Unary(Unary::Flush(_)) | Function::Binary(Binary::Add), _)
        | (Function::Binary(Binary::Sub), 0) => Ok(dy.clone()),
        (Function::Binary(Binary::Sub), _) => b.scale(dy, -1.0),
        (Function::Unary(Unary::Affine(factor, _)), _)
        | (Function::Binary(Binary::Blend(factor, _)), 0)
        | (Function::Binary(Binary::Blend(_, factor)), _) => b.scale(dy, factor.0),
        (Function::Unary(function), _) => {
            let kept = if function.slope_uses_output() { saved.output(0) } else { saved.input(0) };
            b.map(Function::Slope(function), &[dy, kept], &b.shape(dy))
        }
        (Function::Binary(Binary::Mul), _) => b.binary(Binary::Mul, dy, saved.input(1 - input)),
        (Function::Binary(Binary::Div), 0) => b.binary(Binary::Div, dy, saved.input(1)),
        (Function::Binary(Binary::Div), _) => {
            let quotient = b.binary(Binary::Div, saved.input(0), saved.input(1))?;
            let slope = b.binary(Binary::Div, &quotient, saved.input(1))?;
            let negated = b.scale(dy, -1.0)?;
            b.binary(Binary::Mul, &negated, &slope)
        }
        (Function::Binary(function @ (Binary::Maximum | Binary::Minimum)), _) => {
            let own = saved.input(input);
            let other = saved.input(1 - input);
            let [high, low] = if function == Binary::Maximum { [other, own] } else { [own, other] };
            let loses = b.binary(Binary::Greater, high, low)?;
            let ties = b.binary(Binary::Equal, own, other)?;
            let share = b.unary(Unary::Affine(Real(-0.5), Real(1.0)), &ties)?;
            let shared = b.binary(Binary::Mul, dy, &share)?;
            b.gate(&loses, false, &shared)
        }
        (Function::Select, 0) => b.zeros(&b.shape(dy)),
        (Function::Select, _) => b.gate(saved.input(0), input == 1, dy),
        _ => Err(error!(Invalid, "backward: {} has no gradient", Op::Map(function).name())),
    }
}

fn of_factor<B: Builder>(b: &mut B, saved: &Saved<B::Value>, dy: &B::Value, input: usize) -> Result<B::Value> {
    let shape = &saved.shapes[input];
    let product = match (input, &shape[..]) {
        (0, _) => {
            let right = b.transposed(saved.input(1))?;
            b.matmul(dy, &right)?
        }
        // A stack of matrices times one matrix is one tall product.
        (_, &[inner, columns]) => {
            let rows = saved.shapes[0].iter().product::<usize>() / inner;
            let tall = b.one(Op::Reshape, &[saved.input(0)], &[rows, inner])?;
            let left = b.transposed(&tall)?;
            let right = b.one(Op::Reshape, &[dy], &[rows, columns])?;
            b.matmul(&left, &right)?
        }
        _ => {
            let left = b.transposed(saved.input(0))?;
            b.matmul(&left, dy)?
        }
    };
    b.sum_to(&product, shape)
}

type Gradients<B> = Result<Vec<Option<<B as Builder>::Value>>>;

fn cat<B: Builder>(b: &mut B, axis: usize, saved: &Saved<B::Value>, dy: &B::Value, wanted: &[bool]) -> Gradients<B> {
    let mut gradients = Vec::new();
    let mut start = 0;
    for (shape, wanted) in saved.shapes.iter().zip(wanted) {
        gradients.push(wanted.then(|| b.one(Op::Narrow { axis, start }, &[dy], shape)).transpose()?);
        start += shape[axis];
    }
    Ok(gradients)
}

/// A convolution or a dense layer.
fn weighted<B: Builder>(
    b: &mut B,
    op: impl Fn(Pass) -> Op,
    mut saved: Saved<B::Value>,
    dy: &B::Value,
    wanted: &[bool],
) -> Gradients<B> {
    let [_, masks] = keeps(&op(Pass::Forward), wanted);
    let mask = masks.first().map(|&output| saved.output(output).clone());
    let mut gradients = vec![None];
    // The weight's gradient goes first, so that the input can be freed before its own gradient exists.
    if wanted[1..].contains(&true) {
        let inputs: Vec<_> = [dy, saved.input(0)].into_iter().chain(&mask).collect();
        let forms = saved.shapes[1..].iter().map(|shape| Form::floats(shape)).collect();
        gradients.extend(b.apply(op(Pass::WeightGradient), &inputs, forms)?.into_iter().map(Some));
    }
    saved.inputs[0] = None;
    if wanted[0] {
        let inputs: Vec<_> = [dy, saved.input(1)].into_iter().chain(&mask).collect();
        gradients[0] = Some(b.one(op(Pass::InputGradient), &inputs, &saved.shapes[0])?);
    }
    Ok(gradients)
}

/// Its masks have no gradient.
fn attention<B: Builder>(b: &mut B, gradient: Op, saved: &Saved<B::Value>, dy: &B::Value) -> Gradients<B> {
    let operands = (0..saved.inputs.len()).map(|place| saved.input(place));
    let inputs: Vec<_> = operands.chain([saved.output(0), saved.output(1), dy]).collect();
    let forms = saved.shapes[..3].iter().map(|shape| Form::floats(shape)).collect();
    Ok(b.apply(gradient, &inputs, forms)?.into_iter().map(Some).collect())
}

/// The weight's gradient is one product for all positions, with the output that came before each.
fn recurrence<B: Builder>(
    b: &mut B,
    scan: Scan,
    saved: &Saved<B::Value>,
    dy: &B::Value,
    wanted: &[bool],
) -> Gradients<B> {
    let form = |input: usize| Form::floats(&saved.shapes[input]);
    let inputs = [dy, saved.output(1), saved.output(2), saved.input(3)];
    let mut gradients = b.apply(Op::RecurrenceGradient(scan), &inputs, [0, 1, 2, 0].map(form).into())?;
    let dhidden = gradients.remove(3);
    if wanted[3..].contains(&true) {
        let shape = |len| [saved.shapes[1][0], len, saved.shapes[1][2]];
        let len = saved.shapes[0][1];
        let mut before = saved.input(1).clone();
        if len > 1 {
            let others =
                b.one(Op::Narrow { axis: 1, start: scan.reverse.into() }, &[saved.output(0)], &shape(len - 1))?;
            let parts = if scan.reverse { [&others, &before] } else { [&before, &others] };
            before = b.one(Op::Cat(1), &parts, &shape(len))?;
        }
        let op = Op::Linear(Dense { bias: wanted.len() > 4, relu: false }, Pass::WeightGradient);
        gradients.extend(b.apply(op, &[&dhidden, &before], (3..wanted.len()).map(form).collect())?);
    }
    Ok(gradients.into_iter().map(Some).collect())
}

fn normalize<B: Builder>(
    b: &mut B,
    norm: Normalization,
    saved: &Saved<B::Value>,
    dy: &B::Value,
    wanted: &[bool],
) -> Gradients<B> {
    let mut inputs: Vec<_> = [dy].into_iter().chain((0..5).map(|place| saved.input(place))).collect();
    let forms = vec![Form::floats(&saved.shapes[3]); 2];
    let sums = b.apply(Op::Normalize(norm, Pass::WeightGradient), &inputs, forms)?;
    inputs.extend(sums.iter().filter(|_| norm.batch_statistics));
    let dx = wanted[0].then(|| b.one(Op::Normalize(norm, Pass::InputGradient), &inputs, &saved.shapes[0]));
    Ok([dx.transpose()?, None, None].into_iter().chain(sums.into_iter().map(Some)).collect())
}
