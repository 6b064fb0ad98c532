//! Multi-head attention.

use tare_core::{AttentionOptions, Init, Param, Result, Tensor, ensure};

use super::Linear;
use super::plain::dropout_now;
use super::weighted::on_device_of;
use crate::Module;
use crate::module::named;

/// Attention with several heads, over sequences `[N, L, embed_dim]`: PyTorch's with `batch_first=True`. `forward` is
/// self-attention; [`attend`](Self::attend) takes other keys and values, and masks.
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    /// `[3 * embed_dim, embed_dim]`: for the queries, the keys and the values, in that order.
    pub in_proj_weight: Param,
    /// `[3 * embed_dim]`.
    pub in_proj_bias: Option<Param>,
    /// What joins the heads.
    pub out_proj: Linear,
    num_heads: usize,
    dropout: f32,
    causal: bool,
}

impl MultiheadAttention {
    /// With biases, and no dropout. The heads share `embed_dim` equally.
    pub fn new(embed_dim: usize, num_heads: usize) -> Self {
        // Xavier's bound, for three times as many outputs as inputs.
        let bound = (1.5 / embed_dim as f64).sqrt() as f32;
        let in_proj_weight = Param::new(&[embed_dim.saturating_mul(3), embed_dim], Init::Uniform(bound));
        let out_proj = Linear::new(embed_dim, embed_dim);
        Self { in_proj_weight, in_proj_bias: None, out_proj, num_heads, dropout: 0.0, causal: false }.bias(true)
    }

    /// Whether both projections have a bias.
    #[must_use]
    pub fn bias(mut self, bias: bool) -> Self {
        let zeros = |weight: &Param| bias.then(|| Param::new(&weight.shape()[..1], Init::Constant(0.0)));
        self.in_proj_bias = zeros(&self.in_proj_weight);
        self.out_proj.bias = zeros(&self.out_proj.weight);
        self
    }

    setters! {
        /// The probability of dropping an attention weight in training.
        dropout: f32 => dropout;
        /// Whether position `i` sees only the keys up to `i`.
        causal: bool => causal;
    }

    /// The attention of queries `[N, L, embed_dim]` to keys and values `[N, S, embed_dim]`. The options' masks are
    /// `[L, S]`, or broadcast to `[N, heads, L, S]` from four axes. Dropout is the layer's own.
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor, options: AttentionOptions) -> Result<Tensor> {
        named(self, || self.mix([query, key, value], options))
    }

    fn mix(&self, inputs: [&Tensor; 3], options: AttentionOptions) -> Result<Tensor> {
        self.check(inputs, &options)?;
        let causal = self.causal || options.causal;
        let options = options.causal(causal).dropout(dropout_now(self.dropout)?);
        let heads = self.project(inputs)?.iter().map(|part| self.split_heads(part)).collect::<Result<Vec<_>>>()?;
        let mixed = heads[0].scaled_dot_product_attention(&heads[1], &heads[2], options)?;
        self.out_proj.forward(&mixed.transpose(1, 2)?.flatten(2)?)
    }

    fn check(&self, inputs: [&Tensor; 3], options: &AttentionOptions) -> Result<()> {
        let width = self.in_proj_weight.shape()[1];
        let heads = self.num_heads;
        ensure!(
            heads > 0 && width.is_multiple_of(heads),
            Invalid,
            "a width of {width} does not divide into {heads} heads"
        );
        let [query, key, value] = inputs.map(Tensor::shape);
        let suits = |shape: &[usize]| shape.len() == 3 && shape[0] == query[0] && shape[2] == width;
        ensure!(
            suits(query) && suits(key) && key == value,
            Shape,
            "it needs queries [N, L, {width}], and keys and values [N, S, {width}], but got {query:?}, {key:?} and {value:?}"
        );
        ensure!(options.dropout == 0.0, Invalid, "set dropout on the layer, which applies it only in training");
        for mask in options.allowed.iter().chain(&options.additive_mask).map(Tensor::shape) {
            // Its first axis could be meant for the samples, for the heads, or as in PyTorch for both.
            ensure!(mask.len() != 3, Shape, "the mask {mask:?} is ambiguous; give [L, S] or [N, heads or 1, L, S]");
        }
        Ok(())
    }

    /// Self-attention takes one product for all three.
    fn project(&self, inputs: [&Tensor; 3]) -> Result<Vec<Tensor>> {
        let weight = self.in_proj_weight.on(inputs[0].device())?;
        let bias = on_device_of(inputs[0], &self.in_proj_bias)?;
        if inputs.iter().all(|&input| std::ptr::eq(input, inputs[0])) {
            return inputs[0].linear(&weight, bias.as_ref())?.chunk(3, -1);
        }
        let weights = weight.chunk(3, 0)?;
        let biases = bias.map_or(Ok(Vec::new()), |bias| bias.chunk(3, 0))?;
        (0..3).map(|part| inputs[part].linear(&weights[part], biases.get(part))).collect()
    }

    /// From `[N, L, width]` to `[N, heads, L, width / heads]`.
    fn split_heads(&self, x: &Tensor) -> Result<Tensor> {
        let shape = x.shape();
        x.reshape(&[shape[0], shape[1], self.num_heads, shape[2] / self.num_heads])?.transpose(1, 2)
    }
}

layer!(MultiheadAttention, "multihead_attention", [in_proj_weight, in_proj_bias, out_proj], |this, x| {
    this.mix([x; 3], AttentionOptions::default())
});
