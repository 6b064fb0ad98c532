//! A module with names, a seed and a mode.

use std::any::Any;
use std::borrow::Borrow;
use std::collections::HashSet;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tare_core::{
    DType, Device, Floats, Param, Result, Tensor, ensure, error, lock, no_grad, param, trace, with_training,
};

use crate::about::About;
use crate::places::{self, Entry, Key, Owner, Places};
use crate::{Module, Parts};

/// A [`Module`] whose parts have their names. Clones share the weights, their description and the mode, and threads may
/// share one. It can be a part of another model, or be [`Frozen`](crate::Frozen) there.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{Device, Linear, Model, Relu, Sequential, Tensor};
///
/// let model = Model::new(Sequential::new().push(Linear::new(4, 8)).push(Relu).push(Linear::new(8, 2))).seed(7);
/// model.freeze("0")?;
/// assert_eq!(model.forward(&Tensor::ones(&[5, 4], Device::cpu())?)?.shape(), [5, 2]);
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Clone)]
pub struct Model {
    shared: Arc<Shared>,
    /// What saved weights carry besides, the input's mean and deviation among it.
    pub(crate) about: About,
}

struct Shared {
    // Before the root, so that no place outlives the module at its address.
    places: Arc<Places>,
    owner: Arc<Owner>,
    root: Box<dyn Module>,
    /// A value that is shared is here under each of its names.
    values: Vec<(String, Param)>,
    parameters: Vec<Param>,
    /// A name that two different values have.
    clash: Option<String>,
}

impl Model {
    /// Names the parts of `module`. It starts in training mode, with the seed 0.
    pub fn new(module: impl Module) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let owner = Arc::new(Owner { id: COUNT.fetch_add(1, Ordering::Relaxed), label: Mutex::new(None) });
        let root: Box<dyn Module> = Box::new(module);
        let Parts { values, mut modules, .. } = Parts::of(String::new(), |parts| root.parts(parts));
        // A model that is one layer has that as its row.
        let has_row = !modules.iter().any(|entry| entry.has_row);
        modules.push(Entry { key: Key::Model(owner.id), name: String::new(), has_row });
        let places = Arc::new(Places::new(modules, &owner));
        let parameters = distinct(&values).filter(|(_, value)| !param::is_buffer(value));
        let parameters = parameters.map(|(_, value)| value.clone()).collect();
        let mut names = HashSet::new();
        let clash = distinct(&values).map(|(name, _)| name).find(|name| !names.insert(*name)).cloned();
        let shared = Arc::new(Shared { places, owner, root, values, parameters, clash });
        Self { shared, about: About::default() }.seed(0)
    }

    /// Sets the seed of the weights that have yet to be drawn. Each is drawn from this and its name.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.christen(seed);
        self
    }

    /// Puts `label` before its layers' names in reports and errors, to tell it from the other models of a step.
    #[must_use]
    pub fn labelled(self, label: impl Into<String>) -> Self {
        *lock(&self.shared.owner.label) = Some(label.into());
        self
    }

    /// The module that it was made from, for calling its other methods. Their layers have the model's mode.
    pub fn module<M: Module>(&self) -> Result<&M> {
        let root: &dyn Any = &*self.shared.root;
        let wanted = std::any::type_name::<M>();
        root.downcast_ref().ok_or_else(|| error!(Invalid, "the model is a {}, not a {wanted}", self.shared.root.kind()))
    }

    /// Has each input's `mean` subtracted and the rest divided by `std`, in training, prediction and
    /// [`forward`](Self::forward). Both hold a value for each channel, or one for all.
    pub fn normalize(mut self, mean: &[f32], std: &[f32]) -> Result<Self> {
        let description = self.description().clone().with_statistics(mean, std)?;
        self.about.fork(description);
        Ok(self)
    }

    /// Runs the model in its mode, on the device of `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_in_mode(x, places::is_in_training(self.key()))
    }

    pub(crate) fn forward_in_mode(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        let Some([mean, std]) = self.statistics_for(x.shape().get(1..).unwrap_or_default())? else {
            return self.run(x, training);
        };
        let mut shape = vec![1; x.shape().len().max(2) - 1];
        shape[0] = mean.len();
        let [mean, std] = [mean, std].map(|values| Tensor::new(&values, &shape, x.device()));
        self.run(&((x - mean?)? / std?)?, training)
    }

    /// Puts it and all its parts in training mode. Trainers and predictors choose their own.
    pub fn train(&self) {
        self.shared.places.set_training(true);
    }

    /// Puts it and all its parts in evaluation mode: no dropout, and batch norm's running statistics.
    pub fn eval(&self) {
        self.shared.places.set_training(false);
    }

    /// Whether it is in training mode.
    pub fn is_training(&self) -> bool {
        self.shared.places.is_training(self.key())
    }

    /// Stops training the parameters of the part with this name, such as `layer1` or `fc.bias`; `""` means all.
    pub fn freeze(&self, part: &str) -> Result<()> {
        self.set_frozen(part, true)
    }

    /// Undoes [`freeze`](Self::freeze).
    pub fn unfreeze(&self, part: &str) -> Result<()> {
        self.set_frozen(part, false)
    }

    /// Keeps the layers of the part with this name in evaluation mode, even while the model trains; `""` means all.
    /// As in PyTorch, freezing alone leaves batch norm's running statistics moving.
    pub fn keep_in_eval(&self, part: &str) -> Result<()> {
        let places: Vec<_> = self.shared.places.iter().filter(|place| is_under(&place.entry.name, part)).collect();
        ensure!(!places.is_empty(), Invalid, "the model has no layer named '{part}'");
        places.iter().for_each(|place| place.kept_in_eval.store(true, Ordering::Relaxed));
        Ok(())
    }

    /// The parameters, frozen ones too, in PyTorch's order. One that is shared comes once.
    pub fn parameters(&self) -> &[Param] {
        &self.shared.parameters
    }

    /// The [`parameters`](Self::parameters) of the part with this name, such as `layer1` or `fc.bias`.
    pub fn parameters_of(&self, part: &str) -> Result<Vec<Param>> {
        let values = self.values_of(part)?;
        Ok(distinct(&values).map(|(_, value)| value.clone()).filter(|value| !param::is_buffer(value)).collect())
    }

    /// [`parameters`](Self::parameters), with their names.
    pub fn named_parameters(&self) -> Vec<(String, Param)> {
        self.values().filter(|(_, value)| !param::is_buffer(value)).cloned().collect()
    }

    /// The values that are saved but not trained, such as running statistics.
    pub fn named_buffers(&self) -> Vec<(String, Param)> {
        self.values().filter(|(_, value)| param::is_buffer(value)).cloned().collect()
    }

    /// Parameters and buffers as PyTorch saves them: one that is shared comes under each of its names.
    pub fn state_dict(&self) -> Vec<(String, Param)> {
        self.shared.values.clone()
    }

    /// Frees the parameters' gradients.
    pub fn zero_grad(&self) {
        self.parameters().iter().for_each(Param::zero_grad);
    }

    pub(crate) fn key(&self) -> Key {
        Key::Model(self.shared.owner.id)
    }

    pub(crate) fn list_parts(&self, parts: &mut Parts) {
        self.shared.root.parts(parts);
    }

    pub(crate) fn christen(&self, seed: u64) {
        self.values().for_each(|(name, value)| param::christen(value, name, seed));
    }

    /// Parameters and buffers, each once.
    pub(crate) fn values(&self) -> impl Iterator<Item = &(String, Param)> {
        distinct(&self.shared.values)
    }

    /// Replaces [`values`](Self::values) with these, which are in the same order.
    pub(crate) fn set_values(&self, saved: impl IntoIterator<Item = impl Borrow<(String, Floats)>>) -> Result<()> {
        self.values().zip(saved).try_for_each(|((_, value), saved)| param::set_values(value, &saved.borrow().1))
    }

    /// The module's `forward`, on an input that is already normalised.
    pub(crate) fn run(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        let Shared { root, places, clash, .. } = &*self.shared;
        if let Some(name) = clash {
            return Err(error!(Invalid, "two parameters are named '{name}'; give each part a name of its own"));
        }
        places.run(|| with_training(training, || places::enter(self.key(), root.kind(), || root.forward(x))))
    }

    /// The mean and the deviation of each channel of a sample.
    pub(crate) fn statistics_for(&self, sample: &[usize]) -> Result<Option<[Vec<f32>; 2]>> {
        let Some(statistics) = self.description().statistics() else { return Ok(None) };
        let (given, channels) = (statistics[0].len(), sample.first().copied().unwrap_or(1));
        let suits = given == 1 || given == channels;
        ensure!(suits, Shape, "mean and std hold {given} values, but samples of {sample:?} have {channels} channels");
        Ok(Some(statistics.map(|values| values.repeat(channels / given))))
    }

    fn set_frozen(&self, part: &str, frozen: bool) -> Result<()> {
        self.values_of(part)?.iter().for_each(|(_, value)| value.set_frozen(frozen));
        Ok(())
    }

    fn values_of(&self, part: &str) -> Result<Vec<(String, Param)>> {
        let values: Vec<_> = self.shared.values.iter().filter(|(name, _)| is_under(name, part)).cloned().collect();
        ensure!(!values.is_empty(), Invalid, "the model has no parameters under the name '{part}'");
        Ok(values)
    }
}

