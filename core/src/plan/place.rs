//! Offsets for buffers with known lifetimes.

use std::cmp::Reverse;

use super::Life;

/// Each life's offset, and the space that all take. No order is best for every program, so a few are tried.
pub(super) fn place(lives: &[Life]) -> (Vec<usize>, usize) {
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
            let (offsets, total) = place(&lives);
            for step in 0..60 {
                let mut live: Vec<_> = lives.iter().filter(|life| life.spans(step)).collect();
                live.sort_by_key(|life| offsets[life.buffer]);
                prop_assert!(live.windows(2).all(|pair| offsets[pair[0].buffer] + pair[0].bytes <= offsets[pair[1].buffer]));
            }
            prop_assert_eq!(Some(total), lives.iter().map(|life| offsets[life.buffer] + life.bytes).max());
            let least = profile(&lives, 60).into_iter().max().unwrap();
            prop_assert!((least..=least * 3 / 2).contains(&total), "{total} for {least} live");
        }
    }
}
