//! The cuBLAS handle, which takes its memory outside the pool.

use tare::{Device, ErrorKind, Result, Tensor};

use crate::fake;
use crate::machine::{Backend, in_child, isolate};
use crate::memory::take;

/// Takes all of the card through the pool. The last tensor is 16 MiB or less.
pub fn fill(device: Device) -> Vec<Tensor> {
    // The kernel that writes the zeros needs room too.
    let mut tensors = vec![take(16, device).unwrap()];
    for mebibytes in [1024, 128, 16, 2] {
        tensors.extend(std::iter::from_fn(|| take(mebibytes, device).ok()));
    }
    tensors.rotate_left(1);
    tensors
}

fn square(device: Device) -> Result<Vec<f32>> {
    let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0], &[2, 2], device)?;
    x.matmul(&x)?.to_vec()
}

isolate!(late_handle on fake, gpu);
fn late_handle(backend: Backend) {
    let device = backend.device();
    // Made first, so that the handle is the first to find the card full.
    let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0], &[2, 2], device).unwrap();
    drop(fill(device));
    let cached = device.memory().unwrap().cached;
    let product = std::thread::spawn(move || x.matmul(&x)?.to_vec()).join().unwrap();
    assert_eq!(product.unwrap(), [7.0, 10.0, 15.0, 22.0]);
    assert!(device.memory().unwrap().cached < cached);
    assert!(backend != Backend::Fake || fake::calls().iter().filter(|call| *call == "cublasCreate_v2").count() == 2);
}

#[test]
fn a_late_handle_that_reports_not_initialized_is_retried_too() {
    in_child("", || Backend::Fake.machine().set("FAKE_BLAS_FULL", "1"), || late_handle(Backend::Fake));
}

#[track_caller]
pub fn assert_card_is_full(error: tare::Error) {
    let message = error.to_string();
    assert!(error.kind() == ErrorKind::OutOfMemory && message.contains("iB free of "), "{message}");
}

isolate!(card_really_full on fake, gpu);
fn card_really_full(backend: Backend) {
    let device = backend.device();
    let mut tensors = fill(device);
    tensors.pop();
    assert_card_is_full(square(device).unwrap_err());
    drop(tensors);
    assert_eq!(square(device).unwrap(), [7.0, 10.0, 15.0, 22.0]);
}

isolate!(no_product_no_handle on fake);
fn no_product_no_handle(backend: Backend) {
    let x = Tensor::ones(&[1, 2, 4, 4], backend.device()).unwrap().requires_grad().unwrap();
    x.relu().and_then(|y| y.max_pool2d(2)?.exp()?.sum_all()?.backward()).unwrap();
    let calls = fake::calls();
    assert!(calls.iter().any(|call| call == "cuLaunchKernelEx"));
    assert!(!calls.iter().any(|call| call.starts_with("cublas")));
    (0..3).for_each(|_| _ = square(backend.device()).unwrap());
    assert_eq!(fake::calls().iter().filter(|call| *call == "cublasCreate_v2").count(), 1);
}

// The fake multiplies as cuBLAS is documented to, so this checks the turn from row-major to column-major.
isolate!(products_keep_their_layout on fake, gpu);
fn products_keep_their_layout(backend: Backend) {
    let product = |device, batch: usize, [m, n, k]: [usize; 3], transposed: [bool; 2]| {
        let matrix = |rows: usize, columns: usize, transposed: bool, step: usize| {
            let values: Vec<f32> = (0..batch * rows * columns).map(|index| (index * step % 11) as f32).collect();
            match transposed {
                true => Tensor::new(&values, &[batch, columns, rows], device)?.transpose(1, 2),
                false => Tensor::new(&values, &[batch, rows, columns], device),
            }
        };
        matrix(m, k, transposed[0], 3)?.matmul(&matrix(k, n, transposed[1], 7)?)?.to_vec()
    };
    for (batch, size) in [(1, [2, 3, 4]), (3, [4, 2, 3]), (1, [1, 3, 2]), (2, [3, 1, 2]), (1, [3, 2, 1])] {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            let [expected, got] = [Device::cpu(), backend.device()].map(|on| product(on, batch, size, transposed));
            assert_eq!(got.unwrap(), expected.unwrap(), "{batch} of {size:?}, {transposed:?}");
        }
    }
}
