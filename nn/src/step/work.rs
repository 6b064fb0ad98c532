//! What every planned loop has in common. A [`Step`](super::Step), a trainer and a predictor are each a [`Work`].

use std::cell::OnceCell;
use std::sync::Arc;

use tare_core::plan::{Plan, Settings, Strategy};
use tare_core::split::Splittable;
use tare_core::trace::{self, Program, Recorded, Timing};
use tare_core::{Bytes, Control, Device, Precision, Result, Row, random_bits};

use crate::places::numbering_models;

#[derive(Clone, Debug, Default)]
pub(crate) struct PlanOptions {
    pub device: Option<Device>,
    pub precision: Precision,
    pub budget: Option<Bytes>,
    pub im2col: bool,
    /// For tests: guarded buffers, and a graph that is not rewritten.
    pub checking: bool,
    pub plain: bool,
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

    /// The samples in a step.
    fn batch(&self) -> usize;

    /// The same work with batches of this size, or as near as it allows.
    fn with_batch(&self, batch: usize) -> Self;

    fn largest_useful_batch(&self) -> usize;

    fn splitting(&self) -> &Splitting;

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

    /// The choice when memory is no object.
    fn fastest(&self) -> Choice {
        // Products through cuBLAS take turns with its workspace, so keeping their tiles apart would gain nothing.
        let strategy = if self.options().im2col { Strategy::Tight } else { Strategy::Fastest };
        let tile_bytes = Settings::default().tile_bytes;
        Choice { strategy, tile_bytes, resident: self.is_resident(), micro_batch: self.batch() }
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
    /// What ends a step that is split into micro-batches.
    ending: Option<Program>,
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
        let splittable = step.as_ref().map_err(|why| tare_core::error!(Budget, "the batch cannot be split: {why}"))?;
        let split = splittable.split(recorded, &self.by_size)?;
        self.preludes = split.preludes;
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

    /// The runs that make one step on `samples`.
    pub fn runs<'a>(&self, samples: &'a [u32], key: [u32; 2], rate_factor: f64) -> Vec<(Row<'a>, Stage)> {
        let timing = Timing { steps_ahead: 0, rate_factor };
        let mut preludes = Vec::new();
        let mut runs = Vec::new();
        for (index, part) in samples.chunks(self.largest()).enumerate() {
            let share = part.len() as f32 / samples.len() as f32;
            let control = Control { key, first_sample: (index * self.largest()) as u32, share };
            let place = self.place_for(part.len());
            let row = Row { program: self.by_size[place].1, control, timing, samples: part };
            preludes.extend(self.preludes.get(place).map(|&program| (Row { program, ..row }, Stage::Prelude)));
            runs.push((row, if self.ending.is_some() { Stage::MicroBatch } else { Stage::Last }));
        }
        let control = Control { key, ..Control::default() };
        runs.extend(self.ending.map(|program| (Row { program, control, timing, samples: &[] }, Stage::Last)));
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
