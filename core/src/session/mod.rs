//! A plan at work: one arena, and each program recorded once and replayed.

mod arena;
mod parameters;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::device::{Meter, Recording, Staging, Watch};
use crate::eager::Eager;
use crate::graph::{CellId, Form};
use crate::lower::copy_into;
use crate::plan::{Measured, MemoryRow, Plan};
use crate::record::{Program, Timing};
use crate::{Augment, Control, DType, Result, Tensor, ensure, error, record};
use arena::Arena;

/// Left free on a card for the driver's graphs, and for its rounding of the arena.
const DRIVER_HEADROOM: usize = 8 << 20;

/// The memory and recorded programs of one [`Plan`]. Opening it copies the parameters in.
pub struct Session {
    // Fields drop in this order: what refers to the memory goes before it.
    recordings: Vec<Recording>,
    stagings: HashMap<usize, Staging>,
    watches: HashMap<usize, Watch>,
    arena: Arena,
    /// For each of the plan's variables, the version that the session agrees with.
    versions: Vec<Option<u64>>,
    /// By a variable's id, its place among them.
    places: HashMap<u64, usize>,
    meter: Meter,
    allocations_at_first_run: Option<usize>,
}

/// One coming run of a program.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// What is to run.
    pub program: Program,
    /// Its random key, and its part of the batch.
    pub control: Control,
    /// What its changing numbers are worked out for.
    pub timing: Timing,
    /// The samples that it gathers.
    pub samples: &'a [u32],
}

impl Session {
    /// The bytes that the device has for this plan, if that is known. On a GPU this loads the kernels and makes the
    /// cuBLAS handle first, unless the plan is already too large, so that the driver has had its share.
    pub fn room(plan: &Plan) -> Result<Option<usize>> {
        let headroom = if plan.device.is_cuda() { DRIVER_HEADROOM } else { 0 };
        let room = || Ok::<_, crate::Error>(plan.device.free_bytes()?.map(|free| free.saturating_sub(headroom)));
        if room()?.is_none_or(|room| plan.peak_bytes() <= room) {
            prepare(plan)?;
            plan.is_prepared.store(true, Ordering::Relaxed);
        }
        room()
    }

    /// Takes the arena, fills it, and records the programs.
    ///
    /// With `checking` there is no arena. Each buffer has its own allocation between guards, which every read inspects,
    /// and holds poison outside its planned life. Equal results then show that the plan's sizes and lifetimes are true.
    pub fn open(plan: Arc<Plan>, checking: bool) -> Result<Self> {
        if !plan.is_prepared.swap(false, Ordering::Relaxed) {
            prepare(&plan)?;
        }
        let meter = Meter::default();
        let (arena, recordings) = meter.watch(|| {
            let arena = Arena::new(plan.clone(), checking)?;
            let recordings = (0..plan.lowered.programs.len()).map(|program| arena.record(program));
            recordings.collect::<Result<Vec<_>>>().map(|recordings| (arena, recordings))
        })?;
        let variables = &plan.ties.variables;
        let mut session = Self {
            recordings,
            stagings: HashMap::new(),
            watches: HashMap::new(),
            arena,
            versions: vec![None; variables.len()],
            places: variables.iter().enumerate().map(|(place, bound)| (bound.variable.id, place)).collect(),
            meter,
            allocations_at_first_run: None,
        };
        session.load_parameters().map(|()| session)
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.arena.plan
    }

    /// Prepares the next runs, in place of any that are left. `pick` is given each sample's place in its run and its
    /// number, and says where it lies in the data and how it is changed.
    pub fn enqueue(&mut self, rows: &[Row], pick: impl Fn(u32, u32) -> (u32, Augment)) -> Result<()> {
        let plan = self.arena.plan.clone();
        let Some((table, buffer)) = plan.lowered.queue else { return Ok(()) };
        self.stream_to(buffer, size_of::<u32>() * table.row_start(rows.len()), |bytes| {
            let words = bytes.as_chunks_mut().0;
            words[0] = [0; 4];
            for (index, row) in rows.iter().enumerate() {
                let (head, samples) = words[table.row_start(index)..].split_at_mut(table.head_words());
                let numbers = plan.ties.feeds[row.program.0].numbers.iter().map(|number| number(row.timing).to_bits());
                for (word, value) in head.iter_mut().zip(row.control.words().into_iter().chain(numbers)) {
                    *word = value.to_ne_bytes();
                }
                let pairs = samples[..2 * table.samples].as_chunks_mut().0;
                for ((place, &sample), pair) in (0..).zip(row.samples).zip(pairs) {
                    let (index, augment) = pick(place, sample);
                    *pair = [index, augment.word()].map(u32::to_ne_bytes);
                }
            }
            Ok(())
        })
    }

