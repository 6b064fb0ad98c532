//! Joins a task to the ones that read its result, where their kernels can work that out as they load it; and to the one
//! before it, where that kernel can do it as it stores. It comes after lowering, since layouts and types decide.

use std::collections::HashSet;

use tare_kernels::Kernel;

use super::{Lowered, Slot, Task, Uses};

/// `results` are the buffers that the program still needs after its tasks.
pub(super) fn join(lowered: &mut Lowered, tasks: Vec<Task>, results: &HashSet<usize>) -> Vec<Task> {
    let uses = lowered.uses(&tasks, |buffer| lowered.root(buffer).0);
    let mut program = Program { lowered, gone: vec![false; tasks.len()], tasks, uses };
    for place in 0..program.tasks.len() {
        for input in 0..program.tasks[place].inputs.len() {
            program.end_layer(place, input, results);
        }
    }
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
    /// Of the outermost buffers.
    uses: Uses,
}

impl Program<'_> {
    fn writers(&self, buffer: usize) -> &[usize] {
        &self.uses.writers[self.lowered.root(buffer).0]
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
        let readers = self.uses.readers[fed.buffer].clone();
        // A reader that has moved on is no longer where the index says.
        let last = *readers.last().filter(|_| readers.iter().all(|&reader| !self.gone[reader]))?;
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

    /// Has the layer that makes an input of this task run here, and do the task's work on its results.
    fn end_layer(&mut self, place: usize, input: usize, results: &HashSet<usize>) -> Option<()> {
        let next = &self.tasks[place];
        let read = next.inputs[input]?;
        let &[writer] = self.writers(read.buffer) else { return None };
        let layer = &self.tasks[writer];
        let is_only_reader = self.uses.readers[read.buffer] == [place] && !results.contains(&read.buffer);
        let stays = |buffer| !self.writers(buffer).iter().any(|other| (writer..=place).contains(other));
        if layer.outputs[0] != Some(read) || !is_only_reader || layer.outputs[1..].iter().any(Option::is_some) {
            return None;
        }
        let kernel = layer.kernel.ending_in(&next.kernel, input, &self.lowered.target)?;
        let output = next.outputs[0].filter(|&output| output.offset == 0 && self.is_written_once(output))?;
        if !self.is_written_once(read) || !layer.reads().all(stays) {
            return None;
        }
        let mut task = Task { kernel, inputs: [&next.inputs[..], &layer.inputs].concat(), ..layer.clone() };
        task.inputs[input] = None;
        task.outputs[0] = Some(output);
        self.replace(place, task);
        self.gone[writer] = true;
        Some(())
    }

    fn replace(&mut self, place: usize, task: Task) {
        self.tasks[place] = Task { scratch: self.lowered.add_scratch(&task.kernel), ..task };
    }
}
