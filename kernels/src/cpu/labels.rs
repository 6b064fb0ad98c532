//! Kernels that take labels or indices.

use super::reduce::beats;
use super::team::{GRAIN, Shared, Team, part};

/// Returns the mean loss.
pub(super) fn cross_entropy(team: Team, smoothing: f32, logits: &[f32], labels: &[u32], dlogits: &mut [f32]) -> f32 {
    let (rows, classes, mut losses) = (labels.len(), logits.len() / labels.len(), [0.0; 64]);
    let parts = (logits.len() * 8).div_ceil(GRAIN).min(losses.len());
    let (shared, dlogits) = (Shared::new(&mut losses), Shared::new(dlogits));
    team.share(parts, &mut [], 0, &|task, _| {
        let loss = part(task, parts, rows).map(|row| {
            // SAFETY: each task has its own rows.
            let gradient = unsafe { dlogits.part(row * classes, classes) };
            row_loss(&logits[row * classes..][..classes], labels[row] as usize, smoothing, rows, gradient)
        });
        // SAFETY: and its own loss.
        unsafe { shared.part(task, 1)[0] = loss.sum::<f64>() };
    });
    (losses.iter().sum::<f64>() / rows as f64) as f32
}

fn row_loss(logits: &[f32], label: usize, smoothing: f32, rows: usize, gradient: &mut [f32]) -> f64 {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    gradient.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = (logit - top).exp());
    let total: f64 = gradient.iter().copied().map(f64::from).sum();
    let (own, spread) = (1.0 - f64::from(smoothing), f64::from(smoothing) / logits.len() as f64);
    for (class, slope) in gradient.iter_mut().enumerate() {
        let target = if class == label { own + spread } else { spread };
        *slope = ((f64::from(*slope) / total - target) / rows as f64) as f32;
    }
    let lead = |logit: &f32| f64::from(top) - f64::from(*logit);
    // Without smoothing, a class that is ruled out by a logit of minus infinity costs nothing.
    let others = if smoothing == 0.0 { 0.0 } else { spread * logits.iter().map(lead).sum::<f64>() };
    total.ln() + own * logits.get(label).map_or(f64::NAN, lead) + others
}

pub(super) fn tally([rows, classes]: [usize; 2], loss: f32, logits: &[f32], labels: &[u32], totals: &mut [f64]) {
    let guess =
        |row: &[f32]| (1..classes).fold(0, |best, class| if beats(row[class], row[best]) { class } else { best });
    let right = labels.iter().zip(logits.chunks(classes.max(1))).filter(|&(&label, row)| guess(row) == label as usize);
    totals[0] += f64::from(loss) * rows as f64;
    totals[1] += right.count() as f64;
    totals[2] += rows as f64;
}

pub(super) fn lookup(team: Team, width: usize, table: &[f32], indices: &[u32], rows: &mut [f32]) {
    team.rows(rows, width, &|first, rows| {
        for (row, &index) in rows.chunks_mut(width).zip(&indices[first..]) {
            match table.chunks(width).nth(index as usize) {
                Some(entry) => row.copy_from_slice(entry),
                None => row.fill(f32::NAN),
            }
        }
    });
}

/// Each task owns some entries and looks through all the indices for them, so every sum has one order.
pub(super) fn lookup_gradient(team: Team, width: usize, drows: &[f32], indices: &[u32], dtable: &mut [f32]) {
    let entries = dtable.len() / width;
    let parts = team.limits.threads.min((drows.len() + dtable.len()).div_ceil(GRAIN));
    let dtable = Shared::new(dtable);
    team.share(parts, &mut [], 0, &|task, _| {
        let mine = part(task, parts, entries);
        // SAFETY: the parts do not overlap.
        let sums = unsafe { dtable.part(mine.start * width, mine.len() * width) };
        sums.fill(0.0);
        for (row, &index) in drows.chunks(width).zip(indices).filter(|&(_, &index)| mine.contains(&(index as usize))) {
            sums[(index as usize - mine.start) * width..].iter_mut().zip(row).for_each(|(sum, term)| *sum += term);
        }
    });
}