    /// Starts a program, which takes the next row of the queue. On a GPU this does not wait for it.
    pub fn run(&mut self, program: Program) -> Result<()> {
        ensure!(!record::is_recording(), Invalid, "a plan cannot run inside a step that is being recorded");
        self.meter.watch(|| self.recordings[program.0].launch())?;
        self.allocations_at_first_run.get_or_insert(self.meter.allocations());
        for state in &self.arena.plan.ties.feeds[program.0].ageing {
            state.age.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Replaces part of a cell, after the programs that have been started.
    pub fn write(&mut self, cell: CellId, offset: usize, bytes: &[u8]) -> Result<()> {
        let array = self.arena.array(self.buffer(cell)?, &byte_form(offset + bytes.len()))?;
        self.meter.watch(|| array.device().upload(array.address() + offset as u64, bytes))
    }

    /// Replaces the first `len` bytes of a cell with what `fill` writes, through pinned memory. It waits only when the
    /// host is several calls ahead of the device.
    pub fn stream(&mut self, cell: CellId, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        self.stream_to(self.buffer(cell)?, len, fill)
    }

    /// Replaces the start of a cell with a tensor from any device, without waiting for the plan's.
    pub fn send(&mut self, cell: CellId, tensor: &Tensor) -> Result<()> {
        let device = self.arena.plan.device;
        let source = tensor.array()?;
        let dtype = if source.dtype == DType::U32 { DType::U32 } else { DType::F32 };
        if source.device().same_memory(device) {
            let home = self.arena.array(self.buffer(cell)?, &Form { dtype, ..source.form() })?;
            return self.meter.watch(|| copy_into(&mut Eager::new(device, &tensor.layer), source, &home));
        }
        let plain = tensor.plain()?;
        self.stream(cell, tensor.count() * dtype.size(), |bytes| plain.device().download(plain.address(), bytes))
    }

    /// The first `len` values of a cell, once the programs that have been started are done.
    pub fn read<T: bytemuck::Pod>(&self, cell: CellId, len: usize) -> Result<Vec<T>> {
        self.arena.inspect_guards()?;
        self.arena.array(self.buffer(cell)?, &byte_form(len * size_of::<T>()))?.download()
    }

    /// A cell as it was some runs ago, if a copy has arrived since the last call. This never waits.
    pub fn poll<T: bytemuck::Pod>(&mut self, cell: CellId) -> Result<Option<Vec<T>>> {
        let buffer = self.buffer(cell)?;
        let address = self.arena.address(buffer);
        let watch = match self.watches.entry(buffer) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Watch::new(self.arena.plan.device, self.arena.bytes(buffer))?),
        };
        Ok(self.meter.watch(|| watch.poll(address))?.map(|bytes| bytemuck::pod_collect_to_vec(&bytes)))
    }

    /// What has been taken from the system for this session so far.
    pub fn measured(&self) -> Measured {
        let allocations = self.meter.allocations();
        Measured {
            peak_bytes: self.meter.peak_bytes(),
            allocations_after_first_step: allocations - self.allocations_at_first_run.unwrap_or(allocations),
            driver: self.arena.plan.device.driver_memory().into_iter().map(MemoryRow::from).collect(),
        }
    }

    /// The pinned host memory behind [`stream`](Self::stream).
    pub fn pinned_bytes(&self) -> usize {
        self.stagings.values().map(Staging::host_bytes).sum()
    }

    fn buffer(&self, cell: CellId) -> Result<usize> {
        let buffer = self.arena.plan.lowered.cells.get(cell).copied().flatten();
        buffer.ok_or_else(|| error!(Invalid, "this plan has no cell {cell}"))
    }

    fn stream_to(&mut self, buffer: usize, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        self.meter.watch(|| {
            let staging = match self.stagings.entry(buffer) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(self.arena.plan.device.staging(self.arena.bytes(buffer))?),
            };
            staging.send(self.arena.address(buffer), len, fill)
        })
    }
}

fn byte_form(len: usize) -> Form {
    Form { shape: vec![len], dtype: DType::U8 }
}

fn prepare(plan: &Plan) -> Result<()> {
    let tasks = plan.lowered.programs.iter().flatten();
    let kernels: Vec<_> = tasks.map(|task| (&task.kernel, task.inputs.len() + task.outputs.len())).collect();
    plan.device.prepare(&kernels, &plan.lowered.target)
}
