//! Joins chains of the backward pass that read the same tensor and do not need each other, such as an activation that
//! is computed again and its slope, or the sums for a norm's parameters. What needs the earlier one waits with it.

use tare_kernels::{Formula, Instruction};

use crate::graph::{Chain, Composer, Graph, Node, Op, Phase, ValueId};

/// The most nodes that a chain waits for: the gradients of one layer, with their views.
const REACH: usize = 12;

pub(super) fn join(mut graph: Graph) -> Graph {
    let mut nodes: Vec<Node> = Vec::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        let mut waiting = Vec::new();
        for place in (nodes.len().saturating_sub(REACH)..nodes.len()).rev() {
            let Some(both) = joined(&graph, &nodes[place], &node) else { continue };
            let mut delayed = nodes[place].outputs.clone();
            let needs = |node: &Node, values: &[ValueId]| node.inputs.iter().any(|input| values.contains(input));
            for later in &nodes[place + 1..] {
                delayed.extend(if needs(later, &delayed) { &later.outputs[..] } else { &[] });
            }
            // A convolution's operands are too large to hold for longer.
            let is_held_up = |later: &Node| matches!(later.op, Op::Conv(..)) && needs(later, &delayed);
            if !needs(&node, &delayed) && !nodes[place..].iter().any(is_held_up) {
                nodes.remove(place);
                waiting.splice(..0, nodes.extract_if(place.., |later| needs(later, &delayed)));
                node = both;
            }
        }
        nodes.push(node);
        nodes.append(&mut waiting);
    }
    graph.with_nodes(nodes)
}

/// One node for both, if they are chains that gain by it.
fn joined(graph: &Graph, first: &Node, second: &Node) -> Option<Node> {
    let (Op::Chain(a), Op::Chain(b)) = (&first.op, &second.op) else { return None };
    let folds = |chain: &&Chain| chain.formula.instructions.iter().any(|it| matches!(it, Instruction::Fold(..)));
    let folded = &[a, b].into_iter().find(folds).unwrap_or(a).folded;
    let suits = [first, second].iter().all(|node| node.site.phase == Phase::Backward)
        && a.shape == b.shape
        // A batch norm's chains are better joined to the layers that read them.
        && [a, b].iter().all(|chain| chain.coefficients.is_empty())
        && (!folds(&b) || b.folded == *folded)
        && first.inputs.iter().any(|input| second.inputs.contains(input) && graph.shape(*input) == a.shape);
    if !suits {
        return None;
    }
    let mut inputs = Vec::new();
    let mut composer = Composer::default();
    let mut results = Vec::new();
    for (node, chain) in [(second, b), (first, a)] {
        let mut place = |input: &ValueId| {
            inputs.extend((!inputs.contains(input)).then_some(*input));
            inputs.iter().take_while(|&known| known != input).count()
        };
        results.extend(composer.include(&chain.formula, &node.inputs.iter().map(&mut place).collect::<Vec<_>>()));
    }
    let chain @ Chain { formula, .. } = &composer.finish(inputs.len(), results, &a.shape, folded);
    let fits = formula.inputs + formula.results.len() <= Formula::MAX_OPERANDS
        && formula.instructions.len() <= Formula::MAX_INSTRUCTIONS;
    let outputs = [&second.outputs[..], &first.outputs].concat();
    fits.then(|| Node { op: Op::Chain(chain.clone()), inputs, outputs, site: second.site.clone() })
}
