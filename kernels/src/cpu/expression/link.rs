//! The functions that a [chain](super::chain) is made of, and their arithmetic.

use fearless_simd::{f32x16, prelude::*};

use super::apply::{Kind, Lines};
use super::math::{at_least, at_most};
use crate::cpu::simd::{LINE, gated, kept, prefetch};
use crate::{Binary, Function, Real, Unary};

/// How many lines ahead an operand is fetched: enough to cover the latency of memory. The processor's own prefetcher
/// does less well here, since one instruction loads several operands in turn.
pub(super) const AHEAD: usize = 48;

/// A function of the value in registers, and perhaps of another in memory.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Add,
    Subtract,
    SubtractFrom,
    Multiply,
    Divide,
    DivideInto,
    Blend(f32, f32),
    Affine(f32, f32),
    Scale(f32),
    ScaleAndAdd(f32),
    /// `Subtract`, times a [`Kind::Row`], and perhaps plus another: a norm.
    Standardize(*const f32),
    StandardizeAndAdd(*const f32, *const f32),
    Square,
    Sqrt,
    Relu,
    Clamp(f32, f32),
    Flush(f32),
    /// The slopes of ReLU and of `Clamp`: the gradient is in registers, or else what decides.
    Gated,
    Gating,
    Within(f32, f32),
    Admitting(f32, f32),
}

impl Operation {
    /// With the first argument in registers, if the function is one of those that are chained.
    #[inline(always)]
    pub fn of(function: Function) -> Option<Self> {
        Some(match function {
            Function::Binary(Binary::Add) => Self::Add,
            Function::Binary(Binary::Sub) => Self::Subtract,
            Function::Binary(Binary::Mul) | Function::Slope(Unary::Exp) => Self::Multiply,
            Function::Binary(Binary::Div) | Function::Slope(Unary::Ln) => Self::Divide,
            Function::Binary(Binary::Blend(Real(p), Real(q))) => Self::Blend(p, q),
            Function::Unary(Unary::Affine(Real(factor), Real(offset))) => Self::Affine(factor, offset),
            Function::Slope(Unary::Affine(Real(factor), _)) => Self::Scale(factor),
            Function::Unary(Unary::Pow(Real(2.0))) => Self::Square,
            Function::Unary(Unary::Sqrt) => Self::Sqrt,
            Function::Unary(Unary::Relu) => Self::Relu,
            Function::Unary(Unary::Clamp(Real(low), Real(high))) => Self::Clamp(low, high),
            Function::Slope(Unary::Relu) => Self::Gated,
            Function::Slope(Unary::Clamp(Real(low), Real(high))) => Self::Within(low, high),
            Function::Unary(Unary::Flush(Real(least))) => Self::Flush(least),
            _ => return None,
        })
    }

    /// The same with the second argument in registers.
    #[inline(always)]
    pub fn swapped(self) -> Option<Self> {
        match self {
            Self::Add | Self::Multiply => Some(self),
            Self::Subtract => Some(Self::SubtractFrom),
            Self::Divide => Some(Self::DivideInto),
            Self::Blend(p, q) => Some(Self::Blend(q, p)),
            Self::Gated => Some(Self::Gating),
            Self::Within(low, high) => Some(Self::Admitting(low, high)),
            _ => None,
        }
    }
}

/// One function in a chain.
pub(super) struct Link {
    pub operation: Operation,
    /// The first source is the value in registers.
    pub lines: Lines,
    /// Whether that must be loaded, because it is not the result of the link before.
    pub loads: bool,
    /// Whether the result is needed in memory.
    pub stores: bool,
    /// A `Flush` that follows the operation.
    pub least: Option<f32>,
}

impl Link {
    /// Takes over the work of the next link, if that rounds the same. A jump costs as much as the arithmetic.
    #[inline(always)]
    pub fn absorb(&mut self, next: &Self) -> bool {
        if self.stores || self.least.is_some() {
            return false;
        }
        let row = Some(next.lines.sources[1]).filter(|_| next.lines.kinds[1] == Kind::Row);
        if let Operation::Flush(least) = next.operation {
            self.least = Some(least);
        } else if let (Operation::Subtract, Operation::Multiply, Some(scale)) = (self.operation, next.operation, row) {
            self.operation = Operation::Standardize(scale);
        } else if let (Operation::Standardize(scale), Operation::Add, Some(bias)) =
            (self.operation, next.operation, row)
        {
            self.operation = Operation::StandardizeAndAdd(scale, bias);
        } else {
            self.operation = match (self.operation, next.operation) {
                (Operation::Scale(factor), Operation::Add) => Operation::ScaleAndAdd(factor),
                (Operation::Scale(factor), Operation::SubtractFrom) => Operation::ScaleAndAdd(-factor),
                _ => return false,
            };
            self.lines.sources[1] = next.lines.sources[1];
            self.lines.kinds[1] = next.lines.kinds[1];
        }
        self.lines.target = next.lines.target;
        self.lines.kinds[3] = next.lines.kinds[3];
        self.stores = true;
        true
    }

