//! Bringing data to a model's description, so that nothing about it is guessed a second time.

use tare_core::{DType, Result, ensure};

use super::description::{Layout, Scaling};
use super::formats::table::Rows;
use super::{Column, Dataset, Description, Numbers, Split, Values};
use crate::Model;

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
        self.with_columns_of(known)?.scaled_as(known.scaling)
    }

    /// With the inputs and the classes of `known` as far as they apply, for more training.
    pub(super) fn continuing(mut self, known: &Description) -> Result<Self> {
        self.continue_classes(&known.classes)?;
        let mut data = self.with_columns_of(known)?;
        // A program's own floats are what it wants the model to see from now on.
        let are_own = data.train.numbers == Numbers::Given && data.train.inputs().dtype() != DType::U8;
        if are_own && data.description.table.is_none() {
            return Ok(data);
        }
        data.clone().scaled_as(known.scaling).or_else(|error| {
            let note = "the data is scaled otherwise than the weights' was, so they must adapt";
            data.notes.push(format!("{note} ({error})"));
            Ok(data)
        })
    }

    /// With a table's columns in the order and the encoding of `known`.
    pub(super) fn with_columns_of(mut self, known: &Description) -> Result<Self> {
        let Some(layout) = known.features() else { return Ok(self) };
        match self.description.features() {
            Some(own) if own.features == layout.features => {}
            Some(_) if self.train.rows.is_some() => {
                let mut notes = Vec::new();
                let shape = known.input.clone().unwrap_or_else(|| vec![layout.inputs()]);
                self = self.encoded(layout.clone(), shape, &mut notes)?.with_notes(notes);
            }
            Some(own) => {
                let agree = own.names().zip(layout.names()).is_none_or(|(ours, theirs)| ours == theirs);
                let advice = "read the file with `Loader::for_model`";
                ensure!(agree, Data, "the pixels' columns differ from the model's; {advice}");
            }
            // Bare numbers for each input can only be meant in the model's order.
            None if self.input_shape() == [layout.inputs()] => self.description.table = Some(layout.clone()),
            None => {}
        }
        Ok(self)
    }

    /// With a table's gaps filled from the rows that are now the training rows.
    pub(super) fn refilled(mut self) -> Result<Self> {
        let Some((rows, mut layout)) = self.train.rows.as_ref().zip(self.description.features().cloned()) else {
            return Ok(self);
        };
        rows.set_fills(&mut layout)?;
        if !std::iter::once(&self.train).chain(&self.test).flat_map(|split| &split.rows).any(Rows::have_gaps) {
            self.description.table = Some(layout);
            return Ok(self);
        }
        let shape = self.input_shape().to_vec();
        self.encoded(layout, shape, &mut Vec::new())
    }

    fn encoded(mut self, layout: Layout, shape: Vec<usize>, notes: &mut Vec<String>) -> Result<Self> {
        for split in std::iter::once(&mut self.train).chain(&mut self.test) {
            let Some(rows) = &split.rows else { continue };
            split.inputs[0] = rows.column(&layout, &shape, notes)?;
            split.numbers = Numbers::Written;
            self.description.scale(split, notes)?;
        }
        self.description.table = Some(layout);
        self.description.input = Some(shape);
        Ok(self)
    }

    pub(super) fn scaled_as(mut self, scaling: Option<Scaling>) -> Result<Self> {
        let Some(scaling) = scaling.filter(|&scaling| Some(scaling) != self.description.scaling) else {
            return Ok(self);
        };
        scaling.apply(&mut self.train, &mut self.notes)?;
        if let Some(test) = &mut self.test {
            scaling.apply(test, &mut self.notes)?;
            self.train.share_type_with(test);
        }
        self.description.scaling = Some(scaling);
        Ok(self)
    }

    /// With the test split that the model of `known` had, in place of one that nobody asked for.
    fn split_as(mut self, known: &Description) -> Result<Self> {
        let differs = self.split_is_default && known.split != self.description.split;
        let Some(rule) = known.split.clone().filter(|_| differs) else { return Ok(self) };
        if let Some(test) = self.test.take() {
            self.train = self.train.joined(test);
        }
        self.draw(rule)
    }
}

/// Samples from memory for `model` to predict. The first axis counts them.
pub(crate) fn unlabelled(inputs: Values, model: &Model) -> Result<Split> {
    let inputs = Column::unexamined(inputs.channels_last()?)?;
    let mut split = Split::new(inputs, |index| format!("sample {index}"));
    model.description().scale(&mut split, &mut Vec::new()).map(|()| split)
}
