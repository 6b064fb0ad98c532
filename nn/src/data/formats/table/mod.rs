//! CSV: one sample a row, be it a table of measurements and words or an image's pixels.
//!
//! `records` reads rows, and `text` makes a table of them. `label` and `features` decide what the columns are, or
//! `locate` finds those that a model knows. `encode` then makes inputs of them.

mod cell;
mod encode;
mod features;
mod header;
mod label;
pub mod listing;
mod locate;
mod records;
mod row;
mod text;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use tare_core::{Result, ensure, error};

use self::cell::{is_gap, number};
pub use self::encode::Rows;
use self::header::is_among;
use self::label::OPTION;
use self::locate::{Located, Search};
use self::text::Table;
use super::arrange::{MIN_SIDE, arrange};
use super::labels::{Labels, check_not_regression, check_strays};
use crate::data::description::Layout;
use crate::data::loader::Purpose;
use crate::data::{Dataset, Loader, Reader, Split, Values, listed, quoted};

const NO_VALUES: &str = "there are no values beside the label";
const TOTALS: [&str; 6] = ["total", "totals", "grand total", "sum", "mean", "average"];

/// What a table's columns are taken for.
struct Reading {
    /// It has its features even where a description would not keep them.
    layout: Layout,
    columns: Located,
    are_pixels: bool,
    /// Whether the features go by their places or numbers, so that their names are not worth keeping.
    is_anonymous: bool,
}

/// Runs `work` on the table at `path`, and puts the file's name before its errors and notes.
fn with_table<T>(path: &Path, reader: &mut Reader, work: impl FnOnce(Table, &mut Reader) -> Result<T>) -> Result<T> {
    let mut own = reader.loader.reader();
    let result = Table::open(path, &mut own).and_then(|table| work(table, &mut own));
    reader.notes.extend(own.notes.iter().map(|note| format!("{}: {note}", path.display())));
    result.map_err(|error| error.context(path.display()))
}

/// The rows of a file, with or without labels, to be predicted.
pub fn inputs(path: &Path, reader: &mut Reader) -> Result<Split> {
    with_table(path, reader, |table, reader| {
        interpret(&table, reader).and_then(|reading| samples(table, &reading, reader))
    })
}

pub fn open(path: &Path, reader: &mut Reader) -> Result<Dataset> {
    with_table(path, reader, |mut table, reader| {
        if let Some(listing) = listing::find(&table, path, reader)? {
            return listing.open(table, reader);
        }
        let reading = interpret(&table, reader)?;
        let Located { features, label } = &reading.columns;
        let no_label = || error!(Data, "the {} columns are all inputs, with no label; {OPTION}", features.len());
        let labels = labels(&mut table, label.ok_or_else(no_label)?, reading.are_pixels, reader)?;
        let mut data = labels.dataset(samples(table, &reading, reader)?)?;
        let features = if reading.is_anonymous { Vec::new() } else { reading.layout.features };
        data.description.table = Some(Layout { features, ..reading.layout });
        Ok(if reading.are_pixels { data } else { data.into_table() })
    })
}

/// The columns that the user wants left out. A file other than the training file need not have them.
fn ignored(table: &Table, loader: &Loader) -> Result<Vec<usize>> {
    let all: Vec<usize> = (0..table.width).collect();
    let columns = loader.ignored_columns.iter().map(|choice| label::chosen(table, &all, choice));
    columns.filter(|column| column.is_ok() || loader.is_training()).collect()
}

/// The label's column as the user has chosen it, or as it was in training.
fn given_label(table: &Table, columns: &[usize], loader: &Loader) -> Result<Option<usize>> {
    if let Some(choice) = &loader.label_column {
        return label::chosen(table, columns, choice).map(Some);
    }
    let Some(Layout { label: Some(place), width, .. }) = &loader.known.table else { return Ok(None) };
    let is_alike = table.header.is_none() && table.width == *width && place.column < *width;
    Ok(place.name.as_ref().map_or(is_alike.then_some(place.column), |name| table.find(name)))
}

