//! What a GPU module may depend on. Lowering needs no card.

use tare_kernels::cuda::{Card, Launch, Module, lower};
use tare_kernels::{
    DType, Expression, Formula, Function, Instruction, Kernel, Operand, Precision, Processor, Real, Reduction, Sweep,
    Target, Unary,
};

const TARGET: Target = Target {
    processor: Processor::Cuda,
    precision: Precision::F32,
    fast: true,
    tile_bytes: Target::TILE_BYTES,
    spare_bytes: 0,
};
const CARD: Card = Card { capability: 90, multiprocessors: 132, shared_bytes: 99 << 10 };

/// Those of all launches, whose arguments must keep to 4 KiB.
fn modules(kernel: &Kernel, arguments: &[u64]) -> Vec<Module> {
    let module = |launch| match launch {
        Launch::Grid(grid) if size_of_val(&grid.arguments[..]) <= 4096 => grid.module,
        other => panic!("{other:?}"),
    };
    lower(kernel, &TARGET, &CARD, arguments, 1 << 20).launches.into_iter().map(module).collect()
}

fn scaled(factor: f32) -> Formula {
    Formula::of(Function::Unary(Unary::Affine(Real(factor), Real(factor))))
}

#[test]
fn sizes_constants_and_addresses_compile_nothing() {
    let column_sums = |rows: usize, columns: usize, factor: f32| {
        let mut formula = scaled(factor);
        formula.instructions.push(Instruction::Fold(Reduction::Sum(Real(factor)), 1));
        formula.results = vec![2];
        let operands = [columns, 0].map(|down| Operand { dtype: DType::F32, strides: vec![down, 1] });
        let shape = vec![rows, columns];
        Kernel::Expression(Expression {
            formula: formula.into(),
            shape,
            folded: vec![true, false],
            operands: operands.into(),
        })
    };
    let small = modules(&column_sums(100, 64, 1.0), &[512, 1024]);
    assert_eq!(modules(&column_sums(90, 500, 0.5), &[516, 2052]), small);
    let large = modules(&column_sums(9000, 500, 0.5), &[516, 2052]);
    assert_eq!(modules(&column_sums(70_000, 64, 1.0), &[512, 1024]), large);
    assert_eq!([small.len(), large.len()], [1, 2]);
}

#[test]
fn a_long_sweep_is_a_few_launches_of_one_module() {
    let sweep = |factor, lens| Kernel::Sweep(Sweep { formula: scaled(factor).into(), single: vec![false], lens });
    let short = modules(&sweep(1.0, vec![7]), &[512, 512]);
    let long = modules(&sweep(0.5, (1..=300).collect()), &[516; 600]);
    assert_eq!(long, vec![short[0].clone(); 3]);
}
