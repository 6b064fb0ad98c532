//! The training loop.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tare_core::{Augment, Bytes, Control, Error, ErrorKind, Result, Session, ensure, error, lock, random_bits};

use super::runner::{Runner, Totals};
use super::trainer::Callbacks;
use super::{Epoch, Metrics, Progress, Trained, Trainer, TrainingState};
use crate::data::{self, Dataset, Split};

/// The time between looks at the running totals.
const POLL: Duration = Duration::from_millis(100);

/// The independent random sequences that come from one seed.
#[derive(Clone, Copy)]
enum Stream {
    Shuffle,
    Augment,
    Dropout,
}

/// A call to `fit` that is under way.
struct Fit<'t, 'a> {
    trainer: &'t Trainer<'a>,
    callbacks: &'t mut Callbacks<'a>,
    runner: Runner,
    state: TrainingState,
    batch: usize,
    /// The samples in an epoch, and its steps.
    epoch_len: usize,
    epoch_steps: usize,
    started: Instant,
    /// Its samples are those of this call's finished epochs.
    progress: Progress,
}

impl Trainer<'_> {
    /// Trains until `epochs` are done, those before a resume included, and evaluates on the test data after each.
    ///
    /// A loss or a weight that is no longer finite is an error of the kind `Diverged`. After any error the model holds
    /// the weights of the last checkpoint. Another call starts from the model's weights with a fresh optimizer.
    pub fn fit(&self, data: &Dataset, epochs: usize) -> Result<Trained> {
        let data = &data.for_training(&self.model)?;
        let (train, test) = (data::train_split(data), data::test_split(data));
        let job = self.fitting(data)?;
        let planned = job.plan()?;
        let mut report = job.report(&planned);
        report.notes.extend_from_slice(data.notes());
        let state = self.starting_state(train.len(), job.batch)?;
        self.selection.check(data.test_len(), &state)?;
        let mut runner = Runner::open(&job, planned, [Some(train), test])?;
        self.restore(&state, &mut runner)?;
        self.model.record(data)?;

        let callbacks = &mut *lock(&self.callbacks);
        callbacks.start.iter_mut().for_each(|callback| callback(&report));
        let (batch, epoch_len) = (job.batch, job.epoch_len());
        let epoch_steps = epoch_len.div_ceil(batch);
        let steps = epochs.saturating_mul(epoch_steps).min(self.max_steps);
        let memory = Bytes(runner.session.measured().peak_bytes);
        let (progress, started) = (Progress { epochs, steps, memory, ..Progress::default() }, Instant::now());
        let mut fit = Fit { trainer: self, callbacks, runner, state, batch, epoch_len, epoch_steps, started, progress };
        let (interrupted, mut evaluation) = fit.epochs(train, test)?;

        if fit.state.restore_best(&self.model)? {
            fit.runner.refresh(&self.model)?;
            evaluation = None;
        }
        if !interrupted && evaluation.is_none() {
            evaluation = test.map(|test| fit.runner.evaluate(test, true)).transpose()?;
        }
        fit.runner.measure(&mut report);
        // The rest was trained around the frozen weights, so no later seed may draw them anew.
        let mut frozen = self.model.parameters().iter().filter(|parameter| !parameter.is_trainable());
        frozen.try_for_each(|parameter| parameter.set(parameter.to_vec()?))?;
        let model = self.model.clone();
        let (test, test_outputs) = evaluation.map_or((None, None), |(metrics, outputs)| (Some(metrics), outputs));
        Ok(Trained { model, report, state: fit.state, test, test_outputs, interrupted, options: self.options.clone() })
    }

    /// The state to resume, if it suits this run, or else a fresh one.
    fn starting_state(&self, samples: usize, batch: usize) -> Result<TrainingState> {
        let settings = [
            ("number of training samples", samples.to_string()),
            ("batch size", batch.to_string()),
            ("optimizer", self.optimizer.name().into()),
            ("seed", self.seed.unwrap_or(0).to_string()),
            ("shuffle", self.shuffle.to_string()),
        ];
        let settings = Vec::from(settings.map(|(name, value)| (name.to_owned(), value)));
        let Some(state) = &self.resume else {
            self.seed.into_iter().for_each(|seed| self.model.christen(seed));
            return Ok(TrainingState { settings, ..TrainingState::default() });
        };
        for ((name, now), (_, then)) in settings.iter().zip(&state.settings) {
            ensure!(now == then, Invalid, "cannot resume: the {name} was {then}, but is now {now}");
        }
        let ours = self.model.values().map(|(name, value)| (name, value.shape().iter().product::<usize>()));
        let same = ours.eq(state.weights.iter().map(|(name, values)| (name, values.len())));
        ensure!(same, Invalid, "cannot resume: the checkpoint holds the weights of another model");
        Ok(state.clone())
    }

    fn restore(&self, state: &TrainingState, runner: &mut Runner) -> Result<()> {
        if self.resume.is_none() {
            return Ok(());
        }
        for (name, value) in self.model.values() {
            let saved = state.moments.iter().find(|(saved, _)| saved == name);
            runner.session.set_moments(value, saved.map_or(&[], |(_, moments)| moments))?;
        }
        self.model.values().zip(&state.weights).try_for_each(|((_, value), (_, saved))| value.set(saved.clone()))
    }

    /// A key that depends on the seed, on its use, and on the epoch or the step.
    fn key(&self, stream: Stream, counter: usize) -> [u32; 2] {
        [0, 1].map(|half| random_bits(self.seed.unwrap_or(0), 2 * stream as u32 + half, counter as u64))
    }

    /// Numbers below a bound, one for each counter.
    fn draws(&self, stream: Stream, epoch: usize) -> impl Fn(u64, usize) -> usize {
        let [low, high] = self.key(stream, epoch).map(u64::from);
        move |counter, bound| ((u64::from(random_bits(high << 32 | low, 0, counter)) * bound as u64) >> 32) as usize
    }

    fn order(&self, len: usize, epoch: usize) -> Vec<u32> {
        let (mut order, draw) = ((0..len as u32).collect::<Vec<_>>(), self.draws(Stream::Shuffle, epoch));
        if self.shuffle {
            (1..len).rev().for_each(|place| order.swap(place, draw(place as u64, place + 1)));
        }
        order
    }

    /// How each sample is changed in this epoch.
    pub(super) fn augmentation(&self, epoch: usize) -> impl Fn(u32) -> Augment {
        let (flip, crop, draw) = (self.flip, self.crop, self.draws(Stream::Augment, epoch));
        move |sample| {
            let counter = 3 * u64::from(sample);
            let shift =
                |axis| if crop == 0 { 0 } else { (draw(counter + axis, 2 * crop + 1) as isize - crop as isize) as i8 };
            Augment { flip: flip && draw(counter + 2, 2) == 1, shift: [shift(0), shift(1)] }
        }
    }

    /// The numbers of step `step` in a run of `steps`.
    pub(super) fn control(&self, step: usize, steps: usize) -> Control {
        let key = self.key(Stream::Dropout, step);
        Control { key, ..self.optimizer.control(self.schedule.factor(step, steps), step) }
    }
}

