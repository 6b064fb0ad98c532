//! The training loop.

use std::cell::RefCell;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tare_core::plan::MemoryReport;
use tare_core::{
    Augment, Bytes, Error, ErrorKind, Floats, Param, Ranks, Result, Session, ensure, error, lock, param, random_bits,
    ranks,
};

use super::job::{Job, Training};
use super::runner::{Keep, Runner, Tested, Turn};
use super::totals::Totals;
use super::trainer::Callbacks;
use super::{Epoch, Metrics, Progress, Trained, Trainer, TrainingState};
use crate::Optimizer;
use crate::data::{self, Dataset, Split};
use crate::step::budget::Budgeted;
use crate::step::describe::{measure, rows};
use crate::step::work::Stream;

/// The time between looks at the running totals.
const POLL: Duration = Duration::from_millis(100);

/// What a rank wants after a step. The largest counts for all.
const GO_ON: i64 = 0;
const LOOK: i64 = 1;
const STOP: i64 = 2;

/// A call to `fit` that is under way.
struct Fit<'t, 'a> {
    trainer: &'t Trainer<'a>,
    callbacks: &'t mut Callbacks<'a>,
    job: Job<'t>,
    optimizer: &'t RefCell<Optimizer>,
    /// Absent only while one plan gives way to the next.
    runner: Option<Runner>,
    report: MemoryReport,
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
        let train = data::train_split(data);
        let test = data::test_split(data);
        let optimizer = &self.fresh_optimizer()?;
        let job = self.fitting(data, optimizer)?;
        let planned = job.plan()?;
        let mut report = job.report(&planned);
        report.notes.extend_from_slice(data.notes());
        report.notes.extend(self.note_on_being_alone());
        let mut state = self.starting_state(train.len(), job.batch)?;
        self.agree_on_run(data, epochs, &state)?;
        self.selection.check(data.test_len(), &state)?;
        let mut runner = Runner::open(&job, planned, [Some(train), test])?;
        state.restore(&self.model, &mut optimizer.borrow_mut(), &mut runner.session)?;
        self.model.record(data)?;

        let callbacks = &mut *lock(&self.callbacks);
        if !self.ranks().is_first() {
            *callbacks = Callbacks { epoch: callbacks.epoch.take(), ..Callbacks::default() };
        }
        callbacks.start.iter_mut().for_each(|callback| callback(&report));
        let batch = job.batch;
        let epoch_len = job.epoch_len();
        let epoch_steps = epoch_len.div_ceil(batch);
        let steps = epochs.saturating_mul(epoch_steps).min(self.max_steps);
        let memory = Bytes(runner.session.measured().peak_bytes);
        let mut fit = Fit {
            trainer: self,
            callbacks,
            job,
            optimizer,
            runner: Some(runner),
            report,
            state,
            batch,
            epoch_len,
            epoch_steps,
            started: Instant::now(),
            progress: Progress { epochs, steps, memory, ..Progress::default() },
        };
        let (interrupted, mut evaluation) = fit.epochs(train, test)?;

