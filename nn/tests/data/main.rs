//! Reading data, through the interface that users and the trainer have.

mod idx;
mod memory;

use std::fmt::Debug;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed};
use tare_core::Result;
use tare_nn::data::{Column, Split};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn bytes(column: &Column, len: usize) -> Vec<u8> {
    let mut out = vec![0; len * column.sample_bytes()];
    column.fill(&(0..len as u32).collect::<Vec<_>>(), &mut out).unwrap();
    out
}

/// Every input, as the trainer gets them: images are channels-last.
fn pixels(split: &Split) -> Vec<u8> {
    bytes(split.inputs(), split.len())
}

fn floats(split: &Split) -> Vec<f32> {
    assert_eq!(split.inputs().dtype(), tare_core::DType::F32);
    pixels(split).as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value)).collect()
}

fn labels(split: &Split) -> Vec<u32> {
    split.targets().unwrap().ids().unwrap()
}

#[track_caller]
fn refused<T: Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
}

fn write(folder: impl AsRef<Path>, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.as_ref().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

fn gzip(contents: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(contents).unwrap();
    encoder.finish().unwrap()
}

fn idx_file(shape: &[u32], body: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(body.iter().copied()).collect()
}
