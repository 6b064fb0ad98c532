//! Launches `gather.cu` and `step.cu`.

use super::Launch;
use super::call::{Call, THREADS, source, vector_width};
use crate::geometry::product;
use crate::{DType, Gather, Table};

pub(super) fn gather(gather: &Gather, arguments: &[u64]) -> Launch {
    let [height, width, channels] = gather.sample;
    let sample_len = product(gather.sample);
    let (len, vector) = (gather.batch * sample_len, vector_width(sample_len));
    // Integers that are only moved travel as floats, which keeps every bit.
    let [from, to] = if gather.to == DType::U32 { [DType::F32; 2] } else { [gather.from, gather.to] };
    Call::new(source!("gather.cu"), "gather", from, vector, len)
        .with_type("Result", to)
        .pointers(arguments)
        .sizes(&[gather.table.row_words(), gather.table.head_words()])
        .sizes(&[gather.augment.into(), gather.normalize.into(), height])
        .divisors(&[width, channels, sample_len])
        .each(len / vector)
}

pub(super) fn next_row(table: Table, arguments: &[u64]) -> Launch {
    let call = Call::new(source!("step.cu"), "next_row", DType::F32, 4, table.row_words());
    call.pointers(arguments).sizes(&[table.row_words(), table.head_words()]).blocks([1, 1], THREADS)
}
