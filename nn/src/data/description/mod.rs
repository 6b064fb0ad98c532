//! What is decided once about a model's inputs and outputs, and then holds for every file that it meets.

mod classes;
mod hold_out;
mod layout;
mod scaling;

use serde::{Deserialize, Serialize};
use tare_core::{Result, ensure};

pub use self::classes::Classes;
pub use self::hold_out::HoldOut;
pub use self::layout::{Feature, Layout, Place};
pub use self::scaling::{Scaling, is_pictorial};
use super::{Split, check_shape, listed};

/// What a model was trained with: the input's shape, scaling, mean and standard deviation, a table's columns and their
/// encodings, the classes, and how the test split was drawn. Training records it, and it is saved with the weights.
// The names of these fields, and of those within them, are the stored format.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Description {
    pub(crate) input: Option<Vec<usize>>,
    /// One for each channel or for all. It comes with `std` or not at all.
    pub(super) mean: Option<Vec<f32>>,
    pub(super) std: Option<Vec<f32>>,
    /// Unknown for weights that tare has not trained, and for those of version 1.
    pub(super) scaling: Option<Scaling>,
    /// Whether the weights were trained when each file's scale was judged by itself, as it then still is.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) version_1: bool,
    /// Whether a row has all of a pixel's channels together, if training was told.
    pub(super) channels_last: Option<bool>,
    pub(super) table: Option<Layout>,
    #[serde(flatten)]
    pub(super) classes: Classes,
    pub(super) split: Option<HoldOut>,
    /// The keys of a few of the samples that were trained on. Data that overlaps those samples much has some of them.
    pub(super) trained_on: Vec<u32>,
}

impl Description {
    /// One sample's shape, if it is known.
    pub fn input_shape(&self) -> Option<&[usize]> {
        self.input.as_deref()
    }

    /// The names of the classes, in the order of the outputs; empty if they are not known.
    pub fn classes(&self) -> &[String] {
        &self.classes.names
    }

    /// The share of the samples that training held out for testing, if it drew the split itself.
    pub fn held_out(&self) -> Option<f64> {
        self.split.as_ref().map(|split| split.share)
    }

    /// What the model's input holds before any mean and std apply, in words: a table's columns, or how pixels are
    /// scaled.
    pub fn inputs_in_words(&self) -> String {
        const SHOWN: usize = 40;
        let is_image = self.input_shape().is_none_or(is_pictorial);
        let usual = if is_image { Scaling::Pixels } else { Scaling::Plain };
        let scaling = self.scaling.unwrap_or(usual).in_words();
        let Some(layout) = self.features().filter(|_| self.input_shape().is_none_or(|shape| shape.len() != 3)) else {
            return scaling;
        };
        let feature = |feature: &Feature| match &feature.words[..] {
            [] => feature.place.to_string(),
            [no, yes] => format!("{} (0 for {no}, 1 for {yes})", feature.place),
            words => format!("{} (an input for each of {})", feature.place, listed(words, 8)),
        };
        format!("{scaling}, from {}", listed(layout.features.iter().map(feature), SHOWN))
    }

    /// Brings the samples of `split` to the scale that the model must see, if that is known.
    pub(super) fn scale(&self, split: &mut Split, notes: &mut Vec<String>) -> Result<()> {
        self.scaling.map_or(Ok(()), |scaling| scaling.apply(split, notes))
    }

    /// The table's layout, if it tells what the inputs are.
    pub(super) fn features(&self) -> Option<&Layout> {
        self.table.as_ref().filter(|layout| !layout.features.is_empty())
    }

    pub(crate) fn with_class_names(mut self, names: Vec<String>) -> Result<Self> {
        self.classes = self.classes.renamed(names)?;
        Ok(self)
    }

    /// The same for a model with a new last layer, whose outputs are free for any classes.
    #[must_use]
    pub fn without_classes(self) -> Self {
        Self { classes: Classes::default(), ..self }
    }

    /// Each channel's mean, and each one's standard deviation, if the model applies any.
    pub fn statistics(&self) -> Option<[&[f32]; 2]> {
        Some([self.mean.as_deref()?, self.std.as_deref()?])
    }

    pub(crate) fn with_statistics(self, mean: &[f32], std: &[f32]) -> Result<Self> {
        let paired = !mean.is_empty() && mean.len() == std.len();
        ensure!(paired, Invalid, "mean and std need one value for each channel, but they are {mean:?} and {std:?}");
        let usable = mean.iter().chain(std).all(|value| value.is_finite()) && std.iter().all(|&std| std > 0.0);
        ensure!(usable, Invalid, "mean must be finite and std above 0, but they are {mean:?} and {std:?}");
        Ok(Self { mean: Some(mean.to_vec()), std: Some(std.to_vec()), ..self })
    }

    /// A description from a file, with the class names that are stored beside it.
    pub(crate) fn checked(mut self, classes: Vec<String>) -> Result<Self> {
        self.classes.names = classes;
        self.classes.check()?;
        if let Some(Scaling::UpTo(white)) = self.scaling {
            ensure!(white.is_finite() && white > 0.0, Data, "the number for white is {white}");
        }
        self.input.as_deref().map_or(Ok(()), check_shape)?;
        self.table.as_ref().map_or(Ok(()), Layout::check)?;
        let share = self.held_out().unwrap_or(0.0);
        ensure!((0.0..1.0).contains(&share), Data, "the share that was held out is {share}");
        match [self.mean.take(), self.std.take()] {
            [None, None] => Ok(self),
            [mean, std] => self.with_statistics(&mean.unwrap_or_default(), &std.unwrap_or_default()),
        }
    }

    /// The same without the class names, which are stored apart.
    pub(crate) fn unnamed(mut self) -> Self {
        self.classes.names.clear();
        self
    }

    /// Whether it tells more than a model file does.
    pub(crate) fn is_from_training(&self) -> bool {
        self.scaling.is_some()
    }

    /// That of a model which `own` described until it took the weights that this describes. A model keeps the shape
    /// that it was built for, and its mean and deviation unless the weights have theirs.
    pub(crate) fn loaded_over(mut self, own: &Self, built_for: Option<&[usize]>) -> Self {
        self.input = built_for.map(<[_]>::to_vec).or(self.input).or_else(|| own.input.clone());
        if self.mean.is_none() {
            self.mean = own.mean.clone();
            self.std = own.std.clone();
        }
        self
    }
}
