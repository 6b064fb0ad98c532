//! Cross-entropy. Plain labels have a kernel; weights, ignored labels and soft targets are tensor code.

use std::sync::Arc;

use crate::graph::{Form, IndexRange, Op};
use crate::{DType, Real, Result, Tensor, ensure, error, record};

/// A mean that may be weighted: the mean of the weighted terms, and the mean of their weights.
pub struct WeightedMean {
    /// One number.
    pub terms: Tensor,
    /// One number, or none for a plain mean.
    pub weights: Option<Tensor>,
}

impl WeightedMean {
    /// It is 0 if nothing has any weight.
    pub fn value(&self) -> Result<Tensor> {
        let Some(weights) = &self.weights else { return Ok(self.terms.clone()) };
        &self.terms / weights.where_cond(weights, &weights.scalar(f32::INFINITY)?)?
    }
}

/// The options of cross-entropy.
#[derive(Clone, Debug, Default)]
pub struct ClassOptions {
    /// The share of each target's weight that is spread over all classes.
    pub smoothing: f32,
    /// One for each class.
    pub weights: Option<Vec<f32>>,
    /// A label that counts for nothing.
    pub ignored: Option<u32>,
}

impl Tensor {
    /// The mean cross-entropy of logits `[N, classes, ..]`, as in PyTorch. The targets are labels `[N, ..]`, or
    /// probabilities of the logits' shape. Logits `[N * T, classes]` also go with labels `[N, T]`. `smoothing` is the
    /// share of each target's weight that is spread over all classes; it is usually 0.
    pub fn cross_entropy(&self, targets: &Self, smoothing: f32) -> Result<Self> {
        ClassOptions { smoothing, ..ClassOptions::default() }.cross_entropy(self, targets)?.value()
    }
}

impl ClassOptions {
    /// As [`Tensor::cross_entropy`].
    pub fn cross_entropy(&self, logits: &Tensor, targets: &Tensor) -> Result<WeightedMean> {
        logits.expect_float("cross_entropy")?;
        let smoothing = self.smoothing;
        ensure!((0.0..=1.0).contains(&smoothing), Invalid, "label smoothing must be from 0 to 1, not {smoothing}");
        if targets.dtype() != DType::U32 && logits.rank() >= 2 && logits.shape() == targets.shape() {
            return self.against_probabilities(logits, targets);
        }
        targets.expect_indices("cross_entropy")?;
        let labels = Self::labels_for(logits, targets).ok_or_else(|| mismatch(logits.shape(), targets.shape()))??;
        if self.weights.is_some() || self.ignored.is_some() {
            return self.against_labels(logits, &labels);
        }
        let classes_last: Vec<_> = [0].into_iter().chain(2..logits.rank() as isize).chain([1]).collect();
        let shape = [labels.count(), logits.shape()[1]];
        let (logits, labels) = match logits.rank() {
            2 => (logits.clone(), labels),
            _ => (logits.permute(&classes_last)?.reshape(&shape)?, labels.flatten(0)?),
        };
        let op = Op::CrossEntropy(Real(smoothing));
        logits.check_indices(&op, &labels, "label")?;
        let mut outputs = Tensor::apply_all(op, &[&logits, &labels], vec![Form::floats(&[]), Form::floats(&shape)])?;
        Ok(WeightedMean { terms: outputs.swap_remove(0), weights: None })
    }

    /// The labels, shaped as the logits without their classes, if the two go together.
    pub fn labels_for(logits: &Tensor, labels: &Tensor) -> Option<Result<Tensor>> {
        match (logits.shape(), labels.shape()) {
            ([count, _, each @ ..], [first, rest @ ..]) if count == first && each == rest => Some(Ok(labels.clone())),
            (all @ &[rows, _], own @ [_, _, ..]) if rows == labels.count() && own != all => Some(labels.flatten(0)),
            _ => None,
        }
    }

