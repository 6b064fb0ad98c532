//! The steps between any reader and a dataset that is ready for use.

use std::path::Path;

use tare_core::{DType, Result, ensure};

use super::column::check_shape;
use super::description::{HoldOut, Scaling};
use super::{Dataset, Loader, Numbers, Split, formats, resize};

/// The share of each class that is tested on when data that needs a test split has none.
const HELD_OUT: f64 = 0.2;

/// A loader at work, with what it has decided so far that the user should know.
pub(super) struct Reader<'a> {
    pub loader: &'a Loader,
    pub notes: Vec<String>,
}

impl std::ops::Deref for Reader<'_> {
    type Target = Loader;

    fn deref(&self) -> &Loader {
        self.loader
    }
}

impl Reader<'_> {
    /// Of a file's training part and its test part, or the only one that it has, those that are to be read.
    pub fn wanted<T>(&mut self, mut parts: Vec<T>) -> Vec<T> {
        if parts.len() == 2 && !self.is_training() {
            self.notes.push("the data has a test split, so only that is read".into());
            parts.remove(0);
        }
        parts
    }
}

impl Loader {
    pub(super) fn reader(&self) -> Reader<'_> {
        Reader { loader: self, notes: Vec::new() }
    }

    /// The data that `read` gives, with the notes that it takes.
    pub(super) fn noting(&self, read: impl FnOnce(&mut Reader) -> Result<Dataset>) -> Result<Dataset> {
        let mut reader = self.reader();
        Ok(read(&mut reader)?.with_notes(reader.notes))
    }

    pub(super) fn check(&self) -> Result<()> {
        let white = self.pixel_max.unwrap_or(1.0);
        ensure!(white.is_finite() && white > 0.0, Invalid, "the number for white must be above 0, not {white}");
        check_shape(&self.shape)
    }

    /// The data at `path` as it describes itself, except for the columns that the model knows.
    pub(super) fn read(&self, path: &Path, alone: bool) -> Result<Dataset> {
        self.check()?;
        let mut data = self.noting(|reader| formats::open(path, reader, alone))?;
        let path = path.display();
        let names_columns = self.label_column.is_some() || !self.ignored_columns.is_empty();
        if names_columns && self.is_training() && data.description.table.is_none() {
            data.notes.push(format!("{path} is no table, so no column is chosen or left out"));
        }
        // A model that takes as many values as an image has may be meant for one.
        let may_be_images = !data.is_table || self.must_fit && resize::as_image(data.input_shape()).is_some();
        if self.channels_last.is_some() && !(may_be_images && data.train.numbers == Numbers::Written) {
            data.notes.push(format!("--channels is for images in an array or a CSV file, so {path} has no use for it"));
        }
        if let Some(white) = self.pixel_max {
            ensure!(!data.is_table, Invalid, "{path} is read as a table, which has no pixels for --pixel-max");
            data.splits_mut().for_each(|split| self.divide(split));
            match data.train.numbers {
                Numbers::Divided => data.description.scaling = Some(Scaling::UpTo(white)),
                _ => data.notes.push(format!("{path} holds image files, whose white needs no --pixel-max")),
            }
        }
        data.description.channels_last = self.channels_last.or(self.known.channels_last);
        data.split_is_default |= data.is_table && !self.must_fit;
        data.split_is_default &= data.test.is_none();
        Ok(data)
    }

    /// Divides a file's numbers by what the user says is white.
    pub(super) fn divide(&self, split: &mut Split) {
        if let Some(white) = self.pixel_max.filter(|_| split.numbers == Numbers::Written) {
            split.divide(white);
        }
    }

    /// Brings `data` to the model's description, and draws its test split.
    pub(super) fn finish(&self, data: Dataset) -> Result<Dataset> {
        let is_training = self.is_training();
        let mut data = if is_training { data.continuing(&self.known)? } else { data.matching(&self.known)? };
        if let Some(rule) = self.rule(&data)? {
            data = if self.splits_by_row { data.draw_by_row(&rule)? } else { data.draw(rule)? };
        }
        data.split_is_default &= is_training && self.hold_out.is_none() && !self.splits_by_row;
        if self.known.features().is_none() {
            data = data.refilled()?;
        }
        if data.test.is_some() || !is_training {
            data.note_overlap(&self.known)?;
        }
        if self.known.scaling.is_none() && !(is_training && data.is_table) {
            data.notes.extend(scale_note(&data.train));
        }
        if is_training {
            data.note_class_sizes()?;
        } else if self.known.classes().is_empty() && !data.numbered {
            let note = "the outputs have no names (--classes), so they are taken to be these classes in order";
            data.notes.push(note.into());
        }
        Ok(data.with_notes(Vec::new()))
    }

    /// How the test split is to be drawn, if one is.
    fn rule(&self, data: &Dataset) -> Result<Option<HoldOut>> {
        let earlier = self.known.split.as_ref();
        let usual = earlier.map(|rule| rule.share).or(data.split_is_default.then_some(HELD_OUT));
        let usual = usual.filter(|_| self.is_training() && data.test.is_none());
        let Some(share) = self.hold_out.or(usual).filter(|&share| share != 0.0) else { return Ok(None) };
        let advice = "leave out --hold-out";
        ensure!(data.test.is_none(), Invalid, "the data has a test split already, so none is held out; {advice}");
        Ok(Some(match earlier {
            Some(rule) if rule.share == share => rule.clone(),
            _ => HoldOut::new(share, earlier.map_or(self.seed, |rule| rule.seed)),
        }))
    }
}

/// Says so where dividing a file's numbers by 255, or not dividing, may come as a surprise.
pub(super) fn scale_note(split: &Split) -> Option<String> {
    let inputs = split.inputs();
    if split.numbers != Numbers::Written {
        return None;
    }
    if inputs.dtype() == DType::U8 {
        let mut levels = vec![0; inputs.sample_bytes()];
        let is_dim = |sample| (inputs.read)(sample, &mut levels).is_ok() && levels.iter().all(|&level| level <= 16);
        let is_surprise = inputs.shape().len() != 3 || (0..split.len()).all(is_dim);
        return is_surprise
            .then(|| "the values are whole numbers below 256, so they are divided by 255 as pixels".into());
    }
    let [low, high] = inputs.range?;
    let note = "the values pass 100 but are not 8-bit pixels, so they are not divided by 255 (--pixel-max would)";
    (high.max(-low) > 100.0).then(|| note.into())
}
