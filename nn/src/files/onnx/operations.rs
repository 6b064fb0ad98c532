//! The ONNX form of each operation. A new operation needs an arm in [`translate`]; until then, exporting it is an
//! error.

use tare_core::Real;
use tare_core::graph::{Convolution, Dense, Fold, Gating, Node, Normalization, Op, Pass, Scan, Window};

use super::batch::{Free, Length};
use super::functions::{self, affine};
use super::proto::{Element, Message, float, int, ints};
use super::writer::{Value, Writer};

/// Writes a node, and gives its first output, unless it has no ONNX form. Only gradients use the others.
///
/// The graph has not been rewritten, so nothing is fused. Any length may follow the batch size: take it from `free`.
pub fn translate<'w>(w: &'w Writer, free: &Free, node: &Node, inputs: &[Value<'w>]) -> Option<Value<'w>> {
    let output = *node.outputs.first()?;
    let form = free.recording().graph.form(output);
    let shape = free.shape(output);
    let constant = |shape: &[usize], bytes: &[u8]| match form.dtype.into() {
        Element::Float => w.constant(shape, Element::Float, bytes),
        Element::Int64 => w.integers(shape, bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word).into())),
    };
    Some(match (&node.op, inputs) {
        // One that follows the batch size has been found to repeat one value.
        (Op::Constant(bytes), []) if shape.iter().any(|length| length.varies()) => {
            constant(&[], &bytes[..form.dtype.size()]).with("Expand", w.lengths(&shape))
        }
        (Op::Constant(bytes), []) => constant(&form.shape, bytes),
        (Op::Watch | Op::Detach | Op::Require(_), &[x]) => x,

        (Op::Reshape, &[x]) => reshape(x, &shape),
        (Op::Permute(order), &[x]) if order.is_sorted() => x,
        (Op::Permute(order), &[x]) => x.node("Transpose", &[ints("perm", order)]),
        (&Op::Narrow { axis, .. }, &[x]) => narrow(x, axis, free.start(output), shape[axis]),
        (Op::Expand, &[x]) => x.with("Expand", w.lengths(&shape)),
        (&Op::Cat(axis), _) => w.node("Concat", inputs, &[int("axis", axis)]),

        (&Op::Map(function), _) => functions::translate(w, function, inputs, &shape)?,
        (Op::Fold(kind, axes), &[x]) => fold(*kind, x, axes)?,
        (&Op::Softmax { axis, log }, &[x]) => x.node(if log { "LogSoftmax" } else { "Softmax" }, &[int("axis", axis)]),

        (Op::Matmul, _) => w.apply("MatMul", inputs),
        (Op::Linear(Dense { relu: false, .. }, Pass::Forward), &[x, weight, ref bias @ ..]) => match shape.len() {
            2 => w.node("Gemm", inputs, &[int("transB", 1)]),
            _ => linear(x, transposed(weight), bias),
        },
        (Op::Conv(Convolution { window, groups, relu: false, pool: false, .. }, Pass::Forward), _) => {
            w.node("Conv", inputs, &sliding(window, [ints("dilations", &window.dilation), int("group", *groups)]))
        }
        (Op::ConvTranspose(Convolution { window, groups, .. }), _) => conv_transpose(w, inputs, window, *groups),
        (&Op::Recurrence(scan), _) => unrolled(scan, inputs, &form.shape),
        (Op::MaxPool(window), &[x]) => x.node("MaxPool", &sliding(window, [])),
        (Op::AvgPool(window), &[x]) => x.node("AveragePool", &sliding(window, [int("count_include_pad", 1)])),
        (Op::Normalize(Normalization { epsilon, .. }, Pass::Forward), &[x, mean, var, weight, bias]) => {
            w.node("BatchNormalization", &[x, weight, bias, mean, var], &[float("epsilon", epsilon.0)])
        }
        (&Op::CrossEntropy(Real(smoothing)), &[logits, labels]) => cross_entropy(logits, labels, smoothing),
        (Op::Lookup, _) => w.apply("Gather", inputs),
        (&Op::Take(axis), &[x, indices]) => take(x, axis, indices, &free.shape(node.inputs[1])),
        _ => return None,
    })
}

/// A single length that varies is left for the runtime to infer, so that the shape is a constant.
fn reshape<'w>(x: Value<'w>, shape: &[Length]) -> Value<'w> {
    let inferred = shape.iter().map(|length| if length.varies() { -1 } else { length.fixed });
    match shape.iter().filter(|length| length.varies()).count() {
        1 => x.with("Reshape", x.writer.integers(&[shape.len()], inferred)),
        _ => x.with("Reshape", x.writer.lengths(shape)),
    }
}

fn narrow(x: Value, axis: usize, start: Length, len: Length) -> Value {
    let w = x.writer;
    w.apply("Slice", &[x, w.lengths(&[start]), w.lengths(&[start.plus(len)]), w.list(&[axis])])
}

/// `GatherElements` does not broadcast, so indices that all the other axes share go to `Gather` as a list.
fn take<'w>(x: Value<'w>, axis: usize, indices: Value<'w>, indices_shape: &[Length]) -> Value<'w> {
    match indices_shape.iter().enumerate().all(|(other, &length)| other == axis || length == Length::fixed(1)) {
        true => x.writer.node("Gather", &[x, reshape(indices, &indices_shape[axis..=axis])], &[int("axis", axis)]),
        false => x.writer.node("GatherElements", &[x, indices], &[int("axis", axis)]),
    }
}

