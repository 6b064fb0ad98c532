//! Keeping a session's copies of the parameters in step with the parameters themselves.

use std::sync::Arc;

use super::Session;
use crate::array::Stored;
use crate::graph::Form;
use crate::record::{Bound, Program};
use crate::variable::{State, Values};
use crate::{Init, Param, Result, device, ensure, param};

impl Session {
    /// Copies in the parameters that have been replaced since the session last agreed with them.
    pub fn load_parameters(&mut self) -> Result<()> {
        let plan = self.arena.plan.clone();
        for (place, bound) in plan.ties.variables.iter().enumerate() {
            self.load(place, bound, &mut bound.variable.lock())?;
        }
        Ok(())
    }

    /// Copies the values that the programs change back into those parameters that are `wanted`: all, or none if one is
    /// not finite.
    pub fn store_parameters(&mut self, wanted: impl Fn(&Param) -> bool) -> Result<()> {
        self.arena.inspect_guards()?;
        let plan = self.arena.plan.clone();
        let mut stored = Vec::new();
        for (place, bound) in plan.ties.variables.iter().enumerate() {
            if bound.written && wanted(&Param(bound.variable.clone())) {
                let is_untouched = self.versions[place] == Some(bound.variable.lock().version);
                let advice = "one of the two changes would be lost. Change it between epochs, in `on_epoch`";
                ensure!(
                    is_untouched,
                    Invalid,
                    "{} was set while it was being trained: {advice}",
                    bound.variable.name()
                );
                let values = self.array_of(bound)?.download::<f32>()?;
                let all_finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
                ensure!(all_finite, Diverged, "{} holds values that are not finite", bound.variable.name());
                stored.push((place, values));
            }
        }
        for (place, values) in stored {
            let mut state = plan.ties.variables[place].variable.lock();
            state.replace(Values::Host(Arc::new(values)));
            self.versions[place] = Some(state.version);
        }
        Ok(())
    }

    /// The session's own values of the parameters and optimizer state that it holds, or else the parameter's.
    pub fn values_of(&self, parameter: &Param) -> Result<Vec<f32>> {
        match self.places.get(&param::id(parameter)) {
            Some(&place) => self.array_of(&self.arena.plan.ties.variables[place])?.download(),
            None => parameter.to_vec(),
        }
    }

    /// Has the programs find other values in a parameter's place, and returns those that were there. The parameter
    /// itself does not change.
    pub fn substitute(&mut self, parameter: &Param, values: &[f32]) -> Result<Vec<f32>> {
        let old = self.values_of(parameter)?;
        if let Some(&place) = self.places.get(&param::id(parameter)) {
            self.write(self.arena.plan.ties.variables[place].cell, 0, bytemuck::cast_slice(values))?;
        }
        Ok(old)
    }

    /// Starts a program on the parameters as they are now, and leaves the results in them. They stay in the plan's
    /// memory until someone asks for them.
    pub fn run_on_parameters(&mut self, program: Program) -> Result<()> {
        self.load_parameters()?;
        let plan = self.arena.plan.clone();
        let mut written: Vec<_> = plan.ties.variables.iter().enumerate().filter(|(_, bound)| bound.written).collect();
        written.sort_by_key(|(_, bound)| bound.variable.id);
        let mut states: Vec<_> = written.iter().map(|(_, bound)| bound.variable.lock()).collect();
        for (&(place, bound), state) in written.iter().zip(&mut states) {
            self.load(place, bound, state)?;
        }
        self.run(program)?;
        for (&(place, bound), state) in written.iter().zip(&mut states) {
            state.replace(Values::Lent(self.array_of(bound)?));
            self.versions[place] = Some(state.version);
        }
        Ok(())
    }

    fn load(&mut self, place: usize, bound: &Bound, state: &mut State) -> Result<()> {
        if self.versions[place] == Some(state.version) {
            return Ok(());
        }
        let is_zeros = matches!(state.values, Values::Undrawn) && bound.variable.init == Init::Constant(0.0);
        if !is_zeros || self.versions[place].is_some() {
            let values = bound.variable.host_values(state)?;
            self.write(bound.cell, 0, bytemuck::cast_slice(&values))?;
        }
        self.versions[place] = Some(state.version);
        Ok(())
    }

    fn array_of(&self, bound: &Bound) -> Result<Stored> {
        self.arena.array(self.buffer(bound.cell)?, &Form::floats(&bound.variable.shape))
    }
}

/// Takes back what is lent, so that the plan's memory can go. What cannot be taken keeps that memory, and is not lost.
impl Drop for Session {
    fn drop(&mut self) {
        for (bound, version) in self.arena.plan.ties.variables.iter().zip(&self.versions) {
            let mut state = bound.variable.lock();
            if matches!(state.values, Values::Lent(_)) && *version == Some(state.version) && !device::exiting() {
                _ = bound.variable.host_values(&mut state);
            }
        }
    }
}
