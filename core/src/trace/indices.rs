//! How large each label or token id may be, so that data can be checked before a step runs on it.
//!
//! Each column of ids may have a table of its own. So limits are kept element by element, and followed back from the
//! kernels that use indices, through every copy, to the data.

use std::collections::{BTreeMap, HashMap};

use bytemuck::pod_collect_to_vec;
use tare_kernels::{Function, Kernel};

use super::{Graph, Slot, is_active, slot, with};
use crate::{DType, Result, Tensor, error};

/// The largest value that each of a row of indices may have.
#[derive(Clone, Default)]
pub struct IndexLimits {
    /// Places past its end have no limit.
    largest: Vec<u32>,
    reasons: BTreeMap<u32, String>,
}

impl IndexLimits {
    /// Holds these places below `limit`, which is at least 1.
    pub fn hold(&mut self, places: impl Iterator<Item = usize>, limit: usize, reason: String) {
        let largest = u32::try_from(limit - 1).unwrap_or(u32::MAX);
        places.for_each(|place| self.lower(place, largest));
        self.reasons.entry(largest).or_insert(reason);
    }

    /// Whether every value is allowed.
    pub fn is_empty(&self) -> bool {
        self.largest.is_empty()
    }

    /// The first of the indices in `bytes` that is too large, and the reason.
    pub fn breach(&self, bytes: &[u8]) -> Option<(u32, &str)> {
        let indices = bytes.as_chunks().0.iter().map(|&index| u32::from_ne_bytes(index));
        let (index, largest) = indices.zip(&self.largest).find(|(index, largest)| index > largest)?;
        Some((index, &self.reasons[largest]))
    }

    fn lower(&mut self, place: usize, largest: u32) {
        self.largest.resize(self.largest.len().max(place + 1), u32::MAX);
        self.largest[place] = self.largest[place].min(largest);
    }

    /// Takes on the limits of a copy, given each place here with the place that it was copied to.
    fn inherit(&mut self, copy: Self, moves: impl Iterator<Item = [usize; 2]>) {
        moves.filter_map(|[from, to]| Some((from, *copy.largest.get(to)?))).for_each(|(at, most)| self.lower(at, most));
        self.reasons.extend(copy.reasons);
    }
}

/// The number that the indices of a lookup or a cross-entropy must stay below, and the reason.
fn limit_of(kernel: &Kernel) -> Option<(usize, String)> {
    match *kernel {
        Kernel::Lookup { shape: [rows, _, width] } => {
            Some((rows, format!("the embedding {:?} has {rows} rows", [rows, width])))
        }
        Kernel::CrossEntropy { shape, .. } => {
            Some((shape[1], format!("the logits {shape:?} have {} classes", shape[1])))
        }
        _ => None,
    }
}

/// Checks the indices that `kernel` will take, if they are at hand: they are real, or a constant of the trace.
pub(crate) fn check_indices(kernel: &Kernel, indices: &Tensor, noun: &str) -> Result<()> {
    let values = if is_active() {
        let slot = slot(indices)?;
        with(|tracer| {
            let constant = tracer.graph.constants.iter().find(|(buffer, _)| *buffer == slot.buffer);
            let gapless = constant.filter(|_| indices.layout.distinct() == indices.layout.span());
            Ok(gapless.map_or(Vec::new(), |(_, bytes)| pod_collect_to_vec(&bytes[slot.offset..][..slot.bytes])))
        })?
    } else {
        indices.to_indices()?
    };
    let Some((limit, reason)) = limit_of(kernel) else { return Ok(()) };
    match values.into_iter().enumerate().find(|&(_, value)| value as usize >= limit) {
        Some((place, value)) => Err(error!(Data, "the {noun} {value} at place {place} is out of range: {reason}")),
        None => Ok(()),
    }
}

impl Graph {
    /// The limits of one sample, in its stored order, of each of these [`input`](super::input)s. An index out of range
    /// among the graph's constants is an error. This visits every index of a batch, so it is for plans that will run.
    pub fn index_limits<const N: usize>(&self, inputs: [&[Tensor]; N]) -> Result<[Vec<IndexLimits>; N]> {
        let mut limits = HashMap::<usize, IndexLimits>::new();
        let start = |slot: Slot| slot.offset / DType::U32.size();
        for step in self.programs.iter().flatten().rev() {
            if let (Some((limit, reason)), &[_, Some(indices)]) = (limit_of(&step.kernel), &step.inputs[..]) {
                let places = start(indices)..start(indices) + indices.bytes / DType::U32.size();
                limits.entry(indices.buffer).or_default().hold(places, limit, reason);
            }
            let (&[Some(from), ..], &[Some(to)]) = (&step.inputs[..], &step.outputs[..]) else { continue };
            let Some(copy) = limits.get(&to.buffer).cloned() else { continue };
            let original = limits.entry(from.buffer).or_default();
            match &step.kernel {
                Kernel::Gather(gather) => {
                    let sample: usize = gather.sample.iter().product();
                    original.inherit(copy, (0..gather.batch * sample).map(|place| [place % sample, place]));
                }
                Kernel::Map { function: Function::Copy, shape, operands } => {
                    let place = |element, side: usize| offset(element, shape, &operands[side].strides);
                    let places = |element| [start(from) + place(element, 0), start(to) + place(element, 1)];
                    original.inherit(copy, (0..shape.iter().product()).map(places));
                }
                _ => {}
            }
        }
        if let Some((index, reason)) = self.constants.iter().find_map(|(id, bytes)| limits.get(id)?.breach(bytes)) {
            return Err(error!(Data, "the model's constant index {index} is out of range: {reason}"));
        }
        let of = |input| self.buffer_of(input).and_then(|id| limits.get(&id)).cloned().unwrap_or_default();
        Ok(inputs.map(|inputs| inputs.iter().map(of).collect()))
    }
}

/// Where the element of this number, counted in row-major order, lies.
fn offset(element: usize, shape: &[usize], strides: &[usize]) -> usize {
    let axes = shape.iter().zip(strides).rev();
    axes.fold((0, element), |(offset, rest), (size, stride)| (offset + rest % size * stride, rest / size)).0
}
