//! How ranks share a batch, and what they compare before they do.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use tare_core::{Floats, Ranks, Result};

/// Which of a batch's samples each rank takes.
#[derive(Clone, Copy)]
pub(crate) struct Dealing {
    rank: usize,
    pub ranks: usize,
    /// The fewest samples that the step can run on. Rather than get fewer, a rank gets none.
    least: usize,
}

impl Default for Dealing {
    fn default() -> Self {
        Self { rank: 0, ranks: 1, least: 1 }
    }
}

impl Dealing {
    pub fn new(ranks: &Ranks, least: usize) -> Self {
        Self { rank: ranks.rank(), ranks: ranks.count(), least }
    }

    /// This rank's stretch of `len` samples. The first ranks take what does not divide.
    pub fn own(self, len: usize) -> Range<usize> {
        let busy = self.busy(len);
        let start = |rank: usize| rank.min(busy) * (len / busy) + rank.min(len % busy);
        start(self.rank)..start(self.rank + 1)
    }

    /// The lengths of the ranks' stretches, for batches of each of `lens`.
    pub fn parts(self, lens: &[usize]) -> Vec<usize> {
        lens.iter().flat_map(|&len| [len.div_ceil(self.busy(len)), len / self.busy(len)]).collect()
    }

    /// Whether a batch of one of `lens` leaves a rank with nothing.
    pub fn leaves_idle(self, lens: &[usize]) -> bool {
        lens.iter().any(|&len| len > 0 && self.busy(len) < self.ranks)
    }

    fn busy(self, len: usize) -> usize {
        (len / self.least).clamp(1, self.ranks)
    }
}

/// Numbers, as something short for ranks to compare.
pub(crate) fn checksum(lists: impl IntoIterator<Item = Result<Floats>>) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    for list in lists {
        list?.each_piece(|piece| {
            bytemuck::cast_slice::<f32, u8>(piece).hash(&mut hasher);
            Ok(())
        })?;
    }
    Ok(digest(hasher.finish()))
}

pub(crate) fn digest(hash: u64) -> String {
    format!("checksum {hash:016x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sample_goes_to_one_rank_in_a_planned_size() {
        for (ranks, least, len) in (1..6).flat_map(|r| (1..3).flat_map(move |l| (l..20).map(move |n| (r, l, n)))) {
            let dealing = Dealing { rank: 0, ranks, least };
            let stretches: Vec<_> = (0..ranks).map(|rank| Dealing { rank, ..dealing }.own(len)).collect();
            assert!(stretches.iter().cloned().flatten().eq(0..len));
            let is_planned = |own: &Range<usize>| own.len() >= least && dealing.parts(&[len]).contains(&own.len());
            assert_eq!(stretches.iter().all(is_planned), !dealing.leaves_idle(&[len]));
            assert!(stretches.iter().all(|own| own.is_empty() || is_planned(own)));
        }
    }
}
