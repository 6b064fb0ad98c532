//! Broadcasting arithmetic and the functions of one number.

use std::ops::{Add, Div, Mul, Neg, Sub};

use tare_kernels::{Binary, Function, Real, Unary};

use crate::layout::broadcast_shapes;
use crate::trace::{self, Tail};
use crate::{DType, Result, Tensor, ensure, error};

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
        silu, Silu, "`x * sigmoid(x)` of each element.";
    }

    /// Negative elements set to 0.
    pub fn relu(&self) -> Result<Self> {
        trace::fuse(self, Tail::Relu)?.map_or_else(|| self.unary("relu", Unary::Relu), Ok)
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
        self * self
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
        self.detach().binary("greater", Binary::Greater, &other.detach())
    }

    /// 1 where the elements are equal, else 0; also for labels, up to 2²⁴. It has no gradient.
    pub fn equal(&self, other: &Self) -> Result<Self> {
        self.detach().to_f32()?.binary("equal", Binary::Equal, &other.detach().to_f32()?)
    }

    /// The values as `f32`.
    pub fn to_f32(&self) -> Result<Self> {
        if self.dtype == DType::F32 {
            return Ok(self.clone());
        }
        let converted = Self { samples: self.samples, ..self.copy(&self.layout.order(), DType::F32)? };
        Ok(converted.track_one(self, |gradient| Ok(gradient.clone())))
    }

    fn affine(&self, scale: f32, shift: f32) -> Result<Self> {
        self.unary("arithmetic", Unary::Affine(Real(scale), Real(shift)))
    }

    fn unary(&self, operation: &str, function: Unary) -> Result<Self> {
        self.expect_float(operation)?;
        let samples = self.samples.through_unary(operation, function);
        let result = Self { samples, ..Self::map(Function::Unary(function), &[self], self.shape())? };
        if let Unary::Affine(Real(scale), _) = function {
            return Ok(result.track_one(self, move |dy| if scale == 1.0 { Ok(dy.clone()) } else { dy * scale }));
        }
        let kept = if function.slope_uses_output() { result.plain() } else { self.plain() };
        Ok(result.track_one(self, move |dy| Self::map(Function::Slope(function), &[dy, &kept], dy.shape())))
    }

    pub(crate) fn binary(&self, operation: &str, function: Binary, other: &Self) -> Result<Self> {
        self.expect_float(operation).and(other.expect_float(operation))?;
        let shapes = [self.shape().to_vec(), other.shape().to_vec()];
        let shape = broadcast_shapes(&shapes[0], &shapes[1]).ok_or_else(|| {
            error!(Shape, "{operation}: the shapes {:?} and {:?} do not broadcast", shapes[0], shapes[1])
        })?;
        let samples = trace::Samples::through_binary(operation, function, [self, other], &shape);
        let result = Self { samples, ..Self::map(Function::Binary(function), &[self, other], &shape)? };
        let kept = (!matches!(function, Binary::Add | Binary::Sub)).then(|| [self.plain(), other.plain()]);
        Ok(result.track(&[Some(self), Some(other)], move |dy, wanted| {
            let gradient = |side: usize| binary_gradient(function, side, dy, kept.as_ref())?.sum_to(&shapes[side]);
            (0..2).map(|side| wanted[side].then(|| gradient(side)).transpose()).collect()
        }))
    }
}

/// The gradient of the left (0) or right (1) operand, before it is summed over what was broadcast.
fn binary_gradient(function: Binary, side: usize, dy: &Tensor, operands: Option<&[Tensor; 2]>) -> Result<Tensor> {
    let Some(operands) = operands else {
        return if function == Binary::Sub && side == 1 { -dy } else { Ok(dy.clone()) };
    };
    let (own, other) = (&operands[side], &operands[1 - side]);
    match (function, side) {
        (Binary::Mul, _) => dy * other,
        (Binary::Div, 0) => dy / other,
        (Binary::Div, _) => (-dy)? * ((other / own)? / own)?,
        _ => {
            let loses = if function == Binary::Maximum { other.greater(own)? } else { own.greater(other)? };
            dy * ((1.0 - loses)? - (own.equal(other)? * 0.5)?)?
        }
    }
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
