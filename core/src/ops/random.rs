//! Random tensors and dropout. Each number is a function of a key and its element's place in the whole batch, so a mask
//! is never stored, and is the same in a micro-batch and when it is computed again.

use std::rc::Rc;

use crate::graph::{Distribution, Draw, Op};
use crate::layout::{CHANNELS_LAST, row_major};
use crate::modes::{Modes, UNOWNED};
use crate::{Control, Device, Real, Result, Tensor, ambient, ensure, record};

/// The draws of the operations that run at once.
#[derive(Clone, Copy, Default)]
struct Sequence {
    seed: u64,
    drawn: u32,
}

/// Restarts what [`Tensor::dropout`], [`Tensor::randn`] and [`Tensor::rand`] draw on this thread when they run at once.
/// The seed starts as 0. A trainer and a planned step have seeds of their own.
pub fn manual_seed(seed: u64) {
    record::refuse("`manual_seed`");
    ambient::replace(Some(Rc::new(Sequence { seed, drawn: 0 })));
}

impl Tensor {
    /// A tensor from the standard normal distribution. Each call draws anew, and so does each run of a planned step.
    pub fn randn(shape: &[usize], device: Device) -> Result<Self> {
        Self::draw(Distribution::Normal, shape, device)
    }

    /// A tensor that is uniform from 0 to below 1. Each call draws anew, and so does each run of a planned step.
    pub fn rand(shape: &[usize], device: Device) -> Result<Self> {
        Self::draw(Distribution::Uniform, shape, device)
    }

    /// Each element set to 0 with probability `p`, and otherwise divided by `1 - p`. It applies in any mode.
    pub fn dropout(&self, p: f32) -> Result<Self> {
        self.expect_float("dropout")?;
        ensure!((0.0..=1.0).contains(&p), Invalid, "dropout: the probability must be from 0 to 1, not {p}");
        if p == 0.0 {
            return Ok(self.clone());
        }
        // The order that such a tensor usually lies in.
        let order = if self.rank() == 4 { CHANNELS_LAST.to_vec() } else { row_major(self.rank()) };
        let distribution = Distribution::AtLeast { threshold: (f64::from(p) * 2f64.powi(32)) as u32 };
        let (counter, draw) = counter(distribution, self.shape(), order, self.device)?;
        let factor = Real(if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 });
        Self::apply(Op::Dropout(draw, factor), &[self, &counter], self.shape())
    }

    fn draw(distribution: Distribution, shape: &[usize], device: Device) -> Result<Self> {
        let (counter, draw) = counter(distribution, shape, row_major(shape.len()), device)?;
        Self::apply(Op::Draw(draw), &[&counter], shape)
    }
}

/// The counter of a new draw, whose elements are numbered with their axes in `order`.
fn counter(distribution: Distribution, shape: &[usize], order: Vec<usize>, device: Device) -> Result<(Tensor, Draw)> {
    let recorded = record::active(|recorder| {
        let (key, stream) = recorder.random_stream(&Modes::current().site(UNOWNED))?;
        Ok((Tensor::recorded(recorder, key)?, stream))
    });
    let (key, stream) = recorded.unwrap_or_else(|| {
        let Sequence { seed, drawn } = ambient::get().map_or(Sequence::default(), |sequence| *sequence);
        ambient::replace(Some(Rc::new(Sequence { seed, drawn: drawn.wrapping_add(1) })));
        let control = Control { key: [seed as u32, (seed >> 32) as u32], ..Control::default() };
        Tensor::from_indices(&control.words(), &[Control::WORDS], device).map(|key| (key, drawn))
    })?;
    Ok((key.unary_op(Op::Counter(order), shape)?, Draw { distribution, stream, sample_len: 0 }))
}
