//! The training loop.

use std::cell::RefCell;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tare_core::plan::MemoryReport;
use tare_core::{Bytes, Error, ErrorKind, Floats, Param, Ranks, Result, Session, ensure, error, lock, param, ranks};

use super::job::{Job, Ports};
use super::runner::{Runner, Tested};
use super::totals::Totals;
use super::trainer::Callbacks;
use super::{Epoch, Metrics, Progress, Trained, Trainer, TrainingState};
use crate::Optimizer;
use crate::data::{self, Dataset, Split};
use crate::step::describe::{SAVING, measure, rows};
use crate::step::work::Work;

/// The time between looks at the running totals.
const POLL: Duration = Duration::from_millis(100);

/// What a rank wants after a step. The largest counts for all.
const GO_ON: i64 = 0;
const LOOK: i64 = 1;
const STOP: i64 = 2;

const BETWEEN_PLANS: &str = "the optimizer's state, which passed from one plan to the next";

/// A call to `fit` that is under way.
struct Fit<'t, 'a> {
    trainer: &'t Trainer<'a>,
    callbacks: &'t mut Callbacks<'a>,
    work: Work<'t, Job<'t>>,
    test: Option<&'t Split>,
    optimizer: &'t RefCell<Optimizer>,
    runner: Runner,
    report: MemoryReport,
    state: TrainingState,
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
        let optimizer = &self.fresh_optimizer()?;
        let work = self.job(data, optimizer)?.into_work()?;
        let planned = work.plan()?;
        let mut report = work.report(&planned);
        report.notes.extend_from_slice(data.notes());
        report.notes.extend(self.note_on_being_alone());
        let mut state = self.starting_state(data.train_len(), work.batch)?;
        self.agree_on_run(data, epochs, &state)?;
        self.check_selection(data.test_len(), &state)?;
        let mut runner = Runner::open(&work, planned)?;
        state.restore(&self.model, &mut optimizer.borrow_mut(), &mut runner.session)?;
        self.model.about.set(data.describe(self.model.description())?);

        let callbacks = &mut *lock(&self.callbacks);
        if !self.ranks().is_first() {
            *callbacks = Callbacks { epoch: callbacks.epoch.take(), ..Callbacks::default() };
        }
        callbacks.start.iter_mut().for_each(|callback| callback(&report));
        let steps = epochs.saturating_mul(work.epoch_steps()).min(self.max_steps);
        let memory = Bytes(runner.session.measured().peak_bytes);
        let progress = Progress { epochs, steps, memory, ..Progress::default() };
        let test = data::test_split(data);
        let started = Instant::now();
        Fit { trainer: self, callbacks, work, test, optimizer, runner, report, state, started, progress }.run()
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
}

impl Fit<'_, '_> {
    fn run(mut self) -> Result<Trained> {
        let trainer = self.trainer;
        let ranks = trainer.ranks();
        self = self.take_in_changes()?;
        if self.state.steps >= self.progress.steps || trainer.has_stalled(&self.state) {
            self.checkpoint(true)?;
            return self.finish(false, None);
        }
        loop {
            let good_steps = Some(self.state.steps).filter(|_| !trainer.is_lean);
            let (epoch, tested) = self.epoch().map_err(|error| explain(error, good_steps))?;
            let is_done = self.state.steps == self.progress.steps;
            let interrupted = !is_done && (!epoch.complete || ranks.any(trainer.stop.load(Ordering::Relaxed))?);
            self.state.add_epoch(epoch.clone());
            if trainer.keeps_this_epoch(&mut self.state) {
                self.state.best.clear();
                self.state.best = self.final_weights()?;
            }
            let is_over = is_done || interrupted || trainer.has_stalled(&self.state);
            self.checkpoint(is_over)?;
            let callback = self.callbacks.epoch.as_mut().filter(|_| is_done || epoch.complete);
            if ranks.any(callback.is_some_and(|callback| callback(&epoch).is_break()))? || is_over {
                return self.finish(interrupted, tested.filter(|_| is_done));
            }
            self = self.take_in_changes()?;
        }
    }

