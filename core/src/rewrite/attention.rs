//! Finds `softmax(q × kᵀ) × v`, with any scales and masks on the way, and makes it one operation.

use tare_kernels::{Attention, Mask, Scoring};

use super::known;
use crate::graph::{Binary, Form, Function, Graph, Node, Op, Site, Unary, ValueId};
use crate::{Real, layout};

/// The most operations between the first product and the softmax.
const LONGEST: usize = 8;
/// A mask this low hides as minus infinity does. Only scores that are as large could make up for it, and an `f32`
/// holds no fraction of those, so that their softmax is all rounding.
const HIDING: f32 = -((1 << f32::MANTISSA_DIGITS) as f32);

pub(super) fn fuse(graph: Graph) -> Graph {
    let uses = graph.uses();
    graph.rebuilt(|graph, node| {
        let scores = Search { graph, uses: &uses }.attention(&node);
        let fused = scores.map(|scores| scores.joined_to(graph, &node));
        graph.push(fused.unwrap_or(node));
        None
    })
}

/// How a tensor of scores is made.
struct Scores {
    q: ValueId,
    k_transposed: ValueId,
    scale: f32,
    /// In their order, each with its operand.
    masks: Vec<(Mask, ValueId)>,
    /// Of the first product.
    site: Site,
}

struct Search<'a> {
    graph: &'a Graph,
    uses: &'a [usize],
}

impl Search<'_> {
    /// The scores behind `last`, if that is the second product of an attention that the kernels serve.
    fn attention(&self, last: &Node) -> Option<Scores> {
        let graph = self.graph;
        let (Op::Matmul, &[weights, v]) = (&last.op, &last.inputs[..]) else { return None };
        let softmax = self.private_maker(weights)?;
        if softmax.op != (Op::Softmax { axis: graph.shape(weights).len() - 1, log: false }) {
            return None;
        }
        let scores = self.scores(softmax.inputs[0], LONGEST)?;
        let &[queries, width] = graph.shape(scores.q).last_chunk()?;
        let &[keys, value_width] = graph.shape(v).last_chunk()?;
        // With one matrix of keys or values for all samples, the plain products are tall, and suit better.
        let is_stacked = [scores.k_transposed, v].iter().all(|&side| graph.shape(side).len() >= 3);
        let is_served = graph.shape(last.outputs[0]).len() <= 4
            && width.max(value_width) <= Attention::MAX_WIDTH
            && queries.max(keys) <= Attention::MAX_LEN;
        (is_stacked && is_served).then_some(scores)
    }

    /// The node that makes a value, if the value need not exist.
    fn private_maker(&self, value: ValueId) -> Option<&Node> {
        (self.uses[value] == 1 && !self.graph.is_cut(value)).then(|| self.graph.maker(value))
    }

    fn scores(&self, value: ValueId, depth: usize) -> Option<Scores> {
        let graph = self.graph;
        let node = self.private_maker(value)?;
        let earlier = |input: ValueId| {
            let depth = depth.checked_sub(1).filter(|_| graph.shape(input) == graph.shape(value))?;
            self.scores(input, depth)
        };
        let masked = |input: ValueId, mask: Mask, operand: ValueId| {
            let mut scores = earlier(input).filter(|_| !graph.values[operand].tracked)?;
            scores.masks.push((mask, operand));
            (scores.masks.len() <= Scoring::MAX_MASKS).then_some(scores)
        };
        if let Some((input, factor)) = scaling(graph, value) {
            return earlier(input)?.times(factor);
        }
        match (&node.op, &node.inputs[..]) {
            (Op::Matmul, &[q, k_transposed]) => {
                Some(Scores { q, k_transposed, scale: 1.0, masks: Vec::new(), site: node.site.clone() })
            }
            (Op::Map(Function::Binary(Binary::Add)), &[a, b]) => {
                let add = Mask::Add { factor: Real(1.0) };
                masked(a, add, b).or_else(|| masked(b, add, a))
            }
            (Op::Map(Function::Binary(Binary::Sub)), &[a, b]) => masked(a, Mask::Add { factor: Real(-1.0) }, b),
            (Op::Map(Function::Select), &[condition, chosen, other]) => {
                let replaced = |input, filling: ValueId, where_zero| {
                    let value = Real(known::number(graph, filling)?);
                    masked(input, Mask::Replace { where_zero, value }, condition)
                };
                replaced(chosen, other, true).or_else(|| replaced(other, chosen, false))
            }
            _ => None,
        }
    }
}

