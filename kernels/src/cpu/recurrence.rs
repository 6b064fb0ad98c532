//! A recurrent cell over a sequence, and its gradient. The weights are packed once, and then the work goes in turns:
//! each multiplies what the turn before sent, applies the cell, and sends on the output, or the gates' gradients.
//!
//! Bands of samples go through all turns without meeting. Threads that are left over share each turn's strips of units.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::Arguments;
use super::ahead::{Ahead, Cursor};
use super::expression::math::{sigmoid, tanh};
use super::matmul::transpose;
use super::multiply::{Product, Walk, panels};
use super::simd::{LINE, Span, each_line, padded, with_simd};
use super::team::{GRAIN, Limits, Shared, Team, block, part};
use crate::geometry::product;
use crate::{Gating, Recurrence};

/// The units that are multiplied at a time: a whole number of panels on every machine.
const STRIP: usize = 4 * LINE;
/// With fewer samples than this, a band would wait for the weights to come from the cache.
const BAND: usize = 8;

/// For each unit of a sample: the sums that a turn makes, and the values that it sends.
fn counts(shape: &Recurrence, is_gradient: bool) -> [usize; 2] {
    if is_gradient { [1, shape.gating.gates()] } else { [shape.gating.gates(), 1] }
}

/// The floats of the packed weights; and for each sample, of its sums and of what it sends in a turn. The extra line
/// keeps the samples in different sets of the cache.
fn areas(shape: &Recurrence, is_gradient: bool) -> [usize; 3] {
    let [sums, sent] = counts(shape, is_gradient);
    let units = padded(shape.width);
    [product([sums, sent, shape.width, units]), product([sums, units]), product([sent, units]).saturating_add(LINE)]
}

pub(super) fn scratch_floats(shape: &Recurrence, is_gradient: bool) -> usize {
    let [packed, sums, mail] = areas(shape, is_gradient);
    packed.saturating_add(product([shape.samples, sums.saturating_add(product([2, mail]))]))
}

/// The arguments of either pass. The gradient's `gates` become `dinputs`, as the forward pass's inputs become `gates`.
#[derive(Clone, Copy)]
struct Scan<'a> {
    shape: Recurrence,
    gates: Shared<'a, f32>,
    carry: Shared<'a, f32>,
    pass: Pass<'a>,
}

#[derive(Clone, Copy)]
enum Pass<'a> {
    Forward { start: &'a [f32], bias: &'a [f32], kept: Shared<'a, f32>, y: Shared<'a, f32> },
    Gradient { kept: &'a [f32], dy: &'a [f32], dhidden: Shared<'a, f32>, dstart: Shared<'a, f32> },
}

/// # Safety
/// The arguments are those of the kernel.
pub(super) unsafe fn run(team: Team, shape: &Recurrence, is_gradient: bool, at: &Arguments, scratch: &mut [f32]) {
    let Recurrence { gating, samples, width, .. } = *shape;
    // SAFETY: passed on from the caller.
    let scan = unsafe { Scan::new(team, *shape, is_gradient, at) };
    // SAFETY: that is the weight's length.
    let weight = unsafe { at.input(3, gating.gates() * width * width) };
    let [packed, sums, mail] = areas(shape, is_gradient);
    let (packed, scratch) = scratch.split_at_mut(packed);
    scan.pack(team, weight, Shared::new(packed));
    let scratch = Shared::new(scratch);
    let bands = (samples / BAND).clamp(1, team.limits.threads);
    // A turn's thread must be worth waking, and a multiply-add is a small part of a simple operation.
    let threads = (team.limits.threads / bands).min(packed.len() * (samples / bands + BAND) / (64 * GRAIN)).max(1);
    let band_team = Team { limits: Limits { threads, ..team.limits }, ..team };
    team.share(bands, &mut [], 0, &|band, _| {
        let rows = part(band, bands, samples);
        // SAFETY: each sample has its own part of the scratch.
        let own = unsafe { scratch.part(rows.start * (sums + 2 * mail), rows.len() * (sums + 2 * mail)) };
        scan.band(band_team, rows, packed, own);
    });
}