    fn against_probabilities(&self, logits: &Tensor, targets: &Tensor) -> Result<WeightedMean> {
        ensure!(self.ignored.is_none(), Invalid, "`ignore_index` needs labels, but the targets are probabilities");
        let spread = self.smoothing / logits.shape()[1] as f32;
        let shares = self.weighted(((targets * (1.0 - self.smoothing))? + spread)?, logits)?;
        Ok(WeightedMean { terms: surprise(logits, &shares, targets.is_tracked())?.mean_all()?, weights: None })
    }

    fn against_labels(&self, logits: &Tensor, labels: &Tensor) -> Result<WeightedMean> {
        let classes = logits.shape()[1];
        let reason = format!("the logits {:?} have {classes} classes", &logits.shape()[1..]);
        let labels = require_below(labels, classes, self.ignored, &reason)?.to_f32()?.unsqueeze(1)?;
        let counts = match self.ignored {
            Some(ignored) => (1.0 - labels.equal(&logits.scalar(ignored as f32)?)?)?,
            None => logits.scalar(1.0)?,
        };
        let numbers: Vec<_> = (0..classes).map(|class| class as f32).collect();
        let is_right = (labels.equal(&by_class(&numbers, logits)?)? * &counts)?;
        let spread = (&counts * (self.smoothing / classes as f32))?;
        let shares = self.weighted(((&is_right * (1.0 - self.smoothing))? + spread)?, logits)?;
        // A label that the step computes cannot be checked beforehand.
        let is_stray = (labels.greater(&logits.scalar(classes as f32 - 0.5)?)? * counts)?;
        let terms = is_stray.where_cond(&logits.scalar(f32::NAN)?, &surprise(logits, &shares, false)?)?;
        let weights = self.weighted(is_right, logits)?.sum(&[1], true)?.mean_all()?;
        Ok(WeightedMean { terms: terms.mean_all()?, weights: Some(weights) })
    }

    fn weighted(&self, shares: Tensor, logits: &Tensor) -> Result<Tensor> {
        let Some(weights) = &self.weights else { return Ok(shares) };
        let classes = logits.shape()[1];
        ensure!(weights.len() == classes, Shape, "there are {} class weights for {classes} classes", weights.len());
        let are_sound = weights.iter().all(|weight| (0.0..f32::INFINITY).contains(weight));
        let suit = are_sound && weights.iter().any(|&weight| weight > 0.0);
        ensure!(suit, Invalid, "class weights must be finite, at least 0 and not all 0, but they are {weights:?}");
        shares * by_class(weights, logits)?
    }
}

/// One number for each class, lined up with the logits' axis of classes.
fn by_class(values: &[f32], logits: &Tensor) -> Result<Tensor> {
    Tensor::new(values, &logits.along(1, values.len())[1..], logits.device)
}

/// `-sum(shares * log_softmax(logits))` over the classes. A class with no share costs nothing, even if its logit rules
/// it out; but shares that are being learned need their gradient there too.
fn surprise(logits: &Tensor, shares: &Tensor, are_learned: bool) -> Result<Tensor> {
    let terms = (shares * logits.log_softmax(1)?)?;
    let terms = if are_learned { terms } else { shares.where_cond(&terms, &logits.scalar(0.0)?)? };
    terms.sum(&[1], true)? * -1.0
}

fn mismatch(logits: &[usize], labels: &[usize]) -> crate::Error {
    let is_classes_last = logits.len() > 2 && logits.starts_with(labels) && logits.len() == labels.len() + 1;
    let advice = if is_classes_last { "; move the classes to axis 1, with `transpose(1, 2)` or `permute`" } else { "" };
    let needs = "cross_entropy needs logits [N, classes, ..] and labels [N, ..]";
    error!(Shape, "{needs}, but got {logits:?} and {labels:?}{advice}")
}

/// The same labels, each of which must be below `limit` or be `except`: now, or before they reach a planned step.
pub fn require_below(labels: &Tensor, limit: usize, except: Option<u32>, reason: &str) -> Result<Tensor> {
    let range = IndexRange { limit, except, reason: reason.into() };
    if record::is_recording() {
        return labels.unary_op(Op::Require(Arc::new(range)), labels.shape());
    }
    range.check(&labels.to_indices()?, "label").map(|()| labels.clone())
}
