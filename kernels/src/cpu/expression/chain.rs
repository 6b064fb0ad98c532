//! Runs neighbouring cheap functions together, a strip at a time, with the latest value in vector registers.
//!
//! A loop for each would spend its time storing what the next one loads, and would wait for one operand after another.
//! This comes close to a loop that is written for the formula, and rounds as the separate loops would.

use std::mem::MaybeUninit;

use super::apply::{Kind, Lines};
use super::link::{Link, Operation, run_strip};
use crate::cpu::simd::{LINE, Variant, with_simd};

/// The lines in a strip: three quarters of the vector registers of AVX2 or NEON.
pub(super) const STRIP: usize = 6;
/// A longer chain is run in pieces.
pub(super) const MOST_LINKS: usize = 32;

/// Functions that are yet to run, on values of one length.
pub(super) struct Chain<'a> {
    simd: Variant,
    links: &'a mut [MaybeUninit<Link>; MOST_LINKS],
    len: usize,
    /// The floats after which the lines of a [`Kind::Row`] repeat, or a multiple of that.
    pub period: usize,
    /// Whether it has not been flushed since this was set.
    pub is_unbroken: bool,
}

impl<'a> Chain<'a> {
    #[inline(always)]
    pub fn new(simd: Variant, links: &'a mut [MaybeUninit<Link>; MOST_LINKS]) -> Self {
        Self { simd, links, len: 0, period: usize::MAX, is_unbroken: true }
    }

    #[inline(always)]
    fn links(&mut self) -> &mut [Link] {
        // SAFETY: `push` has written this many.
        unsafe { std::slice::from_raw_parts_mut(self.links.as_mut_ptr().cast(), self.len) }
    }

    /// `is_last_use` says of each of two sources whether nothing else will read it. A lone source is given twice.
    ///
    /// # Safety
    /// As for [`apply`](super::apply::apply), from now until the next flush. Any two values are the same or apart.
    #[inline(always)]
    pub unsafe fn push(&mut self, operation: Operation, lines: Lines, is_last_use: [bool; 2]) {
        if self.len == MOST_LINKS || self.links().last().is_some_and(|last| last.lines.count != lines.count) {
            self.flush();
        }
        let mut link = Link { operation, lines, loads: true, stores: true, least: None };
        let latest = self.links().last().map(|last| last.lines.target.cast_const());
        let is_latest = [0, 1].map(|at| Some(lines.sources[at]) == latest);
        if !is_latest[0] && (is_latest[1] || lines.kinds[0] == Kind::Number) {
            link.swap();
        }
        match link.operation {
            Operation::Multiply if link.lines.kinds[1] == Kind::Number && lines.count > 1 => {
                // SAFETY: a value of one line is not among these longer ones, so it has been computed.
                link.operation = Operation::Scale(unsafe { *link.lines.sources[1] });
            }
            Operation::Blend(factor, 1.0) => link.operation = Operation::ScaleAndAdd(factor),
            _ => {}
        }
        if let Some(last) = self.links().last_mut().filter(|_| Some(link.lines.sources[0]) == latest) {
            link.loads = false;
            let is_used_twice = is_latest == [true; 2] && operation.swapped().is_some();
            last.stores = is_used_twice || !is_last_use[usize::from(!is_latest[0])];
            if last.absorb(&link) {
                return;
            }
        }
        self.links[self.len].write(link);
        self.len += 1;
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        self.is_unbroken = false;
        if self.len > 0 {
            self.run();
            self.len = 0;
        }
    }

    /// Flushes, and then does the same for `repeats` further tiles. Operands move on by their length.
    ///
    /// # Safety
    /// What was promised to `push` holds for those tiles too.
    pub unsafe fn flush_and_repeat(&mut self, repeats: usize) {
        for _ in 0..if self.len > 0 { repeats } else { 0 } {
            self.run();
            for Link { lines, .. } in self.links() {
                let len = lines.count * LINE;
                let [.., target] = lines.kinds.map(|kind| if kind == Kind::Operand { len } else { 0 });
                for (source, kind) in lines.sources.iter_mut().zip(lines.kinds) {
                    *source = source.wrapping_add(if kind == Kind::Operand { len } else { 0 });
                }
                lines.target = lines.target.wrapping_add(target);
            }
        }
        self.flush();
    }

    #[inline(never)]
    fn run(&mut self) {
        let Self { simd: variant, period, .. } = *self;
        let links = &*self.links();
        let count = links[0].lines.count;
        // SAFETY: as promised to `push`.
        with_simd!(variant, |simd| unsafe {
            let mut in_row = 0;
            for first in (0..count / STRIP).map(|strip| strip * STRIP * LINE) {
                run_strip::<_, STRIP>(simd, links, [0, in_row, first, first]);
                in_row += STRIP * LINE;
                in_row -= if in_row >= period { period } else { 0 };
            }
            for first in (count - count % STRIP..count).map(|line| line * LINE) {
                run_strip::<_, 1>(simd, links, [0, first, first, first]);
            }
        });
    }
}
