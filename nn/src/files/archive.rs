//! Safetensors files: named arrays and text, with the version of tare's formats.

use std::collections::BTreeMap;
use std::path::Path;

use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tare_core::{Error, Result, ensure, error};

use super::write_atomically;

const VERSION_KEY: &str = "tare.version";
const VERSION: u32 = 2;

/// The buffer in which PyTorch's batch norm counts its steps, as an `i64`. Nothing computed depends on it.
pub(super) const BATCH_COUNT: &str = "num_batches_tracked";

/// A tensor's values on the host, in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The elements.
    pub values: Vec<f32>,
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
    /// Reads a whole file, whoever wrote it, and converts its tensors to `f32`.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|cause| Error::io(path, cause))?;
        Self::parse(&bytes).map_err(|error| error.context(path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged = |cause| match bytes {
            // The length of a sound header may start with these bytes too.
            [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] if bytes.get(8) != Some(&b'{') => error!(
                Data,
                "this is a zip file or a pickle, as torch.save writes, which tare does not run; in Python, save its state \
                 dict with safetensors.torch.save_file"
            ),
            _ => error!(Data, "this is not a whole safetensors file: {cause}"),
        };
        let (header_len, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let metadata: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
        if let Some(version) = metadata.get(VERSION_KEY) {
            let known = version.parse().is_ok_and(|version: u32| (1..=VERSION).contains(&version));
            ensure!(known, Data, "its format is version {version}, and this tare reads up to {VERSION}: upgrade tare");
        }
        let data = &bytes[size_of::<u64>() + header_len..];
        let arrays = header.tensors().into_iter().map(|(name, info)| {
            let bytes = &data[info.data_offsets.0..info.data_offsets.1];
            let values = match info.dtype {
                Dtype::F32 => decode(bytes, f32::from_le_bytes),
                Dtype::F16 => decode(bytes, |bytes| f16::from_le_bytes(bytes).into()),
                Dtype::BF16 => decode(bytes, |bytes| bf16::from_le_bytes(bytes).into()),
                Dtype::F64 => decode(bytes, |bytes| f64::from_le_bytes(bytes) as f32),
                Dtype::I64 if name.ends_with(BATCH_COUNT) => decode(bytes, |bytes| i64::from_le_bytes(bytes) as f32),
                other => return Err(error!(Data, "{name} holds {other}; weights must be F32, F16, BF16 or F64")),
            };
            Ok((name, Array { shape: info.shape.clone(), values }))
        });
        Ok(Self { arrays: arrays.collect::<Result<_>>()?, metadata })
    }

    /// Writes the file atomically. The same contents give the same bytes, which the safetensors crate does not promise:
    /// it writes metadata in the order of a hash table.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut header = json!({ "__metadata__": self.metadata });
        header["__metadata__"][VERSION_KEY] = json!(VERSION.to_string());
        header["__metadata__"]["format"] = json!("pt");
        let mut arrays: Vec<_> =
            self.arrays.iter().map(|(name, array)| (name.ends_with(BATCH_COUNT), name, array)).collect();
        // The wider elements go first, so that every tensor is aligned.
        arrays.sort_by_key(|&(is_count, ..)| !is_count);
        let mut end = 0;
        for &(is_count, name, Array { shape, values }) in &arrays {
            let dtype = if is_count { Dtype::I64 } else { Dtype::F32 };
            let start = end;
            end += values.len() * dtype.bitsize() / 8;
            header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        write_atomically(path, |file| {
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            arrays.iter().try_for_each(|(is_count, _, array)| match is_count {
                true => array.values.iter().try_for_each(|&count| file.write_all(&(count as i64).to_le_bytes())),
                false => file.write_all(array.bytes()),
            })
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

impl Array {
    pub(super) fn bytes(&self) -> &[u8] {
        const { assert!(cfg!(target_endian = "little"), "safetensors and ONNX store numbers little-endian") };
        bytemuck::cast_slice(&self.values)
    }
}

fn decode<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&element| convert(element)).collect()
}
