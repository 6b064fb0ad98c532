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
pub struct Loss {
    formula: Arc<Formula>,
    /// The number that labels must stay below, and the reason, where no operation of the loss says so.
    pub(crate) label_limit: Option<(usize, &'static str)>,
}

impl Loss {
    /// Cross-entropy of logits `[N, classes, ..]` against labels `[N, ..]`.
    pub fn cross_entropy() -> Self {
        Self::smoothed_cross_entropy(0.0)
    }

    /// Cross-entropy with this share of each label's weight spread over all classes.
    pub fn smoothed_cross_entropy(label_smoothing: f32) -> Self {
        Self::custom(move |output, target| match (output.shape(), target.shape()) {
            ([count, classes, places @ ..], [labels, rest @ ..])
                if !places.is_empty() && (count, places) == (labels, rest) =>
            {
                let classes_last: Vec<_> = [0].into_iter().chain(2..2 + places.len() as isize).chain([1]).collect();
                let labels = target.flatten(0)?;
                let logits = output.permute(&classes_last)?.reshape(&[labels.shape()[0], *classes])?;
                logits.cross_entropy(&labels, label_smoothing)
            }
            _ => output.cross_entropy(target, label_smoothing),
        })
    }

    /// The mean squared error. An output `[N, 1]` also goes with targets `[N]`; nothing else is broadcast.
    pub fn mse() -> Self {
        Self::custom(|output, target| (output.to_f32()? - shaped_like(output, target)?)?.square()?.mean_all())
    }

    /// Binary cross-entropy of logits against targets from 0 to 1, shaped as for [`mse`](Self::mse).
    pub fn bce_with_logits() -> Self {
        let loss = Self::custom(|output, target| {
            let (target, output) = (shaped_like(output, target)?, output.to_f32()?);
            (output.softplus()? - (&output * target)?)?.mean_all()
        });
        Self { label_limit: Some((2, "binary cross-entropy takes the labels 0 and 1")), ..loss }
    }

    /// Your own expression of the output and the target. It should be a mean over the batch: a trainer reports it as
    /// one, and can only then split the batch to meet a budget.
    pub fn custom(formula: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { formula: Arc::new(formula), label_limit: None }
    }

    /// The loss of one batch.
    pub fn compute(&self, output: &Tensor, target: &Tensor) -> Result<Tensor> {
        (self.formula)(output, target)
    }

    pub(crate) fn usual_for(targets: DType) -> Self {
        if targets == DType::U32 { Self::cross_entropy() } else { Self::mse() }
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
        f.debug_struct("Loss").finish_non_exhaustive()
    }
}
