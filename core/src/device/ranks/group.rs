//! The processes of a run, kept in step.
//!
//! Everything that they do together begins with a roll call, which is the same MPI call whatever follows it. So a rank
//! that leaves, or goes another way, meets the others in their next one, and they get an error instead of waiting.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use super::mpi::{self, World};
use super::patience;
use crate::device::cuda::{Gpu, exiting};
use crate::device::host;
use crate::{Result, ensure, error, fnv1a, lock};

/// Set once MPI has been started.
static JOINED: Mutex<Option<Weak<Group>>> = Mutex::new(None);

pub(crate) struct Group {
    pub rank: usize,
    pub count: usize,
    /// This rank's number among those on its host.
    pub place: usize,
    /// The CPU threads that every rank has to itself.
    pub threads: usize,
    state: Mutex<State>,
    /// The card that NCCL has been started on.
    pub card: Mutex<Option<Arc<Gpu>>>,
}

struct State {
    world: Box<dyn World>,
    /// Set by the last roll call, in which a rank left.
    ending: Option<Ending>,
}

#[derive(Clone, Copy)]
struct Ending {
    first_to_leave: usize,
    first_to_fail: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Here,
    Done,
    Failed,
}

impl Group {
    pub fn join() -> Result<Arc<Self>> {
        let mut joined = lock(&JOINED);
        if let Some(group) = &*joined {
            return group.upgrade().ok_or_else(|| error!(Invalid, "MPI cannot start twice; keep the first `Ranks`"));
        }
        let (mut world, library) = mpi::load()?;
        patience::start()?;
        *joined = Some(Weak::new());
        let _waiting = patience::waiting();
        let (rank, count, host) = world.start()?;
        let state = Mutex::new(State { world, ending: None });
        let mut group = Self { rank, count, place: 0, threads: 0, state, card: Mutex::default() };
        let launched = mpi::launched();
        ensure!(
            count > 1 || launched <= 1,
            Device,
            "the launcher started {launched} processes, but {} sees only this one. Use the mpirun that goes with it, or \
             srun with --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH), or name another library in TARE_MPI_LIB",
            library.version
        );
        let alike = |own: &str| -> Result<Vec<usize>> {
            let all = group.gather(own.as_bytes())?;
            Ok((0..count).filter(|&other| all[other] == own.as_bytes()).collect())
        };
        let place = alike(&host)?.partition_point(|&other| other < rank);
        let threads = (host::cores() / alike(&(host + &allowed_cores()))?.len()).max(1);
        group.threads = group.roll_call("threads", -(threads as i64))?.unsigned_abs() as usize;
        group.place = place;
        let group = Arc::new(group);
        *joined = Some(Arc::downgrade(&group));
        Ok(group)
    }

    pub fn current() -> Result<Arc<Self>> {
        lock(&JOINED).as_ref().and_then(Weak::upgrade).ok_or_else(|| error!(Invalid, "no ranks have been joined"))
    }

    /// Waits until all have come for the same `purpose`, and gives the largest of their values.
    pub fn roll_call(&self, purpose: &str, value: i64) -> Result<i64> {
        self.meet(&mut lock(&self.state), purpose, value)
    }

    pub fn sum(&self, values: &mut [f32]) -> Result<()> {
        let state = &mut lock(&self.state);
        self.meet(state, &format!("a sum of {} numbers", values.len()), 0)?;
        let _waiting = patience::waiting();
        state.world.sum(values)
    }

    /// Every rank's bytes, which may differ in length.
    pub fn gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let state = &mut lock(&self.state);
        let piece = [&(own.len() as u64).to_le_bytes(), own].concat();
        let longest = self.meet(state, "an exchange", piece.len() as i64)? as usize;
        let len = c_int::try_from(longest).map_err(|_| error!(Invalid, "ranks cannot exchange over 2 GiB at once"))?;
        let mut all = vec![0; longest * self.count];
        all[self.rank * longest..][..piece.len()].copy_from_slice(&piece);
        let _waiting = patience::waiting();
        state.world.gather(&mut all, len)?;
        let pieces = all.chunks(longest).filter_map(|piece| piece.split_first_chunk());
        Ok(pieces.map(|(len, bytes)| bytes[..u64::from_le_bytes(*len) as usize].to_vec()).collect())
    }

    /// Ends the group. It gives the first rank that ended it by failing, if one did.
    pub fn leave(&self, has_failed: bool) -> Option<usize> {
        let state = &mut lock(&self.state);
        if state.ending.is_none() {
            _ = self.answer(state, if has_failed { Answer::Failed } else { Answer::Done }, 0, 0);
        }
        state.ending?.first_to_fail
    }

    fn meet(&self, state: &mut State, purpose: &str, value: i64) -> Result<i64> {
        let _waiting = patience::waiting();
        let tag = fnv1a(purpose.bytes()) as i64;
        let answers = state.ending.is_none().then(|| self.answer(state, Answer::Here, tag, value)).transpose()?;
        if let Some(Ending { first_to_leave: rank, .. }) = state.ending {
            return Err(error!(Device, "rank {rank} has left the run; if it failed, its own output says why"));
        }
        answers.flatten().ok_or_else(|| {
            let advice = "all must make the same calls in the same order";
            error!(Invalid, "the ranks are out of step: rank {} came for {purpose}, but {advice}", self.rank)
        })
    }

    /// The largest value, if all the tags are the same.
    fn answer(&self, state: &mut State, answer: Answer, tag: i64, value: i64) -> Result<Option<i64>> {
        // The largest of these is that of the first rank for which it holds.
        let mark = |holds: bool| if holds { (self.count - self.rank) as i64 } else { 0 };
        let marked = |mark: i64| (mark > 0).then(|| self.count - mark as usize);
        let mut numbers = [tag, !tag, value, mark(answer != Answer::Here), mark(answer == Answer::Failed)];
        state.world.largest(&mut numbers)?;
        let [highest, lowest, value, left, failed] = numbers;
        state.ending = marked(left).map(|first_to_leave| Ending { first_to_leave, first_to_fail: marked(failed) });
        Ok((highest == !lowest).then_some(value))
    }
}

/// Every recording holds its group, so the graphs have gone before NCCL does.
impl Drop for Group {
    fn drop(&mut self) {
        if exiting() {
            return;
        }
        // With no time limit, since rank 0 may have much to do after the others have finished.
        self.leave(std::thread::panicking());
        let _waiting = patience::waiting();
        lock(&self.card).take().inspect(|card| card.stop_nccl());
        lock(&self.state).world.finish();
    }
}

/// The cores that a launcher has bound this process to.
fn allowed_cores() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default().into()
}
