//! The ONNX form of each operation. A new operation needs an arm in [`translate`]; until then, exporting it is an error.

use tare_core::Real;
use tare_core::graph::{Convolution, Dense, Fold, Gating, Node, Normalization, Op, Pass, Scan, Window};

use super::batch::{Free, Length};
use super::functions::{self, affine, blend};
use super::proto::{Element, Message, float, int, ints};
use super::writer::Writer;

/// Writes a node, and gives the name of its first output, unless it has no ONNX form. Only gradients use the others.
///
/// The graph has not been rewritten, so nothing is fused. Any length may follow the batch size: take it from `free`.
pub fn translate(w: &mut Writer, free: &Free, node: &Node, inputs: &[&str]) -> Option<String> {
    let output = *node.outputs.first()?;
    let form = free.recording().graph.form(output);
    let shape = free.shape(output);
    Some(match (&node.op, inputs) {
        // One that follows the batch size has been found to repeat one value.
        (Op::Constant(bytes), []) if shape.iter().any(|length| length.varies()) => {
            let value = constant(w, &[], form.dtype.into(), &bytes[..form.dtype.size()]);
            w.expand(&value, &shape)
        }
        (Op::Constant(bytes), []) => constant(w, &form.shape, form.dtype.into(), bytes),
        (Op::Watch | Op::Detach | Op::Require(_), &[x]) => x.into(),

        (Op::Reshape, &[x]) => reshape(w, x, &shape),
        (Op::Permute(order), &[x]) if order.is_sorted() => x.into(),
        (Op::Permute(order), _) => w.node("Transpose", inputs, &[ints("perm", order)]),
        (&Op::Narrow { axis, .. }, &[x]) => narrow(w, x, axis, free.start(output), shape[axis]),
        (Op::Expand, &[x]) => w.expand(x, &shape),
        (&Op::Cat(axis), _) => w.node("Concat", inputs, &[int("axis", axis)]),

        (&Op::Map(function), _) => functions::translate(w, function, inputs, &shape)?,
        (Op::Fold(kind, axes), &[x]) => fold(w, *kind, x, axes)?,
        (&Op::Softmax { axis, log: false }, _) => w.node("Softmax", inputs, &[int("axis", axis)]),
        (&Op::Softmax { axis, log: true }, _) => w.node("LogSoftmax", inputs, &[int("axis", axis)]),

        (Op::Matmul, _) => w.apply("MatMul", inputs),
        (Op::Linear(Dense { relu: false, .. }, Pass::Forward), _) => linear(w, inputs, shape.len()),
        (Op::Conv(Convolution { window, groups, relu: false, pool: false, .. }, Pass::Forward), _) => {
            w.node("Conv", inputs, &sliding(window, [ints("dilations", &window.dilation), int("group", *groups)]))
        }
        (Op::ConvTranspose(Convolution { window, groups, .. }), _) => conv_transpose(w, inputs, window, *groups),
        (&Op::Recurrence(scan), _) => unrolled(w, scan, inputs, &form.shape),
        (Op::MaxPool(window), _) => w.node("MaxPool", inputs, &sliding(window, [])),
        (Op::AvgPool(window), _) => w.node("AveragePool", inputs, &sliding(window, [int("count_include_pad", 1)])),
        (Op::Normalize(Normalization { epsilon, .. }, Pass::Forward), &[x, mean, var, weight, bias]) => {
            w.node("BatchNormalization", &[x, weight, bias, mean, var], &[float("epsilon", epsilon.0)])
        }
        (&Op::CrossEntropy(Real(smoothing)), &[logits, labels]) => cross_entropy(w, logits, labels, smoothing),
        (Op::Lookup, _) => w.apply("Gather", inputs),
        (&Op::Take(axis), &[x, indices]) => take(w, x, axis, indices, &free.shape(node.inputs[1])),
        _ => return None,
    })
}

