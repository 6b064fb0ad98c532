//! Turns a formula into lists of steps, and finds room for their values.
//!
//! A value has elements only along those of a tile's axes that it varies on, and is computed again only when the tile
//! moves along one that it depends on. So work on a row's mean, a channel's scale or a rate is not repeated.

use super::Overlaps;
use super::fold::TOTAL_FLOATS;
use super::layout::Layout;
use crate::cpu::simd::padded;
use crate::stages::{Axes, Stages, Trip};
use crate::{Draw, Formula, Function, Instruction, MAX_RANK, Real, Reduction, Register, Unary};

/// Triggers beside the axes: the tile's size has changed, and a walk has begun.
pub(super) const RESIZED: Axes = 1 << MAX_RANK;
pub(super) const BEGUN: Axes = RESIZED << 1;

/// A fold takes three steps, and any value may be spread. A result may be copied, spread and stored.
pub(super) const MAX_STEPS: usize = 4 * Formula::MAX_INSTRUCTIONS + 3 * Formula::MAX_OPERANDS;

#[derive(Clone, Copy)]
pub(super) enum Action {
    /// Of this operand.
    Load(usize),
    Draw(usize, Draw),
    Apply(Function),
    /// Repeats a value along the axes that it lacks.
    Spread,
    /// These three start, feed and read the totals of the fold with this number.
    Clear(usize, Reduction),
    Feed(usize, Reduction),
    Total(usize, Reduction),
    /// To this operand.
    Store(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub action: Action,
    /// The earlier steps whose values it reads. The first is repeated to make three.
    pub sources: [usize; 3],
    /// What makes it run again.
    pub triggers: Axes,
    /// The tile's axes along which its value has elements. With none, the value is one line of equal lanes.
    pub form: Axes,
    /// Where its value goes, in floats.
    pub offset: usize,
    /// An operand that may take the value at once.
    pub output: Option<usize>,
    /// For its first two sources, whether nothing reads their values afterwards, on this tile or the next.
    pub is_last_use: [bool; 2],
    /// Whether no other value ever takes its room.
    pub keeps_room: bool,
    /// The last step that reads its value.
    last_reader: usize,
}

pub(super) struct Program<'a> {
    pub stages: &'a Stages<'a>,
    pub layout: Layout,
    /// Each pass and then the closing, or a single list for everything if each run lies in one tile.
    pub lists: Vec<Vec<Step>>,
    /// The floats of one fold's totals. All folds' come first in the room.
    pub totals_floats: usize,
    /// The room that it needs.
    pub floats: usize,
}

impl<'a> Program<'a> {
    pub fn new(stages: &'a Stages, layout: Layout, overlaps: &Overlaps) -> Self {
        let totals_floats = padded(layout.len(stages.kept)) * TOTAL_FLOATS;
        let mut program = Self { stages, layout, lists: Vec::new(), totals_floats, floats: 0 };
        if program.layout.cut & stages.folded == 0 {
            program.add_list(None, overlaps);
        } else {
            (0..stages.passes).for_each(|pass| program.add_list(Some(Trip::Pass(pass)), overlaps));
            program.add_list(Some(Trip::Closing), overlaps);
        }
        program
    }

    /// For one trip, or for all at once.
    fn add_list(&mut self, trip: Option<Trip>, overlaps: &Overlaps) {
        let stages = self.stages;
        let formula = &stages.expression.formula;
        let is_now = |other: Trip| trip.is_none_or(|trip| trip == other);
        let mut list = List {
            stages,
            spanned: self.layout.spanned,
            steps: Vec::with_capacity(formula.instructions.len() + 2 * formula.results.len() + 4),
            values: [None; Formula::MAX_INSTRUCTIONS],
        };
        for (fold, register) in stages.folds().enumerate().filter(|&(_, register)| is_now(stages.feeding(register))) {
            list.feed(fold, register);
        }
        // Stores come last, since an output may be the memory of an input that is still needed.
        let outputs = || (0..formula.results.len()).filter(|&output| is_now(stages.storing(output)));
        let mut sources = [0; Formula::MAX_OPERANDS];
        outputs().for_each(|output| sources[output] = list.result(output));
        for output in outputs() {
            list.push(Action::Store(formula.inputs + output), &[sources[output]], list.output_axes(output));
        }
        outputs().for_each(|output| list.try_writing_at_once(sources[output], output, overlaps[output]));
        self.place(&mut list.steps, self.layout.cut & if trip.is_some() { stages.folded } else { stages.kept });
        self.lists.push(list.steps);
    }

    /// Values that every tile computes anew share room by their lifetimes. The others must keep theirs.
    fn place(&mut self, steps: &mut [Step], moving: Axes) {
        let is_passing = |step: &Step| step.triggers & moving == moving && step.form == self.layout.spanned;
        let mut end = self.stages.folds().count() * self.totals_floats;
        for index in 0..steps.len() {
            let (earlier, [step, ..]) = steps.split_at_mut(index) else { continue };
            if matches!(step.action, Action::Clear(..) | Action::Feed(..) | Action::Store(_)) {
                continue;
            }
            step.keeps_room = !is_passing(step);
            let ends_here = |source: &Step| source.last_reader == index && is_passing(source);
            step.is_last_use = [0, 1].map(|at| earlier.get(step.sources[at]).is_some_and(ends_here));
            // The latest room to come free is the likeliest to be in the cache.
            let in_place = matches!(step.action, Action::Apply(_));
            let is_free = |other: &&mut Step| other.last_reader < index + usize::from(in_place) && is_passing(other);
            match earlier.iter_mut().rfind(is_free).filter(|_| is_passing(step)) {
                Some(other) => {
                    step.offset = other.offset;
                    other.last_reader = usize::MAX;
                }
                None => {
                    step.offset = end;
                    end += padded(self.layout.len(step.form));
                }
            }
        }
        self.floats = self.floats.max(end);
    }
}

