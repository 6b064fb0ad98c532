//! Sharing a step among ranks, each of which runs it once, on its own samples.
//!
//! A rank's loss is weighted by its share of the batch, and the gradients are summed. A mean over the batch stays the
//! rank's own for as long as only linear things are done to it, and is otherwise summed too; the gradient of that sum
//! is another. So what follows from the batch as a whole is what one process would find. Only batch norm keeps to the
//! rank's samples, and its running statistics are averaged.

use std::collections::{HashMap, HashSet};

use tare_kernels::{Binary, Function, Unary};

use super::samples::{Follower, Samples, check_writes, coupling, same_formula};
use super::{BY_SIZE, Cells, as_part, share};
use crate::graph::{Cell, CellId, Graph, Node, Op, Phase, Site, Trace, ValueId};
use crate::record::{Program, Recorded};
use crate::{Real, Result, ensure};

/// A step that ranks can share, as it is for the whole batch.
pub struct Shareable {
    graph: Graph,
    batch: usize,
    /// For each value, as the node that makes it leaves it.
    samples: Vec<Samples>,
    /// The means that a node needs those of the whole batch for.
    needed_whole: HashSet<ValueId>,
    /// The places of the nodes that divide by the number of samples. Times the share, that is by the whole batch's.
    by_size: HashSet<usize>,
}

impl Shareable {
    /// Looks at the first program of a step that is recorded for `batch` samples, and for a smaller `size`. The error
    /// is why it cannot be shared.
    pub fn new(whole: &Recorded, batch: usize, part: &Recorded, size: usize) -> Result<Self, String> {
        let graph = &whole.trace.programs[0];
        let part = &part.trace.programs[0];
        let mut follower = Follower::new(graph, batch, Some(part));
        let mut samples = follower.samples.clone();
        let mut needed_whole = HashSet::new();
        for (place, (node, _)) in graph.nodes.iter().zip(graph.live()).enumerate().filter(|(_, (_, live))| *live) {
            if node.op == Op::Backward {
                for (&gradient, &watch) in node.outputs.iter().zip(&node.inputs[1..]) {
                    samples[gradient] = follower.samples[watch];
                    follower.samples[gradient] = samples[gradient];
                }
                continue;
            }
            // From the last, so that a weighted mean needs only its divisor.
            let mut inputs = node.inputs.iter().copied().rev();
            let found = loop {
                if let Some(found) = through(&follower, place, node).filter(|it| !matches!(it, Samples::After(_))) {
                    break found;
                }
                let mean = inputs.find(|&input| follower.samples[input].is_gathered()).ok_or_else(|| coupling(node))?;
                needed_whole.insert(mean);
                follower.samples[mean] = Samples::Free;
            };
            for &output in &node.outputs {
                samples[output] = found;
                // A sum is divided by the share at once.
                follower.samples[output] = if found.is_gathered() { Samples::Mean } else { found };
            }
        }
        check_writes(graph, &whole.trace.cells, &samples)?;
        let mut this = Self { graph: graph.clone(), batch, samples, needed_whole, by_size: HashSet::new() };
        this.by_size = (0..part.nodes.len()).filter(|&at| this.divides_by_size(at, &part.nodes[at], size)).collect();
        if this.agrees(part, size) { Ok(this) } else { Err(BY_SIZE.into()) }
    }

    /// Whether the program's write at this place has a row for each sample, rather than being for the whole batch.
    pub fn writes_by_sample(&self, write: usize) -> bool {
        matches!(self.samples[self.graph.writes[write].1], Samples::Along(_))
    }

    /// Turns programs of this step, each recorded for the given number of samples, into a rank's part. With `idle` it
    /// adds a copy of the last for a rank that has no samples, which runs on any with a share of 0.
    pub fn share(&self, recorded: &mut Recorded, programs: &[(usize, Program)], idle: bool) -> Result<Option<Program>> {
        let mut cells = Cells::default();
        let mut last = None;
        for &(size, program) in programs {
            let graph = recorded.graph(program).clone();
            ensure!(self.agrees(&graph, size), Invalid, "ranks cannot share this step: {BY_SIZE}");
            recorded.trace.programs[program.0] = self.part(graph.clone(), size, false, &mut cells, &mut recorded.trace);
            last = Some((graph, size, program));
        }
        let Some((graph, size, program)) = last.filter(|_| idle) else { return Ok(None) };
        let graph = self.part(graph, size, true, &mut cells, &mut recorded.trace);
        Ok(Some(recorded.add_program(graph, recorded.ties.feeds[program.0].clone())))
    }

    fn agrees(&self, graph: &Graph, size: usize) -> bool {
        let mut graph = graph.clone();
        for (place, node) in graph.nodes.iter_mut().enumerate().filter(|(place, _)| self.by_size.contains(place)) {
            if !self.divides_by_size(place, node, size) {
                return false;
            }
            node.op = self.graph.nodes[place].op.clone();
        }
        same_formula(&self.graph, self.batch, &self.samples, &graph, size)
    }

    fn divides_by_size(&self, place: usize, node: &Node, size: usize) -> bool {
        let factor = |node: &Node| match node.op {
            Op::Map(Function::Unary(Unary::Affine(Real(factor), Real(0.0)))) => Some(factor),
            _ => None,
        };
        let whole = self.graph.nodes.get(place).filter(|whole| whole.outputs.iter().all(|&it| self.is_own(it)));
        let Some((whole, own)) = whole.and_then(factor).zip(factor(node)) else { return false };
        (own * size as f32 / (whole * self.batch as f32) - 1.0).abs() < 4.0 * f32::EPSILON
    }

