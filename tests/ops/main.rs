//! Every operation and its gradient against a plain `f64` reference and finite differences. A case is declared once,
//! and runs on each device at once and in planned steps, at each precision.
//!
//! `TARE_TEST_SEED` draws other shapes and values. `TARE_TEST_CASE` keeps the cases whose name holds that text.

/// Makes two tests of each `fn(Device)`.
macro_rules! on_both_devices {
    ($($name:ident),+ $(,)?) => {
        mod cpu {
            $(#[test]
            fn $name() {
                super::$name(crate::harness::cpu());
            })+
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                super::$name(crate::harness::gpu());
            })+
        }
    };
}

mod attention;
mod case;
mod depthwise;
mod elements;
mod harness;
mod joined;
mod layers;
mod lowering;
mod mistakes;
mod numbers;
mod random;
mod recurrence;
mod reference;
mod step;
mod wide;
