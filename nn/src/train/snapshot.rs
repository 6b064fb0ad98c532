//! The values of a state, on their way out of a run and back into one. Neither way makes a copy.

use std::collections::HashMap;
use std::mem::take;

use tare_core::{Result, Session, ensure, param};

use super::TrainingState;
use crate::{Model, Optimizer};

impl TrainingState {
    /// Takes the values where they lie. Those in the session last only until its next run.
    pub(super) fn point_to(&mut self, model: &Model, optimizer: &Optimizer, session: &Session) -> Result<()> {
        let mut ages = Vec::new();
        for (name, value) in model.values() {
            self.weights.push((name.clone(), param::values(value)?));
            if let moments @ [_, ..] = optimizer.state_of(value) {
                let values = moments.iter().map(|moment| session.values_of(moment)).collect::<Result<_>>()?;
                self.moments.push((name.clone(), values));
                ages.push(moments.iter().map(param::age).max().unwrap_or(0));
            }
        }
        self.set_ages(ages);
        Ok(())
    }

    /// Hands the values of a state that is resumed to the run, and keeps only the best weights.
    pub(super) fn restore(&mut self, model: &Model, optimizer: &mut Optimizer, session: &mut Session) -> Result<()> {
        let values: HashMap<_, _> = model.values().map(|(name, value)| (name, value)).collect();
        let ages = self.ages(self.moments.len())?;
        for ((name, saved), age) in take(&mut self.moments).iter().zip(ages) {
            let moments = values.get(name).map_or(&[][..], |value| optimizer.state_for(value));
            let suits = moments.len() == saved.len();
            ensure!(suits, Data, "the saved optimizer state of {name} does not suit this optimizer");
            for (moment, saved) in moments.iter().zip(saved) {
                if !session.substitute(moment, saved)? {
                    param::set_values(moment, saved)?;
                }
                param::set_age(moment, age);
            }
        }
        self.best.iter_mut().try_for_each(|(_, values)| values.hold())?;
        model.set_values(take(&mut self.weights))
    }
}