    /// Whether it differs from rank to rank.
    fn is_own(&self, value: ValueId) -> bool {
        self.samples[value] != Samples::Free
    }

    fn part(&self, graph: Graph, size: usize, is_idle: bool, cells: &mut Cells, trace: &mut Trace) -> Graph {
        let used = cells.survey(&graph, graph.clone().pruned().nodes.iter());
        let written: Vec<_> = graph.writes.iter().map(|&(_, value)| value).collect();

        let mut places = 0..;
        let mut graph = graph.rebuilt(|graph, mut node| {
            let place = places.next()?;
            let Node { mut outputs, site, .. } = node.clone();
            if node.op == Op::Backward {
                let is_wanted = |&gradient: &ValueId| used.contains(&gradient) && !self.is_own(gradient);
                node.inputs[0] = weighted(graph, node.inputs[0]);
                graph.push(node);
                let wanted = outputs.iter_mut().filter(|gradient| is_wanted(gradient));
                cells.add_up(graph, trace, wanted.map(|gradient| (*gradient, gradient)).collect(), &site);
                return Some(outputs);
            }
            // With no share there is nothing to divide a sum by, and nothing of it counts.
            let samples = outputs.first().map(|&output| self.samples[output]).filter(|_| !is_idle);
            if !(is_idle && node.op.has_effect()) {
                as_part(graph, node, samples, place, size);
            }
            for output in &mut outputs {
                let is_needed_whole = self.needed_whole.contains(output);
                if self.by_size.contains(&place) {
                    *output = weighted(graph, *output);
                }
                if is_needed_whole {
                    let part = weighted(graph, *output);
                    *output = following(graph, Op::AllReduce, vec![part]);
                }
            }
            Some(outputs)
        });

        let mut writes = std::mem::take(&mut graph.writes);
        let mut means = Vec::new();
        for ((_, value), original) in writes.iter_mut().zip(written) {
            if self.samples[original].is_gathered() && !self.needed_whole.contains(&original) {
                *value = weighted(&mut graph, *value);
                means.push((original, value));
            }
        }
        if let Some(site) = means.first().map(|(_, mean)| graph.maker(**mean).site.clone()) {
            cells.add_up(&mut graph, trace, means, &Site { phase: Phase::Update, ..site });
        }
        Graph { writes, ..graph }.pruned()
    }
}

/// As a micro-batch sees a node, except that batch norm keeps to the rank's samples.
fn through(follower: &Follower, place: usize, node: &Node) -> Option<Samples> {
    let of = |input: usize| follower.samples[node.inputs[input]];
    let has_rows = || matches!(of(0), Samples::Along(axis) if axis != 1);
    let has_free_weights = || [of(3), of(4)] == [Samples::Free; 2];
    match node.op {
        Op::Moments if has_rows() => Some(Samples::Mean),
        Op::Normalize(norm, _) if norm.batch_statistics && has_rows() && has_free_weights() => Some(of(0)),
        _ => follower.through(place, node).ok(),
    }
}

impl Cells {
    /// Replaces each value with its sum over the ranks. It comes with the number that it was recorded under, which
    /// gives it the same place in the flat buffer in all programs.
    fn add_up(&mut self, graph: &mut Graph, trace: &mut Trace, values: Vec<(ValueId, &mut ValueId)>, site: &Site) {
        let mut kept = HashMap::new();
        let mut parts = Vec::new();
        for (recorded, value) in &values {
            kept.entry(*recorded).or_insert_with(|| {
                let keep = Op::Keep(self.of(*recorded, graph, trace));
                let site = Site { layer: graph.values[*recorded].owner.clone(), ..site.clone() };
                parts.push(graph.add_one(keep, vec![**value], graph.form(**value).clone(), &site));
                parts.len() - 1
            });
        }
        let sums = all_reduce(graph, parts, site);
        values.into_iter().for_each(|(recorded, value)| *value = sums[kept[&recorded]]);
    }
}

/// The graph, which first replaces what these cells hold with its sum over the ranks.
pub(super) fn summing(mut graph: Graph, summed: &[CellId], cells: &[Cell]) -> Graph {
    let nodes = std::mem::take(&mut graph.nodes);
    let site = |cell: CellId| Site { layer: cells[cell].owner.clone(), phase: Phase::Update, caller: None };
    let read = |&cell: &CellId| graph.add_one(Op::Read(cell), Vec::new(), cells[cell].form.clone(), &site(cell));
    let parts = summed.iter().map(read).collect();
    // The sums are in the cells, where the later nodes read them.
    if let Some(&cell) = summed.first() {
        all_reduce(&mut graph, parts, &site(cell));
    }
    nodes.into_iter().for_each(|node| graph.push(node));
    graph
}

fn all_reduce(graph: &mut Graph, parts: Vec<ValueId>, site: &Site) -> Vec<ValueId> {
    let forms = parts.iter().map(|&part| graph.form(part).clone()).collect();
    if parts.is_empty() { parts } else { graph.add(Op::AllReduce, parts, forms, site) }
}

/// A value times the rank's share of the batch.
fn weighted(graph: &mut Graph, value: ValueId) -> ValueId {
    let share = share(graph, &graph.maker(value).site.clone());
    following(graph, Op::Map(Function::Binary(Binary::Mul)), vec![value, share])
}

/// Adds an operation whose result takes after its first input, gradient included.
fn following(graph: &mut Graph, op: Op, inputs: Vec<ValueId>) -> ValueId {
    let first = inputs[0];
    graph.add_following(op, inputs, &graph.form(first).shape.clone(), &graph.maker(first).site.clone())
}
