//! Max and average pooling.

use tare_kernels::{Kernel, Pool};

use crate::dispatch::emit;
use crate::layout::{CHANNELS_LAST, Layout};
use crate::trace::{self, Samples, Tail};
use crate::{Result, Size2d, Tensor, ensure};

/// The window of [`Tensor::max_pool2d`] and [`Tensor::avg_pool2d`]. A number or `[height, width]` converts to a window
/// of that size, with the same stride and no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolOptions {
    /// The window's size.
    pub size: [usize; 2],
    /// The distance between positions.
    pub stride: [usize; 2],
    /// On each side; at most half the size.
    pub padding: [usize; 2],
}

impl<S: Into<Size2d>> From<S> for PoolOptions {
    fn from(size: S) -> Self {
        Self::new(size)
    }
}

#[allow(missing_docs, reason = "each sets the field of its name")]
impl PoolOptions {
    /// A window of this size, with the same stride and no padding.
    pub fn new(size: impl Into<Size2d>) -> Self {
        let size = size.into().0;
        Self { size, stride: size, padding: [0; 2] }
    }

    #[must_use]
    pub fn stride(self, stride: impl Into<Size2d>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    #[must_use]
    pub fn padding(self, padding: impl Into<Size2d>) -> Self {
        Self { padding: padding.into().0, ..self }
    }
}

impl Tensor {
    /// The largest value of each window over images `[N, C, H, W]`. The first of equal values takes the gradient.
    pub fn max_pool2d(&self, options: impl Into<PoolOptions>) -> Result<Self> {
        let options = options.into();
        let (pool, layout) = self.pool("max_pool2d", options)?;
        if options == PoolOptions::new(2)
            && let Some(fused) = trace::fuse(self, Tail::Pool)?
        {
            return Ok(fused);
        }
        let x = self.dense(&CHANNELS_LAST, self.dtype)?;
        let (y, winners) = (self.empty(layout.clone(), self.dtype)?, self.empty(layout, pool.index_dtype())?);
        emit(Kernel::MaxPool(pool), &[Some(&x)], &[Some(&y), Some(&winners)])?;
        self.pooled("max_pool2d", y, Kernel::MaxPoolGradient(pool), Some(winners))
    }

    /// The mean of each window over images `[N, C, H, W]`. Padding counts as zeros.
    pub fn avg_pool2d(&self, options: impl Into<PoolOptions>) -> Result<Self> {
        let (pool, layout) = self.pool("avg_pool2d", options.into())?;
        let (x, y) = (self.dense(&CHANNELS_LAST, self.dtype)?, self.empty(layout, self.dtype)?);
        emit(Kernel::AvgPool(pool), &[Some(&x)], &[Some(&y)])?;
        self.pooled("avg_pool2d", y, Kernel::AvgPoolGradient(pool), None)
    }

    fn pool(&self, operation: &str, PoolOptions { size, stride, padding }: PoolOptions) -> Result<(Pool, Layout)> {
        let (batch, channels, window) = self.window(operation, [size, stride, [1; 2]], padding.into())?;
        let covered = (0..2).all(|axis| padding[axis] <= size[axis] / 2);
        ensure!(covered, Invalid, "{operation}: the padding {padding:?} is more than half the window {size:?}");
        let layout = Layout::dense(&[batch, channels, window.output[0], window.output[1]], &CHANNELS_LAST)?;
        Ok((Pool { batch, channels, window, dtype: self.dtype }, layout))
    }

    fn pooled(&self, operation: &str, y: Self, gradient: Kernel, winners: Option<Self>) -> Result<Self> {
        let (layout, dtype) = (Layout::dense(self.shape(), &CHANNELS_LAST)?, self.dtype);
        let samples = Samples::through_layer(operation, self, 2..4, &[]);
        Ok(Self { samples, ..y }.track_one(self, move |dy| {
            let (dy, dx) = (dy.dense(&CHANNELS_LAST, dtype)?, dy.empty(layout, dtype)?);
            let inputs: Vec<_> = [&dy].into_iter().chain(&winners).map(Some).collect();
            emit(gradient, &inputs, &[Some(&dx)]).map(|()| dx)
        }))
    }
}
