//! What every planned loop has in common. A [`Step`](super::Step), a trainer and a predictor are each a [`Work`].

use std::cell::OnceCell;
use std::sync::Arc;

use tare_core::plan::{Plan, Settings, Strategy};
use tare_core::split::{Shareable, Splittable};
use tare_core::trace::{self, Recorded};
use tare_core::{Bytes, Device, Error, Precision, Ranks, Result, error, ranks};

use super::programs::Programs;
use super::sharing::{Dealing, digest};
use crate::places::numbering_models;

#[derive(Clone, Debug, Default)]
pub(crate) struct PlanOptions {
    pub device: Option<Device>,
    pub precision: Precision,
    pub budget: Option<Bytes>,
    pub im2col: bool,
    pub ranks: Ranks,
    /// For tests: guarded buffers, and a graph that is not rewritten.
    pub checking: bool,
    pub plain: bool,
}

impl PlanOptions {
    /// The device that was asked for, or else this rank's of the `usual` kind.
    pub fn device_or(&self, usual: impl FnOnce() -> Device) -> Result<Device> {
        self.device.map_or_else(|| self.ranks.own(usual()), Ok)
    }

    /// Refuses ranks whose plans differ.
    pub fn agree_on(&self, device: Device, plan: &Plan) -> Result<()> {
        if self.ranks.count() == 1 {
            return Ok(());
        }
        let facts = [
            ("the device", if device.is_cuda() { "cuda".into() } else { format!("{device:?}") }),
            ("the precision", self.precision.to_string()),
            ("the budget", self.budget.map_or("none".into(), |budget| budget.to_string())),
            ("the planned step (the model, what is frozen, the loss or the optimizer)", digest(plan.digest())),
        ];
        ranks::agree(&self.ranks, &facts)
    }
}

/// What the planner is free to choose.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Choice {
    pub strategy: Strategy,
    pub tile_bytes: usize,
    /// Whether all the data stays on the device.
    pub resident: bool,
    pub micro_batch: usize,
}

pub(crate) struct Planned<Ports> {
    pub plan: Arc<Plan>,
    pub ports: Ports,
    pub choice: Choice,
    /// The runs that are prepared at once.
    pub queue_rows: usize,
}

/// Where the samples are between steps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Residence {
    Host,
    /// On the device, unless a budget needs the room.
    DeviceIfRoom,
    Device,
}

/// The body of a loop, which can be recorded for any batch size and any [`Choice`].
pub(crate) trait Body: Clone {
    /// The cells and programs by which a run is fed.
    type Ports;

    /// The most runs that are prepared at once.
    const QUEUE_ROWS: usize;

    fn largest_useful_batch(&self) -> usize;

    fn residence(&self) -> Residence;

    /// The samples in each size of step. A 0 counts for nothing.
    fn lens(work: &Work<Self>) -> Vec<usize>;

    /// All the programs of a run.
    fn record(work: &Work<Self>, choice: Choice) -> Result<(Recorded, Self::Ports)>;

    /// Declares the step alone, for this many samples.
    fn declare_one(&self, size: usize) -> Result<()>;
}

/// The most samples in the runs that are prepared at once, unless one run has more.
const QUEUE_SAMPLES: usize = 32 << 10;

/// A body at one batch size, and all else that a plan depends on.
pub(crate) struct Work<'a, B> {
    pub body: B,
    pub options: &'a PlanOptions,
    pub device: Device,
    /// The samples in a step, on all ranks together.
    pub batch: usize,
    pub found: Findings,
}

/// What takes recordings to find out, and so is found when first asked. Each error says why it cannot be done.
#[derive(Default)]
pub(crate) struct Findings {
    single_sample: OnceCell<Result<()>>,
    sharing: OnceCell<Result<Shareable, String>>,
    splitting: OnceCell<Result<Splittable, String>>,
    /// For a body that also evaluates.
    pub test_splitting: OnceCell<Result<Splittable, String>>,
}

impl<'a, B: Body> Work<'a, B> {
    /// With batches of this size, or as near as the body allows.
    pub fn new(body: B, options: &'a PlanOptions, device: Device, batch: usize) -> Self {
        Self { batch: batch.min(body.largest_useful_batch()), body, options, device, found: Findings::default() }
    }