    /// Leaves the final weights in the model. `tested` is the last evaluation, if that kept what the result needs.
    fn finish(mut self, interrupted: bool, mut tested: Option<Tested>) -> Result<Trained> {
        let model = self.trainer.model.clone();
        if !self.trainer.is_lean {
            self.state.point_to(&model, &self.optimizer.borrow(), &self.runner.session)?;
            self.state = self.state.held()?;
        }
        if self.trainer.optimizer.averages() {
            model.set_values(self.final_weights()?)?;
            self.runner.session.load_parameters()?;
        }
        if let Some(best) = self.state.earlier_best() {
            model.set_values(best)?;
            self.runner.session.load_parameters()?;
            tested = None;
        }
        if !interrupted && tested.is_none() {
            tested = self.test.map(|test| self.evaluate_in_full(test)).transpose()?;
        }
        self.measure();
        // The rest was trained around the frozen weights, so no later seed may draw them anew.
        let mut frozen = model.parameters().iter().filter(|parameter| !parameter.is_trainable());
        frozen.try_for_each(|parameter| param::set_values(parameter, &param::values(parameter)?))?;
        let test = tested.as_ref().map(|tested| tested.metrics);
        let Tested { outputs: test_outputs, answers, .. } = tested.unwrap_or_default();
        let mut options = self.trainer.options.clone();
        options.plan.device = Some(self.work.device);
        options.plan.ranks = Ranks::default();
        Ok(Trained { model, report: self.report, state: self.state, test, test_outputs, interrupted, answers, options })
    }

    /// Follows what a callback has done: new weights are copied in, and freezing or a new mode takes a new plan.
    fn take_in_changes(mut self) -> Result<Self> {
        let session = &mut self.runner.session;
        session.load_parameters()?;
        let change = session.plan().broken_assumption().map(str::to_owned);
        ranks::agree(self.trainer.ranks(), &[("what has been changed", change.clone().unwrap_or("nothing".into()))])?;
        let Some(change) = change else { return Ok(self) };
        session.store_parameters(param::is_state)?;
        self.measure();
        drop(self.runner);
        let mut work = self.work.with_batch(self.work.batch);
        work.body.training.iter_mut().for_each(|training| training.may_rest = true);
        let planned = work.plan()?;
        let is_as_long = work.epoch_len() == self.work.epoch_len();
        ensure!(is_as_long, Invalid, "{change} has changed, and with it the steps in an epoch");
        // The run's report is that of its largest plan.
        if planned.plan.peak_bytes() > self.report.peak_bytes {
            let notes = std::mem::replace(&mut self.report, work.report(&planned)).notes;
            self.report.notes.splice(..0, notes.into_iter().filter(|note| !note.starts_with(SAVING)));
        }
        self.report.host.retain(|row| row.name != BETWEEN_PLANS);
        self.report.host.extend(rows([(BETWEEN_PLANS, work.state_bytes())]));
        self.report.notes.push(format!("After step {}, a new plan was made: {change} had changed.", self.state.steps));
        Ok(Self { runner: Runner::open(&work, planned)?, ..self })
    }

    /// Adds what the plan has taken to the report, unless that is of an earlier plan.
    fn measure(&mut self) {
        if self.report.measured.is_none() {
            measure(&self.runner.session, &mut self.report);
        }
    }

    /// Trains to the end of the epoch under way, or until told to stop, and leaves the weights in the model.
    fn epoch(&mut self) -> Result<(Epoch, Option<Tested>)> {
        let began = Instant::now();
        let epoch_steps = self.work.epoch_steps();
        let index = self.state.steps / epoch_steps;
        let end = self.progress.steps.min((index + 1) * epoch_steps);
        let train = self.train(index, end)?;
        let steps = self.state.steps;

        let tested = self.test.filter(|_| steps == end).map(|test| self.evaluate(test)).transpose()?;
        let test = tested.as_ref().map(|tested| tested.metrics);
        if let Some(Metrics { loss, .. }) = test {
            ensure!(loss.is_finite(), Diverged, "the loss on the test data is {loss} after step {steps}");
        }
        self.runner.session.store_parameters(|parameter| !param::is_state(parameter))?;
        let learning_rate = self.trainer.optimizer.learning_rate() * self.rate_factor(steps - 1)?;
        let complete = steps.is_multiple_of(epoch_steps);
        let seconds = began.elapsed().as_secs_f64();
        Ok((Epoch { number: index + 1, steps, complete, train, test, learning_rate, seconds }, tested))
    }

    fn rate_factor(&self, step: usize) -> Result<f64> {
        self.trainer.pace.factor(step, self.work.epoch_steps(), self.progress.epochs)
    }

