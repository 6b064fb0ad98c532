//! Reads an ONNX file and runs it, by the operators' specification, with tare's tensors for the arithmetic. Integers
//! and truth values are held as floats.

use std::collections::HashMap;
use std::path::Path;

use tare::{ConvOptions, Device, PoolOptions, Result, Tensor};

/// A protobuf message, as its fields' numbers, each with an integer or with bytes.
pub struct Message(Vec<(u64, i64, Vec<u8>)>);

fn varint(bytes: &mut &[u8]) -> u64 {
    let len = 1 + bytes.iter().position(|&byte| byte < 0x80).unwrap();
    bytes.split_off(..len).unwrap().iter().rev().fold(0, |value, &byte| value << 7 | u64::from(byte & 0x7f))
}

impl Message {
    pub fn read(path: &Path) -> Self {
        Self::parse(&std::fs::read(path).unwrap())
    }

    fn parse(mut bytes: &[u8]) -> Self {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = varint(&mut bytes);
            let value = if key & 7 == 5 { 4 } else { varint(&mut bytes) };
            let len = if key & 7 == 0 { 0 } else { value as usize };
            fields.push((key >> 3, value as i64, bytes.split_off(..len).unwrap().to_vec()));
        }
        Self(fields)
    }

    fn ints(&self, field: u64) -> Vec<usize> {
        self.0.iter().filter(|it| it.0 == field).map(|it| it.1 as usize).collect()
    }

    fn bytes(&self, field: u64) -> Vec<&[u8]> {
        self.0.iter().filter(|it| it.0 == field).map(|it| &it.2[..]).collect()
    }

    fn texts(&self, field: u64) -> Vec<String> {
        self.bytes(field).into_iter().map(|bytes| String::from_utf8(bytes.into()).unwrap()).collect()
    }

    fn text(&self, field: u64) -> String {
        self.texts(field).remove(0)
    }

    fn all(&self, field: u64) -> Vec<Self> {
        self.bytes(field).into_iter().map(Self::parse).collect()
    }

    fn one(&self, field: u64) -> Self {
        self.all(field).remove(0)
    }

    /// The inputs, then the outputs, each such as `input: int64[N, 4]`.
    pub fn ports(&self) -> Vec<String> {
        let graph = self.one(7);
        let describe = |port: Self| {
            let tensor = port.one(2).one(1);
            let element = if tensor.ints(1) == [7] { "int64" } else { "float" };
            let axis = |axis: &Self| axis.ints(1).first().map_or_else(|| axis.text(2), usize::to_string);
            let axes: Vec<_> = tensor.one(2).all(1).iter().map(axis).collect();
            format!("{}: {element}[{}]", port.text(1), axes.join(", "))
        };
        graph.all(11).into_iter().chain(graph.all(12)).map(describe).collect()
    }

    pub fn weight_names(&self) -> Vec<String> {
        let names = self.one(7).all(5).into_iter().map(|tensor| tensor.text(8));
        names.filter(|name| !name.starts_with("constant_")).collect()
    }

    pub fn metadata(&self) -> HashMap<String, String> {
        self.all(14).iter().map(|entry| (entry.text(1), entry.text(2))).collect()
    }

    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let graph = self.one(7);
        let mut values = HashMap::new();
        let mut define = |name: String, value| assert!(values.insert(name, value).is_none(), "a name is given twice");
        for (port, input) in graph.all(11).iter().zip(inputs) {
            define(port.text(1), input.to_f32()?);
        }
        for stored in graph.all(5) {
            let bytes = stored.bytes(9)[0];
            let numbers: Vec<f32> = match stored.ints(2)[0] {
                7 => bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word) as f32).collect(),
                _ => bytemuck::pod_collect_to_vec(bytes),
            };
            define(stored.text(8), Tensor::new(&numbers, &stored.ints(1), Device::cpu()).or_else(no_lengths)?);
        }
        for node in graph.all(1) {
            let inputs: Vec<_> = node.texts(1).iter().map(|name| &values[name]).collect();
            let output = Node(&node).apply(&inputs)?;
            assert!(values.insert(node.text(2), output).is_none(), "a name is given twice");
        }
        Ok(graph.all(12).iter().map(|port| values[&port.text(1)].clone()).collect())
    }
}

