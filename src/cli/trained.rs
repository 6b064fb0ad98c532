//! The trained model that `predict`, `evaluate` and `export` start from, and `tare export` itself.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use tare::{Architecture, Bytes, Loader, Model, Predictor};

use super::folder::weights_at;
use super::options::{Conv, Hardware, Reading, count, name};
use super::output::{memory_in_words, note, printable, say};
use super::{Failure, Outcome, start};

#[derive(Args)]
struct Checkpoint {
    /// A model.safetensors, or the run folder that holds one
    #[arg(long, value_name = "FILE")]
    checkpoint: PathBuf,
    /// The built-in model or the model file, for weights that do not describe theirs, such as PyTorch's
    #[arg(long)]
    model: Option<String>,
    /// Names for classes that have only numbers, from the lowest up
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = name)]
    classes: Vec<String>,
}

impl Checkpoint {
    fn open(&self) -> Outcome<(Model, Architecture)> {
        let path = weights_at(&self.checkpoint);
        let problem = "it holds weights, but does not describe their model; name that with --model";
        let undescribed = || Failure::Failed(format!("{}: {problem}", path.display()));
        let architecture = match self.model.as_deref() {
            Some(name) if start::is_built_in(name) => start::architecture(name)?.with_outputs_of(&path)?,
            None | Some(start::DENSE) => Architecture::stored_in(&path)?.ok_or_else(undescribed)?,
            Some(name) => start::architecture(name)?,
        };
        let mut model = architecture.build()?;
        model.load(&path)?;
        if !self.classes.is_empty() {
            let wrong = |error| Failure::WrongCall(format!("--classes: {error}"));
            model = model.with_classes(&self.classes).map_err(wrong)?;
        }
        Ok((model, architecture))
    }
}

/// The options of the commands that run a trained model on files.
#[derive(Args)]
pub struct Inference {
    #[command(flatten)]
    checkpoint: Checkpoint,
    /// The samples to work on at once
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count)]
    batch_size: usize,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    hardware: Hardware,
}

impl Inference {
    /// The device is opened here, so that its absence is told before any data is read.
    pub fn open(&self) -> Outcome<(Model, Predictor, Loader)> {
        let Self { checkpoint, batch_size, reading, hardware } = self;
        let (model, _) = checkpoint.open()?;
        let device = hardware.choose()?;
        device.open()?;
        let mut predictor = Predictor::new(&model).device(device).batch_size(*batch_size);
        predictor = predictor.precision(hardware.precision()).im2col(hardware.conv == Conv::Im2col);
        if let Some(budget) = hardware.memory_budget {
            predictor = predictor.memory_budget(Bytes(budget));
        }
        let predictor = tare_nn::on_plan(predictor, |plan| note(format!("Running in {}", memory_in_words(plan))));
        let loader = reading.apply(Loader::for_model(&model)?);
        Ok((model, predictor, loader))
    }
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
        let is_other = real(&self.onnx) != real(&weights_at(&self.checkpoint.checkpoint));
        require!(is_other, WrongCall, "--onnx names the checkpoint itself, which would be lost");
        model.export_onnx(&self.onnx)?;
        let path = self.onnx.to_string_lossy();
        let shape = architecture.input_shape();
        let outputs = architecture.outputs()?;
        let holds = model.description().inputs_in_words();
        let axes: String = shape.iter().map(|len| format!(", {len}")).collect();
        let words = printable(&format!("Wrote {path}: `input` is [N{axes}], {holds}; `logits` is [N, {outputs}]"));
        let line = json!({ "onnx": path, "input_shape": shape, "input": holds, "outputs": outputs });
        say(if json { line.to_string() } else { words })?;
        Ok(())
    }
}
