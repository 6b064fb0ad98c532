//! Which column of a table holds the labels.

use std::collections::HashSet;

use tare_core::{Result, ensure, error};

use super::cell::{is_dressed_number, number};
use super::header::{LABEL_NAMES, WEAK_LABEL_NAMES, stem};
use super::text::{SAMPLE, Table};
use crate::data::formats::labels::{REGRESSION, as_label, counts_from_the_start};
use crate::data::{listed, resize};

pub const OPTION: &str = "set the label column (--label-column NAME, NUMBER, first or last)";

/// The column that a user means by a name, a number counted from 1, or `first` or `last` of `columns`.
pub fn chosen(table: &Table, columns: &[usize], choice: &str) -> Result<usize> {
    let choice = choice.trim();
    let counted = choice.parse::<usize>().ok().filter(|n| (1..=table.width).contains(n)).map(|n| n - 1);
    let named = table.find(choice);
    let clash = named.zip(counted).is_some_and(|(named, counted)| named != counted);
    ensure!(!clash, Data, "'{choice}' is one column's name and another's number; say first or last");
    let end = match &*choice.to_lowercase() {
        "first" => columns.first().copied(),
        "last" => columns.last().copied(),
        _ => None,
    };
    named.or(counted).or(end).ok_or_else(|| {
        let names = table.header.as_ref().map(|names| format!(": they are {}", listed(names, 30))).unwrap_or_default();
        error!(Data, "none of the {} columns is '{choice}'{names}", table.width)
    })
}

/// The only one of `columns` that has one of `names`.
fn called(table: &Table, columns: &[usize], names: &[&str]) -> Result<Option<usize>> {
    let mut found = columns.iter().copied().filter(|&column| table.is_called(column, names));
    let first = found.next();
    let Some((a, b)) = first.zip(found.next()) else { return Ok(first) };
    Err(error!(Data, "{} or {} could be the label; {OPTION}", table.title(a), table.title(b)))
}

/// The column whose name says that it is the label, with the weaker names only if `is_trusting`.
pub fn by_name(table: &Table, columns: &[usize], is_trusting: bool) -> Result<Option<usize>> {
    match called(table, columns, &LABEL_NAMES)? {
        None if is_trusting => called(table, columns, &WEAK_LABEL_NAMES),
        found => Ok(found),
    }
}

/// The end whose name is unlike `pixel1`, `pixel2`, ... between them, if only one is.
fn odd_end(table: &Table, columns: &[usize]) -> Option<usize> {
    let [first, inner @ .., last] = columns else { return None };
    let stem = |&column: &usize| table.column_name(column).map(stem);
    let common = stem(inner.first()?);
    let first_differs = stem(first) != common;
    let is_clear = inner.iter().all(|column| stem(column) == common) && first_differs != (stem(last) != common);
    is_clear.then_some(if first_differs { *first } else { *last })
}

/// Finds the label of rows that have one value more than the model's `shape` takes, or than a square image has.
pub fn by_count(table: &Table, columns: &[usize], shape: &[usize], is_needed: bool) -> Result<Option<usize>> {
    let count = columns.len();
    let values: usize = shape.iter().product();
    let is_image = |count| shape.len() == 3 && resize::as_image(&[count]).is_some();
    if count == values || count != values + 1 && is_image(count) && !(is_needed && is_image(count - 1)) {
        return Ok(None);
    }
    let fits = count == values + 1 || is_image(count - 1);
    let advice = "For a table to train on, leave out --model";
    ensure!(fits, Shape, "the rows have {count} values, but the model takes {shape:?}: {values} and a label. {advice}");
    if let Some(end) = odd_end(table, columns) {
        return Ok(Some(end));
    }
    let first = columns[0];
    let last = columns[count - 1];
    let is_text = |column| table.column(column).all(|cell| number(cell).is_none());
    if is_text(first) != is_text(last) {
        return Ok(Some(if is_text(first) { first } else { last }));
    }
    // The first column is the convention, unless it looks like a pixel and the last looks like a class.
    let below = |column, limit| {
        table.column(column).filter_map(number).all(|value| as_label(value).is_some_and(|label| label < limit))
    };
    let first_is_pixel = !below(first, 100) || below(first, 1);
    let could_be_last = table.column(last).any(|cell| cell != table.rows[0].cell(last)) && below(last, 100);
    let seems_last = could_be_last && first_is_pixel;
    ensure!(!seems_last, Data, "the label is expected first, but the last column looks more like it; {OPTION}");
    // The convention is one of pixel files. Other tables have the label last at least as often.
    ensure!(!could_be_last || shape.len() == 3, Data, "the first or the last column could be the label; {OPTION}");
    Ok(Some(first))
}

