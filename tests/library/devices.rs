//! One test for both devices.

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
