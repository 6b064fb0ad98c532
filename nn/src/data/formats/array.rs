//! Arrays as files store them, and how they become pixels and labels.

use std::io::{self, Read};

use tare_core::{DType, Result, ensure, error};

use super::arrange::{arrange, looks_like_pixels};
use super::damaged;
use super::labels::{Labels, check_not_regression, check_strays};
use crate::data::column::{Column, floats, transpose_each};
use crate::data::description::is_pictorial;
use crate::data::{Dataset, Loader, Reader, Split, Values, product};
use crate::limits;

/// What an array's elements are.
#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    Bool,
    Unsigned,
    Signed,
    Float,
    /// Words in UTF-8.
    Text,
    /// Words with 4 bytes to a character.
    WideText,
}

/// What a file's header says of the array that follows it.
pub struct Header {
    pub shape: Vec<usize>,
    pub element: Element,
    /// The bytes of an element.
    pub size: usize,
    pub big_endian: bool,
    /// Whether the first axis changes fastest.
    pub is_fortran: bool,
}

type ReadHeader = fn(&mut dyn Read) -> Result<Header>;

/// The header and the row-major body of what `open` gives, each time from its start and with its size on disk.
///
/// That size must be able to hold what the header claims before any memory is taken for it. A claim that only unusually
/// good compression could meet is tested by reading the file through, keeping nothing.
fn read<R: Read>(read_header: ReadHeader, open: impl Fn() -> Result<(R, u64)>) -> Result<(Header, Vec<u8>)> {
    const BEST_DEFLATE: u64 = 1032;
    let (mut file, stored) = open()?;
    let header = read_header(&mut file)?;
    let shape = &header.shape;
    let axes = shape.len();
    ensure!(axes <= limits::AXES, Data, "the header claims {axes} axes, over the limit of {}", limits::AXES);
    let claimed = product(shape).and_then(|count| count.checked_mul(header.size));
    let claimed =
        claimed.ok_or_else(|| error!(Data, "the header claims a shape of {shape:?}, which no file holds"))? as u64;
    let refusal = format!("the header claims {claimed} bytes, which is more than the file holds");
    ensure!(claimed <= stored.saturating_mul(BEST_DEFLATE), Data, "{refusal}");
    limits::check_array(claimed)?;
    if claimed > stored.saturating_mul(16).max(16 << 20) {
        let held = io::copy(&mut file.take(claimed), &mut io::sink()).map_err(damaged)?;
        ensure!(held == claimed, Data, "{refusal}");
        file = open()?.0;
        read_header(&mut file)?;
    }
    ensure!(claimed > 0 && axes > 0, Data, "there are no samples: the shape is {shape:?}");

    let mut bytes = limits::room_for(claimed)?;
    let held = file.by_ref().take(claimed).read_to_end(&mut bytes).map_err(damaged)? as u64;
    ensure!(held == claimed, Data, "the file is cut short: a shape of {shape:?} takes {claimed} bytes, not {held}");
    // Checksums are verified at the end.
    let ended = file.read(&mut [0]).map_err(damaged)? == 0;
    ensure!(ended, Data, "the file holds more than the {claimed} bytes that its shape of {shape:?} takes");
    // Each pass brings one more axis from the fastest place to its own.
    for axis in 0..if header.is_fortran { axes - 1 } else { 0 } {
        let rest: usize = shape[axis + 1..].iter().product();
        transpose_each(&mut bytes, shape[axis] * rest * header.size, rest, header.size);
    }
    Ok((header, bytes))
}

/// A file's array, in row-major order. It has at least one axis and one value.
pub struct Array {
    /// That of the file, and of the array within it.
    name: String,
    header: Header,
    bytes: Vec<u8>,
}

impl Array {
    /// `open` gives the file from its start, and its size on disk.
    pub fn read<R: Read>(name: String, header: ReadHeader, open: impl Fn() -> Result<(R, u64)>) -> Result<Self> {
        let (header, bytes) = read(header, open).map_err(|error| error.context(&name))?;
        Ok(Self { name, header, bytes })
    }

    fn values(&self) -> impl Iterator<Item = f64> + Clone {
        let Header { element, size, big_endian, .. } = self.header;
        let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        self.bytes.chunks_exact(size).map(move |bytes| {
            let bits = if big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) };
            match (element, size) {
                (Element::Bool | Element::Unsigned, _) => bits as f64,
                (Element::Signed, _) => ((bits << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as f64,
                (Element::Float, 2) => half::f16::from_bits(bits as u16).to_f64(),
                (Element::Float, 4) => f32::from_bits(bits as u32).into(),
                (Element::Float, _) => f64::from_bits(bits),
                (Element::Text | Element::WideText, _) => f64::NAN,
            }
        })
    }

