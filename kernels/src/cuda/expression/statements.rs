//! Writes a formula as CUDA statements, for the frames in `expression.cu` and `sweep.cu`. The text holds no
//! constant, and no size but those of a pooling window, so that changing one compiles nothing.

use std::fmt::{Arguments, Write};

use super::Unpooled;
use super::functions::{Constants, spell};
use super::mapping::state_words;
use crate::cuda::call::spelling;
use crate::stages::{Stages, Trip};
use crate::{DType, Distribution, Draw, Formula, Instruction, Reduction, Register, Window};

/// A flag for each register.
type Registers = [bool; Formula::MAX_INSTRUCTIONS];

/// A formula as text, and the words that it takes at run time.
#[derive(Default)]
pub(super) struct Source {
    /// The body of a macro.
    pub statements: String,
    pub constants: Constants,
}

struct Writer<'a> {
    stages: &'a Stages<'a>,
    /// Whether packs have more than one element.
    is_packed: bool,
    /// The registers that are in scope.
    declared: Registers,
    unpooled: Option<Unpooled>,
    source: Source,
}

/// If `holds_runs`, the passes are one straight line. Otherwise each is a loop that computes what it needs anew.
pub(super) fn write(stages: &Stages, width: usize, holds_runs: bool, unpooled: Option<Unpooled>) -> Source {
    let mut writer = Writer { stages, is_packed: width > 1, declared: [false; _], unpooled, source: Source::default() };
    if holds_runs {
        writer.line(format_args!("Index term = thread.first;"));
        writer.declare(|register| stages.waits(register) == 0);
    }
    let passes = if stages.folded == 0 { 0 } else { stages.passes };
    (0..passes).for_each(|pass| writer.pass(pass, holds_runs));
    writer.declare(|register| stages.is_narrow(register));
    for output in 0..stages.expression.formula.results.len() {
        if passes == 0 || stages.storing(output) == Trip::Closing {
            writer.store(output, "");
        }
    }
    writer.source
}

/// For `feed.cuh`: the statements for what is narrow, and those for the rest, which return the result.
pub(super) fn write_feed(stages: &Stages) -> (String, Source) {
    let mut writer =
        Writer { stages, is_packed: true, declared: [false; _], unpooled: None, source: Source::default() };
    writer.declare(|register| stages.is_narrow(register));
    let narrow = std::mem::take(&mut writer.source.statements);
    writer.declare(|_| true);
    writer.line(format_args!("return r{};", stages.expression.formula.results[0]));
    (narrow, writer.source)
}

