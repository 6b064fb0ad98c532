//! Joins work on elements, and the folds among it, into chains that each take one kernel.
//!
//! One sweep does it. A group stays open, and can take in the nodes that use it, until something outside needs one of
//! its results. So no open group depends on another, any two can merge, and a group can run where its last node stood.

use std::collections::HashMap;

use tare_kernels::Formula;

use super::simplify::filling;
use crate::graph::{Argument, Binary, Composer, Fold, Function, Graph, Node, Op, ValueId};
use crate::layout::folded_shape;

/// Up to this many elements, a launch costs more than computing a broadcast value once for each.
const SMALL_CHAIN: usize = 1 << 16;
/// A fold whose result goes back to its elements is done by one team of threads. That suits runs up to this long...
const SHORT_RUN: usize = 1 << 10;
/// ...and up to this long, given at least [`MANY_RUNS`] to occupy the device.
const LONG_RUN: usize = 1 << 15;
const MANY_RUNS: usize = 128;

/// Nodes that can run as one chain.
struct Group {
    /// Their places, in rising order.
    nodes: Vec<usize>,
    shape: Vec<usize>,
    folded: Vec<usize>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

pub(super) fn join(mut graph: Graph) -> Graph {
    let groups = find_groups(&graph);
    let mut nodes: Vec<_> = graph.nodes.iter().cloned().map(Some).collect();
    for group in groups.iter().flatten() {
        let node = chain(&graph, group);
        for part in group.nodes.iter().filter_map(|&place| nodes[place].take()) {
            graph.note_fusion(&part.site, &node.site);
        }
        nodes[group.nodes[group.nodes.len() - 1]] = Some(node);
    }
    graph.with_nodes(nodes.into_iter().flatten())
}

/// Each group, at the place of its last node.
fn find_groups(graph: &Graph) -> Vec<Option<Group>> {
    let uses = graph.uses();
    let mut groups: Vec<Option<Group>> = Vec::new();
    // For each node in an open group, the place of that group.
    let mut open: Vec<Option<usize>> = vec![None; graph.nodes.len()];
    let mut last_product = 0;
    for (place, node) in graph.nodes.iter().enumerate() {
        // A fill is no work: each chain that uses it holds the number itself.
        let joins = node.op.joins_chains() && filling(graph, node.outputs[0]).is_none();
        let mut own = joins.then(|| Group::of(graph, &uses, vec![place])).flatten();
        for &input in &node.inputs {
            let Some(at) = open[graph.place(input)] else { continue };
            let Some(other) = &groups[at] else { continue };
            other.nodes.iter().for_each(|&member| open[member] = None);
            // Waiting across a product would hold all the group's inputs instead of its result.
            let waits = at < last_product && other.whole_inputs(graph) > 1;
            if waits || graph.nodes[at].site.phase != node.site.phase {
                continue;
            }
            if let Some(merged) = own.as_ref().and_then(|own| own.merged(other, graph, &uses)) {
                own = Some(merged);
                groups[at] = None;
            }
        }
        own.iter().flat_map(|own| &own.nodes).for_each(|&member| open[member] = Some(place));
        groups.push(own);
        if node.op.is_product() {
            last_product = place;
        }
    }
    groups
}

impl Group {
    fn merged(&self, other: &Self, graph: &Graph, uses: &[usize]) -> Option<Self> {
        let mut nodes = [&self.nodes[..], &other.nodes].concat();
        nodes.sort_unstable();
        Self::of(graph, uses, nodes)
    }

