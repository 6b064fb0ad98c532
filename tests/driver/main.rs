//! Memory, libraries, threads and exit: on the CPU, against a fake driver, and on a real GPU.

#![cfg(target_os = "linux")]

mod exit;
mod failures;
mod fake;
mod handle;
mod libraries;
mod machine;
mod memory;
mod planned;
