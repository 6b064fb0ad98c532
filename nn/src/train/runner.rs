//! Feeding a plan. The host prepares several runs at a time, and never waits for the device between them.

use std::sync::Arc;

use tare_core::plan::MemoryReport;
use tare_core::trace::{IndexLimits, Program};
use tare_core::{Augment, Control, DType, Device, Result, Session, Tensor, error, param};

use super::Metrics;
use super::job::{Job, Planned, Ports, Side};
use crate::Model;
use crate::data::Split;

/// Resident data goes to the device in pieces of about this size.
const UPLOAD_BYTES: usize = 4 << 20;

/// The summed loss, the right answers and the samples.
pub(super) type Totals = [f64; 3];

/// Takes the outputs of a batch and its count of samples, and tells whether to go on.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&[f32], usize) -> Result<bool>;

/// An open plan.
pub(super) struct Runner {
    pub session: Session,
    pub ports: Arc<Ports>,
    resident: bool,
    /// What each column of the data to evaluate must keep to.
    limits: Vec<IndexLimits>,
    /// The sum of the parameters' change counts when the session last agreed with them.
    stamp: u64,
}

/// One launch of a program.
struct Run<'a> {
    program: Program,
    control: Control,
    samples: &'a [u32],
    /// Whether the caller may stop after it.
    is_last: bool,
}

impl Runner {
    /// Checks the data and the device's room, and only then takes the plan's memory.
    pub fn open(job: &Job, planned: Planned, [train, test]: [Option<&Split>; 2]) -> Result<Self> {
        job.check_room(&planned)?;
        let Planned { plan, ports, choice } = planned;
        let mut limits = plan.graph().index_limits([&ports.train.columns, &ports.test.columns])?;
        let of_loss = job.loss().and_then(|loss| loss.label_limit).zip(job.form.targets());
        for (limits, split) in limits.iter_mut().zip([train, test]) {
            if let (Some(((limit, reason), targets)), [_, labels]) = (of_loss, &mut limits[..])
                && targets.dtype() == DType::U32
            {
                labels.hold(0..targets.shape().iter().product(), limit, reason.into());
            }
            split.map_or(Ok(()), |split| check_indices(split, limits))?;
        }
        let [_, limits] = limits;

        let (stamp, mut session) = (stamp(job.model), Session::open(Arc::new(plan), job.options.checking)?);
        for (split, side) in [(train, &ports.train), (test, &ports.test)] {
            split.filter(|_| choice.resident).map_or(Ok(()), |split| upload(&mut session, split, side))?;
        }
        Ok(Self { session, ports: Arc::new(ports), resident: choice.resident, limits, stamp })
    }

    /// Checks other data than it was opened with.
    pub fn check(&self, split: &Split) -> Result<()> {
        check_indices(split, &self.limits)
    }

    /// Copies the trained values into the model.
    pub fn store(&mut self, model: &Model) -> Result<()> {
        self.session.store_parameters()?;
        self.stamp = stamp(model);
        Ok(())
    }

    /// Copies the model's values in again, if something else has changed them.
    pub fn refresh(&mut self, model: &Model) -> Result<()> {
        let stamp = stamp(model);
        if stamp != self.stamp {
            self.session.load_parameters()?;
            self.stamp = stamp;
        }
        Ok(())
    }

    /// Starts a step for each batch of sample indices, for as long as `go_on` says so after each.
    pub fn train<'a>(
        &mut self,
        split: &Split,
        steps: impl Iterator<Item = (&'a [u32], Control)>,
        augment: impl Fn(u32) -> Augment,
        mut go_on: impl FnMut(&mut Session) -> Result<bool>,
    ) -> Result<()> {
        let ports = &*self.ports.clone();
        let micro = ports.layout.samples;
        let runs = steps.flat_map(|(batch, control)| {
            let parts = batch.chunks(micro).enumerate().map(move |(index, samples)| {
                let (share, first_sample) = (samples.len() as f32 / batch.len() as f32, (index * micro) as u32);
                let control = Control { share, first_sample, ..control };
                Run { program: ports.train.program(samples.len()), control, samples, is_last: ports.update.is_none() }
            });
            parts.chain(ports.update.map(|program| Run { program, control, samples: &[], is_last: true }))
        });
        self.feed(split, &ports.train, runs, augment, |session, _| go_on(session))
    }

