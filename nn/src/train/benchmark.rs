//! Timing the training step on one batch of random pixels that is already on the device.

use std::time::Instant;

use tare_core::plan::MemoryReport;
use tare_core::{Result, lock, ranks};

use super::runner::Runner;
use super::{Trainer, TrainingState};
use crate::StepBuilder;
use crate::data::{self, Dataset};
use crate::step::describe;

const BLOCKS: usize = 7;
const BLOCK_SECONDS: f64 = 0.1;

/// What [`Inspect::benchmark`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Benchmark {
    /// The median, over several blocks of steps, of the time that one step takes.
    pub step_ms: f64,
    /// When the first step had finished.
    pub first_step: Instant,
    /// The plan, with what was measured.
    pub report: MemoryReport,
}

/// What the command line, the benchmarks and the tests ask of a trainer. It is a trait so that `tare` can leave it out.
pub trait Inspect<'a> {
    /// The plan of [`benchmark`](Self::benchmark).
    fn plan_benchmark(&self, sample: &[usize], classes: usize) -> Result<MemoryReport>;

    /// Times the very step that [`Trainer::fit`] runs, and leaves the model's weights as they were. A step limit
    /// shortens the timed blocks.
    fn benchmark(&self, sample: &[usize], classes: usize) -> Result<Benchmark>;

    /// Gives each buffer a guarded allocation of its own, and poisons it outside its planned life.
    fn checking(self, checking: bool) -> Self;

    /// For a caller that fits once and has its checkpoints on a disk. The state to resume is given up once it is read,
    /// and the result has no test outputs, and of its state only the history.
    fn lean(self) -> Self;

    /// As [`Trainer::on_checkpoint`], and it is told whether the run is known to end there.
    fn on_save(self, callback: impl FnMut(&TrainingState, bool) -> Result<()> + Send + 'a) -> Self;
}

impl<'a> Inspect<'a> for Trainer<'a> {
    fn plan_benchmark(&self, sample: &[usize], classes: usize) -> Result<MemoryReport> {
        let data = noise(self.options.batch_size, sample, classes)?;
        self.job(&data, &self.fresh_optimizer()?)?.for_benchmark()?.survey()
    }

    fn benchmark(&self, sample: &[usize], classes: usize) -> Result<Benchmark> {
        let data = noise(self.options.batch_size, sample, classes)?;
        let optimizer = self.fresh_optimizer()?;
        let work = self.job(&data, &optimizer)?.for_benchmark()?;
        let planned = work.plan()?;
        let mut report = work.report(&planned);
        let mut runner = Runner::open(&work, planned)?;

        let batch: Vec<_> = (0..work.batch as u32).collect();
        let mut done = 0;
        let mut seconds_a_step = |count: usize| -> Result<f64> {
            let steps = (done..done + count).map(|step| self.turn(&batch, step, 1.0));
            let started = Instant::now();
            runner.train(work.body.data, steps, self.augmentation(0), |_| Ok(true))?;
            work.device.synchronize()?;
            done += count;
            Ok(started.elapsed().as_secs_f64() / count as f64)
        };
        let first_step = seconds_a_step(1).map(|_| Instant::now())?;
        seconds_a_step(2)?;
        let count = ((BLOCK_SECONDS / seconds_a_step(2)?) as usize).min(self.max_steps / BLOCKS).max(1);
        let count = ranks::largest(self.ranks(), "the length of a block", count as i64)? as usize;
        let mut times = (0..BLOCKS).map(|_| seconds_a_step(count)).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        describe::measure(&runner.session, &mut report);
        Ok(Benchmark { step_ms: 1e3 * times[BLOCKS / 2], first_step, report })
    }

    fn checking(mut self, checking: bool) -> Self {
        self.options.plan.checking = checking;
        self
    }

    fn lean(self) -> Self {
        Self { is_lean: true, ..self.keep_test_outputs(false) }
    }

    fn on_save(self, callback: impl FnMut(&TrainingState, bool) -> Result<()> + Send + 'a) -> Self {
        lock(&self.callbacks).checkpoint = Some(Box::new(callback));
        self
    }
}

/// What the tests ask of a planned step.
pub trait InspectStep {
    /// As [`Inspect::checking`].
    fn checking(self, checking: bool) -> Self;

    /// Whether the graph is rewritten, as it is by default.
    fn rewrites(self, rewrites: bool) -> Self;
}

impl InspectStep for StepBuilder {
    fn checking(mut self, checking: bool) -> Self {
        self.plan_options().checking = checking;
        self
    }

    fn rewrites(mut self, rewrites: bool) -> Self {
        self.plan_options().plain = !rewrites;
        self
    }
}

fn noise(batch: usize, sample: &[usize], classes: usize) -> Result<Dataset> {
    data::random(batch.max(1), sample, classes, 0).map_err(|error| error.context(format!("a batch of {batch}")))
}