fn interpret(table: &Table, reader: &mut Reader) -> Result<Reading> {
    let ignored = &ignored(table, reader)?;
    let columns = table.data_columns(ignored);
    ensure!(!columns.is_empty(), Data, "there are no values");
    let label = given_label(table, &columns, reader)?;

    let Some(layout) = reader.loader.known.features() else {
        let indices = (0..table.width).filter(|&column| table.is_index(column) && !table.is_padding(column));
        reader.notes.extend(indices.map(|column| format!("column {} is taken to number the rows", column + 1)));
        return decide(table, columns, label, reader);
    };
    let are_pixels = layout.are_bare();
    match (Search { layout, table, label, ignored }).run(&mut reader.notes) {
        Ok(columns) => Ok(Reading { layout: layout.clone(), columns, are_pixels, is_anonymous: false }),
        // Pixels that are numbered need not be named as the model's were.
        Err(error) if are_pixels => {
            decide(table, columns, label, reader).ok().filter(|reading| reading.is_anonymous).ok_or(error)
        }
        Err(error) => Err(error),
    }
}

/// Works out what `columns` are from the table alone.
fn decide(table: &Table, mut columns: Vec<usize>, given: Option<usize>, reader: &mut Reader) -> Result<Reading> {
    let shape = &reader.loader.shape;
    let are_pixels = reader.must_fit && shape.len() == 3 || features::are_pixels(table, &columns, reader);
    // Only training can choose encodings, and a model that has none was given bare numbers.
    let is_bare = are_pixels || !reader.is_training();
    let has_coordinates = table.find("x").is_some() && table.find("y").is_some();
    let named = if given.is_some() { given } else { label::by_name(table, &columns, is_bare && !has_coordinates)? };
    let label = match named {
        None if is_bare || table.header.is_none() && reader.must_fit && label::has_no_candidates(table, &columns) => {
            label::by_count(table, &columns, shape, reader.purpose != Purpose::Prediction)?
        }
        None => Some(label::by_contents(table, &columns, &mut reader.notes)?),
        found => found,
    };
    columns.retain(|&column| Some(column) != label);
    if is_bare {
        columns = features::with_numbers(table, columns, &mut reader.notes);
    }
    let count = columns.len();
    ensure!(count > 0, Data, "{NO_VALUES}");
    if are_pixels && let [_, height, width] = shape[..] {
        let is_image = count >= height.min(MIN_SIDE) * width.min(MIN_SIDE);
        let advice = "for a table, leave out --model";
        ensure!(is_image, Shape, "the model takes images, and {count} columns are too few for one; {advice}");
    }
    let are_numbered = features::sort_numbered(table, &mut columns, &mut reader.notes);
    let features = match is_bare {
        true => columns.into_iter().map(|column| features::numeric(table, column, None)).collect(),
        false => features::decide(table, columns, reader)?,
    };
    ensure!(!features.is_empty(), Data, "{NO_VALUES}");
    if let Some(label) = label {
        features::note_giveaways(table, &features, label, &mut reader.notes);
    }

    let columns = Located { features: features.iter().map(|feature| feature.place.column).collect(), label };
    let used = HashSet::<usize>::from_iter(columns.features.iter().copied().chain(label));
    let unused = (0..table.width).filter(|column| !used.contains(column));
    let unused = unused.filter_map(|column| table.place(column).name).filter(|name| !name.is_empty()).collect();
    let layout = Layout { features, label: label.map(|label| table.place(label)), unused, width: table.width };
    Ok(Reading { layout, columns, are_pixels, is_anonymous: are_pixels && (are_numbered || table.header.is_none()) })
}

