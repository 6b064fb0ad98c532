//! What a kernel's scratch and arithmetic may depend on. Nothing here is read off a machine.

/// Every buffer and every scratch area starts on a multiple of this. A view into a buffer need not: see
/// [`Kernel`](crate::Kernel).
pub const ALIGNMENT: usize = 512;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// Single precision.
    F32,
    /// Brain floating point: activations inside a GPU step that is planned with [`Precision::Bf16`].
    Bf16,
    /// Labels and indices.
    U32,
    /// Pixels, before they are scaled.
    U8,
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::Bf16 => 2,
            Self::U8 => 1,
        }
    }
}

/// The arithmetic of convolutions and matrix products on a GPU. The CPU always works in `F32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Single precision throughout, without tensor cores.
    F32,
    /// Tensor cores multiply with 10 bits of mantissa and add in single precision; `F32` on a card that has none.
    #[default]
    Tf32,
    /// Activations and their gradients in bfloat16; weights, their gradients and all sums in single precision.
    Bf16,
}

impl std::fmt::Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
        })
    }
}

/// The kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Processor {
    /// The host, whatever its SIMD width.
    Cpu {
        /// The size of the rayon pool that kernels run in.
        threads: usize,
    },
    /// Any NVIDIA card.
    Cuda,
}

/// The choices that kernels are sized and run under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The kind of device.
    pub processor: Processor,
    /// The arithmetic; always `F32` on the CPU.
    pub precision: Precision,
    /// Whether fast paths may stand in for im2col and a general matrix product.
    pub fast: bool,
    /// The scratch that one kernel should stay under, all threads together. A kernel whose smallest tile is larger
    /// asks for that tile.
    pub tile_bytes: usize,
    /// What a kernel on the CPU may take beyond its usual scratch, within `tile_bytes`, for a method that saves work.
    pub spare_bytes: usize,
}

impl Target {
    /// The usual value of `tile_bytes`.
    pub const TILE_BYTES: usize = 16 << 20;

    pub(crate) fn uses_tensor_cores(&self) -> bool {
        self.precision != Precision::F32
    }
}