    pub fn with_batch(&self, batch: usize) -> Self {
        Self::new(self.body.clone(), self.options, self.device, batch)
    }

    /// Records the cells and programs that `declare` asks for.
    pub fn record<T>(&self, declare: impl FnOnce() -> Result<T>) -> Result<(Recorded, T)> {
        numbering_models(|| trace::record(self.device, declare))
    }

    pub fn record_one(&self, size: usize) -> Result<Recorded> {
        Ok(self.record(|| self.body.declare_one(size))?.0)
    }

    /// Why the step cannot run on a single sample, as batch norm may not.
    pub fn single_sample_error(&self) -> Option<&Error> {
        self.found.single_sample.get_or_init(|| self.record_one(1).map(drop)).as_ref().err()
    }

    pub fn splittable(&self) -> &Result<Splittable, String> {
        self.found.splitting.get_or_init(|| self.try_splitting(|size| self.body.declare_one(size)))
    }

    /// Looks at the step that `declare` gives for each number of samples.
    pub fn try_splitting(&self, declare: impl Fn(usize) -> Result<()>) -> Result<Splittable, String> {
        let record = |size| self.record(|| declare(size)).ok().map(|(recorded, ())| recorded);
        let batch = self.batch.max(2);
        let whole = record(batch).ok_or("the model or the loss depends on the batch size")?;
        Splittable::new(&whole, batch, &[batch / 2, 1].map(|size| (size, record(size))))
    }

    pub fn is_shared(&self) -> bool {
        self.options.ranks.count() > 1
    }

    pub fn shareable(&self) -> &Result<Shareable, String> {
        let batch = self.batch.max(4);
        let is_fixed = |error| format!("it must take the batch size from its inputs, but {error}");
        let record = |size| self.record_one(size).map_err(is_fixed);
        self.found.sharing.get_or_init(|| Shareable::new(&record(batch)?, batch, &record(batch / 2)?, batch / 2))
    }

    fn dealing(&self) -> Dealing {
        let least = if self.is_shared() && self.single_sample_error().is_some() { 2 } else { 1 };
        Dealing::new(&self.options.ranks, least)
    }

    /// The samples that a rank can have in a step.
    pub fn parts(&self) -> Vec<usize> {
        self.dealing().parts(&B::lens(self))
    }

    /// The most of those.
    pub fn part(&self) -> usize {
        self.parts().into_iter().max().unwrap_or(self.batch)
    }

    /// Makes micro-batches of the step's programs if `choice` has them, and a rank's part if there are ranks.
    pub fn divide(&self, programs: &mut Programs, choice: Choice, recorded: &mut Recorded) -> Result<()> {
        programs.dealing = self.dealing();
        if choice.micro_batch < self.part() {
            programs.split(self.splittable(), recorded)?;
        } else if self.is_shared() {
            let step =
                self.shareable().as_ref().map_err(|why| error!(Invalid, "ranks cannot share this step: {why}"))?;
            programs.idle = step.share(recorded, &programs.by_size, programs.dealing.leaves_idle(&B::lens(self)))?;
        }
        Ok(())
    }

    /// The choice when memory is no object.
    pub fn fastest(&self) -> Choice {
        // Products through cuBLAS take turns with its workspace, so keeping their tiles apart would gain nothing.
        let strategy = if self.options.im2col { Strategy::Tight } else { Strategy::Fastest };
        let tile_bytes = Settings::default().tile_bytes;
        Choice { strategy, tile_bytes, resident: self.body.residence() != Residence::Host, micro_batch: self.part() }
    }

    pub fn place(&self, choice: Choice) -> Result<Planned<B::Ports>> {
        let (recorded, ports) = B::record(self, choice)?;
        let PlanOptions { precision, im2col, plain, .. } = *self.options;
        let Choice { strategy, tile_bytes, micro_batch, .. } = choice;
        let queue_rows = (QUEUE_SAMPLES / micro_batch).clamp(1, B::QUEUE_ROWS);
        let settings = Settings { precision, fast: !im2col, rewrites: !plain, tile_bytes, queue_rows, strategy };
        Ok(Planned { plan: Arc::new(Plan::new(&recorded, settings)?), ports, choice, queue_rows })
    }
}
