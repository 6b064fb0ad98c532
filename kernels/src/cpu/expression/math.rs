//! Elementary functions of a line, to a few units in the last place. NaN passes through all of them.
//!
//! The polynomials are least-squares fits of the relative error at Chebyshev nodes, the lowest power first.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::{f32x16, i32x16, prelude::*};

/// The bits of an `f32` below its exponent.
const MANTISSA: u32 = f32::MANTISSA_DIGITS - 1;
/// `ln 2` in two parts. The first is so short that its product with any exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

/// For the functions that have no vector form.
#[inline(always)]
pub(super) fn each_lane<S: Simd>(mut x: f32x16<S>, function: impl Fn(f32) -> f32) -> f32x16<S> {
    x.as_mut_slice().iter_mut().for_each(|lane| *lane = function(*lane));
    x
}

#[inline(always)]
fn splat<S: Simd>(like: f32x16<S>, value: f32) -> f32x16<S> {
    f32x16::splat(like.simd, value)
}

/// With AVX, the larger or smaller of two numbers is the second unless the first beats it, so a NaN there passes.
#[inline(always)]
fn has_plain_extremes<S: Simd>() -> bool {
    cfg!(target_arch = "x86_64") && S::f32s::LEN >= 8
}

#[inline(always)]
pub(in crate::cpu) fn at_least<S: Simd, V: SimdFloat<S, Element = f32>>(x: V, low: f32) -> V {
    let low = V::splat(x.token(), low);
    if has_plain_extremes::<S>() { low.max(x) } else { x.simd_lt(low).select(low, x) }
}

#[inline(always)]
pub(in crate::cpu) fn at_most<S: Simd, V: SimdFloat<S, Element = f32>>(x: V, high: f32) -> V {
    let high = V::splat(x.token(), high);
    if has_plain_extremes::<S>() { high.min(x) } else { x.simd_gt(high).select(high, x) }
}

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: f32x16<S>, coefficients: [f32; N]) -> f32x16<S> {
    let mut sum = splat(x, coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

/// An exponential as `2^exponent * (1 + excess)`.
struct Exponential<S: Simd> {
    exponent: i32x16<S>,
    excess: f32x16<S>,
}

impl<S: Simd> Exponential<S> {
    /// Of `x + small`, where `small` holds bits that a sum would lose.
    #[inline(always)]
    fn of(x: f32x16<S>, small: Option<f32x16<S>>) -> Self {
        // Adding this leaves the nearest integer in the lowest bits.
        const ROUNDER: f32 = 1.5 * (1 << MANTISSA) as f32;
        // `(exp(r) - 1 - r) / r²` for `|r| < 0.35`.
        const CURVE: [f32; 5] = [0.5, 0.16666573, 0.041666955, 0.008363718, 0.0013893929];
        let small = small.unwrap_or(splat(x, -0.0));
        let shifted = (x + small).mul_add(LOG2_E, ROUNDER);
        let whole = shifted - ROUNDER;
        let rest = whole.mul_add(-LN_2[1], whole.mul_add(-LN_2[0], x)) + small;
        Self {
            exponent: shifted.bitcast::<i32x16<S>>() - ROUNDER.to_bits() as i32,
            excess: polynomial(rest, CURVE).mul_add(rest * rest, rest),
        }
    }

    /// Two factors reach the subnormal numbers and infinity, which one does not.
    #[inline(always)]
    fn value(self) -> f32x16<S> {
        let half = self.exponent >> 1;
        let first = power_of_two(half);
        self.excess.mul_add(first, first) * power_of_two(self.exponent - half)
    }
}

#[inline(always)]
fn power_of_two<S: Simd>(exponent: i32x16<S>) -> f32x16<S> {
    ((exponent + (f32::MAX_EXP - 1)) << MANTISSA).bitcast()
}

#[inline(always)]
pub(in crate::cpu) fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Beyond these the result is 0 or infinite. The 0 is selected, because underflow is slow and masks are common.
    const RANGE: [f32; 2] = [-104.0, 89.0];
    let vanishes = x.simd_lt(RANGE[0]);
    let zero = splat(x, 0.0);
    vanishes.select(zero, Exponential::of(vanishes.select(zero, at_most(x, RANGE[1])), None).value())
}

/// `ln(1 + x)` for `x` from -0.5 to 1, as `2 atanh(x / (2 + x))`.
#[inline(always)]
fn ln_1p<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // `(atanh(s) / s - 1) / s²`, in `s²`, for `|s| < 1/3`.
    const CURVE: [f32; 4] = [0.3333332, 0.2000376, 0.14118806, 0.13422716];
    let ratio = x / (x + 2.0);
    let square = ratio * ratio;
    // Twice the ratio is `x - x * ratio`, which keeps the division's error out of the leading term.
    ratio.mul_add(polynomial(square, CURVE).mul_sub(square + square, x), x)
}

