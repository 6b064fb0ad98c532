//! Host memory that the card copies to and from while the host does other things.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult};

use super::api::output;
use super::gpu::{Account, Gpu};
use crate::device::lock;
use crate::device::ranks::waiting;
use crate::{Bytes, Error, Result};

/// A pinned buffer, whose contents can be reached only while no copy is using them.
pub struct Pinned {
    gpu: Arc<Gpu>,
    memory: *mut c_void,
    bytes: usize,
    /// Recorded after each copy.
    copied: CUevent,
}

// SAFETY: the buffer and the event belong to this value alone, and every method binds the context.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let mut pinned = Self { gpu: gpu.clone(), memory: null_mut(), bytes, copied: null_mut() };
        // Declared second, so that after a failure it is unlocked before `pinned` is dropped.
        let _loaded = lock(&gpu.loaded);
        // SAFETY: the calls only write their outputs, and the new memory is `bytes` long.
        let made = gpu.measure(Account::Rounding, || unsafe {
            pinned.copied = output(|e| gpu.driver.cuEventCreate(e, CUevent_flags::CU_EVENT_DISABLE_TIMING as _))?;
            pinned.memory = output(|memory| gpu.driver.cuMemHostAlloc(memory, bytes.max(1), 0))?;
            pinned.memory.cast::<u8>().write_bytes(0, bytes);
            Ok::<_, Error>(())
        });
        made.map_err(|error| error.context(format_args!("cannot pin {} of host memory", Bytes(bytes))))?;
        Ok(pinned)
    }

    /// The contents, once the last copy is over.
    pub fn wait(&mut self) -> Result<&mut [u8]> {
        self.gpu.bind()?;
        let _waiting = waiting();
        // SAFETY: the event is ours; once it has passed, nothing else uses the buffer until `self` is borrowed again.
        unsafe {
            self.gpu.driver.cuEventSynchronize(self.copied)?;
            Ok(std::slice::from_raw_parts_mut(self.memory.cast(), self.bytes))
        }
    }

    /// The contents, if the last copy is over.
    pub fn if_idle(&mut self) -> Result<Option<&[u8]>> {
        self.gpu.bind()?;
        // SAFETY: as in `wait`.
        unsafe {
            match self.gpu.driver.cuEventQuery(self.copied) {
                Err(failure) if failure.status == CUresult::CUDA_ERROR_NOT_READY as i32 => Ok(None),
                outcome => Ok(Some(outcome.map(|()| std::slice::from_raw_parts(self.memory.cast(), self.bytes))?)),
            }
        }
    }

    /// Queues a copy of the first `len` bytes to the card.
    pub fn send(&mut self, address: u64, len: usize) -> Result<()> {
        let Gpu { driver, stream, .. } = *self.gpu;
        self.gpu.bind()?;
        // SAFETY: the copy stays within the buffer, which the event guards until it is over.
        unsafe {
            driver.cuMemcpyHtoDAsync_v2(address, self.memory, len.min(self.bytes), stream)?;
            Ok(driver.cuEventRecord(self.copied, stream)?)
        }
    }

    /// Queues a copy from the card.
    pub fn fetch(&mut self, address: u64) -> Result<()> {
        let Gpu { driver, stream, .. } = *self.gpu;
        self.gpu.bind()?;
        // SAFETY: as in `send`.
        unsafe {
            driver.cuMemcpyDtoHAsync_v2(self.memory, address, self.bytes, stream)?;
            Ok(driver.cuEventRecord(self.copied, stream)?)
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let driver = self.gpu.driver;
        // SAFETY: both are ours, and `dispose` waits for the copies.
        self.gpu.dispose(Account::Rounding, || unsafe {
            let freed = if self.memory.is_null() { Ok(()) } else { driver.cuMemFreeHost(self.memory) };
            freed.and(if self.copied.is_null() { Ok(()) } else { driver.cuEventDestroy_v2(self.copied) })
        });
    }
}
