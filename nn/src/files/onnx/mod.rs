//! Export to ONNX. `batch` records the code and frees its batch axis, `operations` and `functions` translate each node
//! through a `writer`, and `proto` encodes the result.

mod batch;
mod functions;
mod operations;
mod proto;
mod writer;

use std::collections::HashMap;
use std::path::Path;

use safetensors::Dtype;
use tare_core::graph::{Op, ValueId};
use tare_core::{Error, Param, Result, Tensor, ensure, error, param};

use super::archive::write_values;
use super::{description, write_atomically};
use crate::{InputShapes, Model};
use batch::{Free, Recording};
use writer::Writer;

/// Protobuf's limit on a message.
const MOST_BYTES: usize = i32::MAX as usize;

impl Model {
    /// [`export_onnx_for`](Self::export_onnx_for) the input of its [`Architecture`](super::Architecture).
    pub fn export_onnx(&self, path: impl AsRef<Path>) -> Result<()> {
        let undescribed = || error!(Invalid, "the model does not describe its input; give that to `export_onnx_for`");
        let sample = self.architecture().ok_or_else(undescribed)?.input_shape();
        self.export_onnx_for(path, InputShapes::new().floats([&[1], sample].concat()))
    }

    /// Writes it as ONNX, in evaluation mode, for an input like this one with any batch size. The input is named
    /// `input`, and the mean and standard deviation are applied inside; the output is named `logits`. Token ids are
    /// `int64` there. If the export fails, an older file stays whole.
    ///
    /// ```
    /// # mod tare { pub use tare_nn::*; }
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.onnx");
    /// use tare::{Embedding, InputShapes, Linear, Model, Sequential};
    ///
    /// let model = Model::new(Sequential::new().push(Embedding::new(65, 16)).push(Linear::new(16, 65)));
    /// model.export_onnx_for(&path, InputShapes::new().indices([1, 128]))?;
    /// # Ok::<(), tare_core::Error>(())
    /// ```
    pub fn export_onnx_for(&self, path: impl AsRef<Path>, input: impl Into<InputShapes>) -> Result<()> {
        let free = Free::record(&input.into(), &mut |inputs| match inputs {
            [x] => Ok(vec![self.forward_in_mode(x, false)?]),
            _ => Err(error!(Invalid, "a model takes one input, not {}; see `tare::export_onnx`", inputs.len())),
        })?;
        write(path.as_ref(), &free, Some(self))
    }
}

/// Writes tensor code as ONNX, for inputs like these with any batch size. They are named `input0`, `input1` and so on,
/// and the results `output0`, `output1` and so on.
///
/// The closure is recorded as a [`Step`](crate::Step)'s is, at several batch sizes. Its models run in the mode that
/// they are in, so call [`Model::eval`] first. What ONNX cannot hold is an error that names it: a random draw, a
/// [`Scalar`](crate::Scalar), a gradient, an assignment, or anything but a length that depends on the batch size.
///
/// ```
/// # mod tare { pub use tare_nn::{*, files::export_onnx}; }
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("pair.onnx");
/// use tare::{InputShapes, Linear, Model};
///
/// let encoder = Model::new(Linear::new(8, 4));
/// encoder.eval();
/// tare::export_onnx(&path, InputShapes::new().floats([1, 8]).floats([1, 8]), |pair| {
///     let gap = (encoder.forward(&pair[0])? - encoder.forward(&pair[1])?)?;
///     Ok([gap.square()?.sum(&[1], false)?, gap])
/// })?;
/// # Ok::<(), tare_core::Error>(())
/// ```
pub fn export_onnx<Results: IntoIterator<Item = Tensor>>(
    path: impl AsRef<Path>,
    inputs: impl Into<InputShapes>,
    mut body: impl FnMut(&[Tensor]) -> Result<Results>,
) -> Result<()> {
    let free = Free::record(&inputs.into(), &mut |inputs| Ok(body(inputs)?.into_iter().collect()))?;
    let has_results = free.recording().results().next().is_some();
    ensure!(has_results, Invalid, "there is nothing to export: the closure returns no result");
    write(path.as_ref(), &free, None)
}

