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
mod operands;
mod pack;
mod path;
mod pool;
mod recurrence;
mod step;
mod take;

pub use launch::{Card, Gemm, Grid, Launch, Lowered, Matrix, Module};

pub(crate) use joined::{gives_moments, takes_feed};
pub(crate) use path::{is_fast, packed_bytes};

use crate::{Kernel, Matmul, Target};
use call::{addresses, source};
use norm::Columns;
use operands::Operands;
use path::Generation;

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
    let operands = Operands { target, card, arguments, scratch, feed: None, moments: false };
    let scratch_used = scratch_on(kernel, target, Generation::of(card), false);
    Lowered { launches: launches(kernel, &operands), scratch_used }
}

pub(crate) fn scratch_bytes(kernel: &Kernel, target: &Target) -> usize {
    Generation::ALL.into_iter().map(|generation| scratch_on(kernel, target, generation, false)).fold(0, usize::max)
}

fn launches(kernel: &Kernel, operands: &Operands) -> Vec<Launch> {
    let &Operands { target, card, arguments, scratch, feed, .. } = operands;
    let launch = match *kernel {
        Kernel::Expression(ref expression) => return expression::lower(expression, None, arguments, scratch),
        Kernel::Sweep(ref sweep) => return expression::sweep::lower(sweep, arguments),
        Kernel::Matmul(matmul) => multiply(matmul, target, addresses(arguments)),
        Kernel::Linear(..) | Kernel::Conv(..) => {
            return path::choose(kernel, target, Generation::of(card), feed.is_some()).lower(operands);
        }
        Kernel::PackWeights(ref passes) => return pack::lower(passes, operands),
        Kernel::Joined(ref joined) => return joined::lower(joined, operands),
        Kernel::Attention(ref attention) => attention::forward(attention, operands),
        Kernel::AttentionGradient(ref attention) => return attention::gradient(attention, operands),
        Kernel::Recurrence(ref it) => return recurrence::lower(it, false, operands),
        Kernel::RecurrenceGradient(ref it) => return recurrence::lower(it, true, operands),
        Kernel::MaxPool(pool) => pool::lower(&pool, "max_pool", false, operands),
        Kernel::MaxPoolGradient(pool) => pool::lower(&pool, "max_pool_gradient", true, operands),
        Kernel::AvgPool(pool) => pool::lower(&pool, "avg_pool", false, operands),
        Kernel::AvgPoolGradient(pool) => pool::lower(&pool, "avg_pool_gradient", true, operands),
        Kernel::Moments(norm)
        | Kernel::Normalize(norm)
        | Kernel::NormWeightGradient(norm)
        | Kernel::NormInputGradient(norm) => {
            return Columns::of_norm(kernel, &norm).lower(arguments, scratch);
        }
        Kernel::CrossEntropy { shape, smoothing, dtype } => {
            return loss::cross_entropy(shape, smoothing, dtype, operands);
        }
        Kernel::Tally { shape, dtype } => return loss::tally(shape, dtype, operands),
        Kernel::Lookup { shape } => lookup::lower(shape, false, arguments),
        Kernel::LookupGradient { shape } => lookup::lower(shape, true, arguments),
        Kernel::Take(take) => take::forward(&take, arguments),
        Kernel::TakeGradient(take) => return take::gradient(&take, arguments),
        Kernel::Gather(gather) => step::gather(&gather, arguments),
        Kernel::AllReduce(len) => Launch::AllReduce { address: arguments[0], len },
        Kernel::NextRow(table) => step::next_row(table, arguments),
    };
    vec![launch]
}

fn scratch_on(kernel: &Kernel, target: &Target, generation: Generation, is_fed: bool) -> usize {
    match *kernel {
        Kernel::Expression(ref expression) => expression::scratch_bytes(expression),
        Kernel::Linear(..) | Kernel::Conv(..) => {
            path::choose(kernel, target, generation, is_fed).traits().scratch_bytes
        }
        Kernel::Joined(ref joined) => joined::scratch_bytes(joined, target, generation),
        Kernel::AttentionGradient(ref attention) => attention::gradient_scratch_bytes(attention),
        Kernel::Recurrence(ref it) => recurrence::scratch_bytes(it, false),
        Kernel::RecurrenceGradient(ref it) => recurrence::scratch_bytes(it, true),
        Kernel::Moments(norm) | Kernel::NormWeightGradient(norm) => Columns::of_norm(kernel, &norm).scratch_bytes(),
        Kernel::CrossEntropy { shape, .. } | Kernel::Tally { shape, .. } => loss::scratch_bytes(shape),
        _ => 0,
    }
}

/// A product of matrices that have no gaps in them.
fn multiply(Matmul { batch, m, n, k, transposed }: Matmul, target: &Target, [a, b, c]: [u64; 3]) -> Launch {
    let matrix = |address, rows: usize, columns: usize, transposed| {
        let row_stride = if transposed { rows } else { columns };
        Matrix { address, row_stride, batch_stride: rows * columns, transposed }
    };
    let matrices = [matrix(a, m, k, transposed[0]), matrix(b, k, n, transposed[1]), matrix(c, m, n, false)];
    Launch::Gemm(Gemm { batch, size: [m, n, k], matrices, accumulate: false, tf32: target.uses_tensor_cores() })
}
