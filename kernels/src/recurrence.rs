//! A recurrent cell over a whole sequence.

use crate::DType;

/// The kind of cell. Each takes the gates' shares of the input, `x`, and of the last output, `h`, and a `carry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gating {
    /// With `[i, f, g, o]` from `x + h`: the carry becomes `f * carry + i * g`, and the output is `o * tanh(carry)`.
    Lstm,
    /// With `[r, z]` from `x + h`, and `n = tanh(x[2] + r * h[2])`: the carry and the output become
    /// `z * (carry - n) + n`.
    Gru,
}

impl Gating {
    /// The values that the gradient needs of each unit at each position: the gates, then a GRU's `h[2]`, and then the
    /// carry that came in.
    pub(crate) const SAVED: usize = 5;

    /// The number of gates.
    pub const fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    /// The number of values that are saved besides the gates.
    pub const fn kept(self) -> usize {
        Self::SAVED - self.gates()
    }
}

/// One layer in one direction.
///
/// | Argument | Shape | Type |
/// |---|---|---|
/// | `inputs`, `gates`, `dinputs`, `dhidden` | `[samples, len, gates, width]` | `dtype` |
/// | `kept` | `[samples, len, kept, width]` | `dtype` |
/// | `y`, `dy` | `[samples, len, width]` | `dtype` |
/// | `start`, `carry`, `last`, and their gradients | `[samples, width]` | `F32` |
/// | `weight`, `bias` | `[gates, width, width]`, `[gates, width]` | `F32` |
///
/// `start` stands for the output before the first, and `last` is the last carry, which is never rounded on its way.
/// `dhidden` is the gradient of `h`. An LSTM has none, since it equals `dinputs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    /// The kind of cell.
    pub gating: Gating,
    /// The number of sequences.
    pub samples: usize,
    /// The positions in each.
    pub len: usize,
    /// The number of units.
    pub width: usize,
    /// Whether it goes from the last position to the first.
    pub reverse: bool,
    /// The type of the activations and their gradients.
    pub dtype: DType,
}
