//! Top-k and multinomial, as tensor code over argmax.

use crate::{Result, Tensor, ensure, record};

/// Half of the smallest step of [`Tensor::rand`]. It stands in for a draw of 0, whose logarithm is not finite.
const LEAST_DRAW: f32 = 1.0 / (1 << 25) as f32;

impl Tensor {
    /// The `k` largest values along `axis`, in falling order, and their places. NaN counts as the largest, and the
    /// first of equal values comes first. It goes over the tensor `k` times, so it suits a small `k`.
    pub fn topk(&self, k: usize, axis: isize) -> Result<(Self, Self)> {
        self.expect_float("topk")?;
        let along = self.axis("topk", axis)?;
        let len = self.shape()[along];
        ensure!((1..=len).contains(&k), Invalid, "topk: cannot take {k} along axis {axis} of {:?}", self.shape());
        let x = self.detach();
        let places = self.places("topk", len)?.reshape(&self.along(along, len))?;
        let zero = self.scalar(0.0)?;
        let lowest = self.scalar(f32::NEG_INFINITY)?;
        let first_largest = |values: &Self| values.argmax(axis)?.unsqueeze(axis);

        let mut picks = vec![first_largest(&x)?];
        let mut is_free = self.scalar(1.0)?;
        for last in 0..k - 1 {
            is_free = places.equal(&picks[last])?.where_cond(&zero, &is_free)?;
            let rest = is_free.where_cond(&x, &lowest)?;
            // Once only minus infinity is left, it ties with the places that are taken.
            let is_spent = rest.max(&[axis], true)?.equal(&lowest)?;
            picks.push(is_spent.where_cond(&first_largest(&is_free)?, &first_largest(&rest)?)?);
        }
        let indices = Self::cat(&picks.iter().collect::<Vec<_>>(), axis)?;
        Ok((self.take(along, &indices)?, indices))
    }

    /// Draws `samples` places along the last axis, in proportion to these weights, which need not add up to 1. Each
    /// call draws anew, and so does each run of a planned step.
    ///
    /// The weights must be finite and not negative, with enough of them above 0. Otherwise it is an error, or in a
    /// planned step that row's draws are `u32::MAX`, which is out of range wherever it is used.
    pub fn multinomial(&self, samples: usize, replacement: bool) -> Result<Self> {
        self.expect_float("multinomial")?;
        let last = self.axis("multinomial", -1)?;
        let classes = self.shape()[last];
        let is_possible = samples > 0 && (replacement || samples <= classes);
        ensure!(is_possible, Invalid, "multinomial: cannot draw {samples} from {:?}", self.shape());
        let [races, winners] = if replacement { [samples, 1] } else { [1, samples] };
        let rows = &self.shape()[..last];

        // With Gumbel noise on the logarithms, each place is the largest in proportion to its weight.
        let uniform = Self::rand(&[rows, &[races, classes]].concat(), self.device)?.clamp(LEAST_DRAW, 1.0)?;
        let noise = (-uniform.log()?)?.log()?;
        let (keys, draws) = (self.detach().to_f32()?.log()?.unsqueeze(-2)? - noise)?.topk(winners, -1)?;

        // The noise is finite, so a key is not only if its weight could not be drawn.
        let is_valid = self.scalar(f32::INFINITY)?.greater(&keys.sum(&[-2, -1], true)?.abs()?)?;
        ensure!(
            record::is_recording() || !is_valid.to_vec()?.contains(&0.0),
            Data,
            "multinomial: the weights must be finite and not negative, with at least {winners} above 0 in each row"
        );
        let invalid = Self::from_indices(&[u32::MAX], &[], self.device)?;
        is_valid.where_cond(&draws, &invalid)?.reshape(&[rows, &[samples]].concat())
    }
}
