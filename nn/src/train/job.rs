//! A model and the form of its data, as work to plan.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;

use tare_core::graph::{CellId, Picking};
use tare_core::split::Splittable;
use tare_core::trace::{self, Recorded};
use tare_core::{DType, Device, Error, Result, Tensor, charge_to, ensure, no_grad, param};

use super::survey::Keeping;
use super::totals::{self, Scoring, Totals};
use crate::data::{Column, Split};
use crate::step::sharing::Sharing;
use crate::step::work::{Choice, PlanOptions, Programs, Splitting, Work, record, try_splitting};
use crate::{Loss, Model, Optimizer};

/// Data up to this size stays on the device, unless a user's source makes it. All of MNIST does.
const RESIDENT_BYTES: usize = 64 << 20;
/// The runs that one upload of the queue prepares, unless their rows would pass [`QUEUE_SAMPLES`].
const QUEUE_ROWS: usize = 32;
const QUEUE_SAMPLES: usize = 32 << 10;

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

/// Everything that a plan depends on.
pub(super) struct Job<'a> {
    pub model: &'a Model,
    pub options: &'a Options,
    pub device: Device,
    /// Only the shapes and types of its samples matter.
    pub form: &'a Split,
    pub training: Option<Training<'a>>,
    /// The samples to evaluate; 0 for none.
    pub test_len: usize,
    /// Whether to evaluate any number of samples instead, in batches that are filled up to a power of two.
    pub any_len: bool,
    /// At most the number of samples.
    pub batch: usize,
    /// For the report.
    pub keeping: Keeping,
    splitting: Splitting,
    test_splitting: Splitting,
    /// Absent for a process that is alone, and for a step that is recorded to be looked at.
    sharing: Option<OnceCell<Sharing>>,
    leftover: OnceCell<Option<Error>>,
}

#[derive(Clone, Copy)]
pub(super) struct Training<'a> {
    pub len: usize,
    pub optimizer: &'a RefCell<Optimizer>,
    /// Whether the inputs are flipped or shifted, and whether the targets go with them.
    pub augment: [bool; 2],
    /// Whether the data is one batch, which stays on the device whatever its size.
    pub is_benchmark: bool,
    /// Whether every parameter may be frozen, as it can be once a run is under way.
    pub may_rest: bool,
}

/// The cells and programs of a job.
pub(super) struct Ports {
    pub queue_rows: usize,
    pub totals: CellId,
    pub train: Side,
    pub test: Side,
    /// The samples of one step of evaluation, if that is split. Otherwise each micro-batch is a step.
    pub split_test_batch: Option<usize>,
    /// Room for one batch of evaluation's outputs, if they are kept, and the shape of one sample's.
    pub outputs: Option<(CellId, Vec<usize>)>,
    pub scoring: Scoring,
}

/// Training's or evaluation's share of the ports.
pub(super) struct Side {
    /// The inputs, then any targets: all the samples, or room for a micro-batch.
    pub columns: Vec<CellId>,
    pub programs: Programs,
}

impl<'a> Job<'a> {
    pub fn new(
        model: &'a Model,
        options: &'a Options,
        form: &'a Split,
        training: Option<Training<'a>>,
        test_len: usize,
    ) -> Result<Self> {
        ensure!(options.batch_size > 0, Invalid, "the batch size must be at least 1");
        let job = Self {
            model,
            options,
            device: options.plan.device_or(Device::auto)?,
            form,
            training,
            test_len,
            any_len: false,
            batch: 0,
            keeping: Keeping::default(),
            splitting: Splitting::new(),
            test_splitting: Splitting::new(),
            sharing: (options.plan.ranks.count() > 1).then(OnceCell::new),
            leftover: OnceCell::new(),
        };
        Ok(job.with_batch(options.batch_size))
    }

    /// A copy that has found nothing out yet.
    pub fn anew(&self) -> Self {
        Self {
            splitting: Splitting::new(),
            test_splitting: Splitting::new(),
            sharing: self.sharing.as_ref().map(|_| OnceCell::new()),
            leftover: OnceCell::new(),
            ..*self
        }
    }

