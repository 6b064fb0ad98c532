//! Carries out a program's steps on one tile after another.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use fearless_simd::prelude::*;

use super::apply::{Kind, Lines, apply};
use super::chain::{Chain, MOST_LINKS, STRIP};
use super::layout::Tile;
use super::link::Operation;
use super::program::{Action, BEGUN, MAX_STEPS, Program, RESIZED, Step};
use super::transfer::View;
use super::{ROOM, draw, fold};
use crate::Control;
use crate::cpu::simd::{LINE, Variant, with_simd};
use crate::stages::Axes;

/// On a cache line's boundary, so that no vector straddles two.
#[repr(align(64))]
struct Room {
    _floats: [f32; ROOM],
}

/// One thread's state. A value is dense, and whoever writes it fills its last line, so arithmetic needs no second loop
/// for a short one and rounds alike everywhere.
pub(super) struct Machine<'a> {
    simd: Variant,
    program: &'a Program<'a>,
    addresses: &'a [*mut u8],
    /// It may be made shorter than the program's.
    pub shape: &'a [usize],
    pub tile: Tile,
    room: *mut f32,
    /// Where each step that has run left its value: in the room, or in an operand.
    values: *mut *const f32,
}

impl<'a> Machine<'a> {
    /// Lends `work` a machine whose room is on the stack.
    ///
    /// # Safety
    /// The addresses are those of the program's operands, and no other thread has the tiles that `work` walks.
    pub unsafe fn with(
        simd: Variant,
        program: &'a Program,
        addresses: &'a [*mut u8],
        work: impl FnOnce(&mut Machine<'a>),
    ) {
        let mut room = MaybeUninit::<Room>::uninit();
        let mut values = MaybeUninit::<[*const f32; MAX_STEPS]>::uninit();
        work(&mut Machine {
            simd,
            program,
            addresses,
            shape: &program.stages.expression.shape,
            tile: program.layout.first_tile(),
            room: room.as_mut_ptr().cast(),
            values: values.as_mut_ptr().cast(),
        });
    }

    /// Goes to tile `index` of those along `axes`.
    pub fn seek(&mut self, axes: Axes, index: usize) {
        self.program.layout.seek(&mut self.tile, self.shape, axes, index);
    }

    /// Runs a list of steps on some of the tiles along `axes`.
    pub fn walk(&mut self, list: usize, axes: Axes, tiles: Range<usize>) {
        let program = self.program;
        let links = &mut [const { MaybeUninit::uninit() }; MOST_LINKS];
        let chain = &mut Chain::new(self.simd, links);
        let steps = &program.lists[list];
        // The tiles before this one are whole, and follow each other in every operand that is used in place.
        let alike = tiles.end.min(program.layout.alike(self.shape, axes));
        let mut index = tiles.start;
        with_simd!(self.simd, |simd| while index < tiles.end {
            let (moved, resized) = program.layout.seek(&mut self.tile, self.shape, axes, index);
            let events = moved | if resized { RESIZED } else { 0 } | if index == tiles.start { BEGUN } else { 0 };
            chain.is_unbroken = true;
            let columns = self.tile.size[program.layout.across];
            let period = columns * (LINE >> columns.trailing_zeros().min(LINE.ilog2()));
            chain.period = if period < STRIP * LINE { period * (STRIP * LINE).div_ceil(period) } else { period };
            for (at, step) in steps.iter().enumerate() {
                if step.triggers & events != 0 {
                    // SAFETY: the steps before it have run, and `with` vouches for the operands.
                    unsafe { self.values.add(at).write(self.run(simd, steps, at, chain)) };
                }
            }
            index += 1;
            // If a tile was one chain and nothing else, so are those like it, and their steps need no second look.
            let repeats = if chain.is_unbroken && events & BEGUN == 0 { alike.saturating_sub(index) } else { 0 };
            // SAFETY: they are among this walk's tiles.
            unsafe { chain.flush_and_repeat(repeats) };
            index += repeats;
        });
    }

    /// A fold's totals for the runs in this tile.
    ///
    /// # Safety
    /// They are not in use already, and are not read before they are written.
    #[inline(always)]
    pub unsafe fn totals(&self, fold: usize) -> &'a mut [f64] {
        let [rows, columns] = self.program.layout.size(&self.tile, self.program.stages.kept);
        // SAFETY: the program has set this room aside.
        unsafe { from_raw_parts_mut(self.room.add(fold * self.program.totals_floats).cast(), rows * columns) }
    }

    /// The offset of an operand's part of the tile, and its strides down and across.
    #[inline(always)]
    fn locate(&self, operand: usize) -> (usize, [usize; 2]) {
        let Program { layout, stages, .. } = self.program;
        let strides = &stages.expression.operands[operand].strides;
        (layout.offset(&self.tile, strides), [layout.down.map_or(0, |axis| strides[axis]), strides[layout.across]])
    }

