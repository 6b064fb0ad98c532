//! A plan's memory, layer by layer.

use std::collections::{BTreeMap, HashSet};

use super::Plan;
use super::lifetimes::profile;
use crate::context::Phase;
use crate::trace::{Role, Step};

/// What a plan holds at its peak. The bytes of `layers` and `other` add up to `peak_bytes`. It prints as a table.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MemoryReport {
    /// Everything that the plan depends on, as names and values for people to read.
    pub arguments: Vec<(String, String)>,
    /// The samples in a step.
    pub batch_size: usize,
    /// The samples that are worked on at once; less than `batch_size` only to meet a budget.
    pub micro_batch_size: usize,
    /// In a plan with a budget, the largest batch that fits it without micro-batches. A run does not look for it.
    pub largest_batch_size: Option<usize>,
    /// All that the run allocates on its device.
    pub peak_bytes: usize,
    /// In the order that they run.
    pub layers: Vec<LayerMemory>,
    /// What belongs to no layer: workspaces, data, and the gaps between buffers.
    pub other: Vec<MemoryRow>,
    /// Memory through the step that sets the peak, one kernel at a time.
    pub timeline: Vec<Moment>,
    /// The place of the peak in `timeline`.
    pub peak_moment: usize,
    /// What was done to meet a budget, and anything else to know before the run.
    pub notes: Vec<String>,
    /// Host memory that holds data, outside the plan.
    pub host: Vec<MemoryRow>,
    /// What a run took, once there has been one.
    pub measured: Option<Measured>,
}

/// What one layer holds at the peak, and what it keeps for backward.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LayerMemory {
    /// Its name in the model.
    pub name: String,
    /// Its type, such as `conv2d`.
    pub kind: String,
    /// The shape of its output for one micro-batch.
    pub output_shape: Vec<usize>,
    /// The layer whose kernel does this one's work, and which holds its output.
    pub fused_into: Option<String>,
    /// Its parameters and buffers.
    pub parameter_bytes: usize,
    /// Its parameters' gradients.
    pub gradient_bytes: usize,
    /// The optimizer's state for its parameters.
    pub optimizer_bytes: usize,
    /// Its outputs and their gradients.
    pub activation_bytes: usize,
    /// Its own scratch, such as packed weights.
    pub workspace_bytes: usize,
    /// The bytes that its backward pass needs kept from the forward pass, and no earlier layer's does. This is what the
    /// layer costs wherever the peak falls; it is not part of the sum.
    pub saved_for_backward: usize,
}

impl LayerMemory {
    /// All that it holds at the peak.
    pub fn total_bytes(&self) -> usize {
        self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes + self.workspace_bytes
    }
}

/// A named amount of memory.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MemoryRow {
    /// What it is for.
    pub name: String,
    /// How much it is.
    pub bytes: usize,
}

impl<S: Into<String>> From<(S, usize)> for MemoryRow {
    fn from((name, bytes): (S, usize)) -> Self {
        Self { name: name.into(), bytes }
    }
}

/// What is live while one kernel runs.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Moment {
    /// Such as `backward of 3`.
    pub name: String,
    /// By the name of a layer or of another row.
    pub live: Vec<MemoryRow>,
}

/// What a run took, counted where memory is asked of the system, without reference to the plan.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Measured {
    /// The most that was held at once.
    pub peak_bytes: usize,
    /// The number of allocations once the first step had run.
    pub allocations_after_first_step: usize,
    /// What the GPU's driver took for itself in this process, outside the pool.
    pub driver: Vec<MemoryRow>,
}

