//! The general path of convolutions and linear layers: `columns.cu`, cuBLAS and `epilogue.cu`, a tile at a time.
//!
//! Every pass multiplies two of three `f32` matrices to get the third: the *columns* `[rows, groups, pitch]`, the
//! *filters* `[out_channels, pitch]`, and the *products* `[rows, out_channels]`. Each is made in the scratch, unless an
//! argument already is that matrix.

use std::ops::Range;

use super::call::{Call, FLOAT, Source, round_up, source, vector_width, window_extent};
use super::norm::Columns;
use super::operands::{Layer, Operands};
use super::path::{Path, Traits};
use super::{Gemm, Launch, Matrix};
use crate::geometry::product;
use crate::{ALIGNMENT, Conv, DType, Pass, Target, Window};

const COLUMNS: Source = source!("columns.cu");
const EPILOGUE: Source = source!("epilogue.cu");
/// Bounds on a tile's rows: fewer would be all launches, and more would not fit cuBLAS's `int`.
const ROWS: Range<usize> = 16..1 << 30;

/// How one pass is cut into tiles.
pub(super) struct Tiling {
    conv: Conv,
    pass: Pass,
    /// The length of a group's patch in the columns, with its padding.
    pitch: usize,
    /// The rows of all tiles together, and the most in one.
    total_rows: usize,
    rows: usize,
    /// The weight gradient is a long sum with few results. To fill the card it is made as this many partial sums.
    copies: usize,
    /// The bytes of scratch for the filters, the columns and the products; 0 for one that is an argument.
    parts: [usize; 3],
}

impl Tiling {
    pub fn new(conv: Conv, pass: Pass, is_fed: bool, target: &Target) -> Self {
        let Window { size, stride, dilation, .. } = conv.window;
        let (output, floats) = (conv.window.output, conv.dtype == DType::F32);
        let own_columns = is_fed || !floats || conv.window != Window::POINT;
        let own_products = !floats || conv.pool || (conv.relu && pass != Pass::Forward);
        let patch = product([conv.in_channels / conv.groups, size[0], size[1]]);
        let pitch = if own_columns { round_up(patch, 4) } else { patch };
        let column_bytes = product([own_columns.into(), conv.groups, pitch, FLOAT]);
        let product_bytes = product([own_products.into(), conv.out_channels, FLOAT]);
        let row_bytes = column_bytes.saturating_add(product_bytes).max(1);

        let [height, width] = if pass == Pass::InputGradient { output } else { conv.stored_output() };
        let by_window = conv.pool && pass != Pass::InputGradient;
        let total_rows = product([conv.batch, height, width, if by_window { 4 } else { 1 }]);

        let filter_bytes = product([conv.out_channels, pitch, FLOAT]);
        let mut copies = 1;
        if pass == Pass::WeightGradient && conv.groups == 1 {
            // Aim at 128 blocks of 64×64 results, each summing 256 rows or more, in a quarter of the scratch.
            let blocks = product([conv.out_channels.div_ceil(64), pitch.div_ceil(64)]);
            let rows = total_rows.min(target.tile_bytes / row_bytes);
            copies = (128 / blocks).min(rows / 256).min(target.tile_bytes / 4 / filter_bytes).max(1);
        }
        let filter_bytes = if size == [1; 2] && copies == 1 { 0 } else { product([copies, filter_bytes]) };

        let room = target.tile_bytes.saturating_sub(filter_bytes.saturating_add(3 * ALIGNMENT));
        let fitting = (room.max(target.tile_bytes / 2) / row_bytes).clamp(ROWS.start, ROWS.end);
        let (step, least) = if pass == Pass::InputGradient {
            // Whole lines of positions, and all those that touch one line of the input.
            let span = product([size[0] - 1, dilation[0]]).saturating_add(1);
            (width, span.div_ceil(stride[0]).min(height))
        } else {
            (4 * copies, 1)
        };
        let rows = product([(fitting / step).max(least), step]).min(total_rows);
        let parts = [filter_bytes, product([rows, column_bytes]), product([rows, product_bytes])];
        Self { conv, pass, pitch, total_rows, rows, copies, parts: parts.map(|part| round_up(part, ALIGNMENT)) }
    }

    fn bias_gradient(&self) -> Option<Columns> {
        let Conv { batch, out_channels, bias, relu, pool, dtype, .. } = self.conv;
        let shape = [product([batch, product(self.conv.stored_output())]), out_channels];
        let mask = relu.then_some(if pool { DType::U8 } else { dtype });
        (bias && self.pass == Pass::WeightGradient).then(|| Columns::of_bias(shape, dtype, mask))
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.total_rows).step_by(self.rows).map(|first| first..self.total_rows.min(first + self.rows))
    }

    /// The rows that touch a line of the input, counting lines through all images. Both ends rise with the line.
    fn rows_touching(&self, line: usize) -> Range<usize> {
        let Window { input, output, size, stride, padding, dilation } = self.conv.window;
        let (image, padded) = (line / input[0], line % input[0] + padding[0]);
        let row = |position: usize| (image * output[0] + position.min(output[0])) * output[1];
        row(padded.saturating_sub((size[0] - 1) * dilation[0]).div_ceil(stride[0]))..row(padded / stride[0] + 1)
    }
}

