//! What a plan says of itself: its report, and why it is refused.

use tare_core::diagnosis::free_and_total;
use tare_core::plan::{LayerMemory, MemoryReport, MemoryRow, Plan, Strategy};
use tare_core::{Bytes, Device, Error, ErrorKind, Precision, Result, Session};

use super::work::{Body, Choice, Planned, Work};

pub(crate) const PINNED: &str = "pinned upload buffers";
/// What the notes on a budget begin with.
pub(crate) const SAVING: &str = "To meet the budget";

/// What a layer's graphs, tasks and rows of the report take on the host, as measured on deep stacks of small layers.
const LAYER_BYTES: usize = 32 << 10;
/// The same for an operation, as measured on an unrolled loop, whose few layers run many times.
const OPERATION_BYTES: usize = 3 << 10;
/// The best so far, the one that is tried, and what the search for recomputations holds.
const PLANS_IN_A_SEARCH: usize = 3;
/// With fewer layers, that is lost in the program's own size.
const MANY_LAYERS: usize = 200;

/// Those that hold anything.
pub(crate) fn rows<'a>(rows: impl IntoIterator<Item = (&'a str, usize)>) -> Vec<MemoryRow> {
    rows.into_iter().filter(|&(_, bytes)| bytes > 0).map(MemoryRow::from).collect()
}

/// The plan's report, with what it was made for, after the work's own `arguments`, and what was done to keep the
/// budget.
pub(crate) fn report<B: Body>(
    work: &Work<B>,
    planned: &Planned<B::Ports>,
    arguments: &[(&str, String)],
) -> MemoryReport {
    let options = work.options;
    let on_gpu = work.device.is_cuda();
    let shared = [
        ("device", if on_gpu { "cuda".into() } else { format!("{:?}", work.device) }),
        ("precision", if on_gpu { options.precision } else { Precision::F32 }.to_string()),
        ("conv", if options.im2col { "im2col" } else { "auto" }.into()),
        ("budget", options.budget.map_or("none".into(), |budget| budget.to_string())),
    ];
    let mut report = planned.plan.report();
    let tables = (report.layers.len() * LAYER_BYTES).max(planned.plan.operations * OPERATION_BYTES);
    let is_large = tables >= MANY_LAYERS * LAYER_BYTES;
    let plans = if options.budget.is_some() { PLANS_IN_A_SEARCH } else { 1 };
    report.host = rows(is_large.then(|| ("the plan's own tables, roughly", tables * plans)));
    report.batch_size = work.batch;
    report.micro_batch_size = planned.choice.micro_batch;
    report.arguments = arguments.iter().chain(&shared).map(|(name, value)| (name.to_string(), value.clone())).collect();
    report.notes.extend(savings(work, planned.choice).iter().map(|saving| format!("{SAVING}, {saving}.")));
    if let ranks @ 2.. = options.ranks.count() {
        report.arguments.push(("ranks".into(), ranks.to_string()));
        let parts = format!("which take up to {} samples of a batch", work.part());
        report.notes.push(format!("This memory is that of each of {ranks} ranks, {parts}."));
    }
    report
}

/// Adds what a run has taken to its report.
pub(crate) fn measure(session: &Session, report: &mut MemoryReport) {
    report.measured = Some(session.measured());
    report.host.retain(|row| row.name != PINNED);
    report.host.extend(rows([(PINNED, session.pinned_bytes())]));
}

/// What a choice gives up.
fn savings(work: &Work<impl Body>, choice: Choice) -> Vec<String> {
    let fastest = work.fastest();
    let Choice { strategy, tile_bytes, resident, micro_batch } = choice;
    let mut savings = Vec::new();
    if work.device.is_cuda() && strategy != fastest.strategy {
        savings.push("space is reused as soon as it is free, so fewer kernels run side by side".into());
    }
    if tile_bytes < fastest.tile_bytes {
        savings.push(format!("column tiles are kept within {}", Bytes(tile_bytes)));
    }
    if resident != fastest.resident {
        savings.push("the data is streamed rather than kept on the device".into());
    }
    if let parts @ 2.. = work.part().div_ceil(micro_batch) {
        let whose = if work.is_shared() { "rank's part of a " } else { "" };
        savings.push(format!("each {whose}batch runs as {parts} micro-batches of up to {micro_batch} samples"));
    }
    if let Strategy::Recompute(_) = strategy {
        let coupling = work.splittable().as_ref().err();
        let why = coupling.map_or(String::new(), |why| format!("; {why}, which rules out micro-batches"));
        savings.push(format!("some activations are dropped and computed again for the backward pass{why}"));
    }
    savings
}

/// Refuses a plan that the device has no room for. `advice` is given the bytes that there are.
pub(super) fn no_room(plan: &Plan, device: Device, batch: usize, advice: impl FnOnce(usize) -> String) -> Result<()> {
    let Some(room) = Session::room(plan)?.filter(|&room| room < plan.peak_bytes()) else { return Ok(()) };
    let advice = format!("{} A memory budget lets the planner save memory by itself.", advice(room));
    let total = free_and_total(device)?.map(|(_, total)| format!(" of {}", Bytes(total)));
    let problem = format!("{device} has only {} free{}", Bytes(room), total.unwrap_or_default());
    Err(refusal(ErrorKind::OutOfMemory, &problem, plan, batch, &advice))
}

pub(super) fn refusal(kind: ErrorKind, problem: &str, plan: &Plan, batch: usize, advice: &str) -> Error {
    let report = plan.report();
    let peak = plan.peak_bytes();
    let largest = |mut rows: Vec<(String, usize)>| {
        rows.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let rows = rows.iter().take(3).filter(|(_, bytes)| *bytes > 0);
        rows.map(|(name, bytes)| format!("{name} {}", Bytes(*bytes))).collect::<Vec<_>>().join(", ")
    };
    let named = |layer: &LayerMemory| (format!("{} ({})", layer.name, layer.kind), layer.total_bytes());
    let layers = largest(report.layers.iter().map(named).collect());
    let other = largest(report.other.into_iter().map(|row| (row.name, row.bytes)).collect());
    let needs = format!("a batch of {batch} needs {} ({peak} bytes)", Bytes(peak));
    Error::new(kind, format!("{problem}: {needs}. The largest layers: {layers}. Besides them: {other}.{advice}"))
}
