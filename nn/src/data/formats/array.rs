//! Arrays as files store them, and how they become pixels and labels.

use std::io::{self, Read};

use tare_core::{DType, Error, Result, ensure, error};

use super::arrange::{arrange, looks_like_pixels};
use super::labels::{Labels, check_not_regression, check_strays};
use crate::data::column::{Column, floats};
use crate::data::description::is_pictorial;
use crate::data::loader::Purpose;
use crate::data::{Dataset, Loader, Numbers, Split, Values, product};
use crate::limits;

/// An element's format, with its width in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Bool,
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    /// Text of this many characters, of 4 bytes each or else of 1.
    Text {
        len: usize,
        is_wide: bool,
    },
}

impl Number {
    pub fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Unsigned(size) | Self::Signed(size) | Self::Float(size) => size,
            Self::Text { len, is_wide } => len.saturating_mul(if is_wide { 4 } else { 1 }),
        }
    }

    fn value(self, bits: u64) -> f64 {
        match self {
            Self::Bool | Self::Unsigned(_) => bits as f64,
            Self::Signed(size) => ((bits << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as f64,
            Self::Float(2) => half::f16::from_bits(bits as u16).to_f64(),
            Self::Float(4) => f32::from_bits(bits as u32).into(),
            Self::Float(_) => f64::from_bits(bits),
            Self::Text { .. } => f64::NAN,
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
    limits::check_array(claimed)?;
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
        let axes = self.shape.len();
        ensure!(axes <= limits::AXES, Data, "the header claims {axes} axes, over the limit of {}", limits::AXES);
        let bytes = product(&self.shape).and_then(|count| count.checked_mul(self.number.size()));
        let bytes =
            bytes.ok_or_else(|| error!(Data, "the header claims a shape of {:?}, which no file holds", self.shape));
        Ok(bytes? as u64)
    }

    /// Reads the body, whose size has passed [`check_claim`], and then the end, where checksums are verified.
    pub fn read(self, mut body: impl Read) -> Result<Array> {
        let claimed = self.body_bytes()?;
        let shape = &self.shape;
        ensure!(claimed > 0 && !shape.is_empty(), Data, "there are no samples: the shape is {shape:?}");
        let mut bytes = limits::room_for(claimed)?;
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

impl Array {
    fn values(&self) -> impl Iterator<Item = f64> + Clone {
        let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        self.bytes.chunks_exact(self.header.number.size()).map(move |bytes| {
            let bits = if self.header.big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) };
            self.header.number.value(bits)
        })
    }

    fn words(&self) -> Option<Vec<String>> {
        let Number::Text { is_wide, .. } = self.header.number else { return None };
        let code = if self.header.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        let word = |bytes: &[u8]| {
            let characters = bytes.as_chunks().0.iter().map(|&unit| char::from_u32(code(unit)).unwrap_or('\u{fffd}'));
            let word: String = if is_wide { characters.collect() } else { String::from_utf8_lossy(bytes).into() };
            word.trim_end_matches('\0').trim().to_owned()
        };
        Some(self.bytes.chunks_exact(self.header.number.size()).map(word).collect())
    }

    /// Takes a list or a column of numbers or words, or one-hot rows.
    fn into_labels(self, are_images: bool, loader: &Loader, notes: &mut Vec<String>) -> Result<Labels> {
        let shape = &self.header.shape;
        ensure!(shape.len() <= 2, Data, "labels must be a list of classes, but their shape is {shape:?}");
        if let Some(words) = self.words() {
            ensure!(words.len() == shape[0], Data, "each sample must have one word, but their shape is {shape:?}");
            if let Some(at) = words.iter().position(String::is_empty) {
                return Err(error!(Data, "the label of sample {at} is empty"));
            }
            return Labels::of_words(&words.iter().map(String::as_str).collect::<Vec<_>>(), notes);
        }
        let width = shape.get(1).copied().unwrap_or(1);
        let mut values = self.values();
        let label = |at: usize| {
            if width == 1 {
                let value = values.next().unwrap_or_default();
                ensure!(value.is_finite(), Data, "the label of sample {at} is {value}");
                return Ok(value);
            }
            let mut lit = values.by_ref().take(width).enumerate().filter(|&(_, value)| value != 0.0);
            match [lit.next(), lit.next()] {
                [Some((class, 1.0)), None] => Ok(class as f64),
                _ => Err(error!(Data, "the {width} labels of sample {at} are not one-hot")),
            }
        };
        let labels = (0..shape[0]).map(label).collect::<Result<Vec<_>>>()?;
        let is_training = loader.purpose == Purpose::Training;
        if is_training {
            check_not_regression(&labels, are_images || width > 1)?;
        }
        let is_compact = is_training && loader.is_free() && !are_images;
        if width == 1 {
            check_strays(&labels, is_compact, loader, |at| format!("sample {at}"))?;
        }
        Labels::of_numbers(&labels, is_compact)
    }

    /// Whether the rows are a table's, for a loader that lets a table keep its own width.
    fn is_table(&self, loader: &Loader) -> bool {
        let is_flat = |width| !looks_like_pixels(width, self.values().take(50 * width), loader);
        loader.is_free()
            && (loader.shape.is_empty()
                || self.header.shape.len() == 1
                || matches!(self.header.shape[..], [_, width] if is_flat(width)))
    }

    /// Integers from 0 to 255 become bytes, however wide their type, unless they are a table's. Anything else is
    /// floats.
    fn into_inputs(self, is_table: bool, loader: &Loader, notes: &mut Vec<String>) -> Result<Column> {
        let shape = self.header.shape.clone();
        let values = match self.header.number {
            Number::Text { .. } => {
                return Err(error!(Data, "the inputs are words; a table with words must be a CSV file"));
            }
            Number::Unsigned(1) if !is_table => Values::from(self.bytes),
            Number::Unsigned(_) | Number::Signed(_)
                if !is_table && self.values().all(|value| (0.0..256.0).contains(&value)) =>
            {
                self.values().map(|value| value as u8).collect::<Vec<_>>().into()
            }
            Number::Float(4) if self.header.big_endian == cfg!(target_endian = "big") => {
                Values { shape: Vec::new(), dtype: DType::F32, bytes: self.bytes }
            }
            _ => {
                let mut bytes = limits::room_for(4 * shape.iter().product::<usize>() as u64)?;
                self.values().for_each(|value| bytes.extend((value as f32).to_ne_bytes()));
                Values { shape: Vec::new(), dtype: DType::F32, bytes }
            }
        };
        let width = shape[1..].iter().product::<usize>();
        if values.dtype == DType::F32
            && let Some((at, value)) = floats(&values.bytes).enumerate().find(|(_, value)| !value.is_finite())
        {
            return Err(error!(Data, "sample {} holds {value}; only a CSV file may have gaps", at / width));
        }
        if is_table {
            values.with_shape([shape[0], width]).into_column()
        } else {
            arrange(values.with_shape(shape), loader, notes)
        }
    }
}

/// An array with the name of its file.
pub type Named = (String, Array);

pub fn inputs(array: Named, loader: &Loader, notes: &mut Vec<String>) -> Result<Split> {
    split(array, false, loader, notes)
}

fn split((name, array): Named, is_table: bool, loader: &Loader, notes: &mut Vec<String>) -> Result<Split> {
    let inputs = array.into_inputs(is_table, loader, notes).map_err(|error| error.context(&name))?;
    Ok(Split::new(inputs, move |index| format!("{name}[{index}]")).holding(Numbers::Written))
}

/// Takes the training inputs and labels, and then those for testing if there are any.
pub fn dataset(arrays: Vec<Named>, loader: &Loader) -> Result<Dataset> {
    let is_table = arrays[0].1.is_table(loader);
    let mut arrays = arrays.into_iter();
    let mut parts = Vec::<Dataset>::new();
    while let (Some(inputs), Some((name, labels))) = (arrays.next(), arrays.next()) {
        let mut notes = Vec::new();
        let both = format!("{} and {name}", inputs.0);
        let [samples, count] = [&inputs.1, &labels].map(|array| array.header.shape[0]);
        ensure!(samples == count, Shape, "{both}: there are {samples} samples but {count} labels");
        let inputs = split(inputs, is_table, loader, &mut notes)?;
        let are_images = !is_table && is_pictorial(inputs.inputs().shape());
        let tester = parts.first().map(|train| loader.clone().purpose(Purpose::Testing).continuing(&train.description));
        let reader = tester.as_ref().unwrap_or(loader);
        let labels = labels.into_labels(are_images, reader, &mut notes).map_err(|error| error.context(name))?;
        let samples = inputs.with_targets(labels.column).map_err(|error| error.context(both))?;
        let data = Dataset::from_splits(samples, None, labels.names)?.with_notes(notes);
        parts.push(if is_table { data.into_table() } else { data });
    }
    let train = parts.remove(0);
    parts.pop().map_or(Ok(train.clone()), |test| train.with_test(test))
}
