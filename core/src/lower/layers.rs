//! The operations that have kernels of their own. Each gets its operands in the layout that its kernel takes.

use tare_kernels::{Conv, Kernel, Linear, Matmul, Norm, Pass, Pool, Real, Take};

use super::elements::{dense, dense_rows};
use super::{Held, Machine};
use crate::array::Array;
use crate::graph::{Convolution, Dense, Form, Normalization, Op};
use crate::layout::{CHANNELS_LAST, Layout, checked_len, row_major};
use crate::{DType, Result};

type Outputs<M> = Result<Vec<Held<M>>>;

pub(super) fn matmul<M: Machine>(m: &mut M, a: &Held<M>, b: &Held<M>, shape: &[usize]) -> Result<Held<M>> {
    let (batch, &[rows, columns]) = shape.split_last_chunk().expect("a product is a matrix");
    let inner = b.shape()[b.shape().len() - 2];
    // A stack of matrices times one matrix is one tall product.
    let is_tall = b.shape().len() == 2 && !batch.is_empty();
    let (a, a_transposed) = if is_tall { (dense_rows(m, a, DType::F32)?, false) } else { factor(m, a, batch)? };
    let (b, b_transposed) = factor(m, b, if is_tall { &[] } else { batch })?;
    let count: usize = batch.iter().product();
    let matmul = Matmul {
        batch: if is_tall { 1 } else { count },
        m: if is_tall { count * rows } else { rows },
        n: columns,
        k: inner,
        transposed: [a_transposed, b_transposed],
    };
    let product = m.empty_rows(shape, DType::F32)?;
    m.launch(Kernel::Matmul(matmul), &[Some(&a), Some(&b)], &[Some(&product)]).map(|()| product)
}

/// A dense stack of these matrices, one for each place in `batch`, and whether they are stored transposed.
fn factor<M: Machine>(m: &mut M, x: &Held<M>, batch: &[usize]) -> Result<(Held<M>, bool)> {
    let shape = [batch, &x.shape()[x.shape().len() - 2..]].concat();
    checked_len(&shape)?;
    let layout = x.layout.broadcast(&shape);
    let mut order = row_major(shape.len());
    let transposed = !layout.is_dense_in(&order) && layout.strides[batch.len()] == 1;
    if transposed {
        order.swap(batch.len(), batch.len() + 1);
    }
    Ok((dense(m, &x.view(layout), &order, DType::F32)?, transposed))
}

/// The shapes of `x` and of the weight, wherever a pass has them.
fn layer_shapes<'a, M>(pass: Pass, inputs: &[&'a Array<M>], forms: &'a [Form]) -> [&'a [usize]; 2] {
    let shape = |input: usize| &inputs[input].layout.shape[..];
    match pass {
        Pass::Forward => [shape(0), shape(1)],
        Pass::InputGradient => [&forms[0].shape, shape(1)],
        Pass::WeightGradient => [shape(1), &forms[0].shape],
    }
}

/// The three arguments that a pass of a convolution or a dense layer starts with.
fn layer_arguments<M: Machine>(
    m: &mut M,
    pass: Pass,
    inputs: &[&Held<M>],
    order: &[usize],
) -> Result<Vec<Option<Held<M>>>> {
    let dtype = m.activation_dtype();
    let first = dense(m, inputs[0], order, dtype)?;
    let second = match pass {
        Pass::WeightGradient => dense(m, inputs[1], order, dtype)?,
        _ => dense_rows(m, inputs[1], DType::F32)?,
    };
    if pass == Pass::Forward {
        let bias = inputs.get(2).map(|bias| dense_rows(m, bias, DType::F32)).transpose()?;
        return Ok(vec![Some(first), Some(second), bias]);
    }
    // The mask is an output of the forward kernel, so it has the right layout.
    Ok(vec![Some(first), inputs.get(2).copied().cloned(), Some(second)])
}

fn layer_outputs<M: Machine>(m: &mut M, pass: Pass, forms: &[Form], order: &[usize]) -> Outputs<M> {
    let output = |(place, form): (usize, &Form)| match (pass, place) {
        (Pass::WeightGradient, _) => m.empty_rows(&form.shape, DType::F32),
        (_, 0) => m.empty(&form.shape, order, m.activation_dtype()),
        _ => m.empty(&form.shape, order, DType::U8),
    };
    forms.iter().enumerate().map(output).collect()
}

/// Launches a kernel that has `count` outputs, of which the last may be absent.
pub(super) fn launch<M: Machine>(
    m: &mut M,
    kernel: Kernel,
    inputs: &[Option<Held<M>>],
    outputs: Vec<Held<M>>,
    count: usize,
) -> Outputs<M> {
    let inputs: Vec<_> = inputs.iter().map(Option::as_ref).collect();
    m.launch(kernel, &inputs, &(0..count).map(|place| outputs.get(place)).collect::<Vec<_>>())?;
    Ok(outputs)
}

