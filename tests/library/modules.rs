//! Layers, names, and running at once.

use tare::prelude::*;
use tare::{ErrorKind, Result};

use crate::support::*;

struct Gate {
    inner: Linear,
    squash: Sigmoid,
    scale: Param,
}

impl Module for Gate {
    parts!(inner, squash, scale);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (x * self.squash.forward(&self.inner.forward(x)?)?)? * self.scale.on(x.device())?
    }
}

struct Net {
    stem: Sequential,
    gates: Vec<Gate>,
    unused: Option<Linear>,
    head: Box<dyn Module>,
}

impl Module for Net {
    parts!(stem, gates, unused, head);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.gates.iter().try_fold(self.stem.forward(x)?, |x, gate| gate.call(&x))?)
    }
}

fn net(gate_outputs: usize, head_inputs: usize) -> Model {
    let (inner, scale) = (Linear::new(4, gate_outputs).bias(false), Param::new(&[4], Init::Constant(2.0)));
    Model::new(Net {
        stem: Sequential::new().push(Linear::new(6, 4)).push(Relu).push_named("again", Relu),
        gates: vec![Gate { inner, squash: Sigmoid, scale }],
        unused: None,
        head: Box::new(Linear::new(head_inputs, 3)),
    })
}

#[test]
fn parts_appear_by_name_in_the_report() -> Result<()> {
    let report = trainer(net(4, 4), sgd(), Device::cpu()).plan(&images(8, 0, &[6])?)?;
    let rows: Vec<_> =
        report.layers.iter().map(|layer| format!("{} {} {}", layer.name, layer.kind, layer.parameter_bytes)).collect();
    let expected = [
        "stem.0 linear 112",
        "stem.1 relu 0",
        "stem.again relu 0",
        "gates.0 Gate 16",
        "gates.0.inner linear 64",
        "gates.0.squash sigmoid 0",
        "head linear 60",
    ];
    assert_eq!(rows, expected);
    assert_eq!(report.layers[1].fused_into.as_deref(), Some("stem.0"));
    Ok(())
}

#[test]
fn a_shape_mistake_names_the_layer_and_both_shapes() -> Result<()> {
    let (data, x) = (images(8, 0, &[6])?, Tensor::ones(&[8, 6], Device::cpu())?);
    for (model, words) in
        [(net(4, 5), ["head (linear)", "[3, 5]", "[8, 4]"]), (net(2, 4), ["gates.0 (Gate)", "[8, 2]", "[8, 4]"])]
    {
        assert_refused(model.forward(&x), ErrorKind::Shape, &words);
        assert_refused(trainer(model, sgd(), Device::cuda(0)).fit(&data, 1), ErrorKind::Shape, &words);
    }
    let regression = Dataset::new(Values::from(vec![0f32; 48]).with_shape([8, 6]), vec![0f32; 8])?;
    assert_refused(
        trainer(net(4, 4), sgd(), Device::cpu()).plan(&regression),
        ErrorKind::Shape,
        &["loss", "[8, 3]", "[8]"],
    );
    Ok(())
}

#[test]
fn bad_arguments_name_their_layer() -> Result<()> {
    let x = Tensor::ones(&[2, 4, 5, 5], Device::cpu())?;
    let run = |layer: Box<dyn Module>| Model::new(Sequential::new().push(layer)).forward(&x);
    assert_refused(run(Box::new(Conv2d::new(4, 6, 3).groups(3))), ErrorKind::Invalid, &["0 (conv2d)", "3 groups"]);
    assert_refused(run(Box::new(Conv2d::new(4, 6, 3).groups(0))), ErrorKind::Invalid, &["0 groups"]);
    assert_refused(run(Box::new(Conv2d::new(4, 6, 3).stride(0))), ErrorKind::Invalid, &["stride"]);
    assert_refused(run(Box::new(Dropout::new(1.5))), ErrorKind::Invalid, &["0 (dropout)", "1.5"]);
    assert_refused(run(Box::new(BatchNorm::new(4).eps(-1.0))), ErrorKind::Invalid, &["eps"]);
    assert_refused(run(Box::new(LayerNorm::new([4]))), ErrorKind::Shape, &["[4]", "[2, 4, 5, 5]"]);
    assert_refused(run(Box::new(Embedding::new(4, 2))), ErrorKind::Shape, &["0 (embedding)", "indices"]);
    assert_refused(net(4, 4).normalize(&[0.5], &[0.0]), ErrorKind::Invalid, &["std"]);
    assert_refused(net(4, 4).normalize(&[0.5; 3], &[1.0; 3])?.forward(&x), ErrorKind::Shape, &["4 channels"]);
    Ok(())
}

