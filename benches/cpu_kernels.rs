//! The CPU kernels, beside the `gemm` crate and the processor's limit. Throughput counts dense floating-point
//! operations, so "Gelem/s" reads as GFLOP/s, and a pass that skips zeros can exceed the limit. For expressions it
//! counts elements.
//!
//! `cargo bench -p tare-benches --features gemm --bench cpu_kernels`; `RAYON_NUM_THREADS` sets the threads.

use std::hint::black_box;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion, Throughput};
use fearless_simd::{Level, dispatch, prelude::*};
use tare_kernels::{
    Binary, Conv, DType, Expression, Formula, Function, Instruction, Kernel, Matmul, Operand, Pass, Precision,
    Processor, Real, Reduction, Sweep, Target, Unary, Window, cpu, random_bits,
};

#[derive(Clone, Copy)]
#[repr(align(512))]
struct Block(#[expect(dead_code, reason = "read through pointers")] [f32; 128]);

/// Aligned, random floats.
struct Buffer(Vec<Block>);

impl Buffer {
    fn new(len: usize) -> Self {
        let value = |at: usize| random_bits(len as u64, 0, at as u64) as f32 / u32::MAX as f32 - 0.5;
        Self((0..len.div_ceil(128)).map(|block| Block(std::array::from_fn(|at| value(block * 128 + at)))).collect())
    }

    fn address<T>(&mut self) -> *mut T {
        self.0.as_mut_ptr().cast()
    }
}

/// Times `work` from inside the thread pool, which is where a step runs.
fn in_pool(bencher: &mut Bencher, mut work: impl FnMut() + Send) {
    bencher.iter_custom(|count| {
        rayon::scope(|_| {
            let start = Instant::now();
            (0..count).for_each(|_| work());
            start.elapsed()
        })
    });
}

/// Runs `kernel` on the buffers with the given indices.
///
/// # Safety
/// They are what the kernel asks for.
unsafe fn runner(kernel: Kernel, fast: bool, arguments: &[Option<usize>]) -> impl FnMut(&mut [Buffer]) + Send {
    let processor = Processor::Cpu { threads: rayon::current_num_threads() };
    let target = Target {
        processor,
        precision: Precision::F32,
        fast,
        tile_bytes: Target::TILE_BYTES,
        spare_bytes: Target::TILE_BYTES,
    };
    let mut scratch = Buffer::new(kernel.scratch_bytes(&target).div_ceil(4));
    move |buffers| {
        let addresses: Vec<_> =
            arguments.iter().map(|index| index.map_or(null_mut(), |at| buffers[at].address())).collect();
        // SAFETY: the caller vouches for the arguments, and the scratch has the size asked for.
        unsafe { cpu::run(&kernel, &target, &addresses, scratch.address()) }
    }
}

/// Independent multiply-adds on registers. Returns the number of operations.
#[inline(always)]
fn multiply_add<S: Simd>(simd: S) -> u64 {
    const ROUNDS: usize = 1 << 20;
    let (factor, mut sums) = (S::f32s::splat(simd, black_box(0.5)), black_box([S::f32s::splat(simd, 1.0); 12]));
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = factor.mul_add(factor, *sum);
        }
    }
    (2 * ROUNDS * black_box(sums.map(|sum| sum)).len() * S::f32s::LEN) as u64
}

fn limit(criterion: &mut Criterion) {
    let all_threads = || rayon::broadcast(|_| dispatch!(Level::new(), simd => multiply_add(simd))).iter().sum::<u64>();
    let mut group = criterion.benchmark_group("limit");
    group.throughput(Throughput::Elements(all_threads())).bench_function("fma", |bencher| bencher.iter(all_threads));
}

fn products(criterion: &mut Criterion) {
    for [m, n, k] in [[20, 1000, 1000], [100, 1000, 1000], [256, 256, 256], [1024, 1024, 1024]] {
        let mut group = criterion.benchmark_group(format!("matmul {m}x{n}x{k}"));
        group.throughput(Throughput::Elements(2 * (m * n * k) as u64));
        let buffers = &mut [m * k, k * n, m * n].map(Buffer::new);
        let kernel = Kernel::Matmul(Matmul { batch: 1, m, n, k, transposed: [false; 2] });
        // SAFETY: the buffers have the product's sizes.
        let mut run = unsafe { runner(kernel, true, &[Some(0), Some(1), Some(2)]) };
        group.bench_function("tare", |bencher| in_pool(bencher, || run(buffers)));
        let mut rival = || {
            let ([a, b, c], threads) = (buffers.each_mut().map(Buffer::address::<f32>), gemm::Parallelism::Rayon(0));
            let (wide, deep) = (n as isize, k as isize);
            // SAFETY: as above, and the strides are those of row-major matrices.
            unsafe {
                gemm::gemm(m, n, k, c, 1, wide, false, a, 1, deep, b, 1, wide, 0.0, 1.0, false, false, false, threads)
            }
        };
        group.bench_function("gemm", |bencher| in_pool(bencher, &mut rival));
    }
}