    /// Runs the model over a split. The outputs, which cost a wait for each batch, come if they are wanted and kept.
    pub fn evaluate(&mut self, split: &Split, want_outputs: bool) -> Result<(Metrics, Option<Tensor>)> {
        let Some(room) = self.ports.outputs.clone().filter(|_| want_outputs) else {
            return Ok((self.stream(split, None)?, None));
        };
        let mut outputs = Vec::new();
        let mut keep = |batch: &[f32], _| {
            outputs.extend_from_slice(batch);
            Ok(true)
        };
        let metrics = self.stream(split, Some(&mut keep))?;
        let shape = [&[split.len()], &room.shape()[1..]].concat();
        Ok((metrics, Some(Tensor::new(&outputs, &shape, Device::cpu())?)))
    }

    /// Runs the model over a split, and hands each batch's outputs to `sink` for as long as that wants more.
    pub fn stream(&mut self, split: &Split, mut sink: Option<Sink>) -> Result<Metrics> {
        let ports = &*self.ports.clone();
        let indices: Vec<_> = (0..split.len() as u32).collect();
        let runs = indices.chunks(ports.layout.samples).map(|samples| Run {
            program: ports.test.program(samples.len()),
            control: Control::default(),
            samples,
            is_last: true,
        });
        self.set_totals(Totals::default())?;
        let hand_over = |session: &mut Session, samples: usize| {
            let Some((sink, room)) = sink.as_mut().zip(ports.outputs.as_ref()) else { return Ok(true) };
            sink(&session.read::<f32>(room, samples * room.shape()[1..].iter().product::<usize>())?, samples)
        };
        self.feed(split, &ports.test, runs, |_| Augment::default(), hand_over)?;
        Ok(Metrics::of(self.totals()?, ports.scored))
    }

    /// Waits for the runs so far.
    pub fn totals(&self) -> Result<Totals> {
        self.session.read(&self.ports.totals, 3).map(|totals| [totals[0], totals[1], totals[2]])
    }

    pub fn set_totals(&mut self, totals: Totals) -> Result<()> {
        self.session.write(&self.ports.totals, 0, totals.map(f64::to_ne_bytes).as_flattened())
    }

    /// Adds what the run took to its report.
    pub fn measure(&self, report: &mut MemoryReport) {
        report.measured = Some(self.session.measured());
        let pinned = self.session.pinned_bytes();
        report.host.extend((pinned > 0).then(|| ("pinned upload buffers", pinned).into()));
    }

    fn feed<'a>(
        &mut self,
        split: &Split,
        side: &Side,
        mut runs: impl Iterator<Item = Run<'a>>,
        augment: impl Fn(u32) -> Augment,
        mut go_on: impl FnMut(&mut Session, usize) -> Result<bool>,
    ) -> Result<()> {
        let Self { session, ports, resident, .. } = self;
        loop {
            let queue: Vec<_> = runs.by_ref().take(ports.table_rows).collect();
            if queue.is_empty() {
                return Ok(());
            }
            session.stream(&ports.table, size_of::<u32>() * ports.layout.row_start(queue.len()), |bytes| {
                let words = bytes.as_chunks_mut().0;
                words[0] = [0; 4];
                for (row, run) in queue.iter().enumerate() {
                    let (control, samples) = words[ports.layout.row_start(row)..].split_at_mut(Control::WORDS);
                    control.copy_from_slice(&run.control.words().map(u32::to_ne_bytes));
                    for ((place, &sample), pair) in (0..).zip(run.samples).zip(samples.as_chunks_mut().0) {
                        *pair = [if *resident { sample } else { place }, augment(sample).word()].map(u32::to_ne_bytes);
                    }
                }
                Ok(())
            })?;
            for Run { program, samples, is_last, .. } in queue {
                for (column, room) in split.columns().zip(&side.columns).filter(|_| !*resident && !samples.is_empty()) {
                    session.stream(room, samples.len() * column.sample_bytes(), |bytes| column.fill(samples, bytes))?;
                }
                session.run(program)?;
                if is_last && !go_on(session, samples.len())? {
                    return Ok(());
                }
            }
        }
    }
}

fn stamp(model: &Model) -> u64 {
    model.values().map(|(_, value)| param::changes(value)).sum()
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
    for (column, room) in split.columns().zip(&side.columns) {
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
