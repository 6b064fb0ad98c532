//! The steps between any reader and a dataset that is ready for use.

use std::path::Path;

use tare_core::{DType, Result, ensure};

use super::column::check_shape;
use super::description::{HoldOut, Scaling};
use super::loader::Purpose;
use super::{Dataset, Loader, Numbers, Split, formats};

/// The share of each class that is tested on when data that needs a test split has none.
const HELD_OUT: f64 = 0.2;

impl Loader {
    pub(super) fn check(&self) -> Result<()> {
        let white = self.pixel_max.unwrap_or(1.0);
        ensure!(white.is_finite() && white > 0.0, Invalid, "the number for white must be above 0, not {white}");
        check_shape(&self.shape)
    }

    /// The data at `path` as it describes itself, except for the columns that the model knows.
    pub(super) fn read(&self, path: &Path, alone: bool) -> Result<Dataset> {
        self.check()?;
        let mut data = formats::open(path, self, alone)?;
        let is_training = self.purpose == Purpose::Training;
        if is_training && data.description.table.is_none() {
            let is_used = self.label_column.is_some() || !self.ignored_columns.is_empty();
            data.notes
                .extend(is_used.then(|| format!("{} is no table, so no column is chosen or left out", path.display())));
        }
        if let Some(white) = self.pixel_max {
            ensure!(
                !data.is_table,
                Invalid,
                "{} is read as a table, which has no pixels for --pixel-max",
                path.display()
            );
            data.splits_mut().for_each(|split| self.divide(split));
            match data.train.numbers {
                Numbers::Divided => data.description.scaling = Some(Scaling::UpTo(white)),
                _ => data.notes.push(format!("{} holds image files, whose white needs no --pixel-max", path.display())),
            }
        }
        data.description.channels_last = self.channels_last.or(self.known.channels_last);
        data.split_is_default |= data.is_table && self.is_free();
        data.split_is_default &= data.test.is_none();
        Ok(data)
    }

    /// Divides a file's numbers by what the user says is white.
    pub(super) fn divide(&self, split: &mut Split) {
        if let Some(white) = self.pixel_max.filter(|_| split.numbers == Numbers::Written) {
            split.divide(white);
        }
    }

    /// Those of a file's training and test parts that are to be read, if it has them.
    pub(super) fn wanted<T>(&self, [train, test]: [Option<T>; 2], notes: &mut Vec<String>) -> std::vec::IntoIter<T> {
        let skips_training = self.purpose != Purpose::Training && train.is_some() && test.is_some();
        notes.extend(skips_training.then(|| "the data has a test split, so only that is read".into()));
        Vec::from_iter(train.filter(|_| !skips_training).into_iter().chain(test)).into_iter()
    }

    /// Brings `data` to the model's description, and draws its test split.
    pub(super) fn finish(&self, data: Dataset) -> Result<Dataset> {
        let is_training = self.purpose == Purpose::Training;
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
            data.notes
                .push("the outputs have no names (--classes), so they are taken to be these classes in order".into());
        }
        Ok(data.with_notes(Vec::new()))
    }

    /// How the test split is to be drawn, if one is.
    fn rule(&self, data: &Dataset) -> Result<Option<HoldOut>> {
        let earlier = self.known.split.as_ref();
        let usual = earlier.map(|rule| rule.share).or(data.split_is_default.then_some(HELD_OUT));
        let usual = usual.filter(|_| self.purpose == Purpose::Training && data.test.is_none());
        let Some(share) = self.hold_out.or(usual).filter(|&share| share != 0.0) else { return Ok(None) };
        ensure!(
            data.test.is_none(),
            Invalid,
            "the data has a test split already, so none is held out; leave out --hold-out"
        );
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