fn distinct(values: &[(String, Param)]) -> impl Iterator<Item = &(String, Param)> {
    let mut seen = HashSet::new();
    values.iter().filter(move |(_, value)| seen.insert(param::id(value)))
}

pub(crate) fn is_under(name: &str, part: &str) -> bool {
    let part = part.trim_end_matches('.');
    name.strip_prefix(part).is_some_and(|rest| part.is_empty() || rest.is_empty() || rest.starts_with('.'))
}

impl<M: Module> From<M> for Model {
    fn from(module: M) -> Self {
        Self::new(module)
    }
}

impl From<&Model> for Model {
    fn from(model: &Model) -> Self {
        model.clone()
    }
}

impl AsRef<[Param]> for Model {
    fn as_ref(&self) -> &[Param] {
        self.parameters()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.values().map(|(name, value)| (name, value.shape()))).finish()
    }
}

/// The shape of a module's output for one sample of floats, without the batch axis. It is recorded, so it takes no
/// memory.
pub fn output_shape(module: &dyn Module, sample: &[usize]) -> Result<Vec<usize>> {
    let mut shape = Vec::new();
    trace::record(Device::cpu(), || {
        let batch = [&[1], sample].concat();
        let cell = trace::cell("sample", &batch, DType::F32)?;
        trace::program(|| {
            let y = no_grad(|| with_training(false, || module.forward(&trace::input(cell, &batch)?)))?;
            shape = y.shape().iter().skip(1).copied().collect();
            Ok(())
        })
    })?;
    Ok(shape)
}
