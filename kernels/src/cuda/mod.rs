//! The GPU back end: each `.cu` file beside the code that launches it.

mod attention;
mod call;
mod conv;
mod depthwise;
mod expression;
mod fast;
mod launch;
mod lookup;
mod loss;
mod norm;
mod pool;
mod reduce;
mod step;
mod take;

pub use launch::{Card, Gemm, Grid, Launch, Lowered, Matrix, Module};

use crate::{Conv, DType, Kernel, Matmul, Pass, Target};
use call::{addresses, source};
use conv::{Tiling, as_conv};

/// The files that a [`Module`] may include, as names and contents.
pub const HEADERS: &[(&str, &str)] = &[
    source!("ptx.cuh"),
    source!("common.cuh"),
    source!("reduce.cuh"),
    ("values.cuh", include_str!("expression/values.cuh")),
    ("functions.cuh", include_str!("expression/functions.cuh")),
    ("mma.cuh", include_str!("fast/mma.cuh")),
    ("halo.cuh", include_str!("fast/halo.cuh")),
    ("depthwise.cuh", include_str!("depthwise/depthwise.cuh")),
    ("tiles.cuh", include_str!("attention/tiles.cuh")),
];

/// The launches that carry out `kernel` on arguments at these device addresses. Which modules they use does not depend
/// on the addresses.
pub fn lower(kernel: &Kernel, target: &Target, card: &Card, arguments: &[u64], scratch: u64) -> Lowered {
    if let Some(lowered) = depthwise::lower(kernel, target, arguments, scratch) {
        return lowered;
    }
    fast::lower(kernel, target, card, arguments, scratch).unwrap_or_else(|| {
        let target = &general_target(target, fast::scratch_bytes(kernel, target));
        Lowered {
            launches: general(kernel, target, card, arguments, scratch),
            scratch_used: general_scratch(kernel, target),
        }
    })
}

pub(crate) fn scratch_bytes(kernel: &Kernel, target: &Target) -> usize {
    if let Some(bytes) = depthwise::scratch_bytes(kernel, target) {
        return bytes;
    }
    let fast = fast::scratch_bytes(kernel, target);
    general_scratch(kernel, &general_target(target, fast)).max(fast.unwrap_or(0))
}

pub(crate) fn packed_bytes(conv: &Conv, pass: Pass, target: &Target) -> usize {
    depthwise::packed_bytes(conv, pass, target).unwrap_or_else(|| fast::packed_bytes(conv, pass, target))
}

/// Where there is a fast path, only old cards take the general one. It then makes do with small tiles, so that every
/// card's plan need not hold large ones.
fn general_target(target: &Target, fast_scratch: Option<usize>) -> Target {
    const FALLBACK_TILE_BYTES: usize = 4 << 20;
    let enough = fast_scratch.map_or(usize::MAX, |bytes| bytes.max(FALLBACK_TILE_BYTES));
    Target { tile_bytes: target.tile_bytes.min(enough), ..*target }
}

/// The path that serves every shape on every card.
fn general(kernel: &Kernel, target: &Target, card: &Card, arguments: &[u64], scratch: u64) -> Vec<Launch> {
    let at = |place: usize| arguments[place];
    let launch = match *kernel {
        Kernel::Expression(ref expression) => return expression::lower(expression, arguments, scratch),
        Kernel::Sweep(ref sweep) => return expression::sweep::lower(sweep, arguments),
        Kernel::Matmul(matmul) => multiply(matmul, target, addresses(arguments)),
        Kernel::Linear(linear, pass) => return Tiling::new(as_conv(&linear), pass, target).lower(arguments, scratch),
        Kernel::Conv(conv, pass) => return Tiling::new(conv, pass, target).lower(arguments, scratch),
        Kernel::PackWeight(..) => return Vec::new(),
        Kernel::Attention(ref attention) => attention::forward(attention, target, card, arguments),
        Kernel::AttentionGradient(ref attention) => {
            return attention::gradient(attention, target, card, arguments, scratch);
        }
        Kernel::MaxPool(pool) => pool::lower(&pool, "max_pool", addresses(arguments), pool.window.output),
        Kernel::MaxPoolGradient(pool) => {
            pool::lower(&pool, "max_pool_gradient", [at(0), at(2), at(1)], pool.window.input)
        }
        Kernel::AvgPool(pool) => pool::lower(&pool, "avg_pool", [at(0), at(1), 0], pool.window.output),
        Kernel::AvgPoolGradient(pool) => pool::lower(&pool, "avg_pool_gradient", [at(0), at(1), 0], pool.window.input),
        Kernel::Moments(norm) => return norm::moments(&norm, arguments, scratch),
        Kernel::Normalize(norm) => norm::normalize(&norm, arguments),
        Kernel::NormWeightGradient(norm) => return norm::weight_gradient(&norm, arguments, scratch),
        Kernel::NormInputGradient(norm) => norm::input_gradient(&norm, arguments),
        Kernel::CrossEntropy { shape, smoothing, dtype } => {
            return loss::cross_entropy(shape, smoothing, dtype, arguments, scratch);
        }
        Kernel::Tally { shape, dtype } => return loss::tally(shape, dtype, arguments, scratch),
        Kernel::Lookup { shape } => lookup::lower(shape, false, arguments),
        Kernel::LookupGradient { shape } => lookup::lower(shape, true, arguments),
        Kernel::Take(take) => take::forward(&take, arguments),
        Kernel::TakeGradient(take) => return take::gradient(&take, arguments),
        Kernel::Gather(gather) => step::gather(&gather, arguments),
        Kernel::AllReduce(len) => Launch::AllReduce { address: at(0), len },
        Kernel::NextRow(table) => step::next_row(table, arguments),
    };
    vec![launch]
}

fn general_scratch(kernel: &Kernel, target: &Target) -> usize {
    match *kernel {
        Kernel::Expression(ref expression) => expression::scratch_bytes(expression),
        Kernel::Linear(linear, pass) => Tiling::new(as_conv(&linear), pass, target).scratch_bytes(),
        Kernel::Conv(conv, pass) => Tiling::new(conv, pass, target).scratch_bytes(),
        Kernel::AttentionGradient(ref attention) => attention::gradient_scratch_bytes(attention),
        Kernel::Moments(norm) | Kernel::NormWeightGradient(norm) => norm::folding(&norm).scratch_bytes(),
        Kernel::CrossEntropy { shape, .. } | Kernel::Tally { shape, .. } => loss::scratch_bytes(shape),
        _ => 0,
    }
}

fn multiply(matmul: Matmul, target: &Target, addresses: [u64; 3]) -> Launch {
    Launch::Gemm(Gemm {
        batch: matmul.batch,
        size: [matmul.m, matmul.n, matmul.k],
        matrices: Matrix::of(matmul, addresses),
        accumulate: false,
        tf32: target.uses_tensor_cores(),
        dtypes: [DType::F32; 2],
    })
}