/// How much a column's values look like classes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Likeness {
    None,
    /// Whole numbers, more of them than classes usually are.
    Some,
    Much,
}

fn likeness(table: &Table, column: usize) -> Likeness {
    const FEW: usize = 10;
    const SEVERAL: usize = 20;
    let is_fraction = |cell| number(cell).is_some_and(|number| number.fract() != 0.0);
    if 2 * table.column(column).take(SAMPLE).filter(|cell| is_fraction(cell)).count() > SAMPLE {
        return Likeness::None;
    }
    let values = HashSet::<&str>::from_iter(table.filled(column));
    let filled = table.filled(column).count();
    let numbers: Vec<f64> = values.iter().copied().filter_map(number).collect();
    let has_units = values.len() > FEW && values.iter().all(|cell| is_dressed_number(cell)) && numbers.is_empty();
    let recur = 2 * values.len() <= filled;
    if values.len() < 2 || has_units || !recur && filled > FEW {
        Likeness::None
    } else if 2 * numbers.len() < values.len() {
        Likeness::Much
    } else if numbers.iter().any(|number| number.fract() != 0.0) {
        Likeness::None
    } else if values.len() <= FEW && (recur || counts_from_the_start(&numbers)) {
        Likeness::Much
    } else if recur && (values.len() <= SEVERAL || counts_from_the_start(&numbers)) {
        Likeness::Some
    } else {
        Likeness::None
    }
}

/// Whether nothing in `columns` looks like classes, as in a file of very few rows.
pub fn has_no_candidates(table: &Table, columns: &[usize]) -> bool {
    columns.iter().all(|&column| likeness(table, column) == Likeness::None)
}

/// Finds the label of a table by what its columns hold, or asks for it.
pub fn by_contents(table: &Table, columns: &[usize], notes: &mut Vec<String>) -> Result<usize> {
    let last = columns[columns.len() - 1];
    let rated = columns.iter().map(|&column| (column, likeness(table, column)));
    let rated: Vec<_> = rated.filter(|&(_, likeness)| likeness > Likeness::None).collect();
    let candidates: Vec<usize> = rated.iter().map(|&(column, _)| column).collect();
    if let Some(weak) = called(table, columns, &WEAK_LABEL_NAMES).ok().flatten() {
        let is_coordinate = table.find("y") == Some(weak) && table.find("x").is_some();
        if !is_coordinate && weak == last || candidates.iter().all(|&column| column == weak) {
            return Ok(weak);
        }
    }
    let only = |keep: &dyn Fn(usize, Likeness) -> bool| {
        let mut kept = rated.iter().filter(|&&(column, likeness)| keep(column, likeness));
        kept.next().filter(|_| kept.next().is_none()).map(|&(column, _)| column)
    };
    let odd = odd_end(table, columns).filter(|end| columns.len() > 3 && candidates.contains(end));
    let likeliest = only(&|column, likeness| likeness == Likeness::Much || column == last);
    // Without names, a label is at one end.
    let end = only(&|column, _| table.header.is_none() && [columns[0], last].contains(&column));
    let found = odd.or(only(&|_, _| true)).or(likeliest).or(end);
    let titles = listed(candidates.iter().map(|&column| table.title(column)), 12);
    ensure!(!candidates.is_empty(), Data, "no column looks like classes; {OPTION}, or for a quantity, {}", REGRESSION);
    let label = found.ok_or_else(|| error!(Data, "any of {titles} could be the label; {OPTION}"))?;
    let title = table.title(label);
    notes.push(format!("{title} looks most like classes, so it is taken as the label; if it is not, {OPTION}"));
    Ok(label)
}
