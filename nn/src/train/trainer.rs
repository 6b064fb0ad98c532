//! The trainer and its options.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use tare_core::plan::MemoryReport;
use tare_core::{DType, Result, ensure, lock};

use super::job::{Job, Options, Training};
use super::pace::Pace;
use super::survey::Keeping;
use super::{Epoch, Progress, TrainingState};
use crate::data::{self, Dataset, Split};
use crate::{Model, Optimizer};

/// Trains a model with a planned step: its memory is known beforehand, and taken once.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::{*, data::*}; }
/// use tare::{Adam, Device, Flatten, Linear, Mnist, Sequential, Trainer};
///
/// let data = Mnist::sample()?;
/// let model = Sequential::new().push(Flatten).push(Linear::new(784, 10));
/// let trainer = Trainer::new(model, Adam::new(0.01)).device(Device::cpu()).memory_budget("2MiB".parse()?);
/// let plan = trainer.plan(&data)?;
/// let trained = trainer.fit(&data, 1)?;
/// assert_eq!(trained.report.measured.unwrap().peak_bytes, plan.peak_bytes);
/// assert!(trained.test.unwrap().accuracy > Some(0.8));
/// # Ok::<(), tare::Error>(())
/// ```
#[must_use]
pub struct Trainer<'a> {
    pub(super) model: Model,
    pub(super) optimizer: Optimizer,
    pub(super) options: Options,
    pub(super) seed: Option<u64>,
    pub(super) shuffle: bool,
    pub(super) flip: bool,
    pub(super) crop: usize,
    pub(super) pace: Pace<'a>,
    pub(super) max_steps: usize,
    pub(super) keep_best: bool,
    pub(super) patience: Option<usize>,
    pub(super) stop: Arc<AtomicBool>,
    pub(super) resume: Mutex<Option<TrainingState>>,
    pub(super) keeps_outputs: bool,
    /// See [`Inspect::lean`](super::Inspect::lean).
    pub(super) is_lean: bool,
    pub(super) callbacks: Mutex<Callbacks<'a>>,
}

type Callback<'a, Argument, Answer = ()> = Option<Box<dyn FnMut(&Argument) -> Answer + Send + 'a>>;

/// It is also told whether the run is known to end here.
type Save<'a> = Box<dyn FnMut(&TrainingState, bool) -> Result<()> + Send + 'a>;

#[derive(Default)]
pub(super) struct Callbacks<'a> {
    pub start: Callback<'a, MemoryReport>,
    pub progress: Callback<'a, Progress>,
    pub epoch: Callback<'a, Epoch, ControlFlow<()>>,
    pub checkpoint: Option<Save<'a>>,
}

impl<'a> Trainer<'a> {
    /// Takes a [`Module`](crate::Module), or a [`Model`] or a reference to one, whose weights it then trains in place.
    pub fn new(model: impl Into<Model>, optimizer: impl Into<Optimizer>) -> Self {
        Self {
            model: model.into(),
            optimizer: optimizer.into(),
            options: Options::default(),
            seed: None,
            shuffle: true,
            flip: false,
            crop: 0,
            pace: Pace::default(),
            max_steps: usize::MAX,
            keep_best: false,
            patience: None,
            stop: Arc::default(),
            resume: Mutex::default(),
            keeps_outputs: true,
            is_lean: false,
            callbacks: Mutex::default(),
        }
    }

    job_options!();

    setters! {
        /// The seed of the shuffle, the augmentation and dropout, and of weights that have no values yet. By default it
        /// is 0, and the weights keep the model's.
        seed: u64 => seed;
        /// Whether each epoch takes the samples in a new order, as it does by default.
        shuffle: bool => shuffle;
        /// Whether half of the training images, drawn anew each epoch, have left and right swapped. Targets with a
        /// value for each pixel, `[H, W]` or `[C, H, W]`, move with their images.
        random_flip: bool => flip;
        /// Pads each training image with this many black pixels, at most 127, and crops it back at a random place.
        /// Targets for each pixel move with it, and are padded with 0.
        random_crop: usize => crop;
        /// Ends the run after this many steps in all, those before a resume included.
        max_steps: usize => max_steps;
        /// Whether the model ends with the weights of the [best epoch](TrainingState::best_epoch) rather than the last.
        /// The test samples choose it, so its result on them is a little better than new samples will see.
        keep_best: bool => keep_best;
        /// Ends the run once this many epochs have followed the [best one](TrainingState::best_epoch).
        patience: usize => patience;
        /// Whether the result has a classifier's [`test_outputs`](super::Trained::test_outputs), as it does by default.
        /// They take four bytes for each class of each test sample, and [`evaluation`](super::Trained::evaluation)
        /// works without them.
        keep_test_outputs: bool => keeps_outputs;
        /// A flag for a Ctrl-C handler or another thread to raise. The run then ends after the step under way, with a
        /// checkpoint.
        stop_flag: Arc<AtomicBool> => stop;
    }

