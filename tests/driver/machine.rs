//! Runs the body of a test in a process of its own, on a machine made to order.
//!
//! A device's pool, its libraries and the way that it exits all belong to the process, so each test runs this
//! executable again with its own name as the filter.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use tare::Device;

use crate::fake;

const ROLE: &str = "TARE_TEST_ROLE";

/// What a scenario runs on.
#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Cpu,
    Fake,
    Gpu,
}

impl Backend {
    pub fn device(self) -> Device {
        if self == Self::Cpu { Device::cpu() } else { Device::cuda(0) }
    }

    /// The fake runs no kernels, so values mean nothing there.
    pub fn computes(self) -> bool {
        self != Self::Fake
    }

    pub fn machine(self) -> Machine {
        match self {
            Self::Fake => Machine::with_driver().with_libraries(&["libcublas.so.13", "libnvrtc.so.13"]),
            _ => Machine::new(),
        }
    }

    /// Some scenarios fill the card, so those on a real one take turns.
    pub fn turn(self) -> impl Sized {
        static CARD: Mutex<()> = Mutex::new(());
        (self == Self::Gpu).then(|| CARD.lock())
    }
}

/// Declares a test for each of the named back ends, which runs `fn $scenario(Backend)` in a process of its own.
macro_rules! isolate {
    ($scenario:ident on $($backend:ident),+) => {
        mod $scenario {
            $(crate::machine::isolate!(@$backend, |backend: crate::machine::Backend| {
                let _turn = backend.turn();
                crate::machine::in_child("", || backend.machine(), || super::$scenario(backend));
            });)+
        }
    };
    (@cpu, $run:expr) => { #[test] fn cpu() { $run(crate::machine::Backend::Cpu) } };
    (@fake, $run:expr) => { #[test] fn fake() { $run(crate::machine::Backend::Fake) } };
    (@gpu, $run:expr) => { #[test] #[ignore = "needs a GPU"] fn gpu() { $run(crate::machine::Backend::Gpu) } };
}
pub(crate) use isolate;

/// The part that this process plays, if it is a child.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// Runs `body` in a child on `machine`. A test with several of these gives each a different `part`.
pub fn in_child(part: &str, machine: impl FnOnce() -> Machine, body: impl FnOnce()) {
    match role() {
        None => machine().run(part),
        Some(role) if role == part => body(),
        Some(_) => {}
    }
}

/// A folder and an environment for children.
pub struct Machine {
    test: String,
    root: tempfile::TempDir,
    variables: Vec<(String, std::ffi::OsString)>,
}

impl Machine {
    /// This machine as it is.
    pub fn new() -> Self {
        let test = std::thread::current().name().expect("a test's thread bears its name").into();
        Self { test, root: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    /// One with the fake driver and an empty kernel cache.
    pub fn with_driver() -> Self {
        let machine = Self::new().link("driver/libcuda.so.1", fake::library());
        machine.point("LD_LIBRARY_PATH", "driver").point("TARE_CACHE_DIR", "cache").set("TARE_CUDA_LIBS", "")
    }

    /// Installs the fake under these names, in the one folder that is searched.
    pub fn with_libraries(self, names: &[&str]) -> Self {
        let install = |machine: Self, name| machine.link(&format!("libraries/{name}"), fake::library());
        names.iter().fold(self.point("TARE_CUDA_LIBS", "libraries"), install)
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    /// Makes or replaces a symbolic link.
    pub fn link(self, relative: &str, target: &Path) -> Self {
        let path = self.path(relative);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        _ = std::fs::remove_file(&path);
        std::os::unix::fs::symlink(target, path).unwrap();
        self
    }

    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// Sets a variable to a path within the folder.
    pub fn point(self, name: &str, relative: &str) -> Self {
        let path = self.path(relative);
        self.set(name, path)
    }

    /// The child must succeed, and say nothing on standard error, which is where the fake reports misuse.
    pub fn run(&self, part: &str) {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([&self.test, "--exact", "--include-ignored", "--nocapture"]);
        let output = child.envs(self.variables.clone()).env(ROLE, part).output().unwrap();
        let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(output.status.success() && errors.is_empty(), "{part} {}\n{out}\n{errors}", output.status);
        assert!(out.contains("running 1 test"), "{out}");
    }
}
