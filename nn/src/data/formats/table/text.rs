//! The rows and cells of delimited text, as programs and spreadsheets write it.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use tare_core::{Error, Result, ensure, error};

use super::cell::{is_gap, is_thousands, number};
use super::header::{self, INDEX_NAMES, is_among};
use super::records::{self, DELIMITERS};
use super::row::Row;
use crate::data::description::Place;
use crate::data::{Reader, folded, quoted};

/// The rows that the layout of a file is told from.
pub const SAMPLE: usize = 50;

/// Whether `row` has words in few of the `used` columns, out of the `width` that the other rows have.
fn is_title(row: &Row, width: usize, used: usize) -> bool {
    let filled = row.cells().filter(|cell| !cell.is_empty()).count();
    let numbers = row.cells().filter_map(number).count();
    let is_wordy = if row.len() == width { numbers == 0 } else { 2 * numbers <= filled };
    // The header of an index and one column is as sparse as a title.
    let is_sparse = 2 * filled < used.min(32) || filled == 1 && used == 2 && !row.cell(0).is_empty();
    is_sparse && is_wordy
}

/// At least one row, and none with a cell past the width.
pub struct Table {
    /// The file's.
    pub name: String,
    /// No two are the same, unless they are empty.
    pub header: Option<Vec<String>>,
    /// The columns under each name, once it is [`folded`].
    places: HashMap<String, Vec<usize>>,
    pub rows: Vec<Row>,
    pub width: usize,
    /// From the first column that has a value in any row to the last.
    occupied: Range<usize>,
    /// Whether some number can only have a decimal comma.
    pub has_decimal_commas: bool,
}

impl Table {
    pub fn open(path: &Path, reader: &mut Reader) -> Result<Self> {
        let (delimiter, width) = dialect(path);
        let mut rows = records::read(path, delimiter, usize::MAX)?;
        let used = rows.iter().take(SAMPLE).map(Row::used).max().unwrap_or(0).min(width);
        let titles = rows.iter().take_while(|row| is_title(row, width, used)).count();
        if let Some(last) = rows.drain(..titles).next_back() {
            reader.notes.push(format!("the text up to line {} is taken as a title", last.line));
        }
        check_widths(&rows, width)?;
        let header = header::take(&mut rows, width, reader);
        ensure!(!rows.is_empty(), Data, "there are no rows of data");
        let is_decimal = |cell: &str| cell.contains(',') && number(cell).is_some() && !is_thousands(cell, ',');
        let has_decimal_commas = rows.iter().any(|row| row.contains(',') && row.cells().any(is_decimal));
        let mut places = HashMap::<_, Vec<_>>::new();
        for (column, name) in header.iter().flatten().enumerate() {
            places.entry(folded(name)).or_default().push(column);
        }
        let first = rows.iter().filter_map(|row| row.cells().position(|cell| !cell.is_empty())).min();
        let occupied = first.unwrap_or(0)..rows.iter().map(Row::used).max().unwrap_or(0);
        Ok(Self { name: path.display().to_string(), header, places, rows, width, occupied, has_decimal_commas })
    }

    /// One cell of each row.
    pub fn column(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.rows.iter().map(move |row| row.cell(column))
    }

    /// The cells of a column that are not gaps.
    pub fn filled(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.column(column).filter(|cell| !is_gap(cell))
    }

    /// For each column, how many of its cells pass `test`. Going row by row is many times faster than column by column.
    pub fn count<'a>(&self, rows: impl Iterator<Item = &'a Row>, test: impl Fn(&str) -> bool) -> Vec<usize> {
        let mut counts = vec![0; self.width];
        for row in rows {
            counts.iter_mut().zip(row.cells()).for_each(|(count, cell)| *count += usize::from(test(cell)));
        }
        counts
    }

    pub fn column_name(&self, column: usize) -> Option<&str> {
        self.header.as_ref().map(|names| &*names[column])
    }

    pub fn is_called(&self, column: usize, names: &[&str]) -> bool {
        self.column_name(column).is_some_and(|name| is_among(name, names))
    }

    pub fn is_index(&self, column: usize) -> bool {
        self.is_called(column, &INDEX_NAMES)
    }

    /// Whether a column has neither a name nor a value, as when every line ends in a delimiter. With no header it must
    /// lie at an edge: passing over a gap in the middle would move the values after it to other inputs.
    pub fn is_padding(&self, column: usize) -> bool {
        match self.column_name(column) {
            Some(name) => name.is_empty() && self.column(column).all(str::is_empty),
            None => !self.occupied.contains(&column),
        }
    }

    /// The columns that may hold features or labels, without those that are `ignored`.
    pub fn data_columns(&self, ignored: &[usize]) -> Vec<usize> {
        let is_data =
            |&column: &usize| !ignored.contains(&column) && !self.is_index(column) && !self.is_padding(column);
        (0..self.width).filter(is_data).collect()
    }

    pub fn place(&self, column: usize) -> Place {
        Place { name: self.column_name(column).map(String::from), column }
    }

    /// What a message calls a column.
    pub fn title(&self, column: usize) -> String {
        let name = self.column_name(column).filter(|name| !name.is_empty());
        name.map_or_else(|| format!("column {}", column + 1), |name| format!("'{name:.200}'"))
    }

    /// The column of this name, in whatever case unless that leaves a choice.
    pub fn find(&self, name: &str) -> Option<usize> {
        let names = self.header.as_ref()?;
        let alike = self.places.get(&folded(name))?;
        alike.iter().copied().find(|&column| alike.len() == 1 || names[column] == name)
    }

    /// An error about one cell.
    pub fn fault(&self, row: &Row, column: usize, problem: impl std::fmt::Display) -> Error {
        let name = self.column_name(column).map(|name| format!(" ({name:.200})")).unwrap_or_default();
        error!(Data, "line {}, column {}{name}: {} {problem}", row.line, column + 1, quoted(row.cell(column)))
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        self.rows.iter().map(Row::bytes).sum()
    }
}

/// The delimiter that most of the first rows agree on, and the commonest count of cells under it.
fn dialect(path: &Path) -> (u8, usize) {
    let width = |delimiter| {
        let rows = records::read(path, delimiter, SAMPLE).ok()?;
        let votes = |width: &usize| rows.iter().filter(|row| row.len() == *width).count();
        let is_plausible = rows.last()?.used() > 1 || rows.iter().filter(|row| row.used() > 1).count() > 1;
        let commonest = rows.iter().map(Row::len).max_by_key(|width| (votes(width), *width));
        commonest.filter(|&width| width > 1 && is_plausible)
    };
    DELIMITERS.into_iter().find_map(|delimiter| Some((delimiter, width(delimiter)?))).unwrap_or((b',', 1))
}

/// A row may lack only the cells that are empty in every row, and have only empty ones to spare.
fn check_widths(rows: &[Row], width: usize) -> Result<()> {
    let needed = rows.iter().map(Row::used).filter(|&used| used <= width).max().unwrap_or(width);
    match rows.iter().find(|row| row.used() > width || row.len() < needed) {
        Some(row) => Err(error!(Data, "other rows have {needed} values, but line {} has {}", row.line, row.used())),
        None => Ok(()),
    }
}
