//! What a planned run asks of the driver, and in which order.

use std::ops::ControlFlow;
use std::thread;

use tare::prelude::*;
use tare::{Result, Trainer};

use crate::exit::assert_clean;
use crate::fake;
use crate::handle::{assert_card_is_full, fill};
use crate::machine::{Backend, in_child, isolate};
use crate::memory::{MIB, take};

/// Images of this shape, in three classes.
pub fn images(samples: usize, [channels, side]: [usize; 2]) -> Dataset {
    let pixels: Vec<u8> = (0..samples * channels * side * side).map(|index| (index * 37 % 251) as u8).collect();
    let labels: Vec<u32> = (0..samples as u32).map(|index| index % 3).collect();
    Dataset::new(Values::from(pixels).with_shape([samples, channels, side, side]), labels).unwrap()
}

/// For images of one channel and side 8.
pub fn small_network() -> Model {
    let features = Sequential::new().push_named("first", Conv2d::new(1, 4, 3)).push(Relu).push(MaxPool2d::new(2));
    Model::new(features.push(Flatten).push_named("last", Linear::new(36, 3)))
}

/// It takes the general path, which needs cuBLAS.
pub fn trainer<'a>(model: &Model, device: Device) -> Trainer<'a> {
    Trainer::new(model, Adam::new(0.01)).device(device).batch_size(4).im2col(true)
}

/// One step by hand, which leaves the optimizer with its state.
pub fn step(model: &Model, optimizer: &mut Adam, samples: usize, device: Device) -> Result<Tensor> {
    let labels = Tensor::from_indices(&vec![1; samples], &[samples], device)?;
    let loss = model.forward(&Tensor::ones(&[samples, 1, 8, 8], device)?)?.cross_entropy(&labels, 0.0)?;
    model.zero_grad();
    loss.backward()?;
    optimizer.step(model.parameters()).map(|()| loss)
}

isolate!(the_driver_has_its_share_before_the_arena on fake);
fn the_driver_has_its_share_before_the_arena(backend: Backend) {
    let data = images(10, [1, 8]).with_test(images(5, [1, 8])).unwrap();
    let trainer = trainer(&small_network(), backend.device());
    trainer.plan(&data).unwrap();
    assert_eq!(fake::calls(), [""; 0], "planning needs no device");
    trainer.fit(&data, 2).unwrap();
    let calls = fake::calls();
    let (before, after) = calls.split_at(calls.iter().rposition(|call| call == "cuMemAlloc_v2").unwrap());
    for name in ["cublasCreate_v2", "cuModuleLoadData", "cuModuleGetFunction"].map(String::from) {
        assert!(before.contains(&name) && !after.contains(&name), "{name}");
    }
    assert!(before.iter().any(|call| call.starts_with("cublasGemm")), "cuBLAS has loaded its kernels");
    let count = |name: &str| before.iter().filter(|call| *call == name).count();
    assert_eq!(count("cuMemAlloc_v2"), count("cuMemFree_v2"), "the arena is all that the run holds");
}

isolate!(the_host_does_not_wait_between_steps on fake);
fn the_host_does_not_wait_between_steps(backend: Backend) {
    let data = images(4000, [1, 8]);
    let resident = trainer(&small_network(), backend.device()).batch_size(40);
    let tight = Bytes(resident.plan(&data).unwrap().peak_bytes - 200_000);
    let streamed = trainer(&small_network(), backend.device()).batch_size(40).memory_budget(tight);
    for (trainer, is_streamed) in [(resident, false), (streamed, true)] {
        trainer.fit(&data, 1).unwrap();
        let calls = fake::calls();
        let is_step = |call: &String| call == "cuGraphLaunch";
        let steps = &calls[calls.iter().position(is_step).unwrap()..=calls.iter().rposition(is_step).unwrap()];
        let count = |name: &str| steps.iter().filter(|call| *call == name).count();
        assert!(count("cuGraphLaunch") >= 100);
        assert_eq!(count("cuMemcpyHtoDAsync_v2") >= 100, is_streamed);
        assert_eq!(count("cuStreamSynchronize") + count("cuLaunchKernelEx") + count("cuMemAlloc_v2"), 0);
        // The one wait is for a staging buffer, which was sent three copies ago.
        assert_eq!(count("cuEventSynchronize"), count("cuMemcpyHtoDAsync_v2"));
    }
}

isolate!(the_plan_and_the_drivers_lines_add_up_to_the_card on fake, gpu);
fn the_plan_and_the_drivers_lines_add_up_to_the_card(backend: Backend) {
    let (device, mut used) = (backend.device(), 0);
    let look = |_: &_| {
        let (free, total) = tare_core::diagnosis::free_and_total(device).unwrap().unwrap();
        used = total - free;
        ControlFlow::Continue(())
    };
    let report = trainer(&small_network(), device).on_epoch(look).fit(&images(10, [1, 8]), 1).unwrap().report;
    let lines = report.measured.unwrap().driver;
    let explained = report.peak_bytes + lines.iter().map(|line| line.bytes).sum::<usize>();
    let slack = if backend == Backend::Fake { 0 } else { 4 * MIB };
    assert!(explained.abs_diff(used) <= slack, "{used} bytes are in use, and {explained} explained: {lines:?}");
    assert!(lines.iter().any(|line| line.name.contains("cuBLAS") && line.bytes > 0), "{lines:?}");
}

isolate!(a_full_card_is_refused_before_the_first_step on fake, gpu);
fn a_full_card_is_refused_before_the_first_step(backend: Backend) {
    let (device, data) = (backend.device(), images(10, [1, 8]));
    let mut tensors = fill(device);
    tensors.pop();
    let refused = trainer(&small_network(), device).on_start(|_| panic!("the run began")).fit(&data, 1);
    assert_card_is_full(refused.err().unwrap());
    // Now the pool's cache is all that is in the way.
    drop(tensors);
    assert_eq!(trainer(&small_network(), device).fit(&data, 1).unwrap().steps(), 3);
}

isolate!(runs_and_tensors_share_a_device on cpu, fake, gpu);
fn runs_and_tensors_share_a_device(backend: Backend) {
    let (device, data) = (backend.device(), images(10, [1, 8]));
    let train = || {
        let model = small_network();
        trainer(&model, device).fit(&data, 2).unwrap();
        model.parameters().iter().map(|parameter| parameter.to_vec().unwrap()).collect::<Vec<_>>()
    };
    let alone = train();
    thread::scope(|scope| {
        let runs = [(); 2].map(|()| scope.spawn(|| (0..5).for_each(|_| assert_eq!(train(), alone))));
        while !runs.iter().all(|run| run.is_finished()) {
            let x = Tensor::new(&[3.0], &[1, 1], device).unwrap();
            assert_eq!(x.matmul(&x).unwrap().item().unwrap(), 9.0);
            drop(take(2, device).unwrap());
            device.release_cache().unwrap();
        }
    });
    assert_clean(backend);
}

#[test]
fn cached_files_count_as_free_where_the_card_shares_the_hosts_memory() {
    let machine =
        |is_integrated| Backend::Fake.machine().set("FAKE_PAGE_CACHE_MIB", "410").set("FAKE_INTEGRATED", is_integrated);
    let fit = || trainer(&small_network(), Device::cuda(0)).fit(&images(10, [1, 8]), 1).map(|trained| trained.steps());
    in_child("shared", || machine("1"), || assert_eq!(fit().unwrap(), 3));
    in_child("apart", || machine("0"), || assert!(fit().unwrap_err().to_string().contains("only 0 B free")));
}
