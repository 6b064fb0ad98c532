//! Feeding a plan. The host prepares several runs at a time, and never waits for the device between them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tare_core::plan::IndexLimits;
use tare_core::{Augment, Ranks, Result, Row, Session, Tensor, error, filled, param, ranks};

use super::Metrics;
use super::job::{Job, Ports, Side};
use super::totals::Totals;
use crate::Answer;
use crate::data::Split;
use crate::evaluation::Answers;
use crate::step::budget::Budgeted;
use crate::step::sharing::Dealing;
use crate::step::work::{Planned, Stage, Stream};

/// Resident data goes to the device in pieces of about this size.
const UPLOAD_BYTES: usize = 4 << 20;

/// Takes the outputs of a batch and the places of its samples, and tells whether to go on.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&[f32], Range<usize>) -> Result<bool>;

/// Ranks pass their results to each other in pieces of this many values.
const SHARED_VALUES: usize = 1 << 18;

/// What evaluation keeps besides its metrics. Either costs a wait for each batch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Nothing,
    Outputs,
    Answers,
}

#[derive(Default)]
pub(super) struct Tested {
    pub metrics: Metrics,
    pub outputs: Option<Tensor>,
    pub answers: Option<Answers>,
}

/// An open plan.
pub(super) struct Runner {
    pub session: Session,
    pub ports: Arc<Ports>,
    ranks: Ranks,
    resident: bool,
    /// What each column of the data to evaluate must keep to.
    limits: Vec<IndexLimits>,
}

/// One step of training.
pub(super) struct Turn<'a> {
    pub samples: &'a [u32],
    pub key: [u32; 2],
    pub rate_factor: f64,
}

impl Runner {
    /// Checks the data and the device's room, and only then takes the plan's memory.
    pub fn open(job: &Job, planned: Planned<Ports>, [train, test]: [Option<&Split>; 2]) -> Result<Self> {
        let Planned { plan, ports, choice } = planned;
        job.options.plan.agree_on(job.device, &plan)?;
        job.check_room(&plan)?;
        let of_cells = plan.index_limits(|_| true)?;
        let of_side = |side: &Side| side.columns.iter().map(|&cell| of_cells[cell].clone()).collect::<Vec<_>>();
        let limits = [of_side(&ports.train), of_side(&ports.test)];
        for (limits, split) in limits.iter().zip([train, test]) {
            split.map_or(Ok(()), |split| check_indices(split, limits))?;
        }
        let [_, limits] = limits;

        let mut session = Session::open(plan, job.options.plan.checking)?;
        for (split, side) in [(train, &ports.train), (test, &ports.test)] {
            split.filter(|_| choice.resident).map_or(Ok(()), |split| upload(&mut session, split, side))?;
        }
        Ok(Self {
            session,
            ports: Arc::new(ports),
            ranks: job.options.plan.ranks.clone(),
            resident: choice.resident,
            limits,
        })
    }

    /// Checks other data than it was opened with.
    pub fn check(&self, split: &Split) -> Result<()> {
        check_indices(split, &self.limits)
    }

    /// Copies the trained values into the model.
    pub fn store(&mut self) -> Result<()> {
        self.session.store_parameters(|parameter| !param::is_state(parameter))
    }

