//! Operations that the kernel before them can do as it stores its result.

use crate::DType;
use crate::graph::{Binary, Convolution, Dense, Form, Function, Graph, Node, Op, Pass, Unary, ValueId, Window};

/// The operation and the inputs that take the place of `last`, and of the node that makes its input `fed`, if the two
/// can be one.
type Pattern = fn(&mut Graph, last: &Node, first: &Node, fed: usize) -> Joined;
type Joined = Option<(Op, Vec<ValueId>)>;

const PLAIN: Dense = Dense { bias: false, relu: false };
const PATTERNS: [Pattern; 4] = [relu, pooling, bias, transposed_weight];

pub(super) fn join(graph: Graph) -> Graph {
    let uses = graph.uses();
    graph.rebuilt(|graph, node| {
        let joined = (0..node.inputs.len().min(2)).find_map(|fed| join_to_input(graph, &uses, &node, fed));
        graph.push(joined.unwrap_or(node));
        None
    })
}

fn join_to_input(graph: &mut Graph, uses: &[usize], last: &Node, fed: usize) -> Option<Node> {
    let between = last.inputs[fed];
    let result = *last.outputs.first()?;
    let first = graph.maker(between).clone();
    // A view costs nothing, however often it is used.
    let is_shared = uses[between] > 1 && !first.op.is_view();
    if is_shared || graph.is_cut(between) || first.outputs[0] != between {
        return None;
    }
    let (op, inputs) = PATTERNS.iter().find_map(|pattern| pattern(graph, last, &first, fed))?;
    let site = if first.op.is_view() { last.site.clone() } else { first.site };
    graph.note_fusion(&last.site, &site);
    graph.values[result].owner = site.layer.clone();
    let mut outputs = vec![result];
    if let Op::Conv(Convolution { pool: true, .. }, _) = op {
        let mask = Form { dtype: DType::U8, ..graph.form(result).clone() };
        outputs.push(graph.value(mask, &site.layer));
    }
    Some(Node { op, inputs, outputs, site })
}

/// `relu(layer(x))`. It passes through max pooling, so the convolution may have pooled already.
fn relu(_: &mut Graph, last: &Node, first: &Node, _: usize) -> Joined {
    let op = match first.op {
        Op::Conv(conv, pass) => Op::Conv(Convolution { relu: true, ..conv }, pass),
        Op::Linear(dense, pass) => Op::Linear(Dense { relu: true, ..dense }, pass),
        _ => return None,
    };
    (last.op == Op::Map(Function::Unary(Unary::Relu))).then(|| (op, first.inputs.clone()))
}

/// `max_pool2d(conv2d(x), 2)`.
fn pooling(_: &mut Graph, last: &Node, first: &Node, _: usize) -> Joined {
    let Op::Conv(conv @ Convolution { pool: false, .. }, pass) = first.op else { return None };
    let suits = matches!(last.op, Op::MaxPool(Window { size: [2, 2], stride: [2, 2], padding: [0, 0], .. }));
    suits.then(|| (Op::Conv(Convolution { pool: true, ..conv }, pass), first.inputs.clone()))
}

/// `layer(x) + b`, where `b` holds one number for each of the layer's outputs.
fn bias(graph: &mut Graph, last: &Node, first: &Node, fed: usize) -> Joined {
    if last.op != Op::Map(Function::Binary(Binary::Add)) {
        return None;
    }
    let (op, later_axes) = match first.op {
        Op::Linear(dense @ PLAIN, pass) => (Op::Linear(Dense { bias: true, ..dense }, pass), 0),
        Op::Conv(conv @ Convolution { bias: false, relu: false, pool: false, .. }, pass) => {
            (Op::Conv(Convolution { bias: true, ..conv }, pass), 2)
        }
        _ => return None,
    };
    let term = last.inputs[1 - fed];
    let outputs = graph.shape(first.inputs[1])[0];
    let suits = graph.form(term).count() == outputs
        && graph.shape(term).iter().rev().nth(later_axes) == Some(&outputs)
        && graph.shape(last.outputs[0]) == graph.shape(last.inputs[fed]);
    let bias = suits.then(|| graph.add_following(Op::Reshape, vec![term], &[outputs], &last.site))?;
    Some((op, [&first.inputs[..], &[bias]].concat()))
}

/// `matmul(x, transpose(parameter))`.
fn transposed_weight(graph: &mut Graph, last: &Node, first: &Node, fed: usize) -> Joined {
    let suits = last.op == Op::Matmul
        && fed == 1
        && first.op == Op::Permute(vec![1, 0])
        && matches!(graph.maker(first.inputs[0]).op, Op::Read(_) | Op::Watch);
    suits.then(|| (Op::Linear(PLAIN, Pass::Forward), vec![last.inputs[0], first.inputs[0]]))
}
