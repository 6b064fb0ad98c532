//! The functions that an [`Expression`](crate::Expression) applies to each element. Values, slopes at kinks and the
//! handling of NaN are PyTorch's.

/// An `f32` that compares and hashes by its bits, so that kernels can be keys.
#[derive(Clone, Copy, Debug)]
pub struct Real(pub f32);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl std::hash::Hash for Real {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// A function of one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the usual names")]
pub enum Unary {
    /// `x * .0 + .1`
    Affine(Real, Real),
    Abs,
    Exp,
    Ln,
    Sqrt,
    Pow(Real),
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    /// `ln(1 + exp(x))`, without overflow.
    Softplus,
    Relu,
    LeakyRelu(Real),
    /// The exact form, with the error function.
    Gelu,
    Silu,
    Clamp(Real, Real),
    /// The tanh form of GELU.
    GeluTanh,
    /// 0 where `|x| < .0`, else `x`. Its slope is 1.
    Flush(Real),
}

impl Unary {
    /// Whether [`Function::Slope`] takes the function's result rather than its argument. The next layer usually keeps
    /// the result anyway.
    pub fn slope_uses_output(self) -> bool {
        matches!(self, Self::Exp | Self::Sqrt | Self::Tanh | Self::Sigmoid | Self::Relu)
    }
}

/// A function of two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the usual names")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// NaN if either is.
    Maximum,
    /// NaN if either is.
    Minimum,
    /// 1 where `a == b`, else 0.
    Equal,
    /// 1 where `a > b`, else 0.
    Greater,
    /// `a * .0 + b * .1`
    Blend(Real, Real),
}

/// What to compute for each element. Arithmetic is in `f32`, whatever the operands' types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// No argument.
    Fill(Real),
    /// One argument, whose bits are kept, so it may be an index.
    Copy,
    /// The value of an index.
    FromIndex,
    /// A number as an index, rounded towards 0. It saturates, and NaN gives the largest, which no table has.
    ToIndex,
    /// One argument.
    Unary(Unary),
    /// The gradient of a unary function. Arguments: the upstream gradient, then the argument or the result.
    Slope(Unary),
    /// Two arguments.
    Binary(Binary),
    /// The bits of the second argument where the first is not 0, else those of the third.
    Select,
}

impl Function {
    /// The number of arguments.
    pub fn arity(self) -> usize {
        match self {
            Self::Fill(_) => 0,
            Self::Copy | Self::FromIndex | Self::ToIndex | Self::Unary(_) => 1,
            Self::Slope(_) | Self::Binary(_) => 2,
            Self::Select => 3,
        }
    }
}
