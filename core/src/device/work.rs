//! Running kernels: one at a time, or recorded once and replayed.

use std::ops::Range;

use tare_kernels::{Kernel, Processor, Target, cpu};

use super::cuda::Graph;
use super::{Device, host};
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
pub(crate) struct Recording(Replay);

enum Replay {
    Cpu(Vec<Call>, Target),
    Cuda(Graph),
}

impl Recording {
    /// On a GPU this does not wait for the work.
    pub(crate) fn launch(&self) -> Result<()> {
        match &self.0 {
            Replay::Cpu(calls, target) => run_on_cpu(calls, target),
            Replay::Cuda(graph) => graph.launch(),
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
        self.gpu()?.map_or(Ok(()), |gpu| gpu.prepare(kernels, target))
    }

    /// On a GPU, calls whose memory does not conflict become parallel branches of one graph.
    pub(crate) fn record(
        self,
        calls: Vec<Call>,
        target: &Target,
        blas_workspace: Option<Range<u64>>,
    ) -> Result<Recording> {
        Ok(Recording(match self.gpu()? {
            Some(gpu) => Replay::Cuda(gpu.record(&calls, target, blas_workspace)?),
            None => Replay::Cpu(calls, *target),
        }))
    }
}

fn run_on_cpu(calls: &[Call], target: &Target) -> Result<()> {
    let Processor::Cpu { threads } = target.processor else {
        return Err(error!(Invalid, "work that was planned for a GPU cannot run on the CPU"));
    };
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
