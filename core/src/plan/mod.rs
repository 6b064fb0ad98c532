//! The planner: one pure function from a [`Graph`] to every buffer's place and lifetime. The session runs that result
//! and the report describes it; there is no second formula.

mod lifetimes;
mod place;
mod recompute;
mod report;
mod table;

use tare_kernels::{ALIGNMENT, Kernel, Processor};

pub(crate) use lifetimes::Life;
pub use report::{LayerMemory, Measured, MemoryReport, MemoryRow, Moment};
pub use table::side_by_side;

use crate::device::BLAS_WORKSPACE;
use crate::trace::{Graph, Role, Step};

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

/// A graph with every buffer placed in one arena.
pub struct Plan {
    pub(crate) graph: Graph,
    /// For each program, the buffers that live only while it runs.
    pub(crate) lives: Vec<Vec<Life>>,
    /// Each outermost buffer's place in the arena; `None` for one that no step uses.
    pub(crate) offsets: Vec<Option<usize>>,
    pub(crate) blas_workspace: Option<usize>,
    /// The arena's first part, which holds what lasts from run to run.
    pub(crate) lasting_bytes: usize,
    /// The arena that each program needs.
    program_bytes: Vec<usize>,
}

impl Plan {
    /// Plans a graph. This opens no device and reads nothing of the machine.
    pub fn new(mut graph: Graph, strategy: Strategy) -> Self {
        let on_gpu = graph.target.processor == Processor::Cuda;
        // Counted even if this card's fast paths leave cuBLAS out, so that all cards agree.
        let multiplies = on_gpu && graph.programs.iter().flatten().any(|step| step.kernel.multiplies_matrices());
        let blas_workspace =
            multiplies.then(|| graph.add_buffer(BLAS_WORKSPACE, &"cuBLAS workspace".into(), Role::Input));

        let (mut offsets, mut lasting_bytes) = (Vec::new(), 0usize);
        for buffer in &graph.buffers {
            let lasts = buffer.role.persists() && buffer.parent.is_none();
            offsets.push(lasts.then_some(lasting_bytes));
            lasting_bytes += if lasts { buffer.bytes.next_multiple_of(ALIGNMENT) } else { 0 };
        }

        let overlap = on_gpu && strategy == Strategy::Fastest;
        let mut programs = std::mem::take(&mut graph.programs);
        let (mut lives, mut program_bytes) = (Vec::new(), Vec::new());
        for steps in &mut programs {
            if overlap {
                steps.sort_by_key(|step| !packs_a_parameter(&graph, step));
            }
            if let Strategy::Recompute(limit) = strategy {
                *steps = recompute::within(&mut graph, steps, limit.saturating_sub(lasting_bytes));
            }
            let (program_lives, overwrites) = lifetimes::lives(&graph, steps, overlap);
            overwrites.into_iter().for_each(|(output, input)| graph.buffers[output].parent = Some((input, 0)));
            let (places, bytes) = place::place(&program_lives);
            offsets.resize(graph.buffers.len(), None);
            for (life, place) in program_lives.iter().zip(places) {
                offsets[life.buffer] = Some(lasting_bytes + place);
            }
            lives.push(program_lives);
            program_bytes.push(lasting_bytes + bytes);
        }
        graph.programs = programs;
        Self { graph, lives, offsets, blas_workspace, lasting_bytes, program_bytes }
    }

    /// The size of the arena, which is all that a run allocates.
    pub fn peak_bytes(&self) -> usize {
        self.program_bytes.iter().copied().max().unwrap_or(self.lasting_bytes)
    }

    /// The graph that was planned.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }
}

/// Such a step waits for nothing, so at the start of a program it runs beside the others.
fn packs_a_parameter(graph: &Graph, step: &Step) -> bool {
    matches!(step.kernel, Kernel::PackWeight(..))
        && step.reads().all(|read| graph.buffers[read].role == Role::Parameter)
}
