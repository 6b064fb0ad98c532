//! The planned step. `work` is what any loop gives the planner, `budget` chooses a plan, and [`Step`] is the public
//! form.

/// The options of every plan, as methods on a type with a `plan_options` method.
macro_rules! plan_options {
    () => {
        /// Where to run; [`Device::auto`](tare_core::Device::auto) by default, or for a step that is planned from
        /// tensors, where they are. Planning does not open it.
        pub fn device(mut self, device: tare_core::Device) -> Self {
            self.plan_options().device = Some(device);
            self
        }

        /// The GPU's arithmetic; `Tf32` by default.
        pub fn precision(mut self, precision: tare_core::Precision) -> Self {
            self.plan_options().precision = precision;
            self
        }

        /// A hard limit on the plan. The planner meets it and notes how in the report, or refuses before anything is
        /// allocated.
        pub fn memory_budget(mut self, budget: tare_core::Bytes) -> Self {
            self.plan_options().budget = Some(budget);
            self
        }

        /// Whether every convolution takes the general path, im2col and a matrix product, rather than a fast one.
        pub fn im2col(mut self, im2col: bool) -> Self {
            self.plan_options().im2col = im2col;
            self
        }
    };
}
pub(crate) use plan_options;

pub(crate) mod budget;
mod builder;
mod closure;
pub(crate) mod describe;
mod guard;
pub(crate) mod programs;
mod scalar;
mod shapes;
pub(crate) mod sharing;
mod state;
pub(crate) mod work;

use std::collections::HashMap;
use std::fmt;

use tare_core::plan::MemoryReport;
use tare_core::{Augment, DType, Device, Result, Session, Tensor, ensure, error, ranks, trace};

pub use builder::StepBuilder;
use closure::Ports;
use guard::Guard;
use programs::{Stage, Stream};
pub use scalar::Scalar;
pub use shapes::InputShapes;
use work::Planned;

/// Any loop body, planned: its memory is known beforehand and taken once, and on a GPU it is one CUDA graph.
///
/// The closure is ordinary tensor code, with any number of inputs, results, models, backward passes and optimizer
/// steps. It is called a few times to record it, and never by [`run`](Self::run). So it cannot read values, and must do
/// the same each time; what breaks that rule is an error.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::{*, data::*}; }
/// use tare::{Adam, Flatten, Linear, Mnist, Model, Sequential, Step, Tensor};
///
/// let data = Mnist::sample()?;
/// let model = Model::new(Sequential::new().push(Flatten).push(Linear::new(784, 10)));
/// let mut optimizer = Adam::new(0.01);
/// let mut step = Step::new(data.batch_shapes(128), |batch| {
///     let noise = (Tensor::randn(batch[0].shape(), batch[0].device())? * 0.1)?;
///     let loss = model.forward(&(&batch[0] + noise)?)?.cross_entropy(&batch[1], 0.0)?;
///     optimizer.minimize(&loss, &model)?;
///     Ok([loss])
/// })?;
/// println!("{}", step.report()); // layer by layer, before anything is allocated
/// for batch in data.batches(128).shuffle(1) {
///     step.run(&batch?)?;
/// }
/// assert!(step.results()?[0].item()? < 1.0);
/// # Ok::<(), tare::Error>(())
/// ```
pub struct Step {
    settings: StepBuilder,
    planned: Planned<Ports>,
    shapes: InputShapes,
    device: Device,
    report: MemoryReport,
    steps: usize,
    /// From the first run on: the memory, and the guards.
    open: Option<(Session, Guards)>,
    last: Option<LastRun>,
}

/// For each batch size, a guard for each input. An index into the batch itself has another limit at each size.
type Guards = HashMap<usize, Vec<Guard>>;

struct LastRun {
    batch: usize,
    /// For each result that comes in pieces, the bits of all of them.
    gathered: Vec<Vec<u32>>,
}

impl Step {
    /// Records and plans `step`, which is given a tensor for each of the inputs, and returns its results. Nothing is
    /// allocated until the first run.
    pub fn new<Results: IntoIterator<Item = Tensor>>(
        inputs: impl Into<InputShapes>,
        step: impl FnMut(&[Tensor]) -> Result<Results>,
    ) -> Result<Self> {
        Self::builder().build(inputs, step)
    }

    /// For a step with a device, a precision, a budget or a seed of its own.
    pub fn builder() -> StepBuilder {
        StepBuilder::default()
    }

    /// Its memory, layer by layer; and once it has run, what was measured.
    pub fn report(&self) -> MemoryReport {
        let mut report = self.report.clone();
        self.open.iter().for_each(|(session, _)| describe::measure(session, &mut report));
        report
    }

    /// The runs so far, those before a [`resume`](Self::resume) included.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// Runs it on inputs from any device. On a GPU this does not wait for the work.
    ///
    /// It starts from the parameters, learning rates and [`Scalar`]s as they are now, and its models hold the new
    /// weights afterwards. If a parameter has been frozen or a model's mode changed since it was recorded, that is an
    /// error.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<()> {
        ensure!(!trace::is_recording(), Invalid, "a step cannot run inside another that is being recorded");
        let batch = self.shapes.size_of(inputs)?;
        if let Some(what) = self.planned.plan.broken_assumption() {
            return Err(error!(Invalid, "{what} has changed since the step was planned; change it back, or plan anew"));
        }
        self.agree_on_run(inputs, batch)?;
        let open = self.open.take().map_or_else(|| self.take_memory(), Ok)?;
        let (session, guards) = self.open.insert(open);
        let ports = &self.planned.ports;
        let samples: Vec<_> = (0..batch as u32).collect();
        let runs = ports.programs.runs(&samples, Stream::Draws.key(self.settings.seed, self.steps), 1.0);
        let parts =
            runs.iter().map(|(row, _)| part_of(inputs, &self.shapes, row.samples)).collect::<Result<Vec<_>>>()?;
        for (input, (tensor, guard)) in inputs.iter().zip(guards.get_mut(&batch).into_iter().flatten()).enumerate() {
            let rows = self.shapes.has_rows(input).then(|| ports.programs.largest());
            guard.check(tensor, rows).map_err(|error| error.context(format!("input {input}")))?;
        }