/// The classes in a column. The rows that have none leave the table.
fn labels(table: &mut Table, column: usize, are_images: bool, reader: &mut Reader) -> Result<Labels> {
    let title = table.title(column);
    drop_totals(table, column, reader);
    let lines: Vec<usize> = table.rows.extract_if(.., |row| is_gap(row.cell(column))).map(|row| row.line).collect();
    ensure!(!table.rows.is_empty(), Data, "no row has a label in {title}; {OPTION}");
    if !lines.is_empty() {
        reader.notes.push(format!("{} rows have no label and are left out: lines {}", lines.len(), listed(&lines, 8)));
    }
    let cells: Vec<&str> = table.column(column).collect();
    let numbers: Vec<f64> = cells.iter().copied().filter_map(number).collect();
    let line = |at: usize| format!("line {}", table.rows[at].line);
    let is_training = reader.is_training();
    if numbers.len() < cells.len() {
        let mut counts = HashMap::<&str, usize>::new();
        cells.iter().for_each(|cell| *counts.entry(cell).or_default() += 1);
        // A class such as 5+ recurs, and a slip of the hand does not.
        let slip = cells.iter().position(|cell| number(cell).is_none() && counts[cell] == 1);
        if let Some(at) = slip.filter(|_| is_training && 2 * numbers.len() >= cells.len()) {
            return Err(error!(Data, "{}: label {} is not a number, as most others are", line(at), quoted(cells[at])));
        }
        let names_rows = is_training && cells.len() > 10 && 10 * counts.len() > 9 * cells.len();
        let problem = "has a different word in nearly every row, so it holds no classes";
        ensure!(!names_rows, Data, "{title} {problem}; {OPTION}");
        return Labels::of_words(&cells, &mut reader.notes);
    }
    let counts_rows = is_training && numbers.len() > 20 && numbers.windows(2).all(|pair| pair[0] + 1.0 == pair[1]);
    ensure!(!counts_rows, Data, "{title} only numbers the rows, so it holds no labels; {OPTION}");
    check_not_regression(&numbers, are_images, reader)
        .map_err(|error| error.context(format!("the label is {title}")))?;
    let is_compact = is_training && !reader.must_fit && !are_images;
    check_strays(&numbers, is_compact, reader, line)?;
    Labels::of_numbers(&numbers, is_compact)
}

/// A spreadsheet often ends with a row that sums up the others, and that says so where they have their labels.
fn drop_totals(table: &mut Table, label: usize, reader: &mut Reader) {
    let [others @ .., last] = &table.rows[..] else { return };
    let word = last.cell(label);
    let known = reader.known.classes().iter().map(String::as_str);
    let is_class = others.iter().map(|row| row.cell(label)).chain(known).any(|class| class.eq_ignore_ascii_case(word));
    if is_among(word, &TOTALS) && !is_class && !others.is_empty() {
        reader.notes.push(format!("line {} ({word}) is taken to sum up the others, and is left out", last.line));
        table.rows.pop();
    }
}

fn samples(mut table: Table, reading: &Reading, reader: &mut Reader) -> Result<Split> {
    let features = &reading.layout.features;
    let columns = &reading.columns.features;
    let lines: Vec<usize> = table.rows.iter().map(|row| row.line).collect();
    let name = table.name.clone();
    let is_free = !reader.must_fit && !reading.are_pixels;
    let may_be_bytes = !is_free && features.iter().all(|feature| feature.words.is_empty());
    let is_kept = !reading.are_pixels && reader.purpose != Purpose::Prediction;
    let levels = (may_be_bytes && !is_kept).then(|| row::take_levels(&mut table.rows, columns)).flatten();
    let levels = levels.map(|levels| Values::from(levels).with_shape([lines.len(), columns.len()]));
    let rows = Rows { places: (0..lines.len() as u32).collect(), table: Arc::new(table), label: reading.columns.label };

    let values = match levels.or_else(|| may_be_bytes.then(|| rows.bytes(columns))?) {
        Some(bytes) => bytes,
        None => {
            let floats = rows.floats(features, columns, &mut reader.notes)?;
            let must_be_bytes = reader.shape.len() == 3 && reader.known.scaling.is_none() && reader.pixel_max.is_none();
            if reading.are_pixels && must_be_bytes {
                rows.check_pixels(columns)?;
            }
            floats
        }
    };
    let mut inputs = if is_free { values.into_column()? } else { arrange(values, reader)? };
    if is_kept {
        inputs = rows.keyed(inputs, features, columns);
    }
    let split = Split::written(inputs, move |index| format!("{name}:{}", lines[index]));
    Ok(Split { rows: is_kept.then_some(rows), ..split })
}
