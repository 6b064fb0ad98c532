//! The pool on invented addresses.

use std::cell::{Cell, RefCell};

use tare_kernels::random_bits;

use super::*;
use crate::ErrorKind;

const MIB: usize = 1 << 20;

/// Segments touch one another, so that a merge across two of them would show.
#[derive(Default)]
struct Invented {
    capacity: usize,
    next: Cell<u64>,
    segments: RefCell<BTreeMap<u64, usize>>,
    broken: Cell<bool>,
}

impl Invented {
    fn used(&self) -> usize {
        self.segments.borrow().values().sum()
    }
}

impl std::fmt::Display for Invented {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("paper")
    }
}

impl Raw for Invented {
    fn take(&self, bytes: usize) -> Result<Option<u64>> {
        crate::ensure!(!self.broken.get(), Device, "broken");
        Ok((bytes <= self.capacity - self.used()).then(|| {
            let address = self.next.replace(self.next.get() + bytes as u64);
            self.segments.borrow_mut().insert(address, bytes);
            address
        }))
    }

    fn give_back(&self, address: u64, bytes: usize) -> Result<()> {
        crate::ensure!(!self.broken.get(), Device, "broken");
        assert_eq!(self.segments.borrow_mut().remove(&address), Some(bytes));
        Ok(())
    }

    fn room(&self) -> Result<Option<(usize, usize)>> {
        Ok(Some((self.capacity - self.used(), self.capacity)))
    }
}

fn pool(capacity: usize) -> (Pool<Invented>, Arc<str>) {
    (Pool::new(Invented { capacity, ..Default::default() }), "layer".into())
}

#[test]
fn idle_blocks_make_way_before_the_limit_refuses() {
    let (mut pool, owner) = pool(1000 * MIB);
    pool.set_limit(Some(100 * MIB)).unwrap();
    let first = pool.allocate(30 * MIB, &owner).unwrap();
    pool.allocate(30 * MIB, &owner).unwrap();
    pool.free(first);
    assert_eq!(pool.obtainable().unwrap(), Some(70 * MIB));
    pool.allocate(60 * MIB, &owner).unwrap();
    let error = pool.allocate(20 * MIB, &owner).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    let expected = "asked for 20.00 MiB with 90.00 MiB live, 0 B cached and a limit of 100.00 MiB";
    assert!(error.to_string().contains(expected), "{error}");
    pool.allocate(4 * MIB, &owner).unwrap();
    assert!(pool.set_limit(Some(50 * MIB)).is_err());
}

#[test]
fn takes_the_best_fit_and_merges_neighbours() {
    let (mut pool, owner) = pool(2 * MIB);
    let blocks = [4096, 1, 1024, 1].map(|bytes| pool.allocate(bytes, &owner).unwrap());
    assert_eq!(blocks, [0, 4096, 4608, 5632]);
    pool.free(blocks[0]);
    pool.free(blocks[2]);
    assert_eq!(pool.allocate(1000, &owner).unwrap(), blocks[2]);
    pool.free(blocks[2]);
    pool.free(blocks[1]);
    assert_eq!(pool.allocate(5632, &owner).unwrap(), 0);
    assert_eq!(pool.usage().allocations, 1);
}

#[test]
fn a_sliver_does_not_pin_a_large_segment() {
    let (mut pool, owner) = pool(100 * MIB);
    let all = pool.allocate(100 * MIB, &owner).unwrap();
    pool.free(all);
    pool.allocate(4 * MIB, &owner).unwrap();
    assert_eq!(pool.usage().held, Bytes(4 * MIB));
}

#[test]
fn absurd_requests_are_errors() {
    let (mut pool, owner) = pool(MIB);
    for bytes in [usize::MAX, usize::MAX - MIB, 1 << 50] {
        assert_eq!(pool.allocate(bytes, &owner).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(pool.allocate_alone(bytes, &owner).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    pool.allocate(MIB, &owner).unwrap();
}

#[test]
fn random_use_keeps_blocks_apart_and_counters_true() {
    let owners: [Arc<str>; 3] = ["a".into(), "b".into(), "c".into()];
    for seed in 0..40 {
        let mut draws = (0..).map(|index| random_bits(seed, 0, index) as usize);
        let mut below = |bound: usize| draws.next().unwrap() % bound;
        let (mut pool, _) = pool((8 + below(60)) * MIB);
        let limit = (seed % 2 == 0).then(|| below(50 * MIB));
        pool.set_limit(limit).unwrap();
        let mut live: Vec<(u64, usize)> = Vec::new();
        for _ in 0..400 {
            pool.raw.broken.set(below(20) == 0);
            let (scale, owner) = (2 << below(24), &owners[below(3)]);
            let (asked, action) = (below(scale), below(20));
            let bytes = asked.max(1).next_multiple_of(ALIGNMENT);
            let could = pool.obtainable().unwrap().unwrap() >= bytes && !pool.raw.broken.get();
            let taken = match action {
                0 => pool.allocate_alone(asked, owner),
                1..11 => pool.allocate(asked, owner),
                _ if live.is_empty() => continue,
                _ => {
                    pool.free(live.swap_remove(below(live.len())).0);
                    continue;
                }
            };
            assert!(taken.is_ok() || !could, "seed {seed}: refused {bytes} bytes that were to be had");
            live.extend(taken.map(|address| (address, bytes)));
            live.sort();
            assert!(live.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0), "seed {seed}");
            for &(address, bytes) in &live {
                let segments = pool.raw.segments.borrow();
                let (start, size) = segments.range(..=address).next_back().unwrap();
                assert!(address % 512 == 0 && address + bytes as u64 <= start + *size as u64, "seed {seed}");
            }
            let usage = pool.usage();
            assert_eq!(usage.live.0, live.iter().map(|block| block.1).sum());
            assert_eq!(usage.live.0, usage.layers.iter().map(|layer| layer.live.0).sum());
            assert_eq!(usage.peak.0, usage.layers.iter().map(|layer| layer.at_peak.0).sum());
            assert_eq!(usage.cached.0, pool.idle.iter().map(|idle| idle.1).sum());
            assert_eq!(usage.held.0, pool.raw.used());
            assert!(usage.held.0 <= limit.unwrap_or(usize::MAX), "seed {seed}");
        }
        pool.raw.broken.set(false);
        live.into_iter().for_each(|(address, _)| pool.free(address));
        pool.release().unwrap();
        assert_eq!((pool.raw.used(), pool.spans.len()), (0, 0), "seed {seed}");
    }
}
