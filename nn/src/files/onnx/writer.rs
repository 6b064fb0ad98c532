//! An ONNX graph in the making, and its values, which add to it as they are computed with.

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::batch::Length;
use super::proto::{self, Element, File, Message, int};

/// The first name to be claimed must be that of the input whose first axis is the batch.
#[derive(Default)]
pub struct Writer {
    pub state: RefCell<State>,
    batch_size: OnceCell<usize>,
}

#[derive(Default)]
pub struct State {
    pub file: File,
    /// The layer that new nodes are named after.
    pub layer: Arc<str>,
    /// By a value's number. Each is given once.
    names: Vec<String>,
    taken: HashSet<String>,
    constants: HashMap<(Vec<usize>, Element, Vec<u8>), usize>,
}

impl Writer {
    /// A new value called `wanted`, with a number after that if it is taken.
    pub fn claim(&self, wanted: &str) -> Value<'_> {
        let State { names, taken, .. } = &mut *self.state.borrow_mut();
        let (mut name, mut copy) = (wanted.to_owned(), 1);
        while !taken.insert(name.clone()) {
            copy += 1;
            name = format!("{wanted}_{copy}");
        }
        names.push(name);
        Value { writer: self, number: names.len() - 1 }
    }

    /// Appends a node without attributes, and gives its output.
    pub fn apply(&self, operator: &str, inputs: &[Value]) -> Value<'_> {
        self.node(operator, inputs, &[])
    }

    /// Appends a node, and gives its output.
    pub fn node(&self, operator: &str, inputs: &[Value], attributes: &[Message]) -> Value<'_> {
        let name = format!("{}/{operator}_{}", self.state.borrow().layer, self.state.borrow().file.nodes.len());
        let output = self.claim(&name);
        let node = proto::node(operator, inputs.iter().map(Value::name), &output.name(), attributes);
        self.state.borrow_mut().file.nodes.push(node);
        output
    }

    /// Equal constants are stored once.
    pub fn constant(&self, shape: &[usize], element: Element, bytes: &[u8]) -> Value<'_> {
        let key = (shape.to_vec(), element, bytes.to_vec());
        if let Some(&number) = self.state.borrow().constants.get(&key) {
            return Value { writer: self, number };
        }
        let count = self.state.borrow().constants.len();
        let value = self.claim(&format!("constant_{count}"));
        let State { file, names, constants, .. } = &mut *self.state.borrow_mut();
        file.tensors.push(proto::tensor(&names[value.number], shape, element, bytes));
        constants.insert(key, value.number);
        value
    }

    /// A constant with no axes.
    pub fn number(&self, number: f32) -> Value<'_> {
        self.constant(&[], Element::Float, &number.to_le_bytes())
    }

    pub fn integers(&self, shape: &[usize], values: impl IntoIterator<Item = i64>) -> Value<'_> {
        self.constant(shape, Element::Int64, &Vec::from_iter(values.into_iter().flat_map(i64::to_le_bytes)))
    }

    /// A constant list, for the operators that take their axes or pads as an input.
    pub fn list(&self, values: &[usize]) -> Value<'_> {
        self.integers(&[values.len()], values.iter().map(|&value| value as i64))
    }

    /// A list of lengths, worked out from the batch that the file is given.
    pub fn lengths(&self, lengths: &[Length]) -> Value<'_> {
        let fixed = self.integers(&[lengths.len()], lengths.iter().map(|length| length.fixed));
        if !lengths.iter().any(|length| length.varies()) {
            return fixed;
        }
        let per_sample = self.integers(&[lengths.len()], lengths.iter().map(|length| length.per_sample));
        let value = |number| Value { writer: self, number };
        let batch_size = self.batch_size.get_or_init(|| value(0).node("Shape", &[int("end", 1)]).number);
        value(*batch_size).with("Mul", per_sample).with("Add", fixed)
    }
}

/// An input, a weight, a constant or a node's output. Each method but `name` appends nodes that take it first.
#[derive(Clone, Copy)]
pub struct Value<'w> {
    pub writer: &'w Writer,
    number: usize,
}

impl Value<'_> {
    pub fn name(&self) -> String {
        self.writer.state.borrow().names[self.number].clone()
    }

    pub fn apply(self, operator: &str) -> Self {
        self.node(operator, &[])
    }

    pub fn node(self, operator: &str, attributes: &[Message]) -> Self {
        self.writer.node(operator, &[self], attributes)
    }

    pub fn with(self, operator: &str, other: Self) -> Self {
        self.writer.apply(operator, &[self, other])
    }

    pub fn with_number(self, operator: &str, number: f32) -> Self {
        self.with(operator, self.writer.number(number))
    }

    pub fn cast(self, element: Element) -> Self {
        self.node("Cast", &[int("to", element as usize)])
    }

    /// `yes` where this holds, and `no` elsewhere.
    pub fn select(self, yes: Self, no: Self) -> Self {
        self.writer.apply("Where", &[self, yes, no])
    }
}
