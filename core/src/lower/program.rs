//! Lowers whole programs: the machine that notes buffers and tasks, and the operations on cells and on the queue.

use std::collections::HashMap;
use std::sync::Arc;

use tare_kernels::{ALIGNMENT, Gather, Kernel, Table, Target};

use super::elements::{add_share, bundle, copy, dense_rows, write};
use super::{Lowered, Machine, QUEUE, Slot, Task, copies, joins, operation, sweeps};
use crate::array::Array;
use crate::graph::{Cell, CellId, Form, Graph, Node, Op, Pass, Phase, Picking, Role, Site};
use crate::layout::{CHANNELS_LAST, Layout, MAX_ELEMENTS, row_major};
use crate::{Control, DType, Result, ensure};

/// An array in one of a plan's buffers.
pub(super) type Planned = Array<usize>;

/// Lowers programs that have their gradients. The queue, if there is one, has room for `rows` runs.
pub(crate) fn lower(cells: &[Cell], programs: &[Graph], target: Target, rows: usize) -> Result<Lowered> {
    let lowered = Lowered {
        target,
        buffers: Vec::new(),
        programs: Vec::new(),
        cells: vec![None; cells.len()],
        constants: Vec::new(),
        required: Vec::new(),
        queue: None,
    };
    let mut planner = Planner {
        lowered,
        cells,
        constants: HashMap::new(),
        gradients: None,
        tasks: Vec::new(),
        site: queue_site(),
        control: None,
        copies: HashMap::new(),
    };
    for (cell, _) in cells.iter().enumerate().filter(|(_, cell)| cell.role != Role::Gradient) {
        planner.buffer_of(cell);
    }
    if let Some(table) = queue_layout(programs) {
        let bytes = table.row_start(rows) * DType::U32.size();
        planner.lowered.queue = Some((table, planner.lowered.add_buffer(bytes, &QUEUE.into(), Role::Input)));
    }
    programs.iter().try_for_each(|graph| planner.program(graph))?;
    Ok(planner.lowered)
}

fn queue_site() -> Site {
    Site { layer: QUEUE.into(), phase: Phase::Forward, caller: None }
}

/// With room for what any of the programs reads of it.
fn queue_layout(programs: &[Graph]) -> Option<Table> {
    let needs = |graph: &Graph, node: &Node| match node.op {
        Op::Number(word) => Some(Table { numbers: (word + 1).saturating_sub(Control::WORDS), samples: 0 }),
        Op::Gather(_) => Some(Table { numbers: 0, samples: graph.shape(node.outputs[0])[0] }),
        Op::Key => Some(Table { numbers: 0, samples: 0 }),
        _ => None,
    };
    let all = programs.iter().flat_map(|graph| graph.nodes.iter().filter_map(|node| needs(graph, node)));
    all.reduce(|a, b| Table { numbers: a.numbers.max(b.numbers), samples: a.samples.max(b.samples) })
}

pub(super) struct Planner<'a> {
    pub lowered: Lowered,
    pub cells: &'a [Cell],
    constants: HashMap<Arc<[u8]>, usize>,
    /// The flat buffer that holds the cells for gradients.
    gradients: Option<usize>,
    /// Of the program under way.
    pub tasks: Vec<Task>,
    pub site: Site,
    /// The head of its row of the queue.
    control: Option<Planned>,
    /// The copies that kernels have needed, by their original and their own layout and type.
    copies: HashMap<(usize, Layout, Layout, DType), Planned>,
}

impl Machine for Planner<'_> {
    type Memory = usize;

    fn target(&self) -> Target {
        self.lowered.target
    }

    fn allocate(&mut self, bytes: usize, is_scratch: bool) -> Result<usize> {
        Ok(self.lowered.add_buffer(bytes, &self.site.layer, if is_scratch { Role::Scratch } else { Role::Activation }))
    }

    fn launch(&mut self, kernel: Kernel, inputs: &[Option<&Planned>], outputs: &[Option<&Planned>]) -> Result<()> {
        let scratch = self.lowered.add_scratch(&kernel);
        let bytes = scratch.map_or(0, |buffer| self.lowered.buffers[buffer].bytes);
        ensure!(bytes <= MAX_ELEMENTS, Shape, "the shapes are too large: one kernel needs over 64 TiB of scratch");
        let slot = |array: &Planned| Slot {
            buffer: array.memory,
            offset: array.start_bytes(),
            bytes: array.layout.span() * array.dtype.size(),
        };
        let slots = |arrays: &[Option<&Planned>]| arrays.iter().map(|array| array.map(slot)).collect();
        let Site { layer, phase, .. } = self.site.clone();
        self.tasks.push(Task { kernel, inputs: slots(inputs), outputs: slots(outputs), scratch, layer, phase });
        Ok(())
    }

    fn copy_once(&mut self, x: &Planned, order: &[usize], dtype: DType) -> Result<Planned> {
        let key = (x.memory, x.layout.clone(), Layout::dense(x.shape(), order)?, dtype);
        if let Some(copy) = self.copies.get(&key) {
            return Ok(copy.clone());
        }
        copy(self, x, order, dtype).inspect(|copy| _ = self.copies.insert(key, copy.clone()))
    }
}

