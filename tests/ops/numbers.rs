//! Small inputs of the kinds that frameworks get wrong, with their known results.

use tare_core::plan::Settings;
use tare_core::trace;
use tare_core::{ConvOptions, DType, Device, Init, Padding, Param, Result, Tensor, batch_norm};

use crate::case::{Case, Inputs, Rounding};
use crate::harness::{assert_close, check, cpu, gpu, open, parameter};
use crate::random::Random;
use crate::reference::{Array, array};

on_both_devices!(
    known_results,
    batch_norm_has_two_variances,
    batch_norm_survives_a_large_mean,
    every_layer_passes_gradients
);

fn image<const N: usize>(height: usize, values: [impl Into<f64>; N]) -> Array {
    array(&[1, 1, height, N / height], values)
}

fn known_results(device: Device) {
    let conv = |options: ConvOptions| move |x: &Inputs| x[0].conv2d(&x[1], None, options);
    let plain = ConvOptions::default();
    let mut cases = vec![
        Case::known(
            "a stride leaves a remainder",
            vec![array(&[1, 1, 4, 5], 1..=20), image(3, [1; 9])],
            conv(plain.stride(2)),
            image(1, [63, 81]),
            vec![
                image(4, [1, 1, 2, 1, 1, 1, 1, 2, 1, 1, 1, 1, 2, 1, 1, 0, 0, 0, 0, 0]),
                image(3, [4, 6, 8, 14, 16, 18, 24, 26, 28]),
            ],
        ),
        Case::known(
            "height and width differ",
            vec![image(2, [1, 2, 3, 4, 5, 6]), image(1, [1, 10])],
            conv(plain),
            image(2, [21, 32, 54, 65]),
            vec![image(2, [1, 11, 10, 1, 11, 10]), image(1, [12, 16])],
        ),
        Case::known(
            "same padding with an even kernel",
            vec![image(1, [2, 3, 5]), image(1, [1, 10])],
            conv(plain.padding(Padding::Same)),
            image(1, [32, 53, 5]),
            vec![image(1, [1, 11, 11]), image(1, [10, 8])],
        ),
        Case::known(
            "a narrowed weight",
            vec![array(&[1, 2, 1, 1], [1, 10]), array(&[2, 3, 1, 1], 1..=6)],
            move |x: &Inputs| x[0].conv2d(&x[1].narrow(1, 1, 2)?, None, plain),
            array(&[1, 2, 1, 1], [32, 65]),
            vec![array(&[1, 2, 1, 1], [7, 9]), array(&[2, 3, 1, 1], [0, 1, 10, 0, 1, 10])],
        ),
    ];
    let loss = |label| move |x: &Inputs| x[0].cross_entropy(&Tensor::from_indices(&[label], &[1], x[0].device())?, 0.0);
    let row = |values: [f64; 3]| vec![array(&[1, 3], values)];
    cases.extend([
        Case::known("large logits", row([1e3, 0.0, -1e3]), loss(2), array(&[], [2000]), row([1.0, 0.0, -1.0])),
        Case::known("a class ruled out", row([0.0, f64::NEG_INFINITY, -1e3]), loss(0), array(&[], [0]), row([0.0; 3])),
    ]);
    for (name, window, winner) in
        [("ties", [0.0; 4], 0), ("no finite value", [f64::NEG_INFINITY; 4], 0), ("a NaN", [1.0, 2.0, f64::NAN, 3.0], 2)]
    {
        let (x, y) = (vec![image(2, window)], image(1, [window[winner]]));
        let dx = vec![image(2, [0, 1, 2, 3].map(|place| place == winner))];
        let fused = move |x: &Inputs| x[0].conv2d(&Tensor::ones(&[1; 4], x[0].device())?, None, plain)?.max_pool2d(2);
        cases.push(Case::known(format!("fused pooling of {name}"), x.clone(), fused, y.clone(), dx.clone()));
        cases.push(Case::known(format!("pooling of {name}"), x, |x: &Inputs| x[0].max_pool2d(2), y, dx));
    }
    check(device, cases.into_iter().map(|case| Case { rounding: Rounding::None, ..case }));
}

/// A weight of 1, a bias of 0, and running statistics as they start.
fn fresh_norm(channels: usize) -> [Param; 4] {
    [1.0, 0.0, 0.0, 1.0].map(|value| Param::buffer(&[channels], Init::Constant(value)))
}

