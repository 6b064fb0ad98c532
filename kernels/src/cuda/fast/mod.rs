//! The GPU's fast paths: fused convolution and linear kernels, compiled for one shape each.
//!
//! Each path lists the tilings that could do its work, and takes the one with the least estimated time on a fixed model
//! of a card. So the choice, the scratch and the order of every sum depend on the kernel alone, never on a timing.

mod convolve;
mod correlate;
mod dense;
mod halo;
mod wide;

use std::fmt::Write;

use super::call::{Source, spelling};
use super::{Card, Grid, Launch, Lowered, Module};
use crate::{Conv, DType, Kernel, Pass, Target};
use convolve::Convolve;
use correlate::Correlate;
use dense::Dense;
use wide::Wide;

/// The multiprocessors of the model card, an H100.
pub(super) const MULTIPROCESSORS: usize = 132;
/// The shared memory that a block can have on every card from capability 8.0 on.
const SHARED_BYTES: usize = 99 << 10;

/// A fast path's launches, if one serves this kernel on this card.
pub(super) fn lower(kernel: &Kernel, target: &Target, card: &Card, arguments: &[u64], scratch: u64) -> Option<Lowered> {
    if card.capability < 80 || card.shared_bytes < SHARED_BYTES {
        return None;
    }
    let only = |launch| Lowered { launches: vec![launch], scratch_used: 0 };
    match *kernel {
        Kernel::Conv(conv, Pass::WeightGradient) => Some(Correlate::choose(&conv, target)?.lower(arguments, scratch)),
        Kernel::Conv(conv, pass) => Some(only(Convolve::choose(&conv, pass, target)?.lower(card, arguments))),
        Kernel::PackWeight(conv, pass) => Some(only(Convolve::choose(&conv, pass, target)?.pack(arguments))),
        Kernel::Linear(linear, pass) => match Dense::choose(&linear, pass, target) {
            Some(dense) => Some(only(dense.lower(arguments))),
            None => Some(Wide::choose(&linear, pass, target)?.lower(arguments, scratch)),
        },
        _ => None,
    }
}

/// The scratch of the fast path, if there is one for this kernel.
pub(super) fn scratch_bytes(kernel: &Kernel, target: &Target) -> Option<usize> {
    match *kernel {
        Kernel::Conv(conv, Pass::WeightGradient) => Correlate::choose(&conv, target).map(|it| it.scratch_bytes()),
        Kernel::Conv(conv, pass) => Convolve::choose(&conv, pass, target).map(|_| 0),
        Kernel::Linear(linear, pass) => match Dense::choose(&linear, pass, target) {
            Some(_) => Some(0),
            None => Wide::choose(&linear, pass, target).map(|wide| wide.scratch_bytes()),
        },
        _ => None,
    }
}

pub(crate) fn packed_bytes(conv: &Conv, pass: Pass, target: &Target) -> usize {
    Convolve::choose(conv, pass, target).map_or(0, |convolve| convolve.packed_bytes())
}

/// The first of the candidates with the fewest estimated cycles.
fn cheapest<T>(candidates: impl IntoIterator<Item = T>, cycles: impl Fn(&T) -> f64) -> Option<T> {
    let costed = candidates.into_iter().map(|candidate| (cycles(&candidate), candidate));
    costed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// Every way to take one value from each list.
fn combinations<const N: usize>(lists: [&[usize]; N]) -> impl Iterator<Item = [usize; N]> {
    (0..lists.iter().map(|list| list.len()).product()).map(move |mut index: usize| {
        lists.map(|list| {
            let value = list[index % list.len()];
            index /= list.len();
            value
        })
    })
}

/// A multiprocessor's cycles for one step of one 16×8 tile.
fn tile_cycles(tensor_cores: bool) -> f64 {
    if tensor_cores { 1.6 } else { 10.0 }
}

/// The lines that specialise a module.
#[derive(Clone)]
struct Definitions(String);

impl Definitions {
    fn new(tensor_cores: bool, warps: usize) -> Self {
        let definitions = Self("using Index = int;\nconstexpr int V = 4;\n".into());
        definitions.with("TENSOR_CORES BLOCK", [tensor_cores.into(), 32 * warps])
    }

    /// `names` are apart by spaces. A value that has wrapped below zero comes out negative.
    fn with<const N: usize>(mut self, names: &str, values: [usize; N]) -> Self {
        for (name, value) in names.split(' ').zip(values) {
            let _ = writeln!(self.0, "constexpr int {name} = {};", value as isize);
        }
        self
    }

    fn with_type(mut self, name: &str, dtype: DType) -> Self {
        let _ = writeln!(self.0, "using {name} = {};", spelling(dtype));
        self
    }

    fn launch(&self, (name, source): Source, entry: &'static str, shape: Shape, arguments: &[u64]) -> Launch {
        Launch::Grid(Grid {
            module: Module { name, definitions: self.0.as_str().into(), source },
            entry,
            blocks: [shape.blocks[0] as u32, shape.blocks[1] as u32, 1],
            threads: shape.threads as u32,
            shared_bytes: shape.shared_bytes as u32,
            arguments: arguments.to_vec(),
        })
    }
}

struct Shape {
    blocks: [usize; 2],
    threads: usize,
    shared_bytes: usize,
}
