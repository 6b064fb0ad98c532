//! What can be checked of the GPU's kernels without a GPU.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use tare_kernels::cuda::{Card, Launch, Module, lower};
use tare_kernels::*;

const PASSES: [Pass; 3] = [Pass::Forward, Pass::InputGradient, Pass::WeightGradient];
const PRECISIONS: [(Precision, DType); 3] =
    [(Precision::F32, DType::F32), (Precision::Tf32, DType::F32), (Precision::Bf16, DType::Bf16)];

fn target(precision: Precision, fast: bool, tile_bytes: usize) -> Target {
    Target { processor: Processor::Cuda, precision, fast, tile_bytes, spare_bytes: 0 }
}

fn window(side: usize, size: usize, stride: usize) -> Window {
    let (input, output, padding) = ([side; 2], [(side - 1) / stride + 1; 2], [size / 2; 2]);
    Window { input, output, size: [size; 2], stride: [stride; 2], padding, dilation: [1; 2] }
}

fn conv(batch: usize, [in_channels, out_channels]: [usize; 2], window: Window, fused: bool, dtype: DType) -> Conv {
    Conv { batch, in_channels, out_channels, groups: 1, window, bias: fused, relu: fused, pool: fused, dtype }
}

/// Convolutions and linear layers, each with its number of arguments.
fn layers(dtype: DType, target: &Target) -> Vec<(Kernel, usize)> {
    let convs = [
        conv(20, [3, 32], window(30, 3, 1), true, dtype),
        conv(20, [32, 64], window(15, 3, 1), true, dtype),
        conv(20, [24, 40], window(15, 5, 2), false, dtype),
        conv(20, [5, 7], window(9, 3, 1), true, dtype),
        conv(64, [128, 136], window(14, 3, 1), false, dtype),
        Conv { groups: 16, ..conv(20, [16, 16], window(9, 3, 2), false, dtype) },
    ];
    let linear = Linear { rows: 100, inputs: 784, outputs: 10, bias: true, relu: true, dtype };
    let mut kernels = Vec::new();
    for (pass, counts) in PASSES.into_iter().zip([[6, 4], [5, 4], [5, 5]]) {
        kernels.push((Kernel::Linear(linear, pass), counts[1]));
        kernels.push((Kernel::Linear(Linear { rows: 8192, outputs: 256, relu: false, ..linear }, pass), counts[1]));
        for conv in convs {
            kernels.push((Kernel::Conv(conv, pass), counts[0]));
            kernels
                .extend((conv.packed_bytes(pass, target) > 0).then_some((Kernel::PackWeights(vec![(conv, pass)]), 2)));
        }
    }
    let joined: Vec<_> = kernels.iter().flat_map(|(kernel, count)| joined(kernel, *count, target)).collect();
    [kernels, joined].concat()
}

/// A convolution with a scaled input, and with the moments of its output where it has one.
fn joined(kernel: &Kernel, count: usize, target: &Target) -> Option<(Kernel, usize)> {
    let &Kernel::Conv(Conv { in_channels, out_channels: channels, dtype, .. }, pass) = kernel else { return None };
    let whole = Operand { dtype, strides: vec![in_channels, 1] };
    let feed = Kernel::Expression(Expression {
        formula: Formula::of(Function::Binary(Binary::Mul)).into(),
        shape: vec![9, in_channels],
        folded: vec![false; 2],
        operands: vec![whole.clone(), Operand { dtype: DType::F32, strides: vec![0, 1] }, whole],
    });
    let fed = kernel.fed_by(if pass == Pass::Forward { 0 } else { 2 }, &feed, target)?;
    let norm = Norm { rows: 9, channels, epsilon: Real(0.0), batch_statistics: true, dtype };
    Some(fed.followed_by(&Kernel::Moments(norm), target).map_or((fed, count + 2), |both| (both, count + 4)))
}

