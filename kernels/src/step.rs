//! What changes from one step to the next. It lives in device memory, so that a recorded step stays valid.

use crate::DType;

/// What every run of a program is told. All fields are four bytes wide.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Control {
    /// The key of this step's random numbers, the low half first.
    pub key: [u32; 2],
    /// The place in the batch of this micro-batch's first sample.
    pub first_sample: u32,
    /// The share of the batch that this micro-batch holds.
    pub share: f32,
}

impl Control {
    /// The number of 32-bit words.
    pub const WORDS: usize = size_of::<Self>() / 4;
    /// The word that holds `share`.
    pub const SHARE_WORD: usize = std::mem::offset_of!(Self, share) / 4;

    /// The form in which the device holds it.
    pub fn words(&self) -> [u32; Self::WORDS] {
        [self.key[0], self.key[1], self.first_sample, self.share.to_bits()]
    }
}

/// The layout of a queue of coming runs, in `u32` words. Word 0 is the number of the current row, and the rows follow.
/// A row is a [`Control`], the step's own numbers, then two words for each sample: its index in the data, and its
/// [`Augment::word`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// The `f32` numbers, such as rates, that change between runs. There may be thousands.
    pub numbers: usize,
    /// The samples that a row has room for.
    pub samples: usize,
}

impl Table {
    /// The words of a row before its samples.
    pub fn head_words(self) -> usize {
        Control::WORDS + self.numbers
    }

    /// The words in a row.
    pub fn row_words(self) -> usize {
        self.head_words() + 2 * self.samples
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
