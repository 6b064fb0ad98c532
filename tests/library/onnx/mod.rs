//! ONNX export. Each file is run at several batch sizes and compared with the code that it came from.
//!
//! `scripts/check_onnx.py` sets `TARE_ONNX_CASES` to a folder, and runs what is left there in ONNX Runtime too.

mod layers;
mod runtime;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tare::prelude::*;
use tare::{ErrorKind, InputShapes, PoolOptions, Result, Scalar, export_onnx};

use crate::support::{Lambda, assert_close, assert_refused, noise};
use runtime::Message;

fn floats(seed: u64, shape: &[usize]) -> Result<Tensor> {
    Tensor::random(Init::Normal(1.0), seed, shape, Device::cpu())
}

fn indices(limit: u32, shape: &[usize]) -> Result<Tensor> {
    let values: Vec<_> = noise(5, shape)?.iter().map(|value| (value.abs() * 1000.0) as u32 % limit).collect();
    Tensor::from_indices(&values, shape, Device::cpu())
}

/// Has `export` write a file from the inputs of one batch size, which must give what `body` does at others.
fn check(
    name: &str,
    inputs: impl Fn(usize) -> Result<Vec<Tensor>>,
    export: impl FnOnce(&Path, &[Tensor]) -> Result<()>,
    body: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Message> {
    let scratch = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("TARE_ONNX_CASES").map_or(scratch.path().into(), PathBuf::from);
    let path = folder.join(format!("{name}.onnx"));
    export(&path, &inputs(4)?)?;
    let file = Message::read(&path);
    let described = |tensors: &[Tensor]| -> Result<Vec<_>> {
        tensors.iter().map(|tensor| Ok(json!({"shape": tensor.shape(), "values": tensor.to_vec()?}))).collect()
    };
    let mut samples = Vec::new();
    for batch in [1, 3, 8, 11] {
        let inputs = inputs(batch)?;
        let found = file.run(&inputs)?;
        let expected = body(&inputs)?;
        assert_eq!(found.len(), expected.len());
        for (place, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let what = format!("{name} at a batch of {batch}, result {place}");
            assert_eq!(found.shape(), expected.shape(), "{what}");
            assert_close(&what, &found.to_vec()?, &expected.to_vec()?, 1e-5);
        }
        samples.push(json!({"inputs": described(&inputs)?, "outputs": described(&expected)?}));
    }
    fs::write(path.with_extension("json"), json!(samples).to_string()).unwrap();
    Ok(file)
}

fn check_closure<const N: usize>(
    name: &str,
    inputs: impl Fn(usize) -> Result<Vec<Tensor>>,
    body: impl Fn(&[Tensor]) -> Result<[Result<Tensor>; N]>,
) -> Result<Message> {
    let body = |inputs: &[Tensor]| body(inputs)?.into_iter().collect::<Result<Vec<_>>>();
    check(name, inputs, |path, example| export_onnx(path, example, body), body)
}

/// Exports a model in training mode, with no weight or statistic at a value that would hide a mistake.
fn check_model(name: &str, model: &Model, input: impl Fn(usize) -> Result<Tensor>) -> Result<Message> {
    for (seed, (_, value)) in model.state_dict().iter().enumerate() {
        let shifts = noise(seed as u64, value.shape())?;
        value.set(value.to_vec()?.iter().zip(shifts).map(|(value, shift)| value + 0.3 * shift).collect())?;
    }
    let export = |path: &Path, example: &[Tensor]| {
        model.export_onnx_for(path, example)?;
        assert!(model.is_training());
        model.eval();
        Ok(())
    };
    check(name, |batch| Ok(vec![input(batch)?]), export, |inputs| Ok(vec![model.forward(&inputs[0])?]))
}

#[test]
fn every_function_exports() -> Result<()> {
    let inputs = |batch| Ok(vec![floats(1, &[batch, 3, 5])?, floats(2, &[batch, 1, 5])?]);
    check_closure("functions", inputs, |inputs| {
        let [x, y] = inputs else { unreachable!() };
        let positive = (x.abs()? + 0.1)?;
        let huge = (x * 100.0)?;
        Ok([
            x.exp(),
            positive.log(),
            positive.sqrt(),
            positive.pow(-0.7),
            x.pow(3.0),
            x.square(),
            x.sin(),
            x.cos(),
            x.tanh(),
            x.sigmoid(),
            x.softplus(),
            x.relu(),
            x.leaky_relu(0.2),
            x.gelu(),
            x.silu(),
            x.clamp(-0.5, 0.25),
            x.clamp(0.0, f32::INFINITY),
            huge.softplus(),
            huge.silu(),
            huge.gelu(),
            x + y,
            x - y,
            x * y,
            y / &positive,
            2.0 - x,
            3.0 / &positive,
            -x,
            x.maximum(y),
            x.minimum(y),
            x.greater(y),
            x.relu()?.equal(&y.relu()?),
            x.detach().requires_grad()?.to_f32(),
            tare_core::blend(x, y, [0.3, -2.0]),
            tare_core::flush(x, 0.5),
        ])
    })
    .map(drop)
}

#[test]
fn folds_products_and_losses_export() -> Result<()> {
    let table = floats(3, &[5, 4])?;
    let mask = Tensor::new(&[0.0, 0.0, 0.0, 0.0, f32::NEG_INFINITY], &[5], Device::cpu())?;
    let inputs = |batch| Ok(vec![floats(1, &[batch, 3, 5])?, indices(4, &[batch, 3])?, floats(2, &[5])?]);
    let file = check_closure("folds", inputs, |inputs| {
        let [x, labels, vector] = inputs else { unreachable!() };
        let rows = x.reshape(&[3 * x.shape()[0], 5])?;
        Ok([
            x.relu()?.argmax(1),
            rows.cross_entropy(&labels.flatten(0)?, 0.2),
            (&rows + &mask)?.cross_entropy(&labels.flatten(0)?, 0.0),
            x.sum(&[0, 2], false),
            x.sum(&[], false),
            x.mean(&[0], true),
            x.mean_all(),
            x.max(&[1, 2], true),
            x.softmax(0),
            (x + &mask)?.softmax(-1),
            (x * 50.0)?.log_softmax(1),
            x.matmul(&table),
            x.matmul(vector),
            rows.matmul(&rows.transpose(0, 1)?),
            vector.linear(&table.transpose(0, 1)?, None),
            table.embedding(labels),
            table.embedding(&x.argmax(2)?),
            x.argmax(2)?.equal(labels),
        ])
    })?;
    let inputs = ["input0: float[N, 3, 5]", "input1: int64[N, 3]", "input2: float[5]"];
    assert_eq!(file.ports()[..3], inputs);
    assert_eq!(file.ports()[3..5], ["output0: int64[N, 5]", "output1: float[]"]);
    Ok(())
}

#[test]
fn lengths_follow_the_batch_size() -> Result<()> {
    let inputs = |batch| Ok(vec![floats(1, &[batch, 2, 3])?, floats(2, &[batch, 1])?]);
    let file = check_closure("lengths", inputs, |inputs| {
        let x = &inputs[0];
        let n = x.shape()[0];
        let device = x.device();
        let longer = Tensor::cat(&[x, &Tensor::ones(&[1, 2, 3], device)?], 0)?;
        Ok([
            x.reshape(&[2 * n, 3]),
            Ok(longer.clone()),
            Ok(x.clone()),
            longer.narrow(0, 1, n),
            x.narrow(0, n - 1, 1),
            x.narrow(2, 1, 2),
            Tensor::cat(&[x, &x.exp()?], 0)?.narrow(0, n, n),
            x.permute(&[2, 0, 1])?.flatten(1),
            x.unsqueeze(0)?.expand(&[n, n, 2, 3])?.reshape(&[2 * n, 3, n]),
            Tensor::zeros(&[n, 4], device),
            Tensor::new(&vec![2.5; 2 * n], &[2, n], device),
            Tensor::from_indices(&vec![7; n], &[n, 1], device),
            Tensor::from_indices(&[3, 1], &[2], device)?.expand(&[n, 2]),
            Tensor::full(1.5, &[], device),
            x.unsqueeze(1)?.max_pool2d(PoolOptions::new(2).padding(1)),
        ])
    })?;
    assert_eq!(file.ports()[2..4], ["output0: float[2*N, 3]", "output1: float[N+1, 2, 3]"]);
    Ok(())
}

#[test]
fn a_model_exports_in_evaluation_mode_with_its_names_and_description() -> Result<()> {
    let layers = Sequential::new()
        .push(Conv2d::new(3, 6, [2, 4]).padding(Padding::Same).dilation([3, 1]))
        .push(BatchNorm::new(6).eps(1e-2))
        .push(MaxPool2d::new([3, 2]).stride([2, 1]).padding([1, 0]))
        .push(Conv2d::new(6, 8, 3).stride([3, 2]).padding([2, 1]).groups(2).bias(false))
        .push(AvgPool2d::new([2, 3]).stride(2).padding(1))
        .push(Linear::new(3, 4))
        .push(LayerNorm::new([4]))
        .push(GlobalAvgPool2d)
        .push(Dropout::new(0.5))
        .push(BatchNorm::new(8))
        .push_named("head", Linear::new(8, 2));
    let model = Model::new(layers).normalize(&[0.5, 0.4, 0.3], &[2.0, 0.5, 1.5])?.with_classes(["cat", "dog"])?;
    let file = check_model("layers", &model, |batch| floats(1, &[batch, 3, 13, 11]))?;
    assert_eq!(file.ports(), ["input: float[N, 3, 13, 11]", "logits: float[N, 2]"]);
    assert_eq!(file.metadata()["classes"], r#"["cat","dog"]"#);
    let names = model.state_dict().into_iter().map(|(name, _)| name);
    assert_eq!(file.weight_names(), names.filter(|name| !name.ends_with("tracked")).collect::<Vec<_>>());
    Ok(())
}

/// A recurrent cell whose output layer shares the embedding, and whose own weight has an input's name.
struct Recurrent {
    tokens: Embedding,
    input: Param,
    teacher: tare::Frozen,
    cell: Sequential,
}

impl Module for Recurrent {
    parts!(tokens, input, teacher, cell);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let x = (self.tokens.forward(ids)? * self.input.on(ids.device())?)?;
        let mut state = Tensor::zeros(&[ids.shape()[0], 4], ids.device())?;
        for place in 0..ids.shape()[1] {
            state = (self.cell.forward(&state)? + x.narrow(1, place, 1)?.squeeze(1)?)?.tanh()?;
        }
        self.teacher.forward(&state)?.linear(&self.tokens.weight.on(ids.device())?, None)
    }
}

#[test]
fn token_ids_shared_weights_and_clashing_names_export() -> Result<()> {
    let model = Model::new(Recurrent {
        tokens: Embedding::new(9, 4),
        input: Param::new(&[4], Init::Constant(1.0)),
        teacher: tare::Frozen::new(Sequential::new().push_named("tokens", Linear::new(4, 4).bias(false))),
        cell: Sequential::new().push(Linear::new(4, 4).bias(false)),
    });
    let file = check_model("recurrent", &model, |batch| indices(9, &[batch, 5]))?;
    assert_eq!(file.ports(), ["input: int64[N, 5]", "logits: float[N, 9]"]);
    assert_eq!(file.weight_names(), ["tokens.weight", "input_2", "cell.0.weight", "tokens.weight_2"]);
    Ok(())
}

/// The export fails with these words, and leaves the older file as it was.
#[track_caller]
fn assert_not_exported(export: impl FnOnce(&Path, InputShapes) -> Result<()>, kind: ErrorKind, words: &[&str]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "older").unwrap();
    assert_refused(export(file.path(), InputShapes::new().floats([4, 6])), kind, words);
    assert_eq!(fs::read(&file).unwrap(), b"older");
}