impl<'a> Scan<'a> {
    /// Starts the outputs that are worked on in place.
    ///
    /// # Safety
    /// As for [`run`].
    unsafe fn new(team: Team, shape: Recurrence, is_gradient: bool, at: &Arguments<'a>) -> Self {
        let Recurrence { gating, samples, len, width, .. } = shape;
        let state = samples * width;
        let [y, gates, kept] = [1, gating.gates(), gating.kept()].map(|count| count * state * len);
        // SAFETY: each argument is taken with its own length, and the first only if its memory is not an output's.
        unsafe {
            if at.0[0] != at.0[5] {
                let inputs = at.input::<f32>(0, gates);
                team.rows(at.output(5, gates), width, &|row, to| {
                    to.copy_from_slice(&inputs[row * width..][..to.len()])
                });
            }
            match at.input::<f32>(if is_gradient { 4 } else { 2 }, state) {
                [] => at.output(8, state).fill(0.0f32),
                carry => at.output(8, state).copy_from_slice(carry),
            }
            let shared = |index, len| Shared::new(at.output(index, len));
            let pass = if is_gradient {
                Pass::Gradient {
                    kept: at.input(1, kept),
                    dy: at.input(2, y),
                    dhidden: shared(6, gates),
                    dstart: shared(7, state),
                }
            } else {
                let bias = at.input(4, gating.gates() * width);
                Pass::Forward { start: at.input(1, state), bias, kept: shared(6, kept), y: shared(7, y) }
            };
            Self { shape, gates: shared(5, gates), carry: shared(8, state), pass }
        }
    }

    fn is_gradient(&self) -> bool {
        matches!(self.pass, Pass::Gradient { .. })
    }

    /// For each strip and each of its sums, a right factor.
    fn pack(&self, team: Team, weight: &[f32], packed: Shared<f32>) {
        let width = self.shape.width;
        let [sums, sent] = counts(&self.shape, self.is_gradient());
        let depth = sent * width;
        team.split(width.div_ceil(STRIP), STRIP * sums * depth, &|strips| {
            for units in strips.map(|strip| block(strip, STRIP, width)) {
                let len = depth * padded(units.len());
                // SAFETY: each strip has its own part.
                let factors = unsafe { packed.part(units.start * sums * depth, sums * len) };
                for (gate, factor) in factors.chunks_mut(len).enumerate() {
                    for (within, panel) in panels(team.simd, factor, [depth, units.len()]) {
                        let first = gate * width + units.start + within.start;
                        if self.is_gradient() {
                            for (to, from) in panel.chunks_mut(padded(within.len())).zip(weight.chunks(width)) {
                                to[..within.len()].copy_from_slice(&from[first..][..within.len()]);
                            }
                        } else {
                            let rows = first..first + within.len();
                            with_simd!(team.simd, |simd| transpose(simd, weight, width, rows, 0..width, panel));
                        }
                    }
                }
            }
        });
    }

