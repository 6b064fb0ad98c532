//! Finding the columns that a model was trained with in another table.

use std::collections::HashSet;

use tare_core::{Result, ensure, error};

use super::features::{is_index, is_padding};
use super::label::{self, OPTION};
use super::text::Table;
use crate::data::description::Layout;
use crate::data::listed;

/// Where a table has each feature of a layout, and its label if it has one.
#[derive(PartialEq)]
pub struct Located {
    pub features: Vec<usize>,
    pub label: Option<usize>,
}

/// By name if both have names, and otherwise by place. `label` is the user's choice, and `ignored` are to be left out.
pub fn locate(
    layout: &Layout,
    table: &Table,
    label: Option<usize>,
    ignored: &[usize],
    notes: &mut Vec<String>,
) -> Result<Located> {
    let columns: Vec<usize> = (0..table.width).filter(|column| !ignored.contains(column)).collect();
    let located = match &table.header {
        Some(names) if layout.has_names() => by_name(layout, table, names, label, notes)?,
        _ => by_place(layout, table, columns, label, notes)?,
    };
    if let Some(&column) = located.features.iter().find(|&column| ignored.contains(column) || label == Some(*column)) {
        return Err(error!(Data, "{} is one of the inputs that the model was trained with", table.title(column)));
    }
    Ok(located)
}

fn by_name(
    layout: &Layout,
    table: &Table,
    names: &[String],
    label: Option<usize>,
    notes: &mut Vec<String>,
) -> Result<Located> {
    let wanted: Vec<&str> = layout.features.iter().filter_map(|feature| feature.place.name.as_deref()).collect();
    let found: Vec<Option<usize>> = wanted.iter().map(|name| table.find(name)).collect();
    // Two names that differ only in case must not come to one column.
    let exact = HashSet::<&str>::from_iter(wanted.iter().copied());
    let is_missing =
        |at: usize| found[at].is_none_or(|column| names[column] != wanted[at] && exact.contains(&*names[column]));
    let missing: Vec<&str> = (0..wanted.len()).filter(|&at| is_missing(at)).map(|at| wanted[at]).collect();
    ensure!(
        missing.is_empty(),
        Data,
        "the model was trained on the columns {}, but this table has {}; it lacks {}",
        listed(&wanted, 40),
        listed(names.iter().filter(|name| !name.is_empty()), 40),
        listed(missing, 12)
    );
    let features: Vec<usize> = found.into_iter().flatten().collect();
    let unused = HashSet::<String>::from_iter(layout.unused.iter().map(|name| name.to_ascii_lowercase()));
    let was_unused = |column: usize| unused.contains(&names[column].to_ascii_lowercase());
    let used = HashSet::<&usize>::from_iter(&features);
    let mut rest: Vec<usize> = (0..table.width).filter(|column| !used.contains(column)).collect();
    rest.retain(|&column| !is_index(table, column) && !was_unused(column));
    let as_trained = || table.find(layout.label.as_ref()?.name.as_ref()?);
    let label = label.or_else(as_trained).or_else(|| label::by_name(table, &rest, true).ok()?);
    rest.retain(|&column| Some(column) != label);
    if !rest.is_empty() {
        notes.push(format!("the model has no use for {}", listed(rest.iter().map(|&column| table.title(column)), 12)));
    }
    Ok(Located { features, label })
}

fn by_place(
    layout: &Layout,
    table: &Table,
    mut columns: Vec<usize>,
    label: Option<usize>,
    notes: &mut Vec<String>,
) -> Result<Located> {
    columns.retain(|&column| !is_index(table, column));
    let label = label.or_else(|| label::by_name(table, &columns, false).ok()?);
    let mut readings = readings_of(layout, &columns, label);
    if readings.is_empty() {
        columns.retain(|&column| !is_padding(table, column));
        readings = readings_of(layout, &columns, label);
    }
    let count = columns.len();
    let wanted = listed(layout.features.iter().map(|feature| &feature.place), 40);
    ensure!(
        readings.len() < 2,
        Data,
        "{count} columns fit the model's {wanted} in two ways; add a header, or {OPTION}"
    );
    let inputs = layout.features.len();
    let located = readings
        .pop()
        .ok_or_else(|| error!(Shape, "the rows have {count} values, but the model takes {inputs}: {wanted}"))?;
    if layout.has_names() {
        notes.push(format!("there is no header, so the columns are taken to be in the order of training: {wanted}"));
    } else if table.header.is_some() {
        notes.push("the model was trained on columns without names, so these are taken in their order".into());
    }
    Ok(located)
}

/// The ways in which `columns` could be those of the training file: with or without its label and its unused columns.
fn readings_of(layout: &Layout, columns: &[usize], label: Option<usize>) -> Vec<Located> {
    let label_was = layout.label.as_ref().map(|place| place.column);
    let columns: Vec<usize> = columns.iter().copied().filter(|&column| Some(column) != label).collect();
    let mut used: Vec<usize> = layout.features.iter().map(|feature| feature.place.column).chain(label_was).collect();
    used.sort_unstable();
    // A damaged description may claim any width.
    let all: Vec<usize> = (0..layout.width.min(columns.len() + 2)).collect();
    let mut readings = Vec::new();
    for (mut were, has_label) in [(all.clone(), true), (all, false), (used.clone(), true), (used, false)] {
        were.retain(|&column| has_label && label.is_none() || Some(column) != label_was);
        let now =
            |was: usize| were.binary_search(&was).ok().filter(|_| were.len() == columns.len()).map(|at| columns[at]);
        let features: Option<Vec<usize>> = layout.features.iter().map(|feature| now(feature.place.column)).collect();
        let reading = features.map(|features| Located { features, label: label.or_else(|| now(label_was?)) });
        readings.extend(reading.filter(|reading| !readings.contains(reading)));
    }
    readings
}
