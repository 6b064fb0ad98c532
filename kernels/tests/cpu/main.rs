//! The CPU kernels against plain `f64` loops, with every instruction set that this machine has.

mod elements;
mod expressions;
mod formulas;
mod functions;
mod harness;
mod interpreter;
mod products;
mod scratch;
