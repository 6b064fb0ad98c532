//! One record of a table, held in little more room than its numbers take.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

/// A record that is not blank. Its longest run of levels, which are cells from `0` to `255`, takes a byte a cell.
pub struct Row {
    /// Where it starts, counted from 1.
    pub line: usize,
    /// The other cells back to back, without their quotes and surrounding space.
    text: Box<str>,
    ends: Box<[u32]>,
    /// The columns of the run.
    run: Range<usize>,
    /// The runs of all rows in their order, and where this one is.
    levels: Arc<Vec<u8>>,
    start: usize,
}

/// Rows that cannot be looked at until all are there.
#[derive(Default)]
pub struct RowsBuilder {
    rows: Vec<Row>,
    levels: Vec<u8>,
    placeholder: Arc<Vec<u8>>,
}

/// The byte that `cell` is the plain spelling of.
fn level(cell: &str) -> Option<u8> {
    match *cell.as_bytes() {
        [c @ b'0'..=b'9'] => Some(c - b'0'),
        [b @ b'1'..=b'9', c @ b'0'..=b'9'] => Some(10 * (b - b'0') + (c - b'0')),
        [a @ b'1'..=b'2', b @ b'0'..=b'9', c @ b'0'..=b'9'] => {
            (100 * (a - b'0')).checked_add(10 * (b - b'0') + (c - b'0'))
        }
        _ => None,
    }
}

impl RowsBuilder {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn push(&mut self, line: usize, cells: &[&str]) {
        let start = self.levels.len();
        let mut run = 0..0;
        let mut first = 0;
        for (column, cell) in cells.iter().enumerate() {
            let level = level(cell);
            self.levels.push(level.unwrap_or(0));
            if level.is_none() {
                first = column + 1;
            } else if column - first >= run.len() {
                run = first..column + 1;
            }
        }
        self.levels.truncate(start + run.end);
        self.levels.drain(start..start + run.start);
        let mut text = String::new();
        let add = |cell: &&str| {
            text.push_str(cell);
            text.len() as u32
        };
        let ends = cells[..run.start].iter().chain(&cells[run.end..]).map(add).collect();
        self.rows.push(Row { line, text: text.into(), ends, run, levels: self.placeholder.clone(), start });
    }

    pub fn finish(mut self) -> Vec<Row> {
        let levels = Arc::new(self.levels);
        self.rows.iter_mut().for_each(|row| row.levels = levels.clone());
        self.rows
    }
}

impl Row {
    /// The number of cells.
    pub fn len(&self) -> usize {
        self.ends.len() + self.run.len()
    }

    /// Past the row's end, cells are empty.
    pub fn cell(&self, column: usize) -> &str {
        static SPELLINGS: LazyLock<[String; 256]> = LazyLock::new(|| std::array::from_fn(|level| level.to_string()));
        if self.run.contains(&column) {
            return &SPELLINGS[usize::from(self.levels[self.start + column - self.run.start])];
        }
        let place = if column < self.run.start { column } else { column - self.run.len() };
        let Some(&end) = self.ends.get(place) else { return "" };
        let start = if place == 0 { 0 } else { self.ends[place - 1] };
        &self.text[start as usize..end as usize]
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.len()).map(|column| self.cell(column))
    }

    /// Whether any cell has this character, which is not a digit.
    pub fn contains(&self, mark: char) -> bool {
        self.text.contains(mark)
    }

    /// The number of cells without the empty ones at the end.
    pub fn used(&self) -> usize {
        (0..self.len()).rfind(|&column| !self.cell(column).is_empty()).map_or(0, |last| last + 1)
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.len() + size_of_val(&*self.ends) + self.run.len()
    }
}

/// The cells of `columns`, row after row, if all are in their rows' runs. They are gathered in the memory that they lay
/// in, so `rows` is then left empty.
pub fn take_levels(rows: &mut Vec<Row>, columns: &[usize]) -> Option<Vec<u8>> {
    let (first, last) = columns.iter().min().zip(columns.iter().max())?;
    let has_all = |row: &Row| row.run.contains(first) && row.run.contains(last) && row.run.len() >= columns.len();
    let shared = rows.first().filter(|_| rows.iter().all(has_all))?.levels.clone();
    let starts: Vec<usize> = std::mem::take(rows).into_iter().map(|row| row.start + first - row.run.start).collect();
    let mut levels = Arc::unwrap_or_clone(shared);
    let mut sample = Vec::new();
    for (index, start) in starts.iter().enumerate() {
        sample.clear();
        sample.extend(columns.iter().map(|column| levels[start + column - first]));
        levels[index * columns.len()..][..columns.len()].copy_from_slice(&sample);
    }
    levels.truncate(starts.len() * columns.len());
    levels.shrink_to_fit();
    Some(levels)
}
