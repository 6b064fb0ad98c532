//! Compiles modules with NVRTC, and keeps the cubins on disk.

use std::ffi::{CString, c_char, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::nvrtc::sys::nvrtcProgram;
use tare_kernels::cuda::{HEADERS, Module};

use super::api::{Failure, Nvrtc, output};
use super::find::{self, variable};
use crate::device::{diagnosis::LibraryFound, host};
use crate::{Error, Result, error};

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

/// With a card's capability, this also tells whether NVRTC can serve it.
pub fn describe_nvrtc(newest_major: u32, capability: Option<u32>) -> Result<LibraryFound> {
    let (nvrtc, path) = Nvrtc::get(newest_major)?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call only writes its outputs.
    unsafe { nvrtc.nvrtcVersion(&mut major, &mut minor) }?;
    let is_older = capability.map(|capability| target(capability, newest_major)).transpose()? != capability;
    let remark = if is_older { " (older than the card, so the driver finishes compiling)" } else { "" };
    Ok(LibraryFound { path: path.clone(), version: format!("{major}.{minor}{remark}") })
}

/// The capability to compile for: the card's, or else the newest before it that NVRTC knows, whose PTX the driver can
/// finish.
fn target(capability: u32, newest_major: u32) -> Result<u32> {
    // The host counts on what kernels have from these on: tensor cores, and waiting for their turn in a graph.
    const GENERATIONS: [u32; 2] = [80, 90];
    let (nvrtc, path) = Nvrtc::get(newest_major)?;
    // SAFETY: the call only writes its output.
    let mut known = vec![0u32; output(|count| unsafe { nvrtc.nvrtcGetNumSupportedArchs(count) })? as usize];
    // SAFETY: the list has the length that NVRTC gave.
    unsafe { nvrtc.nvrtcGetSupportedArchs(known.as_mut_ptr().cast()) }?;
    let oldest = GENERATIONS.into_iter().rfind(|&first| first <= capability).unwrap_or(0);
    known.into_iter().filter(|known| (oldest..=capability).contains(known)).max().ok_or_else(|| {
        let remedy = find::NVRTC.remedy(newest_major);
        error!(Device, "NVRTC at {} cannot compile for sm_{capability}; {remedy}", path.display())
    })
}

fn options(capability: u32, target: u32) -> [String; 3] {
    let architecture = match capability {
        _ if target != capability => format!("compute_{target}"),
        // Hopper's own instructions need the suffix.
        90 => "sm_90a".into(),
        _ => format!("sm_{capability}"),
    };
    // NVRTC before 13.2 takes a generic lambda for host code, unless told otherwise.
    [format!("--gpu-architecture={architecture}"), "--std=c++17".into(), "-default-device".into()]
}

/// A cubin, or PTX for a card that is newer than NVRTC. The driver loads either.
pub fn compile(module: &Module, capability: u32, newest_major: u32) -> Result<Vec<u8>> {
    type Getter<T> = unsafe fn(&Nvrtc, nvrtcProgram, *mut T) -> Result<(), Failure>;
    let (nvrtc, path) = Nvrtc::get(newest_major)?;
    let text = |text: &str| CString::new(text).unwrap_or_default();
    let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<*const c_char>>();
    let (source, name) = (text(&format!("{}\n#line 1\n{}", module.definitions, module.source)), text(module.name));
    let (names, headers): (Vec<_>, Vec<_>) = HEADERS.iter().map(|(name, header)| (text(name), text(header))).unzip();
    let target = target(capability, newest_major)?;
    let options = options(capability, target).map(|option| text(&option));
    let [names, headers, options] = [&names[..], &headers, &options].map(pointers);
    // SAFETY: every string outlives the program, each buffer has the size that NVRTC asked for, and the program is
    // destroyed once, last.
    unsafe {
        let (source, name, count) = (source.as_ptr(), name.as_ptr(), headers.len() as c_int);
        let mut program =
            output(|p| nvrtc.nvrtcCreateProgram(p, source, name, count, headers.as_ptr(), names.as_ptr()))?;
        let fetch = |size: Getter<usize>, get: Getter<c_char>| {
            let mut bytes = vec![0u8; output(|bytes| size(nvrtc, program, bytes))?];
            get(nvrtc, program, bytes.as_mut_ptr().cast()).map(|()| bytes).map_err(Error::from)
        };
        let cubin = match nvrtc.nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr()) {
            Ok(()) if target == capability => fetch(Nvrtc::nvrtcGetCUBINSize, Nvrtc::nvrtcGetCUBIN),
            Ok(()) => fetch(Nvrtc::nvrtcGetPTXSize, Nvrtc::nvrtcGetPTX),
            Err(failure) => fetch(Nvrtc::nvrtcGetProgramLogSize, Nvrtc::nvrtcGetProgramLog).and_then(|log| {
                let (log, file, path) = (String::from_utf8_lossy(&log), module.name, path.display());
                let log = log.trim_end_matches(['\0', '\n']);
                Err(error!(Device, "{path} cannot compile {file} for sm_{capability} ({failure}): {log}"))
            }),
        };
        let destroyed = nvrtc.nvrtcDestroyProgram(&mut program);
        cubin.and_then(|cubin| Ok(destroyed.map(|()| cubin)?))
    }
}

/// The cubin of each module, from the cache or else compiled, several at a time.
pub fn cubins(modules: &[&Module], capability: u32, newest_major: u32) -> Result<Vec<Vec<u8>>> {
    // The file stands for NVRTC's version and so for its target, which only loading it would tell.
    let compiler = find::NVRTC.candidates(newest_major)?.swap_remove(0).0;
    let compiler = (compiler.canonicalize().ok(), compiler.metadata().map(|file| file.len()).ok());
    let common = digest((compiler, options(capability, capability), HEADERS));
    let cubin = |module: &Module| {
        let file = kernel_cache().map(|folder| folder.join(format!("{:016x}.cubin", digest((common, module)))));
        if let Some(cubin) = file.as_deref().and_then(recall) {
            return Ok(cubin);
        }
        // The cache only saves time, so a failure to write it is no error.
        compile(module, capability, newest_major).inspect(|cubin| _ = file.and_then(|file| store(&file, cubin)))
    };
    let next = AtomicUsize::new(0);
    let jobs: Vec<_> = modules.iter().map(|module| (std::sync::OnceLock::new(), module)).collect();
    let work = || {
        while let Some((slot, module)) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
            _ = slot.set(cubin(module));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..host::cores().min(modules.len()) {
            // NVRTC recurses deeply, and the caller's stack may be small.
            _ = std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
        }
    });
    // Any is left only if no thread could start.
    work();
    jobs.into_iter().filter_map(|(slot, _)| slot.into_inner()).collect()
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
