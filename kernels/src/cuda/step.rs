//! Launches `gather.cu` and `step.cu`.

use super::Launch;
use super::call::{Call, Source, source, vector_width};
use crate::geometry::product;
use crate::{DType, Gather, Real, Rule, Table, Update};

const STEP: Source = source!("step.cu");

pub(super) fn gather(gather: &Gather, arguments: &[u64]) -> Launch {
    let [height, width, channels] = gather.sample;
    let sample_len = product(gather.sample);
    let (len, vector) = (gather.batch * sample_len, vector_width(sample_len));
    // Integers that are only moved travel as floats, which keeps every bit.
    let [from, to] = if gather.to == DType::U32 { [DType::F32; 2] } else { [gather.from, gather.to] };
    Call::new(source!("gather.cu"), "gather", from, vector, len)
        .with_type("Result", to)
        .pointers(arguments)
        .sizes(&[gather.table.row_words(), gather.augment.into(), gather.normalize.into(), height])
        .divisors(&[width, channels, sample_len])
        .each(len / vector)
}

pub(super) fn next_row(table: Table, arguments: &[u64]) -> Launch {
    let call = Call::new(STEP, "next_row", DType::F32, 4, table.row_words());
    call.pointers(arguments).sizes(&[table.row_words()]).blocks([1, 1], 1)
}

pub(super) fn dropout(shape: [usize; 2], draws: [u32; 2], scale: Real, dtype: DType, arguments: &[u64]) -> Launch {
    let [stream, threshold] = draws.map(|word| word as usize);
    let len = product(shape);
    Call::new(STEP, "dropout", dtype, vector_width(len), len)
        .pointers(arguments)
        .sizes(&[stream, threshold, shape[1]])
        .reals(&[scale.0])
        .each(len / vector_width(len))
}

pub(super) fn update(&Update { len, rule, weight_decay, clip }: &Update, arguments: &[u64]) -> Launch {
    let (constants, decoupled) = match rule {
        Rule::Sgd { momentum } => ([momentum.0, 0.0, 0.0], false),
        Rule::Adam { rates, epsilon, decoupled } => ([rates[0].0, rates[1].0, epsilon.0], decoupled),
    };
    Call::new(STEP, "update", DType::F32, 4, len)
        .pointers(arguments)
        .reals(&constants)
        .reals(&[weight_decay.0, clip.map_or(0.0, |clip| clip.0)])
        .sizes(&[rule.moments(), decoupled.into(), clip.is_some().into(), len])
        .each(len / 4 + len % 4)
}
