//! Removes what does nothing, and clears views out of the way of chains.

use crate::Real;
use crate::graph::{Binary, Function, Graph, Node, Op, Unary, ValueId};

/// Drops the operations that give their input back. It keeps every gradient as it is.
pub(super) fn drop_identities(graph: Graph, all_f32: bool) -> Graph {
    graph.rebuilt(|graph, node| {
        let is_idle = is_idle_view(graph, &node) || all_f32 && node.op == Op::Map(Function::Copy);
        if is_idle && graph.values[node.inputs[0]].tracked == graph.values[node.outputs[0]].tracked {
            return Some(node.inputs);
        }
        graph.push(node);
        None
    })
}

/// For a graph that has its gradients.
pub(super) fn simplify(graph: Graph) -> Graph {
    graph.rebuilt(|graph, node| add(graph, node).map(|value| vec![value]))
}

/// Adds a simpler form of the node, or gives a value that is equal to its result.
fn add(graph: &mut Graph, mut node: Node) -> Option<ValueId> {
    match node.op {
        Op::Watch | Op::Detach => return Some(node.inputs[0]),
        Op::Reshape => node.inputs[0] = behind(graph, node.inputs[0], &Op::Reshape),
        // A function broadcasts its arguments by itself.
        Op::Map(_) => node.inputs.iter_mut().for_each(|input| *input = behind(graph, *input, &Op::Expand)),
        _ => {}
    }
    if is_idle_view(graph, &node) || multiplies_by_one(graph, &node) {
        return Some(node.inputs[0]);
    }
    if let Some(value) = filled_result(graph, &node) {
        node.op = Op::Map(Function::Fill(Real(value)));
        node.inputs.clear();
    }
    let node = before_reshape(graph, &node).unwrap_or(node);
    graph.push(node);
    None
}

fn is_idle_view(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Reshape | Op::Expand | Op::Narrow { .. } => graph.shape(node.inputs[0]) == graph.shape(node.outputs[0]),
        Op::Permute(order) => order.is_sorted(),
        Op::Cat(_) => node.inputs.len() == 1,
        _ => false,
    }
}

/// The input of the `op` that makes `value`, or else `value` itself.
fn behind(graph: &Graph, value: ValueId, op: &Op) -> ValueId {
    let maker = graph.maker(value);
    if maker.op == *op { behind(graph, maker.inputs[0], op) } else { value }
}

/// The number that all of a value's elements are, if that is known.
pub(super) fn filling(graph: &Graph, value: ValueId) -> Option<f32> {
    match graph.maker(value).op {
        Op::Map(Function::Fill(Real(number))) => Some(number),
        _ => None,
    }
}

/// Whether it is `x * 1`, which is how backward starts.
fn multiplies_by_one(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Map(Function::Binary(Binary::Mul))
        && filling(graph, node.inputs[1]) == Some(1.0)
        && graph.shape(node.inputs[0]) == graph.shape(node.outputs[0])
}

fn filled_result(graph: &Graph, node: &Node) -> Option<f32> {
    let number = filling(graph, *node.inputs.first()?)?;
    match node.op {
        Op::Map(Function::Unary(Unary::Affine(factor, shift))) => Some(number * factor.0 + shift.0),
        _ => node.op.is_view().then_some(number),
    }
}

/// Turns `f(squeeze(x))` into `squeeze(f(x))`, so that `f` can join the chain that makes `x`. This adds the function,
/// and gives the reshape that follows it.
fn before_reshape(graph: &mut Graph, node: &Node) -> Option<Node> {
    let Op::Map(_) = node.op else { return None };
    let result = node.outputs[0];
    let long_axes = |value| graph.shape(value).iter().filter(|&&len| len > 1);
    let inner = node.inputs.iter().find_map(|&input| {
        let inner = behind(graph, input, &Op::Reshape);
        let suits = inner != input && graph.maker(inner).op.joins_chains() && long_axes(inner).eq(long_axes(result));
        suits.then_some(inner)
    })?;
    let is_single = |graph: &Graph, value| graph.form(value).count() == 1;
    if !node.inputs.iter().all(|&input| is_single(graph, input) || graph.shape(input) == graph.shape(result)) {
        return None;
    }
    let shape = graph.shape(inner).to_vec();
    let mut inputs = Vec::new();
    for &input in &node.inputs {
        let is_repeated = is_single(graph, input) && !is_single(graph, result);
        let form = graph.form(input).shaped(if is_repeated { &[] } else { &shape });
        let output = graph.value(form, &node.site.layer);
        let reshape = Node { op: Op::Reshape, inputs: vec![input], outputs: vec![output], site: node.site.clone() };
        inputs.push(add(graph, reshape).unwrap_or(output));
    }
    let early = graph.add_one(node.op.clone(), inputs, graph.form(result).shaped(&shape), &node.site);
    graph.values[early].owner = graph.values[result].owner.clone();
    Some(Node { op: Op::Reshape, inputs: vec![early], ..node.clone() })
}
