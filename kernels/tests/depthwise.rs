//! Which convolutions the GPU's depthwise kernels take, and what they need. Lowering needs no card.

use tare_kernels::cuda::{Card, Launch, Module, lower};
use tare_kernels::{Conv, DType, Kernel, Pass, Precision, Processor, Target, Window};

const TARGET: Target = Target {
    processor: Processor::Cuda,
    precision: Precision::Tf32,
    fast: true,
    tile_bytes: Target::TILE_BYTES,
    spare_bytes: 0,
};
const OLD_CARD: Card = Card { capability: 75, multiprocessors: 40, shared_bytes: 64 << 10 };
const PASSES: [Pass; 3] = [Pass::Forward, Pass::InputGradient, Pass::WeightGradient];

fn layer(batch: usize, group: usize, size: usize, stride: usize) -> Conv {
    let window = Window {
        input: [24; 2],
        output: [24 / stride; 2],
        size: [size; 2],
        stride: [stride; 2],
        padding: [size / 2; 2],
        dilation: [1; 2],
    };
    let groups = 96 / group;
    Conv {
        batch,
        in_channels: 96,
        out_channels: 96,
        groups,
        window,
        bias: true,
        relu: true,
        pool: false,
        dtype: DType::F32,
    }
}

/// The module of the first launch, or `None` if the pass needs cuBLAS.
fn module(conv: Conv, pass: Pass, target: &Target) -> Option<Module> {
    let arguments = vec![1 << 40; if pass == Pass::Forward { 6 } else { 5 }];
    let launches = lower(&Kernel::Conv(conv, pass), target, &OLD_CARD, &arguments, 1 << 41).launches;
    let module = |launch| if let Launch::Grid(grid) = launch { Some(grid.module) } else { None };
    launches.into_iter().map(module).collect::<Option<Vec<_>>>()?.into_iter().next()
}

#[test]
fn small_groups_have_one_module_for_every_batch() {
    for pass in PASSES {
        for [group, size] in [[1, 3], [1, 5], [1, 7], [2, 5], [3, 3], [4, 3], [8, 3]] {
            for stride in [1, 2] {
                let [small, large] = [1, 500].map(|batch| module(layer(batch, group, size, stride), pass, &TARGET));
                assert!(small.is_some() && small == large, "{pass:?} of {:?}", layer(1, group, size, stride));
            }
        }
    }
}

#[test]
fn the_general_path_takes_the_rest() {
    for pass in PASSES {
        assert_eq!(module(layer(2, 1, 3, 1), pass, &Target { fast: false, ..TARGET }), None);
        assert_eq!(module(layer(2, 16, 3, 1), pass, &TARGET), None);
        assert_eq!(module(Conv { pool: true, ..layer(2, 1, 3, 1) }, pass, &TARGET), None);
        // Over 2³¹ elements.
        assert_eq!(module(layer(40_000, 1, 3, 1), pass, &TARGET), None);
    }
}

#[test]
fn scratch_keeps_to_its_limit_and_stops_growing_with_the_batch() {
    for tile_bytes in [1 << 10, 48 << 10, Target::TILE_BYTES] {
        let target = Target { tile_bytes, ..TARGET };
        let scratch = |batch| Kernel::Conv(layer(batch, 1, 3, 1), Pass::WeightGradient).scratch_bytes(&target);
        assert!(scratch(100) <= tile_bytes);
        assert_eq!(scratch(100), scratch(5000));
    }
}
