//! How much scratch the kernels ask for.

use tare_kernels::{Conv, DType, Kernel, Linear, Matmul, Pass, Target};

use crate::harness::target;
use crate::products::block;

fn layers(batch: usize) -> impl Iterator<Item = Kernel> {
    let linear = Linear { rows: batch, inputs: 4096, outputs: 256, bias: true, relu: true, dtype: DType::F32 };
    let convs = [([3, 32], 150), ([32, 64], 75), ([128, 256], 18), ([256, 256], 9)];
    [Pass::Forward, Pass::InputGradient, Pass::WeightGradient].into_iter().flat_map(move |pass| {
        let convs = convs.map(|(channels, side)| Kernel::Conv(block(batch, channels, [side; 2], 3), pass));
        let grouped = [144, 36].map(|groups| Conv { groups, pool: false, ..block(batch, [144; 2], [24; 2], 3) });
        convs.into_iter().chain(grouped.map(|conv| Kernel::Conv(conv, pass))).chain([Kernel::Linear(linear, pass)])
    })
}

#[test]
fn scratch_keeps_to_its_limit_whatever_the_batch() {
    for (threads, tile_bytes) in
        [(1, 1 << 20), (2, 1 << 20), (16, 4 << 20), (2, Target::TILE_BYTES), (16, Target::TILE_BYTES)]
    {
        for target in [false, true].map(|fast| target(threads, fast, tile_bytes)) {
            for (small, large) in layers(1).zip(layers(10_000)) {
                assert_eq!(small.scratch_bytes(&target), large.scratch_bytes(&target), "{large:?} on {target:?}");
                assert!(large.scratch_bytes(&target) <= tile_bytes, "{large:?} on {target:?}");
            }
        }
    }
}

#[test]
fn a_faster_method_takes_only_what_the_plan_can_spare() {
    let with = |spare_bytes| Target { spare_bytes, ..target(2, true, Target::TILE_BYTES) };
    for pass in [Pass::Forward, Pass::InputGradient] {
        let kernel = Kernel::Conv(Conv { pool: false, relu: false, ..block(1, [256; 2], [16; 2], 3) }, pass);
        let [least, more, most] = [0, 1 << 18, Target::TILE_BYTES].map(|spare| kernel.scratch_bytes(&with(spare)));
        assert!(least < most && more <= most, "{least}, {more} and {most} in {pass:?}");
    }
}

#[test]
fn absurd_shapes_saturate() {
    let huge = usize::MAX / 3;
    for target in [false, true].map(|fast| target(16, fast, Target::TILE_BYTES)) {
        for pass in [Pass::Forward, Pass::InputGradient, Pass::WeightGradient] {
            let vast_filter = Kernel::Conv(block(huge, [huge, huge], [huge; 2], huge), pass);
            assert_eq!(vast_filter.scratch_bytes(&target), usize::MAX);
            let vast_images = Kernel::Conv(Conv { pool: false, ..block(huge, [64, 64], [huge; 2], 3) }, pass);
            assert!(vast_images.scratch_bytes(&target) <= Target::TILE_BYTES);
            let depthwise = Conv { groups: 64, pool: false, ..block(huge, [64, 64], [huge; 2], 3) };
            assert!(Kernel::Conv(depthwise, pass).scratch_bytes(&target) <= Target::TILE_BYTES);
        }
        let product = Kernel::Matmul(Matmul { batch: huge, m: huge, n: huge, k: huge, transposed: [true; 2] });
        assert!(product.scratch_bytes(&target) <= Target::TILE_BYTES);
    }
}
