//! Follows the samples of a batch through a graph, to find the first operation that makes them meet. In doubt, an
//! operation does.

use std::mem::discriminant;

use super::BY_SIZE;
use crate::graph::{Binary, Cell, Fold, Function, Graph, Node, Op, Role, Unary, ValueId};

const COUPLES: &str = "couples the samples of a batch";

/// What a value has to do with the batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Samples {
    /// Nothing.
    Free,
    /// This axis is cut into equal runs, each of which belongs to one sample.
    Along(usize),
    /// It is a mean over the samples, so the whole batch's is the weighted mean of the micro-batches'.
    Mean,
    /// The same, but it grows with the batch, since the node at this place is a sum. A micro-batch divides that by its
    /// share.
    Total(usize),
    /// It needs the whole batch's means, since the node at this place did something with them that is not linear.
    After(usize),
}

impl Samples {
    /// Whether micro-batches can add it up.
    pub fn is_gathered(self) -> bool {
        matches!(self, Self::Mean | Self::Total(_))
    }
}

/// The place of a node that couples samples.
type Outcome = Result<Samples, usize>;

pub(super) struct Follower<'a> {
    graph: &'a Graph,
    batch: usize,
    /// The same step for fewer samples. A tensor that is made to fit the batch shows by having shrunk there.
    smaller: Option<&'a Graph>,
    pub samples: Vec<Samples>,
}

/// Follows the samples for micro-batches. It gives what weighted means are divided by: values of the whole batch that
/// come from its data alone. The error is what couples the samples.
pub(super) fn follow(follower: &mut Follower) -> Result<Vec<ValueId>, String> {
    let graph = follower.graph;
    let mut from_data = vec![false; graph.values.len()];
    let mut from_model = from_data.clone();
    let mut divisors = Vec::new();
    for (place, (node, live)) in graph.nodes.iter().zip(graph.live()).enumerate() {
        let has_data = matches!(node.op, Op::Gather(_) | Op::Input(_)) || node.inputs.iter().any(|&it| from_data[it]);
        let has_model = matches!(node.op, Op::Read(_) | Op::Watch) || node.inputs.iter().any(|&it| from_model[it]);
        let divisor = follower.divisor(node, &from_model);
        divisors.extend(divisor.filter(|_| live));
        let samples = match divisor.map_or_else(|| follower.through(place, node), |_| Ok(Samples::Mean)) {
            Ok(samples) => samples,
            Err(_) if !live => Samples::After(place),
            Err(_) if !has_data => return Err(BY_SIZE.into()),
            Err(culprit) => return Err(coupling(&graph.nodes[culprit])),
        };
        for &output in &node.outputs {
            follower.samples[output] = samples;
            from_data[output] = has_data;
            from_model[output] = has_model;
        }
    }
    Ok(divisors)
}

pub(super) fn check_writes(graph: &Graph, cells: &[Cell], samples: &[Samples]) -> Result<(), String> {
    for &(cell, value) in &graph.writes {
        if matches!(samples[value], Samples::Along(axis) if axis > 0 || cells[cell].role != Role::Input) {
            return Err(format!("what is written to {} {COUPLES}", cells[cell].owner));
        }
    }
    Ok(())
}

pub(super) fn coupling(node: &Node) -> String {
    let culprit = match node.op {
        Op::Backward | Op::Tally { .. } => "a loss that is not a mean over the batch".into(),
        ref op => format!("{} in {}", op.name(), node.site.layer),
    };
    format!("{culprit} {COUPLES}")
}

impl<'a> Follower<'a> {
    pub fn new(graph: &'a Graph, batch: usize, smaller: Option<&'a Graph>) -> Self {
        let smaller = smaller.filter(|smaller| is_aligned(graph, smaller));
        Self { graph, batch, smaller, samples: vec![Samples::Free; graph.values.len()] }
    }

    pub fn through(&self, place: usize, node: &Node) -> Outcome {
        let inputs: Vec<_> = node.inputs.iter().map(|&input| self.samples[input]).collect();
        let after = inputs.iter().find_map(|it| if let Samples::After(cause) = it { Some(*cause) } else { None });
        let is_along = inputs.iter().any(|samples| matches!(samples, Samples::Along(_)));
        let total = inputs.iter().find_map(|it| if let Samples::Total(cause) = it { Some(*cause) } else { None });
        let has_mean = inputs.iter().any(|samples| samples.is_gathered());
        match node.op {
            Op::Tally { .. } | Op::Backward => match inputs[0] {
                Samples::After(cause) | Samples::Total(cause) => Err(cause),
                Samples::Along(_) => Err(place),
                _ if node.op == Op::Backward && inputs[1..].iter().any(|it| *it != Samples::Free) => {
                    Err(after.unwrap_or(place))
                }
                samples => Ok(samples),
            },
            _ if is_along && (has_mean || after.is_some()) => Err(total.unwrap_or(place)),
            _ if is_along => self.along(place, node).ok_or(place),
            _ if after.is_some() => Ok(Samples::After(after.unwrap_or(place))),
            _ if has_mean && is_linear(&node.op, &inputs) => Ok(total.map_or(Samples::Mean, Samples::Total)),
            _ if has_mean => Ok(Samples::After(total.unwrap_or(place))),
            _ => self.made_to_fit(node).ok_or(place),
        }
    }

