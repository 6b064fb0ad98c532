//! From a model and the form of its data to traced programs.

use tare_core::plan::{Plan, Strategy};
use tare_core::trace::{self, Batch, Graph, Program, Settings};
use tare_core::{Bytes, DType, Device, Precision, Result, Table, Tensor, Update, charge_to, ensure, no_grad, param};

use crate::data::{Column, Split};
use crate::{Loss, Model};

/// Data up to this size stays on the device, unless a user's source makes it. All of MNIST does.
const RESIDENT_BYTES: usize = 64 << 20;
/// The runs that one upload of the table prepares, unless their rows would pass [`TABLE_SAMPLES`].
const TABLE_ROWS: usize = 32;
const TABLE_SAMPLES: usize = 32 << 10;

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub device: Option<Device>,
    pub precision: Precision,
    pub batch_size: usize,
    pub budget: Option<Bytes>,
    pub im2col: bool,
    pub loss: Option<Loss>,
    pub checking: bool,
}

impl Default for Options {
    fn default() -> Self {
        let precision = Precision::default();
        Self { device: None, precision, batch_size: 100, budget: None, im2col: false, loss: None, checking: false }
    }
}

/// Everything that a plan depends on.
#[derive(Clone)]
pub(super) struct Job<'a> {
    pub model: &'a Model,
    pub options: &'a Options,
    pub device: Device,
    /// Only the shapes and types of its samples matter.
    pub form: &'a Split,
    pub training: Option<Training>,
    /// The samples to evaluate; 0 for none.
    pub test_len: usize,
    /// At most the number of samples.
    pub batch: usize,
    /// What the data holds on the host, for the report.
    pub host_bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Training {
    pub len: usize,
    pub update: Update,
    pub optimizer: &'static str,
    pub augment: bool,
    /// Whether the data is one batch, which stays on the device whatever its size.
    pub is_benchmark: bool,
}

/// What the planner is free to choose.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Choice {
    pub strategy: Strategy,
    pub tile_bytes: usize,
    pub resident: bool,
    pub micro_batch: usize,
}

/// The inputs and programs of a trace.
pub(super) struct Ports {
    pub table: Tensor,
    pub layout: Table,
    pub table_rows: usize,
    pub totals: Tensor,
    pub train: Side,
    pub test: Side,
    /// What ends a step that is split into micro-batches.
    pub update: Option<Program>,
    /// Room for one batch of evaluation's outputs, if they are kept.
    pub outputs: Option<Tensor>,
    /// Whether the model classifies, so that the totals count right answers.
    pub scored: bool,
}

/// Training's or evaluation's share of the ports.
#[derive(Default)]
pub(super) struct Side {
    /// The inputs, then any targets: all the samples, or room for a micro-batch.
    pub columns: Vec<Tensor>,
    programs: Vec<(usize, Program)>,
}

impl Side {
    pub fn program(&self, samples: usize) -> Program {
        let traced = self.programs.iter().find(|(size, _)| *size == samples);
        traced.expect("each size that the data divides into has been traced").1
    }
}

pub(super) struct Planned {
    pub plan: Plan,
    pub ports: Ports,
    pub choice: Choice,
}

impl<'a> Job<'a> {
    pub fn new(
        model: &'a Model,
        options: &'a Options,
        form: &'a Split,
        training: Option<Training>,
        test_len: usize,
    ) -> Result<Self> {
        ensure!(options.batch_size > 0, Invalid, "the batch size must be at least 1");
        let device = options.device.unwrap_or_else(Device::auto);
        let job = Self { model, options, device, form, training, test_len, batch: 0, host_bytes: 0 };
        Ok(job.with_batch(options.batch_size))
    }

    pub fn with_batch(&self, batch: usize) -> Self {
        let batch = batch.min(self.largest_useful_batch());
        let mut job = Self { batch, ..self.clone() };
        if let Some(training) = job.training.as_mut().filter(|training| training.is_benchmark) {
            training.len = batch;
        }
        job
    }

    pub fn largest_useful_batch(&self) -> usize {
        if self.is_benchmark() { u32::MAX as usize } else { self.training.map_or(self.test_len, |train| train.len) }
    }

    pub fn is_benchmark(&self) -> bool {
        self.training.is_some_and(|training| training.is_benchmark)
    }

