//! The few protobuf messages of an ONNX file, by their field numbers in `onnx.proto`.

use tare_core::DType;

use super::batch::Length;

/// The operator set that the translation is written for, and the file format that came with it.
const OPSET: i64 = 17;
const IR_VERSION: i64 = 8;

/// Protobuf's wire types.
const VARINT: u64 = 0;
const BYTES: u64 = 2;
const FIXED_32: u64 = 5;

/// The types of elements, by their numbers in `TensorProto.DataType`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Element {
    Float = 1,
    Int64 = 7,
}

impl From<DType> for Element {
    fn from(dtype: DType) -> Self {
        if dtype == DType::U32 { Self::Int64 } else { Self::Float }
    }
}

/// An encoded message.
#[derive(Default)]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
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

    fn key(self, field: u64, wire_type: u64) -> Self {
        self.varint(field << 3 | wire_type)
    }

    fn int(self, field: u64, value: i64) -> Self {
        self.key(field, VARINT).varint(value as u64)
    }

    fn sizes(self, field: u64, values: &[usize]) -> Self {
        values.iter().fold(self, |message, &value| message.int(field, value as i64))
    }

    fn bytes(self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        self.begin(field, bytes, 0)
    }

    /// The start of a field, of which `more` bytes are still to come.
    fn begin(self, field: u64, bytes: impl AsRef<[u8]>, more: usize) -> Self {
        let bytes = bytes.as_ref();
        self.key(field, BYTES).varint((bytes.len() + more) as u64).raw(bytes)
    }

    fn each(self, field: u64, items: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        items.into_iter().fold(self, |message, item| message.bytes(field, item))
    }
}

fn message() -> Message {
    Message::default()
}

/// An attribute of one number.
pub fn float(name: &str, value: f32) -> Message {
    message().bytes(1, name).key(2, FIXED_32).raw(&value.to_le_bytes()).int(20, 1)
}

/// An attribute of one whole number.
pub fn int(name: &str, value: usize) -> Message {
    message().bytes(1, name).sizes(3, &[value]).int(20, 2)
}

/// An attribute of several whole numbers.
pub fn ints(name: &str, values: &[usize]) -> Message {
    message().bytes(1, name).sizes(8, values).int(20, 7)
}

/// A node with one output, whose name it shares.
pub fn node(operator: &str, inputs: impl IntoIterator<Item = String>, output: &str, attributes: &[Message]) -> Message {
    message().each(1, inputs).bytes(2, output).bytes(3, output).bytes(4, operator).each(5, attributes)
}

/// Stored values, little-endian and in row-major order.
pub fn tensor(name: &str, shape: &[usize], element: Element, bytes: &[u8]) -> Message {
    tensor_head(name, shape, element, bytes.len()).raw(bytes)
}

fn tensor_head(name: &str, shape: &[usize], element: Element, bytes: usize) -> Message {
    message().sizes(1, shape).int(2, element as i64).bytes(8, name).begin(9, [], bytes)
}

/// The description of an input or an output.
pub fn port(name: &str, element: Element, shape: &[Length]) -> Message {
    let axis = |length: &Length| match length.varies() {
        true => message().bytes(2, length.to_string()),
        false => message().int(1, length.fixed),
    };
    let tensor_type = message().int(1, element as i64).bytes(2, message().each(1, shape.iter().map(axis)));
    message().bytes(1, name).bytes(2, message().bytes(1, tensor_type))
}

/// The parts of a file.
#[derive(Default)]
pub struct File {
    /// In an order in which they can run.
    pub nodes: Vec<Message>,
    pub tensors: Vec<Message>,
    pub inputs: Vec<Message>,
    pub outputs: Vec<Message>,
}

impl File {
    /// The file without the values of its `weights`, which are floats: a part to go before each, and one to end with.
    pub fn encode(self, weights: &[(String, &[usize])], metadata: &[(&str, String)]) -> Vec<Vec<u8>> {
        let mut parts = Vec::new();
        let mut graph = message().each(1, self.nodes).bytes(2, "model").each(5, self.tensors);
        let mut left_out = 0;
        for (name, shape) in weights {
            let bytes = shape.iter().product::<usize>() * size_of::<f32>();
            parts.push(std::mem::take(&mut graph).begin(5, tensor_head(name, shape, Element::Float, bytes), bytes).0);
            left_out += bytes;
        }
        let graph = graph.each(11, self.inputs).each(12, self.outputs);
        let len = parts.iter().map(Vec::len).sum::<usize>() + left_out + graph.0.len();
        let metadata = metadata.iter().map(|(key, value)| message().bytes(1, key).bytes(2, value));
        parts.push(graph.bytes(8, message().int(2, OPSET)).each(14, metadata).0);
        parts[0].splice(..0, message().int(1, IR_VERSION).bytes(2, "tare").begin(7, [], len).0);
        parts
    }
}