fn constant(w: &mut Writer, shape: &[usize], element: Element, bytes: &[u8]) -> String {
    match element {
        Element::Float => w.constant(shape, element, bytes),
        Element::Int64 => w.integers(shape, bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word).into())),
    }
}

/// A single length that varies is left for the runtime to infer, so that the shape is a constant.
fn reshape(w: &mut Writer, x: &str, shape: &[Length]) -> String {
    let shape = match shape.iter().filter(|length| length.varies()).count() {
        1 => w.integers(&[shape.len()], shape.iter().map(|length| if length.varies() { -1 } else { length.fixed })),
        _ => w.lengths(shape),
    };
    w.apply("Reshape", &[x, &shape])
}

fn narrow(w: &mut Writer, x: &str, axis: usize, start: Length, len: Length) -> String {
    let starts = w.lengths(&[start]);
    let ends = w.lengths(&[start.plus(len)]);
    let axes = w.axes(&[axis]);
    w.apply("Slice", &[x, &starts, &ends, &axes])
}

/// `GatherElements` does not broadcast, so indices that all the other axes share go to `Gather` as a list.
fn take(w: &mut Writer, x: &str, axis: usize, indices: &str, indices_shape: &[Length]) -> String {
    let mut lengths = indices_shape.iter().enumerate();
    if !lengths.all(|(other, &length)| other == axis || length == Length::fixed(1)) {
        return w.node("GatherElements", &[x, indices], &[int("axis", axis)]);
    }
    let list = reshape(w, indices, &indices_shape[axis..=axis]);
    w.node("Gather", &[x, &list], &[int("axis", axis)])
}

fn fold(w: &mut Writer, kind: Fold, x: &str, axes: &[usize]) -> Option<String> {
    Some(match (kind, axes) {
        (Fold::ArgMax, &[axis]) => {
            let (nans, has_nan) = find_nans(w, x, axes);
            let [first_nan, largest] = [&nans, x].map(|values| w.node("ArgMax", &[values], &[int("axis", axis)]));
            w.apply("Where", &[&has_nan, &first_nan, &largest])
        }
        (Fold::ArgMax, _) => return None,
        // To ONNX, no axes would mean all of them.
        (_, []) => x.into(),
        (Fold::Sum, _) => {
            let axes = w.axes(axes);
            w.apply("ReduceSum", &[x, &axes])
        }
        (Fold::Mean, _) => w.node("ReduceMean", &[x], &[ints("axes", axes)]),
        (Fold::Max, _) => {
            let (_, has_nan) = find_nans(w, x, axes);
            let nan = w.number(f32::NAN);
            let largest = w.node("ReduceMax", &[x], &[ints("axes", axes)]);
            w.apply("Where", &[&has_nan, &nan, &largest])
        }
    })
}

/// 1 for each NaN, and whether there is one along the axes. tare counts NaN as the largest; runtimes may skip it.
fn find_nans(w: &mut Writer, x: &str, axes: &[usize]) -> (String, String) {
    let is_nan = w.apply("IsNaN", &[x]);
    let nans = w.cast(&is_nan, Element::Float);
    let most = w.node("ReduceMax", &[&nans], &[ints("axes", axes)]);
    (nans, w.with_number("Greater", &most, 0.0))
}

fn linear(w: &mut Writer, inputs: &[&str], rank: usize) -> String {
    if rank == 2 {
        return w.node("Gemm", inputs, &[int("transB", 1)]);
    }
    let weight = w.node("Transpose", &inputs[1..2], &[ints("perm", &[1, 0])]);
    let product = w.apply("MatMul", &[inputs[0], &weight]);
    inputs[2..].iter().fold(product, |product, bias| w.apply("Add", &[&product, bias]))
}

