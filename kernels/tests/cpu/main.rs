//! The CPU kernels against plain `f64` loops, with every instruction set that this machine has.

mod elements;
mod harness;
mod products;
mod scratch;
