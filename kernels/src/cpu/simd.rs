//! The instruction sets that kernels are compiled for, and the choice between them at run time.

use std::sync::LazyLock;

use fearless_simd::{Fallback, Level, f32x16, i32x16, mask32x16, prelude::*, u32x16};

/// The floats in the widest vector, and in a cache line. Scratch is padded to this whatever the machine.
pub(super) const LINE: usize = 16;

/// An instruction set that this machine can run.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub(super) token: Token,
    /// `avx512`, `avx2`, `neon` or `portable`.
    pub name: &'static str,
    /// The rows and columns of the block of sums that fits in registers.
    pub(super) registers: [usize; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::aarch64::Neon),
    Portable(Fallback),
}

/// Compiles `$body` once for each instruction set, and runs one. Only what is inlined into it gets the instructions.
macro_rules! with_simd {
    ($variant:expr, |$simd:pat_param| $body:expr) => {
        match $variant.token {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Token::Avx512(token) => with_simd!(@ token, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Token::Avx2(token) => with_simd!(@ token, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Token::Neon(token) => with_simd!(@ token, $simd, $body),
            $crate::cpu::simd::Token::Portable(token) => with_simd!(@ token, $simd, $body),
        }
    };
    (@ $token:ident, $simd:pat_param, $body:expr) => {
        fearless_simd::Simd::vectorize($token, #[inline(always)] || {
            let $simd = $token;
            $body
        })
    };
}
pub(super) use with_simd;

impl Variant {
    /// All of them, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let variants = [
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx512().map(|token| (Token::Avx512(token), "avx512", [6, 4 * LINE])),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx2().map(|token| (Token::Avx2(token), "avx2", [6, LINE])),
            #[cfg(target_arch = "aarch64")]
            Level::new().as_neon().map(|token| (Token::Neon(token), "neon", [6, LINE])),
            Some((Token::Portable(Fallback::new()), "portable", [2, LINE])),
        ];
        variants.into_iter().flatten().map(|(token, name, registers)| Self { token, name, registers })
    }

    /// The one that the environment variable `TARE_SIMD` names, if it is available, or else the fastest.
    pub(super) fn chosen() -> Self {
        static CHOSEN: LazyLock<Variant> = LazyLock::new(|| {
            let wanted = std::env::var("TARE_SIMD").unwrap_or_default();
            let named = Variant::available().find(|variant| variant.name.eq_ignore_ascii_case(&wanted));
            named.or(Variant::available().next()).expect("the portable variant runs anywhere")
        });
        *CHOSEN
    }
}

/// `len` rounded up to whole lines; it saturates.
pub(super) fn padded(len: usize) -> usize {
    len.div_ceil(LINE).saturating_mul(LINE)
}

/// Up to a line of an array's elements. A whole line or half of one is a load or a store; others are slow.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    #[inline(always)]
    pub fn after(self, offset: usize) -> Self {
        Self { start: self.start + offset, ..self }
    }

    /// For the same elements, once they are cut out.
    #[inline(always)]
    pub fn at_start(self) -> Self {
        Self { start: 0, ..self }
    }

    /// The elements, followed by zeros.
    #[inline(always)]
    fn line<T: Copy + Default>(self, values: &[T]) -> [T; LINE] {
        let mut line = [T::default(); LINE];
        self.copy(&values[self.start..], &mut line);
        line
    }

    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S, values: &[f32]) -> f32x16<S> {
        f32x16::load_array(simd, self.line(values))
    }

    #[inline(always)]
    pub fn load_integers<S: Simd, T: Copy + Default + Into<u32>>(self, simd: S, values: &[T]) -> u32x16<S> {
        u32x16::load_array(simd, self.line(values).map(T::into))
    }

    #[inline(always)]
    pub fn store<S: Simd>(self, line: f32x16<S>, values: &mut [f32]) {
        self.copy(line.as_slice(), &mut values[self.start..]);
    }

    /// Most layers have a multiple of half a line of channels, so that length is compiled apart too.
    #[inline(always)]
    pub fn copy<T: Copy>(self, from: &[T], to: &mut [T]) {
        const HALF: usize = LINE / 2;
        match (self.len, from.first_chunk::<HALF>(), to.first_chunk_mut()) {
            (HALF, Some(from), Some(to)) => *to = *from,
            (len, ..) => to[..len].copy_from_slice(&from[..len]),
        }
    }
}

/// Runs `$body` on the [`Span`]s that make up `0..$len`, compiled apart for whole lines and for a short one.
///
/// Without `once`, the last span overlaps the one before it if that makes it whole, and the body must not mind being
/// repeated.
macro_rules! each_line {
    (once, $len:expr, |$span:ident| $body:expr) => {
        each_line!(@ $len, false, $span, $body)
    };
    ($len:expr, |$span:ident| $body:expr) => {
        each_line!(@ $len, true, $span, $body)
    };
    (@ $len:expr, $overlap:literal, $span:ident, $body:expr) => {{
        use $crate::cpu::simd::{LINE, Span};
        let len: usize = $len;
        let short = if $overlap && len >= LINE { 0 } else { len % LINE };
        for index in 0..(len - short).div_ceil(LINE) {
            let $span = Span { start: (index * LINE).min(len - LINE), len: LINE };
            $body
        }
        if short > 0 {
            let $span = Span { start: len - short, len: short };
            $body
        }
    }};
}
pub(super) use each_line;

/// `values`, with zeros wherever `gate <= 0`. A NaN in the gate lets the value pass.
#[inline(always)]
pub(super) fn gated<S: Simd>(simd: S, values: f32x16<S>, gate: f32x16<S>) -> f32x16<S> {
    kept(values, !gate.simd_le(f32x16::splat(simd, 0.0)))
}

/// `values`, with zeros outside the mask. This is cheaper than a selection.
#[inline(always)]
pub(super) fn kept<S: Simd>(values: f32x16<S>, mask: mask32x16<S>) -> f32x16<S> {
    (values.bitcast::<i32x16<S>>() & mask.to_vector()).bitcast()
}

/// Asks for a cache line early, where Rust has a way to. The address may be any.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "there is no stable intrinsic"))]
pub(super) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has SSE, and a prefetch cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
}

/// Hides a number from the optimiser, at no cost. It would give each use of an index in an unrolled loop a register of
/// its own, and run out of them.
#[inline(always)]
pub(super) fn opaque(#[allow(unused_mut, reason = "only some processors write it")] mut number: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags));
    }
    number
}
