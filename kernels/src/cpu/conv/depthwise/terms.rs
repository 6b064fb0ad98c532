//! Which source each weight multiplies. The kernels walk a flat list, so one loop serves every filter.

use std::ops::Range;

use super::Plan;
use crate::cpu::simd::LINE;
use crate::geometry::product;
use crate::{Pass, Window};

/// The list is on the stack. This is enough for 7×7 taps in the largest group.
pub(super) const MAX_TERMS: usize = 400;

/// A pass along one axis. In the input gradient a position has a result for each *phase*, or place modulo the stride,
/// and each tap serves one phase. The other passes have one phase.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub results: usize,
    pub phases: usize,
    pub positions: usize,
    /// The sources from one position to the next.
    pub step: usize,
    /// The first source that position 0 reads.
    origin: isize,
    /// The sources from a position's first to its last.
    span: usize,
    transposed: bool,
    padding: isize,
    dilation: isize,
}

impl Path {
    pub fn new(window: &Window, axis: usize, pass: Pass) -> Self {
        let transposed = pass == Pass::InputGradient;
        let results = if transposed { window.input[axis] } else { window.output[axis] };
        let (phases, step) = if transposed { (window.stride[axis], 1) } else { (1, window.stride[axis]) };
        let path = Self {
            results,
            phases,
            positions: results.div_ceil(phases),
            step,
            origin: 0,
            span: 0,
            transposed,
            padding: window.padding[axis] as isize,
            dilation: window.dilation[axis] as isize,
        };
        let [first, last] = [0, window.size[axis] - 1].map(|tap| path.meeting(tap).1);
        Self { origin: first.min(last), span: first.abs_diff(last).saturating_add(1), ..path }
    }

    /// A tap's phase, and its source at position 0.
    fn meeting(&self, tap: usize) -> (usize, isize) {
        let shift = (tap as isize).saturating_mul(self.dilation).saturating_sub(self.padding);
        let phases = self.phases as isize;
        if self.transposed { (shift.rem_euclid(phases) as usize, -shift.div_euclid(phases)) } else { (0, shift) }
    }

    pub fn first_source(&self, position: usize) -> isize {
        self.origin + (position * self.step) as isize
    }

    /// The sources under some neighbouring positions.
    pub fn extent(&self, positions: usize) -> usize {
        product([positions - 1, self.step]).saturating_add(self.span)
    }

    /// How many of these positions have a result in a phase. Only the last of all may lack one.
    pub fn count(&self, positions: &Range<usize>, phase: usize) -> usize {
        positions.len() - usize::from((positions.end - 1) * self.phases + phase >= self.results)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Term {
    pub phase: [usize; 2],
    /// Where its line lies in the staged sources, from a position's first.
    pub offset: usize,
    pub tap: usize,
    /// The source channel, within the group.
    pub channel: usize,
}

impl Plan {
    /// Fills the start of `list` with the terms, ordered by phase, then by tap and channel.
    pub(super) fn list_terms<'a>(&self, list: &'a mut [Term; MAX_TERMS]) -> &'a [Term] {
        let terms = &mut list[..self.terms()];
        let [down, across] = self.paths;
        let columns = self.conv.window.size[1];
        for (index, term) in terms.iter_mut().enumerate() {
            let tap = index / self.depth;
            let channel = index % self.depth;
            let (row_phase, y) = down.meeting(tap / columns);
            let (column_phase, x) = across.meeting(tap % columns);
            let line = x.abs_diff(across.origin) * self.depth + channel;
            let offset = y.abs_diff(down.origin) * self.pitch() + line * LINE;
            *term = Term { phase: [row_phase, column_phase], offset, tap, channel };
        }
        terms.sort_unstable_by_key(|term| (term.phase, term.tap, term.channel));
        terms
    }

    /// The place in the weight that joins a term to one of a group's results.
    pub(super) fn weight_index(&self, group: usize, result: usize, term: &Term) -> usize {
        let pair = match self.pass {
            Pass::InputGradient => term.channel * self.width + result,
            _ => result * self.depth + term.channel,
        };
        (group * self.width * self.depth + pair) * self.conv.window.taps() + term.tap
    }
}
