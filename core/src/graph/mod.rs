//! A step as plain data: operations, shapes, types, and the layer that each belongs to. It knows no device, no layout
//! and no buffer. A value never changes; what lasts from run to run is in cells, which a program reads as they were at
//! its start and writes at its end.

mod chain;
mod op;

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

pub(crate) use chain::{Argument, Composer};
pub use op::{Chain, Convolution, Dense, Fold, IndexRange, Normalization, Op, Picking, Scan};
pub use tare_kernels::{Binary, Distribution, Draw, Function, Gating, Pass, Unary, Window};

use crate::DType;

/// A place in [`Graph::values`].
pub type ValueId = usize;
/// A place in [`Trace::cells`].
pub type CellId = usize;

/// A shape and a type. All numbers are `F32` here; lowering may store some with less.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The type of the elements.
    pub dtype: DType,
}

impl Form {
    /// Of `F32`.
    pub fn floats(shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), dtype: DType::F32 }
    }

    /// The same type under another shape.
    pub fn shaped(&self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), dtype: self.dtype }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements that it takes up when the next tensor starts at the usual alignment.
    pub fn padded_count(&self) -> usize {
        self.count().next_multiple_of(tare_kernels::ALIGNMENT / self.dtype.size())
    }
}

/// The part of a step that an operation belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the usual names")]
pub enum Phase {
    Forward,
    /// A part of the forward pass that a budget makes run again.
    Recompute,
    Backward,
    Update,
}

/// A tensor of a graph.
#[derive(Clone, Debug)]
pub struct Value {
    /// Its shape and type.
    pub form: Form,
    /// The row of the report that pays for it.
    pub owner: Arc<str>,
    /// Whether a gradient flows back from it.
    pub tracked: bool,
    /// The place of the node that makes it.
    maker: usize,
}

/// An operation with its operands.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it does.
    pub op: Op,
    /// Made by earlier nodes.
    pub inputs: Vec<ValueId>,
    /// Made by no other node.
    pub outputs: Vec<ValueId>,
    /// Where it comes from.
    pub site: Site,
}

impl Node {
    /// Whether it takes and makes the same values as a node of another recording.
    pub(crate) fn is_wired_as(&self, other: &Self) -> bool {
        self.inputs == other.inputs && self.outputs == other.outputs
    }
}

/// Where in a step an operation comes from.
#[derive(Clone, Debug)]
pub struct Site {
    /// The layer that it is charged to.
    pub layer: Arc<str>,
    /// The part of the step.
    pub phase: Phase,
    /// For a constant, the user's call that made it.
    pub caller: Option<&'static Location<'static>>,
}

/// One program. Its nodes are in an order in which they can run.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// Some may be left over from nodes that are gone.
    pub values: Vec<Value>,
    /// Add to them with [`push`](Self::push) or [`add`](Self::add).
    pub nodes: Vec<Node>,
    /// What is copied to the start of each cell at the end, in row-major order.
    pub writes: Vec<(CellId, ValueId)>,
    /// Pairs of layers of which the second now does work of the first.
    pub fusions: Vec<[Arc<str>; 2]>,
    /// What the backward pass saves by computing activations again.
    pub spared_bytes: usize,
}

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the report's columns")]
pub enum Role {
    Parameter,
    Gradient,
    Optimizer,
    /// Data, constants and results: what the host reads and writes.
    Input,
    /// Holds its parts side by side, so that one kernel can go through them all.
    Flat,
    Activation,
    Scratch,
}

/// Memory that lasts as long as a plan, and starts as zeros.
#[derive(Clone, Debug)]
pub struct Cell {
    /// The most that it holds.
    pub form: Form,
    /// The row of the report that pays for it.
    pub owner: Arc<str>,
    /// What it is for.
    pub role: Role,
}

/// A row of the report.
#[derive(Clone, Debug, Default)]
pub struct Layer {
    /// Its name in the model.
    pub name: String,
    /// Its type, such as `conv2d`.
    pub kind: String,
    /// The shape of its first output.
    pub output_shape: Option<Vec<usize>>,
}

/// Programs that share their cells. One runs at a time.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Parameters, optimizer state, inputs and results.
    pub cells: Vec<Cell>,
    /// In the order that they first ran.
    pub layers: Vec<Layer>,
    /// Such as the full batch, the short one, and evaluation.
    pub programs: Vec<Graph>,
}

impl Trace {
    pub(crate) fn add_cell(&mut self, form: Form, owner: Arc<str>, role: Role) -> CellId {
        self.cells.push(Cell { form, owner, role });
        self.cells.len() - 1
    }
}

impl Graph {
    /// A value's shape and type.
    pub fn form(&self, value: ValueId) -> &Form {
        &self.values[value].form
    }

    /// A value's shape.
    pub fn shape(&self, value: ValueId) -> &[usize] {
        &self.values[value].form.shape
    }

    /// The place of the node that makes a value.
    pub fn place(&self, value: ValueId) -> usize {
        self.values[value].maker
    }