        if self.optimizer.averages() {
            let weights = fit.final_weights()?;
            self.model
                .values()
                .zip(weights)
                .try_for_each(|((_, value), (_, average))| param::set_values(value, &average))?;
            fit.runner().session.load_parameters()?;
        }
        if fit.state.restore_best(&self.model)? {
            fit.runner().session.load_parameters()?;
            evaluation = None;
        }
        if !interrupted && evaluation.is_none() {
            evaluation = test.map(|test| fit.runner().evaluate(test, self.keep())).transpose()?;
        }
        let report = fit.finished_report();
        // The rest was trained around the frozen weights, so no later seed may draw them anew.
        let mut frozen = self.model.parameters().iter().filter(|parameter| !parameter.is_trainable());
        frozen.try_for_each(|parameter| param::set_values(parameter, &param::values(parameter)?))?;
        let model = self.model.clone();
        let test = evaluation.as_ref().map(|tested| tested.metrics);
        let Tested { outputs: test_outputs, answers, .. } = evaluation.unwrap_or_default();
        let mut options = self.options.clone();
        options.plan.device = Some(fit.job.device);
        options.plan.ranks = Ranks::default();
        Ok(Trained { model, report, state: fit.state, test, test_outputs, interrupted, answers, options })
    }

    /// What the last evaluation keeps.
    fn keep(&self) -> Keep {
        if self.keeps_outputs { Keep::Outputs } else { Keep::Answers }
    }

    /// The state to resume, if it suits this run, or else a fresh one.
    fn starting_state(&self, samples: usize, batch: usize) -> Result<TrainingState> {
        let settings = [
            ("number of training samples", samples.to_string()),
            ("batch size", batch.to_string()),
            ("optimizer", self.optimizer.name()),
            ("seed", self.seed.unwrap_or(0).to_string()),
            ("shuffle", self.shuffle.to_string()),
        ];
        let settings = Vec::from(settings.map(|(name, value)| (name.to_owned(), value)));
        let resumed = if self.is_lean { lock(&self.resume).take() } else { lock(&self.resume).clone() };
        let Some(state) = resumed else {
            self.seed.into_iter().for_each(|seed| self.model.christen(seed));
            return Ok(TrainingState { settings, ..TrainingState::default() });
        };
        for ((name, now), (_, then)) in settings.iter().zip(&state.settings) {
            ensure!(now == then, Invalid, "cannot resume: the {name} was {then}, but is now {now}");
        }
        let ours = self.model.values().map(|(name, value)| (name, value.shape().iter().product::<usize>()));
        let same = ours.eq(state.weights.iter().map(|(name, values)| (name, values.count())));
        ensure!(same, Invalid, "cannot resume: the checkpoint holds the weights of another model");
        Ok(state)
    }

    /// Numbers below a bound, one for each counter.
    fn draws(&self, stream: Stream, epoch: usize) -> impl Fn(u64, usize) -> usize {
        let [low, high] = stream.key(self.seed.unwrap_or(0), epoch).map(u64::from);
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

    pub(super) fn turn<'s>(&self, samples: &'s [u32], step: usize, rate_factor: f64) -> Turn<'s> {
        let key = Stream::Draws.key(self.seed.unwrap_or(0), step);
        Turn { samples, key, rate_factor }
    }
}

const BETWEEN_PLANS: &str = "the optimizer's state, which passed from one plan to the next";
const OPEN: &str = "a run ends if its next plan cannot be opened";

impl Fit<'_, '_> {
    /// Whether the stop flag ended them, and the last evaluation if it kept what the result needs.
    fn epochs(&mut self, train: &Split, test: Option<&Split>) -> Result<(bool, Option<Tested>)> {
        let ranks = self.trainer.ranks();
        self.take_in_changes(train, test)?;
        if self.state.steps >= self.progress.steps || self.trainer.selection.has_stalled(&self.state) {
            self.checkpoint(true)?;
            return self.keep_state().map(|()| (false, None));
        }
        loop {
            let good_steps = Some(self.state.steps).filter(|_| !self.trainer.is_lean);
            let (epoch, evaluation) = self.epoch(train, test).map_err(|error| explain(error, good_steps))?;
            let is_done = self.state.steps == self.progress.steps;
            let interrupted = !is_done && (!epoch.complete || ranks.any(self.trainer.stop.load(Ordering::Relaxed))?);
            self.state.add_epoch(epoch.clone());
            if self.trainer.selection.keeps_this_epoch(&mut self.state) {
                self.state.best.clear();
                self.state.best = self.final_weights()?;
            }
            let is_over = is_done || interrupted || self.trainer.selection.has_stalled(&self.state);
            self.checkpoint(is_over)?;
            let callback = self.callbacks.epoch.as_mut().filter(|_| is_done || epoch.complete);
            if ranks.any(callback.is_some_and(|callback| callback(&epoch).is_break()))? || is_over {
                self.keep_state()?;
                return Ok((interrupted, evaluation.filter(|_| is_done)));
            }
            self.take_in_changes(train, test)?;
        }
    }

    fn runner(&mut self) -> &mut Runner {
        self.runner.as_mut().expect(OPEN)
    }

