//! Launches `pool.cu`.

use super::call::{Call, source, widest_vector, window_extent};
use super::{Launch, Operands};
use crate::Pool;

pub(super) fn lower(pool: &Pool, entry: &'static str, is_gradient: bool, operands: &Operands) -> Launch {
    let [read, written, winners] = match *operands.arguments {
        [dy, winners, dx] if is_gradient => [dy, dx, winners],
        [x, y, winners] => [x, y, winners],
        ref averaged => [averaged[0], averaged[1], 0],
    };
    let size = if is_gradient { pool.window.input } else { pool.window.output };
    let width = widest_vector(pool.channels, pool.dtype);
    let columns = pool.channels / width;
    Call::new(source!("pool.cu"), entry, pool.dtype, width, window_extent(&pool.window, pool.batch, pool.channels))
        .with_type("Place", pool.index_dtype())
        .with("TOGETHER COVERS", [1, pool.window.stride[1]].map(|step| pool.window.size[1].div_ceil(step).min(4)))
        .fed(operands.feed)
        .pointers(&[read, written, winners])
        .window(&pool.window)
        .divisors(&[columns])
        .each(pool.batch * size[0] * size[1] * columns)
}
