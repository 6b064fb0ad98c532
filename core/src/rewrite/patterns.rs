//! Operations that the kernel before them can do as it stores its result.

use crate::graph::{Binary, Convolution, Dense, Form, Function, Graph, Node, Op, Pass, Unary, ValueId};
use crate::{DType, graph::Window};

/// What takes the place of `last`, and of the node that makes its input `fed`, if the two can be one.
type Pattern = fn(&mut Graph, last: &Node, first: &Node, fed: usize) -> Option<Joined>;

struct Joined {
    op: Op,
    inputs: Vec<ValueId>,
}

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
    // Had the first run under `no_grad`, joining would let a gradient into its inputs.
    let is_cut = !graph.values[between].tracked && first.inputs.iter().any(|&input| graph.values[input].tracked);
    // A view costs nothing, however often it is used.
    let is_shared = uses[between] > 1 && !first.op.is_view();
    if is_shared || is_cut || first.outputs[0] != between {
        return None;
    }
    let Joined { op, inputs } = PATTERNS.iter().find_map(|pattern| pattern(graph, last, &first, fed))?;
    let site = if first.op.is_view() { last.site.clone() } else { first.site };
    if site.layer != last.site.layer {
        graph.fusions.push([last.site.layer.clone(), site.layer.clone()]);
    }
    graph.values[result].owner = site.layer.clone();
    let mut outputs = vec![result];
    if let Op::Conv(Convolution { pool: true, .. }, _) = op {
        let mask = Form { dtype: DType::U8, ..graph.form(result).clone() };
        outputs.push(graph.value(mask, &site.layer));
    }
    Some(Node { op, inputs, outputs, site })
}

/// `relu(layer(x))`. It passes through max pooling, so the convolution may have pooled already.
fn relu(_: &mut Graph, last: &Node, first: &Node, _: usize) -> Option<Joined> {
    let op = match (&last.op, &first.op) {
        (Op::Map(Function::Unary(Unary::Relu)), layer) => match *layer {
            Op::Conv(conv, pass) => Op::Conv(Convolution { relu: true, ..conv }, pass),
            Op::Linear(dense, pass) => Op::Linear(Dense { relu: true, ..dense }, pass),
            _ => return None,
        },
        _ => return None,
    };
    Some(Joined { op, inputs: first.inputs.clone() })
}

/// `max_pool2d(conv2d(x), 2)`.
fn pooling(_: &mut Graph, last: &Node, first: &Node, _: usize) -> Option<Joined> {
    match (&last.op, &first.op) {
        (Op::MaxPool(Window { size: [2, 2], stride: [2, 2], padding: [0, 0], .. }), &Op::Conv(conv, pass))
            if !conv.pool =>
        {
            Some(Joined { op: Op::Conv(Convolution { pool: true, ..conv }, pass), inputs: first.inputs.clone() })
        }
        _ => None,
    }
}

/// `layer(x) + b`, where `b` holds one number for each of the layer's outputs.
fn bias(graph: &mut Graph, last: &Node, first: &Node, fed: usize) -> Option<Joined> {
    if last.op != Op::Map(Function::Binary(Binary::Add)) {
        return None;
    }
    let (op, later_axes) = match first.op {
        Op::Linear(Dense { bias: false, relu: false }, pass) => {
            (Op::Linear(Dense { bias: true, relu: false }, pass), 0)
        }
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
    if !suits {
        return None;
    }
    let bias = graph.add_one(Op::Reshape, vec![term], Form::floats(&[outputs]), &last.site);
    graph.values[bias].tracked = graph.values[term].tracked;
    Some(Joined { op, inputs: [&first.inputs[..], &[bias]].concat() })
}

/// `matmul(x, transpose(parameter))`.
fn transposed_weight(graph: &mut Graph, last: &Node, first: &Node, fed: usize) -> Option<Joined> {
    let suits = last.op == Op::Matmul
        && fed == 1
        && first.op == Op::Permute(vec![1, 0])
        && matches!(graph.maker(first.inputs[0]).op, Op::Read(_) | Op::Watch);
    let op = Op::Linear(Dense { bias: false, relu: false }, Pass::Forward);
    suits.then(|| Joined { op, inputs: vec![last.inputs[0], first.inputs[0]] })
}
