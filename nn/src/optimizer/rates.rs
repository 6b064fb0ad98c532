//! Learning rates. A planned step shares them with its optimizer, and reads them before each run.

use std::sync::{Arc, Mutex};

use tare_core::lock;
use tare_core::trace::Timing;

#[derive(Clone, Debug)]
struct Values {
    base: f64,
    /// Each group's own rate, if it has one, and what `base` was when that was set.
    groups: Vec<Option<[f64; 2]>>,
}

/// An optimizer's rate, and those of its groups.
#[derive(Clone, Debug)]
pub(super) struct Rates(Arc<Mutex<Values>>);

impl Rates {
    pub fn new(base: f64) -> Self {
        Self(Arc::new(Mutex::new(Values { base, groups: Vec::new() })))
    }

    /// The same rates, no longer shared.
    pub fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(lock(&self.0).clone())))
    }

    pub fn set_base(&self, rate: f64) {
        lock(&self.0).base = rate;
    }

    pub fn add_group(&self, rate: Option<f64>) {
        let values = &mut *lock(&self.0);
        values.groups.push(rate.map(|rate| [rate, values.base]));
    }

    pub fn set_group(&self, group: usize, rate: f64) {
        let values = &mut *lock(&self.0);
        values.groups[group] = Some([rate, values.base]);
    }

    /// A group keeps its ratio to the optimizer's rate, unless that was 0.
    pub fn of(&self, group: Option<usize>) -> f64 {
        let values = lock(&self.0);
        match group.and_then(|group| values.groups[group]) {
            Some([rate, 0.0]) => rate,
            Some([rate, base]) => rate * (values.base / base),
            None => values.base,
        }
    }

    /// The rate at a coming step, following any change meanwhile.
    pub fn by_step(&self, group: Option<usize>) -> impl Fn(Timing) -> f64 + use<> {
        let rates = self.clone();
        move |timing| rates.of(group) * timing.rate_factor
    }

    pub fn all(&self) -> Vec<f64> {
        let groups = lock(&self.0).groups.len();
        (0..groups).map(Some).chain([None]).map(|group| self.of(group)).collect()
    }

    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
