//! The kernels around a training step: the batch, random masks and the optimizer.

use super::simd::with_simd;
use super::team::{Shared, Team};
use crate::{Augment, Control, Gather, Real, Rule, Table, Update, random_bits};

/// Optimizer state below this becomes zero. A moment that only decays would otherwise end among the subnormal numbers,
/// on which arithmetic can be a hundred times slower; the margin keeps its products with the rates normal too.
const NEGLIGIBLE: f32 = 1e-32;

/// `x` is absent if it is in `y` already.
pub(super) fn dropout(team: Team, keep: impl Fn(u64) -> bool + Sync, scale: f32, x: Option<&[f32]>, y: &mut [f32]) {
    team.rows_from(x, y, 1, &|first, values| {
        with_simd!(team.simd, |_| for (index, value) in values.iter_mut().enumerate() {
            *value = if keep((first + index) as u64) { *value * scale } else { 0.0 };
        });
    });
}

/// Says whether dropout keeps an element of this micro-batch.
pub(super) fn keeps(control: Control, stream: u32, threshold: u32, sample_len: usize) -> impl Fn(u64) -> bool {
    let key = u64::from(control.key[0]) | u64::from(control.key[1]) << 32;
    let first = u64::from(control.first_sample) * sample_len as u64;
    move |index| random_bits(key, stream, first + index) >= threshold
}

/// Indices and labels pass through as the bits of `f32` values.
pub(super) fn gather<T: Copy + Sync>(
    team: Team,
    gather: &Gather,
    data: &[T],
    convert: impl Fn(T) -> f32 + Sync,
    (row, statistics): (&[u32], &[f32]),
    batch: &mut [f32],
) {
    let [height, width, channels] = gather.sample;
    let line = width * channels;
    team.rows(batch, height * line, &|first, samples| {
        for (to, words) in samples.chunks_mut(height * line).zip(row[Control::WORDS + 2 * first..].chunks(2)) {
            let from = &data[words[0] as usize * height * line..];
            let copy = |to: &mut [f32], at: usize| to.iter_mut().zip(&from[at..]).for_each(|(to, &x)| *to = convert(x));
            let Augment { flip, shift } = Augment::from_word(words[1]);
            if gather.augment {
                for (y, to) in to.chunks_mut(line).enumerate() {
                    let y = y.wrapping_add_signed(shift[0].into());
                    for (x, pixel) in to.chunks_mut(channels).enumerate() {
                        let x = if flip { width - 1 - x } else { x }.wrapping_add_signed(shift[1].into());
                        if y < height && x < width { copy(pixel, y * line + x * channels) } else { pixel.fill(0.0) }
                    }
                }
            } else {
                copy(to, 0);
            }
            for pixel in to.chunks_mut(channels).take_while(|_| gather.normalize) {
                for ((value, mean), deviation) in pixel.iter_mut().zip(statistics).zip(&statistics[channels..]) {
                    *value = (*value - mean) / deviation;
                }
            }
        }
    });
}

/// The current row of a table.
///
/// # Safety
/// `words` is such a table, and stays unchanged while the row is in use.
pub(super) unsafe fn current_row<'a>(table: Table, words: *const u32) -> &'a [u32] {
    // SAFETY: the first word names one of the table's rows.
    unsafe { std::slice::from_raw_parts(words.add(table.row_start(*words as usize)), table.row_words()) }
}

pub(super) fn update(
    team: Team,
    update: &Update,
    control: Control,
    [gradients, squared_norm]: [&[f32]; 2],
    [parameters, first, second]: [&mut [f32]; 3],
) {
    let scale = update.clip.map_or(1.0, |clip| (clip.0 / (squared_norm[0].sqrt() + 1e-6)).clamp(0.0, 1.0));
    let moments = [first, second].map(Shared::new);
    team.rows(parameters, 1, &|start, parameters| {
        let kept = |which: usize| if which < update.rule.moments() { (start, parameters.len()) } else { (0, 0) };
        // SAFETY: the moments are cut up as the parameters are.
        let [first, second] = [0, 1].map(|which| unsafe { moments[which].part(kept(which).0, kept(which).1) });
        with_simd!(team.simd, |_| apply(*update, control, scale, &gradients[start..], parameters, first, second));
    });
}

#[inline(always)]
fn apply(
    update: Update,
    control: Control,
    scale: f32,
    gradients: &[f32],
    parameters: &mut [f32],
    first: &mut [f32],
    second: &mut [f32],
) {
    let (rate, decay, elements) = (control.rate, update.weight_decay.0, parameters.iter_mut().zip(gradients));
    let flush = |value: f32, floor: f32| if value.abs() < floor { 0.0 } else { value };
    let decayed =
        |gradient: f32, weight: f32, decay: f32| gradient * scale + if decay == 0.0 { 0.0 } else { decay * weight };
    match update.rule {
        Rule::Sgd { momentum: Real(0.0) } => {
            for (weight, &gradient) in elements {
                *weight -= rate * decayed(gradient, *weight, decay);
            }
        }
        Rule::Sgd { momentum: Real(momentum) } => {
            for ((weight, &gradient), velocity) in elements.zip(first) {
                *velocity = flush(momentum * *velocity + decayed(gradient, *weight, decay), NEGLIGIBLE);
                *weight -= rate * *velocity;
            }
        }
        Rule::Adam { rates, epsilon: Real(epsilon), decoupled } => {
            let (shrink, decay) = if decoupled { (1.0 - rate * decay, 0.0) } else { (1.0, decay) };
            let (step, correction) = (rate / control.first_correction, 1.0 / control.second_correction);
            // Without an epsilon to hide behind, even the least second moment matters.
            let floor = NEGLIGIBLE.min(epsilon * epsilon);
            for (((weight, &gradient), mean), square) in elements.zip(first).zip(second) {
                let gradient = decayed(gradient, *weight, decay);
                *mean = flush(*mean + rates[0].0 * (gradient - *mean), NEGLIGIBLE);
                *square = flush(*square + rates[1].0 * (gradient * gradient - *square), floor);
                *weight = *weight * shrink - step * (*mean / (square.sqrt() * correction + epsilon));
            }
        }
    }
}
