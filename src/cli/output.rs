//! Writing to the terminal. Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::sync::atomic::{AtomicBool, Ordering};

use tare::{Bytes, Error, MemoryReport, Result};
use tare_core::plan::side_by_side;

static IS_SILENT: AtomicBool = AtomicBool::new(false);

/// Only the first of several ranks prints.
pub fn set_silent(is_silent: bool) {
    IS_SILENT.store(is_silent, Ordering::Relaxed);
}

pub fn is_silent() -> bool {
    IS_SILENT.load(Ordering::Relaxed)
}

/// Prints a line of results, and returns whether anyone still reads them.
pub fn say(line: impl Display) -> Result<bool> {
    if is_silent() {
        return Ok(false);
    }
    match writeln!(stdout(), "{line}") {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(Error::io("standard output", cause)),
        written => Ok(written.is_ok()),
    }
}

pub fn note(text: impl Display) {
    let lines: String = text.to_string().lines().map(|line| printable(line) + "\n").collect();
    let _ = (!is_silent()).then(|| stderr().write_all(lines.as_bytes()));
}

/// Names come from files, and must not steer the terminal or break a line.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

/// One word of a command that can be pasted into a shell.
pub fn quoted(word: &str) -> String {
    let plain = if cfg!(windows) { "-_./:\\" } else { "-_./:+,@" };
    if word.chars().all(|c| c.is_alphanumeric() || plain.contains(c)) {
        word.into()
    } else if cfg!(windows) {
        format!("\"{word}\"")
    } else if word.contains(char::is_control) {
        let byte =
            |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("\\{byte:03o}") };
        format!("$'{}'", word.bytes().map(byte).collect::<String>())
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// A plan's memory and the host's, in a few words.
pub fn memory_in_words(report: &MemoryReport) -> String {
    let host = report.host.iter().map(|row| row.bytes).sum();
    format!("{} of memory and {} more on the host", Bytes(report.peak_bytes), Bytes(host))
}

/// One report's full table; or only totals, for several reports or a terminal that would fold the full one.
pub fn memory_table(reports: &[MemoryReport]) -> String {
    let columns = console::Term::stdout().size_checked().map_or(usize::MAX, |(_, columns)| columns.into());
    let fits = |table: &String| table.lines().any(|line| line.starts_with("total") && line.len() <= columns);
    let full = if let [report] = reports { Some(report.to_string()) } else { None };
    full.filter(fits).unwrap_or_else(|| side_by_side(reports))
}

/// Rows as lines, with the first column set left and the others right.
pub fn aligned(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let headings = headings.iter().map(|&heading| heading.into()).collect();
    let rows: Vec<Vec<String>> = std::iter::once(headings).chain(rows).collect();
    let widths: Vec<usize> = (0..rows[0].len()).map(|column| widest(rows.iter().map(|row| &row[column]))).collect();
    let cell = |(column, (cell, width)): (usize, (&String, &usize))| {
        if column == 0 { format!("{:width$}", printable(cell)) } else { format!("  {:>width$}", printable(cell)) }
    };
    let lines: Vec<String> = rows.iter().map(|row| row.iter().zip(&widths).enumerate().map(cell).collect()).collect();
    lines.join("\n")
}

/// The width of a column. A few very long cells may stick out, rather than pushing every row off the screen.
pub fn widest(cells: impl Iterator<Item = impl AsRef<str>>) -> usize {
    cells.map(|cell| printable(cell.as_ref()).chars().count()).max().unwrap_or(0).min(100)
}

pub fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

pub fn duration(seconds: f64) -> String {
    match seconds as u64 {
        0..10 => format!("{seconds:.1} s"),
        10..100 => format!("{seconds:.0} s"),
        whole @ 100..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}
