//! What tare stores and reads besides data: model files, weights, training states and ONNX.
//!
//! `tare` exports [`Architecture`], and the methods that this module gives to `Model` and `TrainingState`. The rest
//! serves the command line.

mod architecture;
mod archive;
mod atomic;
mod description;
mod model_file;
mod names;
mod onnx;
mod residual;
mod resnet;
mod state;
mod weights;

pub use architecture::{Architecture, describe, rebuild};
pub use archive::{Archive, Array};
pub use atomic::{Draft, write_atomically};
pub use onnx::export_onnx;
pub use state::{read_state, state_archive};
pub use weights::checkpoint_archive;
