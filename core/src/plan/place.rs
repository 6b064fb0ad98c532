//! Offsets for buffers with known lifetimes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Life;

/// [`place_in_order`] compares every pair of lives, which takes some milliseconds for this many.
const MOST_COMPARED: usize = 2048;

/// Each life's offset, and the space that all take. No order is best for every program, so a few are tried.
pub(super) fn place(lives: &[Life]) -> (Vec<usize>, usize) {
    if lives.len() > MOST_COMPARED {
        let attempts = [false, true].map(|backwards| place_in_time(lives, backwards));
        return attempts.into_iter().min_by_key(|(_, bytes)| *bytes).unwrap_or_default();
    }
    let priorities: [fn(&Life) -> u128; 3] = [
        |life| life.bytes as u128,
        |life| life.bytes as u128 * (life.last + 1 - life.first) as u128,
        |life| life.last as u128,
    ];
    let attempts = priorities.iter().map(|priority| {
        let mut order: Vec<_> = (0..lives.len()).collect();
        order.sort_by_key(|&index| Reverse(priority(&lives[index])));
        place_in_order(lives, &order)
    });
    attempts.min_by_key(|(_, bytes)| *bytes).unwrap_or_default()
}

/// Puts each buffer in the smallest gap that those before it leave during its life, or else above them.
fn place_in_order(lives: &[Life], order: &[usize]) -> (Vec<usize>, usize) {
    let (mut offsets, mut total) = (vec![0; lives.len()], 0);
    let mut by_offset: Vec<usize> = Vec::new();
    for &index in order {
        let life = &lives[index];
        let (mut top, mut best) = (0, None);
        let meets = |&&other: &&usize| lives[other].first <= life.last && life.first <= lives[other].last;
        for &other in by_offset.iter().filter(meets) {
            let gap = usize::saturating_sub(offsets[other], top);
            if gap >= life.bytes && best.is_none_or(|(smallest, _)| gap < smallest) {
                best = Some((gap, top));
            }
            top = top.max(offsets[other] + lives[other].bytes);
        }
        offsets[index] = best.map_or(top, |(_, offset)| offset);
        total = total.max(offsets[index] + life.bytes);
        by_offset.insert(by_offset.partition_point(|&other| offsets[other] <= offsets[index]), index);
    }
    (offsets, total)
}

/// Goes through the program as an allocator would, from its start or its end, and takes the smallest gap that fits.
fn place_in_time(lives: &[Life], backwards: bool) -> (Vec<usize>, usize) {
    let mut events = Vec::new();
    for (index, life) in lives.iter().enumerate() {
        let [start, end] = if backwards { [!life.last, !life.first] } else { [life.first, life.last] };
        events.extend([(start, false, index), (end, true, index)]);
    }
    events.sort_unstable();
    let mut gaps = Gaps::default();
    gaps.add(0, usize::MAX);
    let mut offsets = vec![0; lives.len()];
    let mut total = 0;
    for (_, ends, index) in events {
        if ends {
            gaps.add(offsets[index], lives[index].bytes);
        } else {
            offsets[index] = gaps.take(lives[index].bytes);
            total = total.max(offsets[index] + lives[index].bytes);
        }
    }
    (offsets, total)
}

/// Free stretches of an arena, of which the last has no end.
#[derive(Default)]
struct Gaps {
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Gaps {
    fn take(&mut self, bytes: usize) -> usize {
        let &(size, offset) = self.by_size.range((bytes, 0)..).next().expect("the last gap has no end");
        self.remove(offset);
        if size > bytes {
            self.add(offset + bytes, size - bytes);
        }
        offset
    }

    fn add(&mut self, mut offset: usize, mut size: usize) {
        size += self.remove(offset + size);
        if let Some((&before, _)) = self.by_offset.range(..offset).next_back().filter(|(at, len)| *at + *len == offset)
        {
            size += self.remove(before);
            offset = before;
        }
        self.by_offset.insert(offset, size);
        self.by_size.insert((size, offset));
    }

    /// The size of the gap that started here, or 0.
    fn remove(&mut self, offset: usize) -> usize {
        self.by_offset.remove(&offset).inspect(|&size| _ = self.by_size.remove(&(size, offset))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::plan::lifetimes::profile;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn live_buffers_never_overlap(spans in prop::collection::vec((1..200usize, 0..40usize, 0..20usize), 1..80)) {
            let life = |(buffer, &(blocks, first, len))| Life { buffer, bytes: 512 * blocks, first, last: first + len };
            let lives: Vec<_> = spans.iter().enumerate().map(life).collect();
            for (offsets, total) in [place(&lives), place_in_time(&lives, false), place_in_time(&lives, true)] {
                for task in 0..60 {
                    let mut live: Vec<_> = lives.iter().filter(|life| life.spans(task)).collect();
                    live.sort_by_key(|life| offsets[life.buffer]);
                    let end = |life: &Life| offsets[life.buffer] + life.bytes;
                    prop_assert!(live.windows(2).all(|pair| end(pair[0]) <= offsets[pair[1].buffer]));
                }
                prop_assert_eq!(Some(total), lives.iter().map(|life| offsets[life.buffer] + life.bytes).max());
            }
            let (_, total) = place(&lives);
            let least = profile(&lives, 60).into_iter().max().unwrap();
            prop_assert!((least..=least * 3 / 2).contains(&total), "{total} for {least} live");
        }
    }
}