/// A list of steps in the making.
struct List<'a> {
    stages: &'a Stages<'a>,
    spanned: Axes,
    steps: Vec<Step>,
    /// The step that gives each register, once there is one.
    values: [Option<u16>; Formula::MAX_INSTRUCTIONS],
}

impl List<'_> {
    fn push(&mut self, action: Action, sources: &[usize], axes: Axes) -> usize {
        let index = self.steps.len();
        sources.iter().for_each(|&source| self.steps[source].last_reader = index);
        self.steps.push(Step {
            action,
            sources: std::array::from_fn(|at| sources.get(at).or(sources.first()).copied().unwrap_or(index)),
            triggers: axes | BEGUN,
            form: axes & self.spanned,
            offset: 0,
            output: None,
            is_last_use: [false; 2],
            keeps_room: false,
            last_reader: usize::MAX,
        });
        index
    }

    /// The step that gives a register. It is added, after what it needs, if this is its first use.
    fn value(&mut self, register: Register) -> usize {
        if let Some(step) = self.values[register] {
            return step.into();
        }
        let stages = self.stages;
        let axes = stages.axes(register);
        let step = match stages.expression.formula.instructions[register] {
            Instruction::Load(input) => self.push(Action::Load(input), &[], axes),
            Instruction::Draw(input, draw) => self.push(Action::Draw(input, draw), &[], axes),
            Instruction::Apply(function, ref arguments) => self.apply(function, arguments, axes),
            Instruction::Fold(reduction, argument) if stages.folded == 0 => match reduction {
                // Adding a negative zero changes nothing, not even the sign of a zero.
                Reduction::Sum(by) => self.apply(Function::Unary(Unary::Affine(by, Real(-0.0))), &[argument], axes),
                Reduction::Max => self.value(argument),
                Reduction::ArgMax => self.apply(Function::Fill(Real(0.0)), &[], axes),
            },
            Instruction::Fold(reduction, _) => {
                let fold = stages.folds().take_while(|&other| other < register).count();
                self.push(Action::Total(fold, reduction), &[], axes)
            }
        };
        self.values[register] = Some(step as u16);
        step
    }

    fn apply(&mut self, function: Function, arguments: &[Register], axes: Axes) -> usize {
        if function == Function::Copy {
            return self.value(arguments[0]);
        }
        let mut sources = [0; 3];
        for (source, &argument) in sources.iter_mut().zip(arguments) {
            *source = self.value(argument);
            if self.steps[*source].form != 0 {
                *source = self.spread(*source, axes);
            }
        }
        self.push(Action::Apply(function), &sources[..arguments.len()], axes)
    }

    /// A step that gives the value of `source` with elements along `axes`.
    fn spread(&mut self, source: usize, axes: Axes) -> usize {
        let form = axes & self.spanned;
        if self.steps[source].form == form {
            return source;
        }
        let does_it = |step: &Step| matches!(step.action, Action::Spread) && step.sources[0] == source;
        self.steps.iter().position(|step| does_it(step) && step.form == form).unwrap_or_else(|| {
            let index = self.push(Action::Spread, &[source], axes);
            self.steps[index].triggers = self.steps[source].triggers | RESIZED;
            index
        })
    }

    fn feed(&mut self, fold: usize, register: Register) {
        let Stages { kept, folded, .. } = *self.stages;
        let (reduction, argument) = self.stages.fold(register);
        let source = self.value(argument);
        let source = self.spread(source, kept | folded);
        self.push(Action::Clear(fold, reduction), &[], kept);
        self.push(Action::Feed(fold, reduction), &[source], kept | folded);
    }

    fn output_axes(&self, output: usize) -> Axes {
        self.stages.kept | if self.stages.is_whole(output) { self.stages.folded } else { 0 }
    }

    /// The step whose value an output stores.
    fn result(&mut self, output: usize) -> usize {
        let results = &self.stages.expression.formula.results;
        let value = self.value(results[output]);
        let source = self.spread(value, self.output_axes(output));
        // A load may be left in its operand, where another output's store could overwrite it.
        match self.steps[source] {
            Step { action: Action::Load(_), triggers, .. } if results.len() > 1 => {
                self.push(Action::Apply(Function::Copy), &[source], triggers)
            }
            _ => source,
        }
    }

    /// Lets a step write to an output, unless a later one reads an input among `overlaps`, or a tile may skip it.
    fn try_writing_at_once(&mut self, source: usize, output: usize, overlaps: u32) {
        let is_in_the_way = |step: &Step| match step.action {
            Action::Load(input) => overlaps >> input & 1 != 0 && step.last_reader > source,
            _ => false,
        };
        let axes = self.output_axes(output);
        if self.steps[source].triggers & axes == axes && !self.steps.iter().any(is_in_the_way) {
            self.steps[source].output = Some(self.stages.expression.formula.inputs + output);
        }
    }
}
