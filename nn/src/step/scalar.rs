//! A number that can change between the runs of a planned step.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tare_core::{Device, Result, Tensor, trace};

/// A number that a planned [`Step`](super::Step) reads anew before each run, such as the weight of one term of a loss.
/// A plain `f32` would be fixed when the step is recorded. Clones share the value.
#[derive(Clone)]
pub struct Scalar(Arc<AtomicU32>);

impl Scalar {
    /// With this value, until it is [`set`](Self::set).
    pub fn new(value: f32) -> Self {
        Self(Arc::new(value.to_bits().into()))
    }

    /// Changes it for the runs that follow.
    pub fn set(&self, value: f32) {
        trace::refuse("`Scalar::set`");
        self.0.store(value.to_bits(), Ordering::Relaxed);
    }

    /// Its value as a tensor with no axes.
    pub fn on(&self, device: Device) -> Result<Tensor> {
        let scalar = self.clone();
        trace::number(device, move |_| scalar.value())
    }

    fn value(&self) -> f32 {
        f32::from_bits(self.0.load(Ordering::Relaxed))
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scalar({})", self.value())
    }
}
