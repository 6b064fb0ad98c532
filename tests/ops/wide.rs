//! Convolutions that are large enough for a card's widest kernels, and too large for the plain reference. The general
//! path, which is checked against that, takes its place: with whole numbers the two must agree exactly.

use std::ops::Mul;

use tare_core::plan::Settings;
use tare_core::{ConvOptions, DType, Param, Precision, Result, trace};

use crate::harness::{gpu, open, parameter, tensor};
use crate::random::Random;

/// The input, the filters, their `[size, stride, padding]`, and whether a bias, ReLU and pooling follow.
const LAYERS: [([usize; 4], usize, [usize; 3], bool); 8] = [
    ([37, 72, 27, 29], 136, [3, 1, 1], false),
    ([41, 264, 13, 14], 250, [3, 1, 1], false),
    ([33, 64, 31, 29], 120, [3, 2, 1], false),
    ([29, 40, 37, 35], 72, [3, 1, 1], true),
    ([67, 136, 19, 17], 264, [3, 1, 0], true),
    ([9, 3, 121, 127], 64, [7, 2, 3], false),
    ([23, 48, 33, 31], 56, [5, 1, 2], false),
    ([51, 520, 15, 13], 392, [1, 1, 0], false),
];

#[test]
#[ignore = "needs a GPU"]
fn gpu_fast_paths_agree_with_the_general_one() -> Result<()> {
    let (device, mut random) = (gpu(), Random::new());
    for (input, filters, [size, stride, padding], pools) in LAYERS {
        let shapes = [&input[..], &[filters, input[1], size, size], &[filters]];
        let parameters = shapes.map(|shape| parameter(&random.integers(shape)));
        let upstream = random.integers(&[filters, 1, 1]);
        let results = |precision, fast| {
            let (mut session, (program, cells)) =
                open(device, Settings { precision, fast, ..Settings::default() }, false, || {
                    let sides =
                        [2, 3].map(|axis| ((input[axis] + 2 * padding - size) / stride + 1) / (1 + usize::from(pools)));
                    let output = [input[0], filters, sides[0], sides[1]];
                    let cell =
                        |shape: &[usize]| Ok((trace::cell("results", shape, DType::F32)?, shape.iter().product()));
                    let cells = [&output[..]].into_iter().chain(shapes).map(cell).collect::<Result<Vec<_>>>()?;
                    let program = trace::program(|| {
                        let [x, weight, bias] = parameters.each_ref().map(|parameter| parameter.on(device));
                        let y =
                            x?.conv2d(&weight?, Some(&bias?), ConvOptions::default().stride(stride).padding(padding))?;
                        let y = if pools { y.relu()?.max_pool2d(2)? } else { y }.to_f32()?;
                        parameters.iter().for_each(Param::zero_grad);
                        (y.detach().clamp(-1.0, 1.0)? * tensor(&upstream, device)?)?.mul(&y)?.sum_all()?.backward()?;
                        let results = [y].into_iter().chain(parameters.iter().filter_map(Param::grad));
                        cells.iter().zip(results).try_for_each(|(&(cell, _), result)| trace::store(cell, &result))
                    })?;
                    Ok((program, cells))
                })?;
            session.run(program)?;
            cells.into_iter().map(|(cell, len)| session.read(cell, len)).collect::<Result<Vec<Vec<f32>>>>()
        };
        for precision in [Precision::Tf32, Precision::Bf16] {
            let (found, expected) = (results(precision, true)?, results(precision, false)?);
            for (place, (found, expected)) in found.iter().zip(&expected).enumerate() {
                let wrong = found.iter().zip(expected).filter(|(found, expected)| found != expected).count();
                assert!(
                    wrong == 0 && found.iter().any(|&it| it != 0.0),
                    "{input:?} {precision}: {wrong} of result {place}"
                );
            }
        }
    }
    Ok(())
}
