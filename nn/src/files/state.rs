//! Saving and loading all that a run needs to go on.

use std::collections::HashMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tare_core::{Floats, Result, error};

use super::{Archive, Array};
use crate::{Epoch, Metrics, TrainingState};

pub(super) const KEY: &str = "tare.state";
const BEST: &str = "best";

/// What a state holds besides tensors. These names and their order are the stored format.
#[derive(Deserialize, Serialize)]
struct Record {
    steps: usize,
    /// The bits of the running sums.
    totals: [u64; 3],
    history: Vec<EpochRecord>,
    settings: Vec<(String, String)>,
    /// Each weight's name and the number of its moments, in the model's order.
    tensors: Vec<(String, usize)>,
    /// Whether each weight is also stored as the best epoch had it.
    #[serde(default)]
    has_best: bool,
}

#[derive(Deserialize, Serialize)]
struct EpochRecord {
    number: usize,
    steps: usize,
    complete: bool,
    train: Scores,
    test: Option<Scores>,
    learning_rate: f64,
    seconds: f64,
}

/// Loss, accuracy and samples.
type Scores = (f64, Option<f64>, usize);

impl TrainingState {
    /// Writes it as one safetensors file. If the save fails, or the process dies meanwhile, an older file stays whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        state_archive(self).write(path.as_ref())
    }

    /// Reads a file that [`save`](Self::save) wrote, or a run folder's `resume.safetensors`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Archive::read_as(path.as_ref(), |archive| read_state(archive)?.held())
    }
}

/// Slot 0 is the weight itself, and the later ones are its optimizer's moments. [`BEST`] is the best epoch's weight.
fn slot_name(slot: impl std::fmt::Display, name: &str) -> String {
    format!("{slot}/{name}")
}

/// What [`TrainingState::save`] writes. It must not outlive the borrow of `state`, whose values may be a running
/// plan's.
pub fn state_archive(state: &TrainingState) -> Archive {
    let mut archive = Archive::default();
    let mut tensors = Vec::new();
    let flat = |values: &Floats| Array { shape: vec![values.count()], values: values.alias() };
    let moments: HashMap<_, _> = state.moments.iter().map(|(owner, moments)| (owner, &moments[..])).collect();
    for (name, weight) in &state.weights {
        let moments = moments.get(name).copied().unwrap_or_default();
        for (slot, values) in [weight].into_iter().chain(moments).enumerate() {
            archive.arrays.insert(slot_name(slot, name), flat(values));
        }
        tensors.push((name.clone(), moments.len()));
    }
    for (name, values) in &state.best {
        archive.arrays.insert(slot_name(BEST, name), flat(values));
    }
    let has_best = !state.best.is_empty();
    let scores = |Metrics { loss, accuracy, samples }| (loss, accuracy, samples);
    let history =
        state.history.iter().map(|&Epoch { number, steps, complete, train, test, learning_rate, seconds }| {
            EpochRecord {
                number,
                steps,
                complete,
                train: scores(train),
                test: test.map(scores),
                learning_rate,
                seconds,
            }
        });
    let totals = state.totals.map(f64::to_bits);
    let settings = state.settings.clone();
    archive.set(KEY, Record { steps: state.steps, totals, history: history.collect(), settings, tensors, has_best });
    archive
}

/// What [`TrainingState::load`] does with a file's contents, except that the values stay in the file.
pub fn read_state(mut archive: Archive) -> Result<TrainingState> {
    let record = archive.get(KEY)?.ok_or_else(|| error!(Data, "it holds weights alone, and no state of training"))?;
    let Record { steps, totals, history, settings, tensors, has_best } = record;
    let mut state = TrainingState { steps, totals: totals.map(f64::from_bits), settings, ..TrainingState::default() };
    let metrics = |(loss, accuracy, samples)| Metrics { loss, accuracy, samples };
    for EpochRecord { number, steps, complete, train, test, learning_rate, seconds } in history {
        let test = test.map(metrics);
        state.add_epoch(Epoch { number, steps, complete, train: metrics(train), test, learning_rate, seconds });
    }
    for (name, count) in tensors {
        let mut take = |slot: &dyn std::fmt::Display| {
            let name = slot_name(slot, &name);
            archive.arrays.remove(&name).map(|array| array.values).ok_or(error!(Data, "the tensor {name} is missing"))
        };
        state.weights.push((name.clone(), take(&0)?));
        if has_best {
            state.best.push((name.clone(), take(&BEST)?));
        }
        if count > 0 {
            state.moments.push((name.clone(), (1..=count).map(|slot| take(&slot)).collect::<Result<_>>()?));
        }
    }
    Ok(state)
}