    pub fn is_benchmark(&self) -> bool {
        self.training.is_some_and(|training| training.is_benchmark)
    }

    /// Why the one sample that is left over after the full batches cannot be trained on, if that is so.
    pub fn unusable_leftover(&self) -> Option<&Error> {
        let has_leftover = self.training.is_some_and(|training| training.len % self.batch == 1);
        self.leftover.get_or_init(|| has_leftover.then(|| self.record_one(1).err()).flatten()).as_ref()
    }

    /// The samples that an epoch trains on.
    pub fn epoch_len(&self) -> usize {
        self.training.map_or(0, |training| training.len - usize::from(self.unusable_leftover().is_some()))
    }

    fn loss(&self) -> Option<Loss> {
        let usual = |targets: &Column| self.options.loss.clone().unwrap_or_else(|| Loss::usual_for(targets.dtype()));
        self.form.targets().map(usual)
    }

    /// The ports, with no programs yet.
    fn cells(&self, choice: Choice) -> Result<Ports> {
        let micro = choice.micro_batch;
        let data = |name: &str, len: usize| -> Result<Side> {
            let cell = |column: &Column| trace::cell(name, &[&[len], column.shape()].concat(), column.dtype());
            let columns = self.form.columns().filter(|_| len > 0).map(cell).collect::<Result<_>>()?;
            Ok(Side { columns, programs: Programs::default() })
        };
        let (train, test) = match self.training.filter(|_| choice.resident) {
            Some(training) => (data("training data", training.len)?, data("test data", self.test_len)?),
            None => {
                let shared = data("streamed data", micro)?;
                (Side { columns: shared.columns.clone(), programs: Programs::default() }, shared)
            }
        };
        let totals = Totals::declare()?;
        Ok(Ports {
            queue_rows: self.queue_rows(choice),
            totals,
            train,
            test,
            split_test_batch: None,
            outputs: None,
            scoring: Scoring::default(),
        })
    }

    fn declare(&self, choice: Choice, lens: &[usize], splits_test: bool) -> Result<Ports> {
        let micro = choice.micro_batch;
        let mut ports = Ports { split_test_batch: splits_test.then_some(self.batch), ..self.cells(choice)? };
        if let Some(training) = self.training {
            ports.train.programs =
                Programs::record(self.batch, micro, lens, |size| self.train(training, &mut ports, size))?;
        }
        let powers_of_two = (0..=micro.ilog2()).map(|power| 1 << power);
        let lens = match splits_test {
            true => vec![self.test_len.min(self.batch), self.test_len % self.batch],
            false if self.any_len => powers_of_two.chain([micro]).collect(),
            false => vec![self.test_len],
        };
        ports.test.programs = Programs::record(self.batch, micro, &lens, |size| self.evaluate(&mut ports, size))?;
        Ok(ports)
    }

    fn evaluate(&self, ports: &mut Ports, size: usize) -> Result<()> {
        no_grad(|| self.forward(ports, size, None)).map(drop)
    }

    /// Evaluation as a step to split, if it must be one: a user's weighted mean would otherwise be taken over each
    /// micro-batch alone, and so change with the budget.
    fn test_to_split(&self, choice: Choice) -> Option<&Result<Splittable, String>> {
        if choice.micro_batch >= self.batch.min(self.test_len) || self.form.targets().is_none() {
            return None;
        }
        let record_one = |size| {
            let declare = || {
                let mut ports = self.cells(Choice { micro_batch: size, resident: false, ..choice })?;
                trace::program(|| self.evaluate(&mut ports, size))
            };
            Ok(record(self.device, declare)?.0)
        };
        let step = self.test_splitting.get_or_init(|| try_splitting(self.batch, record_one));
        step.as_ref().is_ok_and(Splittable::is_weighted).then_some(step)
    }

    fn train(&self, training: Training, ports: &mut Ports, size: usize) -> Result<()> {
        let parameters = self.model.parameters();
        match self.forward(ports, size, Some(training))? {
            Some(_) if training.may_rest && !parameters.iter().any(|parameter| parameter.is_trainable()) => Ok(()),
            Some(loss) => training.optimizer.borrow_mut().minimize(&loss, parameters),
            None => Ok(()),
        }
    }