impl Plan {
    /// Describes the plan. The arguments, batch sizes, notes and host rows are left for the caller.
    pub fn report(&self) -> MemoryReport {
        let (graph, peak_bytes) = (&self.graph, self.peak_bytes());
        let mut report = MemoryReport { peak_bytes, ..MemoryReport::default() };
        let Some(program) = self.program_bytes.iter().position(|&bytes| bytes == peak_bytes) else { return report };
        let (steps, lives) = (&graph.programs[program], &self.lives[program]);
        let live = profile(lives, steps.len());
        report.peak_moment = live.iter().position(|bytes| Some(bytes) == live.iter().max()).unwrap_or(0);

        let lasting: Vec<_> =
            graph.buffers.iter().filter(|buffer| buffer.role.persists() && buffer.role != Role::Flat).collect();
        let held_at = |step| {
            let passing = lives.iter().filter(move |life| life.spans(step)).map(|life| &graph.buffers[life.buffer]);
            lasting.iter().copied().chain(passing)
        };
        for (index, step) in steps.iter().enumerate() {
            let mut live = BTreeMap::new();
            held_at(index).for_each(|buffer| *live.entry(&*buffer.owner).or_insert(0) += buffer.bytes);
            let live = live.into_iter().map(MemoryRow::from).collect();
            report.timeline.push(Moment { name: describe(step), live });
        }

        let saved = self.saved_for_backward(&graph.programs[0]);
        report.layers.extend(graph.layers.iter().map(|layer| LayerMemory {
            name: layer.name.clone(),
            kind: layer.kind.clone(),
            output_shape: layer.output_shape.clone().unwrap_or_default(),
            fused_into: layer.fused_into.clone(),
            saved_for_backward: saved.get(layer.name.as_str()).copied().unwrap_or(0),
            ..LayerMemory::default()
        }));
        let mut other = BTreeMap::new();
        for buffer in held_at(report.peak_moment) {
            let sum = match (report.layers.iter_mut().find(|layer| *layer.name == *buffer.owner), buffer.role) {
                (Some(layer), Role::Parameter) => &mut layer.parameter_bytes,
                (Some(layer), Role::Gradient) => &mut layer.gradient_bytes,
                (Some(layer), Role::Optimizer) => &mut layer.optimizer_bytes,
                (Some(layer), Role::Activation) => &mut layer.activation_bytes,
                (Some(layer), Role::Scratch) => &mut layer.workspace_bytes,
                _ => other.entry(&*buffer.owner).or_insert(0),
            };
            *sum += buffer.bytes;
        }
        let gaps = peak_bytes - held_at(report.peak_moment).map(|buffer| buffer.bytes).sum::<usize>();
        report.other = other.into_iter().chain([("gaps", gaps)]).map(MemoryRow::from).collect();

        // A container that did nothing itself needs no row beside those of its parts.
        let has_parts = |name: &str| graph.layers.iter().any(|part| part.name.starts_with(&format!("{name}.")));
        let works = |name: &str| graph.programs.iter().flatten().any(|step| *step.layer == *name);
        report.layers.retain(|layer| layer.total_bytes() > 0 || works(&layer.name) || !has_parts(&layer.name));
        // One that had only some of its operations fused away still stands on its own.
        report.layers.iter_mut().filter(|layer| works(&layer.name)).for_each(|layer| layer.fused_into = None);
        report
    }

    fn saved_for_backward<'a>(&self, steps: &'a [Step]) -> BTreeMap<&'a str, usize> {
        let made = steps.iter().filter(|step| step.phase == Phase::Forward).flat_map(Step::writes);
        let mut unclaimed: HashSet<_> = made.filter(|&buffer| !self.graph.persists(buffer)).collect();
        let mut saved = BTreeMap::new();
        for step in steps.iter().rev().filter(|step| matches!(step.phase, Phase::Backward | Phase::Recompute)) {
            for buffer in step.reads().filter(|buffer| unclaimed.remove(buffer)) {
                *saved.entry(&*step.layer).or_insert(0) += self.graph.buffers[buffer].bytes;
            }
        }
        saved
    }
}

fn describe(step: &Step) -> String {
    match step.phase {
        Phase::Forward => format!("forward of {}", step.layer),
        Phase::Recompute => format!("recomputation of {}", step.layer),
        Phase::Backward => format!("backward of {}", step.layer),
        Phase::Update => "update".into(),
    }
}