/// Position by position, since ONNX's own recurrent layers would multiply the inputs again.
fn unrolled(w: &mut Writer, Scan { gating, reverse, with_last }: Scan, inputs: &[&str], shape: &[usize]) -> String {
    let cut = |w: &mut Writer, x: &str, axis, place: usize, len: usize| {
        narrow(w, x, axis, Length::fixed(place * len), Length::fixed(len))
    };
    let len = shape[1] - usize::from(with_last);
    let weight = w.node("Transpose", &inputs[3..4], &[ints("perm", &[1, 0])]);
    let mut output = inputs[1].to_string();
    let mut carry = inputs[2].to_string();
    let mut outputs = vec![String::new(); len];
    for position in (0..len).map(|step| if reverse { len - 1 - step } else { step }) {
        let x = cut(w, inputs[0], 1, position, 1);
        let product = w.apply("MatMul", &[&output, &weight]);
        let h = inputs[4..].iter().fold(product, |product, bias| w.apply("Add", &[&product, bias]));
        let sums = w.apply("Add", &[&x, &h]);
        let gate = |w: &mut Writer, function, place| {
            let sum = cut(w, &sums, 2, place, shape[2]);
            w.apply(function, &[&sum])
        };
        let [first, second] = [0, 1].map(|place| gate(w, "Sigmoid", place));
        if gating == Gating::Lstm {
            let new = gate(w, "Tanh", 2);
            let written = w.apply("Mul", &[&first, &new]);
            carry = multiply_add(w, [&second, &carry, &written]);
            let squashed = w.apply("Tanh", &[&carry]);
            let shown = gate(w, "Sigmoid", 3);
            output = w.apply("Mul", &[&shown, &squashed]);
        } else {
            let [x, h] = [x, h].map(|shares| cut(w, &shares, 2, 2, shape[2]));
            let sum = multiply_add(w, [&first, &h, &x]);
            let new = w.apply("Tanh", &[&sum]);
            let gap = w.apply("Sub", &[&carry, &new]);
            carry = multiply_add(w, [&second, &gap, &new]);
            output.clone_from(&carry);
        }
        outputs[position].clone_from(&output);
    }
    let parts: Vec<_> = outputs.iter().chain(with_last.then_some(&carry)).map(String::as_str).collect();
    w.node("Concat", &parts, &[int("axis", 1)])
}

fn multiply_add(w: &mut Writer, [a, b, term]: [&str; 3]) -> String {
    let product = w.apply("Mul", &[a, b]);
    w.apply("Add", &[&product, term])
}

/// The window is that of the convolution from the result to `x`.
fn conv_transpose(w: &mut Writer, inputs: &[&str], window: &Window, groups: usize) -> String {
    let unreached = [0, 1].map(|axis| window.input[axis] + 2 * window.padding[axis] - reach(window, axis));
    let mut transposed = |padding: [usize; 2], output_padding: [usize; 2]| {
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
        return transposed(window.padding, unreached);
    }
    // ONNX Runtime refuses an output padding that only the dilation allows, so it is added afterwards.
    let whole = transposed([0; 2], [0; 2]);
    let zeros = w.integers(&[8], [0; 6].into_iter().chain(unreached).map(|len| len as i64));
    let padded = w.apply("Pad", &[&whole, &zeros]);
    (0..2).fold(padded, |y, axis| {
        narrow(w, &y, 2 + axis, Length::fixed(window.padding[axis]), Length::fixed(window.input[axis]))
    })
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

fn cross_entropy(w: &mut Writer, logits: &str, labels: &str, smoothing: f32) -> String {
    let logs = w.node("LogSoftmax", &[logits], &[int("axis", 1)]);
    let column = w.integers(&[2], [-1, 1]);
    let labels = w.apply("Reshape", &[labels, &column]);
    let picked = w.node("GatherElements", &[&logs, &labels], &[int("axis", 1)]);
    let of_labels = w.node("ReduceMean", &[&picked], &[int("keepdims", 0)]);
    // A masked class has an infinite logarithm, which a share of 0 would turn into NaN.
    if smoothing == 0.0 {
        return affine(w, &of_labels, -1.0, 0.0);
    }
    let of_all = w.node("ReduceMean", &[&logs], &[int("keepdims", 0)]);
    blend(w, [&of_labels, &of_all], [smoothing - 1.0, -smoothing])
}
