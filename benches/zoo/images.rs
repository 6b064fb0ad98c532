//! The convolutional networks of `peers/zoo.py`, layer for layer.

use tare::prelude::*;
use tare::{IntoModule, Result};

/// `body(x) + shortcut(x)`. An empty shortcut passes `x` on.
pub struct Residual {
    body: Sequential,
    shortcut: Sequential,
}

impl Residual {
    pub fn new(body: Sequential) -> Self {
        Self { body, shortcut: Sequential::new() }
    }
}

impl Module for Residual {
    parts!(body, shortcut);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.body.forward(x)? + self.shortcut.forward(x)?
    }
}

struct Relu6;

impl Module for Relu6 {
    parts!();

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.clamp(0.0, 6.0)
    }
}

pub fn first(layer: impl IntoModule) -> Sequential {
    Sequential::new().push(layer)
}

fn grouped_conv(inputs: usize, outputs: usize, size: usize, stride: usize, groups: usize) -> Sequential {
    let layer = Conv2d::new(inputs, outputs, size).stride(stride).padding(size / 2).groups(groups).bias(false);
    first(layer).push(BatchNorm::new(outputs))
}

pub fn conv(inputs: usize, outputs: usize, size: usize, stride: usize) -> Sequential {
    grouped_conv(inputs, outputs, size, stride, 1)
}

pub fn conv_relu(inputs: usize, outputs: usize) -> Sequential {
    conv(inputs, outputs, 3, 1).push(Relu)
}

pub fn classifier(layers: Sequential, width: usize) -> Model {
    Model::new(layers.push(GlobalAvgPool2d).push(Linear::new(width, 10)))
}

pub fn dropnet() -> Model {
    let features = first(Conv2d::new(1, 32, 3)).push(Relu).push(Conv2d::new(32, 64, 3)).push(Relu);
    let pooled = features.push(MaxPool2d::new(2)).push(Dropout::new(0.25)).push(Flatten);
    Model::new(pooled.push(Linear::new(9216, 128)).push(Relu).push(Dropout::new(0.5)).push(Linear::new(128, 10)))
}

pub fn vgg() -> Model {
    let mut layers = Sequential::new();
    for (inputs, outputs) in [(3, 64), (64, 128), (128, 256)] {
        layers = layers.push(conv_relu(inputs, outputs)).push(conv_relu(outputs, outputs)).push(MaxPool2d::new(2));
    }
    classifier(layers, 256)
}

pub fn resnet9() -> Model {
    let pair = |width| Residual::new(first(conv_relu(width, width)).push(conv_relu(width, width)));
    let halving = |inputs, outputs| conv_relu(inputs, outputs).push(MaxPool2d::new(2));
    let early = first(conv_relu(3, 64)).push(halving(64, 128)).push(pair(128));
    let late = early.push(halving(128, 256)).push(halving(256, 512)).push(pair(512));
    Model::new(late.push(MaxPool2d::new(4)).push(Flatten).push(Linear::new(512, 10)))
}

fn basic_blocks(mut layers: Sequential, mut inputs: usize, widths: &[usize]) -> Sequential {
    for &outputs in widths {
        let body = conv(inputs, outputs, 3, outputs / inputs).push(Relu).push(conv(outputs, outputs, 3, 1));
        let shortcut = if outputs == inputs { Sequential::new() } else { conv(inputs, outputs, 1, 2) };
        layers = layers.push(Residual { body, shortcut }).push(Relu);
        inputs = outputs;
    }
    layers
}

pub fn resnet20() -> Model {
    classifier(basic_blocks(conv_relu(3, 16), 16, &[16, 16, 16, 32, 32, 32, 64, 64, 64]), 64)
}

pub fn resnet18() -> Model {
    let stem = conv(3, 64, 7, 2).push(Relu).push(MaxPool2d::new(3).stride(2).padding(1));
    classifier(basic_blocks(stem, 64, &[64, 64, 128, 128, 256, 256, 512, 512]), 512)
}

pub fn mobilenet() -> Model {
    let mut layers = conv(3, 16, 3, 2).push(Relu6);
    let mut inputs = 16;
    for (outputs, stride) in [(24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1), (96, 1), (96, 1)] {
        let wide = 6 * inputs;
        let widened = conv(inputs, wide, 1, 1).push(Relu6);
        let body = widened.push(grouped_conv(wide, wide, 3, stride, wide)).push(Relu6).push(conv(wide, outputs, 1, 1));
        layers = if inputs == outputs { layers.push(Residual::new(body)) } else { layers.push(body) };
        inputs = outputs;
    }
    classifier(layers, 96)
}

/// One level of a U-Net: down, through the levels below, up, and joined with its input.
struct Level {
    detour: Sequential,
    join: Sequential,
}

impl Level {
    fn new(width: usize, below: impl IntoModule) -> Self {
        let down = first(MaxPool2d::new(2)).push(conv_relu(width, 2 * width));
        let up = ConvTranspose2d::new(2 * width, width, 2).stride(2);
        Self { detour: down.push(below).push(up), join: conv_relu(2 * width, width) }
    }
}

impl Module for Level {
    parts!(detour, join);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.join.forward(&Tensor::cat(&[x, &self.detour.forward(x)?], 1)?)
    }
}

pub fn unet() -> Model {
    let levels = Level::new(32, Level::new(64, Level::new(128, Sequential::new())));
    Model::new(conv_relu(3, 32).push(levels).push(Conv2d::new(32, 10, 1)))
}