pub(super) fn linear<M: Machine>(m: &mut M, op: Dense, pass: Pass, inputs: &[&Held<M>], forms: &[Form]) -> Outputs<M> {
    let [x, weight] = layer_shapes(pass, inputs, forms);
    let linear = Linear {
        rows: x.iter().product::<usize>() / weight[1],
        inputs: weight[1],
        outputs: weight[0],
        bias: op.bias,
        relu: op.relu,
        dtype: m.activation_dtype(),
    };
    let order = row_major(x.len());
    let arguments = layer_arguments(m, pass, inputs, &order)?;
    let outputs = layer_outputs(m, pass, forms, &order)?;
    if let Some(conv) = linear.faster_as_conv(pass, &m.target()) {
        return launch_conv(m, conv, pass, arguments, outputs);
    }
    launch(m, Kernel::Linear(linear, pass), &arguments, outputs, 1 + usize::from(pass == Pass::WeightGradient))
}

pub(super) fn conv<M: Machine>(
    m: &mut M,
    op: Convolution,
    pass: Pass,
    inputs: &[&Held<M>],
    forms: &[Form],
) -> Outputs<M> {
    let [x, weight] = layer_shapes(pass, inputs, forms);
    let Convolution { window, groups, bias, relu, pool } = op;
    let dtype = m.activation_dtype();
    let conv =
        Conv { batch: x[0], in_channels: x[1], out_channels: weight[0], groups, window, bias, relu, pool, dtype };
    let arguments = layer_arguments(m, pass, inputs, &CHANNELS_LAST)?;
    let outputs = layer_outputs(m, pass, forms, &CHANNELS_LAST)?;
    launch_conv(m, conv, pass, arguments, outputs)
}

fn launch_conv<M: Machine>(
    m: &mut M,
    conv: Conv,
    pass: Pass,
    mut arguments: Vec<Option<Held<M>>>,
    outputs: Vec<Held<M>>,
) -> Outputs<M> {
    if pass != Pass::WeightGradient {
        let weight = arguments[if pass == Pass::Forward { 1 } else { 2 }].clone();
        arguments.push(pack(m, conv, pass, weight.as_ref())?);
    }
    launch(m, Kernel::Conv(conv, pass), &arguments, outputs, 1 + usize::from(pass != Pass::InputGradient))
}

fn pack<M: Machine>(m: &mut M, conv: Conv, pass: Pass, weight: Option<&Held<M>>) -> Result<Option<Held<M>>> {
    let bytes = conv.packed_bytes(pass, &m.target());
    if bytes == 0 {
        return Ok(None);
    }
    let packed = Array { layout: Layout::contiguous(&[bytes])?, memory: m.allocate(bytes, true)?, dtype: DType::U8 };
    m.launch(Kernel::PackWeights(vec![(conv, pass)]), &[weight], &[Some(&packed)]).map(|()| Some(packed))
}

pub(super) fn pool<M: Machine>(m: &mut M, op: &Op, inputs: &[&Held<M>], shape: &[usize]) -> Outputs<M> {
    let dtype = inputs[0].dtype;
    let pool = |window| Pool { batch: shape[0], channels: shape[1], window, dtype };
    let mut arguments = vec![Some(dense(m, inputs[0], &CHANNELS_LAST, dtype)?)];
    arguments.extend(inputs.get(1).map(|&winners| Some(winners.clone())));
    let mut outputs = vec![m.empty(shape, &CHANNELS_LAST, dtype)?];
    let kernel = match *op {
        Op::MaxPool(window) => {
            outputs.push(m.empty(shape, &CHANNELS_LAST, pool(window).index_dtype())?);
            Kernel::MaxPool(pool(window))
        }
        Op::MaxPoolGradient(window) => Kernel::MaxPoolGradient(pool(window)),
        Op::AvgPool(window) => Kernel::AvgPool(pool(window)),
        Op::AvgPoolGradient(window) => Kernel::AvgPoolGradient(pool(window)),
        _ => unreachable!("{op:?} is no pooling"),
    };
    let count = outputs.len();
    launch(m, kernel, &arguments, outputs, count)
}

/// The axes of `[N, C, ..]`, with the channels last.
fn channels_last(rank: usize) -> Vec<usize> {
    (0..rank).filter(|&axis| axis != 1).chain([1]).collect()
}

fn norm_of<M>(x: &Array<M>, op: Normalization) -> Norm {
    let Normalization { epsilon, batch_statistics } = op;
    let channels = x.layout.shape[1];
    Norm { rows: x.layout.len() / channels, channels, epsilon, batch_statistics, dtype: x.dtype }
}

