//! Whether a step can be split into micro-batches.
//!
//! It can if the loss is a mean over samples that never meet. So each traced tensor says where its samples are, each
//! operation passes that on, and the first that cannot is noted as the coupling. In doubt, an operation couples.

use std::fmt::Debug;
use std::ops::Range;

use tare_kernels::{Binary, Unary};

use super::active;
use crate::Tensor;
use crate::context::{Modes, Phase};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Samples {
    /// It does not depend on the batch.
    None,
    /// `axis` is cut into `batch` equal runs, each of which depends on one sample.
    Along { axis: usize, batch: usize },
    /// It is a mean over the samples, so the whole batch's is the weighted mean of the micro-batches'.
    Mean,
}

impl Samples {
    pub fn couple(operation: &str) -> Self {
        let modes = Modes::current();
        if modes.phase == Phase::Forward {
            let place = modes.layer.map(|layer| format!(" in {layer}")).unwrap_or_default();
            active(|tracer| {
                tracer.graph.coupling.get_or_insert(format!("{operation}{place}"));
            });
        }
        Self::None
    }

    /// Notes an argument that sways a result. One that changes with the batch size rules micro-batches out, which
    /// [`Graph::same_formula`](super::Graph::same_formula) finds by comparing two traces.
    pub fn note(argument: impl Debug) {
        active(|tracer| {
            if Modes::current().phase == Phase::Forward {
                tracer.graph.formula.push(format!("{argument:?}"));
            }
        });
    }

    /// Notes one sample's share of a shape that the caller chose.
    pub fn shaped(self, shape: &[usize]) -> Self {
        if let Self::Along { axis, batch } = self {
            Self::note([&shape[..axis], &[shape[axis] / batch], &shape[axis + 1..]].concat());
        }
        self
    }

    pub fn moved(self, to: impl FnOnce(usize) -> usize) -> Self {
        if let Self::Along { axis, batch } = self { Self::Along { axis: to(axis), batch } } else { self }
    }

    /// Through an operation that picks among the elements along `axes`.
    pub fn apart_from(self, operation: &str, axes: &[usize]) -> Self {
        match self {
            Self::Along { axis, .. } if !axes.contains(&axis) => self,
            Self::None => self,
            _ => Self::couple(operation),
        }
    }

    pub fn through_unary(self, operation: &str, function: Unary) -> Self {
        Self::note(function);
        if matches!(function, Unary::Affine(..)) { self } else { self.apart_from(operation, &[]) }
    }

    pub fn through_fold(self, operation: &str, axes: &[usize], count: usize, averages: bool, linear: bool) -> Self {
        let (samples, batch) = match self {
            Self::Along { axis, batch } if averages && axes.contains(&axis) => (Self::Mean, batch),
            Self::Mean if linear => (self, 1),
            _ => (self.apart_from(operation, axes), 1),
        };
        Self::note(count / batch);
        samples
    }

    pub fn through_reshape(self, old: &[usize], new: &[usize]) -> Self {
        let Self::Along { axis, batch } = self else { return self };
        let before = |shape: &[usize], axis| shape[..axis].iter().product::<usize>();
        let same = (0..new.len()).find(|&to| before(new, to) == before(old, axis) && new[to].is_multiple_of(batch));
        same.map_or_else(|| Self::couple("reshape"), |axis| Self::Along { axis, batch }.shaped(new))
    }

    pub fn through_broadcast(self, old: &[usize], new: &[usize]) -> Self {
        self.moved(|axis| axis + new.len() - old.len())
    }

    /// Where operands meet place by place, with their last axes lined up under a result of this rank. One without
    /// samples must be the same all along the samples' axis.
    fn meet(operation: &str, operands: &[&Tensor], rank: usize) -> Self {
        let each = operands.iter().map(|operand| operand.samples.moved(|axis| axis + rank - operand.rank()));
        let Some(first) = each.clone().find(|samples| *samples != Self::None) else { return Self::None };
        let agrees = |(samples, operand): (Self, &&Tensor)| match (samples, first) {
            (Self::None, Self::Along { axis, .. }) => (axis + operand.rank())
                .checked_sub(rank)
                .is_none_or(|axis| operand.shape()[axis] == 1 || operand.layout.strides[axis] == 0),
            _ => samples == first || samples == Self::None,
        };
        if each.zip(operands).all(agrees) { first } else { Self::couple(operation) }
    }

    pub fn through_binary(operation: &str, function: Binary, [a, b]: [&Tensor; 2], shape: &[usize]) -> Self {
        let linear = match function {
            Binary::Add | Binary::Sub => true,
            Binary::Mul => a.samples == Self::None || b.samples == Self::None,
            Binary::Div => b.samples == Self::None,
            _ => false,
        };
        let samples = Self::meet(operation, &[a, b], shape.len());
        if linear { samples } else { samples.apart_from(operation, &[]) }
    }

    pub fn through_cat(parts: &[&Tensor], axis: usize) -> Self {
        Self::meet("cat", parts, parts[0].rank()).apart_from("cat", &[axis])
    }

    pub fn through_matmul([a, b]: [&Tensor; 2], shape: &[usize]) -> Self {
        let rank = shape.len();
        let placed = |factor: &Tensor, summed: usize| {
            factor.samples.apart_from("matmul", &[factor.rank() - summed]).through_broadcast(factor.shape(), shape)
        };
        match (placed(a, 1), placed(b, 2)) {
            (free @ Self::Along { axis, .. }, Self::None) | (Self::None, free @ Self::Along { axis, .. })
                if axis >= rank - 2 =>
            {
                free
            }
            _ => Self::meet("matmul", &[a, b], rank).apart_from("matmul", &[rank - 2, rank - 1]),
        }
    }

    /// Through a layer that mixes these axes of `x`, with weights that must not depend on the batch.
    pub fn through_layer(operation: &str, x: &Tensor, mixed: Range<usize>, weights: &[Option<&Tensor>]) -> Self {
        if weights.iter().flatten().any(|weight| weight.samples != Self::None) {
            return Self::couple(operation);
        }
        x.samples.apart_from(operation, &mixed.collect::<Vec<_>>())
    }

    pub fn through_cross_entropy(logits: &Tensor, labels: &Tensor) -> Self {
        match (logits.samples, labels.samples) {
            (Self::Along { axis: 0, .. }, Self::Along { .. }) => Self::Mean,
            (Self::None, Self::None) => Self::None,
            _ => Self::couple("cross_entropy"),
        }
    }

    /// Also the number of samples, which lead.
    pub fn through_dropout(x: &Tensor) -> (Self, usize) {
        if let Self::Along { axis: 0, batch } = x.samples { (x.samples, batch) } else { (Self::couple("dropout"), 1) }
    }
}
