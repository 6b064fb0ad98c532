//! A wrong shape, an impossible argument or an index out of range is an error that names the layer.

use std::fmt::Debug;

use tare::prelude::*;
use tare::{InputShapes, Result};

use crate::pytorch::in_f32;

fn named(layer: impl Module) -> Model {
    Model::new(Sequential::new().push_named("culprit", layer))
}

fn ones(shape: &[usize]) -> Result<Tensor> {
    Tensor::ones(shape, Device::cpu())
}

#[track_caller]
fn assert_says(outcome: Result<impl Debug>, words: [&str; 2]) {
    let error = outcome.expect_err(words[1]).to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not all in: {error}");
}

#[test]
fn in_forward() -> Result<()> {
    let images = &[2, 4, 5, 6][..];
    let sequences = &[2, 4, 6][..];
    let mistakes = [
        (named(ConvTranspose2d::new(3, 4, 2)), images, "expects 3 input channels"),
        (named(ConvTranspose2d::new(4, 4, 2)), sequences, "[N, C, H, W]"),
        (named(ConvTranspose2d::new(4, 5, 2).groups(2)), images, "5 output channels"),
        (named(ConvTranspose2d::new(4, 4, 2).groups(0)), images, "0 groups"),
        (named(ConvTranspose2d::new(4, 4, 2).stride(0)), images, "stride"),
        (named(ConvTranspose2d::new(4, 4, 2).output_padding(1)), images, "output padding"),
        (named(Conv1d::new(4, 4, 3)), images, "[N, C, L]"),
        (named(Conv1d::new(3, 4, 3)), sequences, "expects 3 input channels"),
        (named(Conv1d::new(4, 4, 3).padding([1, 2])), sequences, "one number"),
        (named(Conv1d::new(4, 3, 3).groups(3)), sequences, "3 groups"),
        (named(MaxPool1d::new(7)), sequences, "does not fit"),
        (named(AvgPool1d::new(2).padding(2)), sequences, "padding"),
        (named(Upsample::new(2)), sequences, "[N, C, H, W]"),
        (named(Upsample::new(f64::NAN)), images, "6 pixels into 0"),
        (named(Upsample::new(1e30)), images, "2^24"),
        (named(Upsample::to_size([0, 3])), images, "5 pixels into 0"),
        (named(Upsample::new(2).align_corners(true)), images, "bilinear"),
        (named(GroupNorm::new(2, 6)), images, "[N, 6, ..]"),
        (named(GroupNorm::new(3, 4)), images, "3 groups"),
        (named(GroupNorm::new(0, 4)), images, "0 groups"),
        (named(RmsNorm::new([5])), images, "normalises [5]"),
        (named(RmsNorm::new([6]).eps(-1.0)), images, "eps"),
        (named(MultiheadAttention::new(4, 2)), sequences, "[N, L, 4]"),
        (named(MultiheadAttention::new(6, 4)), sequences, "4 heads"),
        (named(MultiheadAttention::new(6, 0)), sequences, "0 heads"),
        (named(MultiheadAttention::new(6, 2).dropout(2.0)), sequences, "probability"),
        (named(Lstm::new(4, 3)), sequences, "[N, L, 4]"),
        (named(Lstm::new(6, 0)), sequences, "length 0"),
        (named(Lstm::new(6, usize::MAX)), sequences, "too large"),
        (named(Lstm::new(6, 3).num_layers(0)), sequences, "number of layers"),
        (named(Gru::new(6, 3).num_layers(usize::MAX)), sequences, "number of layers"),
        (named(Gru::new(6, 3).dropout(-0.1)), sequences, "probability"),
    ];
    for (model, shape, words) in mistakes {
        let x = ones(shape)?;
        assert_says(model.forward(&x), ["layer culprit", words]);
        assert_says(Step::new(&[&x], |x| Ok([model.forward(&x[0])?])), ["layer culprit", words]);
    }
    Ok(())
}

struct Decoder {
    memory: Lstm,
    attention: MultiheadAttention,
}

impl Module for Decoder {
    parts!(memory, attention);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attention.forward(&self.memory.forward(x)?)
    }
}

#[test]
fn in_other_methods() -> Result<()> {
    let model = Model::new(Decoder { memory: Lstm::new(6, 6), attention: MultiheadAttention::new(6, 2) });
    let Decoder { memory, attention } = model.module()?;
    let x = ones(&[2, 4, 6])?;
    let state = [ones(&[1, 2, 6])?, ones(&[1, 1, 6])?];
    assert_says(memory.forward_with_state(&x, Some(&state)), ["layer memory", "[1, 2, 6], not [1, 1, 6]"]);
    let plain = AttentionOptions::default;
    assert_says(attention.attend(&x, &x, &ones(&[2, 5, 6])?, plain()), ["layer attention", "[2, 5, 6]"]);
    for (options, words) in [
        (plain().allowed(&ones(&[2, 4, 4])?), "ambiguous"),
        (plain().additive_mask(&ones(&[4, 5])?), "[4, 5]"),
        (plain().key_padding_mask(&ones(&[4])?), "key padding"),
        (plain().dropout(0.1), "on the layer"),
    ] {
        assert_says(attention.attend(&x, &x, &x, options), ["layer attention", words]);
    }
    Ok(())
}

/// Picks from a table of five.
struct Picker;

impl Module for Picker {
    parts!();

    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        ones(&[2, 5])?.index_select(1, indices)
    }
}

#[test]
fn in_indices() -> Result<()> {
    let model = named(Picker);
    let indices = |last| Tensor::from_indices(&[0, last], &[2], Device::cpu());
    let words = ["culprit", "index 5"];
    assert_says(model.forward(&indices(5)?), words);
    assert_says(Step::new(InputShapes::new(), |_| Ok([model.forward(&indices(5)?)?])), words);
    let mut step = in_f32(Device::cpu()).build(&[indices(0)?], |x| Ok([model.forward(&x[0])?]))?;
    step.run(&[indices(4)?])?;
    assert_says(step.run(&[indices(5)?]), words);
    Ok(())
}

#[test]
fn of_two_tables_alike_the_right_one_is_named() -> Result<()> {
    let models = ["first", "second"].map(|label| named(Picker).labelled(label));
    let indices = |values: [u32; 2]| Tensor::from_indices(&values, &[2], Device::cpu());
    let mut step = in_f32(Device::cpu()).build(&[indices([0, 0])?], |x| {
        x[0].chunk(2, 0)?.iter().zip(&models).map(|(half, model)| model.forward(half)).collect::<Result<Vec<_>>>()
    })?;
    assert_says(step.run(&[indices([5, 0])?]), ["first.culprit", "index 5"]);
    assert_says(step.run(&[indices([0, 5])?]), ["second.culprit", "index 5"]);
    Ok(())
}
