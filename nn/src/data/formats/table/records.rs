//! From a file's bytes to rows, a piece at a time.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use tare_core::{Result, ensure, error};

use super::row::{Row, RowsBuilder};
use crate::data::formats::{damaged, inflated, stream};
use crate::limits::{COLUMNS, ROW_BYTES, ROWS, TABLE_BYTES};

/// The comma comes late, because beside another of these it is a decimal mark or part of a name.
pub const DELIMITERS: [u8; 5] = *b"\t;|, ";

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Latin1,
    /// With the way from two bytes to a unit.
    Utf16(fn([u8; 2]) -> u16),
}

/// A file's text as UTF-8.
struct Text {
    file: BufReader<Box<dyn Read>>,
    encoding: Encoding,
    /// The piece that is being read, which is empty at the end, and the bytes before it.
    piece: Cursor<Vec<u8>>,
    offset: u64,
    /// Where the latest whole record ended.
    record_end: csv::Position,
    has_line_feeds: bool,
    quotes: usize,
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(bytes < TABLE_BYTES, Data, "the text is over the limit of {} GiB; save it as an .npz", TABLE_BYTES >> 30);
    Ok(())
}

impl Text {
    /// A mark of UTF-16 overrules `encoding`.
    fn open(path: &Path, encoding: Encoding) -> Result<Self> {
        let (file, size) = stream(path)?;
        check_size(size)?;
        let mut file = BufReader::new(inflated(file));
        let encoding = match file.fill_buf().map_err(damaged)? {
            [0xff, 0xfe, ..] => Encoding::Utf16(u16::from_le_bytes),
            [0xfe, 0xff, ..] => Encoding::Utf16(u16::from_be_bytes),
            _ => encoding,
        };
        let record_end = csv::Position::new();
        Ok(Self { file, encoding, piece: Cursor::default(), offset: 0, record_end, has_line_feeds: false, quotes: 0 })
    }

    fn decode(&mut self) -> io::Result<Vec<u8>> {
        const PIECE: usize = 1 << 16;
        let mut bytes = Vec::with_capacity(PIECE);
        self.file.by_ref().take(PIECE as u64).read_to_end(&mut bytes)?;
        let mut text = match self.encoding {
            Encoding::Utf8 => bytes,
            Encoding::Latin1 => String::from_iter(bytes.into_iter().map(char::from)).into(),
            Encoding::Utf16(unit) => {
                let splits_a_pair = bytes.last_chunk().is_some_and(|&last| (0xd800..0xdc00).contains(&unit(last)));
                self.file.by_ref().take(if splits_a_pair { 2 } else { 0 }).read_to_end(&mut bytes)?;
                String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit))).into()
            }
        };
        // DOS ends a file so.
        while text.ends_with(b"\x1a") && self.file.fill_buf()?.is_empty() {
            text.pop();
        }
        Ok(text)
    }

    fn advance(&mut self) -> Result<()> {
        self.offset += std::mem::take(&mut self.piece).into_inner().len() as u64;
        check_size(self.offset)?;
        ensure!(
            self.offset - self.record_end.byte() <= ROW_BYTES,
            Data,
            "the row near line {} is over the limit of {} MiB, or has a quote that never closes",
            self.record_end.line(),
            ROW_BYTES >> 20
        );
        let mut text = self.decode().map_err(damaged)?;
        ensure!(!text.contains(&0), Data, "this is not CSV text, nor an .npz or IDX file");
        self.has_line_feeds = self.has_line_feeds || text.contains(&b'\n');
        if !self.has_line_feeds {
            text.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }
        self.quotes += count(&text, b'"');
        self.piece = Cursor::new(text);
        Ok(())
    }

    /// The line where `record` starts. The reader's own answer is that of any empty lines before it.
    fn start_of(&mut self, record: &csv::StringRecord, end: csv::Position) -> usize {
        let last = (end.byte() - self.offset).checked_sub(1).and_then(|at| self.piece.get_ref().get(at as usize));
        let line = end.line() as usize - usize::from(last == Some(&b'\n')) - count(record.as_slice().as_bytes(), b'\n');
        self.record_end = end;
        line
    }
}

impl Read for Text {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.piece.fill_buf()?.is_empty() {
            self.advance().map_err(io::Error::other)?;
        }
        self.piece.read(out)
    }
}

fn count(text: &[u8], mark: u8) -> usize {
    if text.contains(&mark) { text.iter().filter(|&&byte| byte == mark).count() } else { 0 }
}

/// The first rows that are not blank, up to `most`. The text is UTF-8 or UTF-16, and failing both, Latin-1.
pub fn read(path: &Path, delimiter: u8, most: usize) -> Result<Vec<Row>> {
    let attempt = |encoding| rows(Text::open(path, encoding)?, delimiter, most);
    attempt(Encoding::Utf8)?.map_or_else(|| attempt(Encoding::Latin1).map(Option::unwrap_or_default), Ok)
}

/// `None` if the text turns out not to be UTF-8.
fn rows(text: Text, delimiter: u8, most: usize) -> Result<Option<Vec<Row>>> {
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text);
    let mut record = csv::StringRecord::new();
    let mut rows = RowsBuilder::default();
    let mut is_preamble = true;
    while rows.len() < most {
        match reader.read_record(&mut record) {
            Ok(true) => {}
            Ok(false) => break,
            Err(cause) if cause.is_io_error() => return Err(error!(Data, "{cause}")),
            Err(_) => return Ok(None),
        }
        let end = reader.position().clone();
        let line = reader.get_mut().start_of(&record, end);
        ensure!(record.len() <= COLUMNS, Data, "line {line} has more cells than the limit of {COLUMNS}");
        // NumPy puts a hash before a header.
        let first = record.get(0).unwrap_or_default().trim_start_matches('\u{feff}');
        is_preamble &= first.starts_with("# ") || first == "#" && delimiter == b' ';
        let mut cells = vec![unquoted(if is_preamble { &first[1..] } else { first })];
        cells.extend(record.iter().skip(1).map(unquoted));
        if delimiter == b' ' {
            cells.retain(|cell| !cell.is_empty());
        }
        if cells.iter().any(|cell| cell.bytes().any(|byte| !DELIMITERS.contains(&byte))) {
            rows.push(line, &cells);
        }
        ensure!(rows.len() <= ROWS, Data, "there are more rows than the limit of {ROWS}; save them as an .npz");
    }
    let rows = rows.finish();
    // A sample of the rows may have been cut with the wrong delimiter.
    let is_open = |row: &&Row| most > ROWS && row.contains('\n') && reader.get_ref().quotes % 2 == 1;
    match rows.last().filter(is_open) {
        Some(row) => Err(error!(Data, "a quote that opens in line {} never closes", row.line)),
        None => Ok(Some(rows)),
    }
}

/// The reader leaves the quotes on a cell that has a space before them.
fn unquoted(cell: &str) -> &str {
    // Most cells are numbers, and this is much quicker than trimming.
    if [cell.bytes().next(), cell.bytes().next_back()].iter().flatten().all(u8::is_ascii_digit) {
        return cell;
    }
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).map_or(cell, str::trim)
}