#[track_caller]
fn assert_layer_refused(forward: fn(&Tensor) -> Result<Tensor>, words: &[&str]) {
    let model = Model::new(Sequential::new().push(Relu).push_named("odd", Lambda(forward)));
    assert_not_exported(|path, input| model.export_onnx_for(path, input), ErrorKind::Invalid, words);
}

#[test]
fn what_depends_on_the_batch_size_otherwise_is_refused() {
    fn n(x: &Tensor) -> usize {
        x.shape()[0]
    }
    assert_layer_refused(|x| x / n(x) as f32, &["arithmetic, in odd, differs", "`mean`"]);
    assert_layer_refused(|x| x + floats(1, x.shape())?, &["the tensor made at", "mod.rs", "in odd"]);
    assert_layer_refused(|x| Tensor::cat(&vec![x; n(x)], 1), &["cat, in odd, differs"]);
    assert_layer_refused(|x| if n(x) == 1 { x.exp() } else { x.sin() }, &["sin, in odd", "one of 1"]);
    assert_layer_refused(|x| x.narrow(0, 0, n(x).min(500)), &["narrow, in odd", "a * N + b"]);
    assert_layer_refused(|x| x.narrow(0, n(x) / 2, 1), &["narrow, in odd", "a * N + b"]);
    assert_layer_refused(|x| x.matmul(&x.transpose(0, 1)?)?.flatten(0), &["reshape, in odd", "a * N + b"]);
    let fixed = Model::new(Lambda(|x| x.reshape(&[4, 2, 3])));
    assert_not_exported(|path, input| fixed.export_onnx_for(path, input), ErrorKind::Shape, &["at a batch of 2"]);
}

