//! NCCL, which adds up the ranks' numbers on their cards.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUstream;

use super::api::{Failure, output, table};
use super::gpu::{Account, Gpu};
use super::{find, watch_for_exit};
use crate::device::diagnosis::LibraryFound;
use crate::device::lock;
use crate::device::ranks::{Group, agree_in, waiting};
use crate::{Result, ensure, error};

const FLOAT: c_int = 7;
const SUM: c_int = 0;
const INVALID_USAGE: c_int = 5;
/// NCCL connects the cards when it first uses an algorithm, which it picks by size.
const WARM_UP_LENS: [usize; 3] = [1, 1 << 16, 1 << 21];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

type Handle = *mut c_void;

// The signatures are those of NCCL 2.
table! { Nccl;
    ncclGetVersion(version: *mut c_int);
    ncclGetUniqueId(id: *mut UniqueId);
    ncclCommInitRank(handle: *mut Handle, count: c_int, id: UniqueId, rank: c_int);
    ncclAllReduce(from: u64, to: u64, len: usize, dtype: c_int, operation: c_int, handle: Handle, stream: CUstream);
    ncclCommDestroy(handle: Handle);
}

impl Nccl {
    fn get(newest_major: u32) -> Result<&'static (Self, PathBuf)> {
        static NCCL: OnceLock<(Nccl, PathBuf)> = OnceLock::new();
        find::NCCL.load(&NCCL, newest_major, Self::resolve)
    }

    fn check<T>(&self, outcome: Result<T, Failure>) -> Result<T> {
        type Describe = unsafe extern "C" fn(c_int) -> *const c_char;
        outcome.map_err(|failure| {
            // SAFETY: this is the function's signature.
            let describe = unsafe { self.library.get::<Describe>("ncclGetErrorString") };
            let Ok(describe) = describe else { return failure.into() };
            // SAFETY: any status has a string, which lives for ever.
            let cause = unsafe { CStr::from_ptr(describe(failure.status)) }.to_string_lossy();
            let hint = if failure.status == INVALID_USAGE { ". Each rank needs a card of its own" } else { "" };
            error!(Device, "NCCL failed: {cause}{hint}")
        })
    }
}

pub fn describe_nccl(newest_major: u32) -> Result<LibraryFound> {
    let (nccl, path) = Nccl::get(newest_major)?;
    // SAFETY: the call only writes its output.
    let code = nccl.check(output(|code| unsafe { nccl.ncclGetVersion(code) }))?;
    // Before 2.9, which was the first to work in a graph, the number had fewer digits.
    ensure!(code >= 20900, Device, "NCCL at {} is older than 2.9; install a newer one", path.display());
    Ok(LibraryFound { path: path.clone(), version: format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100) })
}

/// A card's link to those of the other ranks. It is used under the card's lock.
pub struct Communicator {
    nccl: &'static Nccl,
    handle: Handle,
}

impl Communicator {
    /// Puts a sum in place on the stream.
    pub(super) fn sum(&self, address: u64, len: usize, stream: CUstream) -> Result<()> {
        // SAFETY: the address is of `len` live floats, and the handle lives as long as `self`.
        self.nccl.check(unsafe { self.nccl.ncclAllReduce(address, address, len, FLOAT, SUM, self.handle, stream) })
    }
}

impl Gpu {
    /// Starts NCCL on this card, unless it has been. All ranks call it together.
    pub fn start_nccl(self: &Arc<Self>, group: &Group) -> Result<()> {
        let mut card = lock(&group.card);
        if let Some(card) = &*card {
            ensure!(card.device == self.device, Invalid, "this rank already works on {}", card.device);
            return Ok(());
        }
        agree_in(group, &[("the version of NCCL", describe_nccl(self.identity.newest_major)?.version)])?;
        let (nccl, _) = Nccl::get(self.identity.newest_major)?;
        let mut id = UniqueId([0; 128]);
        if group.rank == 0 {
            // SAFETY: the call only writes its output.
            nccl.check(unsafe { nccl.ncclGetUniqueId(&mut id) })?;
        }
        let ids = group.gather(&id.0)?;
        id.0.copy_from_slice(&ids[0]);

        let _waiting = waiting();
        let mut loaded = lock(&self.loaded);
        self.measure(Account::Nccl, || {
            // SAFETY: the context is current, and `stop_nccl` destroys the handle before it.
            let handle =
                output(|it| unsafe { nccl.ncclCommInitRank(it, group.count as c_int, id, group.rank as c_int) });
            watch_for_exit();
            let handle = nccl.check(handle)?;
            *card = Some(self.clone());
            self.warm_up(loaded.communicator.insert(Communicator { nccl, handle }))
        })
    }

    /// Has NCCL take its buffers now, before a plan takes its arena.
    fn warm_up(&self, communicator: &Communicator) -> Result<()> {
        let bytes = size_of::<f32>() * WARM_UP_LENS[WARM_UP_LENS.len() - 1];
        // SAFETY: the call only writes its output.
        let address = output(|address| unsafe { self.driver.cuMemAlloc_v2(address, bytes) })?;
        let summed = WARM_UP_LENS.into_iter().try_for_each(|len| communicator.sum(address, len, self.stream));
        self.synchronize()?;
        // SAFETY: the memory is ours, and the stream has finished with it.
        unsafe { self.driver.cuMemFree_v2(address) }?;
        summed
    }

    /// For a `Drop`, on any thread, once no graph has a sum in it.
    pub fn stop_nccl(&self) {
        let Some(Communicator { nccl, handle }) = lock(&self.loaded).communicator.take() else { return };
        self.dispose(Account::Nccl, || {
            // SAFETY: the handle is ours, and was just taken out of reach. Nobody is left to hear of a failure.
            _ = unsafe { nccl.ncclCommDestroy(handle) };
            Ok(())
        });
    }
}
