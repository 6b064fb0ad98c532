//! The closed set of kernels: the whole interface between tensors and the two back ends.

use std::sync::Arc;

use crate::{
    Attention, Conv, DType, Expression, Gather, Joined, Linear, Matmul, Norm, Pass, Pool, Processor, Real, Recurrence,
    Sweep, Table, Take, Target, cpu, cuda,
};

/// One piece of work. Each variant lists its arguments as `inputs -> outputs`; they are passed in that order, with a
/// null address for one that is absent (`?`).
///
/// Arguments are dense and row-major, and start on a multiple of 16 bytes, except that those of expressions are only
/// aligned to their element. No size is 0. A kernel writes all of its outputs, reads none of them unless they are
/// marked `&mut`, and assumes nothing of what its scratch holds. Outputs do not overlap inputs, except as
/// [`Kernel::overwritable_inputs`] allows. The CPU never sees `Bf16`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// `inputs... -> outputs...`.
    Expression(Expression),
    /// The inputs of each expression in turn, `->` the outputs of each in turn.
    Sweep(Sweep),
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
    /// `weights... -> packed...`: each weight as a fast path of that pass reads it.
    PackWeights(Vec<(Conv, Pass)>),
    /// `q, k, v, mask?, mask?, mask? -> y, statistics`. The arguments are strided, as [`Attention`] describes.
    Attention(Attention),
    /// `q, k, v, mask?, mask?, mask?, y, statistics, dy -> dq, dk, dv`.
    AttentionGradient(Attention),
    /// `inputs, start, carry, weight, bias? -> gates, kept, y, last`.
    Recurrence(Recurrence),
    /// `gates, kept, dy, weight, dlast? -> dinputs, dhidden?, dstart, dcarry`.
    RecurrenceGradient(Recurrence),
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
    /// `x, indices -> y`. An index that is out of range gives NaN, or among indices the largest, which no table has.
    Take(Take),
    /// `dy, indices -> dx`, in `f32`.
    TakeGradient(Take),
    /// `data, table, statistics? -> batch`. The statistics are `f32`: each channel's mean, then each one's deviation.
    Gather(Gather),
    /// `-> &mut table, control`: copies out the current row's [`Control`](crate::Control) and numbers, and moves to the
    /// next row.
    NextRow(Table),
    /// `x -> x`, at one address: this many `f32`, added up over the ranks. The device layer has MPI or NCCL do it.
    AllReduce(usize),
    /// `feed's or tail's inputs..., inputs... -> outputs..., mean?, variance?`. The input that is fed is absent.
    Joined(Arc<Joined>),
}

impl Kernel {
    /// The scratch that this kernel needs, whichever variant the machine picks. It saturates rather than overflows.
    pub fn scratch_bytes(&self, target: &Target) -> usize {
        match target.processor {
            Processor::Cpu { threads } => cpu::scratch_bytes(self, target, threads),
            Processor::Cuda => cuda::scratch_bytes(self, target),
        }
    }

    /// The inputs whose memory an output may take, because each element is read before its twin is written.
    pub fn overwritable_inputs(&self, output: usize) -> Vec<usize> {
        match self {
            Self::Expression(Expression { formula, operands, .. }) => {
                let written = &operands[formula.inputs + output];
                let is_whole = !written.strides.contains(&0);
                (0..formula.inputs).filter(|&input| is_whole && operands[input] == *written).collect()
            }
            Self::Normalize(_) | Self::NormInputGradient(_) => vec![0],
            Self::Joined(joined) => {
                let inputs = joined.main.overwritable_inputs(output);
                inputs.into_iter().map(|input| joined.feed_inputs() + input).collect()
            }
            Self::Recurrence(_) | Self::RecurrenceGradient(_) if output == 0 => vec![0],
            _ => Vec::new(),
        }
    }

    /// Whether some card runs this kernel through cuBLAS.
    pub fn multiplies_matrices(&self) -> bool {
        matches!(self.main(), Self::Matmul(_) | Self::Linear(..) | Self::Conv(..))
    }
}

impl Linear {
    /// The convolution to run in its place, if that is faster. Over many rows it pays to pack the weights, which also
    /// rounds them to `bf16`; only for very large ones in `f32` is cuBLAS faster.
    pub fn faster_as_conv(&self, pass: Pass, target: &Target) -> Option<Conv> {
        const MANY_ROWS: usize = 2048;
        const MANY_WEIGHTS: usize = 1 << 20;
        let weights = self.inputs.saturating_mul(self.outputs);
        let is_tall = self.rows >= MANY_ROWS && (self.dtype == DType::Bf16 || weights <= MANY_WEIGHTS);
        let is_large = self.dtype == DType::Bf16 && weights.saturating_mul(self.rows) > 1 << 28;
        let pays = target.processor == Processor::Cuda && target.uses_tensor_cores() && (is_tall || is_large);
        Some(self.as_conv()).filter(|conv| pays && cuda::is_fast(conv, pass, target))
    }
}

impl Conv {
    /// The size of what [`Kernel::PackWeights`] makes for a pass, or 0 if the pass takes no packed weight.
    pub fn packed_bytes(&self, pass: Pass, target: &Target) -> usize {
        match target.processor {
            Processor::Cpu { .. } => 0,
            Processor::Cuda => cuda::packed_bytes(self, pass, target),
        }
    }
}
