//! The trained model that `predict`, `evaluate` and `export` start from, and `tare export` itself.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use tare::{Architecture, Model};

use super::folder::weights_at;
use super::output::{printable, say};
use super::{Failure, Outcome, start};

#[derive(Args)]
pub struct Checkpoint {
    /// A model.safetensors, or the run folder that holds one
    #[arg(long, value_name = "FILE")]
    checkpoint: PathBuf,
    /// The built-in model or the model file, for weights that do not describe theirs, such as PyTorch's
    #[arg(long)]
    model: Option<String>,
    /// Names for classes that have only numbers, from the lowest up
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = super::options::name)]
    classes: Vec<String>,
}

impl Checkpoint {
    pub fn open(&self) -> Outcome<(Model, Architecture)> {
        let path = weights_at(&self.checkpoint);
        let undescribed = || {
            Failure::Failed(format!(
                "{}: it holds weights, but does not describe their model; name that with --model",
                path.display()
            ))
        };
        let architecture = match self.model.as_deref() {
            Some(name) if start::is_built_in(name) => start::architecture(name)?.with_outputs_of(&path)?,
            None | Some(start::DENSE) => Architecture::stored_in(&path)?.ok_or_else(undescribed)?,
            Some(name) => start::architecture(name)?,
        };
        let mut model = architecture.build()?;
        model.load(&path)?;
        if !self.classes.is_empty() {
            model =
                model.with_classes(&self.classes).map_err(|error| Failure::WrongCall(format!("--classes: {error}")))?;
        }
        Ok((model, architecture))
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
        if real(&self.onnx) == real(&weights_at(&self.checkpoint.checkpoint)) {
            return Err(Failure::WrongCall("--onnx names the checkpoint itself, which would be lost".into()));
        }
        model.export_onnx(&self.onnx)?;
        let path = self.onnx.to_string_lossy();
        let shape = architecture.input_shape();
        let outputs = architecture.outputs()?;
        let holds = model.description().inputs_in_words();
        let axes: String = shape.iter().map(|len| format!(", {len}")).collect();
        match json {
            true => say(json!({ "onnx": path, "input_shape": shape, "input": holds, "outputs": outputs })),
            false => {
                say(printable(&format!("Wrote {path}: `input` is [N{axes}], {holds}; `logits` is [N, {outputs}]")))
            }
        }?;
        Ok(())
    }
}