/// If the code is that of a `model`, the file has its names and its metadata.
fn write(path: &Path, free: &Free, model: Option<&Model>) -> Result<()> {
    let recording = free.recording();
    let writer = Writer::default();
    let claim = |of_model: &str, numbered: String| writer.claim(if model.is_some() { of_model } else { &numbered });
    let mut values = HashMap::new();
    for (place, &input) in recording.inputs.iter().enumerate() {
        values.insert(input, claim("input", format!("input{place}")));
    }
    let outputs: Vec<_> =
        (0..recording.results().count()).map(|place| claim("logits", format!("output{place}"))).collect();
    let weights = weights(recording, model);
    values.extend(weights.iter().map(|(value, _, name)| (*value, writer.claim(name))));
    for node in recording.graph.nodes.iter().filter(|node| !matches!(node.op, Op::Input(_) | Op::Read(_))) {
        writer.state.borrow_mut().layer = node.site.layer.clone();
        let inputs: Option<Vec<_>> = node.inputs.iter().map(|input| values.get(input).copied()).collect();
        let output = inputs.and_then(|inputs| operations::translate(&writer, free, node, &inputs));
        values.insert(node.outputs[0], output.ok_or_else(|| no_form(&node.op.name(), &node.site.layer))?);
    }

    let mut file = std::mem::take(&mut writer.state.borrow_mut().file);
    let port = |value, name: String| proto::port(&name, recording.graph.form(value).dtype.into(), &free.shape(value));
    file.inputs = recording.inputs.iter().map(|&input| port(input, values[&input].name())).collect();
    for (value, output) in recording.results().zip(outputs) {
        let maker = recording.graph.maker(value);
        let result = values.get(&value).ok_or_else(|| no_form(&maker.op.name(), &maker.site.layer))?;
        file.nodes.push(proto::node("Identity", [result.name()], &output.name(), &[]));
        file.outputs.push(port(value, output.name()));
    }
    // Before any weight is drawn or copied.
    let weight_bytes = param::bytes(weights.iter().map(|&(_, weight, _)| weight));
    check_size(weight_bytes)?;
    let forms: Vec<_> = weights.iter().map(|(value, weight, _)| (values[value].name(), weight.shape())).collect();
    let parts = file.encode(&forms, &model.map(description::export_metadata).unwrap_or_default());
    check_size(weight_bytes + parts.iter().map(Vec::len).sum::<usize>())?;
    write_atomically(path, |file| {
        for (part, (_, weight, _)) in parts.iter().zip(&weights) {
            file.write_all(part)?;
            write_values(&param::values(weight).map_err(std::io::Error::other)?, Dtype::F32, file)?;
        }
        file.write_all(&parts[weights.len()])
    })
}

/// The parameters that the results depend on, with the names that they want. Those of the model's state dict come
/// first, to have the first claim.
fn weights<'a>(recording: &'a Recording, model: Option<&Model>) -> Vec<(ValueId, &'a Param, String)> {
    let state_dict = model.into_iter().flat_map(Model::values);
    let listed: HashMap<_, _> = state_dict.map(|(name, value)| (param::id(value), name)).collect();
    let mut weights = Vec::new();
    for node in &recording.graph.nodes {
        let Op::Read(cell) = node.op else { continue };
        let weight = &recording.parameters[&cell];
        let name = listed.get(&param::id(weight)).map_or_else(|| weight.name(), |&name| name.clone());
        weights.push((node.outputs[0], weight, if name.is_empty() { "parameter".into() } else { name }));
    }
    weights.sort_by_key(|(_, weight, _)| !listed.contains_key(&param::id(weight)));
    weights
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MOST_BYTES, Invalid, "the model takes {bytes} bytes, more than an ONNX file's limit of 2 GiB");
    Ok(())
}

fn no_form(what: &str, layer: &str) -> Error {
    error!(Invalid, "{what}, in {layer}, has no ONNX form; export only what a model computes in evaluation mode")
}
