//! Sharing work between threads. Tasks are handed out as threads come free, so what a task computes must not depend
//! on who runs it.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::simd::Variant;

/// Simple operations that are worth a task of their own.
pub(super) const GRAIN: usize = 1 << 14;

/// The most queues that a kernel's tasks are dealt into. A thread starts on its own run of neighbouring tasks, whose
/// data it probably touched in the last kernel too, and then helps with the others.
const QUEUES: usize = 16;
/// How long a thread that is out of tasks stays awake for the rest. Waking it for the next kernel can take as long.
const PATIENCE: Duration = Duration::from_micros(100);

/// The number of tasks taken, on a cache line of its own.
#[repr(align(128))]
struct Queue(AtomicUsize);

/// What sizes may depend on. The instruction set is not here, so that it cannot change a plan.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub threads: usize,
    /// The scratch to stay under, in floats.
    pub floats: usize,
    /// As [`Target::spare_bytes`](crate::Target::spare_bytes), in floats.
    pub spare: usize,
    pub fast: bool,
}

impl Limits {
    /// Enough tasks that a slow thread holds the others up only briefly.
    pub fn tasks(self) -> usize {
        if self.threads == 1 { 1 } else { self.threads.saturating_mul(4) }
    }

    /// The floats for a faster method, where the usual one takes `usual`.
    pub fn room(self, usual: usize) -> usize {
        usual.saturating_add(self.spare).min(self.floats)
    }

    /// The floats for one thread's tiles: its part of half the scratch, and no more than its L2 cache holds with ease.
    pub fn floats_each(self) -> usize {
        (self.floats / 2 / self.threads).min(96 << 10)
    }
}

/// The threads that run a kernel, and their instruction set.
#[derive(Clone, Copy)]
pub(super) struct Team {
    pub limits: Limits,
    /// With the threads that are at work, which may be fewer. Only a cut that changes no result may depend on them.
    pub awake: Limits,
    pub simd: Variant,
}

impl Team {
    /// Runs `work` for each of `0..tasks`, lending it `each` floats of `scratch`, which holds that for every thread.
    pub fn share(self, tasks: usize, scratch: &mut [f32], each: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let workers = self.limits.threads.min(self.awake.threads).min(tasks).max(1);
        let (queues, working) = ([const { Queue(AtomicUsize::new(0)) }; QUEUES], AtomicUsize::new(0));
        let queues = &queues[..workers.min(QUEUES)];
        fork(0..workers, scratch, each, &|worker, mine| {
            working.fetch_add(1, Relaxed);
            for index in (worker..worker + queues.len()).map(|index| index % queues.len()) {
                let queue = part(index, queues.len(), tasks);
                while let Some(task) = queue.clone().nth(queues[index].0.fetch_add(1, Relaxed)) {
                    work(task, mine);
                }
            }
            if working.fetch_sub(1, Relaxed) > 1 {
                let start = Instant::now();
                while working.load(Relaxed) > 0 && start.elapsed() < PATIENCE {
                    std::hint::spin_loop();
                }
            }
        });
    }

    /// Runs `work` on ranges that make up `0..items`, where an item takes about `cost` simple operations.
    pub fn split(self, items: usize, cost: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let size = GRAIN.div_ceil(cost.max(1));
        self.share(items.div_ceil(size), &mut [], 0, &|task, _| work(block(task, size, items)));
    }

    /// Like [`Team::split`] over the rows of `output`, giving `work` the first row's number and the rows themselves.
    pub fn rows<T: Copy + Send>(self, output: &mut [T], width: usize, work: &(dyn Fn(usize, &mut [T]) + Sync)) {
        let (rows, output) = (output.len() / width, Shared::new(output));
        self.split(rows, width, &|rows| {
            // SAFETY: the ranges do not overlap.
            work(rows.start, unsafe { output.part(rows.start * width, rows.len() * width) });
        });
    }
}

/// Runs each of `workers` on some thread of the pool, with `each` floats of the scratch.
fn fork(workers: Range<usize>, scratch: &mut [f32], each: usize, run: &(dyn Fn(usize, &mut [f32]) + Sync)) {
    if workers.len() == 1 {
        return run(workers.start, &mut scratch[..each]);
    }
    let middle = workers.start.midpoint(workers.end);
    let (left, right) = scratch.split_at_mut((middle - workers.start) * each);
    rayon::join(|| fork(workers.start..middle, left, each, run), || fork(middle..workers.end, right, each, run));
}

/// Cuts areas of these lengths off the start of `scratch`.
pub(super) fn carve<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| scratch.split_off_mut(..len).expect("the scratch holds all its areas"))
}

/// Block `index` of `0..len`, cut into blocks of `size`.
pub(super) fn block(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// Part `index` of `0..len`, cut into `parts` that are as equal as can be.
pub(super) fn part(index: usize, parts: usize, len: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// The coordinates of element `index` of a row-major array.
pub(super) fn unravel<const N: usize>(mut index: usize, shape: [usize; N]) -> [usize; N] {
    let mut place = [0; N];
    for axis in (0..N).rev() {
        (index, place[axis]) = (index / shape[axis], index % shape[axis]);
    }
    place
}

/// An output of which each task writes its own parts.
#[derive(Clone, Copy)]
pub(super) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a T>,
}

// SAFETY: the elements are reached only through `part`, whose callers keep to separate ones.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T: Copy> Shared<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// The elements from `first` on.
    pub fn after(self, first: usize) -> Self {
        assert!(first <= self.len);
        Self { start: self.start.wrapping_add(first), len: self.len - first, ..self }
    }

    /// For a part that is not one run.
    pub fn all(self) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.len)
    }

    /// # Safety
    /// The parts that are taken of these elements may be written for `'a`.
    pub unsafe fn at(start: *mut T, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use overlaps this one.
    #[inline(always)]
    pub unsafe fn part(self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds as just checked, and unique as the caller promises.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
