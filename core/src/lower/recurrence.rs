//! Recurrent layers. What is carried along a sequence is never rounded to a lower precision.

use tare_kernels::{Gating, Kernel, Recurrence};

use super::elements::{cat, dense_rows};
use super::{Held, Machine};
use crate::graph::{Form, Scan};
use crate::{DType, Result};

fn describe(scan: Scan, gates: &[usize], dtype: DType) -> Recurrence {
    let Scan { gating, reverse, .. } = scan;
    Recurrence { gating, samples: gates[0], len: gates[1], width: gates[2] / gating.gates(), reverse, dtype }
}

pub(super) fn forward<M: Machine>(m: &mut M, scan: Scan, inputs: &[&Held<M>], forms: &[Form]) -> Result<Vec<Held<M>>> {
    let recurrence @ Recurrence { samples, len, width, dtype, .. } =
        describe(scan, inputs[0].shape(), m.activation_dtype());
    let mut arguments = vec![dense_rows(m, inputs[0], dtype)?];
    for input in &inputs[1..] {
        arguments.push(dense_rows(m, input, DType::F32)?);
    }
    let gates = m.empty_rows(&forms[1].shape, dtype)?;
    let kept = m.empty_rows(&forms[2].shape, dtype)?;
    let y = m.empty_rows(&[samples, len, width], dtype)?;
    let last = m.empty_rows(&[samples, 1, width], DType::F32)?;
    let arguments = [0, 1, 2, 3, 4].map(|place| arguments.get(place));
    m.launch(Kernel::Recurrence(recurrence), &arguments, &[&gates, &kept, &y, &last].map(Some))?;
    Ok(vec![if scan.with_last { cat(m, 1, &[&y, &last], &forms[0])? } else { y }, gates, kept])
}

pub(super) fn gradient<M: Machine>(m: &mut M, scan: Scan, inputs: &[&Held<M>], forms: &[Form]) -> Result<Vec<Held<M>>> {
    let &[dy, gates, kept, weight] = inputs else { unreachable!("it has four inputs") };
    let recurrence @ Recurrence { len, dtype, .. } = describe(scan, gates.shape(), gates.dtype);
    let dlast = scan.with_last.then(|| dense_rows(m, &dy.view(dy.layout.narrow(1, len, 1)), DType::F32)).transpose()?;
    let dy = dense_rows(m, &dy.view(dy.layout.narrow(1, 0, len)), dtype)?;
    let weight = dense_rows(m, weight, DType::F32)?;
    let dinputs = m.empty_rows(gates.shape(), dtype)?;
    let dhidden = (scan.gating == Gating::Gru).then(|| m.empty_rows(gates.shape(), dtype)).transpose()?;
    let dstart = m.empty_rows(&forms[1].shape, DType::F32)?;
    let dcarry = m.empty_rows(&forms[2].shape, DType::F32)?;
    let arguments = [Some(gates), Some(kept), Some(&dy), Some(&weight), dlast.as_ref()];
    let outputs = [Some(&dinputs), dhidden.as_ref(), Some(&dstart), Some(&dcarry)];
    m.launch(Kernel::RecurrenceGradient(recurrence), &arguments, &outputs)?;
    Ok(vec![dinputs.clone(), dstart, dcarry, dhidden.unwrap_or(dinputs)])
}
