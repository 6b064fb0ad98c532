//! Arrays as files store them, and how they become pixels and labels.

use std::io::{self, Read};

use tare_core::{Bytes, DType, Error, Result, ensure, error};

use crate::data::column::Column;
use crate::data::{Dataset, Loader, Numbers, Split, Values, product, resize};

/// The largest array that is read from a file, since it is held in memory.
const MAX_BYTES: u64 = 16 << 30;

/// A number format, with its width in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Bool,
    Unsigned(usize),
    Signed(usize),
    Float(usize),
}

impl Number {
    pub fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Unsigned(size) | Self::Signed(size) | Self::Float(size) => size,
        }
    }

    fn value(self, bits: u64) -> f64 {
        match self {
            Self::Bool | Self::Unsigned(_) => bits as f64,
            Self::Signed(size) => ((bits << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as f64,
            Self::Float(2) => half::f16::from_bits(bits as u16).to_f64(),
            Self::Float(4) => f32::from_bits(bits as u32).into(),
            Self::Float(_) => f64::from_bits(bits),
        }
    }
}

pub fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Data, "the file is damaged or cut short: {cause}")
}

/// Makes sure that `stored` bytes on disk can give the `claimed` ones, before any memory is taken for them. A claim
/// that only unusually good compression could meet is tested by reading `contents` through, keeping nothing.
pub fn check_claim<R: Read>(claimed: u64, stored: u64, contents: impl FnOnce() -> Result<R>) -> Result<()> {
    const BEST_DEFLATE: u64 = 1032;
    let refusal = || error!(Data, "the header claims {claimed} bytes, which is more than the file holds");
    if claimed > stored.saturating_mul(BEST_DEFLATE) {
        return Err(refusal());
    }
    ensure!(claimed <= MAX_BYTES, Data, "an array of {claimed} bytes is over the limit of {} GiB", MAX_BYTES >> 30);
    if claimed > stored.saturating_mul(16).max(16 << 20) {
        let held = io::copy(&mut contents()?.take(claimed), &mut io::sink()).map_err(damaged)?;
        return if held == claimed { Ok(()) } else { Err(refusal()) };
    }
    Ok(())
}

/// What a file's header says of the row-major array that follows it.
pub struct Header {
    pub shape: Vec<usize>,
    pub number: Number,
    pub big_endian: bool,
}

impl Header {
    pub fn body_bytes(&self) -> Result<u64> {
        let bytes = product(&self.shape).and_then(|count| count.checked_mul(self.number.size()));
        let bytes =
            bytes.ok_or_else(|| error!(Data, "the header claims a shape of {:?}, which no file holds", self.shape));
        Ok(bytes? as u64)
    }

    /// Reads the body, whose size has passed [`check_claim`], and then the end, where checksums are verified.
    pub fn read(self, mut body: impl Read) -> Result<Array> {
        let (claimed, shape, mut bytes) = (self.body_bytes()?, &self.shape, Vec::new());
        ensure!(claimed > 0 && !shape.is_empty(), Data, "there are no samples: the shape is {shape:?}");
        let no_room = |_| error!(OutOfMemory, "there is no memory for an array of {}", Bytes(claimed as usize));
        bytes.try_reserve_exact(claimed as usize).map_err(no_room)?;
        let held = body.by_ref().take(claimed).read_to_end(&mut bytes).map_err(damaged)? as u64;
        ensure!(held == claimed, Data, "the file is cut short: a shape of {shape:?} takes {claimed} bytes, not {held}");
        let ended = body.read(&mut [0]).map_err(damaged)? == 0;
        ensure!(ended, Data, "the file holds more than the {claimed} bytes that its shape of {shape:?} takes");
        Ok(Array { header: self, bytes })
    }
}

/// A file's array. It has at least one axis and one value.
pub struct Array {
    pub header: Header,
    pub bytes: Vec<u8>,
}

/// `value` as a class label, if it is a whole number that can be one.
pub fn as_label(value: f64) -> Option<u32> {
    (f64::from(value as u32) == value).then_some(value as u32)
}

impl Array {
    fn values(&self) -> impl Iterator<Item = f64> {
        let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        self.bytes.chunks_exact(self.header.number.size()).map(move |bytes| {
            let bits = if self.header.big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) };
            self.header.number.value(bits)
        })
    }

    /// Takes a list of classes, a column of them, or one-hot rows.
    fn into_labels(self) -> Result<Column> {
        let values: Vec<f64> = self.values().collect();
        let label = |(at, row): (usize, &[f64])| match row {
            &[value] => as_label(value)
                .ok_or_else(|| error!(Data, "label {value} of sample {at} is out of range: a class is 0, 1, 2, ...")),
            _ => (row.iter().position(|&value| value == 1.0).map(|class| class as u32))
                .filter(|_| row.iter().filter(|&&value| value != 0.0).count() == 1)
                .ok_or_else(|| error!(Data, "the {} labels of sample {at} are not one-hot", row.len())),
        };
        let shape = &self.header.shape;
        ensure!(shape.len() <= 2, Data, "labels must be a list of classes, but their shape is {shape:?}");
        let labels = values.chunks_exact(values.len() / shape[0]).enumerate().map(label);
        Column::labels(&labels.collect::<Result<Vec<_>>>()?)
    }

    /// Integers from 0 to 255 are pixels, however wide their type. Anything else is taken as it is.
    fn into_inputs(self, loader: &Loader, notes: &mut Vec<String>) -> Result<Column> {
        let shape = self.header.shape.clone();
        let values = match self.header.number {
            Number::Unsigned(1) => Values::from(self.bytes),
            Number::Unsigned(_) | Number::Signed(_) if self.values().all(|value| (0.0..256.0).contains(&value)) => {
                self.values().map(|value| value as u8).collect::<Vec<_>>().into()
            }
            Number::Float(4) if self.header.big_endian == cfg!(target_endian = "big") => {
                Values { shape: Vec::new(), dtype: DType::F32, bytes: self.bytes }
            }
            _ => self.values().map(|value| value as f32).collect::<Vec<_>>().into(),
        };
        arrange(values.with_shape(shape), loader, notes)
    }
}