#[test]
fn mistakes_in_a_module_are_caught_when_it_is_planned() -> Result<()> {
    struct Forgetful(Linear, Linear);
    impl Module for Forgetful {
        parts!(0);
        fn forward(&self, x: &Tensor) -> Result<Tensor> {
            self.1.forward(&self.0.forward(x)?)
        }
    }
    let data = images(8, 0, &[6])?;
    let plan = |model: Model| trainer(model, sgd(), Device::cpu()).plan(&data);
    assert_refused(
        plan(Forgetful(Linear::new(6, 4), Linear::new(4, 3)).into()),
        ErrorKind::Invalid,
        &["[3, 4]", "parts!"],
    );
    assert_refused(plan(Lambda(|x| x * x.sum_all()?.item()?).into()), ErrorKind::Invalid, &["no values", "item"]);
    let frozen = net(4, 4);
    frozen.freeze("")?;
    assert_refused(plan(frozen), ErrorKind::Invalid, &["train"]);
    Ok(())
}

#[test]
fn freezing_goes_by_whole_names() -> Result<()> {
    let model = Model::new((0..11).fold(Sequential::new(), |layers, _| layers.push(Linear::new(2, 2))));
    model.freeze("1")?;
    model.freeze("3")?;
    model.unfreeze("3.weight")?;
    let frozen = model.named_parameters().into_iter().filter(|(_, value)| !value.is_trainable()).map(|(name, _)| name);
    assert_eq!(frozen.collect::<Vec<_>>(), ["1.weight", "1.bias", "3.bias"]);
    assert_refused(model.freeze("11"), ErrorKind::Invalid, &["'11'"]);
    Ok(())
}

#[test]
fn weights_come_from_the_seed_and_the_name_within_pytorchs_bounds() -> Result<()> {
    let draw = |seed, first: usize| -> Result<Vec<f32>> {
        let conv = Conv2d::new(8, 50, [3, 2]).groups(2);
        let _named = Model::new(Sequential::new().push(Linear::new(first, 2)).push(conv.clone())).seed(seed);
        conv.weight.to_vec()
    };
    assert!(draw(1, 2)? == draw(1, 30)? && draw(1, 2)? != draw(2, 2)?);
    let (largest, bound) = (draw(1, 2)?.into_iter().map(f32::abs).fold(0.0, f32::max), 24f32.sqrt().recip());
    assert!((0.99 * bound..=bound).contains(&largest));
    Ok(())
}

fn batch_norm_keeps_its_two_variances_apart(device: Device) -> Result<()> {
    let data = Dataset::new(Values::from(vec![1f32, 3.0]).with_shape([2, 1]), vec![0f32; 2])?;
    let x = Tensor::new(&[1.0, 3.0], &[2, 1], device)?;
    let [at_once, planned] = [(); 2].map(|()| Model::new(BatchNorm::new(1)));
    at_once.forward(&x)?;
    trainer(&planned, Sgd::new(0.0), device).fit(&data, 1)?;
    for model in [at_once, planned] {
        model.eval();
        assert_close("outputs", &model.forward(&x)?.to_vec()?, &[0.762767, 2.669683], 1e-6);
        assert_close("state", &weights(&model)?, &[1.0, 0.0, 0.2, 1.1, 1.0], 1e-6);
    }
    Ok(())
}

fn a_part_that_is_kept_in_eval_keeps_its_statistics(device: Device) -> Result<()> {
    let model = Model::new(Sequential::new().push(BatchNorm::new(6)).push(BatchNorm::new(6)));
    model.keep_in_eval("0")?;
    trainer(&model, sgd(), device).fit(&images(8, 0, &[6])?, 2)?;
    let buffers = model.named_buffers();
    assert_eq!([buffers[0].1.to_vec()?, buffers[5].1.to_vec()?], [vec![0.0; 6], vec![2.0]]);
    Ok(())
}