pub(super) fn moments<M: Machine>(m: &mut M, x: &Held<M>) -> Outputs<M> {
    let norm = norm_of(x, Normalization { epsilon: Real(0.0), batch_statistics: true });
    let x = dense(m, x, &channels_last(x.shape().len()), x.dtype)?;
    let outputs = vec![m.empty_rows(&[norm.channels], DType::F32)?, m.empty_rows(&[norm.channels], DType::F32)?];
    launch(m, Kernel::Moments(norm), &[Some(x)], outputs, 2)
}

pub(super) fn normalize<M: Machine>(m: &mut M, op: Normalization, pass: Pass, inputs: &[&Held<M>]) -> Outputs<M> {
    let (whole, vectors) = inputs.split_at(if pass == Pass::Forward { 1 } else { 2 });
    let x = whole[whole.len() - 1];
    let norm = norm_of(x, op);
    let order = channels_last(x.shape().len());
    let mut arguments = Vec::new();
    for array in whole {
        arguments.push(Some(dense(m, array, &order, x.dtype)?));
    }
    for vector in vectors {
        arguments.push(Some(dense_rows(m, vector, DType::F32)?));
    }
    if pass == Pass::WeightGradient {
        let sums = vec![m.empty_rows(&[norm.channels], DType::F32)?, m.empty_rows(&[norm.channels], DType::F32)?];
        return launch(m, Kernel::NormWeightGradient(norm), &arguments, sums, 2);
    }
    let outputs = vec![m.empty(x.shape(), &order, x.dtype)?];
    if pass == Pass::Forward {
        return launch(m, Kernel::Normalize(norm), &arguments, outputs, 1);
    }
    arguments.resize(8, None);
    launch(m, Kernel::NormInputGradient(norm), &arguments, outputs, 1)
}

pub(super) fn cross_entropy<M: Machine>(m: &mut M, smoothing: Real, logits: &Held<M>, labels: &Held<M>) -> Outputs<M> {
    let shape = [logits.shape()[0], logits.shape()[1]];
    let dtype = logits.dtype;
    let arguments = [Some(dense_rows(m, logits, dtype)?), Some(dense_rows(m, labels, DType::U32)?)];
    let outputs = vec![m.empty_rows(&[], DType::F32)?, m.empty_rows(&shape, dtype)?];
    launch(m, Kernel::CrossEntropy { shape, smoothing, dtype }, &arguments, outputs, 2)
}

pub(super) fn lookup<M: Machine>(m: &mut M, table: &Held<M>, indices: &Held<M>, shape: &[usize]) -> Result<Held<M>> {
    let kernel = Kernel::Lookup { shape: [table.shape()[0], indices.layout.len(), table.shape()[1]] };
    indexed(m, kernel, table, indices, shape)
}

pub(super) fn lookup_gradient<M: Machine>(
    m: &mut M,
    drows: &Held<M>,
    indices: &Held<M>,
    table: &[usize],
) -> Result<Held<M>> {
    indexed(m, Kernel::LookupGradient { shape: [table[0], indices.layout.len(), table[1]] }, drows, indices, table)
}

fn indexed<M: Machine>(m: &mut M, kernel: Kernel, x: &Held<M>, indices: &Held<M>, shape: &[usize]) -> Result<Held<M>> {
    let x = dense_rows(m, x, DType::F32)?;
    let indices = dense_rows(m, indices, DType::U32)?;
    let y = m.empty_rows(shape, DType::F32)?;
    m.launch(kernel, &[Some(&x), Some(&indices)], &[Some(&y)]).map(|()| y)
}

/// It works in the order that its first input lies in, so that channels-last images stay so.
pub(super) fn take<M: Machine>(
    m: &mut M,
    axis: usize,
    is_gradient: bool,
    inputs: &[&Held<M>],
    form: &Form,
) -> Result<Held<M>> {
    let dtype = if inputs[0].dtype == DType::U32 { DType::U32 } else { DType::F32 };
    let order = inputs[0].layout.order();
    let from = dense(m, inputs[0], &order, dtype)?;
    let indices = dense(m, inputs[1], &order, DType::U32)?;
    let to = m.empty(&form.shape, &order, dtype)?;
    let picks = indices.shape()[axis];
    let entries = if is_gradient { form.shape[axis] } else { from.shape()[axis] };
    let inner = to.layout.strides[axis];
    let outer = form.count() / form.shape[axis] / inner;
    let take = Take { outer, entries, picks, inner, shared: indices.layout.len() == picks, dtype };
    let kernel = if is_gradient { Kernel::TakeGradient(take) } else { Kernel::Take(take) };
    m.launch(kernel, &[Some(&from), Some(&indices)], &[Some(&to)]).map(|()| to)
}
