//! Joins expressions that update cells by the same formula into one kernel: an optimizer's step on all its parameters,
//! an average of the weights, or the running statistics of every batch norm.
//!
//! Each waits for the others of its kind, until the program ends or something needs a cell that one of them touches.

use std::collections::HashSet;

use tare_kernels::{Expression, Instruction, Kernel, Sweep};

use super::{Lowered, Task};
use crate::DType;
use crate::graph::Phase;

/// An expression does not wait if that would hold a passing buffer larger than this.
const HELD_BYTES: usize = 64 << 10;

#[derive(Default)]
struct Waiting {
    /// Each kind's sweep, and the tasks that it is made of.
    kinds: Vec<(Sweep, Vec<Task>)>,
    reads: HashSet<usize>,
    writes: HashSet<usize>,
}

pub(super) fn join(lowered: &Lowered, tasks: Vec<Task>) -> Vec<Task> {
    let mut joined = Vec::new();
    let mut waiting = Waiting::default();
    for task in tasks {
        let reads: Vec<_> = task.reads().map(|buffer| lowered.home(buffer)).collect();
        let writes: Vec<_> = task.writes().map(|buffer| lowered.home(buffer)).collect();
        let reads_all_gradients = reads.iter().any(|&read| lowered.buffers[read].role == crate::graph::Role::Flat);
        let conflicts = reads.iter().chain(&writes).any(|buffer| waiting.writes.contains(buffer))
            || writes.iter().any(|buffer| waiting.reads.contains(buffer))
            || reads_all_gradients && waiting.writes.iter().any(|&home| lowered.buffers[home].parent.is_some());
        if conflicts {
            joined.extend(std::mem::take(&mut waiting).into_tasks());
        }
        let may_wait = writes.iter().all(|&buffer| lowered.persists(buffer))
            && reads.iter().all(|&buffer| lowered.persists(buffer) || lowered.buffers[buffer].bytes <= HELD_BYTES);
        match as_sweep(&task.kernel).filter(|_| may_wait && !reads_all_gradients) {
            Some(sweep) => {
                waiting.reads.extend(reads);
                waiting.writes.extend(writes);
                waiting.add(sweep, task);
            }
            None => joined.push(task),
        }
    }
    joined.extend(waiting.into_tasks());
    joined
}

fn as_sweep(kernel: &Kernel) -> Option<Sweep> {
    let Kernel::Expression(Expression { formula, shape, operands, .. }) = kernel else { return None };
    let (inputs, outputs) = operands.split_at(formula.inputs);
    let is_plain = shape.len() == 1
        && formula.instructions.iter().all(|it| matches!(it, Instruction::Load(_) | Instruction::Apply(..)))
        && operands.iter().all(|operand| operand.dtype == DType::F32 && operand.strides[0] <= 1)
        && outputs.iter().all(|operand| operand.strides[0] == 1);
    let single = inputs.iter().map(|operand| operand.strides[0] == 0).collect();
    is_plain.then(|| Sweep { formula: formula.clone(), single, lens: shape.clone() })
}

impl Waiting {
    fn add(&mut self, sweep: Sweep, task: Task) {
        let is_same_kind = |known: &Sweep| known.formula == sweep.formula && known.single == sweep.single;
        match self.kinds.iter_mut().find(|(known, _)| is_same_kind(known)) {
            Some((known, tasks)) => {
                known.lens.extend(sweep.lens);
                tasks.push(task);
            }
            None => self.kinds.push((sweep, vec![task])),
        }
    }

    fn into_tasks(self) -> impl Iterator<Item = Task> {
        self.kinds.into_iter().map(|(sweep, tasks)| {
            let is_of_one_layer = tasks.iter().all(|task| task.layer == tasks[0].layer);
            let all = Task::merged(Kernel::Sweep(sweep), &tasks);
            if is_of_one_layer { all } else { Task { phase: Phase::Update, ..all } }
        })
    }
}