    /// With the running average of the weights, if the optimizer keeps one; and in full after the last step.
    fn evaluate(&mut self, test: &Split) -> Result<Tested> {
        let session = &mut self.runner.session;
        let mut set_aside = Vec::new();
        for weight in self.trainer.model.parameters() {
            let Some(average) = self.optimizer.borrow().average_of(weight).cloned() else { continue };
            set_aside.push((weight, session.values_of(weight)?.held()?.into()));
            session.substitute(weight, &session.values_of(&average)?)?;
        }
        let is_last = self.state.steps == self.progress.steps;
        let tested = if is_last { self.evaluate_in_full(test) } else { self.runner.score(test) }?;
        set_aside.iter().try_for_each(|(weight, values)| self.runner.session.substitute(weight, values).map(drop))?;
        Ok(tested)
    }

    /// With what the result has of a classifier.
    fn evaluate_in_full(&mut self, test: &Split) -> Result<Tested> {
        let labels = if self.runner.ports.outputs.is_some() { test.labels()? } else { None };
        self.runner.evaluate(test, labels.as_deref(), self.trainer.keeps_outputs)
    }

    /// The model's values as the run would leave them now.
    fn final_weights(&self) -> Result<Vec<(String, Floats)>> {
        let values = |value: &Param| match self.optimizer.borrow().average_of(value) {
            Some(average) => self.runner.session.values_of(average)?.held().map(Floats::from),
            None => param::values(value),
        };
        self.trainer.model.values().map(|(name, value)| Ok((name.clone(), values(value)?))).collect()
    }

    /// Runs the steps of epoch `index` that come before step `end`, and tells the callback how they go.
    fn train(&mut self, index: usize, end: usize) -> Result<Metrics> {
        let factors = (self.state.steps..end).map(|step| self.rate_factor(step)).collect::<Result<Vec<_>>>()?;
        let Self { trainer, callbacks, work, runner, state, started, progress, .. } = self;
        let Ports { totals: totals_cell, scoring, .. } = *runner.ports;
        trainer.agree_on_epoch(runner.session.plan(), &factors)?;
        let first_step = index * work.epoch_steps();
        let order = trainer.order(work.train_len(), index);
        let batches = order[..work.epoch_len()].chunks(work.batch).zip(first_step..).skip(state.steps - first_step);
        let turns = batches.zip(factors).map(|((samples, step), factor)| trainer.turn(samples, step, factor));

        let earlier = state.totals[2] as usize;
        let mut tell = |totals: Totals| -> Result<Metrics> {
            let metrics @ Metrics { loss, accuracy, samples: seen } = totals.metrics(scoring);
            let step = first_step + seen.div_ceil(work.batch);
            ensure!(loss.is_finite(), Diverged, "the loss became {loss} by step {step}, in epoch {}", index + 1);
            let samples = progress.samples + seen - earlier;
            let samples_per_second = samples as f64 / started.elapsed().as_secs_f64();
            let now = Progress { epoch: index + 1, step, samples, samples_per_second, loss, accuracy, ..*progress };
            callbacks.progress.iter_mut().filter(|_| seen > 0).for_each(|callback| callback(&now));
            Ok(metrics)
        };
        let ranks = trainer.ranks();
        let mut latest = if ranks.is_first() { Totals::saved_in(state)? } else { Totals::default() };
        runner.set_totals(latest)?;
        let mut polled = Instant::now();
        // Each poll brings what the one before asked for, so the epoch's first is stale.
        let mut is_stale = true;
        runner.train(work.body.data, turns, trainer.augmentation(index), |session: &mut Session| {
            state.steps += 1;
            let own = match trainer.stop.load(Ordering::Relaxed) {
                true => STOP,
                false if polled.elapsed() >= POLL => LOOK,
                false => GO_ON,
            };
            let decision = ranks::largest(ranks, "the end of a step", own)?;
            if decision == LOOK {
                polled = Instant::now();
                let fresh = session.poll(totals_cell)?.filter(|_| !std::mem::take(&mut is_stale));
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
        if state.steps.is_multiple_of(work.epoch_steps()) { Totals::default() } else { totals }.save_in(state);
        Ok(metrics)
    }

    /// Lends the state to the callback, with the values where they lie.
    fn checkpoint(&mut self, is_last: bool) -> Result<()> {
        let Some(callback) = &mut self.callbacks.checkpoint else { return Ok(()) };
        self.state.point_to(&self.trainer.model, &self.optimizer.borrow(), &self.runner.session)?;
        let outcome = callback(&self.state, is_last);
        self.state.weights.clear();
        self.state.moments.clear();
        outcome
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
