//! Bringing data to a model's description, so that nothing about it is guessed a second time.

use tare_core::{DType, Result};

use super::{Dataset, Description, Numbers, Split, Values};
use crate::Model;

impl Split {
    /// These samples as the model of `known` must see them.
    pub(super) fn read_as(mut self, known: &Description, notes: &mut Vec<String>) -> Result<Self> {
        if let Some(scaling) = known.scaling {
            scaling.apply(&mut self, notes)?;
        }
        Ok(self)
    }
}

impl Dataset {
    /// This data as `model` is to be trained on it. Its notes are only those of what that took.
    pub(crate) fn for_training(&self, model: &Model) -> Result<Self> {
        self.check_columns(true)?;
        let known = model.description();
        let mut data = self.clone().continuing(known)?.split_as(known)?;
        if data.test.is_some() {
            data.note_overlap(known)?;
        }
        data.notes.retain(|note| !self.notes.contains(note));
        Ok(data)
    }

    /// This data as `model` is to be tested on it.
    pub(crate) fn for_evaluation(&self, model: &Model) -> Result<Self> {
        self.check_columns(false)?;
        self.clone().matching(model.description())?.split_as(model.description())
    }

    /// The description of a model that had `earlier` and is now trained on this data.
    pub(crate) fn describe(&self, earlier: &Description) -> Result<Description> {
        let description = Description { trained_on: self.witnesses(&earlier.trained_on)?, ..self.description.clone() };
        Ok(description.loaded_over(earlier, Some(self.input_shape())))
    }

    /// With the inputs and the classes of `known`, for testing.
    pub(super) fn matching(mut self, known: &Description) -> Result<Self> {
        self.match_classes(&known.classes)?;
        self.read_as(known)
    }

    /// With the inputs and the classes of `known` as far as they apply, for more training.
    pub(super) fn continuing(mut self, known: &Description) -> Result<Self> {
        self.continue_classes(&known.classes)?;
        // A program's own floats are what it wants the model to see from now on.
        if self.train.numbers == Numbers::Given && self.train.inputs().dtype() != DType::U8 {
            return Ok(self);
        }
        self.clone().read_as(known).or_else(|error| {
            self.notes
                .push(format!("the data is scaled otherwise than the weights' was, so they must adapt ({error})"));
            Ok(self)
        })
    }

    fn read_as(mut self, known: &Description) -> Result<Self> {
        if known.scaling.is_none() || known.scaling == self.description.scaling {
            return Ok(self);
        }
        self.train = self.train.read_as(known, &mut self.notes)?;
        if let Some(test) = self.test.take() {
            let mut test = test.read_as(known, &mut self.notes)?;
            self.train.share_type_with(&mut test);
            self.test = Some(test);
        }
        self.description.scaling = known.scaling;
        Ok(self)
    }

    /// With the test split that the model of `known` had, in place of one that nobody asked for.
    fn split_as(mut self, known: &Description) -> Result<Self> {
        let differs = self.split_is_default && known.split != self.description.split;
        let Some(rule) = known.split.clone().filter(|_| differs) else { return Ok(self) };
        if let Some(test) = self.test.take() {
            self.train = self.train.joined(&test);
        }
        self.draw(rule)
    }
}

/// Samples from memory for `model` to predict. The first axis counts them.
pub(crate) fn unlabelled(inputs: Values, model: &Model) -> Result<Split> {
    Split::new(inputs.into_column()?, |index| format!("sample {index}")).read_as(model.description(), &mut Vec::new())
}
