//! Saves copies: the kernel that makes a value also writes it where a copy would, such as in a slice of a join, or in
//! the type that a layer takes. If nothing else reads the value, it is written only there.

use std::cmp::Reverse;
use std::sync::Arc;

use tare_kernels::{Attention, Expression, Formula, Function, Kernel, MAX_RANK, Operand};

use super::{Lowered, Task, Uses};
use crate::DType;
use crate::graph::Role;
use crate::layout::{Layout, row_major};

pub(super) fn save(lowered: &Lowered, mut tasks: Vec<Task>) -> Vec<Task> {
    let Uses { mut readers, mut writers } = lowered.uses(&tasks, |buffer| buffer);
    // Copies never overlap, so where only they write a buffer, their order does not matter.
    let is_copied_to: Vec<_> = writers.iter().map(|all| all.iter().all(|&it| as_copy(&tasks[it]).is_some())).collect();
    let phases: Vec<_> = tasks.iter().map(|task| task.phase).collect();
    let mut saved = vec![false; tasks.len()];
    for place in 0..tasks.len() {
        let (earlier, [copy, ..]) = tasks.split_at_mut(place) else { continue };
        let Some((Some(places), dtype)) = as_copy(copy) else { continue };
        let (&[Some(from)], &[Some(to)]) = (&copy.inputs[..], &copy.outputs[..]) else { continue };
        let &[writer] = &writers[from.buffer][..] else { continue };
        let Some(maker) = earlier.get_mut(writer) else { continue };
        let Some(output) = maker.outputs.iter().position(|&slot| slot == Some(from)) else { continue };
        // Both would otherwise be held from the forward pass to the backward one.
        let others_are_early = readers[from.buffer].iter().all(|&it| it == place || phases[it] == phases[writer]);
        let is_timely = phases[writer] == phases[place] || others_are_early;
        // If it lies in a cell, what that held before may still be needed.
        let cells = [lowered.home(to.buffer), lowered.root(to.buffer).0];
        let is_free = cells.iter().all(|&cell| cell == to.buffer || readers[cell].is_empty());
        let are_passing = [from, to].iter().all(|slot| lowered.buffers[slot.buffer].role == Role::Activation);
        if !(is_timely && is_free && are_passing && is_copied_to[to.buffer]) {
            continue;
        }
        let replaces = readers[from.buffer].len() == 1 && !lowered.persists(from.buffer);
        let kernel = match &maker.kernel {
            Kernel::Expression(_) if !replaces && as_copy(maker).is_some() => None,
            Kernel::Expression(it) => expression(it, output, replaces, &places, dtype).map(Kernel::Expression),
            Kernel::AttentionGradient(it) if replaces && dtype == it.dtype && to.offset.is_multiple_of(16) => {
                attention(it, output, &places).map(Kernel::AttentionGradient)
            }
            _ => None,
        };
        let Some(kernel) = kernel else { continue };
        maker.kernel = kernel;
        if replaces {
            maker.outputs[output] = Some(to)
        } else {
            maker.outputs.push(Some(to))
        }
        readers[from.buffer].retain(|&reader| reader != place);
        writers[to.buffer].iter_mut().filter(|it| **it == place).for_each(|it| *it = writer);
        saved[place] = true;
    }
    tasks.into_iter().zip(saved).filter_map(|(task, saved)| (!saved).then_some(task)).collect()
}

/// If a task is a copy: where the elements go, in the order that they lie in, and the type that they get. There are no
/// places unless it takes numbers that lie without gaps, and keeps neighbours together.
fn as_copy(task: &Task) -> Option<(Option<Layout>, DType)> {
    let Kernel::Expression(Expression { formula, shape, operands, .. }) = &task.kernel else { return None };
    let [from, to] = &operands[..] else { return None };
    let order = slowest_first(&from.strides);
    let places = layout(shape, &to.strides).select(&order);
    let suits = from.dtype != DType::U32
        && layout(shape, &from.strides).is_dense_in(&order)
        && places.strides.last() == Some(&1);
    (**formula == Formula::of(Function::Copy)).then(|| (suits.then_some(places), to.dtype))
}

fn layout(shape: &[usize], strides: &[usize]) -> Layout {
    Layout { shape: shape.to_vec(), strides: strides.to_vec(), offset: 0 }
}

fn slowest_first(strides: &[usize]) -> Vec<usize> {
    let mut order = row_major(strides.len());
    order.sort_by_key(|&axis| Reverse(strides[axis]));
    order
}

/// With an output at `places` instead of this one, or besides. Its axes are split where those of `places` are.
fn expression(old: &Expression, output: usize, replaces: bool, places: &Layout, dtype: DType) -> Option<Expression> {
    let Expression { formula, shape, folded, operands } = old;
    let own = formula.inputs + output;
    let dense = |shape| Layout::contiguous(shape).ok();
    let mut cuts = [dense(shape)?.strides, dense(&places.shape)?.strides, vec![places.len()]].concat();
    cuts.sort_by_key(|&cut| Reverse(cut));
    cuts.dedup();
    let split: Vec<_> = cuts.windows(2).map(|pair| pair[0] / pair[1]).collect();
    let suits = operands[own].strides == dense(shape)?.strides
        && split.iter().product::<usize>() == places.len()
        && (1..=MAX_RANK).contains(&split.len())
        && (replaces || operands.len() < Formula::MAX_OPERANDS);
    if !suits {
        return None;
    }
    let on_split = |layout: &Layout, dtype| Some(Operand { dtype, strides: layout.reshape(&split)?.strides });
    let operands = operands.iter().map(|it| on_split(&layout(shape, &it.strides), it.dtype));
    let mut operands = operands.collect::<Option<Vec<_>>>()?;
    let mut formula = formula.clone();
    if replaces {
        operands[own] = on_split(places, dtype)?;
    } else {
        operands.push(on_split(places, dtype)?);
        Arc::make_mut(&mut formula).results.push(old.formula.results[output]);
    }
    let axis_of = |cut: &usize| old.operands[own].strides.iter().filter(|&stride| stride > cut).count();
    let folded = cuts[1..].iter().map(|cut| folded[axis_of(cut)]).collect();
    Some(Expression { formula, shape: split, folded, operands })
}

/// With this gradient at `places`.
fn attention(old: &Attention, output: usize, places: &Layout) -> Option<Attention> {
    let sides = [[old.queries, old.width], [old.keys, old.width], [old.keys, old.value_width]];
    let shape = [old.samples, old.heads, sides[output][0], sides[output][1]];
    let mut new = old.clone();
    let strides = &mut new.strides[old.strides.len() - sides.len() + output];
    let own = layout(&shape, strides);
    let order = slowest_first(strides);
    let moved = places.reshape(&own.select(&order).shape)?;
    order.iter().zip(moved.strides).for_each(|(&axis, stride)| strides[axis] = stride);
    let is_aligned = strides[..3].iter().all(|stride| stride.is_multiple_of(2));
    (own.is_dense_in(&order) && strides[3] == 1 && is_aligned).then_some(new)
}
