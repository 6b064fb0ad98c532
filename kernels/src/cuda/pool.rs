//! Launches `pool.cu`.

use super::Launch;
use super::call::{Call, source, widest_vector, window_extent};
use super::expression::Feed;
use crate::Pool;

/// `pointers` are what is read, what is written, and the winners' places; `written` is the size of a written image.
pub(super) fn lower(
    pool: &Pool,
    entry: &'static str,
    pointers: [u64; 3],
    written: [usize; 2],
    feed: Option<&Feed>,
) -> Launch {
    let width = widest_vector(pool.channels, pool.dtype);
    let columns = pool.channels / width;
    Call::new(source!("pool.cu"), entry, pool.dtype, width, window_extent(&pool.window, pool.batch, pool.channels))
        .with_type("Place", pool.index_dtype())
        .with("TOGETHER COVERS", [1, pool.window.stride[1]].map(|step| pool.window.size[1].div_ceil(step).min(4)))
        .fed(feed)
        .pointers(&pointers)
        .window(&pool.window)
        .divisors(&[columns])
        .each(pool.batch * written[0] * written[1] * columns)
}
