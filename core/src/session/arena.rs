//! A plan's memory, and its programs as calls on that memory.

use std::sync::Arc;

use tare_kernels::{ALIGNMENT, Expression, Formula, Function, Kernel, Operand, Real};

use crate::array::{Stored, host_vec};
use crate::device::{Block, Call, Recording};
use crate::graph::Form;
use crate::layout::Layout;
use crate::lower::{Slot, Task};
use crate::plan::Plan;
use crate::{DType, Result, ensure};

/// NaN as `f32` and as two `bf16`, and out of range as an index.
const POISON: u8 = 0xff;

pub(super) struct Arena {
    pub plan: Arc<Plan>,
    /// For each outermost buffer that is in use, the block that holds it, and where.
    places: Vec<Option<(Arc<Block>, usize)>>,
    checking: bool,
}

impl Arena {
    pub fn new(plan: Arc<Plan>, checking: bool) -> Result<Self> {
        let device = plan.device;
        let mut places = vec![None; plan.offsets.len()];
        if checking {
            for (buffer, place) in places.iter_mut().enumerate().filter(|(buffer, _)| plan.offsets[*buffer].is_some()) {
                let bytes = plan.lowered.buffers[buffer].bytes;
                let block = device.allocate_arena(bytes.next_multiple_of(ALIGNMENT) + 2 * ALIGNMENT)?;
                device.upload(block.address(), &host_vec(bytes + 2 * ALIGNMENT, POISON)?)?;
                if plan.lowered.persists(buffer) {
                    device.zero(block.address() + ALIGNMENT as u64, bytes)?;
                }
                *place = Some((Arc::new(block), ALIGNMENT));
            }
        } else {
            let block = Arc::new(device.allocate_arena(plan.peak_bytes())?);
            device.zero(block.address(), plan.lasting_bytes)?;
            places = plan.offsets.iter().map(|offset| offset.map(|offset| (block.clone(), offset))).collect();
        }
        let arena = Self { plan: plan.clone(), places, checking };
        for (buffer, bytes) in &plan.lowered.constants {
            device.upload(arena.address(*buffer), bytes)?;
        }
        Ok(arena)
    }

    pub fn bytes(&self, buffer: usize) -> usize {
        self.plan.lowered.buffers[buffer].bytes
    }

    pub fn address(&self, buffer: usize) -> u64 {
        let (block, offset) = self.place(buffer);
        block.address() + offset as u64
    }

    /// The start of a buffer, as a row-major array. Unlike other arrays, it changes when a program runs.
    pub fn array(&self, buffer: usize, form: &Form) -> Result<Stored> {
        let (block, offset) = self.place(buffer);
        let layout = Layout { offset: offset / form.dtype.size(), ..Layout::contiguous(&form.shape)? };
        let fits = layout.len() * form.dtype.size() <= self.bytes(buffer);
        ensure!(fits, Invalid, "{:?} {:?} does not fit in a cell of this plan", form.dtype, form.shape);
        Ok(Stored { memory: block.clone(), layout, dtype: form.dtype })
    }

    pub fn record(&self, program: usize) -> Result<Recording> {
        let tasks = &self.plan.lowered.programs[program];
        let mut calls: Vec<_> = tasks.iter().map(|task| vec![self.call(task)]).collect();
        for life in self.plan.lives[program].iter().filter(|_| self.checking) {
            calls[life.last].push(self.poison(life.buffer));
        }
        let whole = |buffer| self.address(buffer)..self.address(buffer) + self.bytes(buffer) as u64;
        self.plan.device.record(calls.concat(), &self.plan.lowered.target, self.plan.blas_workspace.map(whole))
    }

    pub fn inspect_guards(&self) -> Result<()> {
        for buffer in (0..self.places.len()).filter(|&buffer| self.checking && self.places[buffer].is_some()) {
            let start = self.address(buffer);
            let mut guard = [0; ALIGNMENT - 4];
            for address in [start - guard.len() as u64, start + self.bytes(buffer).next_multiple_of(4) as u64] {
                self.plan.device.download(address, &mut guard)?;
                let owner = &self.plan.lowered.buffers[buffer].owner;
                ensure!(guard.iter().all(|&byte| byte == POISON), Device, "a kernel wrote outside a buffer of {owner}");
            }
        }
        Ok(())
    }

    fn place(&self, buffer: usize) -> (&Arc<Block>, usize) {
        let (root, inner) = self.plan.lowered.root(buffer);
        let (block, offset) = self.places[root].as_ref().expect("a buffer that is in use has a place");
        (block, offset + inner)
    }

    fn call(&self, task: &Task) -> Call {
        let start = |slot: &Slot| self.address(slot.buffer) + slot.offset as u64;
        let ranges = |slots: &[Option<Slot>]| {
            slots.iter().flatten().map(|slot| start(slot)..start(slot) + slot.bytes as u64).collect()
        };
        Call {
            kernel: task.kernel.clone(),
            arguments: task.inputs.iter().chain(&task.outputs).map(|slot| slot.as_ref().map_or(0, start)).collect(),
            scratch: task.scratch.map_or(0, |buffer| self.address(buffer)),
            reads: ranges(&task.inputs),
            writes: ranges(&task.outputs),
        }
    }

    fn poison(&self, buffer: usize) -> Call {
        let address = self.address(buffer);
        let words = self.bytes(buffer).div_ceil(4);
        let kernel = Kernel::Expression(Expression {
            formula: Arc::new(Formula::of(Function::Fill(Real(f32::from_ne_bytes([POISON; 4]))))),
            shape: vec![words],
            folded: vec![false],
            operands: vec![Operand { dtype: DType::F32, strides: vec![1] }],
        });
        let writes = std::iter::once(address..address + 4 * words as u64).collect();
        Call { kernel, arguments: vec![address], scratch: 0, reads: Vec::new(), writes }
    }
}
