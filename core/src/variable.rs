//! What is behind a `Param`: values that are replaced, never changed in place, and that go wherever they are needed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::array::Stored;
use crate::graph::Form;
use crate::layout::checked_len;
use crate::{Device, Init, Result, lock};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Weight,
    Buffer,
    /// An optimizer's state for the variable with this id.
    State(u64),
}

pub(crate) struct Variable {
    pub id: u64,
    pub shape: Vec<usize>,
    pub init: Init,
    pub kind: Kind,
    /// For an optimizer's state, the steps that it has seen.
    pub age: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub name: Option<Arc<str>>,
    pub seed: u64,
    pub frozen: bool,
    /// Dense, in `f32`.
    pub gradient: Option<Stored>,
    /// How often the values have been replaced: a copy taken at another count is stale.
    pub version: u64,
    pub values: Values,
}

#[derive(Default)]
pub(crate) enum Values {
    #[default]
    Undrawn,
    Host(Arc<Vec<f32>>),
    /// Dense, in `f32`.
    Device(Stored),
    /// In a plan's memory. They do change there, but only while the plan holds the variable's lock.
    Lent(Stored),
}

impl Variable {
    pub fn new(shape: &[usize], init: Init, kind: Kind) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = COUNT.fetch_add(1, Ordering::Relaxed);
        // Until a model names it, only its number sets it apart from others of its shape.
        let state = Mutex::new(State { seed: id, ..State::default() });
        Self { id, shape: shape.to_vec(), init, kind, age: AtomicU64::new(0), state }
    }

    /// Whoever holds several takes them in the order of their ids.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn name(&self) -> String {
        self.lock().name.as_deref().unwrap_or_default().into()
    }

    pub fn is_trainable(&self) -> bool {
        self.kind == Kind::Weight && !self.lock().frozen
    }

    /// In row-major order.
    pub fn host_values(&self, state: &mut State) -> Result<Arc<Vec<f32>>> {
        match &state.values {
            Values::Undrawn => self.init.draw(checked_len(&self.shape)?, state.seed).map(Arc::new),
            Values::Host(values) => Ok(values.clone()),
            Values::Device(array) => array.download().map(Arc::new),
            Values::Lent(array) => {
                let values = Arc::new(array.download()?);
                state.values = Values::Host(values.clone());
                Ok(values)
            }
        }
    }

    /// The values on `device`, where they then stay, and their version.
    pub fn resident(&self, device: Device, owner: &Arc<str>) -> Result<(Stored, u64)> {
        let mut state = self.lock();
        if let Values::Device(array) = &state.values
            && array.device().same_memory(device)
        {
            return Ok((array.clone(), state.version));
        }
        let values = self.host_values(&mut state)?;
        let array = Stored::upload(bytemuck::cast_slice(&values), &Form::floats(&self.shape), device, owner)?;
        state.values = Values::Device(array.clone());
        Ok((array, state.version))
    }
}

impl State {
    pub fn replace(&mut self, values: Values) {
        self.values = values;
        self.version += 1;
    }
}
