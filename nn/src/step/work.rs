//! What every planned loop has in common. A [`Step`](super::Step), a trainer and a predictor are each a [`Work`].

use std::cell::OnceCell;
use std::sync::Arc;

use tare_core::plan::{Plan, Settings, Strategy};
use tare_core::split::Splittable;
use tare_core::trace::{self, Program, Recorded, Timing};
use tare_core::{Bytes, Control, Device, Precision, Ranks, Result, Row, error, random_bits, ranks};

use super::sharing::{Dealing, Sharing, digest};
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
}

/// A step that can be split into micro-batches, or why it cannot; it is found out when first asked.
pub(crate) type Splitting = OnceCell<Result<Splittable, String>>;

/// Something that can be recorded for any [`Choice`].
pub(crate) trait Work: Sized {
    /// The cells and programs by which a run is fed.
    type Ports;

    fn options(&self) -> &PlanOptions;

    fn device(&self) -> Device;

    /// The samples in a step, on all ranks together.
    fn batch(&self) -> usize;

    /// The same work with batches of this size, or as near as it allows.
    fn with_batch(&self, batch: usize) -> Self;

    fn largest_useful_batch(&self) -> usize;

    fn splitting(&self) -> &Splitting;

    /// Nothing, for a process that is alone.
    fn sharing(&self) -> Option<&Sharing>;

    /// The samples in each size of step. A 0 counts for nothing.
    fn lens(&self) -> Vec<usize>;

    /// All the programs of a run.
    fn record(&self, choice: Choice) -> Result<(Recorded, Self::Ports)>;

    /// The step alone, for this many samples.
    fn record_one(&self, batch: usize) -> Result<Recorded>;

    /// Whether the data stays on the device when memory is no object, and whether it does whatever the budget.
    fn is_resident(&self) -> bool {
        false
    }

    fn must_stay_resident(&self) -> bool {
        false
    }

    /// The runs that are prepared at once.
    fn queue_rows(&self, _choice: Choice) -> usize {
        1
    }

    fn dealing(&self) -> Dealing {
        self.sharing().map_or_else(Dealing::default, |sharing| sharing.dealing)
    }

    /// The most samples that one rank has in a step.
    fn part(&self) -> usize {
        self.sharing().and_then(|it| it.dealing.parts(&self.lens()).into_iter().max()).unwrap_or(self.batch())
    }

    /// Makes micro-batches of the step's programs if `choice` has them, and a rank's part if there are ranks.
    fn divide(&self, programs: &mut Programs, choice: Choice, recorded: &mut Recorded) -> Result<()> {
        programs.dealing = self.dealing();
        if choice.micro_batch < self.part() {
            return programs.split(self.splittable(), recorded);
        }
        if let Some(Sharing { dealing, step }) = self.sharing() {
            let step = step.as_ref().map_err(|why| error!(Invalid, "ranks cannot share this step: {why}"))?;
            programs.idle = step.share(recorded, &programs.by_size, dealing.leaves_idle(&self.lens()))?;
        }
        Ok(())
    }

    /// The choice when memory is no object.
    fn fastest(&self) -> Choice {
        // Products through cuBLAS take turns with its workspace, so keeping their tiles apart would gain nothing.
        let strategy = if self.options().im2col { Strategy::Tight } else { Strategy::Fastest };
        let tile_bytes = Settings::default().tile_bytes;
        Choice { strategy, tile_bytes, resident: self.is_resident(), micro_batch: self.part() }
    }

    fn place(&self, choice: Choice) -> Result<Planned<Self::Ports>> {
        let (recorded, ports) = self.record(choice)?;
        let options = self.options();
        let settings = Settings {
            precision: options.precision,
            fast: !options.im2col,
            rewrites: !options.plain,
            tile_bytes: choice.tile_bytes,
            queue_rows: self.queue_rows(choice),
            strategy: choice.strategy,
        };
        Ok(Planned { plan: Arc::new(Plan::new(&recorded, settings)?), ports, choice })
    }

    fn splittable(&self) -> &Result<Splittable, String> {
        self.splitting().get_or_init(|| try_splitting(self.batch(), |size| self.record_one(size)))
    }
}

/// Looks at the step that `record` gives for each number of samples.
pub(crate) fn try_splitting(batch: usize, record: impl Fn(usize) -> Result<Recorded>) -> Result<Splittable, String> {
    let batch = batch.max(2);
    let whole = record(batch).map_err(|_| "the model or the loss depends on the batch size")?;
    Splittable::new(&whole, batch, &[batch / 2, 1].map(|size| (size, record(size).ok())))
}

