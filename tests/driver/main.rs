//! Memory, libraries, threads and exit: on the CPU, against a fake driver, and on a real GPU.

#![cfg(target_os = "linux")]

extern crate tare_core as tare;

mod exit;
mod failures;
mod fake;
mod handle;
mod libraries;
mod machine;
mod memory;
