//! Frees the batch axis. A recording has one batch size, so the code is recorded at several. All must give the same
//! operations, with lengths that lie on a straight line.

use std::collections::HashMap;
use std::fmt;

use tare_core::graph::{CellId, Graph, Node, Op, ValueId};
use tare_core::{Device, Error, Param, Result, Tensor, error, param, trace, with_training};

use crate::InputShapes;
use crate::places::numbering_models;

/// The two neighbouring sizes that settle each length.
const FITTED: [usize; 2] = [2, 3];
/// Sizes that find code which treats one sample apart, rounds the size, or caps it.
const CHECKED: [usize; 3] = [1, 8, 1025];

pub type Body<'a> = dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a;

/// `per_sample * N + fixed`, for a batch of `N`.
#[derive(Clone, Copy, PartialEq)]
pub struct Length {
    pub per_sample: i64,
    pub fixed: i64,
}

impl Length {
    pub fn fixed(len: usize) -> Self {
        Self { per_sample: 0, fixed: len as i64 }
    }

    fn through([first, second]: [usize; 2]) -> Self {
        let per_sample = second as i64 - first as i64;
        Self { per_sample, fixed: first as i64 - per_sample * FITTED[0] as i64 }
    }

    fn is_at(self, batch: usize, len: usize) -> bool {
        i128::from(self.per_sample) * batch as i128 + i128::from(self.fixed) == len as i128
    }

    pub fn varies(self) -> bool {
        self.per_sample != 0
    }

    pub fn plus(self, other: Self) -> Self {
        Self { per_sample: self.per_sample + other.per_sample, fixed: self.fixed + other.fixed }
    }
}

/// Such as `N`, `128*N` or `N+1`.
impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.per_sample {
            1 => write!(f, "N")?,
            factor => write!(f, "{factor}*N")?,
        }
        if self.fixed == 0 { Ok(()) } else { write!(f, "{:+}", self.fixed) }
    }
}

/// The code at one batch size.
pub struct Recording {
    batch: usize,
    /// Only what the results depend on. Its writes are the results.
    pub graph: Graph,
    pub parameters: HashMap<CellId, Param>,
    /// Whether or not the results depend on them.
    pub inputs: Vec<ValueId>,
}

impl Recording {
    fn new(shapes: &InputShapes, batch: usize, body: &mut Body) -> Result<Self> {
        let forms = shapes.at(batch);
        let declare = || {
            let cells = forms.iter().map(|form| trace::cell("inputs", &form.shape, form.dtype));
            let cells = cells.collect::<Result<Vec<_>>>()?;
            let mut result_cells = Vec::new();
            trace::program(|| {
                let inputs = cells.iter().zip(&forms).map(|(&cell, form)| trace::input(cell, &form.shape));
                let inputs = inputs.collect::<Result<Vec<_>>>()?;
                for (place, result) in with_training(false, || body(&inputs))?.iter().enumerate() {
                    if place == result_cells.len() {
                        result_cells.push(trace::cell("results", result.shape(), result.dtype())?);
                    }
                    trace::store(result_cells[place], result)?;
                }
                Ok(())
            })
        };
        let (recorded, program) = numbering_models(|| trace::record(Device::cpu(), declare))?;
        if let Some(used) = param::used_by(&recorded).find(|used| used.is_written) {
            let what = format!("an assignment to {:?}", used.parameter);
            return Err(super::no_form(&what, &recorded.trace.cells[used.cell].owner));
        }
        let graph = recorded.graph(program);
        Ok(Self {
            batch,
            graph: graph.clone().pruned(),
            parameters: param::used_by(&recorded).map(|used| (used.cell, used.parameter)).collect(),
            inputs: graph.nodes[..forms.len()].iter().map(|node| node.outputs[0]).collect(),
        })
    }