/// Records the cells and programs that `declare` asks for.
pub(crate) fn record<T>(device: Device, declare: impl FnOnce() -> Result<T>) -> Result<(Recorded, T)> {
    numbering_models(|| trace::record(device, declare))
}

/// One step, recorded for each number of samples that it will meet.
#[derive(Clone, Default)]
pub(crate) struct Programs {
    /// The largest first.
    by_size: Vec<(usize, Program)>,
    /// For each of them, what must see all of the batch first, if anything must.
    preludes: Vec<Program>,
    /// What adds up the preludes of all ranks.
    interlude: Option<Program>,
    /// What ends a step that is split into micro-batches.
    ending: Option<Program>,
    dealing: Dealing,
    /// What a rank without samples runs in place of the smallest, if the step is not split.
    idle: Option<Program>,
}

impl Programs {
    /// For the pieces that cutting each of `lens` into micro-batches gives.
    pub fn record(
        batch: usize,
        micro_batch: usize,
        lens: &[usize],
        mut body: impl FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        let pieces = lens.iter().flat_map(|&len| [len.min(micro_batch), len % micro_batch]);
        let mut sizes: Vec<_> = pieces.filter(|&size| size > 0).collect();
        sizes.sort_by_key(|&size| std::cmp::Reverse(size));
        sizes.dedup();
        let record = |size: usize| match trace::program(|| body(size)) {
            Err(error) if size < batch => Err(error.context(format!("in a shorter batch of {size}"))),
            outcome => outcome.map(|program| (size, program)),
        };
        Ok(Self { by_size: sizes.into_iter().map(record).collect::<Result<_>>()?, ..Self::default() })
    }

    /// Makes micro-batches of them.
    pub fn split(&mut self, step: &Result<Splittable, String>, recorded: &mut Recorded) -> Result<()> {
        let splittable = step.as_ref().map_err(|why| error!(Budget, "the batch cannot be split: {why}"))?;
        let split = splittable.split(recorded, &self.by_size, self.dealing.ranks > 1)?;
        self.preludes = split.preludes;
        self.interlude = split.interlude;
        self.ending = Some(split.ending);
        Ok(())
    }

    /// Whether each is the step that `splittable` has looked at.
    pub fn agree_with(&self, splittable: &Splittable, recorded: &Recorded) -> bool {
        self.by_size.iter().all(|&(size, program)| splittable.agrees(recorded.graph(program), size))
    }

    /// The most samples that one takes.
    pub fn largest(&self) -> usize {
        self.by_size[0].0
    }

    /// The samples that the smallest takes which has room for these.
    pub fn room_for(&self, samples: usize) -> usize {
        self.by_size[self.place_for(samples)].0
    }

    /// This rank's runs of one step on `samples`.
    pub fn runs<'a>(&self, samples: &'a [u32], key: [u32; 2], rate_factor: f64) -> Vec<(Row<'a>, Stage)> {
        let timing = Timing { steps_ahead: 0, rate_factor };
        let mut preludes = Vec::new();
        let mut runs = Vec::new();
        let own = self.dealing.own(samples.len());
        for (index, part) in samples[own.clone()].chunks(self.largest()).enumerate() {
            let share = part.len() as f32 / samples.len() as f32;
            let control = Control { key, first_sample: (own.start + index * self.largest()) as u32, share };
            let place = self.place_for(part.len());
            let row = Row { program: self.by_size[place].1, control, timing, samples: part };
            preludes.extend(self.preludes.get(place).map(|&program| (Row { program, ..row }, Stage::Prelude)));
            runs.push((row, if self.ending.is_some() { Stage::MicroBatch } else { Stage::Last }));
        }
        let control = Control { key, ..Control::default() };
        let row = |program, len: usize| Row { program, control, timing, samples: &samples[..len] };
        preludes.extend(self.interlude.map(|program| (row(program, 0), Stage::Prelude)));
        runs.extend(self.ending.map(|program| (row(program, 0), Stage::Last)));
        runs.extend(self.idle.filter(|_| own.is_empty()).map(|program| (row(program, self.room_for(1)), Stage::Last)));
        [preludes, runs].concat()
    }

    fn place_for(&self, samples: usize) -> usize {
        self.by_size.iter().rposition(|(size, _)| *size >= samples).unwrap_or(0)
    }
}

/// Where a run comes in its step.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Prelude,
    MicroBatch,
    Last,
}

/// The independent random sequences that come from one seed.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Shuffle,
    Augment,
    /// Dropout and random tensors.
    Draws,
}

impl Stream {
    /// A key that depends on the seed, on its use, and on the epoch or the step.
    pub fn key(self, seed: u64, counter: usize) -> [u32; 2] {
        [0, 1].map(|half| random_bits(seed, 2 * self as u32 + half, counter as u64))
    }
}
