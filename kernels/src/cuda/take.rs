//! Launches `take.cu`.

use super::Launch;
use super::call::{Call, source};
use crate::{DType, Take};

pub(super) fn forward(take: &Take, arguments: &[u64]) -> Launch {
    call(take, "take", arguments).each(take.output_len())
}

pub(super) fn gradient(take: &Take, arguments: &[u64]) -> Vec<Launch> {
    vec![
        call(take, "take_clear", arguments).each(take.input_len()),
        call(take, "take_gradient", arguments).each(take.outer * take.inner),
    ]
}

fn call(take: &Take, entry: &'static str, arguments: &[u64]) -> Call {
    Call::new(source!("take.cu"), entry, DType::F32, 1, take.input_len().max(take.output_len()))
        .pointers(arguments)
        .sizes(&[take.entries, take.shared.into(), take.missing() as usize])
        .divisors(&[take.picks, take.inner])
}
