//! A plan at work: one arena, and each program recorded once and replayed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use tare_kernels::{ALIGNMENT, Function, Kernel, Operand, Real};

use crate::device::{Block, Call, Meter, Recording, Staging, Watch};
use crate::param::id;
use crate::plan::{Measured, MemoryRow, Plan};
use crate::tensor::host_vec;
use crate::trace::{Held, Program, Slot, Step};
use crate::{DType, Device, Param, Result, Tensor, ensure, error};

/// Left free on a card for the driver's graphs, and for its rounding of the arena.
const DRIVER_HEADROOM: usize = 8 << 20;
/// NaN as `f32` and as two `bf16`, and out of range as an index.
const POISON: u8 = 0xff;

/// The memory and recorded programs of one [`Plan`]. Opening it copies the parameters in; [`store_parameters`] copies
/// them back. The tensors that its methods take are the plan's [`input`](crate::trace::input)s.
///
/// [`store_parameters`]: Self::store_parameters
pub struct Session {
    // Fields drop in this order: what refers to the memory goes before it.
    recordings: Vec<Recording>,
    stagings: HashMap<usize, Staging>,
    watches: HashMap<usize, Watch>,
    memory: Memory,
    meter: Meter,
    allocations_at_first_run: Option<usize>,
}

struct Memory {
    plan: Arc<Plan>,
    device: Device,
    /// Of each outermost buffer.
    addresses: Vec<u64>,
    checking: bool,
    blocks: Vec<Block>,
}

impl Session {
    /// The bytes that the device has for this plan, if that is known. On a GPU this loads the kernels and makes the
    /// cuBLAS handle first, unless the plan is already too large, so that the driver has had its share.
    pub fn room(plan: &Plan) -> Result<Option<usize>> {
        let device = plan.graph.device;
        let headroom = if device.is_cuda() { DRIVER_HEADROOM } else { 0 };
        let room = || Ok::<_, crate::Error>(device.free_bytes()?.map(|free| free.saturating_sub(headroom)));
        if room()?.is_none_or(|room| plan.peak_bytes() <= room) {
            prepare(plan)?;
        }
        room()
    }

    /// Takes the arena, fills it, and records the programs.
    ///
    /// With `checking` there is no arena. Each buffer has its own allocation between guards, which every read inspects,
    /// and holds poison outside its planned life. Equal results then show that the plan's sizes and lifetimes are true.
    pub fn open(plan: Arc<Plan>, checking: bool) -> Result<Self> {
        let meter = Meter::default();
        let (memory, recordings) = meter.watch(|| {
            prepare(&plan)?;
            let memory = Memory::new(plan, checking)?;
            let recordings = (0..memory.plan.graph.programs.len()).map(|program| memory.record(program));
            recordings.collect::<Result<Vec<_>>>().map(|recordings| (memory, recordings))
        })?;
        let (stagings, watches) = Default::default();
        Ok(Self { recordings, stagings, watches, memory, meter, allocations_at_first_run: None })
    }

    /// Starts a program. On a GPU this does not wait for it.
    pub fn run(&mut self, program: Program) -> Result<()> {
        self.meter.watch(|| self.recordings[program.0].launch())?;
        self.allocations_at_first_run.get_or_insert(self.meter.allocations());
        Ok(())
    }

    /// Replaces part of an input, after the programs that have been started.
    pub fn write(&mut self, input: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.memory.input(input, offset + bytes.len())?.1;
        self.meter.watch(|| self.memory.device.upload(address + offset as u64, bytes))
    }

