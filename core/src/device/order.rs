//! Which calls of a recording must wait for which.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// A wait that another implies is left out if it goes back no more than this many times 64 calls. One that goes further
/// stays, which is harmless, and keeps the work for each call bounded.
const WORDS: usize = 64;

/// The bytes that one call touches.
#[derive(Clone, Debug)]
pub struct Access {
    pub reads: Vec<Range<u64>>,
    pub writes: Vec<Range<u64>>,
}

/// For each stretch of memory, which reaches from its key to the next: the last call to write it, and those that have
/// read it since.
#[derive(Default)]
struct Users(BTreeMap<u64, (Option<usize>, Vec<usize>)>);

impl Users {
    /// Notes a call, and gives the latest calls that it conflicts with, the last first.
    fn add(&mut self, call: usize, access: &Access) -> Vec<usize> {
        let mut conflicts = Vec::new();
        for range in access.reads.iter().filter(|range| !range.is_empty()) {
            self.cut(range);
            for (_, (writer, readers)) in self.0.range_mut(range.clone()) {
                conflicts.extend(*writer);
                readers.push(call);
            }
        }
        for range in access.writes.iter().filter(|range| !range.is_empty()) {
            self.cut(range);
            let starts: Vec<u64> = self.0.range(range.clone()).map(|(&start, _)| start).collect();
            for (writer, readers) in starts.iter().filter_map(|start| self.0.remove(start)) {
                conflicts.extend(writer.into_iter().chain(readers));
            }
            self.0.insert(range.start, (Some(call), Vec::new()));
        }
        conflicts.retain(|&earlier| earlier != call);
        conflicts.sort_unstable_by(|a, b| b.cmp(a));
        conflicts.dedup();
        conflicts
    }

    /// Has a stretch start at each end of `range`.
    fn cut(&mut self, range: &Range<u64>) {
        for end in [range.start, range.end] {
            if !self.0.contains_key(&end) {
                let users = self.0.range(..end).next_back().map(|(_, users)| users.clone());
                self.0.insert(end, users.unwrap_or_default());
            }
        }
    }
}

/// For each call, the fewest earlier ones to wait for so that the result is that of running all in order.
pub fn dependencies(calls: &[Access]) -> Vec<Vec<usize>> {
    let mut users = Users::default();
    // For the latest calls, the last first: a bit for each call that it waits for, directly or not. The first word is
    // that of its own 64 calls, and the others go back from there.
    let mut ancestors = VecDeque::<[u64; WORDS]>::new();
    let mut edges = Vec::new();
    for (later, call) in calls.iter().enumerate() {
        let mut reached = [0; WORDS];
        let mut waits = users.add(later, call);
        waits.retain(|&earlier| {
            let Some(words @ [_, ..]) = reached.get_mut(later / 64 - earlier / 64..) else { return true };
            let bit = 1 << (earlier % 64);
            let is_needed = words[0] & bit == 0;
            if is_needed {
                words[0] |= bit;
                words.iter_mut().zip(&ancestors[later - earlier - 1]).for_each(|(ours, theirs)| *ours |= theirs);
            }
            is_needed
        });
        ancestors.truncate(64 * WORDS);
        ancestors.push_front(reached);
        edges.push(waits);
    }
    edges
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn access(read: Range<u64>, write: Range<u64>) -> Access {
        Access { reads: vec![read], writes: vec![write] }
    }

    #[test]
    fn readers_branch_and_a_writer_joins_them() {
        let calls =
            [access(0..0, 0..8), access(0..4, 8..12), access(2..8, 12..16), access(0..0, 3..4), access(0..0, 5..5)];
        assert_eq!(dependencies(&calls), [vec![], vec![0], vec![0], vec![2, 1], vec![]]);
    }

    #[test]
    fn a_hazard_is_ordered_however_far_back_it_lies() {
        let mut calls = vec![access(0..0, 0..8)];
        calls.extend((0..100_000).map(|_| access(8..16, 8..16)));
        calls.push(access(4..12, 16..20));
        let edges = dependencies(&calls);
        assert_eq!(edges[100_001], [100_000, 0]);
        assert!((2..=100_000).all(|call| edges[call] == [call - 1]));
    }

    #[test]
    fn every_hazard_is_ordered_and_no_edge_is_spare() {
        for seed in 0..10 {
            let range = |index: u64| {
                let bits = u64::from(tare_kernels::random_bits(seed, 0, index));
                bits % 100..bits % 100 + bits / 100 % 6
            };
            let calls: Vec<_> = (0..150).map(|call| access(range(2 * call), range(2 * call + 1))).collect();
            let share = |a: &Range<u64>, b: &Range<u64>| a.clone().any(|byte| b.contains(&byte));
            let mut before: Vec<BTreeSet<usize>> = Vec::new();
            for (call, edges) in calls.iter().zip(dependencies(&calls)) {
                let indirect: BTreeSet<usize> = edges.iter().flat_map(|&edge| before[edge].clone()).collect();
                for (index, earlier) in calls[..before.len()].iter().enumerate() {
                    let hazard = share(&call.reads[0], &earlier.writes[0])
                        || share(&call.writes[0], &earlier.reads[0])
                        || share(&call.writes[0], &earlier.writes[0]);
                    assert_eq!(edges.contains(&index), hazard && !indirect.contains(&index), "seed {seed}");
                }
                before.push(indirect.into_iter().chain(edges).collect());
            }
        }
    }
}
