//! How a classifier did, sample by sample and class by class.

use std::collections::BTreeMap;
use std::fmt;

use tare_core::{Device, Result, Tensor, ensure, error};

use crate::data::{self, Dataset, Split};
use crate::{Model, Predictor, Trained, predict_batches};

/// What a classifier made of one labelled sample.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer {
    /// The true class.
    pub label: usize,
    /// The class with the highest output.
    pub guess: usize,
    /// The probability that the model gave its guess.
    pub confidence: f32,
    /// The cross-entropy.
    pub loss: f32,
}

/// How the samples of one class fared.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClassScore {
    /// The class's place among the model's outputs.
    pub class: usize,
    /// Its samples.
    pub samples: usize,
    /// Those that the model got right.
    pub right: usize,
    /// The samples, of any class, that the model took for this one.
    pub guessed: usize,
}

impl ClassScore {
    /// The share of its samples that are right, unless it has none.
    pub fn accuracy(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.right as f64 / self.samples as f64)
    }
}

/// A classifier's answers on labelled samples, from [`Predictor::classify`] or [`Trained::evaluation`].
#[derive(Clone)]
pub struct Evaluation {
    classes: Vec<String>,
    answers: Vec<Answer>,
    samples: Split,
    labels: Vec<u32>,
}

impl Evaluation {
    fn new(model: &Model, data: &Dataset) -> Result<Self> {
        let data = data.for_evaluation(model)?;
        let samples = data.evaluated().clone();
        let labels =
            samples.labels()?.ok_or_else(|| error!(Invalid, "the targets are not one class for each sample"))?;
        Ok(Self { classes: data.classes().to_vec(), answers: Vec::new(), samples, labels })
    }

    /// Takes the outputs of the next `samples` samples.
    fn add(&mut self, outputs: &[f32], samples: usize) -> Result<()> {
        let width = outputs.len() / samples;
        ensure!(width > 1, Shape, "a classifier has an output for each of several classes, but this model has {width}");
        for logits in outputs.chunks(width) {
            let sample = self.answers.len();
            let label = self.labels[sample] as usize;
            let name = || self.samples.name(sample);
            ensure!(label < width, Data, "{}: label {label} is out of range: the model has {width} outputs", name());
            ensure!(
                logits.iter().all(|logit| logit.is_finite()),
                Data,
                "{}: the model's outputs are not finite",
                name()
            );
            let guess = (0..width).fold(0, |best, class| if logits[class] > logits[best] { class } else { best });
            let total: f64 = logits.iter().map(|&logit| f64::from(logit - logits[guess]).exp()).sum();
            let loss = total.ln() as f32 + (logits[guess] - logits[label]);
            self.answers.push(Answer { label, guess, confidence: total.recip() as f32, loss });
        }
        // A model may have more outputs than its data had classes.
        self.classes.extend((self.classes.len()..width).map(|class| class.to_string()));
        Ok(())
    }

    /// The name of each of the model's outputs.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// One for each sample, in order.
    pub fn answers(&self) -> &[Answer] {
        &self.answers
    }

    /// The share of right answers, from 0 to 1.
    pub fn accuracy(&self) -> f64 {
        self.answers.iter().filter(|answer| answer.guess == answer.label).count() as f64 / self.answers.len() as f64
    }

    /// The mean cross-entropy.
    pub fn loss(&self) -> f64 {
        self.answers.iter().map(|answer| f64::from(answer.loss)).sum::<f64>() / self.answers.len() as f64
    }

    /// The classes that have samples or were guessed, in order.
    pub fn by_class(&self) -> Vec<ClassScore> {
        let empty = |class| ClassScore { class, samples: 0, right: 0, guessed: 0 };
        let mut scores: Vec<_> = (0..self.classes.len()).map(empty).collect();
        for answer in &self.answers {
            scores[answer.label].samples += 1;
            scores[answer.label].right += usize::from(answer.guess == answer.label);
            scores[answer.guess].guessed += 1;
        }
        scores.retain(|score| score.samples + score.guessed > 0);
        scores
    }

    /// The confusion matrix without its zeros: the count of samples under each true class and guess.
    pub fn confusion(&self) -> BTreeMap<(usize, usize), usize> {
        let mut counts = BTreeMap::new();
        self.answers.iter().for_each(|answer| *counts.entry((answer.label, answer.guess)).or_default() += 1);
        counts
    }

    /// The name of the sample that has this place among the [`answers`](Self::answers), and its input before any mean
    /// and std, as a batch of one on the CPU.
    pub fn sample(&self, index: usize) -> Result<(String, Tensor)> {
        ensure!(index < self.samples.len(), Invalid, "there is no sample {index} among {}", self.samples.len());
        Ok((self.samples.name(index), data::tensor(self.samples.inputs(), &[index as u32], Device::cpu())?))
    }
}

impl fmt::Debug for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Evaluation({} samples, accuracy {})", self.answers.len(), self.accuracy())
    }
}

impl Predictor {
    /// A classifier's answers on the test split, or on the training split of data that has no other. It runs under the
    /// plan of [`predict`](Self::predict), and keeps a few numbers for each sample rather than its outputs.
    pub fn classify(&self, data: &Dataset) -> Result<Evaluation> {
        let mut evaluation = Evaluation::new(&self.model, data)?;
        predict_batches(self, &evaluation.samples.clone(), |outputs, samples| {
            evaluation.add(outputs, samples).map(|()| true)
        })?;
        Ok(evaluation)
    }
}

impl Trained {
    /// A classifier's answers on the test split of `data`, which it was trained with, from
    /// [`test_outputs`](Self::test_outputs). There are none where those are missing.
    pub fn evaluation(&self, data: &Dataset) -> Result<Option<Evaluation>> {
        let Some(outputs) = &self.test_outputs else { return Ok(None) };
        let mut evaluation = Evaluation::new(&self.model, data)?;
        let samples = outputs.shape()[0];
        ensure!(samples == evaluation.labels.len(), Invalid, "this is not the data that the model was tested on");
        evaluation.add(&outputs.to_vec()?, samples)?;
        Ok(Some(evaluation))
    }
}
