//! Pixel CSV: one sample a row, with or without a label.

mod text;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use rayon::prelude::*;
use tare_core::{Error, Result, ensure, error};

use self::text::{INDEX_NAMES, LABEL_NAMES, Row, Table, number};
use super::array::{arrange, as_label};
use crate::data::{Column, Dataset, Loader, Numbers, Split, Values, resize};

const OPTION: &str = "set the label column (--label-column NAME, NUMBER, first or last)";

/// The columns that are more than row numbers or padding.
fn data_columns(table: &Table, notes: &mut Vec<String>) -> Vec<usize> {
    let name = |index: usize| table.header.as_ref().map(|names| &*names[index]);
    let padding = table.rows.iter().map(|row| row.cells().take_while(|cell| cell.is_empty()).count()).min();
    let (indices, data): (Vec<_>, _) = (padding.unwrap_or(0)..table.width)
        .partition(|&index| name(index).is_some_and(|name| INDEX_NAMES.contains(&name)));
    notes.extend(indices.iter().map(|index| format!("column {} is taken to number the rows", index + 1)));
    data
}

/// Finds the label among `columns`: as the user says, by its name, or from the count of values that the model takes.
fn label_column(table: &Table, columns: &[usize], loader: &Loader, training: bool) -> Result<Option<usize>> {
    let (&first, &last) = columns.first().zip(columns.last()).ok_or_else(|| error!(Data, "there are no values"))?;
    let header = table.header.as_deref().unwrap_or_default();
    if let Some(choice) = &loader.label_column {
        let name = choice.trim().to_lowercase();
        let counted = name.parse::<usize>().ok().filter(|n| (1..=table.width).contains(n)).map(|n| n - 1);
        let end = [("first", first), ("last", last)].into_iter().find(|(end, _)| *end == name).map(|(_, index)| index);
        let named = header.iter().position(|other| *other == name);
        let clash = named.zip(counted).is_some_and(|(named, counted)| named != counted);
        ensure!(!clash, Data, "'{choice}' is one column's name and another's number; say first or last");
        let found = named.or(counted).or(end);
        return found.map(Some).ok_or_else(|| error!(Data, "none of the {} columns is '{choice}'", table.width));
    }
    let (usual, weak) = LABEL_NAMES.split_at(LABEL_NAMES.len() - 1);
    for names in [usual, weak] {
        match (0..header.len()).filter(|&index| names.contains(&&*header[index])).collect::<Vec<_>>()[..] {
            [] => {}
            [index] => return Ok(Some(index)),
            [a, b, ..] => return Err(error!(Data, "'{}' or '{}' could be the label; {OPTION}", header[a], header[b])),
        }
    }

    let (count, shape) = (columns.len(), &loader.shape);
    let values: usize = shape.iter().product();
    let is_image = |count| shape.len() == 3 && resize::as_image(&[count]).is_some();
    if count == values || count != values + 1 && is_image(count) && !(training && is_image(count - 1)) {
        return Ok(None);
    }
    let fits = count == values + 1 || is_image(count - 1);
    ensure!(fits, Shape, "the rows have {count} values, but the model takes {shape:?}: {values} and a label");

    // One end is the label. A header tells which when only one end's name is unlike `pixel1`, `pixel2`, ...
    let stem = |index: usize| header.get(index).map(|name| name.replace(|c: char| c.is_ascii_digit(), ""));
    let [first_differs, last_differs] = [first, last].map(|end| stem(end) != stem(columns[count / 2]));
    if count > 2 && first_differs != last_differs {
        return Ok(Some(if first_differs { first } else { last }));
    }
    let [firsts, lasts] = [first, last].map(|end| BTreeSet::from_iter(table.column(end)));
    let is_text = |cells: &BTreeSet<&str>| cells.iter().all(|cell| number(cell).is_none());
    if is_text(&firsts) != is_text(&lasts) {
        return Ok(Some(if is_text(&firsts) { first } else { last }));
    }
    // The first column is the convention, unless it looks like a pixel and the last looks like a class.
    let below = |cells: &BTreeSet<&str>, limit| {
        cells.iter().filter_map(|cell| number(cell)).all(|value| as_label(value).is_some_and(|label| label < limit))
    };
    let first_is_pixel = !below(&firsts, 100) || below(&firsts, 1);
    let could_be_last = lasts.len() > 1 && below(&lasts, 100);
    let seems_last = could_be_last && first_is_pixel;
    ensure!(!seems_last, Data, "the label is expected first, but the last column looks more like it; {OPTION}");
    // The convention is one of pixel files. Other tables have the label last at least as often.
    ensure!(!could_be_last || shape.len() == 3, Data, "the first or the last column could be the label; {OPTION}");
    Ok(Some(first))
}

