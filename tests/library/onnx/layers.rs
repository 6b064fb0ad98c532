//! The layers and operations of `docs/layers.md`.

use tare::prelude::*;
use tare::{CrossEntropy, ErrorKind, InputShapes, Result, export_onnx};

use super::{assert_layer_refused, assert_not_exported, check_closure, check_model, floats, indices};

#[test]
fn transposed_convolutions_export() -> Result<()> {
    let layers = Sequential::new()
        .push(ConvTranspose2d::new(3, 4, [2, 3]).stride([3, 2]).padding([0, 1]).output_padding([2, 1]))
        .push(GroupNorm::new(2, 4).eps(1e-2))
        // An output padding that only the dilation allows.
        .push(ConvTranspose2d::new(4, 6, [3, 2]).dilation([2, 3]).padding([2, 1]).output_padding([1, 2]).groups(2))
        .push(BatchNorm::new(6))
        // More padding than the filter is long.
        .push(ConvTranspose2d::new(6, 6, [1, 2]).stride([1, 2]).padding([2, 5]).groups(6).bias(false))
        .push(GeluTanh)
        .push(ConvTranspose2d::new(6, 1, 2).stride(2));
    let file = check_model("transposed", &Model::new(layers), |batch| floats(1, &[batch, 3, 3, 5]))?;
    assert_eq!(file.ports()[1], "logits: float[N, 1, 14, 32]");
    Ok(())
}

#[test]
fn resampling_exports() -> Result<()> {
    let inputs = |batch| Ok(vec![floats(1, &[batch, 2, 5, 7])?]);
    check_closure("resampling", inputs, |inputs| {
        let layers = [
            Upsample::new(2),
            Upsample::new(1.7),
            Upsample::to_size([3, 11]),
            Upsample::new(2.5).bilinear(),
            Upsample::to_size([1, 4]).bilinear(),
            Upsample::to_size([9, 3]).bilinear().align_corners(true),
        ];
        Ok(layers.map(|layer| layer.forward(&inputs[0])))
    })
    .map(drop)
}

#[test]
fn layers_for_signals_export() -> Result<()> {
    let layers = Sequential::new()
        .push(Conv1d::new(3, 6, 4).stride(2).padding(3).dilation(2))
        .push(GroupNorm::new(3, 6))
        .push(MaxPool1d::new(3).stride(2).padding(1))
        .push(Conv1d::new(6, 4, 2).groups(2).bias(false))
        .push(AvgPool1d::new(3).stride(1).padding(1))
        .push(RmsNorm::new([4, 7]).eps(0.1))
        .push(GeluTanh)
        .push(RmsNorm::new([7]));
    check_model("signals", &Model::new(layers), |batch| floats(1, &[batch, 3, 29])).map(drop)
}

#[test]
fn attention_exports_with_every_mask() -> Result<()> {
    let causal = MultiheadAttention::new(6, 3).causal(true).dropout(0.5);
    let model = Model::new(Sequential::new().push(causal).push(MultiheadAttention::new(6, 2).bias(false)));
    check_model("attention", &model, |batch| floats(1, &[batch, 5, 6]))?;

    let layer = MultiheadAttention::new(6, 2);
    // The second query may see no key.
    let allowed = Tensor::from_indices(&[1, 0, 1, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 1], &[5, 3], Device::cpu())?;
    let inputs = |batch| {
        let sequences = [floats(1, &[batch, 5, 6])?, floats(2, &[batch, 3, 6])?];
        Ok([sequences, [indices(2, &[batch, 3])?, floats(3, &[batch, 1, 5, 3])?]].concat())
    };
    check_closure("masks", inputs, |inputs| {
        let [x, memory, padding, offsets] = inputs else { unreachable!() };
        let none = AttentionOptions::default;
        let attend = |options| layer.attend(x, memory, &memory.sin()?, options);
        Ok([
            attend(none()),
            attend(none().causal(true)),
            attend(none().allowed(&allowed)),
            attend(none().additive_mask(offsets)),
            attend(none().key_padding_mask(padding)),
            attend(none().causal(true).allowed(&allowed).additive_mask(offsets).key_padding_mask(padding)),
            x.scaled_dot_product_attention(memory, &memory.narrow(2, 1, 4)?, none().allowed(&allowed).scale(0.7)),
        ])
    })
    .map(drop)
}

#[test]
fn recurrent_layers_export_with_their_states() -> Result<()> {
    let lstm = Lstm::new(3, 5).num_layers(2).bidirectional(true).dropout(0.5);
    let model = Model::new(Sequential::new().push(lstm).push(Gru::new(10, 3).num_layers(2).bias(false)));
    check_model("sequences", &model, |batch| floats(1, &[batch, 7, 3]))?;

    let lstm = Lstm::new(3, 5).num_layers(2);
    let gru = Gru::new(3, 5).bidirectional(true);
    let inputs = |batch| Ok(vec![floats(1, &[batch, 7, 3])?, floats(2, &[batch, 2, 5])?, floats(3, &[batch, 2, 5])?]);
    let file = check_closure("states", inputs, |inputs| {
        let state = [inputs[1].transpose(0, 1)?, inputs[2].transpose(0, 1)?];
        let (lstm_outputs, [hidden, cell]) = lstm.forward_with_state(&inputs[0], Some(&state))?;
        let (gru_outputs, last) = gru.forward_with_state(&inputs[0], Some(&state[0]))?;
        Ok([hidden, cell, last, lstm_outputs, gru_outputs].map(Ok))
    })?;
    assert_eq!(file.ports()[3], "output0: float[2, N, 5]");
    Ok(())
}

