//! A small deep-learning framework that knows a model's memory to the byte before it runs.

#![forbid(unsafe_code)]

pub use tare_core::{Error, Result};