    /// The choice when memory is no object.
    pub fn fastest(&self) -> Choice {
        let sample_bytes: usize = self.form.columns().map(Column::sample_bytes).sum();
        let is_small =
            |training: Training| (training.len + self.test_len).saturating_mul(sample_bytes) <= RESIDENT_BYTES;
        let is_fixed = !self.form.columns().any(Column::may_vary);
        let resident = self.is_benchmark() || is_fixed && self.training.is_some_and(is_small);
        // Products through cuBLAS take turns with its workspace, so keeping their tiles apart would gain nothing.
        let strategy = if self.options.im2col { Strategy::Tight } else { Strategy::Fastest };
        Choice { strategy, tile_bytes: Settings::default().tile_bytes, resident, micro_batch: self.batch }
    }

    pub fn place(&self, choice: Choice) -> Result<Planned> {
        let (graph, ports) = self.trace(choice)?;
        Ok(Planned { plan: Plan::new(graph, choice.strategy), ports, choice })
    }

    /// Why a batch cannot be split into micro-batches, if it cannot.
    pub fn coupling(&self) -> Option<String> {
        let batch = self.batch.max(2);
        let whole = self.one_step(batch).ok();
        if let Some(operation) = whole.as_ref().and_then(Graph::coupling) {
            return Some(format!("{operation} couples the samples of a batch"));
        }
        let same =
            |size| self.one_step(size).ok().zip(whole.as_ref()).is_some_and(|(part, all)| part.same_formula(all));
        (!same(batch / 2) || !same(1)).then(|| "the model or the loss depends on the batch size".into())
    }

    /// Why the one sample that is left over after the full batches cannot be trained on, if that is so.
    pub fn unusable_leftover(&self) -> Option<tare_core::Error> {
        self.training.filter(|training| training.len % self.batch == 1).and_then(|_| self.one_step(1).err())
    }

    /// The samples that an epoch trains on.
    pub fn epoch_len(&self) -> usize {
        self.training.map_or(0, |training| training.len - usize::from(self.unusable_leftover().is_some()))
    }

    pub fn loss(&self) -> Option<Loss> {
        let usual = |targets: &Column| self.options.loss.clone().unwrap_or_else(|| Loss::usual_for(targets.dtype()));
        self.form.targets().map(usual)
    }

    /// One batch of training, or else of evaluation.
    fn one_step(&self, batch: usize) -> Result<Graph> {
        let training = self.training.map(|training| Training { len: batch, ..training });
        let job = Self { training, test_len: if training.is_some() { 0 } else { batch }, batch, ..self.clone() };
        Ok(job.trace(job.fastest())?.0)
    }

    fn trace(&self, choice: Choice) -> Result<(Graph, Ports)> {
        let Options { precision, im2col, .. } = *self.options;
        let settings = Settings { precision, fast: !im2col, tile_bytes: choice.tile_bytes };
        let epoch_len = self.epoch_len();
        let (graph, ports) = trace::record(self.device, settings, || self.declare(choice, epoch_len))?;
        let listed: Vec<_> = self.model.values().map(|(_, value)| param::id(value)).collect();
        for parameter in graph.parameters() {
            let (known, shape) = (listed.contains(&param::id(parameter)), parameter.shape());
            ensure!(known, Invalid, "a parameter of shape {shape:?} is used but not listed: add its field to `parts!`");
        }
        Ok((graph, ports))
    }

