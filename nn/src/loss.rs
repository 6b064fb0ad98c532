//! What training makes smaller.

use std::fmt;
use std::sync::Arc;

use tare_core::{ClassOptions, DType, Result, Tensor, WeightedMean, ensure, require_below};

type Formula = dyn Fn(&Tensor, &Tensor) -> Result<WeightedMean> + Send + Sync;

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
    pub(crate) formula: Arc<Formula>,
    /// The label that counts for nothing, in the accuracy either.
    pub(crate) ignored: Option<u32>,
}

impl Loss {
    /// [`CrossEntropy`] with no options.
    pub fn cross_entropy() -> Self {
        Self::smoothed_cross_entropy(0.0)
    }

    /// Cross-entropy with this share of each label's weight spread over all classes.
    pub fn smoothed_cross_entropy(label_smoothing: f32) -> Self {
        CrossEntropy::new().label_smoothing(label_smoothing).into()
    }

    /// The mean squared error. An output `[N, 1]` also goes with targets `[N]`; nothing else is broadcast.
    pub fn mse() -> Self {
        Self::custom(|output, target| (output.to_f32()? - shaped_like(output, target)?)?.square()?.mean_all())
    }

    /// The mean absolute error, shaped as for [`mse`](Self::mse).
    pub fn l1() -> Self {
        Self::custom(|output, target| (output.to_f32()? - shaped_like(output, target)?)?.abs()?.mean_all())
    }

    /// Half the squared error up to `delta`, and growing in proportion beyond it; shaped as for [`mse`](Self::mse).
    pub fn huber(delta: f32) -> Self {
        Self::custom(move |output, target| {
            ensure!(delta > 0.0 && delta.is_finite(), Invalid, "Huber's delta must be finite and above 0, not {delta}");
            let error = (output.to_f32()? - shaped_like(output, target)?)?;
            let near = error.clamp(-delta, delta)?;
            (&near * (error - (&near * 0.5)?)?)?.mean_all()
        })
    }

    /// Binary cross-entropy of logits against targets from 0 to 1, shaped as for [`mse`](Self::mse).
    pub fn bce_with_logits() -> Self {
        Self::custom(|output, target| {
            let target = match target.dtype() {
                DType::U32 => require_below(target, 2, None, "binary cross-entropy takes the labels 0 and 1")?,
                _ => target.clone(),
            };
            let target = shaped_like(output, &target)?;
            let output = output.to_f32()?;
            (output.softplus()? - (&output * target)?)?.mean_all()
        })
    }

    /// Your own expression of the output and the target. It should be a mean over the batch, which may be weighted
    /// or masked by the targets: a trainer reports it as one, and can only then split the batch to meet a budget.
    pub fn custom(formula: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        let formula = move |output: &_, target: &_| Ok(WeightedMean { terms: formula(output, target)?, weights: None });
        Self { formula: Arc::new(formula), ignored: None }
    }

    /// The loss of one batch.
    pub fn compute(&self, output: &Tensor, target: &Tensor) -> Result<Tensor> {
        (self.formula)(output, target)?.value()
    }
}

/// Cross-entropy with PyTorch's options, for the targets that [`Tensor::cross_entropy`] takes. It converts to a
/// [`Loss`].
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{CrossEntropy, Device, Tensor};
///
/// let loss = CrossEntropy::new().class_weights([1.0, 3.0]).ignore_index(255);
/// let logits = Tensor::new(&[0.0, 0.0, 9.0, -9.0], &[2, 2], Device::cpu())?;
/// let labels = Tensor::from_indices(&[1, 255], &[2], Device::cpu())?;
/// assert!((loss.compute(&logits, &labels)?.item()? - 2f32.ln()).abs() < 1e-6);
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy(ClassOptions);

impl CrossEntropy {
    /// With no options yet.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The share of each target's weight that is spread over all classes.
        label_smoothing: f32 => 0.smoothing;
        /// A label that counts for nothing, such as that of padding. A batch of nothing else has a loss of 0.
        ignore_index: u32 => 0.ignored;
    }

    /// How much each class counts. With labels, the loss is divided by the sum of their weights.
    pub fn class_weights(self, weights: impl AsRef<[f32]>) -> Self {
        Self(ClassOptions { weights: Some(weights.as_ref().to_vec()), ..self.0 })
    }

    /// The loss of one batch.
    pub fn compute(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.0.cross_entropy(logits, targets)?.value()
    }
}

impl From<CrossEntropy> for Loss {
    fn from(CrossEntropy(options): CrossEntropy) -> Self {
        let ignored = options.ignored;
        Self { formula: Arc::new(move |logits, targets| options.cross_entropy(logits, targets)), ignored }
    }
}

fn shaped_like(output: &Tensor, target: &Tensor) -> Result<Tensor> {
    let ours = output.shape();
    let theirs = target.shape();
    let alike = ours == theirs || ours.strip_suffix(&[1]) == Some(theirs) || theirs.strip_suffix(&[1]) == Some(ours);
    ensure!(alike, Shape, "the output {ours:?} and the targets {theirs:?} must have the same shape");
    target.to_f32()?.reshape(ours)
}

impl fmt::Debug for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loss").finish_non_exhaustive()
    }
}
