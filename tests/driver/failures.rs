//! Every call to the driver, cuBLAS and NVRTC fails in turn.

use std::collections::BTreeSet;

use tare::{Bytes, Device, Result, Tensor};

use crate::fake;
use crate::libraries::cache_folder;
use crate::machine::{Backend, isolate};
use crate::planned::{images, small_network, trainer};

/// Runs `work` from a closed device to a closed device, once for each call that this makes, failing that call. Returns
/// the names of the calls.
fn fail_each_call(work: fn(Device) -> Result<()>) -> BTreeSet<String> {
    let (device, mut names) = (Device::cuda(0), BTreeSet::new());
    for (nth, out_of_memory) in (1..).flat_map(|nth| [(nth, false), (nth, true)]) {
        fake::fail(nth, out_of_memory);
        let outcome = work(device).and(device.shutdown());
        let Some(call) = fake::failed() else {
            outcome.unwrap();
            return names;
        };
        match outcome {
            Err(error) => assert!(error.to_string().contains(&call) || out_of_memory, "call {nth}, {call}: {error}"),
            // A lack of memory may be got round by a second try.
            Ok(()) => assert!(out_of_memory, "the failure of call {nth}, {call}, was swallowed"),
        }
        // The first shutdown may have been what failed.
        _ = device.shutdown();
        assert_eq!((fake::objects(), device.memory().unwrap().held), (0, Bytes(0)), "call {nth}, {call}");
        _ = std::fs::remove_dir_all(cache_folder());
        fake::calls();
        names.insert(call);
    }
    unreachable!()
}

#[track_caller]
fn assert_reached(names: &BTreeSet<String>, expected: &str) {
    for name in expected.split_whitespace() {
        assert!(names.contains(name), "{name} is not among {names:?}");
    }
}

isolate!(in_work_run_at_once on fake);
fn in_work_run_at_once(_: Backend) {
    let names = fail_each_call(|device| {
        let x = Tensor::new(&[1.0; 16], &[2, 2, 4], device)?.requires_grad()?;
        let loss = x.matmul(&x.transpose(1, 2)?)?.relu()?.sum_all()?;
        loss.backward()?;
        device.release_cache()?;
        loss.item().map(drop)
    });
    assert_reached(&names, "cuInit cuMemAlloc_v2 nvrtcCompileProgram cuModuleLoadData cuLaunchKernelEx cuMemFree_v2");
    assert_reached(&names, "cublasCreate_v2 cublasGemmStridedBatchedEx cublasDestroy_v2 cuDevicePrimaryCtxRelease_v2");
}

isolate!(in_a_planned_run on fake);
fn in_a_planned_run(_: Backend) {
    let names = fail_each_call(|device| {
        let data = images(4, [1, 8]).with_test(images(4, [1, 8]))?;
        trainer(&small_network(), device).fit(&data, 1).map(drop)
    });
    assert_reached(&names, "cuMemHostAlloc cuEventRecord cublasGemmEx cuStreamEndCapture cuGraphInstantiateWithFlags");
    assert_reached(&names, "cuGraphUpload cuGraphLaunch cuGraphExecDestroy cuMemFreeHost cuMemFree_v2");
}
