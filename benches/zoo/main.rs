//! Small models that people really train, written with tare's public interface alone. `peers/zoo.py` has their twins.

mod images;
mod models;
mod relatives;
mod text;

use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use serde_json::{Value, json};
use tare::prelude::*;

use models::{Entry, RELATIVES, ZOO, parameter_count, training_step};

const USAGE: &str = "usage:
    zoo time MODELS DEVICE PRECISIONS [BATCH]   print a JSON line for each model's training step
    zoo step MODELS DEVICE PRECISION            run one step, for a profiler
    zoo predict MODELS DEVICE BATCH             print a JSON line for each model's prediction, from host to host
    zoo export MODELS FOLDER                    write NAME.onnx, and samples of its work in NAME.json

MODELS is `all` or a list such as vgg,gpt. DEVICE is cpu or cuda. PRECISIONS is a list of f32, tf32 and bf16.
BATCH defaults to each model's usual one.";

/// A timed block lasts about this long, as in `peers/torch_peer.py`.
const BLOCK_SECONDS: f64 = 0.1;
const MIB: f64 = (1 << 20) as f64;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["time", models, device, precisions] => time_all(models, device, precisions, None),
        ["time", models, device, precisions, batch] => time_all(models, device, precisions, Some(batch)),
        ["step", models, device, precision] => step_once(models, device, precision),
        ["predict", models, device, batch] => predict_all(models, device, batch),
        ["export", models, folder] => export_all(models, Path::new(folder)),
        _ => Err(USAGE.into()),
    };
    outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn chosen(names: &str) -> Outcome<Vec<&'static Entry>> {
    let every = || ZOO.iter().chain(RELATIVES);
    let known = every().map(|entry| entry.name).collect::<Vec<_>>().join(", ");
    let find = |name| every().find(|entry| entry.name == name).ok_or(format!("no model '{name}': there are {known}"));
    Ok(match names {
        "all" => ZOO.iter().collect(),
        "relatives" => RELATIVES.iter().collect(),
        _ => names.split(',').map(find).collect::<Result<_, _>>()?,
    })
}

fn precision(name: &str) -> Outcome<Precision> {
    let mut all = [Precision::F32, Precision::Tf32, Precision::Bf16].into_iter();
    Ok(all.find(|it| it.to_string() == name).ok_or(format!("no precision '{name}': there are f32, tf32, bf16"))?)
}

fn batch_size(text: &str) -> Outcome<usize> {
    Ok(text.parse::<u32>().map_err(|_| format!("the batch size '{text}' is not a whole number"))? as usize)
}

/// The median over some blocks. `seconds_each` is given a number of runs.
fn median_seconds(blocks: usize, mut seconds_each: impl FnMut(usize) -> Outcome<f64>) -> Outcome<f64> {
    seconds_each(1)?;
    let count = ((BLOCK_SECONDS / seconds_each(2)?) as usize).max(1);
    let mut times = (0..blocks).map(|_| seconds_each(count)).collect::<Outcome<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[blocks / 2])
}

fn time_all(models: &str, device: &str, precisions: &str, batch: Option<&str>) -> Outcome {
    let device: Device = device.parse()?;
    let precisions = precisions.split(',').map(precision).collect::<Outcome<Vec<_>>>()?;
    let batch = batch.map(batch_size).transpose()?;
    for entry in chosen(models)? {
        for &precision in &precisions {
            let batch = batch.unwrap_or(entry.usual_batch);
            let row = time(entry, device, precision, batch).map_err(|error| format!("{}: {error}", entry.name))?;
            println!("{row}");
        }
    }
    Ok(())
}