    /// Records a batch from the data to its loss, which there is if there are targets.
    fn forward(&self, ports: &mut Ports, size: usize, training: Option<Training>) -> Result<Option<Tensor>> {
        let columns = if training.is_some() { &ports.train.columns } else { &ports.test.columns };
        let augment = training.map_or([false; 2], |training| training.augment);
        let picking =
            |column: usize| Picking { data: columns[column], augment: augment[column], for_model: column == 0 };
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
        let Some((loss, target)) = self.loss().zip(target) else { return Ok(None) };
        charge_to("loss", || {
            let mean = loss.weighted(&output, &target).map_err(|error| error.context("the loss"))?;
            ports.scoring = totals::tally(ports.totals, &mean, [&output, &target], loss.ignored)?;
            mean.value().map(Some)
        })
    }

    /// The model's means and deviations as a gather takes them: by channel for images, and otherwise by element.
    fn statistics(&self) -> Result<Option<Vec<f32>>> {
        let inputs = self.form.inputs();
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

impl Work for Job<'_> {
    type Ports = Ports;

    fn options(&self) -> &PlanOptions {
        &self.options.plan
    }

    fn device(&self) -> Device {
        self.device
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn with_batch(&self, batch: usize) -> Self {
        let mut job = Self { batch: batch.min(self.largest_useful_batch()), ..self.anew() };
        if let Some(training) = job.training.as_mut().filter(|training| training.is_benchmark) {
            training.len = job.batch;
        }
        job
    }

    fn largest_useful_batch(&self) -> usize {
        if self.is_benchmark() { u32::MAX as usize } else { self.training.map_or(self.test_len, |train| train.len) }
    }

    fn splitting(&self) -> &Splitting {
        &self.splitting
    }

    fn sharing(&self) -> Option<&Sharing> {
        let look = || Sharing::new(&self.options.plan.ranks, self.batch, |size| self.record_one(size));
        self.sharing.as_ref().map(|sharing| sharing.get_or_init(look))
    }

    fn lens(&self) -> Vec<usize> {
        vec![self.batch, self.epoch_len() % self.batch]
    }

    fn record(&self, choice: Choice) -> Result<(Recorded, Ports)> {
        let lens = self.dealing().parts(&self.lens());
        let test_to_split = self.test_to_split(choice);
        let (mut recorded, mut ports) = record(self.device, || self.declare(choice, &lens, test_to_split.is_some()))?;
        self.check_listed(&recorded)?;
        if self.training.is_some() {
            self.divide(&mut ports.train.programs, choice, &mut recorded)?;
        }
        if let Some(step) = test_to_split {
            ports.test.programs.split(step, &mut recorded)?;
        }
        let agrees = |step| ports.test.programs.agree_with(step, &recorded);
        let may_fill_up = !self.any_len || self.splittable().as_ref().is_ok_and(agrees);
        ensure!(may_fill_up, Invalid, "a sample's output depends on the rest of its batch");
        Ok((recorded, ports))
    }

    /// One batch of training, or else of evaluation.
    fn record_one(&self, batch: usize) -> Result<Recorded> {
        let training = self.training.map(|training| Training { len: batch, ..training });
        let test_len = if training.is_some() { 0 } else { batch };
        let job = Self { training, test_len, any_len: false, batch, sharing: None, ..self.anew() };
        Ok(job.record(job.fastest())?.0)
    }

    fn is_resident(&self) -> bool {
        let sample_bytes: usize = self.form.columns().map(Column::sample_bytes).sum();
        let is_small =
            |training: Training| (training.len + self.test_len).saturating_mul(sample_bytes) <= RESIDENT_BYTES;
        let is_fixed = !self.form.columns().any(Column::may_vary);
        self.is_benchmark() || is_fixed && self.training.is_some_and(is_small)
    }

    fn must_stay_resident(&self) -> bool {
        self.is_benchmark()
    }

    fn queue_rows(&self, choice: Choice) -> usize {
        (QUEUE_SAMPLES / choice.micro_batch).clamp(1, QUEUE_ROWS)
    }
}
