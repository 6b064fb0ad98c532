//! Export to ONNX. The few protobuf messages that it takes are encoded here, by their field numbers in `onnx.proto`.

use std::collections::BTreeMap;

use tare_core::{Padding, PoolOptions};

use super::Array;
use super::architecture::{Architecture, Layer, Part};

/// The first operator set with `LayerNormalization`, and the file format that came with it.
const OPSET: usize = 17;
const IR_VERSION: usize = 8;
const FLOAT: usize = 1;

#[derive(Default)]
struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    fn varint(mut self, mut value: usize) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn ints(self, field: usize, values: &[usize]) -> Self {
        values.iter().fold(self, |message, &value| message.varint(field << 3).varint(value))
    }

    fn bytes(self, field: usize, bytes: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2).varint(bytes.as_ref().len()).raw(bytes.as_ref())
    }

    fn each(self, field: usize, items: &[impl AsRef<[u8]>]) -> Self {
        items.iter().fold(self, |message, item| message.bytes(field, item))
    }
}

fn message() -> Message {
    Message::default()
}

fn float(name: &str, value: f32) -> Message {
    message().bytes(1, name).varint(2 << 3 | 5).raw(&value.to_le_bytes()).ints(20, &[1])
}

fn int(name: &str, value: usize) -> Message {
    message().bytes(1, name).ints(3, &[value]).ints(20, &[2])
}

fn ints(name: &str, values: &[usize]) -> Message {
    message().bytes(1, name).ints(8, values).ints(20, &[7])
}

/// The description of an input or an output, whose first axis is the batch.
fn batch_of(name: &str, sample: &[usize]) -> Message {
    let axes: Vec<_> = sample.iter().map(|&len| message().ints(1, &[len])).collect();
    let shape = message().bytes(1, message().bytes(2, "N")).each(1, &axes);
    message().bytes(1, name).bytes(2, message().bytes(1, message().ints(1, &[FLOAT]).bytes(2, shape)))
}

struct Graph<'a> {
    weights: &'a BTreeMap<String, Array>,
    nodes: Vec<Message>,
    initializers: Vec<Message>,
    /// The number of axes of the latest value.
    rank: usize,
}

