//! Fusion, done as the forward pass is traced, so that gradient rules see only the fused operation.
//!
//! An operation that can take on a ReLU or a pooling leaves an offer on its result. The ReLU accepts by tracing the
//! whole operation again, fused, and the unfused one is pruned. If something else uses the unfused result, the work
//! would be done twice; then the trace is repeated without that fusion.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Graph, active, is_active};
use crate::context::Modes;
use crate::{Result, Tensor};

/// What may follow an operation inside its kernel.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tail {
    Relu,
    /// 2×2 max pooling with stride 2.
    Pool,
}

pub(crate) type Fusable = Arc<dyn Fn(Tail) -> Option<Result<Tensor>> + Send + Sync>;

/// The places where a fusion could happen, numbered in the order that they are traced.
#[derive(Default)]
pub(super) struct Sites {
    count: usize,
    /// Each fusion's site, and the buffer that it should have made needless.
    made: Vec<(usize, usize)>,
    refused: HashSet<usize>,
}

impl Sites {
    /// The sites to trace again with, if some fusion did not pay.
    pub fn retry(mut self, pruned: &Graph) -> Option<Self> {
        let written: HashSet<_> = pruned.programs.iter().flatten().flat_map(|step| step.writes()).collect();
        let before = self.refused.len();
        self.refused.extend(self.made.iter().filter(|(_, unfused)| written.contains(unfused)).map(|(site, _)| site));
        (self.refused.len() > before).then(|| Self { refused: self.refused, ..Self::default() })
    }
}

pub(crate) fn offer(result: Tensor, fused: impl Fn(Tail) -> Option<Result<Tensor>> + Send + Sync + 'static) -> Tensor {
    Tensor { fusable: is_active().then(|| Arc::new(fused) as Fusable), ..result }
}

/// `tail` of `x`, as part of the operation that made `x`, if that can be.
pub(crate) fn fuse(x: &Tensor, tail: Tail) -> Result<Option<Tensor>> {
    let site = active(|tracer| {
        tracer.fusions.count += 1;
        Some(tracer.fusions.count).filter(|site| !tracer.fusions.refused.contains(site))
    });
    let (Some(site), Some(offer)) = (site.flatten(), &x.fusable) else { return Ok(None) };
    let as_before = |modes: &mut Modes| {
        modes.layer = Some(x.layer.clone());
        modes.gradients &= x.node.is_some();
    };
    let Some(fused) = Modes::with(as_before, || offer(tail)).transpose()? else { return Ok(None) };
    active(|tracer| {
        tracer.fusions.made.extend(tracer.graph.buffer_of(x).map(|unfused| (site, unfused)));
        if let Some(layer) = Modes::current().layer.filter(|layer| *layer != x.layer) {
            tracer.graph.layer(&layer).fused_into = Some(x.layer.to_string());
        }
    });
    Ok(Some(fused))
}
