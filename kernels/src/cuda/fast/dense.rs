//! Tiles and launches `dense.cu`: a linear layer's three products at small batches.

use super::{MULTIPROCESSORS, call, cheapest, combinations, tile_cycles};
use crate::cuda::Launch;
use crate::cuda::call::source;
use crate::cuda::operands::{Layer, Operands};
use crate::cuda::path::{Path, Traits};
use crate::geometry::product;
use crate::{DType, Linear, Matmul, Pass, Target};

/// Past this many multiplications a product is no longer bound by latency, and cuBLAS is quicker.
const LARGEST: usize = 1 << 28;
/// The terms of a sum that a warp takes in one step.
const DEPTH: usize = 16;

pub(crate) struct Dense {
    linear: Linear,
    pass: Pass,
    tensor_cores: bool,
    /// The result's rows and columns, and the length of each sum.
    size: [usize; 3],
    /// A warp's 16×8 tiles along rows and along columns.
    tiles: [usize; 2],
    /// A block's warps along the three sizes.
    warps: [usize; 3],
}

impl Dense {
    pub fn choose(linear: &Linear, pass: Pass, target: &Target) -> Option<Self> {
        let Matmul { m, n, k, .. } = linear.as_matmul(pass);
        let size = [m, n, k];
        // A long sum with few results would be left to a few multiprocessors.
        if !target.fast || product(size) > LARGEST || size[2] > 1 << 14 {
            return None;
        }
        let tensor_cores = target.uses_tensor_cores();
        let shapes = combinations([&[1, 2], &[1, 2, 4], &[1, 2], &[1, 2, 4], &[1, 2, 4, 8, 16]]);
        let candidate = |[tiles_m, tiles_n, warps @ ..]: [usize; 5]| {
            let it = Self { linear: *linear, pass, tensor_cores, size, tiles: [tiles_m, tiles_n], warps };
            (4..=16).contains(&product(warps)).then_some(it)
        };
        cheapest(shapes.filter_map(candidate), Self::cycles)
    }

    fn block(&self) -> [usize; 2] {
        [self.warps[0] * self.tiles[0] * 16, self.warps[1] * self.tiles[1] * 8]
    }

    fn blocks(&self) -> usize {
        self.size[0].div_ceil(self.block()[0]) * self.size[1].div_ceil(self.block()[1])
    }

    fn masked(&self) -> bool {
        self.linear.relu && self.pass != Pass::Forward
    }

    /// The steps that each warp takes.
    fn turns(&self) -> usize {
        self.size[2].div_ceil(DEPTH).div_ceil(self.warps[2])
    }

    /// The rows of the left factor, of its mask and of the right factor that a lane reads in a step.
    fn lane_rows(&self) -> usize {
        2 * self.tiles[0] * (1 + usize::from(self.masked())) + self.tiles[1]
    }

    /// As many steps as the registers hold the loads of.
    fn unroll(&self) -> usize {
        (20 / self.lane_rows()).clamp(1, self.turns())
    }

    fn cycles(&self) -> f64 {
        let ([rows, columns], warps) = (self.block(), self.warps.iter().product::<usize>());
        let left = rows.min(self.size[0]) * self.linear.dtype.size() * (1 + usize::from(self.masked()));
        let global = ((left + 4 * columns) * self.size[2]) as f64 / 40.0;
        let steps = (warps * self.turns()) as f64;
        let [m, n] = self.tiles.map(|tiles| tiles as f64);
        let trading = if self.tensor_cores { 0.0 } else { 28.0 * m + 22.0 * n };
        let work =
            steps * (6.0 * self.lane_rows() as f64 + (2.0 * m * n * tile_cycles(self.tensor_cores)).max(trading));
        let ending = (rows * columns * (self.warps[2] + 1)) as f64 / 10.0;
        let turns = self.blocks().div_ceil(MULTIPROCESSORS);
        let waits = turns.div_ceil(16 / warps) * (self.turns().div_ceil(self.unroll()) + 1);
        turns as f64 * (global.max(work) + ending) + waits as f64 * 400.0
    }
}

impl Path for Dense {
    fn traits(&self) -> Traits {
        Traits::default()
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch> {
        let Linear { bias, relu, dtype, .. } = self.linear;
        let (forward, weights) = (self.pass == Pass::Forward, self.pass == Pass::WeightGradient);
        let Layer { x, weight, bias: biases, y, mask, .. } = operands.layer(self.pass);
        let fields = match self.pass {
            Pass::Forward => [x, 0, weight, biases, y, 0],
            Pass::InputGradient => [y, mask, weight, 0, x, 0],
            Pass::WeightGradient => [y, mask, x, 0, weight, biases],
        };
        let [right, result] = if weights { [dtype, DType::F32] } else { [DType::F32, dtype] };
        let (warps, [rows, columns]) = (self.warps.iter().product::<usize>(), self.block());
        // A warp's rows and columns at one k, padded so that four lines start in different banks.
        let line = (16 * self.tiles[0] + 8 * self.tiles[1]) | 8;
        let flags = [!weights, forward, self.masked(), forward && bias, forward && relu, weights && bias];
        let call = call(source!("dense.cu"), "dense", dtype, self.tensor_cores)
            .with_constant("BLOCK", 32 * warps)
            .with_type("Left", dtype)
            .with_type("Right", right)
            .with_type("Result", result)
            .with("LEFT_ALONG_K RIGHT_ALONG_K MASKED BIAS RELU ROW_SUMS", flags.map(usize::from))
            .with("M N K", self.size)
            .with("TILES_M TILES_N UNROLL LINE", [self.tiles[0], self.tiles[1], self.unroll(), line])
            .with("WARPS_M WARPS_N WARPS_K", self.warps);
        let lines = if self.tensor_cores { 0 } else { warps * DEPTH * line };
        let shared_bytes = lines.max(self.warps[2] * rows * (columns + 1)) * size_of::<f32>();
        vec![call.with_shared_bytes(shared_bytes).pointers(&fields).blocks([self.blocks(), 1], 32 * warps)]
    }
}
