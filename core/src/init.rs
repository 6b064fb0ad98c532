//! Seeded starting values.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::array::host_vec;
use crate::{Result, ensure};

/// The distribution that a parameter or a random tensor is drawn from.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f32),
    /// Uniform between minus and plus this bound.
    Uniform(f32),
    /// Normal around 0, with this standard deviation.
    Normal(f32),
}

impl Init {
    pub(crate) fn draw(self, len: usize, seed: u64) -> Result<Vec<f32>> {
        let (Self::Constant(scale) | Self::Uniform(scale) | Self::Normal(scale)) = self;
        ensure!(!scale.is_nan(), Invalid, "{self:?} is not a distribution");
        let mut values = host_vec(len, scale)?;
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        match self {
            Self::Constant(_) => {}
            Self::Uniform(_) => values.iter_mut().for_each(|value| *value *= 2.0 * random.random::<f32>() - 1.0),
            Self::Normal(_) => values.iter_mut().for_each(|value| {
                let radius = (-2.0 * (1.0 - random.random::<f64>()).ln()).sqrt();
                *value *= (radius * (std::f64::consts::TAU * random.random::<f64>()).cos()) as f32;
            }),
        }
        Ok(values)
    }
}

/// One seed from a seed and a name.
pub(crate) fn named_seed(seed: u64, name: &str) -> u64 {
    fnv1a(seed.to_le_bytes().into_iter().chain(name.bytes()))
}

/// 64-bit FNV-1a. Unlike the standard hasher it never changes, so what comes of it may be stored.
pub fn fnv1a(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}
