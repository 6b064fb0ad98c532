//! Parameters inside a recording: their values as they change through the step, and their gradients.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tare_kernels::{Binary, Function};

use super::{Bound, Open, Recorded, Recorder};
use crate::graph::{Cell, Form, Op, Phase, Role, Site, ValueId};
use crate::layout::checked_len;
use crate::modes::Modes;
use crate::variable::{Kind, Variable};
use crate::{Result, ensure};

/// What one program has done with variables so far.
#[derive(Default)]
pub(super) struct Uses {
    /// By a variable's place in the ties.
    of: BTreeMap<usize, Use>,
    /// The id of the variable behind each starting point that has one.
    watched: HashMap<ValueId, u64>,
    /// The gradients of the other starting points.
    leaf_gradients: HashMap<ValueId, Option<ValueId>>,
    /// By a variable's id.
    gradients: BTreeMap<u64, Gradient>,
    steps_taken: HashMap<u64, u64>,
}

struct Use {
    value: ValueId,
    /// The value as a starting point, so that all its uses meet in one gradient.
    watch: Option<ValueId>,
    assigned: bool,
}

#[derive(Default)]
struct Gradient {
    value: Option<ValueId>,
    /// Whether the program has cleared it, and whether it was read before that.
    cleared: bool,
    read_uncleared: bool,
    /// Whether a value of it has been put in the variable's cell for gradients.
    kept: bool,
}

impl Recorder {
    /// A variable's present value, as a starting point for gradients if it is to be trained.
    pub fn read(&mut self, variable: &Arc<Variable>) -> Result<ValueId> {
        let place = self.bind(variable)?;
        let modes = Modes::current();
        let may_train = variable.kind == Kind::Weight && modes.gradients && modes.parameter_gradients;
        if may_train {
            let probed = variable.clone();
            let what = || format!("whether the parameter {} is frozen", variable.name());
            self.assume(Arc::as_ptr(variable).addr(), what, move || probed.is_trainable());
        }
        let is_watched = may_train && variable.is_trainable();
        self.recorded.ties.variables[place].watched |= is_watched;
        let cell = self.recorded.ties.variables[place].cell;
        let site = Site { layer: self.recorded.trace.cells[cell].owner.clone(), phase: modes.phase, caller: None };
        let open = self.open()?;
        let graph = &mut open.graph;
        let form = || Form::floats(&variable.shape);
        let state = open.variables.of.entry(place).or_insert_with(|| Use {
            value: graph.add_one(Op::Read(cell), Vec::new(), form(), &site),
            watch: None,
            assigned: false,
        });
        if !is_watched {
            return Ok(state.value);
        }
        let watch = *state.watch.get_or_insert_with(|| graph.add_one(Op::Watch, vec![state.value], form(), &site));
        graph.values[watch].tracked = true;
        open.variables.watched.insert(watch, variable.id);
        Ok(watch)
    }

    /// Later reads give `value`, which no gradient flows through, and the program ends by writing the last one.
    pub fn assign(&mut self, variable: &Arc<Variable>, value: ValueId) -> Result<()> {
        let place = self.bind(variable)?;
        self.recorded.ties.variables[place].written = true;
        self.open()?.variables.of.insert(place, Use { value, watch: None, assigned: true });
        Ok(())
    }

    /// Makes a variable a step older at each run. It gives the steps that the program has taken, this one included.
    pub fn take_step(&mut self, variable: &Arc<Variable>) -> Result<u64> {
        let open = self.open()?;
        open.feed.ageing.push(variable.clone());
        let taken = open.variables.steps_taken.entry(variable.id).or_default();
        *taken += 1;
        Ok(*taken)
    }

    /// Adds the gradients of `loss` to the starting points that it depends on, or just to the variables in `only`.
    pub fn backward(&mut self, loss: ValueId, only: Option<&HashSet<u64>>) -> Result<()> {
        let open = self.open()?;
        let graph = &mut open.graph;
        let uses = &mut open.variables;
        let mut watches = graph.tracked_ancestors(loss);
        watches.retain(|&value| graph.maker(value).op == Op::Watch);
        watches.retain(|watch| only.is_none_or(|ids| uses.watched.get(watch).is_some_and(|id| ids.contains(id))));
        let site = Site { phase: Phase::Backward, ..graph.maker(loss).site.clone() };
        let forms = watches.iter().map(|&watch| graph.form(watch).clone()).collect();
        if watches.is_empty() {
            return Ok(());
        }
        let gradients = graph.add(Op::Backward, [&[loss], &watches[..]].concat(), forms, &site);
        for (watch, gradient) in watches.into_iter().zip(gradients) {
            let site = Site { layer: graph.values[watch].owner.clone(), ..site.clone() };
            graph.values[gradient].owner = site.layer.clone();
            let sum = match uses.watched.get(&watch) {
                Some(&id) => &mut uses.gradients.entry(id).or_default().value,
                None => uses.leaf_gradients.entry(watch).or_default(),
            };
            let add = Op::Map(Function::Binary(Binary::Add));
            let form = graph.form(gradient).clone();
            *sum = Some(sum.map_or(gradient, |earlier| graph.add_one(add, vec![earlier, gradient], form, &site)));
        }
        Ok(())
    }

