//! A table's columns, and what each becomes in a model's input.

use serde::{Deserialize, Serialize};
use tare_core::{Result, ensure};

use crate::limits::COLUMNS;

/// The columns of the table that a model was trained on.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Layout {
    /// In the order of the model's inputs. Empty for pixels that go by their places or numbers alone.
    pub features: Vec<Feature>,
    pub label: Option<Place>,
    /// The names of the columns that were left out.
    pub unused: Vec<String>,
    /// How many columns the file had.
    pub width: usize,
}

/// Where a column was. The name counts wherever both files have names.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Place {
    pub name: Option<String>,
    /// Counted from 0.
    pub column: usize,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Feature {
    #[serde(flatten)]
    pub place: Place,
    /// What a column of numbers has in its gaps. Without it, a gap is an error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fill: Option<f32>,
    /// For a column of words, those that it knows, in lower case. Two make one input, which is 0 or 1, and 0.5 for
    /// anything else. More make an input each, which is 1 for that word and 0 otherwise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub words: Vec<String>,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "column {}", self.column + 1),
        }
    }
}

impl Feature {
    /// How many of the model's inputs it makes.
    pub fn inputs(&self) -> usize {
        if self.words.len() > 2 { self.words.len() } else { 1 }
    }

    /// Appends the inputs for a word, or for a gap.
    pub fn encode_word(&self, word: Option<&str>, inputs: &mut Vec<f32>) {
        let place = self.words.iter().position(|known| Some(&**known) == word);
        match self.words.len() {
            2 => inputs.push(place.map_or(0.5, |place| place as f32)),
            count => inputs.extend((0..count).map(|input| f32::from(place == Some(input)))),
        }
    }
}

impl Layout {
    /// Refuses what no table could have given.
    pub(super) fn check(&self) -> Result<()> {
        let mut places = self.features.iter().map(|feature| &feature.place).chain(&self.label);
        ensure!(self.width <= COLUMNS, Data, "{} columns are over the limit of {COLUMNS}", self.width);
        ensure!(places.all(|place| place.column < self.width), Data, "a column lies past the table's {}", self.width);
        let mut fills = self.features.iter().filter_map(|feature| feature.fill);
        ensure!(fills.all(f32::is_finite), Data, "a gap would be filled with a number that is not finite");
        Ok(())
    }

    /// How many inputs the features make.
    pub fn inputs(&self) -> usize {
        self.features.iter().map(Feature::inputs).sum()
    }

    /// The features' names, if all have one.
    pub fn names(&self) -> Option<Vec<&str>> {
        self.features.iter().map(|feature| feature.place.name.as_deref()).collect()
    }

    /// Whether the features are numbers that can have no gaps, as pixels are.
    pub fn are_bare(&self) -> bool {
        self.features.iter().all(|feature| feature.fill.is_none() && feature.words.is_empty())
    }

    /// For each input, whether it stands for a word.
    pub fn word_inputs(&self) -> Vec<bool> {
        self.features.iter().flat_map(|feature| vec![!feature.words.is_empty(); feature.inputs()]).collect()
    }
}
