//! The arithmetic of sliding windows, shared by convolution and pooling.

use tare_kernels::Window;

use crate::{Result, Tensor, ensure, error};

/// A height and a width: one number for both, or `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size2d(pub [usize; 2]);

impl From<usize> for Size2d {
    fn from(size: usize) -> Self {
        Self([size; 2])
    }
}

impl From<[usize; 2]> for Size2d {
    fn from(size: [usize; 2]) -> Self {
        Self(size)
    }
}

/// The zeros around a convolution's input. A number or `[height, width]` converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// This many on each side.
    Each([usize; 2]),
    /// As many as keep the size, at stride 1. An odd one goes below and to the right.
    Same,
}

impl<S: Into<Size2d>> From<S> for Padding {
    fn from(size: S) -> Self {
        Self::Each(size.into().0)
    }
}

fn in_range(sizes: [usize; 2], least: usize) -> bool {
    sizes.iter().all(|size| (least..1 << 24).contains(size))
}

pub(super) fn check_steps(operation: &str, [size, stride, dilation]: [[usize; 2]; 3]) -> Result<()> {
    for (name, sizes) in [("kernel size", size), ("stride", stride), ("dilation", dilation)] {
        ensure!(in_range(sizes, 1), Invalid, "{operation}: the {name} {sizes:?} is not from 1 to below 2^24");
    }
    Ok(())
}

impl Tensor {
    /// The shape, which must be that of images.
    pub(super) fn images(&self, operation: &str) -> Result<[usize; 4]> {
        self.expect_float(operation)?;
        let shape = self.shape();
        shape.try_into().map_err(|_| error!(Shape, "{operation} needs images [N, C, H, W], but got {shape:?}"))
    }

    /// A window's path over these images.
    pub(super) fn window(&self, operation: &str, steps: [[usize; 2]; 3], padding: Padding) -> Result<Window> {
        let [_, _, height, width] = self.images(operation)?;
        check_steps(operation, steps)?;
        let [size, stride, dilation] = steps;
        let input = [height, width];
        let span = [0, 1].map(|axis| (size[axis] - 1) * dilation[axis] + 1);
        let total = match padding {
            Padding::Each(each) => {
                ensure!(in_range(each, 0), Invalid, "{operation}: the padding {each:?} is not from 0 to below 2^24");
                each.map(|each| 2 * each)
            }
            Padding::Same => {
                ensure!(stride == [1, 1], Invalid, "{operation}: \"same\" padding needs stride 1, not {stride:?}");
                span.map(|span| span - 1)
            }
        };
        let fits = (0..2).all(|axis| span[axis] <= input[axis] + total[axis]);
        ensure!(fits, Shape, "{operation}: a window of {span:?} does not fit the input {:?}", self.shape());
        let output = [0, 1].map(|axis| (input[axis] + total[axis] - span[axis]) / stride[axis] + 1);
        Ok(Window { input, output, size, stride, padding: total.map(|total| total / 2), dilation })
    }
}
