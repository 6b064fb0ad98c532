//! The threads of a block, and the stages between those that load and those that multiply. The other half is
//! `pipeline.cuh`.

use crate::DType;
use crate::cuda::call::Call;

/// The warps in a warpgroup.
pub(super) const GROUP: usize = 4;
/// The bytes that a multiprocessor of the model card takes from the L2 cache in a cycle, and from device memory.
pub(super) const CACHE_RATE: f64 = 28.0;
pub(super) const MEMORY_RATE: f64 = 14.0;
/// The cycles that a load takes to come.
pub(super) const LATENCY: f64 = 1200.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Crew {
    /// The warps that multiply.
    pub workers: usize,
    /// The warps that only load. With none, the workers load too, and multiply a warp at a time.
    pub loaders: usize,
    pub stages: usize,
    /// With warpgroups, those of a worker.
    pub registers: usize,
}

impl Crew {
    pub fn together(workers: usize) -> Self {
        Self { workers, loaders: 0, stages: 2, registers: 0 }
    }

    pub fn has_groups(&self) -> bool {
        self.loaders > 0
    }

    pub fn loading_warps(&self) -> usize {
        if self.has_groups() { self.loaders } else { self.workers }
    }

    pub fn threads(&self) -> usize {
        32 * (self.workers + self.loaders)
    }

    fn starting_registers(&self) -> usize {
        (64 << 10) / self.threads() / 8 * 8
    }

    /// With warpgroups, the registers that a loader is left with.
    pub fn loader_registers(&self) -> usize {
        let all = self.starting_registers() * (self.workers + self.loaders);
        all.saturating_sub(self.registers * self.workers) / self.loaders / 8 * 8
    }

    /// With workers that need this many registers. They never have fewer than loaders, nor more than can be named.
    /// The compiler wants one product, `tiles` wide, to fit in the registers that every thread starts with.
    pub fn with_registers(self, needed: usize, tiles: usize) -> Option<Self> {
        let registers = needed.next_multiple_of(8).max(self.starting_registers());
        (registers <= 240 && 4 * tiles + 32 <= self.starting_registers()).then_some(Self { registers, ..self })
    }

    pub fn define(&self, call: Call, stage_bytes: usize) -> Call {
        let threads = [32 * self.loading_warps(), 32 * self.workers];
        let call = call.with("LOADERS WORKERS", threads).with("STAGES STAGE_BYTES", [self.stages, stage_bytes]);
        match self.has_groups() {
            true => call
                .with_macro("WARPGROUPS", "1")
                .with("LOADER_REGISTERS WORKER_REGISTERS", [self.loader_registers(), self.registers]),
            false => call.with_macro("WARPGROUPS", "0"),
        }
    }
}

/// Defines `WGMMA(sums, left, right)` for a product `tiles` wide. It names each sum, so no template can write it.
/// `by_columns` says that the rows of the right factor's cores run along its columns, which only bf16 allows.
pub(super) fn with_product(call: Call, dtype: DType, tiles: usize, by_columns: bool) -> Call {
    let list = |places: std::ops::Range<usize>| places.map(|at| format!("%{at}")).collect::<Vec<_>>().join(", ");
    let (types, order) = match dtype {
        DType::Bf16 => ("k16.f32.bf16.bf16", if by_columns { ", 1" } else { ", 0" }),
        _ => ("k8.f32.tf32.tf32", ""),
    };
    let count = 4 * tiles;
    let operands = format!("{{{}}}, {{{}}}, %{}", list(0..count), list(count..count + 4), count + 4);
    let sums: Vec<_> = (0..count).map(|at| format!(r#""+f"(d[{}][{}])"#, at / 4, at % 4)).collect();
    let body = format!(
        r#"asm volatile("wgmma.mma_async.sync.aligned.m64n{}{types} {operands}, 1, 1, 1{order};" : {} : {})"#,
        8 * tiles,
        sums.join(", "),
        r#""r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)"#
    );
    call.with_macro("WGMMA(d, a, b)", &body)
}

/// The cycles of `count` products `tiles` wide, in the tensor cores and in reading shared memory.
pub(super) fn product_cycles(count: f64, tiles: usize) -> [f64; 2] {
    [4 * tiles, 16 + 2 * tiles].map(|cycles| count * cycles as f64)
}

/// The time of things that overlap, but not perfectly.
pub(super) fn overlapped<const N: usize>(cycles: [f64; N]) -> f64 {
    0.9 * cycles.into_iter().fold(0.0, f64::max) + 0.1 * cycles.iter().sum::<f64>()
}
