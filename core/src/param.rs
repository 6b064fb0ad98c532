//! The tensors that a model owns and training changes.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tare_kernels::{Control, Kernel, Update};

use crate::autograd::accumulate;
use crate::context::Modes;
use crate::dispatch::emit;
use crate::init::named_seed;
use crate::layout::{checked_len, row_major};
use crate::tensor::{NO_VALUES, Storage};
use crate::{DType, Device, Init, Result, Tensor, charge_to, ensure, lock, trace};

/// A model's weight, or a buffer such as a running mean. Clones share it.
///
/// Making one records its shape and takes no memory. Its values are drawn on first use, from the model's seed and the
/// parameter's name, and move to whichever device asks for them.
#[derive(Clone)]
pub struct Param(Arc<Shared>);

struct Shared {
    id: u64,
    shape: Vec<usize>,
    init: Init,
    is_buffer: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    name: Option<Arc<str>>,
    seed: u64,
    frozen: bool,
    value: Value,
    gradient: Option<Tensor>,
    changes: u64,
}

#[derive(Clone, Default)]
enum Value {
    #[default]
    Undrawn,
    Host(Arc<Vec<f32>>),
    Device(Tensor),
}

impl Param {
    /// A parameter that optimizers train.
    pub fn new(shape: &[usize], init: Init) -> Self {
        Self::create(shape, init, false)
    }

    /// A value that is saved with the model but changes only through [`assign`](Self::assign).
    pub fn buffer(shape: &[usize], init: Init) -> Self {
        Self::create(shape, init, true)
    }

    fn create(shape: &[usize], init: Init, is_buffer: bool) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = COUNT.fetch_add(1, Ordering::Relaxed);
        // Until a model names it, only its number sets it apart from others of its shape.
        let state = Mutex::new(State { seed: id, ..State::default() });
        Self(Arc::new(Shared { id, shape: shape.to_vec(), init, is_buffer, state }))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// Its name in the model, such as `conv1.weight`; empty until it is part of one.
    pub fn name(&self) -> String {
        lock(&self.0.state).name.as_deref().unwrap_or_default().into()
    }

    /// Stops or resumes training it. A frozen parameter gets no gradient and no optimizer state.
    pub fn set_frozen(&self, frozen: bool) {
        lock(&self.0.state).frozen = frozen;
    }

    /// Whether it is neither frozen nor a buffer.
    pub fn is_trainable(&self) -> bool {
        !self.0.is_buffer && !lock(&self.0.state).frozen
    }

    /// Its present value on `device`, for use in `forward`.
    pub fn on(&self, device: Device) -> Result<Tensor> {
        let tensor = if trace::is_active() { trace::parameter(self)? } else { self.resident(device)? };
        Ok(match self.is_trainable() && Modes::current().gradients {
            true if tensor.node.is_some() => tensor,
            true => tensor.track_parameter(self),
            false => tensor.plain(),
        })
    }