    /// The group of these nodes, if one kernel can run them, and is likely to be faster than several.
    fn of(graph: &Graph, uses: &[usize], places: Vec<usize>) -> Option<Self> {
        let nodes = || places.iter().map(|&place| &graph.nodes[place]);
        let span = |it: &Node| graph.form(if it.op.folded_axes().is_some() { it.inputs[0] } else { it.outputs[0] });
        let fold = nodes().find(|node| node.op.folded_axes().is_some());
        let domain = span(fold.or(nodes().max_by_key(|node| span(node).count()))?);
        let folded = fold.and_then(|fold| fold.op.folded_axes());
        let kept = folded_shape(&domain.shape, folded.unwrap_or_default());
        let runs: usize = kept.iter().product();
        let run = domain.count() / runs;
        let may_return = places.len() == 1 || run <= SHORT_RUN || run <= LONG_RUN && runs >= MANY_RUNS;

        let mut inputs = Vec::new();
        let mut instructions = 0;
        let mut inner_uses = vec![0; places.len()];
        let mut follows_fold = vec![false; places.len()];
        for (index, node) in nodes().enumerate() {
            instructions += Composer::most_instructions(&node.op);
            for &input in &node.inputs {
                match places.binary_search(&graph.place(input)) {
                    Ok(_) if matches!(graph.maker(input).op, Op::Fold(Fold::ArgMax, _)) => return None,
                    Ok(maker) => {
                        inner_uses[maker] += 1;
                        follows_fold[index] |= follows_fold[maker];
                    }
                    Err(_) if filling(graph, input).is_some() => instructions += 1,
                    Err(_) if inputs.contains(&input) => {}
                    Err(_) => inputs.push(input),
                }
            }
            let is_wide = span(node).shape == domain.shape;
            let own_axes = node.op.folded_axes();
            let returns = is_wide && follows_fold[index] || matches!(node.op, Op::Softmax { .. });
            // A batch norm's runs are channels, which lie side by side: a few teams would be left with all the work.
            let is_long = !may_return || matches!(node.op, Op::Standardize(_)) && domain.count() > SMALL_CHAIN / 4;
            if returns && is_long || own_axes.is_some() && (!is_wide || own_axes != folded) {
                return None;
            }
            follows_fold[index] |= own_axes.is_some();
        }

        let mut outputs = Vec::new();
        for (node, inner_uses) in nodes().zip(inner_uses) {
            let result = node.outputs[0];
            let is_output = uses[result] > inner_uses;
            let is_spread = ![&domain.shape[..], &kept].contains(&graph.shape(result));
            if is_spread && (is_output || domain.count() > SMALL_CHAIN) {
                return None;
            }
            outputs.extend(is_output.then_some(result));
        }
        let fits = inputs.len() + outputs.len() <= Formula::MAX_OPERANDS
            && instructions + inputs.len() <= Formula::MAX_INSTRUCTIONS;
        let folded = folded.unwrap_or_default().to_vec();
        fits.then(|| Self { shape: domain.shape.clone(), nodes: places, folded, inputs, outputs })
    }

    /// The number of its inputs that are as large as it is.
    fn whole_inputs(&self, graph: &Graph) -> usize {
        self.inputs.iter().filter(|&&input| graph.shape(input) == self.shape).count()
    }
}

fn chain(graph: &Graph, group: &Group) -> Node {
    let mut composer = Composer::default();
    let mut registers = HashMap::new();
    for node in group.nodes.iter().map(|&place| &graph.nodes[place]) {
        let argument = |input: &ValueId| match (registers.get(input), group.inputs.iter().position(|it| it == input)) {
            (Some(&register), _) => Argument::Register(register),
            (None, Some(place)) => Argument::Input(place),
            (None, None) => Argument::Register(composer.add(&graph.maker(*input).op, &[], &group.shape)),
        };
        let arguments: Vec<_> = node.inputs.iter().map(argument).collect();
        registers.insert(node.outputs[0], composer.add(&node.op, &arguments, &group.shape));
    }
    let results = group.outputs.iter().map(|output| registers[output]).collect();
    let mut chain = composer.finish(group.inputs.len(), results, &group.shape, &group.folded);
    // A transposed convolution's bias is added apart from its kernel, but must not raise its precision.
    for node in group.nodes.iter().map(|&place| &graph.nodes[place]) {
        if let (Op::Map(Function::Binary(Binary::Add)), &[y, bias]) = (&node.op, &node.inputs[..])
            && matches!(graph.maker(y).op, Op::ConvTranspose(_))
            && graph.form(bias).count() == graph.shape(y)[1]
        {
            chain.coefficients.extend(group.inputs.iter().position(|&input| input == bias));
        }
    }
    // The kernel goes by the name of the layer that holds its first result.
    let site = graph.maker(group.outputs[0]).site.clone();
    Node { op: Op::Chain(chain), inputs: group.inputs.clone(), outputs: group.outputs.clone(), site }
}
