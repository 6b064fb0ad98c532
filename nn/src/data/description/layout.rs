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

    /// Writes the inputs for a word, and tells whether it is a known one.
    pub fn encode_word(&self, word: Option<&str>, inputs: &mut [f32]) -> bool {
        let place = self.words.iter().position(|known| Some(&**known) == word);
        if self.words.len() == 2 {
            inputs[0] = place.map_or(0.5, |place| place as f32);
        } else if let Some(place) = place {
            inputs[place] = 1.0;
        }
        place.is_some()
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

    pub fn has_names(&self) -> bool {
        !self.features.is_empty() && self.features.iter().all(|feature| feature.place.name.is_some())
    }

    /// For each input, whether it stands for a word.
    pub fn word_inputs(&self) -> Vec<bool> {
        self.features.iter().flat_map(|feature| vec![!feature.words.is_empty(); feature.inputs()]).collect()
    }
}
