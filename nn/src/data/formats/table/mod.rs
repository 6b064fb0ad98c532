//! CSV: one sample a row, be it a table of measurements and words or an image's pixels.
//!
//! `records` reads rows, and `text` makes a table of them. `label` and `features` decide what the columns are, or `locate` finds those that a model knows.
//! `encode` then makes inputs of them.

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
use self::header::Names;
use self::label::OPTION;
use self::locate::{Located, locate};
use self::text::Table;
use super::arrange::{MIN_SIDE, arrange};
use super::labels::{Labels, check_not_regression, check_strays};
use crate::data::description::Layout;
use crate::data::loader::Purpose;
use crate::data::{Dataset, Loader, Numbers, Split, Values, listed};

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
fn with_table<T>(
    path: &Path,
    loader: &Loader,
    notes: &mut Vec<String>,
    work: impl FnOnce(Table, &mut Vec<String>) -> Result<T>,
) -> Result<T> {
    let mut expected = Names::default();
    for feature in loader.known.table.iter().flat_map(|layout| &layout.features) {
        expected.columns.extend(feature.place.name.as_deref().map(str::to_lowercase));
        expected.words.extend(feature.words.iter().cloned());
    }
    let mut own = Vec::new();
    let result = Table::open(path, &expected, &mut own).and_then(|table| work(table, &mut own));
    notes.extend(own.iter().map(|note| format!("{}: {note}", path.display())));
    result.map_err(|error| error.context(path.display()))
}

/// The rows of a file, with or without labels, to be predicted.
pub fn inputs(path: &Path, loader: &Loader, notes: &mut Vec<String>) -> Result<Split> {
    with_table(path, loader, notes, |table, notes| {
        let reading = interpret(&table, loader, notes)?;
        samples(table, &reading, loader, notes)
    })
}

pub fn open(path: &Path, loader: &Loader) -> Result<Dataset> {
    let mut notes = Vec::new();
    let data = with_table(path, loader, &mut notes, |mut table, notes| {
        if let Some(listing) = listing::find(&table, path, loader)? {
            return listing.open(table, loader, notes);
        }
        let reading = interpret(&table, loader, notes)?;
        let count = reading.columns.features.len();
        let label = reading
            .columns
            .label
            .ok_or_else(|| error!(Data, "the {count} columns are all inputs, with no label; {OPTION}"))?;
        let labels = labels(&mut table, label, reading.are_pixels, loader, notes)?;
        let split = samples(table, &reading, loader, notes)?.with_targets(labels.column)?;
        let mut data = Dataset::from_splits(split, None, labels.names)?;
        let features = if reading.is_anonymous { Vec::new() } else { reading.layout.features };
        data.description.table = Some(Layout { features, ..reading.layout });
        Ok(if reading.are_pixels { data } else { data.into_table() })
    })?;
    Ok(data.with_notes(notes))
}

