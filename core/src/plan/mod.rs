//! The last pass: every buffer gets its place and lifetime. The session runs that result and the report describes it;
//! there is no second formula.

mod describe;
mod lifetimes;
mod place;
mod recompute;
mod report;
mod stretches;
mod survey;
mod table;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tare_kernels::{ALIGNMENT, Kernel, Target};

pub(crate) use lifetimes::Life;
pub use report::{LayerMemory, Measured, MemoryReport, MemoryRow, Moment};
pub use table::side_by_side;

use crate::device::{BLAS_WORKSPACE, STAGING_SLOTS};
use crate::differentiate::differentiate;
use crate::graph::{CellId, Graph, Layer, Role};
pub use crate::lower::IndexLimits;
use crate::lower::{Lowered, Task, lower};
use crate::record::{Program, Recorded, Ties, Timing};
use crate::{Device, Precision, Result, rewrite};

/// How far a plan goes to save memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    /// On a GPU, small buffers are kept apart a little longer, so that weight gradients run beside the backward pass.
    Fastest,
    /// Space is reused as soon as it is free.
    Tight,
    /// Activations are dropped and computed again until the plan is within this many bytes, or as small as that makes
    /// it. A plan that misses one limit meets its own size as the next.
    Recompute(usize),
}

/// The choices, besides the device, that a plan is made under.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The GPU's arithmetic.
    pub precision: Precision,
    /// Whether fast paths may stand in for im2col and a general matrix product.
    pub fast: bool,
    /// Whether the graph is rewritten. Only tests turn this off.
    pub rewrites: bool,
    /// The scratch that one kernel should stay under.
    pub tile_bytes: usize,
    /// The runs that can be prepared at once.
    pub queue_rows: usize,
    /// How far to go to save memory.
    pub strategy: Strategy,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            precision: Precision::default(),
            fast: true,
            rewrites: true,
            tile_bytes: Target::TILE_BYTES,
            queue_rows: 1,
            strategy: Strategy::Fastest,
        }
    }
}

/// Programs with every buffer placed in one arena.
pub struct Plan {
    pub(crate) device: Device,
    pub(crate) ties: Ties,
    pub(crate) lowered: Lowered,
    /// For each program, the buffers that live only while it runs.
    pub(crate) lives: Vec<Vec<Life>>,
    /// Each outermost buffer's place in the arena; `None` for one that no task uses.
    pub(crate) offsets: Vec<Option<usize>>,
    pub(crate) blas_workspace: Option<usize>,
    /// The arena's first part, which holds what lasts from run to run.
    pub(crate) lasting_bytes: usize,
    /// Whether its kernels have been loaded for the session that is about to open.
    pub(crate) is_prepared: AtomicBool,
    /// The arena that each program needs.
    program_bytes: Vec<usize>,
    /// The nodes of its largest graph, with gradients. What planning takes of the host's memory grows with them.
    pub operations: usize,
    layers: Vec<Layer>,
    fusions: Vec<[Arc<str>; 2]>,
}

impl Plan {
    /// Takes a recording through all the passes. This opens no device and reads nothing of the machine.
    pub fn new(recorded: &Recorded, settings: Settings) -> Result<Self> {
        let Recorded { trace, device, ties } = recorded;
        let target = device.target(settings.precision, settings.fast, settings.tile_bytes);
        let finish = |graph: &Graph| match settings.rewrites {
            true => {
                let joined = rewrite::before_gradients(graph.clone().pruned(), &target);
                differentiate(joined).map(rewrite::after_gradients)
            }
            false => differentiate(graph.clone()).map(Graph::pruned),
        };
        let programs = trace.programs.iter().map(finish).collect::<Result<Vec<_>>>()?;
        // Faster methods may spend on scratch some of what the rewrites saved. The rest may not be saved at the peak.
        let spare_bytes = programs.iter().map(|graph| graph.spared_bytes / 2).max().unwrap_or(0);
        let mut plan = Self {
            device: *device,
            ties: ties.clone(),
            lowered: lower(&trace.cells, &programs, Target { spare_bytes, ..target }, settings.queue_rows)?,
            lives: Vec::new(),
            offsets: Vec::new(),
            blas_workspace: None,
            lasting_bytes: 0,
            is_prepared: AtomicBool::new(false),
            program_bytes: Vec::new(),
            operations: programs.iter().map(|graph| graph.nodes.len()).max().unwrap_or(0),
            layers: trace.layers.clone(),
            fusions: programs.into_iter().flat_map(|graph| graph.fusions).collect(),
        };
        plan.place_lasting();
        for tasks in std::mem::take(&mut plan.lowered.programs) {
            plan.place_program(tasks, settings.strategy);
        }
        Ok(plan)
    }

