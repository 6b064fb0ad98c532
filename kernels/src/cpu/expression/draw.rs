//! The random numbers of a tile.

use std::f32::consts::TAU;

use crate::{Control, Distribution, Draw, random_bits};

/// Fills rows of `columns` values, whose offsets start at `offset` and have these strides down and across.
#[inline(always)]
pub(super) fn fill(
    draw: Draw,
    control: Control,
    offset: usize,
    strides: [usize; 2],
    columns: usize,
    values: &mut [f32],
) {
    let key = u64::from(control.key[0]) | u64::from(control.key[1]) << 32;
    let first = u64::from(control.first_sample).wrapping_mul(draw.sample_len as u64).wrapping_add(offset as u64);
    let [down, across] = strides;
    let bits = |counter: u64| random_bits(key, draw.stream, counter);
    let uniform = |counter: u64| (bits(counter) >> 8) as i32 as f32 / (1 << 24) as f32;
    let width = if down == columns * across { values.len() } else { columns };
    for (y, row) in values.chunks_mut(width).enumerate() {
        let start = first.wrapping_add((y * down) as u64);
        let elements = row.iter_mut().enumerate().map(|(x, value)| (start.wrapping_add((x * across) as u64), value));
        match draw.distribution {
            Distribution::AtLeast { threshold } => {
                for (counter, value) in elements {
                    *value = f32::from(bits(counter) >= threshold);
                }
            }
            Distribution::Uniform => {
                for (counter, value) in elements {
                    *value = uniform(counter);
                }
            }
            Distribution::Normal => {
                for (counter, value) in elements {
                    let radius = (-2.0 * (1.0 - uniform(counter << 1)).ln()).sqrt();
                    *value = radius * (TAU * uniform(counter << 1 | 1)).cos();
                }
            }
        }
    }
}
