//! A model described as data, and how it becomes layers.

use std::path::Path;
use std::str::FromStr;

use tare_core::{ConvOptions, Error, Init, Param, PoolOptions, Result, ensure, error};

use super::residual::Residual;
use super::resnet::resnet18;
use super::{Archive, model_file, names};
use crate as nn;
use crate::{Model, Module, Sequential, limits, output_shape};

const MODEL_KEY: &str = "tare.model";
const OUTPUTS_KEY: &str = "tare.outputs";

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
    /// The model file's text, or `resnet18`.
    pub(super) source: String,
    pub(super) input: Vec<usize>,
    /// Each channel's mean and standard deviation.
    pub(super) normalization: Option<[Vec<f32>; 2]>,
    pub(super) parts: Vec<Part>,
}

#[derive(Clone, Debug)]
pub(super) struct Part {
    pub name: String,
    pub layer: Layer,
    pub line: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::enum_variant_names, reason = "the names are PyTorch's")]
pub(super) enum Layer {
    Conv2d { outputs: usize, kernel: [usize; 2], options: ConvOptions, bias: bool, init: Option<Init> },
    Linear { outputs: usize, bias: bool },
    MaxPool2d(PoolOptions),
    AvgPool2d(PoolOptions),
    GlobalAvgPool2d,
    BatchNorm { eps: f32, momentum: f32 },
    LayerNorm { eps: f32 },
    GroupNorm { groups: usize, eps: f32 },
    Dropout(f32),
    Flatten,
    Relu,
    LeakyRelu(f32),
    Gelu,
    Silu,
    Tanh,
    Sigmoid,
    Group(Vec<Part>),
    // The sum of two chains, whose parts are named as if they were one.
    Residual { body: Vec<Part>, shortcut: Vec<Part>, relu: bool },
}

/// Descriptions are equal when their models are, however the files were laid out.
impl PartialEq for Architecture {
    fn eq(&self, other: &Self) -> bool {
        (&self.input, &self.normalization, &self.parts) == (&other.input, &other.normalization, &other.parts)
    }
}

impl PartialEq for Part {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.layer) == (&other.name, &other.layer)
    }
}

impl Architecture {
    /// The names that [`built_in`](Self::built_in) knows.
    pub const BUILT_IN: &[&str] = &["mlp", "lenet", "cnn5", "resnet18"];

    /// `mlp` or `lenet` (grey, 28×28, 10 outputs), `cnn5` (colour, 150×150, 10 outputs), or `resnet18` (colour,
    /// 224×224, 1,000 outputs, with the names of timm and torchvision and ImageNet's mean and standard deviation).
    pub fn built_in(name: &str) -> Result<Self> {
        match name {
            "mlp" => include_str!("../../models/mlp.toml").parse(),
            "lenet" => include_str!("../../models/lenet.toml").parse(),
            "cnn5" => include_str!("../../models/cnn5.toml").parse(),
            "resnet18" => Ok(resnet18()),
            _ => Err(error!(Invalid, "'{name}' is not a built-in model; those are {}", Self::BUILT_IN.join(", "))),
        }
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
        format!(
            "input = [{inputs}]\nlayers = [\n{block}{block}  {{ type = \"linear\", out_features = {outputs} }},\n]\n"
        )
        .parse()
    }

    /// The one that a file of weights describes, if it does.
    pub fn stored_in(weights: impl AsRef<Path>) -> Result<Option<Self>> {
        rebuild(&Archive::read(weights.as_ref())?).map_err(|error| error.context(weights.as_ref().display()))
    }

    /// The same with as many outputs as the last layer has in a file of weights, such as PyTorch's.
    pub fn with_outputs_of(self, weights: impl AsRef<Path>) -> Result<Self> {
        let mut archive = Archive::read(weights.as_ref())?;
        let model = self.build()?;
        names::unwrap(&mut archive, &model.state_dict());
        let head = model.layer_names().pop().unwrap_or_default();
        match archive.arrays.get(&format!("{head}.weight")).and_then(|weight| weight.shape.first()) {
            Some(&outputs) => self.with_outputs(outputs),
            None => Err(error!(
                Shape,
                "{}: the weights do not fit the model: {head}.weight is missing",
                weights.as_ref().display()
            )),
        }
    }

    /// Its name, if it is a built-in model with any number of outputs.
    pub fn name(&self) -> Option<&'static str> {
        Self::BUILT_IN.iter().copied().find(|name| Self::built_in(name).is_ok_and(|other| other.source == self.source))
    }

    /// One sample's shape.
    pub fn input_shape(&self) -> &[usize] {
        &self.input
    }

    /// The number of values that the model gives for a sample.
    pub fn outputs(&self) -> Result<usize> {
        Ok(chain(&self.parts, &self.input)?.1[0])
    }

    /// The same with this many outputs from the last layer, which must be linear.
    pub fn with_outputs(mut self, count: usize) -> Result<Self> {
        check_outputs(count)?;
        match self.parts.last_mut().map(|part| &mut part.layer) {
            Some(Layer::Linear { outputs, .. }) => *outputs = count,
            _ => {
                ensure!(count == self.outputs()?, Invalid, "the last layer is not linear, so its width cannot be set");
            }
        }
        Ok(self)
    }

    /// A model with new weights, which take no memory until they are used.
    pub fn build(&self) -> Result<Model> {
        let mut model = Model::new(chain(&self.parts, &self.input)?.0);
        if let Some([mean, std]) = &self.normalization {
            model = model.normalize(mean, std)?;
        }
        let mut description = model.description().clone();
        description.input = Some(self.input.clone());
        model.about.fork(description);
        model.about.architecture = Some(self.clone());
        Ok(model)
    }
}

