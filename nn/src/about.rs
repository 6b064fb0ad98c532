//! What a model knows of its data and origin, besides its weights.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tare_core::{Result, ensure};

use crate::Model;
use crate::data::Description;
use crate::files::Architecture;

/// Clones share the description as they share the weights, because loading and training change both.
#[derive(Clone, Default)]
pub(crate) struct About {
    /// Every distinct description that it has had. None is dropped, so that one can be borrowed from a shared model.
    descriptions: Arc<Link>,
    /// The place among them of the one that holds.
    current: Arc<AtomicUsize>,
    pub architecture: Option<Architecture>,
}

#[derive(Default)]
struct Link {
    description: Description,
    next: OnceLock<Box<Link>>,
}

impl About {
    pub fn description(&self) -> &Description {
        let first = &*self.descriptions;
        let mut links = std::iter::successors(Some(first), |link| link.next.get().map(|next| &**next));
        &links.nth(self.current.load(Ordering::Acquire)).unwrap_or(first).description
    }

    /// Replaces the description for every clone.
    pub fn set(&self, description: Description) {
        let mut link = &*self.descriptions;
        let mut place = 0;
        while link.description != description {
            link = link.next.get_or_init(|| Box::new(Link { description: description.clone(), next: OnceLock::new() }));
            place += 1;
        }
        self.current.store(place, Ordering::Release);
    }

    /// Replaces the description for this model and its future clones alone.
    pub fn fork(&mut self, description: Description) {
        self.descriptions = Arc::new(Link { description, next: OnceLock::new() });
        self.current = Arc::default();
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

    /// Names classes that have only numbers, from the lowest up, or the outputs of a model whose classes are unknown.
    /// Files may go on labelling them by number.
    pub fn with_classes(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let names: Vec<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        if let Some(outputs) = self.architecture().map(Architecture::outputs).transpose()? {
            let fits = names.len() == outputs || names.len() == self.classes().len();
            ensure!(fits, Invalid, "there are {} names for the model's {outputs} outputs", names.len());
        }
        let description = self.description().clone().with_class_names(names)?;
        self.about.fork(description);
        Ok(self)
    }

    /// Replaces its description, for weights that come from elsewhere than a file of their own, such as a checkpoint.
    #[must_use]
    pub fn with_description(mut self, description: &Description) -> Self {
        let built_for = self.architecture().map(Architecture::input_shape);
        let description = description.clone().loaded_over(self.description(), built_for);
        self.about.fork(description);
        self
    }

    /// The names of its layers that have weights, at the top level and in order. The last is the head.
    pub fn layer_names(&self) -> Vec<String> {
        let top = |(name, _): (String, _)| name.split('.').next().unwrap_or_default().to_owned();
        let mut names: Vec<_> = self.state_dict().into_iter().map(top).collect();
        names.dedup();
        names
    }
}
