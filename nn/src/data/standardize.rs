//! A model's mean and standard deviation, taken from its training samples.

use tare_core::{DType, Result, ensure};

use super::description::Scaling;
use super::{Column, Dataset};
use crate::Model;

impl Model {
    /// [`normalize`](Self::normalize) by the mean and the standard deviation of the training samples of `data`: of each
    /// channel for images, and of each column for a table. Inputs that stand for words stay 0 or 1, and one that never
    /// changes is only centred.
    pub fn standardize(mut self, data: &Dataset) -> Result<Self> {
        let mut description = self.description().clone();
        let mut data = data.clone().continuing(&description)?;
        if data.description.scaling == Some(Scaling::Bytes) {
            // Dividing by 255 was only ever a stand-in for this.
            data = data.scaled_as(Some(Scaling::Plain))?;
        }
        let [mut mean, mut std] = statistics(data.train.inputs())?;
        let words = data.description.features().map(|layout| layout.word_inputs()).unwrap_or_default();
        let are_columns = words.len() == mean.len();
        for input in (0..words.len()).filter(|&input| words[input] && are_columns) {
            mean[input] = 0.0;
            std[input] = 1.0;
        }
        // The statistics mean nothing on another scale or in another order of columns.
        description.scaling = data.description.scaling;
        description.table = data.description.table;
        self.about.fork(description);
        self.normalize(&mean, &std)
    }
}

/// The mean and the standard deviation along a sample's first axis, of what the model would see.
fn statistics(inputs: &Column) -> Result<[Vec<f32>; 2]> {
    ensure!(inputs.dtype() != DType::U32, Invalid, "token ids cannot be standardised");
    let channels = inputs.shape().first().copied().unwrap_or(1);
    let each = inputs.shape().iter().skip(1).product::<usize>();
    let channel_of = |at: usize| if inputs.shape().len() == 3 { at % channels } else { at / each };
    // Sums are of the distances from each channel's first value, so that a large mean does not swamp a small spread.
    let mut origins = vec![None; channels];
    let mut sums = vec![[0f64; 2]; channels];
    for sample in 0..inputs.len {
        for (at, number) in inputs.numbers(sample)?.into_iter().enumerate() {
            let channel = channel_of(at);
            let distance = f64::from(number) - *origins[channel].get_or_insert(f64::from(number));
            sums[channel][0] += distance;
            sums[channel][1] += distance * distance;
        }
    }
    let count = (inputs.len * each) as f64;
    let unit = if inputs.dtype() == DType::U8 { 255.0 } else { 1.0 };
    let mean =
        origins.iter().zip(&sums).map(|(origin, [sum, _])| ((origin.unwrap_or(0.0) + sum / count) / unit) as f32);
    let std =
        sums.iter().map(|[sum, squares]| ((squares / count - (sum / count).powi(2)).max(0.0).sqrt() / unit) as f32);
    Ok([mean.collect(), std.map(|std| if std.is_normal() { std } else { 1.0 }).collect()])
}
