//! Reads the report off a plan.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::lifetimes::profile;
use super::{LayerMemory, Life, MemoryReport, MemoryRow, Moment, Plan};
use crate::graph::{Phase, Role};
use crate::lower::{Buffer, Task};

/// A timeline has a row for each layer at each moment, so past this many rows neighbouring layers share one.
const TIMELINE_ROWS: usize = 1 << 16;
const FEWEST_GROUPS: usize = 16;

impl Plan {
    /// Describes the plan. The arguments, batch sizes, notes and host rows are left for the caller.
    pub fn report(&self) -> MemoryReport {
        let peak_bytes = self.peak_bytes();
        let mut report = MemoryReport { peak_bytes, ..MemoryReport::default() };
        let Some(program) = self.program_bytes.iter().position(|&bytes| bytes == peak_bytes) else { return report };
        let tasks = &self.lowered.programs[program];
        let lives = &self.lives[program];
        let live = profile(lives, tasks.len());
        let most = live.iter().max();
        report.peak_moment = live.iter().position(|bytes| Some(bytes) == most).unwrap_or(0);
        report.timeline = self.timeline(tasks, lives);
        report.layers = self.layer_rows();

        let places: HashMap<_, _> = self.layers.iter().enumerate().map(|(at, layer)| (&*layer.name, at)).collect();
        let passing = lives.iter().filter(|life| life.spans(report.peak_moment));
        let mut other = BTreeMap::new();
        let mut gaps = peak_bytes;
        for buffer in self.lasting().chain(passing.map(|life| &self.lowered.buffers[life.buffer])) {
            let sum = match (places.get(&*buffer.owner).map(|&at| &mut report.layers[at]), buffer.role) {
                (Some(layer), Role::Parameter) => &mut layer.parameter_bytes,
                (Some(layer), Role::Gradient) => &mut layer.gradient_bytes,
                (Some(layer), Role::Optimizer) => &mut layer.optimizer_bytes,
                (Some(layer), Role::Activation) => &mut layer.activation_bytes,
                (Some(layer), Role::Scratch) => &mut layer.workspace_bytes,
                _ => other.entry(&*buffer.owner).or_insert(0),
            };
            *sum += buffer.bytes;
            gaps -= buffer.bytes;
        }
        report.other = other.into_iter().chain([("gaps", gaps)]).map(MemoryRow::from).collect();

        let working: HashSet<&str> = self.lowered.programs.iter().flatten().map(|task| &*task.layer).collect();
        let names = self.layers.iter().map(|layer| layer.name.as_str());
        let containers: HashSet<_> = names.flat_map(|it| it.match_indices('.').map(|(dot, _)| &it[..dot])).collect();
        // A container that did nothing itself needs no row beside those of its parts.
        let stands_alone = |name: &str| working.contains(name) || !containers.contains(name);
        report.layers.retain(|layer| layer.total_bytes() > 0 || stands_alone(&layer.name));
        // One that had only some of its operations fused away still stands on its own.
        report.layers.iter_mut().filter(|it| working.contains(&*it.name)).for_each(|it| it.fused_into = None);
        report
    }

    fn lasting(&self) -> impl Iterator<Item = &Buffer> {
        self.lowered.buffers.iter().filter(|buffer| buffer.role.persists() && buffer.role != Role::Flat)
    }

    fn timeline(&self, tasks: &[Task], lives: &[Life]) -> Vec<Moment> {
        let groups = self.groups(tasks.len(), lives);
        let row = |buffer: &Buffer| groups.get(&*buffer.owner).unwrap_or(&buffer.owner).clone();
        let mut held = BTreeMap::new();
        self.lasting().for_each(|buffer| *held.entry(row(buffer)).or_insert(0) += buffer.bytes);
        let mut born = vec![Vec::new(); tasks.len()];
        let mut dying = born.clone();
        for life in lives {
            born[life.first].push(&self.lowered.buffers[life.buffer]);
            dying[life.last].push(&self.lowered.buffers[life.buffer]);
        }
        let mut timeline = Vec::new();
        for ((task, born), dying) in tasks.iter().zip(born).zip(dying) {
            born.iter().for_each(|buffer| *held.entry(row(buffer)).or_insert(0) += buffer.bytes);
            let live = held.iter().filter(|(_, bytes)| **bytes > 0).map(|(name, &bytes)| (&**name, bytes).into());
            timeline.push(Moment { name: describe(task), live: live.collect() });
            dying.iter().for_each(|buffer| *held.entry(row(buffer)).or_insert(0) -= buffer.bytes);
        }
        timeline
    }

    /// The row of a timeline for each layer that shares one.
    fn groups(&self, moments: usize, lives: &[Life]) -> HashMap<&str, Arc<str>> {
        let buffers = self.lasting().chain(lives.iter().map(|life| &self.lowered.buffers[life.buffer]));
        let owners: HashSet<&str> = buffers.map(|buffer| &*buffer.owner).collect();
        let names: Vec<_> = self.layers.iter().map(|layer| &*layer.name).filter(|name| owners.contains(name)).collect();
        let size = names.len().div_ceil((TIMELINE_ROWS / moments.max(1)).max(FEWEST_GROUPS));
        let mut groups = HashMap::new();
        for group in names.chunks(size.max(1)) {
            if let [first, .., last] = group {
                let row: Arc<str> = format!("{first} to {last}").into();
                groups.extend(group.iter().map(|&name| (name, row.clone())));
            }
        }
        groups
    }

    /// A row for each layer, with no bytes in the columns of the peak yet.
    fn layer_rows(&self) -> Vec<LayerMemory> {
        let saved = self.saved_for_backward(&self.lowered.programs[0]);
        let fused_into: HashMap<_, _> = self.fusions.iter().rev().map(|[layer, into]| (&**layer, &**into)).collect();
        let row = |layer: &crate::graph::Layer| LayerMemory {
            name: layer.name.clone(),
            kind: layer.kind.clone(),
            output_shape: layer.output_shape.clone().unwrap_or_default(),
            fused_into: fused_into.get(&*layer.name).map(|&into| into.into()),
            saved_for_backward: saved.get(layer.name.as_str()).copied().unwrap_or(0),
            ..LayerMemory::default()
        };
        self.layers.iter().map(row).collect()
    }

    fn saved_for_backward<'a>(&self, tasks: &'a [Task]) -> HashMap<&'a str, usize> {
        let made = tasks.iter().filter(|task| task.phase == Phase::Forward).flat_map(Task::writes);
        let mut unclaimed: HashSet<_> = made.filter(|&buffer| !self.lowered.persists(buffer)).collect();
        let mut saved = HashMap::new();
        for task in tasks.iter().rev().filter(|task| matches!(task.phase, Phase::Backward | Phase::Recompute)) {
            for buffer in task.reads().filter(|buffer| unclaimed.remove(buffer)) {
                *saved.entry(&*task.layer).or_insert(0) += self.lowered.buffers[buffer].bytes;
            }
        }
        saved
    }
}

fn describe(task: &Task) -> String {
    match task.phase {
        Phase::Forward => format!("forward of {}", task.layer),
        Phase::Recompute => format!("recomputation of {}", task.layer),
        Phase::Backward => format!("backward of {}", task.layer),
        Phase::Update => "update".into(),
    }
}
