//! Broadcasting arithmetic and the functions of one number.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::graph::{Binary, Function, Op, Unary};
use crate::layout::broadcast_shapes;
use crate::{DType, Real, Result, Tensor, ensure, error};

macro_rules! unary_functions {
    ($($name:ident, $function:ident, $doc:literal;)+) => {$(
        #[doc = $doc]
        pub fn $name(&self) -> Result<Self> {
            self.unary(stringify!($name), Unary::$function)
        }
    )+};
}

impl Tensor {
    unary_functions! {
        abs, Abs, "The absolute value of each element.";
        exp, Exp, "`e` to the power of each element.";
        log, Ln, "The natural logarithm of each element.";
        sqrt, Sqrt, "The square root of each element.";
        sin, Sin, "The sine of each element.";
        cos, Cos, "The cosine of each element.";
        tanh, Tanh, "The hyperbolic tangent of each element.";
        sigmoid, Sigmoid, "`1 / (1 + exp(-x))` of each element.";
        softplus, Softplus, "`log(1 + exp(x))` of each element, without overflow.";
        gelu, Gelu, "The exact GELU of each element.";
        gelu_tanh, GeluTanh, "The tanh form of GELU, of each element.";
        relu, Relu, "Negative elements set to 0.";
        silu, Silu, "`x * sigmoid(x)` of each element.";
    }

    /// Negative elements multiplied by `slope`.
    pub fn leaky_relu(&self, slope: f32) -> Result<Self> {
        self.unary("leaky_relu", Unary::LeakyRelu(Real(slope)))
    }

    /// Each element to the power of `exponent`.
    pub fn pow(&self, exponent: f32) -> Result<Self> {
        self.unary("pow", Unary::Pow(Real(exponent)))
    }

    /// Each element times itself.
    pub fn square(&self) -> Result<Self> {
        self.unary("square", Unary::Pow(Real(2.0)))
    }

    /// Each element held between `min` and `max`.
    pub fn clamp(&self, min: f32, max: f32) -> Result<Self> {
        ensure!(min <= max, Invalid, "clamp: the minimum {min} is not below the maximum {max}");
        self.unary("clamp", Unary::Clamp(Real(min), Real(max)))
    }

    /// The larger of each pair of elements. A tie shares the gradient.
    pub fn maximum(&self, other: &Self) -> Result<Self> {
        self.binary("maximum", Binary::Maximum, other)
    }

    /// The smaller of each pair of elements. A tie shares the gradient.
    pub fn minimum(&self, other: &Self) -> Result<Self> {
        self.binary("minimum", Binary::Minimum, other)
    }

    /// 1 where this tensor's element is greater than the other's, else 0. It has no gradient.
    pub fn greater(&self, other: &Self) -> Result<Self> {
        self.binary("greater", Binary::Greater, other)
    }

    /// 1 where the elements are equal, else 0; also for labels, up to 2²⁴. It has no gradient.
    pub fn equal(&self, other: &Self) -> Result<Self> {
        self.to_floats()?.binary("equal", Binary::Equal, &other.to_floats()?)
    }

    /// The values as `f32`.
    pub fn to_f32(&self) -> Result<Self> {
        match self.dtype() {
            DType::U32 => self.to_floats(),
            // A recorded value may yet be stored with less.
            DType::F32 if self.array().is_ok() => Ok(self.clone()),
            _ => Self::apply(Op::Map(Function::Copy), &[self], self.shape()),
        }
    }

    /// The values as labels or indices, rounded towards 0. One that no `u32` holds, such as -1 or NaN, becomes
    /// `u32::MAX`, which is out of range wherever it is used.
    pub fn to_u32(&self) -> Result<Self> {
        if self.dtype() == DType::U32 {
            return Ok(self.clone());
        }
        // The cast alone would turn a negative number into the valid index 0.
        let held = self.greater(&self.scalar(-1.0)?)?.where_cond(self, &self.scalar(f32::NAN)?)?;
        Self::apply_as(Op::Map(Function::ToIndex), &[&held], self.shape(), DType::U32)
    }

    /// One number on this tensor's device.
    pub(super) fn scalar(&self, value: f32) -> Result<Self> {
        Self::full(value, &[], self.device)
    }

    fn affine(&self, scale: f32, shift: f32) -> Result<Self> {
        self.unary("arithmetic", Unary::Affine(Real(scale), Real(shift)))
    }

    pub(crate) fn unary(&self, operation: &str, function: Unary) -> Result<Self> {
        self.expect_float(operation)?;
        Self::apply(Op::Map(Function::Unary(function)), &[self], self.shape())
    }

    pub(crate) fn binary(&self, operation: &str, function: Binary, other: &Self) -> Result<Self> {
        self.expect_float(operation).and(other.expect_float(operation))?;
        let shape = broadcast(operation, self.shape(), other.shape())?;
        Self::apply(Op::Map(Function::Binary(function)), &[self, other], &shape)
    }
}

pub(super) fn broadcast(operation: &str, a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    broadcast_shapes(a, b).ok_or_else(|| error!(Shape, "{operation}: the shapes {a:?} and {b:?} do not broadcast"))
}

/// Implements an operator for every mix of tensors, references to them, and numbers.
macro_rules! operator {
    ($trait:ident, $method:ident, $right_number:expr, $left_number:expr) => {
        operator!(@for Tensor, $trait, $method, $right_number, $left_number);
        operator!(@for &Tensor, $trait, $method, $right_number, $left_number);
    };
    (@for $tensor:ty, $trait:ident, $method:ident, $right_number:expr, $left_number:expr) => {
        impl $trait<&Tensor> for $tensor {
            type Output = Result<Tensor>;
            fn $method(self, other: &Tensor) -> Result<Tensor> {
                self.binary(stringify!($method), Binary::$trait, other)
            }
        }
        impl $trait<Tensor> for $tensor {
            type Output = Result<Tensor>;
            fn $method(self, other: Tensor) -> Result<Tensor> {
                self.$method(&other)
            }
        }
        impl $trait<f32> for $tensor {
            type Output = Result<Tensor>;
            fn $method(self, number: f32) -> Result<Tensor> {
                ($right_number as fn(&Tensor, f32) -> Result<Tensor>)(&self, number)
            }
        }
        impl $trait<$tensor> for f32 {
            type Output = Result<Tensor>;
            fn $method(self, tensor: $tensor) -> Result<Tensor> {
                ($left_number as fn(f32, &Tensor) -> Result<Tensor>)(self, &tensor)
            }
        }
    };
}

operator!(Add, add, |x, n| x.affine(1.0, n), |n, x| x.affine(1.0, n));
operator!(Sub, sub, |x, n| x.affine(1.0, -n), |n, x| x.affine(-1.0, n));
operator!(Mul, mul, |x, n| x.affine(n, 0.0), |n, x| x.affine(n, 0.0));
operator!(Div, div, |x, n| x.affine(n.recip(), 0.0), |n, x| x.pow(-1.0)?.affine(n, 0.0));

impl Neg for &Tensor {
    type Output = Result<Tensor>;
    fn neg(self) -> Result<Tensor> {
        self.affine(-1.0, 0.0)
    }
}

impl Neg for Tensor {
    type Output = Result<Tensor>;
    fn neg(self) -> Result<Tensor> {
        -&self
    }
}
