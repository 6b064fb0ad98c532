//! The cases of `tests/fixtures/make_layers.py`, under the same names.

use tare::Result;
use tare::prelude::*;

type Code = fn(&Model, &[Tensor]) -> Result<Tensor>;

pub struct Case {
    pub name: &'static str,
    /// It has no parts if the case is an operation.
    pub model: Model,
    pub code: Code,
}

fn method(name: &'static str, module: impl Module, code: Code) -> Case {
    Case { name, model: Model::new(module), code }
}

fn layer(name: &'static str, module: impl Module) -> Case {
    method(name, module, |model, x| model.forward(&x[0]))
}

fn operation(name: &'static str, code: Code) -> Case {
    method(name, Sequential::new(), code)
}

/// Several results as one, with a row for each sample.
fn joined(parts: impl IntoIterator<Item = Tensor>) -> Result<Tensor> {
    let rows = parts.into_iter().map(|part| part.to_f32()?.flatten(1)).collect::<Result<Vec<_>>>()?;
    Tensor::cat(&rows.iter().collect::<Vec<_>>(), 1)
}

pub fn all() -> Vec<Case> {
    [images(), sequences(), operations()].into_iter().flatten().collect()
}

fn images() -> Vec<Case> {
    let odd = ConvTranspose2d::new(4, 6, [3, 2]).stride([2, 3]).padding([1, 0]).output_padding([1, 2]);
    let dilated = ConvTranspose2d::new(2, 3, 2).padding([4, 0]).output_padding([2, 1]).dilation(3);
    let same_size = Sequential::new().push(ConvTranspose2d::new(2, 2, 3).padding(1).bias(false));
    // A convolution hands its images on channels-last.
    let convolved = |channels| Sequential::new().push(Conv2d::new(1, channels, 1));
    vec![
        layer("transpose_doubling", ConvTranspose2d::new(8, 4, 2).stride(2)),
        layer("transpose_odd", odd.groups(2).dilation([1, 2])),
        layer("transpose_dilated", dilated.bias(false)),
        layer("transpose_then_relu", same_size.push(Relu).push(MaxPool2d::new(2))),
        layer("nearest_doubling", Upsample::new(2)),
        layer("nearest_to_size", Upsample::to_size([7, 3])),
        layer("nearest_by_fraction", Upsample::new(1.7)),
        layer("bilinear_by_fraction", Upsample::new(1.7).bilinear()),
        layer("bilinear_to_size", convolved(2).push(Upsample::to_size([7, 3]).bilinear())),
        layer("bilinear_aligned", Upsample::to_size([1, 8]).bilinear().align_corners(true)),
        layer("group_norm", convolved(6).push(GroupNorm::new(2, 6))),
        layer("group_norm_of_rows", GroupNorm::new(2, 10).eps(0.1)),
    ]
}

fn cross_attention(model: &Model, x: &[Tensor]) -> Result<Tensor> {
    let masks = AttentionOptions::default().key_padding_mask(&x[3]).additive_mask(&x[4]);
    model.module::<MultiheadAttention>()?.attend(&x[0], &x[1], &x[2], masks)
}

fn lstm(model: &Model, x: &[Tensor]) -> Result<Tensor> {
    let start = if x.len() > 1 { Some([x[1].transpose(0, 1)?, x[2].transpose(0, 1)?]) } else { None };
    let (outputs, [hidden, cell]) = model.module::<Lstm>()?.forward_with_state(&x[0], start.as_ref())?;
    joined([outputs, hidden.transpose(0, 1)?, cell.transpose(0, 1)?])
}

fn gru(model: &Model, x: &[Tensor]) -> Result<Tensor> {
    let start = x.get(1).map(|state| state.transpose(0, 1)).transpose()?;
    let (outputs, end) = model.module::<Gru>()?.forward_with_state(&x[0], start.as_ref())?;
    joined([outputs, end.transpose(0, 1)?])
}

fn sequences() -> Vec<Case> {
    vec![
        layer("conv1d", Conv1d::new(4, 6, 3).stride(2).padding(3).dilation(2).groups(2)),
        layer("conv1d_same", Conv1d::new(2, 3, 4).padding(Padding::Same).bias(false)),
        layer("max_pool1d", MaxPool1d::new(3).stride(2).padding(1)),
        layer("avg_pool1d", AvgPool1d::new(2).padding(1)),
        layer("rms_norm", RmsNorm::new([2, 5]).eps(1e-3)),
        layer("gelu_tanh", GeluTanh),
        layer("self_attention", MultiheadAttention::new(6, 2).bias(false)),
        layer("causal_attention", MultiheadAttention::new(6, 2).causal(true)),
        method("cross_attention", MultiheadAttention::new(6, 2), cross_attention),
        method("lstm", Lstm::new(2, 3).bias(false), lstm),
        method("deep_lstm", Lstm::new(2, 3).num_layers(2).bidirectional(true), lstm),
        method("gru", Gru::new(2, 3), gru),
        method("deep_gru", Gru::new(2, 3).num_layers(2).bidirectional(true), gru),
    ]
}

fn operations() -> Vec<Case> {
    fn attend(x: &[Tensor], options: AttentionOptions) -> Result<Tensor> {
        x[0].scaled_dot_product_attention(&x[1], &x[2], options)
    }
    vec![
        operation("attention_causal", |_, x| attend(x, AttentionOptions::default().causal(true).scale(0.7))),
        operation("attention_allowed", |_, x| attend(x, AttentionOptions::default().allowed(&x[3]))),
        operation("attention_additive", |_, x| attend(x, AttentionOptions::default().additive_mask(&x[3]))),
        operation("stack", |_, x| Tensor::stack(&[&x[0], &x[1], &x[0]], -2)),
        operation("chunk", |_, x| joined(x[0].chunk(4, 1)?.into_iter().rev())),
        operation("arange", |_, x| &x[0] * Tensor::arange(5, x[0].device())?.to_f32()?),
        operation("tril", |_, x| joined([x[0].tril(0)?, x[0].tril(-2)?, x[0].tril(1)?])),
        operation("where", |_, x| x[2].where_cond(&x[0], &x[1])),
        operation("gather", |_, x| x[0].gather(1, &x[1])),
        operation("gather_last", |_, x| x[0].gather(-1, &x[1])),
        operation("index_select", |_, x| x[0].index_select(1, &x[1])),
        operation("select_from_table", |_, x| &x[0] * x[1].index_select(0, &x[2])?),
        operation("pad", |_, x| {
            joined([
                x[0].pad(&[2, 0, 1, 3], PadMode::Constant(1.5))?,
                x[0].pad(&[3, 1, 0, 2], PadMode::Reflect)?,
                x[0].pad(&[0, 5, 2, 1], PadMode::Replicate)?,
                x[0].pad(&[4, 1, 2, 3], PadMode::Circular)?,
            ])
        }),
        operation("flip", |_, x| x[0].flip(&[1, -1])),
        operation("var", |_, x| joined([x[0].var(&[1, 3], 1, false)?, x[0].var(&[2], 0, true)?])),
        operation("casts", |_, x| &x[0] * (x[0].abs()? * 5.0)?.to_u32()?.to_f32()?),
        operation("topk", |_, x| joined(<[Tensor; 2]>::from(x[0].topk(3, 1)?))),
        operation("indices_as_values", |_, x| {
            &x[0] * x[1].flip(&[1])?.tril(1)?.pad(&[1, 0], PadMode::Constant(7.0))?.to_f32()?
        }),
    ]
}
