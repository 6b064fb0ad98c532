//! Several processes that train one model. MPI starts them and carries what their hosts exchange; NCCL carries the sums
//! between their cards.
//!
//! Every rank must call the functions here in the same order. For a process that is alone they need no library.

mod group;
mod mpi;
mod patience;

use std::fmt;
use std::sync::Arc;

pub(crate) use group::Group;
pub use mpi::launched;
pub(super) use patience::waiting;

use super::diagnosis::LibraryFound;
use super::{Device, cuda, host};
use crate::{Result, ensure, error, fnv1a};

/// The processes that `mpirun` or `srun` has started, as one of them sees them. A trainer or a planned step that is
/// given this shares each batch among them.
///
/// Dropping the last clone waits for the other ranks and ends MPI, so let `main` return rather than call `exit`. Ranks
/// that are still training then get an error.
#[derive(Clone)]
pub struct Ranks {
    count: usize,
    group: Option<Arc<Group>>,
}

impl Ranks {
    /// Loads MPI and meets the other processes. With no launcher, this is the only rank.
    pub fn join() -> Result<Self> {
        let group = Group::join()?;
        let ranks = Self { count: group.count, group: Some(group) };
        agree(&ranks, &[("the version of tare", env!("CARGO_PKG_VERSION").into())]).map(|()| ranks)
    }

    /// Stands in for `count` ranks in a plan, which is then that of each. It needs no MPI, and cannot run unless
    /// `count` is 1.
    pub fn for_planning(count: usize) -> Result<Self> {
        ensure!(count > 0, Invalid, "there must be at least 1 rank");
        Ok(Self { count, group: None })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.group.as_ref().map_or(0, |group| group.rank)
    }

    /// The number of processes.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether this is rank 0, the one to print and to save.
    pub fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// This rank's device of the kind that `kind` is: the GPU of its place on its host, or its share of the CPU's
    /// cores.
    pub fn own(&self, kind: Device) -> Result<Device> {
        match &self.group {
            // A launcher may show each rank only its own card.
            Some(group) if kind.is_cuda() => Ok(Device::cuda(group.place % cuda::card_count()?)),
            Some(_) => Device::cpu_with_threads(threads(self)),
            None => Ok(kind),
        }
    }

    /// Whether `flag` is true on any rank. All must call it, and so can take a decision together, such as to stop.
    pub fn any(&self, flag: bool) -> Result<bool> {
        largest(self, "a decision", flag.into()).map(|largest| largest > 0)
    }

    /// `None` for a process that is alone.
    fn others(&self) -> Result<Option<&Group>> {
        let can_run = self.count == 1 || self.group.is_some();
        ensure!(can_run, Invalid, "these {} ranks are only for planning; to run, use `Ranks::join`", self.count);
        Ok(self.group.as_deref().filter(|_| self.count > 1))
    }
}

/// A process that is alone.
impl Default for Ranks {
    fn default() -> Self {
        Self { count: 1, group: None }
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ranks({} of {})", self.rank(), self.count)
    }
}

/// The CPU threads that each rank takes unless it is told otherwise.
pub fn threads(ranks: &Ranks) -> usize {
    ranks.group.as_ref().map_or_else(host::cores, |group| group.threads).min(1024)
}

/// The largest of the ranks' values.
pub fn largest(ranks: &Ranks, purpose: &str, value: i64) -> Result<i64> {
    ranks.others()?.map_or(Ok(value), |group| group.roll_call(purpose, value))
}

/// Every rank's values, in the order of the ranks.
pub fn gather<T: bytemuck::Pod>(ranks: &Ranks, own: Vec<T>) -> Result<Vec<Vec<T>>> {
    let Some(group) = ranks.others()? else { return Ok(vec![own]) };
    Ok(group.gather(bytemuck::cast_slice(&own))?.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect())
}

/// Refuses, on every rank, unless all have the same names and values. The error names the first that differs.
pub fn agree(ranks: &Ranks, facts: &[(&str, String)]) -> Result<()> {
    ranks.others()?.map_or(Ok(()), |group| agree_in(group, facts))
}

pub(super) fn agree_in(group: &Group, facts: &[(&str, String)]) -> Result<()> {
    let own: String = facts.iter().map(|(name, value)| format!("{name}\0{value}\0")).collect();
    let hash = fnv1a(own.bytes()) as i64;
    if group.roll_call("a comparison", hash)? == !group.roll_call("a comparison", !hash)? {
        return Ok(());
    }
    let all = group.gather(own.as_bytes())?;
    let texts: Vec<_> = all.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
    let rank = texts.iter().position(|text| *text != texts[0]).unwrap_or(0);
    let [first, other] = [0, rank].map(|rank| texts[rank].split('\0').collect::<Vec<_>>());
    Err(match first.chunks(2).zip(other.chunks(2)).find(|(ours, theirs)| ours != theirs) {
        Some(([name, ours], [same, theirs])) if name == same => {
            error!(Invalid, "the ranks differ in {name}: {ours} on rank 0, but {theirs} on rank {rank}")
        }
        _ => error!(Invalid, "the ranks are out of step: rank {rank} is not doing what rank 0 is"),
    })
}

/// Ends the run for all. It tells whether this rank is the one to say what went wrong: the first that failed by itself.
pub fn leave(ranks: &Ranks, has_failed: bool) -> bool {
    let _waiting = waiting();
    ranks.group.as_ref().and_then(|group| group.leave(has_failed)).is_none_or(|first| first == ranks.rank())
}

pub(super) fn describe_mpi() -> Result<LibraryFound> {
    mpi::load().map(|(_, found)| found)
}