type Evaluation = (Metrics, Option<tare_core::Tensor>);

impl Fit<'_, '_> {
    /// Whether the stop flag ended them, and the last evaluation if it kept its outputs.
    fn epochs(&mut self, train: &Split, test: Option<&Split>) -> Result<(bool, Option<Evaluation>)> {
        let stop_is_raised = || self.trainer.stop.load(Ordering::Relaxed);
        self.runner.refresh(&self.trainer.model)?;
        if self.state.steps >= self.progress.steps || self.trainer.selection.has_stalled(&self.state) {
            return self.checkpoint(true).map(|()| (false, None));
        }
        loop {
            let good_steps = self.state.steps;
            let (epoch, evaluation) = self.epoch(train, test).map_err(|error| explain(error, good_steps))?;
            let is_done = self.state.steps == self.progress.steps;
            let interrupted = !is_done && (!epoch.complete || stop_is_raised());
            self.state.history.retain(|earlier| earlier.complete);
            self.state.history.push(epoch.clone());
            self.trainer.selection.note_epoch(&mut self.state, &self.trainer.model)?;
            self.checkpoint(false)?;
            let is_over = is_done || interrupted || self.trainer.selection.has_stalled(&self.state);
            let callback = self.callbacks.epoch.as_mut().filter(|_| is_done || epoch.complete);
            if callback.is_some_and(|callback| callback(&epoch).is_break()) || is_over {
                if self.callbacks.checkpoint.is_none() {
                    self.snapshot()?;
                }
                return Ok((interrupted, evaluation.filter(|_| is_done)));
            }
            self.runner.refresh(&self.trainer.model)?;
        }
    }

