//! Scaled dot-product attention.

use crate::layout::{broadcast_shapes, resized};
use crate::{Result, Tensor, ensure, error};

/// The masks, dropout and scale of [`Tensor::scaled_dot_product_attention`]. Any of the masks can be combined.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AttentionOptions {
    /// Whether query `i` sees only the keys up to `i`.
    pub causal: bool,
    /// Not 0 where a query may see a key. It broadcasts to the scores, `[.., queries, keys]`.
    pub allowed: Option<Tensor>,
    /// Added to the scores, to which it broadcasts. It can be trained.
    pub additive_mask: Option<Tensor>,
    /// `[N, keys]`: not 0 where a sample's key is padding, which no query sees.
    pub key_padding_mask: Option<Tensor>,
    /// The probability of dropping a weight. It applies in any mode.
    pub dropout: f32,
    /// What the products are multiplied by; the inverse root of the queries' width by default.
    pub scale: Option<f32>,
}

impl AttentionOptions {
    setters! {
        causal(causal: bool) => causal;
        allowed(mask: &Tensor) => Some(mask.clone());
        additive_mask(mask: &Tensor) => Some(mask.clone());
        key_padding_mask(mask: &Tensor) => Some(mask.clone());
        dropout(dropout: f32) => dropout;
        scale(scale: f32) => Some(scale);
    }

    /// All the masks as one term to add to the scores, if there are any.
    fn offsets(&self, scores: &Tensor) -> Result<Option<Tensor>> {
        let shape = scores.shape();
        for mask in self.allowed.iter().chain(&self.additive_mask) {
            let suits = mask.rank() > 0 && broadcast_shapes(mask.shape(), shape).as_deref() == Some(shape);
            ensure!(suits, Shape, "attention: the mask {:?} does not broadcast to the scores {shape:?}", mask.shape());
        }
        let hidden = scores.scalar(f32::NEG_INFINITY)?;
        let zero = scores.scalar(0.0)?;
        let mut offsets = self.additive_mask.clone();
        offsets.iter().try_for_each(|mask| mask.expect_float("an additive mask"))?;
        let last = shape.len() - 1;
        if self.causal {
            let is_later = scores.above("attention", [shape[last - 1], shape[last]], 0)?;
            offsets = Some(is_later.where_cond(&hidden, offsets.as_ref().unwrap_or(&zero))?);
        }
        if let Some(allowed) = &self.allowed {
            offsets = Some(allowed.where_cond(offsets.as_ref().unwrap_or(&zero), &hidden)?);
        }
        if let Some(padding) = &self.key_padding_mask {
            let mask = padding.shape();
            let suits = last > 1 && mask == [shape[0], shape[last]];
            ensure!(suits, Shape, "attention: the key padding mask {mask:?} is not [N, keys] for the scores {shape:?}");
            let spread = resized(&scores.along(last, shape[last]), 0, shape[0]);
            offsets = Some(padding.reshape(&spread)?.where_cond(&hidden, offsets.as_ref().unwrap_or(&zero))?);
        }
        Ok(offsets)
    }
}

impl Tensor {
    /// The attention of these queries `[.., queries, width]` to keys `[.., keys, width]` and their values
    /// `[.., keys, value_width]`; earlier axes broadcast. A query that may see no key gives zeros.
    pub fn scaled_dot_product_attention(&self, key: &Self, value: &Self, options: AttentionOptions) -> Result<Self> {
        let width = self.attention_width(key, value)?;
        let scale = options.scale.unwrap_or((width as f64).sqrt().recip() as f32);
        ensure!(scale.is_finite(), Invalid, "attention: the scale must be finite, not {scale}");
        let scores = (self.matmul(&key.transpose(-2, -1)?)? * scale)?;
        let mix = |scores: Self| scores.softmax(-1)?.dropout(options.dropout)?.matmul(value);
        let Some(offsets) = options.offsets(&scores)? else { return mix(scores) };
        if options.allowed.is_none() && options.additive_mask.is_none() && options.key_padding_mask.is_none() {
            // A causal mask alone leaves each query the first key.
            return mix((scores + offsets)?);
        }
        // The softmax of a row that is all masked is NaN, as are its gradients. So it is left open, and dropped later.
        let zero = self.scalar(0.0)?;
        let is_blind = offsets.detach().max(&[-1], true)?.equal(&self.scalar(f32::NEG_INFINITY)?)?;
        let mixed = mix((scores + is_blind.where_cond(&zero, &offsets)?)?)?;
        is_blind.where_cond(&zero, &mixed)
    }

    /// The width of the queries, if the keys and values go with them.
    fn attention_width(&self, key: &Self, value: &Self) -> Result<usize> {
        [self, key, value].iter().try_for_each(|operand| operand.expect_float("attention"))?;
        let shapes = [self, key, value].map(Self::shape);
        if let [[first @ .., _, width], [second @ .., keys, key_width], [third @ .., values, _]] = shapes
            && width == key_width
            && keys == values
            && broadcast_shapes(first, second).and_then(|batch| broadcast_shapes(&batch, third)).is_some()
        {
            return Ok(*width);
        }
        let [query, key, value] = shapes;
        Err(error!(Shape, "attention: the queries {query:?}, keys {key:?} and values {value:?} do not go together"))
    }
}
