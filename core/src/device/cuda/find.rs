//! Finds cuBLAS, NVRTC and NCCL by looking at file names: nothing is loaded or run until it is needed.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

use super::OLDEST_MAJOR;
use crate::{Result, error};

/// A library that comes with CUDA rather than with the driver.
pub struct Wanted {
    title: &'static str,
    stem: &'static str,
    /// A library that it opens by name, which the loader would not find in a folder that only we searched.
    sister: &'static str,
    /// NVIDIA's package on PyPI, without the `nvidia-`.
    package: &'static str,
}

pub const CUBLAS: Wanted = Wanted { title: "cuBLAS", stem: "cublas", sister: "cublasLt", package: "cublas" };
pub const NVRTC: Wanted = Wanted { title: "NVRTC", stem: "nvrtc", sister: "nvrtc-builtins", package: "cuda-nvrtc" };
/// Its files are all numbered 2, whichever CUDA they are for.
pub const NCCL: Wanted = Wanted { title: "NCCL", stem: "nccl", sister: "", package: "nccl" };

impl Wanted {
    /// The files that can be used: newest major version first, then in the order of the folders. There is at least one.
    pub fn candidates(&self, newest_major: u32) -> Result<Vec<(PathBuf, u32)>> {
        let found = folders().iter().flat_map(|folder| versions_in(folder, self.stem));
        let majors = if self.stem == NCCL.stem { 2..=2 } else { OLDEST_MAJOR..=newest_major };
        let (mut fit, unfit): (Vec<_>, Vec<_>) = found.partition(|file| majors.contains(&file.1));
        fit.sort_by_key(|(_, major)| Reverse(*major));
        let problem = match (unfit.first(), only_folder()) {
            _ if !fit.is_empty() => return Ok(fit),
            (Some((path, major)), _) => {
                let too_new = format!("but this driver and card go no further than CUDA {newest_major}");
                let fault = if *major > newest_major { too_new } else { format!("older than {OLDEST_MAJOR}") };
                format!("at {} is for CUDA {major}, {fault}", path.display())
            }
            (None, Some(folder)) => format!("was not found in TARE_CUDA_LIBS ({})", folder.display()),
            (None, None) => "was not found".into(),
        };
        Err(error!(Device, "{} {problem}; {}", self.title, self.remedy(newest_major)))
    }

    /// Fills `slot` from the first candidate that loads and has every symbol.
    pub fn load<T>(
        &self,
        slot: &'static OnceLock<(T, PathBuf)>,
        newest_major: u32,
        resolve: fn(&'static Library) -> Result<T, libloading::Error>,
    ) -> Result<&'static (T, PathBuf)> {
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        let mut causes = Vec::new();
        for (path, major) in self.candidates(newest_major)? {
            let sisters = versions_in(path.parent().unwrap_or(&path), self.sister);
            sisters.iter().filter(|sister| sister.1 == major).for_each(|sister| _ = open(&sister.0));
            match open(&path).and_then(resolve) {
                Ok(table) => return Ok(slot.get_or_init(|| (table, path))),
                Err(cause) => causes.push(format!("{} cannot be loaded ({})", path.display(), explain(&cause))),
            }
        }
        Err(error!(Device, "{} at {}; {}", self.title, causes[0], self.remedy(newest_major)))
    }

    pub fn remedy(&self, newest_major: u32) -> String {
        let (major, pin) = if newest_major > 12 { (13, "==13.*") } else { (12, "-cu12") };
        if self.stem == NCCL.stem {
            let otherwise = "or put it on the library path, or in TARE_CUDA_LIBS if that is set";
            return format!("run `pip install nvidia-nccl-cu{major}`, {otherwise}");
        }
        let command = format!("pip install \"nvidia-{}{pin}\"", self.package);
        format!("run `{command}`, install the CUDA {major} toolkit, or name its folder in TARE_CUDA_LIBS")
    }
}

/// Loads a library for good: unloading one of NVIDIA's would run its teardown.
pub fn open(path: &Path) -> Result<&'static Library, libloading::Error> {
    // SAFETY: the file bears the name of MPI or one of NVIDIA's libraries, whose initialisers have no preconditions.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }?)))
}

