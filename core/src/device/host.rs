//! The CPU's memory and threads.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tare_kernels::ALIGNMENT;

use super::lock;
use crate::{Result, error};

/// The cores that the process may use.
pub fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// The process's one pool of that many threads.
fn workers(threads: usize) -> Result<&'static ThreadPool> {
    static POOLS: Mutex<BTreeMap<usize, &ThreadPool>> = Mutex::new(BTreeMap::new());
    let mut pools = lock(&POOLS);
    if let Some(pool) = pools.get(&threads) {
        return Ok(pool);
    }
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("tare-{index}"));
    // Without optimisation, a kernel's inlined vector code has frames of about a megabyte.
    let pool = builder.stack_size(8 << 20).build();
    let pool = pool.map_err(|cause| error!(Device, "cannot start {threads} threads: {cause}"))?;
    Ok(pools.entry(threads).or_insert(Box::leak(Box::new(pool))))
}

/// Runs `work` on the pool of that many threads, and sleeps until it is done.
///
/// A thread of another rayon pool would otherwise run that pool's jobs as it waits: under the waiting job's modes, and
/// while that job holds its locks.
pub fn on_workers(threads: usize, work: impl FnOnce() + Send) -> Result<()> {
    let pool = workers(threads)?;
    if rayon::current_thread_index().is_none() {
        pool.install(work);
        return Ok(());
    }
    let (sender, receiver) = std::sync::mpsc::sync_channel(1);
    let job: Box<dyn FnOnce() + Send + '_> = Box::new(move || _ = sender.send(catch_unwind(AssertUnwindSafe(work))));
    // SAFETY: this waits below until the job has ended or been dropped, so what `work` borrows outlives its use.
    pool.spawn(unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Box<dyn FnOnce() + Send>>(job) });
    let outcome = receiver.recv().map_err(|_| error!(Device, "the CPU's threads have stopped"))?;
    outcome.map_err(|panic| resume_unwind(panic))
}

pub fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

pub fn allocate(bytes: usize) -> Option<u64> {
    // Linux grants more than it has, and kills the process that touches it. Small requests are not worth the look.
    if bytes == 0 || bytes >= 16 << 20 && room().is_some_and(|(free, _)| bytes > free) {
        return None;
    }
    // SAFETY: the size is not zero.
    let memory = unsafe { std::alloc::alloc(Layout::from_size_align(bytes, ALIGNMENT).ok()?) };
    if memory.is_null() {
        return None;
    }
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(memory, bytes);
    Some(memory.expose_provenance() as u64)
}

/// Kernels walk many rows at once, and with small pages each row costs a miss in the TLB. Only huge pages that lie
/// wholly inside the memory are asked for, so it takes no more. A refusal does no harm.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(memory: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    const MADV_HUGEPAGE: i32 = 14;
    unsafe extern "C" {
        fn madvise(start: *mut u8, len: usize, advice: i32) -> i32;
    }
    let skipped = memory.align_offset(HUGE_PAGE);
    let len = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the pages lie within the memory, and this advice changes none of it.
        unsafe { madvise(memory.add(skipped), len, MADV_HUGEPAGE) };
    }
}

/// # Safety
/// The arguments are those of one [`allocate`], whose memory is not used again.
pub unsafe fn free(address: u64, bytes: usize) {
    // SAFETY: this is the layout that `allocate` checked and used.
    unsafe { std::alloc::dealloc(pointer(address), Layout::from_size_align_unchecked(bytes, ALIGNMENT)) }
}

/// The available and total bytes of the machine, or of the tightest control group that the process is in.
pub fn room() -> Option<(usize, usize)> {
    room_under(Path::new("/"))
}

fn room_under(root: &Path) -> Option<(usize, usize)> {
    let read = |path: &Path| std::fs::read_to_string(path).ok();
    let field = |text: &str, name: &str| -> Option<usize> {
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    let machine = read(&root.join("proc/meminfo"))?;
    let mut room = (field(&machine, "MemAvailable:")? * 1024, field(&machine, "MemTotal:")? * 1024);
    for line in read(&root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, group, [limit, usage, prefix]) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", group, ["memory.max", "memory.current", ""]),
            [_, "memory", group] => {
                ("sys/fs/cgroup/memory", group, ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"])
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let number = |file: &str, name: &str| field(&read(&root.join(mount).join(group).join(file))?, name);
            let Some((limit, usage)) = number(limit, "").zip(number(usage, "")) else { continue };
            // The usage counts cached files, which the kernel drops on demand.
            let files =
                ["active_file ", "inactive_file "].map(|name| number("memory.stat", &format!("{prefix}{name}")));
            let used = usage.saturating_sub(files.into_iter().flatten().sum());
            room = (room.0.min(limit.saturating_sub(used)), room.1.min(limit));
        }
    }
    Some(room)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_group_bounds_the_room() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        assert_eq!(room_under(root.path()), None);
        write("proc/meminfo", "MemTotal:  16 kB\nMemFree:  1 kB\nMemAvailable:  8 kB\n");
        write("proc/self/cgroup", "0::/jobs/mine\n");
        write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
        write("sys/fs/cgroup/jobs/mine/memory.current", "100\n");
        assert_eq!(room_under(root.path()), Some((8192, 16384)));
        write("sys/fs/cgroup/jobs/memory.max", "5000\n");
        write("sys/fs/cgroup/jobs/memory.current", "4000\n");
        write("sys/fs/cgroup/jobs/memory.stat", "anon 3000\ninactive_file 700\nactive_file 300\n");
        assert_eq!(room_under(root.path()), Some((2000, 5000)));
    }
}