/// tare has no empty tensors, so NaN stands for the shape of a single number.
fn no_lengths(_: tare::Error) -> Result<Tensor> {
    Tensor::full(f32::NAN, &[], Device::cpu())
}

fn list(tensor: &Tensor) -> Vec<isize> {
    tensor.to_vec().unwrap().into_iter().filter(|value| !value.is_nan()).map(|value| value as isize).collect()
}

fn sizes(tensor: &Tensor) -> Vec<usize> {
    list(tensor).into_iter().map(|size| size.try_into().unwrap()).collect()
}

fn each(x: &Tensor, function: impl Fn(f32) -> f32) -> Result<Tensor> {
    Tensor::new(&x.to_vec()?.into_iter().map(function).collect::<Vec<_>>(), x.shape(), x.device())
}

/// By Simpson's rule.
fn erf(x: f32) -> f32 {
    let step = f64::from(x.clamp(-5.0, 5.0)) / 100.0;
    let density = |place: i32| (-(f64::from(place) * step).powi(2)).exp();
    let sum: f64 = (1..100).step_by(2).map(|at| density(at - 1) + 4.0 * density(at) + density(at + 1)).sum();
    (sum * step / 3.0 * std::f64::consts::FRAC_2_SQRT_PI) as f32
}

/// Images with `[above, left, below, right]` more of `value`.
fn padded(x: &Tensor, pads: &[usize], value: f32) -> Result<Tensor> {
    let mut x = x.clone();
    for (side, &len) in pads.iter().enumerate().filter(|(_, len)| **len > 0) {
        let axis = 2 + side % 2;
        let mut shape = x.shape().to_vec();
        shape[axis] = len;
        let margin = Tensor::full(value, &shape, x.device())?;
        x = Tensor::cat(&if side < 2 { [&margin, &x] } else { [&x, &margin] }, axis as isize)?;
    }
    Ok(x)
}

struct Node<'a>(&'a Message);

