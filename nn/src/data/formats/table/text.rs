//! The rows and cells of delimited text, as programs and spreadsheets write it.

use std::io::Read;
use std::path::Path;

use tare_core::{Error, Result, ensure, error};

use super::cell::{is_gap, is_thousands, number};
use super::header::Names;
use crate::data::formats::{array::damaged, inflated};

/// The comma comes late, because beside another of these it is a decimal mark or part of a name.
const DELIMITERS: [u8; 5] = *b"\t;|, ";
/// The rows that the layout of a file is told from.
pub const SAMPLE: usize = 50;
/// A table is held in memory, and the cells of a row are found by 32-bit offsets.
const MAX_BYTES: u64 = u32::MAX as u64;

/// A record that is not blank.
pub struct Row {
    /// Where it starts, counted from 1.
    pub line: usize,
    /// The cells back to back, without their quotes and surrounding space.
    text: Box<str>,
    ends: Box<[u32]>,
}

impl Row {
    fn new<'a>(line: usize, cells: impl Iterator<Item = &'a str>) -> Self {
        let mut text = String::new();
        let add = |cell| {
            text.push_str(cell);
            text.len() as u32
        };
        let ends = cells.map(add).collect();
        Self { line, text: text.into(), ends }
    }

    /// Past the row's end, cells are empty.
    pub fn cell(&self, column: usize) -> &str {
        let Some(&end) = self.ends.get(column) else { return "" };
        let start = if column == 0 { 0 } else { self.ends[column - 1] };
        &self.text[start as usize..end as usize]
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.ends.len()).map(|column| self.cell(column))
    }

    /// The number of cells without the empty ones at the end.
    fn used(&self) -> usize {
        self.ends.iter().position(|&end| end as usize == self.text.len()).map_or(0, |last| last + 1)
    }

    /// Whether it has words in few of the `used` columns, out of the `width` that the other rows have.
    fn is_title(&self, width: usize, used: usize) -> bool {
        let filled = self.cells().filter(|cell| !cell.is_empty()).count();
        let numbers = self.cells().filter_map(number).count();
        let is_wordy = if self.ends.len() == width { numbers == 0 } else { 2 * numbers <= filled };
        // The header of an index and one column is as sparse as a title.
        let is_sparse = 2 * filled < used.min(32) || filled == 1 && used == 2 && !self.cell(0).is_empty();
        is_sparse && is_wordy
    }
}

/// At least one row, and none with a cell past the width.
pub struct Table {
    /// The file's.
    pub name: String,
    /// No two are the same, unless they are empty.
    pub header: Option<Vec<String>>,
    pub rows: Vec<Row>,
    pub width: usize,
    /// Whether some number can only have a decimal comma.
    pub has_decimal_commas: bool,
}

impl Table {
    /// `expected` holds the names that a header is likely to have.
    pub fn open(path: &Path, expected: &Names, notes: &mut Vec<String>) -> Result<Self> {
        let text = decode(contents(path)?)?;
        let text = text.trim_end_matches('\u{1a}');
        let (delimiter, width) = dialect(text);
        let mut rows: Vec<Row> = records(text, delimiter).collect::<Result<_>>()?;
        if let Some(row) = rows.last().filter(|row| row.text.contains('\n') && text.matches('"').count() % 2 == 1) {
            return Err(error!(Data, "a quote that opens in line {} never closes", row.line));
        }

        let used = rows.iter().take(SAMPLE).map(Row::used).max().unwrap_or(0).min(width);
        let titles = rows.iter().take_while(|row| row.is_title(width, used)).count();
        if let Some(last) = rows.drain(..titles).next_back() {
            notes.push(format!("the text up to line {} is taken as a title", last.line));
        }
        check_widths(&rows, width)?;
        let header = super::header::take(&mut rows, width, expected, notes);
        ensure!(!rows.is_empty(), Data, "there are no rows of data");
        let is_decimal = |cell: &str| cell.contains(',') && number(cell).is_some() && !is_thousands(cell, ',');
        let has_decimal_commas = rows.iter().any(|row| row.text.contains(',') && row.cells().any(is_decimal));
        Ok(Self { name: path.display().to_string(), header, rows, width, has_decimal_commas })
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
        rows.for_each(|row| {
            counts.iter_mut().zip(row.cells()).for_each(|(count, cell)| *count += usize::from(test(cell)))
        });
        counts
    }

    pub fn column_name(&self, column: usize) -> Option<&str> {
        self.header.as_ref().map(|names| &*names[column])
    }

    /// What a message calls a column.
    pub fn title(&self, column: usize) -> String {
        let name = self.column_name(column).filter(|name| !name.is_empty());
        name.map_or_else(|| format!("column {}", column + 1), |name| format!("'{name}'"))
    }