/// Refuses values that are not finite, and says so where dividing by 255, or not dividing, may come as a surprise.
fn check_scale(values: &Values, wanted: &[usize], notes: &mut Vec<String>) -> Result<()> {
    if values.dtype == DType::U8 {
        if wanted.len() != 3 || values.bytes.iter().all(|&level| level <= 16) {
            notes.push("the values are whole numbers below 256, so they are divided by 255 as pixels".into());
        }
        return Ok(());
    }
    let mut floats = values.bytes.as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value));
    if let Some((at, value)) = floats.clone().enumerate().find(|(_, value)| !value.is_finite()) {
        return Err(error!(Data, "sample {} holds {value}", at / (floats.len() / values.shape[0])));
    }
    if floats.any(|value| value.abs() > 100.0) {
        notes.push("the values pass 100 but are not 8-bit pixels, so they are not divided by 255".into());
    }
    Ok(())
}

/// Works out which axes of a file's samples are channels, height and width, and converts them to the model's shape.
pub fn arrange(values: Values, loader: &Loader, notes: &mut Vec<String>) -> Result<Column> {
    const MIN_SIDE: usize = 5;
    const OPTION: &str = "the channel order (--channels first or last)";
    let (len, sample, wanted) = (values.shape[0], &values.shape[1..], &loader.shape[..]);
    check_scale(&values, wanted, notes)?;
    let (image, last) = match (sample, wanted) {
        _ if sample == wanted && loader.channels_last != Some(true) => (None, false),
        (&[a, b, c], _) => {
            let last = match (loader.channels_last, a <= 4, c <= 4) {
                (Some(last), ..) => last,
                _ if [c, a, b] == wanted => true,
                (_, first, last) if first != last => last,
                _ if wanted.len() != 3 => false,
                _ if (a == wanted[0]) != (c == wanted[0]) => c == wanted[0],
                _ => {
                    return Err(error!(Data, "either end of the shape {sample:?} could be the channels; set {OPTION}"));
                }
            };
            (Some(if last { [c, a, b] } else { [a, b, c] }), last)
        }
        (&[count], &[channels, height, width]) => {
            let exact = Some([channels, height, width]).filter(|shape| product(shape) == Some(count));
            let image = exact.or(resize::as_image(sample));
            if image.is_some_and(|[channels, ..]| channels > 1) && loader.channels_last.is_none() {
                notes.push(format!("each row is read as one whole channel after another; if it is not, set {OPTION}"));
            }
            (image, loader.channels_last == Some(true))
        }
        ([_], _) if loader.channels_last == Some(true) => (resize::as_image(sample), true),
        (_, [_, _, _]) => (resize::as_image(sample), false),
        _ => (None, false),
    };
    if let (Some([_, height, width]), &[_, high, wide]) = (image, wanted) {
        // One image's rows, a table's few columns or a flat sample with an extra axis would be enlarged into nonsense.
        let is_image = height >= high.min(MIN_SIDE) && width >= wide.min(MIN_SIDE);
        let advice = "the first axis, or the rows of a CSV, must count the samples";
        ensure!(is_image, Shape, "{len} samples, read as {height} x {width}, are too small to be images; {advice}");
    }
    let column = match image {
        Some(image) if last => Column::held(len, &image, values.dtype, values.bytes)?,
        Some([channels, height, width]) => values.with_shape([len, channels, height, width]).into_column()?,
        None => values.into_column()?,
    };
    notes.extend(resize::note(&column.shape, wanted));
    resize::column(&column, wanted)
}

/// An array with the name of its file.
pub type Named = (String, Array);

pub fn inputs((name, images): Named, loader: &Loader, notes: &mut Vec<String>) -> Result<Split> {
    let inputs = images.into_inputs(loader, notes).map_err(|error| error.context(&name))?;
    Ok(Split::new(inputs, move |index| format!("{name}[{index}]")).holding(Numbers::Written))
}

/// Takes the training images and labels, and then those for testing if there are any.
pub fn dataset(arrays: Vec<Named>, loader: &Loader) -> Result<Dataset> {
    let (mut arrays, mut splits, mut notes) = (arrays.into_iter(), Vec::new(), Vec::new());
    while let (Some(images), Some((name, labels))) = (arrays.next(), arrays.next()) {
        let both = format!("{} and {name}", images.0);
        let labels = labels.into_labels().map_err(|error| error.context(name))?;
        splits.push(inputs(images, loader, &mut notes)?.with_targets(labels).map_err(|error| error.context(both))?);
    }
    Ok(Dataset::from_splits(splits.remove(0), splits.pop(), None)?.with_notes(notes))
}
