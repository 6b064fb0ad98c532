//! Libraries that are missing, mismatched or in unusual places, and the kernel cache.

use std::path::{Path, PathBuf};

use tare::{Device, ErrorKind, Result, Tensor};

use crate::fake;
use crate::machine::{Backend, Machine, in_child};

fn add() -> Result<()> {
    (Tensor::new(&[1.0; 4], &[2, 2], Device::cuda(0))? + 1.0)?.to_vec().map(drop)
}

fn multiply() -> Result<()> {
    let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0], &[2, 2], Device::cuda(0))?;
    assert_eq!(x.matmul(&x)?.to_vec()?, [7.0, 10.0, 15.0, 22.0]);
    Ok(())
}

fn works() {
    assert_eq!(Device::auto(), Device::cuda(0));
    add().and_then(|()| multiply()).unwrap();
}

#[track_caller]
fn assert_refusal(outcome: Result<()>, words: &[&str]) {
    let error = outcome.unwrap_err();
    let message = error.to_string();
    assert!(error.kind() == ErrorKind::Device && message.lines().count() == 1, "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn a_driver_that_cannot_be_used_is_an_error_with_the_remedy() {
    let refused = |words: &'static [&str]| {
        move || {
            assert_eq!(Device::auto(), Device::cpu());
            assert_refusal(Device::cuda(0).open(), words);
            assert_refusal(Device::cuda(0).memory().map(drop), words);
            assert_refusal(add(), words);
        }
    };
    // A file that is no library hides the driver that this machine may have.
    let driver = |file: &Path| Backend::Fake.machine().link("driver/libcuda.so.1", file);
    let setting = |name, value| Backend::Fake.machine().set(name, value);
    in_child("none", || driver("/dev/null".as_ref()), refused(&["no NVIDIA driver", "libcuda.so.1", "install"]));
    in_child("hollow", || driver(fake::hollow()), refused(&["too old", "undefined symbol", "525"]));
    in_child("old", || setting("FAKE_DRIVER", "11080"), refused(&["too old", "CUDA 11.8", "525"]));
    in_child("no card", || setting("FAKE_CARDS", "0"), refused(&["no CUDA-capable device", "nvidia-smi"]));
    in_child("one card", || Backend::Fake.machine(), || assert_refusal(Device::cuda(1).open(), &["no cuda:1"]));
}

#[test]
fn without_cublas_all_but_products_work() {
    let machine = || Machine::with_driver().with_libraries(&["libnvrtc.so.13"]);
    in_child("absent", machine, || {
        assert_eq!(Device::auto(), Device::cpu());
        assert_refusal(multiply(), &["cuBLAS was not found", "pip install \"nvidia-cublas==13.*\""]);
        add().unwrap();
    });
    let hollow = || machine().link("libraries/libcublas.so.13", fake::hollow());
    in_child("hollow", hollow, || assert_refusal(multiply(), &["libcublas.so.13", "undefined symbol", "pip install"]));
    let broken = || Backend::Fake.machine().set("FAKE_BLAS_BROKEN", "1");
    in_child("broken", broken, || assert_refusal(multiply(), &["libcublas.so.13", "MiB is free", "pip install"]));
}

