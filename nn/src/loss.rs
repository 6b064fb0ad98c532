//! What training makes smaller.

use std::fmt;
use std::sync::Arc;

use tare_core::{DType, Result, Tensor, ensure};

type Formula = dyn Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync;

/// A function from a batch's outputs and targets to one number. The built-in ones are means, as in PyTorch.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{Device, Loss, Tensor};
///
/// let absolute_error = Loss::custom(|output, target| (output - target)?.abs()?.mean_all());
/// let output = Tensor::new(&[1.0, 5.0], &[2], Device::cpu())?;
/// let target = Tensor::new(&[2.0, 2.0], &[2], Device::cpu())?;
/// assert_eq!(absolute_error.compute(&output, &target)?.item()?, 2.0);
/// assert_eq!(Loss::mse().compute(&output, &target)?.item()?, 5.0);
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Clone)]
pub struct Loss(Kind);

#[derive(Clone)]
enum Kind {
    CrossEntropy(f32),
    Mse,
    BceWithLogits,
    Custom(Arc<Formula>),
}

impl Loss {
    /// Cross-entropy of logits `[N, classes, ..]` against labels `[N, ..]`.
    pub fn cross_entropy() -> Self {
        Self::smoothed_cross_entropy(0.0)
    }

    /// Cross-entropy with this share of each label's weight spread over all classes.
    pub fn smoothed_cross_entropy(label_smoothing: f32) -> Self {
        Self(Kind::CrossEntropy(label_smoothing))
    }

    /// The mean squared error. An output `[N, 1]` also goes with targets `[N]`; nothing else is broadcast.
    pub fn mse() -> Self {
        Self(Kind::Mse)
    }

    /// Binary cross-entropy of logits against targets from 0 to 1, shaped as for [`mse`](Self::mse).
    pub fn bce_with_logits() -> Self {
        Self(Kind::BceWithLogits)
    }

    /// Your own expression of the output and the target. It should be a mean over the batch: a trainer reports it as
    /// one, and can only then split the batch to meet a budget.
    pub fn custom(formula: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self(Kind::Custom(Arc::new(formula)))
    }

    /// The loss of one batch.
    pub fn compute(&self, output: &Tensor, target: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Kind::CrossEntropy(smoothing) => match (output.shape(), target.shape()) {
                ([count, classes, places @ ..], [labels, rest @ ..])
                    if !places.is_empty() && (count, places) == (labels, rest) =>
                {
                    let classes_last: Vec<_> = [0].into_iter().chain(2..2 + places.len() as isize).chain([1]).collect();
                    let labels = target.flatten(0)?;
                    let logits = output.permute(&classes_last)?.reshape(&[labels.shape()[0], *classes])?;
                    logits.cross_entropy(&labels, *smoothing)
                }
                _ => output.cross_entropy(target, *smoothing),
            },
            Kind::Mse => (output.to_f32()? - shaped_like(output, target)?)?.square()?.mean_all(),
            Kind::BceWithLogits => {
                let (target, output) = (shaped_like(output, target)?, output.to_f32()?);
                (output.softplus()? - (&output * target)?)?.mean_all()
            }
            Kind::Custom(formula) => formula(output, target),
        }
    }

    pub(crate) fn usual_for(targets: DType) -> Self {
        if targets == DType::U32 { Self::cross_entropy() } else { Self::mse() }
    }

    /// The number that labels must stay below, and the reason, where no operation of the loss says so.
    pub(crate) fn label_limit(&self) -> Option<(usize, &str)> {
        matches!(self.0, Kind::BceWithLogits).then_some((2, "binary cross-entropy takes the labels 0 and 1"))
    }
}

fn shaped_like(output: &Tensor, target: &Tensor) -> Result<Tensor> {
    let (ours, theirs) = (output.shape(), target.shape());
    let alike = ours == theirs || ours.strip_suffix(&[1]) == Some(theirs) || theirs.strip_suffix(&[1]) == Some(ours);
    ensure!(alike, Shape, "the output {ours:?} and the targets {theirs:?} must have the same shape");
    target.to_f32()?.reshape(ours)
}

impl fmt::Debug for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::CrossEntropy(0.0) => f.write_str("cross-entropy"),
            Kind::CrossEntropy(smoothing) => write!(f, "cross-entropy with smoothing {smoothing}"),
            Kind::Mse => f.write_str("mean squared error"),
            Kind::BceWithLogits => f.write_str("binary cross-entropy"),
            Kind::Custom(_) => f.write_str("custom"),
        }
    }
}
