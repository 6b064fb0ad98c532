//! Each device's pool, the blocks that it hands out, and the ways to count them.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::cuda::{self, Gpu};
use super::pool::{Pool, Raw};
use super::{Device, host, lock};
use crate::{Bytes, Result, ambient};

/// What a device's pool holds, as measured. It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// In tensors and running plans.
    pub live: Bytes,
    /// Freed, and kept for reuse.
    pub cached: Bytes,
    /// Taken from the system: live and cached together.
    pub held: Bytes,
    /// The most that has been live at once.
    pub peak: Bytes,
    /// How many times the system has been asked for memory and given it.
    pub allocations: usize,
    /// Who asked for the memory, in order of name.
    pub layers: Vec<LayerUse>,
}

/// One layer's share of a [`MemoryUse`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerUse {
    /// The layer's name, or what the memory is for if no layer asked for it.
    pub name: String,
    /// What it holds now.
    pub live: Bytes,
    /// The most that it has held.
    pub peak: Bytes,
    /// What it held at the device's peak. These add up to that peak.
    pub at_peak: Bytes,
}

impl fmt::Display for MemoryUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { live, cached, held, peak, allocations, layers } = self;
        let width = layers.iter().map(|layer| layer.name.chars().count()).fold(7, usize::max);
        writeln!(f, "{:width$} {:>12} {:>12} {:>12}", "layer", "live", "at the peak", "own peak")?;
        for LayerUse { name, live, peak, at_peak } in layers {
            writeln!(f, "{name:width$} {live:>12} {at_peak:>12} {peak:>12}")?;
        }
        writeln!(f, "{:width$} {live:>12} {peak:>12}", "total")?;
        write!(f, "{held} held, {cached} of it cached; allocations from the system: {allocations}")
    }
}

impl Device {
    /// What the device's pool holds now and held at its peak, in all and by layer.
    pub fn memory(self) -> Result<MemoryUse> {
        Ok(lock(self.pool_if_present()?).usage())
    }

    /// Sets or lifts a hard limit on what the pool holds, cache included. A request that would pass it is an error.
    pub fn set_memory_limit(self, limit: Option<Bytes>) -> Result<()> {
        lock(self.pool_if_present()?).set_limit(limit.map(|limit| limit.0))
    }

    /// Gives cached memory back to the system.
    pub fn release_cache(self) -> Result<()> {
        lock(self.pool()).release()
    }

    pub(crate) fn allocate(self, bytes: usize, label: &Arc<str>) -> Result<Block> {
        let address = lock(self.pool()).allocate(bytes, label)?;
        Ok(Block { device: self, address, owner: label.clone(), arena: false })
    }

    /// Releases the cache and makes one raw allocation of exactly `bytes`, which goes back to the system on drop.
    pub(crate) fn allocate_arena(self, bytes: usize) -> Result<Block> {
        let owner = "plans".into();
        let address = lock(self.pool()).allocate_alone(bytes, &owner)?;
        Ok(Block { device: self, address, owner, arena: true })
    }

    /// The largest arena that could be had now, if that is known.
    pub(crate) fn free_bytes(self) -> Result<Option<usize>> {
        lock(self.pool()).obtainable()
    }

    /// What the driver has taken outside the pool, by purpose. Empty for the CPU and for a card that is not open.
    pub(crate) fn driver_memory(self) -> Vec<(&'static str, usize)> {
        self.ordinal.and_then(Gpu::if_open).map_or(Vec::new(), |gpu| gpu.accounts())
    }

    /// Pools are never dropped, so that a block can be at any time.
    pub(super) fn pool(self) -> &'static Mutex<Pool<Self>> {
        static POOLS: Mutex<BTreeMap<Option<usize>, &Mutex<Pool<Device>>>> = Mutex::new(BTreeMap::new());
        lock(&POOLS).entry(self.ordinal).or_insert_with(|| Box::leak(Box::new(Mutex::new(Pool::new(self)))))
    }

    fn pool_if_present(self) -> Result<&'static Mutex<Pool<Self>>> {
        self.ordinal.filter(|&ordinal| Gpu::if_open(ordinal).is_none()).map(cuda::identify).transpose()?;
        Ok(self.pool())
    }
}

