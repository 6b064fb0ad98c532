//! Padding as an operation of its own.

use super::indexed::Source;
use crate::layout::resized;
use crate::{Result, Tensor, ensure, error};

/// What [`Tensor::pad`] puts around `a b c`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This number.
    Constant(f32),
    /// `c b | a b c | b a`. The padding must be shorter than the axis.
    Reflect,
    /// `a a | a b c | c c`.
    Replicate,
    /// `b c | a b c | a b`. The padding must be no longer than the axis.
    Circular,
}

impl Tensor {
    /// Lengthens the last axes. As in PyTorch, `padding` holds the amounts before and after the last axis, then those
    /// of the one before it, and so on: `[left, right, top, bottom]` for images.
    pub fn pad(&self, padding: &[usize], mode: PadMode) -> Result<Self> {
        let (pairs, rest) = padding.as_chunks();
        let suits = rest.is_empty() && pairs.len() <= self.rank();
        ensure!(suits, Shape, "pad: {padding:?} is not a pair for each of the last axes of {:?}", self.shape());
        let mut padded_axes = (0..self.rank()).rev().zip(pairs).filter(|(_, pair)| **pair != [0, 0]);
        padded_axes.try_fold(self.clone(), |x, (axis, &pair)| x.pad_axis(axis, pair, mode))
    }

    fn pad_axis(&self, axis: usize, [before, after]: [usize; 2], mode: PadMode) -> Result<Self> {
        let shape = self.shape();
        let len = shape[axis];
        let most = before.max(after);
        let source: Source = match mode {
            PadMode::Constant(value) => return self.between(axis, [before, after], value),
            PadMode::Replicate => &|place| place.saturating_sub(before).min(len - 1),
            PadMode::Reflect if most < len => &|place| len - 1 - place.abs_diff(before).abs_diff(len - 1),
            PadMode::Circular if most <= len => &|place| (place + len - before) % len,
            _ => return Err(error!(Shape, "pad: axis {axis} of {shape:?} is too short for {most} of {mode:?}")),
        };
        self.rearranged("pad", axis, len.saturating_add(before).saturating_add(after), source)
    }

    fn between(&self, axis: usize, [before, after]: [usize; 2], value: f32) -> Result<Self> {
        let element = self.element("pad", value)?;
        let border = |len: usize| (len > 0).then(|| element.expand(&resized(self.shape(), axis, len))).transpose();
        let parts = [border(before)?, Some(self.clone()), border(after)?];
        Self::cat(&parts.iter().flatten().collect::<Vec<_>>(), axis as isize)
    }
}
