//! Telling the user what a dataset was understood to hold.

use tare_core::{Result, error};

use super::{Dataset, Split, listed};
use crate::Model;

/// Accuracy says little once one class has this share of the samples, or this many times those of another.
const DOMINANT_SHARE: f64 = 0.8;
const DOMINANT_RATIO: usize = 20;

impl Dataset {
    /// The label's column, the inputs, the classes with their counts, and the split, as `model` is to see them: a
    /// line for each.
    pub fn summary(&self, model: &Model) -> Result<String> {
        const SHOWN: usize = 100;
        let data = self.clone().continuing(model.description())?;
        let mut lines = Vec::new();
        if let Some(place) = data.description.table.as_ref().and_then(|layout| layout.label.as_ref()) {
            let name = place.name.as_ref().map(|name| format!(", '{name:.200}'")).unwrap_or_default();
            lines.push(format!("Label:   column {}{name}", place.column + 1));
        }
        let then = if model.description().statistics().is_some() { "; then standardised" } else { "" };
        lines.push(format!("Inputs:  {:?}, {}{then}", data.input_shape(), data.description.inputs_in_words()));
        if let Some(train) = data.class_sizes(&data.train)? {
            let test = data.test.as_ref().map(|test| data.class_sizes(test)).transpose()?.flatten();
            let classes = data.classes().iter().enumerate().map(|(class, name)| match &test {
                Some(test) => format!("{name:.200} ({} + {})", train[class], test[class]),
                None => format!("{name:.200} ({})", train[class]),
            });
            lines.push(format!("Classes: {}", listed(classes, SHOWN).replace('\n', " ")));
        }
        let how =
            data.description.split.as_ref().map(|rule| format!(", held out from each class with seed {}", rule.seed));
        lines.push(match data.test_len() {
            0 => format!("Split:   none; {} samples", data.train_len()),
            test => format!("Split:   {} training + {test} test samples{}", data.train_len(), how.unwrap_or_default()),
        });
        Ok(lines.join("\n"))
    }

    /// Weights for [`CrossEntropy::class_weights`](crate::CrossEntropy::class_weights) that make every class count
    /// alike in training, in the order of `model`'s outputs: the mean size of a class over its own. An empty class gets
    /// 1.
    pub fn balanced_weights(&self, model: &Model) -> Result<Vec<f32>> {
        let data = self.for_training(model)?;
        let sizes = data.class_sizes(&data.train)?;
        let sizes = sizes.ok_or_else(|| error!(Data, "balanced weights need one label for each sample"))?;
        let mean = data.train_len() as f64 / sizes.iter().filter(|&&size| size > 0).count() as f64;
        Ok(sizes.into_iter().map(|size| if size == 0 { 1.0 } else { (mean / size as f64) as f32 }).collect())
    }

    /// How many samples of `split` each class has, if each sample has one.
    fn class_sizes(&self, split: &Split) -> Result<Option<Vec<usize>>> {
        let Some(labels) = split.labels()? else { return Ok(None) };
        let mut sizes = vec![0; self.classes().len()];
        labels.into_iter().for_each(|label| sizes.get_mut(label as usize).into_iter().for_each(|size| *size += 1));
        Ok(Some(sizes))
    }

    /// Points out classes with no samples, as a stray 77 among digits makes, and one class that outweighs the others.
    pub(super) fn note_class_sizes(&mut self) -> Result<()> {
        let Some(sizes) = self.class_sizes(&self.train)? else { return Ok(()) };
        let empty = sizes.iter().filter(|&&size| size == 0).count();
        self.notes
            .extend((empty > 0).then(|| format!("{empty} of the {} classes have no training samples", sizes.len())));
        let used = || sizes.iter().zip(self.description.classes()).filter(|(size, _)| **size > 0);
        let Some(((&most, commonest), (&least, rarest))) = used().max().zip(used().min()) else { return Ok(()) };
        let share = most as f64 / self.train_len() as f64;
        if (share >= DOMINANT_SHARE || most >= DOMINANT_RATIO * least) && self.train_len() >= 10 {
            let other = if least < most { format!(" and '{rarest:.200}' has {least}") } else { String::new() };
            self.notes.push(format!(
                "warning: the classes are unbalanced: '{commonest:.200}' has {most} training samples{other}. \
                 Always answering '{commonest:.200}' scores {:.0}%, so judge by the accuracy of each class",
                100.0 * share
            ));
        }
        Ok(())
    }
}
