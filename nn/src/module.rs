//! What a model is made of, and how its parts come by their names.

use std::any::{Any, type_name};
use std::sync::Arc;

use tare_core::{Param, Result, Tensor, param};

use crate::places::{self, Entry, Key};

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

    /// Whether this module is in training mode. Unlike [`is_training`](tare_core::is_training) it is also right in a
    /// method that is called from outside the model, such as an autoencoder's `encode`.
    fn in_training_mode(&self) -> bool {
        places::is_in_training(Key::of(self))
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
                parts.add_alias(Key::Module(std::ptr::from_ref(&**self).addr(), Any::type_id(&**self)));
                (**self).parts(parts);
            }

            fn kind(&self) -> &'static str {
                (**self).kind()
            }
        }
    )*};
}
pointers_are_modules!(Box, Arc);

/// What [`parts!`](crate::parts) can list: a [`Module`], a [`Model`](crate::Model), a [`Param`], or a `Vec` or `Option`
/// of parts.
pub trait Part {
    /// Adds itself under `name`.
    fn add_to(&self, parts: &mut Parts, name: &str);
}

impl<M: Module> Part for M {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        parts.add_whole(Key::of(self), name, |parts| self.parts(parts));
    }
}

impl Part for Param {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        if param::is_buffer(self) {
            parts.add_alias(Key::Value(param::id(self)));
        }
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
    pub(crate) modules: Vec<Entry>,
}

impl Parts {
    /// Adds a part under `name`.
    pub fn add(&mut self, name: &str, part: &impl Part) {
        part.add_to(self, name);
    }

    /// All that `list` adds, in PyTorch's order: its parameters, its buffers, then those of its modules.
    pub(crate) fn of(prefix: String, list: impl FnOnce(&mut Self)) -> Self {
        let mut parts = Self { prefix, values: Vec::new(), nested: Vec::new(), modules: Vec::new() };
        list(&mut parts);
        parts.values.sort_by_key(|(_, value)| param::is_buffer(value));
        parts.values.append(&mut parts.nested);
        parts
    }

    /// Adds a part under `name`, and what `list` adds as its own parts.
    pub(crate) fn add_whole(&mut self, key: Key, name: &str, list: impl FnOnce(&mut Self)) {
        let name = format!("{}{name}", self.prefix);
        let mut own = Self::of(format!("{name}."), list);
        self.modules.push(Entry { key, name, has_row: true });
        self.modules.append(&mut own.modules);
        self.nested.append(&mut own.values);
    }

    /// Adds another way to reach the module whose parts these are.
    pub(crate) fn add_alias(&mut self, key: Key) {
        self.modules.push(Entry { key, name: self.prefix.trim_end_matches('.').into(), has_row: false });
    }
}

/// Runs a module's work as a layer of the model that owns it, if one does.
pub(crate) fn named<M: Module + ?Sized>(module: &M, work: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    places::enter(Key::of(module), module.kind(), work)
}