    /// Starts each step, for as long as `go_on` says so after each.
    pub fn train<'a>(
        &mut self,
        split: &Split,
        steps: impl Iterator<Item = Turn<'a>>,
        augment: impl Fn(u32) -> Augment,
        mut go_on: impl FnMut(&mut Session) -> Result<bool>,
    ) -> Result<()> {
        let ports = &*self.ports.clone();
        let runs = steps.flat_map(|turn| ports.train.programs.runs(turn.samples, turn.key, turn.rate_factor));
        self.feed(split, &ports.train, runs, augment, |session, stage, _| Ok(stage != Stage::Last || go_on(session)?))
    }

    /// Runs the model over a split. A plan that has no room for outputs keeps nothing.
    pub fn evaluate(&mut self, split: &Split, keep: Keep) -> Result<Tested> {
        let Some((_, sample)) = self.ports.outputs.clone().filter(|_| keep != Keep::Nothing) else {
            return Ok(Tested { metrics: self.stream(split, None)?, ..Tested::default() });
        };
        let width = sample.iter().product();
        let mut tested = Tested::default();
        if keep == Keep::Outputs {
            tested.outputs = Some(filled(&[&[split.len()], &sample[..]].concat(), |all| {
                self.collect(split, all, |batch, _, own| own.copy_from_slice(batch)).map(|it| tested.metrics = it)
            })?);
        } else if let Some(labels) = split.labels()? {
            let mut packed = vec![[0; 3]; split.len()];
            tested.metrics = self.collect(split, &mut packed, |batch, first, own| {
                let answers =
                    batch.chunks(width).zip(&labels[first..]).map(|(logits, &label)| Answer::pack(logits, label));
                own.iter_mut().zip(answers).for_each(|(place, answer)| *place = answer);
            })?;
            tested.answers = Some(Answers::unpack(width, &packed, &labels));
        }
        Ok(tested)
    }

    /// Fills `all`, which has equal room for each sample, on every rank. `write` is given a batch's outputs, its first
    /// sample and its room.
    fn collect<T: bytemuck::Pod>(
        &mut self,
        split: &Split,
        all: &mut [T],
        write: impl Fn(&[f32], usize, &mut [T]),
    ) -> Result<Metrics> {
        let each = all.len() / split.len();
        let mut own = None::<Range<usize>>;
        let mut keep = |batch: &[f32], samples: Range<usize>| {
            let room = samples.start * each..samples.end * each;
            own.get_or_insert(room.clone()).end = room.end;
            write(batch, samples.start, &mut all[room]);
            Ok(true)
        };
        let metrics = self.stream(split, Some(&mut keep))?;
        let own = own.unwrap_or_default();
        let is_shared = self.ranks.count() > 1;
        for (start, piece) in (0..).step_by(SHARED_VALUES).zip(all.chunks_mut(SHARED_VALUES)).filter(|_| is_shared) {
            let [from, to] = [own.start, own.end].map(|end| end.saturating_sub(start).min(piece.len()));
            // The ranks' stretches follow each other.
            let gathered = ranks::gather(&self.ranks, piece[from..to].to_vec())?;
            piece.iter_mut().zip(gathered.into_iter().flatten()).for_each(|(place, value)| *place = value);
        }
        Ok(metrics)
    }

    /// Runs the model over a split, and hands each batch's outputs to `sink` for as long as that wants more. Each
    /// rank takes a stretch of the batches.
    pub fn stream(&mut self, split: &Split, mut sink: Option<Sink>) -> Result<Metrics> {
        let ports = &*self.ports.clone();
        let programs = &ports.test.programs;
        let batch = ports.split_test_batch.unwrap_or(programs.largest());
        // A plan for any number of samples has the last batch filled up with its last sample.
        let rest = if ports.split_test_batch.is_some() { 0 } else { split.len() % batch };
        let filled = split.len() + if rest == 0 { 0 } else { programs.room_for(rest) - rest };
        let indices: Vec<_> = (0..filled).map(|place| place.min(split.len() - 1) as u32).collect();
        let keys = (0..).map(|number| Stream::Draws.key(0, number));
        let own = Dealing::of(&self.ranks).own(filled.div_ceil(batch));
        let batches = indices.chunks(batch).zip(keys).take(own.end).skip(own.start);
        let runs = batches.flat_map(|(samples, key)| programs.runs(samples, key, 1.0));
        self.set_totals(Totals::default())?;
        let mut done = split.len().min(own.start * batch);
        let hand_over = |session: &mut Session, stage, samples: usize| {
            let outputs = ports.outputs.as_ref().filter(|_| stage != Stage::Prelude && samples > 0);
            let Some((sink, (cell, sample))) = sink.as_mut().zip(outputs) else { return Ok(true) };
            let samples = samples.min(split.len() - done);
            done += samples;
            sink(&session.read::<f32>(*cell, samples * sample.iter().product::<usize>())?, done - samples..done)
        };
        self.feed(split, &ports.test, runs, |_| Augment::default(), hand_over)?;
        Ok(self.totals()?.metrics(ports.scoring))
    }

    /// Waits for the runs so far, on all ranks.
    pub fn totals(&self) -> Result<Totals> {
        Totals::from(self.session.read(self.ports.totals, Totals::LEN)?).of_all(&self.ranks)
    }

    pub fn set_totals(&mut self, totals: Totals) -> Result<()> {
        self.session.write(self.ports.totals, 0, bytemuck::cast_slice(&totals.0))
    }

    /// `go_on` is asked after each run, and told its stage and its number of samples.
    fn feed<'a>(
        &mut self,
        split: &Split,
        side: &Side,
        mut runs: impl Iterator<Item = (Row<'a>, Stage)>,
        augment: impl Fn(u32) -> Augment,
        mut go_on: impl FnMut(&mut Session, Stage, usize) -> Result<bool>,
    ) -> Result<()> {
        let Self { session, ports, resident, .. } = self;
        // A source may answer differently each time, so a micro-batch takes what its prelude saw.
        let mut seen = VecDeque::<Vec<u8>>::new();
        loop {
            let (mut rows, stages): (Vec<_>, Vec<_>) = runs.by_ref().take(ports.queue_rows).unzip();
            if rows.is_empty() {
                return Ok(());
            }
            let mut steps_ahead = 0;
            for (row, &stage) in rows.iter_mut().zip(&stages) {
                row.timing.steps_ahead = steps_ahead;
                steps_ahead += u64::from(stage == Stage::Last);
            }
            session.enqueue(&rows, |place, sample| (if *resident { sample } else { place }, augment(sample)))?;
            for (Row { program, samples, .. }, stage) in rows.into_iter().zip(stages) {
                for (column, &room) in split.columns().zip(&side.columns).filter(|_| !*resident && !samples.is_empty())
                {
                    session.stream(room, samples.len() * column.sample_bytes(), |bytes| {
                        match (stage == Stage::MicroBatch && column.may_vary()).then(|| seen.pop_front()).flatten() {
                            Some(earlier) => bytes.copy_from_slice(&earlier),
                            None => column.fill(samples, bytes)?,
                        }
                        seen.extend((stage == Stage::Prelude && column.may_vary()).then(|| bytes.to_vec()));
                        Ok(())
                    })?;
                }
                session.run(program)?;
                if !go_on(session, stage, samples.len())? {
                    return Ok(());
                }
            }
        }
    }
}

fn check_indices(split: &Split, limits: &[IndexLimits]) -> Result<()> {
    let columns = split.columns().zip(limits).zip(["token id", "label"]);
    for ((column, limits), noun) in columns.filter(|((_, limits), _)| !limits.is_empty()) {
        let mut bytes = vec![0; column.sample_bytes()];
        for sample in 0..split.len() {
            column.fill(&[sample as u32], &mut bytes)?;
            if let Some((index, reason)) = limits.breach(&bytes) {
                return Err(error!(Data, "{}: {noun} {index} is out of range: {reason}", split.name(sample)));
            }
        }
    }
    Ok(())
}

fn upload(session: &mut Session, split: &Split, side: &Side) -> Result<()> {
    let indices: Vec<_> = (0..split.len() as u32).collect();
    for (column, &room) in split.columns().zip(&side.columns) {
        let size = column.sample_bytes();
        let count = (UPLOAD_BYTES / size).clamp(1, indices.len());
        let mut bytes = vec![0; count * size];
        for piece in indices.chunks(count) {
            column.fill(piece, &mut bytes)?;
            session.write(room, piece[0] as usize * size, &bytes[..piece.len() * size])?;
        }
    }
    Ok(())
}
