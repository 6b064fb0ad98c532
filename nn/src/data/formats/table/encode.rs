//! From a table's cells to a model's inputs.

use std::collections::BTreeSet;
use std::sync::Arc;

use rayon::prelude::*;
use tare_core::{DType, Result};

use super::cell::{is_dressed_number, is_gap, is_missing_number, is_thousands, number, quantity, word};
use super::locate::Search;
use super::row::Row;
use super::text::Table;
use crate::data::description::{Feature, Layout};
use crate::data::resize::{self, as_byte};
use crate::data::{Column, Values, crc32, folded, listed, quoted, stable_hash};
use crate::limits;

/// The rows of a table that a split was made from. They are kept so that another model's encoding can be had from them.
#[derive(Clone)]
pub struct Rows {
    pub table: Arc<Table>,
    pub places: Vec<u32>,
    /// The label's column.
    pub label: Option<usize>,
}

impl Rows {
    fn iter(&self) -> impl Iterator<Item = &Row> + Clone {
        self.places.iter().map(|&place| &self.table.rows[place as usize])
    }

    /// The columns that hold the features of `layout` here.
    fn locate(&self, layout: &Layout, notes: &mut Vec<String>) -> Result<Vec<usize>> {
        Ok(Search { layout, table: &self.table, label: self.label, ignored: &[] }.run(notes)?.features)
    }

    /// The inputs that `layout` makes of these rows, as samples of `shape`.
    pub fn column(&self, layout: &Layout, shape: &[usize], notes: &mut Vec<String>) -> Result<Column> {
        let mut encode = || {
            let columns = self.locate(layout, notes)?;
            let column = self.floats(&layout.features, &columns, notes)?.into_column()?;
            resize::column(&self.keyed(column, &layout.features, &columns), shape)
        };
        encode().map_err(|error| error.context(&self.table.name))
    }

    /// Knows each sample by its cells, whatever their order in the file and whatever fills its gaps.
    pub fn keyed(&self, column: Column, features: &[Feature], columns: &[usize]) -> Column {
        let name = |Feature { place, .. }: &Feature| {
            place.name.as_ref().map_or(place.column as u32, |name| crc32(folded(name).as_bytes()))
        };
        let names: Vec<u32> = features.iter().map(name).collect();
        let key = |&place: &u32| {
            let part = |(&name, &column): (&u32, &usize)| {
                let cell = self.table.rows[place as usize].cell(column);
                let value = match quantity(cell) {
                    Some(number) => (number as f32).to_bits(),
                    None if is_missing_number(cell) => u32::MAX,
                    None => crc32(word(cell).as_bytes()),
                };
                stable_hash([name, value].into_iter().flat_map(u32::to_le_bytes)) as u32
            };
            names.iter().zip(columns).map(part).fold(0, u32::wrapping_add)
        };
        let keys: Vec<u32> = self.places.par_iter().map(key).collect();
        let host_bytes = column.host_bytes + self.table.bytes() / self.table.rows.len() * keys.len();
        Column { host_bytes, ..column.keyed(move |index| Ok(keys[index])) }
    }

    pub fn have_gaps(&self) -> bool {
        self.iter().any(|row| row.cells().any(is_missing_number))
    }

    /// Has each gap in `layout` filled with the mean of its column in these rows.
    pub fn set_fills(&self, layout: &mut Layout) -> Result<()> {
        let columns = self.locate(layout, &mut Vec::new())?;
        let mut sums = vec![(0.0, 0usize); columns.len()];
        for row in self.iter() {
            for ((sum, count), &column) in sums.iter_mut().zip(&columns) {
                let value = quantity(row.cell(column));
                *sum += value.unwrap_or(0.0);
                *count += usize::from(value.is_some());
            }
        }
        for (feature, (sum, count)) in layout.features.iter_mut().zip(sums) {
            feature.fill = feature.fill.map(|_| (sum / count.max(1) as f64) as f32);
        }
        Ok(())
    }

    /// The cells as bytes, if all are whole numbers from 0 to 255. Nothing but 0.0 and 1.0 has been scaled already.
    pub fn bytes(&self, columns: &[usize]) -> Option<Values> {
        let mut bytes = vec![0u8; self.places.len() * columns.len()];
        let fill = |(&place, out): (&u32, &mut [u8])| {
            let row = &self.table.rows[place as usize];
            for (&column, out) in columns.iter().zip(out) {
                let cell = row.cell(column);
                *out = cell.parse().ok().or_else(|| as_byte(self.input(cell, None).ok()?))?;
            }
            Some(())
        };
        self.places.par_iter().zip(bytes.par_chunks_mut(columns.len())).try_for_each(fill)?;
        let has_point = |row: &Row| columns.iter().any(|&column| row.cell(column).contains(['.', ',']));
        let is_scaled = bytes.iter().all(|&level| level <= 1) && self.iter().any(has_point);
        (!is_scaled).then(|| Values::from(bytes).with_shape([self.places.len(), columns.len()]))
    }

