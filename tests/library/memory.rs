//! The plan is the prediction, and it is small.

use std::fmt::Write;

use tare::prelude::*;
use tare::{ErrorKind, MemoryReport, Result};

use crate::support::*;

/// The most that a step of SGD with momentum may take, one batch of input included, in MiB: on the CPU with two
/// threads, there with im2col, on a GPU at tf32, and there with im2col. Lower one when its plan shrinks.
const CEILINGS: [(&str, usize, [f64; 4]); 6] = [
    ("mlp", 20, [24.0, 24.0, 28.0, 28.0]),
    ("mlp", 100, [26.0, 26.0, 30.0, 30.0]),
    ("lenet", 20, [7.5, 7.5, 20.5, 18.0]),
    ("lenet", 100, [12.0, 12.0, 27.0, 33.0]),
    ("cnn5", 20, [70.0, 70.0, 110.0, 90.0]),
    ("cnn5", 100, [240.0, 240.0, 290.0, 260.0]),
];

fn reference(name: &str, batch: usize, device: Device, im2col: bool) -> Result<(Trainer<'static>, Vec<usize>)> {
    let architecture = Architecture::built_in(name)?;
    let trainer = Trainer::new(architecture.build()?, sgd()).device(device).batch_size(batch).im2col(im2col);
    Ok((trainer, architecture.input_shape().to_vec()))
}

fn reference_plan(name: &str, batch: usize, device: Device, im2col: bool) -> Result<MemoryReport> {
    reference(name, batch, device, im2col).and_then(|(trainer, sample)| trainer.plan_benchmark(&sample, 10))
}

#[test]
fn reference_plans_stay_just_under_their_ceilings() -> Result<()> {
    let (cpu, mut misses) = (Device::cpu_with_threads(2)?, String::new());
    let ways = [(cpu, false), (cpu, true), (Device::cuda(0), false), (Device::cuda(0), true)];
    for (name, batch, ceilings) in CEILINGS {
        for ((device, im2col), ceiling) in ways.into_iter().zip(ceilings) {
            let peak = reference_plan(name, batch, device, im2col)?.peak_bytes as f64 / MIB as f64;
            if !(peak..=1.2 * peak).contains(&ceiling) {
                writeln!(misses, "{name} at {batch} on {device}, im2col {im2col}: {peak:.2} MiB under {ceiling}")
                    .unwrap();
            }
        }
    }
    assert!(misses.is_empty(), "each ceiling must be from 0% to 20% above its plan:\n{misses}");
    Ok(())
}

/// Run with `TARE_UPDATE_GOLDEN=1` to accept a change.
#[test]
fn cuda_plans_are_the_same_on_every_machine() -> Result<()> {
    let mut plans = String::new();
    for (name, batch, _) in CEILINGS {
        let mut plan = reference_plan(name, batch, Device::cuda(0), false)?;
        plan.host.clear();
        writeln!(plans, "# {name}\n{plan}\n").unwrap();
    }
    if std::env::var_os("TARE_UPDATE_GOLDEN").is_some() {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/plans.txt"), &plans).unwrap();
        return Ok(());
    }
    let golden = include_str!("../fixtures/plans.txt");
    assert!(plans.lines().eq(golden.lines()), "the plans have changed (TARE_UPDATE_GOLDEN=1 accepts that):\n{plans}");
    Ok(())
}

/// Through a full batch, a short one, and evaluation with a short batch of its own.
fn reference_runs(device: Device, im2col: bool) -> Result<()> {
    for (name, batch, ceilings) in CEILINGS {
        let (trainer, sample) = reference(name, batch, device, im2col)?;
        let data = images(batch + 3, batch + 3, &sample)?;
        let (plan, trained) = (trainer.plan(&data)?, trainer.fit(&data, 1)?);
        assert_kept_its_plan(&trained.report);
        assert_eq!((trained.report.peak_bytes, &trained.report.layers), (plan.peak_bytes, &plan.layers));
        assert_eq!((trained.steps(), trained.test.unwrap().samples), (2, batch + 3));
        let beyond_one_batch = (batch + 6) * sample.iter().product::<usize>();
        let ceiling = ceilings[2 * usize::from(device.is_cuda()) + usize::from(im2col)];
        assert!((plan.peak_bytes - beyond_one_batch) as f64 <= ceiling * MIB as f64, "{plan}");
    }
    Ok(())
}

