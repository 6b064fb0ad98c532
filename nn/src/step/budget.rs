//! Choosing a plan that keeps a budget, and refusing when there is none.

use tare_core::plan::{Plan, Strategy};
use tare_core::{Bytes, ErrorKind, Result};

use super::describe::{no_room, refusal};
use super::work::{Body, Choice, Planned, Residence, Work};

/// Tiles below this are slow, so they come after micro-batches and recomputation.
const SMALL_TILE: usize = 4 << 20;
pub(crate) const SMALLEST_TILE: usize = 1 << 20;
/// A plan this large is a mistake.
const ABSURD: usize = 1 << 40;

impl<B: Body> Work<'_, B> {
    /// The fastest plan within the budget.
    pub fn plan(&self) -> Result<Planned<B::Ports>> {
        let fastest = self.place(self.fastest())?;
        let peak = fastest.plan.peak_bytes();
        let absurd = "no device has room for this plan";
        match self.options.budget {
            Some(Bytes(budget)) if peak > budget => self.shrink(fastest, budget),
            _ if peak >= ABSURD => Err(refusal(ErrorKind::OutOfMemory, absurd, &fastest.plan, self.batch, "")),
            _ => Ok(fastest),
        }
    }

    /// Refuses a plan that the device has no room for.
    pub fn check_room(&self, plan: &Plan) -> Result<()> {
        let advice = |room| self.verdict(self.largest_batch(|work| work.fits(work.fastest(), room)));
        no_room(plan, self.device, self.batch, advice)
    }

    /// Climbs down from the fastest plan, giving up the cheapest things first.
    fn shrink(&self, mut least: Planned<B::Ports>, budget: usize) -> Result<Planned<B::Ports>> {
        let mut attempt = |choice: Choice| -> Result<Option<Planned<B::Ports>>> {
            let planned = self.place(choice)?;
            if planned.plan.peak_bytes() <= budget {
                return Ok(Some(planned));
            }
            if planned.plan.peak_bytes() < least.plan.peak_bytes() {
                least = planned;
            }
            Ok(None)
        };
        let tight = Choice { strategy: Strategy::Tight, ..self.fastest() };
        for choice in [tight, Choice { tile_bytes: SMALL_TILE, ..tight }, self.lean(SMALL_TILE)] {
            if let Some(planned) = attempt(choice)? {
                return Ok(self.spend_the_rest(planned, budget));
            }
        }
        let coupling = self.splittable().as_ref().err();
        let micro_batch = if coupling.is_some() { self.part() } else { 1 };
        for tile_bytes in [SMALL_TILE, SMALLEST_TILE] {
            let smallest = Choice { micro_batch, ..self.lean(tile_bytes) };
            if attempt(smallest)?.is_some() {
                let split = |parts: usize| Choice { micro_batch: self.part().div_ceil(parts), ..smallest };
                let too_few = last_true(0, self.part() / micro_batch, |parts| !self.fits(split(parts), budget));
                return Ok(self.spend_the_rest(self.place(split(too_few + 1))?, budget));
            }
            if (coupling.is_some() || tile_bytes == SMALLEST_TILE)
                && let Some(planned) = attempt(Choice { strategy: Strategy::Recompute(budget), ..smallest })?
            {
                return Ok(planned);
            }
        }
        let unsplit = coupling.map(|reason| format!(" The batch cannot be split: {reason}."));
        let advice = format!("{}{}", unsplit.unwrap_or_default(), self.verdict(self.largest_whole_batch(budget)));
        let problem = format!("no plan meets the memory budget of {}", Bytes(budget));
        Err(refusal(ErrorKind::Budget, &problem, &least.plan, self.batch, &advice))
    }

    /// Takes back as much of the tiles, and then of the parallel branches, as still fits.
    fn spend_the_rest(&self, planned: Planned<B::Ports>, budget: usize) -> Planned<B::Ports> {
        let within = |choice| self.place(choice).ok().filter(|planned| planned.plan.peak_bytes() <= budget);
        let halvings = std::iter::successors(Some(self.fastest().tile_bytes), |bytes| Some(bytes / 2));
        let mut larger = halvings.take_while(|&bytes| bytes > planned.choice.tile_bytes);
        let wider = larger.find_map(|tile_bytes| within(Choice { tile_bytes, ..planned.choice }));
        let planned = wider.unwrap_or(planned);
        within(Choice { strategy: self.fastest().strategy, ..planned.choice }).unwrap_or(planned)
    }

    /// The least that the whole batch takes without recomputation.
    pub fn lean(&self, tile_bytes: usize) -> Choice {
        let resident = self.body.residence() == Residence::Device;
        Choice { strategy: Strategy::Tight, tile_bytes, resident, micro_batch: self.part() }
    }

    pub fn fits(&self, choice: Choice, limit: usize) -> bool {
        self.place(choice).is_ok_and(|planned| planned.plan.peak_bytes() <= limit)
    }

    /// The largest batch that [`Self::plan`] would not split or refuse.
    pub fn largest_whole_batch(&self, budget: usize) -> Option<usize> {
        let fitting = |tile_bytes, strategy| {
            self.largest_batch(|work| work.fits(Choice { strategy, ..work.lean(tile_bytes) }, budget))
        };
        match self.splittable().is_err() {
            true => fitting(SMALLEST_TILE, Strategy::Recompute(budget)),
            false => fitting(SMALL_TILE, Strategy::Tight).or_else(|| fitting(SMALLEST_TILE, Strategy::Tight)),
        }
    }

    fn largest_batch(&self, fits: impl Fn(&Self) -> bool) -> Option<usize> {
        let fits = |batch| fits(&self.with_batch(batch));
        let most = self.body.largest_useful_batch();
        // From 2, because batch norm may not take a batch of 1.
        let mut low = [2.min(most), 1].into_iter().find(|&batch| fits(batch))?;
        while low < most && fits(2 * low) {
            low = most.min(2 * low);
        }
        Some(last_true(low, (most + 1).min(2 * low), fits))
    }

    /// A sentence on the largest batch, after a space. Work that is written for one batch size gets none.
    fn verdict(&self, largest: Option<usize>) -> String {
        match largest {
            Some(batch) => format!(" The largest batch that fits is {batch}."),
            None if self.batch > 1 && self.record_one(2).is_err() => String::new(),
            None => " No batch size fits.".into(),
        }
    }
}

/// The last number for which `holds`, given that it does for `low` and does not for `high`.
fn last_true(mut low: usize, mut high: usize, holds: impl Fn(usize) -> bool) -> usize {
    while high - low > 1 {
        let middle = low.midpoint(high);
        (low, high) = if holds(middle) { (middle, high) } else { (low, middle) };
    }
    low
}
