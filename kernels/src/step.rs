//! What changes from one step to the next. It lives in device memory, so that a recorded step stays valid.

use crate::{DType, Real};

/// The numbers that one run of a program needs. All are four bytes wide.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Control {
    /// The learning rate.
    pub rate: f32,
    /// Adam's `1 - beta1^t`.
    pub first_correction: f32,
    /// Adam's `sqrt(1 - beta2^t)`.
    pub second_correction: f32,
    /// The share of the batch that this micro-batch holds.
    pub share: f32,
    /// The key of this step's random numbers.
    pub key: [u32; 2],
    /// The place in the batch of this micro-batch's first sample.
    pub first_sample: u32,
}

impl Control {
    /// The number of 32-bit words.
    pub const WORDS: usize = size_of::<Self>() / 4;
    /// The word that holds `share`.
    pub const SHARE_WORD: usize = std::mem::offset_of!(Self, share) / 4;

    /// The form in which the device holds it.
    pub fn words(&self) -> [u32; Self::WORDS] {
        let [rate, first, second, share] =
            [self.rate, self.first_correction, self.second_correction, self.share].map(f32::to_bits);
        [rate, first, second, share, self.key[0], self.key[1], self.first_sample]
    }
}

/// The layout of a queue of coming runs, in `u32` words. Word 0 is the number of the current row, and the rows follow.
/// A row is a [`Control`], then two words for each sample: its index in the data, and its [`Augment::word`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// The samples that a row has room for.
    pub samples: usize,
}

impl Table {
    /// The words in a row.
    pub fn row_words(self) -> usize {
        Control::WORDS + 2 * self.samples
    }

    /// The word at which a row starts.
    pub fn row_start(self, row: usize) -> usize {
        1 + row * self.row_words()
    }
}

/// How one image is changed while it is gathered: pixel `(y, x)` is read from row `y + shift[0]` and column
/// `(if flip { width - 1 - x } else { x }) + shift[1]`, and is 0, before normalisation, where that is outside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Augment {
    /// Whether left and right are swapped.
    pub flip: bool,
    /// In pixels.
    pub shift: [i8; 2],
}

impl Augment {
    /// One byte each, from the lowest: the flip, then the two shifts.
    pub fn word(self) -> u32 {
        u32::from_le_bytes([self.flip.into(), self.shift[0] as u8, self.shift[1] as u8, 0])
    }

    /// The inverse of [`Augment::word`].
    pub fn from_word(word: u32) -> Self {
        let [flip, down, right, _] = word.to_le_bytes();
        Self { flip: flip != 0, shift: [down as i8, right as i8] }
    }
}

/// Picks the samples that a [`Table`]'s current row names. `U8` values are divided by 255, `F32` values are taken as
/// they are, and `U32` values are copied to `U32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    /// The table's layout.
    pub table: Table,
    /// The number of samples to pick.
    pub batch: usize,
    /// One sample as `[height, width, channels]`, in the data and in the result.
    pub sample: [usize; 3],
    /// The data's type.
    pub from: DType,
    /// The result's type.
    pub to: DType,
    /// Whether to apply each sample's [`Augment`].
    pub augment: bool,
    /// Whether to subtract a mean and divide by a deviation, channel by channel.
    pub normalize: bool,
}

/// An optimizer's formula, as PyTorch has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// Keeps one moment, or none when `momentum` is 0.
    Sgd {
        /// The share of the velocity that a step keeps.
        momentum: Real,
    },
    /// Keeps two moments.
    Adam {
        /// `1 - beta1` and `1 - beta2`, which lose less to rounding than the betas.
        rates: [Real; 2],
        /// Added to the corrected root of the second moment.
        epsilon: Real,
        /// Whether weight decay shrinks the weight (AdamW) rather than joining the gradient.
        decoupled: bool,
    },
}

/// One optimizer step over a flat run of `f32` parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Update {
    /// The number of parameters.
    pub len: usize,
    /// The formula.
    pub rule: Rule,
    /// The weight decay.
    pub weight_decay: Real,
    /// If set, gradients are first scaled by `min(1, clip / (norm + 1e-6))`.
    pub clip: Option<Real>,
}

impl Rule {
    /// The number of values kept for each parameter.
    pub fn moments(self) -> usize {
        match self {
            Self::Sgd { momentum } => usize::from(momentum.0 != 0.0),
            Self::Adam { .. } => 2,
        }
    }
}

/// Element `counter` of the random sequence `stream` under `key`: SplitMix64's mixer, applied twice. The same on
/// every device.
#[inline]
pub fn random_bits(key: u64, stream: u32, counter: u64) -> u32 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |z: u64| {
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    let start = mix(key.wrapping_add(GOLDEN.wrapping_mul(u64::from(stream) + 1)));
    (mix(start.wrapping_add(GOLDEN.wrapping_mul(counter))) >> 32) as u32
}