/// For each column, its place in a sample. Columns named `pixel0`, `pixel1`, ... go by their numbers, since sorting
/// them as text is an easy accident.
fn places(table: &Table, mut columns: Vec<usize>, notes: &mut Vec<String>) -> Vec<Option<usize>> {
    if let Some(header) = &table.header {
        let first_row: Vec<&str> = table.rows[0].cells().collect();
        columns.retain(|&index| {
            let is_text = |cell: &&str| number(cell).is_none();
            let remark = is_text(&first_row[index]) && table.column(index).iter().all(is_text);
            notes.extend(remark.then(|| format!("the column '{}' holds no numbers and is left out", header[index])));
            !remark
        });
        let stem = |index: usize| header[index].trim_end_matches(|c: char| c.is_ascii_digit());
        let count = |&index: &usize| header[index][stem(index).len()..].parse::<usize>().ok();
        let numbered = columns.iter().all(|index| stem(*index) == stem(columns[0]) && count(index).is_some());
        if numbered && !columns.is_sorted_by_key(count) {
            notes.push("the columns are put in the order of the numbers in their names".into());
            columns.sort_by_key(count);
        }
    }
    let mut places = vec![None; table.width];
    columns.into_iter().enumerate().for_each(|(place, index)| places[index] = Some(place));
    places
}

/// A cell with its line and column, counted from 1.
type Cell<'a> = (usize, usize, &'a str);

/// Converts the cells that have [`places`], or gives the first that `convert` refuses.
fn convert<'a, T: Copy + Default + Send>(
    table: &Table<'a>,
    places: &[Option<usize>],
    convert: impl Fn(&str) -> Option<T> + Sync,
) -> Result<Vec<T>, Cell<'a>> {
    let count = places.iter().flatten().count();
    let mut values = vec![T::default(); table.rows.len() * count];
    let fill = |(row, out): (&Row<'a>, &mut [T])| {
        for ((column, cell), place) in (1..).zip(row.cells()).zip(places) {
            if let &Some(place) = place {
                out[place] = convert(cell).ok_or((row.line, column, cell))?;
            }
        }
        Ok(())
    };
    let rows = table.rows.par_iter().zip(values.par_chunks_mut(count));
    rows.map(fill).find_map_first(Result::err).map_or(Ok(values), Err)
}

/// Whole numbers from 0 to 255 are pixels, however they are spelled. Anything else is taken as it is.
fn values(table: &Table, places: &[Option<usize>], is_image: bool) -> Result<Values> {
    let fault =
        |(line, column, cell): Cell, problem| error!(Data, "line {line}, column {column}: {cell:.40?} {problem}");
    let find = |test: fn(&str) -> bool| convert(table, places, |cell| (!test(cell)).then_some(())).err();

    let pixel = |cell: &str| cell.parse().ok().or_else(|| u8::try_from(as_label(number(cell)?)?).ok());
    let not_pixel = match convert(table, places, pixel) {
        // Nothing but 0.0 and 1.0 has been scaled already.
        Ok(pixels) if pixels.iter().all(|&level| level <= 1) && find(|cell| cell.contains(['.', ','])).is_some() => {
            None
        }
        Ok(pixels) => return Ok(pixels.into()),
        Err(place) => Some(place),
    };
    let floats = convert(table, places, |cell| Some(number(cell)? as f32).filter(|value| value.is_finite()));
    let floats = floats.map_err(|place| fault(place, "is not a number"))?;
    let has_decimal_comma = || find(|cell| cell.contains(',') && !may_be_thousands(cell)).is_some();
    if let Some(cell) = find(may_be_thousands).filter(|_| !has_decimal_comma()) {
        let problem = "could have a decimal comma or a thousands separator; write it with a point or neither";
        return Err(fault(cell, problem));
    }
    if let Some(place) = not_pixel.filter(|_| is_image && floats.iter().all(|value| value.fract() == 0.0)) {
        return Err(fault(place, "is outside a pixel's range of 0 to 255"));
    }
    Ok(floats.into())
}