fn time(entry: &Entry, device: Device, precision: Precision, batch: usize) -> Outcome<Value> {
    let data = entry.batch(batch)?;
    let started = Instant::now();
    let model = (entry.build)();
    let mut step = training_step(&model, &data, device, precision)?;
    let mut seconds_a_step = |count: usize| -> Outcome<f64> {
        let started = Instant::now();
        (0..count).try_for_each(|_| step.run(&[]))?;
        device.synchronize()?;
        Ok(started.elapsed().as_secs_f64() / count as f64)
    };
    seconds_a_step(1)?;
    let first_step = started.elapsed();
    let seconds = median_seconds(if device.is_cuda() { 7 } else { 3 }, seconds_a_step)?;

    let loss = step.results()?[0].item()?;
    if !loss.is_finite() {
        return Err(format!("the loss is {loss} after {} steps, so their time means nothing", step.steps()).into());
    }
    let report = step.report();
    Ok(json!({
        "model": entry.name,
        "batch": batch,
        "device": device.to_string(),
        "precision": precision.to_string(),
        "parameters": parameter_count(&model),
        "step_ms": 1e3 * seconds,
        "planned_mib": report.peak_bytes as f64 / MIB,
        "kernels": report.timeline.len(),
        "first_step_s": first_step.as_secs_f64(),
        "steps": step.steps(),
        "loss": loss,
    }))
}

fn step_once(models: &str, device: &str, name: &str) -> Outcome {
    let device: Device = device.parse()?;
    for entry in chosen(models)? {
        training_step(&(entry.build)(), &entry.batch(entry.usual_batch)?, device, precision(name)?)?.run(&[])?;
    }
    Ok(device.synchronize()?)
}

fn predict_all(models: &str, device: &str, batch: &str) -> Outcome {
    let (device, batch): (Device, _) = (device.parse()?, batch_size(batch)?);
    for entry in chosen(models)? {
        let seconds = predict(entry, device, batch).map_err(|error| format!("{}: {error}", entry.name))?;
        println!("{}", json!({"model": entry.name, "batch": batch, "device": device.to_string(), "ms": 1e3 * seconds}));
    }
    Ok(())
}

fn predict(entry: &Entry, device: Device, batch: usize) -> Outcome<f64> {
    let [x, _] = entry.batch(batch)?;
    let values = x.to_vec()?;
    let predictor = Predictor::new((entry.build)()).device(device);
    median_seconds(7, |count| {
        let started = Instant::now();
        (0..count).try_for_each(|_| predictor.predict(Values::from(values.clone()).with_shape(x.shape())).map(drop))?;
        Ok(started.elapsed().as_secs_f64() / count as f64)
    })
}

fn export_all(models: &str, folder: &Path) -> Outcome {
    let entries = chosen(models)?;
    fs::create_dir_all(folder).map_err(|cause| tare::Error::io(folder, cause))?;
    entries
        .iter()
        .try_for_each(|entry| export(entry, folder).map_err(|error| format!("{}: {error}", entry.name).into()))
}

/// The samples are in the form that `scripts/check_onnx.py` reads.
fn export(entry: &Entry, folder: &Path) -> Outcome {
    let model = (entry.build)();
    // A few steps move the norms' weights and statistics off values that would hide a mistake.
    let data = entry.batch(2)?;
    let mut step = training_step(&model, &data, Device::cpu(), Precision::F32)?;
    (0..3).try_for_each(|_| step.run(&[]))?;
    model.eval();
    model.export_onnx_for(folder.join(format!("{}.onnx", entry.name)), &data[..1])?;

    let described = |tensor: &Tensor| tensor.to_vec().map(|values| json!({"shape": tensor.shape(), "values": values}));
    let mut samples = Vec::new();
    for batch in [1, 3, 8] {
        let [x, _] = entry.batch(batch)?;
        let y = no_grad(|| model.forward(&x))?;
        samples.push(json!({"inputs": [described(&x)?], "outputs": [described(&y)?]}));
    }
    let path = folder.join(format!("{}.json", entry.name));
    Ok(fs::write(&path, json!(samples).to_string()).map_err(|cause| tare::Error::io(&path, cause))?)
}
