//! The caching allocator, over any source of raw memory.
//!
//! Memory comes in segments and is handed out in blocks, whose sizes are multiples of 512 bytes. A request takes the
//! smallest idle block that holds it and splits off the rest; a freed block merges with its idle neighbours. Small
//! blocks have segments of their own, so that they do not pin large ones. When the limit or the system has no room,
//! the idle segments are given back before the request fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tare_kernels::ALIGNMENT;

use super::{LayerUse, MemoryUse};
use crate::{Bytes, Error, Result, error};

const LARGEST_SMALL_BLOCK: usize = 1 << 20;
/// The step in which NVIDIA's driver hands out memory.
const SEGMENT_STEP: usize = 2 << 20;

/// Where segments come from. It prints as the name of the device.
pub trait Raw: std::fmt::Display {
    /// The address of new memory, or `None` if there is no room.
    fn take(&self, bytes: usize) -> Result<Option<u64>>;
    /// Undoes `take`. After an error the memory is still held.
    fn give_back(&self, address: u64, bytes: usize) -> Result<()>;
    /// The free and total bytes, if they are known.
    fn room(&self) -> Result<Option<(usize, usize)>>;
}

#[derive(Clone, Copy)]
struct Segment {
    address: u64,
    bytes: usize,
    small: bool,
}

struct Span {
    bytes: usize,
    segment: Segment,
    /// Who asked for it; `None` while it is idle.
    owner: Option<Arc<str>>,
}

pub struct Pool<R> {
    raw: R,
    /// Every block, live or idle, by address.
    spans: BTreeMap<u64, Span>,
    /// The idle ones as `(small, bytes, address)`, which puts the best fit first.
    idle: BTreeSet<(bool, usize, u64)>,
    owners: BTreeMap<Arc<str>, LayerUse>,
    live: usize,
    held: usize,
    peak: usize,
    allocations: usize,
    limit: Option<usize>,
}

impl<R: Raw> Pool<R> {
    pub fn new(raw: R) -> Self {
        let (spans, idle, owners) = Default::default();
        Self { raw, spans, idle, owners, live: 0, held: 0, peak: 0, allocations: 0, limit: None }
    }

    pub fn allocate(&mut self, asked: usize, owner: &Arc<str>) -> Result<u64> {
        let bytes = self.rounded(asked, ALIGNMENT)?;
        let small = bytes <= LARGEST_SMALL_BLOCK;
        // A large segment that is wholly idle can still be given back, which a sliver cut from it would prevent.
        let suits = |&&(_, size, address): &&(bool, usize, u64)| small || size / 4 <= bytes || !self.is_whole(address);
        let address = match self.idle.range((small, bytes, 0)..=(small, usize::MAX, u64::MAX)).find(suits) {
            Some(&(_, _, address)) => address,
            None => {
                let generous = self.rounded(bytes, SEGMENT_STEP)?;
                let mut found = self.grow(generous, small)?;
                if found.is_none() {
                    self.release()?;
                    found = self.grow(generous, small)?;
                }
                if found.is_none() && bytes < generous {
                    found = self.grow(bytes, small)?;
                }
                found.ok_or_else(|| self.refusal(asked))?
            }
        };
        self.occupy(address, bytes, owner);
        Ok(address)
    }

    /// A block that fills a segment of its own, taken once the cache is empty.
    pub fn allocate_alone(&mut self, asked: usize, owner: &Arc<str>) -> Result<u64> {
        let bytes = self.rounded(asked, ALIGNMENT)?;
        self.release()?;
        let address = self.grow(bytes, false)?.ok_or_else(|| self.refusal(asked))?;
        self.occupy(address, bytes, owner);
        Ok(address)
    }

    /// Makes a live block idle.
    pub fn free(&mut self, mut address: u64) {
        let Some(Span { mut bytes, segment, owner: Some(owner) }) = self.spans.remove(&address) else { return };
        self.live -= bytes;
        self.owners.entry(owner).and_modify(|layer| layer.live.0 -= bytes);
        let before = self.spans.range(..address).next_back().map(|(&start, _)| start);
        for neighbour in [Some(address + bytes as u64), before].into_iter().flatten() {
            let merges = |span: &&Span| span.owner.is_none() && span.segment.address == segment.address;
            if self.spans.get(&neighbour).filter(merges).is_some() {
                bytes += self.remove_idle(neighbour).bytes;
                address = address.min(neighbour);
            }
        }
        self.insert_idle(address, bytes, segment);
    }