/// Whether a number reads like `1,234`.
fn may_be_thousands(cell: &str) -> bool {
    let parts = cell.trim_start_matches(['-', '+']).split_once(',');
    parts.is_some_and(|(whole, rest)| whole.len() <= 3 && !whole.starts_with('0') && rest.len() == 3)
}

/// Numbers are labels as they are. Words are the names of classes, which are numbered in sorted order.
fn labels(table: &Table, column: usize, notes: &mut Vec<String>) -> Result<(Column, Option<Vec<String>>)> {
    let cells = table.column(column);
    let numeric = 2 * cells.iter().filter_map(|cell| number(cell)).count() >= cells.len();
    let names: Vec<&str> = if numeric { Vec::new() } else { BTreeSet::from_iter(cells.clone()).into_iter().collect() };
    let label = |(cell, row): (&&str, &Row)| {
        let (label, rule) = match numeric {
            true => (number(cell).and_then(as_label), "is out of range: a class is 0, 1, 2, ..."),
            false => (names.binary_search(cell).ok().filter(|_| !cell.is_empty()).map(|at| at as u32), "is empty"),
        };
        label.ok_or_else(|| error!(Data, "line {}: label {cell:.40?} {rule}", row.line))
    };
    let labels = cells.iter().zip(&table.rows).map(label).collect::<Result<Vec<_>>>()?;
    let counts_rows = labels.len() > 20 && labels.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
    ensure!(!counts_rows, Data, "column {} only numbers the rows, so it holds no labels; {OPTION}", column + 1);
    let mut counts = vec![0; names.len()];
    labels.iter().filter(|_| !numeric).for_each(|&label| counts[label as usize] += 1);
    if let Some((rows, name)) = counts.iter().zip(&names).min() {
        let all = names.len();
        notes.push(format!("each spelling of a label is a class: {all} in all, the rarest {name:?} in {rows} rows"));
    }
    Ok((Column::labels(&labels)?, (!numeric).then(|| names.into_iter().map(String::from).collect())))
}

/// The samples, with labels and perhaps class names only when `training`.
type Samples = (Split, Option<Vec<String>>);

fn parse(file: Vec<u8>, name: String, loader: &Loader, training: bool, notes: &mut Vec<String>) -> Result<Samples> {
    let text = text::decode(file)?;
    let table = Table::parse(&text, notes)?;
    let columns = data_columns(&table, notes);
    let (label, width) = (label_column(&table, &columns, loader, training)?, columns.len());
    ensure!(label.is_some() || !training, Data, "the {width} columns are all inputs, with no label; {OPTION}");
    let places = places(&table, columns.into_iter().filter(|&index| Some(index) != label).collect(), notes);
    let count = places.iter().flatten().count();
    ensure!(count > 0, Data, "there are no values beside the label");
    let values = values(&table, &places, loader.shape.len() == 3)?.with_shape([table.rows.len(), count]);
    let lines: Vec<usize> = table.rows.iter().map(|row| row.line).collect();
    let split = Split::new(arrange(values, loader, notes)?, move |index| format!("{name}:{}", lines[index]))
        .holding(Numbers::Written);
    let Some(column) = label.filter(|_| training) else { return Ok((split, None)) };
    let (labels, names) = labels(&table, column, notes)?;
    Ok((split.with_targets(labels)?, names))
}

pub fn read(path: &Path, loader: &Loader, training: bool, notes: &mut Vec<String>) -> Result<Samples> {
    let (file, name, mut own) = (fs::read(path).map_err(|cause| Error::io(path, cause))?, path.display(), Vec::new());
    let samples = parse(file, name.to_string(), loader, training, &mut own).map_err(|error| error.context(&name))?;
    notes.extend(own.iter().map(|note| format!("{name}: {note}")));
    Ok(samples)
}

pub fn open(path: &Path, loader: &Loader) -> Result<Dataset> {
    let mut notes = Vec::new();
    let (split, names) = read(path, loader, true, &mut notes)?;
    Ok(Dataset::from_splits(split, None, names)?.with_notes(notes))
}