fn adams_epsilon_is_outside_the_root(device: Device) -> Result<()> {
    let loss = Loss::custom(|output, _| output.mean_all()? * 1e-8);
    let [at_once, planned] = [(); 2].map(|()| Linear::new(1, 1).bias(false));
    [&at_once, &planned].iter().try_for_each(|layer| layer.weight.set(vec![0.0]))?;
    let x = Tensor::ones(&[1, 1], device)?;
    loss.compute(&at_once.forward(&x)?, &x)?.backward()?;
    Adam::new(0.1).step([at_once.weight.clone()])?;
    let data = Dataset::new(Values::from(1f32).with_shape([1, 1]), vec![0f32])?;
    trainer(planned.clone(), Adam::new(0.1), device).loss(loss).fit(&data, 1)?;
    assert_close("weights", &[at_once.weight.to_vec()?, planned.weight.to_vec()?].concat(), &[-0.05; 2], 1e-6);
    Ok(())
}

fn every_layer_passes_gradients_back(device: Device) -> Result<()> {
    let layers: [(Box<dyn Module>, usize); 15] = [
        (Box::new(Conv2d::new(2, 2, 3)), 8),
        (Box::new(Linear::new(4, 4)), 32),
        (Box::new(MaxPool2d::new(2)), 8),
        (Box::new(AvgPool2d::new(2)), 8),
        (Box::new(GlobalAvgPool2d), 2),
        (Box::new(BatchNorm::new(2)), 32),
        (Box::new(LayerNorm::new([4, 4])), 32),
        (Box::new(Dropout::new(0.5)), 32),
        (Box::new(Flatten), 32),
        (Box::new(Relu), 32),
        (Box::new(LeakyRelu::new(0.2)), 32),
        (Box::new(Gelu), 32),
        (Box::new(Silu), 32),
        (Box::new(Tanh), 32),
        (Box::new(Sigmoid), 32),
    ];
    let (inputs, labels) = (noise(3, &[4, 6])?, [0, 1, 2, 0]);
    let data = Dataset::new(Values::from(inputs.clone()).with_shape([4, 6]), labels.to_vec())?;
    for (layer, width) in layers {
        let (kind, first) = (layer.kind(), Linear::new(6, 32));
        let to_images = Lambda(|x| x.reshape(&[x.shape()[0], 2, 4, 4]));
        let model = Sequential::new().push(first.clone()).push(to_images).push(layer).push(Flatten);
        let model = Model::new(model.push(Linear::new(width, 3)));
        let logits = model.forward(&Tensor::new(&inputs, &[4, 6], device)?)?;
        logits.cross_entropy(&Tensor::from_indices(&labels, &[4], device)?, 0.0)?.backward()?;
        let (before, gradient) = (first.weight.to_vec()?, first.weight.grad().expect(kind).to_vec()?);
        assert!(gradient.iter().any(|value| value.abs() > 1e-4), "{kind}");

        trainer(model, Sgd::new(1.0), device).fit(&data, 1)?;
        let step: Vec<_> = before.iter().zip(first.weight.to_vec()?).map(|(before, after)| before - after).collect();
        match kind {
            "dropout" => assert!(step.iter().any(|value| value.abs() > 1e-4)),
            _ => assert_close(kind, &step, &gradient, 1e-5),
        }
    }
    Ok(())
}

fn cross_entropy_takes_a_label_for_each_place(device: Device) -> Result<()> {
    let logits = Tensor::new(&[0.0, 3f32.ln(), 3f32.ln(), 0.0], &[1, 2, 2], device)?;
    let loss = Loss::cross_entropy().compute(&logits, &Tensor::from_indices(&[1, 1], &[1, 2], device)?)?;
    assert_close("loss", &loss.to_vec()?, &[-(0.75f32.ln() + 0.25f32.ln()) / 2.0], 1e-6);
    Ok(())
}

fn binary_cross_entropy_survives_large_logits(device: Device) -> Result<()> {
    let logits = Tensor::new(&[1000.0, -1000.0], &[2], device)?.requires_grad()?;
    let loss = Loss::bce_with_logits().compute(&logits, &Tensor::zeros(&[2], device)?)?;
    loss.backward()?;
    assert_eq!((loss.item()?, logits.grad().unwrap().to_vec()?), (500.0, vec![0.5, 0.0]));
    Ok(())
}

on_each_device!(
    batch_norm_keeps_its_two_variances_apart,
    a_part_that_is_kept_in_eval_keeps_its_statistics,
    adams_epsilon_is_outside_the_root,
    every_layer_passes_gradients_back,
    cross_entropy_takes_a_label_for_each_place,
    binary_cross_entropy_survives_large_logits,
);
