//! The modes that operations run under. They belong to a thread, and each lasts for the length of a closure.

use std::rc::Rc;
use std::sync::Arc;

use crate::graph::{Phase, Site};
use crate::{Precision, ambient};

/// The row that pays for tensors made outside any layer.
pub(crate) const UNOWNED: &str = "other tensors";

#[derive(Clone)]
pub(crate) struct Modes {
    pub layer: Option<Arc<str>>,
    pub gradients: bool,
    /// Whether parameters get gradients too, or only what flows through their layers.
    pub parameter_gradients: bool,
    pub training: bool,
    pub precision: Precision,
    pub phase: Phase,
}

impl Modes {
    pub const INITIAL: Self = Self {
        layer: None,
        gradients: true,
        parameter_gradients: true,
        training: true,
        precision: Precision::F32,
        phase: Phase::Forward,
    };

    pub fn current() -> Self {
        ambient::get().map_or(Self::INITIAL, Rc::unwrap_or_clone)
    }

    /// Where an operation under these modes comes from. Outside any layer, `outside_layers` pays.
    pub fn site(&self, outside_layers: &str) -> Site {
        Site { layer: self.layer.clone().unwrap_or_else(|| outside_layers.into()), phase: self.phase, caller: None }
    }

    /// Runs `body` under changed modes, which end with it even if it panics.
    pub fn with<T>(change: impl FnOnce(&mut Self), body: impl FnOnce() -> T) -> T {
        let mut modes = Self::current();
        change(&mut modes);
        ambient::with(Rc::new(modes), body)
    }
}

/// Runs `body` without recording anything for `backward`.
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| modes.gradients = false, body)
}

/// Runs `body` as if every parameter were frozen.
pub fn with_frozen_parameters<T>(body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| modes.parameter_gradients = false, body)
}

/// Runs `body` with this arithmetic for the GPU operations that run at once, which otherwise use [`Precision::F32`].
/// A planned step has one precision, which this does not change.
pub fn with_precision<T>(precision: Precision, body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| modes.precision = precision, body)
}

/// Whether the model that is running is in training mode, for layers that act differently in evaluation.
pub fn is_training() -> bool {
    Modes::current().training
}

/// Runs `body` in training or evaluation mode.
pub fn with_training<T>(training: bool, body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| modes.training = training, body)
}

/// Runs `body` with its memory charged to the report's row `name`.
pub fn charge_to<T>(name: &str, body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| modes.layer = Some(name.into()), body)
}

/// Runs `body` as the part of a step that changes the parameters.
pub fn in_update<T>(body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| *modes = Modes { layer: None, gradients: false, phase: Phase::Update, ..*modes }, body)
}
