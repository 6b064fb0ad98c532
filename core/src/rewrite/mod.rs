//! Passes from a graph to an equal one that is faster or smaller. Each looks only at the graph, so it does not matter
//! how the model was written, and leaving one out changes no result beyond rounding.

mod attention;
mod chains;
mod known;
mod norms;
mod patterns;
mod repeat;
mod siblings;
mod simplify;

use tare_kernels::{Precision, Target};

use crate::graph::{Graph, Node, Op};

/// The rewrites that come before differentiation, so that gradient rules see the joined operations.
pub fn before_gradients(graph: Graph, target: &Target) -> Graph {
    let all_f32 = target.precision != Precision::Bf16;
    let graph = simplify::drop_identities(graph, all_f32).pruned();
    let graph = if target.fast { attention::fuse(graph).pruned() } else { graph };
    patterns::join(graph).pruned()
}

/// The rewrites of a graph that has its gradients.
pub fn after_gradients(graph: Graph) -> Graph {
    let graph = simplify::simplify(norms::expand(graph)).pruned();
    let graph = repeat::repeat_cheap_work(graph).pruned();
    accumulate_early(siblings::join(chains::join(graph).pruned()))
}

/// Adds each micro-batch's gradient to its sum as soon as it is made, so that they are not all held at once.
fn accumulate_early(mut graph: Graph) -> Graph {
    let turn = |place: usize, node: &Node| match node.op {
        Op::Number(_) => (0, false),
        Op::Accumulate(_) => (graph.place(node.inputs[0]), true),
        _ => (place, false),
    };
    let turns: Vec<_> = graph.nodes.iter().enumerate().map(|(place, node)| turn(place, node)).collect();
    let mut nodes: Vec<_> = turns.into_iter().zip(std::mem::take(&mut graph.nodes)).collect();
    nodes.sort_by_key(|(turn, _)| *turn);
    nodes.into_iter().for_each(|(_, node)| graph.push(node));
    graph
}
