//! Tracing: while [`record`] runs, operations on its thread add steps to a [`Graph`] and compute nothing.

mod fusion;
mod graph;
mod indices;
mod parameters;
mod samples;
mod step;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tare_kernels::{Kernel, Target};

pub(crate) use fusion::{Fusable, Tail, fuse, offer};
pub use graph::{Graph, Program};
pub(crate) use graph::{Held, Role, Slot, Step};
pub use indices::IndexLimits;
pub(crate) use indices::check_indices;
pub(crate) use parameters::{add_gradient, assign, is_one, parameter};
pub use parameters::{backward, backward_share, squared_norm, update};
pub(crate) use samples::Samples;
pub use step::{Batch, gather, input, next_row, store, tally};

use crate::context::Modes;
use crate::dispatch::target_for;
use crate::layout::{Layout, MAX_ELEMENTS};
use crate::tensor::{NO_VALUES, Storage, host_vec};
use crate::{DType, Device, Precision, Result, Tensor, ensure, error, scoped};

/// The row that pays for kernels' scratch.
pub(crate) const WORKSPACE: &str = "shared workspace";

/// The choices, besides the device, that a graph is traced under.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The GPU's arithmetic.
    pub precision: Precision,
    /// Whether fast paths may stand in for im2col and a general matrix product.
    pub fast: bool,
    /// The scratch that one kernel should stay under.
    pub tile_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { precision: Precision::default(), fast: true, tile_bytes: Target::TILE_BYTES }
    }
}

pub(crate) struct Tracer {
    pub graph: Graph,
    program: Option<Open>,
    fusions: fusion::Sites,
    /// The flat buffers: parameters, gradients, then each moment.
    flat: Vec<usize>,
}

/// The program that is being traced.
#[derive(Default)]
struct Open {
    steps: Vec<Step>,
    control: Option<Tensor>,
    random_streams: u32,
    /// Each parameter's tensor, by its id, so that all its uses meet in one gradient.
    parameters: HashMap<u64, Tensor>,
    /// Parameters' buffers with the values that they will take.
    assignments: Vec<(Tensor, Tensor)>,
    /// The gradient buffers that already hold something.
    written: HashSet<usize>,
    accumulating: bool,
    one: Option<usize>,
}

thread_local! {
    static TRACER: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

/// Runs `body` on this thread's tracer, if it has one. `body` must not call tensor operations.
pub(crate) fn active<T>(body: impl FnOnce(&mut Tracer) -> T) -> Option<T> {
    TRACER.try_with(|tracer| tracer.borrow_mut().as_mut().map(body)).ok().flatten()
}

pub(crate) fn is_active() -> bool {
    active(|_| ()).is_some()
}

pub(crate) fn with<T>(body: impl FnOnce(&mut Tracer) -> Result<T>) -> Result<T> {
    active(body).unwrap_or_else(|| Err(error!(Invalid, "no step is being traced")))
}

/// Traces the [`input`]s and [`program`]s that `build` declares. It opens no device, and may call `build` again to undo
/// a fusion.
pub fn record<T>(device: Device, settings: Settings, mut build: impl FnMut() -> Result<T>) -> Result<(Graph, T)> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    ensure!(!is_active(), Invalid, "a plan cannot be made while another step is being traced");
    let mut fusions = fusion::Sites::default();
    loop {
        let graph = Graph {
            id: COUNT.fetch_add(1, Ordering::Relaxed),
            device,
            target: target_for(device, settings.precision, settings.fast, settings.tile_bytes),
            buffers: Vec::new(),
            programs: Vec::new(),
            parameters: Vec::new(),
            constants: Vec::new(),
            layers: Vec::new(),
            coupling: None,
            formula: Vec::new(),
        };
        let tracer = Tracer { graph, program: None, fusions, flat: Vec::new() };
        let (built, tracer) = scoped(&TRACER, Some(tracer), || {
            Modes::with(|modes| *modes = Modes::INITIAL, &mut build).map(|built| (built, TRACER.take()))
        })?;
        let Tracer { mut graph, fusions: sites, .. } = tracer.expect("only this function ends a trace");
        let mut programs = std::mem::take(&mut graph.programs);
        programs.iter_mut().for_each(|steps| graph.prune(steps));
        graph.programs = programs;
        match sites.retry(&graph) {
            Some(fewer) => fusions = fewer,
            None => return Ok((graph, built)),
        }
    }
}

