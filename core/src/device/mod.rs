//! Where tensors live and kernels run: the host, or an NVIDIA card.
//!
//! Memory is named by its address. Whoever passes one promises that the bytes lie in a live [`Block`] of that device,
//! and that nothing else writes them meanwhile; on a GPU the device's one stream orders all work.
//!
//! Locks are taken in one order: a pool, the list of open cards, a card's state.

mod cuda;
pub mod diagnosis;
mod host;
mod memory;
mod order;
mod pace;
mod pool;
pub mod ranks;
mod transfer;
mod work;

use std::fmt;
use std::str::FromStr;

use tare_kernels::{Precision, Processor, Target};

use crate::{Error, Result, ensure, error, lock};
use cuda::Gpu;

pub use cuda::cache_dir;
pub(crate) use cuda::exiting;
pub(crate) use memory::{Block, Meter};
pub use memory::{LayerUse, MemoryUse};
pub(crate) use transfer::{STAGING_SLOTS, Staging, Watch};
pub(crate) use work::{Call, Recording};

/// The workspace that cuBLAS is given, whatever the card.
pub(crate) const BLAS_WORKSPACE: usize = 4 << 20;

/// The CPU or a GPU. This is only a description: nothing is opened until it is needed, so a plan can name a GPU that
/// the machine lacks. It parses from `cpu`, `cuda` or `cuda:N`.
///
/// ```
/// # use tare_core as tare;
/// let device: tare::Device = "cuda".parse()?;
/// assert_eq!(device, tare::Device::cuda(0));
/// assert_eq!(device.to_string(), "cuda:0");
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    /// The card's number, or `None` for the CPU.
    ordinal: Option<usize>,
    /// The CPU's; 0 for a card.
    threads: usize,
}

impl Device {
    /// The CPU, with a thread for each core that the process may use.
    pub fn cpu() -> Self {
        Self { ordinal: None, threads: host::cores() }
    }

    /// The CPU with this many threads, from 1 to 1,024. All CPU devices share their memory.
    pub fn cpu_with_threads(n: usize) -> Result<Self> {
        ensure!((1..=1024).contains(&n), Invalid, "the number of threads must be from 1 to 1024, not {n}");
        Ok(Self { ordinal: None, threads: n })
    }

    /// An NVIDIA card, counted from 0.
    pub fn cuda(ordinal: usize) -> Self {
        Self { ordinal: Some(ordinal), threads: 0 }
    }

    /// The first GPU for which the driver, NVRTC and cuBLAS are all installed, or else the CPU.
    pub fn auto() -> Self {
        cuda::first_usable().map_or_else(|_| Self::cpu(), Self::cuda)
    }

    /// Whether this is a GPU.
    pub fn is_cuda(self) -> bool {
        self.ordinal.is_some()
    }

    /// Opens the device now rather than at its first use. The error says what is missing and how to get it.
    pub fn open(self) -> Result<()> {
        self.gpu().map(drop)
    }

    /// Waits for all the work given to the device so far, and reports any of it that failed.
    pub fn synchronize(self) -> Result<()> {
        self.gpu()?.map_or(Ok(()), |gpu| gpu.synchronize())
    }

    /// Gives back all that the device holds: its cache and, on a GPU, the cuBLAS handle, the kernels and lastly the
    /// context. It refuses while tensors or training runs live there. The next use opens the device again.
    ///
    /// No program needs to call this before it exits.
    pub fn shutdown(self) -> Result<()> {
        let mut pool = lock(self.pool());
        let live = pool.usage().live;
        ensure!(live.0 == 0, Invalid, "cannot shut down {self}: tensors still hold {live} there; drop them first");
        pool.release()?;
        self.ordinal.map_or(Ok(()), Gpu::shut_down)
    }

    /// What its kernels are sized and run under. The CPU has one precision.
    pub(crate) fn target(self, precision: Precision, fast: bool, tile_bytes: usize) -> Target {
        let processor = if self.is_cuda() { Processor::Cuda } else { Processor::Cpu { threads: self.threads } };
        let precision = if self.is_cuda() { precision } else { Precision::F32 };
        Target { processor, precision, fast, tile_bytes, spare_bytes: 0 }
    }

    /// Whether an address on one device means the same on the other.
    pub(crate) fn same_memory(self, other: Self) -> bool {
        self.ordinal == other.ordinal
    }

    /// The card, open and current on this thread; `None` for the CPU.
    fn gpu(self) -> Result<Option<std::sync::Arc<Gpu>>> {
        self.ordinal.map(Gpu::enter).transpose()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.ordinal.map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}")))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.threads {
            0 => write!(f, "{self}"),
            1 => f.write_str("cpu (1 thread)"),
            threads => write!(f, "cpu ({threads} threads)"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::cpu()),
            ("cuda", _) => Ok(Self::cuda(0)),
            (_, Some(Ok(ordinal))) => Ok(Self::cuda(ordinal)),
            _ => Err(error!(Invalid, "'{text}' is not a device; write cpu, cuda, or cuda:N for card N")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_and_print() {
        for (text, printed) in [("cpu", "cpu"), ("cuda", "cuda:0"), ("cuda:3", "cuda:3")] {
            assert_eq!(text.parse::<Device>().unwrap().to_string(), printed);
        }
        for text in ["", "gpu", "cuda:", "cuda:-1", "cuda0", "cpu:1"] {
            assert!(text.parse::<Device>().unwrap_err().to_string().contains("not a device"), "{text}");
        }
        assert!(Device::cpu_with_threads(0).is_err());
    }

    #[test]
    fn an_absent_card_is_a_one_line_error() {
        let error = Device::cuda(usize::MAX).open().unwrap_err();
        assert_eq!(error.kind(), crate::ErrorKind::Device);
        assert_eq!(error.to_string().lines().count(), 1);
    }
}
