//! How large each label or token id may be, so that data can be checked before a step runs on it.
//!
//! Each column of ids may have a table of its own. So limits are kept element by element, and followed back from the
//! kernels that use indices, through every copy, to the data.

use std::collections::HashMap;
use std::sync::Arc;

use tare_kernels::{Expression, Formula, Function, Kernel};

use super::{Lowered, Slot, Task};
use crate::graph::{IndexRange, Op};
use crate::{DType, Result, error};

/// The largest value that each of a row of indices may have.
#[derive(Clone, Default)]
pub struct IndexLimits {
    /// Places past its end have no limit.
    places: Vec<Option<Arc<IndexRange>>>,
}

impl IndexLimits {
    fn hold(&mut self, places: impl Iterator<Item = usize>, range: &Arc<IndexRange>) {
        places.for_each(|place| self.lower(place, range));
    }

    /// Whether every value is allowed.
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// The first of the indices in `bytes` that is too large, and the reason.
    pub fn breach(&self, bytes: &[u8]) -> Option<(u32, &str)> {
        let indices = bytes.as_chunks().0.iter().map(|&index| u32::from_ne_bytes(index));
        let mut limited = indices.zip(&self.places).filter_map(|(index, limit)| Some((index, limit.as_ref()?)));
        limited.find(|(index, limit)| !limit.holds(*index)).map(|(index, limit)| (index, limit.reason.as_str()))
    }

    fn lower(&mut self, place: usize, limit: &Arc<IndexRange>) {
        self.places.resize(self.places.len().max(place + 1), None);
        let old = &mut self.places[place];
        *old = Some(old.as_ref().map_or_else(|| limit.clone(), |old| both(old, limit)));
    }

    /// Takes on the limits of a copy, given each place here with the place that it was copied to.
    fn inherit(&mut self, copy: &Self, moves: impl Iterator<Item = [usize; 2]>) {
        let limits = moves.filter_map(|[from, to]| Some((from, copy.places.get(to)?.as_ref()?)));
        limits.for_each(|(place, limit)| self.lower(place, limit));
    }
}

/// The indices that two ranges both allow.
fn both(old: &Arc<IndexRange>, new: &Arc<IndexRange>) -> Arc<IndexRange> {
    let (narrow, wide) = if new.limit < old.limit { (new, old) } else { (old, new) };
    if narrow.except.is_none_or(|index| wide.holds(index)) {
        return narrow.clone();
    }
    Arc::new(IndexRange {
        limit: narrow.limit,
        except: None,
        reason: format!("{}, and {}", narrow.reason, wide.reason),
    })
}

/// The number that an operation's indices must stay below, and the reason, given the shape of its first input.
pub(crate) fn limit_of(op: &Op, shape: &[usize]) -> Option<(usize, String)> {
    match op {
        Op::Lookup => Some((shape[0], format!("the embedding {shape:?} has {} rows", shape[0]))),
        Op::Take(axis) => Some((shape[*axis], format!("the indexed axis has {} places", shape[*axis]))),
        Op::CrossEntropy(_) => Some((shape[1], format!("the logits {shape:?} have {} classes", shape[1]))),
        _ => None,
    }
}

fn limit_of_task(task: &Task) -> Option<(usize, String)> {
    let in_layer = |(limit, reason)| (limit, format!("{reason}, in {}", task.layer));
    match task.kernel {
        Kernel::Lookup { shape: [rows, _, width] } => limit_of(&Op::Lookup, &[rows, width]).map(in_layer),
        Kernel::Take(take) => limit_of(&Op::Take(0), &[take.entries]).map(in_layer),
        Kernel::CrossEntropy { shape, smoothing, .. } => limit_of(&Op::CrossEntropy(smoothing), &shape),
        _ => None,
    }
}

impl Lowered {
    /// The limits of each cell: of all its elements, or for one that is gathered from, of one sample in its stored
    /// order. An index out of range among the constants is an error. This visits every index of a batch, so it is for
    /// plans that will run.
    pub fn index_limits(&self, will_run: impl Fn(usize) -> bool) -> Result<Vec<IndexLimits>> {
        let mut limits = HashMap::<usize, IndexLimits>::new();
        let start = |slot: Slot| slot.offset / DType::U32.size();
        for (buffer, range) in &self.required {
            limits.entry(*buffer).or_default().hold(0..self.buffers[*buffer].bytes / DType::U32.size(), range);
        }
        let copy = Formula::of(Function::Copy);
        let programs = self.programs.iter().enumerate().filter(|&(program, _)| will_run(program));
        for task in programs.flat_map(|(_, tasks)| tasks).rev() {
            if let (Some((limit, reason)), &[_, Some(indices)]) = (limit_of_task(task), &task.inputs[..]) {
                let places = start(indices)..start(indices) + indices.bytes / DType::U32.size();
                limits
                    .entry(indices.buffer)
                    .or_default()
                    .hold(places, &Arc::new(IndexRange { limit, except: None, reason }));
            }
            let (&[Some(from), ..], &[Some(to)]) = (&task.inputs[..], &task.outputs[..]) else { continue };
            let Some(later) = limits.remove(&to.buffer) else { continue };
            let original = limits.entry(from.buffer).or_default();
            match &task.kernel {
                Kernel::Gather(gather) => {
                    let sample: usize = gather.sample.iter().product();
                    original.inherit(&later, (0..gather.batch * sample).map(|place| [place % sample, place]));
                }
                Kernel::Expression(Expression { formula, shape, operands, .. }) if **formula == copy => {
                    let place = |element, side: usize| offset(element, shape, &operands[side].strides);
                    let places = |element| [start(from) + place(element, 0), start(to) + place(element, 1)];
                    original.inherit(&later, (0..shape.iter().product()).map(places));
                }
                _ => {}
            }
            limits.insert(to.buffer, later);
        }
        if let Some((index, reason)) = self.constants.iter().find_map(|(id, bytes)| limits.get(id)?.breach(bytes)) {
            return Err(error!(Data, "the model's constant index {index} is out of range: {reason}"));
        }
        Ok(self.cells.iter().map(|buffer| buffer.and_then(|it| limits.remove(&it)).unwrap_or_default()).collect())
    }
}

/// Where the element of this number, counted in row-major order, lies.
fn offset(element: usize, shape: &[usize], strides: &[usize]) -> usize {
    let axes = shape.iter().zip(strides).rev();
    axes.fold((0, element), |(offset, rest), (size, stride)| (offset + rest % size * stride, rest / size)).0
}
