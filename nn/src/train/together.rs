//! What the ranks of a trainer must have in common.

use tare_core::plan::Plan;
use tare_core::{Floats, Ranks, Result, param, ranks};

use super::{Trainer, TrainingState};
use crate::data::{self, Dataset};
use crate::step::sharing::{checksum, digest};

impl Trainer<'_> {
    /// Shares each batch among these ranks, which must all make the same calls. Unless it is given a device, each takes
    /// [its own](Ranks::own). The weights are those of one process within rounding, except that batch norm uses each
    /// rank's own samples. The budget and the report are for one rank, and the metrics cover all.
    ///
    /// `on_epoch` is called on every rank, and the other callbacks on rank 0 alone. A stop flag or a `Break` on one
    /// rank ends the run on all.
    pub fn distributed(mut self, ranks: &Ranks) -> Self {
        self.options.plan.ranks = ranks.clone();
        self
    }

    pub(super) fn ranks(&self) -> &Ranks {
        &self.options.plan.ranks
    }

    /// Refuses ranks that are not about to do the same.
    pub(super) fn agree_on_run(&self, data: &Dataset, epochs: usize, state: &TrainingState) -> Result<()> {
        if self.ranks().count() == 1 {
            return Ok(());
        }
        let limit = |limit: Option<usize>| limit.map_or("none".into(), |limit| limit.to_string());
        let samples = format!("{} + {} samples", data.train_len(), data.test_len());
        let moments = state.moments.iter().flat_map(|(_, moments)| moments).map(|moment| Ok(moment.alias()));
        let facts = [
            ("the data", format!("{samples} with {}", digest(data::fingerprint(data)))),
            ("the batch size", self.options.batch_size.to_string()),
            ("the seed", self.seed.unwrap_or(0).to_string()),
            ("the shuffle", self.shuffle.to_string()),
            ("the augmentation", format!("flip {}, crop {}", self.flip, self.crop)),
            ("the epochs", epochs.to_string()),
            ("the step limit", limit(Some(self.max_steps).filter(|&steps| steps < usize::MAX))),
            ("the patience", limit(self.patience)),
            ("keeping the best epoch", self.keep_best.to_string()),
            ("the step to go on from", state.steps.to_string()),
            ("the optimizer", self.optimizer.name()),
            ("the optimizer's state", checksum(moments)?),
            ("the learning rate", self.optimizer.learning_rate().to_string()),
        ];
        ranks::agree(self.ranks(), &facts)
    }

    /// The same before each epoch, since a callback may have changed one rank's model.
    pub(super) fn agree_on_epoch(&self, plan: &Plan, rate_factors: &[f64]) -> Result<()> {
        if self.ranks().count() == 1 {
            return Ok(());
        }
        let factors: Vec<_> = rate_factors.iter().map(|&factor| factor as f32).collect();
        let facts = [
            ("the weights", checksum(self.model.values().map(|(_, value)| param::values(value)))?),
            ("the schedule or a group's rate", checksum([factors, plan.numbers()].map(|list| Ok(Floats::from(list))))?),
        ];
        ranks::agree(self.ranks(), &facts)
    }

    /// For a process that is one of several, but was not told so.
    pub(super) fn note_on_being_alone(&self) -> Option<String> {
        let launched = Some(ranks::launched()).filter(|&launched| launched > 1 && self.ranks().count() == 1)?;
        let advice = "To train one model together, add --distributed, or in Rust `distributed`";
        Some(format!("This is one of {launched} processes under a launcher, and it trains alone. {advice}."))
    }
}