    fn declare(&self, choice: Choice, epoch_len: usize) -> Result<Ports> {
        let micro = choice.micro_batch;
        let data = |name: &str, len: usize| -> Result<Vec<Tensor>> {
            let input = |column: &Column| trace::input(name, &[&[len], column.shape()].concat(), column.dtype());
            self.form.columns().filter(|_| len > 0).map(input).collect()
        };
        let [train, test] = match (choice.resident, self.training) {
            (true, Some(training)) => [data("training data", training.len)?, data("test data", self.test_len)?],
            _ => data("streamed data", micro).map(|shared| [shared.clone(), shared])?,
        };
        let (layout, table_rows) = (Table { samples: micro }, (TABLE_SAMPLES / micro).clamp(1, TABLE_ROWS));
        let mut ports = Ports {
            table: trace::input("step queue and totals", &[layout.row_start(table_rows)], DType::U32)?,
            totals: trace::input("step queue and totals", &[3 * size_of::<f64>()], DType::U8)?,
            layout,
            table_rows,
            train: Side { columns: train, ..Side::default() },
            test: Side { columns: test, ..Side::default() },
            update: None,
            outputs: None,
            scored: false,
        };
        let traced = |size: usize, body: &mut dyn FnMut() -> Result<()>| match trace::program(body) {
            Err(error) if size < self.batch => Err(error.context(format!("in a shorter batch of {size}"))),
            outcome => outcome.map(|program| (size, program)),
        };
        if let Some(Training { update, .. }) = self.training {
            let split = micro < self.batch;
            for size in sizes(micro, &[self.batch, epoch_len % self.batch]) {
                let program = traced(size, &mut || match (self.forward(&mut ports, size, true)?, split) {
                    (Some(loss), true) => trace::backward_share(&loss),
                    (Some(loss), false) => trace::backward(&loss).and_then(|()| trace::update(update, false)),
                    (None, _) => Ok(()),
                })?;
                ports.train.programs.push(program);
            }
            let finish = || trace::next_row(&ports.table, layout).and_then(|()| trace::update(update, true));
            ports.update = split.then(|| trace::program(finish)).transpose()?;
        }
        for size in sizes(micro, &[self.test_len]) {
            let program = traced(size, &mut || no_grad(|| self.forward(&mut ports, size, false)).map(drop))?;
            ports.test.programs.push(program);
        }
        Ok(ports)
    }

    /// Traces a batch from the data to its loss, which there is if there are targets.
    fn forward(&self, ports: &mut Ports, size: usize, training: bool) -> Result<Option<Tensor>> {
        let columns = if training { &ports.train.columns } else { &ports.test.columns };
        let augment = training && self.training.is_some_and(|training| training.augment);
        let statistics = self.statistics()?;
        let plain =
            Batch { table: (&ports.table, ports.layout), size, augment: false, statistics: None, for_model: false };
        let x =
            trace::gather(&columns[0], Batch { augment, statistics: statistics.as_deref(), for_model: true, ..plain })?;
        let target = columns.get(1).map(|targets| trace::gather(targets, plain)).transpose()?;
        trace::next_row(&ports.table, ports.layout)?;

        let output = self.model.run(&x, training)?;
        let has_labels = target.as_ref().is_some_and(|target| target.dtype() == DType::U32 && target.shape() == [size]);
        ports.scored = has_labels && matches!(*output.shape(), [rows, (2..)] if rows == size);
        if !training && (target.is_none() || ports.scored && self.training.is_some()) {
            let shape = output.shape();
            ensure!(shape.first() == Some(&size), Shape, "the output {shape:?} has no row for each of {size} samples");
            let room = ports.outputs.take().map_or_else(|| trace::input("outputs", shape, DType::F32), Ok)?;
            trace::store(ports.outputs.insert(room), &output)?;
        }
        let Some((loss, target)) = self.loss().zip(target) else { return Ok(None) };
        charge_to("loss", || {
            let loss = loss.compute(&output, &target).map_err(|error| error.context("the loss"))?;
            trace::tally(&ports.totals, &loss, size, ports.scored.then_some([&output, &target])).map(|()| Some(loss))
        })
    }

    /// The model's means and deviations as a gather takes them: by channel for images, and otherwise by element.
    fn statistics(&self) -> Result<Option<Vec<f32>>> {
        let (shape, dtype) = (self.form.inputs().shape(), self.form.inputs().dtype());
        let Some(statistics) = self.model.statistics_for(shape)? else { return Ok(None) };
        ensure!(dtype != DType::U32, Invalid, "the model normalises its input, but the input is token ids");
        let repeats = if shape.len() == 3 { 1 } else { shape.iter().skip(1).product() };
        Ok(Some(statistics.concat().into_iter().flat_map(|value| std::iter::repeat_n(value, repeats)).collect()))
    }
}

/// The sizes that cutting each of `lens` into pieces of `piece` gives, largest first.
fn sizes(piece: usize, lens: &[usize]) -> Vec<usize> {
    let mut sizes: Vec<_> =
        lens.iter().flat_map(|&len| [len.min(piece), len % piece]).filter(|&size| size > 0).collect();
    sizes.sort_by_key(|&size| std::cmp::Reverse(size));
    sizes.dedup();
    sizes
}
