//! Programs that were written for release 1 still build. The files here are its examples, and must never be edited;
//! `Cargo.toml` runs the quick ones.

#![expect(dead_code, reason = "each has a `main` that nothing calls")]

mod cnn5;
mod finetune;
mod mnist;
