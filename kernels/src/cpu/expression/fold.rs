//! Takes a tile into the totals of its runs. A few terms at a time are summed in `f32` and the rest in `f64`, so that
//! a sum's length costs no accuracy.

use fearless_simd::{f32x16, prelude::*};

use crate::Reduction;
use crate::cpu::reduce::{FEW, beats};
use crate::cpu::simd::LINE;

/// The size of a total. That of an `ArgMax` holds the bits of a [`Leader`].
pub(super) const TOTAL_FLOATS: usize = size_of::<f64>() / size_of::<f32>();

/// The largest value so far, and its place.
struct Leader {
    value: f32,
    place: u32,
}

impl Leader {
    fn from_total(total: f64) -> Self {
        Self { value: f32::from_bits(total.to_bits() as u32), place: (total.to_bits() >> 32) as u32 }
    }

    fn total(self) -> f64 {
        f64::from_bits(u64::from(self.value.to_bits()) | u64::from(self.place) << 32)
    }
}

/// The total of no terms.
#[inline(always)]
pub(super) fn empty(reduction: Reduction) -> f64 {
    match reduction {
        Reduction::Sum(_) => 0.0,
        Reduction::Max => f64::NEG_INFINITY,
        Reduction::ArgMax => Leader { value: f32::NEG_INFINITY, place: 0 }.total(),
    }
}

#[inline(always)]
fn merge<const SUM: bool>(earlier: f64, later: f64) -> f64 {
    match SUM {
        true => earlier + later,
        false if (later > earlier) | later.is_nan() => later,
        false => earlier,
    }
}

#[inline(always)]
fn merge_lines<S: Simd, const SUM: bool>(earlier: f32x16<S>, later: f32x16<S>) -> f32x16<S> {
    if SUM { earlier + later } else { (later.simd_gt(earlier) | later.is_nan()).select(later, earlier) }
}

/// Sets `totals` from those of the parts of the same runs, in order.
pub(super) fn join<'a>(reduction: Reduction, parts: impl Iterator<Item = &'a [f64]>, totals: &mut [f64]) {
    totals.fill(empty(reduction));
    for part in parts {
        for (total, &later) in totals.iter_mut().zip(part) {
            *total = match reduction {
                Reduction::Sum(_) => merge::<true>(*total, later),
                Reduction::Max => merge::<false>(*total, later),
                Reduction::ArgMax if beats(Leader::from_total(later).value, Leader::from_total(*total).value) => later,
                Reduction::ArgMax => *total,
            };
        }
    }
}

#[inline(always)]
pub(super) fn finish(reduction: Reduction, totals: &[f64], results: &mut [f32]) {
    for (result, &total) in results.iter_mut().zip(totals) {
        *result = match reduction {
            Reduction::Sum(factor) => (total * f64::from(factor.0)) as f32,
            Reduction::Max => total as f32,
            Reduction::ArgMax => f32::from_bits(Leader::from_total(total).place),
        };
    }
}

/// A tile that has as many terms for each total.
pub(super) struct Terms<'a> {
    pub values: &'a [f32],
    /// Whether each total has a row, rather than a column.
    pub along_rows: bool,
    /// The place of the first terms in their runs.
    pub first: usize,
}

#[inline(always)]
pub(super) fn feed<S: Simd>(simd: S, reduction: Reduction, terms: Terms, totals: &mut [f64]) {
    match reduction {
        Reduction::Sum(_) if terms.along_rows => feed_rows::<S, true>(simd, terms.values, totals),
        Reduction::Sum(_) => feed_columns::<S, true>(simd, terms.values, totals),
        Reduction::Max if terms.along_rows => feed_rows::<S, false>(simd, terms.values, totals),
        Reduction::Max => feed_columns::<S, false>(simd, terms.values, totals),
        Reduction::ArgMax => search(terms, totals),
    }
}

/// The line from `start` on, with `filler` where it runs off the end.
#[inline(always)]
fn line_at<S: Simd>(simd: S, values: &[f32], start: usize, filler: f32) -> f32x16<S> {
    match values[start..].first_chunk() {
        Some(line) => f32x16::load_array_ref(simd, line),
        None => f32x16::load_array(simd, short_line(&values[start..], filler)),
    }
}

#[cold]
fn short_line(values: &[f32], filler: f32) -> [f32; LINE] {
    std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(filler))
}

#[inline(always)]
fn feed_rows<S: Simd, const SUM: bool>(simd: S, values: &[f32], totals: &mut [f64]) {
    let nothing = if SUM { 0.0 } else { f32::NEG_INFINITY };
    let width = values.len() / totals.len();
    let whole = width / LINE * LINE;
    let in_row = f32x16::from_fn(simd, |lane| lane as f32).simd_lt((width - whole) as f32);
    for (row, total) in totals.iter_mut().enumerate() {
        let start = row * width;
        let mut lines = values[start..][..whole].as_chunks().0.chunks(FEW);
        let mut lanes = f32x16::splat(simd, nothing);
        if whole < width {
            lanes = in_row.select(line_at(simd, values, start + whole, nothing), lanes);
        }
        loop {
            for line in lines.next().unwrap_or_default() {
                lanes = merge_lines::<S, SUM>(lanes, f32x16::load_array_ref(simd, line));
            }
            let folded = match SUM {
                true => lanes.reduce_sum(),
                false if lanes.is_nan().any_true() => f32::NAN,
                false => lanes.reduce_max(),
            };
            *total = merge::<SUM>(*total, folded.into());
            if lines.len() == 0 {
                break;
            }
            lanes = f32x16::splat(simd, nothing);
        }
    }
}

#[inline(always)]
fn feed_columns<S: Simd, const SUM: bool>(simd: S, values: &[f32], totals: &mut [f64]) {
    let nothing = if SUM { 0.0 } else { f32::NEG_INFINITY };
    let columns = totals.len();
    // Short rows are taken several at a time, as one that fills most of a line.
    let width = columns * (LINE / columns).max(1);
    for column in (0..width).step_by(LINE) {
        let mut wide = [f64::from(nothing); LINE];
        let mut start = column;
        while start < values.len() {
            let mut lanes = f32x16::splat(simd, nothing);
            let end = values.len().min(start + FEW * width);
            while start < end {
                lanes = merge_lines::<S, SUM>(lanes, line_at(simd, values, start, nothing));
                start += width;
            }
            wide.iter_mut().zip(*lanes).for_each(|(total, term)| *total = merge::<SUM>(*total, term.into()));
        }
        match totals[column..].first_chunk_mut::<LINE>() {
            Some(totals) => totals.iter_mut().zip(wide).for_each(|(total, lane)| *total = merge::<SUM>(*total, lane)),
            None => {
                for (at, lane) in (column..width).zip(wide) {
                    totals[at % columns] = merge::<SUM>(totals[at % columns], lane);
                }
            }
        }
    }
}

fn search(Terms { values, along_rows, first }: Terms, totals: &mut [f64]) {
    let len = values.len() / totals.len();
    let [run_stride, term_stride] = if along_rows { [len, 1] } else { [1, totals.len()] };
    for (run, total) in totals.iter_mut().enumerate() {
        let mut leader = Leader::from_total(*total);
        for term in 0..len {
            let value = values[run * run_stride + term * term_stride];
            if beats(value, leader.value) {
                leader = Leader { value, place: (first + term) as u32 };
            }
        }
        *total = leader.total();
    }
}
