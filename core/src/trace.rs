//! What a planned step is recorded with, besides ordinary tensor code: its cells, where its batch comes from, where its
//! results go, and the numbers that change between its runs.

use std::sync::Arc;

pub use crate::record::{Program, Recorded, Timing, assume, is_recording, program, record, refuse};

use crate::eager::Eager;
use crate::graph::{Cell, CellId, Form, Graph, Op, Picking, Role};
use crate::layout::checked_len;
use crate::lower::QUEUE;
use crate::modes::UNOWNED;
use crate::record::{self, Recorder};
use crate::{DType, Device, Result, Tensor, charge_to, ensure, rewrite};

/// Declares memory that the host reads or writes. `name` is its row in the report.
pub fn cell(name: &str, shape: &[usize], dtype: DType) -> Result<CellId> {
    checked_len(shape)?;
    let form = Form { shape: shape.to_vec(), dtype };
    record::with(|recorder| Ok(recorder.recorded.trace.add_cell(form, name.into(), Role::Input)))
}

/// The start of a cell, under this shape, as the host has filled it for the run.
pub fn input(cell: CellId, shape: &[usize]) -> Result<Tensor> {
    let Cell { form, owner, .. } = described(cell)?;
    ensure!(checked_len(shape)? <= form.count(), Shape, "an input of shape {shape:?} does not fit in {:?}", form.shape);
    source(Op::Input(cell), &[], form.shaped(shape), &owner)
}

/// The `size` samples that the run's row of the queue names. The statistics, if any, are each channel's mean, then each
/// one's deviation.
pub fn gather(picking: Picking, size: usize, statistics: Option<&[f32]>) -> Result<Tensor> {
    let data = described(picking.data)?.form;
    let dtype = if data.dtype == DType::U32 { DType::U32 } else { DType::F32 };
    let form = Form { shape: [&[size], &data.shape[1..]].concat(), dtype };
    let statistics = statistics.map(|values| {
        let bytes = bytemuck::cast_slice(values).into();
        source(Op::Constant(bytes), &[], Form::floats(&[values.len()]), &UNOWNED.into())
    });
    let statistics = statistics.transpose()?;
    charge_to("input batch", || source(Op::Gather(picking), &Vec::from_iter(&statistics), form, &UNOWNED.into()))
}

/// Declares a cell of `count` totals, each of which is three `f64`.
pub fn totals(count: usize) -> Result<CellId> {
    // The fourth number keeps the next total aligned.
    cell(QUEUE, &[count, 4 * size_of::<f64>()], DType::U8)
}

/// Adds a batch of `rows` samples to one of a cell's [`totals`]: `loss` for each of them, those whose logits
/// `[rows, classes]` agree with their labels `[rows]`, and their number.
pub fn tally(cell: CellId, place: usize, loss: &Tensor, rows: usize, scored: Option<[&Tensor; 2]>) -> Result<()> {
    ensure!(loss.count() == 1, Shape, "the loss must be a single number, but its shape is {:?}", loss.shape());
    let inputs: Vec<_> = [loss].into_iter().chain(scored.into_iter().flatten()).collect();
    Tensor::apply_all(Op::Tally { cell, place, rows }, &inputs, Vec::new()).map(drop)
}

/// Ends each run by copying `value`, in row-major order, to the start of a cell for the host to read.
pub fn store(cell: CellId, value: &Tensor) -> Result<()> {
    let room = described(cell)?.form;
    let fits = value.count() <= room.count();
    ensure!(fits, Shape, "a result of shape {:?} does not fit in {:?}", value.shape(), room.shape);
    let value = match room.dtype {
        DType::U32 => value.expect_indices("the result").map(|()| value.clone())?,
        _ => value.to_floats()?,
    };
    record::with(|recorder| {
        let value = value.value(recorder)?;
        recorder.open().map(|open| open.graph.writes.push((cell, value)))
    })
}

/// A single number that `work_out` gives: now, or in a planned step before each run.
pub fn number(device: Device, work_out: impl Fn(Timing) -> f32 + Send + Sync + 'static) -> Result<Tensor> {
    if record::active(|recorder| recorder.held.is_none()) != Some(true) {
        return Tensor::full(work_out(Timing::NOW), &[], device);
    }
    let op = record::with(|recorder| recorder.number(Arc::new(work_out)))?;
    source(op, &[], Form::floats(&[]), &UNOWNED.into())
}

/// Runs one layer: it gets a row in the report, its memory is charged to that row, and its errors name it. Of nested
/// layers, the innermost counts.
pub fn layer(name: &str, kind: &str, forward: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    record::active(|recorder| recorder.layer(name).kind = kind.into());
    let output = charge_to(name, forward).map_err(|error| error.in_layer(name, kind))?;
    record::active(|recorder| _ = recorder.layer(name).output_shape.get_or_insert_with(|| output.shape().to_vec()));
    Ok(output)
}

/// Runs tensor code at once, without gradients, but as few kernels as a plan would make of it.
pub(crate) fn in_one_kernel(mut machine: Eager, body: impl Fn() -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>> {
    let mut recorder = Recorder::new(machine.device);
    recorder.held = Some(Vec::new());
    recorder.begin();
    let (mut recorder, results) = recorder.run(&body)?;
    let writes = results.iter().map(|result| Ok((0, result.value(&mut recorder)?))).collect::<Result<_>>()?;
    let graph = Graph { writes, ..std::mem::take(&mut recorder.open()?.graph) };
    if graph.nodes.iter().any(|node| matches!(node.op, Op::Read(_) | Op::Constant(_) | Op::Key)) {
        // Only a plan has room for these.
        return body();
    }
    let arrays = machine.run(&rewrite::after_gradients(graph), &recorder.held.unwrap_or_default())?;
    Ok(arrays.into_iter().map(|array| Tensor::stored(array, None, &machine)).collect())
}

fn described(cell: CellId) -> Result<Cell> {
    record::with(|recorder| Ok(recorder.recorded.trace.cells[cell].clone()))
}

fn source(op: Op, inputs: &[&Tensor], form: Form, outside_layers: &Arc<str>) -> Result<Tensor> {
    let device = record::with(|recorder| Ok(recorder.recorded.device))?;
    Ok(Tensor::apply_on(device, outside_layers, op, inputs, vec![form])?.swap_remove(0))
}