/// The loader's own words.
pub fn explain(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// The CUDA major version in a name such as `libnvrtc.so.13.0` or `nvrtc64_130_0.dll`.
fn major_version(file: &str, stem: &str) -> Option<u32> {
    let digits = match file.strip_suffix(".dll") {
        Some(file) => file.strip_prefix(stem)?.strip_prefix("64_").filter(|rest| !rest.contains('.'))?.get(..2)?,
        None => file.strip_prefix("lib")?.strip_prefix(stem)?.strip_prefix(".so.")?.split('.').next()?,
    };
    digits.parse().ok()
}

/// Shortest name first, which is the one that the loader knows.
fn versions_in(folder: &Path, stem: &str) -> Vec<(PathBuf, u32)> {
    let version = |path: PathBuf| major_version(path.file_name()?.to_str()?, stem).map(|major| (path, major));
    let mut files: Vec<_> = children(folder, "").filter_map(version).filter(|file| file.0.is_file()).collect();
    files.sort_by_key(|(path, _)| path.as_os_str().len());
    files
}

/// What a folder holds under names that start with `prefix`, last name first.
fn children(folder: &Path, prefix: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    named.map(|entry| entry.path()).collect::<std::collections::BTreeSet<_>>().into_iter().rev()
}

/// The path in an environment variable that is set and not empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn only_folder() -> Option<PathBuf> {
    variable("TARE_CUDA_LIBS")
}

/// Every folder to look in, best first.
fn folders() -> &'static [PathBuf] {
    static FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FOLDERS.get_or_init(|| only_folder().map_or_else(usual_folders, |folder| vec![folder]))
}

fn usual_folders() -> Vec<PathBuf> {
    let list = |name| variable(name).map_or(Vec::new(), |value| env::split_paths(&value).collect());
    let within = |root: PathBuf| ["lib64", "lib", "bin/x64", "bin", "Library/bin"].map(|folder| root.join(folder));
    let mut folders = list(if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" });
    folders.extend(["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable).flat_map(within));

    // The loader's cache holds whole paths, each ended by a zero.
    let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
    let paths = cache.split(|&byte| byte == 0).filter_map(|path| str::from_utf8(path).ok());
    let ours = paths.filter(|path| ["/libcublas.so", "/libnvrtc.so", "/libnccl.so"].iter().any(|it| path.contains(it)));
    folders.extend(ours.filter_map(|path| Some(Path::new(path).parent()?.to_owned())));
    folders.extend(within("/usr/local/cuda".into()));
    folders.extend(children("/usr/local".as_ref(), "cuda-").chain(["/opt/cuda".into()]).flat_map(within));

    // Python's packages are found by their layout, since starting Python takes longer than all the rest.
    // An interpreter's prefix is its own folder on Windows and the one above elsewhere; it may be a link.
    let pythons = list("PATH").into_iter().flat_map(|folder| ["python3", "python.exe"].map(|name| folder.join(name)));
    let pythons = pythons.filter_map(|python| Some([python.clone(), python.canonicalize().ok()?])).flatten();
    let prefixes = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable))
        .chain(pythons.flat_map(|python| python.ancestors().skip(1).take(2).map(PathBuf::from).collect::<Vec<_>>()))
        .chain(variable("HOME").map(|home| home.join(".local")))
        .chain(["/usr/local".into()]);
    let libraries = prefixes.flat_map(|prefix| children(&prefix.join("lib"), "python3").chain([prefix.join("Lib")]));
    let sites = libraries.flat_map(|library| ["site-packages", "dist-packages"].map(|site| library.join(site)));
    for nvidia in list("PYTHONPATH").into_iter().chain(sites).map(|site| site.join("nvidia")) {
        // `cu13` holds all of CUDA 13; CUDA 12 has `cublas` and `cuda_nvrtc`.
        let packages = children(&nvidia, "cu").chain([nvidia.join("nccl")]);
        folders.extend(packages.flat_map(|package| ["lib", "bin/x86_64", "bin"].map(|f| package.join(f))));
    }
    let mut seen = HashSet::new();
    folders.retain(|folder| folder.is_absolute() && folder.canonicalize().is_ok_and(|real| seen.insert(real)));
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_versions_from_file_names() {
        for (file, stem, major) in [
            ("libcublas.so.12", "cublas", Some(12)),
            ("libnvrtc-builtins.so.13.0", "nvrtc-builtins", Some(13)),
            ("nvrtc64_120_0.dll", "nvrtc", Some(12)),
            ("cublas64_13.dll", "cublas", Some(13)),
            ("libcublasLt.so.12", "cublas", None),
            ("libnvrtc.alt.so.13", "nvrtc", None),
            ("libcublas.so", "cublas", None),
        ] {
            assert_eq!(major_version(file, stem), major, "{file}");
        }
    }
}
