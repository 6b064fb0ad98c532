//! Picking along an axis, and its gradient.

use super::team::Team;
use crate::Take;

/// The indices behind one row of `inner` results. A shared index is repeated.
fn indices_of<'a>(take: &Take, indices: &'a [u32], row: usize) -> impl Iterator<Item = usize> + 'a {
    let own = if take.shared { &indices[row % take.picks..][..1] } else { &indices[row * take.inner..][..take.inner] };
    own.iter().cycle().map(|&index| index as usize)
}

/// It moves bits, so the values may be indices themselves.
pub(super) fn forward(team: Team, take: &Take, x: &[u32], indices: &[u32], y: &mut [u32]) {
    let &Take { entries, picks, inner, .. } = take;
    team.rows(y, inner, &|first, rows| {
        for (row, results) in (first..).zip(rows.chunks_mut(inner)) {
            let slab = &x[row / picks * entries * inner..];
            for (column, (result, entry)) in results.iter_mut().zip(indices_of(take, indices, row)).enumerate() {
                *result = if entry < entries { slab[entry * inner + column] } else { take.missing() };
            }
        }
    });
}

/// Each task owns whole slabs of `[entries, inner]`, so every sum has one order.
pub(super) fn gradient(team: Team, take: &Take, dy: &[f32], indices: &[u32], dx: &mut [f32]) {
    let &Take { entries, picks, inner, .. } = take;
    team.rows(dx, entries * inner, &|first, slabs| {
        slabs.fill(0.0);
        for (outer, slab) in (first..).zip(slabs.chunks_mut(entries * inner)) {
            for row in outer * picks..(outer + 1) * picks {
                let terms = dy[row * inner..][..inner].iter().zip(indices_of(take, indices, row));
                for (column, (term, entry)) in terms.enumerate().filter(|(_, (_, entry))| *entry < entries) {
                    slab[entry * inner + column] += term;
                }
            }
        }
    });
}