/// A kernel of each other module, on `rows` rows of `width` values.
fn others(rows: usize, width: usize, dtype: DType) -> Vec<(Kernel, usize)> {
    let expression = |formula, shape: [usize; 2], folded: [bool; 2], strides: [[usize; 2]; 2]| {
        let operands = [dtype, DType::F32].into_iter().zip(strides);
        let operands = operands.map(|(dtype, strides)| Operand { dtype, strides: strides.to_vec() }).collect();
        let formula = Arc::new(formula);
        (Kernel::Expression(Expression { formula, shape: shape.to_vec(), folded: folded.to_vec(), operands }), 2)
    };
    let copy =
        |strides, width| expression(Formula::of(Function::Copy), [rows, width], [false; 2], [strides, [width, 1]]);
    let fold = |then: Option<Binary>| {
        let mut instructions = vec![Instruction::Load(0), Instruction::Fold(Reduction::Max, 0)];
        instructions.extend(then.map(|function| Instruction::Apply(Function::Binary(function), vec![0, 1])));
        Formula { inputs: 1, results: vec![instructions.len() - 1], instructions }
    };
    let draw = Draw { distribution: Distribution::Normal, stream: 0, sample_len: width };
    let draw = Formula { inputs: 1, instructions: vec![Instruction::Draw(0, draw)], results: vec![0] };
    let formula = Arc::new(Formula::of(Function::Slope(Unary::Gelu)));
    let sweep = Sweep { formula, single: vec![true, false], lens: vec![rows * width, 1] };
    let norm = Norm { rows, channels: width, epsilon: Real(1e-5), batch_statistics: true, dtype };
    let table = Table { numbers: 1, samples: rows };
    let shape = [rows, width];
    let sample = [1, 1, width];
    let gather = Gather { table, batch: rows, sample, from: DType::U8, to: dtype, augment: true, normalize: true };
    let take = Take { outer: rows, entries: 9, picks: 5, inner: width, shared: true, dtype: DType::F32 };
    vec![
        copy([0, 1], width),
        copy([1, rows], 8),
        expression(fold(None), shape, [true, false], [[width, 1], [0, 1]]),
        expression(fold(Some(Binary::Sub)), shape, [false, true], [[width, 1]; 2]),
        expression(draw, shape, [false; 2], [[width, 1]; 2]),
        (Kernel::Sweep(sweep), 6),
        (Kernel::MaxPool(Pool { batch: rows, channels: width, window: window(4, 3, 2), dtype }), 3),
        (Kernel::Moments(norm), 3),
        (Kernel::CrossEntropy { shape, smoothing: Real(0.0), dtype }, 4),
        (Kernel::Lookup { shape: [9, rows, width] }, 3),
        (Kernel::Take(take), 3),
        (Kernel::TakeGradient(take), 3),
        (Kernel::NextRow(table), 2),
        (Kernel::Gather(gather), 4),
    ]
}

/// Both passes of attention with every kind of mask, on narrow heads and on the widest.
fn attentions(dtype: DType) -> Vec<(Kernel, usize)> {
    let replace = Mask::Replace { where_zero: true, value: Real(-1e9) };
    let masks = [replace, Mask::Add { factor: Real(1.0) }, Mask::Causal { replaces: false }].map(Some);
    let scoring = Scoring { scale: Real(0.25), masks };
    let passes = |width| {
        let strides = vec![[0, 0, width, 1]; 12];
        let attention = Attention {
            samples: 1,
            heads: 1,
            queries: 70,
            keys: 90,
            width,
            value_width: width,
            scoring,
            dtype,
            strides,
        };
        [(Kernel::Attention(attention.clone()), 8), (Kernel::AttentionGradient(attention), 12)]
    };
    [5, Attention::MAX_WIDTH].into_iter().flat_map(passes).collect()
}

/// Both passes of recurrent layers that fit in a cluster, and of one that does not.
fn recurrences(dtype: DType) -> Vec<(Kernel, usize)> {
    let passes = |(gating, width)| {
        let recurrence = Recurrence { gating, samples: 300, len: 2, width, reverse: false, dtype };
        [(Kernel::Recurrence(recurrence), 9), (Kernel::RecurrenceGradient(recurrence), 9)]
    };
    [(Gating::Gru, 5), (Gating::Lstm, 256), (Gating::Gru, 300)].into_iter().flat_map(passes).collect()
}

fn modules(card: &Card) -> HashSet<Module> {
    let mut modules = HashSet::new();
    for (precision, dtype) in PRECISIONS {
        for target in [true, false].map(|fast| target(precision, fast, Target::TILE_BYTES)) {
            let mut kernels = [layers(dtype, &target), others(101, 8, dtype), others(101, 3, dtype)].concat();
            kernels.extend(attentions(dtype));
            kernels.extend(recurrences(dtype));
            if dtype == DType::F32 {
                // These take 64-bit indices.
                kernels.extend(others(1 << 30, 4, dtype));
                kernels.push((Kernel::Conv(conv(8, [4, 4], window(1 << 13, 3, 64), true, dtype), Pass::Forward), 6));
            }
            for (kernel, count) in kernels {
                let launches = lower(&kernel, &target, card, &vec![1 << 40; count], 1 << 41).launches.into_iter();
                modules
                    .extend(launches.filter_map(|l| if let Launch::Grid(grid) = l { Some(grid.module) } else { None }));
            }
        }
    }
    modules
}

