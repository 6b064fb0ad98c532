//! Writes batch norm and its gradients as work on elements. It then joins any activation, residual sum or dropout in
//! one chain, and is computed again from the convolution's output instead of being saved.

use crate::Real;
use crate::graph::{Binary, Fold, Form, Function, Graph, Node, Normalization, Op, Pass, Phase, Site, Unary, ValueId};

/// For a graph that has its gradients.
pub(super) fn expand(graph: Graph) -> Graph {
    let uses = graph.uses();
    graph.rebuilt(|graph, node| {
        let Op::Normalize(norm, pass) = node.op else {
            graph.push(node);
            return None;
        };
        let whole = graph.form(node.inputs[0]).clone();
        let mut expansion = Expansion { graph, site: &node.site, norm, whole };
        let results = match pass {
            Pass::Forward => vec![expansion.forward(&node.inputs)],
            Pass::WeightGradient => expansion.weight_gradient(&node.inputs),
            Pass::InputGradient => vec![expansion.input_gradient(&node.inputs, &uses)],
        };
        for (&old, &new) in node.outputs.iter().zip(&results) {
            let base = graph.base(new);
            graph.values[base].owner = graph.values[old].owner.clone();
        }
        Some(results)
    })
}

struct Expansion<'a> {
    graph: &'a mut Graph,
    site: &'a Site,
    norm: Normalization,
    /// That of the input and of its gradient.
    whole: Form,
}

impl Expansion<'_> {
    fn forward(&mut self, inputs: &[ValueId]) -> ValueId {
        let vectors = [1, 2, 3, 4].map(|place| self.spread(inputs[place]));
        self.standardize(inputs[0], vectors)
    }

    fn weight_gradient(&mut self, inputs: &[ValueId]) -> Vec<ValueId> {
        // Both sums start from one node, so that they meet in one chain even where a product makes the gradient.
        let dy = self.add(Op::Map(Function::Unary(Unary::Affine(Real(1.0), Real(0.0)))), vec![inputs[0]]);
        let dbias = self.sum(dy);
        let vectors = [self.spread(inputs[2]), self.spread(inputs[3]), self.number(1.0), self.number(0.0)];
        let standard = self.standardize(inputs[1], vectors);
        let weighted = self.add(Op::Map(Function::Binary(Binary::Mul)), vec![dy, standard]);
        let dweight = self.sum(weighted);
        let vector = Form::floats(&self.whole.shape[1..2]);
        [dweight, dbias].map(|sum| self.graph.add_one(Op::Reshape, vec![sum], vector.clone(), self.site)).into()
    }

    /// `(dy - (dbias + standard * dweight) / rows) * weight / deviation`, whose two halves each have the form of a
    /// norm.
    fn input_gradient(&mut self, inputs: &[ValueId], uses: &[usize]) -> ValueId {
        let [mean, variance, weight] = [2, 3, 4].map(|place| self.spread(inputs[place]));
        let mut dy = self.again(inputs[0], 2, uses);
        if self.norm.batch_statistics {
            let [dweight, dbias] = [6, 7].map(|place| self.spread(inputs[place]));
            let explained = self.standardize(inputs[1], [mean, variance, dweight, dbias]);
            let rows = self.whole.count() / self.whole.shape[1];
            let blend = Binary::Blend(Real(1.0), Real(-1.0 / rows as f32));
            dy = self.add(Op::Map(Function::Binary(blend)), vec![dy, explained]);
        }
        let zero = self.number(0.0);
        self.standardize(dy, [zero, variance, weight, zero])
    }

    /// A copy of the activations' slopes that lead to a gradient with no other `users`, so that it is never stored.
    fn again(&mut self, gradient: ValueId, users: usize, uses: &[usize]) -> ValueId {
        let Node { op, mut inputs, site, .. } = self.graph.maker(gradient).clone();
        let is_slope = matches!(op, Op::Map(Function::Slope(_)) | Op::Dropout(..)) && site.phase == Phase::Backward;
        // After a sum of gradients, the slope's result is the one tensor to read rather than several.
        if !is_slope
            || uses.get(gradient) != Some(&users)
            || matches!(self.graph.maker(inputs[0]).op, Op::Map(Function::Binary(_)))
        {
            return gradient;
        }
        inputs[0] = self.again(inputs[0], 1, uses);
        self.add(op, inputs)
    }

    fn add(&mut self, op: Op, inputs: Vec<ValueId>) -> ValueId {
        self.graph.add_one(op, inputs, self.whole.clone(), self.site)
    }

    fn standardize(&mut self, x: ValueId, vectors: [ValueId; 4]) -> ValueId {
        self.add(Op::Standardize(self.norm.epsilon), [&[x], &vectors[..]].concat())
    }

    /// The form of a vector that broadcasts to the whole.
    fn by_channel(&self) -> Form {
        let mut shape = vec![1; self.whole.shape.len()];
        shape[1] = self.whole.shape[1];
        Form::floats(&shape)
    }

    fn spread(&mut self, vector: ValueId) -> ValueId {
        self.graph.add_one(Op::Reshape, vec![vector], self.by_channel(), self.site)
    }

    fn number(&mut self, number: f32) -> ValueId {
        self.graph.add_one(Op::Map(Function::Fill(Real(number))), Vec::new(), Form::floats(&[]), self.site)
    }

    fn sum(&mut self, x: ValueId) -> ValueId {
        let axes = (0..self.whole.shape.len()).filter(|&axis| axis != 1).collect();
        self.graph.add_one(Op::Fold(Fold::Sum, axes), vec![x], self.by_channel(), self.site)
    }
}
