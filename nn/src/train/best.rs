//! Keeping the best epoch, and stopping when there has been none for a while.

use tare_core::{Floats, Result, ensure};

use super::{Epoch, Metrics, Trainer, TrainingState};

impl Trainer<'_> {
    /// Refuses a run in which it could do nothing.
    pub(super) fn check_selection(&self, test_len: usize, state: &TrainingState) -> Result<()> {
        let is_used = self.keep_best || self.patience.is_some();
        let advice = "hold some out (--hold-out), or give test data";
        ensure!(!is_used || test_len > 0, Invalid, "finding the best epoch needs samples to test on; {advice}");
        ensure!(self.patience != Some(0), Invalid, "the patience must be at least 1 epoch");
        let is_lost = self.keep_best && state.best.is_empty() && state.history.iter().any(|epoch| epoch.complete);
        ensure!(!is_lost, Invalid, "cannot resume: the run began without keeping its best epoch");
        Ok(())
    }

    /// Whether the weights of the epoch that has just joined the history are to be kept as the best.
    pub(super) fn keeps_this_epoch(&self, state: &mut TrainingState) -> bool {
        if !self.keep_best {
            state.best.clear();
        }
        self.keep_best && state.last_is_best() && state.history.last().is_some_and(|epoch| epoch.complete)
    }

    /// Whether the run has waited long enough for a better epoch.
    pub(super) fn has_stalled(&self, state: &TrainingState) -> bool {
        let last = state.history.iter().rfind(|epoch| epoch.complete);
        let since = last.zip(state.best_epoch()).map(|(last, best)| last.number.saturating_sub(best.number));
        self.patience.zip(since).is_some_and(|(patience, since)| since >= patience)
    }
}

impl TrainingState {
    /// The epoch with the highest test accuracy, and among equals or without an accuracy, the lowest test loss.
    pub fn best_epoch(&self) -> Option<&Epoch> {
        let merit = |epoch: &Epoch| epoch.test.map(|Metrics { accuracy, loss, .. }| (accuracy, -loss));
        let contenders = self.leader.map(|place| &self.history[place]).into_iter().chain(self.history.last());
        let tested = contenders.filter(|epoch| epoch.test.is_some());
        tested.reduce(|best, epoch| if merit(epoch) > merit(best) { epoch } else { best })
    }

    /// It takes the place of a last one that is incomplete.
    pub(crate) fn add_epoch(&mut self, epoch: Epoch) {
        self.history.pop_if(|last| !last.complete);
        self.history.push(epoch);
        let last = &self.history[self.history.len() - 1];
        if last.complete && self.best_epoch().is_some_and(|best| std::ptr::eq(best, last)) {
            self.leader = Some(self.history.len() - 1);
        }
    }

    fn last_is_best(&self) -> bool {
        self.best_epoch().map(|epoch| epoch.steps) == Some(self.steps)
    }

    /// The weights of the best epoch, if they are kept and are not the latest.
    pub(crate) fn earlier_best(&self) -> Option<&[(String, Floats)]> {
        (!self.best.is_empty() && !self.last_is_best()).then_some(&self.best)
    }
}