        self.last = None;
        let mut gathered = vec![Vec::new(); ports.results.len()];
        for ((row, stage), part) in runs.into_iter().zip(parts) {
            part.iter().zip(&ports.inputs).try_for_each(|(tensor, &cell)| session.send(cell, tensor))?;
            session.enqueue(&[row], |_, sample| (sample, Augment::default()))?;
            if stage == Stage::Last {
                session.run_on_parameters(row.program)?;
            } else {
                session.load_parameters()?;
                session.run(row.program)?;
            }
            let forms = ports.result_forms.get(&row.samples.len());
            let forms = forms.filter(|_| stage != Stage::Prelude && row.control.share > 0.0).into_iter().flatten();
            for (result, form) in forms.enumerate().filter(|&(result, _)| ports.in_pieces[result]) {
                gathered[result].extend(session.read::<u32>(ports.results[result], form.count())?);
            }
        }
        // Now rather than in `results`, which one rank may call alone.
        for (bits, _) in gathered.iter_mut().zip(&ports.in_pieces).filter(|(_, in_pieces)| **in_pieces) {
            *bits = ranks::gather(&self.settings.options.ranks, std::mem::take(bits))?.concat();
        }
        self.last = Some(LastRun { batch, gathered });
        self.steps += 1;
        Ok(())
    }

    /// What the closure returns, for the last run, on the CPU. This waits for that run.
    pub fn results(&self) -> Result<Vec<Tensor>> {
        let ran = self.open.as_ref().zip(self.last.as_ref());
        let ((session, _), last) = ran.ok_or_else(|| error!(Invalid, "the step has no results until it has run"))?;
        let ports = &self.planned.ports;
        let size = if ports.result_forms.contains_key(&last.batch) { last.batch } else { ports.programs.largest() };
        let mut results = Vec::new();
        for (result, form) in ports.result_forms[&size].iter().enumerate() {
            let mut shape = form.shape.clone();
            let bits = if ports.in_pieces[result] {
                shape[0] = shape[0] / size * last.batch;
                last.gathered[result].clone()
            } else {
                session.read(ports.results[result], form.count())?
            };
            results.push(match form.dtype {
                DType::U32 => Tensor::from_indices(&bits, &shape, Device::cpu())?,
                _ => Tensor::new(bytemuck::cast_slice(&bits), &shape, Device::cpu())?,
            });
        }
        Ok(results)
    }

    /// Refuses ranks that are not about to do the same. What is slow to compare is compared at the first run alone.
    fn agree_on_run(&self, inputs: &[Tensor], batch: usize) -> Result<()> {
        if self.settings.options.ranks.count() == 1 {
            return Ok(());
        }
        let Planned { plan, ports, .. } = &self.planned;
        let mut facts = vec![
            ("the batch size", batch.to_string()),
            ("the seed", self.settings.seed.to_string()),
            ("the number of runs", self.steps.to_string()),
            ("a learning rate or a `Scalar`", sharing::checksum([Ok(plan.numbers().into())])?),
        ];
        if self.last.is_none() {
            self.settings.options.agree_on(self.device, plan)?;
            let numbers = |input: &Tensor| match input.dtype() {
                DType::U32 => input.to_indices().map(bytemuck::cast_vec),
                _ => input.to_vec(),
            };
            let weights = ports.used.iter().map(|used| tare_core::param::values(&used.parameter));
            facts.push(("the weights", sharing::checksum(weights)?));
            let inputs = inputs.iter().map(|input| numbers(input).map(Into::into));
            facts.push(("the inputs, which must be the whole batch", sharing::checksum(inputs)?));
        }
        ranks::agree(&self.settings.options.ranks, &facts)
    }

    fn take_memory(&self) -> Result<(Session, Guards)> {
        let plan = &self.planned.plan;
        describe::no_room(plan, self.device, self.shapes.batch(), |_| String::new())?;
        let ports = &self.planned.ports;
        let mut guards = Guards::new();
        for batch in self.shapes.sizes() {
            let samples: Vec<_> = (0..batch as u32).collect();
            let runs = ports.programs.runs(&samples, [0; 2], 1.0);
            let limits = plan.index_limits(|program| runs.iter().any(|(row, _)| row.program == program))?;
            guards.insert(batch, ports.inputs.iter().map(|&cell| Guard::new(limits[cell].clone())).collect());
        }
        Ok((Session::open(plan.clone(), self.settings.options.checking)?, guards))
    }
}

/// What one micro-batch takes of each input; nothing, for the run that ends a split step.
fn part_of(inputs: &[Tensor], shapes: &InputShapes, samples: &[u32]) -> Result<Vec<Tensor>> {
    let Some(&first) = samples.first() else { return Ok(Vec::new()) };
    let part = |(input, tensor): (usize, &Tensor)| match shapes.has_rows(input) && tensor.shape()[0] > samples.len() {
        true => tensor.detach().narrow(0, first as usize, samples.len()),
        false => Ok(tensor.clone()),
    };
    inputs.iter().enumerate().map(part).collect()
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step(on {}, after {} runs)", shapes::list(&self.shapes.forms), self.steps)
    }
}
