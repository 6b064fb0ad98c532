//! Tensor operations. Each states its shape rule, its gradient rule, and what it does to the samples of a batch.

mod arithmetic;
mod conv;
mod dropout;
mod indexed;
mod linear;
mod map;
mod matmul;
mod norm;
mod pool;
mod reduce;
mod view;
mod window;

pub use conv::ConvOptions;
pub use dropout::manual_seed;
pub use norm::batch_norm;
pub use pool::PoolOptions;
pub use window::{Padding, Size2d};
