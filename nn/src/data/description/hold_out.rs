//! Drawing a test split so that it can be drawn again, and knowing the samples that a model has been trained on.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tare_core::{Result, ensure};

use super::Description;
use crate::data::{Dataset, Split, stable_hash};

/// Ranks are below this, so that any reader of JSON holds them exactly.
const RANKS: u64 = 1 << 53;
/// How many samples of its latest training a description knows again. It keeps some of earlier training's too.
const WITNESSES: usize = 64;

/// How a test split was drawn. Each sample has a rank that follows from the seed and from what it holds, and is tested
/// on if that is below its class's limit.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct HoldOut {
    pub share: f64,
    pub seed: u64,
    limits: BTreeMap<String, u64>,
}

impl HoldOut {
    pub fn new(share: f64, seed: u64) -> Self {
        Self { share, seed, limits: BTreeMap::new() }
    }

    /// Identical samples are told apart by counting them, so that a share of many equal rows can be held out too.
    fn ranks(&self, keys: &[u32]) -> Vec<u64> {
        let mut copies = HashMap::new();
        let rank = |&key: &u32| {
            let copy = *copies.entry(key).and_modify(|count| *count += 1).or_insert(0);
            stable_hash([self.seed, key.into(), copy].into_iter().flat_map(u64::to_le_bytes)) % RANKS
        };
        keys.iter().map(rank).collect()
    }

    /// How many of a class's `len` samples are tested on.
    fn count(&self, len: usize) -> usize {
        // The small term keeps 0.29 of 100 from coming to 28.
        ((len as f64 * self.share + 1e-9) as usize).min(len - 1)
    }

    /// Of the limits that hold out the share of `ranks`, the one that suits samples yet to come.
    fn limit(&self, ranks: &[u64]) -> u64 {
        let mut ranks = ranks.to_vec();
        ranks.sort_unstable();
        let (held, kept) = ranks.split_at(self.count(ranks.len()));
        let even = (self.share * RANKS as f64) as u64;
        even.max(held.last().map_or(0, |rank| rank + 1)).min(kept[0])
    }
}

impl Dataset {
    /// Moves a `share` of each class, rounded down, from the training split to a new test split. The choice follows
    /// from `seed` and from what the samples hold, whatever their order.
    pub fn hold_out(self, share: f64, seed: u64) -> Result<Self> {
        self.draw(HoldOut::new(share, seed))?.refilled()
    }

    /// Holds out by the limits of `rule`, and sets those that it lacks.
    pub(in crate::data) fn draw(mut self, mut rule: HoldOut) -> Result<Self> {
        let share = rule.share;
        ensure!((0.0..1.0).contains(&share), Invalid, "the share to hold out must be from 0 to below 1, not {share}");
        ensure!(self.test.is_none(), Invalid, "the data already has a test split");
        let keys = self.train.inputs().keys()?.unwrap_or_else(|| (0..self.train_len() as u32).collect());
        let is_repeat = !rule.limits.is_empty();
        let mut held = Vec::new();
        for (class, rows) in self.rows_by_class()? {
            let ranks = rule.ranks(&rows.iter().map(|&row| keys[row as usize]).collect::<Vec<_>>());
            let limit = rule.limits.get(&class).copied().unwrap_or_else(|| rule.limit(&ranks));
            rule.limits.insert(class, limit);
            held.extend(rows.into_iter().zip(ranks).filter(|&(_, rank)| rank < limit).map(|(row, _)| row));
        }
        let how =
            format!("split with seed {}{}", rule.seed, if is_repeat { ", as in the model's training" } else { "" });
        self.description.split = Some(rule);
        self.set_aside(held, &how)?.noting_twins()
    }

    /// The split of release 1, which went by row numbers. Only its runs are resumed on it.
    pub(in crate::data) fn draw_by_row(self, rule: &HoldOut) -> Result<Self> {
        let mut held = Vec::new();
        for (_, mut rows) in self.rows_by_class()? {
            rows.sort_by_cached_key(|row| stable_hash(rule.seed.to_le_bytes().into_iter().chain(row.to_le_bytes())));
            held.extend(&rows[..rule.count(rows.len())]);
        }
        self.set_aside(held, &format!("split with seed {}", rule.seed))
    }

