//! How the labels in any file become classes.

use std::collections::{BTreeSet, HashMap};

use tare_core::{Result, ensure, error};

use crate::data::{Column, Dataset, Loader, Split, distinct_names, finder, folded, quoted};

pub const REGRESSION: &str =
    "use the library, where `Dataset::new` takes f32 targets for regression (examples/regression.rs)";
/// More different numbers than this are classes only if they count from the start, or if each has many samples.
const SEVERAL: usize = 20;

/// Each sample's class.
pub struct Labels {
    pub column: Column,
    /// Absent where the labels are bare numbers that count the classes.
    pub names: Option<Vec<String>>,
}

/// `value` as a class label, if it is a whole number that can be one.
pub fn as_label(value: f64) -> Option<u32> {
    (f64::from(value as u32) == value).then_some(value as u32)
}

/// Whether `distinct` numbers run from 0 or 1 with few gaps.
pub fn counts_from_the_start(distinct: &[f64]) -> bool {
    distinct.iter().all(|&value| as_label(value).is_some_and(|label| 9 * label as usize <= 10 * distinct.len()))
}

fn distinct(values: &[f64]) -> Vec<f64> {
    // Adding zero leaves one zero of the two.
    let mut distinct: Vec<f64> = values.iter().map(|value| value + 0.0).collect();
    distinct.sort_by(f64::total_cmp);
    distinct.dedup();
    distinct
}

/// Refuses to train on numbers that measure something rather than tell classes apart. With `has_room`, the model was
/// made for whole numbers this large, which settles it.
pub fn check_not_regression(values: &[f64], has_room: bool, loader: &Loader) -> Result<()> {
    if !loader.is_training() {
        return Ok(());
    }
    let distinct = distinct(values);
    let count = distinct.len();
    let rows = values.len();
    let is_regression = match distinct.iter().all(|value| value.fract() == 0.0) {
        true => !has_room && count > SEVERAL && rows < SEVERAL * count && !counts_from_the_start(&distinct),
        false => count > SEVERAL || 2 * count > rows,
    };
    ensure!(
        !is_regression,
        Data,
        "it has {count} different values in {rows} rows, which looks like regression, and the command line only \
         classifies; {REGRESSION}. If they are classes, number them from 0 or write them as words"
    );
    Ok(())
}

/// Refuses a label that lies far beyond the others and the model's classes, if it is rare or would make a vast model.
/// `is_compact` is as in [`Labels::of_numbers`], and `name` tells where a sample is.
pub fn check_strays(values: &[f64], is_compact: bool, loader: &Loader, name: impl Fn(usize) -> String) -> Result<()> {
    /// Classes that count from 0 have no gap that ends past this.
    const VAST: f64 = 65536.0;
    /// Among fewer samples, any label is rare.
    const ENOUGH: usize = 10;
    let known = &loader.known.classes;
    let count = known.names.len();
    let numbers = (0..count).filter_map(|class| known.label(class).parse().ok()).map(f64::abs);
    let known_top = numbers.fold(count as f64, f64::max);
    let may_be_rare = values.len() >= ENOUGH && (loader.is_training() || count > 0);
    let are_places = !is_compact && values.iter().all(|&value| as_label(value).is_some());
    let mut sizes: Vec<f64> = values.iter().map(|value| value.abs()).collect();
    sizes.sort_by(f64::total_cmp);
    let is_stray = |&place: &usize| {
        let below = sizes[..place].last().map_or(known_top, |below| below.max(known_top));
        let is_rare = may_be_rare && sizes.len() - place <= 1 + sizes.len() / 1000;
        sizes[place] > 10.0 * below + 100.0 && (is_rare || are_places && sizes[place] >= VAST)
    };
    let Some(place) = (0..sizes.len()).find(is_stray) else { return Ok(()) };
    let at = values.iter().position(|value| value.abs() >= sizes[place]).unwrap_or(0);
    let others =
        sizes[..place].last().map(|below| format!(": {place} of the {} labels are at most {below}", sizes.len()));
    let advice = "mend it, or if it is a class, number the classes from 0 or write them as words";
    Err(error!(Data, "{}: label {} is out of range{}; {advice}", name(at), values[at], others.unwrap_or_default()))
}

impl Labels {
    /// The samples of `split` with these labels.
    pub fn dataset(self, split: Split) -> Result<Dataset> {
        Dataset::from_split(split.with_targets(self.column)?, self.names)
    }

    /// Whole numbers from 0 count the classes, unless `is_compact` and some below the largest are unused. Then, as with
    /// any other numbers, each names a class.
    pub fn of_numbers(values: &[f64], is_compact: bool) -> Result<Self> {
        let distinct = distinct(values);
        let has_holes = distinct.last().is_some_and(|&largest| largest + 1.0 != distinct.len() as f64);
        let labels: Option<Vec<u32>> = values.iter().map(|&value| as_label(value)).collect();
        if let Some(labels) = labels.filter(|_| !(is_compact && has_holes)) {
            return Ok(Self { column: Column::labels(labels)?, names: None });
        }
        let labels = values.iter().map(|value| distinct.partition_point(|other| other < value) as u32).collect();
        Ok(Self { column: Column::labels(labels)?, names: Some(distinct.iter().map(f64::to_string).collect()) })
    }

    /// Each spelling is a class, unless it only writes an accent in another way. The classes are in sorted order.
    pub fn of_words(words: &[&str], notes: &mut Vec<String>) -> Result<Self> {
        let names = distinct_names(BTreeSet::from_iter(words.iter().copied()));
        let mut spellings = HashMap::new();
        for name in names.iter().map(String::as_str) {
            if let Some(other) = spellings.insert(folded(name), name) {
                let [other, name] = [other, name].map(quoted);
                notes.push(format!("warning: each spelling of a label is a class, so {other} and {name} are two"));
            }
        }
        let labels = words.iter().copied().map(finder(&[&names]));
        let labels = labels.map(|label| label.expect("each word has a class") as u32).collect();
        Ok(Self { column: Column::labels(labels)?, names: Some(names) })
    }
}
