//! An open card: its context, its streams, its memory, and the order in which they are given up.

use std::collections::BTreeMap;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUcontext, CUstream, CUstream_flags};

use super::api::{Driver, Failure, output};
use super::launch::Loaded;
use super::{Identity, exiting, find, identify, watch_for_exit};
use crate::device::ranks::waiting;
use crate::device::{Device, host, lock};
use crate::{Bytes, Error, ErrorKind, Result, ensure, error};

/// The lines of [`Gpu::accounts`].
#[derive(Clone, Copy)]
pub enum Account {
    Context,
    Blas,
    Kernels,
    Graphs,
    Rounding,
    Nccl,
}

/// Free memory cannot be read before there is a context, so the first line is all that was in use just after.
const ACCOUNTS: [&str; 6] = [
    "context, and other programs",
    "cuBLAS handle and kernels",
    "tare's kernels",
    "graphs",
    "allocation rounding",
    "NCCL",
];

/// Cards stay open until they are shut down; nothing closes them at exit.
static OPEN: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());

/// Unless they say otherwise, methods expect the context to be current, as [`Gpu::enter`] and [`Gpu::bind`] leave it.
pub struct Gpu {
    pub(super) device: Device,
    pub(super) identity: Identity,
    pub(super) driver: &'static Driver,
    context: CUcontext,
    /// All work runs on this.
    pub(super) stream: CUstream,
    /// Graphs are captured on this, so that other threads can go on using the first.
    pub(super) capture_stream: CUstream,
    /// Held through every capture, every use of cuBLAS, and every call that takes or frees memory, some of which wait
    /// for the whole card and so would break a capture.
    pub(super) loaded: Mutex<Loaded>,
    accounts: Mutex<[isize; ACCOUNTS.len()]>,
    /// A failure that had no caller to go to.
    late: Mutex<Option<Error>>,
}