    fn words(&self) -> Vec<String> {
        let is_wide = self.header.element == Element::WideText;
        let code = if self.header.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        let word = |bytes: &[u8]| {
            let characters = bytes.as_chunks().0.iter().map(|&unit| char::from_u32(code(unit)).unwrap_or('\u{fffd}'));
            let word: String = if is_wide { characters.collect() } else { String::from_utf8_lossy(bytes).into() };
            word.trim_end_matches('\0').trim().to_owned()
        };
        self.bytes.chunks_exact(self.header.size).map(word).collect()
    }

    /// Takes a list or a column of numbers or words, or one-hot rows.
    fn labels(&self, are_images: bool, loader: &Loader, notes: &mut Vec<String>) -> Result<Labels> {
        let shape = &self.header.shape;
        ensure!(shape.len() <= 2, Data, "labels must be a list of classes, but their shape is {shape:?}");
        if matches!(self.header.element, Element::Text | Element::WideText) {
            let words = self.words();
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
        check_not_regression(&labels, are_images || width > 1, loader)?;
        let is_compact = loader.is_training() && !loader.must_fit && !are_images;
        if width == 1 {
            check_strays(&labels, is_compact, loader, |at| format!("sample {at}"))?;
        }
        Labels::of_numbers(&labels, is_compact)
    }

    /// Whether the rows are a table's, for a loader that lets a table keep its own width.
    fn is_table(&self, loader: &Loader) -> bool {
        let is_flat = || match self.header.shape[..] {
            [_, width] => !looks_like_pixels(width, self.values().take(50 * width), loader),
            ref shape => shape.len() == 1,
        };
        !loader.must_fit && (loader.shape.is_empty() || is_flat())
    }

    /// Integers from 0 to 255 become bytes, however wide their type, unless they are a table's. Anything else is
    /// floats.
    fn into_inputs(self, is_table: bool, reader: &mut Reader) -> Result<Column> {
        let Header { element, size, big_endian, .. } = self.header;
        let shape = self.header.shape.clone();
        let width = shape[1..].iter().product::<usize>();
        let (dtype, bytes) = match element {
            Element::Text | Element::WideText => {
                return Err(error!(Data, "the inputs are words; a table with words must be a CSV file"));
            }
            Element::Unsigned if size == 1 && !is_table => (DType::U8, self.bytes),
            Element::Unsigned | Element::Signed
                if !is_table && self.values().all(|value| (0.0..256.0).contains(&value)) =>
            {
                (DType::U8, self.values().map(|value| value as u8).collect())
            }
            Element::Float if size == 4 && big_endian == cfg!(target_endian = "big") => (DType::F32, self.bytes),
            _ => {
                let mut bytes = limits::room_for(4 * (shape[0] * width) as u64)?;
                self.values().for_each(|value| bytes.extend((value as f32).to_ne_bytes()));
                (DType::F32, bytes)
            }
        };
        if dtype == DType::F32
            && let Some((at, value)) = floats(&bytes).enumerate().find(|(_, value)| !value.is_finite())
        {
            return Err(error!(Data, "sample {} holds {value}; only a CSV file may have gaps", at / width));
        }
        match is_table {
            true => Column::held(Values { shape: vec![shape[0], width], dtype, bytes }),
            false => arrange(Values { shape, dtype, bytes }, reader),
        }
    }

    /// Its samples as inputs.
    pub fn into_split(self, is_table: bool, reader: &mut Reader) -> Result<Split> {
        let name = self.name.clone();
        let inputs = self.into_inputs(is_table, reader).map_err(|error| error.context(&name))?;
        Ok(Split::written(inputs, move |index| format!("{name}[{index}]")))
    }
}

/// Takes the training inputs and labels, and then those for testing if there are any.
pub fn dataset(arrays: Vec<Result<Array>>, reader: &mut Reader) -> Result<Dataset> {
    let arrays = arrays.into_iter().collect::<Result<Vec<_>>>()?;
    let is_table = arrays[0].is_table(reader);
    let mut arrays = arrays.into_iter();
    let mut parts = Vec::new();
    while let Some((inputs, labels)) = arrays.next().zip(arrays.next()) {
        let both = format!("{} and {}", inputs.name, labels.name);
        let [samples, count] = [&inputs, &labels].map(|array| array.header.shape[0]);
        ensure!(samples == count, Shape, "{both}: there are {samples} samples but {count} labels");
        let inputs = inputs.into_split(is_table, reader)?;
        let are_images = !is_table && is_pictorial(inputs.inputs().shape());
        let tester = parts.first().map(|train| reader.testing(train));
        let classes = labels.labels(are_images, tester.as_ref().unwrap_or(reader.loader), &mut reader.notes);
        let data = classes.map_err(|error| error.context(labels.name))?.dataset(inputs)?;
        parts.push(if is_table { data.into_table() } else { data });
    }
    super::paired(parts)
}
