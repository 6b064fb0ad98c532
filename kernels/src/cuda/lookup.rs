//! Launches `lookup.cu`.

use super::Launch;
use super::call::{Call, source, vector_width};
use crate::DType;
use crate::geometry::product;

pub(super) fn lower(shape @ [entries, count, width]: [usize; 3], gradient: bool, arguments: &[u64]) -> Launch {
    let columns = width / vector_width(width);
    let (entry, rows, row_threads) =
        if gradient { ("lookup_gradient", entries, columns.next_multiple_of(32)) } else { ("lookup", count, columns) };
    let extent = product([entries.max(count), width.max(row_threads)]);
    Call::new(source!("lookup.cu"), entry, DType::F32, vector_width(width), extent)
        .pointers(arguments)
        .sizes(&shape)
        .divisors(&[row_threads])
        .each(rows * row_threads)
}
