//! The ends of a traced program: where a batch comes from, and where results go.

use tare_kernels::{Control, Function, Gather, Kernel, Table};

use super::{Role, Samples, with};
use crate::dispatch::{activation_dtype, emit};
use crate::layout::{CHANNELS_LAST, Layout, row_major};
use crate::{DType, Result, Tensor, charge_to, ensure};

/// Declares memory that lasts as long as the plan and that the host reads or writes. It starts as zeros, and `name` is
/// its row in the report.
pub fn input(name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
    let (layout, name) = (Layout::contiguous(shape)?, name.into());
    with(|tracer| {
        let buffer = tracer.graph.add_buffer(layout.len() * dtype.size(), &name, Role::Input);
        Ok(tracer.tensor(buffer, layout, dtype))
    })
}

/// What [`gather`] picks.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// The [`input`] that holds the queue of coming runs, and its layout.
    pub table: (&'a Tensor, Table),
    /// The number of samples.
    pub size: usize,
    /// Whether to apply the table's flips and shifts.
    pub augment: bool,
    /// Each channel's mean, then each one's deviation.
    pub statistics: Option<&'a [f32]>,
    /// Whether pixels go to the model, and so may be rounded to its precision.
    pub for_model: bool,
}

/// The samples of `data` that the table's current row names. `data` is an [`input`] `[count, ..sample]`, in which
/// samples `[C, H, W]` are stored channels-last. This must come before [`next_row`].
pub fn gather(data: &Tensor, batch: Batch) -> Result<Tensor> {
    let shape = [&[batch.size], &data.shape()[1..]].concat();
    let (sample, order) = match shape[1..] {
        [channels, height, width] => ([height, width, channels], CHANNELS_LAST.to_vec()),
        ref other => ([1, 1, other.iter().product()], row_major(shape.len())),
    };
    let to = match data.dtype {
        DType::U8 if batch.for_model => activation_dtype(data.device),
        DType::U32 => DType::U32,
        _ => DType::F32,
    };
    let statistics = batch.statistics.map(|values| Tensor::new(values, &[2, sample[2]], data.device)).transpose()?;
    let ((rows, table), normalize) = (batch.table, statistics.is_some());
    let gather = Gather { table, batch: batch.size, sample, from: data.dtype, to, augment: batch.augment, normalize };
    charge_to("input batch", || {
        let picked = data.empty(Layout::dense(&shape, &order)?, to)?;
        emit(Kernel::Gather(gather), &[Some(data), Some(rows), statistics.as_ref()], &[Some(&picked)])?;
        Ok(Tensor { samples: Samples::Along { axis: 0, batch: batch.size }, ..picked })
    })
}

/// Takes the program's control block from the table's current row, and moves on to the next row.
pub fn next_row(rows: &Tensor, table: Table) -> Result<()> {
    let control = rows.empty(Layout::contiguous(&[Control::WORDS])?, DType::U32)?;
    emit(Kernel::NextRow(table), &[], &[Some(rows), Some(&control)])?;
    with(|tracer| tracer.open().map(|open| open.control = Some(control)))
}

/// Adds a batch of `rows` samples to `totals`, an [`input`] of 24 bytes that holds three `f64`: the summed loss, the
/// samples whose logits `[rows, classes]` agree with their labels `[rows]`, and all samples.
pub fn tally(totals: &Tensor, loss: &Tensor, rows: usize, scored: Option<[&Tensor; 2]>) -> Result<()> {
    ensure!(loss.layout.len() == 1, Shape, "the loss must be a single number, but its shape is {:?}", loss.shape());
    let [logits, labels] = [0, 1].map(|side| scored.map(|pair| pair[side].dense_rows(pair[side].dtype)).transpose());
    let (loss, logits, labels) = (loss.dense_rows(DType::F32)?, logits?, labels?);
    let (classes, dtype) = logits.as_ref().map_or((1, DType::F32), |logits| (logits.shape()[1], logits.dtype));
    let inputs = [Some(&loss), logits.as_ref(), labels.as_ref()];
    emit(Kernel::Tally { shape: [rows, classes], dtype }, &inputs, &[Some(totals)])
}

/// Copies `value`, in row-major order, to the start of an [`input`] for the host to read.
pub fn store(destination: &Tensor, value: &Tensor) -> Result<()> {
    let fits = value.layout.len() <= destination.layout.len();
    ensure!(fits, Shape, "a result of shape {:?} does not fit in {:?}", value.shape(), destination.shape());
    destination.view(Layout::contiguous(value.shape())?).write(Function::Copy, &[value])
}
