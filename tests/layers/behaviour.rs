//! What a fixture cannot show: random draws, modes, starting values, and numbers that are not finite.

use tare::prelude::*;
use tare::{ErrorKind, InputShapes, Result};

use crate::pytorch::{in_f32, split};

const INFINITY: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

fn run(mut step: Step, x: &Tensor) -> Result<Tensor> {
    step.run(std::slice::from_ref(x))?;
    Ok(step.results()?.remove(0))
}

fn planned(x: &Tensor, code: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    run(in_f32(x.device()).build(&[x], |x| Ok([code(&x[0])?]))?, x)
}

fn both_ways(x: &Tensor, code: impl Fn(&Tensor) -> Result<Tensor>) -> Result<[Tensor; 2]> {
    Ok([code(x)?, planned(x, code)?])
}

fn topk_orders_ties_nan_and_infinities(device: Device) -> Result<()> {
    let rows = [[1.0, 2.0, 1.0, 2.0], [-INFINITY, 0.0, -INFINITY, f32::MIN], [INFINITY, NAN, -INFINITY, NAN]];
    let x = Tensor::new(rows.as_flattened(), &[3, 4], device)?;
    for places in both_ways(&x, |x| Ok(x.topk(4, -1)?.1))? {
        assert_eq!(places.to_indices()?, [1, 3, 0, 2, 1, 3, 0, 2, 1, 3, 0, 2]);
    }
    Ok(())
}

fn multinomial_follows_the_weights(device: Device) -> Result<()> {
    const ROWS: usize = 10_000;
    let weights = Tensor::new(&[0.0, 6.0, 1.0, 0.0, 3.0].repeat(ROWS), &[ROWS, 5], device)?;
    // Without replacement, the second draw is `j` with the sum over `i` of `p[i] * p[j] / (1 - p[i])`.
    let first = [0.0, 0.6, 0.1, 0.0, 0.3];
    for (replacement, second) in [(true, first), (false, [0.0, 0.324, 0.193, 0.0, 0.483])] {
        for draws in both_ways(&weights, |weights| weights.multinomial(2, replacement))? {
            let draws = draws.to_indices()?;
            assert_eq!(draws.chunks(2).any(|pair| pair[0] == pair[1]), replacement);
            for (turn, shares) in [first, second].into_iter().enumerate() {
                for (class, share) in (0..).zip(shares) {
                    let found = draws.chunks(2).filter(|pair| pair[turn] == class).count() as f32 / ROWS as f32;
                    assert!((found - share).abs() <= 0.02f32.min(share), "class {class}: {found}, not {share}");
                }
            }
        }
    }
    Ok(())
}

fn multinomial_draws_nothing_from_impossible_weights(device: Device) -> Result<()> {
    for row in [[0.0, 0.0, 0.0], [0.0, 1.0, 0.0], [1.0, -1.0, 1.0], [1.0, NAN, 1.0], [1.0, INFINITY, 1.0]] {
        let weights = Tensor::new([row, [1.0, 1e-30, 0.0]].as_flattened(), &[2, 3], device)?;
        assert_eq!(weights.multinomial(2, false).unwrap_err().kind(), ErrorKind::Data, "{row:?}");
        let draws = planned(&weights, |weights| weights.multinomial(2, false))?;
        assert_eq!(draws.to_indices()?, [u32::MAX, u32::MAX, 0, 1], "{row:?}");
    }
    Ok(())
}

fn a_computed_index_out_of_range_gives_nan(device: Device) -> Result<()> {
    let x = Tensor::new(&[-0.5, 4.9, -1.0, 5.0, NAN], &[5], device)?;
    for indices in both_ways(&x, Tensor::to_u32)? {
        assert_eq!(indices.to_indices()?, [0, 4, u32::MAX, 5, u32::MAX]);
    }
    let picked = planned(&x, |x| Tensor::arange(5, device)?.to_f32()?.gather(0, &x.to_u32()?))?.to_vec()?;
    assert!(picked[..2] == [0.0, 4.0] && picked[2..].iter().all(|value| value.is_nan()), "{picked:?}");
    let gradient = planned(&x, |x| {
        let table = Tensor::ones(&[5], device)?.requires_grad()?;
        table.index_select(0, &x.to_u32()?)?.sum_all()?.backward()?;
        Ok(table.grad().unwrap())
    })?;
    assert_eq!(gradient.to_vec()?, [1.0, 0.0, 0.0, 0.0, 1.0]);
    Ok(())
}

fn attention_drops_weights_and_scales_the_rest(device: Device) -> Result<()> {
    // Equal scores, and values that show each weight.
    let identity = Tensor::new(&[1.0, 0.0, 0.0, 1.0], &[2, 2], device)?;
    let options = AttentionOptions::default().dropout(0.75).additive_mask(&Tensor::zeros(&[2], device)?);
    let attend = |query: &Tensor| query.scaled_dot_product_attention(&identity, &identity, options.clone());
    for weights in both_ways(&Tensor::zeros(&[2000, 2], device)?, attend)? {
        let weights = weights.to_vec()?;
        assert!(weights.iter().all(|&weight| weight == 0.0 || (weight - 2.0).abs() < 1e-5));
        assert!((weights.iter().sum::<f32>() / 4000.0 - 0.5).abs() < 0.05);
    }
    Ok(())
}

