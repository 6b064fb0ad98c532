//! Tensor operations. Each checks its operands, works out the shape of its result, and names an `Op`.

/// For a struct of options, methods that each set the field of their name, to what the expression makes of the
/// argument.
macro_rules! setters {
    ($($field:ident($argument:ident: $type:ty) => $value:expr;)+) => {$(
        #[doc = concat!("With another [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(self, $argument: $type) -> Self {
            Self { $field: $value, ..self }
        }
    )+};
}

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
