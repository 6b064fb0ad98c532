//! Keeping a session's copies of the parameters in step with the parameters themselves.

use std::sync::Arc;

use super::Session;
use crate::array::Stored;
use crate::graph::Form;
use crate::record::{Bound, Program};
use crate::variable::{State, Values};
use crate::{Floats, Init, Param, Result, device, ensure, param};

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
                Floats::lent(self.array_of(bound)?).each_piece(|piece| {
                    let all_finite = piece.iter().fold(true, |finite, value| finite & value.is_finite());
                    ensure!(all_finite, Diverged, "{} holds values that are not finite", bound.variable.name());
                    Ok(())
                })?;
                stored.push((place, bound));
            }
        }
        for (place, bound) in stored {
            let array = self.array_of(bound)?;
            let mut state = bound.variable.lock();
            // The old values make room for the new, unless someone else holds them too.
            if let Values::Host(old) = &mut state.values
                && let Some(old) = Arc::get_mut(old)
            {
                array.device().download(array.address(), bytemuck::cast_slice_mut(old))?;
                state.version += 1;
            } else {
                state.replace(Values::Host(Arc::new(array.download()?)));
            }
            self.versions[place] = Some(state.version);
        }
        Ok(())
    }

    /// The session's own values of the parameters and optimizer state that it holds, which last until its next run; or
    /// else the parameter's.
    pub fn values_of(&self, parameter: &Param) -> Result<Floats> {
        match self.places.get(&param::id(parameter)) {
            Some(&place) => self.array_of(&self.arena.plan.ties.variables[place]).map(Floats::lent),
            None => param::values(parameter),
        }
    }

    /// Has the programs find other values in a parameter's place, and tells whether it has one. The parameter itself
    /// does not change.
    pub fn substitute(&mut self, parameter: &Param, values: &Floats) -> Result<bool> {
        let Some(&place) = self.places.get(&param::id(parameter)) else { return Ok(false) };
        let len: usize = parameter.shape().iter().product();
        ensure!(values.count() == len, Shape, "{parameter:?} holds {len} values, not {}", values.count());
        let cell = self.arena.plan.ties.variables[place].cell;
        let mut offset = 0;
        values.each_piece(|piece| {
            self.write(cell, offset, bytemuck::cast_slice(piece)).map(|()| offset += size_of_val(piece))
        })?;
        Ok(true)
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
