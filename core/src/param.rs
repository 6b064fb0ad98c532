//! The tensors that a model owns and training changes.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::eager::{Eager, Origin, Tape};
use crate::graph::CellId;
use crate::init::named_seed;
use crate::layout::checked_len;
use crate::modes::{Modes, UNOWNED};
use crate::record::{self, Recorded, Timing};
use crate::tensor::NO_VALUES;
use crate::variable::{Kind, Values, Variable};
use crate::{Device, Floats, Init, Result, Tensor, ensure, trace};

/// A model's weight, or a buffer such as a running mean. Clones share it.
///
/// Making one records its shape and takes no memory. Its values are drawn on first use, from the model's seed and the
/// parameter's name, and move to whichever device asks for them.
#[derive(Clone)]
pub struct Param(pub(crate) Arc<Variable>);

impl Param {
    /// A parameter that optimizers train.
    pub fn new(shape: &[usize], init: Init) -> Self {
        Self(Arc::new(Variable::new(shape, init, Kind::Weight)))
    }

    /// A value that is saved with the model but changes only through [`assign`](Self::assign).
    pub fn buffer(shape: &[usize], init: Init) -> Self {
        Self(Arc::new(Variable::new(shape, init, Kind::Buffer)))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// Its name in the model, such as `conv1.weight`; empty until it is part of one.
    pub fn name(&self) -> String {
        self.0.name()
    }

    /// Stops or resumes training it. A frozen parameter gets no gradient and no optimizer state.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.lock().frozen = frozen;
    }

    /// Whether it is neither frozen nor a buffer.
    pub fn is_trainable(&self) -> bool {
        self.0.is_trainable()
    }

    /// Its present value on `device`, for use in `forward`.
    pub fn on(&self, device: Device) -> Result<Tensor> {
        Tensor::if_recording(|recorder| recorder.read(&self.0)).unwrap_or_else(|| {
            let modes = Modes::current();
            let machine = Eager::unowned(device);
            let (array, _) = self.0.resident(device, &machine.layer)?;
            let tape = (modes.gradients && modes.parameter_gradients && self.is_trainable())
                .then(|| Tape::new(&machine, self.shape(), Vec::new(), Origin::Variable(self.0.clone())));
            Ok(Tensor::stored(array, tape, &machine))
        })
    }

    /// A copy of its values, in row-major order.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.on_host().map(Arc::unwrap_or_clone)
    }

    /// Replaces its values, given in row-major order.
    pub fn set(&self, values: Vec<f32>) -> Result<()> {
        set_values(self, &values.into())
    }

    /// Replaces its values with a tensor's. Inside a planned step this happens at every step, as running statistics
    /// need.
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        ensure!(value.shape() == self.shape(), Shape, "cannot assign the shape {:?} to {self:?}", value.shape());
        let value = value.detach().to_floats()?;
        let recorded = record::active(|recorder| value.value(recorder).and_then(|new| recorder.assign(&self.0, new)));
        recorded.unwrap_or_else(|| value.plain().map(|array| self.0.lock().replace(Values::Device(array))))
    }

    /// The gradient that `backward` has gathered since [`zero_grad`](Self::zero_grad).
    pub fn grad(&self) -> Option<Tensor> {
        let recorded = record::active(|recorder| {
            let gradient = recorder.gradient(self.0.id)?;
            Tensor::recorded(recorder, gradient).ok()
        });
        recorded.unwrap_or_else(|| {
            let gradient = self.0.lock().gradient.clone()?;
            let machine = Eager::unowned(gradient.device());
            Some(Tensor::stored(gradient, None, &machine))
        })
    }

    /// Frees its gradient.
    pub fn zero_grad(&self) {
        record::active(|recorder| recorder.clear_gradient(self.0.id)).unwrap_or_else(|| self.0.lock().gradient = None);
    }

    fn on_host(&self) -> Result<Arc<Vec<f32>>> {
        ensure!(!record::is_recording(), Invalid, "{NO_VALUES}");
        self.0.host_values(&mut self.0.lock())
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param({:?}, {:?})", self.name(), self.shape())
    }
}

/// As [`Param::to_vec`], but values that are on the host are shared rather than copied.
pub fn values(parameter: &Param) -> Result<Floats> {
    parameter.on_host().map(Floats::from)
}

/// As [`Param::set`], and likewise with no copy.
pub fn set_values(parameter: &Param, values: &Floats) -> Result<()> {
    ensure!(!record::is_recording(), Invalid, "{parameter:?}: `set` would act once; in a planned step, use `assign`");
    let shape = parameter.shape();
    let len = checked_len(shape)?;
    let given = values.count();
    ensure!(given == len, Shape, "{parameter:?}: the shape {shape:?} holds {len} values, not {given}");
    let values = values.held()?;
    parameter.0.lock().replace(Values::Host(values));
    Ok(())
}

