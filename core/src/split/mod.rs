//! Splitting a step into micro-batches.
//!
//! A step can be split if all that it takes from the batch as a whole is means over samples that never meet. Each
//! micro-batch then adds its share of those means, gradients among them, and a second program does the rest once.

mod samples;

use tare_kernels::{Control, Function};

use crate::graph::{Cell, CellId, Form, Graph, Node, Op, Role, Site, ValueId};
use crate::record::{Feed, Program, Recorded};
use crate::{Real, Result, ensure};
use samples::{Samples, same_formula};

const BY_SIZE: &str = "the model or the loss depends on the batch size";

/// A step that can be split, as it is for the whole batch.
pub struct Splittable {
    graph: Graph,
    batch: usize,
    /// For each value.
    samples: Vec<Samples>,
}

impl Splittable {
    /// Looks at the first program of a step that is recorded for `batch` samples, at least 2, and for some smaller
    /// sizes, where a recording that failed is `None`. The error is why it cannot be split.
    pub fn new(whole: &Recorded, batch: usize, smaller: &[(usize, Option<Recorded>)]) -> Result<Self, String> {
        let graph = whole.trace.programs[0].clone();
        let smaller: Vec<_> =
            smaller.iter().map(|(size, it)| (*size, it.as_ref().map(|it| &it.trace.programs[0]))).collect();
        let samples = samples::follow(&graph, &whole.trace.cells, batch, smaller[0].1)?;
        let this = Self { graph, batch, samples };
        let agrees = |&(size, graph): &(usize, Option<&Graph>)| graph.is_some_and(|graph| this.agrees(graph, size));
        if smaller.iter().all(agrees) { Ok(this) } else { Err(BY_SIZE.into()) }
    }

    /// Whether the program's write at this place has a row for each sample, rather than being for the whole batch.
    pub fn writes_by_sample(&self, write: usize) -> bool {
        matches!(self.samples[self.graph.writes[write].1], Samples::Along(_))
    }

    /// Turns programs of this step, each recorded for the given number of samples, into micro-batches, and adds the
    /// program that ends the step.
    pub fn split(&self, recorded: &mut Recorded, programs: &[(usize, Program)]) -> Result<Program> {
        for &(size, program) in programs {
            ensure!(self.agrees(recorded.graph(program), size), Budget, "the batch cannot be split: {BY_SIZE}");
        }
        let (_, first) = programs[0];
        let graph = recorded.graph(first).clone();
        let sums = self.sums(&graph, &mut recorded.trace.cells);
        let feed = recorded.ties.feeds[first.0].clone();
        for &(size, program) in programs {
            let graph = &mut recorded.trace.programs[program.0];
            *graph = self.micro_batch(std::mem::take(graph), size, &sums);
            recorded.ties.feeds[program.0] = Feed { ageing: Vec::new(), ..feed.clone() };
        }
        Ok(recorded.add_program(self.ending(graph, &sums), feed))
    }

    /// Whether a graph that is recorded for `size` samples is this step.
    pub fn agrees(&self, graph: &Graph, size: usize) -> bool {
        same_formula(&self.graph, self.batch, &self.samples, graph, size)
    }

    fn comes_after(&self, node: &Node) -> bool {
        node.outputs.iter().any(|&output| matches!(self.samples[output], Samples::After(_)))
    }

    /// The means that the end of the step uses, each with the cell that gathers it.
    fn sums(&self, graph: &Graph, cells: &mut Vec<Cell>) -> Vec<(ValueId, CellId)> {
        let mut cell_of = vec![None; graph.values.len()];
        let mut is_used = vec![false; graph.values.len()];
        for node in graph.nodes.iter().filter(|node| self.comes_after(node)) {
            node.inputs.iter().for_each(|&input| is_used[input] = true);
            if let Op::Keep(cell) = node.op {
                cell_of[node.inputs[0]] = Some(cell);
            }
        }
        graph.writes.iter().for_each(|&(_, value)| is_used[value] = true);
        let means = (0..graph.values.len()).filter(|&value| is_used[value] && self.samples[value] == Samples::Mean);
        let with_cell = |value: ValueId| {
            let cell = cell_of[value].unwrap_or_else(|| {
                let form = graph.form(value).clone();
                cells.push(Cell { form, owner: graph.values[value].owner.clone(), role: Role::Gradient });
                cells.len() - 1
            });
            (value, cell)
        };
        means.map(with_cell).collect()
    }

    fn micro_batch(&self, mut graph: Graph, size: usize, sums: &[(ValueId, CellId)]) -> Graph {
        graph.writes.retain(|&(_, value)| matches!(self.samples[value], Samples::Along(_)));
        for node in &mut graph.nodes {
            if let Op::Draw(draw) | Op::Dropout(draw, _) = &mut node.op
                && self.samples[node.outputs[0]] == Samples::Along(0)
            {
                draw.sample_len = graph.values[node.outputs[0]].form.count() / size;
            }
        }
        for &(value, cell) in sums {
            let site = Site { layer: graph.values[value].owner.clone(), ..graph.maker(value).site.clone() };
            let share = graph.add_one(Op::Number(Control::SHARE_WORD), Vec::new(), Form::floats(&[]), &site);
            graph.add(Op::Accumulate(cell), vec![value, share], Vec::new(), &site);
        }
        graph.pruned()
    }

    fn ending(&self, mut graph: Graph, sums: &[(ValueId, CellId)]) -> Graph {
        graph.writes.retain(|&(_, value)| !matches!(self.samples[value], Samples::Along(_)));
        let sites: Vec<_> = sums.iter().map(|&(value, _)| graph.maker(value).site.clone()).collect();
        let nodes = std::mem::take(&mut graph.nodes);
        for (&(value, cell), site) in sums.iter().zip(&sites) {
            graph.values[value].tracked = false;
            graph.push(Node { op: Op::Read(cell), inputs: Vec::new(), outputs: vec![value], site: site.clone() });
        }
        for node in nodes {
            let is_free = node.outputs.first().is_some_and(|&output| self.samples[output] == Samples::Free);
            if is_free || self.comes_after(&node) {
                graph.push(node);
            }
        }
        for (&(value, cell), site) in sums.iter().zip(sites) {
            let site = Site { phase: crate::graph::Phase::Update, ..site };
            let zeros = graph.add_one(Op::Map(Function::Fill(Real(0.0))), Vec::new(), graph.form(value).clone(), &site);
            graph.writes.push((cell, zeros));
        }
        graph.pruned()
    }
}
