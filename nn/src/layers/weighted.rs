//! Layers that multiply by a weight, or look it up.

use tare_core::{Init, Param, Result, Tensor};

/// For a weight `[outputs, ..]` and its bias: uniform within the inverse root of the inputs behind one output.
fn starting_values(shape: &[usize]) -> Init {
    let fan_in: f64 = shape[1..].iter().map(|&size| size as f64).product();
    Init::Uniform(fan_in.sqrt().recip() as f32)
}

pub(super) fn weight_of(shape: &[usize]) -> Param {
    Param::new(shape, starting_values(shape))
}

pub(super) fn bias_for(weight: &Param, outputs: usize) -> Param {
    Param::new(&[outputs], starting_values(weight.shape()))
}

/// For a builder's `bias`. A parameter outside a model is seeded by its number, so this uses up the numbers that it did
/// in release 1.
pub(super) fn bias_anew(weight: &Param, outputs: usize, is_wanted: bool) -> Option<Param> {
    drop(weight_of(weight.shape()));
    is_wanted.then(|| bias_for(weight, outputs))
}

pub(super) fn on_device_of(x: &Tensor, bias: &Option<Param>) -> Result<Option<Tensor>> {
    bias.as_ref().map(|bias| bias.on(x.device())).transpose()
}

/// A dense layer over the last axis. Like every layer, it shares its parameters with its clones.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[out_features, in_features]`.
    pub weight: Param,
    /// `[out_features]`.
    pub bias: Option<Param>,
}

impl Linear {
    /// With a bias.
    pub fn new(in_features: usize, out_features: usize) -> Self {
        let weight = weight_of(&[out_features, in_features]);
        Self { bias: Some(bias_for(&weight, out_features)), weight }
    }

    /// Whether it has a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { bias: bias_anew(&self.weight, self.weight.shape()[0], bias), ..self }
    }
}

layer!(Linear, "linear", [weight, bias], |Self { weight, bias }, x| {
    x.linear(&weight.on(x.device())?, on_device_of(x, bias)?.as_ref())
});

/// A table of vectors: indices of any shape gain a last axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[num_embeddings, embedding_dim]`.
    pub weight: Param,
}

impl Embedding {
    /// With values from the standard normal distribution.
    pub fn new(num_embeddings: usize, embedding_dim: usize) -> Self {
        Self { weight: Param::new(&[num_embeddings, embedding_dim], Init::Normal(1.0)) }
    }
}

layer!(Embedding, "embedding", [weight], |this, x| this.weight.on(x.device())?.embedding(x));