    /// The operand that makes a weighted mean of the other, if this node is one. It can be known before the
    /// micro-batches run, because it does not depend on the model.
    fn divisor(&self, node: &Node, from_model: &[bool]) -> Option<ValueId> {
        let orders: &[[usize; 2]] = match node.op {
            Op::Map(Function::Binary(Binary::Div)) => &[[0, 1]],
            Op::Map(Function::Binary(Binary::Mul)) => &[[0, 1], [1, 0]],
            _ => return None,
        };
        orders.iter().map(|order| order.map(|input| node.inputs[input])).find_map(|[sum, divisor]| {
            let is_of_the_batch = !matches!(self.samples[divisor], Samples::Free | Samples::Along(_));
            (self.samples[sum].is_gathered() && from_model[sum] && is_of_the_batch && !from_model[divisor])
                .then_some(divisor)
        })
    }

    /// For a node that takes nothing from the batch.
    fn made_to_fit(&self, node: &Node) -> Option<Samples> {
        let Some(&output) = node.outputs.first() else { return Some(Samples::Free) };
        let shape = self.graph.shape(output);
        let shrunk = self.smaller.and_then(|it| shape.iter().zip(it.shape(output)).position(|(ours, its)| ours != its));
        match (&node.op, shrunk) {
            (Op::Gather(_), _) => Some(Samples::Along(0)),
            (Op::Input(_), _) if shape.first() == Some(&self.batch) => Some(Samples::Along(0)),
            (Op::Map(Function::Fill(_)) | Op::Expand | Op::Counter(_), Some(axis)) => {
                shape[axis].is_multiple_of(self.batch).then_some(Samples::Along(axis))
            }
            _ => Some(Samples::Free),
        }
    }

    /// For a node that takes samples, and no means.
    fn along(&self, place: usize, node: &Node) -> Option<Samples> {
        let shape = self.graph.shape(node.outputs[0]);
        let first = if let Samples::Along(axis) = self.samples[node.inputs[0]] { Some(axis) } else { None };
        let are_free = |inputs: &[ValueId]| inputs.iter().all(|&input| self.samples[input] == Samples::Free);
        // The samples of the first input, if the others have none and these axes are not theirs.
        let apart_from = |mixed: &[usize]| first.filter(|axis| are_free(&node.inputs[1..]) && !mixed.contains(axis));
        let axis = match &node.op {
            Op::Watch | Op::Detach | Op::Require(_) => first,
            Op::Reshape => self.reshaped(self.graph.shape(node.inputs[0]), first?, shape),
            Op::Permute(order) => order.iter().position(|&axis| Some(axis) == first),
            Op::Narrow { axis, .. } | Op::Softmax { axis, .. } => apart_from(&[*axis]),
            Op::Expand | Op::Map(_) => self.meet(&node.inputs, shape.len()),
            // Only there are a micro-batch's counters one stretch of the whole batch's.
            Op::Draw(_) | Op::Dropout(..) => {
                let counter = self.samples[node.inputs[node.inputs.len() - 1]];
                first.filter(|&axis| axis == 0 && (self.smaller.is_none() || counter == Samples::Along(0)))
            }
            Op::Fold(Fold::Mean, axes) if axes.contains(&first?) => return Some(Samples::Mean),
            Op::Fold(Fold::Sum, axes) if axes.contains(&first?) => return Some(Samples::Total(place)),
            Op::Fold(_, axes) => apart_from(axes),
            Op::Matmul => self.multiplied(node.inputs[0], node.inputs[1], shape.len()),
            Op::Linear(..) => apart_from(&[shape.len() - 1]),
            Op::Conv(..) | Op::ConvTranspose(_) => apart_from(&[1, 2, 3]),
            Op::MaxPool(_) | Op::AvgPool(_) => apart_from(&[2, 3]),
            Op::Recurrence(_) => self.meet(&node.inputs[..3], 3).filter(|&it| it == 0 && are_free(&node.inputs[3..])),
            Op::Normalize(..) => apart_from(&[1]),
            Op::CrossEntropy(_) => {
                return node.inputs.iter().all(|&it| self.samples[it] == Samples::Along(0)).then_some(Samples::Mean);
            }
            Op::Lookup => return first.is_none().then_some(self.samples[node.inputs[1]]),
            // Each sample may pick from a table that they all share, but not from the other samples.
            Op::Take(axis) if first.is_none() && self.samples[node.inputs[1]] == Samples::Along(*axis) => Some(*axis),
            Op::Take(axis) | Op::Cat(axis) => self.meet(&node.inputs, shape.len()).filter(|along| along != axis),
            _ => None,
        };
        axis.map(Samples::Along)
    }