// SAFETY: the driver's handles may be used from any thread on which their context is current; cuBLAS's is locked.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// Opens the card if it is not open, and makes its context current.
    pub fn enter(ordinal: usize) -> Result<Arc<Self>> {
        let mut open = lock(&OPEN);
        let gpu = match open.get(&ordinal) {
            Some(gpu) => gpu.clone(),
            None => open.entry(ordinal).or_insert(Arc::new(Self::open(ordinal)?)).clone(),
        };
        drop(open);
        gpu.bind().map(|()| gpu)
    }

    /// The context may not be current.
    pub fn if_open(ordinal: usize) -> Option<Arc<Self>> {
        lock(&OPEN).get(&ordinal).cloned()
    }

    fn open(ordinal: usize) -> Result<Self> {
        let (device, identity) = (Device::cuda(ordinal), identify(ordinal)?);
        let driver = identity.driver;
        // SAFETY: the driver named this card.
        let context = output(|context| unsafe { driver.cuDevicePrimaryCtxRetain(context, identity.handle) });
        let advice = format!("cannot open {device} (`nvidia-smi` shows what is using it)");
        let context = context.map_err(|failure| Error::from(failure).context(&advice))?;
        watch_for_exit();
        let (loaded, accounts, late) = Default::default();
        let (stream, capture_stream) = (null_mut(), null_mut());
        let mut gpu = Self { device, identity, driver, context, stream, capture_stream, loaded, accounts, late };
        let started = gpu.bind().and_then(|()| {
            for stream in [&mut gpu.stream, &mut gpu.capture_stream] {
                // SAFETY: the context is current.
                *stream = output(|s| unsafe { driver.cuStreamCreate(s, CUstream_flags::CU_STREAM_NON_BLOCKING as _) })?;
            }
            gpu.room().map(|(free, total)| gpu.charge(Account::Context, total as isize - free as isize))
        });
        match started {
            Ok(()) => Ok(gpu),
            Err(error) => {
                _ = gpu.close();
                Err(error.context(advice))
            }
        }
    }

    /// Closes the card if it is open. Its pool must hold nothing.
    pub fn shut_down(ordinal: usize) -> Result<()> {
        let mut open = lock(&OPEN);
        let Some(gpu) = open.get(&ordinal).filter(|_| !exiting()) else { return Ok(()) };
        gpu.bind().and_then(|()| gpu.wait())?;
        match open.remove(&ordinal).map(Arc::try_unwrap) {
            Some(Err(gpu)) => {
                open.insert(ordinal, gpu);
                Err(error!(Invalid, "cannot shut down cuda:{ordinal}: a run or another thread is still using it"))
            }
            gpu => gpu.and_then(Result::ok).map_or(Ok(()), Self::close),
        }
    }

    /// Goes on past a failure, since releasing the context reclaims whatever is left.
    fn close(self) -> Result<()> {
        // SAFETY: the context is current and idle, nothing else refers to these handles, and the context goes last.
        unsafe {
            let mut outcomes = lock(&self.loaded).unload(self.driver);
            let streams = [self.stream, self.capture_stream].into_iter().filter(|stream| !stream.is_null());
            outcomes.extend(streams.map(|stream| self.driver.cuStreamDestroy_v2(stream)));
            outcomes.push(self.driver.cuDevicePrimaryCtxRelease_v2(self.identity.handle));
            outcomes.into_iter().collect::<Result<(), _>>()?;
        }
        lock(&self.late).take().map_or(Ok(()), Err)
    }

    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        Ok(unsafe { self.driver.cuCtxSetCurrent(self.context) }?)
    }

    fn wait(&self) -> Result<()> {
        let _waiting = waiting();
        // SAFETY: the stream lives as long as `self`, and is never captured.
        Ok(unsafe { self.driver.cuStreamSynchronize(self.stream) }?)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.wait()?;
        lock(&self.late).take().map_or(Ok(()), Err)
    }

    /// Keeps an error for the next `synchronize`, `download` or `shut_down` to return.
    pub fn report_later(&self, error: Error) {
        lock(&self.late).get_or_insert(error);
    }

    /// For a `Drop`, on any thread: waits for the stream and calls `destroy`, unless the process is exiting.
    pub(super) fn dispose(&self, account: Account, destroy: impl FnOnce() -> Result<(), Failure>) {
        if !exiting() {
            // A failure here is no reason to keep the object.
            let ready = self.bind().and_then(|()| self.wait());
            let _loaded = lock(&self.loaded);
            let destroyed = self.measure(account, destroy).map_err(Error::from);
            ready.and(destroyed).unwrap_or_else(|error| self.report_later(error));
        }
    }

    /// The free and total bytes.
    pub fn room(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call only writes its outputs.
        unsafe { self.driver.cuMemGetInfo_v2(&mut free, &mut total) }?;
        // The driver leaves out the files that the host has cached, which it drops on demand.
        let available = self.identity.is_integrated.then(host::room).flatten().map_or(0, |room| room.0);
        Ok((free.max(available).min(total), total))
    }

    /// Why the cuBLAS at `path` gave no handle. `NOT_INITIALIZED` (1) comes of a full card and of a broken installation
    /// alike.
    pub(super) fn blas_refusal(&self, failure: Failure, path: &Path) -> Error {
        /// More than a handle takes, even if all its kernels are loaded at once.
        const PLENTY: usize = 1 << 30;
        match self.room() {
            Err(error) => error.context(failure),
            Ok(_) if failure.status != 1 => failure.into(),
            Ok((free, total)) if free < PLENTY.min(total / 2) => error!(OutOfMemory, "{failure}"),
            Ok((free, _)) => {
                let problem = format!("cannot start, though {} is free ({failure})", Bytes(free));
                let remedy = find::CUBLAS.remedy(self.identity.newest_major);
                error!(Device, "cuBLAS at {} {problem}, so it may be damaged or mismatched; {remedy}", path.display())
            }
        }
    }

    /// Charges an account with the fall in free memory across `work`. The caller holds `loaded`.
    pub(super) fn measure<T>(&self, account: Account, work: impl FnOnce() -> T) -> T {
        let (before, outcome, after) = (self.room(), work(), self.room());
        match (before, after) {
            (Ok(before), Ok(after)) => self.charge(account, before.0 as isize - after.0 as isize),
            (Err(error), _) | (_, Err(error)) => self.report_later(error),
        }
        outcome
    }

    fn charge(&self, account: Account, bytes: isize) {
        lock(&self.accounts)[account as usize] += bytes;
    }

    /// What the driver has taken outside the pool. The context need not be current.
    pub fn accounts(&self) -> Vec<(&'static str, usize)> {
        let all = ACCOUNTS.into_iter().zip(lock(&self.accounts).map(|bytes| bytes.max(0) as usize));
        all.filter(|&(name, bytes)| bytes > 0 || name != ACCOUNTS[Account::Nccl as usize]).collect()
    }

    /// Runs `work` under the lock; if the card is full, releases the pool's cache and runs it again.
    pub(super) fn with_room<T>(&self, purpose: &str, mut work: impl FnMut(&mut Loaded) -> Result<T>) -> Result<T> {
        let mut attempt = || work(&mut lock(&self.loaded));
        // cuBLAS has no one status for a kernel that it had no room to load.
        let nearly_full = || self.room().is_ok_and(|(free, _)| free < 16 << 20);
        let full = |error: &Error| error.kind() == ErrorKind::OutOfMemory || nearly_full();
        match attempt() {
            Err(error) if full(&error) => self.device.release_cache()?,
            outcome => return outcome,
        }
        attempt().or_else(|cause| {
            ensure!(full(&cause), Device, "{cause}");
            let (free, total) = self.room()?;
            let lack = format!("{} free of {} is too little {purpose} ({cause})", Bytes(free), Bytes(total));
            let advice = "use a smaller batch or a memory budget, or stop other programs on the card";
            Err(error!(OutOfMemory, "out of memory on {}: {lack}; {advice}", self.device))
        })
    }

    /// [`with_room`](Self::with_room), which charges an account with what `work` takes.
    pub(super) fn spend<T>(&self, on: Account, purpose: &str, work: impl Fn(&mut Loaded) -> Result<T>) -> Result<T> {
        self.with_room(purpose, |loaded| self.measure(on, || work(loaded)))
    }

    /// `None` if the card has no room.
    pub fn allocate(&self, bytes: usize) -> Result<Option<u64>> {
        let _loaded = lock(&self.loaded);
        // SAFETY: the call only writes its output.
        match self.measure(Account::Rounding, || output(|start| unsafe { self.driver.cuMemAlloc_v2(start, bytes) })) {
            Err(failure) if failure.is_out_of_memory() => Ok(None),
            address => Ok(Some(address.inspect(|_| self.charge(Account::Rounding, -(bytes as isize)))?)),
        }
    }

    /// Undoes `allocate`, once the work that may use the memory is done.
    pub fn free(&self, address: u64, bytes: usize) -> Result<()> {
        self.wait()?;
        let _loaded = lock(&self.loaded);
        // SAFETY: the pool frees each of its segments once, and the stream has finished with this one.
        self.measure(Account::Rounding, || unsafe { self.driver.cuMemFree_v2(address) })?;
        self.charge(Account::Rounding, bytes as isize);
        Ok(())
    }

    pub fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let _waiting = waiting();
        // SAFETY: the driver has read memory that is not pinned by the time it returns.
        Ok(unsafe { self.driver.cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream) }?)
    }

    pub fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let _waiting = waiting();
        // SAFETY: the copy is over before the borrow is.
        unsafe { self.driver.cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.stream) }?;
        self.synchronize()
    }

    pub fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        Ok(unsafe { self.driver.cuMemsetD8Async(address, 0, bytes, self.stream) }?)
    }
}
