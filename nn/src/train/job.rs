//! A model and the form of its data, as work to plan.

use std::cell::RefCell;
use std::collections::HashSet;

use tare_core::graph::{CellId, Picking};
use tare_core::split::Splittable;
use tare_core::trace::{self, Recorded};
use tare_core::{DType, Device, Error, Result, Tensor, charge_to, ensure, no_grad, param};

use super::survey::Keeping;
use super::totals::{self, Scoring, Totals};
use crate::data::{Column, Split};
use crate::step::programs::Programs;
use crate::step::work::{Body, Choice, PlanOptions, Residence, Work};
use crate::{Loss, Model, Optimizer};

/// Data up to this size stays on the device, unless a user's source makes it. All of MNIST does.
const RESIDENT_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub plan: PlanOptions,
    pub batch_size: usize,
    pub loss: Option<Loss>,
}

impl Default for Options {
    fn default() -> Self {
        Self { plan: PlanOptions::default(), batch_size: 100, loss: None }
    }
}

/// What a trainer or a predictor records.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub model: &'a Model,
    pub options: &'a Options,
    /// The samples to train on. For a job that only evaluates, only their shapes and types matter.
    pub data: &'a Split,
    pub training: Option<Training<'a>>,
    /// The samples to evaluate; 0 for none.
    pub test_len: usize,
    /// Whether to evaluate any number of samples instead, in batches that are filled up to a power of two.
    pub any_len: bool,
    /// Whether the data is one batch of whatever size, which stays on the device.
    pub is_benchmark: bool,
    /// For the report.
    pub keeping: Keeping,
}

#[derive(Clone, Copy)]
pub(super) struct Training<'a> {
    pub test: Option<&'a Split>,
    pub optimizer: &'a RefCell<Optimizer>,
    /// Whether the inputs are flipped or shifted, and whether the targets go with them.
    pub augment: [bool; 2],
    /// Whether every parameter may be frozen, as it can be once a run is under way.
    pub may_rest: bool,
}

/// The cells and programs of a job.
#[derive(Default)]
pub(super) struct Ports {
    pub totals: CellId,
    pub train: Side,
    pub test: Side,
    /// Room for one batch of evaluation's outputs, if they are kept, and the shape of one sample's.
    pub outputs: Option<(CellId, Vec<usize>)>,
    pub scoring: Scoring,
}

/// Training's or evaluation's share of the ports.
#[derive(Default)]
pub(super) struct Side {
    /// The inputs, then any targets: all the samples, or room for a micro-batch.
    pub columns: Vec<CellId>,
    pub programs: Programs,
}

impl<'a> Job<'a> {
    /// Evaluates `data`.
    pub fn new(model: &'a Model, options: &'a Options, data: &'a Split) -> Self {
        let keeping = Keeping::default();
        Self {
            model,
            options,
            data,
            training: None,
            test_len: data.len(),
            any_len: false,
            is_benchmark: false,
            keeping,
        }
    }