/// The columns that the user wants left out. A file other than the training file need not have them.
fn ignored(table: &Table, loader: &Loader) -> Result<Vec<usize>> {
    let all: Vec<usize> = (0..table.width).collect();
    let columns = loader.ignored_columns.iter().map(|choice| label::chosen(table, &all, choice));
    columns.filter(|column| column.is_ok() || loader.purpose == Purpose::Training).collect()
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

fn interpret(table: &Table, loader: &Loader, notes: &mut Vec<String>) -> Result<Reading> {
    let ignored = ignored(table, loader)?;
    let is_data = |&column: &usize| {
        !ignored.contains(&column) && !features::is_padding(table, column) && !features::is_index(table, column)
    };
    let columns: Vec<usize> = (0..table.width).filter(is_data).collect();
    ensure!(!columns.is_empty(), Data, "there are no values");
    let label = given_label(table, &columns, loader)?;

    let Some(layout) = loader.known.table.as_ref().filter(|layout| !layout.features.is_empty()) else {
        let indices = (0..table.width)
            .filter(|&column| features::is_index(table, column) && !features::is_padding(table, column));
        notes.extend(indices.map(|column| format!("column {} is taken to number the rows", column + 1)));
        return decide(table, columns, label, loader, notes);
    };
    let are_pixels = layout.features.iter().all(|feature| feature.fill.is_none() && feature.words.is_empty());
    match locate(layout, table, label, &ignored, notes) {
        Ok(columns) => Ok(Reading { layout: layout.clone(), columns, are_pixels, is_anonymous: false }),
        // Pixels that are numbered need not be named as the model's were.
        Err(error) if are_pixels => {
            decide(table, columns, label, loader, notes).ok().filter(|reading| reading.is_anonymous).ok_or(error)
        }
        Err(error) => Err(error),
    }
}

/// Works out what `columns` are from the table alone.
fn decide(
    table: &Table,
    mut columns: Vec<usize>,
    label: Option<usize>,
    loader: &Loader,
    notes: &mut Vec<String>,
) -> Result<Reading> {
    let is_labelled = loader.purpose != Purpose::Prediction;
    let are_pixels = !loader.is_free() && loader.shape.len() == 3 || features::are_pixels(table, &columns, loader);
    // Only training can choose encodings, and a model that has none was given bare numbers.
    let is_bare = are_pixels || loader.purpose != Purpose::Training;
    let has_coordinates = table.find("x").is_some() && table.find("y").is_some();
    let label = match label
        .map_or_else(|| label::by_name(table, &columns, is_bare && !has_coordinates), |label| Ok(Some(label)))?
    {
        None if is_bare => label::by_count(table, &columns, &loader.shape, is_labelled)?,
        None if table.header.is_none() && !loader.is_free() && label::has_no_candidates(table, &columns) => {
            label::by_count(table, &columns, &loader.shape, true)?
        }
        None => Some(label::by_contents(table, &columns, notes)?),
        found => found,
    };
    columns.retain(|&column| Some(column) != label);
    if is_bare {
        columns = features::with_numbers(table, columns, notes);
    }
    ensure!(!columns.is_empty(), Data, "there are no values beside the label");
    if are_pixels && let [_, height, width] = loader.shape[..] {
        let count = columns.len();
        let advice = "for a table, leave out --model";
        ensure!(
            count >= height.min(MIN_SIDE) * width.min(MIN_SIDE),
            Shape,
            "the model takes images, and {count} columns are too few for one; {advice}"
        );
    }
    let are_numbered = features::sort_numbered(table, &mut columns, notes);
    let features =
        if is_bare { features::strict(table, &columns) } else { features::decide(table, columns, loader, notes)? };
    label.map_or(Ok(()), |label| features::note_giveaways(table, &features, label, notes))?;

    let columns = Located { features: features.iter().map(|feature| feature.place.column).collect(), label };
    let used = HashSet::<usize>::from_iter(columns.features.iter().copied().chain(label));
    let unused =
        (0..table.width).filter(|column| !used.contains(column)).filter_map(|column| table.column_name(column));
    let layout = Layout {
        features,
        label: label.map(|label| features::place(table, label)),
        unused: unused.filter(|name| !name.is_empty()).map(String::from).collect(),
        width: table.width,
    };
    Ok(Reading { layout, columns, are_pixels, is_anonymous: are_pixels && (are_numbered || table.header.is_none()) })
}

/// The classes in a column. The rows that have none leave the table.
fn labels(
    table: &mut Table,
    column: usize,
    are_images: bool,
    loader: &Loader,
    notes: &mut Vec<String>,
) -> Result<Labels> {
    let title = table.title(column);
    let unlabelled: Vec<usize> = table.rows.iter().filter(|row| is_gap(row.cell(column))).map(|row| row.line).collect();
    table.rows.retain(|row| !is_gap(row.cell(column)));
    ensure!(!table.rows.is_empty(), Data, "no row has a label in {title}; {OPTION}");
    if !unlabelled.is_empty() {
        notes.push(format!(
            "{} rows have no label and are left out: lines {}",
            unlabelled.len(),
            listed(&unlabelled, 8)
        ));
    }
    let cells: Vec<&str> = table.column(column).collect();
    let numbers: Vec<f64> = cells.iter().copied().filter_map(number).collect();
    let is_training = loader.purpose == Purpose::Training;
    if numbers.len() < cells.len() {
        let mut counts = HashMap::<&str, usize>::new();
        cells.iter().for_each(|cell| *counts.entry(cell).or_default() += 1);
        // A class such as 5+ recurs, and a slip of the hand does not.
        let is_slip = |cell: &str| number(cell).is_none() && counts[cell] == 1;
        let is_numeric = is_training && 2 * numbers.len() >= cells.len();
        if let Some(row) = table.rows.iter().filter(|_| is_numeric).find(|row| is_slip(row.cell(column))) {
            return Err(error!(
                Data,
                "line {}: label {:.40?} is not a number, as most others are",
                row.line,
                row.cell(column)
            ));
        }
        let names_rows = is_training && cells.len() > 10 && 10 * counts.len() > 9 * cells.len();
        ensure!(
            !names_rows,
            Data,
            "{title} has a different word in nearly every row, so it holds no classes; {OPTION}"
        );
        return Labels::of_words(&cells, notes);
    }
    if is_training {
        let counts_rows = numbers.len() > 20 && numbers.windows(2).all(|pair| pair[0] + 1.0 == pair[1]);
        ensure!(!counts_rows, Data, "{title} only numbers the rows, so it holds no labels; {OPTION}");
        check_not_regression(&numbers, are_images).map_err(|error| error.context(format!("the label is {title}")))?;
    }
    let is_compact = is_training && loader.is_free() && !are_images;
    check_strays(&numbers, is_compact, loader, |at| format!("line {}", table.rows[at].line))?;
    Labels::of_numbers(&numbers, is_compact)
}

fn samples(mut table: Table, reading: &Reading, loader: &Loader, notes: &mut Vec<String>) -> Result<Split> {
    let features = &reading.layout.features;
    let columns = &reading.columns.features;
    let lines: Vec<usize> = table.rows.iter().map(|row| row.line).collect();
    let name = table.name.clone();
    let is_free = loader.is_free() && !reading.are_pixels;
    let may_be_bytes = !is_free && features.iter().all(|feature| feature.words.is_empty());
    let is_kept = !reading.are_pixels && loader.purpose != Purpose::Prediction;
    let levels = (may_be_bytes && !is_kept).then(|| row::take_levels(&mut table.rows, columns)).flatten();
    let levels = levels.map(|levels| Values::from(levels).with_shape([lines.len(), columns.len()]));
    let rows = Rows { places: (0..lines.len() as u32).collect(), table: Arc::new(table), label: reading.columns.label };

    let values = match levels.or_else(|| may_be_bytes.then(|| rows.bytes(columns))?) {
        Some(bytes) => bytes,
        None => {
            let floats = rows.floats(features, columns, notes)?;
            let must_be_bytes = loader.shape.len() == 3 && loader.known.scaling.is_none() && loader.pixel_max.is_none();
            if reading.are_pixels && must_be_bytes {
                rows.check_pixels(columns)?;
            }
            floats
        }
    };
    let mut inputs = if is_free { values.into_column()? } else { arrange(values, loader, notes)? };
    if is_kept {
        inputs = rows.keyed(inputs, features, columns);
    }
    let split = Split::new(inputs, move |index| format!("{name}:{}", lines[index])).holding(Numbers::Written);
    Ok(Split { rows: is_kept.then_some(rows), ..split })
}