impl Planner<'_> {
    fn program(&mut self, graph: &Graph) -> Result<()> {
        self.copies.clear();
        self.site = queue_site();
        // Room for the head of the run's row of the queue.
        let head = self.lowered.queue.map(|(table, _)| [table.head_words()]);
        self.control = head.map(|shape| self.empty_rows(&shape, DType::U32)).transpose()?;
        // The gathers read the queue's current row, so the queue moves on after them.
        let last_gather = graph.nodes.iter().rposition(|node| matches!(node.op, Op::Gather(_)));
        if last_gather.is_none() {
            self.next_row()?;
        }
        let only_multiplied = only_multiplied(graph);
        let mut arrays: Vec<Option<Planned>> = vec![None; graph.values.len()];
        for (place, node) in graph.nodes.iter().enumerate() {
            let inputs: Vec<_> = node.inputs.iter().filter_map(|&input| arrays[input].as_ref()).collect();
            let mut forms: Vec<_> = node.outputs.iter().map(|&output| graph.form(output).clone()).collect();
            for (form, _) in forms.iter_mut().zip(&node.outputs).filter(|(_, output)| only_multiplied[**output]) {
                form.dtype = self.activation_dtype();
            }
            let first_new = self.lowered.buffers.len();
            self.site = node.site.clone();
            let outputs = self.node(&node.op, &inputs, &forms);
            let outputs = outputs.map_err(|error| error.context(format!("layer {}", node.site.layer)))?;
            for (&value, array) in node.outputs.iter().zip(outputs) {
                if array.memory >= first_new && self.lowered.buffers[array.memory].role == Role::Activation {
                    self.lowered.buffers[array.memory].owner = graph.values[value].owner.clone();
                }
                arrays[value] = Some(array);
            }
            if last_gather == Some(place) {
                self.next_row()?;
            }
        }
        let writes = graph.writes.iter().filter_map(|&(cell, value)| Some((cell, arrays[value].clone()?)));
        let writes: Vec<_> = writes.collect();
        let results = writes.iter().map(|(_, array)| array.memory).collect();
        self.tasks = joins::join(&mut self.lowered, std::mem::take(&mut self.tasks), &results);
        self.write_cells(writes)?;
        let mut tasks = std::mem::take(&mut self.tasks);
        self.lowered.prune(&mut tasks);
        let tasks = copies::save(&self.lowered, tasks);
        self.lowered.programs.push(sweeps::join(&self.lowered, tasks));
        Ok(())
    }

    fn node(&mut self, op: &Op, inputs: &[&Planned], forms: &[Form]) -> Result<Vec<Planned>> {
        let control = || self.control.clone().expect("a program that reads the queue has one");
        let output = match *op {
            Op::Read(cell) | Op::Input(cell) => self.cell(cell, &forms[0].shape)?,
            Op::Constant(ref bytes) => self.constant(bytes, &forms[0])?,
            Op::Number(offset) => Array { dtype: DType::F32, ..control().view(Layout { offset, ..Layout::default() }) },
            Op::Key => control(),
            Op::Gather(picking) => self.gather(picking, inputs.first().copied(), &forms[0].shape)?,
            Op::Keep(cell) => self.keep(cell, inputs[0])?,
            Op::Accumulate(cell) => {
                let sum = self.cell(cell, inputs[0].shape())?;
                return write(self, add_share(), &[&sum, inputs[0], inputs[1]], &sum).map(|()| Vec::new());
            }
            Op::AllReduce => return self.all_reduce(inputs),
            Op::Tally { cell, place, rows } => return self.tally(cell, place, rows, inputs).map(|()| Vec::new()),
            Op::Require(ref range) => {
                let labels = copy(self, inputs[0], &row_major(inputs[0].shape().len()), DType::U32)?;
                self.lowered.required.push((labels.memory, range.clone()));
                labels
            }
            Op::Bundle => self.side_by_side(inputs).map_or_else(|| bundle(self, inputs), Ok)?,
            _ => return operation(self, op, inputs, forms),
        };
        Ok(vec![output])
    }

    /// A cell for a gradient gets its buffer on first use, next to the one before.
    pub fn buffer_of(&mut self, cell: CellId) -> usize {
        if let Some(buffer) = self.lowered.cells[cell] {
            return buffer;
        }
        let Cell { form, owner, role } = &self.cells[cell];
        let bytes = form.count() * form.dtype.size();
        let buffer = self.lowered.add_buffer(bytes, owner, *role);
        if *role == Role::Gradient {
            let flat = *self.gradients.get_or_insert_with(|| self.lowered.add_buffer(0, owner, Role::Flat));
            self.lowered.buffers[buffer].parent = Some((flat, self.lowered.buffers[flat].bytes));
            self.lowered.buffers[flat].bytes += bytes.next_multiple_of(ALIGNMENT);
        }
        *self.lowered.cells[cell].insert(buffer)
    }

    /// The start of a cell, under this shape.
    pub fn cell(&mut self, cell: CellId, shape: &[usize]) -> Result<Planned> {
        Array::rows(self.buffer_of(cell), shape, self.cells[cell].form.dtype)
    }

    fn constant(&mut self, bytes: &Arc<[u8]>, form: &Form) -> Result<Planned> {
        let memory = *self.constants.entry(bytes.clone()).or_insert_with(|| {
            let buffer = self.lowered.add_buffer(bytes.len(), &"constants".into(), Role::Input);
            self.lowered.constants.push((buffer, bytes.clone()));
            buffer
        });
        Array::rows(memory, &form.shape, form.dtype)
    }

    fn queue(&self) -> Result<(Table, Planned)> {
        let (table, memory) = self.lowered.queue.expect("a program that reads the queue has one");
        Ok((table, Array::rows(memory, &[self.lowered.buffers[memory].bytes / DType::U32.size()], DType::U32)?))
    }

    fn next_row(&mut self) -> Result<()> {
        let Some(control) = &self.control.clone() else { return Ok(()) };
        let (table, rows) = self.queue()?;
        self.site = queue_site();
        self.launch(Kernel::NextRow(table), &[], &[Some(&rows), Some(control)])
    }

    fn gather(&mut self, picking: Picking, statistics: Option<&Planned>, shape: &[usize]) -> Result<Planned> {
        let (table, rows) = self.queue()?;
        let Picking { data, augment, for_model } = picking;
        let data = self.cell(data, &self.cells[data].form.shape)?;
        let (sample, order) = match shape[1..] {
            [channels, height, width] => ([height, width, channels], CHANNELS_LAST.to_vec()),
            [height, width] if augment => ([height, width, 1], row_major(3)),
            ref other => ([1, 1, other.iter().product()], row_major(shape.len())),
        };
        let to = match data.dtype {
            DType::U8 if for_model => self.activation_dtype(),
            DType::U32 => DType::U32,
            _ => DType::F32,
        };
        let normalize = statistics.is_some();
        let gather = Gather { table, batch: shape[0], sample, from: data.dtype, to, augment, normalize };
        let picked = self.empty(shape, &order, to)?;
        self.launch(Kernel::Gather(gather), &[Some(&data), Some(&rows), statistics], &[Some(&picked)]).map(|()| picked)
    }

    fn tally(&mut self, cell: CellId, place: usize, rows: usize, inputs: &[&Planned]) -> Result<()> {
        let all = self.cell(cell, &self.cells[cell].form.shape)?;
        let totals = all.view(all.layout.narrow(0, place, 1));
        let loss = dense_rows(self, inputs[0], DType::F32)?;
        let scored = inputs[1..].iter().map(|it| dense_rows(self, it, it.dtype)).collect::<Result<Vec<_>>>()?;
        let (classes, dtype) = scored.first().map_or((1, DType::F32), |logits| (logits.shape()[1], logits.dtype));
        let kernel = Kernel::Tally { shape: [rows, classes], dtype };
        self.launch(kernel, &[Some(&loss), scored.first(), scored.get(1)], &[Some(&totals)])
    }
}

/// For each value, whether a chain or a join makes it only for layers to multiply, so that it can have their type.
fn only_multiplied(graph: &Graph) -> Vec<bool> {
    let mut only = vec![true; graph.values.len()];
    graph.writes.iter().for_each(|&(_, value)| only[value] = false);
    for node in graph.nodes.iter().rev() {
        let activations = match node.op {
            Op::Linear(_, Pass::WeightGradient) | Op::Conv(_, Pass::WeightGradient) => 2,
            Op::Linear(..) | Op::Conv(..) => 1,
            Op::Attention(_) | Op::AttentionGradient(_) => 3,
            ref op => usize::from(op.is_view() && only[node.outputs[0]]),
        };
        node.inputs[activations..].iter().for_each(|&input| only[input] = false);
        if !matches!(node.op, Op::Chain(_) | Op::Cat(_)) {
            node.outputs.iter().for_each(|&output| only[output] = false);
        }
    }
    only
}
