//! `tare predict` and `tare export`: what is done with a trained model.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;
use serde_json::json;
use tare::{Architecture, Bytes, Model, Predictor};
use tare_nn::files::{self, Archive, BUILT_IN};
use tare_nn::{data, predict_split};

use super::folder::weights_at;
use super::options::{Conv, Hardware, Reading, count};
use super::output::{note, percent, printable, say};
use super::{Failure, Outcome, setup};

#[derive(Args)]
struct Checkpoint {
    /// A model.safetensors, or the run folder that holds one
    #[arg(long, value_name = "FILE")]
    checkpoint: PathBuf,
    /// The built-in model or the model file, for weights that do not describe theirs, such as PyTorch's
    #[arg(long)]
    model: Option<String>,
}

impl Checkpoint {
    fn open(&self) -> Outcome<(Model, Architecture)> {
        let (path, given) = (weights_at(&self.checkpoint), self.model.as_deref());
        let archive = Archive::read(&path)?;
        let failed = |message: String| Failure::Failed(format!("{}: {message}", path.display()));
        let mut architecture = match given {
            Some(name) => setup::architecture(name)?,
            None => files::rebuild(&archive).map_err(|error| failed(error.to_string()))?.ok_or_else(|| {
                failed("it holds weights, but does not describe their model; name that with --model".into())
            })?,
        };
        if given.is_some_and(|name| BUILT_IN.contains(&name))
            && let Some(bias) = archive.arrays.get(&format!("{}.bias", files::head(&architecture.build()?)))
        {
            architecture = architecture.with_outputs(bias.values.len())?;
        }
        let model = files::restore(&architecture, archive).map_err(|error| failed(error.to_string()))?;
        Ok((model, architecture))
    }
}

#[derive(Args)]
pub struct Predict {
    #[command(flatten)]
    checkpoint: Checkpoint,
    /// Images, folders of images, or IDX, .csv, .npy or .npz files
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// The samples to work on at once
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count)]
    batch_size: usize,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    hardware: Hardware,
}

#[derive(Serialize)]
struct Line<'a> {
    input: String,
    class: String,
    probabilities: &'a [f32],
    logits: &'a [f32],
}

impl Predict {
    pub fn run(self, json: bool) -> Outcome {
        let (model, architecture) = self.checkpoint.open()?;
        let device = self.hardware.choose()?;
        device.open()?;
        let inputs = data::inputs(&self.reading.loader(architecture.input_shape()), &self.inputs)?;
        inputs.notes.iter().for_each(note);
        let mut predictor = Predictor::new(&model)
            .device(device)
            .precision(self.hardware.precision())
            .im2col(self.hardware.conv == Conv::Im2col)
            .batch_size(self.batch_size);
        if let Some(budget) = self.hardware.memory_budget {
            predictor = predictor.memory_budget(Bytes(budget));
        }
        let (outputs, class) = (architecture.outputs()?, |index| class_name(model.classes(), index));
        let names = inputs.splits.iter().flat_map(|split| (0..split.len()).map(|index| split.name(index)));
        let (left, middle) =
            (widest(names.chain(["input".into()])), widest((0..outputs).map(class).chain(["class".into()])));
        let mut header = (!json).then(|| format!("{:left$}  {:middle$}  probability  second\n", "input", "class"));
        for split in &inputs.splits {
            for (index, logits) in predict_split(&predictor, split)?.to_vec()?.chunks(outputs).enumerate() {
                let (input, probabilities) = (split.name(index), &softmax(logits));
                let mut ranks: Vec<_> = (0..outputs).collect();
                ranks.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
                let shown = |rank: usize| (printable(&class(rank)), percent(probabilities[rank].into()));
                let line = if json {
                    serde_json::to_string(&Line { input, class: class(ranks[0]), probabilities, logits })
                        .unwrap_or_default()
                } else {
                    let (best, chance) = shown(ranks[0]);
                    let next =
                        ranks.get(1).map(|&rank| shown(rank)).map(|(name, chance)| format!("  {name} ({chance})"));
                    format!("{:left$}  {best:middle$}  {chance:>11}{}", printable(&input), next.unwrap_or_default())
                };
                if !say(header.take().unwrap_or_default() + &line)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

fn widest(names: impl Iterator<Item = String>) -> usize {
    // A few very long names may stick out, rather than pushing every row off the screen.
    names.map(|name| printable(&name).chars().count()).max().unwrap_or(0).min(100)
}

/// A model may have more outputs than its data had classes.
pub fn class_name(classes: &[String], index: usize) -> String {
    classes.get(index).cloned().unwrap_or_else(|| index.to_string())
}

pub fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights = logits.iter().map(|&logit| f64::from(logit - largest).exp());
    let sum: f64 = weights.clone().sum();
    weights.map(|weight| (weight / sum) as f32).collect()
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    checkpoint: Checkpoint,
    /// The file to write
    #[arg(long, value_name = "OUT")]
    onnx: PathBuf,
}

impl Export {
    pub fn run(self, json: bool) -> Outcome {
        let (model, architecture) = self.checkpoint.open()?;
        let real = |path: &Path| path.canonicalize().ok();
        if real(&self.onnx) == real(&weights_at(&self.checkpoint.checkpoint)) {
            return Err(Failure::WrongCall("--onnx names the checkpoint itself, which would be lost".into()));
        }
        model.export_onnx(&self.onnx)?;
        let (path, input, outputs) = (self.onnx.to_string_lossy(), architecture.input_shape(), architecture.outputs()?);
        let axes: String = input.iter().map(|len| format!(", {len}")).collect();
        match json {
            true => say(json!({ "onnx": path, "input_shape": input, "outputs": outputs })),
            false => {
                say(format!("Wrote {path}: `input` is [N{axes}], pixels divided by 255; `logits` is [N, {outputs}]"))
            }
        }?;
        Ok(())
    }
}
