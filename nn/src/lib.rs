//! Layers, losses, optimizers, data, the trainer and checkpoints. Internal to `tare`, which exports the stable part.

#![forbid(unsafe_code)]

#[macro_use]
mod setters;

mod about;
pub mod data;
mod evaluation;
pub mod files;
mod layers;
mod limits;
mod loss;
mod model;
mod module;
mod nested;
mod optimizer;
mod places;
mod step;
mod train;

pub use evaluation::{Answer, ClassScore, Evaluation};
pub use layers::*;
pub use loss::{CrossEntropy, Loss};
pub use model::{Model, output_shape};
pub use module::{Module, Part, Parts};
pub use nested::{Frozen, IntoModule};
pub use optimizer::{Adam, AdamW, CustomOptimizer, Optimizer, ParamGroup, RmsProp, Schedule, Sgd, Update};
pub use step::{InputShapes, Scalar, Step, StepBuilder};
pub use train::{
    Benchmark, Epoch, Inspect, InspectStep, Metrics, Predictor, Progress, Trained, Trainer, TrainingState, on_plan,
    predict_batches, predict_split,
};
