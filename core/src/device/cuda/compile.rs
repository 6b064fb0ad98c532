//! Compiles modules with NVRTC, and keeps the cubins on disk.

use std::ffi::{CString, c_char, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use tare_kernels::cuda::{HEADERS, Module};

use super::api::{Nvrtc, output};
use super::find::{self, variable};
use crate::device::{diagnosis::LibraryFound, host};
use crate::{Result, error};

/// The folder for what tare can make or fetch again: `TARE_CACHE_DIR`, or `tare` in the user's cache folder. It is
/// `None` if the environment names neither, and may not exist yet.
pub fn cache_dir() -> Option<PathBuf> {
    let users = match std::env::consts::OS {
        "windows" => variable("LOCALAPPDATA"),
        "macos" => variable("HOME").map(|home| home.join("Library/Caches")),
        _ => variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache"))),
    };
    variable("TARE_CACHE_DIR").or(users.map(|folder| folder.join("tare")))
}

pub fn kernel_cache() -> Option<PathBuf> {
    Some(cache_dir()?.join("kernels"))
}

pub fn describe_nvrtc(newest_major: u32) -> Result<LibraryFound> {
    let (nvrtc, path) = Nvrtc::get(newest_major)?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call only writes its outputs.
    unsafe { nvrtc.nvrtcVersion(&mut major, &mut minor) }?;
    Ok(LibraryFound { path: path.clone(), version: format!("{major}.{minor}") })
}

fn options(capability: u32) -> [String; 3] {
    // Hopper's own instructions need the suffix.
    let architecture = format!("--gpu-architecture=sm_{capability}{}", if capability == 90 { "a" } else { "" });
    // NVRTC before 13.2 takes a generic lambda for host code, unless told otherwise.
    [architecture, "--std=c++17".into(), "-default-device".into()]
}

pub fn compile(module: &Module, capability: u32, newest_major: u32) -> Result<Vec<u8>> {
    let (nvrtc, path) = Nvrtc::get(newest_major)?;
    let text = |text: &str| CString::new(text).unwrap_or_default();
    let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<*const c_char>>();
    let (source, name) = (text(&format!("{}\n#line 1\n{}", module.definitions, module.source)), text(module.name));
    let (names, headers): (Vec<_>, Vec<_>) = HEADERS.iter().map(|(name, header)| (text(name), text(header))).unzip();
    let options = options(capability).map(|option| text(&option));
    let [names, headers, options] = [&names[..], &headers, &options].map(pointers);
    // SAFETY: every string outlives the program, each buffer has the size that NVRTC asked for, and the program is
    // destroyed once, last.
    unsafe {
        let (source, name, count) = (source.as_ptr(), name.as_ptr(), headers.len() as c_int);
        let mut program =
            output(|p| nvrtc.nvrtcCreateProgram(p, source, name, count, headers.as_ptr(), names.as_ptr()))?;
        let cubin = (|| {
            if let Err(failure) = nvrtc.nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr()) {
                let mut log = vec![0u8; output(|bytes| nvrtc.nvrtcGetProgramLogSize(program, bytes))? + 1];
                nvrtc.nvrtcGetProgramLog(program, log.as_mut_ptr().cast())?;
                let (log, file, path) = (String::from_utf8_lossy(&log), module.name, path.display());
                // 5 is an invalid option, and only the architecture varies.
                let advice = if failure.status == 5 { "; this card needs another version of NVRTC" } else { "" };
                let log = log.trim_end_matches(['\0', '\n']);
                return Err(error!(
                    Device,
                    "{path} cannot compile {file} for sm_{capability} ({failure}){advice}: {log}"
                ));
            }
            let mut cubin = vec![0u8; output(|bytes| nvrtc.nvrtcGetCUBINSize(program, bytes))?];
            nvrtc.nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast())?;
            Ok(cubin)
        })();
        let destroyed = nvrtc.nvrtcDestroyProgram(&mut program);
        cubin.and_then(|cubin| Ok(destroyed.map(|()| cubin)?))
    }
}

/// The cubin of each module, from the cache or else compiled, several at a time.
pub fn cubins(modules: &[&Module], capability: u32, newest_major: u32) -> Result<Vec<Vec<u8>>> {
    // The file stands for NVRTC's version, which only loading it would tell.
    let compiler = find::NVRTC.candidates(newest_major)?.swap_remove(0).0;
    let compiler = (compiler.canonicalize().ok(), compiler.metadata().map(|file| file.len()).ok());
    let common = digest((compiler, options(capability), HEADERS));
    let cubin = |module: &Module| {
        let file = kernel_cache().map(|folder| folder.join(format!("{:016x}.cubin", digest((common, module)))));
        if let Some(cubin) = file.as_deref().and_then(recall) {
            return Ok(cubin);
        }
        // The cache only saves time, so a failure to write it is no error.
        compile(module, capability, newest_major).inspect(|cubin| _ = file.and_then(|file| store(&file, cubin)))
    };
    let (next, slots) = (AtomicUsize::new(0), vec![std::sync::OnceLock::new(); modules.len()]);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices
            .take_while(|&index| index < modules.len())
            .for_each(|index| _ = slots[index].set(cubin(modules[index])));
    };
    std::thread::scope(|scope| {
        for _ in 1..host::cores().min(modules.len()) {
            // NVRTC recurses deeply. If a thread cannot start, the others do its share.
            _ = std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
        }
        work();
    });
    slots.into_iter().filter_map(std::sync::OnceLock::into_inner).collect()
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A file is the cubin and then its digest: the driver trusts whatever it is given.
fn recall(file: &Path) -> Option<Vec<u8>> {
    let contents = std::fs::read(file).ok()?;
    let (cubin, sum) = contents.split_last_chunk()?;
    (digest(cubin) == u64::from_le_bytes(*sum)).then(|| cubin.to_vec())
}

fn store(file: &Path, cubin: &[u8]) -> Option<()> {
    std::fs::create_dir_all(file.parent()?).ok()?;
    let draft = file.with_extension(format!("{:x}", digest((std::process::id(), std::thread::current().id()))));
    let written = std::fs::write(&draft, [cubin, &digest(cubin).to_le_bytes()].concat());
    written.and_then(|()| std::fs::rename(&draft, file)).inspect_err(|_| _ = std::fs::remove_file(&draft)).ok()
}