    /// Gives back every segment that has no live block.
    pub fn release(&mut self) -> Result<()> {
        let whole: Vec<u64> = self.idle.iter().map(|idle| idle.2).filter(|&address| self.is_whole(address)).collect();
        whole.into_iter().try_for_each(|address| self.release_segment(address))
    }

    /// Gives back the segment that one idle block fills.
    pub fn release_segment(&mut self, address: u64) -> Result<()> {
        self.raw.give_back(address, self.spans[&address].bytes)?;
        self.held -= self.remove_idle(address).bytes;
        Ok(())
    }

    /// Refuses a limit that the segments in use already exceed.
    pub fn set_limit(&mut self, limit: Option<usize>) -> Result<()> {
        if let Some(limit) = limit.filter(|&limit| limit < self.held) {
            self.release()?;
            let (device, held, wanted) = (&self.raw, Bytes(self.held), Bytes(limit));
            crate::ensure!(held <= wanted, Invalid, "cannot limit {device} to {wanted}: live tensors hold {held}");
        }
        self.limit = limit;
        Ok(())
    }

    /// The largest segment that could be had once the cache is released.
    pub fn obtainable(&self) -> Result<Option<usize>> {
        let releasable: usize = self.idle.iter().filter(|idle| self.is_whole(idle.2)).map(|idle| idle.1).sum();
        let by_system = self.raw.room()?.map(|(free, _)| free.saturating_add(releasable));
        let by_limit = self.limit.map(|limit| limit - (self.held - releasable));
        Ok(by_system.into_iter().chain(by_limit).min())
    }

    pub fn usage(&self) -> MemoryUse {
        MemoryUse {
            live: Bytes(self.live),
            cached: Bytes(self.held - self.live),
            held: Bytes(self.held),
            peak: Bytes(self.peak),
            allocations: self.allocations,
            layers: self.owners.values().cloned().collect(),
        }
    }

    fn rounded(&self, bytes: usize, step: usize) -> Result<usize> {
        bytes.max(1).checked_next_multiple_of(step).ok_or_else(|| self.refusal(bytes))
    }

    fn is_whole(&self, address: u64) -> bool {
        let span = &self.spans[&address];
        span.bytes == span.segment.bytes
    }

    /// Adds an idle segment, if the limit and the system allow.
    fn grow(&mut self, bytes: usize, small: bool) -> Result<Option<u64>> {
        if self.limit.is_some_and(|limit| bytes > limit - self.held) {
            return Ok(None);
        }
        Ok(self.raw.take(bytes)?.inspect(|&address| {
            self.held += bytes;
            self.allocations += 1;
            self.insert_idle(address, bytes, Segment { address, bytes, small });
        }))
    }

    fn occupy(&mut self, address: u64, bytes: usize, owner: &Arc<str>) {
        let Span { bytes: size, segment, .. } = self.remove_idle(address);
        if size > bytes {
            self.insert_idle(address + bytes as u64, size - bytes, segment);
        }
        self.spans.insert(address, Span { bytes, segment, owner: Some(owner.clone()) });
        let unused = || LayerUse { name: owner.to_string(), live: Bytes(0), peak: Bytes(0), at_peak: Bytes(0) };
        let layer = self.owners.entry(owner.clone()).or_insert_with(unused);
        layer.live.0 += bytes;
        layer.peak = layer.peak.max(layer.live);
        self.live += bytes;
        if self.live > self.peak {
            self.peak = self.live;
            self.owners.values_mut().for_each(|layer| layer.at_peak = layer.live);
        }
    }

    fn insert_idle(&mut self, address: u64, bytes: usize, segment: Segment) {
        self.idle.insert((segment.small, bytes, address));
        self.spans.insert(address, Span { bytes, segment, owner: None });
    }

    fn remove_idle(&mut self, address: u64) -> Span {
        let span = self.spans.remove(&address).expect("an idle block has a span");
        self.idle.remove(&(span.segment.small, span.bytes, address));
        span
    }

    fn refusal(&self, asked: usize) -> Error {
        let (asked, live, cached) = (Bytes(asked), Bytes(self.live), Bytes(self.held - self.live));
        let limit = self.limit.map_or("no limit".into(), |limit| format!("a limit of {}", Bytes(limit)));
        let room = match self.raw.room() {
            Ok(Some((free, total))) => format!("; the device has {} free of {}", Bytes(free), Bytes(total)),
            Ok(None) => String::new(),
            Err(error) => format!("; {error}"),
        };
        let device = &self.raw;
        error!(
            OutOfMemory,
            "out of memory on {device}: asked for {asked} with {live} live, {cached} cached and {limit}{room}"
        )
    }
}

#[cfg(test)]
mod tests;
