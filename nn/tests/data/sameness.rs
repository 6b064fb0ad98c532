//! A sample's prediction is the same alone, in any company, in any column order and from any file that can hold it.
//! `Model::forward` on the described input is the reference, and is also what ONNX export holds.

use std::ops::ControlFlow;

use proptest::collection::vec;
use proptest::prelude::*;
use tare_core::{Device, Tensor};
use tare_nn::Model;
use tare_nn::files::Architecture;
use tempfile::{TempDir, tempdir};

use super::model::{idle, predictor};
use super::npz::{npy, zip};
use super::*;

/// A model of two outputs that has been trained on `file` and standardised by it, then saved and opened.
fn reopened(folder: &TempDir, file: PathBuf, loader: Loader) -> Model {
    let data = loader.open(file).unwrap();
    let layers = "[{ type = 'flatten' }, { type = 'linear', out_features = 2 }]";
    let architecture: Architecture = format!("input = {:?}\nlayers = {layers}", data.input_shape()).parse().unwrap();
    let trained = idle(&architecture.build().unwrap().standardize(&data).unwrap()).fit(&data, 1).unwrap();
    trained.save(folder.path().join("model")).unwrap();
    Model::open(folder.path().join("model")).unwrap()
}

/// The outputs for the first sample of a file.
fn first_outputs(model: &Model, loader: Loader, file: &Path) -> Result<Vec<f32>> {
    let mut outputs = Vec::new();
    predictor(model).predict_each(&loader.inputs(&[file])?, |_, logits| {
        outputs.extend(logits);
        Ok(ControlFlow::Break(()))
    })?;
    Ok(outputs)
}

#[track_caller]
fn assert_all_give(model: &Model, input: &[f32], files: &[PathBuf]) {
    let shape = [&[1], model.description().input_shape().unwrap()].concat();
    let wanted = model.forward(&Tensor::new(input, &shape, Device::cpu()).unwrap()).unwrap().to_vec().unwrap();
    for file in files {
        let outputs = first_outputs(model, Loader::for_model(model).unwrap(), file).unwrap();
        let agree = outputs.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-4 * (1.0 + b.abs()));
        assert!(outputs.len() == 2 && agree, "{}: {outputs:?}, not {wanted:?}", file.display());
    }
}

fn line(cells: impl IntoIterator<Item = impl ToString>) -> String {
    cells.into_iter().map(|cell| cell.to_string()).collect::<Vec<_>>().join(",") + "\n"
}

fn float_array(shape: &[usize], values: &[f32]) -> Vec<u8> {
    npy("<f4", shape, false, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
}

/// A model for images of 5 by 5, whose training file had `white` for white: as bytes, or else as floats.
fn image_model(folder: &TempDir, white: Option<f32>) -> Model {
    let levels: Vec<u8> = (0..50).map(|at| at * 5).collect();
    let floats = |white: f32| levels.iter().map(|&level| f32::from(level) / 255.0 * white).collect::<Vec<_>>();
    let x =
        white.map_or_else(|| npy("|u1", &[2, 5, 5], false, &levels), |white| float_array(&[2, 5, 5], &floats(white)));
    let file = write(folder, "train.npz", zip(&[("x.npy", x), ("y.npy", npy("|u1", &[2], false, &[0, 1]))]));
    reopened(folder, file, Loader::new([1, 5, 5]))
}

#[test]
fn an_image_that_could_be_on_either_scale_needs_the_option() {
    let folder = tempdir().unwrap();
    let model = image_model(&folder, None);
    let read = |white: f32, loader| {
        first_outputs(&model, loader, &write(&folder, "a.npy", float_array(&[1, 25], &[white; 25])))
    };
    let loader = || Loader::for_model(&model).unwrap();
    refused(read(1.0, loader()), &["a.npy[0]", "--pixel-max"]);
    refused(read(1000.0, loader()), &["a.npy[0]", "1000", "--pixel-max"]);
    for white in [1.0, 1000.0] {
        assert_eq!(read(white, loader().pixel_max(white)).unwrap(), read(255.0, loader()).unwrap());
    }
}

#[test]
fn the_white_that_training_was_told_holds_for_later_files() {
    let folder = tempdir().unwrap();
    let file = write(&folder, "train.csv", line([0].iter().chain(&[4000; 25])) + &line([1; 26]));
    let model = reopened(&folder, file, Loader::new([1, 5, 5]).pixel_max(4000.0).label_column("first"));
    assert_all_give(&model, &[0.05; 25], &[write(&folder, "dim.csv", line([200; 25]))]);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_row_of_a_table(
        whole in vec(any::<u8>(), 4),
        company in vec(-300f32..300.0, 4),
        order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        is_fitted: bool,
        has_fractions: bool,
    ) {
        let folder = tempdir().unwrap();
        let fraction = if has_fractions { 0.5 } else { 0.0 };
        let rows = (0..10u8).map(|row| line([1, 3, 7, 20].map(|step| f32::from(row * step) + fraction).into_iter().chain([f32::from(row % 2)])));
        let train = write(&folder, "train.csv", "a,b,c,d,label\n".to_owned() + &rows.collect::<String>());
        let model = reopened(&folder, train, if is_fitted { Loader::for_table() } else { Loader::new([4]) });

        let sample: Vec<f32> = whole.iter().map(|&value| value.into()).collect();
        let shuffled = |cells: &[f32]| line(order.iter().map(|&at| cells[at]));
        let header = line(order.iter().map(|&at| ["a", "b", "c", "d"][at]));
        assert_all_give(&model, &sample, &[
            write(&folder, "alone.csv", line(&sample)),
            write(&folder, "shuffled.csv", header.clone() + &shuffled(&sample)),
            write(&folder, "company.csv.gz", gzip((header + &shuffled(&sample) + &shuffled(&company)).as_bytes())),
            write(&folder, "bytes.npy", npy("|u1", &[1, 4], false, &whole)),
            write(&folder, "floats.npz", zip(&[("x.npy", float_array(&[2, 4], &[&sample[..], &company].concat()))])),
            write(&folder, "idx", idx_file(&[1, 4], &whole)),
        ]);
    }

    #[test]
    fn an_image(levels in vec(2..=255u8, 25), company in vec(0f32..1.0, 25), white in prop::sample::select(vec![None, Some(1.0), Some(255.0)])) {
        let folder = tempdir().unwrap();
        let model = image_model(&folder, white);
        let floats: Vec<f32> = levels.iter().map(|&level| level.into()).collect();
        let mut files = vec![
            write(&folder, "alone.csv", line(&levels)),
            write(&folder, "company.csv", line(&levels) + &line(&company)),
            write(&folder, "bytes.npy", npy("|u1", &[1, 5, 5], false, &levels)),
            write(&folder, "floats.npy", float_array(&[2, 5, 5], &[&floats[..], &company].concat())),
            write(&folder, "idx", idx_file(&[1, 5, 5], &levels)),
        ];
        #[cfg(feature = "images")]
        image::GrayImage::from_raw(5, 5, levels.clone()).unwrap().save(folder.path().join("a.png")).unwrap();
        files.extend(cfg!(feature = "images").then(|| folder.path().join("a.png")));
        let input: Vec<f32> = floats.iter().map(|level| level / 255.0 * white.unwrap_or(1.0)).collect();
        assert_all_give(&model, &input, &files);
    }
}
