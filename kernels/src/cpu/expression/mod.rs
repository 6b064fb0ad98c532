//! Expressions and sweeps. A formula becomes a list of steps, each a vector loop over a tile that stays in the cache.

mod apply;
mod chain;
mod draw;
mod fold;
mod layout;
mod link;
mod machine;
pub(super) mod math;
mod program;
pub(super) mod transfer;

use std::ops::Range;

use super::team::{GRAIN, Limits, Shared, Team, part};
use crate::geometry::product;
use crate::stages::Stages;
use crate::{Expression, Formula, Sweep};
use layout::Layout;
use machine::Machine;
use program::Program;

/// The most elements in a tile. Two registers of this size fit in an L1 cache of 32 KiB, and with fewer elements,
/// going through the steps would cost more than the L2 cache does. It is a multiple of a chain's strip.
const TILE: usize = 3072;
/// The floats on a thread's stack that hold all registers: a quarter of a small L2 cache. A formula that needs
/// more gets smaller tiles.
const ROOM: usize = 32 << 10;

/// The operands' addresses.
#[derive(Clone, Copy)]
struct Addresses<'a>(&'a [*mut u8]);

// SAFETY: tasks read and write separate elements of the outputs, and only read the rest.
unsafe impl Sync for Addresses<'_> {}

impl<'a> Addresses<'a> {
    fn all(self) -> &'a [*mut u8] {
        self.0
    }
}

/// For each output, a bit for each input whose memory it has taken.
type Overlaps = [u32; Formula::MAX_OPERANDS];

fn note_overlaps(overlaps: &mut Overlaps, inputs: &[*mut u8], outputs: &[*mut u8]) {
    for (overlap, output) in overlaps.iter_mut().zip(outputs) {
        inputs.iter().enumerate().for_each(|(at, input)| *overlap |= u32::from(input == output) << at);
    }
}

/// The largest tiles whose registers fit. Their size, and so the order of sums, does not depend on the overlaps.
fn prepare<'a>(stages: &'a Stages, overlaps: &Overlaps) -> Program<'a> {
    let mut tile = TILE;
    loop {
        let program = Program::new(stages, Layout::new(stages, tile), overlaps);
        if program.floats <= ROOM {
            return program;
        }
        tile /= 2;
    }
}

/// Like [`Team::split`], with as few ranges as keep the threads evenly busy, since each starts its values anew.
fn split(team: Team, items: usize, cost: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    let tasks = items.saturating_mul(cost).div_ceil(GRAIN).min(items).min(2 * team.awake.tasks());
    team.share(tasks, &mut [], 0, &|task, _| work(part(task, tasks, items)));
}

/// The parts that each run may be cut into when there are too few runs to occupy the threads.
fn most_parts(limits: Limits, stages: &Stages) -> usize {
    if stages.passes > 1 || stages.folded == 0 {
        return 1;
    }
    let groups = stages.len(stages.kept).div_ceil(TILE / layout::FOLDED_ROWS);
    let worthwhile = stages.len(stages.kept | stages.folded) / (2 * GRAIN);
    (limits.tasks().min(worthwhile) / groups).max(1)
}

/// Room for each part's totals.
pub(super) fn scratch_floats(limits: Limits, expression: &Expression) -> usize {
    let stages = Stages::new(expression);
    match most_parts(limits, &stages) {
        1 => 0,
        parts => product([parts, stages.len(stages.kept), stages.folds().count(), fold::TOTAL_FLOATS]),
    }
}

/// # Safety
/// As for [`super::run`].
pub(super) unsafe fn run(team: Team, expression: &Expression, addresses: &[*mut u8], scratch: &mut [f32]) {
    let stages = Stages::new(expression);
    let mut overlaps = Overlaps::default();
    let (inputs, outputs) = addresses.split_at(expression.formula.inputs);
    note_overlaps(&mut overlaps, inputs, outputs);
    let program = prepare(&stages, &overlaps);
    let addresses = Addresses(addresses);
    let groups = program.layout.tiles(stages.kept);
    let run_tiles = program.layout.tiles(stages.folded);
    let cost = program.layout.len(stages.kept) * stages.len(stages.folded);
    let parts = most_parts(team.limits, &stages).min(run_tiles);
    // SAFETY: the caller vouches for the operands, and each task has tiles of its own.
    unsafe {
        if run_tiles == 1 {
            split(team, groups, cost, &|groups| {
                Machine::with(team.simd, &program, addresses.all(), |machine| machine.walk(0, stages.kept, groups));
            });
        } else if parts == 1 {
            split(team, groups, cost, &|groups| {
                Machine::with(team.simd, &program, addresses.all(), |machine| {
                    for group in groups {
                        machine.seek(stages.kept, group);
                        (0..stages.passes).for_each(|pass| machine.walk(pass, stages.folded, 0..run_tiles));
                        machine.walk(stages.passes, stages.folded, 0..1);
                    }
                });
            });
        } else {
            run_in_parts(team, &program, addresses, parts, scratch);
        }
    }
}

