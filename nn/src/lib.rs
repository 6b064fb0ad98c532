//! Layers, losses, optimizers, data, the trainer and checkpoints. Internal to `tare`, which exports the stable part.

#![forbid(unsafe_code)]

pub mod data;