/// Traces `body` as one program. Only what reaches a parameter or an [`input`] is kept, and no tensor passes from one
/// program to another.
pub fn program(body: impl FnOnce() -> Result<()>) -> Result<Program> {
    with(|tracer| Ok(tracer.program.replace(Open::default())))?;
    body()?;
    parameters::apply_assignments()?;
    with(|tracer| {
        tracer.graph.programs.extend(tracer.program.take().map(|open| open.steps));
        Ok(Program(tracer.graph.programs.len() - 1))
    })
}

impl Tracer {
    fn open(&mut self) -> Result<&mut Open> {
        self.program.as_mut().ok_or_else(|| error!(Invalid, "an operation was traced outside any program"))
    }

    /// A tensor over one of the graph's buffers, charged to the buffer's owner.
    pub fn tensor(&self, buffer: usize, layout: Layout, dtype: DType) -> Tensor {
        let Graph { id, device, ref buffers, .. } = self.graph;
        Tensor::over(Storage::Traced { trace: id, buffer }, layout, dtype, device, buffers[buffer].owner.clone())
    }

    pub fn constant(&mut self, bytes: &[u8]) -> usize {
        let known = self.graph.constants.iter().find(|(_, known)| **known == *bytes).map(|(buffer, _)| *buffer);
        known.unwrap_or_else(|| {
            let buffer = self.graph.add_buffer(bytes.len(), &"constants".into(), Role::Input);
            self.graph.constants.push((buffer, bytes.into()));
            buffer
        })
    }

    pub fn step(
        &mut self,
        kernel: Kernel,
        mut inputs: Vec<Option<Slot>>,
        count: usize,
        layer: &Arc<str>,
    ) -> Result<()> {
        let bytes = kernel.scratch_bytes(&self.graph.target);
        ensure!(bytes <= MAX_ELEMENTS, Shape, "the shapes are too large: one kernel needs over 64 TiB of scratch");
        let scratch = (bytes > 0).then(|| self.graph.add_buffer(bytes, &WORKSPACE.into(), Role::Scratch));
        let (outputs, modes) = (inputs.split_off(count), Modes::current());
        let layer = modes.layer.unwrap_or_else(|| layer.clone());
        self.open()?.steps.push(Step { kernel, inputs, outputs, scratch, layer, phase: modes.phase });
        Ok(())
    }

    /// This run's control block, and a number that no other dropout of the program has.
    pub fn next_random_stream(&mut self) -> Result<(Tensor, u32)> {
        let open = self.open()?;
        open.random_streams += 1;
        Ok((open.control()?, open.random_streams - 1))
    }
}

impl Open {
    fn control(&self) -> Result<Tensor> {
        self.control.clone().ok_or_else(|| error!(Invalid, "this program has no control block: it reads no table row"))
    }
}

/// Where a tensor is in the graph. One that was made outside the trace becomes a constant.
pub(crate) fn slot(tensor: &Tensor) -> Result<Slot> {
    let (offset, bytes) = (tensor.layout.offset * tensor.dtype.size(), tensor.layout.span() * tensor.dtype.size());
    if let Storage::Real(_) = tensor.storage {
        let mut values = host_vec(bytes, 0u8)?;
        tensor.device.download(tensor.address()?, &mut values)?;
        return with(|tracer| Ok(Slot { buffer: tracer.constant(&values), offset: 0, bytes }));
    }
    let buffer = with(|tracer| tracer.graph.buffer_of(tensor).ok_or_else(|| error!(Invalid, "{NO_VALUES}")))?;
    Ok(Slot { buffer, offset, bytes })
}

fn change_buffer(tensor: &Tensor, change: impl FnOnce(&mut graph::Buffer)) {
    active(|tracer| tracer.graph.buffer_of(tensor).map(|buffer| change(&mut tracer.graph.buffers[buffer])));
}

/// Charges a gradient to the layer whose output it belongs to, rather than the one that computed it.
pub(crate) fn charge(gradient: &Tensor, layer: &Arc<str>) {
    change_buffer(gradient, |buffer| {
        if buffer.role == Role::Activation {
            buffer.owner = layer.clone();
        }
    });
}

pub(crate) fn note_scratch(tensor: &Tensor) {
    change_buffer(tensor, |buffer| buffer.role = Role::Scratch);
}
