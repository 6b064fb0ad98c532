//! Losses and their gradients against PyTorch in float64, and what they refuse. `tests/fixtures/make_training.py` has
//! the same cases.

use tare::prelude::*;
use tare::{CrossEntropy, DType, ErrorKind, Result};

use crate::fixture::Fixture;
use crate::support::*;

const TOLERANCE: f32 = 2e-6;
const CLASS_WEIGHTS: [f32; 5] = [0.5, 2.0, 0.0, 1.25, 3.0];

type Formula<'a> = &'a dyn Fn(&Tensor, &Tensor) -> Result<Tensor>;

pub fn fixture() -> Fixture {
    Fixture::new(include_bytes!("../fixtures/training.safetensors"))
}

/// The loss, and then the gradients of its first `learned` inputs: at once, planned, and in the checking mode.
fn differentiate(loss: Formula, inputs: &[Tensor; 2], learned: usize) -> Result<Vec<Result<Vec<f32>>>> {
    let body = |inputs: &[Tensor]| {
        let leaves = inputs[..learned].iter().map(Tensor::requires_grad).collect::<Result<Vec<_>>>()?;
        let value = loss(&leaves[0], leaves.get(1).unwrap_or(&inputs[1]))?;
        value.backward()?;
        Ok([value].into_iter().chain(leaves.iter().map(|leaf| leaf.grad().unwrap())).collect::<Vec<_>>())
    };
    let planned = |checking| {
        let mut step = Step::builder().precision(Precision::F32).checking(checking).build(inputs, body)?;
        step.run(inputs).and_then(|()| step.results())
    };
    let joined = |results: Vec<Tensor>| Ok(results.iter().map(Tensor::to_vec).collect::<Result<Vec<_>>>()?.concat());
    Ok([body(inputs), planned(false), planned(true)].map(|results| results.and_then(joined)).into())
}

#[track_caller]
fn assert_gives(what: &str, loss: Formula, inputs: &[Tensor; 2], learned: usize, expected: &[f32]) -> Result<()> {
    for (way, found) in differentiate(loss, inputs, learned)?.into_iter().enumerate() {
        assert_close(&format!("{what}, way {way}"), &found?, expected, TOLERANCE);
    }
    Ok(())
}

fn cross_entropy_matches_pytorch_with_every_option(device: Device) -> Result<()> {
    let file = fixture();
    let kinds = [("plain", "labels", None), ("inside", "labels", Some(1)), ("outside", "padded", Some(255))];
    for shape in ["rows", "positions", "pixels"] {
        for (kind, targets, ignored) in kinds.into_iter().chain([("soft", "shares", None)]) {
            let read = |name: &str, indices| file.tensor(&format!("{shape}.{name}"), indices, device);
            let inputs = [read("logits", false)?, read(targets, kind != "soft")?];
            for (weighted, smoothing) in [(false, 0.0), (false, 0.25), (true, 0.0), (true, 0.25)] {
                let options = CrossEntropy::new().label_smoothing(smoothing);
                let options = if weighted { options.class_weights(CLASS_WEIGHTS) } else { options };
                let loss = Loss::from(ignored.into_iter().fold(options, CrossEntropy::ignore_index));
                let name = format!("{shape}.{kind}.{weighted}.{smoothing}");
                let all = file.floats(&name);
                for learned in 1..=1 + usize::from(inputs[1].dtype() != DType::U32) {
                    let expected = &all[..1 + learned * inputs[0].shape().iter().product::<usize>()];
                    assert_gives(&name, &|x, y| loss.compute(x, y), &inputs, learned, expected)?;
                    if !weighted && ignored.is_none() {
                        assert_gives(&name, &|x, y| x.cross_entropy(y, smoothing), &inputs, learned, expected)?;
                    }
                }
            }
        }
    }
    Ok(())
}

