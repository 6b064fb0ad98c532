//! Ten steps of mixed models against PyTorch in float64. `tests/fixtures/make.py` has the same models.

use safetensors::SafeTensors;
use tare::prelude::*;
use tare::{Optimizer, Result};

use crate::fixture::Fixture;
use crate::support::{Inspect, assert_close, assert_kept_its_plan, trainer};

const BATCH: usize = 8;
const STEPS: usize = 10;
const EPOCHS: usize = 4;
const TOLERANCE: f32 = 5e-5;

struct Case {
    file: &'static [u8],
    model: Model,
    optimizer: Optimizer,
    rate: f64,
    schedule: Schedule,
    loss: Loss,
    /// Whether the inputs, and the targets, are whole numbers.
    indices: [bool; 2],
}

fn convolutional_case() -> Result<Case> {
    let layers = Sequential::new()
        .push(Conv2d::new(2, 4, 3).padding(1))
        .push(Relu)
        .push(MaxPool2d::new(2))
        .push(Conv2d::new(4, 6, [2, 3]).padding(Padding::Same).groups(2).bias(false))
        .push(BatchNorm::new(6))
        .push(LeakyRelu::default())
        .push(Conv2d::new(6, 6, 3).stride([1, 2]).padding(2).dilation(2))
        .push(Silu)
        .push(AvgPool2d::new(2).stride(1).padding(1))
        .push(MaxPool2d::new(3).stride(2).padding(1))
        .push(Flatten)
        .push(Linear::new(6 * 3 * 2, 5));
    Ok(Case {
        file: include_bytes!("../fixtures/convolutional.safetensors"),
        model: layers.into(),
        optimizer: Sgd::new(0.1).momentum(0.9).weight_decay(0.01).into(),
        rate: 0.1,
        schedule: Schedule::Cosine,
        loss: Loss::smoothed_cross_entropy(0.1),
        indices: [false, true],
    })
}

fn dense_case() -> Result<Case> {
    let layers = Sequential::new()
        .push(Linear::new(7, 12))
        .push(LayerNorm::new([12]))
        .push(Gelu)
        .push(Linear::new(12, 9).bias(false))
        .push(BatchNorm::new(9).eps(1e-3).momentum(0.3))
        .push(Tanh)
        .push(Linear::new(9, 3))
        .push(Sigmoid);
    Ok(Case {
        file: include_bytes!("../fixtures/dense.safetensors"),
        model: layers.into(),
        optimizer: AdamW::new(0.03).betas(0.8, 0.99).weight_decay(0.1).clip_grad_norm(0.1).into(),
        rate: 0.03,
        schedule: Schedule::OneCycle,
        loss: Loss::mse(),
        indices: [false, false],
    })
}

struct Attention {
    tokens: Embedding,
    places: Param,
    qkv: Linear,
    mix: Linear,
    again: Linear,
    frozen: Linear,
    head: Linear,
}

impl Module for Attention {
    parts!(tokens, places, qkv, mix, again, frozen, head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let x = (self.tokens.forward(ids)? + self.places.on(ids.device())?)?;
        let qkv = self.qkv.forward(&x)?;
        let [q, k, v] = [0, 6, 12].map(|start| qkv.narrow(-1, start, 6));
        let x = (x + (q?.matmul(&k?.transpose(1, 2)?)? * 0.4)?.softmax(-1)?.matmul(&v?)?)?;
        let x = self.again.forward(&self.mix.forward(&x)?.tanh()?)?;
        self.head.forward(&self.frozen.forward(&Tensor::cat(&[&x.mean(&[1], false)?, &x.max(&[1], false)?], 1)?)?)
    }
}

fn attention_case() -> Result<Case> {
    let mix = Linear::new(6, 6);
    let model = Model::new(Attention {
        tokens: Embedding::new(11, 6),
        places: Param::new(&[5, 6], Init::Normal(1.0)),
        qkv: Linear::new(6, 18).bias(false),
        again: mix.clone(),
        mix,
        frozen: Linear::new(12, 4),
        head: Linear::new(4, 1),
    });
    model.freeze("frozen")?;
    Ok(Case {
        file: include_bytes!("../fixtures/attention.safetensors"),
        model,
        optimizer: Adam::new(0.02).eps(1e-6).weight_decay(0.01).into(),
        rate: 0.02,
        schedule: Schedule::Constant,
        loss: Loss::bce_with_logits(),
        indices: [true, true],
    })
}

struct Block {
    conv: Conv2d,
    norm: BatchNorm,
    shortcut: Option<Conv2d>,
}

impl Module for Block {
    parts!(conv, norm, shortcut);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shortcut = self.shortcut.as_ref().map_or(Ok(x.clone()), |conv| conv.forward(x))?;
        (self.norm.forward(&self.conv.forward(x)?)? + shortcut)?.relu()
    }
}

struct Residual {
    blocks: Vec<Block>,
    head: Linear,
}

