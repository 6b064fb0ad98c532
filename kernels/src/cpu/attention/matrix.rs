//! The strided matrices of each head, and their products with a strip.

use std::ops::Range;

use crate::Attention;
use crate::cpu::ahead::{Ahead, Cursor};
use crate::cpu::matmul::transpose;
use crate::cpu::multiply::{Product, Walk, panels};
use crate::cpu::simd::{Variant, each_line, padded, with_simd};
use crate::cpu::team::Shared;

/// Where the elements of an argument lie.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    heads: usize,
    columns: usize,
    strides: [usize; 4],
    /// The elements from the first to the last.
    pub span: usize,
}

impl Layout {
    pub fn new(attention: &Attention, place: usize, [rows, columns]: [usize; 2]) -> Self {
        let strides = attention.strides[place];
        let shape = [attention.samples, attention.heads, rows, columns];
        let span = 1 + shape.iter().zip(strides).map(|(len, stride)| (len - 1) * stride).sum::<usize>();
        Self { heads: attention.heads, columns, strides, span }
    }

    /// For fetching some rows of a head, which may be past the last.
    pub fn cursor(&self, values: *const [f32], head: usize, rows: Range<usize>) -> Cursor {
        Cursor::new(values, self.start(head, rows.start), [rows.len(), self.columns], self.strides[2])
    }

    fn start(&self, head: usize, row: usize) -> usize {
        head / self.heads * self.strides[0] + head % self.heads * self.strides[1] + row * self.strides[2]
    }
}

#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub values: &'a [f32],
    pub layout: Layout,
}

impl<'a> Input<'a> {
    /// Some rows of a head, at least one.
    pub fn rows(&self, head: usize, rows: Range<usize>) -> Matrix<'a> {
        let [.., row_step, column_step] = self.layout.strides;
        let values = &self.values[self.layout.start(head, rows.start)..];
        Matrix { values, rows: rows.len(), columns: self.layout.columns, row_step, column_step }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Output<'a> {
    pub values: Shared<'a, f32>,
    pub layout: Layout,
}

impl<'a> Output<'a> {
    /// Some rows of a head.
    ///
    /// # Safety
    /// Nothing else uses these rows meanwhile.
    pub unsafe fn rows(self, head: usize, rows: Range<usize>) -> impl Iterator<Item = &'a mut [f32]> {
        let first = self.layout.start(head, 0);
        // SAFETY: passed on from the caller; an output's rows do not overlap.
        rows.map(move |row| unsafe { self.values.part(first + row * self.layout.strides[2], self.layout.columns) })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_step: usize,
    column_step: usize,
}

impl<'a> Matrix<'a> {
    /// A matrix in scratch, whose rows are padded to whole lines.
    pub fn padded(values: &'a [f32], [rows, columns]: [usize; 2]) -> Self {
        Self { values, rows, columns, row_step: padded(columns), column_step: 1 }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        Self { values: &self.values[columns.start * self.column_step..], columns: columns.len(), ..self }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, row_step: self.column_step, column_step: self.row_step, ..self }
    }

    /// For a matrix whose columns are neighbours.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.row_step..][..self.columns]
    }

    pub fn is_finite(&self) -> bool {
        // Without an early exit inside a row, the loop is vectorised.
        (0..self.rows).all(|row| self.row(row).iter().fold(true, |all, value| all & value.is_finite()))
    }

    /// Writes the transpose, with rows padded to whole lines. The padding is left with any values.
    pub fn store_transposed(&self, variant: Variant, to: &mut [f32]) {
        if self.column_step == 1 {
            let (rows, columns) = (0..self.rows, 0..self.columns);
            return with_simd!(variant, |simd| transpose(simd, self.values, self.row_step, rows, columns, to));
        }
        for (column, to) in to.chunks_mut(padded(self.rows)).take(self.columns).enumerate() {
            for (row, to) in to[..self.rows].iter_mut().enumerate() {
                *to = self.values[row * self.row_step + column * self.column_step];
            }
        }
    }

    /// Writes it as the right factor of a product.
    pub fn pack(&self, variant: Variant, to: &mut [f32]) {
        with_simd!(variant, |simd| for (columns, panel) in panels(variant, to, [self.rows, self.columns]) {
            for (row, to) in panel.chunks_mut(padded(columns.len())).enumerate() {
                each_line!(columns.len(), |span| span.store(span.after(columns.start).load(simd, self.row(row)), to));
            }
        });
    }

    /// Sets `sums` to its product with a packed factor that has `columns` columns.
    pub fn multiply(&self, variant: Variant, right: &[f32], columns: usize, sums: &mut [f32], ahead: &mut Ahead) {
        self.product(right, columns).run(variant, [1, 1, self.rows], [0, 0, self.row_step], sums, ahead);
    }

    /// Adds that product to `sums`.
    pub fn multiply_add(&self, variant: Variant, right: &[f32], columns: usize, sums: &mut [f32], ahead: &mut Ahead) {
        let product = Product { add: true, ..self.product(right, columns) };
        product.run(variant, [1, 1, self.rows], [0, 0, self.row_step], sums, ahead);
    }

    fn product(&self, right: &'a [f32], columns: usize) -> Product<'a> {
        let walk = Walk::straight(self.columns, self.column_step);
        Product { left: self.values, walk, right, width: padded(columns), add: false, lanewise: false }
    }
}