fn reference_models_take_what_they_planned(device: Device) -> Result<()> {
    reference_runs(device, false)
}

fn reference_models_take_what_they_planned_with_im2col(device: Device) -> Result<()> {
    reference_runs(device, true)
}

fn the_checking_mode_gives_the_same_weights(device: Device) -> Result<()> {
    for (name, batch, im2col) in [("mlp", 20, false), ("lenet", 20, false), ("lenet", 20, true), ("cnn5", 3, false)] {
        let [plain, checked] = [false, true].map(|checking| {
            let (trainer, sample) = reference(name, batch, device, im2col)?;
            let trained = trainer.checking(checking).fit(&images(batch + 3, 3, &sample)?, 1)?;
            Result::<_>::Ok((bits(&trained)?, trained.test, trained.report.measured.unwrap().peak_bytes))
        });
        let (plain, checked) = (plain?, checked?);
        assert!(plain.0 == checked.0 && plain.1 == checked.1, "{name}");
        assert!(checked.2 > plain.2, "buffers of their own take more room than the arena");
    }
    Ok(())
}

fn fifty_epochs_allocate_nothing_more(device: Device) -> Result<()> {
    let layers = Sequential::new().push(Linear::new(6, 8)).push(Relu).push(Linear::new(8, 3));
    let trained = trainer(layers, Adam::new(0.01), device).batch_size(64).fit(&images(130, 70, &[6])?, 50)?;
    assert_eq!((trained.steps(), trained.history().len()), (150, 50));
    assert_kept_its_plan(&trained.report);
    Ok(())
}

fn a_frozen_layer_has_no_gradients_and_does_not_move(device: Device) -> Result<()> {
    let (first, last) = (Conv2d::new(3, 8, 3), Linear::new(8 * 14 * 14, 3));
    let model = Model::new(Sequential::new().push(first.clone()).push(Tanh).push(Flatten).push(last.clone()));
    model.freeze("0")?;
    let before = [first.weight.to_vec()?, last.weight.to_vec()?];
    let report = trainer(&model, AdamW::new(0.01), device).batch_size(8).fit(&images(16, 0, &SMALL)?, 1)?.report;
    assert!(first.weight.to_vec()? == before[0] && last.weight.to_vec()? != before[1]);
    let frozen = &report.layers[0];
    assert_eq!((frozen.gradient_bytes, frozen.optimizer_bytes, frozen.saved_for_backward), (0, 0, 0));
    let backward: Vec<_> = report.timeline.iter().filter(|moment| moment.name.starts_with("backward")).collect();
    assert_eq!(backward.iter().map(|moment| &moment.name).collect::<Vec<_>>(), ["backward of 3"]);

    model.forward(&Tensor::ones(&[2, 3, 16, 16], device)?)?.sum_all()?.backward()?;
    assert!(first.weight.grad().is_none() && last.weight.grad().is_some());
    Ok(())
}

#[test]
fn a_deep_models_timeline_has_few_rows_and_misses_no_byte() -> Result<()> {
    let layers = (0..400).fold(Sequential::new(), |layers, _| layers.push(Linear::new(6, 6)));
    let report = trainer(layers, sgd(), Device::cpu()).plan(&images(8, 0, &[6])?)?;
    let rows = &report.timeline[report.peak_moment].live;
    assert!(rows.len() < 100 && rows.iter().any(|row| row.name.starts_with("0 to ")), "{rows:?}");
    assert_eq!(rows.iter().map(|row| row.bytes).sum::<usize>(), report.peak_bytes - row(&report, "gaps"));
    Ok(())
}