#[test]
fn indexing_exports_for_numbers_and_indices() -> Result<()> {
    for (name, are_indices) in [("indexing", false), ("indexing_indices", true)] {
        let inputs = |batch| {
            let x = if are_indices { indices(100, &[batch, 3, 5])? } else { floats(1, &[batch, 3, 5])? };
            Ok(vec![x, indices(3, &[batch, 2, 5])?, indices(5, &[7])?, indices(batch as u32, &[batch])?])
        };
        let file = check_closure(name, inputs, |inputs| {
            let [x, places, list, samples] = inputs else { unreachable!() };
            let n = x.shape()[0];
            let chunks = x.chunk(2, 2)?;
            Ok([
                x.gather(1, places),
                x.gather(2, places),
                x.gather(2, &places.narrow(1, 0, 1)?),
                x.gather(0, &samples.reshape(&[n, 1, 1])?.expand(&[n, 3, 5])?),
                x.index_select(2, list),
                x.index_select(2, &list.narrow(0, 3, 1)?),
                x.index_select(0, samples),
                x.index_select(1, &places.flatten(0)?),
                list.index_select(0, &Tensor::arange(3, x.device())?),
                x.flip(&[1, 2]),
                x.pad(&[1, 0, 2, 3, 0, 1], PadMode::Constant(7.0)),
                x.pad(&[4, 1, 0, 2], PadMode::Reflect),
                x.pad(&[2, 6, 1, 0], PadMode::Replicate),
                x.pad(&[5, 1, 2, 3], PadMode::Circular),
                x.tril(0),
                x.tril(-1),
                x.tril(2),
                places.narrow(1, 0, 1)?.where_cond(x, &x.flip(&[2])?),
                Tensor::stack(&[x, &x.flip(&[1])?], 0),
                Tensor::stack(&[x, &x.flip(&[1])?], -1),
                Tensor::cat(&[&chunks[1], &chunks[0]], 2),
            ])
        })?;
        let element = if are_indices { "int64" } else { "float" };
        assert_eq!(file.ports()[4], format!("output0: {element}[N, 2, 5]"));
    }
    Ok(())
}

#[test]
fn casts_variances_and_top_values_export() -> Result<()> {
    let edges = Tensor::new(&[-1.0, -0.5, 0.9, 5e9, f32::NAN, f32::INFINITY, 3e9], &[7], Device::cpu())?;
    let inputs = |batch| Ok(vec![floats(1, &[batch, 3, 7])?]);
    check_closure("top", inputs, |inputs| {
        let x = &inputs[0];
        let (best, places) = x.topk(3, -1)?;
        let is_positive = x.relu()?;
        let roots = x.sqrt()?;
        let masked = is_positive.where_cond(x, &Tensor::full(f32::NEG_INFINITY, &[], x.device())?)?;
        Ok([
            Ok(best),
            Ok(places),
            Ok(x.topk(1, 0)?.1),
            Ok(x.relu()?.topk(3, 1)?.1),
            Ok(masked.topk(7, 2)?.1),
            Ok(roots.topk(4, 2)?.1),
            roots.max(&[1], false)?.to_u32(),
            is_positive.where_cond(&roots, x),
            (x * 3.0)?.to_u32(),
            edges.to_u32(),
            x * Tensor::arange(7, x.device())?.to_f32()?,
            x.var(&[2], 1, false),
            x.var(&[0, 1], 0, true),
            (x * 30.0)?.gelu_tanh(),
        ])
    })
    .map(drop)
}

#[test]
fn losses_with_class_weights_and_ignored_labels_export() -> Result<()> {
    let inputs = |batch| Ok(vec![floats(1, &[batch, 3, 5, 2])?, indices(3, &[batch, 5, 2])?]);
    check_closure("losses", inputs, |inputs| {
        let [x, labels] = inputs else { unreachable!() };
        let weighted = CrossEntropy::new().class_weights([0.5, 2.0, 1.0]).ignore_index(1);
        Ok([x.cross_entropy(labels, 0.1), x.cross_entropy(&x.sin()?.softmax(1)?, 0.0), weighted.compute(x, labels)])
    })
    .map(drop)
}

#[test]
fn draws_and_what_counts_the_samples_are_refused() {
    assert_layer_refused(|x| x.multinomial(2, true), &["a random draw, in odd, has no ONNX form"]);
    let dropping = |x: &Tensor| x.scaled_dot_product_attention(x, x, AttentionOptions::default().dropout(0.1));
    assert_layer_refused(dropping, &["a random draw, in odd"]);
    assert_layer_refused(|x| x.flip(&[0]), &["in odd, differs"]);
    assert_layer_refused(|x| x.tril(0), &["in odd, differs"]);
    assert_layer_refused(|x| Tensor::arange(x.shape()[0], x.device()), &["the tensor made at", "layers.rs", "in odd"]);
    assert_layer_refused(|x| x.var(&[0], 1, true), &["in odd, differs"]);

    let lstm = Lstm::new(6, 5);
    let state_first = |path: &std::path::Path, _| {
        export_onnx(path, InputShapes::new().floats([4, 7, 6]).floats([1, 4, 5]), |inputs| {
            Ok([lstm.forward_with_state(&inputs[0], Some(&[inputs[1].clone(), inputs[1].clone()]))?.0])
        })
    };
    assert_not_exported(state_first, ErrorKind::Shape, &["at a batch of 2", "the state", "[1, 2, 5]"]);
}
