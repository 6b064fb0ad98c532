//! Launches `pack.cu`. A step packs all its weights together, since a launch each would take longer than the work.

use super::call::{Call, THREADS, source};
use super::path::{Generation, fast_conv};
use super::{Launch, Operands};
use crate::{Conv, Pass};

/// The packings whose fields fit in a kernel's 4 KiB of arguments.
const CAPACITY: usize = 24;

/// How a path wants its weights.
#[derive(Clone, Copy, Default)]
pub(super) struct Packing {
    pub bytes: usize,
    pub threads: usize,
    /// The struct's fields from `channels` on.
    pub sizes: [usize; 8],
}

/// The arguments are all the weights, then all their packed forms.
pub(super) fn lower(passes: &[(Conv, Pass)], &Operands { target, card, arguments, .. }: &Operands) -> Vec<Launch> {
    let member = |(place, (conv, pass)): (usize, &(Conv, Pass))| {
        let packing = fast_conv(conv, *pass, target, Generation::of(card))?.traits().packing?;
        Some(([arguments[place], arguments[passes.len() + place]], *pass != Pass::Forward, packing))
    };
    let members: Vec<_> = passes.iter().enumerate().filter_map(member).collect();
    let launch = |members: &[([u64; 2], bool, Packing)]| {
        let mut call = Call::new(source!("pack.cu"), "pack", passes[0].0.dtype, 1, 0)
            .with("TENSOR_CORES CAPACITY", [target.uses_tensor_cores().into(), CAPACITY])
            .sizes(&[members.len()]);
        let mut blocks = 0;
        for place in 0..CAPACITY {
            let (pointers, flipped, packing) = members.get(place).copied().unwrap_or_default();
            call = call.pointers(&pointers).sizes(&[blocks, packing.threads, flipped.into()]).divisors(&packing.sizes);
            blocks += packing.threads.div_ceil(THREADS);
        }
        call.blocks([blocks, 1], THREADS)
    };
    members.chunks(CAPACITY).map(launch).collect()
}
