//! What the machine has for running on a GPU, as plain data. Every error here names its remedy, in one line.

use std::path::PathBuf;

use tare_kernels::cuda::Module;

pub use super::host::cores;
use super::{Device, cuda, pool::Raw};
use crate::Result;

/// What `tare doctor` reports.
#[derive(Clone, Debug)]
pub struct Findings {
    /// The newest CUDA that the driver supports, such as "13.0".
    pub driver: Result<String>,
    /// The cards, in the order of their numbers.
    pub cards: Result<Vec<CardFound>>,
    /// cuBLAS, loaded to prove that it can be.
    pub cublas: Result<LibraryFound>,
    /// NVRTC, likewise.
    pub nvrtc: Result<LibraryFound>,
    /// MPI and NCCL, which only training on several devices needs.
    pub mpi: Result<LibraryFound>,
    /// As `mpi`.
    pub nccl: Result<LibraryFound>,
    /// Where compiled kernels are kept; `None` if the user has no cache folder.
    pub kernel_cache: Option<PathBuf>,
}

/// An NVIDIA card.
#[derive(Clone, Debug)]
pub struct CardFound {
    /// The model.
    pub name: String,
    /// The compute capability, such as 90 for 9.0.
    pub capability: u32,
    /// The size of its memory.
    pub total_bytes: usize,
}

/// A library that is loaded at run time.
#[derive(Clone, Debug)]
pub struct LibraryFound {
    /// The file.
    pub path: PathBuf,
    /// The version that it reports, such as "13.0".
    pub version: String,
}

/// Looks for everything. It opens no card.
pub fn examine() -> Findings {
    let cards = cuda::card_count().and_then(|count| (0..count).map(cuda::describe).collect::<Result<Vec<_>>>());
    let capability = cards.iter().flatten().next().map(|card| card.capability);
    let newest = cuda::newest_major(capability);
    Findings {
        driver: cuda::driver_version().map(cuda::version_text),
        cards,
        cublas: cuda::describe_blas(newest),
        nvrtc: cuda::describe_nvrtc(newest, capability),
        mpi: super::ranks::describe_mpi(),
        nccl: cuda::describe_nccl(newest),
        kernel_cache: cuda::kernel_cache(),
    }
}

/// Why [`Device::auto`] chooses the CPU; `None` if it chooses a GPU.
pub fn why_cpu() -> Option<String> {
    cuda::first_usable().err().map(|error| error.to_string())
}

/// The free and total bytes of a card, which this opens, or of the host if they are known.
pub fn free_and_total(device: Device) -> Result<Option<(usize, usize)>> {
    device.room()
}

/// Compiles a module, without the cache. It needs NVRTC, and neither a driver nor a card.
pub fn compile(module: &Module, capability: u32) -> Result<Vec<u8>> {
    cuda::compile(module, capability, cuda::newest_major(Some(capability)))
}
