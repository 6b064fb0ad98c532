//! Threads, drops, shutdown and the end of the process.

use std::cell::RefCell;
use std::sync::{Mutex, OnceLock};
use std::thread;

use tare::{Adam, Bytes, ErrorKind, Predictor, Tensor, Values};

use crate::fake;
use crate::machine::{Backend, isolate, role};
use crate::planned::{images, small_network, step, trainer};

/// Shuts the device down, and finds nothing left.
pub fn assert_clean(backend: Backend) {
    let device = backend.device();
    assert_eq!(device.memory().unwrap().live, Bytes(0));
    device.shutdown().unwrap();
    assert_eq!(device.memory().unwrap().held, Bytes(0));
    assert!(backend != Backend::Fake || fake::objects() == 0);
}

isolate!(drop_order on cpu, fake, gpu);
fn drop_order(backend: Backend) {
    let device = backend.device();
    let things = || -> [Option<Box<dyn Send>>; 4] {
        let (model, mut optimizer) = (small_network(), Adam::new(0.01));
        let loss = step(&model, &mut optimizer, 2, device).unwrap();
        [Some(Box::new(device)), Some(Box::new(model)), Some(Box::new(optimizer)), Some(Box::new(loss))]
    };
    let orders = (0..256).map(|digits: usize| [0, 2, 4, 6].map(|shift| digits >> shift & 3));
    let orders: Vec<_> = orders.filter(|order| (0..4).all(|thing| order.contains(&thing))).collect();
    assert_eq!(orders.len(), 24);
    for order in orders {
        let mut things = things();
        order.into_iter().for_each(|thing| things[thing] = None);
        device.synchronize().unwrap();
        assert_eq!(device.memory().unwrap().live, Bytes(0), "{order:?}");
    }
    // This unwinds as a panic does, through an open plan too, but prints nothing.
    let unwound = std::panic::catch_unwind(|| {
        let _things = things();
        let trainer = trainer(&small_network(), device).on_epoch(|_| std::panic::resume_unwind(Box::new(())));
        trainer.fit(&images(10, [1, 8]), 1).map(drop)
    });
    assert!(unwound.is_err_and(|payload| payload.is::<()>()));
    assert_clean(backend);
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

isolate!(a_plan_dropped_by_an_exit_handler on cpu, fake, gpu);
fn a_plan_dropped_by_an_exit_handler(backend: Backend) {
    static KEPT: Mutex<Option<Predictor>> = Mutex::new(None);
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    extern "C" fn drop_it() {
        *KEPT.lock().unwrap() = None;
    }
    // Registered before the driver's own handler, and so run after it.
    atexit(drop_it);
    let predictor = Predictor::new(small_network()).device(backend.device());
    predictor.predict(Values::from(vec![0u8; 64]).with_shape([1, 1, 8, 8])).unwrap();
    assert_eq!(backend.device().shutdown().unwrap_err().kind(), ErrorKind::Invalid, "the plan is still open");
    *KEPT.lock().unwrap() = Some(predictor);
}
