//! Dropout. The mask is a function of a key and each element's place in the whole batch, so it is never stored, and is
//! the same in a micro-batch and when it is computed again.

use std::cell::Cell;

use tare_kernels::{Control, Kernel, Real};

use crate::dispatch::emit;
use crate::layout::{CHANNELS_LAST, Layout, row_major};
use crate::trace::{self, Samples};
use crate::{Result, Tensor, ensure};

thread_local! {
    /// The seed, and the masks drawn from it so far.
    static RANDOM: Cell<(u64, u32)> = const { Cell::new((0, 0)) };
}

/// Restarts the masks that [`Tensor::dropout`] draws on this thread when it runs at once. The seed starts as 0. A
/// trainer has a seed of its own.
pub fn manual_seed(seed: u64) {
    RANDOM.set((seed, 0));
}

impl Tensor {
    /// Each element set to 0 with probability `p`, and otherwise divided by `1 - p`. It applies in any mode.
    pub fn dropout(&self, p: f32) -> Result<Self> {
        self.expect_float("dropout")?;
        ensure!((0.0..=1.0).contains(&p), Invalid, "dropout: the probability must be from 0 to 1, not {p}");
        Samples::note(p);
        if p == 0.0 {
            return Ok(self.clone());
        }
        let (control, stream) = match trace::active(|tracer| tracer.next_random_stream()) {
            Some(traced) => traced?,
            None => {
                let (seed, stream) = RANDOM.get();
                RANDOM.set((seed, stream.wrapping_add(1)));
                let control = Control { key: [seed as u32, (seed >> 32) as u32], ..Control::default() };
                (Self::from_indices(&control.words(), &[Control::WORDS], self.device)?, stream)
            }
        };
        let (samples, count) = Samples::through_dropout(self);
        // Not the order that it happens to lie in, which can change with the batch size.
        let order = if self.rank() == 4 { CHANNELS_LAST.to_vec() } else { row_major(self.rank()) };
        let (shape, dtype) = ([count, self.layout.len() / count], self.dtype);
        let scale = Real(if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 });
        let kernel = Kernel::Dropout { shape, stream, threshold: (f64::from(p) * 2f64.powi(32)) as u32, scale, dtype };
        let apply = move |x: &Self| {
            let (x, y) = (x.dense(&order, dtype)?, x.empty(Layout::dense(x.shape(), &order)?, dtype)?);
            emit(kernel.clone(), &[Some(&x), Some(&control)], &[Some(&y)]).map(|()| y)
        };
        Ok(Self { samples, ..apply(self)? }.track_one(self, apply))
    }
}
