//! Memory that grows, lingers or runs out.

use std::ops::ControlFlow;

use tare::prelude::*;
use tare::{ErrorKind, MemoryReport, Result, Trainer};

use crate::machine::{Backend, isolate};
use crate::planned::{images, small_network, step, trainer};

pub const MIB: usize = 1 << 20;

pub fn take(mebibytes: usize, device: Device) -> Result<Tensor> {
    Tensor::zeros(&[mebibytes * MIB / 4], device)
}

isolate!(growth_by_epoch on cpu, fake, gpu);
fn growth_by_epoch(backend: Backend) {
    let device = backend.device();
    let look = || device.memory().map(|memory| (memory.live, memory.held, memory.allocations)).unwrap();
    let assert_steady = |epochs: Vec<_>| assert_eq!(epochs[1..50], [epochs[1]; 49]);

    let (data, mut planned) = (images(130, [1, 8]).with_test(images(70, [1, 8])).unwrap(), Vec::new());
    let note = |_: &_| {
        planned.push(look());
        ControlFlow::Continue(())
    };
    // The run's last epoch also keeps the test outputs for the caller.
    trainer(&small_network(), device).batch_size(64).on_epoch(note).fit(&data, 51).unwrap();
    assert_steady(planned);

    let (model, mut optimizer) = (small_network(), Adam::new(0.01));
    let by_hand = |_| {
        [64, 64, 2].into_iter().for_each(|samples| _ = step(&model, &mut optimizer, samples, device).unwrap());
        no_grad(|| model.forward(&Tensor::ones(&[70, 1, 8, 8], device)?)).unwrap();
        look()
    };
    assert_steady((0..50).map(by_hand).collect());
}

isolate!(gradients_nobody_needs on cpu, fake, gpu);
fn gradients_nobody_needs(backend: Backend) {
    let device = backend.device();
    let model = Model::new(Sequential::new().push_named("first", Linear::new(1024, 1024)).push(Linear::new(1024, 3)));
    model.freeze("first").unwrap();

    // The input, the frozen weight and the hidden values are 4 MiB each, as a gradient of any of them would be.
    let x = Tensor::ones(&[1024, 1024], device).unwrap();
    model.forward(&x).and_then(|y| y.sum_all()?.backward()).unwrap();
    let has_gradient: Vec<_> = model.parameters().iter().map(|parameter| parameter.grad().is_some()).collect();
    assert_eq!((has_gradient, x.grad().is_some()), (vec![false, false, true, true], false));
    let layers = device.memory().unwrap().layers;
    let tensors: usize =
        layers.iter().filter(|layer| !layer.name.contains("workspace")).map(|layer| layer.peak.0).sum();
    assert!((12 * MIB..13 * MIB).contains(&tensors), "{layers:?}");

    let data = Dataset::new(Values::from(vec![0.5f32; 1 << 20]).with_shape([1024, 1024]), vec![1u32; 1024]).unwrap();
    let plan = trainer(&model, device).batch_size(1024).plan(&data).unwrap();
    assert_eq!((plan.layers[0].gradient_bytes, plan.layers[0].optimizer_bytes), (0, 0));
    // The plan also keeps the data.
    assert!(plan.peak_bytes - workspace(&plan, "workspace") < 17 * MIB, "{plan}");
}

fn workspace(plan: &MemoryReport, name: &str) -> usize {
    plan.other.iter().filter(|row| row.name.contains(name)).map(|row| row.bytes).sum()
}

isolate!(one_column_buffer_for_all_layers on cpu, gpu);
fn one_column_buffer_for_all_layers(backend: Backend) {
    let (data, device) = (images(32, [64, 32]), backend.device());
    let trainer = |model: &Model| {
        Trainer::new(model, Sgd::new(0.1)).device(device).precision(Precision::F32).batch_size(32).im2col(true)
    };
    let network = |depth| {
        let layers = (0..depth).fold(Sequential::new(), |layers, _| layers.push(Conv2d::new(64, 64, 3).padding(1)));
        Model::new(layers.push(GlobalAvgPool2d).push(Flatten))
    };
    let columns = |plan: &MemoryReport| {
        workspace(plan, "shared workspace") + plan.layers.iter().map(|layer| layer.workspace_bytes).sum::<usize>()
    };
    // One layer's columns would be 72 MiB.
    let [shallow, deep] = [2, 8].map(|depth| trainer(&network(depth)).plan(&data).unwrap());
    assert!(columns(&deep) == columns(&shallow) && (1..=16 * MIB).contains(&columns(&deep)), "{shallow}\n{deep}");

    let cap = (8 * MIB).min(columns(&deep) / 2);
    let (free, capped) = (network(8), network(8));
    trainer(&free).fit(&data, 1).unwrap();
    let budget = Bytes(deep.peak_bytes - columns(&deep) + cap);
    let report = trainer(&capped).memory_budget(budget).fit(&data, 1).unwrap().report;
    assert!(columns(&report) <= 8 * MIB && report.peak_bytes <= budget.0, "{report}");
    for ((free, capped), start) in free.parameters().iter().zip(capped.parameters()).zip(network(8).parameters()) {
        let [free, capped, start] = [free, capped, start].map(|parameter| parameter.to_vec().unwrap());
        let distance = |other: &[f32]| free.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(distance(&capped) < 0.01 * distance(&start), "{} of {}", distance(&capped), distance(&start));
    }
}

isolate!(forward_without_backward on cpu, fake, gpu);
fn forward_without_backward(backend: Backend) {
    let device = backend.device();
    let x = Tensor::ones(&[4, 8], device).unwrap();
    let weight = Tensor::ones(&[8, 8], device).unwrap().requires_grad().unwrap();
    let forward = || x.matmul(&weight).unwrap().relu().unwrap();
    let start = device.memory().unwrap().live;
    drop(forward());
    let allocations = device.memory().unwrap().allocations;
    for _ in 0..10_000 {
        let result = forward();
        assert!(device.memory().unwrap().live > start);
        drop(result);
        assert_eq!(device.memory().unwrap().live, start);
    }
    assert_eq!(device.memory().unwrap().allocations, allocations);
}

isolate!(out_of_memory_with_idle_blocks on cpu, fake, gpu);
fn out_of_memory_with_idle_blocks(backend: Backend) {
    let device = backend.device();
    device.set_memory_limit(Some(Bytes(100 * MIB))).unwrap();
    let (first, _second) = (take(30, device).unwrap(), take(30, device).unwrap());
    drop(first);
    let _third = take(60, device).unwrap();
    let error = take(20, device).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    let facts = "asked for 20.00 MiB with 90.00 MiB live, 0 B cached and a limit of 100.00 MiB";
    assert!(error.to_string().contains(facts), "{error}");
    let last = take(4, device).unwrap();
    assert_eq!(device.memory().unwrap().peak, Bytes(94 * MIB));
    let mean = (last + 2.0).and_then(|sum| sum.mean_all()?.item()).unwrap();
    assert!(mean == 2.0 || !backend.computes(), "{mean}");
}

isolate!(terabytes_are_an_error on cpu, fake, gpu);
fn terabytes_are_an_error(backend: Backend) {
    let device = backend.device();
    let error = take(64 << 20, device).unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("free of"), "{error}");
    assert_eq!(Tensor::new(&[3.0], &[1], device).unwrap().item().unwrap(), 3.0);
}
