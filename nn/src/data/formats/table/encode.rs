//! From a table's cells to a model's inputs.

use std::sync::Arc;

use rayon::prelude::*;
use tare_core::{DType, Result, ensure};

use super::cell::{is_dressed_number, is_gap, is_missing_number, is_thousands, number, quantity, word};
use super::locate::locate;
use super::row::Row;
use super::text::Table;
use crate::data::description::{Feature, Layout};
use crate::data::resize::{self, as_byte};
use crate::data::{Column, Values, crc32, listed, stable_hash};
use crate::limits;

/// The rows of a table that a split was made from. They are kept so that another model's encoding can be had from them.
#[derive(Clone)]
pub struct Rows {
    pub table: Arc<Table>,
    pub places: Vec<u32>,
    /// The label's column.
    pub label: Option<usize>,
}

/// A feature with the column that holds it here.
type Found<'a> = (&'a Feature, usize);

impl Rows {
    fn iter(&self) -> impl Iterator<Item = &Row> {
        self.places.iter().map(|&place| &self.table.rows[place as usize])
    }

    /// The inputs that `layout` makes of these rows, as samples of `shape`.
    pub fn column(&self, layout: &Layout, shape: &[usize], notes: &mut Vec<String>) -> Result<Column> {
        let mut encode = || {
            let columns = locate(layout, &self.table, self.label, &[], notes)?.features;
            let column = self.floats(&layout.features, &columns, notes)?.into_column()?;
            resize::column(&self.keyed(column, &layout.features, &columns), shape)
        };
        encode().map_err(|error| error.context(&self.table.name))
    }

    /// Knows each sample by its cells, whatever their order in the file and whatever fills its gaps.
    pub fn keyed(&self, column: Column, features: &[Feature], columns: &[usize]) -> Column {
        let name = |Feature { place, .. }: &Feature| {
            place.name.as_ref().map_or(place.column as u32, |name| crc32(name.as_bytes()))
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
        let columns = locate(layout, &self.table, self.label, &[], &mut Vec::new())?.features;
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
                *out = cell.parse().ok().or_else(|| as_byte(self.number(cell).ok()?))?;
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
        let found: Vec<Found> = features.iter().zip(columns.iter().copied()).collect();
        let width: usize = features.iter().map(Feature::inputs).sum();
        let size = width * size_of::<f32>();
        let mut bytes = limits::room_for(self.places.len() as u64 * size as u64)?;
        bytes.resize(self.places.len() * size, 0);
        let encode = |(&place, out): (&u32, &mut [u8])| -> Result<()> {
            let mut inputs = vec![0f32; width];
            self.encode(&self.table.rows[place as usize], &found, &mut inputs)?;
            out.copy_from_slice(bytemuck::cast_slice(&inputs));
            Ok(())
        };
        let encoded = self.places.par_iter().zip(bytes.par_chunks_mut(size)).map(encode);
        encoded.find_map_first(Result::err).map_or(Ok(()), Err)?;
        self.note_gaps(&found, notes);
        Ok(Values { shape: vec![self.places.len(), width], dtype: DType::F32, bytes })
    }

    fn encode(&self, row: &Row, found: &[Found], out: &mut [f32]) -> Result<()> {
        let mut start = 0;
        for &(feature, column) in found {
            let cell = row.cell(column);
            let out = &mut out[start..][..feature.inputs()];
            start += out.len();
            if !feature.words.is_empty() {
                feature.encode_word((!is_gap(cell)).then(|| word(cell)).as_deref(), out);
                continue;
            }
            out[0] = match (self.number(cell), feature.fill) {
                (Ok(number), _) => number,
                (Err(_), Some(fill)) if is_missing_number(cell) => fill,
                (Err(_), Some(_)) if number(cell) != quantity(cell) => quantity(cell).unwrap_or_default() as f32,
                (Err(problem), _) => return Err(self.table.fault(row, column, problem)),
            };
        }
        Ok(())
    }

    /// A cell's number, or what is wrong with it.
    fn number(&self, cell: &str) -> Result<f32, &'static str> {
        let Some(number) = number(cell) else {
            return Err(match is_dressed_number(cell) {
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

    fn note_gaps(&self, found: &[Found], notes: &mut Vec<String>) {
        let counts = self.table.count(self.iter(), is_missing_number);
        let mut gaps = Vec::new();
        for &(feature, column) in found {
            let title = self.table.title(column);
            if feature.fill.is_some() {
                let count = counts[column];
                gaps.extend((count > 0).then(|| format!("{count} in {title}")));
            } else if !feature.words.is_empty() {
                let mut unknown: Vec<&str> = self
                    .iter()
                    .map(|row| row.cell(column))
                    .filter(|cell| !feature.words.contains(&word(cell)))
                    .collect();
                let count = unknown.len();
                unknown.sort_unstable();
                unknown.dedup();
                let examples = listed(unknown.iter().map(|cell| format!("{cell:.40?}")), 5);
                notes.extend((count > 0).then(|| {
                    format!(
                        "{count} cells of {title} are gaps or unknown words, and count as none of its words: {examples}"
                    )
                }));
            }
        }
        if !gaps.is_empty() {
            notes.push(format!("gaps are filled with the mean of the training rows: {}", listed(gaps, 12)));
        }
    }

    /// Refuses whole numbers that cannot be the 8-bit pixels which the rest are.
    pub fn check_pixels(&self, columns: &[usize]) -> Result<()> {
        let cells = || {
            self.iter().flat_map(|row| {
                columns.iter().map(move |&column| (row, column, number(row.cell(column)).unwrap_or(0.0)))
            })
        };
        let stray = cells().find(|&(.., value)| as_byte(value as f32).is_none());
        let Some((row, column, _)) = stray else { return Ok(()) };
        let problem = "is outside a pixel's range of 0 to 255; if white is another number, give it (--pixel-max)";
        ensure!(cells().any(|(.., value)| value.fract() != 0.0), Data, "{}", self.table.fault(row, column, problem));
        Ok(())
    }
}
