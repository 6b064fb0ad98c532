//! Each function that is not [chained](super::chain), as a loop over whole lines.

use fearless_simd::{f32x16, prelude::*, u32x16};

use super::link::AHEAD;
use super::math::{self, each_lane};
use crate::cpu::simd::{LINE, prefetch};
use crate::{Binary, Function, Real, Unary};

/// Where a value lies, and which of its lines differ.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// One number, in all lanes of one line.
    Number,
    /// A row, repeated down the tile. Only its first few lines need be read, and they stay in the L1 cache.
    Row,
    Tile,
    /// A tile of an operand, which probably goes on after it.
    Operand,
}

/// The arguments and the result of a function.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub sources: [*const f32; 3],
    pub target: *mut f32,
    /// Those of the sources and of the target.
    pub kinds: [Kind; 4],
    pub count: usize,
}

/// Computes `$body` for each line, with a name for each argument. A macro, since a closure might not be inlined, and
/// would then lose the instruction set.
macro_rules! each {
    ($simd:ident, $lines:ident, |$($name:ident),+| $body:expr) => {
        for line in 0..$lines.count {
            let mut arguments = 0..;
            // SAFETY: the caller of `apply` vouches for the lines.
            unsafe {
                $(let $name = $lines.load($simd, arguments.next().unwrap_or(0), line);)+
                $lines.store(line, $body);
            }
        }
    };
}

impl Lines {
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, source: usize, line: usize) -> f32x16<S> {
        let start = self.sources[source].wrapping_add(if self.kinds[source] == Kind::Number { 0 } else { line * LINE });
        prefetch(start.wrapping_add(AHEAD * LINE));
        // SAFETY: as for `apply`.
        f32x16::load_array_ref(simd, unsafe { &*start.cast() })
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(self, line: usize, value: f32x16<S>) {
        // SAFETY: as for `apply`.
        value.store_array(unsafe { &mut *self.target.add(line * LINE).cast() });
    }
}

/// # Safety
/// Each argument's lines may be read, and the target's written. The target is one of the sources, or apart from them.
#[inline(always)]
pub(super) unsafe fn apply<S: Simd>(simd: S, function: Function, lines: Lines) {
    // SAFETY: passed on from the caller.
    unsafe {
        match function {
            Function::Fill(Real(value)) => (0..lines.count).for_each(|at| lines.store(at, f32x16::splat(simd, value))),
            Function::Unary(function) => unary(simd, function, lines),
            Function::Slope(function) => slope(simd, function, lines),
            Function::Binary(function) => binary(simd, function, lines),
            _ => moves(simd, function, lines),
        }
    }
}

#[inline(always)]
unsafe fn moves<S: Simd>(simd: S, function: Function, lines: Lines) {
    match function {
        Function::FromIndex => each!(simd, lines, |index| index.bitcast::<u32x16<S>>().to_float::<f32x16<S>>()),
        Function::ToIndex => {
            each!(simd, lines, |x| each_lane(x, |x| f32::from_bits(if x.is_nan() { u32::MAX } else { x as u32 })));
        }
        Function::Select => each!(simd, lines, |test, yes, no| test.simd_eq(0.0).select(no, yes)),
        _ => each!(simd, lines, |x| x),
    }
}

