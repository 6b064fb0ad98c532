//! What a model knows of its data and origin, besides its weights.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tare_core::Result;

use crate::Model;
use crate::data::{Dataset, Description};
use crate::files::Architecture;

/// Clones share the description as they share the weights, because loading and training change both.
#[derive(Clone, Default)]
pub(crate) struct About {
    descriptions: Arc<Descriptions>,
    pub architecture: Option<Architecture>,
}

/// Every distinct description that a model has had. None is dropped, so that one can be borrowed from a shared model.
#[derive(Default)]
struct Descriptions {
    first: Link,
    current: AtomicUsize,
}

#[derive(Default)]
struct Link {
    description: Description,
    next: OnceLock<Box<Link>>,
}

impl About {
    pub fn description(&self) -> &Description {
        let Descriptions { first, current } = &*self.descriptions;
        let mut links = std::iter::successors(Some(first), |link| link.next.get().map(|next| &**next));
        &links.nth(current.load(Ordering::Acquire)).unwrap_or(first).description
    }

    /// Replaces the description for every clone.
    pub fn set(&self, description: Description) {
        let mut link = &self.descriptions.first;
        let mut place = 0;
        while link.description != description {
            link = link.next.get_or_init(|| Box::new(Link { description: description.clone(), next: OnceLock::new() }));
            place += 1;
        }
        self.descriptions.current.store(place, Ordering::Release);
    }

    /// Replaces the description for this model and its future clones alone.
    pub fn fork(&mut self, description: Description) {
        let first = Link { description, next: OnceLock::new() };
        self.descriptions = Arc::new(Descriptions { first, current: AtomicUsize::new(0) });
    }
}

impl Model {
    /// What it was trained with, as far as that is known.
    pub fn description(&self) -> &Description {
        self.about.description()
    }

    /// The names of the classes that it was trained on, in the order of its outputs; empty if they are not known.
    pub fn classes(&self) -> &[String] {
        self.description().classes()
    }

    /// The model file or built-in model that it was built from, if it was.
    pub fn architecture(&self) -> Option<&Architecture> {
        self.about.architecture.as_ref()
    }

    /// Notes that it is being trained on `data`, which [`Dataset::for_training`] has given.
    pub(crate) fn record(&self, data: &Dataset) -> Result<()> {
        self.about.set(data.describe(self.description())?);
        Ok(())
    }
}
