//! The programs of a step, and the runs of them that one batch takes.

use tare_core::split::{Split, Splittable};
use tare_core::trace::{self, Program, Recorded, Timing};
use tare_core::{Control, Result, Row, error, random_bits};

use super::sharing::Dealing;

/// One step, recorded for each number of samples that it will meet.
#[derive(Default)]
pub(crate) struct Programs {
    /// The largest first.
    pub(super) by_size: Vec<(usize, Program)>,
    /// What comes before and after the micro-batches, if the step is split.
    split: Option<Split>,
    pub(super) dealing: Dealing,
    /// What a rank without samples runs in place of the smallest, if the step is not split.
    pub(super) idle: Option<Program>,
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
        self.split = Some(splittable.split(recorded, &self.by_size, self.dealing.ranks > 1)?);
        Ok(())
    }

    pub fn is_split(&self) -> bool {
        self.split.is_some()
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
            let prelude = self.split.as_ref().and_then(|split| split.preludes.get(place));
            preludes.extend(prelude.map(|&program| (Row { program, ..row }, Stage::Prelude)));
            runs.push((row, if self.split.is_some() { Stage::MicroBatch } else { Stage::Last }));
        }
        let control = Control { key, ..Control::default() };
        let row = |program, len: usize| Row { program, control, timing, samples: &samples[..len] };
        if let Some(split) = &self.split {
            preludes.extend(split.interlude.map(|program| (row(program, 0), Stage::Prelude)));
            runs.push((row(split.ending, 0), Stage::Last));
        }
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
