//! Tiles and launches `recurrence.cu`. Every card runs it: without tensor cores, the same tiles take multiply-adds.

use super::call::{Call, THREADS, round_up, source};
use super::fast::MULTIPROCESSORS;
use super::{Launch, Operands};
use crate::geometry::product;
use crate::{Gating, Recurrence};

/// The units and samples that a block may own, from the fewest to the most.
const TILES: [[usize; 2]; 4] = [[16, 8], [16, 16], [32, 16], [32, 32]];
/// What the units and the samples are padded to in the scratch, so that it suits any tile.
const PADDING: usize = 32;
/// A block's tile in a cluster, which gives each thread one unit of one sample.
const CLUSTER_TILE: [usize; 2] = [32, 8];
/// The units of 8 blocks, which any card with clusters can join. Their weights then fill half of the registers.
const CLUSTER_WIDTH: usize = 256;
/// Enough for `Shared` in the source at that width.
const CLUSTER_SHARED_BYTES: usize = 44 << 10;

/// The bytes of the packed weights, and of what blocks send each other.
fn areas(&Recurrence { gating, samples, width, dtype, .. }: &Recurrence, is_gradient: bool) -> [usize; 2] {
    let [samples, width] = [samples, width].map(|len| round_up(len, PADDING));
    let sent = if is_gradient { gating.gates() } else { 1 };
    [product([gating.gates(), width, width, dtype.size()]), product([2, samples, sent, width, dtype.size()])]
}

pub(super) fn scratch_bytes(recurrence: &Recurrence, is_gradient: bool) -> usize {
    areas(recurrence, is_gradient).into_iter().fold(0, usize::saturating_add)
}

pub(super) fn lower(recurrence: &Recurrence, is_gradient: bool, operands: &Operands) -> Vec<Launch> {
    let &Operands { target, card, arguments, scratch, .. } = operands;
    let Recurrence { gating, samples, len, width, reverse, dtype } = *recurrence;
    let padded = round_up(width, PADDING);
    let tensor_cores = operands.has_tensor_cores();
    let blocks = |[units, rows]: [usize; 2]| padded / units * samples.div_ceil(rows);
    let in_cluster = width <= CLUSTER_WIDTH && target.fast && card.capability >= 90;
    // Larger tiles read less, as long as they fill the card. Multiply-adds need four times the registers for sums.
    let tiles = &TILES[..if tensor_cores { TILES.len() } else { 2 }];
    let alone = tiles.iter().find(|&&tile| blocks(tile) <= MULTIPROCESSORS).unwrap_or(&tiles[tiles.len() - 1]);
    let tile @ [units, rows] = if in_cluster { CLUSTER_TILE } else { *alone };

    let warps = THREADS / 32;
    let [members, sums] = if is_gradient { [warps, units] } else { [warps * 16 / units, gating.gates() * units] };
    let shared_bytes = if in_cluster { CLUSTER_SHARED_BYTES } else { members * rows * (sums + 4) * size_of::<f32>() };
    let [packed_bytes, mail_bytes] = areas(recurrence, is_gradient);
    let extent = product([samples, len, gating.gates(), width]).max(packed_bytes).max(mail_bytes);
    let call = |entry| {
        Call::new(source!("recurrence.cu"), entry, dtype, 16 / dtype.size(), extent)
            .with_macro("GRADIENT", &u8::from(is_gradient).to_string())
            .with_macro("CLUSTER", &u8::from(in_cluster).to_string())
            .with_constant("TENSOR_CORES", tensor_cores.into())
            .with_constant("GATES", gating.gates())
            .with_constant("SAVED", Gating::SAVED)
            .with_constant("WIDTH", width)
            .with_constant("PADDED", padded)
            .with_constant("UNITS", units)
            .with_constant("ROWS", rows)
            .with_constant("MEMBERS", members)
            .with_constant("SHARED_BYTES", shared_bytes)
            .pointers(arguments)
            .pointers(&[scratch, scratch + packed_bytes as u64])
            .sizes(&[samples, len, reverse.into()])
    };
    let pack = call("pack_recurrent").sizes(&[0]).blocks([packed_bytes / dtype.size() / THREADS, 1], THREADS);
    let recur = call("recur").with_shared_bytes(shared_bytes);
    let turns = 0..=if in_cluster { 0 } else { len };
    let turns = turns.map(|turn| recur.clone().sizes(&[turn]).blocks([blocks(tile), 1], THREADS));
    [pack].into_iter().chain(turns).collect()
}
