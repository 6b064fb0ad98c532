//! ResNet-18 (He, Zhang, Ren and Sun, 2015), under the names that timm and torchvision give its weights.

use tare_core::{ConvOptions, Init, PoolOptions};

use super::architecture::{Architecture, Layer, Part};

const NORM: Layer = Layer::BatchNorm { eps: 1e-5, momentum: 0.1 };

fn named<'a>(layers: impl IntoIterator<Item = (&'a str, Layer)>) -> Vec<Part> {
    layers.into_iter().map(|(name, layer)| Part { name: name.into(), layer, line: None }).collect()
}

fn conv(outputs: usize, kernel: usize, stride: usize) -> Layer {
    let options = ConvOptions::default().stride(stride).padding(kernel / 2);
    // Kaiming's normal distribution by fan-out, as in torchvision.
    let init = Some(Init::Normal((2.0 / (outputs * kernel * kernel) as f32).sqrt()));
    Layer::Conv2d { outputs, kernel: [kernel; 2], options, bias: false, init }
}

fn block(width: usize, stride: usize) -> Layer {
    let first = conv(width, 3, stride);
    let second = conv(width, 3, 1);
    let body = named([("conv1", first), ("bn1", NORM), ("relu", Layer::Relu), ("conv2", second), ("bn2", NORM)]);
    let downsample = Layer::Group(named([("0", conv(width, 1, stride)), ("1", NORM)]));
    Layer::Residual { body, shortcut: named((stride > 1).then_some(("downsample", downsample))), relu: true }
}

pub(super) fn resnet18() -> Architecture {
    let stage = |width, stride| Layer::Group(named([("0", block(width, stride)), ("1", block(width, 1))]));
    let parts = named([
        ("conv1", conv(64, 7, 2)),
        ("bn1", NORM),
        ("relu", Layer::Relu),
        ("maxpool", Layer::MaxPool2d(PoolOptions::new(3).stride(2).padding(1))),
        ("layer1", stage(64, 1)),
        ("layer2", stage(128, 2)),
        ("layer3", stage(256, 2)),
        ("layer4", stage(512, 2)),
        ("avgpool", Layer::GlobalAvgPool2d),
        ("fc", Layer::Linear { outputs: 1000, bias: true }),
    ]);
    let imagenet = [vec![0.485, 0.456, 0.406], vec![0.229, 0.224, 0.225]];
    Architecture { source: "resnet18".into(), input: vec![3, 224, 224], normalization: Some(imagenet), parts }
}
