//! A weight that multiplies few rows at many positions, as in a recurrent cell, gets one gradient for many of them.

use std::collections::{HashMap, HashSet};

use super::{Adding, Builder};
use crate::Result;
use crate::graph::{Dense, Graph, Op, ValueId};

/// The rows that are worth a product of their own. No more than this wait, which bounds their memory.
const ROWS: usize = 1024;
/// Joining fewer uses than this saves less than its copies cost.
const USES: usize = 4;

/// The products, by their results, whose weights' gradients are joined.
#[derive(Default)]
pub(super) struct Shared {
    /// The last of its bundle that the backward pass comes to.
    lasts: HashMap<ValueId, ValueId>,
    /// For each such last one, the inputs and the results' gradients so far.
    waiting: HashMap<ValueId, [Vec<ValueId>; 2]>,
}

impl Shared {
    pub fn find(graph: &Graph, path: &[ValueId], wanted: &HashSet<ValueId>) -> Self {
        let mut uses: HashMap<_, Vec<_>> = HashMap::new();
        for &value in path {
            let node = graph.maker(value);
            let is_product = matches!(node.op, Op::Linear(Dense { relu: false, .. }, _) | Op::Matmul);
            if !is_product || graph.shape(node.inputs[1]).len() != 2 || !wanted.contains(&node.inputs[1]) {
                continue;
            }
            // A bias that a rewrite has joined to its layer is reshaped for each use.
            let bias = node.inputs.get(2).map(|&bias| match graph.maker(bias) {
                maker if maker.op == Op::Reshape && wanted.contains(&bias) => maker.inputs[0],
                _ => bias,
            });
            uses.entry((node.op == Op::Matmul, node.inputs[1], bias, rows(graph, value))).or_default().push(value);
        }
        let bundles = uses.iter().flat_map(|((.., rows), values)| values.chunks((ROWS / rows).max(1)));
        let lasts = bundles.filter(|it| it.len() >= USES).flat_map(|it| it.iter().map(|&value| (value, it[0])));
        Self { lasts: lasts.collect(), ..Self::default() }
    }

    pub fn has(&self, value: ValueId) -> bool {
        self.lasts.contains_key(&value)
    }

    /// Notes a product that it [`has`](Self::has). After the last of a bundle, it gives all their rows.
    pub fn add(&mut self, adding: &mut Adding, value: ValueId, pair: [ValueId; 2]) -> Result<Option<[ValueId; 2]>> {
        let last = self.lasts[&value];
        let rows = rows(adding.graph, value);
        let waiting = self.waiting.entry(last).or_default();
        for (parts, part) in waiting.iter_mut().zip(pair) {
            parts.push(adding.one(Op::Reshape, &[&part], &[rows, adding.graph.form(part).count() / rows])?);
        }
        let mut join = |parts: &[ValueId]| {
            let shape = [parts.len() * rows, adding.shape(&parts[0])[1]];
            adding.one(Op::Cat(0), &parts.iter().collect::<Vec<_>>(), &shape)
        };
        (value == last).then(|| Ok([join(&waiting[0])?, join(&waiting[1])?])).transpose()
    }
}

fn rows(graph: &Graph, value: ValueId) -> usize {
    graph.shape(value).iter().rev().skip(1).product()
}