#[inline(always)]
unsafe fn binary<S: Simd>(simd: S, function: Binary, lines: Lines) {
    let zero = f32x16::splat(simd, 0.0);
    let one = f32x16::splat(simd, 1.0);
    match function {
        Binary::Maximum => each!(simd, lines, |a, b| (a.simd_gt(b) | a.is_nan()).select(a, b)),
        Binary::Minimum => each!(simd, lines, |a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
        Binary::Equal => each!(simd, lines, |a, b| a.simd_eq(b).select(one, zero)),
        Binary::Greater => each!(simd, lines, |a, b| a.simd_gt(b).select(one, zero)),
        Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Blend(..) => unreachable!("it is chained"),
    }
}

#[inline(always)]
unsafe fn unary<S: Simd>(simd: S, function: Unary, lines: Lines) {
    match function {
        Unary::Abs => each!(simd, lines, |x| x.abs()),
        Unary::Exp => each!(simd, lines, |x| math::exp(x)),
        Unary::Ln => each!(simd, lines, |x| math::ln(x)),
        Unary::Pow(Real(power)) => each!(simd, lines, |x| math::pow(x, power)),
        Unary::Sin => each!(simd, lines, |x| each_lane(x, f32::sin)),
        Unary::Cos => each!(simd, lines, |x| each_lane(x, f32::cos)),
        Unary::Tanh => each!(simd, lines, |x| math::tanh(x)),
        Unary::Sigmoid => each!(simd, lines, |x| math::sigmoid(x)),
        Unary::Softplus => each!(simd, lines, |x| math::softplus(x)),
        Unary::LeakyRelu(Real(leak)) => each!(simd, lines, |x| x.simd_gt(0.0).select(x, x * leak)),
        Unary::Gelu => each!(simd, lines, |x| x * math::normal(x).below),
        Unary::Silu => each!(simd, lines, |x| x * math::sigmoid(x)),
        Unary::GeluTanh => each!(simd, lines, |x| x * math::sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR))),
        Unary::Affine(..) | Unary::Sqrt | Unary::Relu | Unary::Clamp(..) | Unary::Flush(_) => {
            unreachable!("it is chained")
        }
    }
}

/// The tanh form of GELU is `x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x³)`. The first is `2 sqrt(2 / π)`.
const GELU_LINEAR: f32 = 1.595_769_2;
const GELU_CUBIC: f32 = 0.044715 * GELU_LINEAR;

/// `dy` is the upstream gradient, `x` the function's argument and `y` its result.
#[inline(always)]
unsafe fn slope<S: Simd>(simd: S, function: Unary, lines: Lines) {
    let zero = f32x16::splat(simd, 0.0);
    let one = f32x16::splat(simd, 1.0);
    match function {
        Unary::Abs => each!(simd, lines, |dy, x| x.simd_gt(0.0).select(dy, x.simd_lt(0.0).select(-dy, zero))),
        Unary::Sqrt => each!(simd, lines, |dy, y| dy / (y * 2.0)),
        Unary::Pow(Real(0.0)) => each!(simd, lines, |_dy| zero),
        Unary::Pow(Real(power)) => each!(simd, lines, |dy, x| dy * (math::pow(x, power - 1.0) * power)),
        Unary::Sin => each!(simd, lines, |dy, x| dy * each_lane(x, f32::cos)),
        Unary::Cos => each!(simd, lines, |dy, x| dy * -each_lane(x, f32::sin)),
        Unary::Tanh => each!(simd, lines, |dy, y| dy * (one - y * y)),
        Unary::Sigmoid => each!(simd, lines, |dy, y| dy * (one - y) * y),
        Unary::Softplus => each!(simd, lines, |dy, x| dy * math::sigmoid(x)),
        Unary::LeakyRelu(Real(leak)) => each!(simd, lines, |dy, x| x.simd_gt(0.0).select(dy, dy * leak)),
        Unary::Gelu => each!(simd, lines, |dy, x| {
            let normal = math::normal(x);
            dy * x.mul_add(normal.density, normal.below)
        }),
        Unary::Silu => each!(simd, lines, |dy, x| {
            let gate = math::sigmoid(x);
            dy * gate * (one + x * (one - gate))
        }),
        Unary::GeluTanh => each!(simd, lines, |dy, x| {
            let gate = math::sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR));
            dy * gate * (one + x * (one - gate) * (x * x * (3.0 * GELU_CUBIC) + GELU_LINEAR))
        }),
        Unary::Flush(_) => each!(simd, lines, |dy| dy),
        Unary::Affine(..) | Unary::Exp | Unary::Ln | Unary::Relu | Unary::Clamp(..) => unreachable!("it is chained"),
    }
}
