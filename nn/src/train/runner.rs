//! Feeding a plan. The host prepares several runs at a time, and never waits for the device between them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tare_core::plan::IndexLimits;
use tare_core::{Augment, Ranks, Result, Row, Session, Tensor, error, filled, ranks};

use super::Metrics;
use super::job::{Job, Ports, Side};
use super::totals::Totals;
use crate::Answer;
use crate::data::Split;
use crate::evaluation::Answers;
use crate::step::programs::{Stage, Stream};
use crate::step::sharing::Dealing;
use crate::step::work::{Choice, Planned, Work};

/// Resident data goes to the device in pieces of about this size.
const UPLOAD_BYTES: usize = 4 << 20;

/// Takes the outputs of a batch and the places of its samples, and tells whether to go on.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&[f32], Range<usize>) -> Result<bool>;

/// Ranks pass their results to each other in pieces of this many values.
const SHARED_VALUES: usize = 1 << 18;

#[derive(Default)]
pub(crate) struct Tested {
    pub metrics: Metrics,
    pub outputs: Option<Tensor>,
    pub answers: Option<Answers>,
}

/// An open plan.
pub(crate) struct Runner {
    pub session: Session,
    pub(super) ports: Arc<Ports>,
    ranks: Ranks,
    resident: bool,
    batch: usize,
    queue_rows: usize,
    /// What the indices in each cell must keep to.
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
    pub(super) fn open(work: &Work<Job>, planned: Planned<Ports>) -> Result<Self> {
        let Planned { plan, ports, choice: Choice { resident, .. }, queue_rows } = planned;
        work.options.agree_on(work.device, &plan)?;
        work.check_room(&plan)?;
        let limits = plan.index_limits(|_| true)?;
        let splits = work.body.training.iter().flat_map(|training| [Some(work.body.data), training.test]).flatten();
        let sides: Vec<_> = splits.zip([&ports.train, &ports.test]).collect();
        sides.iter().try_for_each(|(split, side)| check_indices(split, side, &limits))?;

        let mut session = Session::open(plan, work.options.checking)?;
        sides.iter().filter(|_| resident).try_for_each(|(split, side)| upload(&mut session, split, side))?;
        let ranks = work.options.ranks.clone();
        Ok(Self { session, ports: Arc::new(ports), ranks, resident, batch: work.batch, queue_rows, limits })
    }

    /// Checks data to evaluate that it was not opened with.
    pub fn check(&self, split: &Split) -> Result<()> {
        check_indices(split, &self.ports.test, &self.limits)
    }

    /// Starts each step, for as long as `go_on` says so after each.
    pub(super) fn train<'a>(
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

    /// Runs the model over a split, and keeps its answers if it is given `labels`, and if asked its outputs. That costs
    /// a wait for each batch. A plan that has no room for outputs keeps nothing.
    pub fn evaluate(&mut self, split: &Split, labels: Option<&[u32]>, keeps_outputs: bool) -> Result<Tested> {
        let Some((_, sample)) = self.ports.outputs.clone() else { return self.score(split) };
        let width: usize = sample.iter().product();
        let mut tested = Tested::default();
        let mut packed = Vec::with_capacity(labels.map_or(0, <[u32]>::len).div_ceil(self.ranks.count()));
        let mut run = |outputs: &mut [f32]| {
            let mut own = None::<Range<usize>>;
            let mut keep = |batch: &[f32], samples: Range<usize>| {
                let room = samples.start * width..samples.end * width;
                own.get_or_insert(room.clone()).end = room.end;
                if keeps_outputs {
                    outputs[room].copy_from_slice(batch);
                }
                let labels = labels.map_or(&[][..], |labels| &labels[samples]);
                packed.extend(labels.iter().zip(batch.chunks(width.max(1))).map(Answer::pack));
                Ok(true)
            };
            tested.metrics = self.stream(split, Some(&mut keep))?;
            fill_from_others(&self.ranks, outputs, own.unwrap_or_default())
        };
        tested.outputs = match keeps_outputs {
            true => Some(filled(&[&[split.len()], &sample[..]].concat(), run)?),
            false => run(&mut []).map(|()| None)?,
        };
        if let Some(labels) = labels {
            tested.answers = Some(Answers::unpack(width, ranks::gather(&self.ranks, packed)?, labels));
        }
        Ok(tested)
    }

    /// The metrics alone, for which the device does not wait between batches.
    pub fn score(&mut self, split: &Split) -> Result<Tested> {
        Ok(Tested { metrics: self.stream(split, None)?, ..Tested::default() })
    }

    /// Runs the model over a split, and hands each batch's outputs to `sink` for as long as that wants more. Each
    /// rank takes a stretch of the batches.
    pub fn stream(&mut self, split: &Split, mut sink: Option<Sink>) -> Result<Metrics> {
        let ports = &*self.ports.clone();
        let programs = &ports.test.programs;
        // Unless a step of evaluation is split, each micro-batch is a step.
        let batch = if programs.is_split() { self.batch } else { programs.largest() };
        // A plan for any number of samples has the last batch filled up with its last sample.
        let rest = if programs.is_split() { 0 } else { split.len() % batch };
        let filled = split.len() + if rest == 0 { 0 } else { programs.room_for(rest) - rest };
        let indices: Vec<_> = (0..filled).map(|place| place.min(split.len() - 1) as u32).collect();
        let keys = (0..).map(|number| Stream::Draws.key(0, number));
        let own = Dealing::new(&self.ranks, 1).own(filled.div_ceil(batch));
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
    pub(super) fn totals(&self) -> Result<Totals> {
        Totals::from(self.session.read(self.ports.totals, Totals::LEN)?).of_all(&self.ranks)
    }

    pub(super) fn set_totals(&mut self, totals: Totals) -> Result<()> {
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
        let Self { ref mut session, resident, .. } = *self;
        // A source may answer differently each time, so a micro-batch takes what its prelude saw.
        let mut seen = VecDeque::<Vec<u8>>::new();
        loop {
            let (mut rows, stages): (Vec<_>, Vec<_>) = runs.by_ref().take(self.queue_rows).unzip();
            if rows.is_empty() {
                return Ok(());
            }
            let mut steps_ahead = 0;
            for (row, &stage) in rows.iter_mut().zip(&stages) {
                row.timing.steps_ahead = steps_ahead;
                steps_ahead += u64::from(stage == Stage::Last);
            }
            session.enqueue(&rows, |place, sample| (if resident { sample } else { place }, augment(sample)))?;
            for (Row { program, samples, .. }, stage) in rows.into_iter().zip(stages) {
                for (column, &room) in split.columns().zip(&side.columns).filter(|_| !resident && !samples.is_empty()) {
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

/// Completes `all`, of which each rank has its `own` stretch. The stretches follow each other.
fn fill_from_others(ranks: &Ranks, all: &mut [f32], own: Range<usize>) -> Result<()> {
    for (start, piece) in (0..).step_by(SHARED_VALUES).zip(all.chunks_mut(SHARED_VALUES)).filter(|_| ranks.count() > 1)
    {
        let [from, to] = [own.start, own.end].map(|end| end.saturating_sub(start).min(piece.len()));
        let gathered = ranks::gather(ranks, piece[from..to].to_vec())?;
        piece.iter_mut().zip(gathered.into_iter().flatten()).for_each(|(place, value)| *place = value);
    }
    Ok(())
}

fn check_indices(split: &Split, side: &Side, limits: &[IndexLimits]) -> Result<()> {
    let columns = split.columns().zip(side.columns.iter().map(|&cell| &limits[cell])).zip(["token id", "label"]);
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