    /// The gradient that a starting point has gathered.
    pub fn gradient_of(&mut self, watch: ValueId) -> Option<ValueId> {
        let uses = &self.open().ok()?.variables;
        match uses.watched.get(&watch) {
            Some(&id) => self.gradient(id),
            None => *uses.leaf_gradients.get(&watch)?,
        }
    }

    /// The gradient that the variable with this id has gathered. The first that a program reads lies in the flat
    /// buffer.
    pub fn gradient(&mut self, id: u64) -> Option<ValueId> {
        let open = self.open.as_mut()?;
        let state = open.variables.gradients.entry(id).or_default();
        state.read_uncleared |= !state.cleared;
        let value = state.value.as_mut()?;
        if !std::mem::replace(&mut state.kept, true) {
            let Recorded { trace, ties, .. } = &mut self.recorded;
            let bound = &mut ties.variables[self.variable_places[&id]];
            let Cell { form, owner, .. } = trace.cells[bound.cell].clone();
            let site = Site { layer: owner.clone(), phase: Phase::Backward, caller: None };
            let cell = *bound.gradient_cell.get_or_insert_with(|| trace.add_cell(form.clone(), owner, Role::Gradient));
            *value = open.graph.add_one(Op::Keep(cell), vec![*value], form, &site);
        }
        Some(*value)
    }

    pub fn clear_gradient(&mut self, id: u64) {
        if let Ok(open) = self.open() {
            let state = open.variables.gradients.entry(id).or_default();
            state.value = None;
            state.cleared = true;
        }
    }

    /// Ends a program. Gradients do not last from run to run, so code that counts on that is refused.
    pub(super) fn write_variables(&self, open: &mut Open) -> Result<()> {
        let bound = &self.recorded.ties.variables;
        let assigned = open.variables.of.iter().filter(|(_, state)| state.assigned);
        open.graph.writes.extend(assigned.map(|(&place, state)| (bound[place].cell, state.value)));
        for (id, state) in &open.variables.gradients {
            ensure!(
                !state.read_uncleared || state.value.is_none(),
                Invalid,
                "the gradient of {} would carry over from one run of the step to the next; call `zero_grad` before \
                 `backward`, or use the optimizer's `minimize`",
                bound[self.variable_places[id]].variable.name()
            );
        }
        let mut nodes = open.graph.nodes.iter().zip(open.graph.live());
        ensure!(
            !nodes.any(|(node, live)| node.op == Op::Backward && !live),
            Invalid,
            "nothing uses the gradients of a `backward`, and they do not outlast a planned step; take the optimizer's \
             step inside it, or return them"
        );
        Ok(())
    }

    /// A variable's place in the ties, where it is entered on first use.
    fn bind(&mut self, variable: &Arc<Variable>) -> Result<usize> {
        if let Some(&place) = self.variable_places.get(&variable.id) {
            return Ok(place);
        }
        checked_len(&variable.shape)?;
        let (role, owner) = match variable.kind {
            Kind::State(weight) => (Role::Optimizer, self.owner_of(weight)),
            _ => (Role::Parameter, Modes::current().layer),
        };
        let name = || Some(variable.name()).filter(|name| !name.is_empty()).unwrap_or("other parameters".into());
        let owner = owner.unwrap_or_else(|| name().into());
        self.layer(&owner);
        let cell = self.recorded.trace.add_cell(Form::floats(&variable.shape), owner, role);
        let variables = &mut self.recorded.ties.variables;
        variables.push(Bound { variable: variable.clone(), cell, watched: false, written: false, gradient_cell: None });
        self.variable_places.insert(variable.id, variables.len() - 1);
        Ok(variables.len() - 1)
    }

    fn owner_of(&self, id: u64) -> Option<Arc<str>> {
        let bound = &self.recorded.ties.variables[*self.variable_places.get(&id)?];
        Some(self.recorded.trace.cells[bound.cell].owner.clone())
    }
}
