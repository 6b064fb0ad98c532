//! The first pass. While a thread has a recorder, its operations add nodes to a graph and compute nothing.
//!
//! Whatever cannot be recorded faithfully is an error. That includes what changes from one call of the user's code to
//! the next, which `repeat` finds by comparing two calls.

mod repeat;
mod variables;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tare_kernels::Control;

use crate::array::Stored;
use crate::graph::{CellId, Form, Graph, Layer, Op, Site, Trace, ValueId};
use crate::modes::Modes;
use crate::variable::Variable;
use crate::{DType, Device, Error, Result, ambient, ensure, error};

/// One program of a [`Recorded`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program(pub(crate) usize);

/// Which run a number from the host is wanted for.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The steps that are prepared before it, but have not started.
    pub steps_ahead: u64,
    /// What a schedule multiplies learning rates by.
    pub rate_factor: f64,
}

impl Timing {
    /// The next run, with no schedule.
    pub const NOW: Self = Self { steps_ahead: 0, rate_factor: 1.0 };
}

/// A number that the host works out anew for each run.
pub type Number = Arc<dyn Fn(Timing) -> f32 + Send + Sync>;

/// A trace, and what ties it to the world outside.
#[derive(Clone)]
pub struct Recorded {
    /// The graphs.
    pub trace: Trace,
    /// The device that its tensors said they were on.
    pub device: Device,
    pub(crate) ties: Ties,
}

#[derive(Clone, Default)]
pub(crate) struct Ties {
    /// In the order of their first use.
    pub variables: Vec<Bound>,
    /// One for each program.
    pub feeds: Vec<Feed>,
    pub assumptions: Vec<Assumption>,
}

#[derive(Clone)]
pub(crate) struct Bound {
    pub variable: Arc<Variable>,
    pub cell: CellId,
    /// Whether a program takes it as a starting point for gradients.
    pub watched: bool,
    /// Whether a program changes it.
    pub written: bool,
    /// Where its gradient is kept, once a program has read that.
    gradient_cell: Option<CellId>,
}

/// What the host does for each run of a program.
#[derive(Clone, Default)]
pub(crate) struct Feed {
    pub numbers: Vec<Number>,
    /// Each grows a step older, once for each time that it is here.
    pub ageing: Vec<Arc<Variable>>,
}

/// A switch that the user's code looked at, such as a model's mode.
#[derive(Clone)]
pub(crate) struct Assumption {
    pub what: String,
    pub probe: Arc<dyn Fn() -> bool + Send + Sync>,
    /// As it stood when the recording ended.
    pub was: bool,
}

pub(crate) struct Recorder {
    pub recorded: Recorded,
    open: Option<Open>,
    /// Where the graph is to run at once, the arrays that its inputs stand for.
    pub held: Option<Vec<Stored>>,
    /// The first thing that could not be recorded, by a call that cannot return an error.
    refusal: Option<Error>,
    layer_places: HashMap<String, usize>,
    /// By a variable's id, its place in the ties.
    variable_places: HashMap<u64, usize>,
    assumed: HashSet<usize>,
}

/// The program that is being recorded.
#[derive(Default)]
pub(crate) struct Open {
    /// Sets its tensors apart from those of every other.
    pub id: u64,
    pub graph: Graph,
    feed: Feed,
    random_streams: u32,
    variables: variables::Uses,
}

/// Runs `body` on this thread's recorder, if it has one. `body` must not call tensor operations.
pub(crate) fn active<T>(body: impl FnOnce(&mut Recorder) -> T) -> Option<T> {
    ambient::get::<RefCell<Recorder>>().map(|recorder| body(&mut recorder.borrow_mut()))
}

/// Whether this thread is recording a step.
pub fn is_recording() -> bool {
    active(|_| ()).is_some()
}

pub(crate) fn with<T>(body: impl FnOnce(&mut Recorder) -> Result<T>) -> Result<T> {
    active(body).unwrap_or_else(|| Err(error!(Invalid, "no step is being recorded")))
}

/// Records the cells and [`program`]s that `build` declares. It opens no device.
pub fn record<T>(device: Device, build: impl FnOnce() -> Result<T>) -> Result<(Recorded, T)> {
    ensure!(!is_recording(), Invalid, "a plan cannot be made while another step is being recorded");
    let (recorder, built) = Modes::with(|modes| *modes = Modes::INITIAL, || Recorder::new(device).run(build))?;
    let mut recorded = recorder.recorded;
    recorded.ties.assumptions.iter_mut().for_each(|it| it.was = (it.probe)());
    Ok((recorded, built))
}

