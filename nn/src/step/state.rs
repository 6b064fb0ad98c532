//! Saving a planned step's state, and going on from it.

use tare_core::{Param, Result, ensure, param};

use super::Step;
use crate::TrainingState;

impl Step {
    /// All that it needs to go on bit for bit: the parameters and buffers that it changes, its optimizers' state, and
    /// its count of runs, which the random numbers follow from. What it only reads, such as a teacher, is left out; so
    /// are learning rates and [`Scalar`](super::Scalar)s, which the loop sets.
    pub fn state(&self) -> Result<TrainingState> {
        let changed = self.changed();
        let values = changed.iter().map(|(name, parameter)| Ok((name.clone(), param::values(parameter)?)));
        let mut state = TrainingState {
            steps: self.steps,
            settings: vec![("seed".into(), self.settings.seed.to_string())],
            weights: values.collect::<Result<_>>()?,
            ..TrainingState::default()
        };
        state.set_ages(changed.iter().map(|(_, parameter)| param::age(parameter)).collect());
        Ok(state)
    }

    /// Goes on from a [`state`](Self::state) of the same step, whose values replace those of its models and optimizers.
    /// After an error nothing has changed.
    pub fn resume(&mut self, state: &TrainingState) -> Result<()> {
        let changed = self.changed();
        let describe = |name: &str, len: usize| format!("'{name}' of {len} values");
        let mut ours = changed.iter().map(|(name, it)| describe(name, it.shape().iter().product()));
        let mut theirs = state.weights.iter().map(|(name, values)| describe(name, values.count()));
        for _ in 0..changed.len().max(state.weights.len()) {
            let [ours, theirs] = [ours.next(), theirs.next()].map(|it| it.unwrap_or("nothing more".into()));
            ensure!(ours == theirs, Invalid, "cannot resume: the state is of another step, with {theirs} for {ours}");
        }
        let then = state.setting("seed").unwrap_or_default();
        let now = self.settings.seed.to_string();
        ensure!(then == now, Invalid, "cannot resume: the seed was {then}, but is now {now}");
        let ages = state.ages(changed.len())?;
        for (((_, parameter), (_, values)), age) in changed.iter().zip(&state.weights).zip(ages) {
            param::set_values(parameter, values)?;
            param::set_age(parameter, age);
        }
        self.steps = state.steps;
        Ok(())
    }

    /// Numbered, because the models of a step may use the same names.
    fn changed(&self) -> Vec<(String, &Param)> {
        let changed = self.planned.ports.used.iter().filter(|used| used.is_written).map(|used| &used.parameter);
        changed.enumerate().map(|(place, parameter)| (format!("{place}: {}", parameter.name()), parameter)).collect()
    }
}