impl Path for Tiling {
    /// The bias gradient is summed before the first tile, in the same scratch.
    fn traits(&self) -> Traits {
        let tile = self.parts.into_iter().fold(0, usize::saturating_add);
        let sums = self.bias_gradient().map_or(0, |sums| sums.scratch_bytes());
        Traits { scratch_bytes: tile.max(sums), ..Traits::default() }
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch> {
        let mut tiles = Tiles { tiling: self, operands, layer: operands.layer(self.pass), launches: Vec::new() };
        match self.pass {
            Pass::Forward => tiles.forward(),
            Pass::InputGradient => tiles.input_gradient(),
            Pass::WeightGradient => tiles.weight_gradient(),
        }
        tiles.launches
    }
}

/// The launches of one pass.
struct Tiles<'a> {
    tiling: &'a Tiling,
    operands: &'a Operands<'a>,
    layer: Layer,
    launches: Vec<Launch>,
}

const FILTERS_PART: usize = 0;
const COLUMNS_PART: usize = 1;
const PRODUCTS_PART: usize = 2;

fn transposed(matrix: Matrix) -> Matrix {
    Matrix { transposed: true, ..matrix }
}

fn from_row(matrix: Matrix, row: usize) -> Matrix {
    Matrix { address: matrix.address + (row * matrix.row_stride * FLOAT) as u64, ..matrix }
}

