//! The language models of `peers/zoo.py`: characters in, and the next character out at each place.

use tare::Result;
use tare::prelude::*;

use crate::images::{Residual, first};

pub const CHARACTERS: usize = 65;
pub const PLACES: usize = 128;
const WIDTH: usize = 128;
const HEADS: usize = 4;
const DEPTH: usize = 4;

/// Causal self-attention over `[N, PLACES, WIDTH]`.
struct Attention {
    qkv: Linear,
    out: Linear,
}

impl Module for Attention {
    parts!(qkv, out);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let head_width = WIDTH / HEADS;
        let qkv = self.qkv.forward(x)?.reshape(&[x.shape()[0], PLACES, 3 * HEADS, head_width])?.transpose(1, 2)?;
        let [q, k, v] = [0, 1, 2].map(|part| qkv.narrow(1, part * HEADS, HEADS));
        let scores = (q?.matmul(&k?.transpose(2, 3)?)? / (head_width as f32).sqrt())?;
        let weights = (scores + causal_mask(x.device())?)?.softmax(-1)?;
        self.out.forward(&weights.matmul(&v?)?.transpose(1, 2)?.flatten(2)?)
    }
}

fn causal_mask(device: Device) -> Result<Tensor> {
    let row = |query| (0..PLACES).map(move |key| if key <= query { 0.0 } else { f32::NEG_INFINITY });
    Tensor::new(&(0..PLACES).flat_map(row).collect::<Vec<_>>(), &[PLACES, PLACES], device)
}

struct Gpt {
    tokens: Embedding,
    places: Param,
    body: Sequential,
}

impl Module for Gpt {
    parts!(tokens, places, body);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let x = (self.tokens.forward(ids)? + self.places.on(ids.device())?)?;
        self.body.forward(&x)?.reshape(&[ids.shape()[0] * PLACES, CHARACTERS])
    }
}

pub fn gpt() -> Model {
    let normed = || first(LayerNorm::new([WIDTH]));
    let mut body = Sequential::new();
    for _ in 0..DEPTH {
        let attention = Attention { qkv: Linear::new(WIDTH, 3 * WIDTH), out: Linear::new(WIDTH, WIDTH) };
        let dense = normed().push(Linear::new(WIDTH, 4 * WIDTH)).push(Gelu).push(Linear::new(4 * WIDTH, WIDTH));
        body = body.push(Residual::new(normed().push(attention))).push(Residual::new(dense));
    }
    Model::new(Gpt {
        tokens: Embedding::new(CHARACTERS, WIDTH),
        places: Param::new(&[PLACES, WIDTH], Init::Normal(0.02)),
        body: body.push(LayerNorm::new([WIDTH])).push(Linear::new(WIDTH, CHARACTERS)),
    })
}
