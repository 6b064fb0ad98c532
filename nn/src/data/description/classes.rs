//! Class names, and how the labels of other data find their places among them.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tare_core::{Result, ensure, error};

use crate::data::dataset::MAX_CLASSES;
use crate::data::{Column, Dataset, finder, folded, listed};

const COUNTED: &str = "the labels are numbers, and count the classes from 0";

/// The classes in the order of a model's outputs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Classes {
    #[serde(rename = "classes", skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// For classes that were given names, what files call each. Otherwise empty.
    labels: Vec<String>,
}

fn number(name: &str) -> Option<f64> {
    name.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// One spelling for `7`, `07` and `7.0`, and for `true` and `TRUE`.
fn plain(name: &str) -> String {
    number(name).map_or_else(|| folded(name.trim()), |number| (number + 0.0).to_string())
}

fn check_distinct(names: &[String]) -> Result<()> {
    ensure!(HashSet::<&String>::from_iter(names).len() == names.len(), Invalid, "two classes have the same name");
    Ok(())
}

impl Classes {
    pub fn named(names: Vec<String>) -> Self {
        Self { names, labels: Vec::new() }
    }

    pub fn numbered(count: usize) -> Self {
        Self::named((0..count).map(|label| label.to_string()).collect())
    }

    pub fn check(&self) -> Result<()> {
        let count = self.names.len();
        ensure!(count <= MAX_CLASSES as usize, Data, "there are more classes than the limit of {MAX_CLASSES}");
        let labels = self.labels.len();
        ensure!(labels == 0 || labels == count, Data, "there are {count} classes but {labels} labels for them");
        Ok(())
    }

    /// What files call a class.
    pub fn label(&self, class: usize) -> &str {
        self.labels.get(class).unwrap_or(&self.names[class])
    }

    /// Whether no label has to change for a model of the `known` classes: these are the same, or those with new names.
    fn agree_with(&self, known: &Self) -> bool {
        known.names.is_empty() || self.names.is_empty() || self == known || self.labels.starts_with(&known.names)
    }

    fn are_numbers(&self) -> bool {
        self.names.iter().all(|name| number(name).is_some())
    }

    /// Whether the names say no more than the places do.
    fn are_places(&self) -> bool {
        self.names.iter().enumerate().all(|(place, name)| *name == place.to_string())
    }

    /// Gives `names` to classes that are numbers, from the lowest up. Classes that count from 0 may get more.
    pub fn renamed(&self, names: Vec<String>) -> Result<Self> {
        check_distinct(&names)?;
        if names == self.names {
            return Ok(self.clone());
        }
        let present = listed(&self.names, 12);
        ensure!(self.are_numbers(), Invalid, "the classes have names already: {present}");
        let count = self.names.len();
        if self.are_places() && names.len() >= count {
            return Ok(Self { labels: Self::numbered(names.len()).names, names });
        }
        ensure!(names.len() == count, Invalid, "there are {} names for the {count} classes {present}", names.len());
        let mut order: Vec<usize> = (0..count).collect();
        order.sort_by(|&a, &b| number(&self.names[a]).unwrap_or(0.0).total_cmp(&number(&self.names[b]).unwrap_or(0.0)));
        let mut renamed = Self { names: self.names.clone(), labels: self.names.clone() };
        for (class, name) in order.into_iter().zip(names) {
            renamed.names[class] = name;
        }
        Ok(renamed)
    }

    /// The place of each of `others` among these. With `are_bare`, they are numbers that no one has named.
    fn places(&self, others: &Self, are_bare: bool) -> Vec<Option<usize>> {
        let spellings = if are_bare { [&*self.labels, &self.names] } else { [&*self.names, &self.labels] };
        let exact = finder(&spellings);
        let mut loose = HashMap::new();
        for (place, name) in spellings.into_iter().flat_map(|names| names.iter().enumerate()) {
            // A loose spelling that two classes share tells nothing.
            loose.entry(plain(name)).or_insert(Some(place)).take_if(|other| *other != place);
        }
        let are_places = self.are_places();
        let place = |(class, name): (usize, &String)| {
            let by_name = exact(name).or_else(|| *loose.get(&plain(name))?);
            by_name.or_else(|| match are_places {
                true => others.label(class).parse().ok().filter(|&place: &usize| place < MAX_CLASSES as usize),
                false => {
                    (are_bare && self.labels.is_empty() && number(self.names.get(class)?).is_none()).then_some(class)
                }
            })
        };
        others.names.iter().enumerate().map(place).collect()
    }

    /// Makes room for the class at `place` among classes that count from 0.
    fn reach(&mut self, place: usize) {
        let added = (self.names.len()..=place).map(|label| label.to_string());
        if !self.labels.is_empty() {
            self.labels.extend(added.clone());
        }
        self.names.extend(added);
    }
}

impl Dataset {
    /// Sets the classes and their order. Labels that are bare numbers index `names`. Classes that have names already,
    /// such as an image folder's, are renumbered to match, and must all be among them. Classes that are other numbers,
    /// such as −1 and 1, take the names from the lowest up.
    pub fn with_classes(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let own = &self.description.classes;
        ensure!(!own.names.is_empty(), Invalid, "the targets are not class labels, so there are no classes to name");
        let names: Vec<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        check_distinct(&names)?;
        let places: Vec<_> = own.names.iter().map(String::as_str).map(finder(&[&names])).collect();
        if self.numbered {
            let places: Vec<_> = (0..places.len()).map(|class| (class < names.len()).then_some(class)).collect();
            self.relabel(&places, Classes::default().renamed(names)?)?;
        } else if names == own.names || own.are_numbers() && places.iter().all(Option::is_none) {
            self.description.classes = own.renamed(names)?;
        } else {
            self.relabel(&places, Classes::named(names))?;
        }
        Ok(self)
    }

    /// Moves each class to its place among `classes`. A sample whose class has none is an error.
    fn relabel(&mut self, places: &[Option<usize>], classes: Classes) -> Result<()> {
        let old = std::mem::replace(&mut self.description.classes, classes.clone());
        self.numbered &= classes.are_places();
        if places.iter().enumerate().all(|(class, place)| *place == Some(class)) {
            return Ok(());
        }
        let moves = places.iter().enumerate().any(|(class, place)| place.is_some_and(|place| place != class));
        for split in self.splits_mut() {
            let Some(targets) = split.targets() else { continue };
            let relabel = |(sample, label): (usize, u32)| {
                let place = places.get(label as usize).copied().flatten();
                place.map(|place| place as u32).ok_or_else(|| {
                    let class = old.names.get(label as usize).map_or("?", |name| name);
                    let known = format!("{} known classes: {}", classes.names.len(), listed(&classes.names, 12));
                    error!(Data, "{}: label '{class:.200}' is not among the {known}", split.name(sample))
                })
            };
            let labels = targets.ids()?.into_iter().enumerate().map(relabel).collect::<Result<Vec<_>>>()?;
            if moves {
                ensure!(targets.shape.is_empty(), Invalid, "classes can only be reordered with one label a sample");
                split.targets[0] = Column::labels(labels)?;
            }
        }
        Ok(())
    }

    /// Where this data's classes are among `known`, which gains any that only count further than it does.
    fn places_among(&mut self, known: &mut Classes) -> Vec<Option<usize>> {
        let places = known.places(&self.description.classes, self.numbered);
        places.iter().flatten().for_each(|&place| known.reach(place));
        if self.numbered && known.labels.is_empty() && !known.are_numbers() {
            self.notes.push(format!("{COUNTED}: {}", listed(&known.names, 6)));
        }
        places
    }

    /// Labels the samples by the `known` classes, to be tested on. Any other class is an error.
    pub(in crate::data) fn match_classes(&mut self, known: &Classes) -> Result<()> {
        let own = &self.description.classes;
        if own.agree_with(known) {
            return Ok(());
        }
        let has_only_words = own.names.iter().all(|name| number(name).is_none());
        if known.are_places() && has_only_words && own.names.len() == known.names.len() {
            self.notes.push(format!("the classes that are known by number are taken to be {}", listed(&own.names, 6)));
            return Ok(());
        }
        let mut known = known.clone();
        let places = self.places_among(&mut known);
        self.relabel(&places, known)
    }

    /// Labels the samples by the `known` classes, to be trained on. A known class keeps its output, and a new one takes
    /// an output that this data has no use for.
    pub(in crate::data) fn continue_classes(&mut self, known: &Classes) -> Result<()> {
        let own = self.description.classes.clone();
        if own.agree_with(known) {
            return Ok(());
        }
        let mut classes = known.clone();
        let mut places = self.places_among(&mut classes);
        let used = BTreeSet::from_iter(self.train.targets().map(Column::ids).transpose()?.unwrap_or_default());
        let is_new = |&class: &usize| places[class].is_none() && (!self.numbered || used.contains(&(class as u32)));
        let new: Vec<usize> = (0..own.names.len()).filter(is_new).collect();
        if !new.is_empty() {
            let were = listed(&known.names, 12);
            let are = listed(&own.names, 12);
            self.notes.push(format!(
                "the classes differ: the weights were trained on {were}, and the data has {are}. Those in both keep \
                 their outputs, and the others' outputs start out wrong"
            ));
            classes.labels.clear();
        }
        let taken = HashSet::<usize>::from_iter(places.iter().flatten().copied());
        if taken.is_empty() && own.names.len() >= known.names.len() {
            return Ok(());
        }
        for (class, place) in new.into_iter().zip((0..).filter(|place| !taken.contains(place))) {
            classes.reach(place);
            classes.names[place] = own.names[class].clone();
            places[class] = Some(place);
        }
        self.relabel(&places, classes)
    }

    /// Gives this data and `test` the same classes.
    pub(in crate::data) fn share_classes_with(&mut self, mut test: Dataset) -> Result<Dataset> {
        let has_words = !test.description.classes.are_numbers();
        if self.numbered && has_words && !self.classes().is_empty() {
            *self = self.clone().with_classes(test.classes())?;
            self.notes.push(format!("{COUNTED}: {}", listed(test.classes(), 6)));
        }
        test.match_classes(&self.description.classes)?;
        if test.classes().len() > self.classes().len() && !self.classes().is_empty() {
            self.description.classes = test.description.classes.clone();
        }
        Ok(test)
    }
}
