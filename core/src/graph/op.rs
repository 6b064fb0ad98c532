//! The closed set of operations. The shapes of their results are in the graph, not here.

use std::sync::Arc;

use tare_kernels::{Binary, Draw, Formula, Function, Gating, Pass, Real, Scoring, Unary, Window};

use super::CellId;
use crate::{Result, error};

/// How [`Op::Fold`] joins elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the usual names")]
pub enum Fold {
    Sum,
    Mean,
    Max,
    ArgMax,
}

/// A convolution, and what the rewrites have joined to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolution {
    /// The filter's path; `window.output` is the size before pooling.
    pub window: Window,
    /// The number of independent sets of channels.
    pub groups: usize,
    /// Whether a bias is added.
    pub bias: bool,
    /// Whether ReLU follows.
    pub relu: bool,
    /// Whether 2×2 max pooling of stride 2 follows.
    pub pool: bool,
}

/// A dense layer, and what the rewrites have joined to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dense {
    /// Whether a bias is added.
    pub bias: bool,
    /// Whether ReLU follows.
    pub relu: bool,
}

/// Batch normalisation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalization {
    /// Added to the variance.
    pub epsilon: Real,
    /// Whether the mean and variance are those of `x` itself, so that the gradient flows through them too.
    pub batch_statistics: bool,
}

/// One recurrent layer in one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scan {
    /// The kind of cell.
    pub gating: Gating,
    /// Whether it goes from the last position to the first.
    pub reverse: bool,
    /// Whether the outputs are followed by the last carry, as one more position.
    pub with_last: bool,
}

/// How [`Op::Gather`] picks a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Picking {
    /// The samples, `[count, ..sample]`, of which those with three axes are stored channels-last.
    pub data: CellId,
    /// Whether to apply the queue's flips and shifts.
    pub augment: bool,
    /// Whether pixels go to the model, and so may be rounded to its precision.
    pub for_model: bool,
}

/// The values that a label or an index may have.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexRange {
    /// It must be below this...
    pub limit: usize,
    /// ...unless it is this.
    pub except: Option<u32>,
    /// Why, for the error.
    pub reason: String,
}

impl IndexRange {
    /// Whether `index` is allowed.
    pub fn holds(&self, index: u32) -> bool {
        (index as usize) < self.limit || Some(index) == self.except
    }

    /// Refuses the first of `indices` that is not, and calls it a `noun`.
    pub(crate) fn check(&self, indices: &[u32], noun: &str) -> Result<()> {
        let Some(place) = indices.iter().position(|&index| !self.holds(index)) else { return Ok(()) };
        Err(error!(Data, "the {noun} {} at place {place} is out of range: {}", indices[place], self.reason))
    }
}

/// A formula over operands that broadcast to one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// What to compute.
    pub formula: Arc<Formula>,
    /// The shape that it runs over. A result has this shape, or this with 1 on the folded axes.
    pub shape: Vec<usize>,
    /// The axes that its folds run along.
    pub folded: Vec<usize>,
    /// The inputs that are a layer's vectors. Their precision does not raise that of a result.
    pub coefficients: Vec<usize>,
}