/// Folds each of `parts` of every run into the scratch, and then joins them in order.
///
/// # Safety
/// As for [`run`].
unsafe fn run_in_parts(team: Team, program: &Program, addresses: Addresses, parts: usize, scratch: &mut [f32]) {
    let Program { stages, layout, .. } = program;
    let groups = layout.tiles(stages.kept);
    let runs = stages.len(stages.kept);
    let folds = stages.folds().count();
    // SAFETY: any bits are a valid `f64`.
    let partial = Shared::new(unsafe { scratch.align_to_mut::<f64>().1 });
    let saved = |machine: &Machine, piece: usize, fold: usize| {
        let mine = layout.runs(&machine.tile, machine.shape, stages.kept);
        // SAFETY: one task at a time has this group of runs in this part.
        unsafe { partial.part((piece * folds + fold) * runs + mine.start, mine.len()) }
    };
    // SAFETY: the caller vouches for the operands, and each task has tiles of its own.
    unsafe {
        team.share(parts * groups, &mut [], 0, &|task, _| {
            Machine::with(team.simd, program, addresses.all(), |machine| {
                let piece = task / groups;
                machine.seek(stages.kept, task % groups);
                machine.walk(0, stages.folded, part(piece, parts, layout.tiles(stages.folded)));
                (0..folds).for_each(|fold| saved(machine, piece, fold).copy_from_slice(machine.totals(fold)));
            });
        });
        Machine::with(team.simd, program, addresses.all(), |machine| {
            for group in 0..groups {
                machine.seek(stages.kept, group);
                for (fold, register) in stages.folds().enumerate() {
                    let pieces = (0..parts).map(|piece| &*saved(machine, piece, fold));
                    fold::join(stages.fold(register).0, pieces, machine.totals(fold));
                }
                machine.walk(1, stages.folded, 0..1);
            }
        });
    }
}

/// # Safety
/// As for [`super::run`].
pub(super) unsafe fn sweep(team: Team, sweep: &Sweep, addresses: &[*mut u8]) {
    let addresses = Addresses(addresses);
    let operands = |index: usize| sweep.arguments_of(index, addresses.all());
    let mut overlaps = Overlaps::default();
    (0..sweep.lens.len()).map(operands).for_each(|[read, written]| note_overlaps(&mut overlaps, read, written));

    // One program, made for the longest expression, serves them all.
    let longest = sweep.longest();
    let stages = Stages::new(&longest);
    let program = prepare(&stages, &overlaps);
    let tile = program.layout.len(stages.kept);
    let mut firsts = vec![0];
    sweep.lens.iter().for_each(|len| firsts.push(firsts[firsts.len() - 1] + len.div_ceil(tile)));

    split(team, firsts[sweep.lens.len()], tile, &|tiles| {
        let first = firsts.partition_point(|&first| first <= tiles.start) - 1;
        for index in (first..).take_while(|&index| firsts[index] < tiles.end) {
            let mut own = [std::ptr::null_mut(); Formula::MAX_OPERANDS];
            own.iter_mut().zip(operands(index).into_iter().flatten()).for_each(|(own, &address)| *own = address);
            let mine = tiles.start.saturating_sub(firsts[index])..tiles.end.min(firsts[index + 1]) - firsts[index];
            // SAFETY: the caller vouches for the operands, and each task has tiles of its own.
            unsafe {
                Machine::with(team.simd, &program, &own, |machine| {
                    machine.shape = &sweep.lens[index..=index];
                    machine.walk(0, stages.kept, mine);
                });
            }
        }
    });
}
