//! The closed set of kernels: the whole interface between tensors and the two back ends.

use crate::{
    Conv, DType, Function, Gather, Linear, Matmul, Norm, Operand, Pass, Pool, Processor, Real, Table, Target, Update,
    cpu, cuda,
};

/// How [`Kernel::Reduce`] folds an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum, times a factor.
    Sum(Real),
    /// The sum of squares.
    SumOfSquares,
    /// The largest value; NaN if there is one.
    Max,
    /// The place of the first largest value, or of the first NaN, as `U32`.
    ArgMax,
}

/// One piece of work. Each variant lists its arguments as `inputs -> outputs`; they are passed in that order, with a
/// null address for one that is absent (`?`).
///
/// Arguments are dense and row-major, and start on a multiple of 16 bytes, except that the operands of `Map` are only
/// aligned to their element. No size is 0. A kernel writes all of its outputs, reads none of them unless they are
/// marked `&mut`, and assumes nothing of what its scratch holds. Outputs do not overlap inputs, except as
/// [`Kernel::overwritable_inputs`] allows. The CPU never sees `Bf16`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// `operands... -> result`. The shape has from 1 to [`MAX_RANK`](crate::MAX_RANK) axes, in the order of the
    /// result's falling strides, and neighbours that could be one axis already are.
    Map {
        /// What to compute.
        function: Function,
        /// The shape of every operand.
        shape: Vec<usize>,
        /// The inputs, then the result.
        operands: Vec<Operand>,
    },
    /// `x -> y`, from `[outer, len, inner]` to `[outer, inner]` in `f32`.
    Reduce {
        /// How to fold.
        reduction: Reduction,
        /// `[outer, len, inner]`.
        shape: [usize; 3],
        /// The type of `x`.
        dtype: DType,
    },
    /// `a, b -> product`.
    Matmul(Matmul),
    /// - `Forward`: `x, weight, bias? -> y`
    /// - `InputGradient`: `dy, mask?, weight -> dx`
    /// - `WeightGradient`: `dy, mask?, x -> dweight, dbias?`
    Linear(Linear, Pass),
    /// - `Forward`: `x, weight, bias?, packed? -> y, mask?`; the mask is written whenever there is pooling.
    /// - `InputGradient`: `dy, mask?, weight, packed? -> dx`
    /// - `WeightGradient`: `dy, mask?, x -> dweight, dbias?`
    ///
    /// `packed` is there when [`Conv::packed_bytes`] is not 0.
    Conv(Conv, Pass),
    /// `weight -> packed`: the weight as a fast path of that pass reads it.
    PackWeight(Conv, Pass),
    /// `x -> y, index`. The first of equal values wins, and a NaN beats every number.
    MaxPool(Pool),
    /// `dy, index -> dx`.
    MaxPoolGradient(Pool),
    /// `x -> y`.
    AvgPool(Pool),
    /// `dy -> dx`.
    AvgPoolGradient(Pool),
    /// `x -> mean, variance`: each channel's, the variance biased and safe from a large mean.
    Moments(Norm),
    /// `x, mean, variance, weight, bias -> y`.
    Normalize(Norm),
    /// `dy, x, mean, variance, weight, bias -> dweight, dbias`.
    NormWeightGradient(Norm),
    /// `dy, x, mean, variance, weight, bias, dweight?, dbias? -> dx`; the last two with batch statistics.
    NormInputGradient(Norm),
    /// `logits, labels -> loss, dlogits`: the mean loss as one `f32`, and its gradient. A label that is out of range
    /// makes the loss NaN.
    CrossEntropy {
        /// `[rows, classes]`.
        shape: [usize; 2],
        /// Label smoothing.
        smoothing: Real,
        /// The type of the logits and their gradient.
        dtype: DType,
    },
    /// `loss, logits?, labels? -> &mut totals`. The totals are three `f64`, which grow by `loss * rows`, by the rows
    /// whose first largest logit is at their label, and by `rows`.
    Tally {
        /// `[rows, classes]`.
        shape: [usize; 2],
        /// The type of the logits.
        dtype: DType,
    },
    /// `table, indices -> rows`, from `f32` `[entries, width]` to `[count, width]`. An index that is out of range
    /// gives NaN.
    Lookup {
        /// `[entries, count, width]`.
        shape: [usize; 3],
    },
    /// `drows, indices -> dtable`.
    LookupGradient {
        /// `[entries, count, width]`.
        shape: [usize; 3],
    },
    /// `x, control -> y`, and its own gradient. Element `i` becomes 0 if
    /// `random_bits(key, stream, first_sample * sample_len + i) < threshold`, and is otherwise multiplied by `scale`.
    /// The key's first word is its low half.
    Dropout {
        /// `[samples, sample_len]`.
        shape: [usize; 2],
        /// Tells the dropouts of one step apart.
        stream: u32,
        /// The probability of dropping, times 2³².
        threshold: u32,
        /// The inverse of the probability of keeping.
        scale: Real,
        /// The type of `x` and `y`.
        dtype: DType,
    },
    /// `data, table, statistics? -> batch`. The statistics are `f32`: each channel's mean, then each one's deviation.
    Gather(Gather),
    /// `-> &mut table, control`: copies out the current row's [`Control`](crate::Control), and moves to the next row.
    NextRow(Table),
    /// `gradients, control, squared_norm? -> &mut parameters, &mut first_moment?, &mut second_moment?`.
    Update(Update),
}

impl Kernel {
    /// The scratch that this kernel needs, whichever variant the machine picks. It saturates rather than overflows.
    pub fn scratch_bytes(&self, target: &Target) -> usize {
        match target.processor {
            Processor::Cpu { threads } => cpu::scratch_bytes(self, target, threads),
            Processor::Cuda => cuda::scratch_bytes(self, target),
        }
    }

    /// The inputs whose memory the one output may take, because each element is read before its twin is written.
    pub fn overwritable_inputs(&self) -> Vec<usize> {
        match self {
            Self::Map { operands, .. } => {
                (0..operands.len() - 1).filter(|&input| operands.get(input) == operands.last()).collect()
            }
            Self::Normalize(_) | Self::NormInputGradient(_) | Self::Dropout { .. } => vec![0],
            _ => Vec::new(),
        }
    }

    /// Whether some card runs this kernel through cuBLAS.
    pub fn multiplies_matrices(&self) -> bool {
        matches!(self, Self::Matmul(_) | Self::Linear(..) | Self::Conv(..))
    }
}

impl Conv {
    /// The size of what [`Kernel::PackWeight`] makes for a pass, or 0 if the pass takes no packed weight.
    pub fn packed_bytes(&self, pass: Pass, target: &Target) -> usize {
        match target.processor {
            Processor::Cpu { .. } => 0,
            Processor::Cuda => cuda::packed_bytes(self, pass, target),
        }
    }
}
