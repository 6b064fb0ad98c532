//! A budget is a hard limit, and does not change the result.

use tare::prelude::*;
use tare::{ErrorKind, MemoryReport, Result, Trained};

use crate::support::*;

const BATCH: usize = 24;

/// The bytes that a refusal says are needed.
pub fn needed(refusal: &tare::Error) -> usize {
    let text = refusal.to_string();
    text.split_once(" bytes)").and_then(|(before, _)| before.rsplit_once('(')?.1.parse().ok()).expect(&text)
}

pub fn least(trainer: Trainer, data: &Dataset) -> usize {
    needed(&assert_refused(trainer.memory_budget(Bytes(1)).plan(data), ErrorKind::Budget, &["1 B"]))
}

/// Trains without a budget, and then with one that saves each share of what can be saved. Every run must keep its plan
/// and its budget, and end where the first did, in the checking mode too.
fn squeeze<const N: usize>(build: impl Fn() -> Trainer<'static>, shares: [f64; N]) -> Result<[Trained; N]> {
    let data = images(2 * BATCH + 7, 30, &SMALL)?;
    let build = || build().batch_size(BATCH).random_flip(true).random_crop(2);
    let (free, least) = (build().fit(&data, 2)?, least(build(), &data));
    let mut runs = Vec::new();
    for share in shares {
        let budget = free.report.peak_bytes - ((free.report.peak_bytes - least) as f64 * share) as usize;
        let trained = build().memory_budget(Bytes(budget)).fit(&data, 2)?;
        assert!(trained.report.peak_bytes <= budget && budget < free.report.peak_bytes, "{}", trained.report);
        assert_kept_its_plan(&trained.report);
        assert_close("weights", &weights(&trained)?, &weights(&free)?, 1e-5);
        let losses = |run: &Trained| [run.history()[1].train.loss as f32, run.test.unwrap().loss as f32];
        assert_close("losses", &losses(&trained), &losses(&free), 1e-5);
        let outputs = |run: &Trained| run.test_outputs.as_ref().unwrap().to_vec();
        assert_close("outputs", &outputs(&trained)?, &outputs(&free)?, 1e-4);
        assert!(bits(&build().memory_budget(Bytes(budget)).checking(true).fit(&data, 2)?.model)? == bits(&trained)?);
        runs.push(trained);
    }
    Ok(runs.try_into().unwrap())
}

fn micro_batches_give_the_full_batchs_result_with_dropout(device: Device) -> Result<()> {
    let build = || trainer(small_cnn(|| Dropout::new(0.3)), sgd().clip_grad_norm(0.5), device);
    let [some, all] = squeeze(build, [0.8, 1.0])?;
    assert!((2..BATCH).contains(&some.report.micro_batch_size) && has_note(&some.report, "micro-batches of up to"));
    assert!(has_note(&some.report, "streamed") && row(&some.report, "training data") == 0);
    assert_eq!(all.report.micro_batch_size, 1);
    Ok(())
}

fn assert_recomputes(report: &MemoryReport, reason: &str) {
    assert!(report.micro_batch_size == BATCH && has_note(report, reason), "{report}");
    assert!(report.timeline.iter().any(|moment| moment.name.starts_with("recomputation")), "{report}");
}

fn batch_norm_is_recomputed_and_its_statistics_move_once(device: Device) -> Result<()> {
    let middle = || Sequential::new().push(BatchNorm::new(8)).push(Dropout::new(0.2));
    let [trained] = squeeze(|| trainer(small_cnn(middle), sgd(), device), [1.0])?;
    assert_recomputes(&trained.report, "batch_norm in 1.0 couples");
    let (name, count) = &trained.named_buffers()[2];
    assert_eq!((name.as_str(), count.to_vec()?), ("1.0.num_batches_tracked", vec![6.0]));
    Ok(())
}

fn a_long_model_is_recomputed_in_stretches(device: Device) -> Result<()> {
    let block =
        || Sequential::new().push(Conv2d::new(8, 8, 1)).push(BatchNorm::new(8)).push(Tanh).push(Dropout::new(0.1));
    let middle = || (0..45).fold(Sequential::new(), |layers, _| layers.push(block()));
    let build = || trainer(small_cnn(middle), Sgd::new(1e-4), device);
    let [some, all] = squeeze(build, [0.3, 1.0])?;
    let repeated = |run: &Trained| run.report.timeline.iter().filter(|it| it.name.starts_with("recomputation")).count();
    assert!(all.report.timeline.len() - repeated(&all) > 320 && 2 * repeated(&some) < repeated(&all));
    let free = build().batch_size(BATCH).plan(&images(BATCH, 0, &SMALL)?)?;
    assert!(3 * all.report.peak_bytes < free.peak_bytes, "{}", all.report);
    Ok(())
}

