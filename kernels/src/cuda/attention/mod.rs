//! Tiles and launches `attention.cu`. Every card runs it: without tensor cores, the same tiles take multiply-adds.

use super::call::{Call, Source, round_up, source};
use super::fast::SHARED_BYTES;
use super::{Card, Launch, Operands};
use crate::geometry::product;
use crate::{Attention, Mask, Real};

const SOURCE: Source = source!("attention.cu");
/// The rows of a warp, and what the sides of all tiles are multiples of.
const TILE: usize = 16;
/// What the queries' pass leaves for the keys' pass about each query: `Summary` in the source.
const SUMMARY_BYTES: usize = 16;

/// What a block owns some rows of. The other side's rows go by, a step at a time.
#[derive(Clone, Copy, PartialEq)]
enum Owned {
    Outputs,
    QueryGradients,
    KeyGradients,
}

#[derive(Clone, Copy)]
struct Tiling<'a> {
    attention: &'a Attention,
    owned: Owned,
    warps: usize,
    /// The other side's rows in one step.
    step: usize,
}

pub(super) fn forward(attention: &Attention, operands: &Operands) -> Launch {
    Tiling::choose(attention, Owned::Outputs, operands.card).launch(operands)
}

pub(super) fn gradient(attention: &Attention, operands: &Operands) -> Vec<Launch> {
    let launch = |owned| Tiling::choose(attention, owned, operands.card).launch(operands);
    vec![launch(Owned::QueryGradients), launch(Owned::KeyGradients)]
}

pub(super) fn gradient_scratch_bytes(attention: &Attention) -> usize {
    product([attention.all_heads(), attention.queries, SUMMARY_BYTES])
}

impl<'a> Tiling<'a> {
    /// The most warps, and then the longest step, that the lengths can fill and that fit. All cards from capability 8.0
    /// on are given the same room, so that they sum in one order.
    fn choose(attention: &'a Attention, owned: Owned, card: &Card) -> Self {
        let smallest = Self { attention, owned, warps: 1, step: TILE };
        let [own, other] = smallest.lengths();
        // A gradient pass has two tiles of scores in registers, beside its sums.
        let longest = round_up(other, TILE).min(if owned == Owned::Outputs { 64 } else { 32 });
        let steps = [longest, longest.min(32), TILE];
        let warps = (1..=own.div_ceil(TILE).min(4)).rev();
        let mut candidates = warps.flat_map(|warps| steps.map(|step| Self { warps, step, ..smallest }));
        candidates.find(|tiling| tiling.shared_bytes() <= SHARED_BYTES.min(card.shared_bytes)).unwrap_or(smallest)
    }

    /// Of the side that blocks own, and of the one that goes by.
    fn lengths(&self) -> [usize; 2] {
        let &Attention { queries, keys, .. } = self.attention;
        if self.owned == Owned::KeyGradients { [keys, queries] } else { [queries, keys] }
    }

    /// The block's own rows, and two steps: one in use, and one on its way.
    fn shared_bytes(&self) -> usize {
        let &Attention { width, value_width, dtype, .. } = self.attention;
        let [key, value] = [width, value_width].map(|width| round_up(width, TILE) * dtype.size() + 16);
        let own_row = if self.owned == Owned::Outputs { key } else { key + value };
        let summary = if self.owned == Owned::KeyGradients { SUMMARY_BYTES } else { 0 };
        self.warps * TILE * own_row + 2 * self.step * (key + value + summary)
    }

    fn launch(&self, operands: &Operands) -> Launch {
        let Attention { heads, queries, keys, width, value_width, scoring, dtype, ref strides, .. } = *self.attention;
        let (entry, switch) = match self.owned {
            Owned::Outputs => ("attend", "OUTPUTS"),
            Owned::QueryGradients => ("query_gradients", "QUERY_GRADIENTS"),
            Owned::KeyGradients => ("key_gradients", "KEY_GRADIENTS"),
        };
        let masks: String = scoring.masks.iter().enumerate().filter_map(|(at, &mask)| Some(spell(at, mask?))).collect();
        let blocks = self.lengths()[0].div_ceil(self.warps * TILE);
        // `Index` is for offsets within a head.
        let extent = strides.iter().map(|strides| product([queries.max(keys), strides[2]])).max().unwrap_or(0);
        let mut call = Call::new(SOURCE, entry, dtype, 16 / dtype.size(), extent)
            .with_macro(switch, "")
            .with_macro("SCALE", &literal(scoring.scale))
            .with_macro("MASKS", &masks)
            .with_constant("MAX_MASKS", scoring.masks.len())
            .with_constant("CAUSAL", scoring.is_causal().into())
            .with_constant("TENSOR_CORES", operands.has_tensor_cores().into())
            .with_constant("HEADS", heads)
            .with_constant("QUERIES", queries)
            .with_constant("KEYS", keys)
            .with_constant("WIDTH", width)
            .with_constant("VALUE_WIDTH", value_width)
            .with_constant("WARPS", self.warps)
            .with_constant("STEP", self.step)
            .with_constant("BLOCKS", blocks)
            .with_constant("SHARED_BYTES", self.shared_bytes());
        for (&address, strides) in operands.arguments.iter().zip(strides) {
            call = call.pointers(&[address]).sizes(strides);
        }
        let scratch = (self.owned != Owned::Outputs).then_some(operands.scratch);
        let grid = [product([self.attention.all_heads(), blocks]), 1];
        call.pointers(scratch.as_slice()).with_shared_bytes(self.shared_bytes()).blocks(grid, 32 * self.warps)
    }
}

/// A call of one of `Score`'s methods.
fn spell(place: usize, mask: Mask) -> String {
    match mask {
        Mask::Add { factor } => format!(".add(masks[{place}], {})", literal(factor)),
        Mask::Replace { where_zero, value } => format!(".replace(masks[{place}], {where_zero}, {})", literal(value)),
        Mask::Causal { replaces } => format!(".causal({replaces})"),
    }
}

fn literal(number: Real) -> String {
    format!("__uint_as_float({:#x}u)", number.0.to_bits())
}
