//! How an expression is shared among threads. It depends on shapes and strides alone, since it sets the order of sums.

use super::ACCESS;
use crate::cuda::call::{THREADS, WARP};
use crate::geometry::product;
use crate::stages::Stages;
use crate::{DType, Instruction, Reduction, Register};

/// The blocks of a fold: two for each multiprocessor of a large card, so that all run at once.
pub(super) const MOST_PARTS: usize = 264;
/// Work that folds nothing has no parts to join. It takes more, which even out the multiprocessors, while each gives a
/// thread this many terms.
const MANY_TERMS: usize = 16;
/// The most packs that a thread takes at once, to keep several loads in flight.
const MOST_PACKS: usize = 4;
/// The values of all inputs that a thread holds at once. That leaves most of its 255 registers for the rest.
const HELD_VALUES: usize = 48;
/// The instructions times the values in a register, beyond which compiling takes too long.
const MOST_CODE: usize = 512;

/// The terms are those of `expression.cu`.
#[derive(Clone, Copy)]
pub(super) struct Mapping {
    /// The neighbours in a pack.
    pub width: usize,
    pub folds_rows: bool,
    pub packs: usize,
    pub runs: usize,
    pub terms: usize,
    pub parts: usize,
    pub lanes: usize,
    pub depth: usize,
}

impl Mapping {
    pub fn new(stages: &Stages) -> Self {
        let expression = stages.expression;
        let inner = expression.shape.len() - 1;
        let width = width(stages);
        let folds_rows = expression.folded[inner];
        let runs = stages.len(stages.kept) / if folds_rows { 1 } else { width };
        let terms = stages.len(stages.folded) / if folds_rows { width } else { 1 };
        let lanes = if folds_rows { 1 } else { lanes(runs, width) };

        // A row is spread over a warp before a thread takes more of it, and over a block only after that.
        let spread = if folds_rows { WARP } else { THREADS / lanes };
        let packs = terms.div_ceil(spread).min(most_packs(stages, width)).next_power_of_two();
        let depth = terms.div_ceil(packs).min(THREADS / lanes).next_power_of_two();
        let whole = Self { width, folds_rows, packs, runs, terms, parts: 1, lanes, depth };
        if stages.passes > 1 || lanes * depth < THREADS {
            return whole;
        }
        // A row that no power of two divides well is taken whole, so that a block reads memory with no gaps.
        let takes_rows = !folds_rows && (lanes + 1..=WARP).contains(&runs) && terms >= 2 * packs * THREADS / runs;
        let whole = if takes_rows { Self { lanes: runs, depth: THREADS / runs, ..whole } } else { whole };
        let more = if stages.folds().count() == 0 { terms / (whole.depth * MANY_TERMS) } else { 0 };
        let parts = (MOST_PARTS / whole.blocks()).max(more.min(8 * MOST_PARTS));
        Self { parts: parts.min(terms / (whole.depth * packs)).max(1), ..whole }
    }

    /// That of the launch which folds the parts. They are few and in the cache, so latency matters most: a warp has a
    /// run.
    pub fn joining(self) -> Self {
        let runs = self.runs * if self.folds_rows { 1 } else { self.width };
        Self { width: 1, packs: 1, runs, terms: 0, lanes: 1, depth: WARP, ..self }
    }

    /// For each part.
    pub fn blocks(&self) -> usize {
        self.runs.div_ceil(THREADS / self.depth)
    }

    /// Whether a team's registers hold its whole run, so that a later pass needs to read and compute nothing again.
    pub fn holds_runs(&self, stages: &Stages) -> bool {
        stages.passes > 1 && self.terms <= self.depth * self.packs
    }

    pub fn scratch_bytes(&self, stages: &Stages) -> usize {
        let words = stages.folds().map(|fold| state_words(stages, fold)).sum();
        if self.parts == 1 { 0 } else { product([self.parts, stages.len(stages.kept), words, size_of::<u32>()]) }
    }
}

/// The threads that take neighbouring packs of a row: those of up to two cache lines, or fewer to leave few idle.
fn lanes(packs: usize, width: usize) -> usize {
    let most = packs.min(if width == 1 { WARP } else { WARP / 2 }).next_power_of_two();
    let is_full = |&lanes: &usize| lanes * width <= 32 || packs.next_multiple_of(lanes) - packs <= packs / 8;
    (0..=most.ilog2()).map(|halvings| most >> halvings).find(is_full).unwrap_or(1)
}

/// The size of a fold's state.
pub(super) fn state_words(stages: &Stages, fold: Register) -> usize {
    if stages.fold(fold).0 == Reduction::ArgMax { 2 } else { 1 }
}

/// Enough neighbours for the widest access to the smallest type, if rows allow it.
pub(super) fn width(stages: &Stages) -> usize {
    let expression = stages.expression;
    let inner = expression.shape.len() - 1;
    if expression.operands.iter().any(|operand| operand.strides[inner] > 1) {
        return 1;
    }
    let dense = expression.operands.iter().filter(|operand| operand.strides[inner] == 1);
    let smallest = dense.map(|operand| operand.dtype.size().max(DType::Bf16.size())).min().unwrap_or(DType::F32.size());
    let widths = [smallest, DType::F32.size()].map(|size| ACCESS / size);
    widths.into_iter().find(|&width| expression.shape[inner].is_multiple_of(width)).unwrap_or(1)
}

/// A power of two.
fn most_packs(stages: &Stages, width: usize) -> usize {
    let instructions = &stages.expression.formula.instructions;
    let is_wide_load = |&at: &Register| matches!(instructions[at], Instruction::Load(_)) && !stages.is_narrow(at);
    let loads = (0..instructions.len()).filter(is_wide_load).count().max(1);
    let wide = (0..instructions.len()).filter(|&at| !stages.is_narrow(at)).count().max(1);
    let values = (HELD_VALUES / loads).min(MOST_CODE / wide);
    1 << (values / width).clamp(1, MOST_PACKS).ilog2()
}