    /// Trains to the end of the epoch under way, or until told to stop, and leaves the weights in the model.
    fn epoch(&mut self, train: &Split, test: Option<&Split>) -> Result<(Epoch, Option<Evaluation>)> {
        let (index, began) = (self.state.steps / self.epoch_steps, Instant::now());
        let end = self.progress.steps.min((index + 1) * self.epoch_steps);
        let train = self.train(train, index, end)?;
        let steps = self.state.steps;

        let test = test.filter(|_| steps == end);
        let evaluation = test.map(|test| self.runner.evaluate(test, end == self.progress.steps)).transpose()?;
        let test = evaluation.as_ref().map(|(metrics, _)| *metrics);
        if let Some(Metrics { loss, .. }) = test {
            ensure!(loss.is_finite(), Diverged, "the loss on the test data is {loss} after step {steps}");
        }
        self.runner.store(&self.trainer.model)?;
        let learning_rate = self.trainer.optimizer.rate * self.trainer.schedule.factor(steps - 1, self.all_steps());
        let (complete, seconds) = (steps.is_multiple_of(self.epoch_steps), began.elapsed().as_secs_f64());
        Ok((Epoch { number: index + 1, steps, complete, train, test, learning_rate, seconds }, evaluation))
    }

    /// The steps that the schedule spans.
    fn all_steps(&self) -> usize {
        self.progress.epochs.saturating_mul(self.epoch_steps)
    }

    /// Runs the steps of epoch `index` that come before step `end`, and tells the callback how they go.
    fn train(&mut self, split: &Split, index: usize, end: usize) -> Result<Metrics> {
        let (all_steps, ports) = (self.all_steps(), self.runner.ports.clone());
        let Self { trainer, callbacks, runner, state, batch, epoch_len, epoch_steps, started, progress } = self;
        let order = trainer.order(split.len(), index);
        let batches = order[..*epoch_len].chunks(*batch).skip(state.steps % *epoch_steps);
        let steps = batches.zip(state.steps..end).map(|(samples, step)| (samples, trainer.control(step, all_steps)));

        let earlier = state.totals[2] as usize;
        let mut tell = |totals: Totals| -> Result<Metrics> {
            let metrics @ Metrics { loss, accuracy, samples: seen } = Metrics::of(totals, ports.scored);
            let (step, samples) = (index * *epoch_steps + seen.div_ceil(*batch), progress.samples + seen - earlier);
            ensure!(loss.is_finite(), Diverged, "the loss became {loss} by step {step}, in epoch {}", index + 1);
            let samples_per_second = samples as f64 / started.elapsed().as_secs_f64();
            let now = Progress { epoch: index + 1, step, samples, samples_per_second, loss, accuracy, ..*progress };
            callbacks.progress.iter_mut().filter(|_| seen > 0).for_each(|callback| callback(&now));
            Ok(metrics)
        };
        runner.set_totals(state.totals)?;
        // Each poll brings what the one before asked for, so the epoch's first is stale.
        let (mut polled, mut is_stale) = (Instant::now(), true);
        runner.train(split, steps, trainer.augmentation(index), |session: &mut Session| {
            state.steps += 1;
            if polled.elapsed() >= POLL {
                polled = Instant::now();
                if let Some(totals) = session.poll(&ports.totals)?.filter(|_| !std::mem::take(&mut is_stale)) {
                    tell([totals[0], totals[1], totals[2]])?;
                }
            }
            Ok(!trainer.stop.load(Ordering::Relaxed))
        })?;
        let totals = runner.totals()?;
        let metrics = tell(totals)?;
        progress.samples += metrics.samples - earlier;
        state.totals = if state.steps.is_multiple_of(*epoch_steps) { Totals::default() } else { totals };
        Ok(metrics)
    }

    /// Hands the state to the callback. Without one, the state is only brought up to date if `always`.
    fn checkpoint(&mut self, always: bool) -> Result<()> {
        if always || self.callbacks.checkpoint.is_some() {
            self.snapshot()?;
        }
        self.callbacks.checkpoint.as_mut().map_or(Ok(()), |callback| callback(&self.state))
    }

    fn snapshot(&mut self) -> Result<()> {
        (self.state.weights, self.state.moments) = Default::default();
        for (name, value) in self.trainer.model.values() {
            let moments = self.runner.session.moments(value)?;
            self.state.weights.push((name.clone(), value.to_vec()?));
            self.state.moments.extend((!moments.is_empty()).then(|| (name.clone(), moments)));
        }
        Ok(())
    }
}

fn explain(error: Error, good_steps: usize) -> Error {
    match error.kind() {
        ErrorKind::Diverged => error!(
            Diverged,
            "training has diverged: {error}. The weights of step {good_steps} are kept. Try a lower learning rate or \
             gradient clipping, and check the data for values that are not finite"
        ),
        _ => error,
    }
}
