//! Whether a table's first row names its columns, and what the names tell.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::cell::{is_missing_number, number, quantity};
use super::row::Row;
use super::text::SAMPLE;
use crate::data::formats::images::decode::has_image_name;
use crate::data::{Reader, folded};

/// Names that mark the label's column.
pub const LABEL_NAMES: [&str; 6] = ["label", "labels", "class", "target", "digit", "class_id"];
/// Names that a feature has about as often as a label does.
pub const WEAK_LABEL_NAMES: [&str; 2] = ["category", "y"];
/// Names of columns that only number the rows.
pub const INDEX_NAMES: [&str; 7] = ["", "id", "imageid", "image_id", "index", "row", "unnamed: 0"];

pub fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// A name without its digits: `pixel` for `pixel12`.
pub fn stem(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "").to_lowercase()
}

/// Removes the header from `rows`, if they have one.
pub fn take(rows: &mut Vec<Row>, width: usize, reader: &mut Reader) -> Option<Vec<String>> {
    let (first, body) = rows.split_first()?;
    let body = &body[..body.len().min(SAMPLE)];
    let known = reader.loader.known.table.iter().flat_map(|layout| &layout.features);
    let names = known.clone().filter_map(|feature| feature.place.name.as_deref());
    let names: HashSet<String> = names.map(folded).collect();
    // A row that counts upwards is a sample to a model whose columns have other names.
    let may_count = names.is_empty() || first.cells().any(|cell| names.contains(cell));
    if may_count && counts_columns(first, body) {
        if first.cells().all(|cell| number(cell).is_some()) {
            reader.notes.push(format!("line {} only counts upwards, so it is taken as the header", first.line));
        }
    } else if !names_columns(first, body, [names, known.flat_map(|feature| feature.words.clone()).collect()]) {
        return None;
    }
    let header = rows.remove(0);
    let written = HashSet::<&str>::from_iter(header.cells());
    let mut copies = HashMap::new();
    // A repeated name gets a number, but none that would make it another column's.
    let name = |column| {
        let name = header.cell(column);
        let numbered = |copy| if copy == 0 || name.is_empty() { name.to_owned() } else { format!("{name}.{copy}") };
        let mut unused = copies.entry(name).or_insert(0..).map(numbered);
        unused.find(|new| new == name || !written.contains(&**new)).unwrap_or_default()
    };
    Some((0..width).map(name).collect())
}

/// Whether `first` holds the columns' numbers, which is what pandas writes for columns without names.
fn counts_columns(first: &Row, body: &[Row]) -> bool {
    let numbers: Vec<f64> = first.cells().filter_map(number).collect();
    let counts = numbers.len() > 1 && numbers[0] <= 1.0 && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
    let is_known =
        |cell: &str| [&LABEL_NAMES[..], &WEAK_LABEL_NAMES, &INDEX_NAMES[1..]].iter().any(|names| is_among(cell, names));
    let has_index = first.cell(0).is_empty() && body.iter().all(|row| !row.cell(0).is_empty()) && !body.is_empty();
    let has_point = |row: &Row| row.cells().any(|cell| cell.contains(['.', ',']));
    let is_unlike_body =
        numbers.len() > 2 && numbers[0] == 0.0 && !has_point(first) && body.len() > 5 && body.iter().all(has_point);
    counts && (numbers.len() > 16 || first.cells().any(is_known) || has_index || is_unlike_body)
}

/// Whether `first` has words where the rows below it do not. `known` holds, in lower case, the names of the columns
/// that a model was trained with, and the words that their cells held.
fn names_columns(first: &Row, body: &[Row], known: [HashSet<String>; 2]) -> bool {
    let is_word = |cell: &str| quantity(cell).is_none() && !is_missing_number(cell);
    let cells: Vec<(usize, &str)> = first.cells().enumerate().filter(|(_, cell)| !is_missing_number(cell)).collect();
    let words: Vec<String> = first.cells().filter(|cell| is_word(cell)).map(folded).collect();
    let [named, worded] = known.map(|known| words.iter().filter(|&word| known.contains(word)).count());
    if named != worded {
        return named > worded;
    }
    if cells.iter().any(|(_, cell)| has_image_name(Path::new(cell))) {
        return false;
    }
    let recurs = |&(column, cell): &(usize, &str)| body.iter().any(|row| row.cell(column) == cell);
    if cells.iter().any(|cell| is_among(cell.1, &LABEL_NAMES) && !recurs(cell)) && words.len() > 1 {
        return true;
    }
    let tops_numbers = |&&(column, _): &&(usize, &str)| {
        let numbers = body.iter().filter(|row| quantity(row.cell(column)).is_some()).count();
        numbers > body.iter().filter(|row| is_word(row.cell(column))).count()
    };
    let judged: Vec<_> = cells.iter().filter(|cell| body.is_empty() || tops_numbers(cell)).collect();
    if judged.is_empty() {
        return !cells.iter().any(recurs);
    }
    let words = judged.iter().filter(|(_, cell)| is_word(cell)).count();
    // Years and wavelengths are names too, where the label's name stands over its numbers.
    2 * words > judged.len() || judged.iter().any(|(_, cell)| is_among(cell, &LABEL_NAMES))
}
