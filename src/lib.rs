//! A small deep-learning framework that knows a model's memory to the byte before it runs.
//!
//! ```
//! use tare::prelude::*;
//!
//! let data = Mnist::sample()?;
//! let model = Sequential::new()
//!     .push(Conv2d::new(1, 8, 3).padding(1))
//!     .push(Relu)
//!     .push(MaxPool2d::new(2))
//!     .push(Flatten)
//!     .push(Linear::new(8 * 14 * 14, 10));
//!
//! let trainer = Trainer::new(model, Adam::new(1e-2)).batch_size(100).memory_budget("64MiB".parse()?);
//! println!("{}", trainer.plan(&data)?); // layer by layer, before anything is allocated
//! let trained = trainer.fit(&data, 1)?;
//! assert!(trained.test.unwrap().accuracy > Some(0.85));
//! # Ok::<(), tare::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Build a model | [`Sequential`], or [`Module`] for a struct of your own; [`Architecture`] for a model file |
//! | Train it | [`Trainer`]; [`Step`] for a loop of your own; or [`Tensor::backward`] and [`Optimizer::step`], with no plan |
//! | Train on several devices | [`Ranks`], [`Trainer::distributed`], [`StepBuilder::distributed`] |
//! | Read data | [`Dataset`], [`Loader`], [`Source`] |
//! | See its memory | [`Trainer::plan`], [`MemoryReport`], [`Device::memory`] |
//! | Use it | [`Predictor`], [`Model::save`], [`Model::load`] |

#![forbid(unsafe_code)]

pub use tare_core::plan::{LayerMemory, Measured, MemoryReport, MemoryRow, Moment};
pub use tare_core::{
    AttentionOptions, Bytes, ConvOptions, DType, Device, Error, ErrorKind, Init, LayerUse, MemoryUse, PadMode, Padding,
    Param, PoolOptions, Precision, Ranks, Result, Size2d, Tensor, is_training, manual_seed, no_grad, with_precision,
};
pub use tare_nn::data::{Batch, Batches, Dataset, Description, Inputs, LoadProgress, Loader, Mnist, Source, Values};
pub use tare_nn::files::{Architecture, export_onnx};
pub use tare_nn::{
    Adam, AdamW, Answer, AvgPool1d, AvgPool2d, BatchNorm, ClassScore, Conv1d, Conv2d, ConvTranspose2d, CrossEntropy,
    CustomOptimizer, Dropout, Embedding, Epoch, Evaluation, Flatten, Frozen, Gelu, GeluTanh, GlobalAvgPool2d,
    GroupNorm, Gru, InputShapes, IntoModule, LayerNorm, LeakyRelu, Linear, Loss, Lstm, MaxPool1d, MaxPool2d, Metrics,
    Model, Module, MultiheadAttention, Optimizer, ParamGroup, Part, Parts, Predictor, Progress, Relu, RmsNorm, RmsProp,
    Scalar, Schedule, Sequential, Sgd, Sigmoid, Silu, Step, StepBuilder, Tanh, Trained, Trainer, TrainingState, Update,
    Upsample, parts,
};

/// What most programs need, for `use tare::prelude::*`. It leaves out [`Result`] and [`Error`].
pub mod prelude {
    pub use crate::{
        Adam, AdamW, Architecture, AttentionOptions, AvgPool1d, AvgPool2d, BatchNorm, Bytes, Conv1d, Conv2d,
        ConvTranspose2d, Dataset, Device, Dropout, Embedding, Flatten, Gelu, GeluTanh, GlobalAvgPool2d, GroupNorm, Gru,
        Init, LayerNorm, LeakyRelu, Linear, Loss, Lstm, MaxPool1d, MaxPool2d, Mnist, Model, Module, MultiheadAttention,
        PadMode, Padding, Param, Precision, Predictor, Ranks, Relu, RmsNorm, Schedule, Sequential, Sgd, Sigmoid, Silu,
        Step, Tanh, Tensor, Trainer, Upsample, Values, no_grad, parts,
    };
}

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/steps.md")]
#[doc = include_str!("../docs/distributed.md")]
#[doc = include_str!("../docs/layers.md")]
#[doc = include_str!("../docs/adding-an-operation.md")]
#[doc = include_str!("../docs/onnx.md")]
struct Manual;
