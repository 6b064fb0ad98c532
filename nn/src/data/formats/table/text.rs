//! The rows and cells of delimited text, as programs and spreadsheets write it.

use rayon::prelude::*;
use tare_core::{Result, ensure, error};

/// Names that mark the label's column. The last is only trusted when none of the others is there.
pub const LABEL_NAMES: [&str; 8] = ["label", "labels", "class", "target", "digit", "category", "class_id", "y"];
/// Names of columns that only number the rows.
pub const INDEX_NAMES: [&str; 7] = ["", "id", "imageid", "image_id", "index", "row", "unnamed: 0"];

/// UTF-8 or UTF-16, and failing both, Latin-1.
pub fn decode(mut file: Vec<u8>) -> Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&file[2..].as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match file[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => {
            file.drain(..if file.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 });
            String::from_utf8(file).unwrap_or_else(|error| error.as_bytes().iter().copied().map(char::from).collect())
        }
    };
    ensure!(!text.contains('\0'), Data, "this is not CSV text, nor an .npz or IDX file");
    Ok(text)
}

/// A finite number, with a decimal point or comma.
pub fn number(cell: &str) -> Option<f64> {
    let value = cell.parse::<f64>().or_else(|_| cell.replace(',', ".").replace('\u{2212}', "-").parse());
    value.ok().filter(|value| value.is_finite())
}

/// A line that is not blank.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// Counted from 1.
    pub line: usize,
    text: &'a str,
    delimiter: char,
}

impl<'a> Row<'a> {
    /// Without their quotes and surrounding space, and without the empty ones at the end.
    pub fn cells(self) -> impl Iterator<Item = &'a str> {
        let mut quoted = false;
        let ends_cell = move |c| {
            quoted ^= c == '"';
            c == self.delimiter && !quoted
        };
        let cells = self.text.trim_end_matches([self.delimiter, ' ', '\t']).split(ends_cell);
        let cells = cells.filter(move |cell| self.delimiter != ' ' || !cell.is_empty());
        cells.map(|cell| cell.trim_matches(|c: char| c == '"' || c.is_whitespace()))
    }

    /// The cells that are not empty, and the numbers among them.
    fn contents(self) -> (usize, Vec<f64>) {
        (self.cells().filter(|cell| !cell.is_empty()).count(), self.cells().filter_map(number).collect())
    }

    fn is_title(self, width: usize) -> bool {
        let (filled, numbers) = self.contents();
        width > 1 && (filled == 1 || filled + 1 < width.min(16)) && 2 * numbers.len() <= filled
    }

    /// Mostly words; or the columns' numbers, which is what pandas writes for columns without names.
    fn is_header(self) -> bool {
        let (filled, numbers) = self.contents();
        let counts = numbers.len() > 1 && numbers[0] <= 1.0 && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
        let known = |cell: &str| LABEL_NAMES.iter().chain(&INDEX_NAMES).any(|name| name.eq_ignore_ascii_case(cell));
        2 * numbers.len() < filled || counts && (filled > 16 || self.cells().any(known))
    }
}

/// At least one row, and all of one width.
pub struct Table<'a> {
    pub header: Option<Vec<String>>,
    pub rows: Vec<Row<'a>>,
    pub width: usize,
}

impl<'a> Table<'a> {
    pub fn parse(text: &'a str, notes: &mut Vec<String>) -> Result<Self> {
        const SAMPLE: usize = 50;
        const DELIMITERS: [char; 5] = ['\t', ';', '|', ',', ' '];
        let blank = |text: &str| text.chars().all(|c| DELIMITERS.contains(&c) || c == '"' || c.is_whitespace());
        let lines = text.trim_end_matches('\u{1a}').split(if text.contains('\n') { '\n' } else { '\r' });
        let rows = (1..).zip(lines).map(|(line, text)| Row { line, text: text.trim_end_matches('\r'), delimiter: ',' });
        let mut rows: Vec<Row> = rows.filter(|row| !blank(row.text)).collect();

        // NumPy puts a hash before a header.
        for row in rows.iter_mut().take_while(|row| row.text.starts_with("# ")) {
            row.text = &row.text[1..];
        }

        // The commonest width among the first rows is the table's. The comma comes late among the delimiters, because
        // beside another it is a decimal mark or part of a name.
        let width = |delimiter| {
            let widths: Vec<_> =
                rows.iter().take(SAMPLE).map(|&row| Row { delimiter, ..row }.cells().count()).collect();
            let votes = |width: &usize| widths.iter().filter(|&other| other == width).count();
            let last = Row { delimiter, ..*rows.get(widths.len().checked_sub(1)?)? };
            let plausible = last.cells().count() > 1 || widths.iter().filter(|&&width| width > 1).count() > 1;
            widths.iter().copied().max_by_key(|width| (votes(width), *width)).filter(|&width| width > 1 && plausible)
        };
        let found = DELIMITERS.into_iter().find_map(|delimiter| Some((delimiter, width(delimiter)?)));
        let (delimiter, width) = found.unwrap_or((',', 1));
        rows.iter_mut().for_each(|row| row.delimiter = delimiter);

        let titles = rows.iter().take_while(|row| row.is_title(width)).count();
        if let Some(last) = rows.drain(..titles).next_back() {
            notes.push(format!("the text up to line {} is taken as a title", last.line));
        }
        let header = rows.first().is_some_and(|row| row.is_header()).then(|| rows.remove(0));
        ensure!(!rows.is_empty(), Data, "there are no rows of numbers");
        let odd = |row: &&Row| row.cells().count() != width;
        if let Some(row) = header.iter().find(odd).or_else(|| rows.par_iter().find_first(odd)) {
            let (line, count) = (row.line, row.cells().count());
            return Err(error!(Data, "other rows have {width} values, but line {line} has {count}"));
        }
        if let Some(row) = header.filter(|row| row.contents().1.len() == width) {
            notes.push(format!("line {} only counts upwards, so it is taken as the header", row.line));
        }
        Ok(Self { header: header.map(|row| row.cells().map(str::to_lowercase).collect()), rows, width })
    }

    /// One cell of each row.
    pub fn column(&self, index: usize) -> Vec<&'a str> {
        self.rows.par_iter().map(|row| row.cells().nth(index).unwrap_or_default()).collect()
    }
}