/// Convolution, bias, ReLU and pooling at batch 20, on the fast paths and by im2col.
fn convolutions(criterion: &mut Criterion) {
    for (in_channels, out_channels, side) in [(3, 32, 150), (32, 64, 75), (128, 256, 18)] {
        let (batch, dtype, size) = (20, DType::F32, [side; 2]);
        let window =
            Window { input: size, output: size, size: [3; 2], stride: [1; 2], padding: [1; 2], dilation: [1; 2] };
        let conv =
            Conv { batch, in_channels, out_channels, groups: 1, window, bias: true, relu: true, pool: true, dtype };
        let (pixels, weights) = (batch * side * side, out_channels * conv.patch_len());
        let mut group = criterion.benchmark_group(format!("conv {in_channels} to {out_channels} at {side}"));
        group.throughput(Throughput::Elements(2 * (pixels * weights) as u64));
        let (inputs, outputs) = (pixels * in_channels, pixels / 4 * out_channels);
        let buffers =
            &mut [inputs, weights, out_channels, outputs, outputs, inputs, weights, out_channels].map(Buffer::new);
        let [x, weight, bias, y, mask, dx, dweight, dbias] = std::array::from_fn(Some);
        let forward = [x, weight, bias, None, y, mask];
        // SAFETY: the buffers are large enough. This run leaves a true mask for the backward passes.
        (unsafe { runner(Kernel::Conv(conv, Pass::Forward), true, &forward) })(buffers);
        let passes: [(_, &[_]); 3] = [
            (Pass::Forward, &forward),
            (Pass::InputGradient, &[y, mask, weight, None, dx]),
            (Pass::WeightGradient, &[y, mask, x, dweight, dbias]),
        ];
        for (pass, arguments) in passes {
            for (path, fast) in [("fast", true), ("im2col", false)] {
                // SAFETY: as above.
                let mut run = unsafe { runner(Kernel::Conv(conv, pass), fast, arguments) };
                group.bench_function(format!("{pass:?}, {path}"), |bencher| in_pool(bencher, || run(buffers)));
            }
        }
    }
}

fn unary(function: Unary, x: usize) -> Instruction {
    Instruction::Apply(Function::Unary(function), vec![x])
}

fn binary(function: Binary, a: usize, b: usize) -> Instruction {
    Instruction::Apply(Function::Binary(function), vec![a, b])
}

fn expressions(criterion: &mut Criterion) {
    const SHAPE: [usize; 2] = [8192, 128];
    const DENSE: [usize; 2] = [SHAPE[1], 1];
    let sum = |x| Instruction::Fold(Reduction::Sum(Real(1.0)), x);
    let largest = Instruction::Fold(Reduction::Max, 0);
    let softmax = vec![largest, binary(Binary::Sub, 0, 1), unary(Unary::Exp, 2), sum(3), binary(Binary::Div, 3, 4)];
    // What follows the load, the folded axes, and the result's strides.
    let cases = [
        ("softmax", softmax, [false, true], DENSE),
        ("column sums", vec![sum(0)], [true, false], [0, 1]),
        ("gelu", vec![unary(Unary::Gelu, 0)], [false; 2], DENSE),
        ("transposition", vec![], [false; 2], [1, SHAPE[0]]),
    ];
    let len = SHAPE[0] * SHAPE[1];
    let buffers = &mut [len; 2].map(Buffer::new);
    let mut group = criterion.benchmark_group("expression");
    group.throughput(Throughput::Elements(len as u64));
    for (name, rest, folded, strides) in cases {
        let results = vec![rest.len()];
        let instructions = [vec![Instruction::Load(0)], rest].concat();
        let kernel = Kernel::Expression(Expression {
            formula: Formula { inputs: 1, instructions, results }.into(),
            shape: SHAPE.into(),
            folded: folded.into(),
            operands: [DENSE, strides].map(|strides| Operand { dtype: DType::F32, strides: strides.into() }).into(),
        });
        // SAFETY: each buffer has room for every element.
        let mut run = unsafe { runner(kernel, true, &[Some(0), Some(1)]) };
        group.bench_function(name, |bencher| in_pool(bencher, || run(buffers)));
    }
}

fn sweep(criterion: &mut Criterion) {
    const LEN: usize = 1_800_000;
    let mut instructions: Vec<_> = (0..4).map(Instruction::Load).collect();
    instructions.extend([
        binary(Binary::Blend(Real(0.9), Real(1.0)), 1, 2),
        unary(Unary::Flush(Real(1e-32)), 4),
        binary(Binary::Mul, 3, 5),
        binary(Binary::Sub, 0, 6),
    ]);
    let formula = Formula { inputs: 4, instructions, results: vec![7, 5] }.into();
    let kernel = Kernel::Sweep(Sweep { formula, single: vec![false, false, false, true], lens: vec![LEN] });
    let buffers = &mut [LEN, LEN, LEN, 1].map(Buffer::new);
    let [weight, velocity, gradient, rate] = std::array::from_fn(Some);
    let arguments = [weight, velocity, gradient, rate, weight, velocity];
    // SAFETY: the buffers have those lengths, and each output is the very memory of an input.
    let mut run = unsafe { runner(kernel, true, &arguments) };
    let mut group = criterion.benchmark_group("sweep");
    group.throughput(Throughput::Elements(LEN as u64));
    group.bench_function("sgd with momentum", |bencher| in_pool(bencher, || run(buffers)));
}

fn main() {
    let (warm_up, measurement) = (Duration::from_millis(300), Duration::from_secs(1));
    let criterion = Criterion::default().sample_size(20).warm_up_time(warm_up).measurement_time(measurement);
    let criterion = &mut criterion.configure_from_args();
    limit(criterion);
    products(criterion);
    convolutions(criterion);
    expressions(criterion);
    sweep(criterion);
    criterion.final_summary();
}