    fn reshaped(&self, old: &[usize], axis: usize, new: &[usize]) -> Option<usize> {
        let before = |shape: &[usize], axis| shape[..axis].iter().product::<usize>();
        (0..new.len()).find(|&to| before(new, to) == before(old, axis) && new[to].is_multiple_of(self.batch))
    }

    /// A value's axis of samples, when its last axes are lined up under a result of this rank.
    fn lined_up(&self, value: ValueId, rank: usize) -> Option<usize> {
        let Samples::Along(axis) = self.samples[value] else { return None };
        Some(axis + rank - self.graph.shape(value).len())
    }

    /// Where operands meet place by place. One without samples must be the same all along the samples' axis.
    fn meet(&self, operands: &[ValueId], rank: usize) -> Option<usize> {
        let axis = operands.iter().find_map(|&operand| self.lined_up(operand, rank))?;
        let agrees = |&operand: &ValueId| match self.lined_up(operand, rank) {
            Some(own) => own == axis,
            None => self.graph.shape(operand).iter().rev().nth(rank - 1 - axis).is_none_or(|&len| len == 1),
        };
        operands.iter().all(agrees).then_some(axis)
    }

    fn multiplied(&self, a: ValueId, b: ValueId, rank: usize) -> Option<usize> {
        match [a, b].map(|factor| self.lined_up(factor, rank)) {
            [Some(axis), None] if axis == rank - 2 => Some(axis),
            [None, Some(axis)] if axis == rank - 1 => Some(axis),
            _ => self.meet(&[a, b], rank).filter(|&axis| axis < rank - 2),
        }
    }
}

/// Whether the mean of the operation's results is its result for the means.
fn is_linear(op: &Op, inputs: &[Samples]) -> bool {
    match op {
        Op::Map(Function::Binary(Binary::Mul)) => inputs.contains(&Samples::Free),
        Op::Map(Function::Binary(Binary::Div)) => inputs[1] == Samples::Free,
        Op::Map(Function::Binary(Binary::Add | Binary::Sub | Binary::Blend(..)))
        | Op::Map(Function::Copy | Function::Unary(Unary::Affine(..)))
        | Op::Fold(Fold::Sum | Fold::Mean, _)
        | Op::Detach => true,
        _ => op.is_view(),
    }
}

fn is_aligned(ours: &Graph, theirs: &Graph) -> bool {
    let is_alike = |(a, b): (&Node, &Node)| discriminant(&a.op) == discriminant(&b.op) && a.is_wired_as(b);
    ours.nodes.len() == theirs.nodes.len() && ours.nodes.iter().zip(&theirs.nodes).all(is_alike)
}

/// Whether `part`, recorded for `size` samples, differs from `whole` only in the length of the samples' axes. Code that
/// divides by the batch size does not.
pub(super) fn same_formula(whole: &Graph, batch: usize, samples: &[Samples], part: &Graph, size: usize) -> bool {
    let same_shape = |&value: &ValueId| {
        let mut shape = whole.shape(value).to_vec();
        if let Samples::Along(axis) = samples[value] {
            shape[axis] = shape[axis] / batch * size;
        }
        shape == part.shape(value)
    };
    let is_same = |((ours, theirs), live): ((&Node, &Node), bool)| {
        // Separate recordings number their cells differently.
        let names_a_cell =
            matches!(ours.op, Op::Read(_) | Op::Input(_) | Op::Gather(_) | Op::Keep(_) | Op::Tally { .. });
        // Batch norm's running variance is unbiased for the samples that it has seen.
        let is_running = ours.inputs.iter().any(|&input| whole.maker(input).op == Op::Moments);
        !live || (names_a_cell || is_running || ours.op == theirs.op) && ours.outputs.iter().take(1).all(same_shape)
    };
    is_aligned(whole, part) && whole.nodes.iter().zip(&part.nodes).zip(whole.live()).all(is_same)
}
