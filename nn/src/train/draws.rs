//! What a trainer leaves to chance. All of it follows from the seed and the place in the run.

use tare_core::{Augment, random_bits};

use super::Trainer;
use super::runner::Turn;
use crate::step::programs::Stream;

impl Trainer<'_> {
    /// Numbers below a bound, one for each counter.
    fn draws(&self, stream: Stream, epoch: usize) -> impl Fn(u64, usize) -> usize {
        let [low, high] = stream.key(self.seed.unwrap_or(0), epoch).map(u64::from);
        move |counter, bound| ((u64::from(random_bits(high << 32 | low, 0, counter)) * bound as u64) >> 32) as usize
    }

    pub(super) fn order(&self, len: usize, epoch: usize) -> Vec<u32> {
        let draw = self.draws(Stream::Shuffle, epoch);
        let mut order: Vec<_> = (0..len as u32).collect();
        if self.shuffle {
            (1..len).rev().for_each(|place| order.swap(place, draw(place as u64, place + 1)));
        }
        order
    }

    /// How each sample is changed in this epoch.
    pub(super) fn augmentation(&self, epoch: usize) -> impl Fn(u32) -> Augment {
        let Self { flip, crop, .. } = *self;
        let draw = self.draws(Stream::Augment, epoch);
        move |sample| {
            let counter = 3 * u64::from(sample);
            let shift =
                |axis| if crop == 0 { 0 } else { (draw(counter + axis, 2 * crop + 1) as isize - crop as isize) as i8 };
            Augment { flip: flip && draw(counter + 2, 2) == 1, shift: [shift(0), shift(1)] }
        }
    }

    pub(super) fn turn<'s>(&self, samples: &'s [u32], step: usize, rate_factor: f64) -> Turn<'s> {
        Turn { samples, key: Stream::Draws.key(self.seed.unwrap_or(0), step), rate_factor }
    }
}
