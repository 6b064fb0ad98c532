//! A weight's gradient by Winograd's method: the sums are made on planes, and transformed to taps at the end.

use super::{Job, Plan};
use crate::cpu::ahead::Ahead;
use crate::cpu::conv::patches::{Tile, size_of_tile};
use crate::cpu::conv::winograd::{Transform, Winograd};
use crate::cpu::matmul::transpose;
use crate::cpu::multiply::{Product, Walk};
use crate::cpu::simd::{LINE, Variant, padded, with_simd};
use crate::cpu::team::carve;
use crate::geometry::product;

/// The input channels whose taps are collected at once, on the stack.
const FEW: usize = 16;

impl Plan {
    /// Adds a tile's terms to a slot, which is ordered by plane, input channel and filter.
    pub(super) fn add_planes(
        &self,
        (simd, winograd): (Variant, Winograd),
        job: &Job,
        tile: &Tile,
        add: bool,
        [sums, scratch]: [&mut [f32]; 2],
        ahead: &mut Ahead,
    ) {
        let [pixels, left, right] = carve(scratch, self.areas(self.tiling.size));
        let grid = winograd.grid(size_of_tile(tile));
        let squares = product(grid);
        let [depth, width] = [job.inputs.len(), job.outputs.len()].map(padded);
        let pitches = [
            Winograd::pitch(squares, depth),
            Winograd::pitch(squares, width),
            Winograd::pitch(self.block[0], self.block[1]),
        ];
        let steps = winograd.stage(simd, &self.patches, &job.x, tile, job.inputs.clone(), pixels);
        let to = (&mut *left, winograd.in_planes(grid, depth, pitches[0]));
        winograd.transform(simd, Transform::FromPixels, (grid, depth), (pixels, steps), to);

        let steps = winograd.stage(simd, &self.positions(), &job.dy, tile, job.outputs.clone(), pixels);
        for column in (0..width).step_by(simd.registers[1]) {
            let panel = simd.registers[1].min(width - column);
            let to = (&mut right[column * squares..], winograd.in_planes(grid, panel, pitches[1]));
            winograd.transform(simd, Transform::FromResults, (grid, panel), (&pixels[column..], steps), to);
        }
        for plane in 0..winograd.plane_count() {
            let (left, right) = (&left[plane * pitches[0]..], &right[plane * pitches[1]..]);
            let product = Product { left, walk: Walk::straight(squares, depth), right, width, add, lanewise: false };
            product.run(simd, [1, 1, job.inputs.len()], [0, 0, 1], &mut sums[plane * pitches[2]..], ahead);
        }
    }

    /// As [`Plan::collect`].
    pub(super) fn collect_planes(
        &self,
        (simd, winograd): (Variant, Winograd),
        slots: &[f32],
        job: &Job,
        first: usize,
        filters: &mut [&mut [f32]],
    ) {
        let [width, pitch] = [padded(job.outputs.len()), Winograd::pitch(self.block[0], self.block[1])];
        let mut totals = [[0.0; FEW * 9 * LINE]; 2];
        for top in (0..job.inputs.len()).step_by(FEW) {
            let grid = [1, 1, FEW.min(job.inputs.len() - top)];
            for (index, slot) in slots.chunks(self.slot_floats()).enumerate() {
                let from = (&slot[top * width + first..], winograd.in_planes(grid, width, pitch));
                let to = (&mut totals[index.min(1)][..], [0, 0, 9 * LINE, 3 * LINE, LINE]);
                winograd.transform(simd, Transform::ToTaps, (grid, LINE), from, to);
                let [totals, terms] = &mut totals;
                if index > 0 {
                    totals.iter_mut().zip(terms).for_each(|(total, term)| *total += *term);
                }
            }
            let [totals, transposed] = &mut totals;
            let len = grid[2] * 9;
            with_simd!(simd, |simd| transpose(simd, totals, LINE, 0..len, 0..LINE, transposed));
            for (filter, totals) in filters.iter_mut().zip(transposed.chunks(padded(len))) {
                filter[top * 9..][..len].copy_from_slice(&totals[..len]);
            }
        }
    }
}
