//! What lowering makes of a trace: buffers, and programs of kernels over them.

use std::sync::Arc;

use tare_kernels::{Kernel, Table, Target};

use crate::graph::{IndexRange, Phase, Role};

/// The row that pays for kernels' scratch.
pub(crate) const WORKSPACE: &str = "shared workspace";
/// The row that pays for the queue of runs.
pub(crate) const QUEUE: &str = "step queue and totals";

#[derive(Clone)]
pub(crate) struct Lowered {
    pub target: Target,
    pub buffers: Vec<Buffer>,
    pub programs: Vec<Vec<Task>>,
    /// The buffer of each of the trace's cells, if it needs one.
    pub cells: Vec<Option<usize>>,
    pub constants: Vec<(usize, Arc<[u8]>)>,
    /// Buffers of labels that must keep to a range, though no kernel indexes by them.
    pub required: Vec<(usize, Arc<IndexRange>)>,
    /// The queue's layout and buffer, if a program reads it. Then each run takes a row.
    pub queue: Option<(Table, usize)>,
}

#[derive(Clone)]
pub(crate) struct Buffer {
    pub bytes: usize,
    /// The row of the report that pays for it.
    pub owner: Arc<str>,
    pub role: Role,
    /// The buffer that this one is a part of, and where.
    pub parent: Option<(usize, usize)>,
}

impl Role {
    /// Whether its contents last from one run of a program to the next.
    pub(crate) fn persists(self) -> bool {
        !matches!(self, Self::Activation | Self::Scratch)
    }
}

/// A kernel's argument: bytes of a buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Slot {
    pub buffer: usize,
    pub offset: usize,
    pub bytes: usize,
}

/// A kernel with its arguments.
#[derive(Clone)]
pub(crate) struct Task {
    pub kernel: Kernel,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub scratch: Option<usize>,
    pub layer: Arc<str>,
    pub phase: Phase,
}

impl Task {
    pub fn reads(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().flatten().map(|slot| slot.buffer)
    }

    pub fn writes(&self) -> impl Iterator<Item = usize> {
        self.outputs.iter().flatten().map(|slot| slot.buffer)
    }

    pub fn touches(&self) -> impl Iterator<Item = usize> {
        self.reads().chain(self.writes()).chain(self.scratch)
    }

    /// Whether the output at this place may be written over `buffer`: each read of that is of the very elements that
    /// are written, in their order.
    pub fn may_overwrite(&self, output: usize, buffer: usize) -> bool {
        let Some(written) = self.outputs[output] else { return false };
        let twin = Slot { buffer, ..written };
        let in_order = self.kernel.overwritable_inputs(output);
        let is_harmless = |(input, slot): (usize, &Option<Slot>)| {
            slot.is_none_or(|slot| slot.buffer != buffer || slot == twin && in_order.contains(&input))
        };
        self.inputs.iter().enumerate().all(is_harmless)
    }
}

impl Lowered {
    pub fn add_buffer(&mut self, bytes: usize, owner: &Arc<str>, role: Role) -> usize {
        self.buffers.push(Buffer { bytes, owner: owner.clone(), role, parent: None });
        self.buffers.len() - 1
    }

    /// The outermost buffer that holds this one, and where.
    pub fn root(&self, buffer: usize) -> (usize, usize) {
        self.buffers[buffer].parent.map_or((buffer, 0), |(parent, offset)| {
            let (root, start) = self.root(parent);
            (root, start + offset)
        })
    }

    /// The cell's buffer that this one lies in, or else itself.
    pub fn home(&self, buffer: usize) -> usize {
        match self.buffers[buffer].parent {
            Some((parent, _)) if !self.buffers[buffer].role.persists() => self.home(parent),
            _ => buffer,
        }
    }

    pub fn persists(&self, buffer: usize) -> bool {
        self.buffers[self.home(buffer)].role.persists()
    }

    /// Removes the tasks that nothing lasting depends on, and that no other rank waits for.
    pub fn prune(&self, tasks: &mut Vec<Task>) {
        let mut needed = vec![false; self.buffers.len()];
        tasks.reverse();
        tasks.retain(|task| {
            let keep = matches!(task.kernel, Kernel::AllReduce(_))
                || task.writes().any(|buffer| needed[buffer] || self.persists(buffer));
            task.reads().for_each(|buffer| needed[buffer] |= keep);
            keep
        });
        tasks.reverse();
    }
}