impl Tiles<'_> {
    fn forward(&mut self) {
        let (conv, [filters, patch]) = (self.tiling.conv, self.group_size());
        self.move_filters("order_filters");
        for rows in self.tiling.ranges() {
            self.im2col(&rows);
            let matrices = [self.columns(&rows), transposed(self.filters()), self.products(&rows)];
            self.multiply(conv.groups, [rows.len(), filters, patch], matrices, false);
            if conv.bias || conv.relu || self.part(PRODUCTS_PART).is_some() {
                self.epilogue("finish", &rows, rows.len() / if conv.pool { 4 } else { 1 });
            }
        }
    }

    /// A tile makes whole lines of the input's gradient, so the rows at its edges are multiplied again by the next.
    fn input_gradient(&mut self) {
        let (tiling, conv, [filters, patch]) = (self.tiling, self.tiling.conv, self.group_size());
        let ([height, width], mut first) = (conv.window.input, 0);
        self.move_filters("order_filters");
        while first < conv.batch * height {
            let start = tiling.rows_touching(first).start;
            let fits = |&line: &usize| tiling.rows_touching(line).end <= start + tiling.rows;
            let lines = 1 + (first + 1..conv.batch * height).take_while(fits).count();
            let rows = start..tiling.rows_touching(first + lines - 1).end;
            if !rows.is_empty() {
                self.expand(&rows);
                let matrices = [self.products(&rows), self.filters(), self.columns(&rows)];
                self.multiply(conv.groups, [rows.len(), patch, filters], matrices, false);
            }
            let packs = lines * width * conv.in_channels / vector_width(conv.in_channels / conv.groups);
            self.move_columns("col2im", rows.start, first * width, packs);
            first += lines;
        }
    }

    fn weight_gradient(&mut self) {
        let (&Tiling { conv, copies, pitch, .. }, [filters, patch]) = (self.tiling, self.group_size());
        if let Some(sums) = self.tiling.bias_gradient() {
            self.launches = sums.lower(&[self.layer.y, self.layer.mask, self.layer.bias], self.operands.scratch);
        }
        for rows in self.tiling.ranges() {
            self.im2col(&rows);
            self.expand(&rows);
            let (factors, sums) = ([transposed(self.products(&rows)), self.columns(&rows)], self.filters());
            let shared = if copies > 1 { rows.len() / copies } else { 0 };
            if shared > 0 {
                let [a, b] = factors.map(|factor| Matrix { batch_stride: shared * factor.row_stride, ..factor });
                let sums = Matrix { batch_stride: filters * pitch, ..sums };
                self.multiply(copies, [filters, patch, shared], [a, b, sums], rows.start > 0);
            }
            let left = rows.len() - shared * copies;
            if left > 0 {
                let [a, b] = factors.map(|factor| from_row(factor, shared * copies));
                self.multiply(conv.groups, [filters, patch, left], [a, b, sums], rows.start > 0 || shared > 0);
            }
        }
        self.move_filters("sum_filters");
    }

    /// The rows and the width of one group's filters.
    fn group_size(&self) -> [usize; 2] {
        let Tiling { conv, pitch, .. } = *self.tiling;
        [conv.out_channels / conv.groups, self.part(FILTERS_PART).map_or(conv.patch_len(), |_| pitch)]
    }

    fn part(&self, part: usize) -> Option<u64> {
        let parts = &self.tiling.parts;
        (parts[part] > 0).then(|| self.operands.scratch + parts[..part].iter().sum::<usize>() as u64)
    }

    fn filters(&self) -> Matrix {
        let ([filters, patch], address) = (self.group_size(), self.part(FILTERS_PART).unwrap_or(self.layer.weight));
        Matrix { address, row_stride: patch, batch_stride: filters * patch, transposed: false }
    }

    /// A tile whose rows hold `group_len` for each group: a part of the scratch, or else those rows of the argument.
    fn tile(&self, part: usize, argument: u64, rows: &Range<usize>, group_len: usize) -> Matrix {
        let row_stride = self.tiling.conv.groups * group_len;
        let whole = Matrix { address: argument, row_stride, batch_stride: group_len, transposed: false };
        self.part(part).map_or(from_row(whole, rows.start), |address| Matrix { address, ..whole })
    }

    fn columns(&self, rows: &Range<usize>) -> Matrix {
        self.tile(COLUMNS_PART, self.layer.x, rows, self.tiling.pitch)
    }

    fn products(&self, rows: &Range<usize>) -> Matrix {
        self.tile(PRODUCTS_PART, self.layer.y, rows, self.group_size()[0])
    }

    fn multiply(&mut self, batch: usize, size: [usize; 3], matrices: [Matrix; 3], accumulate: bool) {
        let tf32 = self.operands.target.uses_tensor_cores();
        self.launches.push(Launch::Gemm(Gemm { batch, size, matrices, accumulate, tf32 }));
    }

    fn call(&self, source: Source, entry: &'static str, channels: usize) -> Call {
        let conv = &self.tiling.conv;
        let images = window_extent(&conv.window, conv.batch, conv.in_channels.max(conv.out_channels));
        Call::new(source, entry, conv.dtype, vector_width(channels), images.max(self.tiling.traits().scratch_bytes))
    }

    fn move_filters(&mut self, entry: &'static str) {
        let Tiling { conv, pitch, copies, .. } = *self.tiling;
        let Some(ordered) = self.part(FILTERS_PART) else { return };
        let channels = conv.in_channels / conv.groups;
        let call = self.call(COLUMNS, entry, channels).pointers(&[self.layer.weight, ordered]);
        let call = call.divisors(&[channels, conv.window.taps(), pitch]).sizes(&[copies]);
        self.launches.push(call.each(conv.out_channels * pitch));
    }

    fn move_columns(&mut self, entry: &'static str, first_row: usize, first_pixel: usize, threads: usize) {
        let Tiling { conv, pitch, .. } = *self.tiling;
        let Some(tile) = self.part(COLUMNS_PART) else { return };
        let channels = conv.in_channels / conv.groups;
        let call = self.call(COLUMNS, entry, channels).fed(self.operands.feed).pointers(&[self.layer.x, tile]);
        let call = call.window(&conv.window).divisors(&[conv.groups, channels, pitch]).divisors(&conv.stored_output());
        self.launches.push(call.sizes(&[conv.pool.into(), first_row, first_pixel]).each(threads));
    }

    fn im2col(&mut self, rows: &Range<usize>) {
        self.move_columns("im2col", rows.start, 0, rows.len() * self.tiling.conv.groups * self.tiling.pitch / 4);
    }

    fn epilogue(&mut self, entry: &'static str, rows: &Range<usize>, written_rows: usize) {
        let Conv { out_channels, window, bias, relu, pool, .. } = self.tiling.conv;
        let by_window = pool && self.tiling.pass != Pass::InputGradient;
        let Layer { y, mask, bias: biases, .. } = self.layer;
        let call = self.call(EPILOGUE, entry, out_channels).pointers(&[y, mask, biases]);
        let call = call.sizes(&[bias, relu, pool].map(usize::from)).pointers(&[self.products(rows).address]);
        let call = call.divisors(&[out_channels]).divisors(&window.output).sizes(&[by_window.into(), rows.start]);
        self.launches.push(call.each(written_rows * out_channels / vector_width(out_channels)));
    }

    fn expand(&mut self, rows: &Range<usize>) {
        if self.part(PRODUCTS_PART).is_some() {
            self.epilogue("expand", rows, rows.len());
        }
    }
}