/// One operation. Each lists its `inputs -> outputs`, where `?` marks a last one that may be absent. Images are
/// `[N, C, H, W]`. Only the first output has a gradient.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `-> value`: the start of a cell, as it is when the program starts.
    Read(CellId),
    /// `-> value`: the same, of a cell that the host fills for each run.
    Input(CellId),
    /// `-> value`, in row-major order.
    Constant(Arc<[u8]>),
    /// `-> number`: the `f32` at this word of the run's row of the queue.
    Number(usize),
    /// `-> key`: what the run's random numbers come from.
    Key,
    /// `statistics? -> batch`: the samples that the run's row of the queue names.
    Gather(Picking),

    /// `x -> x`, held in this cell.
    Keep(CellId),
    /// `x, share ->`: adds `x * share` to the cell.
    Accumulate(CellId),
    /// `parts... -> sums...`: each added up over the ranks. One that is held in a cell for gradients is replaced there.
    /// Only a single part may have a gradient.
    AllReduce,
    /// `loss, logits?, labels? ->`: adds a batch of `rows` samples to three totals.
    Tally {
        /// Where the totals are.
        cell: CellId,
        /// Which three of the cell's.
        place: usize,
        /// The number of samples.
        rows: usize,
    },

    /// `x -> x`, as a starting point for gradients.
    Watch,
    /// `x -> x`, which no gradient flows through.
    Detach,
    /// `labels -> labels`, which the host is to check before they reach the step.
    Require(Arc<IndexRange>),
    /// `loss, watched... -> gradients...`. Differentiation replaces it.
    Backward,

    /// `x -> y`, in the same row-major order.
    Reshape,
    /// `x -> y`, whose axis `i` is axis `.0[i]` of `x`.
    Permute(Vec<usize>),
    /// `x -> y`.
    Narrow {
        /// The axis that is cut.
        axis: usize,
        /// The first place that is taken.
        start: usize,
    },
    /// `x -> y`, by broadcasting.
    Expand,
    /// `key -> counter`: the key, with each element's number when the axes are walked in this order.
    Counter(Vec<usize>),
    /// `parts... -> whole`, along this axis.
    Cat(usize),
    /// `parts... -> whole`: one axis that holds them in no stated order, each followed by zeros up to its
    /// [`Form::padded_count`](super::Form::padded_count).
    Bundle,

    /// `arguments... -> y`; they broadcast to its shape.
    Map(Function),
    /// `counter -> y`.
    Draw(Draw),
    /// `x, counter -> y`: `x` times the factor where the draw is 1, else 0.
    Dropout(Draw, Real),
    /// `x, mean, variance, weight, bias -> y`, which all broadcast: what `Normalize` does to each element, with this
    /// epsilon. Only the rewrites make it, after differentiation.
    Standardize(Real),
    /// `x -> y`, which has 1 on these axes, given in rising order.
    Fold(Fold, Vec<usize>),
    /// `x -> y`.
    Softmax {
        /// The axis along which the results add up to 1.
        axis: usize,
        /// Whether to give their logarithms.
        log: bool,
    },
    /// `inputs... -> results...`: what the rewrites make of the six operations above.
    Chain(Chain),

    /// `a, b -> product`, over the last two axes; earlier ones broadcast.
    Matmul,
    /// - `Forward`: `x, weight, bias? -> y`
    /// - `InputGradient`: `dy, weight, mask? -> dx`, where the mask is `y` after a ReLU
    /// - `WeightGradient`: `dy, x, mask? -> dweight, dbias?`
    Linear(Dense, Pass),
    /// As `Linear`. With pooling, `Forward` has a second output, which is the mask.
    Conv(Convolution, Pass),
    /// `x, weight -> y`: the `InputGradient` pass of this convolution, which has nothing joined to it. So the window's
    /// `output` is the size of `x`, and its `input` that of `y`.
    ConvTranspose(Convolution),
    /// `q, k, v, masks... -> y, statistics`: what the rewrites make of two products around a softmax. The first three
    /// have the leading axes of `y`, and the masks that have an operand broadcast to the scores.
    Attention(Scoring),
    /// `q, k, v, masks..., y, statistics, dy -> dq, dk, dv`.
    AttentionGradient(Scoring),
    /// `inputs, start, carry, weight, bias? -> y, gates, kept`, as [`Recurrence`](tare_kernels::Recurrence) describes.
    /// The first three, and `y`, are `[samples, positions, ..]`; a state is one position.
    Recurrence(Scan),
    /// `dy, gates, kept, weight -> dinputs, dstart, dcarry, dhidden`.
    RecurrenceGradient(Scan),
    /// `x -> y, winners`.
    MaxPool(Window),
    /// `dy, winners -> dx`.
    MaxPoolGradient(Window),
    /// `x -> y`.
    AvgPool(Window),
    /// `dy -> dx`.
    AvgPoolGradient(Window),
    /// `x -> mean, variance`, of each channel of `[N, C, ..]`. It has no gradient of its own.
    Moments,
    /// - `Forward`: `x, mean, variance, weight, bias -> y`
    /// - `WeightGradient`: `dy`, then those `-> dweight, dbias`
    /// - `InputGradient`: the same, and with batch statistics `dweight, dbias -> dx`
    Normalize(Normalization, Pass),
    /// `logits, labels -> loss, dlogits`, with this label smoothing.
    CrossEntropy(Real),
    /// `table, indices -> rows`.
    Lookup,
    /// `drows, indices -> dtable`.
    LookupGradient,
    /// `x, indices -> y`, of the type of `x`: the elements that the indices name along this axis. Off the axis, `y` has
    /// the shape of `x`. The indices have the shape of `y`, or that with 1 on all the other axes.
    Take(usize),
    /// `dy, indices -> dx`.
    TakeGradient(usize),
}

