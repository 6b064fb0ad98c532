//! ResNet-18 (He, Zhang, Ren and Sun, 2015), under the names that timm and torchvision give its weights.

use tare_core::{Init, Param};

use super::architecture::Design;
use super::residual::Residual;
use crate::{BatchNorm, Conv2d, GlobalAvgPool2d, Linear, MaxPool2d, Relu, Sequential};

pub(super) const NAME: &str = "resnet18";

fn conv(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> Conv2d {
    let mut conv = Conv2d::new(inputs, outputs, kernel).stride(stride).padding(kernel / 2).bias(false);
    // Kaiming's normal distribution by fan-out, as in torchvision.
    conv.weight = Param::new(conv.weight.shape(), Init::Normal((2.0 / (outputs * kernel * kernel) as f32).sqrt()));
    conv
}

/// How the network and each of its blocks begin.
fn opening(conv: Conv2d) -> Sequential {
    let norm = BatchNorm::new(conv.weight.shape()[0]);
    Sequential::new().push_named("conv1", conv).push_named("bn1", norm).push_named("relu", Relu)
}

/// A stride of 2 comes with twice the channels.
fn block(width: usize, stride: usize) -> Residual {
    let body = opening(conv(width / stride, width, 3, stride));
    let body = body.push_named("conv2", conv(width, width, 3, 1)).push_named("bn2", BatchNorm::new(width));
    let downsample = || Sequential::new().push(conv(width / stride, width, 1, stride)).push(BatchNorm::new(width));
    let shortcut =
        if stride > 1 { Sequential::new().push_named("downsample", downsample()) } else { Sequential::new() };
    Residual { body, shortcut, relu: true }
}

pub(super) fn assemble(outputs: Option<usize>) -> (Design, Sequential) {
    let outputs = outputs.unwrap_or(1000);
    let stage = |width, stride| Sequential::new().push(block(width, stride)).push(block(width, 1));
    let layers = opening(conv(3, 64, 7, 2))
        .push_named("maxpool", MaxPool2d::new(3).stride(2).padding(1))
        .push_named("layer1", stage(64, 1))
        .push_named("layer2", stage(128, 2))
        .push_named("layer3", stage(256, 2))
        .push_named("layer4", stage(512, 2))
        .push_named("avgpool", GlobalAvgPool2d)
        .push_named("fc", Linear::new(512, outputs));
    let imagenet = [vec![0.485, 0.456, 0.406], vec![0.229, 0.224, 0.225]];
    (Design { input: vec![3, 224, 224], normalization: Some(imagenet), settings: NAME.into(), outputs }, layers)
}
