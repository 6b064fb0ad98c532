//! Memory that grows, lingers or runs out.

use tare::{Bytes, Device, ErrorKind, Result, Tensor};

use crate::machine::{Backend, isolate};

pub const MIB: usize = 1 << 20;

pub fn take(mebibytes: usize, device: Device) -> Result<Tensor> {
    Tensor::zeros(&[mebibytes * MIB / 4], device)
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
