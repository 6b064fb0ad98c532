//! Attention. Its kernels take strides, so heads that are views of one projection are not copied.

use tare_kernels::{Attention, Kernel, Scoring};

use super::elements::{dense, dense_rows};
use super::layers::launch;
use super::{Held, Machine};
use crate::layout::{Layout, resized, row_major};
use crate::{DType, Result};

/// The order in memory of `[N, heads, L, width]` in which splitting and joining the heads are views.
const HEADS_INSIDE: [usize; 4] = [0, 2, 1, 3];

type Arguments<M> = Vec<Option<Held<M>>>;

pub(super) fn forward<M: Machine>(m: &mut M, scoring: Scoring, inputs: &[&Held<M>]) -> Result<Vec<Held<M>>> {
    let arguments = operands(m, scoring, inputs)?;
    let last = inputs[0].shape().len() - 1;
    let with_columns = |columns| resized(inputs[0].shape(), last, columns);
    let mut order = order_like(&inputs[0].layout);
    // However the heads were made, they are nearly always joined next.
    if order == row_major(4) {
        order = HEADS_INSIDE.to_vec();
    }
    let y = m.empty(&with_columns(inputs[2].shape()[last]), &order, m.activation_dtype())?;
    let outputs = vec![y, m.empty_rows(&with_columns(2), DType::F32)?];
    let kernel = Kernel::Attention(describe::<M>(scoring, &arguments, &outputs));
    launch(m, kernel, &arguments, outputs, 2)
}

pub(super) fn gradient<M: Machine>(m: &mut M, scoring: Scoring, inputs: &[&Held<M>]) -> Result<Vec<Held<M>>> {
    let (inputs, &[y, statistics, dy]) = inputs.split_last_chunk().expect("it takes the outputs and a gradient");
    let mut arguments = operands(m, scoring, inputs)?;
    arguments.extend([y.clone(), statistics.clone(), activation(m, dy)?].map(Some));
    // Each lies as its operand does, so that the views that made the operand can be undone as views.
    let like = |operand: &&Held<M>| m.empty(operand.shape(), &order_like(&operand.layout), y.dtype);
    let gradients = inputs[..3].iter().map(like).collect::<Result<Vec<_>>>()?;
    let kernel = Kernel::AttentionGradient(describe::<M>(scoring, &arguments, &gradients));
    launch(m, kernel, &arguments, gradients, 3)
}

/// `q`, `k`, `v`, and a place for each mask.
fn operands<M: Machine>(m: &mut M, scoring: Scoring, inputs: &[&Held<M>]) -> Result<Arguments<M>> {
    let (sides, masks) = inputs.split_at(3);
    let mut arguments = sides.iter().map(|side| activation(m, side).map(Some)).collect::<Result<Vec<_>>>()?;
    let last = sides[0].shape().len() - 1;
    let scores = resized(sides[0].shape(), last, sides[1].shape()[last - 1]);
    let mut masks = masks.iter();
    for mask in scoring.masks {
        let operand = mask.filter(|mask| mask.has_operand()).and_then(|_| masks.next());
        let floats = operand.map(|&x| if x.dtype == DType::F32 { Ok(x.clone()) } else { dense_rows(m, x, DType::F32) });
        arguments.push(floats.transpose()?.map(|x| x.view(x.layout.broadcast(&scores))));
    }
    Ok(arguments)
}

/// `x` in the type of activations, with the elements of a row side by side. It copies only if it must.
fn activation<M: Machine>(m: &mut M, x: &Held<M>) -> Result<Held<M>> {
    let dtype = m.activation_dtype();
    if x.dtype == dtype && x.layout.strides.last() == Some(&1) {
        return Ok(x.clone());
    }
    dense(m, x, &order_like(&x.layout), dtype)
}

/// The order of a layout's axes, but with the last axis last.
fn order_like(layout: &Layout) -> Vec<usize> {
    let last = layout.shape.len() - 1;
    layout.order().into_iter().filter(|&axis| axis != last).chain([last]).collect()
}

fn describe<M: Machine>(scoring: Scoring, inputs: &Arguments<M>, outputs: &[Held<M>]) -> Attention {
    let shape = |place: usize| four_axes(inputs[place].as_ref().map_or(&[], |input| input.shape()), 1);
    let [samples, heads, queries, width] = shape(0);
    let [.., keys, value_width] = shape(2);
    let arguments = inputs.iter().map(Option::as_ref).chain(outputs.iter().map(Some));
    let strides = arguments.map(|it| it.map_or([0; 4], |it| four_axes(&it.layout.strides, 0))).collect();
    Attention { samples, heads, queries, keys, width, value_width, scoring, dtype: outputs[0].dtype, strides }
}

/// Lengths or strides, with `missing` for the heads if there are only three. The first axis then counts as the
/// samples, whose number a GPU's modules do not depend on.
fn four_axes(values: &[usize], missing: usize) -> [usize; 4] {
    match *values {
        [samples, heads, rows, columns] => [samples, heads, rows, columns],
        [samples, rows, columns] => [samples, missing, rows, columns],
        _ => unreachable!("attention is fused only with three or four axes"),
    }
}