impl FromStr for Architecture {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        limits::check_text(text.len())?;
        let parsed = model_file::parse(text.trim_start_matches('\u{feff}'))?;
        let output = chain(&parsed.parts, &parsed.input)?.1;
        let advice = "put a flatten or a global_avg_pool2d before the linear layers";
        match parsed.parts.last() {
            Some(last) if output.len() != 1 => {
                let output: String = output.iter().map(|len| format!(", {len}")).collect();
                Err(last.locate(error!(Shape, "it gives [N{output}], but a model must give [N, outputs]: {advice}")))
            }
            _ => check_outputs(output[0]).map(|()| parsed),
        }
    }
}

fn check_outputs(count: usize) -> Result<()> {
    ensure!(count > 0, Invalid, "a model needs at least one output");
    ensure!(count <= limits::OUTPUTS, Invalid, "{count} outputs are over the limit of {}", limits::OUTPUTS);
    Ok(())
}

impl Part {
    fn locate(&self, error: Error) -> Error {
        let line = self.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        error.context(format!("{line}layer {}", self.name))
    }

    /// The layer for samples of `shape`.
    fn build(&self, shape: &[usize]) -> Result<Box<dyn Module>> {
        let channels = shape[0];
        let width = shape[shape.len() - 1];
        Ok(match self.layer {
            Layer::Conv2d { outputs, kernel, options, bias, init } => {
                let ConvOptions { stride, padding, dilation, groups, .. } = options;
                let conv = nn::Conv2d::new(channels, outputs, kernel).stride(stride).padding(padding);
                let mut conv = conv.dilation(dilation).groups(groups).bias(bias);
                if let Some(init) = init {
                    conv.weight = Param::new(conv.weight.shape(), init);
                }
                Box::new(conv)
            }
            Layer::Linear { outputs, bias } => Box::new(nn::Linear::new(width, outputs).bias(bias)),
            Layer::MaxPool2d(pool) => Box::new(nn::MaxPool2d::new(pool.size).stride(pool.stride).padding(pool.padding)),
            Layer::AvgPool2d(pool) => Box::new(nn::AvgPool2d::new(pool.size).stride(pool.stride).padding(pool.padding)),
            Layer::GlobalAvgPool2d => Box::new(nn::GlobalAvgPool2d),
            Layer::BatchNorm { eps, momentum } => Box::new(nn::BatchNorm::new(channels).eps(eps).momentum(momentum)),
            Layer::LayerNorm { eps } => Box::new(nn::LayerNorm::new([width]).eps(eps)),
            Layer::GroupNorm { groups, eps } => Box::new(nn::GroupNorm::new(groups, channels).eps(eps)),
            Layer::Dropout(p) => Box::new(nn::Dropout::new(p)),
            Layer::Flatten => Box::new(nn::Flatten),
            Layer::Relu => Box::new(nn::Relu),
            Layer::LeakyRelu(slope) => Box::new(nn::LeakyRelu::new(slope)),
            Layer::Gelu => Box::new(nn::Gelu),
            Layer::Silu => Box::new(nn::Silu),
            Layer::Tanh => Box::new(nn::Tanh),
            Layer::Sigmoid => Box::new(nn::Sigmoid),
            Layer::Group(ref parts) => Box::new(chain(parts, shape)?.0),
            Layer::Residual { ref body, ref shortcut, relu } => {
                Box::new(Residual { body: modules(body, shape)?.0, shortcut: modules(shortcut, shape)?.0, relu })
            }
        })
    }
}

pub(super) type Modules = Vec<(String, Box<dyn Module>)>;

/// Each layer takes its input's width from a trace of the one before, which is also what finds mistakes of shape.
fn modules(parts: &[Part], input: &[usize]) -> Result<(Modules, Vec<usize>)> {
    let mut modules = Vec::new();
    let mut shape = input.to_vec();
    for part in parts {
        let module = part.build(&shape)?;
        shape = output_shape(&*module, &shape).map_err(|error| part.locate(error))?;
        modules.push((part.name.clone(), module));
    }
    Ok((modules, shape))
}

fn chain(parts: &[Part], input: &[usize]) -> Result<(Sequential, Vec<usize>)> {
    let (modules, output) = modules(parts, input)?;
    Ok((modules.into_iter().fold(Sequential::new(), |chain, (name, module)| chain.push_named(name, module)), output))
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