    /// A copy of its values, in row-major order.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        ensure!(!trace::is_active(), Invalid, "{NO_VALUES}");
        self.host_values().map(Arc::unwrap_or_clone)
    }

    /// Replaces its values, given in row-major order.
    pub fn set(&self, values: Vec<f32>) -> Result<()> {
        let (len, shape) = (checked_len(self.shape())?, self.shape());
        ensure!(values.len() == len, Shape, "{self:?}: the shape {shape:?} holds {len} values, not {}", values.len());
        self.replace(Value::Host(Arc::new(values)));
        Ok(())
    }

    /// Replaces its values with a tensor's. Inside a planned step this happens at every step, as running statistics
    /// need.
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        ensure!(value.shape() == self.shape(), Shape, "cannot assign the shape {:?} to {self:?}", value.shape());
        if trace::is_active() {
            return trace::assign(self, value);
        }
        self.replace(Value::Device(value.dense_rows(DType::F32)?));
        Ok(())
    }

    /// The gradient that `backward` has gathered since [`zero_grad`](Self::zero_grad).
    pub fn grad(&self) -> Option<Tensor> {
        lock(&self.0.state).gradient.clone()
    }

    /// Frees its gradient.
    pub fn zero_grad(&self) {
        lock(&self.0.state).gradient = None;
    }

    pub(crate) fn add_gradient(&self, gradient: Tensor) -> Result<()> {
        if trace::is_active() {
            return trace::add_gradient(self, &gradient);
        }
        let mut state = lock(&self.0.state);
        let earlier = state.gradient.as_ref().map(|earlier| earlier.to_device(gradient.device)).transpose()?;
        state.gradient = Some(accumulate(earlier, gradient)?.dense_rows(DType::F32)?);
        Ok(())
    }

    pub(crate) fn host_values(&self) -> Result<Arc<Vec<f32>>> {
        self.values_in(&lock(&self.0.state))
    }

    fn values_in(&self, state: &State) -> Result<Arc<Vec<f32>>> {
        match &state.value {
            Value::Undrawn => self.0.init.draw(checked_len(self.shape())?, state.seed).map(Arc::new),
            Value::Host(values) => Ok(values.clone()),
            Value::Device(tensor) => tensor.to_vec().map(Arc::new),
        }
    }

    fn replace(&self, value: Value) {
        let mut state = lock(&self.0.state);
        state.value = value;
        state.changes += 1;
    }

    fn resident(&self, device: Device) -> Result<Tensor> {
        let mut state = lock(&self.0.state);
        if let Value::Device(tensor) = &state.value
            && tensor.device.same_memory(device)
        {
            return Ok(Tensor { device, ..tensor.clone() });
        }
        let tensor = Tensor::new(&self.values_in(&state)?, self.shape(), device)?;
        state.value = Value::Device(tensor.clone());
        Ok(tensor)
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param({:?}, {:?})", self.name(), self.shape())
    }
}

/// A number that a parameter shares with its clones alone.
pub fn id(parameter: &Param) -> u64 {
    parameter.0.id
}

/// How often its values have been replaced: a copy taken at another count is stale.
pub fn changes(parameter: &Param) -> u64 {
    lock(&parameter.0.state).changes
}

/// Whether it was made by [`Param::buffer`].
pub fn is_buffer(parameter: &Param) -> bool {
    parameter.0.is_buffer
}

/// Names a parameter, and seeds the values that it has yet to draw.
pub fn christen(parameter: &Param, name: &str, seed: u64) {
    let mut state = lock(&parameter.0.state);
    state.name = Some(name.into());
    state.seed = named_seed(seed, name);
    state.changes += u64::from(matches!(state.value, Value::Undrawn));
}

/// One optimizer step, at once, on a parameter that has a gradient. `moments` starts out empty, `update.len` is
/// ignored, and `squared_norm` is that of all the gradients when `update` clips.
pub fn update(
    parameter: &Param,
    moments: &mut Vec<Tensor>,
    update: Update,
    control: &Control,
    squared_norm: Option<&Tensor>,
) -> Result<()> {
    let Some(gradient) = parameter.grad() else { return Ok(()) };
    let device = gradient.device;
    let mut value = parameter.resident(device)?;
    // The parameter and `value` are two owners; any other was promised that its tensor never changes.
    if matches!(&value.storage, Storage::Real(block) if Arc::strong_count(block) > 2) {
        value = value.copy(&row_major(value.rank()), DType::F32)?;
    }
    let moment = |index: usize| match moments.get(index) {
        Some(moment) => moment.to_device(device),
        None => charge_to(&value.layer, || Tensor::zeros(parameter.shape(), device)),
    };
    *moments = (0..update.rule.moments()).map(moment).collect::<Result<_>>()?;
    let control = Tensor::from_indices(&control.words(), &[Control::WORDS], device)?;
    emit(
        Kernel::Update(Update { len: value.layout.len(), ..update }),
        &[Some(&gradient), Some(&control), squared_norm],
        &[Some(&value), moments.first(), moments.get(1)],
    )?;
    parameter.replace(Value::Device(value));
    Ok(())
}
