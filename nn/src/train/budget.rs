//! Choosing a plan that keeps a budget, describing it, and refusing when there is none.

use tare_core::diagnosis::free_and_total;
use tare_core::plan::{LayerMemory, MemoryReport, Strategy};
use tare_core::{Bytes, Error, ErrorKind, Param, Precision, Result, Session};

use super::job::{Choice, Job, Planned};

/// Tiles below this are slow, so they come after micro-batches and recomputation.
const SMALL_TILE: usize = 4 << 20;
const SMALLEST_TILE: usize = 1 << 20;
/// A plan this large is a mistake.
const ABSURD: usize = 1 << 40;

impl Job<'_> {
    /// The fastest plan within the budget.
    pub fn plan(&self) -> Result<Planned> {
        let fastest = self.place(self.fastest())?;
        match self.options.budget {
            Some(Bytes(budget)) if fastest.plan.peak_bytes() > budget => self.shrink(fastest, budget),
            _ if fastest.plan.peak_bytes() >= ABSURD => {
                Err(self.refusal(ErrorKind::OutOfMemory, "no device has room for this plan", &fastest, ""))
            }
            _ => Ok(fastest),
        }
    }

    /// Refuses a plan that the device has no room for.
    pub fn check_room(&self, planned: &Planned) -> Result<()> {
        let Some(room) = Session::room(&planned.plan)?.filter(|&room| room < planned.plan.peak_bytes()) else {
            return Ok(());
        };
        let largest = self.largest_batch(|job| job.fits(job.fastest(), room));
        let advice = format!(" {} A memory budget lets the planner save memory by itself.", verdict(largest));
        let total = free_and_total(self.device)?.map(|(_, total)| format!(" of {}", Bytes(total)));
        let problem = format!("{} has only {} free{}", self.device, Bytes(room), total.unwrap_or_default());
        Err(self.refusal(ErrorKind::OutOfMemory, &problem, planned, &advice))
    }

    /// Climbs down from the fastest plan, giving up the cheapest things first.
    fn shrink(&self, mut least: Planned, budget: usize) -> Result<Planned> {
        let mut attempt = |choice: Choice| -> Result<Option<Planned>> {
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
        let coupling = self.coupling();
        let micro_batch = if coupling.is_some() { self.batch } else { 1 };
        for tile_bytes in [SMALL_TILE, SMALLEST_TILE] {
            let smallest = Choice { micro_batch, ..self.lean(tile_bytes) };
            if attempt(smallest)?.is_some() {
                let split = |parts: usize| Choice { micro_batch: self.batch.div_ceil(parts), ..smallest };
                let too_few = last_true(0, self.batch / micro_batch, |parts| !self.fits(split(parts), budget));
                return Ok(self.spend_the_rest(self.place(split(too_few + 1))?, budget));
            }
            if (coupling.is_some() || tile_bytes == SMALLEST_TILE)
                && let Some(planned) = attempt(Choice { strategy: Strategy::Recompute(budget), ..smallest })?
            {
                return Ok(planned);
            }
        }
        let unsplit = coupling.as_ref().map(|reason| format!(" The batch cannot be split: {reason}."));
        let largest = self.largest_whole_batch(budget, coupling.is_some());
        let advice = format!("{} {}", unsplit.unwrap_or_default(), verdict(largest));
        let problem = format!("no plan meets the memory budget of {}", Bytes(budget));
        Err(self.refusal(ErrorKind::Budget, &problem, &least, &advice))
    }

    /// Takes back as much of the tiles, and then of the parallel branches, as still fits.
    fn spend_the_rest(&self, planned: Planned, budget: usize) -> Planned {
        let within = |choice| self.place(choice).ok().filter(|planned| planned.plan.peak_bytes() <= budget);
        let halvings = std::iter::successors(Some(self.fastest().tile_bytes), |bytes| Some(bytes / 2));
        let mut larger = halvings.take_while(|&bytes| bytes > planned.choice.tile_bytes);
        let wider = larger.find_map(|tile_bytes| within(Choice { tile_bytes, ..planned.choice }));
        let planned = wider.unwrap_or(planned);
        within(Choice { strategy: self.fastest().strategy, ..planned.choice }).unwrap_or(planned)
    }

    /// The least that the whole batch takes without recomputation.
    fn lean(&self, tile_bytes: usize) -> Choice {
        Choice { strategy: Strategy::Tight, tile_bytes, resident: self.is_benchmark(), micro_batch: self.batch }
    }

    fn fits(&self, choice: Choice, limit: usize) -> bool {
        self.place(choice).is_ok_and(|planned| planned.plan.peak_bytes() <= limit)
    }

    /// The largest batch that [`Self::plan`] would not split or refuse.
    fn largest_whole_batch(&self, budget: usize, coupled: bool) -> Option<usize> {
        let fitting = |tile_bytes, strategy| {
            self.largest_batch(|job| job.fits(Choice { strategy, ..job.lean(tile_bytes) }, budget))
        };
        match coupled {
            true => fitting(SMALLEST_TILE, Strategy::Recompute(budget)),
            false => fitting(SMALL_TILE, Strategy::Tight).or_else(|| fitting(SMALLEST_TILE, Strategy::Tight)),
        }
    }

    fn largest_batch(&self, fits: impl Fn(&Self) -> bool) -> Option<usize> {
        let (fits, most) = (|batch| fits(&self.with_batch(batch)), self.largest_useful_batch());
        // From 2, because batch norm may not take a batch of 1.
        let mut low = [2.min(most), 1].into_iter().find(|&batch| fits(batch))?;
        while low < most && fits(2 * low) {
            low = most.min(2 * low);
        }
        Some(last_true(low, (most + 1).min(2 * low), fits))
    }

    fn refusal(&self, kind: ErrorKind, problem: &str, planned: &Planned, advice: &str) -> Error {
        let (report, peak) = (planned.plan.report(), planned.plan.peak_bytes());
        let largest = |mut rows: Vec<(String, usize)>| {
            rows.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
            let rows = rows.iter().take(3).filter(|(_, bytes)| *bytes > 0);
            rows.map(|(name, bytes)| format!("{name} {}", Bytes(*bytes))).collect::<Vec<_>>().join(", ")
        };
        let named = |layer: &LayerMemory| (format!("{} ({})", layer.name, layer.kind), layer.total_bytes());
        let layers = largest(report.layers.iter().map(named).collect());
        let other = largest(report.other.into_iter().map(|row| (row.name, row.bytes)).collect());
        let needs = format!("a batch of {} needs {} ({peak} bytes)", self.batch, Bytes(peak));
        Error::new(kind, format!("{problem}: {needs}. The largest layers: {layers}. Besides them: {other}.{advice}"))
    }

    /// The plan's report, with what it was made for and what was done to keep the budget.
    pub fn report(&self, planned: &Planned) -> MemoryReport {
        let mut report = planned.plan.report();
        report.batch_size = self.batch;
        report.micro_batch_size = planned.choice.micro_batch;
        report.arguments = self.arguments();
        report.host.extend((self.host_bytes > 0).then(|| ("the data", self.host_bytes).into()));
        if self.batch < self.options.batch_size {
            report.notes.push(format!("There are only {} samples, so they make one batch.", self.batch));
        }
        report.notes.extend(self.unusable_leftover().map(|cause| {
            format!("The one sample that is left after each epoch's full batches is skipped, because of {cause}.")
        }));
        let savings = self.savings(planned.choice).into_iter();
        report.notes.extend(savings.map(|saving| format!("To meet the budget, {saving}.")));
        report
    }

    /// What a choice gives up.
    fn savings(&self, choice: Choice) -> Vec<String> {
        let (fastest, mut savings) = (self.fastest(), Vec::new());
        let Choice { strategy, tile_bytes, resident, micro_batch } = choice;
        if self.device.is_cuda() && strategy != fastest.strategy {
            savings.push("space is reused as soon as it is free, so fewer kernels run side by side".into());
        }
        if tile_bytes < fastest.tile_bytes {
            savings.push(format!("column tiles are kept within {}", Bytes(tile_bytes)));
        }
        if resident != fastest.resident {
            savings.push("the data is streamed rather than kept on the device".into());
        }
        if let parts @ 2.. = self.batch.div_ceil(micro_batch) {
            savings.push(format!("each batch runs as {parts} micro-batches of up to {micro_batch} samples"));
        }
        if let Strategy::Recompute(_) = strategy {
            let why = self.coupling().map_or(String::new(), |why| format!("; {why}, which rules out micro-batches"));
            savings.push(format!("some activations are dropped and computed again for the backward pass{why}"));
        }
        savings
    }

    /// The report of a plan that is not to be run, with the largest batch that fits the budget. Finding that takes many
    /// plans, so a run does not wait for it.
    pub fn survey(&self) -> Result<MemoryReport> {
        let mut report = self.report(&self.plan()?);
        let Some(Bytes(budget)) = self.options.budget else { return Ok(report) };
        let (coupling, is_split) = (self.coupling(), report.micro_batch_size < report.batch_size);
        report.largest_batch_size = self.largest_whole_batch(budget, coupling.is_some());
        let two = self.with_batch(2);
        let splits =
            coupling.is_none() && (is_split || two.fits(Choice { micro_batch: 1, ..two.lean(SMALLEST_TILE) }, budget));
        report.notes.extend(report.largest_batch_size.map(|largest| {
            let larger = match splits {
                _ if largest == self.largest_useful_batch() => ", which is all of the data",
                true if self.is_benchmark() => "; larger ones fit as micro-batches, while their data does",
                true => "; any larger one fits as micro-batches",
                false => "",
            };
            format!("The largest batch that fits the budget whole is {largest}{larger}.")
        }));
        Ok(report)
    }

    fn arguments(&self) -> Vec<(String, String)> {
        let len = |parameter: &Param| parameter.shape().iter().copied().fold(1, usize::saturating_mul);
        let parameters = self.model.parameters().iter().map(len).fold(0, usize::saturating_add);
        let (inputs, on_gpu) = (self.form.inputs(), self.device.is_cuda());
        let shape = inputs.shape().iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let counts = [self.training.map_or(0, |training| training.len), self.test_len];
        let counts = counts.iter().filter(|&&len| len > 0).map(usize::to_string).collect::<Vec<_>>().join(" + ");
        let arguments = [
            ("model", format!("of {parameters} parameters")),
            ("batch size", self.batch.to_string()),
            ("optimizer", self.training.map_or("none", |training| training.optimizer).into()),
            ("data", format!("{counts} samples of {shape} {:?}", inputs.dtype()).to_lowercase()),
            ("device", if on_gpu { "cuda".into() } else { format!("{:?}", self.device) }),
            ("precision", if on_gpu { self.options.precision } else { Precision::F32 }.to_string()),
            ("conv", if self.options.im2col { "im2col" } else { "auto" }.into()),
            ("budget", self.options.budget.map_or("none".into(), |budget| budget.to_string())),
        ];
        arguments.map(|(name, value)| (name.into(), value)).into()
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

fn verdict(largest: Option<usize>) -> String {
    largest.map_or("No batch size fits.".into(), |batch| format!("The largest batch that fits is {batch}."))
}