impl Raw for Device {
    fn take(&self, bytes: usize) -> Result<Option<u64>> {
        let address = self.gpu()?.map_or_else(|| Ok(host::allocate(bytes)), |gpu| gpu.allocate(bytes))?;
        Ok(address.inspect(|&address| {
            Meter::tell(|count| {
                count.live.insert(address, bytes);
                count.peak = count.peak.max(count.live.values().sum());
                count.allocations += 1;
            });
        }))
    }

    fn give_back(&self, address: u64, bytes: usize) -> Result<()> {
        match self.gpu()? {
            Some(gpu) => gpu.free(address, bytes)?,
            // SAFETY: the pool gives back only what `take` gave it, once, with no live block in it.
            None => unsafe { host::free(address, bytes) },
        }
        Meter::tell(|count| count.live.remove(&address));
        Ok(())
    }

    fn room(&self) -> Result<Option<(usize, usize)>> {
        self.gpu()?.map_or_else(|| Ok(host::room()), |gpu| gpu.room().map(Some))
    }
}

/// Memory from a pool, to which it returns when dropped.
#[derive(Debug)]
pub(crate) struct Block {
    pub device: Device,
    address: u64,
    /// The name that it is charged to.
    pub owner: Arc<str>,
    arena: bool,
}

impl Block {
    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut pool = lock(self.device.pool());
        pool.free(self.address);
        // An arena that cannot be given back stays in the cache.
        if self.arena
            && !cuda::exiting()
            && let Err(error) = pool.release_segment(self.address)
            && let Some(gpu) = self.device.ordinal.and_then(Gpu::if_open)
        {
            gpu.report_later(error);
        }
    }
}

/// Counts raw allocations, on any device, where they are made. It knows nothing of any plan.
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Mutex<Count>>);

#[derive(Default)]
struct Count {
    live: BTreeMap<u64, usize>,
    peak: usize,
    allocations: usize,
}

impl Meter {
    /// Counts what this thread allocates inside `f`, and what it frees there of the memory counted so far.
    pub(crate) fn watch<T>(&self, f: impl FnOnce() -> T) -> T {
        ambient::with(Rc::new(self.clone()), f)
    }

    pub(crate) fn peak_bytes(&self) -> usize {
        lock(&self.0).peak
    }

    pub(crate) fn allocations(&self) -> usize {
        lock(&self.0).allocations
    }

    fn tell<T>(news: impl FnOnce(&mut Count) -> T) {
        if let Some(meter) = ambient::get::<Self>() {
            news(&mut lock(&meter.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_meter_sees_its_own_thread_and_its_own_memory() {
        let (device, meter) = (Device::cpu(), Meter::default());
        let older = device.allocate_arena(4096).unwrap();
        meter.watch(|| {
            let _first = meter.watch(|| device.allocate_arena(1024).unwrap());
            drop(older);
            std::thread::spawn(move || device.allocate_arena(8192).unwrap()).join().unwrap();
            drop(device.allocate_arena(2048).unwrap());
            drop(device.allocate_arena(512).unwrap());
        });
        drop(device.allocate_arena(1 << 20).unwrap());
        assert_eq!((meter.peak_bytes(), meter.allocations()), (3072, 3));
    }

    #[test]
    fn a_huge_host_request_is_an_error() {
        for bytes in [1 << 46, usize::MAX / 2 + 1, usize::MAX] {
            let error = Device::cpu().allocate(bytes, &"huge".into()).unwrap_err();
            assert_eq!(error.kind(), crate::ErrorKind::OutOfMemory);
        }
    }
}
