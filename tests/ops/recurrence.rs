//! Recurrent layers against their cells written out position by position, and run at once on the CPU.

use tare_core::graph::{Gating, Scan};
use tare_core::{Device, Result, Tensor, recurrence};

use crate::case::Case;
use crate::harness::{check, cpu, parameter, tensor};
use crate::random::Random;
use crate::reference::array;

on_both_devices!(narrow_layers, wide_layers);

/// Of the inputs, the start, the carry, the weight and perhaps a bias.
fn written_out(scan: Scan, operands: &[Tensor]) -> Result<Tensor> {
    let len = operands[0].shape()[1];
    let mut output = operands[1].clone();
    let mut carry = operands[2].clone();
    let mut outputs = vec![output.clone(); len];
    for position in (0..len).map(|step| if scan.reverse { len - 1 - step } else { step }) {
        let x = operands[0].narrow(1, position, 1)?.chunk(scan.gating.gates(), 2)?;
        let h = output.linear(&operands[3], operands.get(4))?.chunk(scan.gating.gates(), 2)?;
        let gate = |place: usize| (&x[place] + &h[place])?.sigmoid();
        if scan.gating == Gating::Lstm {
            carry = ((gate(1)? * carry)? + (gate(0)? * (&x[2] + &h[2])?.tanh()?)?)?;
            output = (gate(3)? * carry.tanh()?)?;
        } else {
            let new = (&x[2] + (gate(0)? * &h[2])?)?.tanh()?;
            carry = ((gate(1)? * carry)? + ((1.0 - gate(1)?)? * new)?)?;
            output = carry.clone();
        }
        outputs[position] = output.clone();
    }
    Tensor::cat(&outputs.iter().chain(scan.with_last.then_some(&carry)).collect::<Vec<_>>(), 1)
}

fn case(random: &mut Random, gating: Gating, [samples, len, width]: [usize; 3]) -> Result<Case> {
    let scan = Scan { gating, reverse: random.coin(), with_last: random.coin() };
    let rows = gating.gates() * width;
    let state = [samples, 1, width];
    let mut inputs = vec![random.reals(&[samples, len, rows]) * 2.0, random.reals(&state), random.reals(&state)];
    inputs.push(random.reals(&[rows, width]) * 2.0 / (width as f64).sqrt());
    inputs.extend(random.coin().then(|| random.reals(&[rows])));

    let parameters: Vec<_> = inputs.iter().map(parameter).collect();
    let output = written_out(scan, &parameters.iter().map(|it| it.on(cpu())).collect::<Result<Vec<_>>>()?)?;
    let upstream = random.reals(output.shape());
    (&output * tensor(&upstream, cpu())?)?.sum_all()?.backward()?;
    let values = |tensor: Tensor| Ok(array(tensor.shape(), tensor.to_vec()?));
    let gradients = parameters.iter().map(|it| values(it.grad().unwrap())).collect::<Result<_>>()?;
    let name = format!("{scan:?} of {samples} x {len} x {width}");
    let code = move |x: &crate::case::Inputs| recurrence(scan, &x[0], [&x[1], &x[2]], &x[3], x.get(4));
    Ok(Case { upstream, activations: 0, ..Case::known(name, inputs, code, values(output)?, gradients) })
}

fn check_shapes(device: Device, shapes: &[[usize; 3]]) {
    let mut random = Random::new();
    let kinds = shapes.iter().flat_map(|&shape| [Gating::Lstm, Gating::Gru].map(|gating| (gating, shape)));
    check(device, kinds.map(|(gating, shape)| case(&mut random, gating, shape).unwrap()));
}

/// On capability 9.0 these take clusters of several sizes.
fn narrow_layers(device: Device) {
    check_shapes(device, &[[1, 1, 1], [3, 40, 21], [27, 5, 83], [9, 3, 150], [17, 6, 256], [11, 7, 32], [5, 4, 33]]);
}

/// Each takes another tile on a GPU.
fn wide_layers(device: Device) {
    check_shapes(device, &[[2, 3, 401], [70, 2, 270], [115, 3, 259], [250, 2, 300]]);
}