    /// Follows what a callback has done: new weights are copied in, and freezing or a new mode takes a new plan.
    fn take_in_changes(&mut self, train: &Split, test: Option<&Split>) -> Result<()> {
        let ranks = self.trainer.ranks();
        let session = &mut self.runner().session;
        session.load_parameters()?;
        let change = session.plan().broken_assumption().map(str::to_owned);
        ranks::agree(ranks, &[("what has been changed", change.clone().unwrap_or("nothing".into()))])?;
        let Some(change) = change else { return Ok(()) };
        session.store_parameters(param::is_state)?;
        self.report = self.finished_report();
        self.runner = None;
        let mut job = self.job.anew();
        job.training = job.training.map(|training| Training { may_rest: true, ..training });
        let planned = job.plan()?;
        ensure!(job.epoch_len() == self.epoch_len, Invalid, "{change} has changed, and with it the steps in an epoch");
        // The run's report is that of its largest plan.
        if planned.plan.peak_bytes() > self.report.peak_bytes {
            let notes = std::mem::replace(&mut self.report, job.report(&planned)).notes;
            self.report.notes.splice(..0, notes.into_iter().filter(|note| !note.starts_with("To meet the budget")));
        }
        self.report.host.retain(|row| row.name != BETWEEN_PLANS);
        self.report.host.extend(rows([(BETWEEN_PLANS, job.state_bytes())]));
        self.report.notes.push(format!("After step {}, a new plan was made: {change} had changed.", self.state.steps));
        self.runner = Some(Runner::open(&job, planned, [Some(train), test])?);
        Ok(())
    }

    fn finished_report(&mut self) -> MemoryReport {
        let mut report = std::mem::take(&mut self.report);
        if report.measured.is_none() {
            measure(&self.runner().session, &mut report);
        }
        report
    }

    /// Trains to the end of the epoch under way, or until told to stop, and leaves the weights in the model.
    fn epoch(&mut self, train: &Split, test: Option<&Split>) -> Result<(Epoch, Option<Tested>)> {
        let (index, began) = (self.state.steps / self.epoch_steps, Instant::now());
        let end = self.progress.steps.min((index + 1) * self.epoch_steps);
        let train = self.train(train, index, end)?;
        let steps = self.state.steps;

        let test = test.filter(|_| steps == end);
        let keep = if end == self.progress.steps { self.trainer.keep() } else { Keep::Nothing };
        let evaluation = test.map(|test| self.evaluate(test, keep)).transpose()?;
        let test = evaluation.as_ref().map(|tested| tested.metrics);
        if let Some(Metrics { loss, .. }) = test {
            ensure!(loss.is_finite(), Diverged, "the loss on the test data is {loss} after step {steps}");
        }
        self.runner().store()?;
        let learning_rate = self.trainer.optimizer.learning_rate() * self.rate_factor(steps - 1)?;
        let (complete, seconds) = (steps.is_multiple_of(self.epoch_steps), began.elapsed().as_secs_f64());
        Ok((Epoch { number: index + 1, steps, complete, train, test, learning_rate, seconds }, evaluation))
    }

    fn rate_factor(&self, step: usize) -> Result<f64> {
        self.trainer.pace.factor(step, self.epoch_steps, self.progress.epochs)
    }

    /// With the running average of the weights, if the optimizer keeps one.
    fn evaluate(&mut self, test: &Split, keep: Keep) -> Result<Tested> {
        let optimizer = self.optimizer.borrow();
        let parameters = self.trainer.model.parameters();
        let pairs: Vec<_> = parameters.iter().filter_map(|it| Some((it, optimizer.average_of(it)?))).collect();
        let runner = self.runner();
        let mut weights = Vec::new();
        for (weight, average) in pairs {
            let average = runner.session.values_of(average)?;
            weights.push((weight, runner.session.values_of(weight)?.held()?.into()));
            runner.session.substitute(weight, &average)?;
        }
        let evaluation = runner.evaluate(test, keep)?;
        weights.iter().try_for_each(|(weight, values)| runner.session.substitute(weight, values).map(drop))?;
        Ok(evaluation)
    }

    /// The model's values as the run would leave them now.
    fn final_weights(&self) -> Result<Vec<(String, Floats)>> {
        let session = &self.runner.as_ref().expect(OPEN).session;
        let optimizer = self.optimizer.borrow();
        let values = |value: &Param| match optimizer.average_of(value) {
            Some(average) => session.values_of(average)?.held().map(Floats::from),
            None => param::values(value),
        };
        self.trainer.model.values().map(|(name, value)| Ok((name.clone(), values(value)?))).collect()
    }