impl Graph<'_> {
    fn node(&mut self, operator: &str, inputs: &[&str], attributes: &[Message]) -> String {
        let name = format!("{operator}_{}", self.nodes.len());
        self.nodes
            .push(message().each(1, inputs).bytes(2, &name).bytes(3, &name).bytes(4, operator).each(5, attributes));
        name
    }

    fn initializer(&mut self, name: String, array: &Array) -> String {
        self.initializers
            .push(message().ints(1, &array.shape).ints(2, &[FLOAT]).bytes(8, &name).bytes(9, array.bytes()));
        name
    }

    fn with_constant(&mut self, operator: &str, x: &str, shape: Vec<usize>, values: &[f32]) -> String {
        let constant =
            self.initializer(format!("constant_{}", self.nodes.len()), &Array { shape, values: values.into() });
        self.node(operator, &[x, &constant], &[])
    }

    fn parts(&mut self, parts: &[Part], prefix: &str, x: &str) -> String {
        parts.iter().fold(x.into(), |x, part| self.layer(&part.layer, &format!("{prefix}{}.", part.name), &x))
    }

    fn layer(&mut self, layer: &Layer, prefix: &str, x: &str) -> String {
        let names = ["weight", "bias", "running_mean", "running_var"].map(|name| format!("{prefix}{name}"));
        let weights = self.weights;
        let own = names.iter().filter_map(|name| Some(self.initializer(name.clone(), weights.get(name)?)));
        let own: Vec<_> = own.collect();
        let inputs: Vec<_> = [x].into_iter().chain(own.iter().map(String::as_str)).collect();
        let window = |PoolOptions { size, stride, padding, .. }| {
            vec![ints("kernel_shape", &size), ints("strides", &stride), ints("pads", &padding.repeat(2))]
        };
        match *layer {
            Layer::Conv2d { kernel, options, .. } => {
                let [above, left] = [0, 1].map(|axis| (kernel[axis] - 1) * options.dilation[axis]);
                let pads = match options.padding {
                    Padding::Each(each) => each.repeat(2),
                    _ => vec![above / 2, left / 2, above.div_ceil(2), left.div_ceil(2)],
                };
                let (strides, dilations) = (ints("strides", &options.stride), ints("dilations", &options.dilation));
                let (size, group) = (ints("kernel_shape", &kernel), int("group", options.groups));
                self.node("Conv", &inputs, &[size, strides, ints("pads", &pads), dilations, group])
            }
            Layer::Linear { .. } if self.rank == 2 => self.node("Gemm", &inputs, &[int("transB", 1)]),
            Layer::Linear { .. } => {
                let weight = self.node("Transpose", &inputs[1..2], &[]);
                let product = self.node("MatMul", &[x, &weight], &[]);
                inputs[2..].iter().fold(product, |product, bias| self.node("Add", &[&product, bias], &[]))
            }
            Layer::MaxPool2d(options) => self.node("MaxPool", &inputs, &window(options)),
            Layer::AvgPool2d(options) => {
                let mut attributes = window(options);
                attributes.push(int("count_include_pad", 1));
                self.node("AveragePool", &inputs, &attributes)
            }
            Layer::GlobalAvgPool2d => {
                let pooled = self.node("GlobalAveragePool", &inputs, &[]);
                self.layer(&Layer::Flatten, prefix, &pooled)
            }
            Layer::BatchNorm { eps, .. } => self.node("BatchNormalization", &inputs, &[float("epsilon", eps)]),
            Layer::LayerNorm { eps } => self.node("LayerNormalization", &inputs, &[float("epsilon", eps)]),
            Layer::Dropout(_) => x.into(),
            Layer::Flatten => {
                self.rank = 2;
                self.node("Flatten", &inputs, &[])
            }
            Layer::Relu => self.node("Relu", &inputs, &[]),
            Layer::LeakyRelu(slope) => self.node("LeakyRelu", &inputs, &[float("alpha", slope)]),
            Layer::Gelu => {
                let scaled = self.with_constant("Div", x, vec![], &[std::f32::consts::SQRT_2]);
                let erf = self.node("Erf", &[&scaled], &[]);
                let gate = self.with_constant("Add", &erf, vec![], &[1.0]);
                let doubled = self.node("Mul", &[x, &gate], &[]);
                self.with_constant("Mul", &doubled, vec![], &[0.5])
            }
            Layer::Silu => {
                let gate = self.node("Sigmoid", &inputs, &[]);
                self.node("Mul", &[x, &gate], &[])
            }
            Layer::Tanh => self.node("Tanh", &inputs, &[]),
            Layer::Sigmoid => self.node("Sigmoid", &inputs, &[]),
            Layer::Group(ref parts) => self.parts(parts, prefix, x),
            Layer::Residual { ref body, ref shortcut } => {
                let (body, shortcut) = (self.parts(body, prefix, x), self.parts(shortcut, prefix, x));
                let sum = self.node("Add", &[&body, &shortcut], &[]);
                self.node("Relu", &[&sum], &[])
            }
        }
    }
}

/// The bytes of an ONNX file that takes `input` and gives `logits`, in evaluation mode.
pub(super) fn encode(
    model: &Architecture,
    weights: &BTreeMap<String, Array>,
    outputs: usize,
    statistics: Option<[Vec<f32>; 2]>,
    metadata: &[(&str, String)],
) -> Vec<u8> {
    let mut graph = Graph { weights, nodes: Vec::new(), initializers: Vec::new(), rank: model.input.len() + 1 };
    let mut x = String::from("input");
    for (operator, values) in ["Sub", "Div"].into_iter().zip(statistics.iter().flatten()) {
        let shape = [&model.input[..1], &vec![1; model.input.len() - 1]].concat();
        x = graph.with_constant(operator, &x, shape, values);
    }
    let y = graph.parts(&model.parts, "", &x);
    graph.nodes.push(message().bytes(1, y).bytes(2, "logits").bytes(4, "Identity"));
    let graph = message().each(1, &graph.nodes).bytes(2, "model").each(5, &graph.initializers);
    let graph = graph.bytes(11, batch_of("input", &model.input)).bytes(12, batch_of("logits", &[outputs]));
    let metadata: Vec<_> = metadata.iter().map(|(key, value)| message().bytes(1, key).bytes(2, value)).collect();
    let head = message().ints(1, &[IR_VERSION]).bytes(2, "tare");
    head.bytes(7, graph).bytes(8, message().ints(2, &[OPSET])).each(14, &metadata).0
}