fn fold<'w>(kind: Fold, x: Value<'w>, axes: &[usize]) -> Option<Value<'w>> {
    let largest = |x: Value<'w>| x.node("ReduceMax", &[ints("axes", axes)]);
    // tare counts NaN as the largest; runtimes may skip it.
    let nans = || x.apply("IsNaN").cast(Element::Float);
    let any = |marks| largest(marks).with_number("Greater", 0.0);
    Some(match (kind, axes) {
        (Fold::ArgMax, &[axis]) => {
            let place = |x: Value<'w>| x.node("ArgMax", &[int("axis", axis)]);
            let nans = nans();
            any(nans).select(place(nans), place(x))
        }
        (Fold::ArgMax, _) => return None,
        // To ONNX, no axes would mean all of them.
        (_, []) => x,
        (Fold::Sum, _) => x.with("ReduceSum", x.writer.list(axes)),
        (Fold::Mean, _) => x.node("ReduceMean", &[ints("axes", axes)]),
        (Fold::Max, _) => any(nans()).select(x.writer.number(f32::NAN), largest(x)),
    })
}

fn transposed(weight: Value) -> Value {
    weight.node("Transpose", &[ints("perm", &[1, 0])])
}

fn linear<'w>(x: Value<'w>, transposed_weight: Value<'w>, bias: &[Value<'w>]) -> Value<'w> {
    bias.iter().fold(x.with("MatMul", transposed_weight), |product, &bias| product.with("Add", bias))
}

/// Position by position, since ONNX's own recurrent layers would multiply the inputs again.
fn unrolled<'w>(Scan { gating, reverse, with_last }: Scan, inputs: &[Value<'w>], shape: &[usize]) -> Value<'w> {
    let cut = |x, axis, place: usize, len: usize| narrow(x, axis, Length::fixed(place * len), Length::fixed(len));
    let share = |sums, gate| cut(sums, 2, gate, shape[2]);
    let len = shape[1] - usize::from(with_last);
    let weight = transposed(inputs[3]);
    let mut output = inputs[1];
    let mut carry = inputs[2];
    let mut outputs = vec![output; len];
    for position in (0..len).map(|step| if reverse { len - 1 - step } else { step }) {
        let x = cut(inputs[0], 1, position, 1);
        let h = linear(output, weight, &inputs[4..]);
        let sums = x.with("Add", h);
        let [first, second] = [0, 1].map(|gate| share(sums, gate).apply("Sigmoid"));
        if gating == Gating::Lstm {
            let written = first.with("Mul", share(sums, 2).apply("Tanh"));
            carry = second.with("Mul", carry).with("Add", written);
            let squashed = carry.apply("Tanh");
            output = share(sums, 3).apply("Sigmoid").with("Mul", squashed);
        } else {
            let x = share(x, 2);
            let new = first.with("Mul", share(h, 2)).with("Add", x).apply("Tanh");
            carry = second.with("Mul", carry.with("Sub", new)).with("Add", new);
            output = carry;
        }
        outputs[position] = output;
    }
    outputs.extend(with_last.then_some(carry));
    weight.writer.node("Concat", &outputs, &[int("axis", 1)])
}

/// The window is that of the convolution from the result to `x`.
fn conv_transpose<'w>(w: &'w Writer, inputs: &[Value], window: &Window, groups: usize) -> Value<'w> {
    let unreached = [0, 1].map(|axis| window.input[axis] + 2 * window.padding[axis] - reach(window, axis));
    let convolved = |padding: [usize; 2], output_padding: [usize; 2]| {
        let attributes = [
            ints("kernel_shape", &window.size),
            ints("strides", &window.stride),
            ints("pads", &[padding; 2].concat()),
            ints("output_padding", &output_padding),
            ints("dilations", &window.dilation),
            int("group", groups),
        ];
        w.node("ConvTranspose", inputs, &attributes)
    };
    if (0..2).all(|axis| unreached[axis] < window.stride[axis]) {
        return convolved(window.padding, unreached);
    }
    // ONNX Runtime refuses an output padding that only the dilation allows, so it is added afterwards.
    let padded = convolved([0; 2], [0; 2]).with("Pad", w.list(&[&[0; 6][..], &unreached].concat()));
    let crop =
        |y, axis: usize| narrow(y, 2 + axis, Length::fixed(window.padding[axis]), Length::fixed(window.input[axis]));
    (0..2).fold(padded, crop)
}

/// How much of the padded input a window passes over.
fn reach(window: &Window, axis: usize) -> usize {
    (window.output[axis] - 1) * window.stride[axis] + (window.size[axis] - 1) * window.dilation[axis] + 1
}

/// The attributes of a window, and `more`.
fn sliding(window: &Window, more: impl IntoIterator<Item = Message>) -> Vec<Message> {
    // The far side has the near side's padding, or more if the last position needs it.
    let far = [0, 1].map(|axis| {
        reach(window, axis).saturating_sub(window.padding[axis] + window.input[axis]).max(window.padding[axis])
    });
    let pads = ints("pads", &[window.padding, far].concat());
    [ints("kernel_shape", &window.size), ints("strides", &window.stride), pads].into_iter().chain(more).collect()
}

fn cross_entropy<'w>(logits: Value<'w>, labels: Value<'w>, smoothing: f32) -> Value<'w> {
    let w = logits.writer;
    let mean = |x: Value<'w>| x.node("ReduceMean", &[int("keepdims", 0)]);
    let logs = logits.node("LogSoftmax", &[int("axis", 1)]);
    let column = labels.with("Reshape", w.integers(&[2], [-1, 1]));
    let of_labels = mean(w.node("GatherElements", &[logs, column], &[int("axis", 1)]));
    // A masked class has an infinite logarithm, which a share of 0 would turn into NaN.
    if smoothing == 0.0 {
        return affine(of_labels, -1.0, 0.0);
    }
    let of_all = mean(logs);
    affine(of_labels, smoothing - 1.0, 0.0).with("Add", affine(of_all, -smoothing, 0.0))
}
