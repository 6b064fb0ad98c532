//! Many calls as one CUDA graph.
//!
//! All are captured on one stream, whose dependencies are set by hand before each call. That gives any shape of graph,
//! and takes in whatever cuBLAS launches.

use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUgraphNode, CUstreamCaptureMode, CUstreamCaptureStatus};
use tare_kernels::cuda::{Launch, lower};
use tare_kernels::{Kernel, Target};

use super::api::output;
use super::gpu::{Account, Gpu};
use super::launch::{Loaded, is_product};
use crate::Result;
use crate::device::order::{Access, dependencies};
use crate::device::{BLAS_WORKSPACE, Call, lock};

/// A graph that is ready to launch. It keeps its card, and so its kernels, from being shut down.
pub struct Graph {
    gpu: Arc<Gpu>,
    executable: CUgraphExec,
}

// SAFETY: a graph may be used by any one thread at a time, and every use binds the context and holds the card's lock.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Graph {
    pub fn launch(&self) -> Result<()> {
        self.gpu.bind()?;
        let _loaded = lock(&self.gpu.loaded);
        // SAFETY: the graph is ours, and its kernels stay loaded while the card is open.
        Ok(unsafe { self.gpu.driver.cuGraphLaunch(self.executable, self.gpu.stream) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and is not used again.
        self.gpu.dispose(Account::Graphs, || unsafe { self.gpu.driver.cuGraphExecDestroy(self.executable) });
    }
}

impl Gpu {
    pub fn prepare(&self, kernels: &[(&Kernel, usize)], target: &Target) -> Result<()> {
        // Nothing runs, so any aligned address will do.
        const NOWHERE: u64 = 1 << 40;
        let card = &self.identity.card;
        let lowered = |(kernel, arguments)| lower(kernel, target, card, &vec![NOWHERE; arguments], NOWHERE).launches;
        let launches: Vec<Launch> = kernels.iter().copied().flat_map(lowered).collect();
        self.load(&launches.iter().collect::<Vec<_>>())?;
        // cuBLAS loads a kernel when it first launches it, even into a graph that is then thrown away.
        let mut products: Vec<Launch> = launches.into_iter().filter(is_product).collect();
        if products.is_empty() {
            return Ok(());
        }
        // It may look up the addresses that it is given, so they are real. Their alignment chooses the kernel.
        let block = self.device.allocate_arena(BLAS_WORKSPACE)?;
        let workspace = block.address()..block.address() + BLAS_WORKSPACE as u64;
        for product in &mut products {
            let Launch::Gemm(gemm) = product else { continue };
            gemm.matrices.iter_mut().for_each(|matrix| matrix.address = workspace.start + matrix.address % 256);
        }
        let capture = |loaded: &mut Loaded| self.capture(loaded, &[(&products, &[])], Some(&workspace), |_| Ok(()));
        self.spend(Account::Blas, "to load cuBLAS's kernels", capture)
    }

    pub fn record(self: &Arc<Self>, calls: &[Call], target: &Target, workspace: Option<Range<u64>>) -> Result<Graph> {
        let lowered = |call: &Call| {
            let lowered = lower(&call.kernel, target, &self.identity.card, &call.arguments, call.scratch);
            let mut access = Access { reads: call.reads.clone(), writes: call.writes.clone() };
            access.writes.push(call.scratch..call.scratch + lowered.scratch_used as u64);
            access.writes.extend(workspace.clone().filter(|_| lowered.launches.iter().any(is_product)));
            (lowered.launches, access)
        };
        let (launches, accesses): (Vec<_>, Vec<_>) = calls.iter().map(lowered).unzip();
        self.load(&launches.iter().flatten().collect::<Vec<_>>())?;
        let edges = dependencies(&accesses);
        let steps: Vec<_> = launches.iter().zip(&edges).map(|(launches, after)| (&launches[..], &after[..])).collect();
        // SAFETY: the graph is whole, and the executable does not depend on it afterwards.
        let instantiate = |graph| Ok(output(|it| unsafe { self.driver.cuGraphInstantiateWithFlags(it, graph, 0) })?);
        let capture = |loaded: &mut Loaded| self.capture(loaded, &steps, workspace.as_ref(), instantiate);
        let executable = self.spend(Account::Graphs, "to build the step's graph", capture)?;
        let graph = Graph { gpu: self.clone(), executable };
        // SAFETY: the graph was just made.
        let upload = |_: &mut Loaded| Ok(unsafe { self.driver.cuGraphUpload(executable, self.stream) }?);
        self.spend(Account::Graphs, "to upload the step's graph", upload).map(|()| graph)
    }

    /// Captures steps, each some launches and the earlier steps that they follow, and lends the graph to `finish`.
    fn capture<T>(
        &self,
        loaded: &Loaded,
        steps: &[(&[Launch], &[usize])],
        workspace: Option<&Range<u64>>,
        finish: impl FnOnce(CUgraph) -> Result<T>,
    ) -> Result<T> {
        let (driver, stream) = (self.driver, self.capture_stream);
        // SAFETY: `loaded` shows that the stream is ours. Relaxed, since the other modes forbid calls in other threads,
        // or those by which cuBLAS loads its kernels.
        unsafe { driver.cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED) }?;
        let mut ends: Vec<Vec<CUgraphNode>> = Vec::new();
        let is_ours = |launch: &Launch| matches!(launch, Launch::Grid(_));
        let ends_in_ours = |&step: &usize| steps[step].0.last().is_some_and(is_ours);
        let captured = steps.iter().try_for_each(|(launches, after)| {
            self.continue_from(after.iter().flat_map(|&step| ends[step].iter().copied()).collect())?;
            let mut follows_ours = !after.is_empty() && after.iter().all(ends_in_ours);
            for launch in *launches {
                self.issue(loaded, launch, stream, workspace, follows_ours && self.identity.overlaps_launches)?;
                follows_ours = is_ours(launch);
            }
            self.last_nodes().map(|nodes| ends.push(nodes))
        });
        // The streams that NCCL has forked must lead into the one that ends the capture.
        let captured = captured.and_then(|()| self.continue_from(ends.concat()));
        // SAFETY: a capture must be ended even if it failed.
        let graph = output(|graph| unsafe { driver.cuStreamEndCapture(stream, graph) });
        let outcome = captured.and_then(|()| finish(graph?));
        // SAFETY: the graph is ours, and is not used again.
        if let Ok(Err(failure)) = graph.map(|graph| unsafe { driver.cuGraphDestroy(graph) }) {
            self.report_later(failure.into());
        }
        outcome
    }

    /// Makes the next captured launch wait for these nodes and no others.
    fn continue_from(&self, mut nodes: Vec<CUgraphNode>) -> Result<()> {
        use cudarc::driver::sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as SET;
        nodes.sort();
        nodes.dedup();
        let list = if nodes.is_empty() { null_mut() } else { nodes.as_mut_ptr() };
        // SAFETY: the nodes belong to the graph being captured.
        Ok(unsafe { self.driver.cuStreamUpdateCaptureDependencies(self.capture_stream, list, nodes.len(), SET as _) }?)
    }

    /// The nodes that the next captured launch would wait for.
    fn last_nodes(&self) -> Result<Vec<CUgraphNode>> {
        let (mut status, mut nodes, mut count) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null(), 0);
        let (stream, id, graph) = (self.capture_stream, null_mut(), null_mut());
        // SAFETY: the id and the graph are optional, and the list is valid until the next call on the stream.
        unsafe {
            self.driver.cuStreamGetCaptureInfo_v2(stream, &mut status, id, graph, &mut nodes, &mut count)?;
            Ok(if nodes.is_null() { Vec::new() } else { std::slice::from_raw_parts(nodes, count).to_vec() })
        }
    }
}
