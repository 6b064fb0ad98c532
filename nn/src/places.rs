//! Where each module stands in the models that own it: its name, and its mode.
//!
//! A layer is a plain value that does not know its owner, so it is looked up: first in the models that are running on
//! this thread, and otherwise among all that exist. So a part keeps its mode by whatever way it is reached.

use std::any::TypeId;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tare_core::{Result, Tensor, ambient, is_training, layer, lock, trace, with_training};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    /// By its address, which cannot change once a model owns it, and by its type, because a struct and its first field
    /// share an address.
    Module(usize, TypeId),
    /// A layer's clones, by the id of a value that they share.
    Value(u64),
    Model(u64),
}

impl Key {
    pub fn of<M: 'static + ?Sized>(module: &M) -> Self {
        Self::Module(std::ptr::from_ref(module).addr(), TypeId::of::<M>())
    }

    /// Empty modules that are allocated apart all have the same small address.
    fn is_unique(self) -> bool {
        !matches!(self, Self::Module(..4096, _))
    }
}

/// A key with the name that it has in one model.
pub(crate) struct Entry {
    pub key: Key,
    pub name: String,
    /// False if it is only another way to reach a part that has a row in the report.
    pub has_row: bool,
}

/// What sets a model's rows apart from those of the others in a step.
pub(crate) struct Owner {
    pub id: u64,
    pub label: Mutex<Option<String>>,
}

pub(crate) struct Place {
    pub entry: Entry,
    owner: Arc<Owner>,
    training: AtomicBool,
    pub kept_in_eval: AtomicBool,
}

/// The places of one model. They must be dropped before its modules are.
pub(crate) struct Places(BTreeMap<Key, Arc<Place>>);

/// The places of all models, the oldest first.
static KNOWN: Mutex<BTreeMap<Key, Vec<Arc<Place>>>> = Mutex::new(BTreeMap::new());

/// The models whose `forward` is under way on this thread, the outermost first.
struct Running(Vec<Arc<Places>>);

/// The models without a label that a recording has met.
#[derive(Default)]
struct Met(RefCell<Vec<u64>>);

impl Places {
    /// A part that another model owns already keeps its mode; the others start in training mode.
    pub fn new(entries: Vec<Entry>, owner: &Arc<Owner>) -> Self {
        let mut known = lock(&KNOWN);
        let mut places = BTreeMap::new();
        for entry in entries {
            let key = entry.key;
            let earlier = known.get(&key).and_then(|others| others.last());
            let training = earlier.is_none_or(|other| other.training.load(Ordering::Relaxed)).into();
            let place = Place { entry, owner: owner.clone(), training, kept_in_eval: false.into() };
            places.entry(key).or_insert(Arc::new(place));
        }
        for (key, place) in places.iter().filter(|(key, _)| key.is_unique()) {
            known.entry(*key).or_default().push(place.clone());
        }
        Self(places)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Place> {
        self.0.values().map(|place| &**place)
    }

    /// Sets the mode of every part, in whichever model it is seen from.
    pub fn set_training(&self, training: bool) {
        let known = lock(&KNOWN);
        let all = self.0.keys().filter_map(|key| known.get(key)).flatten();
        all.for_each(|place| place.training.store(training, Ordering::Relaxed));
    }

    pub fn is_training(&self, key: Key) -> bool {
        self.0[&key].training.load(Ordering::Relaxed)
    }

    /// Runs `body` as this model's `forward`.
    pub fn run<T>(self: &Arc<Self>, body: impl FnOnce() -> T) -> T {
        let mut models = ambient::get::<Running>().map_or(Vec::new(), |running| running.0.clone());
        models.push(self.clone());
        ambient::with(Rc::new(Running(models)), body)
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        let mut known = lock(&KNOWN);
        for (key, place) in &self.0 {
            let Some(places) = known.get_mut(key) else { continue };
            places.retain(|other| !Arc::ptr_eq(other, place));
            if places.is_empty() {
                known.remove(key);
            }
        }
    }
}

impl Place {
    /// Reads one of its switches. A step that is being recorded holds only while that stays as it is.
    fn read(self: &Arc<Self>, switch: fn(&Self) -> &AtomicBool) -> bool {
        let place = self.clone();
        let what = || match self.entry.name.as_str() {
            "" => "a model's mode".into(),
            name => format!("the mode of {name}"),
        };
        trace::assume(std::ptr::from_ref(switch(self)).addr(), what, move || switch(&place).load(Ordering::Relaxed));
        switch(self).load(Ordering::Relaxed)
    }

    fn row(&self) -> String {
        let name = if self.entry.name.is_empty() { "model" } else { &self.entry.name };
        if let Some(label) = &*lock(&self.owner.label) {
            return format!("{label}.{name}");
        }
        let Some(met) = ambient::get::<Met>() else { return name.into() };
        let mut met = met.0.borrow_mut();
        if !met.contains(&self.owner.id) {
            met.push(self.owner.id);
        }
        match met.iter().position(|&id| id == self.owner.id) {
            Some(place @ 1..) => format!("model{}.{name}", place + 1),
            _ => name.into(),
        }
    }
}

/// Runs a recording in which the rows of each model after the first begin with its number, unless it has a label.
pub(crate) fn numbering_models<T>(body: impl FnOnce() -> T) -> T {
    ambient::with(Rc::new(Met::default()), body)
}

/// A part's places, the outermost model's first, and the mode that it is to run in.
fn find(key: Key) -> (Vec<Arc<Place>>, bool) {
    let running = ambient::get::<Running>();
    let models = running.iter().flat_map(|running| &running.0);
    let mut places: Vec<_> = models.filter_map(|places| places.0.get(&key).cloned()).collect();
    let mut training = is_training();
    if places.is_empty() {
        places.extend(lock(&KNOWN).get(&key).into_iter().flatten().rev().cloned());
        training = places.first().map_or(training, |place| place.read(|place| &place.training));
    }
    let training = training && !places.iter().any(|place| place.read(|place| &place.kept_in_eval));
    (places, training)
}

/// Whether a part is to run in training mode.
pub(crate) fn is_in_training(key: Key) -> bool {
    find(key).1
}

/// Whether the layer that holds this value is to run in training mode, though it may be a clone of a model's part.
pub(crate) fn is_value_in_training(id: u64) -> bool {
    if ambient::get::<Running>().is_some() { is_training() } else { is_in_training(Key::Value(id)) }
}

/// Runs a part's work in its mode, and under its name.
pub(crate) fn enter(key: Key, kind: &str, work: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let (places, training) = find(key);
    with_training(training, || match places.iter().find(|place| place.entry.has_row) {
        Some(place) => layer(&place.row(), kind, work),
        None => work(),
    })
}
