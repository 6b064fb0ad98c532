//! Builds the fake driver, installs it under NVIDIA's names, and questions it.

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The name that the [`hollow`] library knows itself by.
pub const SISTER: &str = "libnvrtc-builtins.so.99.0";

fn build(name: &str, source: &str, options: &[&str]) -> PathBuf {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(folder.path().join("library.rs"), source).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Cstrip=symbols"]).args(options);
    let output = rustc.arg(folder.path().join("library.rs")).arg("--out-dir").arg(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::rename(folder.path().join("liblibrary.so"), &library).unwrap();
    library
}

/// The fake driver, cuBLAS and NVRTC in one.
pub fn library() -> &'static Path {
    static LIBRARY: OnceLock<PathBuf> = OnceLock::new();
    LIBRARY.get_or_init(|| build("fake-cuda.so", include_str!("library.rs"), &[]))
}

/// A library with no functions.
pub fn hollow() -> &'static Path {
    static LIBRARY: OnceLock<PathBuf> = OnceLock::new();
    LIBRARY.get_or_init(|| build("hollow.so", "", &[&format!("-Clink-arg=-Wl,-soname,{SISTER}")]))
}

fn ask(question: &str) -> String {
    static DRIVER: OnceLock<libloading::Library> = OnceLock::new();
    // SAFETY: this is the fake's function, whose answer is a string that it never frees.
    unsafe {
        let driver = DRIVER.get_or_init(|| libloading::Library::new("libcuda.so.1").unwrap());
        let ask = driver.get::<unsafe extern "C" fn(*const c_char) -> *const c_char>("fake_ask").unwrap();
        CStr::from_ptr(ask(CString::new(question).unwrap().as_ptr())).to_str().unwrap().into()
    }
}

/// The functions called since this was last asked.
pub fn calls() -> Vec<String> {
    ask("calls").split_whitespace().map(String::from).collect()
}

/// How many objects live, the context included.
pub fn objects() -> usize {
    ask("objects").parse().unwrap()
}

/// Makes the `nth` call from now fail, counting from 1.
pub fn fail(nth: usize, out_of_memory: bool) {
    ask(&format!("fail {nth} {out_of_memory}"));
}

/// Undoes [`fail`], and names the call that failed, if its turn came.
pub fn failed() -> Option<String> {
    Some(ask("failed")).filter(|call| !call.is_empty())
}

/// What NVRTC last compiled for.
pub fn architecture() -> String {
    ask("architecture")
}