    /// At the batch size and on the device of its options.
    pub fn into_work(self) -> Result<Work<'a, Self>> {
        let Options { plan, batch_size, .. } = self.options;
        ensure!(*batch_size > 0, Invalid, "the batch size must be at least 1");
        Ok(Work::new(self, plan, plan.device_or(Device::auto)?, *batch_size))
    }

    pub fn for_benchmark(self) -> Result<Work<'a, Self>> {
        Self { is_benchmark: true, keeping: Keeping::default(), ..self }.into_work()
    }

    /// Ports with no programs yet: for this many training samples and all test samples if they are `resident`, and
    /// otherwise for this many of either at a time.
    fn cells(&self, len: usize, resident: bool) -> Result<Ports> {
        let room = |name: &str, len: usize| -> Result<Vec<CellId>> {
            let cell = |column: &Column| trace::cell(name, &[&[len], column.shape()].concat(), column.dtype());
            self.data.columns().filter(|_| len > 0).map(cell).collect()
        };
        let mut ports = Ports::default();
        ports.train.columns = room(if resident { "training data" } else { "streamed data" }, len)?;
        ports.test.columns = if resident { room("test data", self.test_len)? } else { ports.train.columns.clone() };
        Ok(Ports { totals: trace::totals(Totals::COUNT)?, ..ports })
    }

    /// Declares nothing but one batch of training, or without that, of evaluation.
    fn declare_batch(&self, size: usize, training: Option<Training>) -> Result<()> {
        let mut ports = self.cells(size, false)?;
        trace::program(|| self.batch(&mut ports, size, training)).map(drop)
    }

    /// Records one batch of training, or without that, of evaluation.
    fn batch(&self, ports: &mut Ports, size: usize, training: Option<Training>) -> Result<()> {
        let Some(training) = training else { return no_grad(|| self.forward(ports, size, None)).map(drop) };
        let parameters = self.model.parameters();
        let rests = || training.may_rest && !parameters.iter().any(|parameter| parameter.is_trainable());
        let loss = self.forward(ports, size, Some(training))?.filter(|_| !rests());
        loss.map_or(Ok(()), |loss| training.optimizer.borrow_mut().minimize(&loss, parameters))
    }

    /// Records a batch from the data to its loss, which there is if there are targets.
    fn forward(&self, ports: &mut Ports, size: usize, training: Option<Training>) -> Result<Option<Tensor>> {
        let columns = if training.is_some() { &ports.train.columns } else { &ports.test.columns };
        let augment = training.map_or([false; 2], |training| training.augment);
        let picking = |place: usize| Picking { data: columns[place], augment: augment[place], for_model: place == 0 };
        let x = trace::gather(picking(0), size, self.statistics()?.as_deref())?;
        let target = (columns.len() > 1).then(|| trace::gather(picking(1), size, None)).transpose()?;

        let output = self.model.run(&x, training.is_some())?;
        let has_labels = target.as_ref().is_some_and(|target| target.dtype() == DType::U32 && target.shape() == [size]);
        let classifies = has_labels && matches!(*output.shape(), [rows, (2..)] if rows == size);
        if training.is_none() && (target.is_none() || classifies && self.training.is_some()) {
            let shape = output.shape();
            ensure!(shape.first() == Some(&size), Shape, "the output {shape:?} has no row for each of {size} samples");
            let new = || Ok::<_, Error>((trace::cell("outputs", shape, DType::F32)?, shape[1..].to_vec()));
            let room = ports.outputs.take().map_or_else(new, Ok)?;
            let (cell, sample) = ports.outputs.insert(room);
            ensure!(*sample == shape[1..], Shape, "one sample's output is {:?} here, but was {sample:?}", &shape[1..]);
            trace::store(*cell, &output)?;
        }
        let Some(target) = target else { return Ok(None) };
        let usual = if target.dtype() == DType::U32 { Loss::cross_entropy } else { Loss::mse };
        let loss = self.options.loss.clone().unwrap_or_else(usual);
        charge_to("loss", || {
            let mean = (loss.formula)(&output, &target).map_err(|error| error.context("the loss"))?;
            ports.scoring = totals::tally(ports.totals, &mean, [&output, &target], loss.ignored)?;
            mean.value().map(Some)
        })
    }

    /// The model's means and deviations as a gather takes them: by channel for images, and otherwise by element.
    fn statistics(&self) -> Result<Option<Vec<f32>>> {
        let inputs = self.data.inputs();
        let shape = inputs.shape();
        let Some(statistics) = self.model.statistics_for(shape)? else { return Ok(None) };
        ensure!(inputs.dtype() != DType::U32, Invalid, "the model normalises its input, but the input is token ids");
        let repeats = if shape.len() == 3 { 1 } else { shape.iter().skip(1).product() };
        Ok(Some(statistics.concat().into_iter().flat_map(|value| std::iter::repeat_n(value, repeats)).collect()))
    }

    /// Refuses a parameter that would be neither trained nor saved, unless it is another model's and is only consulted.
    fn check_listed(&self, recorded: &Recorded) -> Result<()> {
        let listed: HashSet<_> = self.model.values().map(|(_, value)| param::id(value)).collect();
        for used in param::used_by(recorded) {
            let parameter = &used.parameter;
            let is_consulted = !parameter.name().is_empty() && !used.is_watched && !used.is_written;
            ensure!(
                is_consulted || param::is_state(parameter) || listed.contains(&param::id(parameter)),
                Invalid,
                "a parameter of shape {:?} is used but not listed: add its field to `parts!`, or if it belongs to a \
                 model that is not to be trained, wrap that in `Frozen`",
                parameter.shape()
            );
        }
        Ok(())
    }
}

