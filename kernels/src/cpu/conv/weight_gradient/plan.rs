//! The blocks, slots and tiles of a weight's gradient, and the scratch that they take.

use crate::cpu::conv::patches::{Axis, Patches, Tiling};
use crate::cpu::conv::winograd::Winograd;
use crate::cpu::conv::{Groups, ROWS, sparse};
use crate::cpu::simd::{LINE, padded};
use crate::cpu::team::Limits;
use crate::geometry::product;
use crate::{Conv, Pass};

pub(super) struct Plan {
    pub patches: Patches,
    pub sparse: bool,
    pub winograd: Option<Winograd>,
    /// The input and output channels of a block.
    pub block: [usize; 2],
    pub slots: usize,
    pub tiling: Tiling,
}

impl Plan {
    pub fn new(limits: Limits, conv: &Conv) -> Self {
        let direct = Self::by(None, false, limits, conv);
        if sparse::applies(limits, conv) {
            // Its slots are padded to whole lines and bundles, so it may have room for fewer.
            let plan = Self::by(None, true, limits, conv);
            let excess = plan.floats(limits).saturating_sub(limits.room(direct.floats(limits)));
            let fewer = excess.div_ceil(plan.slot_floats()).next_multiple_of(limits.threads);
            if fewer < plan.slots {
                return Self { slots: plan.slots - fewer, ..plan };
            }
        }
        let attempt = |winograd: Winograd| {
            let plan = Self::by(Some(winograd), false, limits, conv);
            let sides =
                [0, 1].map(|side| [plan.block[side], [conv.in_channels, conv.out_channels][side] / conv.groups]);
            // Both operands are transformed for each block, so one of its sides may be short.
            let is_worthwhile = sides.iter().any(|&[block, all]| winograd.is_worthwhile(plan.tiling.size, block, all));
            (is_worthwhile && plan.floats(limits) <= winograd.room).then_some(plan)
        };
        let mut choices = Winograd::choices(limits, conv, Pass::WeightGradient, direct.floats(limits));
        choices.find_map(attempt).unwrap_or(direct)
    }

    fn by(winograd: Option<Winograd>, sparse: bool, limits: Limits, conv: &Conv) -> Self {
        let axes = Axis::of(conv);
        let Groups { channels: [inputs, outputs], lanewise, .. } = Groups::of(limits, conv);
        // Dense sums over overlapping patches go an image at a time, which needs images of some size.
        let overlap = sparse || winograd.is_some() || limits.fast && product(axes.map(|axis| axis.positions)) >= 48;
        let patches = Patches::new(axes, overlap, lanewise);
        let inputs = if sparse { padded(inputs) } else { inputs };
        let (most, floats) = winograd.map_or((128, limits.floats), |winograd| (Winograd::DEPTH, winograd.room));
        let mut block = [inputs.min(64), padded(outputs).min(if lanewise { LINE } else { most })];
        let room = |block| floats / 2 / slot_floats(&patches, sparse, winograd, block);
        let crowded = |block: [usize; 2]| sparse && block[1] * sparse::FLOATS_PER_FILTER > limits.floats_each() / 2;
        while crowded(block) && block[1] > LINE {
            block[1] = padded(block[1] / 2);
        }
        let least = limits.threads.saturating_mul(if winograd.is_some() { 1 } else { 2 });
        while room(block) < least && block[0].max(block[1]) > LINE {
            let longer = usize::from(block[1] > block[0]);
            block[longer] = padded(block[longer] / 2);
        }
        let slots = room(block).clamp(1, if winograd.is_some() { least } else { limits.tasks() });
        let slots = if slots > limits.threads { slots - slots % limits.threads } else { slots };
        let images = if patches.overlap && !sparse && winograd.is_none() { 1 } else { ROWS };
        let tiling =
            Tiling::of(patches.whole(images), winograd.map_or(1 + usize::from(sparse), |winograd| winograd.side));
        let plan = Self { patches, sparse, winograd, block, slots, tiling };
        let tiling = tiling.shrink(|size| match (winograd, plan.floats_each(size)) {
            (Some(winograd), floats) => winograd.suits(limits, size, floats, product([slots, plan.slot_floats()])),
            (None, floats) if sparse => sparse::suits(&patches, size) && floats <= limits.floats_each(),
            (None, floats) => product(size) <= ROWS && floats <= limits.floats_each(),
        });
        Self { tiling, ..plan }
    }

    pub fn floats(&self, limits: Limits) -> usize {
        let slots = product([self.slots, self.slot_floats()]);
        product([limits.threads, self.floats_each(self.tiling.size)]).saturating_add(slots)
    }

    /// Patches of the output's gradient.
    pub fn positions(&self) -> Patches {
        Patches { axes: self.patches.axes.map(|axis| Axis { taps: 1, origin: 0, stride: 1, ..axis }), ..self.patches }
    }

    pub fn slot_floats(&self) -> usize {
        slot_floats(&self.patches, self.sparse, self.winograd, self.block)
    }

    /// For a tile of this size: the pixels that go through a transform, the left factor, and the right one.
    pub fn areas(&self, size: [usize; 3]) -> [usize; 3] {
        let [inputs, outputs] = self.block;
        match self.winograd {
            Some(winograd) => {
                let (squares, size) = (winograd.squares(size), winograd.rounded(size));
                let pixels = self.patches.floats(size, padded(inputs)).max(product([product(size), outputs]));
                [pixels, winograd.floats(squares, inputs), winograd.floats(squares, outputs)]
            }
            None if self.sparse => [0, self.patches.floats(size, LINE), sparse::FLOATS_PER_FILTER * outputs],
            None => [0, self.patches.floats(size, inputs), product([product(size), outputs])],
        }
    }

    pub fn floats_each(&self, size: [usize; 3]) -> usize {
        self.areas(size).into_iter().fold(0, usize::saturating_add)
    }
}

fn slot_floats(patches: &Patches, sparse: bool, winograd: Option<Winograd>, [inputs, outputs]: [usize; 2]) -> usize {
    let taps = if sparse { sparse::bundled(patches.taps()) } else { patches.taps() };
    winograd.map_or(product([taps, inputs, outputs]), |winograd| winograd.floats(inputs, outputs))
}
