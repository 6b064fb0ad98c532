//! Each operation's gradient, and what it needs kept for that.

use super::{Builder, Gradient};
use crate::graph::{Binary, Dense, Fold, Form, Function, Normalization, Op, Pass, Scan, Unary};
use crate::layout::row_major;
use crate::{Real, Result, error};

/// An operation, and what its rule knows of it.
pub(crate) struct Saved<V> {
    op: Op,
    /// Just those that [`keeps`] names.
    inputs: Vec<Option<V>>,
    outputs: Vec<Option<V>>,
    /// Of all the inputs.
    shapes: Vec<Vec<usize>>,
}

type Gradients<V> = Result<Vec<Option<V>>>;

/// The places of the inputs, and of the outputs, that the rule uses for the gradients that are `wanted`.
fn keeps(op: &Op, wanted: &[bool]) -> [Vec<usize>; 2] {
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

impl<V: Clone> Saved<V> {
    /// It holds on to just the operands that the gradients which are `wanted` need.
    pub fn new(b: &impl Builder<V>, op: Op, inputs: &[&V], outputs: &[V], wanted: &[bool]) -> Self {
        let [kept_inputs, kept_outputs] = keeps(&op, wanted);
        let keep = |places: &[usize], (place, value): (usize, &V)| places.contains(&place).then(|| value.clone());
        Self {
            op,
            inputs: inputs.iter().copied().enumerate().map(|input| keep(&kept_inputs, input)).collect(),
            outputs: outputs.iter().enumerate().map(|output| keep(&kept_outputs, output)).collect(),
            shapes: inputs.iter().map(|input| b.shape(input)).collect(),
        }
    }

    fn input(&self, place: usize) -> &V {
        self.inputs[place].as_ref().expect("`keeps` names the inputs that a rule uses")
    }

    fn output(&self, place: usize) -> &V {
        self.outputs[place].as_ref().expect("`keeps` names the outputs that a rule uses")
    }

    /// The forms of the gradients of these inputs.
    fn forms(&self, inputs: impl IntoIterator<Item = usize>) -> Vec<Form> {
        inputs.into_iter().map(|input| Form::floats(&self.shapes[input])).collect()
    }

    /// The gradient of each input that is `wanted`, given `dy`, that of the first output.
    pub fn pass_back(self, b: &mut impl Builder<V>, dy: V, wanted: &[bool]) -> Result<Vec<Option<Gradient<V>>>> {
        let gradients = match self.op {
            Op::Narrow { axis, start } => {
                return Ok(vec![Some(Gradient { slice: Some([axis, start, b.shape(&dy)[axis]]), value: dy })]);
            }
            Op::Cat(axis) => self.cat(b, axis, &dy, wanted)?,
            Op::Linear(dense, _) => self.weighted(b, |pass| Op::Linear(dense, pass), &dy, wanted)?,
            Op::Conv(conv, _) => self.weighted(b, |pass| Op::Conv(conv, pass), &dy, wanted)?,
            Op::Attention(scoring) => self.attention(b, Op::AttentionGradient(scoring), &dy)?,
            Op::Recurrence(scan) => self.recurrence(b, scan, &dy, wanted)?,
            Op::Normalize(norm, _) => self.normalize(b, norm, &dy, wanted)?,
            _ => {
                let each = |(input, wanted): (usize, &bool)| wanted.then(|| self.of_input(b, &dy, input));
                wanted.iter().enumerate().map(each).map(Option::transpose).collect::<Result<_>>()?
            }
        };
        let if_wanted = |(gradient, &wanted): (Option<_>, _)| gradient.filter(|_| wanted).map(Gradient::whole);
        Ok(gradients.into_iter().zip(wanted).map(if_wanted).collect())
    }

    /// The rules that give each input's gradient apart from the others.
    fn of_input(&self, b: &mut impl Builder<V>, dy: &V, input: usize) -> Result<V> {
        let shape = &self.shapes[input];
        match &self.op {
            Op::Reshape => b.one(Op::Reshape, &[dy], shape),
            Op::Permute(order) => {
                let mut inverse = row_major(order.len());
                inverse.sort_by_key(|&place| order[place]);
                b.one(Op::Permute(inverse), &[dy], shape)
            }
            Op::Expand => b.sum_to(dy, shape),
            Op::AllReduce => b.one(Op::AllReduce, &[dy], shape),
            Op::Map(function) => {
                let spread = self.of_argument(b, *function, dy, input)?;
                b.sum_to(&spread, shape)
            }
            Op::Dropout(..) => b.one(self.op.clone(), &[dy, self.input(1)], shape),
            Op::Fold(Fold::Sum, _) => b.one(Op::Expand, &[dy], shape),
            Op::Fold(Fold::Mean, axes) => {
                let count: usize = axes.iter().map(|&axis| shape[axis]).product();
                let share = b.scale(dy, (1.0 / count as f64) as f32)?;
                b.one(Op::Expand, &[&share], shape)
            }
            Op::Fold(Fold::Max, axes) => {
                let winners = b.binary(Binary::Equal, self.input(0), self.output(0))?;
                let count = b.sum(&winners, axes)?;
                let share = b.binary(Binary::Div, dy, &count)?;
                b.gate(&winners, true, &share)
            }
            Op::Softmax { axis, log: false } => {
                let weighted = b.binary(Binary::Mul, dy, self.output(0))?;
                let mean = b.sum(&weighted, &[*axis])?;
                let excess = b.binary(Binary::Sub, dy, &mean)?;
                b.binary(Binary::Mul, &excess, self.output(0))
            }
            Op::Softmax { axis, log: true } => {
                let total = b.sum(dy, &[*axis])?;
                let probabilities = b.unary(Unary::Exp, self.output(0))?;
                let shares = b.binary(Binary::Mul, &probabilities, &total)?;
                b.binary(Binary::Sub, dy, &shares)
            }
            Op::Matmul => self.of_factor(b, dy, input),
            // It is a convolution's input gradient, so its own gradients are that convolution's other two passes.
            Op::ConvTranspose(conv) if input == 0 => b.one(Op::Conv(*conv, Pass::Forward), &[dy, self.input(1)], shape),
            Op::ConvTranspose(conv) => b.one(Op::Conv(*conv, Pass::WeightGradient), &[self.input(0), dy], shape),
            Op::MaxPool(window) => b.one(Op::MaxPoolGradient(*window), &[dy, self.output(1)], shape),
            Op::AvgPool(window) => b.one(Op::AvgPoolGradient(*window), &[dy], shape),
            Op::CrossEntropy(_) => b.binary(Binary::Mul, self.output(1), dy),
            Op::Lookup => b.one(Op::LookupGradient, &[dy, self.input(1)], shape),
            Op::Take(axis) => b.one(Op::TakeGradient(*axis), &[dy, self.input(1)], shape),
            _ => Err(error!(Invalid, "backward: {} has no gradient", self.op.name())),
        }
    }

    /// The gradient of a function's argument, before it is summed over what was broadcast.
    fn of_argument(&self, b: &mut impl Builder<V>, function: Function, dy: &V, input: usize) -> Result<V> {
        match (function, input) {
            (Function::Copy | Function::Unary(Unary::Flush(_)) | Function::Binary(Binary::Add), _)
            | (Function::Binary(Binary::Sub), 0) => Ok(dy.clone()),
            (Function::Binary(Binary::Sub), _) => b.scale(dy, -1.0),
            (Function::Unary(Unary::Affine(factor, _)), _)
            | (Function::Binary(Binary::Blend(factor, _)), 0)
            | (Function::Binary(Binary::Blend(_, factor)), _) => b.scale(dy, factor.0),
            (Function::Unary(function), _) => {
                let kept = if function.slope_uses_output() { self.output(0) } else { self.input(0) };
                b.map(Function::Slope(function), &[dy, kept], &b.shape(dy))
            }
            (Function::Binary(Binary::Mul), _) => b.binary(Binary::Mul, dy, self.input(1 - input)),
            (Function::Binary(Binary::Div), 0) => b.binary(Binary::Div, dy, self.input(1)),
            (Function::Binary(Binary::Div), _) => {
                let quotient = b.binary(Binary::Div, self.input(0), self.input(1))?;
                let slope = b.binary(Binary::Div, &quotient, self.input(1))?;
                let negated = b.scale(dy, -1.0)?;
                b.binary(Binary::Mul, &negated, &slope)
            }
            (Function::Binary(function @ (Binary::Maximum | Binary::Minimum)), _) => {
                let own = self.input(input);
                let other = self.input(1 - input);
                let [high, low] = if function == Binary::Maximum { [other, own] } else { [own, other] };
                let loses = b.binary(Binary::Greater, high, low)?;
                let ties = b.binary(Binary::Equal, own, other)?;
                let share = b.unary(Unary::Affine(Real(-0.5), Real(1.0)), &ties)?;
                let shared = b.binary(Binary::Mul, dy, &share)?;
                b.gate(&loses, false, &shared)
            }
            (Function::Select, 0) => b.zeros(&b.shape(dy)),
            (Function::Select, _) => b.gate(self.input(0), input == 1, dy),
            _ => Err(error!(Invalid, "backward: {} has no gradient", self.op.name())),
        }
    }

    fn of_factor(&self, b: &mut impl Builder<V>, dy: &V, input: usize) -> Result<V> {
        let shape = &self.shapes[input];
        let product = match (input, &shape[..]) {
            (0, _) => {
                let right = b.transposed(self.input(1))?;
                b.matmul(dy, &right)?
            }
            // A stack of matrices times one matrix is one tall product.
            (_, &[inner, columns]) => {
                let rows = self.shapes[0].iter().product::<usize>() / inner;
                let tall = b.one(Op::Reshape, &[self.input(0)], &[rows, inner])?;
                let left = b.transposed(&tall)?;
                let right = b.one(Op::Reshape, &[dy], &[rows, columns])?;
                b.matmul(&left, &right)?
            }
            _ => {
                let left = b.transposed(self.input(0))?;
                b.matmul(&left, dy)?
            }
        };
        b.sum_to(&product, shape)
    }

    fn cat(&self, b: &mut impl Builder<V>, axis: usize, dy: &V, wanted: &[bool]) -> Gradients<V> {
        let mut gradients = Vec::new();
        let mut start = 0;
        for (shape, wanted) in self.shapes.iter().zip(wanted) {
            gradients.push(wanted.then(|| b.one(Op::Narrow { axis, start }, &[dy], shape)).transpose()?);
            start += shape[axis];
        }
        Ok(gradients)
    }

    /// A convolution or a dense layer.
    fn weighted(mut self, b: &mut impl Builder<V>, op: impl Fn(Pass) -> Op, dy: &V, wanted: &[bool]) -> Gradients<V> {
        let mask = self.outputs.iter().flatten().next();
        let mut gradients = vec![None];
        // The weight's gradient goes first, so that the input can be freed before its own gradient exists.
        if wanted[1..].contains(&true) {
            let inputs: Vec<_> = [dy, self.input(0)].into_iter().chain(mask).collect();
            let forms = self.forms(1..wanted.len());
            gradients.extend(b.apply(op(Pass::WeightGradient), &inputs, forms)?.into_iter().map(Some));
        }
        self.inputs[0] = None;
        if wanted[0] {
            let inputs: Vec<_> = [dy, self.input(1)].into_iter().chain(mask).collect();
            gradients[0] = Some(b.one(op(Pass::InputGradient), &inputs, &self.shapes[0])?);
        }
        Ok(gradients)
    }

    /// Its masks have no gradient.
    fn attention(&self, b: &mut impl Builder<V>, gradient: Op, dy: &V) -> Gradients<V> {
        let inputs: Vec<_> = self.inputs.iter().chain(&self.outputs).flatten().chain([dy]).collect();
        Ok(b.apply(gradient, &inputs, self.forms(0..3))?.into_iter().map(Some).collect())
    }

    /// The weight's gradient is one product for all positions, with the output that came before each.
    fn recurrence(&self, b: &mut impl Builder<V>, scan: Scan, dy: &V, wanted: &[bool]) -> Gradients<V> {
        let inputs = [dy, self.output(1), self.output(2), self.input(3)];
        let mut gradients = b.apply(Op::RecurrenceGradient(scan), &inputs, self.forms([0, 1, 2, 0]))?;
        let dhidden = gradients.remove(3);
        if wanted[3..].contains(&true) {
            let shape = |len| [self.shapes[1][0], len, self.shapes[1][2]];
            let len = self.shapes[0][1];
            let mut before = self.input(1).clone();
            if len > 1 {
                let but_last = Op::Narrow { axis: 1, start: scan.reverse.into() };
                let others = b.one(but_last, &[self.output(0)], &shape(len - 1))?;
                let parts = if scan.reverse { [&others, &before] } else { [&before, &others] };
                before = b.one(Op::Cat(1), &parts, &shape(len))?;
            }
            let op = Op::Linear(Dense { bias: wanted.len() > 4, relu: false }, Pass::WeightGradient);
            gradients.extend(b.apply(op, &[&dhidden, &before], self.forms(3..wanted.len()))?);
        }
        Ok(gradients.into_iter().map(Some).collect())
    }

    fn normalize(&self, b: &mut impl Builder<V>, norm: Normalization, dy: &V, wanted: &[bool]) -> Gradients<V> {
        let mut inputs: Vec<_> = [dy].into_iter().chain(self.inputs.iter().flatten()).collect();
        let sums = b.apply(Op::Normalize(norm, Pass::WeightGradient), &inputs, self.forms([3, 4]))?;
        inputs.extend(sums.iter().filter(|_| norm.batch_statistics));
        let dx = wanted[0].then(|| b.one(Op::Normalize(norm, Pass::InputGradient), &inputs, &self.shapes[0]));
        Ok([dx.transpose()?, None, None].into_iter().chain(sums.into_iter().map(Some)).collect())
    }
}
