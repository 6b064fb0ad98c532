//! Deciding what each column of a table is, when there is no model's description to go by.

use std::collections::{HashMap, HashSet};

use tare_core::{Result, error};

use super::cell::{is_dressed_number, is_missing_number, number, quantity, word};
use super::header::{LABEL_NAMES, stem};
use super::text::{SAMPLE, Table};
use crate::data::description::Feature;
use crate::data::formats::arrange::looks_like_pixels;
use crate::data::{Loader, Reader, listed};

/// A column with more different values than this, most of them in one row alone, names the rows.
const FEW: usize = 12;
/// Of a column with more words than this, the commonest count.
const MAX_WORDS: usize = 256;

/// Whether the first rows hold images for `loader`'s model, with at most a label and some text besides.
pub fn are_pixels(table: &Table, columns: &[usize], loader: &Loader) -> bool {
    let rows = &table.rows[..table.rows.len().min(SAMPLE)];
    let mut numeric = columns.to_vec();
    numeric.retain(|&column| !table.is_called(column, &LABEL_NAMES));
    numeric.retain(|&column| rows.iter().any(|row| number(row.cell(column)).is_some()));
    let [_, inner @ .., _] = &numeric[..] else { return false };
    let names = inner.iter().map(|&column| table.column_name(column).unwrap_or_default());
    let stems: HashSet<String> = names.clone().map(stem).collect();
    let names_pixels = |stem: &String| matches!(&**stem, "" | "p") || stem.starts_with("px") || stem.starts_with("pix");
    // `1x1`, `1x2`, ... give a row and a column.
    let is_grid = names.clone().all(|name| name.starts_with(char::is_numeric));
    let could_be = inner.len() > 250 && stems.len() <= 3 || is_grid || stems.iter().all(names_pixels);
    let values =
        || rows.iter().flat_map(|row| inner.iter().map(|&column| number(row.cell(column)).unwrap_or(f64::NAN)));
    could_be && [numeric.len(), numeric.len() - 1].into_iter().any(|count| looks_like_pixels(count, values(), loader))
}

/// Columns named `pixel0`, `pixel1`, ... go by their numbers, since sorting them as text is an easy accident. It tells
/// whether they are named so.
pub fn sort_numbered(table: &Table, columns: &mut [usize], notes: &mut Vec<String>) -> bool {
    let Some(header) = &table.header else { return false };
    let stem = |column: usize| header[column].trim_end_matches(|c: char| c.is_ascii_digit());
    let count = |&column: &usize| header[column][stem(column).len()..].parse::<usize>().ok();
    let are_numbered = columns.iter().all(|column| stem(*column) == stem(columns[0]) && count(column).is_some());
    if are_numbered && !columns.is_sorted_by_key(count) {
        notes.push("the columns are put in the order of the numbers in their names".into());
        columns.sort_by_key(count);
    }
    are_numbered
}

/// Of named columns, those that hold any number, and those with only gaps whose names count them among the others.
pub fn with_numbers(table: &Table, mut columns: Vec<usize>, notes: &mut Vec<String>) -> Vec<usize> {
    let Some(header) = &table.header else { return columns };
    let has_numbers = |&column: &usize| table.column(column).any(|cell| number(cell).is_some());
    let kinds: HashSet<String> = columns.iter().copied().filter(has_numbers).map(|at| stem(&header[at])).collect();
    columns.retain(|&column| {
        let is_gap = kinds.contains(&stem(&header[column])) && table.column(column).all(is_missing_number);
        let is_text = !has_numbers(&column) && !is_gap;
        notes.extend(is_text.then(|| format!("{} holds no numbers and is left out", table.title(column))));
        !is_text
    });
    columns
}

/// A column of numbers. Without a `fill`, it may have no gaps.
pub fn numeric(table: &Table, column: usize, fill: Option<f32>) -> Feature {
    Feature { place: table.place(column), fill, words: Vec::new() }
}

