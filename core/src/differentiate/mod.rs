//! Reverse-mode gradients. The rules are written once, over a [`Builder`]: this pass gives them a graph to add to, and
//! operations that run at once give them a device.

mod builder;
mod rules;
mod shared;
mod sum;

use std::collections::{HashMap, HashSet};

pub(crate) use builder::Builder;
pub(crate) use rules::Saved;
use shared::Shared;
pub(crate) use sum::{Gradient, Sum};

use crate::Result;
use crate::graph::{Form, Graph, Node, Op, Phase, Site, ValueId};

/// The graph with each [`Op::Backward`] replaced by the operations that compute its gradients.
pub fn differentiate(graph: Graph) -> Result<Graph> {
    let mut outcome = Ok(());
    let graph = graph.rebuilt(|graph, node| {
        if node.op != Op::Backward || outcome.is_err() {
            graph.push(node);
            return None;
        }
        backward(graph, &node).map_err(|error| outcome = Err(error)).ok()
    });
    outcome.map(|()| graph)
}

/// Adds operations to a graph.
struct Adding<'a> {
    graph: &'a mut Graph,
    site: Site,
}

impl Builder<ValueId> for Adding<'_> {
    fn shape(&self, value: &ValueId) -> Vec<usize> {
        self.graph.shape(*value).to_vec()
    }

    fn apply(&mut self, op: Op, inputs: &[&ValueId], forms: Vec<Form>) -> Result<Vec<ValueId>> {
        Ok(self.graph.add(op, inputs.iter().map(|&&input| input).collect(), forms, &self.site))
    }
}

type Sums = HashMap<ValueId, Sum<ValueId>>;

fn backward(graph: &mut Graph, request: &Node) -> Result<Vec<ValueId>> {
    let loss = request.inputs[0];
    let watched = &request.inputs[1..];
    let mut path = graph.tracked_ancestors(loss);
    let mut wanted: HashSet<_> = watched.iter().copied().collect();
    path.retain(|&value| {
        let node = graph.maker(value);
        node.op != Op::Watch && node.inputs.iter().any(|input| wanted.contains(input)) && wanted.insert(value)
    });

    let first_new = graph.values.len();
    let mut shared = Shared::find(graph, &path, &wanted);
    let shape = graph.shape(loss).to_vec();
    let mut adding = Adding { site: request.site.clone(), graph };
    let mut sums = Sums::from([(loss, Sum::ones(&mut adding, &shape)?)]);
    for &value in path.iter().rev() {
        let Some(sum) = sums.remove(&value).or_else(|| shared.has(value).then(Sum::default)) else { continue };
        let mut node = adding.graph.maker(value).clone();
        adding.site = Site { phase: Phase::Backward, ..node.site.clone() };
        let shape = adding.shape(&value);
        let dy = sum.total(&mut adding, &shape)?;
        // A gradient is charged to the layer whose output it belongs to, rather than the one that computed it.
        for charged in [dy, adding.graph.base(dy)].into_iter().filter(|&charged| charged >= first_new) {
            adding.graph.values[charged].owner = node.site.layer.clone();
        }
        // A shared weight's gradient waits for the last of its bundle.
        let is_shared = shared.has(value);
        let is_wanted = |(place, input)| wanted.contains(input) && (place == 0 || !is_shared);
        pass_on(&mut adding, &mut sums, &node, dy, node.inputs.iter().enumerate().map(is_wanted).collect())?;
        adding.site.layer = node.site.layer.clone();
        if is_shared && let Some([x, dy]) = shared.add(&mut adding, value, [node.inputs[0], dy])? {
            node.inputs[0] = x;
            pass_on(&mut adding, &mut sums, &node, dy, node.inputs.iter().map(|it| wanted.contains(it)).collect())?;
        }
    }
    let total = |watch: &ValueId| {
        let shape = adding.shape(watch);
        adding.site.layer = adding.graph.values[*watch].owner.clone();
        sums.remove(watch).unwrap_or_default().total(&mut adding, &shape)
    };
    watched.iter().map(total).collect()
}

/// Adds to the sums of the node's inputs that are `wanted`.
fn pass_on(adding: &mut Adding, sums: &mut Sums, node: &Node, dy: ValueId, wanted: Vec<bool>) -> Result<()> {
    let saved = Saved::new(adding, node.op.clone(), &Vec::from_iter(&node.inputs), &node.outputs, &wanted);
    for (&input, gradient) in node.inputs.iter().zip(saved.pass_back(adding, dy, &wanted)?) {
        if let Some(gradient) = gradient {
            adding.site.layer = adding.graph.maker(input).site.layer.clone();
            sums.entry(input).or_default().add(adding, gradient)?;
        }
    }
    Ok(())
}