    /// The inputs that `features` make of their `columns`.
    pub fn floats(&self, features: &[Feature], columns: &[usize], notes: &mut Vec<String>) -> Result<Values> {
        let width: usize = features.iter().map(Feature::inputs).sum();
        let size = width * size_of::<f32>();
        let mut bytes = limits::room_for(self.places.len() as u64 * size as u64)?;
        bytes.resize(self.places.len() * size, 0);
        let encode = |(&place, out): (&u32, &mut [u8])| -> Result<()> {
            let row = &self.table.rows[place as usize];
            let mut inputs = Vec::with_capacity(width);
            for (feature, &column) in features.iter().zip(columns) {
                let cell = row.cell(column);
                if feature.words.is_empty() {
                    inputs.push(self.input(cell, feature.fill).map_err(|why| self.table.fault(row, column, why))?);
                } else {
                    feature.encode_word((!is_gap(cell)).then(|| word(cell)).as_deref(), &mut inputs);
                }
            }
            out.copy_from_slice(bytemuck::cast_slice(&inputs));
            Ok(())
        };
        let encoded = self.places.par_iter().zip(bytes.par_chunks_mut(size)).map(encode);
        encoded.find_map_first(Result::err).map_or(Ok(()), Err)?;
        self.note_gaps(features, columns, notes);
        Ok(Values { shape: vec![self.places.len(), width], dtype: DType::F32, bytes })
    }

    /// A cell's number, or what is wrong with it. With a `fill`, it may also be a gap, or true or false.
    fn input(&self, cell: &str, fill: Option<f32>) -> Result<f32, &'static str> {
        let Some(number) = number(cell) else {
            let truth = fill.and(quantity(cell)).map(|truth| truth as f32);
            return truth.or(fill.filter(|_| is_missing_number(cell))).ok_or_else(|| match is_dressed_number(cell) {
                true => "is not a plain number; drop its units and thousands marks, or its column (--ignore-column)",
                false => "is not a number; mend it, or leave its column out (--ignore-column)",
            });
        };
        match self.table.has_decimal_commas {
            true if is_thousands(cell, '.') => {
                Err("could have a thousands mark, as other cells have decimal commas; write it without")
            }
            false if is_thousands(cell, ',') => {
                Err("could have a decimal comma or a thousands separator; write it with a point or neither")
            }
            _ => Some(number as f32).filter(|number| number.is_finite()).ok_or("is too large"),
        }
    }

    fn note_gaps(&self, features: &[Feature], columns: &[usize], notes: &mut Vec<String>) {
        let counts = self.table.count(self.iter(), is_missing_number);
        let mut gaps = Vec::new();
        for (feature, &column) in features.iter().zip(columns) {
            let title = self.table.title(column);
            if feature.fill.is_some() {
                gaps.extend((counts[column] > 0).then(|| format!("{} in {title}", counts[column])));
            } else if !feature.words.is_empty() {
                let cells = self.iter().map(|row| row.cell(column));
                let unknown: Vec<&str> = cells.filter(|cell| !feature.words.contains(&word(cell))).collect();
                let examples = listed(BTreeSet::from_iter(&unknown).iter().map(|cell| quoted(cell)), 5);
                let count = unknown.len();
                let fate = "are gaps or unknown words, and count as none of its words";
                notes.extend((count > 0).then(|| format!("{count} cells of {title} {fate}: {examples}")));
            }
        }
        if !gaps.is_empty() {
            notes.push(format!("gaps are filled with the mean of the training rows: {}", listed(gaps, 12)));
        }
    }

    /// Refuses whole numbers that cannot be the 8-bit pixels which the rest are.
    pub fn check_pixels(&self, columns: &[usize]) -> Result<()> {
        let mut cells = self.iter().flat_map(|row| columns.iter().map(move |&column| (row, column)));
        let value = |(row, column): (&Row, usize)| number(row.cell(column)).unwrap_or(0.0);
        let are_whole = cells.clone().all(|cell| value(cell).fract() == 0.0);
        let stray = are_whole.then(|| cells.find(|&cell| as_byte(value(cell) as f32).is_none())).flatten();
        let problem = "is outside a pixel's range of 0 to 255; if white is another number, give it (--pixel-max)";
        stray.map_or(Ok(()), |(row, column)| Err(self.table.fault(row, column, problem)))
    }
}
