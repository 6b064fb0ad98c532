//! How large each label or token id may be, so that data can be checked before a step runs on it.
//!
//! Each column of ids may have a table of its own. So limits are kept element by element, and followed back from the
//! kernels that use indices, through every copy, to the data.

use std::collections::HashMap;
use std::ops::Range;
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

    fn hold(&mut self, places: Range<usize>, range: &Arc<IndexRange>) {
        self.places.resize(self.places.len().max(places.end), None);
        for old in &mut self.places[places] {
            *old = Some(old.as_ref().map_or_else(|| range.clone(), |old| both(old, range)));
        }
    }

    /// Takes on the limits of a copy, given each place here with the place that it was copied to.
    fn inherit(&mut self, copy: &Self, moves: impl Iterator<Item = [usize; 2]>) {
        let limits = moves.filter_map(|[from, to]| Some((from, copy.places.get(to)?.as_ref()?)));
        limits.for_each(|(place, limit)| self.hold(place..place + 1, limit));
    }
}

/// The indices that two ranges both allow.
fn both(old: &Arc<IndexRange>, new: &Arc<IndexRange>) -> Arc<IndexRange> {
    let (narrow, wide) = if new.limit < old.limit { (new, old) } else { (old, new) };
    if narrow.except.is_none_or(|index| wide.holds(index)) {
        return narrow.clone();
    }
    let reason = format!("{}, and {}", narrow.reason, wide.reason);
    Arc::new(IndexRange { limit: narrow.limit, except: None, reason })
}

/// What the indices that a task takes must keep to.
fn range_of(task: &Task) -> Option<IndexRange> {
    let in_layer = |range: IndexRange| IndexRange { reason: format!("{}, in {}", range.reason, task.layer), ..range };
    match task.kernel {
        Kernel::Lookup { shape: [rows, _, width] } => Op::Lookup.index_range(&[rows, width]).map(in_layer),
        Kernel::Take(take) => Op::Take(0).index_range(&[take.entries]).map(in_layer),
        Kernel::CrossEntropy { shape, smoothing, .. } => Op::CrossEntropy(smoothing).index_range(&shape),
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
            if let (Some(range), &[_, Some(indices)]) = (range_of(task), &task.inputs[..]) {
                let places = start(indices)..start(indices) + indices.bytes / DType::U32.size();
                limits.entry(indices.buffer).or_default().hold(places, &Arc::new(range));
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