    fn band(&self, team: Team, rows: Range<usize>, packed: &[f32], scratch: &mut [f32]) {
        let Recurrence { len, width, .. } = self.shape;
        let [count, sent] = counts(&self.shape, self.is_gradient());
        let [_, sums, pitch] = areas(&self.shape, self.is_gradient());
        let (sums, mail) = scratch.split_at_mut(rows.len() * sums);
        let (mut inbox, mut outbox) = mail.split_at_mut(rows.len() * pitch);
        sums.fill(0.0);
        let sums = Shared::new(sums);
        let depth = sent * width;
        for turn in 0..=len {
            let (left, mail) = (&*inbox, Shared::new(outbox));
            team.share(width.div_ceil(STRIP), &mut [], 0, &|strip, _| {
                let units = block(strip, STRIP, width);
                let columns = padded(units.len());
                // SAFETY: each strip has its own part.
                let sums = unsafe { sums.part(units.start * count * rows.len(), count * rows.len() * columns) };
                if turn > 0 {
                    let mut ahead = self.ahead(turn, &rows, &units);
                    let factors = packed[units.start * count * depth..].chunks(depth * columns);
                    for (sums, right) in sums.chunks_mut(rows.len() * columns).zip(factors) {
                        let walk = Walk::straight(depth, 1);
                        let product = Product { left, walk, right, width: columns, add: false, lanewise: false };
                        product.run(team.simd, [1, 1, rows.len()], [0, 0, pitch], sums, &mut ahead);
                    }
                }
                with_simd!(team.simd, |simd| for (row, sample) in rows.clone().enumerate() {
                    each_line!(once, units.len(), |span| {
                        let mut gates = [f32x16::splat(simd, 0.0); 4];
                        for (gate, sum) in gates.iter_mut().enumerate().take(count) {
                            *sum = span.after((gate * rows.len() + row) * columns).load(simd, sums);
                        }
                        let line = Line { simd, span: span.after(units.start), width };
                        let letter = Line { span: line.span.after(row * pitch), ..line };
                        // SAFETY: these units of this sample are this task's alone.
                        unsafe {
                            for (gate, &value) in self.apply(line, turn, sample, gates)[..sent].iter().enumerate() {
                                letter.write(mail, gate, value);
                            }
                        }
                    });
                });
            });
            (inbox, outbox) = (outbox, inbox);
        }
    }

    /// The row of `[samples, len]` that a turn works on. One turn of each pass has none.
    #[inline(always)]
    fn position(&self, turn: usize, sample: usize) -> Option<usize> {
        let Recurrence { len, reverse, .. } = self.shape;
        let step = if self.is_gradient() { len - turn } else { turn }.checked_sub(1)?;
        Some(sample * len + if reverse { len - 1 - step } else { step })
    }

    /// Samples lie far apart, so the processor does not see their rows coming.
    fn ahead(&self, turn: usize, rows: &Range<usize>, units: &Range<usize>) -> Ahead {
        let Recurrence { gating, len, width, .. } = self.shape;
        let Some(position) = self.position(turn, rows.start) else { return Ahead::default() };
        let [kept, y]: [*const [f32]; 2] = match self.pass {
            Pass::Forward { kept, y, .. } => [kept.all(), y.all()],
            Pass::Gradient { kept, dy, .. } => [kept, dy],
        };
        Ahead::of(&std::array::from_fn::<_, { Gating::SAVED + 1 }, _>(|value| {
            let (values, count, row) = match value.checked_sub(gating.gates()) {
                None => (self.gates.all().cast_const(), gating.gates(), value),
                Some(row) if value < Gating::SAVED => (kept, gating.kept(), row),
                Some(_) => (y, 1, 0),
            };
            let start = (position * count + row) * width + units.start;
            Cursor::new(values, start, [rows.len(), units.len()], len * count * width)
        }))
    }

    /// What is sent on, given the product of what was sent before.
    ///
    /// # Safety
    /// As for [`Line::write`].
    #[inline(always)]
    unsafe fn apply<S: Simd>(&self, line: Line<S>, turn: usize, sample: usize, mut sums: Gates<S>) -> Gates<S> {
        let gating = self.shape.gating;
        let count = gating.gates();
        // SAFETY: passed on from the caller; all rows are the sample's own.
        unsafe {
            let Some(position) = self.position(turn, sample) else {
                match self.pass {
                    Pass::Forward { start, .. } => sums[0] = line.load(start, sample),
                    Pass::Gradient { dstart, .. } => line.write(dstart, sample, sums[0]),
                }
                return sums;
            };
            let mut carry = line.read(self.carry, sample);
            let mut saved = [carry; Gating::SAVED];
            for (gate, value) in saved.iter_mut().enumerate().take(count) {
                *value = line.read(self.gates, position * count + gate);
            }
            match self.pass {
                Pass::Forward { bias, kept, y, .. } => {
                    for (gate, sum) in sums.iter_mut().enumerate().take(bias.len().min(count)) {
                        *sum += line.load(bias, gate);
                    }
                    sums[0] = cell(gating, &mut saved, sums, &mut carry);
                    line.write(y, position, sums[0]);
                    for (place, &value) in saved[count..].iter().enumerate() {
                        line.write(kept, position * gating.kept() + place, value);
                    }
                }
                Pass::Gradient { kept, dy, dhidden, .. } => {
                    for (place, value) in saved[count..].iter_mut().enumerate() {
                        *value = line.load(kept, position * gating.kept() + place);
                    }
                    sums = cell_gradient(gating, &mut saved, sums[0] + line.load(dy, position), &mut carry);
                    for (gate, &value) in sums[..count].iter().enumerate().filter(|_| gating == Gating::Gru) {
                        line.write(dhidden, position * count + gate, value);
                    }
                }
            }
            for (gate, &value) in saved[..count].iter().enumerate() {
                line.write(self.gates, position * count + gate, value);
            }
            line.write(self.carry, sample, carry);
        }
        sums
    }
}

