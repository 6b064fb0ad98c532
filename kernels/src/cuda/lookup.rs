//! Launches `lookup.cu`.

use super::Launch;
use super::call::{Call, THREADS, source, vector_width};
use super::fast::MULTIPROCESSORS;
use crate::DType;
use crate::geometry::product;

pub(super) fn lower(shape @ [entries, count, width]: [usize; 3], gradient: bool, arguments: &[u64]) -> Launch {
    let columns = width / vector_width(width);
    let (entry, row_pieces) = if gradient { ("lookup_gradient", columns.div_ceil(32)) } else { ("lookup", columns) };
    let extent = product([entries.max(count), width]);
    // A small table has too few blocks to fill the card, and many indices for each.
    let threads = if product([entries, columns.div_ceil(32)]) <= 2 * MULTIPROCESSORS { 4 * THREADS } else { THREADS };
    let call = Call::new(source!("lookup.cu"), entry, DType::F32, vector_width(width), extent)
        .with_constant("GRADIENT_THREADS", threads)
        .pointers(arguments)
        .sizes(&shape)
        .divisors(&[row_pieces]);
    if gradient { call.sizes(&[0]).blocks([entries * row_pieces, 1], threads) } else { call.each(count * row_pieces) }
}