const CARDS: [Card; 4] = [
    Card { capability: 75, multiprocessors: 40, shared_bytes: 64 << 10 },
    Card { capability: 80, multiprocessors: 108, shared_bytes: 163 << 10 },
    Card { capability: 90, multiprocessors: 132, shared_bytes: 227 << 10 },
    Card { capability: 120, multiprocessors: 170, shared_bytes: 99 << 10 },
];

#[test]
fn fast_paths_serve_the_cards_that_have_the_instructions() {
    for card in CARDS {
        let names: HashSet<_> = modules(&card).iter().map(|module| module.name).collect();
        for name in ["convolve.cu", "correlate.cu", "dense.cu"] {
            assert_eq!(names.contains(name), card.capability >= 80, "{name} on {card:?}");
        }
        assert_eq!(names.contains("correlate_groups.cu"), card.capability == 90, "{card:?}");
    }
}

/// A kernel in a graph may start before those that it follows have ended.
#[test]
fn every_kernel_starts_by_waiting_for_its_turn() {
    let modules = CARDS.iter().flat_map(modules).map(|module| (module.name, module.source));
    for (name, source) in modules.collect::<BTreeSet<_>>() {
        let lines: Vec<_> = source.lines().collect();
        let starts_kernel =
            |line: &str| ["KERNEL", "TILE_KERNEL", "ENTRY", "extern"].iter().any(|it| line.starts_with(it));
        let kernels: Vec<_> = lines.windows(2).filter(|pair| starts_kernel(pair[0])).collect();
        assert!(!kernels.is_empty(), "{name}");
        for pair in kernels {
            assert!(pair[1].trim() == "await_turn();" || source.contains("run_jobs<"), "{name}: {}", pair[0]);
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_module() {
    let jobs = CARDS.iter().flat_map(|card| modules(card).into_iter().map(|module| (module, card.capability)));
    let (jobs, faults) = (Mutex::new(jobs.collect::<Vec<_>>()), Mutex::new(BTreeSet::new()));
    let next = || jobs.lock().unwrap().pop();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            let work = || {
                while let Some((module, capability)) = next() {
                    let outcome = tare_core::diagnosis::compile(&module, capability);
                    faults.lock().unwrap().extend(outcome.err().map(|error| error.to_string()));
                }
            };
            std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).unwrap();
        }
    });
    let faults = Vec::from_iter(faults.into_inner().unwrap());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn general_scratch_is_bounded_by_the_tile_and_by_the_problem() {
    for pass in PASSES {
        let scratch = |batch, channels, side, tile_bytes| {
            let kernel = Kernel::Conv(conv(batch, channels, window(side, 3, 1), true, DType::F32), pass);
            kernel.scratch_bytes(&target(Precision::Tf32, false, tile_bytes))
        };
        for tile_bytes in [1 << 20, 8 << 20] {
            assert!(scratch(100, [64, 64], 32, tile_bytes) <= tile_bytes, "{pass:?}");
            assert_eq!(scratch(100, [64, 64], 32, tile_bytes), scratch(100_000, [64, 64], 32, tile_bytes), "{pass:?}");
        }
        assert!(scratch(2, [3, 4], 8, Target::TILE_BYTES) < 32 << 10, "{pass:?}");
        assert!(scratch(1 << 40, [1 << 40; 2], 1 << 30, Target::TILE_BYTES) > 1 << 62, "{pass:?}");
    }
}

#[test]
fn no_card_uses_more_scratch_than_the_plan_holds() {
    for (precision, dtype) in PRECISIONS {
        for target in [1 << 20, Target::TILE_BYTES].map(|tile_bytes| target(precision, true, tile_bytes)) {
            for (kernel, count) in [layers(dtype, &target), others(100_000, 8, dtype)].concat() {
                let used =
                    CARDS.map(|card| lower(&kernel, &target, &card, &vec![1 << 40; count], 1 << 41).scratch_used);
                assert!(used.iter().all(|&used| used <= kernel.scratch_bytes(&target)), "{kernel:?} uses {used:?}");
            }
        }
    }
}