impl Module for Residual {
    parts!(blocks, head);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.blocks.iter().try_fold(x.clone(), |x, block| block.call(&x))?;
        self.head.forward(&GlobalAvgPool2d.forward(&x)?)
    }
}

fn residual_case() -> Result<Case> {
    let block = |inputs| Block {
        conv: Conv2d::new(inputs, 5, 3).padding(1).bias(false),
        norm: BatchNorm::new(5),
        shortcut: (inputs != 5).then(|| Conv2d::new(inputs, 5, 1)),
    };
    let model = Model::new(Residual { blocks: vec![block(3), block(5)], head: Linear::new(5, 2) });
    Ok(Case {
        file: include_bytes!("../fixtures/residual.safetensors"),
        model: model.normalize(&[0.5, 0.25, -0.5], &[2.0, 0.5, 1.0])?,
        optimizer: Sgd::new(0.2).into(),
        rate: 0.2,
        schedule: Schedule::Constant,
        loss: Loss::custom(|output, target| ((output - target)?.square()? + 1.0)?.log()?.mean_all()),
        indices: [false, false],
    })
}

const CASES: [fn() -> Result<Case>; 4] = [convolutional_case, dense_case, attention_case, residual_case];

impl Fixture {
    /// Gives the model its starting weights.
    fn of(case: &Case) -> Result<Self> {
        let fixture = Self::new(case.file);
        fixture.load("before.", &case.model).map(|()| fixture)
    }

    fn assert_trained(&self, model: &Model, outputs: &Tensor) -> Result<()> {
        for (name, value) in model.state_dict() {
            assert_close(&name, &value.to_vec()?, &self.floats(&format!("after.{name}")), TOLERANCE);
        }
        assert_eq!(outputs.shape(), self.shape("outputs"));
        assert_close("outputs", &outputs.to_vec()?, &self.floats("outputs"), TOLERANCE);
        Ok(())
    }
}

#[test]
fn names_order_and_shapes_are_pytorchs() -> Result<()> {
    for case in CASES {
        let case = case()?;
        let (fixture, state) = (Fixture::of(&case)?, case.model.state_dict());
        let header = SafeTensors::read_metadata(case.file).unwrap().1;
        let names: Vec<_> = state.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names.join(" "), header.metadata().as_ref().unwrap()["order"]);
        state.iter().for_each(|(name, value)| assert_eq!(value.shape(), fixture.shape(&format!("after.{name}"))));
    }
    Ok(())
}

fn ten_steps_at_once_match(device: Device) -> Result<()> {
    for case in CASES {
        let case = case()?;
        let fixture = Fixture::of(&case)?;
        let Case { model, mut optimizer, rate, schedule, loss, indices, .. } = case;
        let (inputs, targets) =
            (fixture.tensor("inputs", indices[0], device)?, fixture.tensor("targets", indices[1], device)?);
        let (len, mut losses) = (inputs.shape()[0], Vec::new());
        for (step, start) in (0..len).step_by(BATCH).cycle().take(STEPS).enumerate() {
            let batch = |all: &Tensor| all.narrow(0, start, BATCH.min(len - start));
            let loss = loss.compute(&model.forward(&batch(&inputs)?)?, &batch(&targets)?)?;
            model.zero_grad();
            loss.backward()?;
            optimizer.set_learning_rate(rate * schedule.factor(step, EPOCHS * len.div_ceil(BATCH)));
            optimizer.step(&model)?;
            losses.push(loss.item()?);
        }
        assert_close("losses", &losses, &fixture.floats("losses"), TOLERANCE);
        model.eval();
        fixture.assert_trained(&model, &no_grad(|| model.forward(&inputs))?)?;
    }
    Ok(())
}

fn ten_planned_steps_match(device: Device) -> Result<()> {
    for (case, checking) in CASES.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let case = case()?;
        let fixture = Fixture::of(&case)?;
        let Case { model, optimizer, schedule, loss, indices, .. } = case;
        let inputs = fixture.values("inputs", indices[0]);
        let data = Dataset::new(inputs.clone(), fixture.values("targets", indices[1]))?;
        let trainer = trainer(model, optimizer, device).batch_size(BATCH).shuffle(false).schedule(schedule).loss(loss);
        let trained = trainer.max_steps(STEPS).checking(checking).fit(&data, EPOCHS)?;

        let mean = |losses: &[f32]| if let [a, b, short] = losses { (2.0 * (a + b) + short) / 5.0 } else { losses[0] };
        let expected: Vec<_> = fixture.floats("losses").chunks(3).map(mean).collect();
        let losses: Vec<_> = trained.history().iter().map(|epoch| epoch.train.loss as f32).collect();
        assert_close("losses", &losses, &expected, TOLERANCE);
        fixture.assert_trained(&trained, &trained.predictor().predict(inputs)?)?;
        if !checking {
            assert_kept_its_plan(&trained.report);
        }
    }
    Ok(())
}

on_each_device!(ten_steps_at_once_match, ten_planned_steps_match);