#[test]
fn what_has_no_onnx_form_is_refused_by_name() {
    assert_layer_refused(|x| x.dropout(0.5), &["a random draw, in odd, has no ONNX form"]);
    assert_layer_refused(|x| x + Tensor::randn(x.shape(), x.device())?, &["a random draw, in odd"]);
    let gradient = |x: &Tensor| {
        let x = x.requires_grad()?;
        x.square()?.sum_all()?.backward()?;
        Ok(x.grad().unwrap())
    };
    assert_layer_refused(gradient, &["backward, in odd"]);

    let refused = |body: &dyn Fn(&Tensor) -> Result<Tensor>, words: &[&str]| {
        let export = |path: &Path, input| export_onnx(path, input, |inputs| Ok([body(&inputs[0])?]));
        assert_not_exported(export, ErrorKind::Invalid, words);
    };
    let training = Model::new(Sequential::new().push_named("norm", BatchNorm::new(6)));
    refused(&|x| training.forward(x), &["an assignment to", "norm.running_mean", "in norm", "evaluation mode"]);
    let scalar = Scalar::new(1.0);
    refused(&|x| x * scalar.on(x.device())?, &["a changing number"]);
}

#[test]
fn wrong_calls_and_oversized_models_are_refused() {
    let invalid = ErrorKind::Invalid;
    let model = Model::new(Linear::new(5, 2));
    assert_not_exported(|path, _| model.export_onnx(path), invalid, &["`export_onnx_for`"]);
    assert_not_exported(|path, input| model.export_onnx_for(path, input), ErrorKind::Shape, &["[4, 6]"]);
    assert_not_exported(|path, input| model.export_onnx_for(path, input.floats([4])), invalid, &["one input, not 2"]);
    assert_not_exported(|path, input| export_onnx(path, input, |_| Ok([])), invalid, &["no result"]);
    let large = Model::new(Linear::new(6, 100_000_000));
    assert_not_exported(|path, input| large.export_onnx_for(path, input), invalid, &["2800000000 bytes", "2 GiB"]);
}