    /// The size of the arena, which is all that a run allocates.
    pub fn peak_bytes(&self) -> usize {
        self.program_bytes.iter().copied().max().unwrap_or(self.lasting_bytes)
    }

    /// The pinned host memory that a run takes to feed the queue and these cells.
    pub fn pinned_bytes(&self, streamed: &[CellId]) -> usize {
        let cells = streamed.iter().filter_map(|&cell| self.lowered.cells[cell]);
        let buffers = cells.chain(self.lowered.queue.map(|(_, buffer)| buffer));
        let slots = if self.device.is_cuda() { STAGING_SLOTS } else { 0 };
        buffers.map(|buffer| slots * self.lowered.buffers[buffer].bytes).sum()
    }

    /// For each cell, how large the labels and token ids in it may be in the programs that will run on them.
    pub fn index_limits(&self, will_run: impl Fn(Program) -> bool) -> Result<Vec<IndexLimits>> {
        self.lowered.index_limits(|program| will_run(Program(program)))
    }

    /// A number that changes with the kernels, their constants and the memory, for ranks to compare.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.lowered.programs.iter().flatten().for_each(|task| task.kernel.hash(&mut hasher));
        (&self.lowered.constants, &self.offsets).hash(&mut hasher);
        hasher.finish()
    }

    /// What the host would give the programs now: learning rates, and whatever else changes between runs.
    pub fn numbers(&self) -> Vec<f32> {
        self.ties.feeds.iter().flat_map(|feed| &feed.numbers).map(|number| number(Timing::NOW)).collect()
    }

    /// A switch that the recorded code looked at, and that has been moved since.
    pub fn broken_assumption(&self) -> Option<&str> {
        self.ties.assumptions.iter().find(|it| (it.probe)() != it.was).map(|it| it.what.as_str())
    }

    fn place_lasting(&mut self) {
        // Counted even if this card's fast paths leave cuBLAS out, so that all cards agree.
        let multiplies = self.lowered.programs.iter().flatten().any(|task| task.kernel.multiplies_matrices());
        self.blas_workspace = (self.device.is_cuda() && multiplies)
            .then(|| self.lowered.add_buffer(BLAS_WORKSPACE, &"cuBLAS workspace".into(), Role::Input));
        for buffer in &self.lowered.buffers {
            let lasts = buffer.role.persists() && buffer.parent.is_none();
            self.offsets.push(lasts.then_some(self.lasting_bytes));
            self.lasting_bytes += if lasts { buffer.bytes.next_multiple_of(ALIGNMENT) } else { 0 };
        }
    }

    fn place_program(&mut self, mut tasks: Vec<Task>, strategy: Strategy) {
        let lowered = &mut self.lowered;
        let overlap = self.device.is_cuda() && strategy == Strategy::Fastest;
        if overlap {
            tasks = packing_first(lowered, tasks);
        }
        if let Strategy::Recompute(limit) = strategy {
            tasks = recompute::within(lowered, &tasks, limit.saturating_sub(self.lasting_bytes));
        }
        let (lives, overwrites) = lifetimes::lives(lowered, &tasks, overlap);
        overwrites.into_iter().for_each(|(output, input)| lowered.buffers[output].parent = Some((input, 0)));
        let (places, bytes) = place::place(&lives);
        self.offsets.resize(lowered.buffers.len(), None);
        for (life, place) in lives.iter().zip(places) {
            self.offsets[life.buffer] = Some(self.lasting_bytes + place);
        }
        self.lives.push(lives);
        self.program_bytes.push(self.lasting_bytes + bytes);
        lowered.programs.push(tasks);
    }
}

/// With one task at the start that packs all parameters. A weight that the program has updated is in a buffer of
/// another role, and stays where it is.
fn packing_first(lowered: &Lowered, tasks: Vec<Task>) -> Vec<Task> {
    let mut passes = Vec::new();
    let (packs, others): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| match &task.kernel {
        Kernel::PackWeights(own) if task.reads().all(|read| lowered.buffers[read].role == Role::Parameter) => {
            passes.extend(own);
            true
        }
        _ => false,
    });
    let all = (!packs.is_empty()).then(|| Task::merged(Kernel::PackWeights(passes), &packs));
    all.into_iter().chain(others).collect()
}
