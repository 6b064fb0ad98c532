//! Which calls of a recording must wait for which.

use std::ops::Range;

/// The bytes that one call touches.
#[derive(Clone, Debug)]
pub struct Access {
    pub reads: Vec<Range<u64>>,
    pub writes: Vec<Range<u64>>,
}

impl Access {
    fn conflicts(&self, other: &Self) -> bool {
        let overlap = |ours: &[Range<u64>], theirs: &[Range<u64>]| {
            ours.iter().any(|a| theirs.iter().any(|b| a.start.max(b.start) < a.end.min(b.end)))
        };
        overlap(&self.writes, &other.reads)
            || overlap(&self.reads, &other.writes)
            || overlap(&self.writes, &other.writes)
    }
}

/// For each call, the fewest earlier ones to wait for so that the result is that of running all in order.
pub fn dependencies(calls: &[Access]) -> Vec<Vec<usize>> {
    // One bit for each earlier call that a call waits for, directly or not.
    let mut ancestors: Vec<Vec<u64>> = Vec::with_capacity(calls.len());
    let mut edges = vec![Vec::new(); calls.len()];
    for (later, call) in calls.iter().enumerate() {
        let mut reached = vec![0u64; later.div_ceil(64)];
        for earlier in (0..later).rev() {
            let (word, bit) = (earlier / 64, 1 << (earlier % 64));
            if reached[word] & bit == 0 && call.conflicts(&calls[earlier]) {
                edges[later].push(earlier);
                reached[word] |= bit;
                reached.iter_mut().zip(&ancestors[earlier]).for_each(|(ours, theirs)| *ours |= theirs);
            }
        }
        ancestors.push(reached);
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