fn an_expression_that_couples_samples_is_recomputed(device: Device) -> Result<()> {
    let centred = || Lambda(|x| (x - x.mean(&[0], true)?)?.gelu());
    let [trained] = squeeze(|| trainer(small_cnn(centred), sgd(), device), [1.0])?;
    assert_recomputes(&trained.report, "sub in 1 couples");
    Ok(())
}

fn cnn5_trains_at_batch_100_within_96_mib(device: Device) -> Result<()> {
    let model = Architecture::built_in("cnn5")?.build()?;
    let trainer = Trainer::new(model, sgd()).device(device).memory_budget(Bytes(96 * MIB));
    let report = trainer.fit(&images(100, 0, &[3, 150, 150])?, 1)?.report;
    assert!(report.peak_bytes <= 96 * MIB && (10..100).contains(&report.micro_batch_size), "{report}");
    assert_kept_its_plan(&report);
    Ok(())
}

/// What a refusal gives as the reason for not splitting the batch.
fn coupling(middle: fn(&Tensor) -> Result<Tensor>, loss: Loss) -> Result<Option<String>> {
    let layers = Sequential::new().push(Linear::new(6, 6)).push(Lambda(middle)).push(Linear::new(6, 6));
    let trainer = trainer(layers, sgd(), Device::cpu()).batch_size(6).loss(loss).memory_budget(Bytes(1));
    let refusal = assert_refused(trainer.plan(&images(12, 0, &[6])?), ErrorKind::Budget, &[]).to_string();
    Ok(refusal.split_once("cannot be split: ").map(|(_, reason)| reason.into()))
}

#[test]
fn each_kind_of_coupling_is_detected() -> Result<()> {
    type Expression = fn(&Tensor) -> Result<Tensor>;
    let coupled: [(&str, Expression); 10] = [
        ("sum", |x| x + x.sum(&[0], true)?),
        ("sub", |x| x - x.mean_all()?),
        ("max", |x| x.softmax(0)),
        ("matmul", |x| x.matmul(&x.transpose(0, 1)?)?.matmul(x)),
        ("linear", |x| x.transpose(0, 1)),
        ("narrow", |x| x + x.narrow(0, 0, 1)?),
        ("cat", |x| Tensor::cat(&[x, x], 0)?.narrow(0, 1, x.shape()[0])),
        ("reshape", |x| x.reshape(&[4, 9])?.softmax(1)?.reshape(&[6, 6])),
        ("mul", |x| x * Tensor::random(Init::Normal(1.0), 0, x.shape(), x.device())?),
        ("batch size", |x| x / x.shape()[0] as f32),
    ];
    for (cause, expression) in coupled {
        let reason = coupling(expression, Loss::cross_entropy())?;
        assert!(reason.as_ref().is_some_and(|reason| reason.contains(cause)), "{cause}: {reason:?}");
    }
    let by_a_tensor: Expression = |x| x / Tensor::full(x.shape()[0] as f32, &[], x.device())?;
    assert!(coupling(by_a_tensor, Loss::cross_entropy())?.is_some());
    let by_a_count: Expression = |x| x / Tensor::ones(&x.shape()[..1], x.device())?.sum_all()?;
    assert!(coupling(by_a_count, Loss::cross_entropy())?.is_some());
    let losses = [
        ("sum", Loss::custom(|output, _| output.square()?.sum_all())),
        ("sqrt", Loss::custom(|output, _| output.square()?.mean_all()?.sqrt())),
        ("mul", Loss::custom(|output, labels| output.cross_entropy(labels, 0.0)? * output.mean_all()?)),
    ];
    for (cause, loss) in losses {
        let reason = coupling(Tensor::tanh, loss)?;
        assert!(reason.as_ref().is_some_and(|reason| reason.contains(cause)), "{cause}: {reason:?}");
    }
    Ok(())
}

/// No two samples meet in these, but a smaller batch would compute something else.
#[test]
fn an_argument_that_follows_the_batch_size_is_coupling() -> Result<()> {
    fn batch(x: &Tensor) -> usize {
        x.shape()[0]
    }
    let expressions: [fn(&Tensor) -> Result<Tensor>; 7] = [
        |x| x.reshape(&[6, batch(x)])?.softmax(1)?.reshape(x.shape()),
        |x| x + x.narrow(1, batch(x) - 1, 1)?,
        |x| {
            let wide = x.unsqueeze(2)?.expand(&[batch(x), 6, batch(x)])?;
            wide.matmul(&wide.transpose(1, 2)?)?.mean(&[2], false)
        },
        |x| x * (Tensor::ones(&[], x.device())? / batch(x) as f32)?,
        |x| x * Tensor::ones(&[], x.device())?.expand(&[batch(x)])?.sum_all()?,
        |x| x.dropout(0.5 / batch(x) as f32),
        |x| {
            x + x
                .reshape(&[batch(x), 1, 1, 6])?
                .avg_pool2d(tare::PoolOptions::new([1, batch(x)]).stride(6))?
                .flatten(1)?
        },
    ];
    let smoothed = Loss::custom(|output, labels| output.cross_entropy(labels, 0.5 / batch(output) as f32));
    let mut reasons = vec![coupling(Tensor::tanh, smoothed)?];
    for expression in expressions {
        reasons.push(coupling(expression, Loss::cross_entropy())?);
    }
    assert!(reasons.iter().all(|reason| reason.as_ref().is_some_and(|why| why.contains("batch size"))), "{reasons:?}");
    Ok(())
}

