//! The layers and operations of sequence, segmentation and generation models. Most tests run on the CPU, and have an
//! ignored twin that needs a GPU.

#[macro_use]
#[path = "../library/devices.rs"]
mod devices;

mod behaviour;
mod cases;
mod mistakes;
mod pytorch;
