//! An ONNX graph in the making. Values are known by their names, and each name is given once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::batch::Length;
use super::proto::{self, Element, File, Message, int};

pub struct Writer {
    pub file: File,
    /// The layer that new nodes are named after.
    pub layer: Arc<str>,
    /// The input whose first axis is the batch.
    first_input: String,
    batch_size: Option<String>,
    taken: HashSet<String>,
    constants: HashMap<(Vec<usize>, Element, Vec<u8>), String>,
}

impl Writer {
    /// Keeps the names of the inputs and outputs for them.
    pub fn new(inputs: &[String], outputs: &[String]) -> Self {
        Self {
            file: File::default(),
            layer: "".into(),
            first_input: inputs.first().cloned().unwrap_or_default(),
            batch_size: None,
            taken: inputs.iter().chain(outputs).cloned().collect(),
            constants: HashMap::new(),
        }
    }

    /// `wanted`, with a number after it if it is taken.
    pub fn claim(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_string();
        let mut copies = 1;
        while !self.taken.insert(name.clone()) {
            copies += 1;
            name = format!("{wanted}_{copies}");
        }
        name
    }

    /// Appends a node without attributes, and gives its output.
    pub fn apply(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.node(operator, inputs, &[])
    }

    /// Appends a node, and gives its output.
    pub fn node(&mut self, operator: &str, inputs: &[&str], attributes: &[Message]) -> String {
        let name = self.claim(&format!("{}/{operator}_{}", self.layer, self.file.nodes.len()));
        self.file.nodes.push(proto::node(operator, inputs, &name, attributes));
        name
    }

    /// An operator of `x` and a number.
    pub fn with_number(&mut self, operator: &str, x: &str, number: f32) -> String {
        let number = self.number(number);
        self.apply(operator, &[x, &number])
    }

    pub fn cast(&mut self, x: &str, element: Element) -> String {
        self.node("Cast", &[x], &[int("to", element as usize)])
    }

    pub fn expand(&mut self, x: &str, shape: &[Length]) -> String {
        let shape = self.lengths(shape);
        self.apply("Expand", &[x, &shape])
    }

    /// Equal constants are stored once.
    pub fn constant(&mut self, shape: &[usize], element: Element, bytes: &[u8]) -> String {
        let key = (shape.to_vec(), element, bytes.to_vec());
        if let Some(name) = self.constants.get(&key) {
            return name.clone();
        }
        let name = self.claim(&format!("constant_{}", self.constants.len()));
        self.file.tensors.push(proto::tensor(&name, shape, element, bytes));
        self.constants.insert(key, name.clone());
        name
    }

    /// A constant with no axes.
    pub fn number(&mut self, number: f32) -> String {
        self.constant(&[], Element::Float, &number.to_le_bytes())
    }

    pub fn integers(&mut self, shape: &[usize], values: impl IntoIterator<Item = i64>) -> String {
        let bytes: Vec<_> = values.into_iter().flat_map(i64::to_le_bytes).collect();
        self.constant(shape, Element::Int64, &bytes)
    }

    /// A constant list, for the operators that take their axes as an input.
    pub fn axes(&mut self, axes: &[usize]) -> String {
        self.integers(&[axes.len()], axes.iter().map(|&axis| axis as i64))
    }

    /// A list of lengths, worked out from the batch that the file is given.
    pub fn lengths(&mut self, lengths: &[Length]) -> String {
        let fixed = self.integers(&[lengths.len()], lengths.iter().map(|length| length.fixed));
        if !lengths.iter().any(|length| length.varies()) {
            return fixed;
        }
        let per_sample = self.integers(&[lengths.len()], lengths.iter().map(|length| length.per_sample));
        let batch_size = self.batch_size();
        let scaled = self.apply("Mul", &[&batch_size, &per_sample]);
        self.apply("Add", &[&scaled, &fixed])
    }

    fn batch_size(&mut self) -> String {
        let input = self.first_input.clone();
        let name = self.batch_size.take().unwrap_or_else(|| self.node("Shape", &[&input], &[int("end", 1)]));
        self.batch_size.insert(name).clone()
    }
}