#[test]
fn work_within_each_sample_is_not_coupling() -> Result<()> {
    let apart: [fn(&Tensor) -> Result<Tensor>; 7] = [
        |x| x.softmax(1),
        |x| x.reshape(&[2 * x.shape()[0], 3])?.softmax(1)?.reshape(x.shape()),
        |x| x * x.mean(&[1], true)?.expand(x.shape())?,
        |x| x + Tensor::ones(&[6], x.device())?.expand(x.shape())?,
        |x| x.unsqueeze(2)?.matmul(&x.unsqueeze(1)?)?.mean(&[1], false),
        |x| x.transpose(0, 1)?.tanh()?.transpose(0, 1),
        |x| Tensor::cat(&[&x.narrow(1, 3, 3)?, &x.narrow(1, 0, 3)?], 1)?.dropout(0.5),
    ];
    for expression in apart {
        let blend =
            Loss::custom(|output, labels| output.cross_entropy(labels, 0.0)? + (output.abs()?.mean_all()? * 0.1)?);
        assert_eq!(coupling(expression, blend)?, None);
    }
    Ok(())
}

#[test]
fn the_ladder_gives_up_the_cheapest_things_first() -> Result<()> {
    let (lenet, data) = (Architecture::built_in("lenet")?, images(5000, 0, &[1, 28, 28])?);
    let build = || Result::<_>::Ok(Trainer::new(lenet.build()?, sgd()).device(Device::cuda(0)));
    let (mut report, mut first_seen) = (build()?.plan(&data)?, Vec::new());
    while let Ok(smaller) = build()?.memory_budget(Bytes(report.peak_bytes - 1)).plan(&data) {
        assert!(smaller.peak_bytes < report.peak_bytes);
        for rung in ["side by side", "column tiles", "streamed", "micro-batches of"] {
            if has_note(&smaller, rung) && !first_seen.contains(&rung) {
                first_seen.push(rung);
            }
        }
        report = smaller;
    }
    assert_eq!(first_seen, ["side by side", "column tiles", "streamed", "micro-batches of"]);
    assert_eq!(report.peak_bytes, least(build()?, &data));
    Ok(())
}

#[test]
fn the_largest_batch_that_is_reported_is_the_largest_that_fits() -> Result<()> {
    let data = images(500, 0, &SMALL)?;
    let plan = |model: Model, batch| {
        trainer(model, sgd(), Device::cpu_with_threads(2)?).batch_size(batch).memory_budget(Bytes(2 * MIB)).plan(&data)
    };
    let report = plan(small_cnn(|| Relu), 400)?;
    let largest = report.largest_batch_size.unwrap();
    assert!(has_note(&report, &format!("whole is {largest}; any larger one fits as micro-batches")), "{report}");
    assert_eq!(plan(small_cnn(|| Relu), largest)?.micro_batch_size, largest);
    assert_eq!(plan(small_cnn(|| Relu), largest + 1)?.micro_batch_size, (largest + 1).div_ceil(2));

    let coupled = || small_cnn(|| BatchNorm::new(8));
    let largest = plan(coupled(), 2)?.largest_batch_size.unwrap();
    assert_eq!(plan(coupled(), largest)?.micro_batch_size, largest);
    let words = ["2.00 MiB", "bytes", "The largest layers: ", "(conv2d)", "batch_norm", &format!("fits is {largest}.")];
    assert!(needed(&assert_refused(plan(coupled(), largest + 1), ErrorKind::Budget, &words)) > 2 * MIB);
    Ok(())
}

#[test]
fn resnet18_plans_within_three_fifths_of_its_peak() -> Result<()> {
    let resnet = Architecture::built_in("resnet18")?;
    for device in [Device::cpu_with_threads(2)?, Device::cuda(0)] {
        let trainer = Trainer::new(resnet.build()?, sgd()).device(device).batch_size(64);
        let budget = trainer.plan_benchmark(&[3, 224, 224], 10)?.peak_bytes / 5 * 3;
        let report = trainer.memory_budget(Bytes(budget)).plan_benchmark(&[3, 224, 224], 10)?;
        assert!(report.peak_bytes <= budget && has_note(&report, "computed again"), "{report}");
    }
    Ok(())
}

on_each_device!(
    micro_batches_give_the_full_batchs_result_with_dropout,
    batch_norm_is_recomputed_and_its_statistics_move_once,
    a_long_model_is_recomputed_in_stretches,
    an_expression_that_couples_samples_is_recomputed,
    cnn5_trains_at_batch_100_within_96_mib,
);