    /// Replaces the first `len` bytes of an input with what `fill` writes, through pinned memory. It waits only when
    /// the host is several calls ahead of the device.
    pub fn stream(&mut self, input: &Tensor, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let (buffer, address) = self.memory.input(input, len)?;
        self.meter.watch(|| {
            let staging = match self.stagings.entry(buffer) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(self.memory.device.staging(self.memory.bytes(buffer))?),
            };
            staging.send(address, len, fill)
        })
    }

    /// The first `len` values of an input, once the programs that have been started are done.
    pub fn read<T: bytemuck::Pod>(&self, input: &Tensor, len: usize) -> Result<Vec<T>> {
        self.download(self.memory.input(input, len * size_of::<T>())?.0, len)
    }

    /// An input as it was some runs ago, if a copy has arrived since the last call. This never waits.
    pub fn poll<T: bytemuck::Pod>(&mut self, input: &Tensor) -> Result<Option<Vec<T>>> {
        let (buffer, address) = self.memory.input(input, 0)?;
        let watch = match self.watches.entry(buffer) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Watch::new(self.memory.device, self.memory.bytes(buffer))?),
        };
        Ok(self.meter.watch(|| watch.poll(address))?.map(|bytes| bytemuck::pod_collect_to_vec(&bytes)))
    }

    /// Copies the values that the programs change back into their parameters: all, or none if one is not finite.
    pub fn store_parameters(&self) -> Result<()> {
        let changed = self.memory.plan.graph.parameters.iter().filter(|held| held.gradient.is_some() || held.assigned);
        let finite = |held: &Held| {
            let values = self.floats(held.value)?;
            let all_finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
            ensure!(all_finite, Diverged, "{} holds values that are not finite", held.parameter.name());
            Ok(values)
        };
        let values = changed.clone().map(finite).collect::<Result<Vec<_>>>()?;
        changed.zip(values).try_for_each(|(held, values)| held.parameter.set(values))
    }

    /// Copies the parameters in again.
    pub fn load_parameters(&mut self) -> Result<()> {
        self.meter.watch(|| self.memory.load_parameters())
    }

    /// A parameter's gradient, if it has one.
    pub fn gradient(&self, parameter: &Param) -> Result<Option<Vec<f32>>> {
        self.held(parameter).and_then(|held| held.gradient).map(|buffer| self.floats(buffer)).transpose()
    }

    /// The optimizer's state for a parameter; none if it is not trained.
    pub fn moments(&self, parameter: &Param) -> Result<Vec<Vec<f32>>> {
        self.held(parameter).iter().flat_map(|held| &held.moments).map(|&buffer| self.floats(buffer)).collect()
    }

    /// Restores what [`moments`](Self::moments) gave.
    pub fn set_moments(&mut self, parameter: &Param, moments: &[Vec<f32>]) -> Result<()> {
        let buffers = self.held(parameter).map_or(&[][..], |held| &held.moments);
        let saved = moments.iter().map(|moment| bytemuck::cast_slice(moment));
        let fits = buffers.iter().map(|&buffer| self.memory.bytes(buffer)).eq(saved.clone().map(<[u8]>::len));
        ensure!(fits, Data, "the saved optimizer state of {parameter:?} does not suit this optimizer");
        buffers.iter().zip(saved).try_for_each(|(&buffer, bytes)| self.memory.upload(buffer, bytes))
    }

    /// What has been taken from the system for this session so far.
    pub fn measured(&self) -> Measured {
        let allocations = self.meter.allocations();
        Measured {
            peak_bytes: self.meter.peak_bytes(),
            allocations_after_first_step: allocations - self.allocations_at_first_run.unwrap_or(allocations),
            driver: self.memory.device.driver_memory().into_iter().map(MemoryRow::from).collect(),
        }
    }

    /// The pinned host memory behind [`stream`](Self::stream).
    pub fn pinned_bytes(&self) -> usize {
        self.stagings.values().map(Staging::host_bytes).sum()
    }

    fn held(&self, parameter: &Param) -> Option<&Held> {
        self.memory.plan.graph.parameters.iter().find(|held| id(&held.parameter) == id(parameter))
    }

    fn floats(&self, buffer: usize) -> Result<Vec<f32>> {
        self.download(buffer, self.memory.bytes(buffer) / size_of::<f32>())
    }

    fn download<T: bytemuck::Pod>(&self, buffer: usize, len: usize) -> Result<Vec<T>> {
        self.memory.inspect_guards()?;
        let mut values = host_vec(len, T::zeroed())?;
        self.memory.device.download(self.memory.address(buffer), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

fn prepare(plan: &Plan) -> Result<()> {
    let steps = plan.graph.programs.iter().flatten();
    let kernels: Vec<_> = steps.map(|step| (&step.kernel, step.inputs.len() + step.outputs.len())).collect();
    plan.graph.device.prepare(&kernels, &plan.graph.target)
}

impl Memory {
    fn new(plan: Arc<Plan>, checking: bool) -> Result<Self> {
        let (device, addresses) = (plan.graph.device, vec![0; plan.offsets.len()]);
        let mut memory = Self { plan: plan.clone(), device, addresses, checking, blocks: Vec::new() };
        if checking {
            for buffer in memory.placed() {
                let bytes = memory.bytes(buffer);
                let block = device.allocate_arena(bytes.next_multiple_of(ALIGNMENT) + 2 * ALIGNMENT)?;
                memory.addresses[buffer] = block.address() + ALIGNMENT as u64;
                device.upload(block.address(), &host_vec(bytes + 2 * ALIGNMENT, POISON)?)?;
                memory.blocks.push(block);
                if plan.graph.persists(buffer) {
                    device.zero(memory.addresses[buffer], bytes)?;
                }
            }
        } else {
            let arena = device.allocate_arena(plan.peak_bytes())?;
            memory.addresses = plan.offsets.iter().map(|offset| arena.address() + offset.unwrap_or(0) as u64).collect();
            device.zero(arena.address(), plan.lasting_bytes)?;
            memory.blocks.push(arena);
        }
        plan.graph.constants.iter().try_for_each(|(buffer, bytes)| memory.upload(*buffer, bytes))?;
        memory.load_parameters().map(|()| memory)
    }

    fn load_parameters(&self) -> Result<()> {
        let load = |held: &Held| self.upload(held.value, bytemuck::cast_slice(&held.parameter.host_values()?));
        self.plan.graph.parameters.iter().try_for_each(load)
    }

    fn placed(&self) -> Vec<usize> {
        (0..self.plan.offsets.len()).filter(|&buffer| self.plan.offsets[buffer].is_some()).collect()
    }

    fn bytes(&self, buffer: usize) -> usize {
        self.plan.graph.buffers[buffer].bytes
    }

    fn address(&self, buffer: usize) -> u64 {
        let (root, offset) = self.plan.graph.root(buffer);
        self.addresses[root] + offset as u64
    }

    fn upload(&self, buffer: usize, bytes: &[u8]) -> Result<()> {
        self.device.upload(self.address(buffer), bytes)
    }

    /// The buffer and address of an input that holds at least `len` bytes.
    fn input(&self, tensor: &Tensor, len: usize) -> Result<(usize, u64)> {
        let graph = &self.plan.graph;
        let buffer = graph.buffer_of(tensor).filter(|&buffer| graph.persists(buffer) && len <= self.bytes(buffer));
        let unknown = || error!(Invalid, "{tensor:?} is not an input of this plan with {len} bytes");
        buffer.map(|buffer| (buffer, self.address(buffer))).ok_or_else(unknown)
    }

    fn record(&self, program: usize) -> Result<Recording> {
        let mut calls = Vec::new();
        for (index, step) in self.plan.graph.programs[program].iter().enumerate() {
            calls.push(self.call(step));
            let dying = self.plan.lives[program].iter().filter(|life| self.checking && life.last == index);
            calls.extend(dying.map(|life| self.poison(life.buffer)));
        }
        let whole = |buffer| self.address(buffer)..self.address(buffer) + self.bytes(buffer) as u64;
        self.device.record(calls, &self.plan.graph.target, self.plan.blas_workspace.map(whole))
    }

    fn call(&self, step: &Step) -> Call {
        let start = |slot: &Slot| self.address(slot.buffer) + slot.offset as u64;
        let ranges = |slots: &[Option<Slot>]| {
            slots.iter().flatten().map(|slot| start(slot)..start(slot) + slot.bytes as u64).collect()
        };
        Call {
            kernel: step.kernel.clone(),
            arguments: step.inputs.iter().chain(&step.outputs).map(|slot| slot.as_ref().map_or(0, start)).collect(),
            scratch: step.scratch.map_or(0, |buffer| self.address(buffer)),
            reads: ranges(&step.inputs),
            writes: ranges(&step.outputs),
        }
    }

    fn poison(&self, buffer: usize) -> Call {
        let (address, words) = (self.address(buffer), self.bytes(buffer).div_ceil(4));
        let function = Function::Fill(Real(f32::from_ne_bytes([POISON; 4])));
        let operands = vec![Operand { dtype: DType::F32, strides: vec![1] }];
        let kernel = Kernel::Map { function, shape: vec![words], operands };
        let writes = std::iter::once(address..address + 4 * words as u64).collect();
        Call { kernel, arguments: vec![address], scratch: 0, reads: Vec::new(), writes }
    }

    fn inspect_guards(&self) -> Result<()> {
        for buffer in if self.checking { self.placed() } else { Vec::new() } {
            let (start, mut guard) = (self.address(buffer), [0; ALIGNMENT - 4]);
            for address in [start - guard.len() as u64, start + self.bytes(buffer).next_multiple_of(4) as u64] {
                self.device.download(address, &mut guard)?;
                let owner = &self.plan.graph.buffers[buffer].owner;
                ensure!(guard.iter().all(|&byte| byte == POISON), Device, "a kernel wrote outside a buffer of {owner}");
            }
        }
        Ok(())
    }
}