/// The tensor and the known number whose product a value is. The number is neither 0 nor infinite.
fn scaling(graph: &Graph, value: ValueId) -> Option<(ValueId, f32)> {
    let node = graph.maker(value);
    let times = |input, number| Some((input, known::number(graph, number)?));
    let (input, factor) = match (&node.op, &node.inputs[..]) {
        (Op::Map(Function::Copy), &[x]) => (x, 1.0),
        (&Op::Map(Function::Unary(Unary::Affine(factor, shift))), &[x]) if shift.0 == 0.0 => (x, factor.0),
        (Op::Map(Function::Binary(Binary::Mul)), &[a, b]) => times(a, b).or_else(|| times(b, a))?,
        (Op::Map(Function::Binary(Binary::Div)), &[a, b]) => (a, known::number(graph, b)?.recip()),
        _ => return None,
    };
    (factor.is_normal() && graph.form(input) == graph.form(value) && !graph.is_cut(value)).then_some((input, factor))
}

impl Scores {
    fn times(mut self, number: f32) -> Option<Self> {
        self.scale *= number;
        for (mask, _) in &mut self.masks {
            if let Mask::Add { factor: own } | Mask::Replace { value: own, .. } = mask {
                own.0 *= number;
            }
        }
        self.scale.is_normal().then_some(self)
    }

    /// `value` without a scale of its own, which goes to the scores.
    fn unscaled(&mut self, graph: &Graph, value: ValueId) -> ValueId {
        match scaling(graph, value) {
            Some((input, factor)) if (self.scale * factor).is_normal() => {
                self.scale *= factor;
                input
            }
            _ => value,
        }
    }

    /// The keys, a row each.
    fn keys(&mut self, graph: &mut Graph) -> ValueId {
        let transposed = self.unscaled(graph, self.k_transposed);
        let (order, shape) = layout::transposed(graph.shape(transposed));
        let swap = Op::Permute(order);
        if graph.maker(transposed).op == swap && !graph.is_cut(transposed) {
            return self.unscaled(graph, graph.maker(transposed).inputs[0]);
        }
        graph.add_following(swap, vec![transposed], &shape, &self.site)
    }

    /// The node that takes the place of `last`.
    fn joined_to(mut self, graph: &mut Graph, last: &Node) -> Node {
        let y = last.outputs[0];
        let shape = graph.shape(y).to_vec();
        let batch = &shape[..shape.len() - 2];
        let mut inputs = vec![self.unscaled(graph, self.q), self.keys(graph), last.inputs[1]];
        for input in &mut inputs {
            let whole = [batch, &graph.shape(*input)[graph.shape(*input).len() - 2..]].concat();
            if graph.shape(*input) != whole {
                *input = graph.add_following(Op::Expand, vec![*input], &whole, &self.site);
            }
        }
        let size = [shape[batch.len()], graph.shape(inputs[1])[batch.len()]];
        let mut scoring = Scoring { scale: Real(self.scale), masks: [None; Scoring::MAX_MASKS] };
        for (place, &(mask, operand)) in self.masks.iter().enumerate() {
            // The kernels broadcast it by themselves.
            let maker = graph.maker(operand);
            let operand = if maker.op == Op::Expand { maker.inputs[0] } else { operand };
            let causal = self.is_causal(graph, place, operand, size);
            let replaces = matches!(mask, Mask::Replace { .. });
            scoring.masks[place] = Some(if causal { Mask::Causal { replaces } } else { mask });
            inputs.extend((!causal).then_some(operand));
        }
        graph.note_fusion(&self.site, &last.site);
        let statistics = graph.value(Form::floats(&[batch, &[size[0], 2]].concat()), &last.site.layer);
        Node { op: Op::Attention(scoring), inputs, outputs: vec![y, statistics], site: last.site.clone() }
    }

    /// Whether the mask at `place` hides just the keys after each query, for good.
    fn is_causal(&self, graph: &Graph, place: usize, operand: ValueId, size: [usize; 2]) -> bool {
        let reopens = |(it, _): &(Mask, _)| matches!(it, Mask::Replace { value, .. } if value.0 != f32::NEG_INFINITY);
        let is_matrix = graph.shape(operand).ends_with(&size) && graph.form(operand).count() == size[0] * size[1];
        if !is_matrix || self.masks[place + 1..].iter().any(reopens) {
            return false;
        }
        // Another mask could bring the scores that are left as low as a finite number brings the hidden ones.
        let ceiling = if self.masks.len() == 1 { HIDING } else { f32::NEG_INFINITY };
        (0..size[0]).all(|query| {
            let Some(row) = known::row(graph, operand, query) else { return false };
            let (seen, hidden) = row.split_at(row.len().min(query + 1));
            match self.masks[place].0 {
                Mask::Add { factor } => {
                    seen.iter().all(|term| term * factor.0 == 0.0)
                        && hidden.iter().all(|term| term * factor.0 <= ceiling)
                }
                Mask::Replace { where_zero, value } => {
                    let picks = |condition: &f32| (*condition == 0.0) == where_zero;
                    value.0 <= ceiling && !seen.iter().any(picks) && hidden.iter().all(picks)
                }
                Mask::Causal { .. } => true,
            }
        })
    }
}