fn batch_norm_has_two_variances(device: Device) {
    let train_then_evaluate = |norm: &[Param; 4]| {
        let x = Tensor::new(&[1.0, 3.0], &[2, 1], device)?;
        batch_norm(&x, norm.each_ref(), Some(0.1), 1e-5)?;
        batch_norm(&x, norm.each_ref(), None, 1e-5)
    };
    let norms = [fresh_norm(1), fresh_norm(1)];
    let at_once = train_then_evaluate(&norms[0]).unwrap().to_vec().unwrap();
    let (mut session, (program, result)) = open(device, Settings::default(), true, || {
        let result = trace::cell("result", &[2], DType::F32)?;
        Ok((trace::program(|| trace::store(result, &train_then_evaluate(&norms[1])?))?, result))
    })
    .unwrap();
    session.run(program).and_then(|()| session.store_parameters(|_| true)).unwrap();
    for (norm, y) in norms.iter().zip([at_once, session.read(result, 2).unwrap()]) {
        let found = [norm[2].to_vec().unwrap(), norm[3].to_vec().unwrap(), y].concat();
        assert_close("mean, variance and output", &found, &array(&[4], [0.2, 1.1, 0.762767, 2.669683]), 1e-6);
    }
}

fn batch_norm_survives_a_large_mean(device: Device) {
    let values: Vec<f32> = (0..20_000).map(|row| if row % 2 == 0 { 99_999.0 } else { 100_001.0 }).collect();
    let y = batch_norm(&Tensor::new(&values, &[20_000, 1], device).unwrap(), fresh_norm(1).each_ref(), Some(0.1), 0.0);
    let expected = array(&[20_000], values.iter().map(|value| value - 100_000.0));
    assert_close("the output", &y.unwrap().to_vec().unwrap(), &expected, 1e-4);
}

fn every_layer_passes_gradients(device: Device) {
    type Layer = fn(&Tensor) -> Result<Tensor>;
    let layers: [(&str, Layer); 8] = [
        ("conv2d", |x| x.conv2d(&Tensor::ones(&[2, 2, 3, 3], x.device())?, None, ConvOptions::default())),
        ("max_pool2d", |x| x.max_pool2d(2)),
        ("avg_pool2d", |x| x.avg_pool2d(2)),
        ("global average", |x| x.mean(&[2, 3], false)),
        ("batch_norm", |x| batch_norm(x, fresh_norm(2).each_ref(), Some(0.1), 1e-5)),
        ("dropout", |x| x.dropout(0.5)),
        ("relu", Tensor::relu),
        ("softmax", |x| x.softmax(1)),
    ];
    for (name, layer) in layers {
        let first = parameter(&Random::new().reals(&[32, 5]));
        let random = |shape: &[usize]| Tensor::random(Init::Normal(1.0), 1, shape, device);
        let gradient = || {
            let middle =
                layer(&random(&[3, 5])?.linear(&first.on(device)?, None)?.reshape(&[3, 2, 4, 4])?)?.flatten(1)?;
            middle.linear(&random(&[4, middle.shape()[1]])?, None)?.square()?.sum_all()?.backward()?;
            first.grad().expect(name).abs()?.sum_all()?.item()
        };
        assert!((0.01..1e6).contains(&gradient().unwrap()), "{name}");
    }
}

fn columns_past_two_to_the_31(device: Device) -> Result<()> {
    let (x, weight) = (Tensor::ones(&[75, 64, 224, 224], device)?, Tensor::ones(&[1, 64, 3, 3], device)?);
    let last = x.conv2d(&weight, None, ConvOptions::default().padding(1))?.narrow(0, 74, 1)?;
    let taps = |place| if place == 0 || place == 223 { 2.0 } else { 3.0 };
    let expected = Array::from_shape_fn(&[224, 224][..], |place| 64.0 * taps(place[0]) * taps(place[1]));
    assert_close("the last image", &last.to_vec()?, &expected, 0.0);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn slow_columns_past_two_to_the_31_on_the_cpu() -> Result<()> {
    columns_past_two_to_the_31(cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn slow_columns_past_two_to_the_31_on_the_gpu() -> Result<()> {
    columns_past_two_to_the_31(gpu())
}

/// Takes 9 GiB. Each image holds its own number, so an offset that wraps reads the wrong one.
#[test]
#[ignore = "needs a GPU"]
fn slow_tensor_past_two_to_the_31_on_the_gpu() -> Result<()> {
    let (device, numbers) = (gpu(), array(&[2050], 0..2050));
    let pixel = Tensor::zeros(&[1, 1024, 1024], device)?;
    let x = (crate::harness::tensor(&numbers, device)?.reshape(&[2050, 1, 1, 1])? + pixel)?;
    let corners = x.conv2d(&Tensor::ones(&[1; 4], device)?, None, ConvOptions::default().stride(1023))?;
    for (name, y) in [("max", x.clone()), ("pooling", x.max_pool2d(16)?), ("conv2d", corners)] {
        assert_close(name, &y.max(&[1, 2, 3], false)?.to_vec()?, &numbers, 0.0);
    }
    Ok(())
}