    /// The node that makes a value.
    pub fn maker(&self, value: ValueId) -> &Node {
        &self.nodes[self.place(value)]
    }

    /// What a value is a view of, or else itself.
    pub fn base(&self, mut value: ValueId) -> ValueId {
        while self.maker(value).op.is_view() {
            value = self.maker(value).inputs[0];
        }
        value
    }

    /// A value that the next node is to make.
    pub fn value(&mut self, form: Form, owner: &Arc<str>) -> ValueId {
        self.values.push(Value { form, owner: owner.clone(), tracked: false, maker: usize::MAX });
        self.values.len() - 1
    }

    /// Appends a node whose outputs are values already.
    pub fn push(&mut self, node: Node) {
        node.outputs.iter().for_each(|&output| self.values[output].maker = self.nodes.len());
        self.nodes.push(node);
    }

    /// Appends an operation, and gives its outputs.
    pub fn add(&mut self, op: Op, inputs: Vec<ValueId>, forms: Vec<Form>, site: &Site) -> Vec<ValueId> {
        let outputs: Vec<_> = forms.into_iter().map(|form| self.value(form, &site.layer)).collect();
        self.push(Node { op, inputs, outputs: outputs.clone(), site: site.clone() });
        outputs
    }

    /// [`add`](Self::add), for one output.
    pub fn add_one(&mut self, op: Op, inputs: Vec<ValueId>, form: Form, site: &Site) -> ValueId {
        self.add(op, inputs, vec![form], site)[0]
    }

    /// [`add_one`](Self::add_one), of numbers that get a gradient if the first input does.
    pub fn add_following(&mut self, op: Op, inputs: Vec<ValueId>, shape: &[usize], site: &Site) -> ValueId {
        let tracked = self.values[inputs[0]].tracked;
        let result = self.add_one(op, inputs, Form::floats(shape), site);
        self.values[result].tracked = tracked;
        result
    }

    /// Whether a value was made under `no_grad` of tracked ones. Going around it would let a gradient into those.
    pub fn is_cut(&self, value: ValueId) -> bool {
        !self.values[value].tracked && self.maker(value).inputs.iter().any(|&input| self.values[input].tracked)
    }

    /// Notes that the layer at `into` now does work of the one at `from`.
    pub fn note_fusion(&mut self, from: &Site, into: &Site) {
        self.fusions.extend((from.layer != into.layer).then(|| [from.layer.clone(), into.layer.clone()]));
    }

    /// How often each value is an input or is written.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.values.len()];
        let written = self.writes.iter().map(|(_, value)| value);
        self.nodes.iter().flat_map(|node| &node.inputs).chain(written).for_each(|&value| uses[value] += 1);
        uses
    }

    /// The values that gradients flow back through from `value`, itself included, in the order that they are made.
    pub fn tracked_ancestors(&self, value: ValueId) -> Vec<ValueId> {
        let mut found = BTreeMap::new();
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            let is_new = self.values[value].tracked && found.insert(self.place(value), value).is_none();
            if is_new && self.maker(value).op != Op::Watch {
                pending.extend(&self.maker(value).inputs);
            }
        }
        found.into_values().collect()
    }

    /// For each node, whether a write or an effect depends on it.
    pub fn live(&self) -> Vec<bool> {
        let mut live: Vec<_> = self.nodes.iter().map(|node| node.op.has_effect()).collect();
        self.writes.iter().for_each(|&(_, value)| live[self.place(value)] = true);
        for (place, node) in self.nodes.iter().enumerate().rev() {
            if live[place] {
                node.inputs.iter().for_each(|&input| live[self.place(input)] = true);
            }
        }
        live
    }

    /// Without the nodes that nothing depends on.
    #[must_use]
    pub fn pruned(mut self) -> Self {
        let live = self.live();
        let nodes = std::mem::take(&mut self.nodes).into_iter().zip(live);
        self.with_nodes(nodes.filter_map(|(node, is_live)| is_live.then_some(node)))
    }

    /// With these nodes in place of its own.
    #[must_use]
    pub fn with_nodes(mut self, nodes: impl IntoIterator<Item = Node>) -> Self {
        self.nodes.clear();
        nodes.into_iter().for_each(|node| self.push(node));
        self
    }

    /// The graph that `edit` builds, given each node in turn. It pushes the node, or others in its place. If it returns
    /// values, later nodes use those instead of the node's outputs.
    #[must_use]
    pub fn rebuilt(mut self, mut edit: impl FnMut(&mut Self, Node) -> Option<Vec<ValueId>>) -> Self {
        let mut current: Vec<_> = (0..self.values.len()).collect();
        for mut node in std::mem::take(&mut self.nodes) {
            node.inputs.iter_mut().for_each(|input| *input = current[*input]);
            let outputs = node.outputs.clone();
            for (old, new) in outputs.into_iter().zip(edit(&mut self, node).unwrap_or_default()) {
                current[old] = new;
            }
        }
        self.writes.iter_mut().for_each(|(_, value)| *value = current[*value]);
        self
    }
}
