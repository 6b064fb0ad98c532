//! Seeded shapes and values.

use std::ops::RangeInclusive;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

use crate::reference::Array;

pub struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new() -> Self {
        let seed = std::env::var("TARE_TEST_SEED").map_or(0, |seed| seed.parse().expect("the seed is a number"));
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.random_range(range)
    }

    pub fn coin(&mut self) -> bool {
        self.0.random()
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.size(0..=choices.len() - 1)]
    }

    pub fn shape(&mut self, ranks: RangeInclusive<usize>) -> Vec<usize> {
        (0..self.size(ranks)).map(|_| self.size(1..=4)).collect()
    }

    pub fn order(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..len).collect();
        (1..len).for_each(|last| order.swap(last, self.size(0..=last)));
        order
    }

    pub fn indices(&mut self, count: usize, limit: usize) -> Vec<u32> {
        (0..count).map(|_| self.size(0..=limit - 1) as u32).collect()
    }

    /// Between -1 and 1, with all the digits of an `f32`.
    pub fn reals(&mut self, shape: &[usize]) -> Array {
        Array::from_shape_simple_fn(shape, || f64::from(2.0 * self.0.random::<f32>() - 1.0))
    }

    /// -1, 0 and 1. Sums of their products are exact in every precision, so rounding decides no ReLU and no pooling.
    pub fn integers(&mut self, shape: &[usize]) -> Array {
        Array::from_shape_simple_fn(shape, || f64::from(self.0.next_u32() % 3) - 1.0)
    }

    /// Odd multiples of 1/128 between -2 and 2, which `bf16` holds exactly. Up to 256 are all different, and none lies
    /// on a kink.
    pub fn distinct(&mut self, shape: &[usize]) -> Array {
        let mut values = self.order(256).into_iter().cycle();
        Array::from_shape_simple_fn(shape, || (2.0 * values.next().unwrap() as f64 - 255.0) / 128.0)
    }
}