/// The memory that one copy of the values of these takes.
pub fn bytes<'a>(parameters: impl IntoIterator<Item = &'a Param>) -> usize {
    let of_one = |parameter: &Param| parameter.shape().iter().copied().fold(size_of::<f32>(), usize::saturating_mul);
    parameters.into_iter().map(of_one).fold(0, usize::saturating_add)
}

/// A number that a parameter shares with its clones alone.
pub fn id(parameter: &Param) -> u64 {
    parameter.0.id
}

/// Whether it was made by [`Param::buffer`].
pub fn is_buffer(parameter: &Param) -> bool {
    parameter.0.kind == Kind::Buffer
}

/// Whether it was made by [`state_for`].
pub fn is_state(parameter: &Param) -> bool {
    matches!(parameter.0.kind, Kind::State(_))
}

/// Names a parameter, and seeds the values that it has yet to draw.
pub fn christen(parameter: &Param, name: &str, seed: u64) {
    let mut state = parameter.0.lock();
    state.name = Some(name.into());
    state.seed = named_seed(seed, name);
    state.version += u64::from(matches!(state.values, Values::Undrawn));
}

/// Zeros of the shape of `weight`, which the report counts as its optimizer's state.
pub fn state_for(weight: &Param, name: &str) -> Param {
    let state = Variable::new(weight.shape(), Init::Constant(0.0), Kind::State(id(weight)));
    state.lock().name = Some(format!("{name} of {}", weight.name()).into());
    Param(Arc::new(state))
}

/// The steps that an optimizer's state has seen.
pub fn age(state: &Param) -> u64 {
    state.0.age.load(Ordering::Relaxed)
}

/// Restores what [`age`] gave.
pub fn set_age(state: &Param, age: u64) {
    state.0.age.store(age, Ordering::Relaxed);
}

/// Makes an optimizer's state a step older: now, or at each run. It gives the number of that step, counted from 1.
pub fn take_step(state: &Param) -> Result<impl Fn(Timing) -> u64 + Clone + Send + Sync + use<>> {
    let still_to_come = record::active(|recorder| recorder.take_step(&state.0)).unwrap_or_else(|| {
        state.0.age.fetch_add(1, Ordering::Relaxed);
        Ok(0)
    })?;
    let state = state.clone();
    Ok(move |timing: Timing| age(&state) + still_to_come + timing.steps_ahead)
}

/// Replaces a weight and its optimizer's state, in that order, with what `rule` makes of their values.
///
/// Run at once, the rule is one kernel. It writes new memory, so a tensor that someone holds does not change; and it is
/// tried again if another thread has replaced the weight meanwhile, so no update is lost.
pub fn update(parameters: &[Param], device: Device, rule: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>) -> Result<()> {
    if record::is_recording() {
        let values = parameters.iter().map(|parameter| parameter.on(device)).collect::<Result<Vec<_>>>()?;
        return parameters.iter().zip(rule(&values)?).try_for_each(|(parameter, new)| parameter.assign(&new));
    }
    let weight = &parameters[0].0;
    loop {
        let (array, version) = weight.resident(device, &UNOWNED.into())?;
        // The new values are charged to the layer that the old ones were.
        let machine = Eager { layer: array.memory.owner.clone(), ..Eager::unowned(device) };
        let mut values = vec![Tensor::stored(array, None, &machine)];
        for state in &parameters[1..] {
            values.push(Tensor::stored(state.0.resident(device, &machine.layer)?.0, None, &machine));
        }
        let new = trace::in_one_kernel(machine, || rule(&values))?;
        let mut new = new.iter().map(Tensor::plain).collect::<Result<Vec<_>>>()?.into_iter().map(Values::Device);
        let mut state = weight.lock();
        if state.version == version {
            new.next().into_iter().for_each(|values| state.replace(values));
            drop(state);
            parameters[1..].iter().zip(new).for_each(|(parameter, values)| parameter.0.lock().replace(values));
            return Ok(());
        }
    }
}

/// A parameter, or an optimizer's state, that a recording uses.
pub struct Used {
    /// The parameter.
    pub parameter: Param,
    /// The cell that holds it.
    pub cell: CellId,
    /// Whether gradients may flow back to it.
    pub is_watched: bool,
    /// Whether a program changes it.
    pub is_written: bool,
}

/// What a recording uses, in the order of first use.
pub fn used_by(recorded: &Recorded) -> impl Iterator<Item = Used> {
    recorded.ties.variables.iter().map(|bound| Used {
        parameter: Param(bound.variable.clone()),
        cell: bound.cell,
        is_watched: bound.watched,
        is_written: bound.written,
    })
}