fn rows_of_logits_go_with_labels_for_each_position(device: Device) -> Result<()> {
    let file = fixture();
    let masked = CrossEntropy::new().class_weights(CLASS_WEIGHTS).ignore_index(255);
    for (options, labels, name) in
        [(CrossEntropy::new(), "labels", "plain.false.0"), (masked, "padded", "outside.true.0")]
    {
        let labels = file.tensor(&format!("positions.{labels}"), true, device)?;
        let inputs = [file.tensor("positions.logits", false, device)?, labels];
        let loss = |x: &Tensor, y: &Tensor| options.compute(&x.transpose(1, 2)?.reshape(&[12, 5])?, y);
        assert_gives(name, &loss, &inputs, 1, &file.floats(&format!("positions.{name}")))?;
    }
    Ok(())
}

fn l1_and_huber_match_pytorch(device: Device) -> Result<()> {
    let file = fixture();
    let inputs = [file.tensor("output", false, device)?, file.tensor("target", false, device)?];
    [("l1", Loss::l1()), ("huber", Loss::huber(0.75))]
        .iter()
        .try_for_each(|(name, loss)| assert_gives(name, &|x, y| loss.compute(x, y), &inputs, 2, &file.floats(name)))
}

fn what_has_no_weight_costs_nothing(device: Device) -> Result<()> {
    let with = |logits: [f32; 4], labels: [u32; 2]| {
        Result::<_>::Ok([Tensor::new(&logits, &[2, 2], device)?, Tensor::from_indices(&labels, &[2], device)?])
    };
    let ignoring = CrossEntropy::new().ignore_index(u32::MAX);
    let weightless = CrossEntropy::new().class_weights([0.0, 1.0]).label_smoothing(0.5);
    for (options, label) in [(&ignoring, u32::MAX), (&weightless, 0)] {
        let scaled = |x: &Tensor, y: &Tensor| options.compute(x, y)? * 100.0;
        assert_gives("no weight", &scaled, &with([1.0, 2.0, 3.0, 5.0], [label; 2])?, 1, &[0.0; 5])?;
    }
    let ruled_out = with([f32::NEG_INFINITY, 2.0, 0.0, 0.0], [1, 0])?;
    assert_gives("ruled out", &|x, y| ignoring.compute(x, y), &ruled_out, 1, &[2f32.ln() / 2.0, 0.0, 0.0, -0.25, 0.25])
}

fn mistakes_are_refused_at_once_and_planned(device: Device) -> Result<()> {
    let floats = |shape: &[usize]| Tensor::ones(shape, device);
    let labels = |labels: &[u32], shape: &[usize]| Tensor::from_indices(labels, shape, device);
    let options = CrossEntropy::new;
    let weighted = |weights: &[f32]| Loss::from(options().class_weights(weights));
    let ignoring = || Loss::from(options().ignore_index(9));
    type Mistake<'a> = (Loss, &'a [usize], Tensor, ErrorKind, &'a [&'a str]);
    let cases: [Mistake; 15] = [
        (weighted(&[1.0; 3]), &[2, 3], labels(&[0, 3], &[2])?, ErrorKind::Data, &["out of range", "3 classes"]),
        (ignoring(), &[2, 3, 2], labels(&[9, 0, 8, 1], &[2, 2])?, ErrorKind::Data, &["8", "3 classes"]),
        (ignoring(), &[4, 3], labels(&[9, 0, 1, 10], &[2, 2])?, ErrorKind::Data, &["10", "3 classes"]),
        (options().into(), &[2, 3, 2], labels(&[0, 0, 0, 3], &[2, 2])?, ErrorKind::Data, &["3 classes"]),
        (Loss::bce_with_logits(), &[2, 1], labels(&[1, 2], &[2])?, ErrorKind::Data, &["0 and 1"]),
        (weighted(&[1.0; 2]), &[2, 3], labels(&[0, 1], &[2])?, ErrorKind::Shape, &["2 class weights for 3"]),
        (weighted(&[1.0; 4]), &[2, 3], floats(&[2, 3])?, ErrorKind::Shape, &["4 class weights for 3"]),
        (weighted(&[1.0, -1.0]), &[2, 2], floats(&[2, 2])?, ErrorKind::Invalid, &["class weights", "-1"]),
        (weighted(&[0.0; 2]), &[2, 2], floats(&[2, 2])?, ErrorKind::Invalid, &["not all 0"]),
        (ignoring(), &[2, 3], floats(&[2, 3])?, ErrorKind::Invalid, &["ignore_index", "probabilities"]),
        (options().label_smoothing(1.5).into(), &[2, 3], floats(&[2, 3])?, ErrorKind::Invalid, &["1.5"]),
        (options().into(), &[2, 2, 3], labels(&[0; 4], &[2, 2])?, ErrorKind::Shape, &["[2, 2, 3]", "transpose"]),
        (Loss::huber(0.0), &[2], floats(&[2])?, ErrorKind::Invalid, &["delta", "not 0"]),
        (Loss::huber(f32::NAN), &[2], floats(&[2])?, ErrorKind::Invalid, &["delta", "NaN"]),
        (Loss::l1(), &[2, 3], floats(&[2, 1])?, ErrorKind::Shape, &["[2, 3]", "[2, 1]"]),
    ];
    for (loss, shape, targets, kind, words) in cases {
        for outcome in differentiate(&|x, y| loss.compute(x, y), &[floats(shape)?, targets], 1)? {
            assert_refused(outcome, kind, words);
        }
    }
    Ok(())
}