impl Writer<'_> {
    fn line(&mut self, text: Arguments) {
        write!(self.source.statements, " \\\n    {text}").expect("a string takes any text");
    }

    fn pass(&mut self, pass: usize, holds_runs: bool) {
        let stages = self.stages;
        let formula = &stages.expression.formula;
        let folds = || stages.folds().filter(|&fold| stages.feeding(fold) == Trip::Pass(pass));
        let outputs = || (0..formula.results.len()).filter(|&output| stages.storing(output) == Trip::Pass(pass));
        self.declare(|register| stages.is_narrow(register) && stages.waits(register) <= pass);
        for fold in folds() {
            let state = match stages.fold(fold).0 {
                Reduction::Sum(_) => "Total",
                Reduction::Max => "Largest",
                Reduction::ArgMax => "Best",
            };
            self.line(format_args!("States<{state}> s{fold};"));
        }

        let outside = self.declared;
        if !holds_runs {
            self.line(format_args!("EACH_TERM {{"));
        }
        let roots = folds().map(|fold| stages.fold(fold).1).chain(outputs().map(|output| formula.results[output]));
        let needed = needed(formula, roots);
        self.declare(|register| needed[register]);
        for fold in folds() {
            self.line(format_args!("thread.feed(s{fold}, r{}, term);", stages.fold(fold).1));
        }
        // Stores come last, since an output may be the memory of an input.
        outputs().for_each(|output| self.store(output, ", term"));
        if !holds_runs {
            self.line(format_args!("}}"));
            self.declared = outside;
        }

        for fold in folds() {
            let earlier = stages.folds().take_while(|&other| other < fold);
            let words: usize = earlier.map(|other| state_words(stages, other)).sum();
            self.line(format_args!("thread.finish(s{fold}, {words});"));
        }
    }

    fn store(&mut self, output: usize, term: &str) {
        let formula = &self.stages.expression.formula;
        let operand = formula.inputs + output;
        let target = self.stored(operand);
        self.line(format_args!("thread.store({operand}, {target}, r{}{term});", formula.results[output]));
    }

    /// Declares the chosen registers that are not in scope. Loads go first, so that all are in flight together.
    fn declare(&mut self, is_chosen: impl Fn(Register) -> bool) {
        let instructions = &self.stages.expression.formula.instructions;
        let registers = (0..instructions.len()).filter(|&register| is_chosen(register) && !self.declared[register]);
        let (loads, others): (Vec<_>, Vec<_>) =
            registers.partition(|&it| matches!(instructions[it], Instruction::Load(_)));
        for register in loads.into_iter().chain(others) {
            self.declared[register] = true;
            self.register(register, &instructions[register]);
        }
    }

    fn register(&mut self, register: Register, instruction: &Instruction) {
        let (size, term) = if self.stages.is_narrow(register) { ("NARROW", "") } else { ("WIDE", ", term") };
        let element = match *instruction {
            Instruction::Load(input) | Instruction::Draw(input, _) => {
                let source = match (instruction, self.unpooled) {
                    (&Instruction::Draw(_, draw), _) => self.drawn(input, draw),
                    (_, Some(unpooled)) if unpooled.input == input => self.unpooled(unpooled),
                    _ => self.stored(input),
                };
                return self.line(format_args!("Values<{size}> r{register} = thread.load({input}, {source}{term});"));
            }
            Instruction::Apply(function, ref arguments) => {
                let arguments: Vec<_> = arguments.iter().map(|argument| format!("r{argument}[i]")).collect();
                spell(function, &arguments, &mut self.source.constants)
            }
            Instruction::Fold(reduction, argument) => {
                let is_lone = self.stages.folded == 0;
                let value = if is_lone { format!("r{argument}[i]") } else { format!("s{register}[i].value") };
                match reduction {
                    Reduction::Sum(factor) => format!("mul({value}, {})", self.source.constants.real(factor.0)),
                    Reduction::Max => value,
                    Reduction::ArgMax if is_lone => "0.f".into(),
                    Reduction::ArgMax => format!("__uint_as_float(s{register}[i].place)"),
                }
            }
        };
        self.line(format_args!("Values<{size}> r{register}; UNROLLED(i, {size}) r{register}[i] = {element};"));
    }

    fn stride(&self, operand: usize) -> &'static str {
        let repeats = self.stages.expression.operands[operand].strides.last() == Some(&0);
        if repeats && self.is_packed { "REPEATED" } else { "DENSE" }
    }

    fn stored(&self, operand: usize) -> String {
        let element = spelling(carrier(self.stages.expression.operands[operand].dtype));
        format!("Stored<{element}, {}>()", self.stride(operand))
    }

    fn unpooled(&mut self, Unpooled { pool, winners, .. }: Unpooled) -> String {
        let Window { input, output, size, stride, padding, .. } = pool.window;
        let side = |axis: usize| [input, output, size, stride, padding].map(|pair| pair[axis].to_string()).join(", ");
        let winners = self.source.constants.word(winners);
        let element = spelling(pool.dtype);
        format!("Unpooled<{element}, {}, Pooled<{}>, Pooled<{}>>{{{winners}}}", pool.channels, side(0), side(1))
    }

    fn drawn(&mut self, operand: usize, draw: Draw) -> String {
        let (distribution, threshold) = match draw.distribution {
            Distribution::AtLeast { threshold } => ("AT_LEAST", threshold),
            Distribution::Uniform => ("UNIFORM", 0),
            Distribution::Normal => ("NORMAL", 0),
        };
        let fields = [draw.stream.into(), draw.sample_len as u64, threshold.into()];
        let fields = fields.map(|word| self.source.constants.word(word)).join(", ");
        format!("Drawn<{distribution}, {}>{{{fields}}}", self.stride(operand))
    }
}

/// Indices travel as floats, which keeps every bit.
pub(super) fn carrier(dtype: DType) -> DType {
    if dtype == DType::U32 { DType::F32 } else { dtype }
}

/// The registers that lead to `roots` without passing through a fold.
fn needed(formula: &Formula, roots: impl Iterator<Item = Register>) -> Registers {
    let mut needed = [false; _];
    roots.for_each(|root| needed[root] = true);
    for (register, instruction) in formula.instructions.iter().enumerate().rev() {
        if let (true, Instruction::Apply(_, arguments)) = (needed[register], instruction) {
            arguments.iter().for_each(|&argument| needed[argument] = true);
        }
    }
    needed
}
