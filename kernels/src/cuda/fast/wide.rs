//! Large linear layers in bf16. cuBLAS multiplies the activations as they are stored, by a rounded copy of the weights.

use crate::cuda::call::{Call, addresses, source};
use crate::cuda::conv::{Tiling, as_conv};
use crate::cuda::{Gemm, Launch, Lowered, Matrix};
use crate::geometry::product;
use crate::{DType, Linear, Matmul, Pass, Target};

/// Tensor cores need rows that start on 16 bytes.
const ROW_STEP: usize = 8;
const PACK: usize = 4;
/// Sizes must fit cuBLAS's `int`, since nothing here is cut into tiles.
const LONGEST: usize = 1 << 30;

pub(super) struct Wide {
    linear: Linear,
    pass: Pass,
    /// The general path, which sums the bias's gradient.
    general: Tiling,
}

impl Wide {
    pub fn choose(linear: &Linear, pass: Pass, target: &Target) -> Option<Self> {
        let Linear { rows, inputs, outputs, relu, dtype, .. } = *linear;
        let is_aligned = inputs.is_multiple_of(ROW_STEP) && outputs.is_multiple_of(ROW_STEP);
        let fits = rows < LONGEST && product([inputs, outputs, dtype.size()]) <= target.tile_bytes;
        let suits = target.fast && dtype == DType::Bf16 && !relu && is_aligned && fits;
        suits.then(|| Self { linear: *linear, pass, general: Tiling::new(as_conv(linear), pass, target) })
    }

    pub fn scratch_bytes(&self) -> usize {
        match self.pass {
            Pass::WeightGradient => self.general.bias_scratch_bytes(),
            _ => self.linear.inputs * self.linear.outputs * DType::Bf16.size(),
        }
    }

    pub fn lower(&self, arguments: &[u64], scratch: u64) -> Lowered {
        let launches = match self.pass {
            Pass::Forward => {
                let [x, weight, bias, y] = addresses(arguments);
                vec![self.prepare([weight, bias, scratch, y]), self.multiply([x, scratch, y])]
            }
            Pass::InputGradient => {
                let [dy, _, weight, dx] = addresses(arguments);
                vec![self.prepare([weight, 0, scratch, 0]), self.multiply([dy, scratch, dx])]
            }
            Pass::WeightGradient => {
                let [dy, _, x, dweight, dbias] = addresses(arguments);
                let mut launches = self.general.lower_bias(dy, dbias, scratch);
                launches.push(self.multiply([dy, x, dweight]));
                launches
            }
        };
        Lowered { launches, scratch_used: self.scratch_bytes() }
    }

    fn starts_from_bias(&self) -> bool {
        self.linear.bias && self.pass == Pass::Forward
    }

    fn prepare(&self, pointers: [u64; 4]) -> Launch {
        let Linear { rows, inputs, outputs, .. } = self.linear;
        let weights = inputs * outputs;
        let written = weights + if self.starts_from_bias() { rows * outputs } else { 0 };
        Call::new(source!("wide.cu"), "prepare", DType::Bf16, PACK, written)
            .pointers(&pointers)
            .sizes(&[weights / PACK])
            .divisors(&[outputs / PACK])
            .each(written / PACK)
    }

    fn multiply(&self, addresses: [u64; 3]) -> Launch {
        let result = if self.pass == Pass::WeightGradient { DType::F32 } else { DType::Bf16 };
        let matmul @ Matmul { m, n, k, .. } = self.linear.as_matmul(self.pass);
        Launch::Gemm(Gemm {
            batch: 1,
            size: [m, n, k],
            matrices: Matrix::of(matmul, addresses),
            accumulate: self.starts_from_bias(),
            tf32: false,
            dtypes: [DType::Bf16, result],
        })
    }
}
