//! Applies a layer's [tail](crate::tail) to results that are still in registers.

use fearless_simd::{f32x16, prelude::*};

use super::expression::{self, math};
use super::simd::{LINE, padded};
use super::team::Team;
use crate::{Kernel, Pass, Real, Unary};

/// `feed` as a tail that `main` applies while it copies in its input at this place, if it can.
pub(crate) fn feed_as_tail(main: &Kernel, input: usize, feed: &Kernel) -> Option<crate::tail::Tail> {
    let ((Kernel::Conv(conv, Pass::Forward), 0) | (Kernel::Conv(conv, Pass::WeightGradient), 2)) = (main, input) else {
        return None;
    };
    let Kernel::Expression(feed) = feed else { return None };
    let mut tails = (0..feed.formula.inputs).filter_map(|y| crate::tail::Tail::of(feed, y, conv.in_channels));
    tails.find(|tail| conv.in_channels >= LINE && tail.addend.is_none())
}

pub(super) fn scratch_floats(tail: &crate::tail::Tail) -> usize {
    padded(tail.channels.shape[0]).saturating_add(LINE).saturating_mul(3)
}

#[derive(Clone, Copy)]
pub(super) struct Tail<'a> {
    /// The centres, scales and shifts, each with a line to spare.
    rows: [&'a [f32]; 3],
    /// Empty if there is none. It is laid out as the output, which starts at this address.
    addend: &'a [f32],
    output: usize,
    activation: Option<Unary>,
}

impl<'a> Tail<'a> {
    /// # Safety
    /// `inputs` are those of the tail's expression.
    pub unsafe fn new(
        team: Team,
        tail: &crate::tail::Tail,
        inputs: &[*mut u8],
        output: *mut u8,
        room: &'a mut [f32],
    ) -> Self {
        let pitch = room.len() / 3;
        room.fill(0.0);
        let rows = [0, 1, 2].map(|row| room.as_mut_ptr().wrapping_add(row * pitch).cast());
        // SAFETY: the caller vouches for the inputs, and each row has room for the channels.
        let addend = unsafe {
            expression::run(team, &tail.channels, &[inputs, &rows].concat(), &mut []);
            tail.addend.map_or(&[][..], |input| std::slice::from_raw_parts(inputs[input].cast(), tail.len))
        };
        let rows = [0, 1, 2].map(|row| &room[row * pitch..]);
        Self { rows, addend, output: output.addr(), activation: tail.activation }
    }

    /// For a line that starts at a channel, of a tail that has no addend.
    #[inline(always)]
    pub fn of_line<S: Simd>(self, line: f32x16<S>, channel: usize) -> f32x16<S> {
        let mut lines = [[line]];
        Self { addend: &[], ..self }.apply(line.simd, &mut lines, channel, |_| std::ptr::null(), |_| line);
        lines[0][0]
    }

    /// For rows of vectors that start at a channel. `place` tells where in the output a row goes, and `load` takes a
    /// vector from the start of a slice.
    #[inline(always)]
    pub fn apply<S: Simd, V: SimdFloat<S, Element = f32>, const R: usize, const C: usize>(
        &self,
        simd: S,
        values: &mut [[V; C]; R],
        channel: usize,
        place: impl Fn(usize) -> *const f32,
        load: impl Fn(&[f32]) -> V,
    ) {
        macro_rules! update {
            (|$y:ident, $row:pat_param, $column:pat_param| $body:expr) => {
                for row in 0..R {
                    for column in 0..C {
                        let ($y, $row, $column) = (values[row][column], row, column * V::LEN);
                        values[row][column] = $body;
                    }
                }
            };
        }
        let centres = &self.rows[0][channel..][..C * V::LEN];
        let scales = &self.rows[1][channel..][..C * V::LEN];
        let shifts = &self.rows[2][channel..][..C * V::LEN];
        update!(|y, _, column| y - V::from_slice(simd, &centres[column..][..V::LEN]));
        update!(|y, _, column| y * V::from_slice(simd, &scales[column..][..V::LEN]));
        update!(|y, _, column| y + V::from_slice(simd, &shifts[column..][..V::LEN]));
        if !self.addend.is_empty() {
            let addend = |row| &self.addend[(place(row).addr() - self.output) / size_of::<f32>()..];
            update!(|y, row, column| y + load(&addend(row)[column..]));
        }
        let zero = V::splat(simd, 0.0);
        match self.activation {
            Some(Unary::Clamp(Real(low), Real(high))) => update!(|y, _, _| math::at_most(math::at_least(y, low), high)),
            Some(_) => update!(|y, _, _| y.simd_le(zero).select(zero, y)),
            None => {}
        }
    }
}
