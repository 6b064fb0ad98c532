//! Threads, drops, shutdown and the end of the process.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::thread;

use tare::{Bytes, ErrorKind, Tensor};

use crate::fake;
use crate::machine::{Backend, isolate, role};

/// Shuts the device down, and finds nothing left.
pub fn assert_clean(backend: Backend) {
    let device = backend.device();
    assert_eq!(device.memory().unwrap().live, Bytes(0));
    device.shutdown().unwrap();
    assert_eq!(device.memory().unwrap().held, Bytes(0));
    assert!(backend != Backend::Fake || fake::objects() == 0);
}

isolate!(wrong_thread on cpu, fake, gpu);
fn wrong_thread(backend: Backend) {
    let relay = move |value: f32| {
        let made = thread::spawn(move || Tensor::full(value, &[100, 10], backend.device())).join().unwrap().unwrap();
        let sums = |x: &Tensor| [x.sum_all(), x.transpose(0, 1).and_then(|t| t.matmul(x)?.sum_all())];
        let summed = thread::spawn(move || (sums(&made).map(|sum| sum.unwrap().item().unwrap()), made));
        let (sums, made) = summed.join().unwrap();
        thread::spawn(move || drop(made)).join().unwrap();
        assert!(sums == [1000.0 * value, 10_000.0 * value * value] || !backend.computes(), "{value}: {sums:?}");
    };
    let relays: Vec<_> = (1..=8u8).map(|value| thread::spawn(move || relay(value.into()))).collect();
    relays.into_iter().for_each(|relay| relay.join().unwrap());
    assert_clean(backend);
}

isolate!(shutdown_waits_for_tensors_and_is_not_final on cpu, fake, gpu);
fn shutdown_waits_for_tensors_and_is_not_final(backend: Backend) {
    let device = backend.device();
    device.shutdown().unwrap();
    for _ in 0..2 {
        let x = Tensor::new(&[3.0], &[1, 1], device).unwrap();
        let error = device.shutdown().unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("still hold 512 B"), "{error}");
        assert_eq!(x.matmul(&x).unwrap().item().unwrap(), 9.0);
        drop(x);
        assert_clean(backend);
    }
}

/// Ends 200 processes, 16 at a time, half by returning from `main` and half by `process::exit`.
fn work_in_flight_at_exit(backend: Backend) {
    static IN_A_STATIC: OnceLock<Tensor> = OnceLock::new();
    thread_local! {
        static IN_A_THREAD: RefCell<Vec<Tensor>> = const { RefCell::new(Vec::new()) };
    }
    let Some(ending) = role() else {
        let (_turn, machine) = (backend.turn(), backend.machine());
        return thread::scope(|scope| {
            for first in 0..16 {
                let machine = &machine;
                scope.spawn(move || (first..200).step_by(16).for_each(|run| machine.run(["return", "exit"][run % 2])));
            }
        });
    };
    // Long enough on a GPU to be running still when the process ends.
    let side = if backend == Backend::Gpu { 4096 } else { 32 };
    let x = IN_A_STATIC.get_or_init(|| Tensor::ones(&[side, side], backend.device()).unwrap());
    IN_A_THREAD.with_borrow_mut(|kept| kept.extend([x.matmul(x).unwrap(), x.matmul(x).unwrap()]));
    if ending == "exit" {
        std::process::exit(0);
    }
}

#[test]
fn work_in_flight_at_exit_on_the_cpu() {
    work_in_flight_at_exit(Backend::Cpu);
}

#[test]
fn work_in_flight_at_exit_on_the_fake() {
    work_in_flight_at_exit(Backend::Fake);
}

#[test]
#[ignore = "needs a GPU"]
fn work_in_flight_at_exit_on_the_gpu() {
    work_in_flight_at_exit(Backend::Gpu);
}
