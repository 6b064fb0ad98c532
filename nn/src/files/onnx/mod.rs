//! Export to ONNX. `batch` records the code and frees its batch axis, `operations` and `functions` translate each node
//! through a `writer`, and `proto` encodes the result.

mod batch;
mod functions;
mod operations;
mod proto;
mod writer;

use std::collections::HashMap;
use std::path::Path;

use tare_core::graph::{CellId, Node, Op, ValueId};
use tare_core::{Error, Param, Result, Tensor, ensure, error, param};

use super::archive::write_floats;
use super::{export_metadata, write_atomically};
use crate::{InputShapes, Model};
use batch::Free;
use proto::{Axis, Message};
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
        let labels = Labels {
            inputs: vec!["input".into()],
            outputs: vec!["logits".into()],
            weights: self.values().map(|(name, value)| (param::id(value), name.clone())).collect(),
            metadata: export_metadata(self),
        };
        write(path.as_ref(), &free, &labels)
    }
}

/// Writes tensor code as ONNX, for inputs like these with any batch size. They are named `input0`, `input1` and so on,
/// and the results `output0`, `output1` and so on.
///
/// The closure is recorded as a [`Step`](crate::Step)'s is, at several batch sizes. Its models run in the mode that they
/// are in, so call [`Model::eval`] first. What ONNX cannot hold is an error that names it: a random draw, a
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
    let results = free.recording().results().count();
    ensure!(results > 0, Invalid, "there is nothing to export: the closure returns no result");
    let labels = Labels {
        inputs: (0..free.recording().inputs.len()).map(|place| format!("input{place}")).collect(),
        outputs: (0..results).map(|place| format!("output{place}")).collect(),
        weights: HashMap::new(),
        metadata: Vec::new(),
    };
    write(path.as_ref(), &free, &labels)
}

/// What a file says besides its graph.
struct Labels {
    inputs: Vec<String>,
    outputs: Vec<String>,
    /// By a parameter's id. Others go by their own names.
    weights: HashMap<u64, String>,
    metadata: Vec<(&'static str, String)>,
}

fn write(path: &Path, free: &Free, labels: &Labels) -> Result<()> {
    let recording = free.recording();
    let mut writer = Writer::new(&labels.inputs, &labels.outputs);
    let weights = name_weights(&mut writer, free, labels);
    let mut names: HashMap<ValueId, String> = recording.inputs.iter().copied().zip(labels.inputs.clone()).collect();
    names.extend(weights.iter().map(|weight| (weight.value, weight.name.clone())));
    for node in recording.graph.nodes.iter().filter(|node| !matches!(node.op, Op::Input(_) | Op::Read(_))) {
        writer.layer = node.site.layer.clone();
        let inputs: Option<Vec<_>> = node.inputs.iter().map(|input| names.get(input).map(String::as_str)).collect();
        let output = inputs.and_then(|inputs| operations::translate(&mut writer, free, node, &inputs));
        let output = output.ok_or_else(|| no_form(&node.op.name(), &node.site.layer))?;
        names.insert(node.outputs[0], output);
    }

    let mut file = writer.file;
    file.inputs = recording.inputs.iter().zip(&labels.inputs).map(|(&value, name)| port(free, value, name)).collect();
    for (value, name) in recording.results().zip(&labels.outputs) {
        let maker = recording.graph.maker(value);
        let result = names.get(&value).ok_or_else(|| no_form(&maker.op.name(), &maker.site.layer))?;
        file.nodes.push(proto::node("Identity", &[result], name, &[]));
        file.outputs.push(port(free, value, name));
    }
    // Before any weight is drawn or copied.
    let weight_bytes = param::bytes(weights.iter().map(|weight| weight.parameter));
    check_size(weight_bytes)?;
    let forms: Vec<_> = weights.iter().map(|weight| (&*weight.name, weight.parameter.shape())).collect();
    let parts = file.encode(&forms, &labels.metadata);
    check_size(weight_bytes + parts.iter().map(Vec::len).sum::<usize>())?;
    write_atomically(path, |file| {
        for (part, weight) in parts.iter().zip(&weights) {
            file.write_all(part)?;
            write_floats(&param::values(weight.parameter).map_err(std::io::Error::other)?, file)?;
        }
        file.write_all(&parts[weights.len()])
    })
}

struct Weight<'a> {
    value: ValueId,
    parameter: &'a Param,
    name: String,
}

/// The parameters that the results depend on. Those of the state dict have the first claim to their names.
fn name_weights<'a>(writer: &mut Writer, free: &'a Free, labels: &Labels) -> Vec<Weight<'a>> {
    let recording = free.recording();
    let read = |node: &Node| -> Option<(ValueId, CellId)> {
        if let Op::Read(cell) = node.op { Some((node.outputs[0], cell)) } else { None }
    };
    let listed = |cell: &CellId| labels.weights.get(&param::id(&recording.parameters[cell]));
    let mut reads: Vec<_> = recording.graph.nodes.iter().filter_map(read).collect();
    reads.sort_by_key(|(_, cell)| listed(cell).is_none());
    let weight = |(value, cell)| {
        let parameter = &recording.parameters[&cell];
        let name = listed(&cell).cloned().unwrap_or_else(|| parameter.name());
        Weight { value, parameter, name: writer.claim(if name.is_empty() { "parameter" } else { &name }) }
    };
    reads.into_iter().map(weight).collect()
}

fn port(free: &Free, value: ValueId, name: &str) -> Message {
    let axes = free.shape(value).into_iter().map(|length| match length.varies() {
        true => Axis::Named(length.to_string()),
        false => Axis::Fixed(length.fixed as usize),
    });
    proto::port(name, free.recording().graph.form(value).dtype.into(), axes)
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MOST_BYTES, Invalid, "the model takes {bytes} bytes, more than an ONNX file's limit of 2 GiB");
    Ok(())
}

fn no_form(what: &str, layer: &str) -> Error {
    error!(Invalid, "{what}, in {layer}, has no ONNX form; export only what a model computes in evaluation mode")
}