fn eight_convolutions_share_one_workspace(device: Device) -> Result<()> {
    let build = |count| {
        let layers = (0..count).fold(Sequential::new(), |layers, _| layers.push(Conv2d::new(64, 64, 3).padding(1)));
        trainer(layers.push(GlobalAvgPool2d), Sgd::new(1.0), device).batch_size(32).im2col(true)
    };
    let workspace = |report: &MemoryReport| {
        let rows = report.timeline.iter().flat_map(|moment| &moment.live);
        rows.filter(|row| row.name == "shared workspace").map(|row| row.bytes).max().unwrap_or(0)
    };
    let data = images(32, 0, &[64, 32, 32])?;
    let (free, two) = (build(8).fit(&data, 1)?, build(2).plan(&data)?);
    assert!(workspace(&two) > 0 && workspace(&free.report) == workspace(&two), "{}", free.report);

    let excess = workspace(&free.report).saturating_sub(8 * MIB);
    let capped = build(8).memory_budget(Bytes(free.report.peak_bytes - excess)).fit(&data, 1)?;
    assert!(workspace(&capped.report) <= 8 * MIB && capped.report.micro_batch_size == 32, "{}", capped.report);
    assert_kept_its_plan(&capped.report);
    assert_close("weights", &weights(&capped)?, &weights(&free)?, 1e-6);
    Ok(())
}

fn a_plan_beyond_the_device_is_refused_before_it_is_allocated(device: Device) -> Result<()> {
    // Over 340 GiB of activations, from a few KiB of data.
    let wide = Sequential::new().push(Conv2d::new(1, 64, 3).padding(1000)).push(Tanh).push(GlobalAvgPool2d);
    let refused = trainer(wide, sgd(), device).batch_size(360).fit(&images(360, 0, &[1, 4, 4])?, 1);
    assert_refused(refused, ErrorKind::OutOfMemory, &["free of", "a batch of 360 needs", "0 (conv2d)", "fits"]);
    Ok(())
}

fn the_benchmark_runs_its_plan_and_leaves_the_weights(device: Device) -> Result<()> {
    let model = small_cnn(|| Relu);
    let (before, trainer) = (bits(&model)?, trainer(&model, sgd(), device).batch_size(8));
    let benchmark = trainer.benchmark(&SMALL, 3)?;
    assert_kept_its_plan(&benchmark.report);
    assert_eq!(benchmark.report.peak_bytes, trainer.plan_benchmark(&SMALL, 3)?.peak_bytes);
    assert!(benchmark.step_ms > 0.0 && bits(&model)? == before);
    Ok(())
}

#[test]
fn absurd_sizes_are_errors() -> Result<()> {
    let plan = |batch| reference_plan("cnn5", batch, Device::cuda(0), false);
    assert_refused(plan(0), ErrorKind::Invalid, &["at least 1"]);
    assert_refused(plan(1_000_000), ErrorKind::OutOfMemory, &["TiB", "The largest layers"]);
    assert_refused(plan(4_000_000_000), ErrorKind::Shape, &["too large"]);
    assert_refused(plan(usize::MAX), ErrorKind::Data, &["a batch of", "limit"]);
    let data = images(4, 0, &[6])?;
    let fit = |width| Trainer::new(Linear::new(6, width), sgd()).device(Device::cpu()).fit(&data, 1);
    assert_refused(fit(usize::MAX), ErrorKind::Shape, &["linear", "too large"]);
    assert_refused(fit(1 << 40), ErrorKind::OutOfMemory, &["TiB"]);
    assert_refused(fit(1 << 33), ErrorKind::OutOfMemory, &["free", "GiB"]);
    assert_refused(fit(0), ErrorKind::Shape, &["length 0"]);
    Ok(())
}

#[test]
fn data_stays_on_the_device_up_to_a_fixed_size() -> Result<()> {
    let plan = |data: &Dataset| reference("mlp", 100, Device::cuda(0), false)?.0.plan(data);
    let [mnist, larger] = [plan(&images(60_000, 10_000, &[1, 28, 28])?)?, plan(&images(100_000, 0, &[1, 28, 28])?)?];
    assert_eq!((row(&mnist, "training data"), row(&mnist, "streamed data")), (60_000 * 788, 0));
    assert_eq!((row(&larger, "training data"), row(&larger, "streamed data")), (0, 100 * 788));
    Ok(())
}

on_each_device!(
    reference_models_take_what_they_planned,
    reference_models_take_what_they_planned_with_im2col,
    the_checking_mode_gives_the_same_weights,
    fifty_epochs_allocate_nothing_more,
    a_frozen_layer_has_no_gradients_and_does_not_move,
    eight_convolutions_share_one_workspace,
    a_plan_beyond_the_device_is_refused_before_it_is_allocated,
    the_benchmark_runs_its_plan_and_leaves_the_weights,
);
