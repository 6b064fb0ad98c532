//! Resampling images, one axis at a time, by constant indices and weights.

use tare_core::{Result, Size2d, Tensor, ensure};

/// Beyond this an `f32` cannot tell neighbouring pixels apart.
const LONGEST: usize = 1 << 24;

#[derive(Clone, Copy, Debug)]
enum Target {
    Factor(f64),
    Size([usize; 2]),
}

/// Resizes images `[N, C, H, W]`, to a larger size or a smaller. Each pixel is its nearest neighbour by default.
///
/// ```
/// # mod tare { pub use tare_core::*; pub use tare_nn::*; }
/// use tare::{Device, Module, Tensor, Upsample};
///
/// let x = Tensor::new(&[0.0, 4.0], &[1, 1, 1, 2], Device::cpu())?;
/// assert_eq!(Upsample::new(2).forward(&x)?.shape(), [1, 1, 2, 4]);
/// assert_eq!(Upsample::to_size([1, 4]).bilinear().forward(&x)?.to_vec()?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Upsample {
    target: Target,
    bilinear: bool,
    align_corners: bool,
}

impl Upsample {
    /// By a factor, which need not be whole. The new size is rounded down.
    pub fn new(scale_factor: impl Into<f64>) -> Self {
        Self { target: Target::Factor(scale_factor.into()), bilinear: false, align_corners: false }
    }

    /// To a size, which is one number or `[height, width]`.
    pub fn to_size(size: impl Into<Size2d>) -> Self {
        Self { target: Target::Size(size.into().0), ..Self::new(1) }
    }

    /// Blends the four nearest pixels instead.
    #[must_use]
    pub fn bilinear(self) -> Self {
        Self { bilinear: true, ..self }
    }

    setters! {
        /// With [`bilinear`](Self::bilinear), whether the centres of the corner pixels stay in place, rather than their
        /// outer edges.
        align_corners: bool => align_corners;
    }

    /// Resizes the height (0) or the width (1).
    fn resize(&self, x: &Tensor, side: usize) -> Result<Tensor> {
        let old = x.shape()[2 + side];
        let (new, step) = match self.target {
            Target::Factor(factor) => ((old as f64 * factor) as usize, factor.recip()),
            Target::Size(size) => (size[side], old as f64 / size[side] as f64),
        };
        let is_possible = (1..=LONGEST).contains(&new) && old <= LONGEST;
        ensure!(is_possible, Invalid, "it would turn {old} pixels into {new}; both must be from 1 to 2^24");
        if new == old {
            return Ok(x.clone());
        }
        let pixels = |sources: Vec<usize>| {
            let indices: Vec<_> = sources.into_iter().map(|source| source.min(old - 1) as u32).collect();
            x.index_select(2 + side as isize, &Tensor::from_indices(&indices, &[new], x.device())?)
        };
        if !self.bilinear {
            // In single precision, as PyTorch decides which neighbour is the nearest.
            return pixels((0..new).map(|place| (place as f32 * step as f32) as usize).collect());
        }
        let centre = |place: usize| match self.align_corners {
            true => (place * (old - 1)) as f64 / (new - 1).max(1) as f64,
            false => ((place as f64 + 0.5) * step - 0.5).max(0.0),
        };
        let before = pixels((0..new).map(|place| centre(place) as usize).collect())?;
        let after = pixels((0..new).map(|place| centre(place) as usize + 1).collect())?;
        let shares: Vec<_> = (0..new).map(|place| centre(place).fract() as f32).collect();
        let share = Tensor::new(&shares, &[new, 1][..2 - side], x.device())?;
        (before * (1.0 - &share)?)? + (after * share)?
    }
}

layer!(Upsample, "upsample", [], |this, x| {
    ensure!(x.shape().len() == 4, Shape, "it needs images [N, C, H, W], but got {:?}", x.shape());
    ensure!(this.bilinear || !this.align_corners, Invalid, "`align_corners` goes only with `bilinear`");
    this.resize(&this.resize(x, 1)?, 0)
});
