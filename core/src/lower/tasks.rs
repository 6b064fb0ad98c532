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

/// For each buffer, the places of the tasks that read it and of those that write it, in rising order.
pub(crate) struct Uses {
    pub readers: Vec<Vec<usize>>,
    pub writers: Vec<Vec<usize>>,
}

impl Task {
    /// One kernel in place of several tasks, on the arguments of all. It is charged as the first is.
    pub fn merged(kernel: Kernel, tasks: &[Self]) -> Self {
        let inputs = tasks.iter().flat_map(|task| task.inputs.iter().copied()).collect();
        let outputs = tasks.iter().flat_map(|task| task.outputs.iter().copied()).collect();
        Self { kernel, inputs, outputs, scratch: None, layer: tasks[0].layer.clone(), phase: tasks[0].phase }
    }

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

    /// A buffer for the kernel's scratch, if it needs one.
    pub fn add_scratch(&mut self, kernel: &Kernel) -> Option<usize> {
        let bytes = kernel.scratch_bytes(&self.target);
        (bytes > 0).then(|| self.add_buffer(bytes, &WORKSPACE.into(), Role::Scratch))
    }

    /// Each use of a buffer counts as one of the buffer that `holder` gives for it.
    pub fn uses(&self, tasks: &[Task], holder: impl Fn(usize) -> usize) -> Uses {
        let mut readers = vec![Vec::new(); self.buffers.len()];
        let mut writers = readers.clone();
        for (place, task) in tasks.iter().enumerate() {
            task.reads().for_each(|buffer| readers[holder(buffer)].push(place));
            task.writes().for_each(|buffer| writers[holder(buffer)].push(place));
        }
        Uses { readers, writers }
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
