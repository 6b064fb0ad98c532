//! Refuses code that does something else at each call, since a plan would repeat the first call for ever.

use super::{Open, Timing};
use crate::graph::{Graph, Node, Op};
use crate::{Result, ensure, error};

const ADVICE: &str = "A planned step is recorded once and replayed. For new random numbers at each step, call \
    `Tensor::randn` or `Tensor::rand`; for a number that changes, use a `Scalar`; pass other values as inputs, and make \
    parameters and optimizers outside the step";

pub(super) fn check(first: &Open, second: &Open) -> Result<()> {
    let mut pairs = first.graph.nodes.iter().zip(&second.graph.nodes);
    if let Some((node, _)) = pairs.find(|(ours, theirs)| !same([&first.graph, &second.graph], ours, theirs)) {
        let what = match (node.site.caller, &node.op) {
            (Some(caller), _) => format!("the tensor made at {caller}"),
            (None, Op::Read(_)) => "a parameter".into(),
            (None, op) => format!("the operation {}", op.name()),
        };
        return Err(error!(Invalid, "{what}, in {}, differs from one call to the next. {ADVICE}", node.site.layer));
    }
    let numbers = |open: &Open| open.feed.numbers.iter().map(|it| it(Timing::NOW).to_bits()).collect::<Vec<_>>();
    let is_same = first.graph.nodes.len() == second.graph.nodes.len()
        && first.graph.writes == second.graph.writes
        && numbers(first) == numbers(second);
    ensure!(is_same, Invalid, "the step differs from one call to the next. {ADVICE}");
    Ok(())
}

fn same([our_graph, their_graph]: [&Graph; 2], ours: &Node, theirs: &Node) -> bool {
    let same_value = |&value: &usize| {
        let [ours, theirs] = [our_graph, their_graph].map(|graph| &graph.values[value]);
        ours.form == theirs.form && ours.tracked == theirs.tracked
    };
    ours.op == theirs.op && ours.is_wired_as(theirs) && ours.outputs.iter().all(same_value)
}