#[test]
fn a_card_that_is_newer_than_nvrtc_gets_ptx_of_its_own_generation() {
    let machine = |card, newest| Backend::Fake.machine().set("FAKE_CAPABILITY", card).set("FAKE_NVRTC_NEWEST", newest);
    let examined = || tare_core::diagnosis::examine().nvrtc;
    for (card, newest, architecture) in
        [("90", "90", "sm_90a"), ("120", "120", "sm_120"), ("120", "90", "compute_90"), ("87", "120", "compute_86")]
    {
        in_child(
            architecture,
            || machine(card, newest),
            || {
                assert_eq!([compiles(), compiles()], [true, false]);
                assert_eq!(fake::architecture(), architecture);
                assert_eq!(
                    examined().unwrap().version.contains("older than the card"),
                    architecture.contains("compute")
                );
            },
        );
    }
    // Such kernels would not wait for their turn in a graph.
    in_child(
        "before 9.0",
        || machine("120", "89"),
        || {
            assert_refusal(add(), &["cannot compile for sm_120", "pip install"]);
            assert_refusal(examined().map(drop), &["cannot compile for sm_120"]);
        },
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_makes_ptx_that_waits_for_its_turn_for_a_card_it_does_not_know() {
    let source = "#include \"ptx.cuh\"\nextern \"C\" __global__ void wait() { await_turn(); }";
    let module = tare_kernels::cuda::Module { name: "wait.cu", definitions: "".into(), source };
    let ptx = String::from_utf8(tare_core::diagnosis::compile(&module, 990).unwrap()).unwrap();
    assert!(ptx.contains("griddepcontrol.wait") && ptx.ends_with('\0'), "{ptx}");
}

#[test]
fn compiling_does_not_use_the_callers_stack() {
    let on_small_stack = || std::thread::Builder::new().stack_size(256 << 10).spawn(add).unwrap().join().unwrap();
    in_child("", || Backend::Fake.machine(), || on_small_stack().unwrap());
}

#[test]
fn versions_are_matched_to_the_driver_and_the_card() {
    let with = |names: &[&str]| Machine::with_driver().with_libraries(names);
    let older = ["libcublas.so.12", "libnvrtc.so.12"];
    let both = || {
        let machine = with(&older).link("libraries/libcublas.so.13", fake::hollow());
        machine.link("libraries/libnvrtc.so.13", fake::hollow())
    };
    in_child("only cuBLAS 12", || with(&["libcublas.so.12", "libnvrtc.so.13"]), works);
    in_child("the newer is broken", both, works);
    let newer = || with(&["libcublas.so.12", "libnvrtc.so.13"]);
    let refused = || {
        assert_eq!(Device::auto(), Device::cpu());
        assert_refusal(add(), &["NVRTC", "is for CUDA 13", "than CUDA 12", "nvidia-cuda-nvrtc-cu12"]);
    };
    in_child("NVRTC is newer than the driver", || newer().set("FAKE_DRIVER", "12040"), refused);
    in_child("NVRTC is newer than the card", || newer().set("FAKE_CAPABILITY", "70"), refused);
    in_child("too old", || with(&["libnvrtc.so.11.2"]), || assert_refusal(add(), &["CUDA 11, older than 12"]));
}

#[test]
fn libraries_are_found_where_installers_put_them() {
    let site = "lib/python3.12/site-packages/nvidia";
    let (cu13, user) = (format!("{site}/cu13/lib"), format!(".local/{site}/cu13/lib"));
    let cu12 = [format!("{site}/cublas/lib"), format!("{site}/cuda_nvrtc/lib")];
    for (variable, value, [cublas, nvrtc]) in [
        ("CUDA_HOME", "", ["lib64"; 2]),
        ("CUDA_PATH", "", ["lib64"; 2]),
        ("CONDA_PREFIX", "", ["lib"; 2]),
        ("CONDA_PREFIX", "", [&*cu13; 2]),
        ("VIRTUAL_ENV", "", [&*cu13; 2]),
        ("VIRTUAL_ENV", "", [&*cu12[0], &*cu12[1]]),
        ("PYTHONPATH", "lib/python3.12/site-packages", [&*cu13; 2]),
        ("PATH", "bin", [&*cu13; 2]),
        ("HOME", "", [&*user; 2]),
        ("LD_LIBRARY_PATH", "driver", ["driver"; 2]),
    ] {
        // Version 99 beats whatever this machine really has.
        let machine = || {
            (Machine::with_driver().set("FAKE_DRIVER", "99000").set("FAKE_SISTER", fake::SISTER))
                .link(&format!("{cublas}/libcublas.so.99"), fake::library())
                .link(&format!("{nvrtc}/libnvrtc.so.99"), fake::library())
                .link(&format!("{nvrtc}/{}", fake::SISTER), fake::hollow())
                .link("bin/python3", fake::hollow())
                .point(variable, value)
        };
        in_child(&format!("{variable} {nvrtc}"), machine, works);
    }
}

/// Whether a fresh start of the device had to compile.
fn compiles() -> bool {
    add().and_then(|()| Device::cuda(0).shutdown()).unwrap();
    fake::calls().iter().any(|call| call.starts_with("nvrtc"))
}

pub fn cache_folder() -> PathBuf {
    std::env::var_os("TARE_CACHE_DIR").unwrap().into()
}

#[test]
fn the_kernel_cache_saves_compiling_and_is_never_trusted() {
    in_child(
        "",
        || Backend::Fake.machine(),
        || {
            assert_eq!([compiles(), compiles()], [true, false]);
            let damages: [fn(&mut Vec<u8>); 3] = [|file| file[3] ^= 1, |file| _ = file.pop(), Vec::clear];
            for damage in damages {
                for entry in cache_folder().join("kernels").read_dir().unwrap() {
                    let path = entry.unwrap().path();
                    let mut contents = std::fs::read(&path).unwrap();
                    damage(&mut contents);
                    std::fs::write(path, contents).unwrap();
                }
                assert_eq!([compiles(), compiles()], [true, false]);
            }
            std::fs::remove_dir_all(cache_folder()).unwrap();
            std::fs::write(cache_folder(), "a file, where no folder can be made").unwrap();
            assert_eq!([compiles(), compiles()], [true, true]);
        },
    );
}

#[test]
fn a_warm_start_loads_neither_library() {
    let loaded = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("hollow.so");
    match crate::machine::role().as_deref() {
        None => {
            // Sisters are loaded with their libraries, and unlike the fake they show by name.
            let machine = Backend::Fake.machine().link("libraries/libcublasLt.so.13", fake::hollow());
            let machine = machine.link("libraries/libnvrtc-builtins.so.13.0", fake::hollow());
            machine.run("cold");
            machine.run("warm");
        }
        Some(part) => {
            assert!(Device::auto().is_cuda() && !loaded());
            add().unwrap();
            assert_eq!(loaded(), part == "cold");
        }
    }
}
