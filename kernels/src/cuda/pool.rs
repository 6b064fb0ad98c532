//! Launches `pool.cu`.

use super::Launch;
use super::call::{Call, source, vector_width, window_extent};
use crate::Pool;

/// `pointers` are what is read, what is written, and the winners' places; `written` is the size of a written image.
pub(super) fn lower(pool: &Pool, entry: &'static str, pointers: [u64; 3], written: [usize; 2]) -> Launch {
    let width = vector_width(pool.channels);
    let columns = pool.channels / width;
    Call::new(source!("pool.cu"), entry, pool.dtype, width, window_extent(&pool.window, pool.batch, pool.channels))
        .with_type("Place", pool.index_dtype())
        .pointers(&pointers)
        .window(&pool.window)
        .divisors(&[columns])
        .each(pool.batch * written[0] * written[1] * columns)
}
