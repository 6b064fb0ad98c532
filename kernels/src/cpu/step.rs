//! Makes a step's batch from the rows of a table.

use super::team::Team;
use crate::{Augment, Gather, Table};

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
        for (to, words) in samples.chunks_mut(height * line).zip(row[gather.table.head_words() + 2 * first..].chunks(2))
        {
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
