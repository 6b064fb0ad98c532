//! What a model is made of, and how its parts come by their names.

use std::any::{Any, TypeId, type_name};
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tare_core::{Param, Result, Tensor, is_training, layer, param, scoped, with_training};

/// A layer, or anything built from layers. Your own struct needs a `forward` and one line of [`parts!`](crate::parts).
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{Linear, Model, Module, Result, Tensor, parts};
///
/// struct Residual {
///     up: Linear,
///     down: Linear,
/// }
///
/// impl Module for Residual {
///     parts!(up, down);
///
///     fn forward(&self, x: &Tensor) -> Result<Tensor> {
///         x + self.down.forward(&self.up.forward(x)?.relu()?)?
///     }
/// }
///
/// let model = Model::new(Residual { up: Linear::new(8, 32), down: Linear::new(32, 8) });
/// assert_eq!(model.named_parameters()[2].0, "down.weight");
/// ```
pub trait Module: Any + Send + Sync {
    /// The output for a batch. A trainer calls this only to record its operations, so it cannot read values, and it
    /// must do the same each time.
    fn forward(&self, x: &Tensor) -> Result<Tensor>;

    /// Lists the layers and parameters that it holds. [`parts!`](crate::parts) writes this.
    fn parts(&self, parts: &mut Parts);

    /// Its type in reports and errors.
    fn kind(&self) -> &'static str {
        let path = type_name::<Self>().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or(path)
    }

    /// [`forward`](Self::forward), with its own operations charged to its name, as PyTorch's `module(x)` is to
    /// `module.forward(x)`. For the library's layers the two are the same.
    fn call(&self, x: &Tensor) -> Result<Tensor> {
        named(self, || self.forward(x))
    }
}

/// Writes [`Module::parts`] for the named fields, each of which is a [`Part`]. Their names become those of the report
/// and of saved weights.
#[macro_export]
macro_rules! parts {
    ($($field:tt),* $(,)?) => {
        fn parts(&self, _parts: &mut $crate::Parts) {
            $(_parts.add(stringify!($field).trim_start_matches("r#"), &self.$field);)*
        }
    };
}

// The pointer has the name, not what it points to: boxes of an empty layer such as `Relu` all hold one address.
macro_rules! pointers_are_modules {
    ($($pointer:ident),*) => {$(
        impl<M: Module + ?Sized> Module for $pointer<M> {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                named(self, || (**self).forward(x))
            }

            fn parts(&self, parts: &mut Parts) {
                (**self).parts(parts);
            }

            fn kind(&self) -> &'static str {
                (**self).kind()
            }
        }
    )*};
}
pointers_are_modules!(Box, Arc);

/// What [`parts!`](crate::parts) can list: a [`Module`], a [`Param`], or a `Vec` or `Option` of parts.
pub trait Part {
    /// Adds itself under `name`.
    fn add_to(&self, parts: &mut Parts, name: &str);
}

impl<M: Module> Part for M {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        let mut own = Parts::of(self, format!("{}{name}.", parts.prefix));
        parts.modules.push((key(self), format!("{}{name}", parts.prefix)));
        parts.modules.append(&mut own.modules);
        parts.nested.append(&mut own.values);
    }
}

impl Part for Param {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        parts.values.push((format!("{}{name}", parts.prefix), self.clone()));
    }
}

impl<P: Part> Part for Option<P> {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        self.iter().for_each(|part| part.add_to(parts, name));
    }
}

impl<P: Part> Part for Vec<P> {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        self.iter().enumerate().for_each(|(index, part)| part.add_to(parts, &format!("{name}.{index}")));
    }
}

/// The list that [`Module::parts`] fills.
pub struct Parts {
    prefix: String,
    pub(crate) values: Vec<(String, Param)>,
    nested: Vec<(String, Param)>,
    pub(crate) modules: Vec<(Key, String)>,
}

impl Parts {
    /// Adds a part under `name`.
    pub fn add(&mut self, name: &str, part: &impl Part) {
        part.add_to(self, name);
    }

    /// All that a module holds, in PyTorch's order: its parameters, its buffers, then those of its modules.
    pub(crate) fn of(module: &impl Module, prefix: String) -> Self {
        let mut parts = Self { prefix, values: Vec::new(), nested: Vec::new(), modules: Vec::new() };
        module.parts(&mut parts);
        parts.values.sort_by_key(|(_, value)| param::is_buffer(value));
        parts.values.append(&mut parts.nested);
        parts
    }
}

/// A module is known by its address, which cannot change once a model owns it, and by its type, because a struct and
/// its first field share an address.
pub(crate) type Key = (usize, TypeId);

pub(crate) fn key<M: Module + ?Sized>(module: &M) -> Key {
    (std::ptr::from_ref(module).addr(), TypeId::of::<M>())
}

/// A module's place in a model.
pub(crate) struct Place {
    pub name: String,
    pub kept_in_eval: AtomicBool,
}

pub(crate) type Places = Arc<HashMap<Key, Place>>;

thread_local! {
    /// Those of the model whose `forward` is running.
    static PLACES: RefCell<Option<Places>> = const { RefCell::new(None) };
}

pub(crate) fn within<T>(places: &Places, body: impl FnOnce() -> T) -> T {
    scoped(&PLACES, Some(places.clone()), body)
}

/// Runs a module's work as a layer of the running model, if it is one.
pub(crate) fn named<M: Module + ?Sized>(module: &M, work: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let places = PLACES.try_with(|places| places.borrow().clone()).unwrap_or(None);
    let Some(place) = places.as_ref().and_then(|places| places.get(&key(module))) else { return work() };
    let training = is_training() && !place.kept_in_eval.load(Ordering::Relaxed);
    with_training(training, || layer(&place.name, module.kind(), work))
}
