//! Splitting a step into micro-batches, and in `ranks`, among processes.
//!
//! A step can be split if all that it takes from the batch as a whole is means over samples that never meet. Each
//! micro-batch then adds its share of those means, gradients among them, and a second program does the rest once.
//! A weighted mean also needs its divisor first, so the micro-batches then begin with a round that only adds that up.

mod ranks;
mod samples;

use std::collections::{BTreeSet, HashMap};

use tare_kernels::{Binary, Control, Function};

use crate::graph::{CellId, Form, Graph, Node, Op, Phase, Role, Site, Trace, Value, ValueId};
use crate::record::{Feed, Program, Recorded};
use crate::{Real, Result, ensure};
pub use ranks::Shareable;
use samples::{Follower, Samples, check_writes, same_formula};

const BY_SIZE: &str = "the model or the loss depends on the batch size";

/// A step that can be split, as it is for the whole batch.
pub struct Splittable {
    graph: Graph,
    batch: usize,
    /// For each value.
    samples: Vec<Samples>,
    /// The means that the divisors of weighted means come from.
    early: BTreeSet<ValueId>,
}

/// The programs that a split step has besides its micro-batches.
pub struct Split {
    /// For each micro-batch's program, the one that goes through its samples first; none without a weighted mean.
    pub preludes: Vec<Program>,
    /// What adds up the preludes of all ranks, if there are any.
    pub interlude: Option<Program>,
    /// What ends the step.
    pub ending: Program,
}

impl Splittable {
    /// Looks at the first program of a step that is recorded for `batch` samples, at least 2, and for some smaller
    /// sizes, where a recording that failed is `None`. The error is why it cannot be split.
    pub fn new(whole: &Recorded, batch: usize, smaller: &[(usize, Option<Recorded>)]) -> Result<Self, String> {
        let graph = whole.trace.programs[0].clone();
        let mut follower = Follower::new(&graph, batch, smaller[0].1.as_ref().map(|it| &it.trace.programs[0]));
        let mut divisors = samples::follow(&mut follower)?;
        let samples = follower.samples;
        check_writes(&graph, &whole.trace.cells, &samples)?;
        let mut early = BTreeSet::new();
        while let Some(value) = divisors.pop() {
            if early.insert(value) && matches!(samples[value], Samples::After(_)) {
                divisors.extend(&graph.maker(value).inputs);
            }
        }
        early.retain(|&value| samples[value].is_gathered());
        let this = Self { graph, batch, samples, early };
        let agrees = |&(size, ref part): &(usize, Option<Recorded>)| {
            part.as_ref().is_some_and(|part| this.agrees(&part.trace.programs[0], size))
        };
        if smaller.iter().all(agrees) { Ok(this) } else { Err(BY_SIZE.into()) }
    }

    /// Whether it has a weighted mean, which no micro-batch can work out alone.
    pub fn is_weighted(&self) -> bool {
        !self.early.is_empty()
    }

    /// Whether the program's write at this place has a row for each sample, rather than being for the whole batch.
    pub fn writes_by_sample(&self, write: usize) -> bool {
        matches!(self.samples[self.graph.writes[write].1], Samples::Along(_))
    }

    /// Turns programs of this step, each recorded for the given number of samples, into micro-batches. If it
    /// `is_shared`, other ranks run the rest of them.
    pub fn split(&self, recorded: &mut Recorded, programs: &[(usize, Program)], is_shared: bool) -> Result<Split> {
        for &(size, program) in programs {
            ensure!(self.agrees(recorded.graph(program), size), Budget, "the batch cannot be split: {BY_SIZE}");
        }
        let (_, first) = programs[0];
        let graph = recorded.graph(first).clone();
        let sums = self.sums(&graph, &mut recorded.trace);
        let feed = recorded.ties.feeds[first.0].clone();
        let (early, late): (Vec<_>, Vec<_>) = sums.iter().partition(|(value, _)| self.early.contains(value));
        let mut preludes = Vec::new();
        for &(size, program) in programs {
            let part = self.for_part(recorded.graph(program).clone(), size);
            let feed = Feed { ageing: Vec::new(), ..feed.clone() };
            if !early.is_empty() {
                let prelude = without_effects(Graph { writes: Vec::new(), ..part.clone() });
                preludes.push(recorded.add_program(adding_up(prelude, &early), feed.clone()));
            }
            recorded.trace.programs[program.0] = adding_up(reading(part, &early), &late);
            recorded.ties.feeds[program.0] = feed;
        }
        let summing = |graph, sums: &[(ValueId, CellId)]| {
            let summed: Vec<_> = sums.iter().filter(|_| is_shared).map(|&(_, cell)| cell).collect();
            ranks::summing(graph, &summed, &recorded.trace.cells)
        };
        let interlude = Some(summing(Graph::default(), &early)).filter(|graph| !graph.nodes.is_empty());
        let ending = summing(self.ending(graph, &sums), &late);
        let interlude = interlude.map(|graph| recorded.add_program(graph, Feed::default()));
        Ok(Split { preludes, interlude, ending: recorded.add_program(ending, feed) })
    }

