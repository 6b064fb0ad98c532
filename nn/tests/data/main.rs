//! Reading data, through the interface that users and the trainer have.

mod csv;
#[cfg(feature = "images")]
mod folders;
#[cfg(target_os = "linux")]
mod fuzz;
mod idx;
#[cfg(feature = "images")]
mod images;
mod limits;
mod memory;
mod model;
mod npz;
mod others;
mod sameness;
mod tables;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed};
use tare_core::Result;
use tare_nn::data::{Column, Loader, Split, input_splits};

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
fn refused<T>(result: Result<T>, parts: &[&str]) {
    let message = result.err().expect("it was not refused").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
}

fn write(folder: &tempfile::TempDir, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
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

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures").join(name)
}

/// What prediction reads from one path.
fn predicted(path: impl AsRef<Path>, shape: &[usize]) -> Result<Split> {
    Loader::new(shape).inputs(&[path]).map(|inputs| input_splits(&inputs)[0].clone())
}

#[test]
#[cfg(not(any(feature = "images", feature = "download")))]
fn a_missing_feature_is_named() {
    refused(predicted(fixture("noise.png"), &[3, 8, 8]), &["`images` feature"]);
    refused(tare_nn::data::Mnist::download(), &["`download` feature"]);
}