impl Node<'_> {
    fn attribute(&self, name: &str) -> Option<Message> {
        self.0.all(5).into_iter().find(|attribute| attribute.text(1) == name)
    }

    fn int(&self, name: &str) -> usize {
        self.attribute(name).unwrap().ints(3)[0]
    }

    fn ints(&self, name: &str) -> Vec<usize> {
        self.attribute(name).unwrap().ints(8)
    }

    fn pair(&self, name: &str) -> [usize; 2] {
        self.ints(name).try_into().unwrap()
    }

    fn axes(&self, name: &str) -> Vec<isize> {
        self.ints(name).into_iter().map(|axis| axis as isize).collect()
    }

    fn float(&self, name: &str) -> f32 {
        bytemuck::pod_read_unaligned(self.attribute(name).unwrap().bytes(2)[0])
    }

    fn apply(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let axis = || self.int("axis") as isize;
        let pool = || PoolOptions::new(self.pair("kernel_shape")).stride(self.pair("strides"));
        let conv = || {
            let options = ConvOptions::default().stride(self.pair("strides")).dilation(self.pair("dilations"));
            options.groups(self.int("group"))
        };
        match (self.0.text(4).as_str(), inputs) {
            ("Identity", &[x]) => Ok(x.clone()),
            ("Cast", &[x]) if self.int("to") == 1 => Ok(x.clone()),
            ("Cast", &[x]) if self.int("to") == 7 => each(x, f32::trunc),
            ("Shape", &[x]) if self.int("end") == 1 => Tensor::full(x.shape()[0] as f32, &[1], x.device()),
            ("Abs", &[x]) => x.abs(),
            ("Exp", &[x]) => x.exp(),
            ("Log", &[x]) => x.log(),
            ("Sqrt", &[x]) => x.sqrt(),
            ("Sin", &[x]) => x.sin(),
            ("Cos", &[x]) => x.cos(),
            ("Tanh", &[x]) => x.tanh(),
            ("Sigmoid", &[x]) => x.sigmoid(),
            ("Softplus", &[x]) => x.softplus(),
            ("Relu", &[x]) => x.relu(),
            ("IsNaN", &[x]) => each(x, |value| value.is_nan().into()),
            ("Erf", &[x]) => each(x, erf),
            ("LeakyRelu", &[x]) => x.leaky_relu(self.float("alpha")),
            ("Pow", &[x, exponent]) => x.pow(exponent.item()?),
            ("Clip", &[x, low, high]) => x.clamp(low.item()?, high.item()?),
            ("Add", &[a, b]) => a + b,
            ("Sub", &[a, b]) => a - b,
            ("Mul", &[a, b]) => a * b,
            ("Div", &[a, b]) => a / b,
            ("Max", &[a, b]) => a.maximum(b),
            ("Min", &[a, b]) => a.minimum(b),
            ("Equal", &[a, b]) => a.equal(b),
            ("Greater", &[a, b]) | ("Less", &[b, a]) => a.greater(b),
            ("Where", &[test, yes, no]) => test.where_cond(yes, no),
            ("Reshape", &[x, shape]) => {
                let shape = list(shape);
                let inferred = x.shape().iter().product::<usize>() / shape.iter().product::<isize>().unsigned_abs();
                x.reshape(&shape.iter().map(|&len| len.try_into().unwrap_or(inferred)).collect::<Vec<_>>())
            }
            ("Expand", &[x, shape]) => x.expand(&sizes(shape)),
            ("Transpose", &[x]) => x.permute(&self.axes("perm")),
            ("Slice", &[x, start, end, axis]) => {
                x.narrow(list(axis)[0], sizes(start)[0], sizes(end)[0] - sizes(start)[0])
            }
            ("Pad", &[x, pads]) => {
                let [0, 0, above, left, 0, 0, below, right] = sizes(pads)[..] else { panic!("only images are padded") };
                padded(x, &[above, left, below, right], 0.0)
            }
            ("Concat", _) => Tensor::cat(inputs, axis()),
            ("ReduceSum", &[x, axes]) => x.sum(&list(axes), true),
            ("ReduceMean", &[x]) if self.attribute("axes").is_none() && self.int("keepdims") == 0 => x.mean_all(),
            ("ReduceMean", &[x]) => x.mean(&self.axes("axes"), true),
            ("ReduceMax", &[x]) => x.max(&self.axes("axes"), true),
            ("ArgMax", &[x]) => x.argmax(axis())?.unsqueeze(axis())?.to_f32(),
            ("Softmax", &[x]) => x.softmax(axis()),
            ("LogSoftmax", &[x]) => x.log_softmax(axis()),
            ("MatMul", &[a, b]) => a.matmul(b),
            ("Gemm", &[x, weight, ..]) if self.int("transB") == 1 => x.linear(weight, inputs.get(2).copied()),
            ("Conv", &[x, weight, ..]) => {
                padded(x, &self.ints("pads"), 0.0)?.conv2d(weight, inputs.get(2).copied(), conv())
            }
            ("ConvTranspose", &[x, weight]) if self.ints("pads")[..2] == self.ints("pads")[2..] => {
                let pads = self.ints("pads");
                x.conv_transpose2d(weight, None, conv().padding([pads[0], pads[1]]), self.pair("output_padding"))
            }
            ("MaxPool", &[x]) => padded(x, &self.ints("pads"), f32::MIN)?.max_pool2d(pool()),
            ("AveragePool", &[x]) if self.int("count_include_pad") == 1 => {
                padded(x, &self.ints("pads"), 0.0)?.avg_pool2d(pool())
            }
            ("BatchNormalization", &[x, weight, bias, mean, variance]) => {
                let scaled = ((x.transpose(1, -1)? - mean)? / (variance + self.float("epsilon"))?.sqrt()?)?;
                ((scaled * weight)? + bias)?.transpose(1, -1)
            }
            ("Gather", &[table, indices]) if self.attribute("axis").is_none() => table.embedding(&indices.to_u32()?),
            ("Gather", &[x, list]) => x.index_select(axis(), &list.to_u32()?),
            ("GatherElements", &[x, indices]) => x.gather(axis(), &indices.to_u32()?),
            (operator, _) => panic!("{operator} of {} inputs is not known here", inputs.len()),
        }
    }
}
