//! Running kernels: one at a time, or recorded once and replayed.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tare_kernels::{Kernel, Processor, Target, cpu};

use super::cuda::Graph;
use super::pace::Pace;
use super::ranks::{Group, waiting};
use super::{Device, host, lock};
use crate::{Result, error};

/// A kernel and the memory that it works on, laid out as [`Kernel`] describes.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub kernel: Kernel,
    /// Addresses; 0 for an argument that is absent.
    pub arguments: Vec<u64>,
    pub scratch: u64,
    /// With `writes`, the bytes that order this call within a recording. The scratch is not among them.
    pub reads: Vec<Range<u64>>,
    pub writes: Vec<Range<u64>>,
}

/// Calls that are ready to be replayed. Their memory must be live at each launch.
pub(crate) struct Recording {
    replay: Replay,
    /// If there are sums over the ranks. It is dropped after the graph.
    group: Option<Arc<Group>>,
}

enum Replay {
    Cpu(Vec<Call>, Target, Mutex<Pace>),
    Cuda(Graph),
}

impl Recording {
    /// On a GPU this does not wait for the work.
    pub(crate) fn launch(&self) -> Result<()> {
        match (&self.replay, &self.group) {
            (Replay::Cpu(calls, target, pace), None) => {
                let mut pace = lock(pace);
                let start = Instant::now();
                run_on(pace.threads(), calls, target).map(|()| pace.note(start.elapsed()))
            }
            (Replay::Cpu(calls, target, _), Some(group)) => {
                calls.chunk_by(|a, b| !is_sum(a) && !is_sum(b)).try_for_each(|calls| {
                    let Kernel::AllReduce(len) = calls[0].kernel else { return run_on_cpu(calls, target) };
                    // SAFETY: the argument is of that many floats, in live memory that nothing else is using.
                    group.sum(unsafe {
                        std::slice::from_raw_parts_mut(host::pointer(calls[0].arguments[0]).cast(), len)
                    })
                })
            }
            (Replay::Cuda(graph), None) => graph.launch(),
            (Replay::Cuda(graph), Some(group)) => {
                // A card cannot be called back from a sum that another will never start.
                group.roll_call("a step", 0)?;
                let _waiting = waiting();
                graph.launch()
            }
        }
    }
}

impl Device {
    /// Runs one call, or on a GPU queues it.
    pub(crate) fn run(self, call: &Call, target: &Target) -> Result<()> {
        self.gpu()?.map_or_else(|| run_on_cpu(std::slice::from_ref(call), target), |gpu| gpu.run(call, target))
    }

    /// Loads all that these kernels need, so that the driver has taken its share before a plan takes its arena. Each
    /// comes with its number of arguments, absent ones included.
    pub(crate) fn prepare(self, kernels: &[(&Kernel, usize)], target: &Target) -> Result<()> {
        let Some(gpu) = self.gpu()? else { return Ok(()) };
        gpu.prepare(kernels, target)?;
        if kernels.iter().any(|(kernel, _)| matches!(kernel, Kernel::AllReduce(_))) {
            gpu.start_nccl(&*Group::current()?)?;
        }
        Ok(())
    }

    /// On a GPU, calls whose memory does not conflict become parallel branches of one graph.
    pub(crate) fn record(
        self,
        mut calls: Vec<Call>,
        target: &Target,
        blas_workspace: Option<Range<u64>>,
    ) -> Result<Recording> {
        let group = calls.iter().any(is_sum).then(Group::current).transpose()?;
        let Some(gpu) = self.gpu()? else {
            return Ok(Recording { replay: Replay::Cpu(calls, *target, Pace::new(threads_of(target)?).into()), group });
        };
        // All ranks must run their sums in one order, so each claims the same byte, which is nobody's.
        calls.iter_mut().filter(|call| is_sum(call)).for_each(|call| call.writes.push(0..1));
        // NCCL may connect the cards as it is captured.
        let _waiting = group.as_ref().map(|group| group.roll_call("a recording", 0).map(|_| waiting())).transpose()?;
        Ok(Recording { replay: Replay::Cuda(gpu.record(&calls, target, blas_workspace)?), group })
    }
}

fn is_sum(call: &Call) -> bool {
    matches!(call.kernel, Kernel::AllReduce(_))
}

fn threads_of(target: &Target) -> Result<usize> {
    match target.processor {
        Processor::Cpu { threads } => Ok(threads),
        Processor::Cuda => Err(error!(Invalid, "work that was planned for a GPU cannot run on the CPU")),
    }
}

fn run_on_cpu(calls: &[Call], target: &Target) -> Result<()> {
    run_on(threads_of(target)?, calls, target)
}

fn run_on(threads: usize, calls: &[Call], target: &Target) -> Result<()> {
    host::on_workers(threads, || {
        let mut arguments = Vec::new();
        for call in calls {
            arguments.clear();
            arguments.extend(call.arguments.iter().map(|&address| host::pointer(address)));
            // SAFETY: a `Call` holds the kernel's arguments and scratch, in live memory that nothing else is using.
            unsafe { cpu::run(&call.kernel, target, &arguments, host::pointer(call.scratch)) };
        }
    })
}
