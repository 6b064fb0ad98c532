//! Depthwise convolutions, and others with small groups: each vector lane takes a group.
//!
//! A *strip* is a line's worth of groups. A task takes a tile of one image through neighbouring strips, so that memory
//! is read nearly in order. A pass goes from *sources* to *results*: from the input to the output, or back in the input
//! gradient.

mod gradient;
mod places;
mod slide;
mod strip;
mod terms;

use super::patches::Tiling;
use crate::cpu::simd::LINE;
use crate::cpu::team::Limits;
use crate::geometry::product;
use crate::{Conv, Pass};
use terms::{MAX_TERMS, Path};

/// The most channels in a group. Larger groups fill the lanes of the dense products well enough.
pub(super) const MAX_GROUP: usize = 8;
/// The floats of a tile that stay in the L1 cache.
const CACHED: usize = 6 << 10;
/// The positions that pay for a tile's edges. A tile of so few is not halved just to fit the L1 cache.
const FEW_POSITIONS: usize = 96;
/// The weight gradient's slots for each thread: more than one, so that a slow thread can leave some to the others.
const SLOTS_EACH: usize = 2;

/// How a pass is cut up.
pub(super) struct Plan {
    conv: Conv,
    pass: Pass,
    paths: [Path; 2],
    /// The source channels of a group.
    depth: usize,
    /// The result channels of a group.
    width: usize,
    tiling: Tiling,
    /// The copies of a strip's weights in the scratch: one that is packed, or the slots for their gradient.
    copies: usize,
    /// The strips whose weights are in the scratch together.
    strips_at_once: usize,
}

impl Plan {
    /// `None` unless this path suits the pass and can make do with `room` floats of scratch.
    pub fn new(limits: Limits, conv: &Conv, pass: Pass, room: usize) -> Option<Self> {
        let inputs = conv.in_channels / conv.groups;
        let outputs = conv.out_channels / conv.groups;
        let (depth, width) = if pass == Pass::InputGradient { (outputs, inputs) } else { (inputs, outputs) };
        // The dense products give their lanes a group's results, so only many more groups repay sorting them.
        let is_narrow = depth.max(width) <= MAX_GROUP && conv.groups >= 2 * width;
        let terms = product([conv.window.size[0], conv.window.size[1], depth]);
        if !limits.fast || conv.pool || !is_narrow || terms > MAX_TERMS {
            return None;
        }
        let paths = [0, 1].map(|axis| Path::new(&conv.window, axis, pass));
        let tiling = Tiling::of([1, paths[0].positions, paths[1].positions], 1);
        let mut plan = Self { conv: *conv, pass, paths, depth, width, tiling, copies: 1, strips_at_once: 0 };
        if pass == Pass::WeightGradient {
            let slots_each = room / 2 / product([limits.threads, plan.strip_floats()]);
            plan.copies = product([slots_each.clamp(1, SLOTS_EACH), limits.threads]);
        }

        // The weights get a third of the room, or more if one strip needs it.
        let strip_floats = product([plan.copies, plan.strip_floats()]);
        let most = room.saturating_sub(strip_floats.max(room / 3)) / limits.threads;
        plan.tiling = tiling.shrink(|size| {
            let floats = plan.tile_floats(size);
            floats <= most && (floats <= CACHED || product(size) <= FEW_POSITIONS)
        });
        let left = room.saturating_sub(product([limits.threads, plan.floats_each()]));
        plan.strips_at_once = plan.strips().min(left / strip_floats);

        // Under a widely dilated filter, a tile's sources may be more than its patches written out.
        let patches = product([product(plan.tiling.size), terms, LINE]);
        (plan.strips_at_once > 0 && plan.source_floats(plan.tiling.size) <= patches).then_some(plan)
    }

    pub fn scratch_floats(&self, limits: Limits) -> usize {
        product([limits.threads, self.floats_each()]).saturating_add(self.weight_floats())
    }

    fn strips(&self) -> usize {
        self.conv.groups.div_ceil(LINE)
    }

    /// The products behind one result, in all phases together.
    fn terms(&self) -> usize {
        self.conv.window.taps() * self.depth
    }

    /// For each result of a group, a line for each term, and in the forward pass one for the bias.
    fn strip_floats(&self) -> usize {
        self.width * (self.terms() + usize::from(self.pass == Pass::Forward)) * LINE
    }

    fn weight_floats(&self) -> usize {
        product([self.copies, self.strips_at_once, self.strip_floats()])
    }

    fn source_floats(&self, [_, rows, columns]: [usize; 3]) -> usize {
        product([self.paths[0].extent(rows), self.paths[1].extent(columns), self.depth, LINE])
    }

    /// The sources, and for the weight gradient the results' gradients too.
    fn tile_floats(&self, size: [usize; 3]) -> usize {
        let gradients = if self.pass == Pass::WeightGradient { product([product(size), self.width, LINE]) } else { 0 };
        self.source_floats(size).saturating_add(gradients)
    }

    fn floats_each(&self) -> usize {
        self.tile_floats(self.tiling.size)
    }

    /// The floats from one row of staged sources to the next. It is that of a whole tile, also in a smaller one.
    fn pitch(&self) -> usize {
        self.paths[1].extent(self.tiling.size[2]) * self.depth * LINE
    }

    /// The floats from one position's staged sources to the next one's, down and across.
    fn steps(&self) -> [usize; 2] {
        [self.paths[0].step * self.pitch(), self.paths[1].step * self.depth * LINE]
    }

    fn whole(&self) -> [usize; 3] {
        [self.conv.batch, self.paths[0].positions, self.paths[1].positions]
    }
}
