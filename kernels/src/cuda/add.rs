//! Launches `add.cu`.

use super::Launch;
use super::call::{Call, THREADS, source, vector_width};
use crate::DType;

/// `pointers` are the later shares, the weights and the biases; the last is 0 if there are none. Each share is `pitch`
/// long, and starts with the `weights`.
pub(super) fn lower(pointers: [u64; 3], later: usize, pitch: usize, weights: usize) -> Option<Launch> {
    let count = if pointers[2] == 0 { weights } else { pitch };
    let width = vector_width(pitch).min(vector_width(weights));
    let across = THREADS / (later / 8).next_power_of_two().min(32);
    let call = Call::new(source!("add.cu"), "add_shares", DType::F32, width, pitch * (later + 1)).pointers(&pointers);
    let call = call.sizes(&[later, pitch, weights, count]).divisors(&[across]);
    (later > 0).then(|| call.blocks([count.div_ceil(across * width), 1], THREADS))
}
