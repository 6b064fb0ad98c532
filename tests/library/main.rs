//! The library as its users see it. Most tests run on the CPU, and have an ignored twin that needs a GPU.

#[macro_use]
mod devices;

mod budgets;
mod designs;
mod fixture;
mod graphs;
mod loops;
mod losses;
mod memory;
mod modules;
mod onnx;
mod optimizers;
mod prediction;
mod pytorch;
mod recording;
mod rewrites;
mod steps;
mod support;
mod training;
mod weighted_means;