    /// Whether a graph that is recorded for `size` samples is this step.
    pub fn agrees(&self, graph: &Graph, size: usize) -> bool {
        same_formula(&self.graph, self.batch, &self.samples, graph, size)
    }

    /// The means that the end of the step uses, each with the cell that gathers it.
    fn sums(&self, graph: &Graph, trace: &mut Trace) -> Vec<(ValueId, CellId)> {
        let comes_after = |node: &&Node| node.outputs.iter().any(|&it| matches!(self.samples[it], Samples::After(_)));
        let mut cells = Cells::default();
        let mut used = cells.survey(graph, graph.nodes.iter().filter(comes_after));
        used.extend(&self.early);
        let means = used.into_iter().filter(|&value| self.samples[value].is_gathered());
        means.map(|value| (value, cells.of(value, graph, trace))).collect()
    }

    /// The graph with the random numbers and sums that `size` samples have as a part of the batch.
    fn for_part(&self, mut graph: Graph, size: usize) -> Graph {
        graph.writes.retain(|&(_, value)| matches!(self.samples[value], Samples::Along(_)));
        for (place, node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
            let samples = node.outputs.first().map(|&output| self.samples[output]);
            as_part(&mut graph, node, samples, place, size);
        }
        graph
    }

    fn ending(&self, mut graph: Graph, sums: &[(ValueId, CellId)]) -> Graph {
        graph.writes.retain(|&(_, value)| !matches!(self.samples[value], Samples::Along(_)));
        let mut graph = reading(without_effects(graph), sums);
        for &(value, cell) in sums {
            let site = Site { phase: Phase::Update, ..graph.maker(value).site.clone() };
            let zeros = graph.add_one(Op::Map(Function::Fill(Real(0.0))), Vec::new(), graph.form(value).clone(), &site);
            graph.writes.push((cell, zeros));
        }
        graph.pruned()
    }
}

/// The cells in which values are added up, by the numbers that the values were recorded under.
#[derive(Default)]
struct Cells(HashMap<ValueId, CellId>);

impl Cells {
    /// Notes the cells in which these nodes keep gradients. It gives the values that they or the graph's writes use.
    fn survey<'a>(&mut self, graph: &Graph, nodes: impl Iterator<Item = &'a Node>) -> BTreeSet<ValueId> {
        let mut used: BTreeSet<_> = graph.writes.iter().map(|&(_, value)| value).collect();
        for node in nodes {
            used.extend(&node.inputs);
            if let Op::Keep(cell) = node.op {
                self.0.insert(node.inputs[0], cell);
            }
        }
        used
    }

    fn of(&mut self, value: ValueId, graph: &Graph, trace: &mut Trace) -> CellId {
        let Value { form, owner, .. } = &graph.values[value];
        *self.0.entry(value).or_insert_with(|| trace.add_cell(form.clone(), owner.clone(), Role::Gradient))
    }
}

/// Adds the node at `place`, whose result has these `samples`, as it is for `size` of a batch's samples.
fn as_part(graph: &mut Graph, mut node: Node, samples: Option<Samples>, place: usize, size: usize) {
    if let (Op::Draw(draw) | Op::Dropout(draw, _), Some(Samples::Along(0))) = (&mut node.op, samples) {
        draw.sample_len = graph.form(node.outputs[0]).count() / size;
    }
    if samples == Some(Samples::Total(place)) {
        let sum = graph.add_one(node.op, node.inputs, graph.form(node.outputs[0]).clone(), &node.site);
        graph.values[sum].tracked = graph.values[node.outputs[0]].tracked;
        node.op = Op::Map(Function::Binary(Binary::Div));
        node.inputs = vec![sum, share(graph, &node.site)];
    }
    graph.push(node);
}

fn share(graph: &mut Graph, site: &Site) -> ValueId {
    graph.add_one(Op::Number(Control::SHARE_WORD), Vec::new(), Form::floats(&[]), site)
}

/// The graph, adding its share of each value to that value's cell.
fn adding_up(mut graph: Graph, sums: &[(ValueId, CellId)]) -> Graph {
    for &(value, cell) in sums {
        let site = Site { layer: graph.values[value].owner.clone(), ..graph.maker(value).site.clone() };
        let share = share(&mut graph, &site);
        graph.add(Op::Accumulate(cell), vec![value, share], Vec::new(), &site);
    }
    graph.pruned()
}

/// The graph, taking each value from the cell in which it has been added up.
fn reading(mut graph: Graph, sums: &[(ValueId, CellId)]) -> Graph {
    let cells: HashMap<_, _> = sums.iter().copied().collect();
    for node in std::mem::take(&mut graph.nodes) {
        graph.push(node.clone());
        // A value belongs to the node that was pushed last, so nothing needs the first one for it any more.
        for (output, &cell) in node.outputs.iter().filter_map(|&output| Some((output, cells.get(&output)?))) {
            graph.values[output].tracked = false;
            graph.push(Node { op: Op::Read(cell), inputs: Vec::new(), outputs: vec![output], site: node.site.clone() });
        }
    }
    graph
}

fn without_effects(mut graph: Graph) -> Graph {
    let nodes = std::mem::take(&mut graph.nodes);
    graph.with_nodes(nodes.into_iter().filter(|node| !node.op.has_effect()))
}
