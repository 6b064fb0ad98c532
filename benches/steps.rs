//! The pool, single layers and whole training steps, on the CPU and on a GPU if there is one.
//!
//! `cargo bench -p tare-benches --features bench --bench steps`, followed by a filter such as `cuda:0/layer`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use tare_core::{ConvOptions, Device, Init, Param, Precision, Result, Tensor};
use tare_nn::files::Architecture;
use tare_nn::{InputShapes, Inspect, Sgd, Step, StepBuilder, Trainer};

const BATCH: usize = 100;

/// Taking blocks of mixed sizes from a warm cache, filling them, and giving them back.
fn pool(criterion: &mut Criterion, device: Device) {
    let mut group = criterion.benchmark_group(format!("{device}/pool"));
    for held in [1, 100] {
        group.throughput(Throughput::Elements(held as u64)).bench_function(format!("{held} at once"), |bencher| {
            let tensor = |index: usize| Tensor::zeros(&[1 + index * 37 % 300], device).expect("a small tensor");
            bencher.iter(|| black_box((0..held).map(tensor).collect::<Vec<_>>()));
        });
    }
}

/// A planned program of one fused convolution, ReLU and pooling, forward and backward.
fn convolution(
    device: Device,
    builder: StepBuilder,
    [channels, side, filters]: [usize; 3],
) -> Result<impl FnMut(u64) -> Duration> {
    // Channels-last, as the layer before would leave it.
    let images = Param::new(&[BATCH, side, side, channels], Init::Uniform(1.0));
    let (weight, bias) =
        (Param::new(&[filters, channels, 3, 3], Init::Uniform(0.1)), Param::new(&[filters], Init::Uniform(0.1)));
    images.set_frozen(channels <= 4);
    let parameters = [&images, &weight, &bias];
    let mut step = builder.device(device).build(InputShapes::new(), |_| {
        let x = images.on(device)?.permute(&[0, 3, 1, 2])?;
        let y = x.conv2d(&weight.on(device)?, Some(&bias.on(device)?), ConvOptions::default().padding(1))?;
        parameters.into_iter().for_each(Param::zero_grad);
        y.relu()?.max_pool2d(2)?.mean_all()?.backward()?;
        // A corner of each gradient is enough to have all of it computed.
        let corner = |gradient: Tensor| gradient.flatten(0)?.narrow(0, 0, 1);
        parameters.into_iter().filter_map(Param::grad).map(corner).collect::<Result<Vec<_>>>()
    })?;
    Ok(move |count| {
        let started = Instant::now();
        (0..count).try_for_each(|_| step.run(&[])).and_then(|()| device.synchronize()).expect("the layer runs");
        started.elapsed()
    })
}

/// Throughput counts dense floating-point operations, so "Gelem/s" reads as GFLOP/s.
fn layers(criterion: &mut Criterion, device: Device, precision: Precision) {
    let mut group = criterion.benchmark_group(format!("{device}/layer/{precision}"));
    for shape @ [channels, side, filters] in [[3, 150, 32], [32, 75, 64], [64, 37, 128], [128, 18, 256], [256, 9, 256]]
    {
        let passes = if channels <= 4 { 2 } else { 3 };
        group.throughput(Throughput::Elements((passes * 2 * BATCH * side * side * channels * filters * 9) as u64));
        for (path, fast) in [("fast", true), ("im2col", false)] {
            let mut run = None;
            group.bench_function(format!("{channels}x{side}x{side} to {filters}, {path}"), |bencher| {
                let open = || convolution(device, Step::builder().precision(precision).im2col(!fast), shape);
                bencher.iter_custom(run.get_or_insert_with(|| open().expect("the layer is planned")));
            });
        }
    }
}

/// A step's median time in one run of what `tare bench` does.
fn step_time(name: &str, batch: usize, device: Device, precision: Precision) -> Result<Duration> {
    let architecture = Architecture::built_in(name)?;
    let trainer = Trainer::new(architecture.build()?, Sgd::new(0.01).momentum(0.9));
    let trainer = trainer.device(device).precision(precision).batch_size(batch);
    let benchmark = trainer.benchmark(architecture.input_shape(), architecture.outputs()?)?;
    Ok(Duration::from_secs_f64(benchmark.step_ms / 1e3))
}

fn steps(criterion: &mut Criterion, device: Device, precision: Precision) {
    let mut group = criterion.benchmark_group(format!("{device}/step/{precision}"));
    for (name, batch) in ["mlp", "lenet", "cnn5"].into_iter().flat_map(|name| [(name, 20), (name, BATCH)]) {
        group.throughput(Throughput::Elements(batch as u64)).bench_function(format!("{name} at {batch}"), |bencher| {
            bencher.iter_custom(|count| {
                step_time(name, batch, device, precision).expect("it trains").mul_f64(count as f64)
            });
        });
    }
}

fn main() {
    let quick = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300));
    let mut criterion = quick.measurement_time(Duration::from_secs(1)).configure_from_args();
    let gpu = Some(Device::auto()).filter(|device| device.is_cuda());
    for device in [Device::cpu()].into_iter().chain(gpu) {
        pool(&mut criterion, device);
        let all = [Precision::F32, Precision::Tf32, Precision::Bf16];
        for &precision in if device.is_cuda() { &all[..] } else { &all[..1] } {
            layers(&mut criterion, device, precision);
            steps(&mut criterion, device, precision);
        }
    }
    criterion.final_summary();
}
