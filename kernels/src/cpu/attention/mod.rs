//! Attention by blocks. Scores are made transposed, with a row for each key and a lane for each query of a *strip*.
//!
//! A strip is as wide as the micro-kernel's panel. So keys and values are read where they lie, a block of weights is a
//! packed factor as it stands, and the softmax never sums across lanes. Scores that a causal mask hides are skipped
//! only if what they would be multiplied with is finite, since zero times anything else is NaN.

mod forward;
mod gradient;
mod matrix;
mod scores;

use super::simd::{LINE, padded};
use super::team::{Limits, Team, carve};
use crate::geometry::product;
use crate::{Attention, Scoring};
use matrix::{Input, Output};

/// The queries in a strip with the widest panel, which scratch is sized for.
const WIDEST_STRIP: usize = 4 * LINE;
/// The most keys in a block, and the most queries in a task that owns queries.
const BLOCK: usize = 256;

/// The arguments that both passes start with.
#[derive(Clone, Copy)]
struct Operands<'a> {
    attention: &'a Attention,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    masks: [Input<'a>; Scoring::MAX_MASKS],
}

/// The sizes of one thread's scratch.
#[derive(Clone, Copy)]
struct Sizes {
    /// The keys in a block.
    keys: usize,
    /// The floats of a strip's rows, or of their transpose.
    rows: usize,
    /// The floats of a block of scores.
    scores: usize,
    /// The floats of a block of the keys' or the values' gradients.
    sums: usize,
    /// The floats of a block of each mask's operand.
    masks: usize,
}

impl Sizes {
    fn new(limits: Limits, attention: &Attention) -> Self {
        let strip = padded(attention.queries).min(WIDEST_STRIP);
        let width = padded(attention.width.max(attention.value_width));
        let masks = attention.scoring.masks.iter().flatten().filter(|mask| mask.has_operand()).count();
        let for_each_key = (2 + masks) * strip + 2 * width;
        let keys = (limits.floats_each() / for_each_key / LINE * LINE).clamp(LINE, BLOCK).min(attention.keys);
        Self { keys, rows: strip * width, scores: keys * strip, sums: keys * width, masks: masks * keys * strip }
    }
}

pub(super) fn forward_floats(limits: Limits, attention: &Attention) -> usize {
    product([limits.threads, forward::areas(Sizes::new(limits, attention)).iter().sum()])
}

pub(super) fn gradient_floats(limits: Limits, attention: &Attention) -> usize {
    product([limits.threads, gradient::areas(Sizes::new(limits, attention)).iter().sum()])
}

/// A kernel's arguments. Every method requires that they be as [`run`](super::run) demands.
pub(super) struct Arguments<'a> {
    pub attention: &'a Attention,
    pub addresses: &'a super::Arguments<'a>,
}

impl<'a> Arguments<'a> {
    /// The place of the first argument after the [`Operands`].
    const REST: usize = 3 + Scoring::MAX_MASKS;

    pub unsafe fn forward(&self, team: Team, scratch: &mut [f32]) {
        let &Attention { queries, value_width, .. } = self.attention;
        // SAFETY: each argument is taken with the shape that `Attention` gives it.
        let forward = unsafe {
            forward::Forward {
                operands: self.operands(),
                y: self.output(Self::REST, [queries, value_width]),
                statistics: self.output(Self::REST + 1, [queries, 2]),
            }
        };
        forward.run(team, scratch);
    }

    pub unsafe fn gradient(&self, team: Team, scratch: &mut [f32]) {
        let &Attention { queries, keys, width, value_width, .. } = self.attention;
        // SAFETY: as in `forward`.
        let gradient = unsafe {
            gradient::Gradient {
                operands: self.operands(),
                y: self.input(Self::REST, [queries, value_width]),
                statistics: self.input(Self::REST + 1, [queries, 2]),
                dy: self.input(Self::REST + 2, [queries, value_width]),
                dq: self.output(Self::REST + 3, [queries, width]),
                dk: self.output(Self::REST + 4, [keys, width]),
                dv: self.output(Self::REST + 5, [keys, value_width]),
            }
        };
        gradient.run(team, scratch);
    }

    unsafe fn operands(&self) -> Operands<'a> {
        let &Attention { queries, keys, width, value_width, .. } = self.attention;
        // SAFETY: as in `forward`.
        unsafe {
            Operands {
                attention: self.attention,
                q: self.input(0, [queries, width]),
                k: self.input(1, [keys, width]),
                v: self.input(2, [keys, value_width]),
                masks: std::array::from_fn(|mask| self.input(3 + mask, [queries, keys])),
            }
        }
    }

    unsafe fn input(&self, place: usize, size: [usize; 2]) -> Input<'a> {
        let layout = matrix::Layout::new(self.attention, place, size);
        // SAFETY: the argument reaches from its first element to its last.
        Input { values: unsafe { self.addresses.input(place, layout.span) }, layout }
    }

    unsafe fn output(&self, place: usize, size: [usize; 2]) -> Output<'a> {
        let layout = matrix::Layout::new(self.attention, place, size);
        // SAFETY: as in `input`. Its gaps may be another output's, so no slice is made of the whole.
        Output { values: unsafe { super::team::Shared::at(self.addresses.0[place].cast(), layout.span) }, layout }
    }
}