    #[inline(always)]
    pub fn swap(&mut self) {
        if let Some(swapped) = self.operation.swapped() {
            self.operation = swapped;
            self.lines.sources.swap(0, 1);
            self.lines.kinds.swap(0, 1);
        }
    }
}

/// Takes `N` lines through all the links. `firsts` has the first line's place in a value of each [`Kind`], in floats.
///
/// # Safety
/// Every link has those lines.
#[inline(always)]
pub(super) unsafe fn run_strip<S: Simd, const N: usize>(simd: S, links: &[Link], firsts: [usize; 4]) {
    let mut values = [f32x16::splat(simd, 0.0); N];
    for Link { operation, lines, loads, stores, least } in links {
        macro_rules! update {
            (|$value:ident| $body:expr) => {
                for slot in &mut values {
                    let $value = *slot;
                    *slot = $body;
                }
            };
            (|$value:pat_param, $other:ident in $source:literal $(, $row:ident)*| $body:expr) => {{
                let kind = lines.kinds[$source];
                let start = lines.sources[$source].wrapping_add(firsts[kind as usize]);
                let stride = if kind == Kind::Number { 0 } else { LINE };
                if kind == Kind::Operand {
                    (0..N).for_each(|at| prefetch(start.wrapping_add((at + AHEAD) * LINE)));
                }
                for (at, slot) in values.iter_mut().enumerate() {
                    let $value = *slot;
                    // SAFETY: as the caller promises.
                    let $other = f32x16::load_array_ref(simd, unsafe { &*start.add(at * stride).cast() });
                    // SAFETY: likewise.
                    $(let $row = f32x16::load_array_ref(simd, unsafe { &*$row.add(firsts[Kind::Row as usize] + at * LINE).cast() });)*
                    *slot = $body;
                }
            }};
        }
        if *loads {
            update!(|_, x in 0| x);
        }
        match *operation {
            Operation::Add => update!(|a, b in 1| a + b),
            Operation::Subtract => update!(|a, b in 1| a - b),
            Operation::SubtractFrom => update!(|a, b in 1| b - a),
            Operation::Multiply => update!(|a, b in 1| a * b),
            Operation::Divide => update!(|a, b in 1| a / b),
            Operation::DivideInto => update!(|a, b in 1| b / a),
            Operation::Blend(p, q) => update!(|a, b in 1| a * p + b * q),
            Operation::ScaleAndAdd(factor) => update!(|a, b in 1| a * factor + b),
            Operation::Standardize(scale) => update!(|x, mean in 1, scale| (x - mean) * scale),
            Operation::StandardizeAndAdd(scale, bias) => update!(|x, mean in 1, scale, bias| (x - mean) * scale + bias),
            Operation::Scale(factor) => update!(|x| x * factor),
            Operation::Affine(factor, offset) => update!(|x| x.mul_add(factor, offset)),
            Operation::Square => update!(|x| x * x),
            Operation::Sqrt => update!(|x| x.sqrt()),
            Operation::Relu => update!(|x| gated(simd, x, x)),
            Operation::Clamp(low, high) => update!(|x| at_most(at_least(x, low), high)),
            Operation::Gated => update!(|dy, y in 1| gated(simd, dy, y)),
            Operation::Gating => update!(|y, dy in 1| gated(simd, dy, y)),
            Operation::Within(low, high) => update!(|dy, x in 1| kept(dy, x.simd_ge(low) & x.simd_le(high))),
            Operation::Admitting(low, high) => update!(|x, dy in 1| kept(dy, x.simd_ge(low) & x.simd_le(high))),
            Operation::Flush(least) => update!(|x| flushed(x, least)),
        }
        if let Some(least) = *least {
            update!(|x| flushed(x, least));
        }
        if *stores {
            let target = lines.target.wrapping_add(firsts[Kind::Tile as usize]);
            if lines.kinds[3] == Kind::Operand {
                (0..N).for_each(|at| prefetch(target.wrapping_add((at + AHEAD) * LINE)));
            }
            for (at, value) in values.iter().enumerate() {
                // SAFETY: as the caller promises.
                value.store_array(unsafe { &mut *target.add(at * LINE).cast() });
            }
        }
    }
}

#[inline(always)]
fn flushed<S: Simd>(x: f32x16<S>, least: f32) -> f32x16<S> {
    kept(x, !x.abs().simd_lt(least))
}