/// A language model takes its ids and its labels from one tensor.
fn an_ignored_label_is_still_out_of_range_for_its_other_uses(device: Device) -> Result<()> {
    let options = CrossEntropy::new().ignore_index(9);
    for rows in [2, 3, 4] {
        let table = Tensor::ones(&[rows, 3], device)?;
        let loss = |x: &Tensor, ids: &Tensor| {
            let looked_up = table.index_select(0, &ids.narrow(1, 0, 2)?.flatten(0)?)?.mean_all()?;
            options.compute(x, &ids.narrow(1, 1, 2)?)? + looked_up
        };
        let run = |ids: [u32; 6]| {
            differentiate(&loss, &[Tensor::ones(&[2, 3, 2], device)?, Tensor::from_indices(&ids, &[2, 3], device)?], 1)
        };
        for outcome in run([0, 1, 9, 1, 0, 2])? {
            assert_close("loss", &outcome?[..1], &[1.0 + 3f32.ln()], TOLERANCE);
        }
        for outcome in run([0, 1, 2, 1, 9, 2])? {
            assert_refused(outcome, ErrorKind::Data, &["9", &format!("{rows} places")]);
        }
    }
    Ok(())
}

on_each_device!(
    cross_entropy_matches_pytorch_with_every_option,
    rows_of_logits_go_with_labels_for_each_position,
    l1_and_huber_match_pytorch,
    what_has_no_weight_costs_nothing,
    mistakes_are_refused_at_once_and_planned,
    an_ignored_label_is_still_out_of_range_for_its_other_uses,
);

#[test]
fn targets_of_bytes_are_refused_however_the_data_was_made() -> Result<()> {
    let inputs = Values::from(vec![0.5f32; 4]).with_shape([4, 1]);
    let data = Dataset::from_columns([inputs], [Values::from(vec![1u8; 4]).with_shape([4, 1])])?;
    let model = Model::new(Linear::new(1, 1));
    let trainer = || Trainer::new(&model, sgd()).loss(Loss::bce_with_logits());
    assert_refused(trainer().plan(&data), ErrorKind::Shape, &["not u8"]);
    assert_refused(trainer().fit(&data, 1), ErrorKind::Shape, &["not u8"]);
    assert_refused(Predictor::new(&model).evaluate(&data), ErrorKind::Shape, &["not u8"]);
    Ok(())
}
