//! Fetching the operands of later work a line at a time, so that waiting for memory overlaps with arithmetic.

use super::simd::{LINE, prefetch};

/// Runs of floats, and how far they have been fetched. They are never read, so the addresses may be any.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    next: usize,
    /// Of the run that `next` is in.
    end: usize,
    later_runs: usize,
    /// These two are in bytes.
    len: usize,
    step: usize,
}

impl Cursor {
    /// `runs` runs of `len` floats, `step` apart, the first at place `start` of `values`, unless there are no values.
    pub fn new(values: *const [f32], start: usize, [runs, len]: [usize; 2], step: usize) -> Self {
        if values.is_empty() || runs == 0 {
            return Self::default();
        }
        let [runs, len] = if len == step { [1, runs * len] } else { [runs, len] };
        let next = values.cast::<f32>().wrapping_add(start).addr();
        let [len, step] = [len, step].map(|floats| floats * size_of::<f32>());
        Self { next, end: next + len, later_runs: runs - 1, len, step }
    }

    #[inline(always)]
    fn is_done(&self) -> bool {
        self.next >= self.end && self.later_runs == 0
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        if self.next >= self.end {
            if self.later_runs == 0 {
                return;
            }
            self.later_runs -= 1;
            self.end += self.step;
            self.next = self.end - self.len;
        }
        prefetch(std::ptr::without_provenance(self.next));
        self.next += LINE * size_of::<f32>();
    }
}

/// What to fetch.
#[derive(Default)]
pub(super) struct Ahead {
    /// The most urgent first.
    cursors: [Cursor; 8],
    /// Those before the first of these are done, and so are those after the second.
    current: usize,
    last: usize,
}

impl Ahead {
    pub fn of(cursors: &[Cursor]) -> Self {
        let mut ahead = Self::default();
        ahead.set(cursors);
        ahead
    }

    /// Replaces the most urgent cursors.
    pub fn set(&mut self, cursors: &[Cursor]) {
        self.cursors[..cursors.len()].copy_from_slice(cursors);
        self.current = 0;
        self.last = self.last.max(cursors.len() - 1);
    }

    /// Fetches up to so many lines.
    #[inline(always)]
    pub fn fetch(&mut self, lines: usize) {
        let current = self.current();
        let mut cursor = *current;
        if !cursor.is_done() {
            (0..lines).for_each(|_| cursor.fetch());
        }
        *current = cursor;
    }

    /// The first that is not done, if any is.
    #[inline(always)]
    pub fn current(&mut self) -> &mut Cursor {
        while self.current < self.last && self.cursors[self.current].is_done() {
            self.current += 1;
        }
        &mut self.cursors[self.current]
    }
}
