//! Max and average pooling.

use crate::graph::{Form, Op, Window};
use crate::{DType, Result, Size2d, Tensor, ensure};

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

impl PoolOptions {
    /// A window of this size, with the same stride and no padding.
    pub fn new(size: impl Into<Size2d>) -> Self {
        let size = size.into().0;
        Self { size, stride: size, padding: [0; 2] }
    }

    setters! {
        stride(stride: impl Into<Size2d>) => stride.into().0;
        padding(padding: impl Into<Size2d>) => padding.into().0;
    }
}

impl Tensor {
    /// The largest value of each window over images `[N, C, H, W]`. The first of equal values takes the gradient.
    pub fn max_pool2d(&self, options: impl Into<PoolOptions>) -> Result<Self> {
        let (window, shape) = self.pool("max_pool2d", options.into())?;
        let forms = vec![Form::floats(&shape), Form { shape, dtype: DType::U32 }];
        Ok(Self::apply_all(Op::MaxPool(window), &[self], forms)?.swap_remove(0))
    }

    /// The mean of each window over images `[N, C, H, W]`. Padding counts as zeros.
    pub fn avg_pool2d(&self, options: impl Into<PoolOptions>) -> Result<Self> {
        let (window, shape) = self.pool("avg_pool2d", options.into())?;
        Self::apply(Op::AvgPool(window), &[self], &shape)
    }

    /// The window's path, and the shape of the result.
    fn pool(&self, operation: &str, options: PoolOptions) -> Result<(Window, Vec<usize>)> {
        let PoolOptions { size, stride, padding } = options;
        let window = self.window(operation, [size, stride, [1; 2]], padding.into())?;
        let covered = (0..2).all(|axis| padding[axis] <= size[axis] / 2);
        ensure!(covered, Invalid, "{operation}: the padding {padding:?} is more than half the window {size:?}");
        Ok((window, [&self.shape()[..2], &window.output].concat()))
    }
}