#[inline(always)]
pub(super) fn ln<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let is_subnormal = x.simd_lt(f32::MIN_POSITIVE);
    let bits: i32x16<S> = is_subnormal.select(x * (1 << MANTISSA) as f32, x).bitcast();
    // This exponent leaves a factor between the roots of a half and of two.
    let exponent = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> MANTISSA;
    let factor: f32x16<S> = (bits - (exponent << MANTISSA)).bitcast();
    let whole = exponent.to_float::<f32x16<S>>() - is_subnormal.select(splat(x, MANTISSA as f32), splat(x, 0.0));
    let usual = whole.mul_add(LN_2[0], whole.mul_add(LN_2[1], ln_1p(factor - 1.0)));
    let at_or_below_zero = x.simd_eq(0.0).select(splat(x, f32::NEG_INFINITY), splat(x, f32::NAN));
    x.simd_gt(0.0).select(x.simd_eq(f32::INFINITY).select(x, usual), at_or_below_zero)
}

#[inline(always)]
pub(in crate::cpu) fn tanh<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // From here on the result rounds to 1.
    const FLAT: f32 = 10.0;
    let Exponential { exponent, excess } = Exponential::of(at_most(x.abs(), FLAT) * 2.0, None);
    let scale = power_of_two(exponent);
    let less_one = excess.mul_add(scale, scale - 1.0);
    (less_one / (less_one + 2.0)).copysign(x)
}

#[inline(always)]
pub(in crate::cpu) fn sigmoid<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let small = exp(-x.abs());
    x.simd_lt(0.0).select(small, splat(x, 1.0)) / (small + 1.0)
}

#[inline(always)]
pub(super) fn softplus<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    at_least(x, 0.0) + ln_1p(exp(-x.abs()))
}

/// The standard normal distribution at a point.
pub(super) struct Normal<S: Simd> {
    /// Its share below the point, which is as accurate in the tail as elsewhere.
    pub below: f32x16<S>,
    pub density: f32x16<S>,
}

#[inline(always)]
pub(super) fn normal<S: Simd>(x: f32x16<S>) -> Normal<S> {
    // From here on the density rounds to 0.
    const FAR: f32 = 14.5;
    // The share beyond `a`, over `t exp(-a² / 2)`, in `t = 1 / (1 + 5a / 16)`.
    const EVEN: [f32; 5] = [0.12463183, 0.105180226, -0.05225851, -0.2032144, -0.0072838427];
    const ODD: [f32; 4] = [0.12547883, 0.12439635, 0.21365106, 0.0694185];
    let distance = at_most(x.abs(), FAR);
    let t = splat(x, 1.0) / distance.mul_add(5.0 / 16.0, 1.0);
    // The square of the upper half of the bits is exact.
    let upper: f32x16<S> = (distance.bitcast::<i32x16<S>>() & (-1 << f32::MANTISSA_DIGITS.div_ceil(2))).bitcast();
    let bell = Exponential::of(upper * upper * -0.5, Some((upper - distance) * (upper + distance) * 0.5)).value();
    // Two short chains of operations, which run side by side.
    let [even, odd] = [polynomial(t * t, EVEN), polynomial(t * t, ODD)];
    let beyond = odd.mul_add(t, even) * t * bell;
    Normal {
        below: x.simd_lt(0.0).select(beyond, splat(x, 1.0) - beyond),
        density: bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2),
    }
}

/// The common powers, and those of their slopes, take products and roots, as in PyTorch.
#[inline(always)]
pub(super) fn pow<S: Simd>(x: f32x16<S>, power: f32) -> f32x16<S> {
    let one = splat(x, 1.0);
    match power {
        1.0 => x,
        2.0 => x * x,
        3.0 => x * x * x,
        0.5 => x.sqrt(),
        -0.5 => one / x.sqrt(),
        -1.0 => one / x,
        -1.5 => one / x.sqrt() / x,
        -2.0 => one / (x * x),
        _ => each_lane(x, |x| x.powf(power)),
    }
}
