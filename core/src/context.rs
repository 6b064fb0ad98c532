//! The modes that operations run under. They belong to a thread, and each lasts for the length of a closure.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::LocalKey;

use crate::{Precision, Result, Tensor, trace};

/// The part of a step that an operation belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Forward,
    Recompute,
    Backward,
    Update,
}

#[derive(Clone)]
pub(crate) struct Modes {
    pub layer: Option<Arc<str>>,
    pub gradients: bool,
    pub training: bool,
    pub precision: Precision,
    pub phase: Phase,
}

thread_local! {
    static MODES: RefCell<Modes> = const { RefCell::new(Modes::INITIAL) };
}

impl Modes {
    pub const INITIAL: Self =
        Self { layer: None, gradients: true, training: true, precision: Precision::F32, phase: Phase::Forward };

    /// A thread's destructors may run operations after its modes are gone; they get the initial ones.
    pub fn current() -> Self {
        MODES.try_with(|modes| modes.borrow().clone()).unwrap_or(Self::INITIAL)
    }

    /// Runs `body` under changed modes, which end with it even if it panics.
    pub fn with<T>(change: impl FnOnce(&mut Self), body: impl FnOnce() -> T) -> T {
        let mut modes = Self::current();
        change(&mut modes);
        scoped(&MODES, modes, body)
    }
}

/// Runs `body` with `value` in one of this thread's slots, and then puts the old value back, even after a panic. A slot
/// that is gone, because the thread is ending, is left alone.
pub fn scoped<V, T>(slot: &'static LocalKey<RefCell<V>>, value: V, body: impl FnOnce() -> T) -> T {
    struct Restore<V: 'static>(&'static LocalKey<RefCell<V>>, Option<V>);
    impl<V> Drop for Restore<V> {
        fn drop(&mut self) {
            if let Some(old) = self.1.take() {
                let _ = self.0.try_with(|slot| slot.replace(old));
            }
        }
    }
    let _restore = Restore(slot, slot.try_with(|slot| slot.replace(value)).ok());
    body()
}

/// Locks even after another thread's panic, which leaves nothing here half-changed; a `Drop` must not panic in turn.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `body` without recording anything for `backward`.
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| modes.gradients = false, body)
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

/// Runs `body` with its memory charged to `name`, which is not a layer.
pub fn charge_to<T>(name: &str, body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| modes.layer = Some(name.into()), body)
}

/// Runs one layer: it gets a row in the report, its memory is charged to that row, and its errors name it. Of nested
/// layers, the innermost counts.
pub fn layer(name: &str, kind: &str, forward: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    trace::active(|tracer| tracer.graph.layer(name).kind = kind.into());
    let output = charge_to(name, forward).map_err(|error| error.in_layer(name, kind))?;
    trace::active(|tracer| {
        tracer.graph.layer(name).output_shape.get_or_insert_with(|| output.shape().to_vec());
    });
    Ok(output)
}
