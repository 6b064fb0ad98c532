//! What the device layer is asked to do: plain data, so that this crate needs no driver.

use std::sync::Arc;

/// What a launcher may know of the card. It picks a variant, and never changes a size that a plan holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Card {
    /// The compute capability, such as 90 for 9.0.
    pub capability: u32,
    /// The number of multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: usize,
}

/// CUDA source for NVRTC, which may include any of [`HEADERS`](super::HEADERS).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    /// The file's name, for messages.
    pub name: &'static str,
    /// Lines that go before the source and specialise it.
    pub definitions: Arc<str>,
    /// The source.
    pub source: &'static str,
}

/// A launch of one of our kernels. Each is `extern "C"` and takes one struct by value.
#[derive(Clone, Debug)]
pub struct Grid {
    /// Where the kernel is.
    pub module: Module,
    /// Its name.
    pub entry: &'static str,
    /// Blocks along x, y and z.
    pub blocks: [u32; 3],
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// The struct, all of whose fields are eight bytes wide.
    pub arguments: Vec<u64>,
}

/// A row-major matrix, or a run of them.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// The device address of the first element.
    pub address: u64,
    /// Elements from one stored row to the next.
    pub row_stride: usize,
    /// Elements from one matrix to the next.
    pub batch_stride: usize,
    /// Whether the product uses the transpose of what is stored. Never so for the result.
    pub transposed: bool,
}

/// `c[m, n] = a[m, k] * b[k, n]`, `batch` times, by cuBLAS. All three are `f32`.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// The number of products.
    pub batch: usize,
    /// `[m, n, k]`.
    pub size: [usize; 3],
    /// `[a, b, c]`.
    pub matrices: [Matrix; 3],
    /// Whether to add to `c` rather than replace it.
    pub accumulate: bool,
    /// Whether tensor cores may round the factors to tf32.
    pub tf32: bool,
}

/// One thing to put on a stream.
#[derive(Clone, Debug)]
pub enum Launch {
    /// One of our kernels.
    Grid(Grid),
    /// A cuBLAS product.
    Gemm(Gemm),
    /// NCCL's sum over the ranks, in place.
    AllReduce {
        /// Where the `f32` are.
        address: u64,
        /// Their number.
        len: usize,
    },
}

/// A kernel as one card runs it.
#[derive(Clone, Debug, Default)]
pub struct Lowered {
    /// To be run in this order.
    pub launches: Vec<Launch>,
    /// How much of the scratch this variant touches; other work may run beside it in the rest.
    pub scratch_used: usize,
}
