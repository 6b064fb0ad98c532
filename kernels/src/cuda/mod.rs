//! The GPU back end: each `.cu` file beside the code that launches it.

mod add;
mod attention;
mod call;
mod conv;
mod depthwise;
mod expression;
mod fast;
mod joined;
mod launch;
mod lookup;
mod loss;
mod norm;
mod pack;
mod path;
mod pool;
mod recurrence;
mod step;
mod take;

pub use launch::{Card, Gemm, Grid, Launch, Lowered, Matrix, Module};

pub(crate) use joined::{gives_moments, takes_feed};
pub(crate) use path::{is_fast, packed_bytes};

use crate::{DType, Kernel, Matmul, Target};
use call::{addresses, source};
use norm::Columns;
use path::{Generation, Operands};

/// The files that a [`Module`] may include, as names and contents.
pub const HEADERS: &[(&str, &str)] = &[
    source!("ptx.cuh"),
    source!("common.cuh"),
    source!("spread.cuh"),
    ("values.cuh", include_str!("expression/values.cuh")),
    ("functions.cuh", include_str!("expression/functions.cuh")),
    ("mma.cuh", include_str!("fast/mma.cuh")),
    ("feed.cuh", include_str!("expression/feed.cuh")),
    ("warpgroup.cuh", include_str!("fast/warpgroup.cuh")),
    ("pipeline.cuh", include_str!("fast/pipeline.cuh")),
    ("moments.cuh", include_str!("fast/moments.cuh")),
    ("shares.cuh", include_str!("fast/shares.cuh")),
    ("halo.cuh", include_str!("fast/halo.cuh")),
    ("depthwise.cuh", include_str!("depthwise/depthwise.cuh")),
    ("tiles.cuh", include_str!("attention/tiles.cuh")),
    ("cell.cuh", include_str!("recurrence/cell.cuh")),
];

/// The launches that carry out `kernel` on arguments at these device addresses. Which modules they use does not depend
/// on the addresses.
pub fn lower(kernel: &Kernel, target: &Target, card: &Card, arguments: &[u64], scratch: u64) -> Lowered {
    let operands = Operands { card, arguments, scratch, feed: None, moments: false };
    let scratch_used = scratch_on(kernel, target, Generation::of(card), false);
    Lowered { launches: launches(kernel, target, &operands), scratch_used }
}

pub(crate) fn scratch_bytes(kernel: &Kernel, target: &Target) -> usize {
    Generation::ALL.into_iter().map(|generation| scratch_on(kernel, target, generation, false)).fold(0, usize::max)
}

fn launches(kernel: &Kernel, target: &Target, operands: &Operands) -> Vec<Launch> {
    let &Operands { card, arguments, scratch, feed, .. } = operands;
    let at = |place: usize| arguments[place];
    let launch = match *kernel {
        Kernel::Expression(ref expression) => return expression::lower(expression, None, arguments, scratch),
        Kernel::Sweep(ref sweep) => return expression::sweep::lower(sweep, arguments),
        Kernel::Matmul(matmul) => multiply(matmul, target, addresses(arguments)),
        Kernel::Linear(..) | Kernel::Conv(..) => {
            return path::choose(kernel, target, Generation::of(card), feed.is_some()).lower(operands);
        }
        Kernel::PackWeights(ref passes) => return pack::lower(passes, target, Generation::of(card), arguments),
        Kernel::Joined(ref joined) => return joined::lower(joined, target, operands),
        Kernel::Attention(ref attention) => attention::forward(attention, target, card, arguments),
        Kernel::AttentionGradient(ref attention) => {
            return attention::gradient(attention, target, card, arguments, scratch);
        }
        Kernel::Recurrence(ref it) => return recurrence::lower(it, false, target, card, arguments, scratch),
        Kernel::RecurrenceGradient(ref it) => return recurrence::lower(it, true, target, card, arguments, scratch),
        Kernel::MaxPool(pool) => pool::lower(&pool, "max_pool", addresses(arguments), pool.window.output, feed),
        Kernel::MaxPoolGradient(pool) => {
            pool::lower(&pool, "max_pool_gradient", [at(0), at(2), at(1)], pool.window.input, None)
        }
        Kernel::AvgPool(pool) => pool::lower(&pool, "avg_pool", [at(0), at(1), 0], pool.window.output, feed),
        Kernel::AvgPoolGradient(pool) => {
            pool::lower(&pool, "avg_pool_gradient", [at(0), at(1), 0], pool.window.input, None)
        }
        Kernel::Moments(norm)
        | Kernel::Normalize(norm)
        | Kernel::NormWeightGradient(norm)
        | Kernel::NormInputGradient(norm) => {
            return Columns::of_norm(kernel, &norm).lower(arguments, scratch);
        }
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

fn scratch_on(kernel: &Kernel, target: &Target, generation: Generation, is_fed: bool) -> usize {
    match *kernel {
        Kernel::Expression(ref expression) => expression::scratch_bytes(expression),
        Kernel::Linear(..) | Kernel::Conv(..) => path::choose(kernel, target, generation, is_fed).scratch_bytes(),
        Kernel::Joined(ref joined) => joined::scratch_bytes(joined, target, generation),
        Kernel::AttentionGradient(ref attention) => attention::gradient_scratch_bytes(attention),
        Kernel::Recurrence(ref it) => recurrence::scratch_bytes(it, false),
        Kernel::RecurrenceGradient(ref it) => recurrence::scratch_bytes(it, true),
        Kernel::Moments(norm) | Kernel::NormWeightGradient(norm) => Columns::of_norm(kernel, &norm).scratch_bytes(),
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