    /// Whether two nodes do the same to the same values, their lengths aside.
    fn agrees(&self, ours: &Node, other: &Self, theirs: &Node) -> bool {
        let same_operation = match (&ours.op, &theirs.op) {
            (Op::Narrow { axis, .. }, Op::Narrow { axis: other_axis, .. }) => axis == other_axis,
            (Op::Read(cell), Op::Read(other_cell)) => {
                param::id(&self.parameters[cell]) == param::id(&other.parameters[other_cell])
            }
            (Op::Constant(bytes), Op::Constant(other_bytes)) if bytes.len() != other_bytes.len() => {
                let mut words = bytes.chunks(4).chain(other_bytes.chunks(4));
                words.all(|word| bytes.starts_with(word))
            }
            (op, other_op) => op == other_op,
        };
        let same_rank = |&value: &ValueId| self.graph.shape(value).len() == other.graph.shape(value).len();
        same_operation
            && ours.inputs == theirs.inputs
            && ours.outputs == theirs.outputs
            && ours.outputs.iter().all(same_rank)
    }

    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        self.graph.writes.iter().map(|&(_, value)| value)
    }

    /// Where the narrowing that makes a value starts; 0 for other values.
    fn start(&self, value: ValueId) -> usize {
        if let Op::Narrow { start, .. } = self.graph.maker(value).op { start } else { 0 }
    }
}

/// A graph that holds for any batch size.
pub struct Free([Recording; 2]);

impl Free {
    pub fn record(shapes: &InputShapes, body: &mut Body) -> Result<Self> {
        shapes.check()?;
        // First, so that a plain mistake is told in the caller's own shapes.
        let given = Recording::new(shapes, shapes.batch(), body)?;
        let mut record = |batch| {
            let context = format!("an ONNX file takes any batch size, but at a batch of {batch}");
            Recording::new(shapes, batch, body).map_err(|error| error.context(context))
        };
        let free = Self([record(FITTED[0])?, record(FITTED[1])?]);
        free.check(&free.0[1])?;
        free.check(&given)?;
        CHECKED.into_iter().try_for_each(|batch| free.check(&record(batch)?))?;
        Ok(free)
    }

    /// Its operations. Their lengths are those of one batch size: ask [`shape`](Self::shape) instead.
    pub fn recording(&self) -> &Recording {
        &self.0[0]
    }

    pub fn shape(&self, value: ValueId) -> Vec<Length> {
        let [first, second] = self.0.each_ref().map(|recording| recording.graph.shape(value));
        first.iter().zip(second).map(|(&first, &second)| Length::through([first, second])).collect()
    }

    /// Where the narrowing that makes a value starts.
    pub fn start(&self, value: ValueId) -> Length {
        Length::through(self.0.each_ref().map(|recording| recording.start(value)))
    }

    fn check(&self, other: &Recording) -> Result<()> {
        let ours = self.recording();
        let sizes = format!("a batch of {} and one of {}", ours.batch, other.batch);
        let mut pairs = ours.graph.nodes.iter().zip(&other.graph.nodes);
        if let Some((node, _)) = pairs.find(|(node, theirs)| !ours.agrees(node, other, theirs)) {
            let what = node.site.caller.map_or(node.op.name(), |caller| format!("the tensor made at {caller}"));
            return Err(bound(format!("{what}, in {}, differs between {sizes}", node.site.layer)));
        }
        if !ours.results().eq(other.results()) {
            return Err(bound(format!("the results differ between {sizes}")));
        }
        for node in &other.graph.nodes {
            let follows = |&value: &ValueId| {
                let mut lengths = self.shape(value).into_iter().zip(other.graph.shape(value));
                lengths.all(|(length, &len)| length.is_at(other.batch, len))
                    && self.start(value).is_at(other.batch, other.start(value))
            };
            if !node.outputs.iter().all(follows) {
                let what = format!("{}, in {},", node.op.name(), node.site.layer);
                return Err(bound(format!("{what} has a length or a start that is not a * N + b for a batch of N")));
            }
        }
        Ok(())
    }
}

fn bound(cause: String) -> Error {
    error!(
        Invalid,
        "an ONNX file takes any batch size, but {cause}. Only lengths may follow the batch size: use `mean` rather \
         than dividing by it, and pass other values that depend on it as inputs"
    )
}
