//! NVIDIA cards: which there are, and whether they can be used.

pub mod api;
mod compile;
pub mod find;
mod gpu;
mod graph;
mod launch;
mod nccl;
mod pinned;

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};
use tare_kernels::cuda::Card;

use super::diagnosis::{CardFound, LibraryFound};
use crate::{Result, ensure, error};
use api::{Blas, Driver, output};

pub use compile::{cache_dir, compile, describe_nvrtc, kernel_cache};
pub use gpu::Gpu;
pub use graph::Graph;
pub use nccl::describe_nccl;
pub use pinned::Pinned;

const OLDEST_MAJOR: u32 = 12;
const DRIVER_REMEDY: &str = "install NVIDIA's driver, version 525 or later, or use the CPU";

static EXITING: AtomicBool = AtomicBool::new(false);

/// Whether exit handlers have begun to run, after which NVIDIA's libraries may be half torn down.
pub fn exiting() -> bool {
    EXITING.load(Ordering::Relaxed)
}

/// Exit handlers run last first, so this is called after anything that may have registered NVIDIA's.
fn watch_for_exit() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn note() {
        EXITING.store(true, Ordering::Relaxed);
    }
    atexit(note);
}

/// The newest CUDA that the driver supports, such as 12040 for 12.4.
pub fn driver_version() -> Result<u32> {
    let driver = Driver::get()?;
    // SAFETY: the call only writes its output, and needs no `cuInit`.
    Ok(output(|version| unsafe { driver.cuDriverGetVersion(version) })? as u32)
}

pub fn version_text(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The newest major version of cuBLAS and NVRTC that could serve a card, given the driver if there is one.
pub fn newest_major(capability: Option<u32>) -> u32 {
    newest_for(driver_version().unwrap_or(u32::MAX), capability.unwrap_or(u32::MAX))
}

fn newest_for(driver_version: u32, capability: u32) -> u32 {
    // CUDA 13 dropped the cards before Turing.
    if capability < 75 { OLDEST_MAJOR } else { driver_version / 1000 }
}

/// Starts the driver. There is at least one card, or else an error.
pub fn card_count() -> Result<usize> {
    let (driver, version) = (Driver::get()?, driver_version()?);
    let (fit, version) = (version >= 1000 * OLDEST_MAJOR, version_text(version));
    ensure!(fit, Device, "the NVIDIA driver is too old (it supports CUDA {version}); {DRIVER_REMEDY}");
    // SAFETY: neither call has a precondition.
    let count = unsafe { driver.cuInit(0).and_then(|()| output(|count| driver.cuDeviceGetCount(count))) };
    let advice = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use the CPU";
    let count = count.map_err(|failure| error!(Device, "the NVIDIA driver offers no GPU ({failure}); {advice}"))?;
    ensure!(count > 0, Device, "the NVIDIA driver offers no GPU; {advice}");
    Ok(count as usize)
}

/// A card that exists, but need not be open.
#[derive(Clone, Copy)]
pub struct Identity {
    driver: &'static Driver,
    handle: CUdevice,
    card: Card,
    newest_major: u32,
    /// Whether a kernel in a graph can start before the one that it follows has ended.
    overlaps_launches: bool,
    /// Whether its memory is the host's, as on Jetson and DGX Spark.
    is_integrated: bool,
}

pub fn identify(ordinal: usize) -> Result<Identity> {
    let (driver, count) = (Driver::get()?, card_count()?);
    ensure!(ordinal < count, Device, "there is no cuda:{ordinal}; the last card here is cuda:{}", count - 1);
    // SAFETY: the driver has started, and the call only writes its output.
    let handle = output(|handle| unsafe { driver.cuDeviceGet(handle, ordinal as c_int) })?;
    // SAFETY: likewise, of a card that the driver named.
    let read = |attribute| output(|value| unsafe { driver.cuDeviceGetAttribute(value, attribute, handle) });
    let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let card = Card {
        capability: (10 * major + read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32,
        multiprocessors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
    };
    let version = driver_version()?;
    let overlaps_launches = card.capability >= 90 && version >= 12030;
    let newest_major = newest_for(version, card.capability);
    let is_integrated = read(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    Ok(Identity { driver, handle, card, newest_major, overlaps_launches, is_integrated })
}

pub fn describe(ordinal: usize) -> Result<CardFound> {
    let Identity { driver, handle, card, .. } = identify(ordinal)?;
    let mut name = [0u8; 256];
    // SAFETY: the driver named this card, and the buffer is longer than it is said to be.
    let total_bytes = unsafe {
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle)?;
        output(|bytes| driver.cuDeviceTotalMem_v2(bytes, handle))?
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    Ok(CardFound { name, capability: card.capability, total_bytes })
}

pub fn describe_blas(newest_major: u32) -> Result<LibraryFound> {
    use cudarc::cublas::sys::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION};
    let (blas, path) = Blas::get(newest_major)?;
    // SAFETY: the call only writes its output.
    let read = |property| output(|value| unsafe { blas.cublasGetProperty(property, value) });
    Ok(LibraryFound { path: path.clone(), version: format!("{}.{}", read(MAJOR_VERSION)?, read(MINOR_VERSION)?) })
}

/// The first card that has both libraries. Loading them is slow, so they are only looked for.
pub fn first_usable() -> Result<usize> {
    let usable = |ordinal| {
        let newest = identify(ordinal)?.newest_major;
        find::NVRTC.candidates(newest).and_then(|_| find::CUBLAS.candidates(newest)).map(|_| ordinal)
    };
    let count = card_count()?;
    usable(0).or_else(|error| (1..count).find_map(|ordinal| usable(ordinal).ok()).ok_or(error))
}
