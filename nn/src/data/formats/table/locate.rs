//! Finding the columns that a model was trained with in another table.

use std::collections::HashSet;

use tare_core::{Result, ensure, error};

use super::label::{self, OPTION};
use super::text::Table;
use crate::data::description::Layout;
use crate::data::{folded, listed};

/// Where a table has each feature of a layout, and its label if it has one.
#[derive(PartialEq)]
pub struct Located {
    pub features: Vec<usize>,
    pub label: Option<usize>,
}

/// A look for the columns of `layout` in `table`.
pub struct Search<'a> {
    pub layout: &'a Layout,
    pub table: &'a Table,
    /// The label's column, if the user has chosen it.
    pub label: Option<usize>,
    /// The columns that are to be left out.
    pub ignored: &'a [usize],
}

impl Search<'_> {
    /// By name if both have names, and otherwise by place.
    pub fn run(&self, notes: &mut Vec<String>) -> Result<Located> {
        let located = match self.table.header.as_ref().zip(self.layout.names()) {
            Some((names, wanted)) => self.by_name(names, &wanted, notes)?,
            None => self.by_place(notes)?,
        };
        let is_taken = |column: &usize| self.ignored.contains(column) || self.label == Some(*column);
        let Some(column) = located.features.iter().copied().find(is_taken) else { return Ok(located) };
        Err(error!(Data, "{} is one of the inputs that the model was trained with", self.table.title(column)))
    }

    fn by_name(&self, names: &[String], wanted: &[&str], notes: &mut Vec<String>) -> Result<Located> {
        let Self { layout, table, label, .. } = *self;
        // Two names that differ only in case must not come to one column.
        let exact = HashSet::<&str>::from_iter(wanted.iter().copied());
        let find =
            |name: &str| table.find(name).filter(|&column| names[column] == name || !exact.contains(&*names[column]));
        let Some(features) = wanted.iter().map(|name| find(name)).collect::<Option<Vec<_>>>() else {
            let has = listed(names.iter().filter(|name| !name.is_empty()), 40);
            let lacks = listed(wanted.iter().filter(|name| find(name).is_none()), 12);
            let trained = format!("the model was trained on the columns {}", listed(wanted, 40));
            return Err(error!(Data, "{trained}, but this table has {has}; it lacks {lacks}"));
        };
        let unused = HashSet::<String>::from_iter(layout.unused.iter().map(|name| folded(name)));
        let used = HashSet::<&usize>::from_iter(&features);
        let mut rest: Vec<usize> = (0..table.width).filter(|column| !used.contains(column)).collect();
        rest.retain(|&column| !table.is_index(column) && !unused.contains(&folded(&names[column])));
        let as_trained = || table.find(layout.label.as_ref()?.name.as_ref()?);
        let label = label.or_else(as_trained).or_else(|| label::by_name(table, &rest, true).ok()?);
        rest.retain(|&column| Some(column) != label);
        let rest = listed(rest.into_iter().map(|column| table.title(column)), 12);
        notes.extend((!rest.is_empty()).then(|| format!("the model has no use for {rest}")));
        Ok(Located { features, label })
    }

    fn by_place(&self, notes: &mut Vec<String>) -> Result<Located> {
        let Self { layout, table, label, ignored } = *self;
        let mut columns: Vec<usize> = (0..table.width).collect();
        columns.retain(|&column| !ignored.contains(&column) && !table.is_index(column));
        let label = label.or_else(|| label::by_name(table, &columns, false).ok()?);
        let mut readings = readings_of(layout, &columns, label);
        if readings.is_empty() {
            columns = table.data_columns(ignored);
            readings = readings_of(layout, &columns, label);
        }
        let count = columns.len();
        let inputs = layout.features.len();
        let wanted = listed(layout.features.iter().map(|feature| &feature.place), 40);
        ensure!(!readings.is_empty(), Shape, "the rows have {count} values, but the model takes {inputs}: {wanted}");
        let advice = format!("add a header, or {OPTION}");
        ensure!(readings.len() == 1, Data, "{count} columns fit the model's {wanted} in two ways; {advice}");
        if layout.names().is_some() {
            notes
                .push(format!("there is no header, so the columns are taken to be in the order of training: {wanted}"));
        } else if table.header.is_some() {
            notes.push("the model was trained on columns without names, so these are taken in their order".into());
        }
        Ok(readings.remove(0))
    }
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
