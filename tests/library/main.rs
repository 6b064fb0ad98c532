//! The library as its users see it. Most tests run on the CPU, and have an ignored twin that needs a GPU.

/// Runs each function, which takes a device, as `cpu::name` and as `gpu::name`.
macro_rules! on_each_device {
    ($($name:ident),+ $(,)?) => {
        mod cpu {$(
            #[test]
            fn $name() -> tare::Result<()> {
                super::$name(tare::Device::cpu_with_threads(2)?)
            }
        )+}

        mod gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() -> tare::Result<()> {
                super::$name(tare::Device::cuda(0))
            }
        )+}
    };
}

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
