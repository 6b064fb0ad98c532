//! How many of its threads a short program on the CPU wakes.
//!
//! Moving a small layer's data between cores can cost more than they save, by an amount that differs from machine to
//! machine and changes as others use it. So a program tries fewer threads now and then. Its sums are cut as for the
//! plan's thread count whoever runs them, and so results do not change.

use std::time::Duration;

/// The kernels of a program that takes longer than this are large enough to share.
const SHORT: Duration = Duration::from_millis(10);
/// A count of threads is judged by the best of this many runs, since the first finds the caches cold.
const RUNS: usize = 4;
/// The runs between two trials. Their number grows whenever a trial is lost, so that trials cost next to nothing.
const FEWEST_BETWEEN: usize = 2 * RUNS;
const MOST_BETWEEN: usize = 2048;
/// A trial ends as soon as it is this many times slower, beyond what cold caches and a sleeping thread explain.
const OUTCLASSED: f32 = 1.25;
const WARMING: Duration = Duration::from_millis(1);

pub(super) struct Pace {
    most: usize,
    threads: usize,
    /// Half or twice as many.
    rival: usize,
    between: usize,
    /// Since the last trial.
    runs: usize,
    /// Of the latest runs with `threads`, and of those with `rival`.
    best: [Duration; 2],
}

impl Pace {
    pub fn new(most: usize) -> Self {
        Self::after_trial(most, most, most.div_ceil(2), FEWEST_BETWEEN)
    }

    fn after_trial(most: usize, threads: usize, rival: usize, between: usize) -> Self {
        Self { most, threads, rival, between, runs: 0, best: [Duration::MAX; 2] }
    }

    /// For the next run.
    pub fn threads(&self) -> usize {
        if self.runs < self.between { self.threads } else { self.rival }
    }

    pub fn note(&mut self, taken: Duration) {
        if self.runs + RUNS >= self.between {
            let best = &mut self.best[usize::from(self.runs >= self.between)];
            *best = taken.min(*best);
        }
        self.runs += 1;
        let [own, rivals] = self.best;
        let is_outclassed = self.runs > self.between && rivals > own.mul_f32(OUTCLASSED) + WARMING;
        if self.runs == self.between && own > SHORT && self.threads == self.most {
            *self = Self::new(self.most);
        } else if self.runs == self.between + RUNS || is_outclassed {
            let is_beaten = rivals < own.mul_f32(0.95);
            let threads = if is_beaten { self.rival } else { self.threads };
            let goes_down = (self.rival < self.threads) == is_beaten;
            let rival = if goes_down && threads > 1 || threads == self.most {
                threads.div_ceil(2)
            } else {
                self.most.min(2 * threads)
            };
            let growth = if is_outclassed { 8 } else { 2 };
            let between = if is_beaten { FEWEST_BETWEEN } else { MOST_BETWEEN.min(growth * self.between) };
            *self = Self::after_trial(self.most, threads, rival, between);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 5,000 runs had `wanted` threads.
    fn runs_with(wanted: usize, pace: &mut Pace, micros: impl Fn(usize) -> usize) -> usize {
        let mut run = || {
            let threads = pace.threads();
            assert!((1..=pace.most).contains(&threads));
            pace.note(Duration::from_micros(micros(threads) as u64));
            threads
        };
        (0..5000).filter(|_| run() == wanted).count()
    }

    #[test]
    fn it_finds_the_fastest_count_and_follows_a_change() {
        let pace = &mut Pace::new(16);
        assert!(runs_with(4, pace, |threads| 1600 / threads + 100 * threads) > 4900);
        assert!(runs_with(16, pace, |threads| 1600 / threads) > 1000);
        assert!(runs_with(16, pace, |threads| 1600 / threads) > 4950);
        assert!(runs_with(1, &mut Pace::new(3), |threads| 100 * threads) > 4900);
    }

    #[test]
    fn a_program_that_shares_well_loses_few_runs_to_trials() {
        assert!(runs_with(2, &mut Pace::new(2), |threads| 12_000 / threads) >= 4995);
    }

    #[test]
    fn a_long_program_keeps_all_its_threads() {
        assert_eq!(runs_with(8, &mut Pace::new(8), |threads| 20_000 * threads), 5000);
    }
}
