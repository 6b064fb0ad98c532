//! The sums that a run keeps on the device, and the metrics that they give.

use tare_core::graph::CellId;
use tare_core::{ClassOptions, DType, Ranks, Result, Tensor, WeightedMean, ranks, trace};

use super::{Metrics, TrainingState};

/// The places of the totals in their cell. The first also counts the samples, and those that are classified right.
const LOSS: usize = 0;
const WEIGHT: usize = 1;
const RIGHT_PLACES: usize = 2;
const COUNTED_PLACES: usize = 3;
/// The numbers that a total takes up.
const WIDTH: usize = 4;

/// Where a saved state has the totals after the first.
const SAVED: &str = "further totals";

/// Which of the totals are in use.
#[derive(Clone, Copy, Default)]
pub(super) struct Scoring {
    is_weighted: bool,
    has_accuracy: bool,
    /// Whether the accuracy is over samples, rather than over positions or pixels, or leaving ignored labels out.
    is_by_sample: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals(pub [f64; Totals::LEN]);

/// Records adding a batch to the totals.
pub(super) fn tally(
    cell: CellId,
    loss: &WeightedMean,
    [output, target]: [&Tensor; 2],
    ignored: Option<u32>,
) -> Result<Scoring> {
    let rows = target.shape()[0];
    let classifies = target.dtype() == DType::U32 && output.shape().get(1).is_some_and(|&classes| classes > 1);
    let labels = classifies.then(|| ClassOptions::labels_for(output, target)).flatten().transpose()?;
    let has_accuracy = labels.is_some();
    let is_by_sample = has_accuracy && target.shape().len() == 1 && ignored.is_none();
    trace::tally(cell, LOSS, &loss.terms, rows, is_by_sample.then_some([output, target]))?;
    if let Some(weights) = &loss.weights {
        trace::tally(cell, WEIGHT, weights, rows, None)?;
    }
    if let Some(labels) = labels.filter(|_| !is_by_sample) {
        // No label is negative.
        let ignored = Tensor::full(ignored.map_or(-1.0, |label| label as f32), &[], output.device())?;
        let counts = (1.0 - labels.equal(&ignored)?)?;
        let is_right = (output.argmax(1)?.equal(&labels)? * &counts)?;
        trace::tally(cell, RIGHT_PLACES, &is_right.mean_all()?, rows, None)?;
        trace::tally(cell, COUNTED_PLACES, &counts.mean_all()?, rows, None)?;
    }
    Ok(Scoring { is_weighted: loss.weights.is_some(), has_accuracy, is_by_sample })
}

impl Totals {
    pub const COUNT: usize = COUNTED_PLACES + 1;
    pub const LEN: usize = Self::COUNT * WIDTH;

    /// Those of all ranks together, which all find to the same bits.
    pub fn of_all(self, ranks: &Ranks) -> Result<Self> {
        let all = ranks::gather(ranks, self.0.to_vec())?;
        Ok(Self(std::array::from_fn(|place| all.iter().map(|totals| totals[place]).sum())))
    }

    pub fn metrics(&self, scoring: Scoring) -> Metrics {
        let [_, right, samples, ..] = self.0;
        let total = |place: usize| self.0[place * WIDTH];
        let ratio = |part: f64, whole: f64| part / if whole == 0.0 { f64::INFINITY } else { whole };
        let by_place = ratio(total(RIGHT_PLACES), total(COUNTED_PLACES));
        let accuracy = if scoring.is_by_sample { ratio(right, samples) } else { by_place };
        let loss = ratio(total(LOSS), if scoring.is_weighted { total(WEIGHT) } else { samples });
        Metrics { loss, accuracy: scoring.has_accuracy.then_some(accuracy), samples: samples as usize }
    }

    pub fn saved_in(state: &TrainingState) -> Result<Self> {
        let further = state.numbers(SAVED, Self::LEN - state.totals.len())?.unwrap_or_default();
        Ok(state.totals.into_iter().chain(further.into_iter().map(f64::from_bits)).collect::<Vec<_>>().into())
    }

    pub fn save_in(&self, state: &mut TrainingState) {
        let (first, further) = self.0.split_at(state.totals.len());
        state.totals.copy_from_slice(first);
        state.set_numbers(SAVED, &further.iter().map(|total| total.to_bits()).collect::<Vec<_>>());
    }
}

/// Numbers that are missing at the end are 0.
impl From<Vec<f64>> for Totals {
    fn from(numbers: Vec<f64>) -> Self {
        Self(std::array::from_fn(|place| numbers.get(place).copied().unwrap_or(0.0)))
    }
}
