//! Putting values in cells. Where it is safe, the kernel that makes a value writes it there, so that a parameter is
//! updated in place and a gradient is never copied.

use std::collections::HashSet;

use super::Uses;
use super::elements::{copy, copy_into, dense_rows};
use super::program::{Planned, Planner};
use crate::graph::{CellId, Phase};
use crate::layout::row_major;
use crate::{DType, Result};

impl Planner<'_> {
    /// `x`, as it lies in a cell that nothing else of the program uses.
    pub fn keep(&mut self, cell: CellId, x: &Planned) -> Result<Planned> {
        let home = self.cell(cell, x.shape())?;
        if x.memory == home.memory {
            return Ok(home);
        }
        let x = dense_rows(self, x, DType::F32)?;
        if self.may_move(&x, &home) {
            self.lowered.buffers[x.memory].parent = Some((home.memory, 0));
            return Ok(x);
        }
        copy_into(self, &x, &home).map(|()| home)
    }

    /// Ends a program by giving cells these values, all at once.
    pub fn write_cells(&mut self, mut writes: Vec<(CellId, Planned)>) -> Result<()> {
        self.site.phase = Phase::Update;
        let changing: HashSet<_> = writes.iter().map(|&(cell, _)| self.buffer_of(cell)).collect();
        for (_, x) in writes.iter_mut().filter(|(_, x)| changing.contains(&x.memory)) {
            *x = copy(self, x, &row_major(x.shape().len()), x.dtype)?;
        }
        let Uses { readers, writers } = self.lowered.uses(&self.tasks, |buffer| buffer);
        for (cell, x) in writes {
            let home = self.cell(cell, x.shape())?;
            // A read of the flat buffer is a read of each gradient in it.
            let last_read = readers[home.memory].last().max(readers[self.lowered.root(home.memory).0].last());
            let is_safe = |&written: &usize| {
                let task = &self.tasks[written];
                let output = task.outputs.iter().position(|slot| slot.is_some_and(|slot| slot.buffer == x.memory));
                let is_in_place = || output.is_some_and(|output| task.may_overwrite(output, home.memory));
                last_read.is_none_or(|&read| read < written || read == written && is_in_place())
            };
            if self.may_move(&x, &home) && writers[x.memory].first().is_some_and(is_safe) {
                self.lowered.buffers[x.memory].parent = Some((home.memory, 0));
            } else {
                self.site.layer = self.cells[cell].owner.clone();
                copy_into(self, &x, &home)?;
            }
        }
        Ok(())
    }

    /// Whether `x` is all of a passing buffer, and lies as it would in `home`.
    fn may_move(&self, x: &Planned, home: &Planned) -> bool {
        let buffer = &self.lowered.buffers[x.memory];
        !buffer.role.persists()
            && buffer.parent.is_none()
            && x.dtype == home.dtype
            && x.layout.is_dense_in(&row_major(x.shape().len()))
            && x.layout.len() * x.dtype.size() == buffer.bytes
    }
}