    /// Runs the steps of epoch `index` that come before step `end`, and tells the callback how they go.
    fn train(&mut self, split: &Split, index: usize, end: usize) -> Result<Metrics> {
        let factors = (self.state.steps..end).map(|step| self.rate_factor(step)).collect::<Result<Vec<_>>>()?;
        let ports = self.runner().ports.clone();
        let Self { trainer, callbacks, runner, state, batch, epoch_len, epoch_steps, started, progress, .. } = self;
        let runner = runner.as_mut().expect(OPEN);
        trainer.agree_on_epoch(runner.session.plan(), &factors)?;
        let order = trainer.order(split.len(), index);
        let batches = order[..*epoch_len].chunks(*batch).skip(state.steps % *epoch_steps);
        let steps = batches
            .zip(state.steps..)
            .zip(factors)
            .map(|((samples, step), factor)| trainer.turn(samples, step, factor));

        let earlier = state.totals[2] as usize;
        let mut tell = |totals: Totals| -> Result<Metrics> {
            let metrics @ Metrics { loss, accuracy, samples: seen } = totals.metrics(ports.scoring);
            let (step, samples) = (index * *epoch_steps + seen.div_ceil(*batch), progress.samples + seen - earlier);
            ensure!(loss.is_finite(), Diverged, "the loss became {loss} by step {step}, in epoch {}", index + 1);
            let samples_per_second = samples as f64 / started.elapsed().as_secs_f64();
            let now = Progress { epoch: index + 1, step, samples, samples_per_second, loss, accuracy, ..*progress };
            callbacks.progress.iter_mut().filter(|_| seen > 0).for_each(|callback| callback(&now));
            Ok(metrics)
        };
        let ranks = trainer.ranks();
        let mut latest = if ranks.is_first() { Totals::saved_in(state)? } else { Totals::default() };
        runner.set_totals(latest)?;
        // Each poll brings what the one before asked for, so the epoch's first is stale.
        let (mut polled, mut is_stale) = (Instant::now(), true);
        runner.train(split, steps, trainer.augmentation(index), |session: &mut Session| {
            state.steps += 1;
            let own = match trainer.stop.load(Ordering::Relaxed) {
                true => STOP,
                false if polled.elapsed() >= POLL => LOOK,
                false => GO_ON,
            };
            let decision = ranks::largest(ranks, "the end of a step", own)?;
            if decision == LOOK {
                polled = Instant::now();
                let fresh = session.poll(ports.totals)?.filter(|_| !std::mem::take(&mut is_stale));
                if ranks.any(fresh.is_some())? {
                    latest = fresh.map_or(latest, Totals::from);
                    tell(latest.of_all(ranks)?)?;
                }
            }
            Ok(decision != STOP)
        })?;
        let totals = runner.totals()?;
        let metrics = tell(totals)?;
        progress.samples += metrics.samples - earlier;
        if state.steps.is_multiple_of(*epoch_steps) { Totals::default() } else { totals }.save_in(state);
        Ok(metrics)
    }

    /// Lends the state to the callback, with the values where they lie.
    fn checkpoint(&mut self, is_last: bool) -> Result<()> {
        let Some(callback) = &mut self.callbacks.checkpoint else { return Ok(()) };
        let session = &self.runner.as_ref().expect(OPEN).session;
        self.state.point_to(&self.trainer.model, &self.optimizer.borrow(), session)?;
        let outcome = callback(&self.state, is_last);
        self.state.weights.clear();
        self.state.moments.clear();
        outcome
    }

    /// Gives the state values of its own, for the result.
    fn keep_state(&mut self) -> Result<()> {
        if !self.trainer.is_lean {
            let session = &self.runner.as_ref().expect(OPEN).session;
            self.state.point_to(&self.trainer.model, &self.optimizer.borrow(), session)?;
            self.state = std::mem::take(&mut self.state).held()?;
        }
        Ok(())
    }
}

/// `good_steps` are those of the weights that the model is left with, if the caller has any use for them.
fn explain(error: Error, good_steps: Option<usize>) -> Error {
    let kept = good_steps.map(|steps| format!(" The weights of step {steps} are kept.")).unwrap_or_default();
    match error.kind() {
        ErrorKind::Diverged => error!(
            Diverged,
            "training has diverged: {error}.{kept} Try a lower learning rate or gradient clipping, and check the data \
             for values that are not finite"
        ),
        _ => error,
    }
}
