//! Networks of the zoo's kinds with other shapes and habits, which show whether its figures carry over.

use tare::Result;
use tare::prelude::*;

use crate::images::{Residual, classifier, conv, conv_relu, first};
use crate::text::{CHARACTERS, Rows};

/// Its branches side by side, along the channels. An empty one passes `x` on.
struct Branches {
    branches: Vec<Sequential>,
}

impl Module for Branches {
    parts!(branches);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let outputs = self.branches.iter().map(|branch| branch.forward(x)).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&outputs.iter().collect::<Vec<_>>(), 1)
    }
}

pub fn convmixer() -> Model {
    let activated = |layer: Conv2d| first(layer).push(Gelu).push(BatchNorm::new(128));
    let mut layers = activated(Conv2d::new(3, 128, 2).stride(2));
    for _ in 0..4 {
        let depthwise = activated(Conv2d::new(128, 128, 7).padding(3).groups(128));
        layers = layers.push(Residual::new(depthwise)).push(activated(Conv2d::new(128, 128, 1)));
    }
    classifier(layers, 128)
}

pub fn inception() -> Model {
    let unit = |inputs, outputs, size| conv(inputs, outputs, size, 1).push(Relu);
    let pool = |stride| MaxPool2d::new(3).stride(stride).padding(1);
    let block = |inputs, width| {
        let narrowed = |size| unit(inputs, width / 2, 1).push(unit(width / 2, width, size));
        let pooled = first(pool(1)).push(unit(inputs, width, 1));
        Branches { branches: vec![unit(inputs, width, 1), narrowed(3), narrowed(5), pooled] }
    };
    let early = conv_relu(3, 48).push(block(48, 24)).push(pool(2)).push(block(96, 40));
    classifier(early.push(pool(2)).push(block(160, 56)), 224)
}

pub fn densenet() -> Model {
    let unit = |inputs, outputs, size| {
        first(BatchNorm::new(inputs)).push(Relu).push(Conv2d::new(inputs, outputs, size).padding(size / 2).bias(false))
    };
    let (mut layers, mut width) = (first(Conv2d::new(3, 24, 3).padding(1)), 24);
    for _ in 0..3 {
        for _ in 0..4 {
            let grown = unit(width, 48, 1).push(unit(48, 12, 3));
            layers = layers.push(Branches { branches: vec![Sequential::new(), grown] });
            width += 12;
        }
        layers = layers.push(unit(width, width / 2, 1)).push(AvgPool2d::new(2));
        width /= 2;
    }
    classifier(layers, width)
}

const WIDTH: usize = 96;

/// Attention with three heads, written from products and a softmax.
struct Attention {
    qkv: Linear,
    out: Linear,
}

impl Module for Attention {
    parts!(qkv, out);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let heads = |part: Tensor| part.reshape(&[x.shape()[0], x.shape()[1], 3, WIDTH / 3])?.transpose(1, 2);
        let qkv = self.qkv.forward(x)?.chunk(3, 2)?.into_iter().map(heads).collect::<Result<Vec<_>>>()?;
        let scores = (qkv[0].matmul(&qkv[1].transpose(2, 3)?)? / ((WIDTH / 3) as f32).sqrt())?;
        self.out.forward(&scores.softmax(-1)?.matmul(&qkv[2])?.transpose(1, 2)?.flatten(2)?)
    }
}

struct Vit {
    patches: Conv2d,
    places: Param,
    body: Sequential,
    head: Linear,
}

impl Module for Vit {
    parts!(patches, places, body, head);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let tokens = (self.patches.forward(x)?.flatten(2)?.transpose(1, 2)? + self.places.on(x.device())?)?;
        self.head.forward(&self.body.forward(&tokens)?.mean(&[1], false)?)
    }
}

pub fn vit() -> Model {
    let normed = || first(LayerNorm::new([WIDTH]));
    let mut body = Sequential::new();
    for _ in 0..4 {
        let attention = Attention { qkv: Linear::new(WIDTH, 3 * WIDTH), out: Linear::new(WIDTH, WIDTH) };
        let dense = normed().push(Linear::new(WIDTH, 2 * WIDTH)).push(Gelu).push(Linear::new(2 * WIDTH, WIDTH));
        body = body.push(Residual::new(normed().push(attention))).push(Residual::new(dense));
    }
    let (patches, places) = (Conv2d::new(3, WIDTH, 4).stride(4), Param::new(&[64, WIDTH], Init::Normal(0.02)));
    Model::new(Vit { patches, places, body, head: Linear::new(WIDTH, 10) })
}

/// An LSTM written from tensor operations, a position at a time.
struct Cell {
    input: Linear,
    hidden: Linear,
}

impl Module for Cell {
    parts!(input, hidden);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let inputs = self.input.forward(x)?;
        let mut hidden = Tensor::zeros(&[x.shape()[0], 2 * WIDTH], x.device())?;
        let (mut memory, mut outputs) = (hidden.clone(), Vec::new());
        for place in 0..x.shape()[1] {
            let gates = (inputs.narrow(1, place, 1)?.squeeze(1)? + self.hidden.forward(&hidden)?)?.chunk(4, 1)?;
            memory = ((gates[1].sigmoid()? * memory)? + (gates[0].sigmoid()? * gates[2].tanh()?)?)?;
            hidden = (gates[3].sigmoid()? * memory.tanh()?)?;
            outputs.push(hidden.clone());
        }
        Tensor::stack(&outputs.iter().collect::<Vec<_>>(), 1)
    }
}

pub fn unrolled() -> Model {
    let cell = Cell { input: Linear::new(WIDTH, 8 * WIDTH), hidden: Linear::new(2 * WIDTH, 8 * WIDTH) };
    Model::new(first(Embedding::new(CHARACTERS, WIDTH)).push(cell).push(Linear::new(2 * WIDTH, CHARACTERS)).push(Rows))
}