/// Records `body` as one program. It is called twice, and must do the same both times. No tensor passes from one
/// program to another.
pub fn program(mut body: impl FnMut() -> Result<()>) -> Result<Program> {
    let mut once = || {
        with(|recorder| {
            recorder.begin();
            Ok(())
        })?;
        body()?;
        with(Recorder::end)
    };
    let first = once()?;
    repeat::check(&first, &once()?)?;
    with(|recorder| Ok(recorder.recorded.add_program(first.graph, first.feed)))
}

/// Fails the recording, if there is one, because `call` would act once rather than at each step.
pub fn refuse(call: &str) {
    let cause = || error!(Invalid, "{call} cannot be part of a planned step; call it between runs instead");
    active(|recorder| _ = recorder.refusal.get_or_insert_with(cause));
}

/// Notes that the recording, if there is one, holds only while `probe` gives what it does at the end. `key` is the
/// address of what it looks at, and `what` names that.
pub fn assume(key: usize, what: impl FnOnce() -> String, probe: impl Fn() -> bool + Send + Sync + 'static) {
    active(|recorder| recorder.assume(key, what, probe));
}

impl Recorded {
    pub(crate) fn add_program(&mut self, graph: Graph, feed: Feed) -> Program {
        self.trace.programs.push(graph);
        self.ties.feeds.push(feed);
        Program(self.trace.programs.len() - 1)
    }

    /// One of the programs.
    pub fn graph(&self, program: Program) -> &Graph {
        &self.trace.programs[program.0]
    }
}

impl Recorder {
    pub fn new(device: Device) -> Self {
        Self {
            recorded: Recorded { trace: Trace::default(), device, ties: Ties::default() },
            open: None,
            held: None,
            refusal: None,
            layer_places: HashMap::new(),
            variable_places: HashMap::new(),
            assumed: HashSet::new(),
        }
    }

    /// Runs `body` with this as the thread's recorder.
    pub fn run<T>(self, body: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let device = self.recorded.device;
        let shared = Rc::new(RefCell::new(self));
        let outcome = ambient::with(shared.clone(), body)?;
        Ok((shared.replace(Self::new(device)), outcome))
    }

    pub fn begin(&mut self) {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        self.open = Some(Open { id: COUNT.fetch_add(1, Ordering::Relaxed), ..Open::default() });
    }

    fn end(&mut self) -> Result<Open> {
        self.refusal.take().map_or(Ok(()), Err)?;
        let mut open = std::mem::take(self.open()?);
        self.open = None;
        self.write_variables(&mut open).map(|()| open)
    }

    pub fn open(&mut self) -> Result<&mut Open> {
        self.open.as_mut().ok_or_else(|| error!(Invalid, "an operation was recorded outside any program"))
    }

    /// Appends an operation, and gives its outputs.
    pub fn add(&mut self, op: Op, inputs: Vec<ValueId>, forms: Vec<Form>, site: &Site) -> Result<Vec<ValueId>> {
        let graph = &mut self.open()?.graph;
        let is_reached = inputs.iter().any(|&input| graph.values[input].tracked);
        let tracked = op == Op::Watch || is_reached && op.has_gradient() && Modes::current().gradients;
        let outputs = graph.add(op, inputs, forms, site);
        outputs.iter().take(1).for_each(|&first| graph.values[first].tracked = tracked);
        Ok(outputs)
    }

    /// The row of this name, which is added if it is new.
    pub fn layer(&mut self, name: &str) -> &mut Layer {
        let layers = &mut self.recorded.trace.layers;
        let place = *self.layer_places.entry(name.into()).or_insert_with(|| {
            layers.push(Layer { name: name.into(), ..Layer::default() });
            layers.len() - 1
        });
        &mut layers[place]
    }

    /// The operation that gives a number's value at each run.
    pub fn number(&mut self, number: Number) -> Result<Op> {
        let numbers = &mut self.open()?.feed.numbers;
        numbers.push(number);
        Ok(Op::Number(Control::WORDS + numbers.len() - 1))
    }

    /// The run's key, and a stream that no other draw of the program has.
    pub fn random_stream(&mut self, site: &Site) -> Result<(ValueId, u32)> {
        let open = self.open()?;
        open.random_streams += 1;
        let form = Form { shape: vec![Control::WORDS], dtype: DType::U32 };
        Ok((open.graph.add_one(Op::Key, Vec::new(), form, site), open.random_streams - 1))
    }

    fn assume(&mut self, key: usize, what: impl FnOnce() -> String, probe: impl Fn() -> bool + Send + Sync + 'static) {
        if self.assumed.insert(key) {
            self.recorded.ties.assumptions.push(Assumption { what: what(), probe: Arc::new(probe), was: false });
        }
    }
}