    /// The training rows under the label of each class. Without classes, all are under one.
    fn rows_by_class(&self) -> Result<Vec<(String, Vec<u32>)>> {
        let labels = self.train.labels()?;
        let mut groups = BTreeMap::<_, Vec<u32>>::new();
        for row in 0..self.train_len() {
            groups.entry(labels.as_ref().map(|labels| labels[row])).or_default().push(row as u32);
        }
        let known = |class: &u32| (*class as usize) < self.classes().len();
        let label =
            |class: Option<u32>| class.filter(known).map_or("", |class| self.description.classes.label(class as usize));
        Ok(groups.into_iter().map(|(class, rows)| (label(class).into(), rows)).collect())
    }

    fn set_aside(mut self, mut held: Vec<u32>, how: &str) -> Result<Self> {
        let all = self.train_len();
        if held.is_empty() {
            self.notes.push("there are too few samples to hold any out for testing".into());
            return Ok(self);
        }
        ensure!(held.len() < all, Data, "all {all} samples are among those that the model's training held out");
        self.notes.push(format!("{how}: {} of {all} samples are held out for testing", held.len()));
        held.sort_unstable();
        let kept = (0..all as u32).filter(|row| held.binary_search(row).is_err()).collect();
        Ok(Self { train: self.train.subset(kept), test: Some(self.train.subset(held)), ..self })
    }

    pub(in crate::data) fn noting_twins(mut self) -> Result<Self> {
        let Some(test) = &self.test else { return Ok(self) };
        let trained = HashSet::<u32>::from_iter(known_keys(&self.train)?);
        let twins = known_keys(test)?.iter().filter(|key| trained.contains(key)).count();
        // Among this many keys of 32 bits, some are equal by chance.
        let by_chance = (3.0 * (trained.len() * test.len()) as f64 / 2f64.powi(32)).round() as usize;
        if twins > by_chance {
            self.notes.push(format!("{twins} of the {} test samples are copies of training samples", test.len()));
        }
        Ok(self)
    }

    /// Says so if the samples to be tested on are among those that the weights of `known` have been trained on.
    pub(in crate::data) fn note_overlap(&mut self, known: &Description) -> Result<()> {
        let drawn = self.description.split.as_ref().filter(|_| self.test.is_some());
        let is_wider = drawn.zip(known.split.as_ref()).is_some_and(|(ours, theirs)| ours.share > theirs.share);
        // Keys come from decoded images, so they change with the input's shape.
        let is_unknown = !known.is_from_training() || known.input.is_some() && known.input != self.description.input;
        let was_trained = known.version_1 || known.is_from_training();
        let witnesses = HashSet::<&u32>::from_iter(&known.trained_on);
        let is_sure = !witnesses.is_empty() && known_keys(self.evaluated())?.iter().any(|key| witnesses.contains(key));
        if is_sure || drawn.is_some() && was_trained && (is_wider || is_unknown) {
            let have = if is_sure { "have" } else { "may have" };
            let advice =
                if self.test.is_none() && known.split.is_some() { "; --held-out takes the others" } else { "" };
            self.notes.push(format!(
                "warning: the weights {have} been trained on some of the test samples, which flatters them{advice}"
            ));
        }
        Ok(())
    }

    /// The witnesses of a model that knew `earlier` ones and is now trained on this data.
    pub(in crate::data) fn witnesses(&self, earlier: &[u32]) -> Result<Vec<u32>> {
        let mut keys = known_keys(&self.train)?;
        keys.sort_unstable();
        keys.dedup();
        keys.truncate(WITNESSES);
        let older: Vec<u32> = earlier.iter().copied().filter(|key| !keys.contains(key)).take(3 * WITNESSES).collect();
        keys.extend(older);
        keys.shrink_to_fit();
        Ok(keys)
    }
}

/// The keys of samples whose contents are known. Those of a user's source come only from their names.
fn known_keys(split: &Split) -> Result<Vec<u32>> {
    let inputs = split.inputs();
    Ok(if inputs.may_vary() { None } else { inputs.keys()? }.unwrap_or_default())
}
