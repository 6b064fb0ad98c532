//! Pooling over images, and over sequences as images of height 1.

use tare_core::{PoolOptions, Result, Size2d, Tensor};

use super::conv::as_images;

macro_rules! pooling_layers {
    ($($(#[$doc:meta])+ $layer:ident($size:ty), $kind:literal, |$x:ident, $window:ident| $forward:expr;)+) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug)]
        pub struct $layer(PoolOptions);

        impl $layer {
            /// With a stride of the same size, and no padding.
            pub fn new(kernel_size: $size) -> Self {
                Self(PoolOptions::new(kernel_size))
            }

            /// The distance between positions.
            #[must_use]
            pub fn stride(self, stride: $size) -> Self {
                Self(self.0.stride(stride))
            }

            /// The padding on each side: at most half the window.
            #[must_use]
            pub fn padding(self, padding: $size) -> Self {
                Self(self.0.padding(padding))
            }
        }

        layer!($layer, $kind, [], |&Self($window), $x| $forward);
    )+};
}

pooling_layers! {
    /// The largest value of each window over images `[N, C, H, W]`. A size is one number or `[height, width]`.
    MaxPool2d(impl Into<Size2d>), "max_pool2d", |x, window| x.max_pool2d(window);
    /// The mean of each window over images `[N, C, H, W]`. A size is one number or `[height, width]`, and padding
    /// counts as zeros.
    AvgPool2d(impl Into<Size2d>), "avg_pool2d", |x, window| x.avg_pool2d(window);
    /// The largest value of each window over sequences `[N, C, L]`.
    MaxPool1d(usize), "max_pool1d", |x, window| as_images(x, |images| images.max_pool2d(of_height_one(window)));
    /// The mean of each window over sequences `[N, C, L]`. Padding counts as zeros.
    AvgPool1d(usize), "avg_pool1d", |x, window| as_images(x, |images| images.avg_pool2d(of_height_one(window)));
}

fn of_height_one(window: PoolOptions) -> PoolOptions {
    PoolOptions::new([1, window.size[1]]).stride([1, window.stride[1]]).padding([0, window.padding[1]])
}