/// The features of a table to train on. Their gaps are filled with 0 until the training rows are known.
pub fn decide(table: &Table, columns: Vec<usize>, reader: &mut Reader) -> Result<Vec<Feature>> {
    let mut own = Vec::new();
    let mut features = Vec::new();
    let strays = table.count(table.rows.iter(), |cell| quantity(cell).is_none() && !is_missing_number(cell));
    for &column in &columns {
        let feature = match strays[column] {
            0 if table.column(column).all(is_missing_number) => Err("is empty"),
            0 if !reader.must_fit && is_serial(table, column) => Err("only numbers the rows"),
            0 => Ok(numeric(table, column, Some(0.0))),
            _ => mixed_feature(table, column),
        };
        match feature {
            Ok(feature) => features.push(feature),
            Err(reason) => own.push(format!("{} {reason} and is left out", table.title(column))),
        }
    }
    let inputs: usize = features.iter().map(Feature::inputs).sum();
    let wanted: usize = reader.shape.iter().product();
    if !reader.must_fit || inputs == wanted {
        reader.notes.extend(own);
        return Ok(features);
    }
    // A model that was written for the numbers alone.
    let columns = with_numbers(table, columns, &mut reader.notes);
    if columns.len() == wanted {
        return Ok(columns.into_iter().map(|column| numeric(table, column, Some(0.0))).collect());
    }
    let part = |feature: &Feature| match feature.inputs() {
        1 => feature.place.to_string(),
        inputs => format!("{} ({inputs} words)", feature.place),
    };
    let parts = listed(features.iter().map(part), 30);
    let shape = &reader.shape;
    let advice =
        format!("give the model input = [{inputs}], leave columns out (--ignore-column), or leave out --model");
    Err(error!(
        Shape,
        "the rows have {inputs} values beside the label, but the model takes {shape:?}: {parts}; {advice}"
    ))
}

/// What a column that has cells other than numbers is, or why it is of no use.
fn mixed_feature(table: &Table, column: usize) -> Result<Feature, &'static str> {
    let filled: Vec<&str> = table.column(column).filter(|cell| !is_missing_number(cell)).collect();
    let strays = filled.iter().filter(|cell| quantity(cell).is_none()).count();
    let mut counts = HashMap::<String, usize>::new();
    table.filled(column).for_each(|cell| *counts.entry(word(cell)).or_default() += 1);
    // Codes such as 0, 1, 2 and 3+ are words. Other words among numbers are mistakes, which encoding will point to.
    let are_codes = counts.len() <= FEW && strays > 2 && 2 * counts.len() <= filled.len();
    let is_word = |cell: &str| quantity(cell).is_none() && !is_dressed_number(cell);
    let words = filled.iter().filter(|cell| is_word(cell)).count();
    let are_varied = counts.keys().filter(|cell| is_word(cell)).count() > FEW && 10 * words > filled.len();
    if 2 * words <= filled.len() && !are_codes && !are_varied {
        return Ok(numeric(table, column, Some(0.0)));
    }
    if counts.len() == filled.len() && filled.len() > 3 || counts.len() > FEW && 2 * counts.len() > filled.len() {
        return Err("has a different word in most rows");
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by(|(a, a_count), (b, b_count)| b_count.cmp(a_count).then(a.cmp(b)));
    let mut words: Vec<String> = counts.into_iter().take(MAX_WORDS).map(|(word, _)| word).collect();
    words.sort();
    Ok(Feature { place: table.place(column), fill: None, words })
}

/// Whether a column counts the rows, or has a name such as `CustomerId` and another number in each.
fn is_serial(table: &Table, column: usize) -> bool {
    let numbers: Vec<f64> =
        table.column(column).map_while(|cell| number(cell).filter(|number| number.fract() == 0.0)).collect();
    if numbers.len() < table.rows.len().max(20) {
        return false;
    }
    let name = table.column_name(column).unwrap_or_default();
    let is_named_so = ["Id", "ID", "_id", " id"].iter().any(|ending| name.ends_with(ending));
    let counts_up = numbers[0] <= 1.0 && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
    counts_up || is_named_so && HashSet::<&str>::from_iter(table.column(column)).len() == numbers.len()
}

/// Points out a column of words that says just what the label says, such as the names beside a column of numbers.
pub fn note_giveaways(table: &Table, features: &[Feature], label: usize, notes: &mut Vec<String>) {
    let classes = HashSet::<&str>::from_iter(table.column(label)).len();
    for feature in features.iter().filter(|feature| feature.words.len() == classes && table.rows.len() > 5 * classes) {
        let column = feature.place.column;
        if HashSet::<(&str, &str)>::from_iter(table.column(column).zip(table.column(label))).len() == classes {
            let advice = "if it is not an input, leave it out (--ignore-column)";
            notes.push(format!("warning: {} gives the label away; {advice}", table.title(column)));
        }
    }
}
