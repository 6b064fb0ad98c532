//! Attention that never stores its scores: `softmax(masked(scale * q × kᵀ)) × v`.

use crate::geometry::product;
use crate::{DType, Real};

/// One change to the scaled scores. A score that is replaced passes no gradient back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mask {
    /// Adds a multiple of an operand.
    Add {
        /// What the operand is multiplied by.
        factor: Real,
    },
    /// Puts a number in the place of the scores that an operand picks.
    Replace {
        /// Whether it picks with zeros, rather than with all other values.
        where_zero: bool,
        /// What the scores become.
        value: Real,
    },
    /// Makes the score minus infinity where the key comes after the query. It has no operand, and no later mask may
    /// bring such a score back, so that kernels can skip them.
    Causal {
        /// Whether the score is replaced, rather than added to.
        replaces: bool,
    },
}

impl Mask {
    /// Whether it reads a tensor.
    pub fn has_operand(self) -> bool {
        !matches!(self, Self::Causal { .. })
    }
}

/// How the product of a query and a key becomes a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scoring {
    /// What the product is first multiplied by.
    pub scale: Real,
    /// Applied in this order.
    pub masks: [Option<Mask>; Self::MAX_MASKS],
}

impl Scoring {
    /// Enough for a causal mask, padding and a bias.
    pub const MAX_MASKS: usize = 3;

    pub(crate) fn is_causal(&self) -> bool {
        self.masks.iter().any(|mask| matches!(mask, Some(Mask::Causal { .. })))
    }
}

/// The attention of each of `samples × heads` heads. Every argument has the axes `[samples, heads, rows, columns]`:
///
/// | Argument | Rows and columns | Type |
/// |---|---|---|
/// | `q`, `dq` | `queries`, `width` | `dtype` |
/// | `k`, `dk` | `keys`, `width` | `dtype` |
/// | `v`, `dv` | `keys`, `value_width` | `dtype` |
/// | `y`, `dy` | `queries`, `value_width` | `dtype` |
/// | A mask's operand | `queries`, `keys` | `F32` |
/// | `statistics` | `queries`, 2 | `F32` |
///
/// A query's statistics are its largest score, and the inverse of the sum of the exponentials of its scores less that.
/// One log-sum-exp would lose the sum in a row that is masked with a large finite number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The length of the first axis.
    pub samples: usize,
    /// The length of the second axis.
    pub heads: usize,
    /// Of one head; at most [`MAX_LEN`](Self::MAX_LEN).
    pub queries: usize,
    /// Of one head; at most [`MAX_LEN`](Self::MAX_LEN).
    pub keys: usize,
    /// Of a query and of a key; at most [`MAX_WIDTH`](Self::MAX_WIDTH).
    pub width: usize,
    /// Of a value; at most [`MAX_WIDTH`](Self::MAX_WIDTH).
    pub value_width: usize,
    /// The scale and the masks.
    pub scoring: Scoring,
    /// The type of the activations and their gradients.
    pub dtype: DType,
    /// For each argument, in elements. Columns are neighbours, except in a mask's operand. Inputs may have gaps and
    /// repeat, and are only aligned to their element. Outputs are dense in some order of the other three
    /// axes, or else start on 16 bytes and have even strides.
    pub strides: Vec<[usize; 4]>,
}

impl Attention {
    /// The widest head whose sums fit in a GPU thread's registers.
    pub const MAX_WIDTH: usize = 128;
    /// The longest sequence. An `f32` holds every position exactly.
    pub const MAX_LEN: usize = 1 << 24;

    /// The heads of all samples together.
    pub fn all_heads(&self) -> usize {
        product([self.samples, self.heads])
    }
}
