//! How a classifier did, sample by sample and class by class.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tare_core::{Device, Result, Tensor, ensure, error};

use crate::data::{self, Dataset, Split};
use crate::{Model, Predictor, Trained};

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

impl Answer {
    /// The guess, the confidence and the loss, as words that ranks can pass to each other. The confidence is NaN if an
    /// output is not finite, and the loss if the label is out of range.
    pub(crate) fn pack((&label, logits): (&u32, &[f32])) -> [u32; 3] {
        let guess = (0..logits.len()).fold(0, |best, class| if logits[class] > logits[best] { class } else { best });
        let weight = |&logit: &f32| if logit.is_finite() { f64::from(logit - logits[guess]).exp() } else { f64::NAN };
        let total: f64 = logits.iter().map(weight).sum();
        let loss = logits.get(label as usize).map_or(f32::NAN, |logit| total.ln() as f32 + (logits[guess] - logit));
        [guess as u32, (total.recip() as f32).to_bits(), loss.to_bits()]
    }
}

/// Answers that have not been checked yet.
#[derive(Clone)]
pub(crate) struct Answers {
    /// The model's outputs.
    width: usize,
    list: Arc<Vec<Answer>>,
}

impl Answers {
    pub fn unpack(width: usize, by_rank: Vec<Vec<[u32; 3]>>, labels: &[u32]) -> Self {
        let answer = |([guess, confidence, loss], &label): ([u32; 3], &u32)| Answer {
            label: label as usize,
            guess: guess as usize,
            confidence: f32::from_bits(confidence),
            loss: f32::from_bits(loss),
        };
        let mut list = Vec::with_capacity(labels.len());
        list.extend(by_rank.into_iter().flatten().zip(labels).map(answer));
        Self { width, list: Arc::new(list) }
    }
}

impl fmt::Debug for Answers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Answers({})", self.list.len())
    }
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
    answers: Arc<Vec<Answer>>,
    samples: Split,
}

impl Evaluation {
    /// `answer` is given the samples and their labels.
    fn new(model: &Model, data: &Dataset, answer: impl FnOnce(&Split, &[u32]) -> Result<Answers>) -> Result<Self> {
        let data = data.for_evaluation(model)?;
        let samples = data.evaluated().clone();
        let unlabelled = || error!(Invalid, "the targets are not one class for each sample");
        let Answers { width, list: answers } = answer(&samples, &samples.labels()?.ok_or_else(unlabelled)?)?;
        ensure!(width > 1, Shape, "a classifier has an output for each of several classes, but this model has {width}");
        for (sample, &Answer { label, confidence, .. }) in answers.iter().enumerate() {
            let name = || samples.name(sample);
            ensure!(label < width, Data, "{}: label {label} is out of range: the model has {width} outputs", name());
            ensure!(!confidence.is_nan(), Data, "{}: the model's outputs are not finite", name());
        }
        // A model may have more outputs than its data had classes.
        let mut classes = data.classes().to_vec();
        classes.extend((classes.len()..width).map(|class| class.to_string()));
        Ok(Self { classes, answers, samples })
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
        for answer in self.answers.iter() {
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
        Evaluation::new(&self.model, data, |samples, labels| {
            let samples = &data::without_targets(samples);
            let tested = self.run(samples, |runner| runner.evaluate(samples, Some(labels), false))?;
            tested.answers.ok_or_else(|| error!(Invalid, "the plan keeps no outputs"))
        })
    }
}

impl Trained {
    /// A classifier's answers on the test split of `data`, which it was trained with. There are none without
    /// [`test`](Self::test).
    pub fn evaluation(&self, data: &Dataset) -> Result<Option<Evaluation>> {
        let Some(answers) = &self.answers else { return Ok(None) };
        let evaluation = Evaluation::new(&self.model, data, |_, labels| {
            let is_same = answers.list.iter().map(|answer| answer.label as u32).eq(labels.iter().copied());
            ensure!(is_same, Invalid, "this is not the data that the model was tested on");
            Ok(answers.clone())
        });
        evaluation.map(Some)
    }
}
