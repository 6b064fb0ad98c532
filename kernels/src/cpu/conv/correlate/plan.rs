//! How a correlation is cut into tasks, and the scratch that they take.

use crate::cpu::conv::patches::{Axis, Patches, Tiling};
use crate::cpu::conv::winograd::Winograd;
use crate::cpu::conv::{Groups, ROWS, gcd};
use crate::cpu::simd::{LINE, padded};
use crate::cpu::team::Limits;
use crate::geometry::product;
use crate::{Conv, Pass};

/// Up to this many tiles, transforming wide filters again for each costs less than fetching them from the L3 cache.
const FEW_TILES: usize = 2;

/// How a pass is cut up. A *unit* is a block of one group's filters; as many are packed at once as there is room for.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// For the input gradient, those of a phase that is as large as any.
    pub patches: Patches,
    pub winograd: Option<Winograd>,
    pub groups: usize,
    /// The channels that one group reads and writes.
    pub channels: [usize; 2],
    /// The filters in a unit, in whole lines.
    pub width: usize,
    pub units_at_once: usize,
    pub tiling: Tiling,
    /// Whether each task packs its own filters, a block of channels at a time, in its thread's part of their room.
    pub packs_apart: bool,
}

impl Plan {
    pub fn new(limits: Limits, conv: &Conv, pass: Pass) -> Self {
        let direct = Self::by(None, limits, conv, pass);
        let attempt = |winograd: Winograd| {
            let plan = Self::by(Some(winograd), limits, conv, pass);
            let is_worthwhile = winograd.is_worthwhile(plan.tiling.size, plan.width, plan.channels[1]);
            (is_worthwhile && plan.floats(limits) <= winograd.room).then_some(plan)
        };
        Winograd::choices(limits, conv, pass, direct.floats(limits)).find_map(attempt).unwrap_or(direct)
    }

    fn by(winograd: Option<Winograd>, limits: Limits, conv: &Conv, pass: Pass) -> Self {
        let (mut axes, Groups { count: groups, mut channels, lanewise }) = (Axis::of(conv), Groups::of(limits, conv));
        if pass == Pass::InputGradient {
            channels.rotate_left(usize::from(!lanewise));
            axes = [0, 1].map(|axis| {
                let (Axis { taps, stride, dilation, .. }, pixels) = (axes[axis], conv.window.input[axis]);
                let (period, dilation) = (stride / gcd(stride, dilation), dilation / gcd(stride, dilation));
                Axis { positions: pixels.div_ceil(stride), taps: taps.div_ceil(period), origin: 0, stride: 1, dilation }
            });
        }
        let patches = Patches::new(axes, limits.fast, lanewise);
        let unit = winograd.map_or(1 + usize::from(conv.pool && pass == Pass::Forward), |winograd| winograd.side);
        let tiling = Tiling::of(patches.whole(ROWS), unit);
        let mut plan =
            Self { patches, winograd, groups, channels, width: LINE, units_at_once: 1, tiling, packs_apart: false };
        let room = winograd.map_or(limits.floats, |winograd| winograd.room) / 2;
        let most = (room / plan.unit_floats()).clamp(1, if lanewise { 1 } else { 8 });
        let strips = channels[1].div_ceil(LINE);
        plan.width = LINE * if winograd.is_some() { strips.div_ceil(strips.div_ceil(most)) } else { strips.min(most) };
        plan.units_at_once = (room / plan.unit_floats()).clamp(1, plan.units());
        plan.tiling = tiling.shrink(|size| {
            let floats = plan.floats_each(size);
            match winograd {
                Some(winograd) => winograd.suits(limits, size, floats, plan.packed_floats()),
                None => product(size) <= ROWS && floats <= limits.floats_each(),
            }
        });
        plan
    }

    /// The same scratch, cut into enough tasks for this batch. Winograd's tiles have few squares to spare, so its units
    /// get narrower first.
    pub fn shared_out(mut self, limits: Limits, batch: usize) -> Self {
        let whole = self.patches.whole(batch);
        let Some(winograd) = self.winograd else {
            return Self { tiling: self.tiling.at_least(limits.tasks().div_ceil(self.units_at_once), whole), ..self };
        };
        let room = self.packed_floats();
        let narrow = Self { width: self.width.min(4 * LINE), packs_apart: true, units_at_once: 1, ..self };
        let is_wide = self.unit_floats() > 2 * limits.floats_each();
        if is_wide && self.tiling.count(whole) <= FEW_TILES {
            let widths = [narrow.width, padded(narrow.width / 2)].map(|width| Self { width, ..narrow });
            if let Some(plan) = widths.into_iter().find(|plan| limits.threads * plan.own_floats() <= room) {
                self = Self { units_at_once: plan.units(), ..plan };
            }
        }
        while self.units_at_once * self.tiling.count(whole) < limits.tasks() / 2 && self.width > 3 * LINE {
            self.width = padded(self.width / 2);
            self.units_at_once =
                if self.packs_apart { self.units() } else { self.units().min(room / self.unit_floats()) };
        }
        let tiling = self.tiling.shrink(|size| {
            winograd.squares(size) < 12 || self.units_at_once * Tiling::of(size, 1).count(whole) >= limits.threads
        });
        Self { tiling, ..self }
    }

    pub fn units(&self) -> usize {
        product([self.groups, self.channels[1].div_ceil(self.width)])
    }

    /// The floats of a unit's filters for so many of the channels that it reads.
    pub fn filter_floats(&self, channels: usize) -> usize {
        let Some(winograd) = self.winograd else { return product([self.patches.taps(), channels, self.width]) };
        // Each block of channels has planes of its own, with a row to spare for their pitch.
        product([winograd.plane_count(), channels.saturating_add(channels.div_ceil(Winograd::DEPTH)), self.width])
    }

    pub fn unit_floats(&self) -> usize {
        self.filter_floats(self.channels[0])
    }

    /// The filters that all threads read.
    pub fn packed_floats(&self) -> usize {
        if self.packs_apart { 0 } else { product([self.units_at_once, self.unit_floats()]) }
    }

    /// Those that a thread packs for itself.
    pub fn own_floats(&self) -> usize {
        if self.packs_apart { self.filter_floats(self.channels[0].min(Winograd::DEPTH)) } else { 0 }
    }

    /// For a tile of this size: its pixels, their planes, and its sums or their planes.
    pub fn areas(&self, size: [usize; 3]) -> [usize; 3] {
        let Some(winograd) = self.winograd else {
            return [self.patches.floats(size, self.channels[0]), 0, product([product(size), self.width])];
        };
        let depth = padded(self.channels[0].min(Winograd::DEPTH));
        let [squares, positions] = [winograd.squares(size), product(winograd.rounded(size))];
        // The sums take the pixels' place in the end.
        let pixels = self.patches.floats(winograd.rounded(size), depth).max(product([positions, self.width]));
        [pixels, winograd.floats(squares, depth), winograd.floats(squares, self.width)]
    }

    pub fn floats_each(&self, size: [usize; 3]) -> usize {
        self.areas(size).into_iter().fold(self.own_floats(), usize::saturating_add)
    }

    pub fn floats(&self, limits: Limits) -> usize {
        product([limits.threads, self.floats_each(self.tiling.size)]).saturating_add(self.packed_floats())
    }
}
