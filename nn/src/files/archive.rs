//! Safetensors files: named arrays and text, with the version of tare's formats.
//!
//! Tensors are written from where they lie, and stay in their file until they are asked for.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use flate2::CrcWriter;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;
use tare_core::{Error, Floats, Result, ensure, error, lock};

use super::Draft;

const VERSION_KEY: &str = "tare.version";
const VERSION: u32 = 2;
const CHECKSUM_KEY: &str = "tare.checksum";
/// The limit that the format sets.
const HEADER_BYTES: u64 = 100_000_000;

trait Source: Read + Seek + Send {}

impl<T: Read + Seek + Send> Source for T {}

/// The buffer in which PyTorch's batch norm counts its steps, as an `i64`. Nothing computed depends on it.
pub(super) const BATCH_COUNT: &str = "num_batches_tracked";

/// A tensor's values, in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The elements.
    pub values: Floats,
}

/// The contents of a safetensors file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Archive {
    /// The tensors, by name.
    pub arrays: BTreeMap<String, Array>,
    /// The header's text.
    pub metadata: BTreeMap<String, String>,
}

impl Archive {
    /// Opens a file, whoever wrote it, and verifies any checksum. Its tensors are converted to `f32` as they are read.
    pub fn read(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        Self::parse(file).map_err(|error| error.context(path.display()))
    }

    /// What `take` makes of a file's contents. Its errors name the file too.
    pub(super) fn read_as<T>(path: &Path, take: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        take(Self::read(path)?).map_err(|error| error.context(path.display()))
    }

    fn parse(mut file: File) -> Result<Self> {
        let header = read_header(&mut file)?;
        let mut metadata: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
        if let Some(version) = metadata.get(VERSION_KEY) {
            let known = version.parse().is_ok_and(|version: u32| (1..=VERSION).contains(&version));
            ensure!(known, Data, "its format is version {version}, and this tare reads up to {VERSION}: upgrade tare");
        }
        let wanted = header.data_len() as u64;
        let mut source: Box<dyn Source> = match file.metadata().map_err(io_error)?.is_file() {
            true => Box::new(file),
            // A pipe can be read only once.
            false => Box::new(Cursor::new(read_up_to(&mut file, wanted.saturating_add(1))?)),
        };
        let start = source.stream_position().map_err(io_error)?;
        let found = source.seek(SeekFrom::End(0)).map_err(io_error)?.saturating_sub(start);
        ensure!(found == wanted, Data, "{NOT_WHOLE}: its tensors take {wanted} bytes, but it has {found} for them");

        let source = Arc::new(Mutex::new(source));
        let tensors = header.tensors();
        // Another program has made any other type, and with it other values.
        let is_converted = tensors.values().any(|info| ![Dtype::F32, Dtype::I64].contains(&info.dtype));
        let checksum = metadata.remove(CHECKSUM_KEY).filter(|_| !is_converted);
        let arrays = tensors.into_iter().map(|(name, info)| {
            let values = values_in(source.clone(), start, &name, info)?;
            Ok((name, Array { shape: info.shape.clone(), values }))
        });
        let archive = Self { arrays: arrays.collect::<Result<_>>()?, metadata };
        let is_sound = checksum.is_none() || checksum == Some(archive.checksum().map_err(io_error)?);
        let advice = "If it was changed on purpose, take that out of its metadata";
        ensure!(is_sound, Data, "it is damaged: it does not match its {CHECKSUM_KEY}. {advice}");
        Ok(archive)
    }

    /// Of the tensors and of tare's metadata, however a file lays them out.
    fn checksum(&self) -> io::Result<String> {
        let mut crc = CrcWriter::new(io::sink());
        for (key, text) in self.metadata.iter().filter(|(key, _)| key.starts_with("tare.") && *key != VERSION_KEY) {
            write!(crc, "{key}\0{text}\0")?;
        }
        for (name, Array { shape, values }) in &self.arrays {
            write!(crc, "{name}\0{}\0", json!(shape))?;
            write_values(values, stored_type(name), &mut crc)?;
        }
        Ok(format!("{:08x}", crc.crc().sum()))
    }

    /// Writes the file atomically.
    pub fn write(&self, path: &Path) -> Result<()> {
        self.draft(path)?.commit()
    }

