//! Launches `norm.cu`.

use super::Launch;
use super::call::{Call, source, vector_width};
use super::reduce::Folding;
use crate::Norm;
use crate::geometry::product;

pub(super) fn folding(norm: &Norm) -> Folding {
    Folding::new([1, norm.rows, norm.channels])
}

/// The pieces of `pointers` make up `dy, x, mean, variance, weight, bias, dweight, dbias, result`.
fn call(norm: &Norm, entry: &'static str, pointers: &[&[u64]]) -> Call {
    let extent = product([norm.rows + 4, norm.channels]);
    Call::new(source!("norm.cu"), entry, norm.dtype, vector_width(norm.channels), extent)
        .pointers(&pointers.concat())
        .reals(&[norm.epsilon.0])
        .sizes(&[norm.rows, norm.relu.into(), norm.batch_statistics.into()])
}

fn sweep(norm: &Norm, call: Call) -> Launch {
    let columns = norm.channels / vector_width(norm.channels);
    call.divisors(&[columns]).each(norm.rows.div_ceil(4) * columns)
}

pub(super) fn moments(norm: &Norm, arguments: &[u64], scratch: u64) -> Vec<Launch> {
    folding(norm).launches(call(norm, "moments", &[&[0], arguments, &[0; 5]]), scratch)
}

pub(super) fn normalize(norm: &Norm, arguments: &[u64]) -> Launch {
    sweep(norm, call(norm, "normalize", &[&[0], &arguments[..5], &[0; 2], &arguments[5..]]))
}

pub(super) fn weight_gradient(norm: &Norm, arguments: &[u64], scratch: u64) -> Vec<Launch> {
    folding(norm).launches(call(norm, "weight_gradient", &[arguments, &[0]]), scratch)
}

pub(super) fn input_gradient(norm: &Norm, arguments: &[u64]) -> Launch {
    sweep(norm, call(norm, "input_gradient", &[arguments]))
}