    /// The column of this name, in whatever case unless that leaves a choice.
    pub fn find(&self, name: &str) -> Option<usize> {
        let names = self.header.as_ref()?;
        let lowercase = name.to_lowercase();
        names.iter().position(|other| other == name).or_else(|| {
            let mut alike = (0..self.width).filter(|&column| names[column].to_lowercase() == lowercase);
            alike.next().filter(|_| alike.next().is_none())
        })
    }

    /// An error about one cell.
    pub fn fault(&self, row: &Row, column: usize, problem: impl std::fmt::Display) -> Error {
        let name = self.column_name(column).map(|name| format!(" ({name})")).unwrap_or_default();
        error!(Data, "line {}, column {}{name}: {:.40?} {problem}", row.line, column + 1, row.cell(column))
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        self.rows.iter().map(|row| size_of::<Row>() + row.text.len() + size_of_val(&*row.ends)).sum()
    }
}

fn contents(path: &Path) -> Result<Vec<u8>> {
    let file = std::fs::read(path).map_err(|cause| error!(Io, "{cause}"))?;
    let mut contents = Vec::new();
    inflated(&file).take(MAX_BYTES / 2).read_to_end(&mut contents).map_err(damaged)?;
    // As UTF-8, Latin-1 can take twice the room.
    ensure!((contents.len() as u64) < MAX_BYTES / 2, Data, "the text is over the limit of 2 GiB; save it as an .npz");
    Ok(contents)
}

/// UTF-8 or UTF-16, and failing both, Latin-1.
fn decode(file: Vec<u8>) -> Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&file[2..].as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match file[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(file).unwrap_or_else(|error| error.as_bytes().iter().copied().map(char::from).collect()),
    };
    ensure!(!text.contains('\0'), Data, "this is not CSV text, nor an .npz or IDX file");
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

/// The rows of `text` that are not blank.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = Result<Row>> {
    let text = text.trim_start_matches('\u{feff}').as_bytes();
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text);
    let mut record = csv::StringRecord::new();
    let mut is_preamble = true;
    let rows = std::iter::from_fn(move || {
        let start = reader.position().clone();
        match reader.read_record(&mut record) {
            Ok(true) => {}
            Ok(false) => return None,
            Err(cause) => return Some(Err(error!(Data, "{cause}"))),
        }
        // The reader stands before the empty lines that it passes over.
        let skipped = text[start.byte() as usize..].iter().take_while(|byte| b"\r\n".contains(byte));
        let line = start.line() as usize + skipped.filter(|&&byte| byte == b'\n').count();
        // NumPy puts a hash before a header.
        let first = record.get(0).unwrap_or_default();
        is_preamble &= first.starts_with("# ") || first == "#" && delimiter == b' ';
        let first = if is_preamble { &first[1..] } else { first };
        let cells = std::iter::once(first).chain(record.iter().skip(1)).map(unquoted);
        Some(Ok(Row::new(line, cells.filter(|cell| delimiter != b' ' || !cell.is_empty()))))
    });
    rows.filter(|row| !row.as_ref().is_ok_and(|row| row.text.bytes().all(|byte| DELIMITERS.contains(&byte))))
}

/// The reader leaves the quotes on a cell that has a space before them.
fn unquoted(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).map_or(cell, str::trim)
}

/// The delimiter that most of the first rows agree on, and the commonest count of cells under it.
fn dialect(text: &str) -> (u8, usize) {
    let width = |delimiter| {
        let rows: Vec<Row> = records(text, delimiter).take(SAMPLE).flatten().collect();
        let votes = |width: &usize| rows.iter().filter(|row| row.ends.len() == *width).count();
        let is_plausible = rows.last()?.used() > 1 || rows.iter().filter(|row| row.used() > 1).count() > 1;
        let commonest = rows.iter().map(|row| row.ends.len()).max_by_key(|width| (votes(width), *width));
        commonest.filter(|&width| width > 1 && is_plausible)
    };
    DELIMITERS.into_iter().find_map(|delimiter| Some((delimiter, width(delimiter)?))).unwrap_or((b',', 1))
}

/// A row may lack only the cells that are empty in every row, and have only empty ones to spare.
fn check_widths(rows: &[Row], width: usize) -> Result<()> {
    let needed = rows.iter().map(Row::used).filter(|&used| used <= width).max().unwrap_or(width);
    match rows.iter().find(|row| row.used() > width || row.ends.len() < needed) {
        Some(row) => Err(error!(Data, "other rows have {needed} values, but line {} has {}", row.line, row.used())),
        None => Ok(()),
    }
}
