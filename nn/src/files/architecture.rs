//! A model described as data, and how it becomes layers.

use std::path::Path;
use std::str::FromStr;

use tare_core::{Error, Result, ensure, error};

use super::{Archive, model_file, names, resnet};
use crate::{Model, Sequential, limits};

const MODEL_KEY: &str = "tare.model";
const OUTPUTS_KEY: &str = "tare.outputs";
/// The source of each of [`Architecture::BUILT_IN`].
const SOURCES: [&str; 4] = [
    include_str!("../../models/mlp.toml"),
    include_str!("../../models/lenet.toml"),
    include_str!("../../models/cnn5.toml"),
    resnet::NAME,
];

/// A built-in model or a model file: the shape of the input, its preprocessing and the layers, with no weights.
///
/// A model built from one keeps the description when it is saved, so [`Model::open`] and `tare predict` need only that
/// file, and it can be exported to ONNX.
///
/// ```
/// # use tare_nn::files as tare;
/// let architecture: tare::Architecture = r#"
///     input = [1, 28, 28]
///     layers = [{ type = "flatten" }, { type = "linear", out_features = 10 }]
/// "#.parse()?;
/// let model = architecture.with_outputs(3)?.build()?;
/// assert_eq!(model.named_parameters()[0].1.shape(), [3, 784]);
/// # Ok::<(), tare_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Architecture {
    /// The model file's text, or `resnet18`. The layers are made from it anew for each model.
    source: String,
    design: Design,
}

/// What a source says, however it is laid out.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Design {
    pub input: Vec<usize>,
    /// Each channel's mean and standard deviation.
    pub normalization: Option<[Vec<f32>; 2]>,
    /// Every layer's type and arguments, defaults included.
    pub settings: String,
    pub outputs: usize,
}

/// Descriptions are equal when their models are, however the files were laid out.
impl PartialEq for Architecture {
    fn eq(&self, other: &Self) -> bool {
        self.design == other.design
    }
}

impl Architecture {
    /// The names that [`built_in`](Self::built_in) knows.
    pub const BUILT_IN: &[&str] = &["mlp", "lenet", "cnn5", "resnet18"];

    /// `mlp` or `lenet` (grey, 28×28, 10 outputs), `cnn5` (colour, 150×150, 10 outputs), or `resnet18` (colour,
    /// 224×224, 1,000 outputs, with the names of timm and torchvision and ImageNet's mean and standard deviation).
    pub fn built_in(name: &str) -> Result<Self> {
        let unknown = || error!(Invalid, "'{name}' is not a built-in model; those are {}", Self::BUILT_IN.join(", "));
        let source = SOURCES[Self::BUILT_IN.iter().position(|&known| known == name).ok_or_else(unknown)?];
        Ok(Self { source: source.into(), design: assemble(source, None)?.0 })
    }

    /// Reads a model file, and checks that its shapes go together.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let text = limits::read_text(path.as_ref())?;
        text.parse().map_err(|error: Error| error.context(path.as_ref().display()))
    }

    /// A small dense network for a table's rows: two hidden layers of 64, and more for a wide table.
    pub fn dense(inputs: usize, outputs: usize) -> Result<Self> {
        ensure!(inputs > 0 && outputs > 0, Invalid, "a model needs at least one input and one output");
        let hidden = inputs.clamp(64, 256).next_power_of_two();
        let block = format!(
            "  {{ type = \"linear\", out_features = {hidden} }},\n  {{ type = \"relu\" }},\n  {{ type = \"dropout\", p = 0.1 }},\n"
        );
        let head = format!("  {{ type = \"linear\", out_features = {outputs} }},\n");
        format!("input = [{inputs}]\nlayers = [\n{block}{block}{head}]\n").parse()
    }

    /// The one that a file of weights describes, if it does.
    pub fn stored_in(weights: impl AsRef<Path>) -> Result<Option<Self>> {
        Archive::read_as(weights.as_ref(), |archive| rebuild(&archive))
    }

    /// The same with as many outputs as the last layer has in a file of weights, such as PyTorch's.
    pub fn with_outputs_of(self, weights: impl AsRef<Path>) -> Result<Self> {
        let outputs = Archive::read_as(weights.as_ref(), |mut archive| {
            let model = self.build()?;
            names::unwrap(&mut archive, &model.state_dict());
            let head = format!("{}.weight", model.layer_names().pop().unwrap_or_default());
            let outputs = archive.arrays.get(&head).and_then(|weight| weight.shape.first().copied());
            outputs.ok_or_else(|| {
                error!(Shape, "the weights do not fit the model: {head} is missing; are they those of another?")
            })
        })?;
        self.with_outputs(outputs)
    }

    /// Its name, if it is a built-in model with any number of outputs.
    pub fn name(&self) -> Option<&'static str> {
        SOURCES.iter().position(|&source| source == self.source).map(|place| Self::BUILT_IN[place])
    }

    /// One sample's shape.
    pub fn input_shape(&self) -> &[usize] {
        &self.design.input
    }

    /// The number of values that the model gives for a sample.
    pub fn outputs(&self) -> Result<usize> {
        Ok(self.design.outputs)
    }

    /// The same with this many outputs from the last layer, which must be linear.
    pub fn with_outputs(mut self, count: usize) -> Result<Self> {
        check_outputs(count)?;
        if count != self.design.outputs {
            self.design = assemble(&self.source, Some(count))?.0;
        }
        ensure!(count == self.design.outputs, Invalid, "the last layer is not linear, so its width cannot be set");
        Ok(self)
    }

    /// A model with new weights, which take no memory until they are used.
    pub fn build(&self) -> Result<Model> {
        let mut model = Model::new(assemble(&self.source, Some(self.design.outputs))?.1);
        if let Some([mean, std]) = &self.design.normalization {
            model = model.normalize(mean, std)?;
        }
        let mut description = model.description().clone();
        description.input = Some(self.design.input.clone());
        model.about.fork(description);
        model.about.architecture = Some(self.clone());
        Ok(model)
    }
}

impl FromStr for Architecture {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        limits::check_text(text.len())?;
        let source = text.trim_start_matches('\u{feff}');
        let (design, _) = model_file::assemble(source, None)?;
        check_outputs(design.outputs).map(|()| Self { source: source.into(), design })
    }
}

/// New layers, of which the last has `outputs` in place of its own width if it is linear.
fn assemble(source: &str, outputs: Option<usize>) -> Result<(Design, Sequential)> {
    if source == resnet::NAME { Ok(resnet::assemble(outputs)) } else { model_file::assemble(source, outputs) }
}

fn check_outputs(count: usize) -> Result<()> {
    ensure!(count > 0, Invalid, "a model needs at least one output");
    ensure!(count <= limits::OUTPUTS, Invalid, "{count} outputs are over the limit of {}", limits::OUTPUTS);
    Ok(())
}

/// Puts the description in a file's metadata.
pub fn describe(architecture: &Architecture, archive: &mut Archive) -> Result<()> {
    archive.metadata.insert(MODEL_KEY.into(), architecture.source.clone());
    archive.set(OUTPUTS_KEY, architecture.outputs()?);
    Ok(())
}

/// The description in a file's metadata, if it has one.
pub fn rebuild(archive: &Archive) -> Result<Option<Architecture>> {
    let (Some(source), Some(outputs)) = (archive.metadata.get(MODEL_KEY), archive.get(OUTPUTS_KEY)?) else {
        return Ok(None);
    };
    Architecture::built_in(source).or_else(|_| source.parse())?.with_outputs(outputs).map(Some)
}