impl Op {
    /// Whether its result is its one input's elements, seen another way.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Permute(_) | Self::Narrow { .. } | Self::Expand | Self::Counter(_))
    }

    /// Whether each element of its result comes from the inputs' elements at that place.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Map(_) | Self::Draw(_) | Self::Dropout(..) | Self::Standardize(_))
    }

    /// Whether it multiplies matrices.
    pub fn is_product(&self) -> bool {
        matches!(self, Self::Matmul | Self::Linear(..) | Self::Conv(..) | Self::ConvTranspose(_))
            || matches!(self, Self::Attention(_) | Self::AttentionGradient(_))
            || matches!(self, Self::Recurrence(_) | Self::RecurrenceGradient(_))
    }

    /// Whether it must run even if nothing uses a result of it.
    pub fn has_effect(&self) -> bool {
        matches!(self, Self::Accumulate(_) | Self::AllReduce | Self::Tally { .. })
    }

    /// Whether a gradient flows through it.
    pub fn has_gradient(&self) -> bool {
        match self {
            Self::Map(Function::ToIndex | Function::Binary(Binary::Equal | Binary::Greater)) => false,
            other => !matches!(other, Self::Detach | Self::Backward | Self::Moments | Self::Fold(Fold::ArgMax, _)),
        }
    }

    /// What its indices must keep to, if it takes any, given the shape of its first input.
    pub(crate) fn index_range(&self, shape: &[usize]) -> Option<IndexRange> {
        let (limit, reason) = match *self {
            Self::Lookup => (shape[0], format!("the embedding {shape:?} has {} rows", shape[0])),
            Self::Take(axis) => (shape[axis], format!("the indexed axis has {} places", shape[axis])),
            Self::CrossEntropy(_) => (shape[1], format!("the logits {shape:?} have {} classes", shape[1])),
            _ => return None,
        };
        Some(IndexRange { limit, except: None, reason })
    }

    /// What messages call it: mostly the name of the method that makes it.
    pub fn name(&self) -> String {
        let variant = |text: String| text.split(|c: char| !c.is_alphanumeric()).next().unwrap_or("").to_lowercase();
        match self {
            Self::Map(Function::Unary(Unary::Affine(..))) => "arithmetic".into(),
            Self::Map(Function::Unary(function)) => variant(format!("{function:?}")),
            Self::Map(Function::Binary(function)) => variant(format!("{function:?}")),
            Self::Map(function) => variant(format!("{function:?}")),
            Self::Fold(fold, _) => variant(format!("{fold:?}")),
            Self::Constant(_) => "constant".into(),
            Self::Key | Self::Counter(_) | Self::Draw(_) => "a random draw".into(),
            Self::Number(_) => "a changing number".into(),
            Self::Conv(..) => "conv2d".into(),
            Self::ConvTranspose(_) => "conv_transpose2d".into(),
            Self::Take(_) => "indexing".into(),
            Self::MaxPool(_) => "max_pool2d".into(),
            Self::AvgPool(_) => "avg_pool2d".into(),
            Self::Moments | Self::Normalize(..) | Self::Standardize(_) => "batch_norm".into(),
            Self::CrossEntropy(_) => "cross_entropy".into(),
            Self::Lookup => "embedding".into(),
            other => variant(format!("{other:?}")),
        }
    }
}
