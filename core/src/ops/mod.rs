//! Tensor operations. Each checks its operands, works out the shape of its result, and names an `Op`.

mod arithmetic;
mod attention;
mod conv;
mod gradients;
mod indexed;
mod linear;
mod loss;
mod masks;
mod matmul;
mod norm;
mod pad;
mod pool;
mod random;
mod recurrence;
mod reduce;
mod sampling;
mod update;
mod view;
mod window;

pub use attention::AttentionOptions;
pub use conv::ConvOptions;
pub use gradients::backward_to;
pub use loss::{ClassOptions, WeightedMean, require_below};
pub use norm::batch_norm;
pub use pad::PadMode;
pub use pool::PoolOptions;
pub use random::manual_seed;
pub use recurrence::recurrence;
pub use update::{blend, flush, norm_of_all};
pub use window::{Padding, Size2d};