    /// Writes what is to replace the file. The same contents give the same bytes, which the safetensors crate does not
    /// promise: it writes metadata in the order of a hash table.
    pub fn draft(&self, path: &Path) -> Result<Draft> {
        let mut header = json!({ "__metadata__": self.metadata });
        header["__metadata__"][VERSION_KEY] = json!(VERSION.to_string());
        header["__metadata__"][CHECKSUM_KEY] = json!(self.checksum().map_err(io_error)?);
        header["__metadata__"]["format"] = json!("pt");
        let mut arrays: Vec<_> = self.arrays.iter().map(|(name, array)| (stored_type(name), name, array)).collect();
        // The wider elements go first, so that every tensor is aligned.
        arrays.sort_by_key(|&(dtype, ..)| dtype == Dtype::F32);
        let mut end = 0;
        for &(dtype, name, Array { shape, values }) in &arrays {
            let start = end;
            end += values.count() * dtype.bitsize() / 8;
            header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        Draft::write(path, |file| {
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            arrays.iter().try_for_each(|&(dtype, _, array)| write_values(&array.values, dtype, file))
        })
    }

    /// Whether release 1 wrote it.
    pub fn is_version_1(&self) -> bool {
        self.metadata.get(VERSION_KEY).is_some_and(|version| version == "1")
    }

    /// The JSON under `key`, if there is any.
    pub fn get<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.metadata.get(key).map(|text| serde_json::from_str(text));
        parsed.transpose().map_err(|cause| error!(Data, "the metadata {key} is damaged: {cause}"))
    }

    /// Stores JSON under `key`.
    pub fn set(&mut self, key: &str, value: impl serde::Serialize) {
        self.metadata.insert(key.into(), json!(value).to_string());
    }
}

fn stored_type(name: &str) -> Dtype {
    if name.ends_with(BATCH_COUNT) { Dtype::I64 } else { Dtype::F32 }
}

/// As safetensors and ONNX store `I64` or else `F32`.
pub(super) fn write_values(values: &Floats, dtype: Dtype, file: &mut dyn Write) -> io::Result<()> {
    const { assert!(cfg!(target_endian = "little"), "safetensors and ONNX store numbers little-endian") };
    let mut write = |piece: &[f32]| match dtype {
        Dtype::I64 => piece.iter().try_for_each(|&count| file.write_all(&(count as i64).to_le_bytes())),
        _ => file.write_all(bytemuck::cast_slice(piece)),
    };
    values.each_piece(|piece| write(piece).map_err(io_error)).map_err(io::Error::other)
}

const NOT_WHOLE: &str = "this is not a whole safetensors file";

fn io_error(cause: io::Error) -> Error {
    error!(Io, "{cause}")
}

fn read_up_to(file: &mut File, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(len).read_to_end(&mut bytes).map(|_| bytes).map_err(io_error)
}

/// Nine bytes tell a file of another kind, however large it is.
fn read_header(file: &mut File) -> Result<Metadata> {
    const PICKLE: &str = "this is a zip file or a pickle, as torch.save writes, which tare does not run; in Python, \
        save its state dict with safetensors.torch.save_file";
    let start = read_up_to(file, 9)?;
    let len = match start.split_first_chunk() {
        // The length of a sound header may start with the marks below too.
        Some((&len, b"{" | b" ")) => u64::from_le_bytes(len),
        _ if matches!(start[..], [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]) => return Err(error!(Data, "{PICKLE}")),
        _ => return Err(error!(Data, "{NOT_WHOLE}: it does not start with a header")),
    };
    let is_plausible = (2..=HEADER_BYTES).contains(&len);
    ensure!(is_plausible, Data, "{NOT_WHOLE}: its header claims {len} bytes, not 2 to {HEADER_BYTES}");
    let text = io::BufReader::new(start[8..].chain(file.take(len - 1)));
    serde_json::from_reader(text).map_err(|cause| error!(Data, "{NOT_WHOLE}: its header is damaged: {cause}"))
}

/// A tensor of a file whose data begins at `start`.
fn values_in(source: Arc<Mutex<Box<dyn Source>>>, start: u64, name: &str, info: &TensorInfo) -> Result<Floats> {
    // Nothing, for values that are read as they are.
    type Conversion = fn(&[u8], &mut [f32]);
    let convert: Option<Conversion> = match info.dtype {
        Dtype::F32 => None,
        Dtype::F16 => Some(|bytes, out| decode(bytes, out, |bytes| f16::from_le_bytes(bytes).into())),
        Dtype::BF16 => Some(|bytes, out| decode(bytes, out, |bytes| bf16::from_le_bytes(bytes).into())),
        Dtype::F64 => Some(|bytes, out| decode(bytes, out, |bytes| f64::from_le_bytes(bytes) as f32)),
        Dtype::I64 if name.ends_with(BATCH_COUNT) => {
            Some(|bytes, out| decode(bytes, out, |bytes| i64::from_le_bytes(bytes) as f32))
        }
        other => return Err(error!(Data, "{name} holds {other}; weights must be F32, F16, BF16 or F64")),
    };
    let size = info.dtype.bitsize() / 8;
    let (from, to) = info.data_offsets;
    Ok(Floats::fetched((to - from) / size, move |first, out| {
        let mut source = lock(&source);
        source.seek(SeekFrom::Start(start + (from + first * size) as u64)).map_err(io_error)?;
        let Some(convert) = convert else { return source.read_exact(bytemuck::cast_slice_mut(out)).map_err(io_error) };
        let mut bytes = vec![0; out.len() * size];
        source.read_exact(&mut bytes).map(|()| convert(&bytes, out)).map_err(io_error)
    }))
}

fn decode<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &element)| *out = convert(element));
}