on_each_device!(
    topk_orders_ties_nan_and_infinities,
    multinomial_follows_the_weights,
    multinomial_draws_nothing_from_impossible_weights,
    a_computed_index_out_of_range_gives_nan,
    attention_drops_weights_and_scales_the_rest,
);

type Method = fn(&Model, &Tensor) -> Result<Tensor>;

/// Layers with dropout inside, each with its method other than `forward`.
fn dropping(p: f32) -> [(Model, Method); 3] {
    [
        (MultiheadAttention::new(4, 2).dropout(p).into(), |model, x| {
            model.module::<MultiheadAttention>()?.attend(x, x, x, AttentionOptions::default())
        }),
        (Lstm::new(4, 4).num_layers(2).dropout(p).into(), |model, x| {
            Ok(model.module::<Lstm>()?.forward_with_state(x, None)?.0)
        }),
        (Gru::new(4, 4).num_layers(2).dropout(p).into(), |model, x| {
            Ok(model.module::<Gru>()?.forward_with_state(x, None)?.0)
        }),
    ]
}

#[test]
fn dropout_follows_the_mode_in_every_method() -> Result<()> {
    let x = Tensor::random(Init::Normal(1.0), 0, &[2, 5, 4], Device::cpu())?;
    for ((model, method), (plain, _)) in dropping(0.5).into_iter().zip(dropping(0.0)) {
        let undropped = plain.forward(&x)?.to_vec()?;
        let dropped = method(&model, &x)?.to_vec()?;
        assert_ne!(dropped, undropped);
        model.eval();
        assert_eq!(method(&model, &x)?.to_vec()?, undropped);
    }
    // Nothing is dropped after the last layer.
    assert!(!Lstm::new(4, 4).num_layers(2).dropout(0.5).forward(&x)?.to_vec()?.contains(&0.0));
    Ok(())
}

#[test]
fn micro_batches_draw_what_the_whole_batch_does() -> Result<()> {
    let x = Tensor::random(Init::Normal(1.0), 0, &[3001, 5, 4], Device::cpu())?;
    let sampling: (Model, Method) = (Sequential::new().into(), |_, x| x.exp()?.multinomial(2, false));
    for (model, method) in dropping(0.5).into_iter().chain([sampling]) {
        let plan = |builder: tare::StepBuilder| builder.build(&[&x], |x| Ok([method(&model, &x[0])?]));
        let whole = run(plan(in_f32(Device::cpu()))?, &x)?.to_vec()?;
        let pieces = run(split(in_f32(Device::cpu()), plan)?, &x)?.to_vec()?;
        assert!(whole.len() == pieces.len() && whole.iter().zip(&pieces).all(|(a, b)| (a - b).abs() < 1e-5));
    }
    Ok(())
}

#[test]
fn picking_among_the_samples_is_never_split() -> Result<()> {
    let x = Tensor::ones(&[4096, 16], Device::cpu())?;
    let methods: [fn(&Tensor) -> Result<Tensor>; 3] =
        [|x| x.flip(&[0]), |x| x.index_select(0, &x.argmax(1)?), |x| x.gather(0, &x.to_u32()?)];
    for method in methods {
        let outcome = split(in_f32(Device::cpu()), |builder| builder.build(&[&x], |x| Ok([method(&x[0])?])));
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("indexing in") && error.contains("couples the samples"), "{error}");
    }
    Ok(())
}

#[test]
fn a_recurrent_layer_takes_as_many_kernels_at_any_length() -> Result<()> {
    for model in [Model::new(Lstm::new(8, 16)), Model::new(Gru::new(8, 16))] {
        let kernels = |len| -> Result<usize> {
            let shapes = InputShapes::new().floats([4, len, 8]);
            Ok(in_f32(Device::cpu()).build(shapes, |x| Ok([model.forward(&x[0])?]))?.report().timeline.len())
        };
        assert_eq!(kernels(20)?, kernels(10)?);
    }
    Ok(())
}

#[test]
fn starting_values_have_pytorchs_bounds() -> Result<()> {
    let models: [(Model, &[f32]); 4] = [
        (ConvTranspose2d::new(8, 200, 2).groups(2).into(), &[0.05; 2]),
        (Conv1d::new(20, 200, 5).into(), &[0.1; 2]),
        (MultiheadAttention::new(150, 2).into(), &[0.1, 0.0, 0.081_65, 0.0]),
        (Gru::new(7, 100).into(), &[0.1; 4]),
    ];
    for (model, bounds) in models {
        assert_eq!(model.parameters().len(), bounds.len());
        for (parameter, bound) in model.parameters().iter().zip(bounds) {
            let largest = parameter.to_vec()?.into_iter().map(f32::abs).fold(0.0, f32::max);
            assert!((0.95 * bound..=*bound).contains(&largest), "{parameter:?} reaches {largest}, not {bound}");
        }
    }
    Ok(())
}
