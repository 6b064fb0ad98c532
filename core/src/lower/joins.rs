//! Joins a task to the ones that read its result, where their kernels can work that out as they load it; and to the one
//! before it, where that kernel can do it as it stores. It comes after lowering, since layouts and types decide.

use std::collections::{HashMap, HashSet};

use tare_kernels::Kernel;

use super::{Lowered, Slot, Task, WORKSPACE};
use crate::graph::Role;

/// `results` are the buffers that the program still needs after its tasks.
pub(super) fn join(lowered: &mut Lowered, tasks: Vec<Task>, results: &HashSet<usize>) -> Vec<Task> {
    let mut program = Program::new(lowered, tasks);
    for place in 0..program.tasks.len() {
        program.feed_readers(place, results);
    }
    for place in 0..program.tasks.len() {
        program.follow_writer(place);
    }
    let Program { tasks, gone, .. } = program;
    tasks.into_iter().zip(gone).filter(|(_, gone)| !gone).map(|(task, _)| task).collect()
}

struct Program<'a> {
    lowered: &'a mut Lowered,
    tasks: Vec<Task>,
    gone: Vec<bool>,
    /// For each outermost buffer, the places of the tasks that read it and of those that write it, in rising order.
    readers: HashMap<usize, Vec<usize>>,
    writers: HashMap<usize, Vec<usize>>,
}

impl<'a> Program<'a> {
    fn new(lowered: &'a mut Lowered, tasks: Vec<Task>) -> Self {
        let [mut readers, mut writers] = [(); 2].map(|()| HashMap::<_, Vec<_>>::new());
        for (place, task) in tasks.iter().enumerate() {
            task.reads().for_each(|buffer| readers.entry(lowered.root(buffer).0).or_default().push(place));
            task.writes().for_each(|buffer| writers.entry(lowered.root(buffer).0).or_default().push(place));
        }
        Self { lowered, gone: vec![false; tasks.len()], tasks, readers, writers }
    }

    fn writers(&self, buffer: usize) -> &[usize] {
        self.writers.get(&self.lowered.root(buffer).0).map_or(&[], Vec::as_slice)
    }

    /// Whether it is a passing buffer of its own, which one task writes.
    fn is_written_once(&self, slot: Slot) -> bool {
        self.lowered.buffers[slot.buffer].parent.is_none()
            && !self.lowered.persists(slot.buffer)
            && self.writers(slot.buffer).len() == 1
    }

    fn feed_readers(&mut self, place: usize, results: &HashSet<usize>) -> Option<()> {
        let feed = &self.tasks[place];
        let &[Some(fed)] = &feed.outputs[..] else { return None };
        let readers = self.readers.get(&fed.buffer)?.clone();
        let last = *readers.last()?;
        let stays = |slot: &Slot| {
            let is_aligned = slot.offset.is_multiple_of(16) || slot.bytes <= size_of::<f32>();
            is_aligned && !self.writers(slot.buffer).iter().any(|writer| (place..=last).contains(writer))
        };
        if results.contains(&fed.buffer) || !self.is_written_once(fed) || !feed.inputs.iter().flatten().all(stays) {
            return None;
        }
        let joined = |&reader: &usize| {
            let mut task = self.tasks[reader].clone();
            let input = task.inputs.iter().position(|slot| *slot == Some(fed))?;
            task.kernel = task.kernel.fed_by(input, &feed.kernel, &self.lowered.target)?;
            task.inputs[input] = None;
            task.inputs.splice(..0, feed.inputs.iter().copied());
            let reads_it_again = task.reads().any(|buffer| self.lowered.root(buffer).0 == fed.buffer);
            (!reads_it_again).then_some(task)
        };
        let joined = readers.iter().map(joined).collect::<Option<Vec<_>>>()?;
        readers.into_iter().zip(joined).for_each(|(reader, task)| self.replace(reader, task));
        self.gone[place] = true;
        Some(())
    }

    fn follow_writer(&mut self, place: usize) -> Option<()> {
        let next = &self.tasks[place];
        let (Kernel::Moments(_), &[Some(read)]) = (&next.kernel, &next.inputs[..]) else { return None };
        let &[writer] = self.writers(read.buffer) else { return None };
        let mut task = self.tasks[writer].clone();
        if task.outputs[0] != Some(read) || !next.outputs.iter().flatten().all(|&slot| self.is_written_once(slot)) {
            return None;
        }
        task.kernel = task.kernel.followed_by(&next.kernel, &self.lowered.target)?;
        task.outputs.extend(&next.outputs);
        self.replace(writer, task);
        self.gone[place] = true;
        Some(())
    }

    fn replace(&mut self, place: usize, mut task: Task) {
        let bytes = task.kernel.scratch_bytes(&self.lowered.target);
        task.scratch = (bytes > 0).then(|| self.lowered.add_buffer(bytes, &WORKSPACE.into(), Role::Scratch));
        self.tasks[place] = task;
    }
}