    /// Goes on from a checkpoint, whose weights replace the model's. With the same options and data, the result is bit
    /// for bit that of a run that never stopped.
    pub fn resume(self, state: TrainingState) -> Self {
        Self { resume: Mutex::new(Some(state)), ..self }
    }

    /// Called with the plan and its notes once nothing stands in the way of the first step.
    pub fn on_start(self, callback: impl FnMut(&MemoryReport) + Send + 'a) -> Self {
        self.with_callbacks(|callbacks| callbacks.start = Some(Box::new(callback)))
    }

    /// Called up to ten times a second, and at the end of each epoch. The device works on meanwhile.
    pub fn on_progress(self, callback: impl FnMut(&Progress) + Send + 'a) -> Self {
        self.with_callbacks(|callbacks| callbacks.progress = Some(Box::new(callback)))
    }

    /// Called after each epoch's evaluation, when the model holds that epoch's weights. `Break` ends the run.
    pub fn on_epoch(self, callback: impl FnMut(&Epoch) -> ControlFlow<()> + Send + 'a) -> Self {
        self.with_callbacks(|callbacks| callbacks.epoch = Some(Box::new(callback)))
    }

    /// Called after each epoch and when the run stops, and never with a state that has diverged. An error ends the run.
    pub fn on_checkpoint(self, mut callback: impl FnMut(&TrainingState) -> Result<()> + Send + 'a) -> Self {
        self.with_callbacks(|callbacks| callbacks.checkpoint = Some(Box::new(move |state, _| callback(state))))
    }

    /// The memory that [`fit`](Self::fit) will take, layer by layer. It allocates no tensor and reads no sample.
    pub fn plan(&self, data: &Dataset) -> Result<MemoryReport> {
        self.job(&data.for_training(&self.model)?, &self.fresh_optimizer()?)?.into_work()?.survey()
    }

    /// Each run starts from an optimizer with no state.
    pub(super) fn fresh_optimizer(&self) -> Result<RefCell<Optimizer>> {
        self.optimizer.fresh(self.model.parameters()).map(RefCell::new)
    }

    pub(super) fn job<'j>(&'j self, data: &'j Dataset, optimizer: &'j RefCell<Optimizer>) -> Result<Job<'j>> {
        let keeping = Keeping {
            data_bytes: data::host_bytes(data),
            resumed_bytes: lock(&self.resume).as_ref().map_or(0, TrainingState::host_bytes),
            best: self.keep_best,
            outputs: self.keeps_outputs,
            state: !self.is_lean,
        };
        let train = data::train_split(data);
        let augment = self.augmented_columns(train)?;
        let training = Some(Training { test: data::test_split(data), optimizer, augment, may_rest: false });
        Ok(Job { training, test_len: data.test_len(), keeping, ..Job::new(&self.model, &self.options, train) })
    }

    /// Whether the inputs are flipped or shifted, and whether the targets go with them.
    fn augmented_columns(&self, split: &Split) -> Result<[bool; 2]> {
        if !self.flip && self.crop == 0 {
            return Ok([false; 2]);
        }
        let inputs = split.inputs();
        let image = inputs.shape();
        let are_images = image.len() == 3 && inputs.dtype() != DType::U32;
        ensure!(are_images, Invalid, "flips and crops need images [C, H, W], not {image:?}");
        ensure!(self.crop <= i8::MAX as usize, Invalid, "a random crop pads by at most 127 pixels, not {}", self.crop);
        let target = split.targets().map_or(&[][..], |targets| targets.shape());
        if target.len() <= 3 && target.ends_with(&image[1..]) {
            return Ok([true; 2]);
        }
        let pixels = image[1] * image[2];
        let may_be_a_picture = match *target {
            [len] => pixels > 1 && [pixels, image[0] * pixels].contains(&len),
            [.., height @ (4..), width @ (4..)] => height * image[2] == width * image[1],
            _ => false,
        };
        ensure!(
            !may_be_a_picture,
            Invalid,
            "targets of {target:?} look like pictures, but cannot be flipped or cropped with images of {image:?}; give \
             them the shape [H, W] or [C, H, W] of the images, or augment both in a `Source`"
        );
        Ok([true, false])
    }

    pub(super) fn options(&mut self) -> &mut Options {
        &mut self.options
    }

    fn with_callbacks(self, change: impl FnOnce(&mut Callbacks<'a>)) -> Self {
        change(&mut lock(&self.callbacks));
        self
    }
}