impl Work<'_, Job<'_>> {
    /// The samples to train on.
    pub fn train_len(&self) -> usize {
        let len = if self.body.is_benchmark { self.batch } else { self.body.data.len() };
        if self.body.training.is_some() { len } else { 0 }
    }

    /// Why the one sample that is left over after the full batches cannot be trained on, if that is so.
    pub fn unusable_leftover(&self) -> Option<&Error> {
        (self.train_len() % self.batch == 1).then(|| self.single_sample_error()).flatten()
    }

    /// The samples that an epoch trains on.
    pub fn epoch_len(&self) -> usize {
        self.train_len() - usize::from(self.unusable_leftover().is_some())
    }

    pub fn epoch_steps(&self) -> usize {
        self.epoch_len().div_ceil(self.batch)
    }

    /// Evaluation as a step to split, if it must be one: a user's weighted mean would otherwise be taken over each
    /// micro-batch alone, and so change with the budget.
    fn test_to_split(&self, micro_batch: usize) -> Option<&Result<Splittable, String>> {
        if self.body.data.targets().is_none() || micro_batch >= self.batch.min(self.body.test_len) {
            return None;
        }
        let look = || self.try_splitting(|size| self.body.declare_batch(size, None));
        Some(self.found.test_splitting.get_or_init(look))
            .filter(|step| step.as_ref().is_ok_and(Splittable::is_weighted))
    }
}

impl Body for Job<'_> {
    type Ports = Ports;

    const QUEUE_ROWS: usize = 32;

    fn largest_useful_batch(&self) -> usize {
        match self.training {
            Some(_) if self.is_benchmark => u32::MAX as usize,
            Some(_) => self.data.len(),
            None => self.test_len,
        }
    }

    fn residence(&self) -> Residence {
        let sample_bytes: usize = self.data.columns().map(Column::sample_bytes).sum();
        let is_small = (self.data.len() + self.test_len).saturating_mul(sample_bytes) <= RESIDENT_BYTES;
        match self.training {
            Some(_) if self.is_benchmark => Residence::Device,
            Some(_) if is_small && !self.data.columns().any(Column::may_vary) => Residence::DeviceIfRoom,
            _ => Residence::Host,
        }
    }

    fn lens(work: &Work<Self>) -> Vec<usize> {
        vec![work.batch, work.epoch_len() % work.batch]
    }

    fn record(work: &Work<Self>, choice: Choice) -> Result<(Recorded, Ports)> {
        let job = &work.body;
        let Choice { micro_batch, resident, .. } = choice;
        let test_to_split = work.test_to_split(micro_batch);
        let train_lens = if job.training.is_some() { work.parts() } else { Vec::new() };
        let test_lens = match test_to_split {
            Some(_) => vec![job.test_len.min(work.batch), job.test_len % work.batch],
            None if job.any_len => (0..=micro_batch.ilog2()).map(|power| 1 << power).chain([micro_batch]).collect(),
            None => vec![job.test_len],
        };
        let (mut recorded, mut ports) = work.record(|| {
            let mut ports = job.cells(if resident { work.train_len() } else { micro_batch }, resident)?;
            let train = |size| job.batch(&mut ports, size, job.training);
            ports.train.programs = Programs::record(work.batch, micro_batch, &train_lens, train)?;
            let test = |size| job.batch(&mut ports, size, None);
            ports.test.programs = Programs::record(work.batch, micro_batch, &test_lens, test)?;
            Ok(ports)
        })?;
        job.check_listed(&recorded)?;
        if job.training.is_some() {
            work.divide(&mut ports.train.programs, choice, &mut recorded)?;
        }
        if let Some(step) = test_to_split {
            ports.test.programs.split(step, &mut recorded)?;
        }
        let agrees = |step| ports.test.programs.agree_with(step, &recorded);
        let may_fill_up = !job.any_len || work.splittable().as_ref().is_ok_and(agrees);
        ensure!(may_fill_up, Invalid, "a sample's output depends on the rest of its batch");
        Ok((recorded, ports))
    }

    fn declare_one(&self, size: usize) -> Result<()> {
        self.declare_batch(size, self.training)
    }
}