    #[inline(always)]
    fn view(&self, operand: usize, size: [usize; 2]) -> View {
        let (offset, strides) = self.locate(operand);
        View { start: self.addresses[operand].cast::<f32>().wrapping_add(offset), size, strides }
    }

    #[inline(always)]
    fn kind(&self, steps: &[Step], step: usize, value: *const f32) -> Kind {
        match steps[step] {
            Step { form: 0, .. } => Kind::Number,
            Step { action: Action::Spread, sources, keeps_room: true, .. }
                if steps[sources[0]].form == 1 << self.program.layout.across =>
            {
                Kind::Row
            }
            _ if (self.room.cast_const()..self.room.wrapping_add(ROOM)).contains(&value) => Kind::Tile,
            _ => Kind::Operand,
        }
    }

    /// Returns where the step's value is.
    ///
    /// # Safety
    /// Its sources have run on this tile, or on one that gave them the same values.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S, steps: &[Step], at: usize, chain: &mut Chain) -> *const f32 {
        let Program { layout, stages, .. } = self.program;
        let step = &steps[at];
        let size @ [rows, columns] = layout.size(&self.tile, step.form);
        let len = rows * columns;
        // SAFETY: the program gives each value room for whole lines, and the views lie within their operands.
        unsafe {
            let source = |which: usize| self.values.add(step.sources[which]).read();
            let output = step.output.map(|output| self.view(output, size)).filter(View::is_whole_lines);
            let target = output.map_or(self.room.add(step.offset), |view| view.start);
            if !matches!(step.action, Action::Load(_) | Action::Apply(_) | Action::Store(_)) {
                chain.flush();
            }
            match step.action {
                Action::Load(input) => {
                    let view = self.view(input, size);
                    if view.is_whole_lines() {
                        return view.start;
                    }
                    chain.flush();
                    view.read(simd, target);
                }
                Action::Draw(input, draw) => {
                    let (offset, strides) = self.locate(input);
                    let control = self.addresses[input].cast::<Control>().read();
                    let values = cleared_line(target, len);
                    draw::fill(draw, control, offset, strides, columns, values);
                    finish_line(target, len);
                }
                Action::Apply(function) => {
                    let sources = if function.arity() == 0 { [target.cast_const(); 3] } else { [0, 1, 2].map(source) };
                    let kinds = [0, 1, 2].map(|which| self.kind(steps, step.sources[which], sources[which]));
                    let kinds =
                        [kinds[0], kinds[1], kinds[2], if output.is_some() { Kind::Operand } else { Kind::Tile }];
                    let lines = Lines { sources, target, kinds, count: len.div_ceil(LINE) };
                    if let Some(operation) = Operation::of(function) {
                        chain.push(operation, lines, step.is_last_use);
                    } else {
                        chain.flush();
                        apply(simd, function, lines);
                    }
                }
                Action::Spread => {
                    let form = steps[step.sources[0]].form;
                    let along = |axis: usize| usize::from(form >> axis & 1 != 0);
                    let strides = [layout.down.map_or(0, along), along(layout.across)];
                    View { start: source(0).cast_mut(), size, strides }.read(simd, target);
                }
                Action::Clear(fold, reduction) => self.totals(fold).fill(fold::empty(reduction)),
                Action::Feed(fold, reduction) => {
                    let first = self.tile.start[stages.folded.trailing_zeros() as usize];
                    let along_rows = stages.expression.folded[layout.across];
                    let terms = fold::Terms { values: from_raw_parts(source(0), len), along_rows, first };
                    fold::feed(simd, reduction, terms, self.totals(fold));
                }
                Action::Total(fold, reduction) => {
                    fold::finish(reduction, self.totals(fold), cleared_line(target, len));
                    finish_line(target, len);
                }
                Action::Store(output) => {
                    let view = self.view(output, size);
                    if source(0) != view.start {
                        chain.flush();
                        view.write(simd, source(0));
                    }
                }
            }
            target
        }
    }
}

/// The room of a value, whose last line is set to zeros first.
///
/// # Safety
/// There is room for `len` floats, rounded up to whole lines, and they are written before they are read.
#[inline(always)]
unsafe fn cleared_line<'a>(target: *mut f32, len: usize) -> &'a mut [f32] {
    // SAFETY: as the caller promises.
    unsafe {
        target.add((len - 1) / LINE * LINE).write_bytes(0, LINE);
        from_raw_parts_mut(target, len)
    }
}

/// Repeats a lone value in all lanes.
///
/// # Safety
/// There is room for a line.
#[inline(always)]
unsafe fn finish_line(target: *mut f32, len: usize) {
    if len == 1 {
        // SAFETY: as the caller promises.
        unsafe { target.cast::<[f32; LINE]>().write([*target; LINE]) };
    }
}
