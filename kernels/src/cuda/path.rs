//! Chooses how a pass of a convolution or a linear layer is run. The choice depends on the kernel and on the card's
//! generation alone, and a plan has room for that of every generation.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use super::conv::Tiling;
use super::fast::{Convolve, Correlate, CorrelateGroups, Dense, HOPPER_SHARED_BYTES, SHARED_BYTES};
use super::pack::Packing;
use super::{Card, Launch, Operands, depthwise};
use crate::{Conv, Kernel, Pass, Target};

/// Where newer cards have a fast path, older ones make do with tiles of this size, so that no plan holds large ones.
const FALLBACK_TILE_BYTES: usize = 4 << 20;
/// The choices that are remembered. Each is a search among thousands of tilings, and is asked for several times.
const REMEMBERED: usize = 4096;

/// Cards by the instructions that they have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Generation {
    Turing,
    /// `mma.sync` on tf32 and bf16, and asynchronous copies.
    Ampere,
    /// Also `wgmma`, which later cards lack.
    Hopper,
}

impl Generation {
    pub const ALL: [Self; 3] = [Self::Turing, Self::Ampere, Self::Hopper];

    pub fn of(card: &Card) -> Self {
        match (card.capability, card.shared_bytes) {
            (90, HOPPER_SHARED_BYTES..) => Self::Hopper,
            (80.., SHARED_BYTES..) => Self::Ampere,
            _ => Self::Turing,
        }
    }
}

/// What a plan must know of a path.
#[derive(Default)]
pub(super) struct Traits {
    pub scratch_bytes: usize,
    pub packing: Option<Packing>,
    /// Whether it gains by applying a [`Feed`](super::expression::Feed) to its input.
    pub takes_feed: bool,
}

/// One way to run a pass.
pub(super) trait Path: Send + Sync {
    fn traits(&self) -> Traits;

    /// If it can sum its output's moments: for how many parts of the rows, on a card of this many multiprocessors.
    fn moment_parts(&self, _multiprocessors: usize) -> Option<usize> {
        None
    }

    fn lower(&self, operands: &Operands) -> Vec<Launch>;
}

type Chosen = Arc<dyn Path>;

/// For a convolution or a linear layer.
pub(super) fn choose(kernel: &Kernel, target: &Target, generation: Generation, is_fed: bool) -> Chosen {
    let fast = |generation| match *kernel {
        Kernel::Conv(conv, pass) => fast_conv(&conv, pass, target, generation),
        Kernel::Linear(_, _) if generation == Generation::Turing => None,
        Kernel::Linear(linear, pass) => Dense::choose(&linear, pass, target).map(shared),
        _ => None,
    };
    fast(generation).unwrap_or_else(|| {
        let (conv, pass) = match *kernel {
            Kernel::Linear(linear, pass) => (linear.as_conv(), pass),
            Kernel::Conv(conv, pass) => (conv.flattened(), pass),
            _ => unreachable!("{kernel:?} has only one way to run"),
        };
        let enough =
            fast(Generation::Hopper).map_or(usize::MAX, |it| it.traits().scratch_bytes.max(FALLBACK_TILE_BYTES));
        shared(Tiling::new(conv, pass, is_fed, &Target { tile_bytes: target.tile_bytes.min(enough), ..*target }))
    })
}

/// Whether the newest cards have a fast path for this pass.
pub(crate) fn is_fast(conv: &Conv, pass: Pass, target: &Target) -> bool {
    fast_conv(conv, pass, target, Generation::Hopper).is_some()
}

pub(crate) fn packed_bytes(conv: &Conv, pass: Pass, target: &Target) -> usize {
    let paths = Generation::ALL.into_iter().filter_map(|generation| fast_conv(conv, pass, target, generation));
    paths.filter_map(|path| path.traits().packing).map(|packing| packing.bytes).fold(0, usize::max)
}

fn shared(path: impl Path + 'static) -> Chosen {
    Arc::new(path)
}

pub(super) fn fast_conv(conv: &Conv, pass: Pass, target: &Target, generation: Generation) -> Option<Chosen> {
    type Known = HashMap<(Conv, Pass, Target, bool), Option<Chosen>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    if generation == Generation::Turing && conv.groups == 1 {
        return None;
    }
    let has_warpgroups = generation == Generation::Hopper && target.uses_tensor_cores() && conv.groups == 1;
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if known.len() == REMEMBERED {
        known.clear();
    }
    let key = (*conv, pass, *target, has_warpgroups);
    known.entry(key).or_insert_with(|| search(conv, pass, target, has_warpgroups)).clone()
}

fn search(conv: &Conv, pass: Pass, target: &Target, has_warpgroups: bool) -> Option<Chosen> {
    match pass {
        Pass::WeightGradient if conv.groups > 1 => depthwise::Gradient::choose(conv, target).map(shared),
        _ if conv.groups > 1 => depthwise::Slide::choose(conv, pass, target).map(shared),
        Pass::WeightGradient => {
            let by_warps = Correlate::choose(&conv.flattened(), target);
            let is_faster = |it: &CorrelateGroups| by_warps.as_ref().is_none_or(|other| it.cycles() < other.cycles());
            let by_groups = has_warpgroups.then(|| CorrelateGroups::choose(&conv.flattened(), target)).flatten();
            by_groups.filter(is_faster).map(shared).or(by_warps.map(shared))
        }
        _ => Convolve::choose(&conv.flattened(), pass, target, has_warpgroups).map(shared),
    }
}