type Gates<S> = [f32x16<S>; 4];
type Saved<S> = [f32x16<S>; Gating::SAVED];

/// The output. `saved` comes in with the gates' shares of the input, and the carry.
#[inline(always)]
fn cell<S: Simd>(gating: Gating, saved: &mut Saved<S>, h: Gates<S>, carry: &mut f32x16<S>) -> f32x16<S> {
    let x = *saved;
    let first = sigmoid(x[0] + h[0]);
    let second = sigmoid(x[1] + h[1]);
    if gating == Gating::Gru {
        let new = tanh(first.mul_add(h[2], x[2]));
        *saved = [first, second, new, h[2], *carry];
        *carry = second.mul_add(*carry - new, new);
        return *carry;
    }
    *saved = [first, second, tanh(x[2] + h[2]), sigmoid(x[3] + h[3]), *carry];
    *carry = second.mul_add(*carry, first * saved[2]);
    saved[3] * tanh(*carry)
}

/// The gradient of `h`. That of `x` takes the gates' place in `saved`.
#[inline(always)]
fn cell_gradient<S: Simd>(gating: Gating, saved: &mut Saved<S>, dy: f32x16<S>, dcarry: &mut f32x16<S>) -> Gates<S> {
    let one = f32x16::splat(dy.simd, 1.0);
    if gating == Gating::Gru {
        let [r, z, n, h, before] = *saved;
        let total = *dcarry + dy;
        saved[2] = total * ((one - z) * (one - n * n));
        saved[1] = total * ((before - n) * z * (one - z));
        saved[0] = saved[2] * (h * r * (one - r));
        *dcarry = total * z;
        return [saved[0], saved[1], saved[2] * r, one];
    }
    let [i, f, g, o, before] = *saved;
    let squashed = tanh(f.mul_add(before, i * g));
    let total = dy.mul_add(o * (one - squashed * squashed), *dcarry);
    saved[0] = total * (g * i * (one - i));
    saved[1] = total * (before * f * (one - f));
    saved[2] = total * (i * (one - g * g));
    saved[3] = dy * (squashed * o * (one - o));
    *dcarry = total * f;
    [saved[0], saved[1], saved[2], saved[3]]
}

/// Some units, in arrays whose rows have one value for each unit.
#[derive(Clone, Copy)]
struct Line<S> {
    simd: S,
    span: Span,
    width: usize,
}

impl<S: Simd> Line<S> {
    #[inline(always)]
    fn load(self, values: &[f32], row: usize) -> f32x16<S> {
        self.span.after(row * self.width).load(self.simd, values)
    }

    /// # Safety
    /// As for [`Line::write`].
    #[inline(always)]
    unsafe fn read(self, values: Shared<f32>, row: usize) -> f32x16<S> {
        let Span { start, len } = self.span.after(row * self.width);
        // SAFETY: passed on from the caller.
        Span { start: 0, len }.load(self.simd, unsafe { values.part(start, len) })
    }

    /// # Safety
    /// Nothing else uses these units of the row meanwhile.
    #[inline(always)]
    unsafe fn write(self, values: Shared<f32>, row: usize, line: f32x16<S>) {
        let Span { start, len } = self.span.after(row * self.width);
        // SAFETY: passed on from the caller.
        Span { start: 0, len }.store(line, unsafe { values.part(start, len) });
    }
}
